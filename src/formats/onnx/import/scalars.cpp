// Tells a learned number, such as a logit scale or a gate, from the epsilons and factors of a model's formulas.
#include <cmath>

#include "formats/onnx/import/roles.h"
#include "formats/onnx/import/tensor_patterns.h"

namespace cotan::onnx {
namespace {

constexpr double kLargestEpsilon = 1e-3;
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
  const bool needs_vector = is_any(*use.node, {"Conv", "ConvTranspose"}) || is_norm(*use.node);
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

/// Whether the use lies in a formula that takes a value, bends it, and combines it with that value again, as
/// x * sigmoid(1.702 x) and 0.5 x (1 + erf(x / sqrt(2))) do.
bool is_in_activation(const Flow& flow, const Use& use) {
  constexpr size_t kMostValues = 16;
  const auto is_curve = [](const NodeDef& node) {
    return is_any(node, {"Erf", "Tanh", "Sigmoid", "Clip", "Softplus"});
  };
  const auto is_part = [&](const NodeDef& node) {
    return is_curve(node) || is_scaling(node) || is_any(node, {"Add", "Pow"});
  };
  // Each value that the use comes from may be the x. It is if it reaches one product both bent and as it is.
  std::vector<std::string_view> starts = {use.partner()};
  for (size_t next = 0; next < starts.size() && next < kMostValues; ++next) {
    std::unordered_set<std::string_view> straight = {starts[next]}, bent;
    bool is_combined = false;
    flow.walk(starts[next], [&](const Use& step) {
      if (!is_part(*step.node) || straight.size() + bent.size() > kMostValues) return false;
      (is_curve(*step.node) || bent.contains(step.operand()) ? bent : straight).insert(step.result());
      is_combined |= step.node->op_type == "Mul" && bent.contains(step.operand()) && straight.contains(step.partner());
      return true;
    });
    if (is_combined) return true;
    const NodeDef* node = flow.producer(starts[next]);
    if (!node || !is_part(*node)) continue;
    std::ranges::copy_if(node->inputs, std::back_inserter(starts),
                         [&](const auto& name) { return flow.is_data(name); });
  }
  return false;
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
  if (!is_familiar(number)) return !has_word(subject.name, {"eps", "epsilon"});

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
