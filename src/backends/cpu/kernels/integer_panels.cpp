// Packs 8-bit weights into panels, works out their sums and bounds, and unpacks them.
#include "backends/cpu/kernels/integer_panels.h"

#include <algorithm>
#include <cstring>

#include "backends/cpu/kernels/dispatch.h"
#include "backends/cpu/kernels/integer_epilogue.h"
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/integer_panels.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/kernels/byte_dot-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cotan::cpu::HWY_NAMESPACE {
namespace {

/// Calls `body(at, source)` with each weight's place among a panel's lines, and its offset from the panel's first.
template <class Body>
HWY_INLINE void for_each_weight(WeightMatrices matrices, int64_t columns, const Body& body) {
  uint64_t depth = 0;
  for (int64_t tap = 0; tap < matrices.taps; ++tap) {
    for (int64_t channel = 0; channel < matrices.channels; ++channel, ++depth) {
      const int64_t at = depth / kQuadDepth * kPanelLineBytes + depth % kQuadDepth;
      const int64_t source = tap * matrices.tap_stride + channel * matrices.channel_stride;
      for (int64_t column = 0; column < columns; ++column)
        body(at + column * kQuadDepth, source + column * matrices.column_stride);
    }
  }
}

void copy_lines(const WeightMatrices& matrices, const uint8_t* weights, int64_t columns, uint8_t* lines) {
  const int64_t depth = matrices.channels, depth_stride = matrices.channel_stride,
                column_stride = matrices.column_stride;
  const bool is_whole = matrices.taps == 1 && depth % kQuadDepth == 0 && columns == kIntegerPanelColumns;
  if (is_whole && column_stride == 1) {
    const hn::Full128<uint8_t> tag;
    for (int64_t k = 0; k < depth; k += kQuadDepth, lines += kPanelLineBytes) {
      const auto row = [&](int64_t index) COTAN_INLINE { return hn::LoadU(tag, weights + (k + index) * depth_stride); };
      hn::StoreInterleaved4(row(0), row(1), row(2), row(3), tag, lines);
    }
  } else if (is_whole && depth_stride == 1) {
    for (int64_t k = 0; k < depth; k += kQuadDepth, lines += kPanelLineBytes)
      for (int64_t column = 0; column < kIntegerPanelColumns; ++column)
        std::memcpy(lines + column * kQuadDepth, weights + column * column_stride + k, kQuadDepth);
  } else {
    for_each_weight(matrices, columns, [=](int64_t at, int64_t source) { lines[at] = weights[source]; });
  }
}

HWY_INLINE int32_t greatest(Shorts values) {
  const Words both = hn::BitCast(kWords, values);
  return hn::GetLane(hn::MaxOfLanes(kWords, hn::Max(hn::ShiftRight<16>(both), hn::And(both, hn::Set(kWords, 0xffff)))));
}

constexpr int kSquareShift = 4;  // so that a lane's eight pairs of squares fit 15 bits

HWY_INLINE Shorts sum_of_squares(Shorts a, Shorts b) {
  const hn::ScalableTag<uint16_t> wider;
  return hn::BitCast(kShorts, hn::ShiftRight<kSquareShift>(hn::BitCast(wider, a * a) + hn::BitCast(wider, b * b)));
}

/// What weights allow, given each lane's sum of squares and the size of each pair's sum.
HWY_INLINE RunBounds bounds_for(Shorts squares, Shorts pairs, int64_t depth) {
  const int32_t energy = (greatest(squares) + kRunDepth / 2) << kSquareShift;  // with all that was shifted out
  const int32_t allowed = std::min(RunBounds::kUnmeasured - 1, INT16_MAX * INT16_MAX / RunBounds::kEnergyUnit / energy);
  return {.energy = static_cast<int16_t>(depth == kRunDepth ? allowed : -1),  // only whole runs are summed in 16 bits
          .peak = static_cast<int16_t>(std::min(255, INT16_MAX / std::max(1, greatest(pairs))))};
}

/// Makes a run's weights signed, adds them to the column sums, and writes both kinds of bounds.
void finish_run(const PanelLayout& layout, int64_t run, uint8_t flip, uint8_t* panel) {
  const int64_t depth = std::min(kRunDepth, layout.depth - run * kRunDepth);
  uint8_t* const lines = panel + layout.lines + run * kRunBytes;
  auto* const column_sums = reinterpret_cast<int32_t*>(panel + layout.sums);
  const Shorts zero = hn::Zero(kShorts);
  Shorts both_signs = zero, one_sign = zero, pairs = zero;
  for (int64_t column = 0; column < kIntegerPanelColumns; column += kLanes) {
    Shorts positive = zero, negative = zero, sum = zero;
    for (int64_t k = 0; k < depth; k += kQuadDepth) {
      uint8_t* at = lines + k * kIntegerPanelColumns + column * kQuadDepth;
      const Bytes weights = hn::Xor(load(at), hn::Set(kBytes, flip));
      store(weights, at);
      const Shorts both = hn::BitCast(kShorts, weights);
      const Shorts even = hn::ShiftRight<8>(hn::ShiftLeft<8>(both)), odd = hn::ShiftRight<8>(both);
      sum += even + odd;
      pairs = hn::Max(pairs, hn::Abs(even + odd));
      positive += sum_of_squares(hn::Max(even, zero), hn::Max(odd, zero));
      negative += sum_of_squares(hn::Min(even, zero), hn::Min(odd, zero));
    }
    both_signs = hn::Max(both_signs, positive + negative);
    one_sign = hn::Max(one_sign, hn::Max(positive, negative));
    store(load(column_sums + column) + sum_pairs(sum), column_sums + column);
  }
  reinterpret_cast<RunBounds*>(panel)[run] = bounds_for(both_signs, pairs, depth);
  reinterpret_cast<RunBounds*>(panel)[layout.runs + run] = bounds_for(one_sign, pairs, depth);
}

void pack_panel(const WeightMatrices& matrices, const uint8_t* weights, int64_t columns, uint8_t* panel) {
  const int64_t depth = matrices.taps * matrices.channels;
  const PanelLayout layout(depth);
  const uint8_t flip = sign_flip(!matrices.is_signed);
  uint8_t* const lines = panel + layout.lines;
  std::memset(panel, 0, layout.lines);
  if (columns < kIntegerPanelColumns || depth < layout.depth) std::memset(lines, flip, layout.bytes - layout.lines);
  copy_lines(matrices, weights, columns, lines);
  for (int64_t run = 0; run < layout.runs; ++run) finish_run(layout, run, flip, panel);
}

void unpack_panel(const WeightMatrices& matrices, const uint8_t* panel, int64_t columns, uint8_t* weights) {
  const uint8_t* lines = panel + PanelLayout(matrices.taps * matrices.channels).lines;
  const uint8_t flip = sign_flip(!matrices.is_signed);
  for_each_weight(matrices, columns, [=](int64_t at, int64_t source) { weights[source] = lines[at] ^ flip; });
}

}  // namespace
}  // namespace cotan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cotan::cpu {
namespace {

int64_t panel_count(const WeightMatrices& matrices) {
  return matrices.count * ceil_div(matrices.columns, kIntegerPanelColumns);
}

int64_t panel_bytes(const WeightMatrices& matrices) { return PanelLayout(matrices.taps * matrices.channels).bytes; }

/// The offset of a panel's first weight, and how many columns it has.
std::pair<int64_t, int64_t> source_of(const WeightMatrices& matrices, int64_t panel) {
  const int64_t panels = ceil_div(matrices.columns, kIntegerPanelColumns),
                column = panel % panels * kIntegerPanelColumns;
  return {panel / panels * matrices.matrix_stride + column * matrices.column_stride,
          std::min(kIntegerPanelColumns, matrices.columns - column)};
}

}  // namespace

