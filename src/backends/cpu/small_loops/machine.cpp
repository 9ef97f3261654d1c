// The handlers that carry out runs, each for registers of one lane and for those of a block.
#include <bit>
#include <cmath>
#include <cstring>
#include <utility>

#include "backends/cpu/small_loops/program.h"
#include "ir/fail.h"
#include "ops/bad_index.h"

#include "backends/cpu/kernels/dispatch.h"
#define HWY_TARGET_INCLUDE "backends/cpu/small_loops/machine.cpp"
#include <hwy/foreach_target.h>
#include "backends/cpu/fused/lanes-inl.h"

// A result may take an operand's register, but never a part of it.
#if HWY_COMPILER_CLANG
#define COTAN_INDEPENDENT_LANES _Pragma("clang loop vectorize(assume_safety)")
#else
#define COTAN_INDEPENDENT_LANES _Pragma("GCC ivdep") _Pragma("GCC unroll 8")
#endif

HWY_BEFORE_NAMESPACE();
namespace cotan::cpu::HWY_NAMESPACE {
namespace {

using small_loops::Access;
using small_loops::Code;
using small_loops::Frame;
using small_loops::Handler;
using small_loops::Instruction;
using small_loops::Operation;
using small_loops::register_at;
using Instructions = std::span<const Instruction>;

static_assert(std::endian::native == std::endian::little);

// A block's rows lie too far apart for the hardware to foresee, and may all fall into one set of L1, which has 8 ways.
constexpr int64_t kStepsAhead = 4;

template <class T>
HWY_INLINE T same(T x) {
  return x;
}

/// The ops on one float that `lanes::Plain` has for integers.
template <class T>
struct Real {
  static T abs(T x) { return std::abs(x); }
  static T div(T a, T b) { return a / b; }
  static T rem(T a, T b) { return std::fmod(a, b); }
  static T pow(T a, T b) { return std::pow(a, b); }
  static T max(T a, T b) { return a > b || std::isnan(a) ? a : b; }
  static T min(T a, T b) { return a < b || std::isnan(a) ? a : b; }
  static int32_t equal(T a, T b) { return -(a == b); }
  static int32_t less(T a, T b) { return -(a < b); }
  static int32_t less_equal(T a, T b) { return -(a <= b); }
  static T select(int32_t condition, T a, T b) { return condition ? a : b; }
};

/// How a number passes between memory and its register.
template <class T>
struct AsItIs {
  using Stored = T;
  using Held = T;
  static Held held(Stored x) { return x; }
  static Stored stored(Held x) { return x; }
};

struct AsMask {
  using Stored = uint8_t;
  using Held = int32_t;
  static Held held(Stored x) { return -(x != 0); }
  static Stored stored(Held x) { return x & 1; }
};

/// One copy of a long function serves both widths.
template <auto f>
HWY_NOINLINE Floats on_doubles(Floats x) {
  return lanes::bits(f(lanes::as<double>(x)));
}
template <auto f>
HWY_NOINLINE Floats on_floats(Floats x) {
  return f(x);
}

template <class Result, class... Operands>
std::index_sequence_for<Operands...> places_of(Result (*)(Operands...));

template <int kCount>
struct Machine {
  template <class T>
  static void multiply_add(const Frame& frame, Instructions instructions) {
    char* const registers = frame.registers;
#pragma GCC unroll 2
    for (const Instruction& instruction : instructions) {
      // The loads set the pace, so the four places are fetched by one.
      auto word = std::bit_cast<uint64_t>(instruction);
      asm("" : "+r"(word));
      const auto place = [&](int field) {
        return register_at<T>(registers, static_cast<uint16_t>(word >> 16 * field));
      };
      const T *a = place(1), *b = place(2), *c = place(3);
      if constexpr (kCount == 1) {
        *place(0) = HWY_NATIVE_FMA ? std::fma(*a, *b, *c) : *a * *b + *c;
      } else {
        COTAN_UNROLL
        for (size_t i = 0; i < kCount; i += hn::MaxLanes(hn::ScalableTag<T>()))
          store(hn::MulAdd(load(a + i), load(b + i), load(c + i)), place(0) + i);
      }
    }
  }

  template <auto f, class Result, class... Operands>
  static HWY_INLINE void for_lanes(Result* to, const Operands*... from) {
    COTAN_INDEPENDENT_LANES
    for (int lane = 0; lane < kCount; ++lane) to[lane] = f(from[lane]...);
  }

