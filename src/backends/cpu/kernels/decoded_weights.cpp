// Decodes panels of codes to the very floats that they stand for.
#include "backends/cpu/kernels/decoded_weights.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "backends/cpu/kernels/dispatch.h"
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/decoded_weights.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/kernels/code_panels-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cotan::cpu::HWY_NAMESPACE {
namespace {

/// Codes that stand for themselves.
template <int Bits>
struct PlainLevels {
  static constexpr int kBits = Bits;

  HWY_INLINE void look_up(Words quad, Floats (&levels)[4]) const {
    for_each_constant<4>([&](auto byte) COTAN_INLINE {
      const Words code = hn::ShiftRight<8 * byte()>(quad) & hn::Set(kWords, 0xFF);
      levels[byte] = hn::ConvertTo(kFloats, hn::BitCast(kInts, code));
    });
  }
};

/// Looks each byte of a float up in a table of its own, which is quicker than a gather.
class CodebookLevels {
 public:
  static constexpr int kBits = 4;

  explicit CodebookLevels(std::span<const float> levels)
      : bytes_{table(levels, 0), table(levels, 8), table(levels, 16), table(levels, 24)} {}

  HWY_INLINE void look_up(Words quad, Floats (&levels)[4]) const {
    const QuadPairs low = join_bytes(bytes_[0][quad], bytes_[1][quad]),
                    high = join_bytes(bytes_[2][quad], bytes_[3][quad]);
    const Words mask = hn::Set(kWords, 0xFFFF);
    levels[0] = hn::BitCast(kFloats, (low.even & mask) | hn::ShiftLeft<16>(high.even));
    levels[1] = hn::BitCast(kFloats, (low.odd & mask) | hn::ShiftLeft<16>(high.odd));
    levels[2] = hn::BitCast(kFloats, hn::ShiftRight<16>(low.even) | hn::AndNot(mask, high.even));
    levels[3] = hn::BitCast(kFloats, hn::ShiftRight<16>(low.odd) | hn::AndNot(mask, high.odd));
  }

 private:
  static ByteTable table(std::span<const float> levels, int bit) {
    std::array<uint8_t, 16> entries;
    for (int code = 0; code < 16; ++code) entries[code] = std::bit_cast<uint32_t>(levels[code]) >> bit;
    return ByteTable(entries);
  }

  ByteTable bytes_[4];
};

/// Writes the 32 weights of a unit, `stride` floats apart.
template <class Levels>
HWY_INLINE void decode_unit(const CodePanels& panels, const Levels& table, const uint8_t* unit,
                            const ChunkFactors& factors, int lane, const uint8_t* group_of, float* to, int64_t stride) {
  const Floats zero = splat(panels.zero);
  for_each_constant<2>([&](auto half) COTAN_INLINE {
    const Floats scale = factors.scale(group_of[half], lane);
    Floats group_zero = zeros(), minimum = splat(-0.F);  // neither changes the sign of a zero
    if (panels.offset_type != FactorType::None)
      (panels.offsets_are_zeros ? group_zero : minimum) = factors.offset(group_of[half], lane);
    for_each_constant<kUnitQuads / 2>([&](auto quad) COTAN_INLINE {
      Floats levels[4];
      table.look_up(load_quad<Levels::kBits, decltype(half)() * kUnitQuads / 2 + quad()>(unit), levels);
      COTAN_UNROLL
      for (const Floats& level : levels) {
        store(hn::MulAdd(level - zero - group_zero, scale, minimum), to);
        to += stride;
      }
    });
  });
}

template <class Levels>
HWY_NOINLINE void decode_with(const Levels& table, const CodePanels& panels, const uint8_t* panel, int lane,
                              int64_t begin, int64_t end, float* to, int64_t stride) {
  const auto ends_early = [&](const CodePanels::Chunk& chunk) { return chunk.places.back() <= begin; };
  auto chunk = std::ranges::partition_point(panels.chunks, ends_early);
  for (; chunk != panels.chunks.end() && chunk->places[0] < end; ++chunk) {
    ChunkFactors factors;
    read_factors(panels, *chunk, panel, factors);
    for (int unit = 0; unit < chunk->units; ++unit) {
      const int64_t* places = &chunk->places[2 * unit];
      if (places[2] <= begin || places[0] >= end) continue;
      const bool is_whole = places[0] >= begin && places[2] <= end && places[2] - places[0] == kUnitCodes;
      float spare[kUnitCodes][kLanes];
      decode_unit(panels, table, panel + chunk->codes_at + unit * Levels::kBits * kLineBytes + 4 * lane, factors, lane,
                  &chunk->group_of[2 * unit], is_whole ? to + (places[0] - begin) * stride : spare[0],
                  is_whole ? stride : kLanes);
      if (is_whole) continue;
      for (int half = 0; half < 2; ++half)
        for (int64_t k = std::max(begin, places[half]); k < std::min(end, places[half + 1]); ++k)
          store(load(spare[half * kHalfCodes + k - places[half]]), to + (k - begin) * stride);
    }
  }
}

/// Writes the weights from `begin` to `end` of one vector of a panel's rows: a vector for each, `stride` floats apart.
void decode(const CodePanels& panels, const uint8_t* panel, int lane, int64_t begin, int64_t end, float* to,
            int64_t stride) {
  const auto with = [&](const auto& table)
                        HWY_ATTR { decode_with(table, panels, panel, lane, begin, end, to, stride); };
  if (panels.codebook != Codebook::None) return with(CodebookLevels(levels_of(panels.codebook)));
  switch (panels.bits) {
    case 2: return with(PlainLevels<2>());
    case 3: return with(PlainLevels<3>());
    case 4: return with(PlainLevels<4>());
    case 5: return with(PlainLevels<5>());
    case 6: return with(PlainLevels<6>());
    default: return with(PlainLevels<8>());
  }
}

}  // namespace
}  // namespace cotan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cotan::cpu {
namespace {

constexpr double kCyclesPerWeight = 3;  // of a row that is decoded alone, or packed first

auto decoder_for(Isa isa) { return COTAN_DISPATCH(isa, decode); }

const uint8_t* panel_of(const CodePanels& panels, const uint8_t* packed, int64_t row) {
  return packed + row / kPanelRows * panels.panel_bytes;
}

PairedShape sizes_of(const QuantizedShape& w, int64_t rows, DecodedProduct::Pass pass, std::optional<int64_t> given) {
  const int64_t pitch = given.value_or(w.rows);
  if (pass == DecodedProduct::Pass::Forward)
    return {.rows = rows, .columns = w.rows, .depth = w.depth, .a_row_stride = w.depth, .c_pitch = pitch};
  return {.rows = rows, .columns = w.depth, .depth = w.rows, .a_row_stride = pitch, .c_pitch = w.depth};
}

ProductShape product_shape(const PairedShape& sizes, DecodedProduct::Pass pass) {
  static_assert(PairedProduct::kGrain % kUnitCodes == 0 && PairedProduct::kGrain % kPanelRows == 0);
  return {.a_rows = {{sizes.rows, sizes.a_row_stride}},
          .a_depth = {{sizes.depth, 1}},
          .columns = sizes.columns,
          .c_rows = {{sizes.rows, sizes.c_pitch}},
          .b_grain = pass == DecodedProduct::Pass::Forward ? Grain{.depth = kUnitCodes, .columns = kPanelRows}
                                                           : Grain{.depth = kPanelRows, .columns = kUnitCodes}};
}

}  // namespace

