// Raises layer, RMS and group norm: first the bare norm, and then, one at a time, the weights that follow it.
#include <cmath>

#include "ir/elements.h"
#include "transforms/raise_matchers.h"

namespace cotan {
namespace {

/// The mean of `summand` over its axes from `first_axis` on, plus `offset`.
struct Mean {
  Value summand;
  int64_t first_axis;
  double offset;
};

std::optional<Mean> as_mean(const Value& value, DType dtype) {
  const auto [total, scale, offset] = as_affine(value);
  if (!is(total, OpKind::ReduceSum)) return std::nullopt;
  const Value summand = operand(total);
  const int64_t first_axis = attributes<AxesAttributes>(total.node()).axes.front();
  const AxisSplit sizes = split_at(summand.shape(), first_axis);
  if (total.shape().element_count() != sizes.outer || !is_close(scale * sizes.length * sizes.inner, 1, dtype))
    return std::nullopt;
  const Value inner = bare(summand, dtype);
  return inner.shape() == summand.shape() ? std::optional(Mean{inner, first_axis, offset}) : std::nullopt;
}

bool is_square_of(const Value& value, const Value& x) {
  const auto is_x = [&](size_t index) { return is_same(bare(operand(value, index), x.dtype()), x); };
  return (is(value, OpKind::Mul) && is_x(0) && is_x(1)) ||
         (is(value, OpKind::Pow) && is_x(0) && number(operand(value, 1)) == 2);
}

/// The norm that equals `numerator` / sqrt(`radicand`), if there is one.
Value bare_norm(const Value& numerator, const Value& radicand) {
  const std::optional<Mean> square = as_mean(radicand, numerator.dtype());
  if (!square || !(square->offset >= 0) || std::isinf(square->offset) || !is_square_of(square->summand, numerator) ||
      square->summand.shape() != numerator.shape()) {
    return {};
  }
  const NormOptions options{.eps = square->offset, .axis = square->first_axis};
  if (is(numerator, OpKind::Sub)) {
    const Value x = operand(numerator, 0);
    const std::optional<Mean> centre = as_mean(operand(numerator, 1), x.dtype());
    if (centre && centre->offset == 0 && centre->first_axis == options.axis && is_same(centre->summand, bare(x))) {
      return layer_norm(x, {}, {}, options);
    }
  }
  return rms_norm(numerator, {}, options);
}

/// `weight`, which broadcasts to `shape`, as a vector over the axes from `begin` to `end`, if it varies along no other.
Value as_vector(const Value& weight, const Shape& shape, int begin, int end) {
  Ints sizes(shape.rank(), 1);
  std::copy(shape.begin() + begin, shape.begin() + end, sizes.begin() + begin);
  return weight.shape() == sizes ? flatten(weight) : Value();
}

/// `norm`, which has been reshaped to `shape`, times or plus a weight for each element of a row.
Value weigh_rows(const Value& norm, const Shape& shape, const Value& weight, bool is_scale) {
  const size_t count = norm.node().operands.size();
  if (count != (is_scale ? 1 : 2)) return {};
  int begin = shape.rank();
  int64_t covered = 1;
  while (begin > 0 && covered < norm.shape()[-1]) covered *= shape[--begin];
  const Value vector = covered == norm.shape()[-1] ? as_vector(weight, shape, begin, shape.rank()) : Value();
  if (!vector) return {};
  Values operands = values_of(norm.node().operands, norm.graph());
  operands.push_back(vector);
  return reshape_to(emit(norm.node().kind, operands, norm.node().attributes), shape);
}

/// The same with a weight for each channel. Exporters normalise [N, groups, rest], and weigh the channels afterwards.
Value weigh_channels(const Value& norm, const Shape& shape, const Value& weight, bool is_scale) {
  const NormAttributes& options = attributes<NormAttributes>(norm.node());
  const bool is_grouped = is(norm, OpKind::GroupNorm);
  if (shape.rank() < 3 || options.channels_last) return {};
  if (is_grouped ? norm.shape()[0] != shape[0] : !is(norm, OpKind::LayerNorm) || norm.node().operands.size() > 1)
    return {};
  const int64_t rows = norm.shape().element_count() / norm.shape()[-1];
  const int64_t weights = is_grouped ? norm.shape()[1] : rows / shape[0], channels = shape[1];
  if ((!is_grouped && (rows % shape[0] != 0 || weights == channels)) || channels % weights != 0) return {};
  const Value vector = as_vector(weight, shape, 1, 2);
  if (!vector) return {};

  // Only into an empty place: the product of two weights could overflow, or be 0 times infinity, where the graph's is
  // not.
  if (is_grouped && (number(operand(norm, 2)) != 0 || (is_scale && number(operand(norm, 1)) != 1))) return {};
  const auto per_channel = [&](const Value& given) {
    return flatten(broadcast_to(unsqueeze(cast(given, vector.dtype()), {1}), {weights, channels / weights}));
  };
  const Value x = reshape_to(operand(norm), shape);
  const GroupNormOptions grouping{.groups = is_grouped ? options.groups : weights, .eps = options.eps};
  if (is_scale) return group_norm(x, vector, {}, grouping);
  return group_norm(x, is_grouped ? per_channel(operand(norm, 1)) : Value(), vector, grouping);
}

/// The layer or RMS norm along the last axis that gives `value`, if it has no weights and nothing else reads it.
Value unweighted_norm(const Value& value, const Uses& uses) {
  const Value norm = skip(OpKind::Reshape, value);
  if ((!is(norm, OpKind::LayerNorm) && !is(norm, OpKind::RmsNorm)) || uses.of(value) != 1 || uses.of(norm) != 1)
    return {};
  const size_t count = norm.node().operands.size();
  const bool has_weights = (count > 1 && number(operand(norm, 1)) != 1) || (count > 2 && number(operand(norm, 2)) != 0);
  return !has_weights && value.rank() > 0 && norm.shape()[-1] == value.shape()[-1] ? norm : Value();
}

}  // namespace

Value raise_norm(const Value& root, const Uses& uses) {
  auto [coefficient, factors] = as_product(root, uses);
  const auto root_factor =
      std::find_if(factors.begin(), factors.end(), [](const auto& factor) { return factor.exponent == -0.5; });
  if (coefficient != 1 || root_factor == factors.end() || factors.size() > 3) return {};
  const Value radicand = root_factor->base;
  factors.erase(root_factor);
  if (std::any_of(factors.begin(), factors.end(), [](const auto& factor) { return factor.exponent != 1; })) return {};
  for (size_t side = 0; side < factors.size(); ++side) {
    Value norm = factors[side].base.type() == root.type() ? bare_norm(factors[side].base, radicand) : Value();
    if (!norm) continue;
    if (factors.size() == 1) return norm;
    // The weight came before the division, as in gamma * (x - mean) / deviation.
    const Value weighted = norm * cast(factors[1 - side].base, norm.dtype());
    const Value whole = raise_norm_weights(weighted, uses);
    return whole ? whole : weighted;
  }
  return {};
}

Value raise_norm_weights(const Value& root, const Uses& uses) {
  const bool is_scale = is(root, OpKind::Mul);
  for (const size_t side : {0, 1}) {
    const Value viewed = operand(root, side), norm = skip(OpKind::Reshape, viewed);
    const bool has_rows = is(norm, OpKind::LayerNorm) || is(norm, OpKind::RmsNorm);
    if ((!has_rows && !is(norm, OpKind::GroupNorm)) || uses.of(viewed) != 1 || uses.of(norm) != 1) continue;
    const Value weight = skip(OpKind::Broadcast, operand(root, 1 - side));
    if (const Value whole = has_rows ? weigh_rows(norm, root.shape(), weight, is_scale) : Value()) return whole;
    if (const Value whole = weigh_channels(norm, root.shape(), weight, is_scale)) return whole;
  }
  return {};
}

Value raise_adaptive_norm(const Value& root, const Uses& uses) {
  for (const size_t term : {0, 1}) {
    const Value product = operand(root, term);
    if (!is(product, OpKind::Mul) || uses.of(product) != 1) continue;
    for (const size_t side : {0, 1}) {
      const Value norm = unweighted_norm(operand(product, side), uses);
      if (!norm) continue;
      const auto [scale, factor, offset] = as_affine(operand(product, 1 - side));
      if (factor != 1 || offset != 1 || scale.dtype() != root.dtype()) continue;
      return ada_layer_norm(reshape_like(operand(norm), root), scale, skip(OpKind::Broadcast, operand(root, 1 - term)),
                            {.kind = is(norm, OpKind::RmsNorm) ? AdaNormKind::RmsNorm : AdaNormKind::LayerNorm,
                             .eps = attributes<NormAttributes>(norm.node()).eps});
    }
  }
  return {};
}

}  // namespace cotan
