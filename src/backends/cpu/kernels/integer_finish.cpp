// Scales exact sums, adds to them, clamps them and writes them out.
#include "backends/cpu/kernels/integer_finish.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "backends/cpu/kernels/dispatch.h"
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/integer_finish.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/kernels/byte_lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cotan::cpu::HWY_NAMESPACE {
namespace {

// Floats of about this size are one apart. So adding it rounds, and a byte put in its low bits is added to it.
constexpr float kUnitSpaced = 0x1.8p23f;

void load_terms(const IntegerFinish& finish, int64_t first_column, int64_t columns, SlabTerms& terms) {
  const IntegerEpilogue& epilogue = finish.epilogue;
  terms.columns = columns;
  terms.stay_in_range = true;
  for (int64_t column = 0; column < kSlabColumns; column += kLanes) store(hn::Zero(kInts), terms.offsets + column);
  for_each_vector(columns, [&](int64_t column, auto lanes) COTAN_INLINE {
    const int64_t at = first_column + column;
    if (epilogue.integer_bias) store(load(epilogue.integer_bias + at, lanes), terms.offsets + column);
    const Floats scales = epilogue.column_scales ? load(epilogue.column_scales + at, lanes) : splat(1);
    const Floats scale = scales * splat(finish.sum_factor);
    const Floats bias = epilogue.bias ? load(epilogue.bias + at, lanes) * splat(finish.bias_factor) : zeros();
    store(scale, terms.scales + column);
    store(bias, terms.biases + column);
    terms.stay_in_range &=
        hn::AllTrue(kFloats, hn::MulAdd(hn::Abs(scale), splat(0x1p31f), hn::Abs(bias)) < splat(0x1p30f));
  });
}

/// The optional steps between the bias and the clamp.
struct Middle {
  bool rounds;
  Floats least_steps, most_steps, rounded_factor;
  const float* float_residual;
  const uint8_t* byte_residual;
  Ints residual_bits;
  Floats residual_origin, residual_factor;

  /// `values` are for the elements from `at` on, and the last of them has only `last_lanes`.
  template <int Vectors>
  HWY_INLINE void apply(Floats (&values)[Vectors], int64_t at, int64_t last_lanes) const {
    if (rounds) {
      COTAN_UNROLL
      for (Floats& value : values) {
        const Floats steps = at_most(at_least(value, least_steps), most_steps);
        value = (steps + splat(kUnitSpaced) - splat(kUnitSpaced)) * rounded_factor;
      }
    }
    if (byte_residual) {
      COTAN_UNROLL
      for (int vector = 0; vector < Vectors; ++vector) {
        const Ints codes =
            load_widened(byte_residual + at + vector * kLanes, vector + 1 < Vectors ? kLanes : last_lanes);
        const Floats steps = hn::BitCast(kFloats, hn::Xor(codes, residual_bits)) - residual_origin;
        values[vector] = hn::MulAdd(steps, residual_factor, values[vector]);
      }
    } else if (float_residual) {
      COTAN_UNROLL
      for (int vector = 0; vector < Vectors; ++vector) {
        const float* from = float_residual + at + vector * kLanes;
        const Floats term = vector + 1 < Vectors || last_lanes == kLanes ? load(from) : load(from, last_lanes);
        values[vector] = hn::MulAdd(term, residual_factor, values[vector]);
      }
    }
  }
};

HWY_INLINE Middle middle_of(const IntegerFinish& finish) {
  const IntegerEpilogue& epilogue = finish.epilogue;
  const ValueRange steps = steps_of(epilogue.rounding.value_or(ByteCoding{}));
  const ByteCoding residual = epilogue.residual_coding.value_or(ByteCoding{});
  return {
      .rounds = epilogue.rounding.has_value(),
      .least_steps = splat(steps.low),
      .most_steps = splat(steps.high),
      .rounded_factor = splat(finish.rounded_factor),
      .float_residual = epilogue.residual_coding ? nullptr : static_cast<const float*>(epilogue.residual),
      .byte_residual = epilogue.residual_coding ? static_cast<const uint8_t*>(epilogue.residual) : nullptr,
      .residual_bits = hn::Or(hn::BitCast(kInts, splat(kUnitSpaced)), hn::Set(kInts, sign_flip(residual.is_signed))),
      .residual_origin = splat(kUnitSpaced + static_cast<float>(unsigned_zero_point(residual))),
      .residual_factor = splat(finish.residual_factor)};
}

/// What follows the bias. Where the codes span just what is not clamped, as after a ReLU, saturating is enough.
enum class Steps : uint8_t { Saturate, Clamp, MiddleAndClamp };

/// Goes down the columns from `column` on, of which there are more than `Vectors - 1` vectors hold. Without
/// the middle, all its constants fit in registers.
template <int Vectors, IntegerResult kResult, Steps kSteps>
HWY_NOINLINE void finish_columns(const IntegerFinish& finish, const SlabTerms& terms, const int32_t* sums, int64_t rows,
                                 int64_t at, int64_t column) {
  const int64_t count = std::min(terms.columns - column, Vectors * kLanes), last_lanes = count - (Vectors - 1) * kLanes;
  const int64_t row_stride = finish.row_stride;
  void* const result = finish.result;
  const Middle middle = middle_of(finish);
  const Floats low = splat(finish.limits.low), high = splat(finish.limits.high);
  const Encoder encoder =
      encoder_for(finish.epilogue.result_coding, kResult == IntegerResult::Bytes ? finish.limits : ValueRange{});
  Floats scales[Vectors], biases[Vectors], values[Vectors];
  COTAN_UNROLL
  for (int vector = 0; vector < Vectors; ++vector) {
    scales[vector] = load(terms.scales + column + vector * kLanes);
    biases[vector] = load(terms.biases + column + vector * kLanes);
  }
  for (sums += column, at += column; rows > 0; --rows, sums += kSlabColumns, at += row_stride) {
    COTAN_UNROLL
    for (int vector = 0; vector < Vectors; ++vector)
      values[vector] = hn::MulAdd(hn::ConvertTo(kFloats, load(sums + vector * kLanes)), scales[vector], biases[vector]);
    if constexpr (kSteps == Steps::MiddleAndClamp) middle.apply(values, at, last_lanes);
    if constexpr (kSteps == Steps::Saturate) {
      const Bytes codes = round_to_bytes(values[0], values[1 % Vectors], values[2 % Vectors], values[3 % Vectors],
                                         [](Shorts steps) COTAN_INLINE { return steps; });
      store_bytes(hn::Xor(codes, encoder.flip), static_cast<uint8_t*>(result) + at, count);
    } else if constexpr (kResult == IntegerResult::Bytes) {
      store_bytes(encode(encoder, values[0], values[1 % Vectors], values[2 % Vectors], values[3 % Vectors]),
                  static_cast<uint8_t*>(result) + at, count);
    } else {
      COTAN_UNROLL
      for (int vector = 0; vector < Vectors; ++vector) {
        const Floats clamped = at_most(at_least(values[vector], low), high);
        float* to = static_cast<float*>(result) + at + vector * kLanes;
        vector + 1 < Vectors || last_lanes == kLanes ? store(clamped, to) : store(clamped, to, last_lanes);
      }
    }
  }
}

template <IntegerResult kResult, Steps kSteps>
void finish_numbers(const IntegerFinish& finish, const SlabTerms& terms, const int32_t* sums, int64_t rows,
                    int64_t at) {
  for (int64_t column = 0; column < terms.columns;) {
    const int64_t left = terms.columns - column;
    if (left > 3 * kLanes) {
      finish_columns<4, kResult, kSteps>(finish, terms, sums, rows, at, column);
      column += 4 * kLanes;
    } else if (left > kLanes) {
      finish_columns<2, kResult, kSteps>(finish, terms, sums, rows, at, column);
      column += 2 * kLanes;
    } else {
      finish_columns<1, kResult, kSteps>(finish, terms, sums, rows, at, column);
      column += kLanes;
    }
  }
}

void apply_finish(const IntegerFinish& finish, const SlabTerms& terms, const int32_t* sums, int64_t rows, int64_t at) {
  switch (finish.epilogue.result) {
    case IntegerResult::Sums:
      for (int64_t row = 0; row < rows; ++row)
        std::copy_n(sums + row * kSlabColumns, terms.columns,
                    static_cast<int32_t*>(finish.result) + at + row * finish.row_stride);
      return;
    case IntegerResult::Floats:
      return finish_numbers<IntegerResult::Floats, Steps::MiddleAndClamp>(finish, terms, sums, rows, at);
    case IntegerResult::Bytes:
      if (finish.epilogue.rounding || finish.epilogue.residual)
        return finish_numbers<IntegerResult::Bytes, Steps::MiddleAndClamp>(finish, terms, sums, rows, at);
      if (terms.stay_in_range && finish.limits.low == 0 && finish.limits.high == 255)
        return finish_numbers<IntegerResult::Bytes, Steps::Saturate>(finish, terms, sums, rows, at);
      return finish_numbers<IntegerResult::Bytes, Steps::Clamp>(finish, terms, sums, rows, at);
  }
}

}  // namespace
}  // namespace cotan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cotan::cpu {
namespace {

void prefetch_to_write(uintptr_t address) {
#if HWY_ARCH_X86_64
  asm volatile("prefetchw (%0)" : : "r"(address));  // which the builtin gives only with a flag for the whole file
#else
  __builtin_prefetch(reinterpret_cast<const void*>(address), 1);
#endif
}

}  // namespace

