// Draws a token without sorting.
//
// Each warp finds the likeliest token of one segment of the logits. The last block of a row to finish does the rest,
// which for a greedy draw is to compare those. Otherwise each limit comes to a least logit, which is found a byte at a
// time, by counting or weighing the tokens under each value of that byte. A pass skips the segments whose likeliest
// token is already out. All sums are of integers, so a draw repeats whatever order they are made in.
#include "backends/cuda/calls/calls.h"

namespace cotan::cuda {
namespace {

constexpr std::string_view kKernel = R"(
constexpr int kWarps = 32, kEach = kSegment / 32, kBins = 256;
constexpr auto kPlus = [](auto a, auto b) { return a + b; };
constexpr auto kLarger = [](auto a, auto b) { return a > b ? a : b; };

// Keys are in the order of the logits, with NaN last. No logit has the key 0.
INLINE u32 key_of(f32 logit) {
  const u32 bits = __float_as_uint(logit + 0.f);
  return logit != logit ? ~0u : bits ^ (i32(bits) >> 31 | 0x80000000);
}
INLINE f32 logit_of(u32 key) { return __uint_as_float(key ^ (~i32(key) >> 31 | 0x80000000)); }

// The sum of the threads before this one, in its warp and then in the block.
template <class N> INLINE N before_in_warp(N own) {
  N sum = own;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2)
    if (const N other = __shfl_up_sync(~0u, sum, distance); threadIdx.x % 32 >= distance) sum += other;
  return sum - own;
}
template <class N> INLINE N before_in_block(N own) {
  __shared__ N by_warp[kWarps];
  const N before = before_in_warp(own);
  __syncthreads();
  if (threadIdx.x % 32 == 31) by_warp[threadIdx.x / 32] = before + own;
  __syncthreads();
  return before + __shfl_sync(~0u, before_in_warp(by_warp[threadIdx.x % 32]), threadIdx.x / 32);
}

using Keys = u32[kEach];  // a thread's part of a segment

struct Row {
  const T* logits;
  u32* all_keys;        // each segment's, in any order, and filled up with zeros
  u64 *best, *weights;  // of each segment; the first has a key, and below it the complement of its token
  int tokens, segments;

  INLINE u32* keys_of(int segment) const { return all_keys + segment * kSegment + threadIdx.x % 32 * kEach; }

  // By one warp.
  INLINE void survey(int segment) const {
    Keys keys;
    u64 likeliest = 0;
#pragma unroll
    for (int k = 0; k < kEach; ++k) {
      const u32 token = segment * kSegment + k * 32 + threadIdx.x % 32;
      keys[k] = token < tokens ? key_of(held(logits[token])) : 0;
      likeliest = max(likeliest, u64(keys[k]) << 32 | ~token);
    }
    store_lanes(keys, keys_of(segment));
    combine_members<32>(likeliest, kLarger);
    best[segment] = likeliest;
  }

  // Each warp visits its share of the segments that have a key from `least` on.
  template <class Visit> INLINE void for_segments(u32 least, Visit visit) const {
    for (int first = threadIdx.x / 32; first < segments; first += 32 * kWarps) {
      const int own = first + threadIdx.x % 32 * kWarps;
      u32 left = __ballot_sync(~0u, own < segments && best[own] >> 32 >= least);
      const auto next_segment = [&] { return first + (__ffs(left) - 1) * kWarps; };
      Keys keys, next;
      if (left != 0) load_lanes(next, keys_of(next_segment()));
      while (left != 0) {
        const int segment = next_segment();
#pragma unroll
        for (int k = 0; k < kEach; ++k) keys[k] = next[k];
        if (left &= left - 1) load_lanes(next, keys_of(next_segment()));
        visit(keys, segment);
      }
    }
  }
};

// The least key, from `least` on, above which the tokens measure less than `budget`. `for_keys(least, count)` calls
// `count` with at least all the keys from `least` on.
template <class ForKeys, class Measure> INLINE u32 least_within(u32 budget, u32 least, ForKeys for_keys, Measure measure) {
  extern __shared__ u32 bins[][33];  // a column for each thread of a warp, so that no two meet in one bin
  u32 found = 0;
#pragma unroll 1
  for (int shift = 24; shift >= 0; shift -= 8) {
    for (int at = threadIdx.x; at < kBins * 33; at += 32 * kWarps) bins[0][at] = 0;
    __syncthreads();
    const u32 lowest = max(least, found);
    for_keys(lowest, [&](u32 key) {
      if (const u32 bin = (key - found) >> shift; key >= lowest && bin < kBins) atomicAdd(&bins[bin][threadIdx.x % 32], measure(key));
    });
    __syncthreads();
    u32 own = 0;  // the first threads take a bin each, from the top
#pragma unroll
    for (int column = 0; column < 32; ++column) own += threadIdx.x < kBins ? bins[kBins - 1 - threadIdx.x][column] : 0;
    const u32 above = before_in_block(own);
    const int within = __syncthreads_count(threadIdx.x < kBins && above < budget);
    __shared__ u32 spent;
    if (threadIdx.x == within - 1) spent = above;
    __syncthreads();
    found += (kBins - within) << shift, budget -= spent;
  }
  return max(least, found);
}

struct Draw {
  const Row& row;
  f32 largest, sharpness;  // log2(e) / temperature
  u32 least = 1;

  INLINE f32 weight_of(u32 key) const {
    f32 power = (logit_of(key) - largest) * sharpness;
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(power));
    return key >= least ? power : 0;
  }
  // Rounding up leaves each token that has any weight a chance.
  INLINE u64 units_of(u32 key, f32 min_p) const {
    const f32 weight = weight_of(key);
    return weight >= min_p ? __float2ull_ru(weight * 0x1p40f) : 0;
  }

