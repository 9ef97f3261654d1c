// WGSL as the kernels write it: the names of types, literals, and the functions that every kernel can call.
//
// WGSL has neither generics nor overloading, so a function's name ends in its type, as `add_i8` does. Text that serves
// many types has these marks:
//
//   $D   the type in memory, such as f16
//   $    the type of its arithmetic: f32 for f16 and bf16, and otherwise the same
//   $T   WGSL's type for its values: f32, bool, i32, u32, I64 or U64. Without shader-int64, I64 is i32.
#pragma once

#include <map>

#include "cotan/dtype.h"

namespace cotan::webgpu {

/// Functions, constants, types and variables, each by its name.
using Definitions = std::map<std::string, std::string, std::less<>>;

/// Adds those whose names are new. Each begins a line, and its other lines are indented or close it.
void parse_definitions(std::string_view text, Definitions& definitions);

std::string replaced(std::string_view text, std::string_view mark, std::string_view value);
/// The text so many times, with 0, 1 and on for each "#".
std::string numbered(std::string_view text, int64_t count);
/// Fills in the marks above.
std::string for_type(std::string_view text, DType dtype);

std::string held_type(DType dtype);
/// Of so many neighbouring values: 1, 2 or 4.
std::string lanes_type(DType dtype, int lanes);
std::string literal(DType dtype, Scalar value);

/// For each type, under the name of its op: each elementwise op. Also `round_$D`, `decode_$D`, `encode_$D`,
/// `is_above_$`, and `report_index`.
const Definitions& prelude(bool has_int64);

/// What a kernel leaves in `fault`. The first of a run stays.
struct Fault {
  enum class Kind : uint32_t { None, Index, TooWide, LoopEnded } kind;
  uint32_t check;  ///< An index into the run's `IndexChecks`.
  int64_t index;
};

}  // namespace cotan::webgpu
