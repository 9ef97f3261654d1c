// Brings norms and attention to forms in which MLX's fused ops follow our rules.
#include "backends/mlx/rewrites.h"
#include "ops/building.h"

namespace cotan::mlx {
namespace {

constexpr ReduceOptions kKeep{.keep_dims = true};

Value fit_norm(const Application& op) {
  Values operands;
  for (const Value& operand : op.operands) operands.push_back(widen(operand));
  Value beta;
  if (op.node.kind == OpKind::LayerNorm) {
    // MLX takes the mean out once, and a large one is rounded by more than small deviations can bear.
    operands[0] = operands[0] - mean(operands[0], {-1}, kKeep);
  } else if (operands.size() == 3) {
    beta = operands.back();
    operands.pop_back();
  }
  return cast(add_optional(emit(op.node.kind, operands, op.node.attributes), beta), op.type().dtype);
}

/// Which keys each query sees, or null for all.
Value visible_keys(const Application& op) {
  const auto& options = op.attributes<AttentionAttributes>();
  Value visible = options.has_mask ? op[options.mask_operand()] : Value();
  if (!options.left && !options.right) return visible;
  const Shape square{1, 1, op[0].shape()[1], op[1].shape()[1]};
  const Value ahead = op.graph.iota(square, 3, DType::I32) - op.graph.iota(square, 2, DType::I32);
  const auto bound = [](int64_t distance) { return std::clamp<int64_t>(distance, INT32_MIN, INT32_MAX); };
  const auto restrict_to = [&](const Value& allowed) { visible = visible ? visible & allowed : allowed; };
  if (options.left) restrict_to(ahead >= bound(options.offset - *options.left));
  if (options.right) restrict_to(ahead <= bound(options.offset + *options.right));
  return visible;
}

Value fit_attention(const Application& op) {
  const auto& options = op.attributes<AttentionAttributes>();
  const auto swap_heads = [](const Value& x) { return transpose(x, {0, 2, 1, 3}); };
  // MLX's causal mask aligns the last query with the last key.
  const int64_t earlier_keys = op[1].shape()[1] - op[0].shape()[1];
  const bool is_causal = !options.has_mask && !options.left && options.right && earlier_keys >= 0 &&
                         options.offset + *options.right == earlier_keys;
  const Value visible = is_causal ? Value() : visible_keys(op);

  // In f32, since MLX keeps the scores in the operands' type wherever it has no fused kernel for the sizes.
  Values operands{swap_heads(widen(op[0])), swap_heads(widen(op[1])), swap_heads(widen(op[2]))};
  if (visible) operands.push_back(visible);
  Value y = emit_own(FusedAttention{options.scale, is_causal}, operands,
                     {operands[0].shape().with(3, op[2].shape()[3]), DType::F32});
  if (visible) y = where(reduce_max(visible, {3}, kKeep), y, 0);
  return cast(swap_heads(y), op.type().dtype);
}

}  // namespace

bool has_fused_form(const Graph& graph, const Node& node) {
  const Types operands = operand_types(graph, node);
  if (std::ranges::any_of(operands, [](const TensorType& type) { return is_empty(type) || type.dtype == DType::F64; }))
    return false;
  // MLX's attention has no dropout, and does not promise that the lowest float stays finite as a bias.
  if (const auto* options = find_attributes<AttentionAttributes>(node))
    return options->dropout == 0 && !options->has_bias && operands[0].shape[1] <= INT32_MAX / operands[1].shape[1];
  return true;
}

Graph fit_composites(const Graph& graph) {
  const ValueMap<int> uses = count_uses(graph);
  return rewrite(graph, [&](const Application& op, size_t index) -> Values {
    if (op.node.kind == OpKind::LayerNorm || op.node.kind == OpKind::RmsNorm) return {fit_norm(op)};
    if (op.node.kind != OpKind::Attention) return {};
    // The fused op keeps to itself the statistics that a backward op needs.
    const auto node = static_cast<uint32_t>(index);
    if (uses[{node, 1}] + uses[{node, 2}] > 0) return op_of(op.node).decompose(op);
    return {fit_attention(op), Value(), Value()};
  });
}

}  // namespace cotan::mlx
