// Makes the strip machine's instructions from functions on lanes. Included once per target.
#if defined(COTAN_INSTRUCTIONS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef COTAN_INSTRUCTIONS_INL_H
#undef COTAN_INSTRUCTIONS_INL_H
#else
#define COTAN_INSTRUCTIONS_INL_H
#endif

#include <cstring>
#include <utility>

#include "backends/cpu/fused/lanes-inl.h"
#include "backends/cpu/fused/strips.h"

HWY_BEFORE_NAMESPACE();
namespace cotan::cpu::HWY_NAMESPACE::strips {

inline constexpr int kVectors = 8;
inline constexpr int64_t kStrip = kVectors * kLanes;

// Only separate arguments travel in registers. Eight is as many as the x86-64 and Arm conventions pass.
using Handler = void(const StripInstruction*, const Slot*, int64_t index, int64_t count, Floats, Floats, Floats, Floats,
                     Floats, Floats, Floats, Floats);
using Strip = Floats[kVectors];
using Unary = Floats(Floats);
using Binary = Floats(Floats, Floats);
using Ternary = Floats(Floats, Floats, Floats);

inline StripHandler erased(Handler* handler) { return reinterpret_cast<StripHandler>(handler); }

template <class T = float>
HWY_INLINE T* strip_of(const Slot& slot, int64_t index) {
  return static_cast<T*>(slot.data) + (index & slot.mask);
}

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

/// An operand in a slot. One number fills its strip, so repeating the first 64 bits serves lanes of either width.
template <bool kIsOneNumber>
class Operand {
 public:
  HWY_INLINE Operand(const Slot& slot, int64_t index)
      : data_(kIsOneNumber ? static_cast<const float*>(slot.data) : strip_of(slot, index)) {}
  HWY_INLINE Floats operator[](int vector) const {
    if (!kIsOneNumber) return load(data_ + vector * kLanes);
    double first;
    std::memcpy(&first, data_, sizeof first);
    return lanes::bits(f64::splat(first));
  }

 private:
  const float* data_;
};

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

template <class T>
StripOp on_either_float(OpKind kind) {
  switch (kind) {
    case OpKind::Neg: return unary<lanes::neg<T>>();
    case OpKind::Abs: return unary<lanes::abs<T>>();
    case OpKind::Sign: return unary<lanes::sign<T>>();
    case OpKind::Sqrt: return unary<lanes::sqrt<T>>();
    case OpKind::Rsqrt: return unary<lanes::rsqrt<T>>();
    case OpKind::Relu: return unary<lanes::relu<T>>();
    case OpKind::Floor: return long_unary<lanes::floor<T>>();
    case OpKind::Ceil: return long_unary<lanes::ceil<T>>();
    case OpKind::Round: return long_unary<lanes::round<T>>();
    case OpKind::Div: return binary<lanes::div<T>>();
    case OpKind::ReluBackward: return binary<lanes::relu_backward<T>>();
    default: return on_numbers<T>(kind);
  }
}

template <class T>
StripOp multiply_add(FusedSign sign) {
  if (sign == FusedSign::ProductPlus) return with_product<lanes::product_plus<T>>();
  if (sign == FusedSign::ProductMinus) return with_product<lanes::product_minus<T>>();
  return with_product<lanes::minus_product<T>>();
}

// Each kind of lane has a file, so that they compile side by side.

StripOp on_floats(OpKind kind);
StripOp multiply_add_floats(FusedSign sign);
StripOp find_activation(Activation kind, bool derivative);

StripOp on_doubles(OpKind kind);
StripOp multiply_add_doubles(FusedSign sign);
StripOp doubles_to_mask();
StripOp mask_to_doubles();

/// And on bools.
StripOp on_integers(OpKind kind, DType lane);

}  // namespace cotan::cpu::HWY_NAMESPACE::strips
HWY_AFTER_NAMESPACE();

#endif
