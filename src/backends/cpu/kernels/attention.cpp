// Attention's loops over tiles. A tile of keys and values is packed once, and groups of queries then pass over it.
#include "backends/cpu/kernels/attention.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "backends/cpu/kernels/attention_products.h"
#include "backends/cpu/kernels/product.h"
#include "backends/cpu/kernels/window.h"
#include "backends/cpu/thread_pool.h"

namespace cotan::cpu {
namespace {

// At a depth of 64, the packed keys and values of one tile take under half of a small L2.
constexpr int64_t kKeyTile = 256;
constexpr int64_t kScorePitch = kKeyTile + 16;  // room for a vector past the last key, and an odd number of lines
// A group's scores stay in L1, and a causal mask wastes only half a group's worth of them for each query.
constexpr int64_t kQueryGroup = 4 * kStripRows;
// Backwards, a group is also the depth of the products that give dk and dv.
constexpr int64_t kBackwardQueryGroup = kMostGroupQueries;
// Under a window with so few keys, the hidden scores of so large a group cost more than shallower products do.
constexpr int64_t kShortWindowKeys = 160;
// The queries that share one packing of the keys.
constexpr int64_t kQueryBlock = 16 * kQueryGroup;

/// A right operand, packed.
struct Panels {
  const float* data;
  int64_t width, depth;

  Panels from_row(int64_t row) const { return {data + row * width, width, depth}; }
  Panels from_column(int64_t column) const { return {data + column * depth, width, depth}; }  // the first of a panel
};

/// One worker's scratch memory, and the products of small matrices that it does there.
class Workspace {
 public:
  static constexpr int kSlots = 5;

  static int64_t floats(const AttentionShape& shape) {
    return 2 * kBackwardQueryGroup * kScorePitch + kSlots * slot_floats(shape) + 2 * table_size(shape);
  }

  Workspace(const AttentionShape& shape, Isa isa, void* scratch, int worker)
      : kernels_(microkernels(isa)),
        multiply_(small_product_kernel(isa)),
        scores_(static_cast<float*>(scratch) + worker * floats(shape)),
        slots_(scores_ + 2 * kBackwardQueryGroup * kScorePitch),
        slot_floats_(slot_floats(shape)),
        offsets_(reinterpret_cast<int64_t*>(slots_ + kSlots * slot_floats_)) {}

  int64_t panel_columns() const { return kernels_.panel_columns; }
  Strided<float> scores(int which) const { return {scores_ + which * kBackwardQueryGroup * kScorePitch, kScorePitch}; }

  Panels pack(int slot, Strided<const float> b, int64_t depth, int64_t columns) const {
    float* panels = slots_ + slot * slot_floats_;
    for (int64_t index = 0; index < depth; ++index) offsets_[index] = index * b.row_stride;
    kernels_.pack({b.data, offsets_, depth, columns, b.column_stride}, panels, depth * panel_columns());
    return {panels, panel_columns(), depth};
  }

  /// c = a b, or c += a b. Meanwhile it prefetches what `expect` named.
  void multiply(Strided<const float> a, Panels b, Strided<float> c, int64_t rows, int64_t columns, int64_t depth,
                bool adds) {
    multiply_({rows, columns, depth, a, b.data, b.depth * b.width, c, adds, std::exchange(expected_, {})});
  }

  /// Scores have room for whole vectors.
  void score(Strided<const float> a, Panels b, Strided<float> scores, int64_t rows, int64_t keys) {
    multiply(a, b, scores, rows, round_up(keys, kernels_.lanes), b.depth, false);
  }

  void expect(Strided<const float> matrix, Interval rows, int64_t columns) {
    expected_ = {matrix.from_row(rows.begin), rows.end - rows.begin, columns};
  }

 private:
  static int64_t widest(const AttentionShape& shape) {
    return round_up(std::max(shape.depth, shape.value_depth), kWidestPanel);
  }
  static int64_t slot_floats(const AttentionShape& shape) { return kKeyTile * widest(shape); }
  static int64_t table_size(const AttentionShape& shape) { return std::max(kKeyTile, widest(shape)); }

