// Bias, mask, softmax and dropout on rows of scores.
#include "backends/cpu/kernels/attention_rows.h"

#include <algorithm>
#include <cmath>

#include "backends/cpu/kernels/dispatch.h"
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/attention_rows.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/kernels/rows-inl.h"
#include "backends/cpu/kernels/vector_math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cotan::cpu::HWY_NAMESPACE {
namespace {

/// Reads `count` elements of a mask or a bias along the keys, whatever its stride there, and zeros for other lanes.
template <class T>
HWY_NOINLINE const T* gather(const T* first, int64_t stride, int64_t count, T (&buffer)[kLanes]) {
  for (int64_t lane = 0; lane < kLanes; ++lane) buffer[lane] = lane < count ? first[lane * stride] : T{};
  return buffer;
}

HWY_INLINE Words mix(Words x) {
  x = hn::Xor(x, hn::ShiftRight<16>(x)) * hn::Set(kWords, 0x7feb352d);
  x = hn::Xor(x, hn::ShiftRight<15>(x)) * hn::Set(kWords, 0x846ca68b);
  return hn::Xor(x, hn::ShiftRight<16>(x));
}

/// One query of a group. A plain one has no mask, bias or dropout.
template <bool kIsPlain>
class Row {
 public:
  HWY_INLINE Row(const AttentionShape& shape, const ScoreGroup& group, int64_t query)
      : shape_(shape),
        products_(group.products.from_row(query).data),
        keys_(group.keys),
        begin_(shape.left ? std::clamp<int64_t>(group.diagonal + query - *shape.left, 0, keys_) : 0),
        end_(shape.right ? std::clamp(group.diagonal + query + *shape.right + 1, begin_, keys_) : keys_),
        scale_(splat(shape.scale)) {
    if constexpr (kIsPlain) return;
    if (group.mask != nullptr) mask_ = reinterpret_cast<const uint8_t*>(group.mask) + query * shape.mask.query;
    if (group.bias) bias_ = group.bias + query * shape.bias.query;
    dropout_key_ = group.dropout_key;
    first_index_ = static_cast<uint32_t>(group.first_index + query * shape.keys);
  }

  HWY_INLINE float* products() const { return products_; }

  /// Calls `body(index)` for each vector that has a key in the window.
  template <class Body>
  HWY_INLINE void for_each_vector(const Body& body) const {
    for (int64_t index = begin_ & -kLanes; index < end_; index += kLanes) body(index);
  }

  /// Calls `body(index, scores)` for the same vectors, with -inf for what is hidden.
  template <class Body>
  HWY_INLINE void for_each_score(const Body& body) const {
    const auto at_an_edge = [&](int64_t index) COTAN_INLINE {
      const auto is_outside = hn::Or(hn::FirstN(kFloats, std::max<int64_t>(0, begin_ - index)),
                                     hn::Not(hn::FirstN(kFloats, std::min(kLanes, end_ - index))));
      body(index, hn::IfThenElse(is_outside, splat(-kInfinity), scores_at(index, std::min(kLanes, keys_ - index))));
    };
    int64_t index = begin_ & -kLanes;
    if (index < begin_ && index < end_) at_an_edge(index), index += kLanes;
    for (; index + kLanes <= end_; index += kLanes) body(index, scores_at(index, AllLanes{}));
    if (index < end_) at_an_edge(index);
  }

  /// Zeroes the other vectors of a row that is laid out as the products are.
  HWY_INLINE void clear_the_rest(float* row) const {
    // The barriers keep these short loops from becoming calls of memset.
    for (int64_t index = 0; index < (begin_ & -kLanes); index += kLanes)
      keep_in_register(row), store(zeros(), row + index);
    for (int64_t index = (end_ + kLanes - 1) & -kLanes; index < keys_; index += kLanes)
      keep_in_register(row), store(zeros(), row + index);
  }

  /// What dropout multiplies the probabilities by.
  HWY_INLINE Floats kept_at(int64_t index) const {
    if (kIsPlain || !dropout_key_) return splat(1);
    const Words counter = hn::Iota(kWords, 0) + hn::Set(kWords, first_index_ + index + dropout_key_[0]);
    const Words bits = mix(hn::Xor(mix(counter), hn::Set(kWords, dropout_key_[1])));
    const auto dropped = bits < hn::Set(kWords, shape_.dropout_threshold);
    return hn::IfThenZeroElse(hn::RebindMask(kFloats, dropped), splat(shape_.dropout_scale));
  }

 private:
  template <class Lanes>
  HWY_INLINE Floats scores_at(int64_t index, Lanes lanes) const {
    if constexpr (kIsPlain) return load(products_ + index) * scale_;
    Floats bias = zeros();
    if (float biases[kLanes]; bias_) {
      const int64_t stride = shape_.bias.key;
      bias = stride == 1 ? load(bias_ + index, lanes) : load(gather(bias_ + index * stride, stride, lanes, biases));
    }
    const Floats scores = hn::MulAdd(load(products_ + index), scale_, bias);
    if (!mask_) return scores;
    uint8_t flags[kLanes];
    const int64_t stride = shape_.mask.key;
    const uint8_t* bytes =
        stride == 1 && lanes == kLanes ? mask_ + index : gather(mask_ + index * stride, stride, lanes, flags);
    const Ints seen = hn::PromoteTo(kInts, hn::LoadU(hn::Rebind<uint8_t, hn::ScalableTag<float>>(), bytes));
    return hn::IfThenElse(hn::RebindMask(kFloats, seen == hn::Zero(kInts)), splat(-kInfinity), scores);
  }

