// Writing a Fourier transform as the standard's DFT.
#include "formats/onnx/export/fourier.h"

#include <bit>

#include "ops/fourier.h"

namespace cotan::onnx {
namespace {

const FourierAttributes& transform_of(const Value& value) { return attributes<FourierAttributes>(value.node()); }

/// What DFT's result must still be multiplied by, since it divides an inverse by the length.
double remaining_scale(const FourierAttributes& transform) {
  return transform.is_inverse ? transform.scale / (1.0 / transform.length) : transform.scale;
}

}  // namespace

bool suits_dft(const Node& fourier, int64_t opset) {
  return opset >= 17 && std::has_single_bit<uint64_t>(attributes<FourierAttributes>(fourier).length);
}

bool has_dynamic_length(const Sampled& value) {
  const auto differs = [&](const Value& each) { return transform_of(each).length != transform_of(value[0]).length; };
  return value[0].node().kind == OpKind::Fourier && std::ranges::any_of(value, differs);
}

Written write_dft(const Export& op) {
  const FourierAttributes& transform = transform_of(op.value[0]);
  require_alike(op.value, [&](const Value& each) {
    return transform_of(each).is_real == transform.is_real && transform_of(each).is_inverse == transform.is_inverse;
  });
  // Real numbers have a last axis of 1 there. ONNX Runtime also needs an axis in front of the points.
  const int64_t parts_axis = op.operand_type(0).shape.rank() + transform.reads_reals();
  const auto own_axes = [&](bool is_real) { return op.out.integers(is_real ? Ints{0, parts_axis} : Ints{0}); };
  Strings inputs = {op.out.add("Unsqueeze", {op.full(0), own_axes(transform.reads_reals())})};
  if (transform.gives_reals())
    inputs.push_back(op.sizes.integer(op.series([](const Value& each) { return transform_of(each).length; })));
  AttributeList flags = {integer_attribute("inverse", transform.is_inverse),
                         integer_attribute("onesided", transform.is_real)};
  if (op.out.opset() < 20) flags.push_back(integer_attribute("axis", parts_axis - 1));
  const std::string y = op.out.add("Squeeze", {op.out.add("DFT", inputs, flags), own_axes(transform.gives_reals())});

  std::vector<Scalar> scales;
  for (const Value& each : op.value) scales.emplace_back(remaining_scale(transform_of(each)));
  const bool is_scaled = std::ranges::any_of(scales, [](Scalar scale) { return scale.as<double>() != 1; });
  return op.result(is_scaled ? op.out.add("Mul", {y, write_number(op, scales).name}) : y);
}

}  // namespace cotan::onnx
