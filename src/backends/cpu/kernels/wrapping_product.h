// Matrix products of integers on one thread. Sums wrap, so the sign of a type does not matter, and only its size does.
#pragma once

#include <cstddef>

#include "backends/cpu/kernels/strided_product.h"
#include "backends/cpu/platform.h"

namespace cotan::cpu {

using WrappingProduct = void (*)(const StridedProduct& product, const void* a, const void* b, void* c);

/// For elements of 1, 2, 4 or 8 bytes.
WrappingProduct wrapping_product(Isa isa, size_t element_bytes);

}  // namespace cotan::cpu
