// The strip machine's loop, its instructions that change types, and the tables that find all the others.
#include "backends/cpu/fused/strips.h"

#include "backends/cpu/kernels/dispatch.h"
#define HWY_TARGET_INCLUDE "backends/cpu/fused/strips.cpp"
#include <hwy/foreach_target.h>
#include "backends/cpu/fused/instructions-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cotan::cpu::HWY_NAMESPACE::strips {
namespace {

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

StripOp find_compute(OpKind kind, DType lane) {
  if (lane == DType::F32) return on_floats(kind);
  return lane == DType::F64 ? on_doubles(kind) : on_integers(kind, lane);
}

StripOp find_multiply_add(FusedSign sign, DType lane) {
  return lane == DType::F64 ? multiply_add_doubles(sign) : multiply_add_floats(sign);
}

StripOp find_cast(DType from, DType to) {
  using enum DType;
  using lanes::converted;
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
      {F32, U32, plain<converted<float, uint32_t>>},
      {F32, I64, plain<converted<float, int64_t>>},
      {F32, U64, plain<converted<float, uint64_t>>},
      {F32, F64, plain<converted<float, double>>},
      {F64, F32, plain<converted<double, float>>},
      {F64, F16, plain<lanes::rounded_to_odd>},
      {F64, BF16, plain<lanes::rounded_to_odd>},
      {F64, Bool, doubles_to_mask},
      {F64, I32, plain<converted<double, int32_t>>},
      {F64, U32, plain<converted<double, uint32_t>>},
      {F64, I64, plain<converted<double, int64_t>>},
      {F64, U64, plain<converted<double, uint64_t>>},
      {Bool, F32, unary<lanes::bool_to_float<float>>},
      {Bool, I32, unary<lanes::bool_to_int>},
      {Bool, U32, unary<lanes::bool_to_int>},
      {Bool, I64, plain<Long::from_bool>},
      {Bool, U64, plain<Long::from_bool>},
      {Bool, F64, mask_to_doubles},
      {I32, F32, unary<lanes::int_to_float>},
      {I32, Bool, unary<lanes::nonzero<int32_t>>},
      {I32, I8, unary<lanes::wrap<int8_t>>},
      {I32, U8, unary<lanes::wrap<uint8_t>>},
      {I32, I16, unary<lanes::wrap<int16_t>>},
      {I32, U16, unary<lanes::wrap<uint16_t>>},
      {I32, U32, unary<lanes::unchanged>},
      {I32, I64, plain<converted<int32_t, int64_t>>},
      {I32, U64, plain<converted<int32_t, int64_t>>},
      {I32, F64, plain<converted<int32_t, double>>},
      {U32, F32, unary<lanes::word_to_float>},
      {U32, Bool, unary<lanes::nonzero<int32_t>>},
      {U32, I32, unary<lanes::unchanged>},
      {U32, I64, plain<converted<uint32_t, int64_t>>},
      {U32, U64, plain<converted<uint32_t, int64_t>>},
      {U32, F64, plain<converted<uint32_t, double>>},
      {I64, F32, plain<converted<int64_t, float>>},
      {I64, F64, plain<converted<int64_t, double>>},
      {I64, Bool, plain<Long::to_bool>},
      {I64, I32, plain<converted<int64_t, int32_t>>},
      {I64, U32, plain<converted<int64_t, int32_t>>},
      {I64, U64, plain<converted<int64_t, uint64_t>>},
      {U64, F32, plain<converted<uint64_t, float>>},
      {U64, F64, plain<converted<uint64_t, double>>},
      {U64, Bool, plain<Long::to_bool>},
      {U64, I32, plain<converted<int64_t, int32_t>>},
      {U64, U32, plain<converted<int64_t, int32_t>>},
      {U64, I64, plain<converted<int64_t, uint64_t>>},
  };
  for (const auto& cast : casts)
    if (cast.from == from && cast.to == to) return cast.op();
  return {};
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
}  // namespace cotan::cpu::HWY_NAMESPACE::strips
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cotan::cpu {

const StripMachine& strip_machine(Isa isa) { return COTAN_DISPATCH(isa, strips::machine)(); }

}  // namespace cotan::cpu
#endif
