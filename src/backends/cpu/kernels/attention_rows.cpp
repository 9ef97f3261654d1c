// Bias, mask, softmax and dropout on a row of scores.
#include "backends/cpu/kernels/attention_rows.h"

#include "backends/cpu/kernels/dispatch.h"
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/attention_rows.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/kernels/rows-inl.h"
#include "backends/cpu/kernels/vector_math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cotan::cpu::HWY_NAMESPACE {
namespace {

/// Reads a vector's worth of a mask or a bias along the keys, whatever its stride there.
template <class T, class Lanes>
HWY_INLINE const T* gather(const T* row, int64_t stride, int64_t index, Lanes lanes, T (&buffer)[kLanes]) {
  if (stride == 1 && lanes == kLanes) return row + index;
  for (int64_t lane = 0; lane < kLanes; ++lane) buffer[lane] = lane < lanes ? row[(index + lane) * stride] : T{};
  return buffer;
}

/// The scores at `index`, with -inf where they are masked and in the lanes of a tail.
template <class Lanes>
HWY_INLINE Floats scores_at(const AttentionShape& shape, const ScoreRow& row, int64_t index, Lanes lanes) {
  float biases[kLanes];
  const Floats bias = row.bias ? load(gather(row.bias, shape.bias.key, index, lanes, biases)) : zeros();
  Floats scores = hn::MulAdd(load(row.products + index), splat(shape.scale), bias);
  if (row.mask != nullptr) {
    uint8_t flags[kLanes];
    const uint8_t* bytes = gather(reinterpret_cast<const uint8_t*>(row.mask), shape.mask.key, index, lanes, flags);
    const Ints seen = hn::PromoteTo(kInts, hn::LoadU(hn::Rebind<uint8_t, hn::ScalableTag<float>>(), bytes));
    scores = hn::IfThenElse(hn::RebindMask(kFloats, seen == hn::Zero(kInts)), splat(-kInfinity), scores);
  }
  return fill_tail(scores, lanes, -kInfinity);
}

HWY_INLINE Words mix(Words x) {
  x = hn::Xor(x, hn::ShiftRight<16>(x)) * hn::Set(kWords, 0x7feb352d);
  x = hn::Xor(x, hn::ShiftRight<15>(x)) * hn::Set(kWords, 0x846ca68b);
  return hn::Xor(x, hn::ShiftRight<16>(x));
}

/// What dropout multiplies the probabilities at `index` by.
HWY_INLINE Floats dropout_at(const AttentionShape& shape, const ScoreRow& row, int64_t index) {
  const Words counter = hn::Iota(kWords, 0) + hn::Set(kWords, row.first_index + index + row.dropout_key[0]);
  const Words bits = mix(hn::Xor(mix(counter), hn::Set(kWords, row.dropout_key[1])));
  const auto dropped = bits < hn::Set(kWords, shape.dropout_threshold);
  return hn::IfThenZeroElse(hn::RebindMask(kFloats, dropped), splat(shape.dropout_scale));
}

float forward(const AttentionShape& shape, const ScoreRow& given, RunningSoftmax& softmax) {
  const ScoreRow row = given;  // a copy cannot alias the stores
  Floats largest = splat(softmax.maximum);
  for_each_vector(row.count, [&](int64_t i, auto lanes) COTAN_INLINE {
    const Floats scores = scores_at(shape, row, i, lanes);
    store(scores, row.products + i);
    largest = hn::Max(largest, scores);
  });
  const float maximum = max_of_lanes(largest), shift = maximum == -kInfinity ? 0 : maximum;
  Floats sum = zeros();
  for (int64_t i = 0; i < row.count; i += kLanes) {
    const Floats weights = math::exp_bounded(load(row.products + i) - splat(shift));
    sum += weights;
    store(row.dropout_key ? weights * dropout_at(shape, row, i) : weights, row.products + i);
  }
  const float factor = softmax.sum == 0 ? 1 : std::exp(softmax.maximum - shift);
  softmax = {maximum, softmax.sum * factor + sum_of_lanes(sum)};
  return factor;
}

void backward(const AttentionShape& shape, const ScoreRow& given, float shift, float log_sum, float mean,
              float* gradients, float* dbias, int64_t dbias_stride) {
  const ScoreRow row = given;
  for_each_vector(row.count, [&](int64_t i, auto lanes) COTAN_INLINE {
    const Floats probabilities = math::exp_bounded(scores_at(shape, row, i, lanes) - splat(shift) - splat(log_sum));
    const Floats kept = row.dropout_key ? dropout_at(shape, row, i) : splat(1.f);
    const Floats dscores = probabilities * hn::MulSub(load(gradients + i), kept, splat(mean));
    store(probabilities * kept, row.products + i);
    store(dscores * splat(shape.scale), gradients + i);
    if (!dbias) return;
    if (dbias_stride == 0)
      *dbias += sum_of_lanes(fill_tail(dscores, lanes, 0));
    else
      store(load(dbias + i, lanes) + dscores, dbias + i, lanes);
  });
}

void scale(float* x, int64_t count, float factor) {
  for_each_vector(count,
                  [&](int64_t i, auto lanes) COTAN_INLINE { store(load(x + i, lanes) * splat(factor), x + i, lanes); });
}

float dot(const float* a, const float* b, int64_t count) {
  return sum_over(count, [&](int64_t i, auto lanes) COTAN_INLINE { return load(a + i, lanes) * load(b + i, lanes); });
}

const AttentionRowKernels& table() {
  static constexpr AttentionRowKernels kTable{forward, backward, scale, dot};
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