DecodedProduct::DecodedProduct(std::shared_ptr<const CodePanels> panels, int64_t rows, Pass pass, int threads,
                               const Options& options)
    : panels_(std::move(panels)),
      pass_(pass),
      isa_(active_isa()),
      product_(product_shape(sizes_of(panels_->shape, rows, pass, options.pitch), pass), threads) {
  const PairedShape sizes = sizes_of(panels_->shape, rows, pass, options.pitch);
  if (options.may_pair && PairedProduct::suits(sizes, threads)) paired_.emplace(sizes, threads);
}

void DecodedProduct::run(const float* x, const uint8_t* packed, float* y, const Epilogue& epilogue,
                         void* scratch) const {
  const auto decode_block = [&](const PanelBlock& block, float* to) {
    pass_ == Pass::Forward ? decode_forward(packed, block, to) : decode_backward(packed, block, to);
  };
  if (paired_) return paired_->run(x, {.decode = decode_block}, y, epilogue, scratch);
  product_.run(x, PanelSource{.decode = decode_block}, y, epilogue, static_cast<float*>(scratch));
}

/// The block's columns are W's rows, so vectors go straight to their places.
void DecodedProduct::decode_forward(const uint8_t* packed, const PanelBlock& block, float* to) const {
  const int64_t lanes = microkernels(isa_).lanes, width = microkernels(isa_).panel_columns;
  for (int64_t column = 0; column < block.columns; column += lanes) {
    const int64_t row = block.first_column + column;
    decoder_for(isa_)(*panels_, panel_of(*panels_, packed, row), row % kPanelRows, block.first_depth,
                      block.first_depth + block.depth, to + column / width * block.depth * width + column % width,
                      width);
  }
}

