// Writes the new tokens to the cache, and shares their attention among threads by the lengths that the rows have now.
#include "backends/cpu/kernels/cached_attention.h"

#include <cmath>
#include <cstring>
#include <numeric>

#include "backends/cpu/kernels/cached_head.h"
#include "backends/cpu/kernels/microkernel.h"

namespace cotan::cpu {
namespace {

// Tasks differ in length, and with a few each the threads still finish together.
constexpr int64_t kTasksPerThread = 4;
// A shorter span of keys does not repay its merge, and the wait for its first lines.
constexpr int64_t kShortestSpan = 48;
// A block's queries, and as many sums, take half of a small L2. Widening the cache for it costs under 2%.
constexpr int64_t kBlockFloats = 20 * 1024;
// Rotating a head, or storing it, with the cache misses that come with that.
constexpr double kCyclesPerHead = 150;

/// The sizes of scratch memory, in floats. Each worker has its own, and after those come the spans.
///
///   worker   | one head | tiles | heads | q panels | y panels | softmaxes | positions | a span |
///   span     | sums of a group | their softmaxes |
///
/// Heads are followed by room for what a rotation spills.
struct Layout {
  explicit Layout(const CachedAttentionShape& shape)
      : pitch(head_pitch(shape.depth)),
        block(shape.places == 1 ? 0 : std::max<int64_t>(1, kBlockFloats / pitch / kWidestPanel) * kWidestPanel),
        span(shape.group() * pitch + round_up(2 * shape.group(), kWidestPanel)),
        tiles(pitch + kWidestPanel),
        heads(tiles + 2 * kMostTileKeys * pitch),
        panels(heads + std::max(shape.group(), kWidestPanel) * pitch + kWidestPanel),
        own_span(panels + block * (2 * pitch + 3)),
        worker(own_span + span) {}

  int64_t pitch, block, span;
  int64_t tiles, heads, panels, own_span;  // where these start in a worker's memory
  int64_t worker;
};

/// Spans are made only for fewer groups than the tasks that are wanted, and then fewer than twice that many.
int64_t most_spans(int threads) { return 2 * kTasksPerThread * threads; }

/// One run.
class Step {
 public:
  Step(const CachedAttentionShape& shape, const CachedAttentionTensors& tensors, Isa isa, int threads, void* scratch)
      : shape_(shape),
        tensors_(tensors),
        isa_(isa),
        kernels_(streaming_kernels(isa, shape.cache_type)),
        columns_(microkernels(isa).panel_columns),
        layout_(shape),
        threads_(threads),
        scratch_(static_cast<float*>(scratch)) {
    for (int64_t row = 0; row < shape.rows; ++row) {
      const auto [begin, end] = tokens_of(row);
      if (begin == end) continue;
      const int64_t keys = seen_by(row, end - 1).end - seen_by(row, end - 1).begin;
      most_tokens_ = std::max(most_tokens_, end - begin);
      most_keys_ = std::max(most_keys_, keys);
      scores_ += static_cast<double>(shape.heads * (end - begin)) * static_cast<double>(keys);
    }
  }

  void run() const {
    if (tensors_.new_cache != tensors_.cache)
      std::memcpy(tensors_.new_cache, tensors_.cache, slot_offset(shape_.rows, 0, 0, 0));
    clear_padding();
    if (most_tokens_ == 0) return;
    write_tokens();
    // A score takes its two products, and about two cycles more.
    const int threads = useful_threads(threads_, scores_ * (2 + static_cast<double>(shape_.depth) / 6));
    // Streaming costs a query a third more than a full panel does. Panels take no bias.
    if (most_tokens_ == 1 || tensors_.bias || 4 * most_tokens_ * shape_.group() < 3 * columns_)
      stream(threads);
    else
      multiply_panels(threads);
  }

 private:
  /// The places of a row that are no padding, and fall within the cache.
  Interval tokens_of(int64_t row) const {
    const int64_t start = tensors_.starts[row], count = tensors_.counts[row];
    const int64_t begin = std::clamp<int64_t>(-start, 0, shape_.places);
    return {begin, std::clamp(std::min(count, shape_.capacity - start), begin, shape_.places)};
  }

  int64_t position(int64_t row, int64_t place) const { return tensors_.starts[row] + place; }

  Interval seen_by(int64_t row, int64_t place) const {
    const int64_t end = position(row, place) + 1;
    return {std::max<int64_t>(0, end - shape_.window), end};
  }

  /// In bytes. `half` is 0 for keys and 1 for values.
  size_t slot_offset(int64_t row, int64_t half, int64_t key_head, int64_t slot) const {
    const int64_t index = ((row * 2 + half) * shape_.key_heads + key_head) * shape_.capacity + slot;
    return index * shape_.depth * size_of(shape_.cache_type);
  }
  char* slot_at(int64_t row, int64_t half, int64_t key_head, int64_t slot) const {
    return static_cast<char*>(tensors_.new_cache) + slot_offset(row, half, key_head, slot);
  }

