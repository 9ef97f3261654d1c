// The source of the kernel of term_product.cpp.
#pragma once

#include <string_view>

namespace cotan::cuda {

/// `locate_left` and `locate_right` must come before it.
extern const std::string_view kTermProductKernel;

}  // namespace cotan::cuda
