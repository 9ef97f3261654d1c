// The register tile for `vpdpbusd` and `sdot`.
//
// Each takes up to five cycles, and a core starts two (or on Arm up to four) in a cycle. A tile's 24 sums are
// independent, which hides that, and they need only ten loads.
#include "backends/cpu/kernels/integer_block.h"

#include "backends/cpu/kernels/dispatch.h"
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/integer_block.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/kernels/integer_tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cotan::cpu::HWY_NAMESPACE {
namespace {

/// Adds the products of one quad of A with a line's quads of B.
template <int Vectors>
HWY_INLINE void add_quad(Ints (&sums)[Vectors], const uint8_t* a, const SignedBytes (&b)[Vectors]) {
#if COTAN_ARM_VECTORS && !defined(__ARM_FEATURE_DOTPROD)
  float quad;  // `sdot` can take it from the first lane, which spares the vector units a broadcast
  std::memcpy(&quad, a, sizeof quad);
  COTAN_UNROLL
  for (int vector = 0; vector < Vectors; ++vector) {
    auto raw = sums[vector].raw;
    asm volatile(".inst 0x4f80e000 | (.Lcotan_%2 << 16) | (.Lcotan_%1 << 5) | .Lcotan_%0"
                 : "+w"(raw)
                 : "w"(b[vector].raw), "w"(quad));
    sums[vector].raw = raw;
  }
#else
  const LeftBytes quads = splat_quad(kLeftBytes, a);
  COTAN_UNROLL
  for (int vector = 0; vector < Vectors; ++vector) add_quads<true>(sums[vector], quads, b[vector]);
#endif
}

/// Keeps an operand in its register until here. GCC would move a sum into one that is free sooner, and back again.
[[maybe_unused]] HWY_INLINE void hold([[maybe_unused]] SignedBytes value) {
#if HWY_TARGET == HWY_AVX3
  asm volatile("" : : "v"(value.raw));
#endif
}

template <int Rows, int Vectors>
HWY_NOINLINE void multiply_tile(const IntegerBlock& block, int64_t first_row, int64_t first_column, Walk walk) {
  const uint8_t* a[Rows];
  COTAN_UNROLL
  for (int row = 0; row < Rows; ++row)
    keep_in_register(a[row] = block.a.data + (first_row + row) * block.a.stride + block.a.depth);
  const int64_t panel_bytes = block.panel_bytes;
  const auto* b = reinterpret_cast<const int8_t*>(block.b) + offset_of_column(first_column, panel_bytes);
  IntegerTile<Ints, Rows, Vectors> tile;
  tile.load_from(block.addend + first_row * block.addend_stride + first_column, block.addend_stride);
  int64_t k = -block.a.depth;
  do {
    walk.advance();
    COTAN_UNROLL
    for (int quad = 0; quad < kTurnDepth / kQuadDepth; ++quad) {
      SignedBytes rights[Vectors];
      COTAN_UNROLL
      for (int vector = 0; vector < Vectors; ++vector)
        rights[vector] = load(b + offset_of_column(vector * kLanes, panel_bytes));
      COTAN_UNROLL
      for (int row = 0; row < Rows; ++row) add_quad(tile.sums[row], a[row] + k + quad * kQuadDepth, rights);
      COTAN_UNROLL
      for (const SignedBytes right : rights) hold(right);
      keep_in_register(b += kPanelLineBytes);
    }
  } while ((k += kTurnDepth) != 0);
  tile.store_to(block.sums + first_row * kSlabColumns + first_column);
}

void multiply_by_dots([[maybe_unused]] const IntegerBlock& block) {
  if constexpr (kMayHaveDot) {
    for_each_strip(block, [&](auto rows, auto vectors, int64_t row, Walk walk) COTAN_INLINE {
      for (int64_t column = 0; column < block.columns; column += kTileColumns, walk.at += block.panel_bytes)
        multiply_tile<rows, vectors>(block, row, column, walk);
    });
  }
}

void subtract_products(const int32_t* from, const int32_t* row_factors, int64_t rows, const int32_t* column_factors,
                       int64_t columns, int32_t* to) {
  for (int64_t column = 0; column < columns; column += kLanes) {
    const Ints first = load(from + column), factors = load(column_factors + column);
    for (int64_t row = 0; row < rows; ++row)
      store(first - factors * hn::Set(kInts, row_factors[row]), to + row * kSlabColumns + column);
  }
}

}  // namespace
}  // namespace cotan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cotan::cpu {

void multiply_by_dots(Isa isa, const IntegerBlock& block) { COTAN_DISPATCH(isa, multiply_by_dots)(block); }

void subtract_products(Isa isa, const int32_t* from, const int32_t* row_factors, int64_t rows,
                       const int32_t* column_factors, int64_t columns, int32_t* to) {
  COTAN_DISPATCH(isa, subtract_products)(from, row_factors, rows, column_factors, columns, to);
}

}  // namespace cotan::cpu
#endif
