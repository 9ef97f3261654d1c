// What the kernels of attention and of products share: copies to shared memory, and the tensor cores' fragments.
#pragma once

#include <string_view>

namespace cotan::cuda {

inline constexpr int kTensorCoreArchitecture = 80;  ///< The first with these instructions.

/// A warp's sums for 16 x 8 results lie so that a thread has two neighbouring columns of two rows, 8 apart.
inline constexpr std::string_view kFragments = R"(
// Starts a copy of 16 bytes, of which all but the first `bytes` are zeros.
INLINE void copy_aside(void* to, const void* from, int bytes) {
  const u32 address = __cvta_generic_to_shared(to);
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" :: "r"(address), "l"(from), "r"(bytes) : "memory");
}

template <bool Transposes> INLINE void load_fragments(u32 (&to)[4], const void* row) {
  const u32 address = __cvta_generic_to_shared(row);
  if constexpr (Transposes)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(address) : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(address) : "memory");
}

#define MULTIPLY_FRAGMENTS(type)                                                                               \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                                               \
      "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"                                                 \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                             \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
template <class Tile> INLINE void multiply_fragments(f32 (&sums)[4], const u32 (&a)[4], const u32* b) {
  if constexpr (is_same<Tile, bf16>) MULTIPLY_FRAGMENTS("bf16"); else MULTIPLY_FRAGMENTS("f16");
}
)";

/// True f32 on the tensor cores. The 24 bits of an f32 are exactly three bf16 terms, whose products are exact too:
///
///              high   middle   low
///     high      1      2^-8   2^-16       Six of the nine count. The rest are below f32's own rounding.
///     middle   2^-8   2^-16
///     low      2^-16
///
/// The tensor cores cut their sums off where they should round, so a kernel must give them only short ones, the
/// smallest terms first, and add those up itself.
inline constexpr int kTermsOfF32 = 3;
inline constexpr std::string_view kSplitting = R"(
// Each term is the upper half of its f32. An infinity or a NaN goes to the last, which meets no term but the other
// factor's first, and so no zero that is not really there.
INLINE void split_terms(f32 x, f32& high, f32& middle, f32& low) {
  constexpr f32 kLargest = 3.40282347e38f;
#if __CUDA_ARCH__ >= 860
  asm("min.xorsign.abs.f32 %0, %1, %2;" : "=f"(high) : "f"(x), "f"(kLargest));
#else
  high = fminf(fmaxf(x, -kLargest), kLargest);
#endif
  const f32 both = __uint_as_float(__float_as_uint(high) & 0xffffff00);
  middle = both - __uint_as_float(__float_as_uint(high) & 0xffff0000);
  low = x - both;
}

INLINE u32 upper_halves(f32 first, f32 second) { return __byte_perm(__float_as_uint(first), __float_as_uint(second), 0x7632); }

// The terms lie `apart` elements from each other.
template <int N, class Bf16> INLINE void store_terms(const f32 (&values)[N], Bf16* to, int apart) {
  f32 terms[3][N];
#pragma unroll
  for (int lane = 0; lane < N; ++lane) split_terms(values[lane], terms[0][lane], terms[1][lane], terms[2][lane]);
#pragma unroll
  for (int term = 0; term < 3; ++term) {
    if constexpr (N == 4)
      *reinterpret_cast<uint2*>(to + term * apart) = {upper_halves(terms[term][0], terms[term][1]), upper_halves(terms[term][2], terms[term][3])};
    else store_lanes(terms[term], to + term * apart);
  }
}
)";

}  // namespace cotan::cuda