  const AttentionShape& shape_;
  float* products_;
  int64_t keys_, begin_, end_;
  Floats scale_;
  const uint8_t* mask_ = nullptr;
  const float* bias_ = nullptr;
  const uint32_t* dropout_key_ = nullptr;
  uint32_t first_index_ = 0;
};

bool is_plain(const ScoreGroup& group) { return !group.mask && !group.bias && !group.dropout_key; }

HWY_INLINE void fetch_upcoming(const AttentionShape& shape, const Upcoming& upcoming, int64_t row) {
  if (row >= upcoming.rows) return;
  prefetch_row(upcoming.k, row, shape.depth);
  prefetch_row(upcoming.v, row, shape.value_depth);
}

HWY_INLINE void scale_row(float* x, int64_t count, Floats factor) {
  for_each_vector(count, [&](int64_t i, auto lanes) COTAN_INLINE { store(load(x + i, lanes) * factor, x + i, lanes); });
}

/// All the maxima come first, so that no row's exponentials wait for its own. The arguments are copies, which cannot
/// alias the stores.
template <bool kIsPlain>
void weigh(const AttentionShape shape, const ScoreGroup group, RunningSoftmaxes softmaxes, Strided<float> y) {
  float maxima[kMostGroupQueries];
  for (int64_t query = 0; query < group.queries; ++query) {
    const Row<kIsPlain> row(shape, group, query);
    Floats largest = splat(softmaxes.maxima[query]);
    row.for_each_score([&](int64_t index, Floats scores) COTAN_INLINE {
      store(scores, row.products() + index);
      largest = hn::Max(largest, scores);
    });
    row.clear_the_rest(row.products());
    maxima[query] = max_of_lanes(largest);
  }
  for (int64_t query = 0; query < group.queries; ++query) {
    fetch_upcoming(shape, group.upcoming, query);
    const Row<kIsPlain> row(shape, group, query);
    const Floats shift = splat(maxima[query] == -kInfinity ? 0 : maxima[query]);
    Floats sum = zeros();
    row.for_each_vector([&](int64_t index) COTAN_INLINE {
      const Floats weights = math::exp_bounded(load(row.products() + index) - shift);
      sum += weights;
      store(kIsPlain ? weights : weights * row.kept_at(index), row.products() + index);
    });
    if (y.data && softmaxes.sums[query] != 0 && softmaxes.maxima[query] != maxima[query]) {
      const Floats factor = math::exp_bounded(splat(softmaxes.maxima[query]) - shift);
      scale_row(y.from_row(query).data, shape.value_depth, factor);
      softmaxes.sums[query] *= hn::GetLane(factor);
    }
    softmaxes.maxima[query] = maxima[query];
    softmaxes.sums[query] += sum_of_lanes(sum);
  }
}

void forward(const AttentionShape& shape, const ScoreGroup& group, RunningSoftmaxes softmaxes, Strided<float> y) {
  (is_plain(group) ? weigh<true> : weigh<false>)(shape, group, softmaxes, y);
}

void normalize(Strided<float> y, int64_t rows, int64_t columns, const float* sums) {
  for (int64_t row = 0; row < rows; ++row)
    if (sums[row] != 0) scale_row(y.from_row(row).data, columns, splat(1 / sums[row]));
}

template <bool kIsPlain>
void differentiate(const AttentionShape shape, const ScoreGroup group, const GroupGradients given) {
  float means[kMostGroupQueries];  // of the weights' gradients, under the weights
  for (int64_t query = 0; query < group.queries; ++query) {
    const float *const y = given.y.from_row(query).data, *const dy = given.dy.from_row(query).data;
    means[query] = sum_over(shape.value_depth, [&](int64_t i, auto lanes)
                                                   COTAN_INLINE { return load(y + i, lanes) * load(dy + i, lanes); });
  }
  for (int64_t query = 0; query < group.queries; ++query) {
    fetch_upcoming(shape, group.upcoming, query);
    const Row<kIsPlain> row(shape, group, query);
    const Floats shift = splat(given.shift[query]), log_sum = splat(given.log_sum[query]), mean = splat(means[query]);
    float* const gradients = given.dweights + query * group.products.row_stride;
    float* const dbias = !kIsPlain && given.dbias.data ? given.dbias.from_row(query).data : nullptr;
    row.for_each_score([&](int64_t index, Floats scores) COTAN_INLINE {
      const Floats probabilities = math::exp_bounded(scores - shift - log_sum), kept = row.kept_at(index);
      // What is hidden gets no gradient, whatever its weight's is.
      const Floats dscores = hn::IfThenZeroElse(scores == splat(-kInfinity),
                                                probabilities * hn::MulSub(load(gradients + index), kept, mean));
      store(kIsPlain ? probabilities : probabilities * kept, row.products() + index);
      store(dscores * splat(shape.scale), gradients + index);
      if (!dbias) return;
      const int64_t lanes = std::min(kLanes, group.keys - index);
      if (given.dbias.column_stride == 0)
        *dbias += sum_of_lanes(dscores);
      else
        store(load(dbias + index, lanes) + dscores, dbias + index, lanes);
    });
    row.clear_the_rest(row.products());
    row.clear_the_rest(gradients);
  }
}

void backward(const AttentionShape& shape, const ScoreGroup& group, const GroupGradients& gradients) {
  (is_plain(group) ? differentiate<true> : differentiate<false>)(shape, group, gradients);
}

const AttentionRowKernels& table() {
  static constexpr AttentionRowKernels kTable{forward, normalize, backward};
  return kTable;
}

}  // namespace
}  // namespace cotan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cotan::cpu {

const AttentionRowKernels& attention_row_kernels(Isa isa) { return COTAN_DISPATCH(isa, table)(); }

}  // namespace cotan::cpu
#endif
