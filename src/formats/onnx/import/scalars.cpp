// Tells a learned number, such as a logit scale or a gate, from the epsilons and factors of a model's formulas.
#include <cmath>

#include "formats/onnx/import/roles.h"
#include "formats/onnx/import/tensor_patterns.h"

namespace cotan::onnx {
namespace {

constexpr double kLargestEpsilon = 1e-3;
constexpr size_t kMostFormulaValues = 16;
constexpr double kSmallestFill = 1e4;  // what masks are multiplied by

bool is_bias_of_one_column(const Flow& flow, const Use& use) {
  const NodeDef* product = use.node->op_type == "Add" ? flow.producer(use.partner()) : nullptr;
  if (!product || product->op_type != "MatMul" || product->inputs.size() != 2) return false;
  const Tensor* weights = flow.stored(product->inputs[1]);
  return weights && long_axes(*weights) <= 1;
}

/// A slope, or the weight or bias of a layer with one channel.
bool is_read_by_layer(const Flow& flow, const Subject& subject, const Use& use) {
  if (flow.stored(use.operand()) != &subject.value) return false;
  // An exporter may spread one zero over the channels, for every convolution that has no bias.
  const bool needs_vector = is_any(*use.node, {"Conv", "FusedConv", "ConvTranspose"}) || is_norm(*use.node);
  if (needs_vector && subject.value.shape().rank() == 0) return false;
  return is_layer(*use.node) || is_bias_of_one_column(flow, use);
}

/// Nobody writes a constant as exp(c) or sigmoid(c): these keep a learned number in its range.
bool is_kept_in_range(const Flow& flow, const Subject& subject) {
  const auto bounds = [&](const Use& use) {
    return !flow.is_data(use.result()) && is_any(*use.node, {"Exp", "Sigmoid", "Tanh", "Softplus"});
  };
  return flow.reaches(subject.name, bounds, [&](const Use& use) {
    return use.input == 0 && (is_selection(*use.node) || is_any(*use.node, {"Neg", "Min"}));
  });
}

bool is_curve(const NodeDef& node) { return is_any(node, {"Erf", "Tanh", "Sigmoid", "Clip", "Softplus"}); }
bool is_formula_step(const NodeDef& node) { return is_curve(node) || is_scaling(node) || is_any(node, {"Add", "Pow"}); }

/// The product that ends an activation of x, in which x meets itself bent, as in x * sigmoid(1.702 x) and
/// 0.5 x (1 + erf(x / sqrt(2))). Null if there is none.
const NodeDef* end_of_activation(const Flow& flow, std::string_view x) {
  std::unordered_set<std::string_view> straight = {x}, bent;
  const NodeDef* end = nullptr;
  flow.walk(x, [&](const Use& step) {
    if (end || !is_formula_step(*step.node) || straight.size() + bent.size() > kMostFormulaValues) return false;
    (is_curve(*step.node) || bent.contains(step.operand()) ? bent : straight).insert(step.result());
    if (step.node->op_type == "Mul" && bent.contains(step.operand()) && straight.contains(step.partner()))
      end = step.node;
    return true;
  });
  return end;
}

/// Whether the use is a step of such a formula, or a factor on its result. One on its argument is no part of it.
bool is_in_activation(const Flow& flow, const Use& use) {
  if (end_of_activation(flow, use.result())) return false;
  std::vector<std::string_view> starts = {use.partner()};  // each value that the use comes from may be the x
  for (size_t next = 0; next < std::min(starts.size(), kMostFormulaValues); ++next) {
    if (const NodeDef* end = end_of_activation(flow, starts[next])) {
      const auto is_end = [&](const Use& step) { return step.node == end; };
      const auto is_step = [](const Use& step) { return is_formula_step(*step.node); };
      if (end == flow.producer(use.partner()) || flow.reaches(use.result(), is_end, is_step)) return true;
    }
    const NodeDef* node = flow.producer(starts[next]);
    if (!node || !is_formula_step(*node)) continue;
    std::ranges::copy_if(node->inputs, std::back_inserter(starts),
                         [&](const auto& name) { return flow.is_data(name); });
  }
  return false;
}

/// The root of a head's width, or its reciprocal, that was typed with four decimals or rounded to 16 bits.
bool is_rounded_root(const Tensor& value) {
  const double number = element_at(value, 0);
  const bool is_reciprocal = number < 1;
  const double root = std::sqrt(2 * std::round((is_reciprocal ? 1 / (number * number) : number * number) / 2));
  const double exact = is_reciprocal ? 1 / root : root;
  if (size_of(value.dtype()) == 2) return element_at(Tensor::full({}, exact, value.dtype()), 0) == number;
  return is_short_decimal(number) && std::abs(number - exact) < 1e-4;
}

/// The sqrt(width) that a transformer multiplies its embeddings by.
bool scales_embedding(const Flow& flow, const Use& use, double number) {
  const NodeDef* lookup = use.node->op_type == "Mul" ? flow.source(use.partner()) : nullptr;
  const Tensor* table =
      lookup && lookup->op_type == "Gather" && !lookup->inputs.empty() ? flow.stored(lookup->inputs[0]) : nullptr;
  return table && table->shape().rank() == 2 && number * number == static_cast<double>(table->shape()[1]);
}

}  // namespace

bool is_learned_scalar(const Flow& flow, const Subject& subject) {
  const auto any_meeting = [&](const UseTest& test) { return std::ranges::any_of(subject.meetings, test); };
  if (any_meeting([&](const Use& use) { return is_read_by_layer(flow, subject, use); })) return true;
  if (any_meeting([](const Use& use) { return !is_arithmetic(*use.node) && !is_linear(*use.node); })) return false;

  const double number = element_at(subject.value, 0), size = std::abs(number);
  const auto is_added = [](const Use& use) { return is_any(*use.node, {"Add", "Sub", "Max"}); };
  const bool is_epsilon = size > 0 && size <= kLargestEpsilon && flow.feeds(subject.name, is_added);
  if (is_epsilon || !(size < kSmallestFill) || subject.provenance == Provenance::Literal) return false;
  if (subject.provenance == Provenance::Generated) {
    // What an exporter folds of a parameter keeps its axes, or is named after the function that was applied.
    const bool was_kept_in_range = has_word(subject.name, {"exp", "sigmoid", "tanh", "softplus"}) &&
                                   subject.name.find_first_of("/:") == std::string_view::npos;
    return was_kept_in_range || (subject.value.shape().rank() > 0 && !is_familiar(number));
  }
  if (is_kept_in_range(flow, subject)) return true;
  if (has_word(subject.name, {"eps", "epsilon"}) && number != 0 && subject.provenance == Provenance::Named)
    return false;
  if (!is_familiar(number)) return !(is_rounded_root(subject.value) && shapes_attention(flow, subject.name));

  // A familiar number is a constant, or where a parameter starts.
  const bool is_module_attribute = subject.provenance != Provenance::Named;
  const bool is_named_as_weight = has_word(subject.name, {"logit", "gate", "temperature", "tau", "slope", "alpha",
                                                          "beta", "gamma", "gain", "weight", "bias", "learned"});
  const auto does_nothing = [&](const Use& use) {
    return use.node->op_type == "Mul" ? number == 0 || number == 1 : use.node->op_type == "Add" && number == 0;
  };
  const bool is_neutral = std::ranges::all_of(flow.uses(subject.name), does_nothing);
  if (is_neutral) return true;
  const auto is_in_formula = [&](const Use& use) {
    return is_in_activation(flow, use) || scales_embedding(flow, use, number);
  };
  if (is_root_of_size(number) || any_meeting(is_in_formula) || shapes_attention(flow, subject.name)) return false;
  return is_module_attribute || is_named_as_weight;
}

}  // namespace cotan::onnx