  template <auto f, class Result, class... Operands, size_t... kWhich>
  static HWY_INLINE void apply(Result (*)(Operands...), std::index_sequence<kWhich...>, char* registers,
                               const Instruction& instruction) {
    for_lanes<f>(register_at<Result>(registers, instruction.result),
                 register_at<Operands>(registers, instruction.operands[kWhich])...);
  }

  /// `f` takes single numbers, and the compiler vectorises it where it can.
  template <auto f>
  static void each_lane(const Frame& frame, Instructions instructions) {
    char* const registers = frame.registers;
    for (const Instruction& instruction : instructions) apply<f>(f, decltype(places_of(f))(), registers, instruction);
  }

  /// With one lane, a vector takes the operands of several instructions.
  template <class T, Floats f(Floats)>
  static void each_vector(const Frame& frame, Instructions instructions) {
    constexpr hn::ScalableTag<T> kTag;
    constexpr size_t kEach = hn::MaxLanes(kTag);
    const auto operand = [&](size_t i) { return register_at<T>(frame.registers, instructions[i].operands[0]); };
    const auto result = [&](size_t i) { return register_at<T>(frame.registers, instructions[i].result); };
    if constexpr (kCount > 1) {
      for (size_t i = 0; i < instructions.size(); ++i)
        for (size_t lane = 0; lane < kCount; lane += kEach)
          store(lanes::as<T>(f(lanes::bits(load(operand(i) + lane)))), result(i) + lane);
    } else {
      for (size_t first = 0; first < instructions.size(); first += kEach) {
        const size_t count = std::min(kEach, instructions.size() - first);
        auto x = hn::Set(kTag, *operand(first));
        for (size_t i = 1; i < count; ++i)
          x = hn::IfThenElse(hn::FirstN(kTag, i), x, hn::Set(kTag, *operand(first + i)));
        const auto y = lanes::as<T>(f(lanes::bits(x)));
        T values[kEach];
        store(y, values);
        *result(first) = hn::GetLane(y);  // this one is spared a further trip through memory
        for (size_t i = 1; i < count; ++i) *result(first + i) = values[i];
      }
    }
  }

  static void powers_of_doubles(const Frame& frame, Instructions instructions) {
    for (const auto& [result, operands] : instructions) {
      const double *base = register_at<double>(frame.registers, operands[0]),
                   *exponent = register_at<double>(frame.registers, operands[1]);
      for (int lane = 0; lane < kCount; lane += kDoubleLanes)
        store(f64::pow(load(base + lane), load(exponent + lane)), register_at<double>(frame.registers, result) + lane);
    }
  }

  static HWY_INLINE int64_t trajectory_in(const Frame& frame, int lane) { return std::min(lane, frame.lanes - 1); }

  static void lane_numbers(const Frame& frame, Instructions instructions) {
    for (const Instruction& instruction : instructions)
      for (int lane = 0; lane < kCount; ++lane)
        register_at<int64_t>(frame.registers, instruction.result)[lane] = frame.first_lane + trajectory_in(frame, lane);
  }

  template <class T>
  static void constants(const Frame& frame, Instructions instructions) {
    for (const auto& [result, operands] : instructions) {
      T value;
      std::memcpy(&value, &frame.tables.constants[operands[2]], sizeof value);
      std::fill_n(register_at<T>(frame.registers, result), kCount, value);
    }
  }

  static void positions(const Frame& frame, Instructions instructions) {
    for (const auto& [result, operands] : instructions) {
      const auto& [length, wraps, op] = frame.tables.bounds[operands[2]];
      for (int lane = 0; lane < kCount; ++lane) {
        const int64_t index = register_at<int64_t>(frame.registers, operands[0])[lane];
        const int64_t position = index < 0 && wraps ? index + length : index;
        if (position < 0 || position >= length) [[unlikely]]
          fail(ErrorKind::InvalidArgument, "{}: {}", op, describe_bad_index(index, length));
        register_at<int64_t>(frame.registers, result)[lane] = position;
      }
    }
  }

  /// The first lane's.
  static HWY_INLINE char* address_of(const Frame& frame, const Access& access) {
    char* const row = frame.tensors[access.tensor] + access.offset + frame.step * access.per_step;
    if constexpr (kCount == 1) return row;
    char* const first = row + frame.first_lane * access.per_lane;
    const uintptr_t later = reinterpret_cast<uintptr_t>(first) + kStepsAhead * access.per_step;
    const int64_t apart = std::max<int64_t>(access.per_lane, kCacheLineBytes);
    for (int64_t offset = 0; offset < kCount * access.per_lane; offset += apart)
      __builtin_prefetch(reinterpret_cast<const char*>(later + offset));
    return first;
  }

