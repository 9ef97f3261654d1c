// Prints kernels in a C-like GPU language. The loops are the same in all of those; a `Dialect` has what differs.
#pragma once

#include "codegen/tiling.h"

namespace cotan {

struct KernelParameter {
  enum class Kind : uint8_t {
    Number,  ///< `value`, of the type `access.dtype`.
    Read,    ///< The address of element `access.offset` of `access.buffer`, which may be `kPartials`.
    Write,   ///< The same.
    Lookup,  ///< What the dialect needs to report a bad index of the kernel's lookup number `value`.
  };
  Kind kind;
  std::string name;
  Access access;
  int64_t value = 0;
};

/// Functions give an expression, unless they say that they give a statement. Their arguments are expressions.
/// f16 and bf16 may be held in a wider type, as long as `compute` rounds to them.
class Dialect {
 public:
  using Text = const std::string&;
  virtual ~Dialect() = default;

  /// The whole kernel. `body` reads its i32 `thread`, which counts within the group, and `group`.
  virtual std::string function(std::span<const KernelParameter> parameters, int group_size, Text body) const = 0;
  /// A statement that declares a variable, or an array with these sizes.
  virtual std::string declare(DType dtype, Text name, const Ints& sizes = {}) const = 0;
  /// The head of a statement that declares a variable and gives it a value, up to the equals sign.
  virtual std::string define(DType dtype, Text name) const = 0;
  /// A line that asks for the next loop to be unrolled so many times. It may be empty.
  virtual std::string unroll(int64_t times) const = 0;

  virtual std::string literal(DType dtype, Scalar value) const = 0;
  /// An elementwise op whose last operand is of the type `from`.
  virtual std::string compute(OpKind op, DType dtype, DType from, const std::vector<std::string>& operands) const = 0;
  /// An index, as it must be written to be compared with an integer of this type.
  virtual std::string promote(DType /*dtype*/, Text index) const { return index; }

  virtual std::string load(DType dtype, Text memory, Text offset) const = 0;
  /// These three give statements. `lanes` is an array, and its offset is a multiple of its size.
  virtual std::string store(DType dtype, Text memory, Text offset, Text value) const = 0;
  virtual std::string load_lanes(Text lanes, Text memory, Text offset) const = 0;
  virtual std::string store_lanes(Text lanes, Text memory, Text offset) const = 0;
  /// A statement that reports an index out of range.
  virtual std::string report(Text lookup, Text index) const = 0;

  // Statements that every thread of the group runs. `op` is the binary op of a reduction.

  /// Combines a variable over each team, and gives every member the result.
  virtual std::string combine_members(OpKind op, DType dtype, Text variable, const Tiling& tiling) const = 0;
  /// Combines an array over the teams, member by member, and gives the first team the result.
  virtual std::string combine_teams(OpKind op, DType dtype, Text lanes, const Tiling& tiling) const = 0;
  virtual std::string wait_for_team(const Tiling& tiling) const = 0;
};

/// Whether an op on f16 or bf16 values that are held in f32 can give one that the type does not have.
bool needs_rounding(OpKind op, DType dtype);

/// Sizes and strides outside the columns are parameters, so that other batch sizes and lengths give the same text.
struct PrintedKernel {
  std::string text;
  std::vector<KernelParameter> parameters;
  int64_t group_count = 1;
  int group_size = 1;
  int lanes = 1;
};

struct PrintedKernels {
  std::vector<PrintedKernel> in_order;  ///< A second one finishes the column reductions.
  size_t partials_bytes = 0;
};

/// `Compute` may have primitives, `Relu` and `ReluBackward`. Buffers must be aligned to `limits.vector_bytes`.
/// A gather whose index is out of range gives NaN, or an integer 0.
PrintedKernels print_kernel(const Kernel& kernel, const Dialect& dialect, const GpuLimits& limits);

/// A kernel with no reductions, in which thread t of group 0 takes the `lanes` positions from t * `lanes` on, whatever
/// t is. So another kernel can call it as its epilogue. `lanes` divides the last axis.
PrintedKernel print_flat_kernel(const Kernel& kernel, const Dialect& dialect, int lanes);

}  // namespace cotan
