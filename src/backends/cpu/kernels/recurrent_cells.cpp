// The cells of recurrent layers, a vector of units at a time.
#include "backends/cpu/kernels/recurrent_cells.h"

#include "backends/cpu/kernels/dispatch.h"
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/recurrent_cells.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/kernels/tile-inl.h"
#include "backends/cpu/kernels/vector_math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cotan::cpu::HWY_NAMESPACE {
namespace {

using enum RecurrentCell;

/// One vector of units, in each block of a row.
template <class Lanes>
struct Units {
  int64_t first, width;
  Lanes lanes;

  HWY_INLINE Floats read(const float* row, int block = 0) const { return load(row + block * width + first, lanes); }
  template <class... Blocks>
  HWY_INLINE void write(float* row, Blocks... blocks) const {
    row += first;
    ((store(blocks, row, lanes), row += width), ...);
  }
};

template <RecurrentCell Cell>
void advance(const ForwardRow& given) {
  const ForwardRow row = given;  // which no store can then change
  for_each_vector(row.units, [&](int64_t first, auto lanes) COTAN_INLINE {
    const Units<decltype(lanes)> units{first, row.width, lanes};
    const auto input = [&](int gate)
                           COTAN_INLINE { return units.read(row.inputs, gate) + units.read(row.biases, gate); };
    const auto product = [&](int gate) COTAN_INLINE {
      return load(row.sums + gate * row.sums_stride + first, lanes) + units.read(row.biases, gate_count(Cell) + gate);
    };
    const auto opening = [&](int gate) COTAN_INLINE { return math::sigmoid(input(gate) + product(gate)); };
    Floats hidden;
    if constexpr (Cell == Lstm) {
      const Floats admit = opening(0), show = opening(1), retain = opening(2);
      const Floats candidate = math::tanh(input(3) + product(3)), before = units.read(row.memory);
      const Floats memory = hn::MulAdd(retain, before, admit * candidate);
      hidden = show * math::tanh(memory);
      units.write(row.memory, memory);
      if (row.record) units.write(row.record, admit, show, retain, candidate, before);
    } else if constexpr (Cell == Gru) {
      const Floats keep = opening(0), reset = opening(1), recalled = product(2), before = units.read(row.old_hidden);
      const Floats candidate = math::tanh(hn::MulAdd(reset, recalled, input(2)));
      hidden = hn::MulAdd(keep, before, (splat(1) - keep) * candidate);
      if (row.record) units.write(row.record, keep, reset, candidate, recalled, before);
    } else {
      hidden = Cell == Tanh ? math::tanh(input(0) + product(0)) : at_least(input(0) + product(0), zeros());
      if (row.record) units.write(row.record, hidden);
    }
    units.write(row.hidden, hidden);
    units.write(row.shown, hidden);
  });
}

HWY_INLINE Floats gate_slope(Floats gate) { return gate * (splat(1) - gate); }
HWY_INLINE Floats tanh_slope(Floats y) { return hn::NegMulAdd(y, y, splat(1)); }

template <RecurrentCell Cell>
void retreat(const BackwardRow& given) {
  const BackwardRow row = given;
  for_each_vector(row.units, [&](int64_t first, auto lanes) COTAN_INLINE {
    const Units<decltype(lanes)> units{first, row.width, lanes};
    const auto kept = [&](int block) COTAN_INLINE { return units.read(row.record, block); };
    const Floats d_hidden = units.read(row.d_hidden) + units.read(row.sums) + units.read(row.arriving);
    if constexpr (Cell == Lstm) {
      const Floats admit = kept(0), show = kept(1), retain = kept(2), candidate = kept(3), before = kept(4);
      const Floats shown = math::tanh(hn::MulAdd(retain, before, admit * candidate));
      const Floats d_memory = hn::MulAdd(d_hidden * show, tanh_slope(shown), units.read(row.memory));
      units.write(row.d_inputs, d_memory * candidate * gate_slope(admit), d_hidden * shown * gate_slope(show),
                  d_memory * before * gate_slope(retain), d_memory * admit * tanh_slope(candidate));
      units.write(row.memory, d_memory * retain);
    } else if constexpr (Cell == Gru) {
      const Floats keep = kept(0), reset = kept(1), candidate = kept(2), recalled = kept(3), before = kept(4);
      const Floats d_candidate = d_hidden * (splat(1) - keep) * tanh_slope(candidate);
      const Floats d_keep = d_hidden * (before - candidate) * gate_slope(keep);
      const Floats d_reset = d_candidate * recalled * gate_slope(reset);
      units.write(row.d_inputs, d_keep, d_reset, d_candidate);
      units.write(row.d_products, d_keep, d_reset, d_candidate * reset);
    } else if constexpr (Cell == Tanh) {
      units.write(row.d_inputs, d_hidden * tanh_slope(kept(0)));
    } else {
      units.write(row.d_inputs, hn::IfThenZeroElse(kept(0) <= zeros(), d_hidden));
    }
    units.write(row.d_hidden, Cell == Gru ? d_hidden * kept(0) : zeros());
  });
}

/// Gives how many columns it has done.
template <int Rows>
int64_t multiply_thin(const BlockProduct& p) {
  constexpr int kVectors = 8 / Rows;  // two multiply-adds start in each cycle, and take four
  int64_t column = 0;
  for (; column + kVectors * kLanes <= p.columns; column += kVectors * kLanes) {
    const float* a[Rows];
    for (int row = 0; row < Rows; ++row) a[row] = p.a + p.a_rows[row];
    const float* b = p.b + column / tiles::kPanelColumns * p.b_panel_stride;
    tiles::Tile<Rows, kVectors> tile;
    tile.start(p, column);
    for (int64_t k = 0; k < p.depth; ++k, b += tiles::kPanelColumns) {
      Floats right[kVectors];
      COTAN_UNROLL
      for (int vector = 0; vector < kVectors; ++vector)
        right[vector] =
            load(b + vector / tiles::kPanelVectors * p.b_panel_stride + vector % tiles::kPanelVectors * kLanes);
      tile.add_outer_product(a, k, right);
    }
    tile.finish(p, {p.a_rows, p.c_rows}, column, /*clamps=*/false);
  }
  return column;
}

int64_t multiply_if_thin(const BlockProduct& p) {
  return p.rows == 1 ? multiply_thin<1>(p) : p.rows == 2 ? multiply_thin<2>(p) : 0;
}

RecurrentKernels choose_kernels(RecurrentCell cell) {
  switch (cell) {
    case Tanh: return {advance<Tanh>, retreat<Tanh>, multiply_if_thin};
    case Relu: return {advance<Relu>, retreat<Relu>, multiply_if_thin};
    case Gru: return {advance<Gru>, retreat<Gru>, multiply_if_thin};
    default: return {advance<Lstm>, retreat<Lstm>, multiply_if_thin};
  }
}

}  // namespace
}  // namespace cotan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cotan::cpu {

RecurrentKernels recurrent_kernels(Isa isa, RecurrentCell cell) { return COTAN_DISPATCH(isa, choose_kernels)(cell); }

}  // namespace cotan::cpu
#endif
