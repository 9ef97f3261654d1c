// The functions that kernels call. WGSL leaves NaN, infinities and much of the accuracy to the driver, so these test
// bits and bring their own polynomials.
#include "backends/webgpu/prelude.h"

#include <cmath>

#include "ir/elements.h"
#include "ops/building.h"
#include "ops/reductions.h"

namespace cotan::webgpu {
namespace {

constexpr std::string_view kFaults = R"(
fn report(kind: u32, check: i32, index: I64) {
  if (atomicExchange(&fault[4], 1u) != 0u) { return; }
  atomicStore(&fault[0], kind);
  atomicStore(&fault[1], u32(check));
  atomicStore(&fault[2], low_i64(index));
  atomicStore(&fault[3], high_i64(index));
}
fn report_index(check: i32, index: I64) { report(1u, check, index); }
fn expect_narrow(fits: bool) { if (!fits) { report(2u, numbers.check, I64()); } }
// Once Mesa has ended one loop early, it ends every later one after a turn.
fn expect_whole_loops() {
  var turns = numbers.zero;
  while (turns < 2) { turns++; }
  if (turns < 2) { report(3u, numbers.check, I64()); }
}
)";

constexpr std::string_view kFloats = R"(
// A number that the compiler cannot see, and so cannot take for one that makes NaN vanish, as in x * 0.
fn opaque(bits: u32) -> f32 { return bitcast<f32>(bits | u32(numbers.zero)); }
fn size_bits(x: f32) -> u32 { return bitcast<u32>(x) & 0x7fffffffu; }
fn is_nan(x: f32) -> bool { return size_bits(x) > 0x7f800000u; }
fn is_finite(x: f32) -> bool { return size_bits(x) < 0x7f800000u; }
fn sign_bit(x: f32) -> u32 { return bitcast<u32>(x) & 0x80000000u; }
fn times_sign(y: f32, x: f32) -> f32 { return bitcast<f32>(bitcast<u32>(y) ^ sign_bit(x)); }
fn unless_nan(y: f32, x: f32) -> f32 { return select(y, x, is_nan(x)); }
fn significand(x: f32) -> u32 { return (size_bits(x) & 0x7fffffu) | 0x800000u; }

fn decode_f32(word: u32) -> f32 { return bitcast<f32>(word); }
fn encode_f32(x: f32) -> u32 { return bitcast<u32>(x); }
fn decode_bf16(word: u32) -> f32 { return bitcast<f32>(word << 16u); }
fn encode_bf16(x: f32) -> u32 {
  let bits = bitcast<u32>(x);
  return select((bits + 0x7fffu + ((bits >> 16u) & 1u)) >> 16u, 0x7fffu, is_nan(x));
}
fn decode_f16(word: u32) -> f32 {
  let size = word & 0x7fffu;
  let normal = (size << 13u) + select(0x38000000u, 0x70000000u, size >= 0x7c00u);
  let bits = select(bitcast<u32>(f32(size) * 0x1p-24f), normal, size >= 0x400u);
  return bitcast<f32>(bits | ((word & 0x8000u) << 16u));
}
fn encode_f16(x: f32) -> u32 {
  let size = size_bits(x);
  let normal = min((size - 0x38000000u + 0xfffu + ((size >> 13u) & 1u)) >> 13u, 0x7c00u);
  let bits = select(bitcast<u32>(abs(x) + 0.5) - 0x3f000000u, normal, size >= 0x38800000u);
  return select(bits, 0x7e00u, is_nan(x)) | (sign_bit(x) >> 16u);
}
fn round_f16(x: f32) -> f32 { return decode_f16(encode_f16(x)); }
fn round_bf16(x: f32) -> f32 { return decode_bf16(encode_bf16(x)); }
fn round_f32(x: f32) -> f32 { return x; }

fn add_f32(a: f32, b: f32) -> f32 { return a + b; }
fn sub_f32(a: f32, b: f32) -> f32 { return a - b; }
fn mul_f32(a: f32, b: f32) -> f32 { return a * b; }
// GPUs multiply by the reciprocal. A correction makes whole quotients whole, and scaling keeps the reciprocal normal.
fn div_f32(a: f32, b: f32) -> f32 {
  let scale = select(1.0, 0.25, abs(b) > 0x1p125f);
  let rough = (a * scale) / (b * scale);
  let better = rough + fma(-rough, b, a) / b;
  return select(rough, better, is_finite(better) && rough != 0.0);
}
fn rem_f32(a: f32, b: f32) -> f32 {
  if (!is_finite(a) || is_nan(b) || size_bits(b) < 0x800000u) { return opaque(0x7fc00000u); }
  if (size_bits(a) < size_bits(b)) { return a; }
  let exponent = i32(size_bits(b) >> 23u);
  var rest = significand(a) % significand(b);
  for (var places = i32(size_bits(a) >> 23u) - exponent; places > 0; places -= 8) {
    rest = (rest << u32(min(places, 8))) % significand(b);
  }
  return times_sign(f32(rest) * bitcast<f32>(exponent << 23u) * 0x1p-23f, a);
}
fn pow_f32(a: f32, b: f32) -> f32 {
  if (size_bits(b) == 0u || bitcast<u32>(a) == 0x3f800000u) { return 1.0; }
  if (is_nan(a) || is_nan(b)) { return opaque(0x7fc00000u); }
  let is_whole = floor(b) == b;
  if (is_whole && abs(b) <= 16.0) {
    var product = 1.0;
    var power = select(a, div_f32(1.0, a), b < 0.0);
    for (var bits = u32(abs(b)); bits != 0u; bits >>= 1u) {
      if ((bits & 1u) != 0u) { product *= power; }
      power *= power;
    }
    return product;
  }
  if (a < 0.0 && !is_whole && is_finite(a)) { return opaque(0x7fc00000u); }
  let size = select(exp(b * log_f32(abs(a))), 1.0, a == -1.0);
  return select(size, times_sign(size, a), is_whole && floor(b * 0.5) != b * 0.5);
}
fn max_f32(a: f32, b: f32) -> f32 { return unless_nan(unless_nan(max(a, b), b), a); }
fn min_f32(a: f32, b: f32) -> f32 { return unless_nan(unless_nan(min(a, b), b), a); }
fn is_ordered(a: f32, b: f32) -> bool { return max(size_bits(a), size_bits(b)) <= 0x7f800000u; }
fn equal_f32(a: f32, b: f32) -> bool { return (a == b) & is_ordered(a, b); }
fn less_f32(a: f32, b: f32) -> bool { return (a < b) & is_ordered(a, b); }
fn less_equal_f32(a: f32, b: f32) -> bool { return (a <= b) & is_ordered(a, b); }
fn is_above_f32(a: f32, b: f32) -> bool { return !is_nan(b) & (is_nan(a) | (a > b)); }
fn is_below_f32(a: f32, b: f32) -> bool { return !is_nan(b) & (is_nan(a) | (a < b)); }

fn neg_f32(x: f32) -> f32 { return times_sign(x, -1.0); }
fn abs_f32(x: f32) -> f32 { return abs(x); }
fn sign_f32(x: f32) -> f32 { return unless_nan(sign(x), x); }
fn floor_f32(x: f32) -> f32 { return floor(x); }
fn ceil_f32(x: f32) -> f32 { return ceil(x); }
fn nearest_f32(x: f32) -> f32 { return round(x); }
fn sqrt_f32(x: f32) -> f32 { return sqrt(x); }
fn rsqrt_f32(x: f32) -> f32 { return inverseSqrt(x); }
fn relu_f32(x: f32) -> f32 { return unless_nan(max(x, 0.0), x); }
fn relu_backward_f32(x: f32, dy: f32) -> f32 { return select(0.0, dy, (x > 0.0) | is_nan(x)); }

fn exp_f32(x: f32) -> f32 { return unless_nan(exp(x), x); }
fn expm1_f32(x: f32) -> f32 {
  let tail = 1.0 / 24 + x * (1.0 / 120 + x * (1.0 / 720 + x * (1.0 / 5040)));
  return unless_nan(select(exp(x) - 1.0, x + x * x * (0.5 + x * (1.0 / 6 + x * tail)), abs(x) < 0.35), x);
}
fn small_log1p(x: f32) -> f32 {
  let s = x / (2.0 + x);
  let z = s * s;
  return x - s * (x - z * (2.0 / 3 + z * (2.0 / 5 + z * (2.0 / 7 + z * (2.0 / 9)))));
}
fn log_f32(x: f32) -> f32 { return unless_nan(select(log(x), small_log1p(x - 1.0), abs(x - 1.0) < 0.3), x); }
fn log1p_f32(x: f32) -> f32 { return unless_nan(select(log(1.0 + x), small_log1p(x), abs(x) < 0.3), x); }
fn tanh_f32(x: f32) -> f32 {
  let grown = expm1_f32(2.0 * abs(x));
  return unless_nan(times_sign(select(1.0, min(grown / (grown + 2.0), 1.0), abs(x) < 9.1), x), x);
}
fn sigmoid_f32(x: f32) -> f32 {
  let small = exp(-abs(x));
  return unless_nan(select(1.0, small, x < 0.0) / (1.0 + small), x);
}
fn erf_f32(x: f32) -> f32 {
  let z = x * x;
  let near = abs(x) * (1.12837911 + z * (-0.37612626 + z * (0.112835854 + z * (-0.026853811 +
      z * (0.00518832775 + z * (-0.000801019254 + z * 7.85385782e-05))))));
  let t = 1.0 / (1.0 + 0.424264069 * abs(x));
  let tail = exp(-z) * t * (0.119632006 + t * (0.120712146 + t * (0.100175858 + t * (0.127692088 +
      t * (-0.0520346835 + t * (0.204557568 + t * (-0.156158939 + t * 0.03542386)))))));
  return unless_nan(times_sign(select(1.0 - 2.0 * tail, near, abs(x) < 1.0), x), x);
}
fn atan_f32(x: f32) -> f32 {
  let r = select(abs(x), 1.0 / abs(x), abs(x) > 1.0);
  let z = r * r;
  let angle = r * (1.0 + z * (-0.333331674 + z * (0.199941367 + z * (-0.142142057 + z * (0.106789291 +
      z * (-0.07580553 + z * (0.0435532406 + z * (-0.016580997 + z * 0.00297454325))))))));
  return unless_nan(times_sign(select(angle, 1.57079633 - angle, abs(x) > 1.0), x), x);
}

// The fraction of |x| / 2 pi in 32 bits, for |x| from 1/2 on. Integers make it right however large x is.
fn turn_of(x: f32) -> u32 {
  var digits = array(0u, 0x28be60dbu, 0x9391054au, 0x7f09d5f4u, 0x7d4d3770u, 0x36d8a566u, 0x4f10e410u);  // 1 / 2 pi
  let skipped = (size_bits(x) >> 23u) - 118u;
  let word = skipped / 32u;
  let pair = (vec2(digits[word], digits[word + 1u]) << vec2(skipped % 32u)) |
      ((vec2(digits[word + 1u], digits[word + 2u]) >> vec2(1u)) >> vec2(31u - skipped % 32u));
  return significand(x) * pair.x + u32(f32(significand(x)) * f32(pair.y) * 0x1p-32f);
}
// sin(|x| + quarters pi / 2)
fn shifted_sine(x: f32, quarters: u32) -> f32 {
  if (!is_finite(x)) { return opaque(0x7fc00000u); }
  var r = abs(x);
  var quadrant = quarters;
  if (r > 0.785) {
    let turn = turn_of(x);
    quadrant += (turn + 0x20000000u) >> 30u;
    r = f32(i32(turn << 2u)) * (1.57079633 * 0x1p-32);
  }
  let z = r * r;
  let sine = r + r * z * (-0.166666538 + z * (0.00833212864 + z * -0.000195104469));
  let cosine = 1.0 + z * (-0.5 + z * (0.0416666195 + z * (-0.00138866727 + z * 2.4381754e-05)));
  return select(sine, cosine, (quadrant & 1u) != 0u) * select(1.0, -1.0, (quadrant & 2u) != 0u);
}
fn sin_f32(x: f32) -> f32 { return times_sign(shifted_sine(x, 0u), x); }
fn cos_f32(x: f32) -> f32 { return shifted_sine(x, 1u); }
fn tan_f32(x: f32) -> f32 { return sin_f32(x) / cos_f32(x); }
)";