  const Microkernels& kernels_;
  SmallProductKernel multiply_;
  float *scores_, *slots_;
  int64_t slot_floats_;
  int64_t* offsets_;  // of the rows of what is being packed
  ExpectedRows expected_;
};

/// From the first to the last of `keys` that a row of a mask lets through.
Interval unmasked(const bool* row, Interval keys) {
  constexpr int64_t kWord = sizeof(uint64_t);
  const auto is_clear = [&](int64_t first) {
    uint64_t word = 0;
    std::memcpy(&word, row + first, kWord);
    return word == 0;
  };
  while (keys.end - keys.begin >= kWord && is_clear(keys.begin)) keys.begin += kWord;
  while (keys.end > keys.begin && !row[keys.begin]) ++keys.begin;
  while (keys.end - keys.begin >= kWord && is_clear(keys.end - kWord)) keys.end -= kWord;
  while (keys.end > keys.begin && !row[keys.end - 1]) --keys.end;
  return keys;
}

/// One head of one batch entry.
struct Head {
  const AttentionShape& shape;
  const AttentionOperands& operands;
  int64_t batch, head;

  int64_t key_head() const { return head / (shape.heads / shape.key_heads); }
  int64_t statistic(int64_t query) const { return (batch * shape.heads + head) * shape.queries + query; }

  Strided<const float> of(const float* data, SequenceStrides strides, int64_t index) const {
    return {data + batch * strides.batch + index * strides.head, strides.position};
  }
  template <class T>
  Strided<T> of_dense(T* data, int64_t positions, int64_t heads, int64_t index, int64_t depth) const {
    return {data + (batch * positions * heads + index) * depth, heads * depth};
  }
  Strided<const float> q() const { return of(operands.q, shape.q, head); }
  Strided<const float> k() const { return of(operands.k, shape.k, key_head()); }
  Strided<const float> v() const { return of(operands.v, shape.v, key_head()); }

  template <class T>
  T* at(T* data, ScoreStrides strides, int64_t query, int64_t key) const {
    return data ? data + batch * strides.batch + head * strides.head + query * strides.query + key * strides.key
                : nullptr;
  }

  /// Those of `keys` that are in the window of any of `count` queries.
  Interval in_window(int64_t query, int64_t count, Interval keys) const {
    const int64_t position = query + shape.offset;
    const int64_t begin = shape.left ? std::clamp(position - *shape.left, keys.begin, keys.end) : keys.begin;
    return {begin, shape.right ? std::clamp(position + count + *shape.right, begin, keys.end) : keys.end};
  }

  /// The same, less those at either end that the mask hides from them all: padding, and the other texts of a packed
  /// row.
  Interval visible(int64_t query, int64_t count, Interval keys) const {
    const Interval window = in_window(query, count, keys);
    if (!operands.mask || shape.mask.key != 1) return window;
    Interval seen{window.end, window.begin};
    for (int64_t row = query; row < query + (shape.mask.query == 0 ? 1 : count); ++row) {
      const auto [begin, end] = unmasked(at(operands.mask, shape.mask, row, 0), window);
      if (begin < end) seen = {std::min(seen.begin, begin), std::max(seen.end, end)};
    }
    return {seen.begin, std::max(seen.begin, seen.end)};
  }

  /// The same, but starting where a panel of the tile does.
  Interval visible_panels(int64_t query, int64_t count, Interval tile, int64_t width) const {
    const auto [begin, end] = visible(query, count, tile);
    return {begin == end ? end : begin - (begin - tile.begin) % width, end};
  }

  bool sees_any(Interval queries, Interval keys) const {
    for (int64_t query = queries.begin; query < queries.end; ++query)
      if (const auto [begin, end] = visible(query, 1, keys); begin < end) return true;
    return false;
  }

  /// The first of `keys` that are still to be packed.
  Upcoming upcoming(Interval keys) const {
    if (batch >= shape.batch || keys.begin >= keys.end) return {};
    return {k().from_row(keys.begin), v().from_row(keys.begin), std::min(kKeyTile, keys.end - keys.begin)};
  }
  Head next() const {
    return head + 1 < shape.heads ? Head{shape, operands, batch, head + 1} : Head{shape, operands, batch + 1, 0};
  }

