// Sampling without a sort. Each limit comes to a least logit, which is found by bisection.
//
// The first pass keeps the largest of each 16 logits. Those show where the likeliest token is, and bound the k-th, so
// with a temperature of 0 or a usual top_k nothing else reads the whole row.
#include "backends/cpu/kernels/sampling.h"

#include <bit>
#include <cfloat>

#include "backends/cpu/kernels/dispatch.h"
#include "backends/cpu/thread_pool.h"
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/sampling.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/kernels/rows-inl.h"
#include "backends/cpu/kernels/vector_math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cotan::cpu::HWY_NAMESPACE {
namespace {

// A block of logits has one vector of peaks: the largest in each lane.
constexpr int64_t kBlock = 16 * kLanes;
// Moving a logit costs about as much as comparing this many.
constexpr int64_t kWorthMoving = 8;

/// Logits in the vocabulary's order.
struct Candidates {
  const float* logits;
  int64_t count;
  const float* weights = nullptr;   // null where each counts as one
  const int32_t* tokens = nullptr;  // null for the whole vocabulary
};

/// Arrays as long as the vocabulary.
struct Scratch {
  float *peaks, *logits, *weights, *undecided_logits, *undecided_weights;
  int32_t* tokens;
};

/// Calls `body(index)` for each logit in [begin, end) that is from `low` to `high`. The body may overwrite earlier
/// ones.
template <class Body>
HWY_INLINE void for_each_within(const float* logits, int64_t begin, int64_t end, float low, float high,
                                const Body& body) {
  for_each_vector(end - begin, [&](int64_t i, auto lanes) COTAN_INLINE {
    const Floats x = fill_tail(load(logits + begin + i, lanes), lanes, NAN);
    uint8_t bytes[8] = {};
    hn::StoreMaskBits(kFloats, hn::And(x >= splat(low), x <= splat(high)), bytes);
    for (unsigned bits = bytes[0] | bytes[1] << 8; bits != 0; bits &= bits - 1)
      body(begin + i + std::countr_zero(bits));
  });
}

/// Writes the peaks, and returns the largest logit, or NaN if there is one.
float find_peaks(const float* logits, int64_t count, float* peaks) {
  Floats largest = splat(-kInfinity);
  auto has_nan = hn::FirstN(kFloats, 0);
  for (int64_t first = 0; first < count; first += kBlock, peaks += kLanes) {
    Floats peak = splat(-kInfinity);
    for_each_vector(std::min(kBlock, count - first), [&](int64_t i, auto lanes) COTAN_INLINE {
      const Floats x = fill_tail(load(logits + first + i, lanes), lanes, -kInfinity);
      has_nan = hn::Or(has_nan, hn::IsNaN(x));
      peak = hn::Max(peak, x);
    });
    store(peak, peaks);
    largest = hn::Max(largest, peak);
  }
  return hn::AllFalse(kFloats, has_nan) ? max_of_lanes(largest) : NAN;
}

/// The tokens whose logits are at least `least`.
Candidates collect(const float* logits, int64_t count, float least, const Scratch& scratch) {
  int64_t kept = 0;
  for (int64_t first = 0; first < count; first += kBlock) {
    if (hn::AllFalse(kFloats, load(scratch.peaks + first / kBlock * kLanes) >= splat(least))) continue;
    for_each_within(logits, first, std::min(count, first + kBlock), least, kInfinity, [&](int64_t token) {
      scratch.logits[kept] = logits[token];
      scratch.tokens[kept++] = static_cast<int32_t>(token);
    });
  }
  return {.logits = scratch.logits, .count = kept, .tokens = scratch.tokens};
}

/// What a pivot makes of some logits. Those that equal it are above.
struct Split {
  int64_t count_above;
  float weight_above, least_above, largest_below;
};

Split split(const Candidates& some, float pivot) {
  Ints counts = hn::Zero(kInts);
  Floats least = splat(kInfinity), largest = splat(-kInfinity);
  const float* weights = some.weights ? some.weights : some.logits;
  const float weight = sum_over(some.count, [&](int64_t i, auto lanes) COTAN_INLINE {
    const Floats x = fill_tail(load(some.logits + i, lanes), lanes, -kInfinity);
    const auto is_above = x >= splat(pivot);
    counts = counts - hn::BitCast(kInts, hn::VecFromMask(kFloats, is_above));
    least = hn::Min(least, hn::IfThenElse(is_above, x, splat(kInfinity)));
    largest = hn::Max(largest, hn::IfThenElse(is_above, splat(-kInfinity), x));
    return hn::IfThenElseZero(is_above, load(weights + i, lanes));
  });
  const int64_t count = hn::GetLane(hn::SumOfLanes(kInts, counts));
  return {.count_above = count,
          .weight_above = some.weights ? weight : static_cast<float>(count),
          .least_above = hn::GetLane(hn::MinOfLanes(kFloats, least)),
          .largest_below = max_of_lanes(largest)};
}

/// The largest logit, from `low` to `high`, that together with the likelier ones weighs at least `goal`. Failing that,
/// `low`. Once few logits are left between the bounds, it goes on with a copy of those alone.
float least_needed(Candidates some, float goal, float low, float high, const Scratch& scratch) {
  int64_t count_from_low = some.count;
  Split past_high{};
  while (low < high) {
    const Split at = split(some, std::max(low / 2 + high / 2, std::nextafter(low, high)));
    if (at.weight_above >= goal) {
      low = at.least_above, count_from_low = at.count_above;
    } else {
      high = at.largest_below, past_high = at;
    }
    if ((count_from_low - past_high.count_above) * kWorthMoving > some.count) continue;
    int64_t kept = 0;
    for_each_within(some.logits, 0, some.count, low, high, [&](int64_t index) {
      if (some.weights) scratch.undecided_weights[kept] = some.weights[index];
      scratch.undecided_logits[kept++] = some.logits[index];
    });
    some = {.logits = scratch.undecided_logits,
            .count = kept,
            .weights = some.weights ? scratch.undecided_weights : nullptr};
    goal -= past_high.weight_above;
    count_from_low = kept, past_high = {};
  }
  return low;
}

/// Writes the weights, which are 0 below `least`, and returns their sum.
float weigh(const Candidates& some, float least, float largest, float temperature, float* weights) {
  const Floats coldness = splat(std::min(1 / temperature, FLT_MAX));
  return sum_over(some.count, [&](int64_t i, auto lanes) COTAN_INLINE {
    const Floats x = load(some.logits + i, lanes);
    const Floats weight = hn::IfThenElseZero(x >= splat(least), math::exp_bounded((x - splat(largest)) * coldness));
    store(weight, weights + i, lanes);
    return weight;
  });
}

/// The first of those with at least that logit and weight, at which their running sum passes `share` of their total.
int64_t draw(const Candidates& some, float least_logit, float least_weight, float share, float* block_sums) {
  double total = 0;
  for (int64_t first = 0; first < some.count; first += kBlock) {
    total += block_sums[first / kBlock] =
        sum_over(std::min(kBlock, some.count - first), [&](int64_t i, auto lanes) COTAN_INLINE {
          const Floats logit = load(some.logits + first + i, lanes), weight = load(some.weights + first + i, lanes);
          return hn::IfThenElseZero(hn::And(logit >= splat(least_logit), weight >= splat(least_weight)), weight);
        });
  }
  // Should rounding keep the running sum from passing, the last that adds to it is taken.
  double left = share * total;
  int64_t block = 0;
  for (int64_t next = 0; next * kBlock < some.count && !(left < 0); ++next)
    if (block_sums[next] > 0) left -= block_sums[block = next];
  left += block_sums[block];
  int64_t drawn = 0;
  for (int64_t i = block * kBlock; i < std::min(some.count, (block + 1) * kBlock); ++i) {
    if (some.logits[i] < least_logit || some.weights[i] < least_weight || some.weights[i] == 0) continue;
    left -= some.weights[drawn = i];
    if (left < 0) break;
  }
  return drawn;
}

int32_t sample_row(const float* logits, int64_t vocabulary, const SamplingSettings& settings, float* memory,
                   int64_t array_size) {
  const auto array = [&](int index) { return memory + index * array_size; };
  const Scratch scratch{array(0), array(1), array(2), array(3), array(4), reinterpret_cast<int32_t*>(array(5))};
  const float largest = find_peaks(logits, vocabulary, scratch.peaks);
  if (!std::isfinite(largest)) return -1;
  if (!(settings.temperature > 0)) return collect(logits, vocabulary, largest, scratch).tokens[0];

  Candidates some{.logits = logits, .count = vocabulary};
  float least = -FLT_MAX;
  if (settings.top_k > 0 && settings.top_k < static_cast<float>(vocabulary)) {
    const Candidates peaks{.logits = scratch.peaks, .count = ceil_div(vocabulary, kBlock) * kLanes};
    if (settings.top_k < static_cast<float>(peaks.count)) {
      least = least_needed(peaks, settings.top_k, least, largest, scratch);
      some = collect(logits, vocabulary, least, scratch);
    }
    least = least_needed(some, settings.top_k, least, largest, scratch);
  }
  const float total = weigh(some, least, largest, settings.temperature, scratch.weights);
  some.weights = scratch.weights;
  if (settings.top_p < 1) {
    // Below this weight, all the candidates together hold less than half of what top_p leaves out.
    const float slight = (1 - settings.top_p) * total / static_cast<float>(2 * some.count);
    const float floor = std::nextafter(largest + settings.temperature * std::log(slight), -kInfinity);
    const float low = std::min(std::max(least, floor), largest);
    least = settings.top_p > 0 ? least_needed(some, settings.top_p * total, low, largest, scratch) : largest;
  }
  const int64_t drawn = draw(some, least, std::min(1.f, settings.min_p), settings.draw, scratch.peaks);
  return some.tokens ? some.tokens[drawn] : static_cast<int32_t>(drawn);
}

}  // namespace
}  // namespace cotan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cotan::cpu {
namespace {

constexpr int64_t kScratchArrays = 6;
int64_t array_size(int64_t vocabulary) { return round_up(vocabulary, kCacheLineBytes / sizeof(float)); }

}  // namespace

size_t sampling_scratch_bytes(int64_t vocabulary) { return kScratchArrays * array_size(vocabulary) * sizeof(float); }

int32_t sample_row(Isa isa, const float* logits, int64_t vocabulary, const SamplingSettings& settings, void* scratch) {
  return COTAN_DISPATCH(isa, sample_row)(logits, vocabulary, settings, static_cast<float*>(scratch),
                                         array_size(vocabulary));
}

}  // namespace cotan::cpu
#endif