/// Its rows are W's rows, so vectors are transposed on the way.
void DecodedProduct::decode_backward(const uint8_t* packed, const PanelBlock& block, float* to) const {
  const Microkernels& kernels = microkernels(isa_);
  const int64_t lanes = kernels.lanes, width = kernels.panel_columns;
  alignas(kCacheLineBytes) float tile[kChunkCodes * kPanelRows];
  int64_t offsets[kPanelRows];
  std::iota(offsets, offsets + kPanelRows, 0);
  for (int64_t done = 0; done < block.depth; done += lanes) {
    const int64_t row = block.first_depth + done;
    for (int64_t column = 0; column < block.columns; column += kChunkCodes) {
      const int64_t first = block.first_column + column, count = std::min<int64_t>(kChunkCodes, block.columns - column);
      decoder_for(isa_)(*panels_, panel_of(*panels_, packed, row), row % kPanelRows, first, first + count, tile, lanes);
      kernels.pack({tile, offsets, std::min(lanes, block.depth - done), count, lanes},
                   to + column * block.depth + done * width, block.depth * width);
    }
  }
}

RowDecoder::RowDecoder(std::shared_ptr<const CodePanels> panels, int64_t count, int threads)
    : panels_(std::move(panels)), count_(count), threads_(threads), isa_(active_isa()) {}

void RowDecoder::run(const uint8_t* packed, RowAt row_at, float* rows) const {
  const int64_t depth = panels_->shape.depth;
  parallel_ranges(threads_, count_, kCyclesPerWeight * static_cast<double>(depth),
                  [&](int64_t begin, int64_t end, int) {
                    for (int64_t at = begin; at < end; ++at) {
                      const int64_t row = row_at(at);
                      decode_lanes(panel_of(*panels_, packed, row), row % kPanelRows, 1, rows + at * depth);
                    }
                  });
}

void RowDecoder::run(const StoredOperands<const uint8_t>& stored, RowAt row_at, float* rows, void* scratch) const {
  const int64_t depth = panels_->shape.depth;
  const double cycles = kCyclesPerWeight * static_cast<double>(kPanelRows * depth);
  parallel_ranges(threads_, ceil_div(count_, kPanelRows), cycles, [&](int64_t begin, int64_t end, int worker) {
    uint8_t* const panel = static_cast<uint8_t*>(scratch) + worker * panels_->panel_bytes;
    for (int64_t first = begin * kPanelRows; first < end * kPanelRows; first += kPanelRows) {
      const int64_t count = std::min<int64_t>(kPanelRows, count_ - first);
      int64_t numbers[kPanelRows];
      for (int64_t lane = 0; lane < count; ++lane) numbers[lane] = row_at(first + lane);
      panels_->pack_panel(stored, std::span(numbers, count), panel);
      decode_lanes(panel, 0, count, rows + first * depth);
    }
  });
}

/// Writes some consecutive rows of a panel.
void RowDecoder::decode_lanes(const uint8_t* panel, int first_lane, int64_t count, float* rows) const {
  const Microkernels& kernels = microkernels(isa_);
  const int64_t depth = panels_->shape.depth, lanes = kernels.lanes;
  alignas(kCacheLineBytes) float tile[kChunkCodes * kPanelRows];
  for (int64_t done = 0; done < count;) {
    const int64_t lane = first_lane + done, skipped = lane % lanes, taken = std::min(lanes - skipped, count - done);
    for (int64_t first = 0; first < depth; first += kChunkCodes) {
      const int64_t end = std::min(depth, first + kChunkCodes);
      decoder_for(isa_)(*panels_, panel, lane - skipped, first, end, tile, lanes);
      kernels.transpose(tile + skipped, lanes, end - first, taken, rows + done * depth + first, depth);
    }
    done += taken;
  }
}

}  // namespace cotan::cpu
#endif
