// Importers for the matmuls and convolutions of 8-bit integers. They run on the float matmul, in pieces so short that
// it is exact, and the precision policies leave a product of integers as it is.
#include "formats/onnx/import/ops/quantization.h"
#include "formats/onnx/import/ops/windows.h"

namespace cotan::onnx {
namespace {

/// Products of two 8-bit differences reach 255^2, so f32 holds the sum of this many exactly.
constexpr int64_t kExactDepth = 256;

struct Sums {
  Value exact;   ///< In i32.
  Value floats;  ///< The same in f32, which rounds large ones but has a derivative.

  Sums with_bias(const Value& bias) const { return {exact + bias, floats + cast(bias, DType::F32)}; }
};

Value as_integers(const Call& op, const Sums& sums) {
  op.set_unrounded(sums.exact, sums.floats);
  return sums.exact;
}

Value as_floats(const Call& op, const Sums& sums) {
  return cast_straight_through(op, as_integers(op, sums), DType::F32);
}

Sums exact_matmul(const Call& op, const Value& a, const Value& b) {
  const int64_t inner = b.rank() == 1 ? 0 : -2, depth = a.shape()[-1];
  op.check(b.shape()[inner] == depth, "inner sizes differ: {} x {}", a.shape(), b.shape());
  Sums total;
  for (int64_t first = 0; first < depth || !total.exact; first += kExactDepth) {
    const Range part{first, first + kExactDepth};
    const Value piece = matmul(slice(a, -1, part), slice(b, inner, part));
    total = {add_optional(total.exact, cast(piece, DType::I32)), add_optional(total.floats, piece)};
  }
  return total;
}

/// Moves the elements of each window of [N, C, ...], which is already padded, into the channels.
Value unfold(Value x, const Window& window) {
  for (size_t i = 0; i < window.rank(); ++i) {
    const int64_t axis = 2 + i, starts = x.shape()[axis] - window.extent(i) + 1;
    Values taps;
    for (int64_t first = 0; first < window.extent(i); first += window.dilation[i])
      taps.push_back(slice(x, axis, {first, first + starts, window.stride[i]}));
    x = concat(taps, 1);
  }
  return x;
}

/// A matmul, since a device may convolve by transforms, such as Winograd's, that are not exact.
Sums exact_conv(const Call& op, const Value& x, const Value& w) {
  const ConvOptions options = conv_options(op, x, w);
  const Shape result = conv(x, w, options).shape();
  const Window window{kernel_sizes(op, w), options.stride, options.dilation, options.padding};
  Ints before(2), after(2);
  before.insert(before.end(), window.padding.begin(), window.padding.begin() + window.rank());
  after.insert(after.end(), window.padding.begin() + window.rank(), window.padding.end());
  const int64_t groups = options.groups;
  const Value planes = reshape_to(x, x.shape().with(0, result[0] * groups).with(1, w.shape()[1]));
  const Value columns = flatten(unfold(pad(planes, before, after), window), 2);
  // The weights are one window, and so unfold in the same order.
  const Value rows = unfold(w, {window.size, window.stride, Ints(window.rank(), 1)});
  const int64_t depth = rows.shape()[1];
  const Sums sums = exact_matmul(op, reshape(rows, {groups, result[1] / groups, depth}),
                                 reshape(columns, {result[0], groups, depth, columns.shape()[2]}));
  return {reshape_to(sums.exact, result), reshape_to(sums.floats, result)};
}

/// For the QLinear ops, whose inputs are three triples of a tensor, its scale and its zero point, less the result.
Value requantize(const Call& op, const Sums& sums, int64_t first_axis, int64_t second_axis) {
  const int rank = sums.exact.rank();
  const auto scale = [&](size_t input, int64_t axis) { return per_axis(cast(op[input], DType::F32), axis, rank); };
  const Value factor = scale(1, first_axis) * scale(4, second_axis) / scale(6, first_axis);
  return quantize(op, as_floats(op, sums) * factor, per_axis(op[7], first_axis, rank), op.element_type(7));
}

Value integer_matmul(const Call& op) {
  return as_integers(op, exact_matmul(op, centred(op, 0, 2, -2), centred(op, 1, 3, -1)));
}

Value integer_conv(const Call& op) {
  return as_integers(op, exact_conv(op, centred(op, 0, 2, 1), centred(op, 1, 3, 0)));
}

Value quantized_matmul(const Call& op) {
  return requantize(op, exact_matmul(op, centred(op, 0, 2, -2), centred(op, 3, 5, -1)), -2, -1);
}

Value quantized_conv(const Call& op) {
  Sums sums = exact_conv(op, centred(op, 0, 2, 1), centred(op, 3, 5, 0));
  if (op.has_input(8)) sums = sums.with_bias(along_axis(op.of_rank(8, 1), 1, sums.exact.rank()));
  return requantize(op, sums, 1, 1);
}

/// Gives floats if it has no scale for its result.
Value quantized_gemm(const Call& op) {
  const Value a = centred(op, 0, 2, 0), b = centred(op, 3, 5, op.flag("transB") ? 0 : 1);
  Sums sums = exact_matmul(op, op.flag("transA") ? transpose(a) : a, op.flag("transB") ? transpose(b) : b);
  if (op.has_input(6)) sums = sums.with_bias(op[6]);
  const Value factor = op[1] * op[4] * op.real("alpha", 1);
  if (!op.has_input(7)) return as_floats(op, sums) * factor;
  return quantize(op, as_floats(op, sums) * (factor / op[7]), op[8], op.element_type(8));
}

constexpr Importer kImporters[] = {
    {"ConvInteger", integer_conv, "x w x_zero w_zero", kConvAttributes},
    {"MatMulInteger", integer_matmul, "a b a_zero b_zero"},
    {"QGemm", quantized_gemm, "a a_scale a_zero b b_scale b_zero bias y_scale y_zero", "alpha transA transB",
     kMicrosoftDomain},
    {"QLinearConv", quantized_conv, "x x_scale x_zero w w_scale w_zero y_scale y_zero bias", kConvAttributes},
    {"QLinearMatMul", quantized_matmul, "a a_scale a_zero b b_scale b_zero y_scale y_zero"},
};

}  // namespace

Importers integer_product_importers() { return kImporters; }

}  // namespace cotan::onnx