  template <class Measure> INLINE void keep_within(u32 budget, Measure measure) {
    least = least_within(budget, least, [&](u32 lowest, auto count) {
      row.for_segments(lowest, [&](const Keys& keys, int) {
#pragma unroll
        for (const u32 key : keys) count(key);
      });
    }, measure);
  }

  INLINE void keep_likeliest(u32 count) {
    const auto one = [](u32) { return 1u; };
    // So many segments have a token as likely as this, which rules out all the others.
    least = least_within(count, least, [&](u32, auto count) {
      for (int segment = threadIdx.x; segment < row.segments; segment += 32 * kWarps) count(row.best[segment] >> 32);
    }, one);
    keep_within(count, one);
  }

  INLINE void keep_share(f32 share) {
    f32 total = 0;
    row.for_segments(least, [&](const Keys& keys, int) {
#pragma unroll
      for (const u32 key : keys) total += weight_of(key);
    });
    combine_members<32 * kWarps>(total, kPlus);
    const f32 unit = 0x1p31f / total;
    keep_within(max(__float2uint_ru(share * 0x1p31f), 1u), [&](u32 key) { return __float2uint_rn(weight_of(key) * unit); });
  }

  // Writes the token at which the running sum passes `draw` times the total.
  INLINE void choose(f32 min_p, f32 draw, i32* token) const {
    for (int segment = threadIdx.x; segment < row.segments; segment += 32 * kWarps) row.weights[segment] = 0;
    __syncthreads();
    row.for_segments(least, [&](const Keys& keys, int segment) {
      u64 sum = 0;
#pragma unroll
      for (const u32 key : keys) sum += units_of(key, min_p);
      combine_members<32>(sum, kPlus);
      row.weights[segment] = sum;
    });
    __syncthreads();

    const int run = (row.segments + 32 * kWarps - 1) / (32 * kWarps), first = threadIdx.x * run;
    u64 own = 0;
    for (int segment = first; segment < min(first + run, row.segments); ++segment) own += row.weights[segment];
    u64 total = own;
    combine_members<32 * kWarps>(total, kPlus);
    // What is left to pass. It wraps around in the threads that come too late.
    u64 left = min(__double2ull_rd(f64(draw) * total), total - 1) - before_in_block(own);
    __shared__ u64 left_in_segment;
    __shared__ int chosen;
    if (left < own) {
      for (chosen = first; left >= row.weights[chosen]; ++chosen) left -= row.weights[chosen];
      left_in_segment = left;
    }
    __syncthreads();

    const int candidate = chosen * kSegment + threadIdx.x;
    const bool is_there = threadIdx.x < kSegment && candidate < row.tokens;
    const u64 units = is_there ? units_of(key_of(held(row.logits[candidate])), min_p) : 0;
    if (left_in_segment - before_in_block(units) < units) *token = candidate;
  }
};

struct Settings { Setting temperature, top_k, top_p, min_p, draw; };

KERNEL(32 * kWarps, 1)(const T* logits, const Settings* all_settings, i32* result, u32* keys, u64* sums, u32* arrivals, i64 tokens) {
  const int segments = (tokens + kSegment - 1) / kSegment, blocks = (segments + kWarps - 1) / kWarps;
  const i64 index = blockIdx.x / blocks, before = index * segments;
  const Row row{logits + index * tokens, keys + before * kSegment, sums + 2 * before, sums + 2 * before + segments, int(tokens), segments};
  await_earlier();
  const Settings settings = all_settings[index];
  if (const int segment = blockIdx.x % blocks * kWarps + threadIdx.x / 32; segment < segments) row.survey(segment);
  if (!is_last_to_arrive(arrivals + index, blocks)) return;

  u64 best = 0;
  for (int segment = threadIdx.x; segment < segments; segment += 32 * kWarps) best = max(best, row.best[segment]);
  combine_members<32 * kWarps>(best, kLarger);
  const f32 temperature = held(settings.temperature);
  Draw draw{row, logit_of(best >> 32), 1.44269504f / fminf(fmaxf(temperature, 0x1p-126f), 0x1p126f)};
  const bool is_finite = fabsf(draw.largest) < infinity();
  if (!is_finite || !(temperature > 0)) {
    if (threadIdx.x == 0) result[index] = is_finite ? ~u32(best) : -1;
    return;
  }
  if (const f32 top_k = held(settings.top_k); top_k > 0 && top_k < tokens) draw.keep_likeliest(ceilf(top_k));
  if (const f32 top_p = held(settings.top_p); top_p < 1) draw.keep_share(top_p);
  draw.choose(fminf(held(settings.min_p), 1), held(settings.draw), result + index);
}
)";

constexpr int kThreads = 1024;
constexpr int64_t kSegment = 256;  // a warp has eight loads in flight
constexpr int kBinsBytes = 256 * 33 * sizeof(uint32_t);

}  // namespace

void lower_sample(Site& site) {
  const int64_t rows = site.view(0).shape[0], tokens = site.view(0).shape[1];
  const int64_t segments = parts_of(tokens, kSegment);
  Definitions definitions;
  definitions.type("T", site.dtype(0)).type("Setting", site.dtype(1)).number("kSegment", kSegment);
  site.launch(
      definitions.before(kKernel), {rows * parts_of(segments, kThreads / 32), kThreads, kBinsBytes},
      {site.operand(0), site.operand(1), site.result(), site.scratch(rows * segments * kSegment * sizeof(uint32_t)),
       site.scratch(2 * rows * segments * sizeof(uint64_t)), site.counters(rows), tokens});
}

}  // namespace cotan::cuda
