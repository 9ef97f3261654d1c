// The kernel IR: one fused loop nest, free of any device. The CPU interprets it, and GPU backends print it.
//
// A kernel runs over a domain whose axes fall into three runs, outermost first: batch, row and column axes. Any run may
// be empty. A "row" is one position on the batch and row axes, with all its columns. Instructions are in dependency
// order, and each names its operands by their index. Decomposed softmax over f32[64,100] reads:
//
//   rows [64] columns [100]
//   %0 = f32 load b0[100,1]
//   %1 = f32 row reduce_max %0
//   %2 = f32 sub %0 %1
//   %3 = f32 exp %2
//   %4 = f32 row reduce_sum %3
//   %5 = f32 div %3 %4
//   store b1[100,1] %5
//
// Stores come last. One may share memory with a load only if both have the same access, and the load then sees the old
// value. So a thread that reads a position before it writes it needs no other care.
#pragma once

#include "compiler/view.h"
#include "ops/attributes.h"

namespace cotan {

/// An index into `ScheduledGraph::buffers`.
using BufferId = int32_t;
inline constexpr BufferId kNoBuffer = -1;

/// At position p of the domain: element `offset` + p . `strides` of a buffer.
struct Access {
  BufferId buffer = kNoBuffer;
  DType dtype = DType::F32;
  int64_t offset = 0;
  Strides strides{};

  bool operator==(const Access&) const = default;
};

enum class Opcode : uint8_t {
  Constant,      ///< `constant`, which the type holds.
  Index,         ///< The element number that `access` gives, cast to the type. The access has no buffer.
  Load,          ///< The element at `access`.
  Gather,        ///< The element at `access`, moved along one more axis by an index: see `Lookup`.
  Compute,       ///< The elementwise `op`, as the op table defines it. `Cast` is from its operand's type.
  ReduceRow,     ///< `op` over the column axes. Later instructions may use it.
  ReduceColumn,  ///< `op` over the row axes. Only a store may use it, whose strides are zero on those axes.
  Store,         ///< Writes its operand, which has the access's type.
};

/// How a `Gather` finds its element.
struct Lookup {
  int index_access = -1;  ///< Where the i32 or i64 index is.
  int64_t length = 0;     ///< An index outside [0, length) is an error, and must not be followed.
  int64_t stride = 0;
  bool wraps = false;  ///< Whether `length` is first added to a negative index.
  std::string node;    ///< How the error describes the node.
};

struct Instruction {
  Opcode opcode = Opcode::Constant;
  DType dtype = DType::F32;
  /// Whether there is one value for each row: a `ReduceRow`, and what is computed, loaded or stored beside it. Accesses
  /// of such instructions have zero strides on the column axes. Any instruction may read such a value, or a constant.
  bool per_row = false;
  /// Besides primitives, `Compute` has `Relu`, `Activation` and their backward ops, if the backend claimed them.
  OpKind op = OpKind::Fill;
  std::array<int, 3> operands{-1, -1, -1};
  int access = -1;  ///< An index into `Kernel::accesses`.
  int lookup = -1;  ///< An index into `Kernel::lookups`.
  Scalar constant;
  ActivationAttributes activation{};

  std::span<const int> inputs() const {
    return {operands.data(), static_cast<size_t>((operands[0] >= 0) + (operands[1] >= 0) + (operands[2] >= 0))};
  }
};

struct Kernel {
  Shape domain;  ///< Never empty, and with no axis of size 1.
  int first_row_axis = 0;
  int first_column_axis = 0;
  std::vector<Access> accesses;  ///< Each belongs to one instruction.
  std::vector<Lookup> lookups;
  std::vector<Instruction> instructions;

  int64_t batch_count() const { return count_between(0, first_row_axis); }
  int64_t rows_per_batch() const { return count_between(first_row_axis, first_column_axis); }
  int64_t row_count() const { return count_between(0, first_column_axis); }
  int64_t column_count() const { return count_between(first_column_axis, domain.rank()); }
  int64_t count_between(int first_axis, int end_axis) const;

  bool has(Opcode opcode) const;
};

/// As in the example above.
std::string to_string(const Kernel& kernel);

/// Its ops for a plan, such as "add+gelu", or "copy" if it has none.
std::string summarize(const Kernel& kernel);

}  // namespace cotan
