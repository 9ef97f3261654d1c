// The strip machine's instructions, made from the functions on lanes, and the tables that find them.
#include "backends/cpu/fused/strips.h"

#include <cstring>
#include <utility>

#include "cotan/nn.h"

#include "backends/cpu/kernels/dispatch.h"
#define HWY_TARGET_INCLUDE "backends/cpu/fused/strips.cpp"
#include <hwy/foreach_target.h>
#include "backends/cpu/fused/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cotan::cpu::HWY_NAMESPACE {
namespace {

constexpr int kVectors = 8;
constexpr int64_t kStrip = kVectors * kLanes;

// Only separate arguments travel in registers. Eight is as many as the x86-64 and Arm conventions pass.
using Handler = void(const StripInstruction*, const Slot*, int64_t index, int64_t count, Floats, Floats, Floats, Floats,
                     Floats, Floats, Floats, Floats);
using Strip = Floats[kVectors];
using Unary = Floats(Floats);
using Binary = Floats(Floats, Floats);
using Ternary = Floats(Floats, Floats, Floats);

StripHandler erased(Handler* handler) { return reinterpret_cast<StripHandler>(handler); }

template <class T = float>
HWY_INLINE T* strip_of(const Slot& slot, int64_t index) {
  return static_cast<T*>(slot.data) + (index & slot.mask);
}

void run_strips(const StripInstruction* program, const Slot* slots, int64_t count,
                std::span<const Prefetch> prefetches) {
  const Floats none = zeros();
  for (int64_t index = 0; index < count; index += kStrip) {
    for (const auto& [slot, elements_ahead] : prefetches) {
      const float* strip = static_cast<const float*>(slots[slot].data) + index + elements_ahead;
#pragma GCC unroll 8
      for (int64_t line = 0; line < kStrip; line += kCacheLineBytes / sizeof(float)) __builtin_prefetch(strip + line);
    }
    reinterpret_cast<Handler*>(program->handler)(program, slots, index, count, none, none, none, none, none, none, none,
                                                 none);
  }
}

void finish(const StripInstruction*, const Slot*, int64_t, int64_t, Floats, Floats, Floats, Floats, Floats, Floats,
            Floats, Floats) {}

/// Calls `body` with each vector's number, in order and unrolled.
template <class Body>
HWY_INLINE void each_vector(const Body& body) {
#pragma GCC unroll 8
  for (int vector = 0; vector < kVectors; ++vector) body(vector);
}

using Action = void(Strip& strip, const Slot* slots, const std::array<uint16_t, 3>& operands, int64_t index);

template <Action act>
void handle(const StripInstruction* instruction, const Slot* slots, int64_t index, int64_t count, Floats r0, Floats r1,
            Floats r2, Floats r3, Floats r4, Floats r5, Floats r6, Floats r7) {
  Strip r = {r0, r1, r2, r3, r4, r5, r6, r7};
  if (instruction->load != kNoSlot) {
    const float* from = strip_of(slots[instruction->load], index);
    each_vector([&](int vector) HWY_ATTR { r[vector] = load(from + vector * kLanes); });
  }
  act(r, slots, instruction->operands, index);
  if (instruction->store != kNoSlot) {
    float* to = strip_of(slots[instruction->store], index);
    each_vector([&](int vector) HWY_ATTR { store(r[vector], to + vector * kLanes); });
  }
  ++instruction;
  reinterpret_cast<Handler*>(instruction->handler)(instruction, slots, index, count, r[0], r[1], r[2], r[3], r[4], r[5],
                                                   r[6], r[7]);
}

template <Action act>
StripHandler handler() {
  return erased(handle<act>);
}

/// An operand in a slot.
template <bool kIsOneNumber>
class Operand {
 public:
  HWY_INLINE Operand(const Slot& slot, int64_t index)
      : data_(kIsOneNumber ? static_cast<const float*>(slot.data) : strip_of(slot, index)) {}
  HWY_INLINE Floats operator[](int vector) const {
    return kIsOneNumber ? splat(*data_) : load(data_ + vector * kLanes);
  }

