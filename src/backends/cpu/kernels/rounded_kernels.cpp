// Multiplies rounded rows of x by codes. For each group in a unit the products are summed exactly, and that sum is
// scaled in f32.
#include "backends/cpu/kernels/rounded_kernels.h"

#include "backends/cpu/kernels/dispatch.h"
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/rounded_kernels.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/kernels/code_arithmetic-inl.h"
#include "backends/cpu/kernels/rounded_rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cotan::cpu::HWY_NAMESPACE {
namespace {

using Chunk = CodePanels::Chunk;

// The tile's integer sums take half the registers. Its sums in f32 stay in memory, since each is touched once a unit.
constexpr int kTileVectors = 2, kTileRows = kRegisters / 4;
// With a few rows, so many vectors share each quad of x. More would only make more code.
constexpr int kStreamVectors = std::min(kVectorsPerPanel, 2);

/// What a group's sums of products need from a row of x.
struct RowTerms {
  Floats scale, zero_term;

  /// Adds the group's share of a result, but for its offset.
  HWY_INLINE Floats add(Floats sum, Ints products, Floats group_scale) const {
    return hn::MulAdd(hn::MulAdd(hn::ConvertTo(kFloats, products), scale, zero_term), group_scale, sum);
  }
};

template <class Code>
HWY_INLINE RowTerms terms_of(const RoundedUnit<Code>& x, int half) {
  return {splat(x.scale), splat(x.zero_terms[half])};
}

/// What a group's offset adds to each of its weights.
HWY_INLINE Floats shift_of(bool is_zero_point, const ChunkFactors& factors, int group, int lane) {
  const Floats offset = factors.offset(group, lane);
  return is_zero_point ? hn::Neg(offset * factors.scale(group, lane)) : offset;
}

// A few rows

/// Adds a unit's share to some vectors of a row's results, from `first_lane` on.
template <class Multiplier, int Halves, class Levels>
HWY_INLINE void add_unit(const Levels& levels, const uint8_t* unit, const typename Multiplier::Unit& x,
                         const Factors& scales, const int (&groups)[2], int first_lane, float* sums) {
  constexpr int kQuads = kUnitQuads / Halves;
  Floats totals[kStreamVectors];
  const auto for_each_vector = [&](const auto& body) COTAN_INLINE {
    COTAN_UNROLL
    for (int vector = 0; vector < kStreamVectors; ++vector) body(vector, first_lane + vector * kLanes);
  };
  for_each_vector([&](int vector, int lane) COTAN_INLINE { totals[vector] = load(sums + lane); });
  for_each_constant<Halves>([&](auto half) COTAN_INLINE {
    constexpr int kHalf = half();
    Floats group_scales[kStreamVectors];
    for_each_vector([&](int vector, int lane) COTAN_INLINE { group_scales[vector] = scales(groups[kHalf], lane); });
    typename Multiplier::Sum products[kStreamVectors];
    for_each_constant<kQuads>([&](auto index) COTAN_INLINE {
      constexpr int kQuad = kHalf * kQuads + index();
      const auto values = quad_of(x, kQuad);
      for_each_vector([&](int vector, int lane) COTAN_INLINE {
        const auto weights = quad_of_weights<typename Multiplier::Code, kQuad>(levels, unit + 4 * lane);
        if constexpr (kQuad % kQuads == 0) {
          products[vector] = Multiplier::begin(hn::Set(kInts, x.starts[kHalf]), weights, values);
        } else {
          Multiplier::add(products[vector], weights, values);
        }
      });
    });
    const RowTerms terms = terms_of(x, kHalf);
    for_each_vector([&](int vector, int) COTAN_INLINE {
      totals[vector] = terms.add(totals[vector], Multiplier::total(products[vector]), group_scales[vector]);
    });
  });
  for_each_vector([&](int vector, int lane) COTAN_INLINE { store(totals[vector], sums + lane); });
}

/// Adds what the offsets of a chunk's groups give to a row's results.
template <int Halves, class Unit>
HWY_NOINLINE void add_shifts(const Chunk& chunk, const StreamFactors& factors, bool are_zero_points, const Unit* x,
                             float* sums) {
  Floats shifts[kVectorsPerPanel];
  COTAN_UNROLL
  for (int vector = 0; vector < kVectorsPerPanel; ++vector) shifts[vector] = load(sums + vector * kLanes);
  const auto add_all = [&](const auto& shift_at) COTAN_INLINE {
    for (int at = 0; at < chunk.units; ++at) {
      COTAN_UNROLL
      for (int half = 0; half < Halves; ++half) {
        const Floats sum = splat(x[at].sums[half]);
        const int group = chunk.group_of[2 * at + half];
        COTAN_UNROLL
        for (int vector = 0; vector < kVectorsPerPanel; ++vector)
          shifts[vector] = hn::MulAdd(shift_at(group, vector * kLanes), sum, shifts[vector]);
      }
    }
  };
  const Factors &scales = factors.scales, &offsets = factors.offsets;
  if (are_zero_points) {
    add_all([&](int group, int lane) COTAN_INLINE { return hn::Neg(offsets(group, lane) * scales(group, lane)); });
  } else {
    add_all(offsets);
  }
  COTAN_UNROLL
  for (int vector = 0; vector < kVectorsPerPanel; ++vector) store(shifts[vector], sums + vector * kLanes);
}

/// The panels take turns at each unit, so that all their streams keep moving.
template <class Levels, class Multiplier, int Halves>
void multiply_panels(const CodePanels& coding, const IntegerLevels& integers, std::span<const uint8_t* const> panels,
                     const RoundedRows& x, float* sums) {
  const Levels levels(integers);
  const auto* units = static_cast<const typename Multiplier::Unit*>(x.units);
  const int64_t rows = x.strips, streams = std::ssize(panels), size = rows * kPanelRows;
  for (int64_t at = 0; at < streams * size; at += kLanes) store(zeros(), sums + at);
  StreamFactors factors[kStreams];
  for (const Chunk& chunk : coding.chunks) {
    for (int64_t stream = 0; stream < streams; ++stream) {
      for (int64_t at = chunk.start; at < chunk.codes_at; at += kLineBytes)
        prefetch_along<Levels::kBits>(panels[stream] + at);
      factors[stream].find(coding, chunk, panels[stream]);
    }
    for (int at = 0; at < chunk.units; ++at) {
      const int64_t codes_at = chunk.codes_at + at * Levels::kBits * kLineBytes;
      const int groups[] = {chunk.group_of[2 * at], chunk.group_of[2 * at + 1]};
      for (int64_t row = 0; row < rows; ++row) {
        for (int64_t stream = 0; stream < streams; ++stream) {
          const uint8_t* const unit = panels[stream] + codes_at;
          COTAN_UNROLL
          for (int line = 0; line < Levels::kBits; ++line) prefetch_along<Levels::kBits>(unit + line * kLineBytes);
          for (int lane = 0; lane < kPanelRows; lane += kStreamVectors * kLanes)
            add_unit<Multiplier, Halves>(levels, unit, units[row * kChunkUnits + at], factors[stream].scales, groups,
                                         lane, sums + stream * size + row * kPanelRows);
        }
      }
    }
    if (coding.offset_type != FactorType::None) {
      for (int64_t stream = 0; stream < streams; ++stream)
        for (int64_t row = 0; row < rows; ++row)
          add_shifts<Halves>(chunk, factors[stream], coding.offsets_are_zeros, units + row * kChunkUnits,
                             sums + stream * size + row * kPanelRows);
    }
    units += x.chunk_stride;
  }
}

// Many rows

template <class Code>
struct StagedUnit {
  Quads<Code> weights[kUnitQuads][kTileVectors];
  Floats scales[2][kTileVectors], shifts[2][kTileVectors];
  Ints own_products[2][kTileVectors];  ///< For `CrossedPairs`.
};
static_assert(kChunkUnits * sizeof(StagedUnit<int16_t>) <= sizeof(StagedChunk));

/// Gives a unit the sums of the products of neighbouring weights.
[[maybe_unused]] HWY_INLINE void multiply_neighbours(StagedUnit<int16_t>& unit, int vector, bool is_split) {
  Ints sums[2] = {hn::Zero(kInts), hn::Zero(kInts)};
  COTAN_UNROLL
  for (int quad = 0; quad < kUnitQuads; ++quad) {
    const auto [even, odd] = unit.weights[quad][vector];
    sums[2 * quad / kUnitQuads] += multiply_pairs(as_shorts(even), as_shorts(odd));
  }
  unit.own_products[0][vector] = is_split ? sums[0] : sums[0] + sums[1];
  unit.own_products[1][vector] = sums[1];
}

template <class Levels, class Code>
void stage(const CodePanels& panels, const IntegerLevels& integers, const uint8_t* packed, int64_t first_row,
           int64_t chunk_index, StagedChunk& staged) {
  const Levels levels(integers);
  const Chunk& chunk = panels.chunks[chunk_index];
  ChunkFactors factors;
  for (int vector = 0; vector < kTileVectors; ++vector) {
    const int64_t row = first_row + vector * kLanes;
    const uint8_t* panel = packed + std::min(row / kPanelRows, panels.panel_count() - 1) * panels.panel_bytes;
    const int lane = static_cast<int>(row % kPanelRows);
    if (vector == 0 || lane == 0) read_factors(panels, chunk, panel, factors);
    for (int at = 0; at < chunk.units; ++at) {
      StagedUnit<Code>& unit = reinterpret_cast<StagedUnit<Code>*>(staged.bytes)[at];
      const uint8_t* codes = panel + chunk.codes_at + at * Levels::kBits * kLineBytes + 4 * lane;
      for_each_constant<kUnitQuads>(
          [&](auto quad) COTAN_INLINE { unit.weights[quad][vector] = quad_of_weights<Code, quad()>(levels, codes); });
      if constexpr (kCrossesPairs && sizeof(Code) == 2) multiply_neighbours(unit, vector, panels.splits_units);
      for (int half = 0; half <= int{panels.splits_units}; ++half) {
        const int group = chunk.group_of[2 * at + half];
        unit.scales[half][vector] = factors.scale(group, lane);
        if (panels.offset_type != FactorType::None)
          unit.shifts[half][vector] = shift_of(panels.offsets_are_zeros, factors, group, lane);
      }
    }
  }
}

template <class Body>
HWY_INLINE void for_each_in_tile(const Body& body) {
  COTAN_UNROLL
  for (int row = 0; row < kTileRows; ++row) {
    COTAN_UNROLL
    for (int vector = 0; vector < kTileVectors; ++vector) body(row, vector);
  }
}

/// Adds the share of a unit, or of a half, to a tile of results.
template <class Multiplier, int Halves, class Code>
HWY_INLINE void add_to_tile(const StagedUnit<Code>& w, const typename Multiplier::Unit* x, int half, float* tile) {
  constexpr int kQuads = kUnitQuads / Halves;
  typename Multiplier::Sum sums[kTileRows][kTileVectors];
  COTAN_UNROLL
  for (int index = 0; index < kQuads; ++index) {
    const int quad = half * kQuads + index;
    const Quads<Code> weights[kTileVectors] = {w.weights[quad][0], w.weights[quad][1]};
    decltype(quad_of(*x, 0)) values;
    for_each_in_tile([&](int row, int vector) COTAN_INLINE {
      if (vector == 0) values = quad_of(x[row], quad);
      if (index > 0) return Multiplier::add(sums[row][vector], weights[vector], values);
      Ints start = hn::Set(kInts, x[row].starts[half]);
      if constexpr (std::is_same_v<Multiplier, CrossedPairs>) start -= w.own_products[half][vector];
      sums[row][vector] = Multiplier::begin(start, weights[vector], values);
    });
  }
  const Floats scales[kTileVectors] = {w.scales[half][0], w.scales[half][1]};
  RowTerms terms;
  for_each_in_tile([&](int row, int vector) COTAN_INLINE {
    if (vector == 0) terms = terms_of(x[row], half);
    float* const sum = tile + (row * kTileVectors + vector) * kLanes;
    store(terms.add(load(sum), Multiplier::total(sums[row][vector]), scales[vector]), sum);
  });
}

/// Adds what the groups' offsets give, which is a small product of floats.
template <int Halves, class Code, class Unit>
HWY_INLINE void add_shifts(const StagedUnit<Code>* w, const Unit* x, int units, float* tile) {
  Floats sums[kTileRows][kTileVectors];
  const auto place = [&](int row, int vector) COTAN_INLINE { return tile + (row * kTileVectors + vector) * kLanes; };
  for_each_in_tile([&](int row, int vector) COTAN_INLINE { sums[row][vector] = load(place(row, vector)); });
  for (int unit = 0; unit < units; ++unit, x += kTileRows) {
    COTAN_UNROLL
    for (int half = 0; half < Halves; ++half)
      for_each_in_tile([&](int row, int vector) COTAN_INLINE {
        accumulate(sums[row][vector], splat(x[row].sums[half]), w[unit].shifts[half][vector]);
      });
  }
  for_each_in_tile([&](int row, int vector) COTAN_INLINE { store(sums[row][vector], place(row, vector)); });
}

template <class Multiplier, int Halves>
void multiply_tiles(const CodePanels& panels, const StagedChunk& staged, int64_t chunk, const RoundedRows& x,
                    const Upcoming& upcoming, float* sums) {
  using Code = typename Multiplier::Code;
  const auto* w = reinterpret_cast<const StagedUnit<Code>*>(staged.bytes);
  const auto* strip = static_cast<const typename Multiplier::Unit*>(x.units) + chunk * x.chunk_stride;
  const int units = panels.chunks[chunk].units;
  // A few lines at each unit: with few strips, a strip's whole share would wait for room among the misses.
  const int64_t share = round_up(ceil_div(upcoming.bytes, x.strips * units), kLineBytes);
  int64_t fetched = 0;
  for (int64_t index = 0; index < x.strips; ++index) {
    for (int unit = 0; unit < units; ++unit) {
      for (const int64_t end = std::min(upcoming.bytes, fetched + share); fetched < end; fetched += kLineBytes) {
        __builtin_prefetch(upcoming.first + fetched, 0, 2);
        if (kTileVectors > kVectorsPerPanel) __builtin_prefetch(upcoming.second + fetched, 0, 2);
      }
      for (int half = 0; half < Halves; ++half) {
        keep_in_register(sums);  // or GCC would keep these in registers too, and spill the others
        add_to_tile<Multiplier, Halves>(w[unit], strip + unit * kTileRows, half, sums);
      }
    }
    if (panels.offset_type != FactorType::None) add_shifts<Halves>(w, strip, units, sums);
    strip += kChunkUnits * kTileRows;
    sums += kTileRows * kTileVectors * kLanes;
  }
}

/// It goes along whole rows, since a tile's piece of one is a cache line or two.
template <int64_t Width>
void finish(const float* sums, int64_t tile_stride, const ResultBlock& block, const Epilogue& epilogue, float* y,
            int64_t columns) {
  const Floats low = splat(epilogue.low), high = splat(epilogue.high);
  const float *const bias = epilogue.bias, *const residual = epilogue.residual;
  const int64_t first_column = block.first_column;
  for (int64_t row = 0; row < block.rows; ++row, sums += Width) {
    const int64_t at = (block.first_row + row) * columns + first_column;
    for_each_vector(block.columns, [&](uint64_t column, auto lanes) COTAN_INLINE {
      Floats sum = load(sums + column / Width * tile_stride + column % Width);
      if (bias) sum += load(bias + first_column + column, lanes);
      if (residual) sum += load(residual + at + column, lanes);
      store(at_most(at_least(sum, low), high), y + at + column, lanes);
    });
  }
}

// The choice

template <class Levels, class Multiplier, class TileMultiplier = Multiplier>
RoundedKernels kernels_of(const CodePanels& panels, int center = 0) {
  using Code = typename Multiplier::Code;
  IntegerLevels levels = Levels::integers(panels.codebook);
  levels.center = center;
  levels.zero += panels.zero - static_cast<float>(center + (kFlips<Levels, Code> ? 128 : 0));
  // Only x86 has one instruction for a pair of 16-bit products.
  const bool tiles_are_quick = sizeof(Code) == 1 || COTAN_X86_VECTORS;
  const auto tiles = panels.splits_units ? multiply_tiles<TileMultiplier, 2> : multiply_tiles<TileMultiplier, 1>;
  return {.levels = levels,
          .code_bits = 8 * sizeof(Code),
          .unit_bytes = sizeof(typename Multiplier::Unit),
          .tile_rows = kTileRows,
          .tile_columns = kTileVectors * kLanes,
          .round = round_row<typename Multiplier::Unit>,
          .multiply_panels =
              panels.splits_units ? multiply_panels<Levels, Multiplier, 2> : multiply_panels<Levels, Multiplier, 1>,
          .stage = stage<Levels, Code>,
          .multiply_tiles = tiles_are_quick ? tiles : nullptr,
          .finish_panel = finish<kPanelRows>,
          .finish_tiles = finish<kTileVectors * kLanes>};
}

template <class Levels>
RoundedKernels kernels_for(const CodePanels& panels, bool takes_bytes, bool has_dot) {
  constexpr int kLargest = Levels::kLargest;
  if constexpr (kMayHaveDot && kLargest < 256)
    if (takes_bytes && has_dot) return kernels_of<Levels, ByteQuads>(panels);
  if constexpr (kLargest < 16)
    if (takes_bytes) return kernels_of<Levels, BytePairs<false>>(panels);
  if constexpr (kLargest == 31 || kLargest == 63)
    if (takes_bytes && (kLargest == 31 || panels.splits_units))
      return kernels_of<Levels, BytePairs<true>>(panels, kLargest / 2 + 1);
  if constexpr (kLargest == 255 && COTAN_X86_VECTORS)
    if (takes_bytes) return kernels_of<Levels, ScaledPairs>(panels);
  // A few rows wait for memory either way, so only the tile is compiled with the dot product.
  if constexpr (kMayHaveDot && COTAN_X86_VECTORS)
    if (has_dot) return kernels_of<Levels, ShortPairs<false>, ShortPairs<true>>(panels);
  if constexpr (kCrossesPairs) return kernels_of<Levels, ShortPairs<false>, CrossedPairs>(panels);
  return kernels_of<Levels, ShortPairs<false>>(panels);
}

RoundedKernels choose(const CodePanels& panels, bool takes_bytes, bool has_dot) {
  if (panels.codebook == Codebook::Iq4) return kernels_for<ByteCodebook>(panels, takes_bytes, has_dot);
  if (panels.codebook != Codebook::None) return kernels_for<FloatCodebook>(panels, takes_bytes, has_dot);
  switch (panels.bits) {
    case 2: return kernels_for<PlainCodes<2>>(panels, takes_bytes, has_dot);
    case 3: return kernels_for<PlainCodes<3>>(panels, takes_bytes, has_dot);
    case 4: return kernels_for<PlainCodes<4>>(panels, takes_bytes, has_dot);
    case 5: return kernels_for<PlainCodes<5>>(panels, takes_bytes, has_dot);
    case 6: return kernels_for<PlainCodes<6>>(panels, takes_bytes, has_dot);
    default: return kernels_for<PlainCodes<8>>(panels, takes_bytes, has_dot);
  }
}

}  // namespace
}  // namespace cotan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cotan::cpu {

RoundedKernels rounded_kernels(Isa isa, const CodePanels& panels, int activation_bits) {
  return COTAN_DISPATCH(isa, choose)(panels, activation_bits <= 8, has_dot_product(isa));
}

}  // namespace cotan::cpu
#endif