constexpr std::string_view kBool = R"(
fn decode_bool(word: u32) -> bool { return (word & 255u) != 0u; }
fn encode_bool(x: bool) -> u32 { return u32(x); }
// NVIDIA's driver mixes up the bools of an array in workgroup memory.
var<workgroup> exchange_bool: array<u32, 256>;
fn post_bool(at: i32, x: bool) { exchange_bool[at] = u32(x); }
fn posted_bool(at: i32) -> bool { return exchange_bool[at] != 0u; }
fn not_bool(x: bool) -> bool { return !x; }
fn xor_bool(a: bool, b: bool) -> bool { return a != b; }
fn less_bool(a: bool, b: bool) -> bool { return !a & b; }
fn less_equal_bool(a: bool, b: bool) -> bool { return !a | b; }
)";

constexpr std::string_view kWide = R"(
alias I64 = i64;
alias U64 = u64;
// Mesa 22 gets the order of a constant and a widened integer wrong, if it can see that the integer was widened.
fn widened(x: i64) -> i64 { return x + i64(numbers.zero); }
fn join_u64(low: u32, high: u32) -> u64 { return (u64(high) << 32u) | u64(low); }
fn join_i64(low: u32, high: u32) -> i64 { return i64(join_u64(low, high)); }
fn literal_u64(low: u32, high: u32) -> u64 { return join_u64(low, high); }
fn literal_i64(low: u32, high: u32) -> i64 { return join_i64(low, high); }
fn low_u64(x: u64) -> u32 { return u32(x); }
fn high_u64(x: u64) -> u32 { return u32(x >> 32u); }
fn low_i64(x: i64) -> u32 { return low_u64(u64(x)); }
fn high_i64(x: i64) -> u32 { return high_u64(u64(x)); }
fn signed_u64(x: u64) -> i64 { return i64(x); }
)";

