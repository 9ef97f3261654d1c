// The CUDA C++ that comes before every kernel. It includes no header, since a machine with NVRTC may have none.
#include "backends/cuda/dialect.h"

namespace cotan::cuda {

std::string_view prelude() {
  return R"cuda(
#define KERNEL_NAME cotan_kernel
#define KERNEL(...) extern "C" __global__ void __launch_bounds__(__VA_ARGS__) KERNEL_NAME
#define INLINE __device__ __forceinline__

using i8 = signed char;   using i16 = short;          using i32 = int;      using i64 = long long;
using u8 = unsigned char; using u16 = unsigned short; using u32 = unsigned; using u64 = unsigned long long;
using f32 = float;        using f64 = double;

// These exist only in memory. Registers hold them as f32 and bool.
struct f16 { u16 bits; };
struct bf16 { u16 bits; };
struct truth { u8 byte; };

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;
template <class T> constexpr bool is_half = is_same<T, f16> || is_same<T, bf16>;
template <class T> constexpr bool is_float = is_same<T, f32> || is_same<T, f64>;
template <class T> constexpr bool is_signed = T(-1) < T(0);

INLINE f32 infinity() { return __int_as_float(0x7f800000); }
INLINE f32 not_a_number() { return __int_as_float(0x7fc00000); }

// A kernel that calls this may start while those that it depends on still run, and until then must touch no memory
// that any step writes. It then lets the next ones start in the same way.
INLINE void await_earlier() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Between memory and registers.

template <class T> INLINE T held(T x) { return x; }
INLINE bool held(truth x) { return x.byte != 0; }
INLINE f32 held(bf16 x) { return __uint_as_float(u32(x.bits) << 16); }
INLINE f32 held(f16 x) { f32 y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits)); return y; }
template <class T> using Held = decltype(held(T()));

template <class T> INLINE void put(T& to, T x) { to = x; }
INLINE void put(truth& to, bool x) { to.byte = x; }
INLINE void put(f16& to, f32 x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(to.bits) : "f"(x)); }
INLINE void put(bf16& to, f32 x) {
#if __CUDA_ARCH__ >= 800
  u32 pair;  // the paired form runs several times as fast as the single one
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(x), "f"(0.f));
  to.bits = pair >> 16;
#else
  const u32 bits = __float_as_uint(x);
  to.bits = x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
}
// Rounds two into one word.
template <class T> INLINE u32 pack(f32 low, f32 high) {
#if __CUDA_ARCH__ >= 800
  u32 pair;
  if constexpr (is_same<T, bf16>) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
#else
  T first, second;
  put(first, low), put(second, high);
  return first.bits | u32(second.bits) << 16;
#endif
}
// For a value that is already rounded.
template <class T> INLINE void put_exact(T& to, Held<T> x) {
  if constexpr (is_same<T, bf16>) to.bits = __float_as_uint(x) >> 16; else put(to, x);
}

template <class T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vector { T lanes[N]; };
template <int Bytes> struct Words { using type = Vector<u32, Bytes / 4>; };
template <> struct Words<2> { using type = u16; };
template <> struct Words<1> { using type = u8; };
// Moving whole words keeps the compiler from splitting a load or store by lane.
template <class T, int N> union Packed { typename Words<sizeof(T) * N>::type words; T lanes[N]; };

template <class T, int N> INLINE void load_lanes(Held<T> (&to)[N], const T* from) {
  Packed<T, N> packed;
  packed.words = *reinterpret_cast<const decltype(packed.words)*>(from);
#pragma unroll
  for (int lane = 0; lane < N; ++lane) {
    if constexpr (is_same<T, bf16> && N > 1) {  // one instruction for each, where the compiler would find three for two
      const u32 pair = packed.words.lanes[lane / 2];
      to[lane] = __uint_as_float(lane % 2 ? pair & 0xffff0000 : pair << 16);
    } else {
      to[lane] = held(packed.lanes[lane]);
    }
  }
}
template <class T, int N> INLINE void store_lanes(const Held<T> (&from)[N], T* to) {
  Packed<T, N> packed;
#pragma unroll
  for (int lane = 0; lane < N; ++lane) put_exact(packed.lanes[lane], from[lane]);
  *reinterpret_cast<decltype(packed.words)*>(to) = packed.words;
}
// For values that need not be rounded yet.
template <class T, int N> INLINE void store_rounded(const Held<T> (&from)[N], T* to) {
  if constexpr (!is_half<T>) {
    store_lanes(from, to);
  } else if constexpr (N == 1) {
    put(*to, from[0]);
  } else {
    Vector<u32, N / 2> pairs;
#pragma unroll
    for (int pair = 0; pair < N / 2; ++pair) pairs.lanes[pair] = pack<T>(from[2 * pair], from[2 * pair + 1]);
    *reinterpret_cast<decltype(pairs)*>(to) = pairs;
  }
}

