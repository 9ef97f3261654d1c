// Attention's loops over tiles. A tile of keys and values is packed once, and groups of queries then pass over it.
#include "backends/cpu/kernels/attention.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <utility>

#include "backends/cpu/kernels/attention_rows.h"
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
constexpr int64_t kBackwardQueryGroup = 6 * kStripRows;
// The queries that share one packing of the keys.
constexpr int64_t kQueryBlock = 16 * kQueryGroup;

/// A matrix in memory.
template <class T>
struct Strided {
  T* data;
  int64_t row_stride, column_stride = 1;

  Strided from_row(int64_t row) const { return {data + row * row_stride, row_stride, column_stride}; }
  Strided<const float> transposed() const { return {data, column_stride, row_stride}; }
  Strided<const float> readable() const { return {data, row_stride, column_stride}; }
};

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
    return 2 * kBackwardQueryGroup * kScorePitch + kSlots * slot_floats(shape) + 4 * 2 * table_size(shape);
  }

  Workspace(const AttentionShape& shape, Isa isa, void* scratch, int worker)
      : kernels_(microkernels(isa)),
        scores_(static_cast<float*>(scratch) + worker * floats(shape)),
        slots_(scores_ + 2 * kBackwardQueryGroup * kScorePitch),
        slot_floats_(slot_floats(shape)),
        tables_(reinterpret_cast<int64_t*>(slots_ + kSlots * slot_floats_)),
        table_size_(table_size(shape)) {
    std::iota(tables_, tables_ + table_size_, 0);
  }

  int64_t panel_columns() const { return kernels_.panel_columns; }
  Strided<float> scores(int which) const { return {scores_ + which * kBackwardQueryGroup * kScorePitch, kScorePitch}; }

  Panels pack(int slot, Strided<const float> b, int64_t depth, int64_t columns) const {
    float* panels = slots_ + slot * slot_floats_;
    kernels_.pack({b.data, table(0, depth, b.row_stride), depth, columns, b.column_stride}, panels,
                  depth * panel_columns());
    return {panels, panel_columns(), depth};
  }

  /// c = a b, or c += a b. Meanwhile it prefetches what `expect` named.
  void multiply(Strided<const float> a, Panels b, Strided<float> c, int64_t rows, int64_t columns, int64_t depth,
                bool adds) {
    Lookahead lookahead;
    lookahead.cover(expected_.data, std::exchange(expected_rows_, 0), expected_.row_stride, expected_columns_, depth);
    kernels_.multiply({.rows = rows,
                       .columns = columns,
                       .depth = depth,
                       .a = a.data,
                       .a_rows = table(0, rows, a.row_stride),
                       .a_depth = table(1, depth, a.column_stride),
                       .b = b.data,
                       .b_panel_stride = b.depth * b.width,
                       .b_depth_stride = b.width,
                       .c = c.data,
                       .c_rows = table(2, rows, c.row_stride),
                       .addend = adds ? c.data : nullptr,
                       .a_is_contiguous = a.column_stride == 1,
                       .lookahead = &lookahead});
  }

  /// One head's rows are short and far apart, which the hardware prefetcher does not follow.
  void expect(Strided<const float> matrix, Interval rows, int64_t columns) {
    expected_ = matrix.from_row(rows.begin), expected_rows_ = rows.end - rows.begin, expected_columns_ = columns;
  }

 private:
  static int64_t widest(const AttentionShape& shape) {
    return round_up(std::max(shape.depth, shape.value_depth), kWidestPanel);
  }
  static int64_t slot_floats(const AttentionShape& shape) { return kKeyTile * widest(shape); }
  static int64_t table_size(const AttentionShape& shape) { return std::max(kKeyTile, widest(shape)); }

  const int64_t* table(int which, int64_t count, int64_t stride) const {
    if (stride == 1) return tables_;
    int64_t* offsets = tables_ + (which + 1) * table_size_;
    for (int64_t index = 0; index < count; ++index) offsets[index] = index * stride;
    return offsets;
  }

  const Microkernels& kernels_;
  float *scores_, *slots_;
  int64_t slot_floats_;
  int64_t* tables_;
  int64_t table_size_;
  Strided<const float> expected_{};
  int64_t expected_rows_ = 0, expected_columns_ = 0;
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

  /// `products` starts at the key `first_key`.
  ScoreRow row(int64_t query, Interval seen, float* products, int64_t first_key) const {
    return {products + (seen.begin - first_key),
            seen.end - seen.begin,
            at(operands.mask, shape.mask, query, seen.begin),
            at(operands.bias, shape.bias, query, seen.begin),
            operands.dropout_key,
            static_cast<uint32_t>(statistic(query) * shape.keys + seen.begin)};
  }
};

void clear_unseen(float* row, Interval keys, Interval seen) {
  std::fill(row, row + (seen.begin - keys.begin), 0.f);
  std::fill(row + (seen.end - keys.begin), row + (keys.end - keys.begin), 0.f);
}

void clear_rows(Strided<float> matrix, Interval rows, int64_t columns) {
  for (int64_t row = rows.begin; row < rows.end; ++row) std::fill_n(matrix.from_row(row).data, columns, 0.f);
}