// Memory still has all 64 bits. Whatever could make a value that 32 do not hold checks for that.
constexpr std::string_view kNarrowed = R"(
alias I64 = i32;
alias U64 = u32;
fn widened(x: i32) -> i32 { return x; }
fn low_i64(x: i32) -> u32 { return u32(x); }
fn high_i64(x: i32) -> u32 { return u32(x >> 31u); }
fn literal_i64(low: u32, high: u32) -> i32 {
  return select(i32(0x7fffffffu + (high >> 31u)), i32(low), high_i64(i32(low)) == high);
}
fn join_i64(low: u32, high: u32) -> i32 {
  expect_narrow(high_i64(i32(low)) == high);
  return literal_i64(low, high);
}
fn signed_u64(x: u32) -> i32 { return join_i64(x, 0u); }
fn truncate_i64(x: f32) -> i32 {
  expect_narrow(is_nan(x) || (x >= -0x1p31f && x < 0x1p31f));
  return truncate_i32(x);
}
fn add_i64(a: i32, b: i32) -> i32 {
  expect_narrow(((a ^ (a + b)) & (b ^ (a + b))) >= 0);
  return a + b;
}
fn sub_i64(a: i32, b: i32) -> i32 {
  expect_narrow(((a ^ b) & (a ^ (a - b))) >= 0);
  return a - b;
}
fn mul_i64(a: i32, b: i32) -> i32 {
  expect_narrow(abs(f32(a) * f32(b) - f32(a * b)) < 0x1p30f);
  return a * b;
}
fn div_i64(a: i32, b: i32) -> i32 {
  if (b == -1) { return neg_i64(a); }
  return div_i32(a, b);
}
fn shift_left_i64(a: i32, b: i32) -> i32 {
  expect_narrow(u32(b) >= 64u || shift_right_i32(shift_left_i32(a, b), b) == a);
  return shift_left_i32(a, b);
}
fn shift_right_i64(a: i32, b: i32) -> i32 { return shift_right_i32(a, b); }
)";