// The elementwise ops that the maths library lacks, as the op table defines them.

template <class To, class From> INLINE Held<To> op_cast(From x) {
  if constexpr (is_same<To, truth>) {
    return x != 0;
  } else if constexpr (is_half<To>) {
    f32 near = x;
    if constexpr (!is_same<From, f32> && sizeof(From) >= 4) {  // rounding to odd makes the second rounding exact
      near = __double2float_rz(x);
      if (f64(near) != f64(x)) near = __uint_as_float(__float_as_uint(near) | 1);
    }
    To rounded;
    put(rounded, near);
    return held(rounded);
  } else if constexpr (is_float<From> && !is_float<To>) {
    constexpr To highest = ~0ull >> (64 - 8 * sizeof(To) + is_signed<To>), lowest = is_signed<To> ? ~highest : 0;
    return x != x ? To(0) : x >= From(highest) ? highest : x <= From(lowest) ? lowest : To(x);
  } else {
    return To(x);
  }
}

// Integers wrap, which C++ promises only of unsigned ones.
template <class T> INLINE auto wrapping(T x) {
  if constexpr (is_float<T>) return x; else if constexpr (sizeof(T) == 8) return u64(x); else return u32(x);
}
template <class T> INLINE T op_add(T a, T b) { return T(wrapping(a) + wrapping(b)); }
template <class T> INLINE T op_sub(T a, T b) { return T(wrapping(a) - wrapping(b)); }
template <class T> INLINE T op_mul(T a, T b) { return T(wrapping(a) * wrapping(b)); }
template <class T> INLINE T op_neg(T x) { return T(-wrapping(x)); }
template <class T> INLINE T op_abs(T x) { return x > 0 ? x : op_neg(x); }
template <class T> INLINE T op_sign(T x) { return x != x ? x : T((x > 0) - (T(0) > x)); }
template <class T> INLINE bool is_minus_one(T x) { return is_signed<T> && x == T(-1); }
template <class T> INLINE T op_div(T a, T b) {
  if constexpr (is_float<T>) return a / b; else return b == 0 ? T(0) : is_minus_one(b) ? op_neg(a) : T(a / b);
}
template <class T> INLINE T op_rem(T a, T b) { return b == 0 || is_minus_one(b) ? 0 : a % b; }
template <class T> INLINE T op_pow(T base, T exponent) {
  if (T(0) > exponent && base != 1 && !is_minus_one(base)) return 0;
  T result = 1;
  for (u64 bits = exponent; bits != 0; bits >>= 1, base = op_mul(base, base))
    if (bits & 1) result = op_mul(result, base);
  return result;
}
template <class T> INLINE T op_max(T a, T b) { return a > b || a != a ? a : b; }
template <class T> INLINE T op_min(T a, T b) { return a < b || a != a ? a : b; }
#if __CUDA_ARCH__ >= 800
INLINE f32 op_max(f32 a, f32 b) { asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }
#endif
template <class T> INLINE T op_not(T x) { if constexpr (is_same<T, bool>) return !x; else return ~x; }
template <class T> INLINE T op_and(T a, T b) { return a & b; }
template <class T> INLINE T op_or(T a, T b) { return a | b; }
template <class T> INLINE T op_xor(T a, T b) { return a ^ b; }
template <class T> INLINE T op_shift_left(T a, T b) { return u64(b) < 8 * sizeof(T) ? T(wrapping(a) << b) : T(0); }
template <class T> INLINE T op_shift_right(T a, T b) { return u64(b) < 8 * sizeof(T) ? T(a >> b) : T(-(T(0) > a)); }
template <class T> INLINE bool op_equal(T a, T b) { return a == b; }
template <class T> INLINE bool op_less(T a, T b) { return a < b; }
template <class T> INLINE bool op_less_equal(T a, T b) { return a <= b; }
template <class T> INLINE T op_select(bool condition, T a, T b) { return condition ? a : b; }
template <class T> INLINE T op_relu(T x) { return x <= 0 ? 0 : x; }
template <class T> INLINE T op_relu_backward(T x, T dy) { return x <= 0 ? 0 : dy; }
INLINE f64 op_sigmoid(f64 x) { const f64 small = exp(-fabs(x)); return (x < 0 ? small : 1) / (1 + small); }
INLINE f32 op_sigmoid(f32 x) { const f32 small = expf(-fabsf(x)); return __fdividef(x < 0 ? small : 1, 1 + small); }
// After a product in `T`. For 16 bits, this one's error of about 1e-6 is nothing, and it takes a quarter of the time.
template <class T> INLINE f32 sigmoid_after(f32 x) {
  if constexpr (!is_half<T>) return op_sigmoid(x);
  f32 y = x * -1.44269504f;
  asm("ex2.approx.ftz.f32 %0, %0; add.f32 %0, %0, 1.0; rcp.approx.ftz.f32 %0, %0;" : "+f"(y));
  return y;
}