IntegerFinish::IntegerFinish(const IntegerEpilogue& epilogue, void* result, int64_t row_stride, Isa isa)
    : epilogue(epilogue), result(result), row_stride(row_stride), isa(isa), limits{epilogue.low, epilogue.high} {
  const bool gives_bytes = epilogue.result == IntegerResult::Bytes;
  const float last_step = gives_bytes ? epilogue.result_coding.scale : 1;
  const float first_step = epilogue.rounding ? epilogue.rounding->scale : last_step;
  sum_factor = epilogue.scale / first_step;
  bias_factor = 1 / first_step;
  rounded_factor = first_step / last_step;
  residual_factor = (epilogue.residual_coding ? epilogue.residual_coding->scale : 1) / last_step;
  if (gives_bytes) {
    const ValueRange steps = steps_of(epilogue.result_coding);
    const auto steps_to = [&](float limit) {
      return std::fmin(std::fmax(std::nearbyint(limit / last_step), steps.low), steps.high);
    };
    limits = {steps_to(std::min(epilogue.low, epilogue.high)), steps_to(epilogue.high)};
    if (std::signbit(last_step)) std::swap(limits.low, limits.high);
  }
}

void IntegerFinish::load_terms(int64_t first_column, int64_t columns, SlabTerms& terms) const {
  COTAN_DISPATCH(isa, load_terms)(*this, first_column, columns, terms);
}

