// CUDA C++ as a dialect of the kernel printer, and the definitions that every kernel's source can use.
#pragma once

#include "codegen/printer.h"

namespace cotan::cuda {

/// Every source defines one kernel, with the prelude's `KERNEL` macro.
inline constexpr const char* kKernelName = "cotan_kernel";

std::string_view prelude();

/// Every parameter is eight bytes: a pointer or an i64. A lookup is two, the address of the `Fault` and a number for
/// it.
const Dialect& dialect();

/// For a flat kernel that a product's kernel runs on its sums. It gives no entry, but `Parameters` and
/// `work(parameters, product, position / kLanes)`, where `product` holds what the first instruction would load, a `T`.
/// Its stores round.
const Dialect& epilogue_dialect();

/// Whether the kernel waits by itself for those that it depends on.
bool can_start_early(std::string_view source);

/// Whether the dialect printed this source.
bool can_bundle(std::string_view source);
/// A kernel that does the work of up to `capacity` launches of that one. For each it takes the number of the block
/// where that launch ends, and then the launch's own arguments.
std::string bundled(std::string_view source, size_t capacity);

/// The prelude's name for elements of this type in memory.
std::string stored_type(DType dtype);

}  // namespace cotan::cuda
