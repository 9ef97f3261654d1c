// Attention of one token over a cache, in one pass over its keys and values, and the work on single heads.
//
// The pass takes a tile of keys and then their values. Each is multiplied by up to four query heads as it is loaded,
// and while one is read the next is prefetched, at the same pace:
//
//   reading    keys 0   values 0   keys 1   values 1
//   fetching   values 0 keys 1     values 1 keys 2
#include "backends/cpu/kernels/cached_head.h"
#include "backends/cpu/kernels/dispatch.h"
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/cached_streaming.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/kernels/cached_head-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cotan::cpu::HWY_NAMESPACE {
namespace {

// At a depth of 64 in f16, the tile that is read and the one that is fetched take half of L1.
constexpr int64_t kTileKeys = 64;
static_assert(kTileKeys <= kMostTileKeys);
// Four heads are enough to make widening a small part of the work. Further ones find the tile in cache.
constexpr int kMostHeads = 4;

/// The sums that a register tile has for each head. Four more registers hold the factors.
constexpr int sums_per_head(int heads) { return 4 * heads + 4 <= kRegisters ? 4 : 2; }

/// Some keys or values, in whole vectors.
template <DType Type>
struct Slots {
  const Stored<Type>* data;
  int64_t count, depth, pitch;
  const char* ahead;  // what to prefetch

  /// Asks for as many bytes as so many vectors of these slots have.
  template <int Vectors>
  HWY_INLINE void prefetch() {
    constexpr size_t kBytes = Vectors * kLanes * sizeof(Stored<Type>);
    COTAN_UNROLL
    for (size_t byte = 0; byte < kBytes; byte += kCacheLineBytes) __builtin_prefetch(ahead + byte);
    ahead += kBytes;
  }
};

/// Halves the lanes that each of two sums takes. Twice over, it leaves each of four sums one lane in every 128 bits.
HWY_INLINE Floats fold(Floats a, Floats b) {
  return hn::InterleaveLower(kFloats, a, b) + hn::InterleaveUpper(kFloats, a, b);
}

template <class Tag>
HWY_INLINE auto sum_of_blocks(Tag, hn::Vec<Tag> x) {
  if constexpr (hn::MaxLanes(Tag()) == 4) {
    return x;
  } else {
    const hn::Half<Tag> half;
    return sum_of_blocks(half, hn::LowerHalf(half, x) + hn::UpperHalf(half, x));
  }
}

/// scores[head, key] = q[head] . keys[key], four keys at a time. Past the last key, it repeats that one.
template <DType Type, int Heads>
HWY_NOINLINE void score(Slots<Type> keys, const float* q, int64_t pitch, float* scores) {
  constexpr int kKeys = sums_per_head(Heads);
  for (int64_t first = 0; first < keys.count; first += 4) {
    Floats folded[Heads][2];
    COTAN_UNROLL
    for (int pair = 0; pair < 2; pair += kKeys / 2) {
      const Stored<Type>* key[kKeys];
      Floats sums[Heads][kKeys];
      COTAN_UNROLL
      for (int j = 0; j < kKeys; ++j) {  // the pairs are the keys 0 and 2, and 1 and 3, since folding interleaves
        key[j] = keys.data + std::min(first + pair + j / 2 + j % 2 * 2, keys.count - 1) * keys.pitch;
        COTAN_UNROLL
        for (int head = 0; head < Heads; ++head) sums[head][j] = zeros();
      }
      for (int64_t i = 0; i < keys.depth; i += kLanes) {
        keys.template prefetch<kKeys>();
        Floats queries[Heads];
        COTAN_UNROLL
        for (int head = 0; head < Heads; ++head) queries[head] = load(q + head * pitch + i);
        COTAN_UNROLL
        for (int j = 0; j < kKeys; ++j) {
          const Floats part = load_stored<Type>(key[j] + i);
          COTAN_UNROLL
          for (int head = 0; head < Heads; ++head) accumulate(sums[head][j], queries[head], part);
        }
      }
      COTAN_UNROLL
      for (int head = 0; head < Heads; ++head) {
        COTAN_UNROLL
        for (int j = 0; j < kKeys; j += 2) folded[head][pair + j / 2] = fold(sums[head][j], sums[head][j + 1]);
      }
    }
    COTAN_UNROLL
    for (int head = 0; head < Heads; ++head)
      hn::StoreU(sum_of_blocks(kFloats, fold(folded[head][0], folded[head][1])), hn::Full128<float>(),
                 scores + head * kTileKeys + first);
  }
}

/// Replaces scores by their weights under the updated maximum. Returns the factor that moves earlier weights to it.
HWY_INLINE float weigh(float* scores, int64_t count, float cap, RunningSoftmax& softmax) {
  if (cap > 0) cap_scores(scores, count, cap);
  Floats largest = splat(softmax.maximum), sum = zeros();
  for_each_vector(count, [&](int64_t i, auto lanes) COTAN_INLINE {
    largest = hn::Max(largest, fill_tail(load(scores + i), lanes, -kInfinity));
  });
  largest = hn::MaxOfLanes(kFloats, largest);
  const Floats shift = shift_for(largest);
  for_each_vector(count, [&](int64_t i, auto lanes) COTAN_INLINE {
    const Floats weights = fill_tail(math::exp_bounded(load(scores + i) - shift), lanes, 0);
    store(weights, scores + i);
    sum += weights;
  });
  const float factor = hn::GetLane(math::exp_bounded(splat(softmax.maximum) - shift));
  softmax = {hn::GetLane(largest), softmax.sum * factor + sum_of_lanes(sum)};
  return factor;
}

/// sums[head] = factors[head] * sums[head] + weights[head] values, for the columns from `column` on.
template <DType Type, int Heads, int Vectors = sums_per_head(Heads)>
HWY_NOINLINE void add_values(Slots<Type> values, const float* weights, const float* factors, float* sums, int64_t pitch,
                             int64_t column = 0) {
  for (; column + Vectors * kLanes <= values.depth; column += Vectors * kLanes) {
    Floats tile[Heads][Vectors];
    const auto for_each_sum = [&](const auto& body) COTAN_INLINE {
      COTAN_UNROLL
      for (int head = 0; head < Heads; ++head) {
        COTAN_UNROLL
        for (int j = 0; j < Vectors; ++j) body(tile[head][j], sums + head * pitch + column + j * kLanes, head);
      }
    };
    for_each_sum([](Floats& sum, float*, int) COTAN_INLINE { sum = zeros(); });
    const Stored<Type>* value = values.data + column;
    for (int64_t key = 0; key < values.count; ++key, value += values.pitch) {
      values.template prefetch<Vectors>();
      Floats shares[Heads];
      COTAN_UNROLL
      for (int head = 0; head < Heads; ++head) shares[head] = splat(weights[head * kTileKeys + key]);
      COTAN_UNROLL
      for (int j = 0; j < Vectors; ++j) {
        const Floats part = load_stored<Type>(value + j * kLanes);
        COTAN_UNROLL
        for (int head = 0; head < Heads; ++head) accumulate(tile[head][j], shares[head], part);
      }
    }
    for_each_sum([&](Floats sum, float* at, int head)
                     COTAN_INLINE { store(hn::MulAdd(load(at), splat(factors[head]), sum), at); });
  }
  if constexpr (Vectors > 1)
    if (column < values.depth) add_values<Type, Heads, 1>(values, weights, factors, sums, pitch, column);
}

void scale(const float* x, int64_t depth, float factor, bool adds, float* y) {
  for_each_vector(depth, [&](int64_t i, auto lanes) COTAN_INLINE {
    const Floats scaled = load(x + i, lanes) * splat(factor);
    store(adds ? scaled + load(y + i, lanes) : scaled, y + i, lanes);
  });
}

template <DType Type>
void attend_tile(const CachedAttentionShape& shape, Slots<Type> keys, Slots<Type> values, const QueryGroup& queries,
                 int64_t first_key) {
  static constexpr decltype(&score<Type, 1>) kScore[] = {score<Type, 1>, score<Type, 2>, score<Type, 3>,
                                                         score<Type, 4>};
  static constexpr decltype(&add_values<Type, 1>) kAddValues[] = {add_values<Type, 1>, add_values<Type, 2>,
                                                                  add_values<Type, 3>, add_values<Type, 4>};
  const int64_t pitch = head_pitch(shape.depth), group = shape.group();
  HWY_ALIGN float scores[kMostHeads * kTileKeys];
  float factors[kMostHeads];
  for (int64_t first = 0; first < group; first += kMostHeads) {
    const int64_t heads = std::min<int64_t>(kMostHeads, group - first);
    kScore[heads - 1](keys, queries.q + first * pitch, pitch, scores);
    for (int64_t head = 0; head < heads; ++head) {
      float* const own = scores + head * kTileKeys;
      if (queries.bias) scale(queries.bias + (first + head) * shape.bias_pitch + first_key, keys.count, 1, true, own);
      factors[head] = weigh(own, keys.count, shape.cap, queries.softmaxes[first + head]);
    }
    kAddValues[heads - 1](values, scores, factors, queries.sums + first * pitch, pitch, 0);
  }
}

template <DType Type>
void attend(const CachedHead& head, Interval slots, const QueryGroup& queries) {
  const int64_t depth = head.shape.depth, pitch = head_pitch(depth), group = head.shape.group();
  std::fill_n(queries.sums, group * pitch, 0.f);
  std::fill_n(queries.softmaxes, group, RunningSoftmax{-kInfinity, 0});
  for (int64_t first = slots.begin; first < slots.end; first += kTileKeys) {
    const int64_t count = std::min(kTileKeys, slots.end - first);
    const Stored<Type>* keys = static_cast<const Stored<Type>*>(head.keys) + first * depth;
    const Stored<Type>* values = static_cast<const Stored<Type>*>(head.values) + first * depth;
    const auto* these_values = reinterpret_cast<const char*>(values);
    const auto* next_keys = reinterpret_cast<const char*>(first + count < slots.end ? keys + count * depth : values);
    if (depth % kLanes == 0) {
      attend_tile<Type>(head.shape, {keys, count, depth, depth, these_values}, {values, count, depth, depth, next_keys},
                        queries, first);
    } else {  // heads that end within a vector are padded first
      float *const wide_keys = head.tiles, *const wide_values = head.tiles + kTileKeys * pitch;
      widen_slots<Type>(head.keys, depth, {first, first + count}, wide_keys);
      widen_slots<Type>(head.values, depth, {first, first + count}, wide_values);
      const int64_t padded = round_up(depth, kLanes);
      attend_tile<DType::F32>(head.shape, {wide_keys, count, padded, pitch, next_keys},
                              {wide_values, count, padded, pitch, these_values}, queries, first);
    }
  }
}

void rotate(const CachedAttentionShape& shape, const float* x, const float* cos, const float* sin, float factor,
            float* to) {
  const int64_t pairs = shape.rotated_pairs;
  const auto turn = [&](Floats& first, Floats& second, int64_t i, auto lanes) COTAN_INLINE {
    const Floats cosine = load(cos + i, lanes), sine = load(sin + i, lanes), before = first;
    first = hn::NegMulAdd(second, sine, before * cosine) * splat(factor);
    second = hn::MulAdd(before, sine, second * cosine) * splat(factor);
  };
  for_each_vector(pairs, [&](int64_t i, auto lanes) COTAN_INLINE {
    if (shape.interleaved) {
      const int64_t low = std::min(kLanes, 2 * lanes), high = 2 * lanes - low;
      const Floats lower = load(x + 2 * i, low), upper = load(x + 2 * i + low, high);
      Floats even = hn::ConcatEven(kFloats, upper, lower), odd = hn::ConcatOdd(kFloats, upper, lower);
      turn(even, odd, i, lanes);
      hn::StoreInterleaved2(even, odd, kFloats, to + 2 * i);  // a tail spills into what is written below
    } else {
      Floats first = load(x + i, lanes), second = load(x + pairs + i, lanes);
      turn(first, second, i, lanes);
      store(first, to + i, lanes);
      store(second, to + pairs + i, lanes);
    }
  });
  scale(x + 2 * pairs, shape.depth - 2 * pairs, factor, false, to + 2 * pairs);
  std::fill(to + shape.depth, to + round_up(shape.depth, kLanes), 0.f);
}

HWY_INLINE Halves narrow_to_bf16(Floats x) {
  const Words word = hn::BitCast(kWords, x), odd = hn::ShiftRight<16>(word) & hn::Set(kWords, 1);
  const Ints rounded = hn::BitCast(kInts, hn::ShiftRight<16>(word + odd + hn::Set(kWords, 0x7FFF)));
  return hn::DemoteTo(kHalves, hn::IfThenElse(hn::RebindMask(kInts, hn::IsNaN(x)), hn::Set(kInts, 0x7FC0), rounded));
}

template <DType Type>
void store_head(const float* x, int64_t depth, void* slot) {
  for_each_vector(depth, [&](int64_t i, auto lanes) COTAN_INLINE {
    Stored<Type>* to = static_cast<Stored<Type>*>(slot) + i;
    if constexpr (Type == DType::F32) {
      store(load(x + i, lanes), to, lanes);
    } else {
      uint16_t bits[kLanes];
      hn::StoreU(Type == DType::F16 ? narrow_to_f16(load(x + i, lanes)) : narrow_to_bf16(load(x + i, lanes)), kHalves,
                 bits);
      std::copy_n(bits, int64_t{lanes}, to);
    }
  });
}

template <DType Type>
constexpr StreamingKernels kKernels{
    .rotate = rotate, .store_head = store_head<Type>, .attend = attend<Type>, .scale = scale};

const StreamingKernels& kernels_for(DType type) {
  if (type == DType::F32) return kKernels<DType::F32>;
  return type == DType::F16 ? kKernels<DType::F16> : kKernels<DType::BF16>;
}

}  // namespace
}  // namespace cotan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cotan::cpu {

const StreamingKernels& streaming_kernels(Isa isa, DType cache_type) {
  return COTAN_DISPATCH(isa, kernels_for)(cache_type);
}

}  // namespace cotan::cpu
#endif
