// The machine that runs fused elementwise ops. Its accumulator is a strip of eight vector registers.
//
// An instruction combines the accumulator with strips in memory, and jumps to the next one with the accumulator still
// in its registers. So a chain of ops stores nothing on the way, dispatch is paid once for eight vectors, and strips
// are short enough that the core overlaps one's arithmetic with the next one's cache misses, as in a hand-written loop.
//
// Lanes are f32, i32, u32 or bool, which is a mask of 32 bits. The narrow types widen as they are loaded. i64 does not
// fit, so its ops are "plain": loops from memory to memory, which the C++ compiler vectorises.
#pragma once

#include <array>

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

/// An instruction's code. Its real type depends on the instruction set.
using StripHandler = void (*)();
/// Reads a strip from each operand and writes one. Only the first `count` lanes matter.
using PlainFunction = void (*)(const void* const* operands, void* result, int64_t count);

struct StripInstruction {
  StripHandler handler;
  std::array<uint16_t, 4> slots{};  ///< The operands that are not in the accumulator. A plain op's result is the last.
  std::array<uint8_t, 4> element_bytes{};  ///< For a plain op.
  PlainFunction plain = nullptr;
};

/// An op on one type of lane.
struct StripOp {
  /// By which of the operands the accumulator holds. Null for a plain op.
  std::array<StripHandler, 3> handlers{};
  PlainFunction plain = nullptr;

  explicit operator bool() const { return handlers[0] || plain; }
};

enum class FusedSign : uint8_t { ProductPlus, ProductMinus, MinusProduct };

/// The machine for one instruction set. Lookups give a null op for what it lacks.
struct StripMachine {
  int64_t strip_length;
  /// Runs a program, which ends in `finish`, on each strip of `count` elements. Slots must hold whole strips.
  void (*run)(const StripInstruction* program, const Slot* slots, int64_t count);
  StripHandler finish;
  StripHandler call_plain;  ///< It leaves nothing in the accumulator.

  /// To and from memory of a type. U32 moves any lane unchanged.
  StripHandler (*load)(DType stored);
  StripHandler (*store)(DType stored);

  /// `lane` is the type of the last operand.
  StripOp (*compute)(OpKind kind, DType lane);
  /// Between two different types of lane, or from F32 to F16 or BF16, which rounds the lanes and leaves them F32.
  StripOp (*cast)(DType from, DType to);
  StripOp (*activation)(Activation kind, bool derivative);
  /// Of (a, b, c), with the product a b.
  StripOp (*multiply_add)(FusedSign sign);
};

const StripMachine& strip_machine(Isa isa);

/// The type of the lanes that hold values of a type. It is the type itself for one that the machine cannot compute on.
constexpr DType lane_type(DType dtype) {
  if (dtype == DType::F16 || dtype == DType::BF16) return DType::F32;
  return is_integer(dtype) && size_of(dtype) < 4 ? DType::I32 : dtype;
}

constexpr size_t lane_bytes(DType dtype) { return size_of(dtype) == 8 ? 8 : 4; }

}  // namespace cotan::cpu