// Further marks: $U is the unsigned $T, $S the bits that $T has to spare, and $B those that it has in use.
// Drivers differ on dividing negative numbers, so that is never asked of them.
constexpr std::string_view kIntegers = R"(
fn round_$(x: $T) -> $T { return (x << $Su) >> $Su; }
fn decode_$(word: u32) -> $T { return round_$($T(word)); }
fn encode_$(x: $T) -> u32 { return (u32(x) << $Su) >> $Su; }
fn truncate_$(x: f32) -> $T {
  if (is_nan(x)) { return $T(); }
  return select(select($T(x), $LOWEST, x <= f32($LOWEST)), $HIGHEST, x >= f32($HIGHEST));
}
fn is_negative_$(x: $T) -> bool { return x < $T(); }
fn size_$(x: $T) -> $U { return $U(select(x, $T() - x, is_negative_$(x))); }
fn with_sign_$(size: $U, negates: bool) -> $T { return round_$(select($T(size), $T() - $T(size), negates)); }
fn add_$(a: $T, b: $T) -> $T { return round_$(a + b); }
fn sub_$(a: $T, b: $T) -> $T { return round_$(a - b); }
fn mul_$(a: $T, b: $T) -> $T { return round_$(a * b); }
fn div_$(a: $T, b: $T) -> $T {
  if (b == $T()) { return b; }
  return with_sign_$(size_$(a) / size_$(b), is_negative_$(a) != is_negative_$(b));
}
fn rem_$(a: $T, b: $T) -> $T {
  if (b == $T()) { return b; }
  return with_sign_$(size_$(a) % size_$(b), is_negative_$(a));
}
fn pow_$(a: $T, b: $T) -> $T {
  if (is_negative_$(b) && size_$(a) != $U(1)) { return $T(); }
  var product = $T(1);
  var power = a;
  for (var bits = size_$(b); bits != $U(); bits >>= 1u) {
    if ((bits & $U(1)) != $U()) { product = mul_$(product, power); }
    if (bits != $U(1)) { power = mul_$(power, power); }
  }
  return product;
}
fn neg_$(x: $T) -> $T { return sub_$($T(), x); }
fn abs_$(x: $T) -> $T { return select(x, neg_$(x), is_negative_$(x)); }
fn sign_$(x: $T) -> $T { return with_sign_$(min(size_$(x), $U(1)), is_negative_$(x)); }
fn not_$(x: $T) -> $T { return round_$(~x); }
fn xor_$(a: $T, b: $T) -> $T { return a ^ b; }
fn shift_left_$(a: $T, b: $T) -> $T { return select($T(), round_$(a << u32(b)), $U(b) < $U($B)); }
fn shift_right_$(a: $T, b: $T) -> $T { return select((a >> ($Bu - 1u)) >> 1u, a >> u32(b), $U(b) < $U($B)); }
fn relu_$(x: $T) -> $T { return max(x, $T()); }
fn relu_backward_$(x: $T, dy: $T) -> $T { return select($T(), dy, x > $T()); }
)";

