// Lays a block-quantized matrix out in panels, and recovers its stored operands from them. code_packing.cpp
// goes the other way.
#include "backends/cpu/kernels/code_panels.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "backends/cpu/kernels/code_lanes.h"
#include "backends/cpu/kernels/dispatch.h"
#include "backends/cpu/thread_pool.h"

namespace cotan::cpu {
namespace {

using Chunk = CodePanels::Chunk;

constexpr double kCyclesPerPackedByte = 0.5;

// Geometry

FactorType factor_type(DType dtype) {
  switch (dtype) {
    case DType::F16: return FactorType::F16;
    case DType::BF16: return FactorType::BF16;
    case DType::U8: return FactorType::U8;
    case DType::I8: return FactorType::I8;
    default: return FactorType::F32;
  }
}

/// Fills in how the weights are coded, and gives the size of a group.
int64_t adopt(CodePanels& panels, const BlockLayout& layout) {
  panels.bits = layout.codes.bits();
  panels.codebook = layout.codebook;
  panels.flipped_bit = layout.codes.is_signed ? 1 << (panels.bits - 1) : 0;
  panels.zero = static_cast<float>(layout.codes.zero + panels.flipped_bit);
  panels.has_block_factors = bool(layout.group_scales);
  if (layout.group_scales.bits() == 4 && layout.group_minimums.bits() == 4) {
    panels.scale_type = FactorType::LowNibble;
    panels.offset_type = FactorType::HighNibble;
  } else {
    panels.scale_type = panels.has_block_factors ? FactorType::I8 : FactorType::F16;
    panels.offset_type = layout.has_minimum() ? panels.scale_type : FactorType::None;
  }
  panels.stored_row_bytes = panels.shape.depth / layout.weights * layout.bytes;
  return layout.group;
}

int64_t adopt(CodePanels& panels, const GroupCoding& coding) {
  panels.bits = coding.bits;
  panels.codebook = coding.codebook;
  panels.flipped_bit = coding.is_signed && coding.codebook == Codebook::None ? 1 << (coding.bits - 1) : 0;
  panels.zero = static_cast<float>(coding.zero.value_or(0)) + static_cast<float>(panels.flipped_bit);
  panels.scale_type = factor_type(panels.shape.scale_type);
  panels.offset_type = coding.zero ? FactorType::None : factor_type(panels.shape.zero_type);
  panels.offsets_are_zeros = true;
  panels.stored_row_bytes = round_up(panels.shape.depth, coding.group) * coding.bits / 8;
  return coding.group;
}

/// Gives a chunk its bytes, from `start` on, and returns their end.
int64_t place(const CodePanels& panels, Chunk& chunk, int64_t start) {
  const int block_factors = panels.has_block_factors ? 1 + (panels.offset_type != FactorType::None) : 0;
  const auto after = [&](int64_t at, FactorType type) { return at + chunk.groups * kPanelRows * size_of(type); };
  chunk.start = start;
  chunk.scales_at = start + block_factors * kPanelRows * kF16Bytes;
  chunk.offsets_at =
      panels.offset_type == FactorType::HighNibble ? chunk.scales_at : after(chunk.scales_at, panels.scale_type);
  chunk.codes_at = round_up(after(chunk.offsets_at, panels.offset_type), kLineBytes);
  chunk.bytes = static_cast<int>(chunk.codes_at - start) + chunk.units * panels.bits * kLineBytes;
  return start + chunk.bytes;
}

// From a row's four bytes of each line to its codes, one to a byte

template <int Bits>
void read_unit(const uint8_t* unit, uint32_t flipped, uint8_t* codes) {
  uint32_t quads[kUnitQuads];
  std::ranges::fill(quads, flipped);
  COTAN_UNROLL
  for (const auto [line, line_bit, quad, code_bit, mask] : kUnitPieces<Bits>) {
    uint32_t word = 0;
    std::memcpy(&word, unit + line * kLineBytes, 4);
    quads[quad] ^= (word >> line_bit & mask) << code_bit;
  }
  std::memcpy(codes, quads, sizeof quads);
}

void read_codes(const Lane<const uint8_t>& lane, uint8_t* codes) {
  constexpr std::array kByBits{read_unit<2>, read_unit<3>, read_unit<4>, read_unit<5>, read_unit<6>, read_unit<8>};
  const auto read = kByBits[std::min(lane.panels.bits, 7) - 2];
  for (int at = 0; at < lane.chunk.units; ++at)
    read(lane.unit(at), lane.panels.flipped_bit * kEachByte, codes + at * kUnitCodes);
}

// GGUF's blocks. A chunk is one with block factors, or else one for each unit.

void unpack_group_factors(const BlockLayout& layout, const Lane<const uint8_t>& lane, uint8_t* block) {
  uint8_t numbers[kChunkHalves];
  for (int group = 0; group < lane.chunk.groups; ++group)
    numbers[group] = *lane.scale(group) + layout.group_scales.zero;
  write_field(layout.group_scales, numbers, lane.chunk.groups, block);
  if (!layout.has_minimum()) return;
  const int shift = lane.panels.offset_type == FactorType::HighNibble ? 4 : 0;
  for (int group = 0; group < lane.chunk.groups; ++group) numbers[group] = *lane.offset(group) >> shift;
  write_field(layout.group_minimums, numbers, lane.chunk.groups, block);
}

void unpack_lane(const BlockLayout& layout, const Lane<const uint8_t>& lane, int64_t row,
                 const StoredOperands<uint8_t>& stored) {
  uint8_t* block =
      stored[0] + row * lane.panels.stored_row_bytes + lane.chunk.places[0] / layout.weights * layout.bytes;
  const bool is_whole = lane.panels.has_block_factors;
  uint8_t codes[kChunkCodes];
  read_codes(lane, codes);
  for (int at = 0; at < (is_whole ? 1 : lane.chunk.units); ++at, block += layout.bytes) {
    std::fill_n(block, layout.bytes, 0);
    write_field(layout.codes, codes + at * kUnitCodes, layout.weights, block);
    std::memcpy(block + layout.scale_at, is_whole ? lane.block_factor(0) : lane.scale(at), kF16Bytes);
    if (layout.has_minimum())
      std::memcpy(block + layout.minimum_at, is_whole ? lane.block_factor(1) : lane.offset(at), kF16Bytes);
    if (is_whole) unpack_group_factors(layout, lane, block);
  }
}

// ONNX's groups

/// The lowest bit, in its byte, of a row's code.
template <int Bits>
int bit_of(int code, bool highest_first) {
  const int bit = code * Bits % 8;
  return highest_first ? 8 - Bits - bit : bit;
}

template <int Bits>
void join_codes(const uint8_t* codes, int count, bool highest_first, uint8_t* bytes) {
  std::fill_n(bytes, count * Bits / 8, 0);
  for (int code = 0; code < count; ++code) bytes[code * Bits / 8] |= codes[code] << bit_of<Bits>(code, highest_first);
}

void unpack_lane(const GroupCoding& coding, const Lane<const uint8_t>& lane, int64_t row,
                 const StoredOperands<uint8_t>& stored) {
  const Chunk& chunk = lane.chunk;
  uint8_t codes[kChunkCodes];
  read_codes(lane, codes);
  const auto join = std::array{join_codes<2>, join_codes<4>, join_codes<8>}[coding.bits / 4];
  for (int half = 0; half < 2 * chunk.units; ++half)
    join(codes + half * kHalfCodes, chunk.places[half + 1] - chunk.places[half], coding.highest_first,
         stored[0] + row * lane.panels.stored_row_bytes + chunk.places[half] * coding.bits / 8);
  const int64_t first_group = row * ceil_div(lane.panels.shape.depth, coding.group) + chunk.first_group;
  const int scale_bytes = size_of(lane.panels.scale_type), zero_bytes = size_of(lane.panels.offset_type);
  for (int group = 0; group < chunk.groups; ++group) {
    std::memcpy(stored[1] + (first_group + group) * scale_bytes, lane.scale(group), scale_bytes);
    if (zero_bytes > 0) std::memcpy(stored[2] + (first_group + group) * zero_bytes, lane.offset(group), zero_bytes);
  }
}

/// Calls `body` with the matrix's `BlockLayout` or `GroupCoding`.
template <class Body>
auto with_coding(const Coding& coding, const Body& body) {
  const auto* format = std::get_if<BlockFormat>(&coding);
  return format ? body(layout_of(*format)) : body(std::get<GroupCoding>(coding));
}

/// The rows that a whole matrix has in one of its panels.
struct PanelRows {
  PanelRows(int64_t rows, int64_t panel) : count(std::min<int64_t>(kPanelRows, rows - panel * kPanelRows)) {
    std::iota(numbers.begin(), numbers.end(), panel * kPanelRows);
  }
  std::span<const int64_t> list() const { return std::span(numbers).first(count); }