  float* y_at(int64_t row, int64_t place, int64_t head) const {
    return tensors_.y + ((row * shape_.places + place) * shape_.heads + head) * shape_.depth;
  }
  float* memory_of(int worker) const { return scratch_ + worker * layout_.worker; }

  CachedHead cached_head(int64_t row, int64_t key_head, int worker) const {
    return {shape_, slot_at(row, 0, key_head, 0), slot_at(row, 1, key_head, 0), memory_of(worker) + layout_.tiles};
  }

  static const float* head_at(const float* x, SequenceStrides strides, int64_t row, int64_t place, int64_t head) {
    return x + row * strides.batch + place * strides.position + head * strides.head;
  }

  void rotate(const float* head, int64_t row, int64_t place, float factor, float* to) const {
    const int64_t angles = (row * shape_.places + place) * shape_.rotated_pairs;
    kernels_.rotate(shape_, head, tensors_.cos + angles, tensors_.sin + angles, factor, to);
  }
  void prepare_query(int64_t row, int64_t place, int64_t head, float* to) const {
    rotate(head_at(tensors_.q, shape_.q, row, place, head), row, place, shape_.scale, to);
  }

  void clear_padding() const {
    for (int64_t row = 0; row < shape_.rows; ++row) {
      const auto [begin, end] = tokens_of(row);
      std::fill(y_at(row, 0, 0), y_at(row, begin, 0), 0.f);
      std::fill(y_at(row, end, 0), y_at(row, shape_.places, 0), 0.f);
    }
  }

  void write_tokens() const {
    const double cycles = 2 * kCyclesPerHead * static_cast<double>(shape_.key_heads);
    parallel_ranges(threads_, shape_.rows * most_tokens_, cycles, [&](int64_t begin, int64_t end, int worker) {
      for (int64_t token = begin; token < end; ++token) {
        const int64_t row = token / most_tokens_, place = tokens_of(row).begin + token % most_tokens_;
        if (place >= tokens_of(row).end) continue;
        for (int64_t head = 0; head < shape_.key_heads; ++head) {
          rotate(head_at(tensors_.k, shape_.k, row, place, head), row, place, 1, memory_of(worker));
          kernels_.store_head(memory_of(worker), shape_.depth, slot_at(row, 0, head, position(row, place)));
          kernels_.store_head(head_at(tensors_.v, shape_.v, row, place, head), shape_.depth,
                              slot_at(row, 1, head, position(row, place)));
        }
      }
    });
  }

  /// The query heads of one token that share a key head.
  struct Group {
    int64_t row, key_head, place;
  };

  /// Nothing for padding. A key head's tokens are consecutive, so that the later ones find it in cache.
  std::optional<Group> group_at(int64_t index) const {
    const int64_t row = index / most_tokens_ / shape_.key_heads, place = tokens_of(row).begin + index % most_tokens_;
    if (place >= tokens_of(row).end) return std::nullopt;
    return Group{row, index / most_tokens_ % shape_.key_heads, place};
  }

  RunningSoftmax* softmaxes_of(float* span) const {
    return reinterpret_cast<RunningSoftmax*>(span + shape_.group() * layout_.pitch);
  }

  /// Gives each group to a task. If that would leave threads idle, their keys are cut into spans.
  void stream(int threads) const {
    const int64_t groups = shape_.rows * shape_.key_heads * most_tokens_;
    const int64_t spans =
        std::min({threads / std::gcd<int64_t>(groups, threads), ceil_div(kTasksPerThread * threads, groups),
                  std::max<int64_t>(1, most_keys_ / kShortestSpan)});
    float* const shared = memory_of(threads_);
    parallel_for(threads, groups * spans, [&](int64_t task, int worker) {
      const std::optional<Group> group = group_at(task / spans);
      if (!group) return;
      const auto [row, key_head, place] = *group;
      float* const q = memory_of(worker) + layout_.heads;
      for (int64_t head = 0; head < shape_.group(); ++head)
        prepare_query(row, place, key_head * shape_.group() + head, q + head * layout_.pitch);
      const auto [begin, end] = seen_by(row, place);
      const Interval keys{begin + part_start(end - begin, spans, task % spans),
                          begin + part_start(end - begin, spans, task % spans + 1)};
      float* const span = spans == 1 ? memory_of(worker) + layout_.own_span : shared + task * layout_.span;
      const int64_t first_head = (row * shape_.places + place) * shape_.heads + key_head * shape_.group();
      const float* bias = tensors_.bias ? tensors_.bias + first_head * shape_.bias_pitch : nullptr;
      kernels_.attend(cached_head(row, key_head, worker), keys, {q, span, softmaxes_of(span), bias});
      if (spans == 1) merge(*group, span, 1);
    });
    if (spans == 1) return;
    for (int64_t index = 0; index < groups; ++index)
      if (const std::optional<Group> group = group_at(index))
        merge(*group, shared + index * spans * layout_.span, spans);
  }

