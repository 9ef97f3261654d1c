// Each rule looks at one node whose operands have been raised, and gives an equal value, or a null one.
#include "transforms/raise_integers.h"

#include "ops/quantized.h"
#include "ops/rewrite.h"
#include "transforms/axes.h"
#include "transforms/raise_matchers.h"

namespace cotan {
namespace {

/// So many products of 8-bit differences always fit in i32.
constexpr int64_t kMostDepth = INT32_MAX / (255 * 255);

bool is_byte(DType dtype) { return dtype == DType::U8 || dtype == DType::I8; }

/// The operands of a `Dequantize` from 8 bits to f32.
struct Dequantized {
  Value codes, scale, zero;

  Value with_codes(const Value& others) const { return dequantize_linear({others, zero}, scale); }

  /// Whether the scale and the zero are the same along every axis but this one.
  bool varies_at_most_along(int64_t axis) const {
    return scale.shape().with(axis, 1).element_count() == 1 && zero.shape().with(axis, 1).element_count() == 1;
  }
  bool is_per_tensor() const { return scale.shape().element_count() == 1 && zero.shape().element_count() == 1; }
};

std::optional<Dequantized> as_dequantized(const Value& value) {
  if (!is(value, OpKind::Dequantize) || value.dtype() != DType::F32 || !is_byte(operand(value).dtype()))
    return std::nullopt;
  return Dequantized{operand(value, 0), operand(value, 1), operand(value, 2)};
}

/// The application's op, with these codes in place of its first operand.
Value on_codes(const Application& op, const Value& codes) {
  Values operands = op.operands;
  operands[0] = codes;
  return emit(op.node.kind, operands, op.node.attributes, {{op.type().shape, codes.dtype()}});
}

Value dequantize_after_view(const Application& op, const Dequantized& x) {
  if (op.node.kind == OpKind::Transpose) {
    const Ints& order = op.attributes<TransposeAttributes>().order;
    return dequantize_linear({transpose(x.codes, order), transpose(x.zero, order)}, transpose(x.scale, order));
  }
  if (!x.is_per_tensor()) return {};
  return dequantize_linear({on_codes(op, x.codes), reshape_to(x.zero, {})}, reshape_to(x.scale, {}));
}

/// An embedding table stays 8-bit.
Value dequantize_after_gather(const Application& op, const Dequantized& x) {
  const int64_t axis = op.attributes<IndexAttributes>().axis;
  if (op[1].shape().with(axis, 1).element_count() != 1) return {};
  const auto picked = [&](const Value& all) {
    return all.shape()[axis] == 1 ? all : emit(OpKind::Gather, {all, op[1]}, op.node.attributes);
  };
  return dequantize_linear({on_codes(op, x.codes), picked(x.zero)}, picked(x.scale));
}

Value dequantize_after_concat(const Application& op, const Dequantized& first) {
  const std::optional<KnownCoding> coding = known_coding(op[0]);
  Values parts;
  for (const Value& part : op.operands) {
    if (!coding || !as_dequantized(part) || known_coding(part) != coding) return {};
    if (parts.emplace_back(operand(part)).dtype() != first.codes.dtype()) return {};
  }
  return first.is_per_tensor() ? first.with_codes(emit(OpKind::Concat, parts, op.node.attributes)) : Value();
}

Value dequantize_after_pad(const Application& op, const Dequantized& x) {
  PadAttributes padding = op.attributes<PadAttributes>();
  const std::optional<Scalar> zero = fill_value(x.zero);
  if (padding.value.as<double>() != 0 || !zero || !x.is_per_tensor()) return {};
  padding.value = *zero;
  return x.with_codes(emit(OpKind::Pad, {x.codes}, make_attributes(padding)));
}

/// `MaxPool` takes floats, so a pool of codes is spelled with casts round it.
Values dequantize_after_pool(const Application& op, const Dequantized& x) {
  const auto& pool = op.attributes<WindowAttributes>();
  if (!known_coding(op[0]) || !x.is_per_tensor()) return {};
  for (int axis = 0; axis < pool.spatial_rank(); ++axis) {
    const bool may_see_only_padding =
        pool.dilation[axis] > 1 || std::max(pool.before[axis], pool.after[axis]) >= pool.window[axis];
    if (may_see_only_padding) return {};
  }
  const Values pooled = emit_all(OpKind::MaxPool, {cast(x.codes, DType::F32)}, op.node.attributes);
  return {x.with_codes(cast(pooled[0], x.codes.dtype())), pooled[1]};
}

/// Quantizing gives back the codes that were dequantized in the same way. With a clamp between the two, the earlier
/// rounding can go instead, since rounding keeps the order of values.
Value cancel_round_trip(const Value& quantized) {
  const std::optional<KnownCoding> coding = known_coding(quantized);
  const auto undoes = [&](const Value& x) {
    return coding && is(x, OpKind::Dequantize) && known_coding(x) == coding && operand(x).dtype() == quantized.dtype();
  };
  const Value x = operand(quantized);
  if (undoes(x)) return operand(x);
  if (!is_clamp(x) || !undoes(operand(x))) return {};
  const Value earlier = operand(operand(x));
  if (!is(earlier, OpKind::Quantize) || known_coding(earlier) != coding) return {};
  const Value clamped = copy_node({x.graph(), x.node(), {operand(earlier)}})[0];
  return copy_node({x.graph(), earlier.node(), {clamped, operand(earlier, 1), operand(earlier, 2)}})[0];
}

class IntegerRaiser {
 public:
  IntegerRaiser(const Graph& source, const KeepWhole& claims)
      : claims_(claims), is_data_(input_dependent_nodes(source)) {}