  std::array<int64_t, kPanelRows> numbers;
  int64_t count;
};

}  // namespace

CodePanels::CodePanels(const QuantizedShape& shape) : shape(shape) {
  const int64_t group = with_coding(shape.coding, [&](const auto& coding) { return adopt(*this, coding); });
  const int64_t groups = ceil_div(shape.depth, group), group_halves = ceil_div(group, kHalfCodes);
  const int64_t halves = round_up(groups * group_halves, 2);
  splits_units = groups > 1 && group_halves % 2 == 1;
  // A last half that only fills its unit counts to the last group.
  const auto group_of = [&](int64_t half) { return std::min(half / group_halves, groups - 1); };
  for (int64_t first = 0; first < halves; first += kChunkHalves) {
    const int count = static_cast<int>(std::min<int64_t>(kChunkHalves, halves - first));
    Chunk chunk{.units = count / 2, .first_group = group_of(first)};
    for (int half = 0; half <= kChunkHalves; ++half) {
      const int64_t at = first + half;
      chunk.places[half] = std::min(groups * group, at / group_halves * group + at % group_halves * kHalfCodes);
      if (half < count) chunk.group_of[half] = group_of(at) - chunk.first_group;
    }
    chunk.groups = chunk.group_of[count - 1] + 1;
    panel_bytes = place(*this, chunk, panel_bytes);
    chunks.push_back(chunk);
  }
}

void CodePanels::unpack_panel(const uint8_t* panel, std::span<const int64_t> rows,
                              const StoredOperands<uint8_t>& stored) const {
  with_coding(shape.coding, [&](const auto& coding) {
    for (const Chunk& chunk : chunks)
      for (int lane = 0; lane < std::ssize(rows); ++lane)
        unpack_lane(coding, {*this, chunk, panel, lane}, rows[lane], stored);
  });
}

void CodePanels::pack(const StoredOperands<const uint8_t>& stored, int64_t first_row, int64_t rows, uint8_t* packed,
                      int threads) const {
  const int64_t first = first_row / kPanelRows;
  const double cycles = kCyclesPerPackedByte * static_cast<double>(panel_bytes);
  parallel_ranges(threads, ceil_div(rows, kPanelRows), cycles, [&](int64_t begin, int64_t end, int) {
    for (int64_t panel = first + begin; panel < first + end; ++panel)
      pack_panel(stored, PanelRows(shape.rows, panel).list(), packed + panel * panel_bytes);
  });
}

void CodePanels::unpack(const uint8_t* packed, const StoredOperands<uint8_t>& stored) const {
  for (int64_t panel = 0; panel < panel_count(); ++panel)
    unpack_panel(packed + panel * panel_bytes, PanelRows(shape.rows, panel).list(), stored);
}

}  // namespace cotan::cpu
