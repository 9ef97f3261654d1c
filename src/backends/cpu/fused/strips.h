// The machine that runs fused elementwise ops. Its accumulator is a strip of eight vector registers.
//
// An instruction combines the accumulator with strips in memory, and jumps to the next one with the accumulator still
// in its registers. So a chain of ops stores nothing on the way, dispatch is paid once for eight vectors, and strips
// are short enough that the core overlaps one's arithmetic with the next one's cache misses, as in a hand-written loop.
//
// Lanes are f32, i32, u32 or bool, which is a mask of 32 bits. The narrow types widen as they are loaded. Ops on 64-bit
// integers, and casts that change the width, are "plain": loops from memory to memory, which the C++ compiler
// vectorises.
//
// Ops on f64 are "wide". Their lanes are pairs of words, and their bools are masks of 64 bits. A program has only such
// instructions or none, and the machine need not know which: it counts words, so n elements of f64 are a run over 2 n.
#pragma once

#include <array>
#include <span>

#include "backends/cpu/platform.h"
#include "cotan/dtype.h"
#include "cotan/op_kind.h"

namespace cotan {
enum class Activation;
}

namespace cotan::cpu {

/// Element i of a slot is at `data[i & mask]`. A mask of 0 gives every strip the same memory.
struct Slot {
  void* data;
  int64_t mask;
};

/// Asks for the memory that a slot of 32-bit elements will reach later, a strip of it with each strip that runs.
struct Prefetch {
  int slot;
  int64_t elements_ahead;
};

/// An instruction's code. Its real type depends on the instruction set.
using StripHandler = void (*)();
/// Reads a strip from each operand and writes one. Only the first `count` lanes matter.
using PlainFunction = void (*)(const void* const* operands, void* result, int64_t count);

inline constexpr uint16_t kNoSlot = UINT16_MAX;

/// An op, which may also fill the accumulator first and save it afterwards: a branch costs less than a dispatch.
struct StripInstruction {
  StripHandler handler;
  std::array<uint16_t, 3> operands{};  ///< The slots of those that are not in the accumulator.
  uint16_t load = kNoSlot, store = kNoSlot;
  std::array<uint8_t, 3> operand_bytes{};  ///< For a plain op.
  uint8_t result_bytes = 0;
  PlainFunction plain = nullptr;
};

/// An op on one type of lane.
struct StripOp {
  /// By which operand the accumulator holds, and then by a bit for each other operand that is one number, which is read
  /// once for the whole strip. Null for a plain op.
  std::array<std::array<StripHandler, 4>, 3> handlers{};
  PlainFunction plain = nullptr;
  bool is_wide = false;
  uint8_t cost = 1;  ///< Roughly, for each element. It only decides whether threads pay.

  explicit operator bool() const { return handlers[0][0] || plain; }
};

enum class FusedSign : uint8_t { ProductPlus, ProductMinus, MinusProduct };

/// The machine for one instruction set. Lookups give a null op for what it lacks.
struct StripMachine {
  int64_t strip_length;
  /// Runs a program, which ends in `finish`, on each strip of `count` words. Slots must hold whole strips.
  void (*run)(const StripInstruction* program, const Slot* slots, int64_t count, std::span<const Prefetch> prefetches);
  StripHandler finish;
  StripHandler call_plain;  ///< It writes the slot `store`, and leaves nothing in the accumulator.

  /// From and to a slot of a type with fewer than 32 bits, which is the first operand.
  StripHandler (*widen)(DType stored);
  StripHandler (*narrow)(DType stored);

  /// `lane` is the type of the last operand.
  StripOp (*compute)(OpKind kind, DType lane);
  /// Between two different types of lane, or to a narrow type, which leaves its values in its lanes: from F32 to any,
  /// and from I32 to the integers. From F64 to a 16-bit float it gives the F32 to round next, and between F64 and Bool
  /// it is wide.
  StripOp (*cast)(DType from, DType to);
  StripOp (*activation)(Activation kind, bool derivative);
  /// Of (a, b, c), with the product a b.
  StripOp (*multiply_add)(FusedSign sign, DType lane);
};

const StripMachine& strip_machine(Isa isa);

constexpr bool is_half(DType dtype) { return dtype == DType::F16 || dtype == DType::BF16; }

constexpr bool is_narrow_integer(DType dtype) { return is_integer(dtype) && size_of(dtype) < 4; }

/// The type of the lanes that hold values of a type.
constexpr DType lane_type(DType dtype) {
  if (is_half(dtype)) return DType::F32;
  return is_narrow_integer(dtype) ? DType::I32 : dtype;
}

constexpr size_t lane_bytes(DType dtype) { return size_of(dtype) == 8 ? 8 : 4; }

}  // namespace cotan::cpu