  Values apply(const Application& op) const {
    const std::optional<Dequantized> first = op.operands.empty() ? std::nullopt : as_dequantized(op[0]);
    if (first && op.node.kind == OpKind::MaxPool) return dequantize_after_pool(op, *first);
    Value raised = first ? after_dequantize(op, *first) : Value();
    if (!raised && op.node.kind == OpKind::MatMul) raised = weight_only_matmul(op);
    if (!raised && op.node.kind == OpKind::Quantize) raised = cancel_round_trip(copy_node(op)[0]);
    return raised ? Values{raised} : Values();
  }

 private:
  Value after_dequantize(const Application& op, const Dequantized& first) const {
    switch (op.node.kind) {
      case OpKind::Reshape:
      case OpKind::Transpose:
      case OpKind::Slice:
      case OpKind::Reverse: return dequantize_after_view(op, first);
      case OpKind::Gather: return dequantize_after_gather(op, first);
      case OpKind::Concat: return dequantize_after_concat(op, first);
      case OpKind::Pad: return dequantize_after_pad(op, first);
      case OpKind::MatMul:
      case OpKind::Conv: return integer_product(op, first);
      default: return {};
    }
  }

  Value if_claimed(const Value& value) const { return claims_(value.graph(), value.node()) ? value : Value(); }

  Value integer_product(const Application& op, const Dequantized& x) const {
    const std::optional<Dequantized> w = as_dequantized(op[1]);
    const auto* window = find_attributes<WindowAttributes>(op.node);
    const Shape& weights = op[1].shape();
    const int64_t depth = window ? weights.with(0, 1).element_count() : weights[-2], last = weights.rank() - 1;
    if (!w || !x.is_per_tensor() || !w->varies_at_most_along(window ? 0 : last) || depth > kMostDepth) return {};
    const Value sums = if_claimed(emit(window ? OpKind::IntegerConv : OpKind::IntegerMatMul,
                                       {x.codes, w->codes, x.zero, w->zero}, op.node.attributes));
    if (!sums) return {};
    const Value scales = flatten(x.scale) * flatten(w->scale);
    return cast(sums, DType::F32) * along_axis(scales, window ? window->channel_axis() : last, sums.rank());
  }

  /// Each row of a quantized matrix is one group. Weights whose scales vary along the sum are such a matrix as they
  /// lie, which is how a backward pass meets them.
  Value weight_only_matmul(const Application& op) const {
    const std::optional<Dequantized> w = as_dequantized(op[1]);
    if (!w || op[1].rank() != 2 || is_data_[op.node.operands[1].node]) return {};
    const bool is_forward = w->varies_at_most_along(1);
    if (!is_forward && !w->varies_at_most_along(0)) return {};
    const Value codes = is_forward ? transpose(w->codes) : w->codes;
    const int64_t rows = codes.shape()[0], depth = codes.shape()[1];
    const auto per_row = [&](const Value& x) { return broadcast_to(reshape(x, {-1, 1}), {rows, 1}); };

    GroupCoding coding{.bits = 8, .group = depth, .is_signed = codes.dtype() == DType::I8};
    Values operands{op[0], cast(codes, DType::U8), per_row(w->scale)};
    if (const std::optional<Scalar> zero = fill_value(w->zero)) {
      coding.zero = zero->as<int>();
    } else {
      operands.push_back(per_row(w->zero));
    }
    return if_claimed(emit(is_forward ? OpKind::QuantizedMatMul : OpKind::QuantizedMatMulBackward, operands,
                           make_attributes(QuantizedAttributes{coding, depth, 32})));
  }

  const KeepWhole& claims_;
  std::vector<bool> is_data_;
};

}  // namespace

Graph raise_integers(const Graph& graph, const KeepWhole& claims) {
  const IntegerRaiser raiser(graph, claims);
  return simplify(rewrite(graph, [&](const Application& op, size_t) { return raiser.apply(op); }));
}

std::optional<KnownCoding> known_coding(const Value& value) {
  constexpr double kLeastScale = 0x1p-40, kGreatestScale = 0x1p40;
  const bool quantizes = is(value, OpKind::Quantize);
  if (!quantizes && !is(value, OpKind::Dequantize)) return std::nullopt;
  const Value scale = operand(value, 1), zero = operand(value, 2);
  if (scale.dtype() != DType::F32 || !is_byte(zero.dtype())) return std::nullopt;
  if (quantizes && attributes<QuantizeAttributes>(value.node()) != range_of(zero.dtype())) return std::nullopt;
  const std::optional<double> factor = number(scale), offset = number(zero);
  if (!offset || !(factor >= kLeastScale && factor <= kGreatestScale)) return std::nullopt;
  return KnownCoding{*factor, *offset};
}

bool is_clamp(const Value& value) {
  if (!is(value, OpKind::Activation)) return is(value, OpKind::Relu);
  const auto& [kind, low, high] = attributes<ActivationAttributes>(value.node());
  return kind == Activation::Clip && low <= high;
}

}  // namespace cotan
