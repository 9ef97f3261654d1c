// Plain loops, which wait for nothing but memory.
#include "backends/cpu/kernels/adam.h"

#include <algorithm>
#include <numeric>

#include "backends/cpu/kernels/dispatch.h"
#include "backends/cpu/thread_pool.h"
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/adam.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/kernels/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cotan::cpu::HWY_NAMESPACE {
namespace {

/// Reads four quarters side by side, which hides the latency of the sums and gets more from memory.
double sum_of_squares(const float* x, int64_t count) {
  constexpr int kStreams = 4;
  constexpr int64_t kRun = 256 * kLanes;  // summed apart, which keeps rounding errors small
  const int64_t quarter = count / (kStreams * kLanes) * kLanes;
  double total = 0;
  for (int64_t first = 0; first < quarter; first += kRun) {
    Floats sums[kStreams] = {zeros(), zeros(), zeros(), zeros()};
    for (int64_t at = first, end = std::min(quarter, first + kRun); at < end; at += kLanes) {
      COTAN_UNROLL
      for (int stream = 0; stream < kStreams; ++stream) {
        const Floats given = load(x + stream * quarter + at);
        sums[stream] = hn::MulAdd(given, given, sums[stream]);
      }
    }
    total += sum_of_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
  }
  for (int64_t at = kStreams * quarter; at < count; ++at) total += x[at] * x[at];
  return total;
}

/// The arguments are copies, which cannot alias the stores.
void update_range(const AdamArrays arrays, const AdamFactors factors, int64_t first, int64_t count) {
  for_each_vector(count, [&](int64_t index, auto lanes) COTAN_INLINE {
    const int64_t at = first + index;
    const Floats weight = load(arrays.weight + at, lanes);
    Floats g = load(arrays.gradient + at, lanes) * splat(factors.clip);
    if (factors.penalty) g = hn::MulAdd(weight, splat(*factors.penalty), g);
    const Floats mean =
        hn::MulAdd(load(arrays.mean + at, lanes), splat(factors.keep_mean), g * splat(factors.take_mean));
    const Floats square =
        hn::MulAdd(load(arrays.square + at, lanes), splat(factors.keep_square), g * g * splat(factors.take_square));
    const Floats move = mean * splat(factors.rate) / (hn::Sqrt(square) + splat(factors.epsilon));
    store(mean, arrays.next_mean + at, lanes);
    store(square, arrays.next_square + at, lanes);
    store(hn::MulSub(weight, splat(factors.decay), move), arrays.next_weight + at, lanes);
  });
}

}  // namespace
}  // namespace cotan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cotan::cpu {
namespace {

constexpr int64_t kLineFloats = kCacheLineBytes / sizeof(float);
// For each element, from the last cache. They only decide whether threads pay.
constexpr double kCyclesToSquare = 0.3, kCyclesToUpdate = 1.5;

}  // namespace

size_t squared_norm_scratch_bytes(int threads) { return threads * sizeof(double); }

float squared_norm(const float* x, int64_t count, void* scratch, int threads) {
  const auto sum_of_squares = COTAN_DISPATCH(active_isa(), sum_of_squares);
  const int parts = useful_threads(threads, kCyclesToSquare * static_cast<double>(count));
  const auto start = [&](int64_t part) {
    return std::min(count, part_start(ceil_div(count, kLineFloats), parts, part) * kLineFloats);
  };
  auto* const sums = static_cast<double*>(scratch);
  parallel_for(parts, parts,
               [&](int64_t part, int) { sums[part] = sum_of_squares(x + start(part), start(part + 1) - start(part)); });
  return static_cast<float>(std::accumulate(sums, sums + parts, 0.0));
}

void adam_update(const AdamArrays& arrays, const AdamFactors& factors, int64_t count, int threads) {
  const auto update_range = COTAN_DISPATCH(active_isa(), update_range);
  const auto update_lines = [&](int64_t begin, int64_t end, int) {
    update_range(arrays, factors, begin * kLineFloats, std::min(count, end * kLineFloats) - begin * kLineFloats);
  };
  parallel_ranges(threads, ceil_div(count, kLineFloats), kCyclesToUpdate * kLineFloats, update_lines);
}

}  // namespace cotan::cpu
#endif
