// Finds the three ways in which exporters take a mean out of x, and writes each in terms of accurate deviations d:
//
//   x - mean(x)                           d
//   mean(x * x) - mean(x) * mean(x)       mean(d * d)
//   x * gain + (shift - mean(x) * gain)   d * gain + shift
#include <map>

#include "ops/rewrite.h"
#include "transforms/raise_matchers.h"
#include "transforms/statistics.h"

namespace cotan {
namespace {

constexpr ReduceOptions kKeep{.keep_dims = true};

bool is_rounding(const Value& value) {
  return is(value, OpKind::Cast) && accumulator_type(value.dtype()) == accumulator_type(operand(value).dtype());
}

Value unrounded(Value value) {
  while (is_rounding(value)) value = operand(value);
  return value;
}

/// `scale` times the elements of `core`, in their order.
struct Scaled {
  Value core;
  double scale = 1;
};

Scaled as_scaled(const Value& value) {
  constexpr int kDeepest = 8;
  Scaled scaled{value};
  auto& [core, scale] = scaled;
  for (int depth = 0; depth < kDeepest; ++depth) {
    const bool is_product = is(core, OpKind::Mul), is_quotient = is(core, OpKind::Div);
    if (is(core, OpKind::Reshape) || is_rounding(core)) {
      core = operand(core);
    } else if (is(core, OpKind::Neg)) {
      scaled = {operand(core), -scale};
    } else if (const auto right = is_product || is_quotient ? number(operand(core, 1)) : std::nullopt) {
      scaled = {operand(core, 0), is_product ? scale * *right : scale / *right};
    } else if (const auto left = is_product ? number(operand(core, 0)) : std::nullopt) {
      scaled = {operand(core, 1), scale * *left};
    } else {
      break;
    }
  }
  return scaled;
}

bool is_sum_of(const Value& total, const Value& x) {
  return is(total, OpKind::ReduceSum) && is_same(unrounded(operand(total)), unrounded(x));
}

const Ints& axes_of(const Value& total) { return attributes<AxesAttributes>(total.node()).axes; }

double terms_of(const Value& total) {
  return static_cast<double>(operand(total).shape().element_count()) /
         static_cast<double>(total.shape().element_count());
}

/// The two factors of a product or a square, or else null values.
std::array<Value, 2> factors_of(const Value& value) {
  if (is(value, OpKind::Mul)) return {operand(value, 0), operand(value, 1)};
  if (!is(value, OpKind::Pow)) return {};
  Value exponent = operand(value, 1);
  while (is(exponent, OpKind::Cast) || op_of(exponent.node()).op_class == OpClass::View) exponent = operand(exponent);
  return number(exponent) == 2 ? std::array{operand(value), operand(value)} : std::array<Value, 2>();
}

struct Cancellation {
  Value x;
  Ints axes;
  std::optional<double> variance_scale;  ///< For the second form: what the sum of squares is multiplied by.
  Value gain, shift;                     ///< For the third, whose shift is optional.
};

/// `x` + `sign` * `term`, as x - mean(x).
std::optional<Cancellation> match_deviations(const Value& x, const Value& term, double sign) {
  const Value mean = skip(OpKind::Broadcast, term);
  const auto [total, scale] = as_scaled(mean);
  const bool is_mean =
      is_sum_of(total, x) && mean.shape() == total.shape() && is_close(sign * scale * terms_of(total), -1, x.dtype());
  return is_mean ? std::optional(Cancellation{x, axes_of(total)}) : std::nullopt;
}

std::optional<Cancellation> match_variance(const Value& difference) {
  const auto [squares, scale] = as_scaled(operand(difference, 0));
  if (!is(squares, OpKind::ReduceSum)) return std::nullopt;
  const auto [x, x_again] = factors_of(unrounded(operand(squares)));
  if (!x || !is_same(unrounded(x), unrounded(x_again))) return std::nullopt;

  auto [product, coefficient] = as_scaled(operand(difference, 1));
  for (const Value& factor : factors_of(product)) {
    if (!factor) return std::nullopt;
    const Scaled sum = as_scaled(factor);
    if (!is_sum_of(sum.core, x) || axes_of(sum.core) != axes_of(squares)) return std::nullopt;
    coefficient *= sum.scale;
  }
  if (!is_close(coefficient * terms_of(squares), scale, difference.dtype())) return std::nullopt;
  return Cancellation{x, axes_of(squares), scale};
}

/// `scaled` + `sign` * `scaled_mean`, as x * gain - mean(x) * gain.
std::optional<Cancellation> match_scaled(const Value& scaled, const Value& scaled_mean, double sign) {
  const Value product = skip(OpKind::Broadcast, scaled_mean);
  if (!is(scaled, OpKind::Mul) || !is(product, OpKind::Mul)) return std::nullopt;
  for (const size_t side : {0, 1}) {
    const Value gain = skip(OpKind::Broadcast, operand(scaled, 1 - side));
    for (const size_t other : {0, 1}) {
      if (!is_same(gain, skip(OpKind::Broadcast, operand(product, other)))) continue;
      std::optional<Cancellation> found = match_deviations(operand(scaled, side), operand(product, 1 - other), sign);
      if (!found) continue;
      found->gain = gain;
      return found;
    }
  }
  return std::nullopt;
}

/// `first` + `sign` * `second`.
std::optional<Cancellation> match_sum(const Value& first, const Value& second, double sign) {
  if (auto deviations = match_deviations(first, second, sign)) return deviations;
  const Value offset = skip(OpKind::Broadcast, second);
  if (sign < 0 || !is(offset, OpKind::Sub)) return match_scaled(first, second, sign);
  std::optional<Cancellation> found = match_scaled(first, operand(offset, 1), -1);
  if (found) found->shift = operand(offset, 0);
  return found;
}

std::optional<Cancellation> match(const Value& root) {
  if (!is_float(root.dtype()) || root.shape().element_count() == 0) return std::nullopt;
  const Value a = operand(root, 0), b = operand(root, 1);
  const bool adds = is(root, OpKind::Add);
  if (auto found = match_sum(a, b, adds ? 1 : -1)) return found;
  return adds ? match_sum(b, a, 1) : match_variance(root);
}

/// What rounding left of the mean is taken out again, unless that would make NaN of an infinity. Neither subtraction
/// matches a form above, so a second pass changes nothing.
Value deviations_of(const Value& x, const Ints& axes) {
  const Value wide = widen(x), rough = wide - stop_gradient(mean(wide, axes, kKeep));
  const Value rest = mean(rough, axes, kKeep);
  return rough - where(is_finite(rest), rest, 0);
}

Value rebuild(const Cancellation& found, Rewriter& rewriter) {
  const Value deviations = deviations_of(rewriter[found.x.id()], found.axes);
  if (found.variance_scale) return sum(deviations * deviations, found.axes) * *found.variance_scale;
  const Value scaled = found.gain ? deviations * widen(rewriter[found.gain.id()]) : deviations;
  return found.shift ? scaled + widen(rewriter[found.shift.id()]) : scaled;
}

}  // namespace

std::optional<Graph> remove_cancellation(Graph& graph) {
  std::map<size_t, Cancellation> found;
  for (uint32_t index = 0; index < graph.nodes().size(); ++index) {
    const OpKind kind = graph.nodes()[index].kind;
    if (kind != OpKind::Sub && kind != OpKind::Add) continue;
    if (auto cancellation = match(graph.value({index, 0}))) found.emplace(index, std::move(*cancellation));
  }
  if (found.empty()) return std::nullopt;

  Graph target(graph.name());
  Rewriter rewriter(graph, target);
  rewriter.copy_declarations();
  rewriter.run([&](const Application& op, size_t index) -> Values {
    const auto entry = found.find(index);
    if (entry == found.end()) return {};
    return {cast(reshape_to(rebuild(entry->second, rewriter), op.type().shape), op.type().dtype)};
  });
  rewriter.finish();
  return target;
}

}  // namespace cotan
