// A loop over small values as a flat program, in which each element of each value has a register.
//
//   runs           load ×2     multiply_add ×38                         exp ×2    multiply_add ×5     store ×2
//                 ┌─────────┬─────────────────────────────────────────┬────────┬───────────────────┬─────────┐
//   instructions  │ r ← x   │ r ← a b + c,  r ← a b + c,  ...         │ r ← a  │ r ← a b + c,  ... │ y ← a   │
//                 └─────────┴─────────────────────────────────────────┴────────┴───────────────────┴─────────┘
//
// An indirect jump costs more than the arithmetic that it leads to, so there is one for each run of instructions with
// the same operation, and none within it. To make runs long, every float sum, difference and product is a multiply-add:
// with 1, -1 or -0 as the spare operand, that rounds exactly as they do.
//
// Where the values share an axis of independent trajectories, a register has a lane for each of a block of those, and
// the program runs once for each block. For one trajectory a register has one lane, or one for each step of a
// `Stretch`.
#pragma once

#include <array>
#include <compare>
#include <span>
#include <string>
#include <vector>

#include "backends/cpu/platform.h"
#include "cotan/dtype.h"
#include "cotan/op_kind.h"

namespace cotan::cpu::small_loops {

/// Enough for an instruction's arithmetic to outweigh its decoding, and few enough for 256 registers to fit L1.
inline constexpr int kBlockLanes = 16;
/// Instructions give a register's place in these units.
inline constexpr size_t kRegisterUnitBytes = 4;

template <class T>
[[gnu::always_inline]] inline T* register_at(char* registers, uint16_t place) {
  return reinterpret_cast<T*>(registers + place * kRegisterUnitBytes);
}

/// A bool is a mask of 32 bits, which is ordered as false and true are.
constexpr DType register_type(DType dtype) { return dtype == DType::Bool ? DType::U32 : dtype; }

enum class Code : uint8_t {
  Compute,      ///< An elementwise op.
  MultiplyAdd,  ///< a b + c.
  Copy,
  LaneNumber,  ///< The trajectory's, as i64.

  // The last operand of these is the number of an entry in the `Tables`.
  Constant,
  Position,  ///< An i64 index, checked against a `Bound` and counted from the front.
  Load,
  LookUp,  ///< A load from the entry at a position.
  Store,
  AddUp,  ///< Adds all lanes to one of the frame's sums.

  // These are terms, but never instructions.
  Carry,
  LaneSum,  ///< The sum of its operand over all trajectories.
};

constexpr bool writes_register(Code code) { return code != Code::Store && code != Code::AddUp; }

struct Operation {
  Code code;
  OpKind kind = OpKind::Input;  ///< For `Compute`.
  DType from, to;               ///< What it reads and what it writes, in a register or in memory.

  auto operator<=>(const Operation&) const = default;
};

/// Whether it is computed by a call on a whole vector, which with one lane serves several instructions.
constexpr bool is_function(OpKind kind) { return kind >= OpKind::Exp && kind <= OpKind::Round; }

struct Instruction {
  uint16_t result;
  std::array<uint16_t, 3> operands;
};

/// Where an element lies in memory. All distances are in bytes.
struct Access {
  size_t tensor;  ///< Among the loop's operands, its results, and the tables' tensors.
  int64_t offset = 0, per_step = 0, per_lane = 0, per_entry = 0;

  auto operator<=>(const Access&) const = default;
};

struct Bound {
  int64_t length;
  bool wraps;
  std::string op;  ///< For the error.
};

struct Tables {
  std::vector<uint64_t> constants;  ///< Their bits.
  std::vector<Access> accesses;
  std::vector<Bound> bounds;
};

/// What instructions run on: one step of one block.
struct Frame {
  char* registers;
  char* const* tensors;
  const Tables& tables;
  char* sums;  ///< Of f64.
  int64_t first_lane;
  int lanes;  ///< Those of the last block that lie beyond these repeat the last trajectory, so they cannot fault.
  int64_t step = 0;
};

using Handler = void (*)(const Frame& frame, std::span<const Instruction> instructions);
/// `has_lanes` says that a register has `kBlockLanes`.
Handler find_handler(Isa isa, const Operation& operation, bool has_lanes);

/// The result of the instruction before, as the first float or double of a vector.
using Latest [[gnu::vector_size(16)]] = double;
/// In a chained run, the place of the one operand that is taken from there. It is never a product's second factor.
inline constexpr uint16_t kLatest = UINT16_MAX;

using ChainHandler = Latest (*)(char* registers, std::span<const Instruction> instructions, Latest latest);
/// For one lane. Only the commonest operations on floats have one.
ChainHandler find_chain_handler(Isa isa, const Operation& operation);

struct Run {
  Operation operation;
  bool has_lanes;
  Handler handler;
  ChainHandler chain_handler = nullptr;  ///< If it is there, it takes the other's place.
  /// They run in order. Only multiply-adds may read each other's results.
  std::vector<Instruction> instructions;
};
using Phase = std::vector<Run>;

inline size_t count_instructions(const Phase& phase) {
  size_t count = 0;
  for (const Run& run : phase) count += run.instructions.size();
  return count;
}

/// One trajectory's scan takes `kBlockLanes` steps at a time, so that only the carries' own terms need go one by one.
///
///   lane      0    1    2       15   16
///   before  [ x0   x1   x2  ... x15 ]       all lanes at once
///   step      s0 → s1 → s2  ... s15 → s16   one lane, with all registers moved on by a lane each time
///   after   [ y0   y1   y2  ... y15 ]       all lanes at once
struct Stretch {
  Phase before, after;
  Phase unrolled;                ///< All its steps as one run, if a step is one short run of multiply-adds.
  size_t lane_bytes = 0;         ///< Zero if the program has no stretches.
  std::vector<uint16_t> states;  ///< The carries' registers, which have a lane more.
};

struct Program {
  Phase start;  ///< Computes the invariants, and loads the carries.
  Phase step;
  Stretch stretch;
  Phase finish;  ///< Stores the carries.
  Tables tables;
  size_t register_bytes = 0;  ///< The first carry has the first register.
};

}  // namespace cotan::cpu::small_loops