  ScoreGroup group(Interval queries, Interval keys, Strided<float> products, const Upcoming& upcoming) const {
    return {.products = products,
            .queries = queries.end - queries.begin,
            .keys = keys.end - keys.begin,
            .diagonal = queries.begin + shape.offset - keys.begin,
            .mask = at(operands.mask, shape.mask, queries.begin, keys.begin),
            .bias = at(operands.bias, shape.bias, queries.begin, keys.begin),
            .dropout_key = operands.dropout_key,
            .first_index = static_cast<uint32_t>(statistic(queries.begin) * shape.keys + keys.begin),
            .upcoming = upcoming};
  }
};

void clear_rows(Strided<float> matrix, Interval rows, int64_t columns) {
  for (int64_t row = rows.begin; row < rows.end; ++row) std::fill_n(matrix.from_row(row).data, columns, 0.f);
}

/// Writes y for a block of queries, and leaves their softmaxes.
void attend(const Head& head, Interval queries, Strided<float> y, RunningSoftmaxes softmaxes, Workspace work,
            const AttentionRowKernels& rows) {
  const AttentionShape& shape = head.shape;
  const Strided<float> scores = work.scores(0);
  const Interval all_keys = head.in_window(queries.begin, queries.end - queries.begin, {0, shape.keys});
  const Upcoming next_task = (queries.end < shape.queries ? head : head.next()).upcoming({0, shape.keys});
  bool has_sums[kQueryBlock / kQueryGroup] = {};
  if (all_keys.begin == all_keys.end) clear_rows(y, queries, shape.value_depth);
  for (int64_t first_key = all_keys.begin; first_key < all_keys.end; first_key += kKeyTile) {
    const Interval tile{first_key, std::min(first_key + kKeyTile, all_keys.end)};
    const bool is_last = tile.end == all_keys.end;
    if (!is_last && !head.sees_any(queries, tile)) continue;
    const Panels k = work.pack(0, head.k().from_row(first_key).transposed(), shape.depth, tile.end - first_key);
    const Panels v = work.pack(1, head.v().from_row(first_key), tile.end - first_key, shape.value_depth);
    const Upcoming upcoming = is_last ? next_task : head.upcoming({tile.end, all_keys.end});
    for (int64_t first = queries.begin; first < queries.end; first += kQueryGroup) {
      const int64_t count = std::min(kQueryGroup, queries.end - first), done = first - queries.begin;
      const Interval keys = head.visible_panels(first, count, tile, work.panel_columns());
      const int64_t width = keys.end - keys.begin, skipped = keys.begin - first_key;
      const Strided<float> sums = y.from_row(first);
      bool& adds = has_sums[done / kQueryGroup];
      if (width > 0) {
        work.expect(head.q(), {first + count, std::min(queries.end, first + count + kQueryGroup)}, shape.depth);
        work.score(head.q().from_row(first), k.from_column(skipped), scores, count, width);
        rows.forward(shape, head.group({first, first + count}, keys, scores, upcoming.from_row(done)),
                     {softmaxes.maxima + done, softmaxes.sums + done}, adds ? sums : Strided<float>{});
        work.multiply(scores.readable(), v.from_row(skipped), sums, count, shape.value_depth, width,
                      std::exchange(adds, true));
      }
      if (is_last && adds) rows.normalize(sums, count, shape.value_depth, softmaxes.sums + done);
      if (is_last && !adds) clear_rows(sums, {0, count}, shape.value_depth);
    }
  }
}

/// What the backward pass reads and adds to, for one head.
struct HeadGradients {
  Strided<const float> y, dy;
  const float *shift, *log_sum;
  Strided<float> dq, dk, dv;
  float* dbias;
  ScoreStrides dbias_strides;
};

/// Which gradients a tile is the first to write.
struct Fresh {
  bool dq, dk_and_dv;
};

/// The groups go from last to first. Under a causal mask the last sees all keys, so dk and dv need no clearing.
void differentiate_tile(const Head& head, const HeadGradients& g, Interval tile, Fresh fresh, const Upcoming& upcoming,
                        Workspace work, const AttentionRowKernels& rows) {
  const AttentionShape& shape = head.shape;
  const Strided<float> weights = work.scores(0), dscores = work.scores(1);
  const int64_t size = tile.end - tile.begin;
  const Panels k_transposed = work.pack(0, head.k().from_row(tile.begin).transposed(), shape.depth, size);
  const Panels v_transposed = work.pack(1, head.v().from_row(tile.begin).transposed(), shape.value_depth, size);
  const Panels k = work.pack(2, head.k().from_row(tile.begin), size, shape.depth);
  const auto clear_keys_beside = [&](Interval kept) {
    for (const Interval keys : {Interval{tile.begin, kept.begin}, Interval{kept.end, tile.end}})
      clear_rows(g.dk, keys, shape.depth), clear_rows(g.dv, keys, shape.value_depth);
  };
  const bool is_short_window = (shape.left || shape.right) && shape.keys <= kShortWindowKeys;
  const int64_t most = is_short_window ? kQueryGroup : kBackwardQueryGroup;
  for (int64_t end = shape.queries; end > 0; end -= most) {
    const int64_t first = std::max<int64_t>(0, end - most), count = end - first;
    const Interval group{first, end}, next{std::max<int64_t>(0, first - most), first};
    const Interval keys = head.visible_panels(first, count, tile, work.panel_columns());
    const int64_t width = keys.end - keys.begin, skipped = keys.begin - tile.begin;
    if (width == 0 && fresh.dq) clear_rows(g.dq, group, shape.depth);
    if (width == 0) continue;
    const bool adds = !std::exchange(fresh.dk_and_dv, false);
    if (!adds) clear_keys_beside(keys);
    const Strided<const float> q = head.q().from_row(first), dy = g.dy.from_row(first);
    work.expect(g.y, group, shape.value_depth);
    work.score(q, k_transposed.from_column(skipped), weights, count, width);
    const Panels packed_q = work.pack(3, q, count, shape.depth);
    work.score(dy, v_transposed.from_column(skipped), dscores, count, width);
    const Panels packed_dy = work.pack(4, dy, count, shape.value_depth);
    rows.backward(
        shape, head.group(group, keys, weights, upcoming.from_row(shape.queries - end)),
        {.y = g.y.from_row(first),
         .dy = dy,
         .shift = g.shift + first,
         .log_sum = g.log_sum + first,
         .dweights = dscores.data,
         .dbias = {head.at(g.dbias, g.dbias_strides, first, keys.begin), g.dbias_strides.query, g.dbias_strides.key}});
    work.expect(g.dy, next, shape.value_depth);
    work.multiply(weights.transposed(), packed_dy, g.dv.from_row(keys.begin), width, shape.value_depth, count, adds);
    work.expect(head.q(), next, shape.depth);
    work.multiply(dscores.transposed(), packed_q, g.dk.from_row(keys.begin), width, shape.depth, count, adds);
    work.multiply(dscores.readable(), k.from_row(skipped), g.dq.from_row(first), count, shape.depth, width, !fresh.dq);
  }
  if (fresh.dk_and_dv) clear_keys_beside({tile.end, tile.end});
}

int threads_for(const AttentionShape& shape, int threads) {
  const auto scores = static_cast<double>(shape.batch * shape.heads * (shape.queries + kStripRows) * shape.keys);
  return useful_threads(threads, scores * (2 + static_cast<double>(shape.depth + shape.value_depth) / 16));
}

int64_t query_floats(const AttentionShape& shape) { return shape.batch * shape.queries * shape.heads * shape.depth; }

}  // namespace

Attention::Attention(const AttentionShape& shape, int threads)
    : shape_(shape), threads_(threads_for(shape, threads)), isa_(active_isa()) {}

size_t Attention::scratch_bytes() const { return threads_ * Workspace::floats(shape_) * sizeof(float); }

void Attention::run(const AttentionOperands& operands, float* y, float* shift, float* log_sum, void* scratch) const {
  const int64_t heads = shape_.batch * shape_.heads, groups = ceil_div(shape_.queries, kQueryGroup);
  if (heads == 0) return;
  const int64_t wanted = threads_ == 1 ? 1 : ceil_div(2 * threads_, heads);
  const int64_t blocks = std::min(groups, std::max(ceil_div(shape_.queries, kQueryBlock), wanted));
  const AttentionRowKernels& rows = attention_row_kernels(isa_);
  parallel_for(threads_, heads * blocks, [&](int64_t task, int worker) {
    const Head head{shape_, operands, task / blocks / shape_.heads, task / blocks % shape_.heads};
    const Interval queries{part_start(groups, blocks, task % blocks) * kQueryGroup,
                           std::min(shape_.queries, part_start(groups, blocks, task % blocks + 1) * kQueryGroup)};
    const int64_t count = queries.end - queries.begin;
    float maxima[kQueryBlock], sums[kQueryBlock];
    std::fill_n(maxima, count, -INFINITY), std::fill_n(sums, count, 0.f);
    attend(head, queries, head.of_dense(y, shape_.queries, shape_.heads, head.head, shape_.value_depth), {maxima, sums},
           Workspace(shape_, isa_, scratch, worker), rows);
    for (int64_t index = 0, at = head.statistic(queries.begin); index < count; ++index, ++at) {
      if (shift) shift[at] = sums[index] == 0 ? 0 : maxima[index];
      if (log_sum) log_sum[at] = sums[index] == 0 ? 0 : std::log(sums[index]);
    }
  });
}

AttentionBackward::AttentionBackward(const AttentionShape& shape, const std::optional<ScoreStrides>& dbias, int threads)
    : shape_(shape),
      threads_(threads_for(shape, threads)),
      isa_(active_isa()),
      dbias_(dbias.value_or(ScoreStrides{})),
      batch_tasks_(dbias && dbias->batch == 0 ? 1 : shape.batch),
      head_tasks_(dbias && dbias->head == 0 ? 1 : shape.key_heads),
      key_parts_(1) {
  // With fewer tasks than threads the keys are shared out too, at the price of a copy of dq for each part.
  if (batch_tasks_ * head_tasks_ > 0 && !(dbias && dbias->key == 0))
    key_parts_ =
        std::max<int64_t>(1, std::min(threads_ / (batch_tasks_ * head_tasks_), ceil_div(shape.keys, kKeyTile)));
}

size_t AttentionBackward::scratch_bytes() const {
  return (threads_ * Workspace::floats(shape_) + (key_parts_ - 1) * query_floats(shape_)) * sizeof(float);
}

void AttentionBackward::run(const AttentionOperands& operands, const float* y, const float* shift, const float* log_sum,
                            const float* dy, const AttentionGradients& gradients, void* scratch) const {
  const AttentionShape& s = shape_;
  const auto extent = [](int64_t stride, int64_t size) { return stride == 0 ? 1 : size; };
  if (gradients.dbias)
    std::fill_n(gradients.dbias,
                extent(dbias_.batch, s.batch) * extent(dbias_.head, s.heads) * extent(dbias_.query, s.queries) *
                    extent(dbias_.key, s.keys),
                0.f);
  float* const dq_copies = static_cast<float*>(scratch) + threads_ * Workspace::floats(s);
  const auto differentiate_head = [&](const Head& head, int64_t part, int worker) {
    float* dq = part == 0 ? gradients.dq : dq_copies + (part - 1) * query_floats(s);
    const HeadGradients g{head.of_dense(y, s.queries, s.heads, head.head, s.value_depth),
                          head.of(dy, s.dy, head.head),
                          shift + head.statistic(0),
                          log_sum + head.statistic(0),
                          head.of_dense(dq, s.queries, s.heads, head.head, s.depth),
                          head.of_dense(gradients.dk, s.keys, s.key_heads, head.key_head(), s.depth),
                          head.of_dense(gradients.dv, s.keys, s.key_heads, head.key_head(), s.value_depth),
                          gradients.dbias,
                          dbias_};
    if (s.keys == 0) clear_rows(g.dq, {0, s.queries}, s.depth);
    for (int64_t first = part * kKeyTile, step = key_parts_ * kKeyTile; first < s.keys; first += step) {
      const Fresh fresh{.dq = first < step, .dk_and_dv = head.head % (s.heads / s.key_heads) == 0};
      const Upcoming upcoming =
          first + step < s.keys ? head.upcoming({first + step, s.keys}) : head.next().upcoming({0, s.keys});
      differentiate_tile(head, g, {first, std::min(s.keys, first + kKeyTile)}, fresh, upcoming,
                         Workspace(s, isa_, scratch, worker), attention_row_kernels(isa_));
    }
  };
  parallel_for(threads_, batch_tasks_ * head_tasks_ * key_parts_, [&](int64_t task, int worker) {
    const int64_t batches = s.batch / batch_tasks_, heads = s.heads / head_tasks_;
    const int64_t first_batch = task / key_parts_ / head_tasks_ * batches,
                  first_head = task / key_parts_ % head_tasks_ * heads;
    for (int64_t batch = first_batch; batch < first_batch + batches; ++batch)
      for (int64_t head = first_head; head < first_head + heads; ++head)
        differentiate_head({s, operands, batch, head}, task % key_parts_, worker);
  });
  if (key_parts_ == 1) return;
  parallel_ranges(threads_, query_floats(s), static_cast<double>(key_parts_), [&](int64_t begin, int64_t end, int) {
    for (int64_t part = 1; part < key_parts_; ++part)
      for (int64_t at = begin; at < end; ++at) gradients.dq[at] += dq_copies[(part - 1) * query_floats(s) + at];
  });
}

}  // namespace cotan::cpu
