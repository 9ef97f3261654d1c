// Importers for Pack, Unpack and DequantizePacked.
#include <cmath>
#include <numeric>

#include "formats/onnx/import/call.h"
#include "formats/onnx/import/narrow_values.h"
#include "ops/family.h"
#include "ops/quantized.h"

namespace cotan::onnx {
namespace {

// Pack and Unpack. Codes are the digits of a group's number, and the numbers' bits run on through the words of a row.

int64_t count_parts(int64_t length, int64_t part) { return length / part + (length % part != 0); }

struct Grouping {
  int64_t radix = 0;
  Ints places;  ///< What each digit of a group is worth.
  int bits = 0;

  int64_t digits() const { return std::ssize(places); }
  DType dtype() const { return bits < 31 ? DType::I32 : DType::I64; }
  int64_t words_for(int64_t codes, int word_bits) const {
    return count_parts(count_parts(codes, digits()) * bits, word_bits);
  }
};

Grouping grouping_of(const Call& op) {
  op.check(op.has("bits") ? !op.has("radix") && !op.has("group_size") : op.has("radix"),
           "it takes either \"bits\", or \"radix\" and \"group_size\"");
  const int64_t bits = op.integer("bits", 1), digits = op.has("bits") ? 1 : op.integer("group_size");
  op.check(bits >= 1 && bits <= 8, "bits is {}, but must be from 1 to 8", bits);
  Grouping grouping{.radix = op.integer("radix", 1 << bits)};
  op.check(grouping.radix >= 2 && grouping.radix <= 256 && digits >= 1, "a group cannot be {} digits of radix {}",
           digits, grouping.radix);
  int64_t numbers = 1;
  for (; grouping.digits() < digits; numbers *= grouping.radix) {
    op.check(numbers <= INT64_MAX / grouping.radix, "{} digits of radix {} do not fit in i64", digits, grouping.radix);
    grouping.places.push_back(numbers);
  }
  grouping.bits = std::bit_width(static_cast<uint64_t>(numbers - 1));
  return grouping;
}

/// The last axis as `count` parts of `length`, cut short or filled up with zeros.
Value in_parts(const Value& x, int64_t count, int64_t length) {
  Ints before(x.rank()), after(x.rank());
  after.back() = count * length - x.shape()[-1];
  return split_axis(pad(x, before, after), x.rank() - 1, count, length);
}

/// Reads the last axis, numbers of `from` bits, as `count` numbers of `to` bits.
Value regroup_bits(const Value& numbers, int from, int to, int64_t count) {
  const int piece = std::gcd(from, to);  // no number of either width ends within one
  const DType dtype = std::max(from, to) > 32 ? DType::I64 : DType::I32;
  const auto shifts = [&](int width) { return numbers.graph().iota({width / piece}, 0, dtype) * piece; };
  const Value pieces = unsqueeze(cast(numbers, dtype), {-1}) >> shifts(from) & ~(full_like(shifts(piece), -1) << piece);
  const Value parts = in_parts(merge_axes(pieces, numbers.rank() - 1), count, to / piece);
  return sum(parts << shifts(to), {-1});
}

int word_bits_of(const Call& op, DType words) {
  op.check(words == DType::U8 || words == DType::U32, "its words must be u8 or u32, not {}", words);
  return 8 * static_cast<int>(size_of(words));
}

Value pack_codes(const Call& op) {
  op.check(op[0].dtype() == DType::U8, "its codes must be u8, not {}", op[0].dtype());
  const Grouping grouping = grouping_of(op);
  const DType words = op.dtype("output_type", DType::U8);
  const int64_t axis = op.axis(op[0].rank(), -1), count = op[0].shape()[axis];
  const Value codes = cast(move_axis(op[0], axis, -1), grouping.dtype());
  const Value digits = in_parts(codes, count_parts(count, grouping.digits()), grouping.digits());
  const Value numbers = sum(digits * cast(op.constant(grouping.places), digits.dtype()), {-1});
  const int word_bits = word_bits_of(op, words);
  const Value packed = regroup_bits(numbers, grouping.bits, word_bits, grouping.words_for(count, word_bits));
  return move_axis(cast(packed, words), -1, axis);
}

Value unpack_codes(const Call& op) {
  const Grouping grouping = grouping_of(op);
  const int word_bits = word_bits_of(op, op[0].dtype());
  const int64_t axis = op.axis(op[0].rank(), -1), count = op.known_int(1), words = op[0].shape()[axis];
  op.check(count >= 0 && count < INT64_MAX / 128 && grouping.words_for(count, word_bits) == words,
           "{} words do not hold just {} codes", words, count);
  const int64_t groups = count_parts(count, grouping.digits());
  Value numbers = regroup_bits(move_axis(op[0], axis, -1), word_bits, grouping.bits, groups);
  if (grouping.digits() > 1) {
    const Value wide = cast(cast(numbers, grouping.bits > 32 ? DType::I64 : DType::U32), grouping.dtype());
    const Value quotients = unsqueeze(wide, {-1}) / cast(op.constant(grouping.places), wide.dtype());
    numbers = slice(merge_axes(fmod(quotients, grouping.radix), numbers.rank() - 1), -1, {0, count});
  }
  return move_axis(cast(numbers, DType::U8), -1, axis);
}

// DequantizePacked. The formats here have no `BlockFormat`, and so no kernels. Each takes u8 [blocks, bytes].

Value bytes_at(const Value& blocks, int64_t offset, int64_t count) {
  return slice(blocks, 1, {offset, offset + count});
}

Value float_at(const Value& blocks, int64_t offset, ElementType type = ElementType::Float16) {
  const NumberFormat& format = *find_format(type);
  return widen(from_bits(format, regroup_bits(bytes_at(blocks, offset, format.bits / 8), 8, format.bits, 1)));
}

/// Each run of bytes gives its lowest codes first, then the next higher ones. [blocks, runs, codes].
Value planes_of(const Value& bytes, int bits, int64_t run) {
  const Value runs = split_axis(bytes, 1, bytes.shape()[1] / run, run);
  return flatten(transpose(unpack_bits(unsqueeze(runs, {3}), bits)), 2);
}

Value signed_bytes(const Value& blocks, int64_t count) {
  return cast(cast(bytes_at(blocks, 4, count), DType::I8), DType::F32);
}
Value less_one(const Value& codes) { return cast(flatten(codes, 1) - 1, DType::F32); }
Value four_bit_floats(const Value& bytes, int64_t run) {
  return from_bits(*find_format(ElementType::Float4E2M1), planes_of(bytes, 4, run));
}

/// A byte is a fraction of 256, whose digits in base three are the codes.
Value ternary_digits(const Value& bytes, int64_t digits) {
  const Value powers = slice(bytes.graph().constant(Tensor({1, 3, 9, 27, 81}, {5, 1})), 0, {0, digits});
  return less_one((unsqueeze(cast(bytes, DType::I32), {1}) * powers & 0xFF) * 3 >> 8);
}

Value decode_tq1_0(const Value& blocks) {
  const Values parts{ternary_digits(bytes_at(blocks, 0, 32), 5), ternary_digits(bytes_at(blocks, 32, 16), 5),
                     ternary_digits(bytes_at(blocks, 48, 4), 4)};
  return float_at(blocks, 52) * concat(parts, 1);
}

/// Unlike E8M0, its top exponent is a number.
Value decode_mxfp4(const Value& blocks) {
  const Value exponent = bytes_at(blocks, 0, 1), levels = flatten(four_bit_floats(bytes_at(blocks, 1, 16), 16), 1);
  const Value scale = from_bits(*find_format(ElementType::Float8E8M0), minimum(exponent, 0xFE));
  return where(equal(exponent, 0xFF), levels * 2, levels) * scale;
}

/// Its scales have no sign, and 0x7F is zero. So they are twice those of the format whose bias is one more.
Value decode_nvfp4(const Value& blocks) {
  const Value codes = bytes_at(blocks, 0, 4);
  const Value halves = from_bits(*find_format(ElementType::Float8E4M3FNUZ), codes & 0x7F);
  return unsqueeze(where(equal(codes, 0x7F), 0, halves * 2), {2}) * four_bit_floats(bytes_at(blocks, 4, 32), 8);
}

struct PlainFormat {
  std::string_view name;
  int weights, bytes;
  Value (*decode)(const Value& blocks);
};
constexpr PlainFormat kPlainFormats[] = {
    {"mxfp4", 32, 17, decode_mxfp4},
    {"nvfp4", 64, 36, decode_nvfp4},
    {"q1_0", 128, 18,
     [](const Value& blocks) { return float_at(blocks, 0) * less_one(unpack_bits(bytes_at(blocks, 2, 16), 1) * 2); }},
    {"q2_0", 64, 18,
     [](const Value& blocks) { return float_at(blocks, 0) * less_one(unpack_bits(bytes_at(blocks, 2, 16), 2)); }},
    {"q8_1", 32, 36, [](const Value& blocks) { return float_at(blocks, 0) * signed_bytes(blocks, 32); }},
    {"q8_k", 256, 292,
     [](const Value& blocks) { return float_at(blocks, 0, ElementType::Float) * signed_bytes(blocks, 256); }},
    {"tq1_0", 256, 54, decode_tq1_0},
    {"tq2_0", 256, 66,
     [](const Value& blocks) { return float_at(blocks, 64) * less_one(planes_of(bytes_at(blocks, 0, 64), 2, 32)); }},
};

/// The input, with a last axis for the bytes of each row of the result.
Value rows_of_bytes(const Call& op, const Shape& shape, int weights, int bytes) {
  op.check(shape.rank() > 0 && shape[-1] % weights == 0, "the rows of {} are not whole blocks of {}", shape, weights);
  const Shape blocks = shape.with(-1, shape[-1] / weights);
  op.check.has_type(op[0].type(), {{Shape{blocks.element_count(), bytes}.element_count()}, DType::U8}, "its input");
  return reshape_to(op[0], blocks.with(-1, Shape{blocks[-1], bytes}.element_count()));
}

Value dequantize_packed(const Call& op) {
  const std::string name = op.text("format");
  const auto is_named = [&](const auto& format) { return name == fmt::format("gguf:{}", format.name); };
  const Shape shape = op.ints("shape");
  const DType dtype = op.dtype("output_dtype", DType::F32);
  op.check.is_float({shape, dtype});
  if (const auto layout = std::ranges::find_if(block_layouts(), is_named); layout != block_layouts().end()) {
    const Value bytes = rows_of_bytes(op, shape, layout->weights, layout->bytes);
    return shape.element_count() == 0 ? op.graph.full(shape, 0, dtype) : dequantize(bytes, layout->format, dtype);
  }
  const auto* plain = std::ranges::find_if(kPlainFormats, is_named);
  if (plain == std::end(kPlainFormats)) op.refuse(fmt::format("the format \"{}\" is not supported", name));
  const Value bytes = rows_of_bytes(op, shape, plain->weights, plain->bytes);
  const Value blocks = reshape_to(bytes, {shape.element_count() / plain->weights, plain->bytes});
  return cast(reshape_to(plain->decode(blocks), shape), dtype);
}

constexpr Importer kImporters[] = {
    {"DequantizePacked", dequantize_packed, "bytes", "format output_dtype shape"},
    {"Pack", pack_codes, "codes", "axis bits group_size output_type radix"},
    {"Unpack", unpack_codes, "words count", "axis bits group_size radix"},
};

}  // namespace

Importers packing_importers() { return kImporters; }

}  // namespace cotan::onnx