  template <class Stored>
  static HWY_INLINE bool is_dense(const Frame& frame, const Access& access) {
    return kCount == 1 || (frame.lanes == kCount && access.per_lane == sizeof(Stored));
  }

  template <class Form>
  static void loads(const Frame& frame, Instructions instructions) {
    using Stored = typename Form::Stored;
    for (const auto& [result, operands] : instructions) {
      const Access& access = frame.tables.accesses[operands[2]];
      const auto* const from = reinterpret_cast<const Stored*>(address_of(frame, access));
      auto* const to = register_at<typename Form::Held>(frame.registers, result);
      if (is_dense<Stored>(frame, access)) {
        for_lanes<Form::held>(to, from);
        continue;
      }
      const int64_t stride = access.per_lane / static_cast<int64_t>(sizeof(Stored)), last = frame.lanes - 1;
#pragma GCC unroll 4
      for (int64_t lane = 0; lane <= last; ++lane) to[lane] = Form::held(from[lane * stride]);
      for (int64_t lane = last + 1; lane < kCount; ++lane) to[lane] = to[last];
    }
  }

  template <class Form>
  static void look_ups(const Frame& frame, Instructions instructions) {
    for (const auto& [result, operands] : instructions) {
      const Access& access = frame.tables.accesses[operands[2]];
      const char* const first = address_of(frame, access);
      for (int lane = 0; lane < kCount; ++lane) {
        const char* const entry = first + trajectory_in(frame, lane) * access.per_lane +
                                  register_at<int64_t>(frame.registers, operands[0])[lane] * access.per_entry;
        register_at<typename Form::Held>(frame.registers, result)[lane] =
            Form::held(*reinterpret_cast<const typename Form::Stored*>(entry));
      }
    }
  }

  /// What all trajectories share is left to the first.
  template <class Form>
  static void stores(const Frame& frame, Instructions instructions) {
    using Stored = typename Form::Stored;
    for (const auto& [result, operands] : instructions) {
      const Access& access = frame.tables.accesses[operands[2]];
      const auto* const from = register_at<typename Form::Held>(frame.registers, operands[0]);
      auto* const to = reinterpret_cast<Stored*>(address_of(frame, access));
      if (is_dense<Stored>(frame, access)) {
        for_lanes<Form::stored>(to, from);
        continue;
      }
      const int64_t stride = access.per_lane / static_cast<int64_t>(sizeof(Stored));
      const int64_t count = stride != 0 ? frame.lanes : frame.first_lane == 0;
#pragma GCC unroll 4
      for (int64_t lane = 0; lane < count; ++lane) to[lane * stride] = Form::stored(from[lane]);
    }
  }

  template <class T>
  static void add_up(const Frame& frame, Instructions instructions) {
    constexpr int kChains = 4;
    for (const auto& [result, operands] : instructions) {
      const Access& access = frame.tables.accesses[operands[2]];
      const T* const shares = register_at<T>(frame.registers, operands[0]);
      double sums[kChains] = {};
      COTAN_UNROLL
      for (int lane = 0; lane < kCount; ++lane) sums[lane % kChains] += lane < frame.lanes ? shares[lane] : 0;
      *reinterpret_cast<double*>(frame.sums + access.offset + frame.step * access.per_step) +=
          (sums[0] + sums[1]) + (sums[2] + sums[3]);
    }
  }

  template <class T, auto f32_function, auto f64_function>
  static Handler function() {
    if constexpr (std::is_same_v<T, float>)
      return each_vector<float, on_floats<f32_function>>;
    else
      return each_vector<double, on_doubles<f64_function>>;
  }

  template <class Ops>
  static Handler on_numbers(OpKind kind) {
    switch (kind) {
      case OpKind::Div: return each_lane<Ops::div>;
      case OpKind::Rem: return each_lane<Ops::rem>;
      case OpKind::Pow: return each_lane<Ops::pow>;
      case OpKind::Max: return each_lane<Ops::max>;
      case OpKind::Min: return each_lane<Ops::min>;
      case OpKind::Equal: return each_lane<Ops::equal>;
      case OpKind::Less: return each_lane<Ops::less>;
      case OpKind::LessEqual: return each_lane<Ops::less_equal>;
      case OpKind::Select: return each_lane<Ops::select>;
      default: return nullptr;
    }
  }

