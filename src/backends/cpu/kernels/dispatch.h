// Compiles a source file once per instruction set, and picks one copy of a function at run time.
//
// This must be the first Highway header that a file sees. A kernel file has this outline:
//
//   #include "backends/cpu/kernels/dispatch.h"
//   #define HWY_TARGET_INCLUDE "backends/cpu/kernels/scale.cpp"  // this file
//   #include <hwy/foreach_target.h>
//   #include "backends/cpu/kernels/simd-inl.h"
//
//   HWY_BEFORE_NAMESPACE();
//   namespace cotan::cpu::HWY_NAMESPACE {
//   void scale(float* x, int64_t count) { ... }
//   }
//   HWY_AFTER_NAMESPACE();
//
//   #if HWY_ONCE
//   namespace cotan::cpu {
//   void scale(float* x, int64_t count) { COTAN_DISPATCH(active_isa(), scale)(x, count); }
//   }
//   #endif
#pragma once

#include "backends/cpu/platform.h"

// Every target has vectors of a fixed size, with four floats or more.
#if defined(__x86_64__)
#define HWY_WANT_SSSE3 1
#define HWY_DISABLED_TARGETS (~(HWY_AVX3 | HWY_AVX2 | HWY_SSSE3 | HWY_EMU128 | HWY_SCALAR))
#else
#define HWY_COMPILE_ONLY_STATIC
#define HWY_BROKEN_EMU128 0
// Keeps Highway 1.0 from targeting Arm's crypto extension, which GCC forgets in implicit constructors.
#define TOOLCHAIN_MISS_SYS_AUXV_H
#define HWY_DISABLED_TARGETS (HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128 | HWY_RVV)
#endif

/// Unrolls the loop that follows completely, so that the arrays it indexes can live in registers.
#define COTAN_UNROLL _Pragma("GCC unroll 64")
/// Goes after the parameters of a lambda that works on vectors.
#define COTAN_INLINE HWY_ATTR __attribute__((always_inline))

namespace cotan::cpu {

/// Hides how a pointer was computed. Otherwise the optimiser trades it for several others, and runs out of registers.
template <class T>
[[gnu::always_inline]] inline void keep_in_register(T*& pointer) {
  asm("" : "+r"(pointer));
}

/// A copy is null when the build's own baseline is at least as wide.
template <class Function>
Function* pick_copy(Isa isa, Function* baseline, decltype(baseline) avx2, decltype(baseline) avx512) {
  Function* const wide = isa >= Isa::Avx512 ? avx512 : isa == Isa::Avx2 ? avx2 : nullptr;
  return wide ? wide : baseline;
}

}  // namespace cotan::cpu

/// The copy of `function` for an instruction set. Highway's own dispatch is not used because its choice is global to
/// the process, and so shared with any other library that links Highway.
#define COTAN_DISPATCH(isa, function) \
  ::cotan::cpu::pick_copy(isa, &HWY_STATIC_DISPATCH(function), HWY_CHOOSE_AVX2(function), HWY_CHOOSE_AVX3(function))
