// The handlers for one lane that hand each result straight to the next instruction.
//
// A result takes 9 cycles to reach its reader through memory, which is more than twice a multiply-add. Here it stays in
// a register of the core as well, for the price of a branch on each operand.
#include <cmath>

#include "backends/cpu/small_loops/program.h"

#include "backends/cpu/kernels/dispatch.h"
#define HWY_TARGET_INCLUDE "backends/cpu/small_loops/chains.cpp"
#include <hwy/foreach_target.h>
#include "backends/cpu/kernels/double_math-inl.h"
#include "backends/cpu/kernels/vector_math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cotan::cpu::HWY_NAMESPACE {
namespace {

using small_loops::ChainHandler;
using small_loops::Code;
using small_loops::Instruction;
using small_loops::kLatest;
using small_loops::Latest;
using small_loops::Operation;
using small_loops::register_at;
using Instructions = std::span<const Instruction>;

template <class T>
struct Chain {
  using Vector [[gnu::vector_size(sizeof(Latest))]] = T;

  static HWY_INLINE T unpacked(Latest latest) { return __builtin_bit_cast(Vector, latest)[0]; }
  static HWY_INLINE Latest packed(T x) { return __builtin_bit_cast(Latest, x - Vector{}); }
  static HWY_INLINE T fused(T a, T b, T c) { return HWY_NATIVE_FMA ? std::fma(a, b, c) : a * b + c; }

  static Latest multiply_add(char* registers, Instructions instructions, Latest latest) {
    const auto held = [&](uint16_t place) COTAN_INLINE { return *register_at<T>(registers, place); };
    T x = unpacked(latest);
#pragma GCC unroll 4
    for (const auto& [result, operands] : instructions) {
      const auto [a, b, c] = operands;
      x = a == kLatest   ? fused(x, held(b), held(c))
          : c == kLatest ? fused(held(a), held(b), x)
                         : fused(held(a), held(b), held(c));
      *register_at<T>(registers, result) = x;
    }
    return packed(x);
  }

  static Latest divide(char* registers, Instructions instructions, Latest latest) {
    T x = unpacked(latest);
    const auto read = [&](uint16_t place)
                          COTAN_INLINE { return place == kLatest ? x : *register_at<T>(registers, place); };
    for (const auto& [result, operands] : instructions)
      *register_at<T>(registers, result) = x = read(operands[0]) / read(operands[1]);
    return packed(x);
  }

  template <T f(T)>
  static Latest function(char* registers, Instructions instructions, Latest latest) {
    T x = unpacked(latest);
    for (const auto& [result, operands] : instructions)
      *register_at<T>(registers, result) = x = f(operands[0] == kLatest ? x : *register_at<T>(registers, operands[0]));
    return packed(x);
  }

  // The C library's functions branch and use tables, so most give one number sooner than ours give a vector. In f64 its
  // exp takes 32 cycles and ours 57, but its tanh 115 and ours 70.
  static T exp(T x) { return std::exp(x); }
  static T log(T x) { return std::log(x); }
  static T sin(T x) { return std::sin(x); }
  static T cos(T x) { return std::cos(x); }
  static T sqrt(T x) { return std::sqrt(x); }
  static T tanh(T x) {
    if constexpr (std::is_same_v<T, float>)
      return hn::GetLane(math::tanh(splat(x)));
    else
      return hn::GetLane(f64::tanh(f64::splat(x)));
  }

  static ChainHandler find(const Operation& operation) {
    if (operation.code == Code::MultiplyAdd) return multiply_add;
    switch (operation.kind) {
      case OpKind::Div: return divide;
      case OpKind::Exp: return function<exp>;
      case OpKind::Log: return function<log>;
      case OpKind::Sin: return function<sin>;
      case OpKind::Cos: return function<cos>;
      case OpKind::Sqrt: return function<sqrt>;
      case OpKind::Tanh: return function<tanh>;
      default: return nullptr;
    }
  }
};

ChainHandler find_small_loop_chain_handler(const Operation& operation) {
  if (operation.from == DType::F32) return Chain<float>::find(operation);
  return operation.from == DType::F64 ? Chain<double>::find(operation) : nullptr;
}

}  // namespace
}  // namespace cotan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cotan::cpu {

small_loops::ChainHandler small_loops::find_chain_handler(Isa isa, const Operation& operation) {
  return COTAN_DISPATCH(isa, find_small_loop_chain_handler)(operation);
}

}  // namespace cotan::cpu
#endif