// GELU and its gradient for 16-bit results, the only activation that is not spelled out. The normal distribution is
// formula 26.2.17 of Abramowitz and Stegun, good to 1e-7, which takes half the instructions of erff.
INLINE f32 normal_density(f32 x) {
  f32 power = fmaf(x * x, -0.72134752f, -1.32574806f);
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(power));
  return power;
}
INLINE f32 normal_distribution(f32 x) {
  f32 t = fmaf(fabsf(x), 0.2316419f, 1);
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(t));
  const f32 sum = fmaf(fmaf(fmaf(fmaf(1.330274429f, t, -1.821255978f), t, 1.781477937f), t, -0.356563782f), t, 0.31938153f);
  const f32 tail = normal_density(x) * t * sum;
  return x < 0 ? tail : 1 - tail;
}
INLINE f32 op_activation(f32 x) { return x * normal_distribution(x); }
INLINE f32 op_activation_backward(f32 x, f32 dy) { return dy * fmaf(x, normal_density(x), normal_distribution(x)); }

// The order of sorting and of the arg-reductions, in which NaN comes first.
template <class T> INLINE bool is_above(T a, T b) { return a > b || (a != a && b == b); }
template <class T> INLINE bool is_below(T a, T b) { return a < b || (a != a && b == b); }

// Reductions among the threads of a block, all of which must take part.

template <class T> INLINE T from_partner(T x, int distance) {
  if constexpr (sizeof(T) < 4) return T(__shfl_xor_sync(~0u, int(x), distance));
  else return __shfl_xor_sync(~0u, x, distance);
}
template <int Words> INLINE void* shared_words() { __shared__ u64 words[Words]; return words; }

template <int TeamSize, class T, class Combine> INLINE void combine_members(T& x, Combine combine) {
#pragma unroll
  for (int distance = 1; distance < TeamSize && distance < 32; distance *= 2) x = combine(x, from_partner(x, distance));
  if constexpr (TeamSize > 32) {
    constexpr int warps = TeamSize / 32;
    T* by_warp = static_cast<T*>(shared_words<32>());
    __syncthreads();
    if (threadIdx.x % 32 == 0) by_warp[threadIdx.x / 32] = x;
    __syncthreads();
    x = by_warp[threadIdx.x / TeamSize * warps + threadIdx.x % warps];
    combine_members<warps>(x, combine);
  }
}

template <int TeamSize, int Teams, class T, int N, class Combine>
INLINE void combine_teams(T (&x)[N], Combine combine) {
#pragma unroll
  for (int distance = TeamSize; distance < 32; distance *= 2) {
#pragma unroll
    for (int lane = 0; lane < N; ++lane) x[lane] = combine(x[lane], from_partner(x[lane], distance));
  }
  constexpr int threads = TeamSize * Teams, span = TeamSize < 32 ? 32 : TeamSize;
  if constexpr (threads > span) {
    T* all = static_cast<T*>(shared_words<threads * N / (sizeof(T) == 8 ? 1 : 2)>());
    __syncthreads();
#pragma unroll
    for (int lane = 0; lane < N; ++lane) all[lane * threads + threadIdx.x] = x[lane];
    __syncthreads();
    if (threadIdx.x >= TeamSize) return;
    for (int other = span; other < threads; other += span) {
#pragma unroll
      for (int lane = 0; lane < N; ++lane) x[lane] = combine(x[lane], all[lane * threads + other + threadIdx.x]);
    }
  }
}

// Whether this block is the last of `count` to call this. If so it sees what the others wrote before, and the counter
// is 0 again.
INLINE bool is_last_to_arrive(u32* counter, u32 count) {
  __syncthreads();
  bool is_last = false;
  if (threadIdx.x == 0) {
    u32 before;
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;" : "=r"(before) : "l"(counter), "r"(count - 1) : "memory");
    is_last = before == count - 1;
  }
  return __syncthreads_or(is_last);
}

struct Fault { i32 is_set, check; i64 index; };
INLINE void report(Fault* fault, i64 check, i64 index) {
  if (atomicExch(&fault->is_set, 1) == 0) fault->check = check, fault->index = index;
}

INLINE i64 thread_in_grid() { return i64(blockIdx.x) * blockDim.x + threadIdx.x; }
)cuda";
}

}  // namespace cotan::cuda
