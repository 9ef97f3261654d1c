// Counter-based random numbers. They need only 32-bit integer arithmetic, so every device makes the same bits.
#include <cmath>
#include <numbers>

#include "ops/family.h"

namespace cotan {
namespace {

/// A bijection of u32 in which every input bit reaches every output bit. The constants are Chris Wellons's lowbias32.
Value mix(Value x) {
  x = (x ^ (x >> 16)) * 0x7feb352dU;
  x = (x ^ (x >> 15)) * 0x846ca68bU;
  return x ^ (x >> 16);
}

void check_key(const TensorType& key, const Check& check) { check.has_type(key, {{2}, DType::U32}, "the key"); }

Types infer_random_bits(const Node& node, const Types& operands, const Check& check) {
  check_count(operands, 1, check);
  check_key(operands[0], check);
  return {{stated_type(node, check).shape, DType::U32}};
}

Values decompose_random_bits(const Application& op) {
  const int64_t count = op.type().shape.element_count();
  const Value position = cast(op.graph.iota({count}, 0, count <= UINT32_MAX ? DType::U32 : DType::U64), DType::U32);
  const Values key = split(op[0], {1, 1});
  return {reshape_to(mix(mix(position + key[0]) ^ key[1]), op.type().shape)};
}

}  // namespace

uint32_t dropout_threshold(double rate) {
  return static_cast<uint32_t>(std::min<double>(std::round(std::ldexp(rate, 32)), UINT32_MAX));
}

Ops random_ops() {
  return {{.kind = OpKind::RandomBits,
           .name = "random_bits",
           .infer = infer_random_bits,
           .decompose = decompose_random_bits}};
}

Value random_bits(const Value& key, const Shape& shape) {
  return emit(OpKind::RandomBits, {key}, nullptr, {{shape, DType::U32}});
}

Value fold_in(const Value& key, const Operand& data) {
  const Check check("fold_in", key);
  check_key(key.type(), check);
  Graph& graph = key.graph();
  const DType scalar_type = fits(data.scalar, DType::U32) ? DType::U32 : DType::I64;
  const Value number = data.value ? data.value : graph.full({}, data.scalar, scalar_type);
  check(is_integer(number.dtype()) && number.shape().element_count() == 1, "needs one integer, but was given {}",
        number.type());
  Value word = cast(number, DType::U32);
  if (size_of(number.dtype()) == 8) word = word ^ mix(cast(number >> 32, DType::U32));
  // Two different odd offsets keep a key of equal halves, or of zeros, from staying one.
  const Value offsets = graph.constant(Tensor(std::vector<uint32_t>{0x9e3779b9, 0x85ebca6b}, {2}));
  return mix((mix(reshape_to(word, {1}) + key) ^ reverse(key, {0})) + offsets);
}

Value random_uniform(const Value& key, const Shape& shape, DType dtype) {
  Check("random_uniform", key).is_float({shape, dtype});
  constexpr int kSignificantBits[] = {24, 11, 8, 31};  // by `DType`; more could round up to 1
  const int bits = kSignificantBits[static_cast<int>(dtype)];
  return cast(random_bits(key, shape) >> (32 - bits), dtype) * std::ldexp(1.0, -bits);
}

Value random_normal(const Value& key, const Shape& shape, DType dtype) {
  Check("random_normal", key).is_float({shape, dtype});
  const auto uniform = [&](int stream) { return random_uniform(fold_in(key, stream), shape, accumulator_type(dtype)); };
  const Value radius = sqrt(log(1 - uniform(0)) * -2);
  return cast(radius * cos(uniform(1) * (2 * std::numbers::pi)), dtype);
}

Value dropout(const Value& x, double rate, const Value& key) {
  const Check check("dropout", x);
  check.is_float(x.type());
  check(rate >= 0 && rate <= 1, "the rate is {}, but must be from 0 to 1", rate);
  if (rate == 0) return x;
  if (rate == 1) return full_like(x, 0);
  return where(random_bits(key, x.shape()) >= dropout_threshold(rate), x * (1 / (1 - rate)), 0);
}

}  // namespace cotan
