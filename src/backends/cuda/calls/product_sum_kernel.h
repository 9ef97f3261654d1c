// The source of the kernel of product_sum.h.
#pragma once

#include <string_view>

namespace cotan::cuda {

/// It needs the epilogue, `kFragments`, `term_at`, `for_each_stream`, and the macro `MULTIPLY` for its type and width.
extern const std::string_view kProductSumKernel;

}  // namespace cotan::cuda
