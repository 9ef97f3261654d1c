// Reads the logits backwards, from the cap to the product.
#include "train/fused_output.h"

#include <cmath>
#include <map>

#include "ops/linear_cross_entropy.h"
#include "ops/rewrite.h"
#include "transforms/raise_matchers.h"

namespace cotan {
namespace {

using Settings = LinearCrossEntropyAttributes;

// Fewer logits in a row are no larger than a hidden layer's results, and there is nothing to save.
constexpr int64_t kFewestClasses = 1024;

bool keeps_last_axis(const Value& x) {
  const Value from = operand(x);
  return x.rank() > 0 && from.rank() > 0 && from.shape()[-1] == x.shape()[-1];
}

/// Looks through what changes only the rounding, or how the rows are grouped.
Value same_rows(Value x) {
  while ((is(x, OpKind::Reshape) && keeps_last_axis(x)) || (is(x, OpKind::Cast) && is_float(operand(x).dtype())))
    x = operand(x);
  return x;
}

/// Takes the constant factors off `x`, and gives their product.
double take_scale(Value& x) {
  double scale = 1;
  for (x = same_rows(x); is(x, OpKind::Mul) || is(x, OpKind::Div); x = same_rows(x)) {
    const size_t side = is(x, OpKind::Mul) && number(operand(x, 0)) ? 0 : 1;
    const std::optional<double> factor = number(operand(x, side));
    if (!factor) break;
    scale *= is(x, OpKind::Mul) ? *factor : 1 / *factor;
    x = operand(x, 1 - side);
  }
  return scale;
}

/// Takes a bias off `x`, and gives it as a vector. Null if there is none.
Value take_bias(Value& x) {
  if (!is(x, OpKind::Add)) return {};
  for (const size_t side : {1, 0}) {
    const Value bias = bare(operand(x, side)), rest = same_rows(operand(x, 1 - side));
    const bool is_product = is(rest, OpKind::MatMul) || is(rest, OpKind::QuantizedMatMul);
    if (!is_product || bias.shape()[-1] != x.shape()[-1] || bias.shape().element_count() != x.shape()[-1]) continue;
    x = rest;
    return flatten(bias);
  }
  return {};
}

/// Devices multiply by such weights' codes, where the fused op would need all of them as floats.
bool is_dequantized(Value weights) {
  while (op_of(weights.node()).op_class == OpClass::View || is(weights, OpKind::Cast)) weights = operand(weights);
  return is(weights, OpKind::Dequantize);
}

/// The op's operands for a product's weights. None for anything else, or if the rows do not all share one matrix.
Values weights_of(const Value& product, Settings& settings) {
  if (is(product, OpKind::QuantizedMatMul)) {
    const QuantizedMatrix w =
        matrix_of({product.graph(), product.node(), values_of(product.node().operands, product.graph())});
    settings.quantized = {w.attributes.coding, w.depth(), 32};
    return w.stored;
  }
  if (!is(product, OpKind::MatMul)) return {};
  const Value weights = skip(OpKind::Broadcast, operand(product, 1));
  const Shape matrix{operand(product, 0).shape()[-1], product.shape()[-1]};
  const bool is_one_matrix = weights.shape()[-1] == matrix[1] && weights.shape()[-2] == matrix[0] &&
                             weights.shape().element_count() == matrix.element_count();
  if (!is_one_matrix || is_dequantized(weights)) return {};
  return {transpose(reshape_to(weights, matrix))};
}

/// The backward op that differentiating has made of a forward one, or null.
Value backward_losses(Graph& graph, const Node& forward, uint32_t first) {
  for (uint32_t index = first; index < graph.nodes().size(); ++index) {
    const Node& node = graph.nodes()[index];
    if (node.kind == OpKind::LinearCrossEntropyBackward && node.attributes == forward.attributes &&
        std::equal(forward.operands.begin(), forward.operands.end(), node.operands.begin()))
      return graph.value({index, Settings::kLossesResult});
  }
  return {};
}

}  // namespace

std::optional<FusedOutput> fuse_output_layer(const Value& logits, const Value& labels, int64_t ignore_index,
                                             double smoothing) {
  if (logits.shape()[-1] < kFewestClasses) return std::nullopt;
  Settings settings{.ignore_index = ignore_index, .smoothing = smoothing};
  Value product = logits;
  settings.scale = take_scale(product);
  if (is(product, OpKind::Tanh)) {
    settings.cap = settings.scale;
    product = operand(product);
    settings.scale *= take_scale(product);
    if (settings.cap <= 0) return std::nullopt;
  }
  if (!std::isfinite(settings.scale)) return std::nullopt;
  const Value bias = take_bias(product);
  settings.has_bias = bool(bias);
  const Values weights = weights_of(product, settings);
  if (weights.empty()) return std::nullopt;

  const NameScope scope(logits.graph(), product.node().name);
  const Value x = operand(product);
  Values operands{reshape_to(x, {labels.shape().element_count(), x.shape()[-1]}), flatten(labels)};
  if (bias) operands.push_back(bias);
  operands.insert(operands.end(), weights.begin(), weights.end());
  const Values results = emit_all(OpKind::LinearCrossEntropy, operands, make_attributes(settings));
  return FusedOutput{cast(reshape_like(results[0], labels), logits.dtype()), reshape_like(results[1], labels)};
}

Value from_backward_pass(const Value& loss) {
  Graph& graph = loss.graph();
  const uint32_t end = loss.id().node + 1;
  std::map<ValueId, Value> replaced;
  for (uint32_t index = 0; index < end; ++index) {
    const Node& node = graph.nodes()[index];
    if (node.kind == OpKind::LinearCrossEntropy) {
      if (const Value losses = backward_losses(graph, node, end)) replaced[{index, 0}] = losses;
    } else if (std::ranges::any_of(node.operands, [&](ValueId id) { return replaced.contains(id); })) {
      const NameScope scope(graph, node.name);
      Application op{graph, node};
      for (const ValueId id : node.operands)
        op.operands.push_back(replaced.contains(id) ? replaced[id] : graph.value(id));
      uint32_t result = 0;
      for (const Value& copy : copy_node(op)) replaced[{index, result++}] = copy;
    }
  }
  return replaced.contains(loss.id()) ? replaced[loss.id()] : loss;
}

}  // namespace cotan