void IntegerFinish::prefetch(int64_t columns, int64_t rows, int64_t at) const {
  const int64_t size = epilogue.result == IntegerResult::Bytes ? 1 : 4, pitch = row_stride * size;
  if (columns == row_stride) columns *= std::exchange(rows, 1);
  for (uintptr_t row = reinterpret_cast<uintptr_t>(result) + at * size; rows > 0; --rows, row += pitch)
    for (uintptr_t line = row & -kCacheLineBytes; line < row + columns * size; line += kCacheLineBytes)
      prefetch_to_write(line);
}

void IntegerFinish::apply(const SlabTerms& terms, const int32_t* sums, int64_t rows, int64_t at) const {
  COTAN_DISPATCH(isa, apply_finish)(*this, terms, sums, rows, at);
}

bool are_centred(const IntegerOperands& operands, bool weights_are_signed, int64_t columns) {
  const auto* codes = static_cast<const uint8_t*>(operands.weight_zero_points);
  if (codes == nullptr) return weights_are_signed;
  const bool are_alike = operands.weight_zero_point_stride == 0 || std::equal(codes + 1, codes + columns, codes);
  return are_alike && codes[0] == sign_flip(!weights_are_signed);
}

void load_signed_zero_points(const IntegerOperands& operands, bool weights_are_signed, int64_t first_column,
                             int64_t columns, int32_t* zero_points) {
  const auto* codes = static_cast<const uint8_t*>(operands.weight_zero_points);
  for (int64_t column = 0; column < columns; ++column) {
    const uint8_t code = codes ? codes[(first_column + column) * operands.weight_zero_point_stride] : 0;
    zero_points[column] = (code ^ sign_flip(weights_are_signed)) - 128;
  }
  std::fill(zero_points + columns, zero_points + kSlabColumns, 0);
}

}  // namespace cotan::cpu
#endif