  template <std::floating_point T>
  static Handler compute(OpKind kind) {
    if constexpr (std::is_same_v<T, double> && kCount > 1)
      if (kind == OpKind::Pow) return powers_of_doubles;
    switch (kind) {
      case OpKind::Abs: return each_lane<Real<T>::abs>;
      case OpKind::Sqrt: return each_vector<T, lanes::sqrt<T>>;
      case OpKind::Floor: return each_vector<T, lanes::floor<T>>;
      case OpKind::Ceil: return each_vector<T, lanes::ceil<T>>;
      case OpKind::Round: return each_vector<T, lanes::round<T>>;
      case OpKind::Exp: return function<T, math::exp, f64::exp>();
      case OpKind::Expm1: return function<T, math::expm1, f64::expm1>();
      case OpKind::Log: return function<T, math::log, f64::log>();
      case OpKind::Log1p: return function<T, math::log1p, f64::log1p>();
      case OpKind::Sin: return function<T, math::sin, f64::sin>();
      case OpKind::Cos: return function<T, math::cos, f64::cos>();
      case OpKind::Tan: return function<T, math::tan, f64::tan>();
      case OpKind::Atan: return function<T, math::atan, f64::atan>();
      case OpKind::Tanh: return function<T, math::tanh, f64::tanh>();
      case OpKind::Sigmoid: return function<T, math::sigmoid, f64::sigmoid>();
      case OpKind::Erf: return function<T, math::erf, f64::erf>();
      default: return on_numbers<Real<T>>(kind);
    }
  }

  template <std::integral T>
  static Handler compute(OpKind kind) {
    using Ops = lanes::Plain<T>;
    switch (kind) {
      case OpKind::Add: return each_lane<Ops::add>;
      case OpKind::Sub: return each_lane<Ops::sub>;
      case OpKind::Mul: return each_lane<Ops::mul>;
      case OpKind::And: return each_lane<Ops::bit_and>;
      case OpKind::Or: return each_lane<Ops::bit_or>;
      case OpKind::Xor: return each_lane<Ops::bit_xor>;
      case OpKind::ShiftLeft: return each_lane<Ops::shift_left>;
      case OpKind::ShiftRight: return each_lane<Ops::shift_right>;
      default: return on_numbers<Ops>(kind);
    }
  }

  /// Calls `find` with a number of the type.
  template <class Find>
  static Handler for_type(DType dtype, const Find& find) {
    switch (dtype) {
      case DType::F32: return find(float{});
      case DType::F64: return find(double{});
      case DType::I32: return find(int32_t{});
      case DType::U32: return find(uint32_t{});
      case DType::I64: return find(int64_t{});
      default: return nullptr;
    }
  }

  /// These need only the size of what they move.
  template <class Form>
  static Handler move(Code code) {
    switch (code) {
      case Code::Copy: return each_lane<same<typename Form::Held>>;
      case Code::Constant: return constants<typename Form::Held>;
      case Code::Load: return loads<Form>;
      case Code::LookUp: return look_ups<Form>;
      case Code::Store: return stores<Form>;
      default: return nullptr;
    }
  }

  static Handler find(const Operation& operation) {
    const auto [code, kind, from, to] = operation;
    const bool is_wide = size_of(to) == sizeof(double);
    switch (code) {
      case Code::MultiplyAdd: return is_wide ? multiply_add<double> : multiply_add<float>;
      case Code::AddUp: return is_wide ? add_up<double> : add_up<float>;
      case Code::LaneNumber: return lane_numbers;
      case Code::Position: return positions;
      case Code::Compute:
        return for_type(from, [&]<class From>(From) {
          if (operation.kind != OpKind::Cast) return compute<From>(operation.kind);
          return for_type(operation.to, []<class To>(To) -> Handler { return each_lane<lanes::converted<From, To>>; });
        });
      default:
        if (from == DType::Bool || to == DType::Bool) return move<AsMask>(code);
        return is_wide ? move<AsItIs<uint64_t>>(code) : move<AsItIs<uint32_t>>(code);
    }
  }
};

Handler find_small_loop_handler(const Operation& operation, bool has_lanes) {
  return has_lanes ? Machine<small_loops::kBlockLanes>::find(operation) : Machine<1>::find(operation);
}

}  // namespace
}  // namespace cotan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cotan::cpu {

small_loops::Handler small_loops::find_handler(Isa isa, const Operation& operation, bool has_lanes) {
  return COTAN_DISPATCH(isa, find_small_loop_handler)(operation, has_lanes);
}

}  // namespace cotan::cpu
#endif
