// Algebraic identities. None changes a value beyond the sign of a zero, or the rounding of a small power or a sum.
#include "ops/building.h"
#include "transforms/simplifier.h"

namespace cotan {
namespace {

bool is(const Value& value, OpKind kind) { return value.node().kind == kind; }
Value operand_of(const Value& value, size_t which = 0) { return value.graph().value(value.node().operands[which]); }

bool is_all(const Value& value, double number) {
  return is(value, OpKind::Fill) && attributes<FillAttributes>(value.node()).value.as<double>() == number;
}

/// Whether every value of one type is also a value of the other.
bool is_exact_cast(DType from, DType to) {
  if (from == DType::Bool) return true;
  if (is_float(from) != is_float(to) || size_of(to) <= size_of(from)) return false;
  return is_signed_integer(to) || !is_signed_integer(from);
}

class Identities {
 public:
  Identities(const Application& op, Simplifier& simplifier) : op_(op), simplifier_(simplifier) {}

  Value apply() const {
    switch (op_of(op_.node).op_class) {
      case OpClass::Source: return {};
      case OpClass::Reduction: return op_[0].type() == op_.type() ? op_[0] : sum_before_unpooling();
      case OpClass::View: return view();
      case OpClass::Elementwise: {
        const Value simpler = elementwise();
        return simpler ? simpler : before_broadcast();
      }
      case OpClass::Other: break;
    }
    if (op_.node.kind == OpKind::Concat) return concat();
    return op_.node.kind == OpKind::Pad && op_[0].type() == op_.type() ? op_[0] : Value();
  }

 private:
  Value make(OpKind kind, Values operands, const Shape& shape, AttributesPtr attributes = nullptr) const {
    return simplifier_.add(op_.graph, kind, std::move(operands), std::move(attributes), {shape, op_.type().dtype});
  }
  Value make(OpKind kind, Values operands, AttributesPtr attributes = nullptr) const {
    return make(kind, std::move(operands), op_.type().shape, std::move(attributes));
  }
  Value refill(const Value& fill, const Shape& shape) const {
    return simplifier_.fill(op_.graph, {shape, fill.dtype()}, attributes<FillAttributes>(fill.node()).value);
  }

  Value view() const {
    const OpKind kind = op_.node.kind;
    const Value& x = op_[0];
    if (is(x, OpKind::Fill)) return refill(x, op_.type().shape);
    if (kind == OpKind::Transpose) return transpose();
    if (kind == OpKind::Reverse) {
      return is(x, kind) && x.node().attributes->text == op_.node.attributes->text ? operand_of(x) : Value();
    }
    if (x.type() == op_.type()) return x;
    if (kind == OpKind::Slice) return slice();
    return is(x, kind) ? make(kind, {operand_of(x)}) : Value();
  }

  Value transpose() const {
    TransposeAttributes outer = op_.attributes<TransposeAttributes>();
    if (outer.order == all_axes(op_[0].rank())) return op_[0];
    if (!is(op_[0], OpKind::Transpose)) return {};
    for (int64_t& axis : outer.order) axis = attributes<TransposeAttributes>(op_[0].node()).order[axis];
    return make(OpKind::Transpose, {operand_of(op_[0])}, make_attributes(outer));
  }

  Value slice() const {
    SliceAttributes range = op_.attributes<SliceAttributes>();
    const Node& inner = op_[0].node();
    if (inner.kind == OpKind::Slice) {
      const auto& [start, step] = attributes<SliceAttributes>(inner);
      for (size_t axis = 0; axis < start.size(); ++axis) {
        range.start[axis] = start[axis] + range.start[axis] * step[axis];
        range.step[axis] *= step[axis];
      }
      return make(OpKind::Slice, {operand_of(op_[0])}, make_attributes(range));
    }
    if (inner.kind != OpKind::Concat) return {};
    const int64_t axis = attributes<AxisAttributes>(inner).axis;
    for (const ValueId part : inner.operands) {
      const int64_t size = op_.graph.type(part).shape[axis];
      if (range.start[axis] < size) {
        const bool is_inside = range.start[axis] + (op_.type().shape[axis] - 1) * range.step[axis] < size;
        return is_inside ? make(OpKind::Slice, {op_.graph.value(part)}, make_attributes(range)) : Value();
      }
      range.start[axis] -= size;
    }
    return {};
  }

  Value concat() const {
    constexpr size_t kMostMerged = 16;  // a chain of concats would otherwise take quadratic time
    const int64_t axis = op_.attributes<AxisAttributes>().axis;
    Values parts;
    for (const Value& part : op_.operands) {
      const Node& inner = part.node();
      const bool merges = inner.kind == OpKind::Concat && attributes<AxisAttributes>(inner).axis == axis &&
                          inner.operands.size() < kMostMerged;
      for (const ValueId id : merges ? inner.operands : Node::Operands{part.id()}) {
        if (op_.graph.type(id).shape[axis] > 0) parts.push_back(op_.graph.value(id));
      }
    }
    if (parts.size() == 1) return parts[0];
    if (ids_of(parts, op_.graph) == ids_of(op_.operands, op_.graph)) return {};
    return make(OpKind::Concat, parts, op_.node.attributes);
  }

  Value elementwise() const {
    const Value &a = op_.operands.front(), &b = op_.operands.back();
    const bool is_bool = a.dtype() == DType::Bool;
    switch (op_.node.kind) {
      case OpKind::Neg:
      case OpKind::Not: return is(a, op_.node.kind) ? operand_of(a) : Value();
      case OpKind::Add: {
        const Value other = without_neutral(0);
        return other ? other : adjacent_pads(a, b);
      }
      case OpKind::Sub: return is_all(b, 0) ? a : Value();
      case OpKind::Mul: return without_neutral(1);
      case OpKind::Div: return is_all(b, 1) ? a : Value();
      case OpKind::And: return is_bool ? without_neutral(1) : Value();
      case OpKind::Or: return without_neutral(0);
      case OpKind::Pow: return power(a, b);
      case OpKind::Cast: return cast(a);
      case OpKind::Select: return select(a, op_[1], b);
      case OpKind::ReluBackward: return mask_before_unpooling(a, b);
      default: return {};
    }
  }

