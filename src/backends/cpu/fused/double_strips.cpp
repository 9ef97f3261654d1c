// The strip machine's instructions on f64. They are all wide.
#include "backends/cpu/fused/strips.h"

#include "backends/cpu/kernels/dispatch.h"
#define HWY_TARGET_INCLUDE "backends/cpu/fused/double_strips.cpp"
#include <hwy/foreach_target.h>
#include "backends/cpu/fused/instructions-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cotan::cpu::HWY_NAMESPACE::strips {
namespace {

// Against an instruction on 32-bit lanes, for each element.
constexpr uint8_t kPlainCost = 2, kDivisionCost = 8, kFunctionCost = 24, kPowerCost = 80;

StripOp wide(StripOp op, uint8_t cost = kPlainCost) {
  op.is_wide = true;
  op.cost = cost;
  return op;
}

template <Doubles f(Doubles)>
HWY_INLINE Floats on_lanes(Floats x) {
  return lanes::bits(f(lanes::as<double>(x)));
}

template <Doubles f(Doubles)>
StripOp function() {
  return wide(long_unary<on_lanes<f>>(), kFunctionCost);
}

/// As `apply_long_unary`. One number fills its strip, and needs no form of its own.
template <Doubles f(Doubles, Doubles), int kHeld>
HWY_INLINE void apply_long_binary(Strip& strip, const Slot* slots, const std::array<uint16_t, 3>& operands,
                                  int64_t index) {
  const Operand<false> other(slots[operands[0]], index);
  Strip spilled;
  each_vector([&](int vector) HWY_ATTR { spilled[vector] = strip[vector]; });
#pragma GCC unroll 1
  for (int vector = 0; vector < kVectors; ++vector) {
    const Doubles held = lanes::as<double>(spilled[vector]), read = lanes::as<double>(other[vector]);
    spilled[vector] = lanes::bits(f(kHeld == 0 ? held : read, kHeld == 0 ? read : held));
  }
  each_vector([&](int vector) HWY_ATTR { strip[vector] = spilled[vector]; });
}

template <Doubles f(Doubles, Doubles)>
StripOp long_binary() {
  const StripHandler first = handler<apply_long_binary<f, 0>>(), second = handler<apply_long_binary<f, 1>>();
  return {{Forms{first, first}, Forms{second, second}}};
}

}  // namespace

StripOp on_doubles(OpKind kind) {
  switch (kind) {
    case OpKind::Exp: return function<f64::exp>();
    case OpKind::Expm1: return function<f64::expm1>();
    case OpKind::Log: return function<f64::log>();
    case OpKind::Log1p: return function<f64::log1p>();
    case OpKind::Sin: return function<f64::sin>();
    case OpKind::Cos: return function<f64::cos>();
    case OpKind::Tan: return function<f64::tan>();
    case OpKind::Atan: return function<f64::atan>();
    case OpKind::Tanh: return function<f64::tanh>();
    case OpKind::Sigmoid: return function<f64::sigmoid>();
    case OpKind::Erf: return function<f64::erf>();
    case OpKind::Rem: return wide(long_binary<f64::fmod>(), kDivisionCost);
    case OpKind::Pow: return wide(long_binary<f64::pow>(), kPowerCost);
    case OpKind::Div:
    case OpKind::Sqrt:
    case OpKind::Rsqrt: return wide(on_either_float<double>(kind), kDivisionCost);
    default: return wide(on_either_float<double>(kind));
  }
}

StripOp multiply_add_doubles(FusedSign sign) { return wide(multiply_add<double>(sign)); }
StripOp doubles_to_mask() { return wide(unary<lanes::nonzero<double>>()); }
StripOp mask_to_doubles() { return wide(unary<lanes::bool_to_float<double>>()); }

}  // namespace cotan::cpu::HWY_NAMESPACE::strips
HWY_AFTER_NAMESPACE();
