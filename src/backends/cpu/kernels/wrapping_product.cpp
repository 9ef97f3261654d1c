// Copies B a panel at a time into L1, as lanes of 32 or 64 bits, and takes each row of A past it.
//
// An integer addition takes one cycle, so one row of sums keeps the multipliers busy, and no taller tile is needed.
#include "backends/cpu/kernels/wrapping_product.h"

#include <bit>
#include <type_traits>

#include "backends/cpu/kernels/dispatch.h"
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/wrapping_product.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/kernels/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cotan::cpu::HWY_NAMESPACE {
namespace {

constexpr int kPanelVectors = 4;
constexpr int64_t kPanelDepth = (16 << 10) / (kPanelVectors * sizeof(Words));  // half of a 32 KiB L1

template <class T>
using LaneOf = std::conditional_t<sizeof(T) == sizeof(uint64_t), uint64_t, uint32_t>;
template <class T>
constexpr int64_t kPanelColumns = kPanelVectors * sizeof(Words) / sizeof(LaneOf<T>);

/// For a block that would leave most of a panel empty, or use it only once.
template <class T>
void multiply_singly(const StridedProduct p, const T* a, const T* b, T* c, bool adds) {
  for (int64_t i = 0; i < p.rows; ++i) {
    for (int64_t j = 0; j < p.columns; ++j) {
      LaneOf<T> sum = adds ? c[p.c.at(0, i, j)] : 0;
      for (int64_t k = 0; k < p.depth; ++k) sum += LaneOf<T>{a[p.a.at(0, i, k)]} * b[p.b.at(0, k, j)];
      c[p.c.at(0, i, j)] = static_cast<T>(sum);
    }
  }
}

template <class T>
void multiply_panel(const StridedProduct p, const T* a, const T* b, T* c, bool adds) {
  using Lane = LaneOf<T>;
  const hn::ScalableTag<Lane> tag;
  constexpr int64_t kStep = kPanelColumns<T> / kPanelVectors;
  alignas(kCacheLineBytes) Lane panel[kPanelDepth][kPanelColumns<T>], row[kPanelColumns<T>];
  for (int64_t k = 0; k < p.depth; ++k)
    for (int64_t j = 0; j < kPanelColumns<T>; ++j) panel[k][j] = j < p.columns ? b[p.b.at(0, k, j)] : 0;

  for (int64_t i = 0; i < p.rows; ++i) {
    hn::Vec<decltype(tag)> sums[kPanelVectors];
    COTAN_UNROLL
    for (auto& sum : sums) sum = hn::Zero(tag);
    for (int64_t k = 0; k < p.depth; ++k) {
      const auto left = hn::Set(tag, Lane{a[p.a.at(0, i, k)]});
      COTAN_UNROLL
      for (int vector = 0; vector < kPanelVectors; ++vector)
        sums[vector] = hn::Add(sums[vector], hn::Mul(left, load(&panel[k][vector * kStep])));
    }
    COTAN_UNROLL
    for (int vector = 0; vector < kPanelVectors; ++vector) store(sums[vector], row + vector * kStep);
    for (int64_t j = 0; j < p.columns; ++j) {
      T& result = c[p.c.at(0, i, j)];
      result = static_cast<T>(adds ? result + row[j] : row[j]);
    }
  }
}

template <class T>
void multiply(const StridedProduct& product, const void* a, const void* b, void* c) {
  for (int64_t matrix = 0; matrix < product.matrices; ++matrix) {
    for (int64_t column = 0; column < product.columns; column += kPanelColumns<T>) {
      for (int64_t k = 0; k < product.depth; k += kPanelDepth) {
        StridedProduct block = product;
        block.keep_matrices(matrix, 1);
        block.keep_columns(column, kPanelColumns<T>);
        block.keep_depth(k, kPanelDepth);
        const bool fills_panel = block.columns >= kPanelVectors && block.rows * block.columns > 2 * kPanelColumns<T>;
        (fills_panel ? multiply_panel<T> : multiply_singly<T>)(block, static_cast<const T*>(a),
                                                               static_cast<const T*>(b), static_cast<T*>(c), k > 0);
      }
    }
  }
}

WrappingProduct of_size(size_t bytes) {
  constexpr WrappingProduct kBySize[] = {multiply<uint8_t>, multiply<uint16_t>, multiply<uint32_t>, multiply<uint64_t>};
  return kBySize[std::countr_zero(bytes)];
}

}  // namespace
}  // namespace cotan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cotan::cpu {

WrappingProduct wrapping_product(Isa isa, size_t element_bytes) { return COTAN_DISPATCH(isa, of_size)(element_bytes); }

}  // namespace cotan::cpu
#endif