  Value without_neutral(double neutral) const {
    if (is_all(op_[1], neutral)) return op_[0];
    return is_all(op_[0], neutral) ? op_[1] : Value();
  }

  Value power(const Value& x, const Value& exponent) const {
    if (is_all(exponent, 1)) return x;
    if (!is_all(exponent, 2) && !is_all(exponent, 3)) return {};
    const Value square = make(OpKind::Mul, {x, x});
    return is_all(exponent, 2) ? square : make(OpKind::Mul, {square, x});
  }

  Value cast(const Value& x) const {
    if (x.dtype() == op_.type().dtype) return x;
    const bool skips = is(x, OpKind::Cast) && is_exact_cast(operand_of(x).dtype(), x.dtype());
    return skips ? make(OpKind::Cast, {operand_of(x)}) : Value();
  }

  Value select(const Value& condition, const Value& if_true, const Value& if_false) const {
    if (is_all(condition, 1) || if_true.id() == if_false.id()) return if_true;
    if (is_all(condition, 0)) return if_false;
    return is(condition, OpKind::Not) ? make(OpKind::Select, {operand_of(condition), if_false, if_true}) : Value();
  }

  /// The gradient of a split is a sum of zero-padded parts. Where they touch, that is their concatenation.
  Value adjacent_pads(Value first, Value second) const {
    const auto *low = find_attributes<PadAttributes>(first.node()),
               *high = find_attributes<PadAttributes>(second.node());
    const auto is_plain = [&](const PadAttributes* pad) {
      return pad && pad->value.as<double>() == 0 && pad->interior == Ints(first.rank());
    };
    if (!is_plain(low) || !is_plain(high)) return {};
    if (high->before < low->before) {
      std::swap(first, second);
      std::swap(low, high);
    }
    const auto axis =
        std::mismatch(low->before.begin(), low->before.end(), high->before.begin()).first - low->before.begin();
    if (axis == first.rank()) return {};
    const Value front = operand_of(first), back = operand_of(second);
    Ints back_before = low->before;
    back_before[axis] += front.shape()[axis];
    if (back_before != high->before || front.shape().with(axis, 0) != back.shape().with(axis, 0)) return {};

    const Shape shape = front.shape().with(axis, front.shape()[axis] + back.shape()[axis]);
    const Value joined = make(OpKind::Concat, {front, back}, shape, make_attributes(AxisAttributes{axis}));
    return make(OpKind::Pad, {joined},
                make_attributes(PadAttributes{low->before, high->after, low->interior, low->value}));
  }

  /// A pool's gradient reaches only the winners, whose values are the pooled image. So that can mask it, which is less
  /// work, and lets the larger image go after the forward pass.
  Value mask_before_unpooling(const Value& image, const Value& gradient) const {
    if (!is(gradient, OpKind::MaxPoolBackward)) return {};
    const Value winners = operand_of(gradient), dy = operand_of(gradient, 1);
    if (!is(winners, OpKind::MaxPool) || operand_of(winners).id() != image.id()) return {};
    const Value masked = make(OpKind::ReluBackward, {op_.graph.value({winners.id().node, 0}), dy}, dy.shape());
    return make(OpKind::MaxPoolBackward, {winners, masked}, gradient.node().attributes);
  }

  /// A pool's gradient only moves numbers within each image, provided that no window lies wholly in the padding.
  Value sum_before_unpooling() const {
    if (op_.node.kind != OpKind::ReduceSum || !is(op_[0], OpKind::MaxPoolBackward)) return {};
    const auto& pool = attributes<WindowAttributes>(op_[0].node());
    const Ints& axes = op_.attributes<AxesAttributes>().axes;
    for (int axis = 0; axis < pool.spatial_rank(); ++axis) {
      const bool is_summed = std::binary_search(axes.begin(), axes.end(), pool.first_spatial_axis() + axis);
      if (!is_summed || pool.before[axis] > 0 || pool.after[axis] >= pool.window[axis]) return {};
    }
    return make(OpKind::ReduceSum, {operand_of(op_[0], 1)}, op_.node.attributes);
  }

  /// When every operand is broadcast, the op is done on the fewest elements, and its result is broadcast.
  Value before_broadcast() const {
    const Check check(op_.node);
    Shape shape = Ints(op_.type().shape.rank(), 1);
    for (const Value& operand : op_.operands) {
      if (is(operand, OpKind::Fill)) continue;
      if (!is(operand, OpKind::Broadcast)) return {};
      shape = broadcast_shapes(shape, operand_of(operand).shape(), check);
    }
    if (shape == op_.type().shape) return {};
    Values operands;
    for (const Value& operand : op_.operands) {
      operands.push_back(is(operand, OpKind::Fill)
                             ? refill(operand, shape)
                             : simplifier_.add(op_.graph, OpKind::Broadcast, {operand_of(operand)}, nullptr,
                                               {shape, operand.dtype()}));
    }
    return make(OpKind::Broadcast, {make(op_.node.kind, operands, shape, op_.node.attributes)});
  }

  const Application& op_;
  Simplifier& simplifier_;
};

}  // namespace

Value apply_identity(const Application& op, Simplifier& simplifier) { return Identities(op, simplifier).apply(); }

}  // namespace cotan
