// Attention of many queries over a cache. Everything is transposed, so that each lane belongs to one query:
//
//            queries                                queries                          queries
//           +-------+          depth               +-------+           keys         +-------+
//      keys |scores | = keys [ tile  ]  x    depth |   q   |    depth [ values' ] x |weights| keys
//           +-------+                              +-------+                        +-------+
//
// So the cache is only widened and never packed, the scores come out as the panel that the second product wants, and a
// softmax needs no sum across lanes. A panel holds the heads of a few consecutive tokens, and reads just the keys that
// one of those sees.
#include "backends/cpu/kernels/cached_head.h"
#include "backends/cpu/kernels/dispatch.h"
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/cached_panels.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/kernels/cached_head-inl.h"
#include "backends/cpu/kernels/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cotan::cpu::HWY_NAMESPACE {
namespace {

using tiles::kPanelColumns, tiles::kPanelVectors;

// The scores of a tile, 6 or 12 KB, share L1 with a panel of queries.
constexpr int64_t kTileKeys = kPanelColumns > 16 ? kMostTileKeys / 2 : kMostTileKeys;
static_assert(kTileKeys % kStripRows == 0);
// The depth, in whole vectors, is cut into strips of six rows and at most two of these.
constexpr int kShortStrip = 4;

/// One panel of `QueryPanels`.
struct Panel {
  const float* q;
  const int32_t* positions;
  float *y, *maxima, *totals;
};

/// scores = keys q, in whole strips. The last repeats the last key.
HWY_NOINLINE void score(const float* keys, int64_t count, int64_t depth, const float* q, float* scores) {
  const int64_t pitch = head_pitch(depth);
  for (int64_t first = 0; first < count; first += kStripRows, scores += kStripRows * kPanelColumns) {
    const float* rows[kStripRows];
    COTAN_UNROLL
    for (int row = 0; row < kStripRows; ++row)
      keep_in_register(rows[row] = keys + std::min(first + row, count - 1) * pitch);
    tiles::Tile<kStripRows, kPanelVectors> tile;
    tile.for_each([](Floats& sum, int, int) COTAN_INLINE { sum = zeros(); });
    const float* panel = q;
    for (int64_t i = 0; i < depth; i += 4) {
      COTAN_UNROLL
      for (int step = 0; step < 4; ++step, panel += kPanelColumns) tile.add_outer_product(rows, step, panel);
      COTAN_UNROLL
      for (const float*& row : rows) keep_in_register(row += 4);
    }
    tile.for_each([&](Floats sum, int row, int j) COTAN_INLINE { store(sum, scores + row * kPanelColumns + j); });
  }
}

/// Gives -inf to the scores of `keys` that are ahead of their query, or out of its window. `scores` starts at `first`.
void hide(float* scores, int64_t first, Interval keys, const int32_t* positions, int64_t window) {
  for (int64_t key = keys.begin; key < keys.end; ++key) {
    float* row = scores + (key - first) * kPanelColumns;
    for (int64_t j = 0; j < kPanelColumns; j += kLanes) {
      const Words behind = hn::BitCast(kWords, load(positions + j) - hn::Set(kInts, key));  // huge if it is ahead
      const auto is_seen = hn::RebindMask(kFloats, behind < hn::Set(kWords, window));
      store(hn::IfThenElse(is_seen, load(row + j), splat(-kInfinity)), row + j);
    }
  }
}

/// Replaces scores by their weights under the updated maxima. `factors` move earlier weights to those.
HWY_NOINLINE void weigh(float* scores, int64_t count, const Panel& panel, float* factors) {
  float* const end = scores + count * kPanelColumns;
  Floats shifts[kPanelVectors], sums[kPanelVectors];
  const auto for_each_column = [](const auto& body) COTAN_INLINE {
    COTAN_UNROLL
    for (int vector = 0; vector < kPanelVectors; ++vector) body(vector, vector * kLanes);
  };
  for_each_column([&](int vector, int j) COTAN_INLINE { shifts[vector] = load(panel.maxima + j); });
  for (const float* row = scores; row != end; row += kPanelColumns)
    for_each_column([&](int vector, int j) COTAN_INLINE { shifts[vector] = hn::Max(shifts[vector], load(row + j)); });
  for_each_column([&](int vector, int j) COTAN_INLINE {
    const Floats largest = shifts[vector];
    shifts[vector] = shift_for(largest);
    store(math::exp_bounded(load(panel.maxima + j) - shifts[vector]), factors + j);
    store(largest, panel.maxima + j);
    sums[vector] = zeros();
  });
  for (float* row = scores; row != end; row += kPanelColumns) {
    for_each_column([&](int vector, int j) COTAN_INLINE {
      const Floats weights = math::exp_bounded(load(row + j) - shifts[vector]);
      store(weights, row + j);
      sums[vector] += weights;
    });
  }
  for_each_column([&](int vector, int j) COTAN_INLINE {
    store(hn::MulAdd(load(panel.totals + j), load(factors + j), sums[vector]), panel.totals + j);
  });
}

/// y = factors * y + values' weights, for one strip of the depth.
template <int Rows>
HWY_NOINLINE void add_values(const float* values, int64_t pitch, int64_t count, const float* weights,
                             const float* factors, float* y) {
  tiles::Tile<Rows, kPanelVectors> tile;
  tile.for_each([](Floats& sum, int, int) COTAN_INLINE { sum = zeros(); });
#pragma GCC unroll 2
  for (int64_t key = 0; key < count; ++key, values += pitch, weights += kPanelColumns) {
    const float* rows[Rows];
    COTAN_UNROLL
    for (int row = 0; row < Rows; ++row) rows[row] = values + row;
    tile.add_outer_product(rows, 0, weights);
  }
  tile.for_each([&](Floats sum, int row, int j) COTAN_INLINE {
    float* at = y + row * kPanelColumns + j;
    store(hn::MulAdd(load(at), load(factors + j), sum), at);
  });
}

/// `keys` and `values` are the widened slots of `tile`.
void attend_tile(const CachedAttentionShape& shape, Interval tile, const float* keys, const float* values,
                 const Panel& panel) {
  const int64_t earliest = panel.positions[0], latest = panel.positions[kPanelColumns - 1];
  const int64_t begin = std::max(tile.begin, earliest + 1 - shape.window), end = std::min(tile.end, latest + 1);
  if (begin >= end) return;
  const int64_t count = end - begin, pitch = head_pitch(shape.depth), skipped = (begin - tile.begin) * pitch;
  HWY_ALIGN float scores[kTileKeys * kPanelColumns], factors[kPanelColumns];
  score(keys + skipped, count, shape.depth, panel.q, scores);
  if (shape.cap > 0) cap_scores(scores, count * kPanelColumns, shape.cap);
  hide(scores, begin, {begin, std::min(end, latest + 1 - shape.window)}, panel.positions, shape.window);
  hide(scores, begin, {std::max(begin, earliest + 1), end}, panel.positions, shape.window);
  weigh(scores, count, panel, factors);
  for (int64_t row = 0, rows = round_up(shape.depth, kShortStrip); row < rows;) {
    const bool is_short = (rows - row) % kStripRows != 0;
    (is_short ? add_values<kShortStrip> : add_values<kStripRows>)(values + skipped + row, pitch, count, scores, factors,
                                                                  panel.y + row * kPanelColumns);
    row += is_short ? kShortStrip : kStripRows;
  }
}

void divide_by_totals(const Panel& panel, int64_t depth) {
  for (int64_t j = 0; j < kPanelColumns; j += kLanes) {
    const Floats total = load(panel.totals + j), factor = hn::IfThenZeroElse(total == zeros(), splat(1.f) / total);
    for (float* at = panel.y + j; at < panel.y + depth * kPanelColumns; at += kPanelColumns)
      store(load(at) * factor, at);
  }
}

void attend(const CachedHead& head, const QueryPanels& queries) {
  const CachedAttentionShape& shape = head.shape;
  const int64_t pitch = head_pitch(shape.depth), panel_floats = pitch * kPanelColumns;
  const auto panel_at = [&](int64_t index) {
    float* softmaxes = queries.softmaxes + 2 * index * kPanelColumns;
    return Panel{.q = queries.q + index * panel_floats,
                 .positions = queries.positions + index * kPanelColumns,
                 .y = queries.y + index * panel_floats,
                 .maxima = softmaxes,
                 .totals = softmaxes + kPanelColumns};
  };
  std::fill_n(queries.y, queries.count * panel_floats, 0.f);
  for (int64_t index = 0; index < queries.count; ++index) {
    std::fill_n(panel_at(index).maxima, kPanelColumns, -kInfinity);
    std::fill_n(panel_at(index).totals, kPanelColumns, 0.f);
  }

  auto widen = widen_slots<DType::F32>;
  if (shape.cache_type == DType::F16) widen = widen_slots<DType::F16>;
  if (shape.cache_type == DType::BF16) widen = widen_slots<DType::BF16>;
  float *const keys = head.tiles, *const values = head.tiles + kTileKeys * pitch;
  const int64_t begin = std::max<int64_t>(0, queries.positions[0] + 1 - shape.window);
  const int64_t end = int64_t{queries.positions[queries.count * kPanelColumns - 1]} + 1;
  // Tiles start at the same slots for every query, so its y does not depend on how the queries were shared out.
  for (int64_t first = begin - begin % kTileKeys; first < end; first += kTileKeys) {
    const Interval tile{std::max(first, begin), std::min(first + kTileKeys, end)};
    widen(head.keys, shape.depth, tile, keys);
    widen(head.values, shape.depth, tile, values);
    for (int64_t index = 0; index < queries.count; ++index) attend_tile(shape, tile, keys, values, panel_at(index));
  }
  for (int64_t index = 0; index < queries.count; ++index) divide_by_totals(panel_at(index), shape.depth);
}

}  // namespace
}  // namespace cotan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cotan::cpu {

void attend_in_panels(Isa isa, const CachedHead& head, const QueryPanels& queries) {
  COTAN_DISPATCH(isa, attend)(head, queries);
}

}  // namespace cotan::cpu
#endif