  /// Writes a group's y from the results of its spans.
  void merge(const Group& group, float* first_span, int64_t spans) const {
    for (int64_t head = 0; head < shape_.group(); ++head) {
      const auto softmax = [&](int64_t span) -> RunningSoftmax& {
        return softmaxes_of(first_span + span * layout_.span)[head];
      };
      float largest = -INFINITY, total = 0;
      for (int64_t span = 0; span < spans; ++span) largest = std::max(largest, softmax(span).maximum);
      const auto weight = [&](int64_t span) {
        return softmax(span).maximum == largest ? 1 : std::exp(softmax(span).maximum - largest);
      };
      for (int64_t span = 0; span < spans; ++span) total += weight(span) * softmax(span).sum;
      float* y = y_at(group.row, group.place, group.key_head * shape_.group() + head);
      for (int64_t span = 0; span < spans; ++span)
        kernels_.scale(first_span + span * layout_.span + head * layout_.pitch, shape_.depth,
                       total == 0 ? 0 : weight(span) / total, span > 0, y);
    }
  }

  /// Cuts the queries of each key head, token by token and then head by head, into blocks of whole panels.
  void multiply_panels(int threads) const {
    const int64_t heads = shape_.rows * shape_.key_heads, panels = ceil_div(most_tokens_ * shape_.group(), columns_);
    const int64_t wanted = threads == 1 ? 1 : ceil_div(kTasksPerThread * threads, heads);
    const int64_t blocks = std::min(panels, std::max(wanted, ceil_div(panels * columns_, layout_.block)));
    parallel_for(threads, heads * blocks, [&](int64_t task, int worker) {
      const int64_t row = task / blocks / shape_.key_heads, block = blocks - 1 - task % blocks;  // the longest first
      const auto [begin, end] = tokens_of(row);
      const int64_t first = begin * shape_.group();
      const Interval queries{first + part_start(panels, blocks, block) * columns_,
                             std::min(first + part_start(panels, blocks, block + 1) * columns_, end * shape_.group())};
      if (queries.begin < queries.end) attend_block(row, task / blocks % shape_.key_heads, queries, worker);
    });
  }

  void attend_block(int64_t row, int64_t key_head, Interval queries, int worker) const {
    const int64_t group = shape_.group(), pitch = layout_.pitch;
    const auto transpose = microkernels(isa_).transpose;
    float *const heads = memory_of(worker) + layout_.heads, *const q = memory_of(worker) + layout_.panels;
    float *const y = q + layout_.block * pitch, *const softmaxes = y + layout_.block * pitch;
    auto* const positions = reinterpret_cast<int32_t*>(softmaxes + 2 * layout_.block);
    const int64_t count = queries.end - queries.begin;

    for (int64_t first = 0; first < count; first += columns_) {
      for (int64_t column = 0; column < columns_; ++column) {  // the last panel is filled up with its last query
        const int64_t query = queries.begin + std::min(first + column, count - 1);
        prepare_query(row, query / group, key_head * group + query % group, heads + column * pitch);
        positions[first + column] = static_cast<int32_t>(position(row, query / group));
      }
      transpose(heads, pitch, columns_, round_up(shape_.depth, 4), q + first * pitch, columns_);
    }
    attend_in_panels(
        isa_, cached_head(row, key_head, worker),
        {.count = ceil_div(count, columns_), .q = q, .positions = positions, .y = y, .softmaxes = softmaxes});
    for (int64_t first = 0; first < count; first += columns_) {
      transpose(y + first * pitch, columns_, shape_.depth, columns_, heads, pitch);
      for (int64_t column = 0; column < std::min(columns_, count - first); ++column) {
        const int64_t query = queries.begin + first + column;
        std::copy_n(heads + column * pitch, shape_.depth, y_at(row, query / group, key_head * group + query % group));
      }
    }
  }

  const CachedAttentionShape& shape_;
  const CachedAttentionTensors& tensors_;
  Isa isa_;
  const StreamingKernels& kernels_;
  int64_t columns_;
  Layout layout_;
  int threads_;
  float* scratch_;
  int64_t most_tokens_ = 0, most_keys_ = 0;  // of any row, and of any token
  double scores_ = 0;
};

}  // namespace

CachedAttention::CachedAttention(const CachedAttentionShape& shape, int threads)
    : shape_(shape), threads_(threads), isa_(active_isa()) {}

size_t CachedAttention::scratch_bytes() const {
  const Layout layout(shape_);
  return (threads_ * layout.worker + most_spans(threads_) * layout.span) * sizeof(float);
}

void CachedAttention::run(const CachedAttentionTensors& tensors, void* scratch) const {
  Step(shape_, tensors, isa_, threads_, scratch).run();
}

}  // namespace cotan::cpu
