// Keeps each quantized value paired with its float, from the op that rounds it to the op that makes it a float again.
#include "formats/onnx/import/straight_through.h"

#include "ops/integer.h"

namespace cotan::onnx {
namespace {

constexpr size_t kAll = SIZE_MAX;

/// An op that means the same on floats as on integers.
struct Carrier {
  std::string_view op_type;
  size_t data_inputs = 1;         ///< Later inputs are sizes and the like, whatever their type.
  std::optional<size_t> indices;  ///< One among the first that is no data either.
};
// clang-format off
constexpr Carrier kCarriers[] = {
    {"Reshape"}, {"Flatten"}, {"Squeeze"}, {"Unsqueeze"}, {"Transpose"}, {"DepthToSpace"}, {"SpaceToDepth"},
    {"Slice"}, {"Split"}, {"Expand"}, {"Tile"}, {"CenterCropPad"}, {"Trilu"}, {"Pad", 3}, {"Concat", kAll},
    {"Gather"}, {"GatherElements"}, {"GatherND"}, {"Compress"}, {"Where", kAll}, {"TopK"},
    {"Resize"}, {"Upsample"}, {"MaxPool"}, {"GlobalMaxPool"}, {"ReduceMax"}, {"ReduceMin"}, {"ReduceMean"}, {"ReduceSum"},
    {"Relu"}, {"Clip", kAll}, {"Max", kAll}, {"Min", kAll}, {"Add", kAll}, {"Sub", kAll}, {"Mul", kAll},
    {"Div", kAll}, {"Neg"}, {"Abs"}, {"CumSum"}, {"ScatterElements", 3, 1}, {"ScatterND", 3, 1}, {"TensorScatter", 2},
};
// clang-format on

}  // namespace

Value cast_straight_through(const Call& op, const Value& x, DType dtype) {
  Value result = cast(x, dtype);
  const Value source = op.unrounded(x);
  if (!source) return result;
  if (is_float(dtype)) return straight_through(result, cast(source, dtype));
  if (is_integer(dtype)) op.set_unrounded(result, source);
  return result;
}

void carry_unrounded(const Call& op, const Items& results) {
  const auto is_quantized = [&](const Item& input) { return input.tensor && op.unrounded(input.tensor); };
  if (std::ranges::none_of(op.items(), is_quantized)) return;
  const auto* carrier = std::ranges::find(kCarriers, op.node.op_type, &Carrier::op_type);
  if (carrier == std::end(kCarriers)) return;

  Items inputs = op.items();
  bool carries = false;
  for (size_t i = 0; i < std::min(carrier->data_inputs, inputs.size()); ++i) {
    const Value input = inputs[i].tensor;
    if (!input || i == carrier->indices || input.dtype() != results[0].tensor.dtype()) continue;
    carries = carries || is_quantized(input);
    inputs[i] = cast(is_quantized(input) ? op.unrounded(input) : input, DType::F32);
  }
  if (!carries) return;
  const Items floats = op.with_inputs(std::move(inputs)).build();
  for (size_t i = 0; i < results.size(); ++i) {
    if (floats[i].tensor && is_float(floats[i].tensor.dtype())) op.set_unrounded(results[i].tensor, floats[i].tensor);
  }
}

}  // namespace cotan::onnx