int64_t panels_bytes(const WeightMatrices& matrices) { return panel_count(matrices) * panel_bytes(matrices); }

void pack_panels(const WeightMatrices& matrices, const void* weights, void* panels, int threads) {
  const auto pack = COTAN_DISPATCH(active_isa(), pack_panel);
  const int64_t bytes = panel_bytes(matrices);
  parallel_ranges(threads, panel_count(matrices), static_cast<double>(bytes) / 2, [&](int64_t begin, int64_t end, int) {
    for (int64_t panel = begin; panel < end; ++panel) {
      const auto [first, columns] = source_of(matrices, panel);
      pack(matrices, static_cast<const uint8_t*>(weights) + first, columns,
           static_cast<uint8_t*>(panels) + panel * bytes);
    }
  });
}

void unpack_panels(const WeightMatrices& matrices, const void* panels, void* weights) {
  const auto unpack = COTAN_DISPATCH(active_isa(), unpack_panel);
  for (int64_t panel = 0; panel < panel_count(matrices); ++panel) {
    const auto [first, columns] = source_of(matrices, panel);
    unpack(matrices, static_cast<const uint8_t*>(panels) + panel * panel_bytes(matrices), columns,
           static_cast<uint8_t*>(weights) + first);
  }
}

}  // namespace cotan::cpu
#endif
