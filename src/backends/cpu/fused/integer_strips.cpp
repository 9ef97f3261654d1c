// The strip machine's instructions on integers and bools.
#include "backends/cpu/fused/strips.h"

#include "backends/cpu/kernels/dispatch.h"
#define HWY_TARGET_INCLUDE "backends/cpu/fused/integer_strips.cpp"
#include <hwy/foreach_target.h>
#include "backends/cpu/fused/instructions-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cotan::cpu::HWY_NAMESPACE::strips {
namespace {

/// The ops that no type of integer lane has a vector instruction for.
template <class T>
StripOp rare_on_integers(OpKind kind) {
  using Plain = lanes::Plain<T>;
  switch (kind) {
    case OpKind::Neg: return plain<Plain::neg>();
    case OpKind::Abs: return plain<Plain::abs>();
    case OpKind::Sign: return plain<Plain::sign>();
    case OpKind::Div: return plain<Plain::div>();
    case OpKind::Rem: return plain<Plain::rem>();
    case OpKind::Pow: return plain<Plain::pow>();
    case OpKind::ShiftRight: return plain<Plain::shift_right>();
    default: return {};
  }
}

template <class T>
StripOp on_words(OpKind kind) {
  if (kind == OpKind::ShiftRight && std::is_unsigned_v<T>) return binary<lanes::shift_right>();
  switch (kind) {
    case OpKind::Not: return unary<lanes::bit_not>();
    case OpKind::And: return commutative<lanes::bit_and>();
    case OpKind::Or: return commutative<lanes::bit_or>();
    case OpKind::Xor: return commutative<lanes::bit_xor>();
    case OpKind::ShiftLeft: return binary<lanes::shift_left>();
    default: return on_numbers<T>(kind) ? on_numbers<T>(kind) : rare_on_integers<T>(kind);
  }
}

/// As unsigned words, masks are ordered as false and true are. They have no arithmetic.
StripOp on_bools(OpKind kind) {
  switch (kind) {
    case OpKind::Not:
    case OpKind::And:
    case OpKind::Or:
    case OpKind::Xor:
    case OpKind::Max:
    case OpKind::Min:
    case OpKind::Equal:
    case OpKind::Less:
    case OpKind::LessEqual:
    case OpKind::Select: return on_words<uint32_t>(kind);
    default: return {};
  }
}

template <class T>
StripOp on_longs(OpKind kind) {
  using Plain = lanes::Plain<T>;
  using Bits = lanes::Plain<uint64_t>;  // where the sign makes no difference, one loop serves both
  switch (kind) {
    case OpKind::Not: return plain<Bits::bit_not>();
    case OpKind::Add: return plain<Bits::add>();
    case OpKind::Sub: return plain<Bits::sub>();
    case OpKind::Mul: return plain<Bits::mul>();
    case OpKind::And: return plain<Bits::bit_and>();
    case OpKind::Or: return plain<Bits::bit_or>();
    case OpKind::Xor: return plain<Bits::bit_xor>();
    case OpKind::ShiftLeft: return plain<Bits::shift_left>();
    case OpKind::Equal: return plain<Bits::equal>();
    case OpKind::Select: return plain<Bits::select>();
    case OpKind::Max: return plain<Plain::max>();
    case OpKind::Min: return plain<Plain::min>();
    case OpKind::Less: return plain<Plain::less>();
    case OpKind::LessEqual: return plain<Plain::less_equal>();
    default: return rare_on_integers<T>(kind);
  }
}

}  // namespace

StripOp on_integers(OpKind kind, DType lane) {
  switch (lane) {
    case DType::Bool: return on_bools(kind);
    case DType::I32: return on_words<int32_t>(kind);
    case DType::U32: return on_words<uint32_t>(kind);
    case DType::I64: return on_longs<int64_t>(kind);
    default: return on_longs<uint64_t>(kind);
  }
}

}  // namespace cotan::cpu::HWY_NAMESPACE::strips
HWY_AFTER_NAMESPACE();
