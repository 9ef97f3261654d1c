// Importers for the ops that ONNX Runtime's quantizer puts between integer products. Each dequantizes, computes in f32,
// and quantizes again. Their inputs are triples of a tensor, its scale and its zero point, and the last two of the
// result.
#include "formats/onnx/import/ops/quantization.h"
#include "formats/onnx/import/ops/windows.h"

namespace cotan::onnx {
namespace {

/// The floats that the triple from `first` on stands for.
Value real(const Call& op, size_t first) {
  return dequantize(op, codes_of(op, first, first + 2, 0), reshape(op[first + 1], {}));
}

/// Quantizes `y` by the pair from `scale` on, to the type of the input `like`.
Value quantized(const Call& op, const Value& y, size_t scale, size_t like = 0) {
  const Value zero_point = op.has_input(scale + 1) ? reshape(op[scale + 1], {}) : Value();
  return quantize(op, y, reshape(op[scale], {}), zero_point, op.element_type(like));
}

Value concatenate(const Call& op) {
  Values parts = {real(op, 2)};
  for (size_t first = 5; first < op.input_count(); first += 3) parts.push_back(real(op, first));
  return quantized(op, concat(parts, op.integer("axis")), 0, 2);
}

Value average_pool(const Call& op) { return quantized(op, avgpool(real(op, 0), pool_options(op)), 3); }

Value global_average_pool(const Call& op) {
  return quantized(op, mean(real(op, 0), spatial_axes(op), {.keep_dims = true}), 3);
}

/// Before opset 13 a softmax treats all axes from `axis` on as one.
Value quantized_softmax(const Call& op) {
  const Value x = real(op, 0);
  const int64_t axis = op.axis(x.rank(), -1);
  return quantized(op, reshape_like(softmax(op.integer("opset") < 13 ? flatten(x, axis) : x, axis), x), 3);
}

constexpr std::string_view kUnary = "x x_scale x_zero y_scale y_zero";
constexpr std::string_view kBinary = "a a_scale a_zero b b_scale b_zero y_scale y_zero";

constexpr Importer kImporters[] = {
    {"QLinearAdd", [](const Call& op) { return quantized(op, real(op, 0) + real(op, 3), 6); }, kBinary, "",
     kMicrosoftDomain},
    {"QLinearAveragePool", average_pool, kUnary,
     "auto_pad ceil_mode channels_last=0 count_include_pad kernel_shape pads strides", kMicrosoftDomain},
    {"QLinearConcat", concatenate, "...", "axis", kMicrosoftDomain},
    {"QLinearGlobalAveragePool", global_average_pool, kUnary, "channels_last=0", kMicrosoftDomain},
    {"QLinearLeakyRelu",
     [](const Call& op) { return quantized(op, leaky_relu(real(op, 0), op.real("alpha", 0.01)), 3); }, kUnary, "alpha",
     kMicrosoftDomain},
    {"QLinearMul", [](const Call& op) { return quantized(op, real(op, 0) * real(op, 3), 6); }, kBinary, "",
     kMicrosoftDomain},
    {"QLinearSigmoid", [](const Call& op) { return quantized(op, sigmoid(real(op, 0)), 3); }, kUnary, "",
     kMicrosoftDomain},
    {"QLinearSoftmax", quantized_softmax, kUnary, "axis opset", kMicrosoftDomain},
    {"QLinearWhere", [](const Call& op) { return quantized(op, where(op[0], real(op, 1), real(op, 4)), 7, 1); },
     "condition a a_scale a_zero b b_scale b_zero y_scale y_zero", "", kMicrosoftDomain},
};

}  // namespace

Importers quantized_operator_importers() { return kImporters; }

}  // namespace cotan::onnx
