// What the two kernels of attention over a cache share: reading it, and capping scores. Included once per target.
#if defined(COTAN_CACHED_HEAD_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef COTAN_CACHED_HEAD_INL_H
#undef COTAN_CACHED_HEAD_INL_H
#else
#define COTAN_CACHED_HEAD_INL_H
#endif

#include <type_traits>

#include "backends/cpu/kernels/cached_head.h"
#include "backends/cpu/kernels/halves-inl.h"
#include "backends/cpu/kernels/vector_math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cotan::cpu::HWY_NAMESPACE {

template <DType Type>
using Stored = std::conditional_t<Type == DType::F32, float, uint16_t>;

template <DType Type>
HWY_INLINE Floats load_stored(const Stored<Type>* from) {
  if constexpr (Type == DType::F32)
    return load(from);
  else
    return load_halves<Type>(from);
}

/// Copies some slots of a cache's keys or values to `tile`, as f32, at the pitch of scratch memory and in whole
/// vectors.
template <DType Type>
void widen_slots(const void* cached, int64_t depth, Interval slots, float* tile) {
  const Stored<Type>* from = static_cast<const Stored<Type>*>(cached) + slots.begin * depth;
  const int64_t whole = depth / kLanes * kLanes, pitch = head_pitch(depth);
  for (int64_t slot = slots.begin; slot < slots.end; ++slot, from += depth, tile += pitch) {
    for (int64_t i = 0; i < whole; i += kLanes) store(load_stored<Type>(from + i), tile + i);
    if (whole == depth) continue;
    Stored<Type> tail[kLanes] = {};
    std::copy(from + whole, from + depth, tail);
    store(load_stored<Type>(tail), tile + whole);
  }
}

/// Works on whole vectors.
HWY_INLINE void cap_scores(float* scores, int64_t count, float cap) {
  for (int64_t i = 0; i < count; i += kLanes)
    store(math::tanh(load(scores + i) * splat(1 / cap)) * splat(cap), scores + i);
}

/// What a softmax takes from its scores, given the largest so far.
HWY_INLINE Floats shift_for(Floats maximum) { return hn::IfThenZeroElse(maximum == splat(-kInfinity), maximum); }

}  // namespace cotan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
