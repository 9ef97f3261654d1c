// The table of block formats, and reading their bits on the host.
#include "ops/block_formats.h"

#include <array>
#include <cstring>

#include "ir/elements.h"
#include "ops/op.h"

namespace cotan {
namespace {

std::vector<BlockLayout> make_layouts() {
  using enum BlockFormat;
  const auto nibbles = [](int offset, int run) { return Plane{.offset = offset, .bits = 4, .run = run}; };
  const auto fifth_bits = [](int offset, int run) { return Plane{.offset = offset, .bits = 1, .run = run, .to = 4}; };
  // Twelve bytes hold eight scales and eight minimums of six bits. The first four of each have a byte each, and the
  // others lie in the two bits that this leaves free, and in a nibble of the last four bytes.
  const auto six_bit_field = [](int offset, int nibble) {
    return Field{{{.offset = offset, .bits = 6, .run = 4, .count = 4},
                  {.offset = 12, .bits = 4, .run = 4, .shift = nibble, .first = 4, .count = 4},
                  {.offset = offset, .bits = 2, .run = 4, .to = 4, .shift = 6, .first = 4, .count = 4}}};
  };
  // clang-format off
  return {
      {.format = Q8_0, .name = "q8_0", .weights = 32, .bytes = 34, .group = 32,
       .codes = {.planes = {{.offset = 2, .bits = 8, .run = 32}}, .is_signed = true}, .scale_at = 0},
      {.format = Q4_0, .name = "q4_0", .weights = 32, .bytes = 18, .group = 32,
       .codes = {.planes = {nibbles(2, 16)}, .zero = 8}, .scale_at = 0},
      {.format = Q4_1, .name = "q4_1", .weights = 32, .bytes = 20, .group = 32,
       .codes = {{nibbles(4, 16)}}, .scale_at = 0, .minimum_at = 2},
      {.format = Q5_0, .name = "q5_0", .weights = 32, .bytes = 22, .group = 32,
       .codes = {.planes = {nibbles(6, 16), fifth_bits(2, 1)}, .zero = 16}, .scale_at = 0},
      {.format = Q5_1, .name = "q5_1", .weights = 32, .bytes = 24, .group = 32,
       .codes = {{nibbles(8, 16), fifth_bits(4, 1)}}, .scale_at = 0, .minimum_at = 2},
      {.format = Q2_K, .name = "q2_k", .weights = 256, .bytes = 84, .group = 16,
       .codes = {{{.offset = 16, .bits = 2, .run = 32}}}, .scale_at = 80, .minimum_at = 82,
       .group_scales = {{nibbles(0, 16)}},
       .group_minimums = {{{.offset = 0, .bits = 4, .run = 16, .shift = 4}}}},
      {.format = Q3_K, .name = "q3_k", .weights = 256, .bytes = 110, .group = 16,
       .codes = {.planes = {{.offset = 32, .bits = 2, .run = 32}, {.offset = 0, .bits = 1, .run = 32, .to = 2}}, .zero = 4},
       .scale_at = 108,
       .group_scales = {.planes = {nibbles(96, 8), {.offset = 104, .bits = 2, .run = 4, .to = 4}}, .zero = 32}},
      {.format = Q4_K, .name = "q4_k", .weights = 256, .bytes = 144, .group = 32,
       .codes = {{nibbles(16, 32)}}, .scale_at = 0, .minimum_at = 2,
       .group_scales = six_bit_field(4, 0), .group_minimums = six_bit_field(8, 4)},
      {.format = Q5_K, .name = "q5_k", .weights = 256, .bytes = 176, .group = 32,
       .codes = {{nibbles(48, 32), fifth_bits(16, 32)}}, .scale_at = 0, .minimum_at = 2,
       .group_scales = six_bit_field(4, 0), .group_minimums = six_bit_field(8, 4)},
      {.format = Q6_K, .name = "q6_k", .weights = 256, .bytes = 210, .group = 16,
       .codes = {.planes = {nibbles(0, 64), {.offset = 128, .bits = 2, .run = 32, .to = 4}}, .zero = 32},
       .scale_at = 208,
       .group_scales = {.planes = {{.offset = 192, .bits = 8, .run = 16}}, .is_signed = true}},
      {.format = IQ4_NL, .name = "iq4_nl", .weights = 32, .bytes = 18, .group = 32,
       .codes = {{nibbles(2, 16)}}, .scale_at = 0, .codebook = Codebook::Iq4},
      {.format = IQ4_XS, .name = "iq4_xs", .weights = 256, .bytes = 136, .group = 32,
       .codes = {{nibbles(8, 16)}}, .scale_at = 0,
       .group_scales = {.planes = {nibbles(4, 1), {.offset = 2, .bits = 2, .run = 1, .to = 4}}, .zero = 32},
       .codebook = Codebook::Iq4},
  };
  // clang-format on
}

constexpr uint64_t kEachByte = 0x0101010101010101;

uint64_t word_at(const uint8_t* bytes) {
  uint64_t word = 0;
  std::memcpy(&word, bytes, sizeof word);
  return word;
}

void add_word(uint8_t* bytes, uint64_t word) {
  word |= word_at(bytes);
  std::memcpy(bytes, &word, sizeof word);
}

/// Calls `visit(number, byte, bit, length)` for each stretch of numbers that lie at one bit of consecutive bytes.
template <class Visit>
void for_each_run(const Plane& plane, int count, const Visit& visit) {
  const int end = plane.first + (plane.count > 0 ? plane.count : count);
  int byte = plane.offset, bit = plane.shift;
  for (int number = plane.first; number < end; number += plane.run) {
    visit(number, byte, bit, plane.run);
    bit += plane.bits;
    if (bit + plane.bits > 8) byte += plane.run, bit = plane.shift;
  }
}

/// Adds `count` bytes' bits, from `from` on, to as many bytes at `to`: eight at a time, as the bytes of one word.
void move_bits(const uint8_t* from, int from_bit, uint8_t* to, int to_bit, int bits, int count) {
  const uint64_t mask = ((1U << bits) - 1) * kEachByte;
  int done = 0;
  for (; done + 8 <= count; done += 8) add_word(to + done, (word_at(from + done) >> from_bit & mask) << to_bit);
  for (; done < count; ++done) to[done] |= (from[done] >> from_bit & mask & 0xFF) << to_bit;
}

/// Reads a plane that has one bit of eight consecutive numbers in each byte.
void spread_bits(const uint8_t* from, uint8_t* to, int to_bit, int count) {
  for (int done = 0; done < count; done += 8) {
    const uint64_t own_bits = *from++ * kEachByte & 0x8040201008040201;  // byte i keeps bit i
    add_word(to + done, ((own_bits + 0x7F * kEachByte) >> 7 & kEachByte) << to_bit);
  }
}

float half_at(const uint8_t* bytes) {
  uint16_t bits = 0;
  std::memcpy(&bits, bytes, sizeof bits);
  float value = 0;
  convert(&bits, DType::F16, &value, DType::F32, 1);
  return value;
}

/// A field's numbers, with its sign and zero applied.
void read_values(const Field& field, const uint8_t* block, int count, Codebook codebook, float* values) {
  std::array<uint8_t, kLargestBlock> numbers;
  read_field(field, block, count, numbers.data());
  if (codebook != Codebook::None) {
    const std::span<const float> levels = levels_of(codebook);
    for (int i = 0; i < count; ++i) values[i] = levels[numbers[i]];
    return;
  }
  const int sign = field.is_signed ? 1 << (field.bits() - 1) : 0;
  for (int i = 0; i < count; ++i) values[i] = static_cast<float>((numbers[i] ^ sign) - sign - field.zero);
}

void decode_block(const BlockLayout& layout, const uint8_t* block, float* weights) {
  std::array<float, kLargestBlock / 16> scales, minimums;
  scales.fill(1);
  minimums.fill(1);
  if (layout.group_scales) read_values(layout.group_scales, block, layout.groups(), Codebook::None, scales.data());
  if (layout.group_minimums)
    read_values(layout.group_minimums, block, layout.groups(), Codebook::None, minimums.data());
  read_values(layout.codes, block, layout.weights, layout.codebook, weights);

  const float scale = half_at(block + layout.scale_at);
  const float minimum = layout.has_minimum() ? half_at(block + layout.minimum_at) : 0;
  for (int group = 0; group < layout.groups(); ++group, weights += layout.group) {
    const float factor = scale * scales[group], shift = (layout.group_minimums ? -minimum : minimum) * minimums[group];
    for (int i = 0; i < layout.group; ++i) weights[i] *= factor;
    if (!layout.has_minimum()) continue;  // adding zero would lose the sign of a zero
    for (int i = 0; i < layout.group; ++i) weights[i] += shift;
  }
}

}  // namespace

int Field::bits() const {
  int most = 0;
  for (const Plane& plane : planes) most = std::max(most, plane.to + plane.bits);
  return most;
}

std::span<const float> levels_of(Codebook codebook) {
  static constexpr float kIq4[] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
  // clang-format off
  static constexpr float kNf4[] = {
      -1, -0.6961928009986877F, -0.5250730514526367F, -0.39491748809814453F,
      -0.28444138169288635F, -0.18477343022823334F, -0.09105003625154495F, 0,
      0.07958029955625534F, 0.16093020141124725F, 0.24611230194568634F, 0.33791524171829224F,
      0.44070982933044434F, 0.5626170039176941F, 0.7229568362236023F, 1};
  static constexpr float kFp4[] = {
      0, 1 / 192.F, 2 / 3.F, 1, 1 / 3.F, 0.5F, 1 / 6.F, 0.25F,
      -0.F, -1 / 192.F, -2 / 3.F, -1, -1 / 3.F, -0.5F, -1 / 6.F, -0.25F};
  // clang-format on
  switch (codebook) {
    case Codebook::Iq4: return kIq4;
    case Codebook::Nf4: return kNf4;
    case Codebook::Fp4: return kFp4;
    default: return {};
  }
}

std::span<const BlockLayout> block_layouts() {
  // Never destroyed, since other threads may still run while the process exits.
  static const auto& layouts = *new std::vector<BlockLayout>(make_layouts());
  return layouts;
}

const BlockLayout& layout_of(BlockFormat format) { return block_layouts()[static_cast<size_t>(format)]; }

std::string to_string(BlockFormat format) { return std::string(layout_of(format).name); }

void read_field(const Field& field, const uint8_t* block, int count, uint8_t* numbers) {
  std::fill_n(numbers, count, 0);
  for (const Plane& plane : field.planes) {
    if (plane.bits == 1 && plane.run == 1) {
      spread_bits(block + plane.offset, numbers, plane.to, count);
      continue;
    }
    for_each_run(plane, count, [&](int number, int byte, int bit, int length) {
      move_bits(block + byte, bit, numbers + number, plane.to, plane.bits, length);
    });
  }
}

void write_field(const Field& field, const uint8_t* numbers, int count, uint8_t* block) {
  for (const Plane& plane : field.planes) {
    for_each_run(plane, count, [&](int number, int byte, int bit, int length) {
      move_bits(numbers + number, plane.to, block + byte, bit, plane.bits, length);
    });
  }
}

void decode_blocks(const BlockLayout& layout, const uint8_t* blocks, int64_t count, float* weights) {
  for (int64_t block = 0; block < count; ++block)
    decode_block(layout, blocks + block * layout.bytes, weights + block * layout.weights);
}

Shape decoded_shape(const TensorType& bytes, BlockFormat format, const Check& check) {
  const BlockLayout& layout = layout_of(format);
  check(bytes.dtype == DType::U8 && bytes.shape.rank() > 0 && bytes.shape[-1] % layout.bytes == 0,
        "{} needs u8 in rows of whole blocks of {} bytes, but was given {}", layout.name, layout.bytes, bytes);
  return bytes.shape.with(-1, bytes.shape[-1] / layout.bytes * layout.weights);
}

Tensor dequantize(const Tensor& bytes, BlockFormat format) {
  const Check check("dequantize", "");
  check(bool(bytes), "was given a null tensor");
  const Tensor host = bytes.to(Device::Cpu), weights = Tensor::empty(decoded_shape(bytes.type(), format, check));
  const BlockLayout& layout = layout_of(format);
  decode_blocks(layout, host.data<uint8_t>().data(), host.element_count() / layout.bytes,
                weights.mutable_data<float>().data());
  return weights;
}

}  // namespace cotan