constexpr std::string_view kAnyType = R"(
fn and_$(a: $T, b: $T) -> $T { return a & b; }
fn or_$(a: $T, b: $T) -> $T { return a | b; }
fn equal_$(a: $T, b: $T) -> bool { return a == b; }
fn less_$(a: $T, b: $T) -> bool { return a < b; }
fn less_equal_$(a: $T, b: $T) -> bool { return a <= b; }
fn is_above_$(a: $T, b: $T) -> bool { return less_$(b, a); }
fn is_below_$(a: $T, b: $T) -> bool { return less_$(a, b); }
fn max_$(a: $T, b: $T) -> $T { return select(a, b, less_$(a, b)); }
fn min_$(a: $T, b: $T) -> $T { return select(b, a, less_$(a, b)); }
var<workgroup> exchange_$: array<$T, 256>;
fn post_$(at: i32, x: $T) { exchange_$[at] = x; }
fn posted_$(at: i32) -> $T { return exchange_$[at]; }
)";

// Gives each of `count` threads, which are `step` apart, the values of all of them combined. It takes two rounds, since
// a barrier costs more than a few reads.
constexpr std::string_view kCombine = R"(
fn combine_$OP_$(x: $T, thread: i32, count: i32, step: i32) -> $T {
  let place = thread / step % count;
  let first = thread - place * step;
  let leaders = min(count, 8);
  workgroupBarrier();
  post_$(thread, x);
  workgroupBarrier();
  if (count > leaders) {
    if (place < leaders) {
      var part = x;
      for (var at = leaders; at < count; at += leaders) { part = $OP_$(part, posted_$(thread + at * step)); }
      post_$(thread, part);
    }
    workgroupBarrier();
  }
  var total = posted_$(first);
  for (var at = 1; at < leaders; at++) { total = $OP_$(total, posted_$(first + at * step)); }
  return total;
}
)";

