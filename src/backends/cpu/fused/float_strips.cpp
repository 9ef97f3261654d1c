// The strip machine's instructions on f32.
#include "backends/cpu/fused/strips.h"

#include "cotan/nn.h"

#include "backends/cpu/kernels/dispatch.h"
#define HWY_TARGET_INCLUDE "backends/cpu/fused/float_strips.cpp"
#include <hwy/foreach_target.h>
#include "backends/cpu/fused/instructions-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cotan::cpu::HWY_NAMESPACE::strips {

StripOp on_floats(OpKind kind) {
  switch (kind) {
    case OpKind::Exp: return long_unary<math::exp>();
    case OpKind::Expm1: return long_unary<math::expm1>();
    case OpKind::Log: return long_unary<math::log>();
    case OpKind::Log1p: return long_unary<math::log1p>();
    case OpKind::Sin: return long_unary<math::sin>();
    case OpKind::Cos: return long_unary<math::cos>();
    case OpKind::Tan: return long_unary<math::tan>();
    case OpKind::Atan: return long_unary<math::atan>();
    case OpKind::Tanh: return long_unary<math::tanh>();
    case OpKind::Sigmoid: return long_unary<math::sigmoid>();
    case OpKind::Erf: return long_unary<math::erf>();
    case OpKind::Rem: return plain<lanes::plain_rem>();
    case OpKind::Pow: return plain<lanes::plain_pow>();
    default: return on_either_float<float>(kind);
  }
}

StripOp multiply_add_floats(FusedSign sign) { return multiply_add<float>(sign); }

StripOp find_activation(Activation kind, bool derivative) {
  switch (kind) {
    case Activation::Gelu: return derivative ? long_unary<math::gelu_derivative>() : long_unary<math::gelu>();
    case Activation::GeluTanh:
      return derivative ? long_unary<math::gelu_tanh_derivative>() : long_unary<math::gelu_tanh>();
    case Activation::Silu: return derivative ? long_unary<math::silu_derivative>() : long_unary<math::silu>();
    default: return {};
  }
}

}  // namespace cotan::cpu::HWY_NAMESPACE::strips
HWY_AFTER_NAMESPACE();