 private:
  const float* data_;
};

template <class Stored, Unary widen>
HWY_INLINE void widen_strip(Strip& strip, const Slot* slots, const std::array<uint16_t, 3>& operands, int64_t index) {
  const hn::Rebind<Stored, hn::ScalableTag<float>> tag;
  const Stored* from = strip_of<Stored>(slots[operands[0]], index);
  each_vector([&](int vector) HWY_ATTR {
    strip[vector] = widen(lanes::bits(hn::PromoteTo(kInts, hn::LoadU(tag, from + vector * kLanes))));
  });
}

template <class Stored, Unary narrow>
HWY_INLINE void narrow_strip(Strip& strip, const Slot* slots, const std::array<uint16_t, 3>& operands, int64_t index) {
  const hn::Rebind<Stored, hn::ScalableTag<float>> tag;
  Stored* to = strip_of<Stored>(slots[operands[0]], index);
  each_vector([&](int vector) HWY_ATTR {
    hn::StoreU(hn::DemoteTo(tag, lanes::as<int32_t>(narrow(strip[vector]))), tag, to + vector * kLanes);
  });
}

template <Unary f>
HWY_INLINE void apply_unary(Strip& strip, const Slot*, const std::array<uint16_t, 3>&, int64_t) {
  each_vector([&](int vector) HWY_ATTR { strip[vector] = f(strip[vector]); });
}

/// For functions that need the registers themselves. Eight copies of them would also crowd the instruction cache.
template <Unary f>
HWY_INLINE void apply_long_unary(Strip& strip, const Slot*, const std::array<uint16_t, 3>&, int64_t) {
  Strip spilled;
  each_vector([&](int vector) HWY_ATTR { spilled[vector] = strip[vector]; });
#pragma GCC unroll 1
  for (Floats& value : spilled) value = f(value);
  each_vector([&](int vector) HWY_ATTR { strip[vector] = spilled[vector]; });
}

template <Binary f, int kHeld, bool kIsOneNumber>
HWY_INLINE void apply_binary(Strip& strip, const Slot* slots, const std::array<uint16_t, 3>& operands, int64_t index) {
  const Operand<kIsOneNumber> a(slots[operands[0]], index);
  each_vector([&](int vector)
                  HWY_ATTR { strip[vector] = kHeld == 0 ? f(strip[vector], a[vector]) : f(a[vector], strip[vector]); });
}

template <Ternary f, int kHeld, int kNumbers>
HWY_INLINE void apply_ternary(Strip& strip, const Slot* slots, const std::array<uint16_t, 3>& operands, int64_t index) {
  const Operand<(kNumbers & 1) != 0> first(slots[operands[0]], index);
  const Operand<(kNumbers & 2) != 0> second(slots[operands[1]], index);
  each_vector([&](int vector) HWY_ATTR {
    const Floats held = strip[vector], a = first[vector], b = second[vector];
    strip[vector] = kHeld == 0 ? f(held, a, b) : kHeld == 1 ? f(a, held, b) : f(a, b, held);
  });
}

void call_plain(const StripInstruction* instruction, const Slot* slots, int64_t index, int64_t count, Floats, Floats,
                Floats, Floats, Floats, Floats, Floats, Floats) {
  const auto strip_in = [&](uint16_t slot, int64_t element_bytes) {
    return static_cast<char*>(slots[slot].data) + (index & slots[slot].mask) * element_bytes;
  };
  const void* operands[3];
  for (int operand = 0; operand < 3; ++operand)
    operands[operand] = strip_in(instruction->operands[operand], instruction->operand_bytes[operand]);
  instruction->plain(operands, strip_in(instruction->store, instruction->result_bytes), count - index);
  const Floats none = zeros();
  ++instruction;
  reinterpret_cast<Handler*>(instruction->handler)(instruction, slots, index, count, none, none, none, none, none, none,
                                                   none, none);
}

template <auto f, class Result, class... Operands, size_t... kPositions>
HWY_INLINE void loop_over(Result (*)(Operands...), std::index_sequence<kPositions...>, const void* const* operands,
                          void* result, int64_t count) {
  // Memory that nothing can alias, and a fixed count, are what lets -O2 vectorise.
  Result values[kStrip];
  if (count >= kStrip) {
    for (int64_t lane = 0; lane < kStrip; ++lane)
      values[lane] = f(static_cast<const Operands*>(operands[kPositions])[lane]...);
  } else {
    for (int64_t lane = 0; lane < kStrip; ++lane) values[lane] = 0;
    for (int64_t lane = 0; lane < count; ++lane)
      values[lane] = f(static_cast<const Operands*>(operands[kPositions])[lane]...);
  }
  std::memcpy(result, values, sizeof values);
}

template <class Result, class... Operands>
std::index_sequence_for<Operands...> positions_of(Result (*)(Operands...));

template <auto f>
void apply_plain(const void* const* operands, void* result, int64_t count) {
  loop_over<f>(f, decltype(positions_of(f))(), operands, result, count);
}

using Forms = std::array<StripHandler, 4>;

template <Binary f, int kHeld>
Forms binary_forms() {
  return {handler<apply_binary<f, kHeld, false>>(), handler<apply_binary<f, kHeld, true>>()};
}
template <Ternary f, int kHeld>
Forms ternary_forms() {
  return {handler<apply_ternary<f, kHeld, 0>>(), handler<apply_ternary<f, kHeld, 1>>(),
          handler<apply_ternary<f, kHeld, 2>>(), handler<apply_ternary<f, kHeld, 3>>()};
}

template <Unary f>
StripOp unary() {
  return {{Forms{handler<apply_unary<f>>()}}};
}
template <Unary f>
StripOp long_unary() {
  return {{Forms{handler<apply_long_unary<f>>()}}};
}
template <Binary f>
StripOp binary() {
  return {{binary_forms<f, 0>(), binary_forms<f, 1>()}};
}
template <Binary f>
StripOp commutative() {
  return {{binary_forms<f, 0>(), binary_forms<f, 0>()}};
}
template <Ternary f>
StripOp ternary() {
  return {{ternary_forms<f, 0>(), ternary_forms<f, 1>(), ternary_forms<f, 2>()}};
}
/// Its first two operands commute.
template <Ternary f>
StripOp with_product() {
  return {{ternary_forms<f, 0>(), ternary_forms<f, 0>(), ternary_forms<f, 2>()}};
}
template <auto f>
StripOp plain() {
  return {.plain = apply_plain<f>};
}

template <class T>
StripOp on_numbers(OpKind kind) {
  switch (kind) {
    case OpKind::Add: return commutative<lanes::add<T>>();
    case OpKind::Sub: return binary<lanes::sub<T>>();
    case OpKind::Mul: return commutative<lanes::mul<T>>();
    case OpKind::Max: return commutative<lanes::max<T>>();
    case OpKind::Min: return commutative<lanes::min<T>>();
    case OpKind::Equal: return commutative<lanes::equal<T>>();
    case OpKind::Less: return binary<lanes::less<T>>();
    case OpKind::LessEqual: return binary<lanes::less_equal<T>>();
    case OpKind::Select: return ternary<lanes::select>();
    default: return {};
  }
}

StripOp on_floats(OpKind kind) {
  switch (kind) {
    case OpKind::Neg: return unary<lanes::neg>();
    case OpKind::Abs: return unary<lanes::abs>();
    case OpKind::Sign: return unary<lanes::sign>();
    case OpKind::Sqrt: return unary<lanes::sqrt>();
    case OpKind::Rsqrt: return unary<lanes::rsqrt>();
    case OpKind::Relu: return unary<lanes::relu>();
    case OpKind::Floor: return long_unary<lanes::floor>();
    case OpKind::Ceil: return long_unary<lanes::ceil>();
    case OpKind::Round: return long_unary<lanes::round>();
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
    case OpKind::Div: return binary<lanes::div>();
    case OpKind::ReluBackward: return binary<lanes::relu_backward>();
    case OpKind::Rem: return plain<lanes::plain_rem>();
    case OpKind::Pow: return plain<lanes::plain_pow>();
    default: return on_numbers<float>(kind);
  }
}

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

StripOp on_longs(OpKind kind) {
  using Plain = lanes::Plain<int64_t>;
  switch (kind) {
    case OpKind::Not: return plain<Plain::bit_not>();
    case OpKind::Add: return plain<Plain::add>();
    case OpKind::Sub: return plain<Plain::sub>();
    case OpKind::Mul: return plain<Plain::mul>();
    case OpKind::Max: return plain<Plain::max>();
    case OpKind::Min: return plain<Plain::min>();
    case OpKind::And: return plain<Plain::bit_and>();
    case OpKind::Or: return plain<Plain::bit_or>();
    case OpKind::Xor: return plain<Plain::bit_xor>();
    case OpKind::ShiftLeft: return plain<Plain::shift_left>();
    case OpKind::Equal: return plain<Plain::equal>();
    case OpKind::Less: return plain<Plain::less>();
    case OpKind::LessEqual: return plain<Plain::less_equal>();
    case OpKind::Select: return plain<Plain::select>();
    default: return rare_on_integers<int64_t>(kind);
  }
}

StripOp find_compute(OpKind kind, DType lane) {
  switch (lane) {
    case DType::F32: return on_floats(kind);
    case DType::Bool: return on_bools(kind);
    case DType::I32: return on_words<int32_t>(kind);
    case DType::U32: return on_words<uint32_t>(kind);
    case DType::I64: return on_longs(kind);
    default: return {};
  }
}

StripOp find_cast(DType from, DType to) {
  using enum DType;
  using Long = lanes::Plain<int64_t>;
  const struct {
    DType from, to;
    StripOp (*op)();
  } casts[] = {
      {F32, F16, unary<lanes::round_to_f16>},
      {F32, BF16, unary<lanes::round_to_bf16>},
      {F32, Bool, unary<lanes::nonzero<float>>},
      {F32, I32, unary<lanes::float_to_int>},
      {F32, I8, unary<lanes::saturate<int8_t>>},
      {F32, U8, unary<lanes::saturate<uint8_t>>},
      {F32, I16, unary<lanes::saturate<int16_t>>},
      {F32, U16, unary<lanes::saturate<uint16_t>>},
      {F32, U32, plain<lanes::Plain<uint32_t>::from_float>},
      {F32, I64, plain<Long::from_float>},
      {Bool, F32, unary<lanes::bool_to_float>},
      {Bool, I32, unary<lanes::bool_to_int>},
      {Bool, U32, unary<lanes::bool_to_int>},
      {Bool, I64, plain<Long::from_bool>},
      {I32, F32, unary<lanes::int_to_float>},
      {I32, Bool, unary<lanes::nonzero<int32_t>>},
      {I32, I8, unary<lanes::wrap<int8_t>>},
      {I32, U8, unary<lanes::wrap<uint8_t>>},
      {I32, I16, unary<lanes::wrap<int16_t>>},
      {I32, U16, unary<lanes::wrap<uint16_t>>},
      {I32, U32, unary<lanes::unchanged>},
      {I32, I64, plain<lanes::Plain<int32_t>::to<int64_t>>},
      {U32, F32, unary<lanes::word_to_float>},
      {U32, Bool, unary<lanes::nonzero<int32_t>>},
      {U32, I32, unary<lanes::unchanged>},
      {U32, I64, plain<lanes::Plain<uint32_t>::to<int64_t>>},
      {I64, F32, plain<Long::to<float>>},
      {I64, Bool, plain<Long::to_bool>},
      {I64, I32, plain<Long::to<int32_t>>},
      {I64, U32, plain<Long::to<int32_t>>},
  };
  for (const auto& cast : casts)
    if (cast.from == from && cast.to == to) return cast.op();
  return {};
}

StripOp find_activation(Activation kind, bool derivative) {
  switch (kind) {
    case Activation::Gelu: return derivative ? long_unary<math::gelu_derivative>() : long_unary<math::gelu>();
    case Activation::GeluTanh:
      return derivative ? long_unary<math::gelu_tanh_derivative>() : long_unary<math::gelu_tanh>();
    case Activation::Silu: return derivative ? long_unary<math::silu_derivative>() : long_unary<math::silu>();
    default: return {};
  }
}

StripOp find_multiply_add(FusedSign sign) {
  if (sign == FusedSign::ProductPlus) return with_product<lanes::product_plus>();
  return sign == FusedSign::ProductMinus ? with_product<lanes::product_minus>() : with_product<lanes::minus_product>();
}

StripHandler find_widening(DType stored) {
  switch (stored) {
    case DType::F16: return handler<widen_strip<uint16_t, lanes::from_f16>>();
    case DType::BF16: return handler<widen_strip<uint16_t, lanes::from_bf16>>();
    case DType::Bool: return handler<widen_strip<uint8_t, lanes::nonzero<int32_t>>>();
    case DType::I8: return handler<widen_strip<int8_t, lanes::unchanged>>();
    case DType::I16: return handler<widen_strip<int16_t, lanes::unchanged>>();
    case DType::U8: return handler<widen_strip<uint8_t, lanes::unchanged>>();
    default: return handler<widen_strip<uint16_t, lanes::unchanged>>();
  }
}

StripHandler find_narrowing(DType stored) {
  switch (stored) {
    case DType::F16: return handler<narrow_strip<uint16_t, lanes::to_f16>>();
    case DType::BF16: return handler<narrow_strip<uint16_t, lanes::to_bf16>>();
    case DType::Bool: return handler<narrow_strip<uint8_t, lanes::bool_to_int>>();
    case DType::I8: return handler<narrow_strip<int8_t, lanes::unchanged>>();
    case DType::I16: return handler<narrow_strip<int16_t, lanes::unchanged>>();
    case DType::U8: return handler<narrow_strip<uint8_t, lanes::unchanged>>();
    default: return handler<narrow_strip<uint16_t, lanes::unchanged>>();
  }
}

const StripMachine& machine() {
  static const StripMachine kMachine{kStrip,          run_strips,       erased(finish), erased(call_plain),
                                     find_widening,   find_narrowing,   find_compute,   find_cast,
                                     find_activation, find_multiply_add};
  return kMachine;
}

}  // namespace
}  // namespace cotan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cotan::cpu {

const StripMachine& strip_machine(Isa isa) { return COTAN_DISPATCH(isa, machine)(); }

}  // namespace cotan::cpu
#endif