std::string integer_functions(DType dtype) {
  const int bits = static_cast<int>(size_of(dtype)) * 8;
  std::string text = replaced(kIntegers, "$U", bits == 64 ? "U64" : "u32");
  text = replaced(replaced(text, "$S", std::to_string(std::max(32 - bits, 0))), "$B", std::to_string(bits));
  text = replaced(text, "$LOWEST", literal(dtype, reduction_identity(OpKind::ReduceMax, dtype)));
  return replaced(text, "$HIGHEST", literal(dtype, reduction_identity(OpKind::ReduceMin, dtype)));
}

/// The first definition of a name counts, so the more special ones come first.
Definitions make_prelude(bool has_int64) {
  Definitions all;
  for (const std::string_view text : {kFaults, kFloats, kBool, has_int64 ? kWide : kNarrowed})
    parse_definitions(text, all);
  for (int index = 0; index <= static_cast<int>(DType::U64); ++index) {
    const auto dtype = static_cast<DType>(index);
    if (is_float(dtype) && dtype != DType::F32) continue;
    std::string text = (is_integer(dtype) ? integer_functions(dtype) : "") + std::string(kAnyType);
    for (const char* op : {"add", "mul", "max", "min"}) text += replaced(kCombine, "$OP", op);
    parse_definitions(for_type(text, dtype), all);
  }
  return all;
}

}  // namespace

void parse_definitions(std::string_view text, Definitions& definitions) {
  std::string ignored, *current = &ignored;
  for (size_t start = 0, end = 0; start < text.size(); start = end + 1) {
    end = std::min(text.find('\n', start), text.size());
    std::string_view line = text.substr(start, end - start);
    line = line.substr(0, line.find("//"));
    if (line.empty()) continue;
    if (line[0] != ' ' && line[0] != '}') {
      const size_t name = line.find(' ') + 1;
      const auto [place, is_new] = definitions.emplace(line.substr(name, line.find_first_of(" (:", name) - name), "");
      current = is_new ? &place->second : &ignored;
    }
    current->append(line).push_back('\n');
  }
}

std::string replaced(std::string_view text, std::string_view mark, std::string_view value) {
  std::string result;
  for (size_t found = 0; (found = text.find(mark)) != std::string_view::npos; text.remove_prefix(found + mark.size()))
    result.append(text.substr(0, found)).append(value);
  return result.append(text);
}

std::string numbered(std::string_view text, int64_t count) {
  std::string all;
  for (int64_t number = 0; number < count; ++number) all += replaced(text, "#", std::to_string(number));
  return all;
}

std::string for_type(std::string_view text, DType dtype) {
  return replaced(replaced(replaced(text, "$T", held_type(dtype)), "$D", to_string(dtype)), "$",
                  to_string(accumulator_type(dtype)));
}

std::string held_type(DType dtype) {
  if (!is_integer(dtype)) return dtype == DType::Bool ? "bool" : "f32";
  if (size_of(dtype) == 8) return dtype == DType::I64 ? "I64" : "U64";
  return is_signed_integer(dtype) ? "i32" : "u32";
}

std::string lanes_type(DType dtype, int lanes) {
  return lanes == 1 ? fmt::format("array<{}, 1>", held_type(dtype)) : fmt::format("vec{}<{}>", lanes, held_type(dtype));
}

std::string literal(DType dtype, Scalar value) {
  const Scalar exact = element(Tensor::full({}, value, dtype), 0);
  if (is_float(dtype)) {
    const auto number = exact.as<float>();
    return std::isnormal(number) ? fmt::format("f32({:.8e}f)", number)
                                 : fmt::format("opaque({:#x}u)", std::bit_cast<uint32_t>(number));
  }
  if (dtype == DType::Bool) return exact.as<bool>() ? "true" : "false";
  if (size_of(dtype) < 8) return fmt::format("{}({})", held_type(dtype), exact.as<int64_t>());
  const auto bits = exact.as<uint64_t>();
  return fmt::format("literal_{}({}u, {}u)", dtype, bits & UINT32_MAX, bits >> 32);
}

const Definitions& prelude(bool has_int64) {
  if (has_int64) {
    static const auto& wide = *new Definitions(make_prelude(true));
    return wide;
  }
  static const auto& narrowed = *new Definitions(make_prelude(false));
  return narrowed;
}

}  // namespace cotan::webgpu
