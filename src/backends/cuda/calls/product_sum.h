// Large products of 16-bit floats on Hopper, added up in one kernel that also runs the step's whole epilogue.
//
//   (left [M, K1], right [K1, N], left [M, K2], right [K2, N], ...) -> the sum of the products [M, N]
//
// A library would write each product to memory and read it back for the next, and once more for a gate after them.
#pragma once

#include "backends/cuda/site.h"

namespace cotan::cuda {

/// Of the `BackendOp`.
struct ProductSumAttributes {};
std::string describe(const ProductSumAttributes& sum);

/// As many as the gradient of a layer's queries, keys and values has, with their low-rank updates.
inline constexpr size_t kMostSummedProducts = 6;

struct ProductSum {
  TensorType result;
  Ints depths;
  int epilogue_instructions = 0;  ///< For a thread to take one vector through it.
};

/// Whether the kernel can do this, and sooner than a library that then needs `further_passes` over the result.
bool gains_from_summing(const CardFacts& card, const ProductSum& sum, int further_passes);
/// Whether the kernel can read a factor through this view.
bool can_load_tiles(const View& view);

/// It also runs the step's epilogue.
void lower_product_sum(Site& site);
/// The same for a `MatMul`, or false if it would gain nothing.
bool multiply_with_epilogue(Site& site);

}  // namespace cotan::cuda
