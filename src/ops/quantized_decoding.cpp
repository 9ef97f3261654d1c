// Decoding quantized weights with primitives, for the devices that have no kernel for it.
#include <cmath>

#include "ops/family.h"
#include "ops/quantized.h"

namespace cotan {
namespace {

/// What each code stands for, before any zero point.
Value levels(const Value& codes, int bits, bool is_signed, Codebook codebook) {
  if (codebook != Codebook::None) {
    const std::span<const float> table = levels_of(codebook);
    return gather(codes.graph().constant(Tensor(std::vector(table.begin(), table.end()), {std::ssize(table)})), codes);
  }
  const Value numbers = cast(codes, DType::F32);
  return is_signed ? where(numbers < 1 << (bits - 1), numbers, numbers - (1 << bits)) : numbers;
}

// GGUF's blocks, as i32 [blocks, bytes].

Value read_plane(const Value& blocks, const Plane& plane, int count) {
  const int numbers = plane.count > 0 ? plane.count : count;
  const int64_t per_byte = std::min(plane.per_byte(), numbers / plane.run), runs = numbers / (plane.run * per_byte);
  const Value bytes = slice(blocks, 1, {plane.offset, plane.offset + runs * plane.run});
  const Value shifts = blocks.graph().iota({per_byte, 1}, 0, DType::I32) * plane.bits + plane.shift;
  const Value bits = (reshape_to(bytes, {blocks.shape()[0], runs, 1, plane.run}) >> shifts) & ((1 << plane.bits) - 1);
  return pad(flatten(bits, 1) * (1 << plane.to), {0, plane.first}, {0, count - plane.first - numbers});
}

Value read_values(const Value& blocks, const Field& field, int count, Codebook codebook = Codebook::None) {
  Value numbers;
  for (const Plane& plane : field.planes) numbers = add_optional(numbers, read_plane(blocks, plane, count));
  const Value values = levels(numbers, field.bits(), field.is_signed, codebook);
  return field.zero == 0 ? values : values - field.zero;
}

/// No op reads bytes as a float. An f16 is a whole number of 11 bits, times a factor that its top six bits settle.
Value read_half(const Value& blocks, int offset) {
  constexpr int kExponents = 32, kFractions = 1 << 10, kInfinity = (kExponents - 1) * kFractions;
  std::vector<float> factors(2 * kExponents);
  for (int exponent = 0; exponent < kExponents; ++exponent) {
    factors[exponent] = exponent + 1 < kExponents ? std::ldexp(1.F, std::max(exponent, 1) - 25) : INFINITY;
    factors[kExponents + exponent] = -factors[exponent];
  }
  const auto byte = [&](int at) { return slice(blocks, 1, {at, at + 1}); };
  const Value bits = byte(offset) + byte(offset + 1) * 256, magnitude = bits & (kExponents * kFractions - 1);
  const Value whole = where(magnitude < kFractions, magnitude, (bits & (kFractions - 1)) + kFractions);
  const Value factor = gather(blocks.graph().constant(Tensor(factors, {std::ssize(factors)})), bits / kFractions);
  return where(magnitude > kInfinity, NAN, cast(whole, DType::F32) * factor);
}

Value decode_blocks(const Value& bytes, const BlockLayout& layout) {
  const int64_t count = bytes.shape().element_count() / layout.bytes;
  const Value blocks = cast(reshape_to(bytes, {count, layout.bytes}), DType::I32);
  const auto per_group = [&](int offset, const Field& factors) {
    const Value half = read_half(blocks, offset);
    return unsqueeze(factors ? half * read_values(blocks, factors, layout.groups()) : half, {2});
  };
  const Value steps = read_values(blocks, layout.codes, layout.weights, layout.codebook);
  Value scaled = split_axis(steps, 1, layout.groups(), layout.group) * per_group(layout.scale_at, layout.group_scales);
  if (!layout.has_minimum()) return scaled;
  const Value minimums = per_group(layout.minimum_at, layout.group_minimums);
  return layout.group_minimums ? scaled - minimums : scaled + minimums;
}

// ONNX's groups, as [N, G, group].

Value steps_of(const QuantizedMatrix& w, const GroupCoding& coding) {
  const Value& scales = w.stored[1];
  const Value codes = unpack_bits(w.stored[0], coding.bits, coding.highest_first);
  const Value steps =
      cast(levels(codes, coding.bits, coding.is_signed, coding.codebook), accumulator_type(scales.dtype()));
  Value grouped = split_axis(steps, 1, scales.shape()[1], coding.group);
  if (coding.zero == 0) return grouped;
  return coding.zero ? grouped - *coding.zero : grouped - unsqueeze(cast(w.stored[2], steps.dtype()), {2});
}

}  // namespace

Value unpack_bits(const Value& bytes, int bits, bool highest_first) {
  Value wide = cast(bytes, DType::I32);
  if (bits == 8) return wide;
  const Value shifts = bytes.graph().iota({8 / bits}, 0, DType::I32) * bits;
  const Value numbers = (unsqueeze(wide, {-1}) >> (highest_first ? 8 - bits - shifts : shifts)) & ((1 << bits) - 1);
  return merge_axes(numbers, bytes.rank() - 1);
}

Value spell_decoding(const QuantizedMatrix& w) {
  if (const auto* format = std::get_if<BlockFormat>(&w.attributes.coding))
    return reshape_to(decode_blocks(w.stored[0], layout_of(*format)), {w.rows(), w.depth()});
  const Value weights = steps_of(w, std::get<GroupCoding>(w.attributes.coding)) * unsqueeze(widen(w.stored[1]), {2});
  return slice(merge_axes(weights, 1), 1, {0, w.depth()});
}

Values stored_cotangents(const QuantizedMatrix& w, const Value& cotangent) {
  const auto& coding = std::get<GroupCoding>(w.attributes.coding);
  const Value steps = steps_of(w, coding), scales = w.stored[1];
  const int64_t padding = steps.shape()[1] * coding.group - w.depth();
  const Value grouped = reshape_like(pad(cast(cotangent, steps.dtype()), {0, 0}, {0, padding}), steps);
  Values cotangents{Value(), cast(sum(grouped * steps, {2}), scales.dtype())};
  if (!coding.zero && is_float(w.stored[2].dtype()))
    cotangents.push_back(cast(-sum(grouped, {2}) * widen(scales), w.stored[2].dtype()));
  return cotangents;
}

}  // namespace cotan
