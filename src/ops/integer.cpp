// Quantizing, dequantizing, and the exact products of 8-bit integers.
#include "ops/integer.h"

#include "ops/family.h"
#include "ops/matrices.h"
#include "ops/window.h"

namespace cotan {
namespace {

/// Products of two 8-bit differences reach 255^2, so f32 holds the sum of this many exactly.
constexpr int64_t kExactDepth = 256;

Shape single(const Shape& shape) { return Ints(shape.rank(), 1); }

void check_zero(const TensorType& zero, DType codes, const Shape& shape, const Check& check) {
  check(zero.dtype == codes, "the zero point {} does not have the type of the codes, {}", zero, codes);
  check_broadcasts(zero, shape, "the zero point", check);
}

Types infer_quantize(const Node& node, const Types& operands, const Check& check) {
  check_count(operands, 3, check);
  const TensorType &x = operands[0], &scale = operands[1], &zero = operands[2];
  check.is_float(x);
  check(scale.dtype == x.dtype, "types differ: {} and the scale {}", x, scale);
  check_broadcasts(scale, x.shape, "the scale", check);
  check_broadcasts(zero, x.shape, "the zero point", check);
  check(is_integer(zero.dtype) && size_of(zero.dtype) <= 2, "the zero point {} is not of 8 or 16 bits", zero);
  const QuantizeAttributes &range = attributes<QuantizeAttributes>(node), all = range_of(zero.dtype);
  check(all.lowest <= range.lowest && range.lowest <= range.highest && range.highest <= all.highest,
        "{} does not hold {}", zero.dtype, describe(range));
  return {{x.shape, zero.dtype}};
}

Values decompose_quantize(const Application& op) {
  const auto [lowest, highest] = op.attributes<QuantizeAttributes>();
  const Value steps = round(widen(op[0] / op[1]));
  return {cast(minimum(maximum(steps + cast(op[2], steps.dtype()), lowest), highest), op.type().dtype)};
}

Types infer_dequantize(const Node& /*node*/, const Types& operands, const Check& check) {
  check_count(operands, 3, check);
  const TensorType &codes = operands[0], &scale = operands[1];
  check(is_integer(codes.dtype), "needs integers, but was given {}", codes);
  check.is_float(scale);
  check_broadcasts(scale, codes.shape, "the scale", check);
  check_zero(operands[2], codes.dtype, codes.shape, check);
  return {{codes.shape, scale.dtype}};
}

Value centred(const Value& codes, const Value& zero, DType dtype = DType::F32) {
  return cast(codes, dtype) - cast(zero, dtype);
}

Values decompose_dequantize(const Application& op) {
  const Value scale = widen(op[1]);
  return {cast(centred(op[0], op[2], scale.dtype()) * scale, op.type().dtype)};
}

Values batch_elements(const Application& op, const Mapped& mapped, int64_t size) {
  const Value x = with_batch(op[0], mapped[0], size);
  return emit_all(op.node.kind, {x, with_rank(op[1], x.rank()), with_rank(op[2], x.rank())}, op.node.attributes);
}

Types infer_dynamic(const Node& /*node*/, const Types& operands, const Check& check) {
  check_count(operands, 1, check);
  check.is_float(operands[0]);
  return {{operands[0].shape, DType::U8}, {{}, operands[0].dtype}, {{}, DType::U8}};
}

Values decompose_dynamic(const Application& op) {
  const Value x = stop_gradient(op[0]), lowest = minimum(reduce_min(x), 0), span = maximum(reduce_max(x), 0) - lowest;
  const Value scale = where(equal(span, 0), 1, span / 255), zero = cast(round(-lowest / scale), DType::U8);
  return {quantize_linear(x, scale, zero, range_of(DType::U8)), scale, zero};
}

/// The sums of `kind`, which has the same rule for shapes on floats.
Types infer_sums(OpKind kind, const Node& node, const Types& operands, const Check& check) {
  check_count(operands, 4, check);
  for (const TensorType& factor : {operands[0], operands[1]})
    check(factor.dtype == DType::U8 || factor.dtype == DType::I8, "{} is not 8-bit", factor);
  const Types floats{{operands[0].shape, DType::F32}, {operands[1].shape, DType::F32}};
  return {{op_of(kind).infer({kind, {}, {}, {}, node.attributes}, floats, check)[0].shape, DType::I32}};
}

Types infer_matmul(const Node& node, const Types& operands, const Check& check) {
  Types sums = infer_sums(OpKind::MatMul, node, operands, check);
  check_zero(operands[2], operands[0].dtype, operands[0].shape.with(-1, 1), check);
  check_zero(operands[3], operands[1].dtype, operands[1].shape.with(-2, 1), check);
  return sums;
}

Types infer_conv(const Node& node, const Types& operands, const Check& check) {
  Types sums = infer_sums(OpKind::Conv, node, operands, check);
  const Shape& w = operands[1].shape;
  check_zero(operands[2], operands[0].dtype, single(w), check);
  check_zero(operands[3], operands[1].dtype, single(w).with(0, w[0]), check);
  return sums;
}

/// Runs on the float matmul, which every device has, in pieces so short that it is exact.
Value exact_matmul(const Value& a, const Value& b) {
  Value sums;
  for (int64_t first = 0; first < a.shape()[-1] || !sums; first += kExactDepth) {
    const Range part{first, first + kExactDepth};
    sums = add_optional(sums, cast(matmul(slice(a, -1, part), slice(b, -2, part)), DType::I32));
  }
  return sums;
}

Values decompose_matmul(const Application& op) { return {exact_matmul(centred(op[0], op[2]), centred(op[1], op[3]))}; }

Values batch_matmul(const Application& op, const Mapped& mapped, int64_t size) {
  if (mapped[1] || mapped[3]) return batch_leading(op, mapped, size);
  if (!mapped[2]) return {integer_matmul({op[0], op[2]}, {op[1], op[3]})};
  // Kernels take one zero for all rows, so those of the entries are taken off afterwards.
  const Value column_sums = sum(centred(op[1], op[3], DType::I32), {-2}, {.keep_dims = true});
  return {integer_matmul({op[0]}, {op[1], op[3]}) - cast(op[2], DType::I32) * column_sums};
}

/// Moves the elements of each window of [N, C, ...], which is already padded, into the channels.
Value unfold(Value x, const WindowAttributes& window) {
  for (int i = 0; i < window.spatial_rank(); ++i) {
    const int64_t axis = 2 + i, starts = x.shape()[axis] - reach(window, i) + 1;
    Values taps;
    for (int64_t first = 0; first < reach(window, i); first += window.dilation[i])
      taps.push_back(slice(x, axis, {first, first + starts, window.stride[i]}));
    x = concat(taps, 1);
  }
  return x;
}

/// A matmul, since a device may convolve by transforms, such as Winograd's, that are not exact.
Values decompose_conv(const Application& op) {
  const auto& window = op.attributes<WindowAttributes>();
  const Value x = move_axis(centred(op[0], op[2]), window.channel_axis(), 1), w = centred(op[1], op[3]);
  const int64_t samples = x.shape()[0], groups = window.groups, outputs = w.shape()[0];
  Ints before(2), after(2), sizes{samples, outputs};
  before.insert(before.end(), window.before.begin(), window.before.end());
  after.insert(after.end(), window.after.begin(), window.after.end());
  for (const int64_t size : spatial_shape(window, op.type().shape)) sizes.push_back(size);

  const Value planes = reshape_to(x, x.shape().with(0, samples * groups).with(1, w.shape()[1]));
  const Value columns = flatten(unfold(pad(planes, before, after), window), 2);
  // The weights are one window, and so unfold in the same order.
  const Value rows = unfold(w, {window.window, window.stride, Ints(window.spatial_rank(), 1)});
  const int64_t depth = rows.shape()[1];
  const Value sums = exact_matmul(reshape_to(rows, {groups, outputs / groups, depth}),
                                  reshape_to(columns, {samples, groups, depth, columns.shape()[2]}));
  return {move_axis(reshape_to(sums, sizes), 1, window.channel_axis())};
}

Value zero_of(const Codes& x) {
  return with_rank(x.zero ? x.zero : zeros(x.codes.graph(), {{}, x.codes.dtype()}), x.codes.rank());
}

/// Reshapes or broadcasts the codes by `change`, and their zeros too unless there is just one.
Codes changed(const Codes& x, const std::function<Value(const Value&)>& change) {
  const Value zero = zero_of(x);
  return {change(x.codes), zero.shape().element_count() == 1 ? reshape_to(zero, {}) : change(zero)};
}

Value emit_matmul(const Codes& a, const Codes& b) {
  return emit(OpKind::IntegerMatMul, {a.codes, b.codes, zero_of(a), zero_of(b)});
}

}  // namespace

std::string describe(const QuantizeAttributes& range) { return fmt::format("{}..{}", range.lowest, range.highest); }

QuantizeAttributes range_of(DType codes) {
  const int levels = 1 << (8 * size_of(codes)), lowest = is_signed_integer(codes) ? -levels / 2 : 0;
  return {lowest, lowest + levels - 1};
}

Ops integer_ops() {
  return {
      {.kind = OpKind::Quantize,
       .name = "quantize",
       .infer = infer_quantize,
       .decompose = decompose_quantize,
       .batch = batch_elements},
      {.kind = OpKind::Dequantize,
       .name = "dequantize",
       .infer = infer_dequantize,
       .decompose = decompose_dequantize,
       .batch = batch_elements},
      {.kind = OpKind::DynamicQuantize,
       .name = "dynamic_quantize",
       .infer = infer_dynamic,
       .decompose = decompose_dynamic},
      {.kind = OpKind::IntegerMatMul,
       .name = "integer_matmul",
       .infer = infer_matmul,
       .decompose = decompose_matmul,
       .batch = batch_matmul,
       .flops = [](const Node& node, const Types& operands) { return op_of(OpKind::MatMul).flops(node, operands); }},
      {.kind = OpKind::IntegerConv,
       .name = "integer_conv",
       .infer = infer_conv,
       .decompose = decompose_conv,
       .batch = [](const Application& op, const Mapped& mapped,
                   int64_t size) { return batch_into_samples(op, mapped, size, 1); },
       .flops =
           [](const Node& node, const Types& operands) {
             return 2.0 * node.results[0].shape.element_count() * operands[1].shape.with(0, 1).element_count();
           }},
  };
}

Value quantize_linear(const Value& x, const Value& scale, const Value& zero, const QuantizeAttributes& range) {
  return emit(OpKind::Quantize, {x, with_rank(scale, x.rank()), with_rank(zero, x.rank())}, make_attributes(range));
}

Value dequantize_linear(const Codes& x, const Value& scale) {
  return emit(OpKind::Dequantize, {x.codes, with_rank(scale, x.codes.rank()), zero_of(x)});
}

Values quantize_dynamically(const Value& x) { return emit_all(OpKind::DynamicQuantize, {x}); }

Value integer_matmul(const Codes& a, const Codes& b) {
  const Check check("integer_matmul", a.codes);
  const Shape left = a.codes.shape(), right = b.codes.shape();
  check(left.rank() > 0 && right.rank() > 0, "a scalar is no matrix: {} x {}", left, right);
  check(left[-1] == right[right.rank() == 1 ? 0 : -2], "inner sizes differ: {} x {}", left, right);
  if (right.rank() == 1) return squeeze(integer_matmul(a, {unsqueeze(b.codes, {1}), b.zero}), {-1});
  if (left.rank() == 1) return squeeze(integer_matmul({unsqueeze(a.codes, {0}), a.zero}, b), {-2});

  const Shape leading = broadcast_shapes(leading_axes(left), leading_axes(right), check);
  const auto spread = [&](const Value& x) {
    return broadcast_to(x, with_matrix(leading, x.shape()[-2], x.shape()[-1]));
  };
  if (leading_axes(right).element_count() != 1) return emit_matmul(changed(a, spread), changed(b, spread));
  // Shared weights: one tall product.
  const auto stacked = [&](const Value& x) {
    const int64_t width = x.shape()[-1];
    return reshape_to(broadcast_to(x, left.with(-1, width)), {leading.element_count() * left[-2], width});
  };
  const auto matrix = [](const Value& x) { return reshape_to(x, {x.shape()[-2], x.shape()[-1]}); };
  return reshape_to(emit_matmul(changed(a, stacked), changed(b, matrix)), with_matrix(leading, left[-2], right[-1]));
}

Value integer_conv(const Codes& x, const Codes& w, const WindowAttributes& window) {
  return emit(OpKind::IntegerConv, {x.codes, w.codes, zero_of(x), zero_of(w)}, make_attributes(window));
}

}  // namespace cotan
