// Raises rotary embedding, written either over the whole last axis or over its two parts.
#include "transforms/raise_matchers.h"

namespace cotan {
namespace {

/// The first and second elements of each pair: the halves of the last axis, or its even and odd positions.
Range part(int64_t size, int which, bool interleaved) {
  return interleaved ? Range{which, size, 2} : Range{which * size / 2, (which + 1) * size / 2};
}

/// Simplifying merges a slice of a slice, so where `x` is one, its parts are slices of what it was cut from.
bool is_part_of(const Value& value, const Value& x, int which, bool interleaved) {
  if (!is(value, OpKind::Slice) || !is_same(operand(value), skip(OpKind::Slice, x)) ||
      value.shape() != x.shape().with(-1, x.shape()[-1] / 2)) {
    return false;
  }
  SliceAttributes expected{Ints(x.rank(), 0), Ints(x.rank(), 1)};
  if (is(x, OpKind::Slice)) expected = attributes<SliceAttributes>(x.node());
  const Range range = part(x.shape()[-1], which, interleaved);
  expected.start.back() += *range.start * expected.step.back();
  expected.step.back() *= range.step;
  return value.node().attributes->text == describe(expected);
}

struct Joined {
  Value first, second;
  bool interleaved;
};

/// Two parts side by side in the last axis, or stacked on a new one and flattened.
std::optional<Joined> as_joined(const Value& value) {
  const Value joined = skip(OpKind::Reshape, value);
  if (!is(joined, OpKind::Concat) || joined.node().operands.size() != 2 ||
      attributes<AxisAttributes>(joined.node()).axis != joined.rank() - 1 ||
      operand(joined, 0).shape() != operand(joined, 1).shape()) {
    return std::nullopt;
  }
  if (is_same(joined, value)) return Joined{operand(joined, 0), operand(joined, 1), false};
  if (joined.shape()[-1] != 2) return std::nullopt;
  return Joined{skip(OpKind::Reshape, operand(joined, 0)), skip(OpKind::Reshape, operand(joined, 1)), true};
}

bool has_equal_parts(const Tensor& table, bool interleaved) {
  const int64_t half = table.shape()[-1] / 2, distance = interleaved ? 1 : half;
  const std::vector<double> values = table.to_vector<double>();
  for (int64_t at = 0; at < std::ssize(values); ++at) {
    if (at / distance % 2 == 0 && values[at] != values[at + distance]) return false;
  }
  return true;
}

/// Whether both elements of each pair are the same function of the graph's inputs and parameters.
bool has_equal_parts(Value value, bool interleaved) {
  constexpr int kLongestChain = 16;
  const int64_t size = value.shape()[-1];
  for (int step = 0; step < kLongestChain && value.rank() > 0 && value.shape()[-1] == size; ++step) {
    const Node& node = value.node();
    if (is(value, OpKind::Constant)) return has_equal_parts(attributes<ConstantAttributes>(node).value, interleaved);
    if (const std::optional<Joined> joined = as_joined(value)) {
      return joined->interleaved == interleaved && is_same(joined->first, joined->second);
    }
    if (interleaved && is(value, OpKind::Reshape) && is(operand(value), OpKind::Broadcast) &&
        operand(value).shape()[-1] == 2) {
      return operand(operand(value)).shape()[-1] == 1;
    }
    // Otherwise the node must treat all positions of the last axis alike.
    const bool is_unary = op_of(node).op_class == OpClass::Elementwise &&
                          (node.operands.size() == 1 || (node.operands.size() == 2 && number(operand(value, 1))));
    const bool keeps_rows =
        is(value, OpKind::Reshape) || is(value, OpKind::Broadcast) || is(value, OpKind::Slice) ||
        (is(value, OpKind::Transpose) && attributes<TransposeAttributes>(node).order.back() == value.rank() - 1) ||
        (is(value, OpKind::Gather) && operand(value, 1).shape()[-1] == 1);
    if (!is_unary && !keeps_rows) return false;
    value = operand(value);
  }
  return false;
}

/// The operand of the product `value` beside one for which `is_wanted` holds, or a null value.
template <class Predicate>
Value cofactor(const Value& value, const Predicate& is_wanted) {
  if (!is(value, OpKind::Mul)) return {};
  for (const size_t side : {0, 1}) {
    if (is_wanted(operand(value, side))) return skip(OpKind::Broadcast, operand(value, 1 - side));
  }
  return {};
}

/// x * cos + join(-second, first) * sin, where cos and sin repeat themselves within each pair.
Value raise_whole(const Value& straight, const Value& crossed) {
  std::optional<Joined> turned;
  const Value sin = cofactor(crossed, [&](const Value& value) {
    turned = as_joined(value);
    return turned && is(turned->first, OpKind::Neg);
  });
  if (!sin) return {};
  const bool interleaved = turned->interleaved;
  Value x;
  const Value cos = cofactor(straight, [&](const Value& value) {
    x = value;
    return is_part_of(operand(turned->first), x, 1, interleaved) && is_part_of(turned->second, x, 0, interleaved);
  });
  const auto is_paired = [&](const Value& table) {
    return table.shape()[-1] == x.shape()[-1] && has_equal_parts(table, interleaved);
  };
  if (!cos || x.shape()[-1] % 2 != 0 || !is_paired(cos) || !is_paired(sin)) return {};
  const Range first = part(x.shape()[-1], 0, interleaved);
  return rotary_embedding(x, slice(cos, -1, first), slice(sin, -1, first), {.interleaved = interleaved});
}

/// join(first * cos - second * sin, second * cos + first * sin).
Value raise_parts(const Value& root) {
  const std::optional<Joined> joined = as_joined(root);
  if (!joined || !is(joined->first, OpKind::Sub) || !is(joined->second, OpKind::Add)) return {};
  Value x;
  const Value cos = cofactor(operand(joined->first, 0), [&](const Value& first) {
    x = skip(OpKind::Slice, first);
    return x.shape() == root.shape() && is_part_of(first, x, 0, joined->interleaved);
  });
  if (!cos) return {};
  const auto beside = [&](int which, const Value& product) {
    return cofactor(product, [&](const Value& value) { return is_part_of(value, x, which, joined->interleaved); });
  };
  const Value sin = beside(1, operand(joined->first, 1));
  for (const size_t side : {0, 1}) {
    if (is_same(beside(1, operand(joined->second, side)), cos) &&
        is_same(beside(0, operand(joined->second, 1 - side)), sin)) {
      return rotary_embedding(x, cos, sin, {.interleaved = joined->interleaved});
    }
  }
  return {};
}

}  // namespace

Value raise_rotary(const Value& root, const Uses& /*uses*/) {
  if (!is(root, OpKind::Add)) return raise_parts(root);
  const Value raised = raise_whole(operand(root, 0), operand(root, 1));
  return raised ? raised : raise_whole(operand(root, 1), operand(root, 0));
}

}  // namespace cotan