/// Leaves each query's weighted sum of values in y, and the sum of its weights in `softmaxes`.
void attend(const Head& head, Interval queries, Strided<float> y, RunningSoftmax* softmaxes, Workspace work,
            const AttentionRowKernels& rows) {
  const AttentionShape& shape = head.shape;
  const Strided<float> scores = work.scores(0);
  const Interval all_keys = head.in_window(queries.begin, queries.end - queries.begin, {0, shape.keys});
  clear_rows(y, queries, shape.value_depth);
  for (int64_t first_key = all_keys.begin; first_key < all_keys.end; first_key += kKeyTile) {
    const int64_t size = std::min(kKeyTile, all_keys.end - first_key);
    if (!head.sees_any(queries, {first_key, first_key + size})) continue;
    const Panels k = work.pack(0, head.k().from_row(first_key).transposed(), shape.depth, size);
    const Panels v = work.pack(1, head.v().from_row(first_key), size, shape.value_depth);
    for (int64_t first = queries.begin; first < queries.end; first += kQueryGroup) {
      const int64_t count = std::min(kQueryGroup, queries.end - first);
      const Interval keys = head.visible_panels(first, count, {first_key, first_key + size}, work.panel_columns());
      const int64_t width = keys.end - keys.begin, skipped = keys.begin - first_key;
      if (width == 0) continue;
      const Interval next{first + count, std::min(queries.end, first + count + kQueryGroup)};
      work.expect(head.q(), next, shape.depth);
      work.multiply(head.q().from_row(first), k.from_column(skipped), scores, count, width, shape.depth, false);
      for (int64_t query = first; query < first + count; ++query) {
        float* row = scores.from_row(query - first).data;
        const Interval seen = head.visible(query, 1, keys);
        const float factor =
            rows.forward(shape, head.row(query, seen, row, keys.begin), softmaxes[query - queries.begin]);
        clear_unseen(row, keys, seen);
        if (factor != 1) rows.scale(y.from_row(query).data, shape.value_depth, factor);
      }
      work.multiply(scores.readable(), v.from_row(skipped), y.from_row(first), count, shape.value_depth, width, true);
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

void differentiate_tile(const Head& head, const HeadGradients& g, Interval tile, Workspace work,
                        const AttentionRowKernels& rows) {
  const AttentionShape& shape = head.shape;
  const Strided<float> weights = work.scores(0), dscores = work.scores(1);
  const int64_t size = tile.end - tile.begin;
  const Panels k_transposed = work.pack(0, head.k().from_row(tile.begin).transposed(), shape.depth, size);
  const Panels v_transposed = work.pack(1, head.v().from_row(tile.begin).transposed(), shape.value_depth, size);
  const Panels k = work.pack(2, head.k().from_row(tile.begin), size, shape.depth);
  for (int64_t first = 0; first < shape.queries; first += kBackwardQueryGroup) {
    const int64_t count = std::min(kBackwardQueryGroup, shape.queries - first);
    const Interval keys = head.visible_panels(first, count, tile, work.panel_columns());
    const int64_t width = keys.end - keys.begin, skipped = keys.begin - tile.begin;
    if (width == 0) continue;
    const Strided<const float> q = head.q().from_row(first), dy = g.dy.from_row(first);
    const Panels packed_q = work.pack(3, q, count, shape.depth), packed_dy = work.pack(4, dy, count, shape.value_depth);
    const Interval group{first, first + count},
        next{group.end, std::min(shape.queries, group.end + kBackwardQueryGroup)};
    work.expect(g.y, group, shape.value_depth);
    work.multiply(q, k_transposed.from_column(skipped), weights, count, width, shape.depth, false);
    work.multiply(dy, v_transposed.from_column(skipped), dscores, count, width, shape.value_depth, false);
    for (int64_t query = first; query < first + count; ++query) {
      float *row = weights.from_row(query - first).data, *gradients = dscores.from_row(query - first).data;
      const Interval seen = head.visible(query, 1, keys);
      const float mean = rows.dot(g.dy.from_row(query).data, g.y.from_row(query).data, shape.value_depth);
      rows.backward(shape, head.row(query, seen, row, keys.begin), g.shift[query], g.log_sum[query], mean,
                    gradients + (seen.begin - keys.begin), head.at(g.dbias, g.dbias_strides, query, seen.begin),
                    g.dbias_strides.key);
      clear_unseen(row, keys, seen);
      clear_unseen(gradients, keys, seen);
    }
    work.expect(g.dy, next, shape.value_depth);
    work.multiply(weights.transposed(), packed_dy, g.dv.from_row(keys.begin), width, shape.value_depth, count, true);
    work.expect(head.q(), next, shape.depth);
    work.multiply(dscores.transposed(), packed_q, g.dk.from_row(keys.begin), width, shape.depth, count, true);
    work.multiply(dscores.readable(), k.from_row(skipped), g.dq.from_row(first), count, shape.depth, width, true);
  }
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
    const Strided<float> sums = head.of_dense(y, shape_.queries, shape_.heads, head.head, shape_.value_depth);
    RunningSoftmax softmaxes[kQueryBlock];
    std::fill_n(softmaxes, queries.end - queries.begin, RunningSoftmax{-INFINITY, 0});
    attend(head, queries, sums, softmaxes, Workspace(shape_, isa_, scratch, worker), rows);
    for (int64_t query = queries.begin; query < queries.end; ++query) {
      const auto [maximum, sum] = softmaxes[query - queries.begin];
      if (sum != 0) rows.scale(sums.from_row(query).data, shape_.value_depth, 1 / sum);
      if (shift) shift[head.statistic(query)] = sum == 0 ? 0 : maximum;
      if (log_sum) log_sum[head.statistic(query)] = sum == 0 ? 0 : std::log(sum);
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
    clear_rows(g.dq, {0, s.queries}, s.depth);
    for (int64_t first = part * kKeyTile; first < s.keys; first += key_parts_ * kKeyTile) {
      const Interval tile{first, std::min(s.keys, first + kKeyTile)};
      if (head.head % (s.heads / s.key_heads) == 0)
        clear_rows(g.dk, tile, s.depth), clear_rows(g.dv, tile, s.value_depth);
      differentiate_tile(head, g, tile, Workspace(s, isa_, scratch, worker), attention_row_kernels(isa_));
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
