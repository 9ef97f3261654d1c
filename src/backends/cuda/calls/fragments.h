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

}  // namespace cotan::cuda
