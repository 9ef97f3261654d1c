// Softmax and cross-entropy, a row at a time.
#include "backends/cpu/kernels/softmax.h"

#include "backends/cpu/kernels/dispatch.h"
#include "backends/cpu/thread_pool.h"
#include "ir/fail.h"
#include "ops/bad_index.h"
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/softmax.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/kernels/rows-inl.h"
#include "backends/cpu/kernels/vector_math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cotan::cpu::HWY_NAMESPACE {
namespace {

void softmax_row(int64_t count, const float* x, float* y) {
  const Floats shift = splat(row_maximum(x, count));
  const Floats scale = splat(1 / sum_over(count, [&](int64_t i, auto lanes) COTAN_INLINE {
                               const Floats power = math::exp_bounded(load(x + i, lanes) - shift);
                               store(power, y + i, lanes);
                               return power;
                             }));
  for_each_vector(count, [&](int64_t i, auto lanes) COTAN_INLINE { store(load(y + i, lanes) * scale, y + i, lanes); });
}

void softmax_backward_row(int64_t count, const float* y, const float* dy, float* dx) {
  const float mean =
      sum_over(count, [&](int64_t i, auto lanes) COTAN_INLINE { return load(y + i, lanes) * load(dy + i, lanes); });
  for_each_vector(count, [&](int64_t i, auto lanes) COTAN_INLINE {
    store(load(y + i, lanes) * (load(dy + i, lanes) - splat(mean)), dx + i, lanes);
  });
}

void log_sum_row(int64_t count, const float* x, float& shift, float& log_sum) {
  const Floats largest = splat(shift = row_maximum(x, count));
  log_sum = std::log(sum_over(
      count, [&](int64_t i, auto lanes) COTAN_INLINE { return math::exp_bounded(load(x + i, lanes) - largest); }));
}

void scaled_probabilities_row(int64_t count, const float* x, float shift, float log_sum, float scale, float* y) {
  for_each_vector(count, [&](int64_t i, auto lanes) COTAN_INLINE {
    store(math::exp_bounded(load(x + i, lanes) - splat(shift) - splat(log_sum)) * splat(scale), y + i, lanes);
  });
}

}  // namespace
}  // namespace cotan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cotan::cpu {
namespace {

template <class Body>
void for_each_row(int64_t rows, int64_t columns, int threads, const Body& body) {
  constexpr double kCyclesPerElement = 1.5, kCyclesPerRow = 60;
  parallel_ranges(threads, rows, kCyclesPerRow + kCyclesPerElement * columns, [&](int64_t begin, int64_t end, int) {
    for (int64_t row = begin; row < end; ++row) body(row, row * columns);
  });
}

bool is_labelled(const CrossEntropy& problem, int64_t row) {
  return cpu::is_labelled(problem.labels[row], problem.classes, problem.ignore_index);
}

}  // namespace

bool is_labelled(int64_t label, int64_t classes, int64_t ignore_index) {
  if (label == ignore_index) return false;
  require(label != kFractionalLabel, "{}", kFractionalLabelMessage);
  require(label >= 0 && label < classes, "label {} is out of range for {} classes", label, classes);
  return true;
}

void softmax(int64_t rows, int64_t columns, const float* x, float* y, int threads) {
  const auto softmax_row = COTAN_DISPATCH(active_isa(), softmax_row);
  for_each_row(rows, columns, threads, [&](int64_t, int64_t at) { softmax_row(columns, x + at, y + at); });
}

void softmax_backward(int64_t rows, int64_t columns, const float* y, const float* dy, float* dx, int threads) {
  const auto backward_row = COTAN_DISPATCH(active_isa(), softmax_backward_row);
  for_each_row(rows, columns, threads, [&](int64_t, int64_t at) { backward_row(columns, y + at, dy + at, dx + at); });
}

void cross_entropy(const CrossEntropy& problem, float* loss, float* shift, float* log_sum, int threads) {
  const auto log_sum_row = COTAN_DISPATCH(active_isa(), log_sum_row);
  for_each_row(problem.rows, problem.classes, threads, [&](int64_t row, int64_t at) {
    const float* logits = problem.logits + at;
    log_sum_row(problem.classes, logits, shift[row], log_sum[row]);
    loss[row] = is_labelled(problem, row) ? log_sum[row] - (logits[problem.labels[row]] - shift[row]) : 0;
  });
}

void cross_entropy_backward(const CrossEntropy& problem, const float* shift, const float* log_sum, const float* dloss,
                            float* dlogits, int threads) {
  const auto probabilities_row = COTAN_DISPATCH(active_isa(), scaled_probabilities_row);
  for_each_row(problem.rows, problem.classes, threads, [&](int64_t row, int64_t at) {
    if (is_labelled(problem, row)) {
      const float scale = dloss[row];
      probabilities_row(problem.classes, problem.logits + at, shift[row], log_sum[row], scale, dlogits + at);
      dlogits[at + problem.labels[row]] -= scale;
    } else {
      std::fill_n(dlogits + at, problem.classes, 0.f);
    }
  });
}

}  // namespace cotan::cpu
#endif
