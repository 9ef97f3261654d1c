// The kernels of attention over a cache and of sampling, against plain loops in f64.
#include <gtest/gtest.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "backends/cpu/kernels/cached_attention.h"
#include "backends/cpu/kernels/kernel_testing.h"
#include "backends/cpu/kernels/sampling.h"
#include "ir/elements.h"

namespace cotan::cpu {
namespace {

/// One row, whose q, k and v have one key head, and fill the cache to its end.
CachedAttentionShape shape_of(int64_t places, int64_t heads, int64_t depth, int64_t capacity, DType type) {
  return {.rows = 1,
          .places = places,
          .heads = heads,
          .key_heads = 1,
          .depth = depth,
          .capacity = capacity,
          .cache_type = type,
          .q = {0, heads * depth, depth},
          .k = {0, depth, 0},
          .v = {0, depth, 0},
          .scale = 0.5,
          .window = capacity};
}

std::vector<double> rotated(const CachedAttentionShape& shape, const float* head, const float* cos, const float* sin) {
  std::vector<double> x(head, head + shape.depth);
  for (int64_t pair = 0; pair < shape.rotated_pairs; ++pair) {
    const int64_t first = shape.interleaved ? 2 * pair : pair;
    const int64_t second = first + (shape.interleaved ? 1 : shape.rotated_pairs);
    x[first] = double{head[first]} * cos[pair] - double{head[second]} * sin[pair];
    x[second] = double{head[second]} * cos[pair] + double{head[first]} * sin[pair];
  }
  return x;
}

void append_attention(const CachedAttentionShape& shape, const std::vector<double>& q, const float* cache, int64_t last,
                      std::vector<double>& y) {
  std::vector<double> sums(shape.depth);
  double total = 0;
  for (int64_t slot = std::max<int64_t>(0, last + 1 - shape.window); slot <= last; ++slot) {
    double score = 0;
    for (int64_t i = 0; i < shape.depth; ++i) score += shape.scale * q[i] * cache[slot * shape.depth + i];
    const double weight = std::exp(shape.cap > 0 ? shape.cap * std::tanh(score / shape.cap) : score);
    for (int64_t i = 0; i < shape.depth; ++i) sums[i] += weight * cache[(shape.capacity + slot) * shape.depth + i];
    total += weight;
  }
  for (const double sum : sums) y.push_back(sum / total);
}

void check(const CachedAttentionShape& shape) {
  const int64_t depth = shape.depth, size = 2 * shape.capacity * depth, pairs = shape.rotated_pairs;
  const auto count = static_cast<int32_t>(shape.places), start = static_cast<int32_t>(shape.capacity - count);
  const Fenced q(count * shape.heads * depth, 1), k(count * depth, 2), v(count * depth, 3), before(size, 4);
  const Fenced cos(count * pairs + 1, 5), sin(count * pairs + 1, 6);
  on_every_isa([&](int threads) {
    const Fenced cache(size * static_cast<int64_t>(size_of(shape.cache_type)) / 4), after(size), y(q.size());
    convert(before + 0, DType::F32, cache + 0, shape.cache_type, size);
    const CachedAttention plan(shape, threads);
    plan.run({cache + 0, q, k, v, &start, &count, cos, sin, cache + 0, y}, scratch_of(plan.scratch_bytes()));
    convert(cache + 0, shape.cache_type, after + 0, DType::F32, size);

    std::vector<double> written(before + 0, before + size), attended;
    for (int64_t place = 0; place < count; ++place) {
      const float *cosines = cos + place * pairs, *sines = sin + place * pairs;
      std::ranges::copy(rotated(shape, k + place * depth, cosines, sines), &written[(start + place) * depth]);
      std::copy_n(v + place * depth, depth, &written[(shape.capacity + start + place) * depth]);
      for (int64_t head = 0; head < shape.heads; ++head)
        append_attention(shape, rotated(shape, q + (place * shape.heads + head) * depth, cosines, sines), after,
                         start + place, attended);
    }
    expect_close("the cache", after, written, shape.cache_type == DType::BF16 ? 0x1p-8 : 0x1p-11);
    expect_close("y", y, attended);
  });
}

TEST(GenerationKernels, AttentionStreamsAndTakesPanels) {
  for (const int64_t places : {1, 17}) {
    CachedAttentionShape halves = shape_of(places, 3, 80, 150, DType::F16);
    halves.rotated_pairs = 40;
    check(halves);
    CachedAttentionShape ragged = shape_of(places, 6, 22, 200, DType::BF16);
    ragged.rotated_pairs = 9, ragged.interleaved = true, ragged.window = 120, ragged.cap = 2;
    check(ragged);
    check(shape_of(places, 5, 16, 17, DType::F32));
  }
}

TEST(GenerationKernels, AttentionTouchesNoDeadSlot) {
  // The live slots are the second of each four pages, and no other may be read or written.
  constexpr int64_t kDepth = 32, kPages = 4;
  const int64_t page = sysconf(_SC_PAGESIZE), slots = page / (kDepth * 2);
  char* const cache = static_cast<char*>(mmap(nullptr, 2 * kPages * page, PROT_NONE, MAP_PRIVATE | MAP_ANON, -1, 0));
  for (const int64_t half : {0, 1})
    ASSERT_EQ(mprotect(cache + (half * kPages + 1) * page, page, PROT_READ | PROT_WRITE), 0);
  on_every_isa([&](int threads) {
    for (const int32_t places : {1, 20}) {
      const int32_t start = static_cast<int32_t>(2 * slots) - places;
      CachedAttentionShape shape = shape_of(places, 3, kDepth, kPages * slots, DType::F16);
      shape.scale = 0, shape.window = slots - places + 1;
      const CachedAttention plan(shape, threads);
      const Fenced ones(places * shape.heads * kDepth, 1, 0, 1), y(ones.size());
      std::memset(cache + (kPages + 1) * page, 0, page);
      plan.run({cache, ones, ones, ones, &start, &places, nullptr, nullptr, cache, y},
               scratch_of(plan.scratch_bytes()));
      EXPECT_NEAR(y[0], 1 / static_cast<double>(shape.window), 1e-6);
    }
  });
  munmap(cache, 2 * kPages * page);
}

/// The running shares of the tokens, by sorting.
std::vector<double> running_shares(const Fenced& logits, const SamplingSettings& settings) {
  std::vector<float> sorted(logits + 0, logits + logits.size());
  std::ranges::sort(sorted, std::greater());
  const auto weight = [&](float logit) { return std::exp((double{logit} - sorted[0]) / settings.temperature); };
  if (settings.top_k > 0)
    std::erase_if(sorted, [least = sorted[static_cast<size_t>(settings.top_k) - 1]](float x) { return x < least; });
  double left = 0;
  for (const float logit : sorted) left += settings.top_p * weight(logit);
  size_t last = 0;
  for (left -= weight(sorted[0]); left > 0 && last + 1 < sorted.size();) left -= weight(sorted[++last]);
  std::vector<double> shares{0};
  for (const float logit : std::span(logits + 0, logits.size()))
    shares.push_back(shares.back() + (logit >= sorted[last] && weight(logit) >= settings.min_p ? weight(logit) : 0));
  for (double& share : shares) share /= shares.back();
  return shares;
}

TEST(GenerationKernels, SamplingDrawsWhatASortWould) {
  constexpr int64_t kVocabulary = 5003, kDraws = 16;
  const Fenced peaked(kVocabulary, 1, 40), flat(kVocabulary, 2, 0.01), tied(kVocabulary, 3, 50);
  for (float& logit : std::span(tied + 0, kVocabulary)) logit = std::round(logit) / 16;
  const Fenced scratch = scratch_of(sampling_scratch_bytes(kVocabulary));
  const SamplingSettings all_settings[] = {
      {0.7, 50, 0.9, 0}, {1, 0, 0.9, 0}, {1, 0, 1, 0.05}, {2, 2000, 1, 0}, {1, 300, 0.5, 0.01}, {1, 0, 1, 0},
  };
  for (const Fenced* logits : {&peaked, &flat, &tied}) {
    for (SamplingSettings settings : all_settings) {
      const std::vector<double> shares = running_shares(*logits, settings);
      on_every_isa([&](int threads) {
        for (int64_t draw = 0; draw < kDraws && threads == 1; ++draw) {
          settings.draw = (static_cast<float>(draw) + 0.37f) / kDraws;
          const int32_t token = sample_row(active_isa(), *logits, kVocabulary, settings, scratch);
          const double from = shares.at(token), to = shares.at(token + 1);
          EXPECT_TRUE(from < to && from - 1e-5 < settings.draw && settings.draw < to + 1e-5) << token;
        }
      });
    }
  }
}

TEST(GenerationKernels, SamplingGivesATokenWhateverItsSettings) {
  const Fenced logits(301, 1, 9), scratch = scratch_of(sampling_scratch_bytes(301));
  const float odd[] = {NAN, -INFINITY, 0.5, 3, INFINITY};
  for (size_t choice = 0; choice < 3125; choice += 3) {
    const auto at = [&](size_t place) { return odd[choice / place % 5]; };
    const int32_t token = sample_row(active_isa(), logits, 301, {at(1), at(5), at(25), at(125), at(625)}, scratch);
    ASSERT_TRUE(token >= 0 && token < 301) << choice;
  }
}

}  // namespace
}  // namespace cotan::cpu
