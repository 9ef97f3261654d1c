// A square overflows f16 from 256 on, and a sum sooner, although the normalised values fit. So each sum starts a region
// that is computed in f32: back through the product that it sums, and on through the arithmetic that follows. A value
// in the region is rounded only for the readers outside it.
#include <unordered_map>

#include "ops/rewrite.h"
#include "transforms/raise_matchers.h"
#include "transforms/statistics.h"

namespace cotan {
namespace {

// The region ends after so many ops on a statistic, and so many once that is spread over the data: enough to divide,
// scale and shift. Without an end, a residual stream would stay in f32 through the whole model.
constexpr int kStatisticSteps = 10, kDataSteps = 3;
constexpr int kDeepestSummand = 6;

bool is_narrow(DType dtype) { return accumulator_type(dtype) != dtype; }
bool sums_in_f32(DType dtype) { return accumulator_type(dtype) == DType::F32; }
bool is_view(const Node& node) { return op_of(node).op_class == OpClass::View; }

bool is_sum(const Node& node) {
  return node.kind == OpKind::ReduceSum || node.kind == OpKind::WindowSum || is_dot_product(node);
}

bool is_arithmetic(OpKind kind) {
  using enum OpKind;
  constexpr OpKind kKinds[] = {Add, Sub, Mul, Div, Neg,    Abs,  Sqrt,       Rsqrt,       Pow,
                               Log, Exp, Max, Min, Select, Relu, Activation, StopGradient};
  return std::ranges::find(kKinds, kind) != std::end(kKinds);
}

Value copy_in_f32(const Node& node, const Values& operands) {
  return emit(node.kind, operands, node.attributes, {{node.results[0].shape, DType::F32}});
}

class Region {
 public:
  /// The node's result, if it is in the region.
  Values add(const Application& op) {
    const Node& node = op.node;
    if (op.operands.empty() || !sums_in_f32(op.type().dtype)) return {};
    if (is_sum(node)) {
      const Values terms = summands(op);
      return terms.empty() ? Values() : enter(op, {copy_in_f32(node, terms), kStatisticSteps});
    }

    int steps = 0;
    for (const Value& given : op.operands)
      if (const Member* member = find(given)) steps = std::max(steps, member->steps);
    if (node.kind == OpKind::Cast && find(op[0])) return enter(op, {wide(op[0]), steps});
    if (steps == 0 || !(is_view(node) || is_arithmetic(node.kind))) return {};

    Values operands;
    for (const Value& given : op.operands) operands.push_back(wide(given));
    if (is_arithmetic(node.kind)) --steps;
    if (node.kind == OpKind::Broadcast) steps = std::min(steps, kDataSteps);
    return enter(op, {copy_in_f32(node, operands), steps});
  }

 private:
  struct Member {
    Value wide;
    int steps;  ///< How many more ops join the region after it.
  };

  const Member* find(const Value& value) const {
    const auto found = members_.find(value.id().node);
    return found == members_.end() || value.id().result != 0 ? nullptr : &found->second;
  }

  Values enter(const Application& op, const Member& member) {
    // A view stays a view of what was rounded, or it would take memory.
    const bool stays_view = is_view(op.node) && is_narrow(op.type().dtype);
    const Value result = stays_view ? copy_node(op)[0] : cast(member.wide, op.type().dtype);
    members_.insert_or_assign(result.id().node, member);
    return {result};
  }

  /// A constant, such as a count or an epsilon, may not fit the narrow type either.
  Value wide(const Value& value) const {
    if (const Member* member = find(value)) return member->wide;
    const std::optional<double> constant = is_narrow(value.dtype()) ? number(value) : std::nullopt;
    return constant ? value.graph().full(value.shape(), *constant) : widen(value);
  }

  /// `value` before it was rounded, if it is a power, or with `takes_any` any product. Otherwise null.
  Value wide_product(const Value& value, bool takes_any, int depth = 0) const {
    if (find(value) || depth == kDeepestSummand || !sums_in_f32(value.dtype())) return {};
    if (is(value, OpKind::Cast)) return wide_product(operand(value), takes_any, depth + 1);
    if (is(value, OpKind::Reshape) || is(value, OpKind::Transpose) || is(value, OpKind::Pad)) {
      const Value moved = wide_product(operand(value), takes_any, depth + 1);
      return moved ? copy_in_f32(value.node(), {moved}) : Value();
    }
    const bool is_product = is(value, OpKind::Mul) && (takes_any || is_same(operand(value, 0), operand(value, 1)));
    if (!is_product && !is(value, OpKind::Pow)) return {};
    if (!is_narrow(value.dtype())) return value;
    Values factors = values_of(value.node().operands, value.graph());
    for (Value& factor : factors) {
      const Value power = wide_product(factor, false, depth + 1);
      factor = power ? power : wide(factor);
    }
    return copy_in_f32(value.node(), factors);
  }

  /// What a node sums, in f32, if it makes a statistic. A pool does only where it sums powers.
  Values summands(const Application& op) const {
    if (is_dot_product(op.node)) return {wide(op[0]), wide(op[1])};
    const bool is_pool = op.node.kind == OpKind::WindowSum;
    if (const Value product = wide_product(op[0], !is_pool)) return {product};
    return is_pool && !find(op[0]) ? Values() : Values{wide(op[0])};
  }

  std::unordered_map<uint32_t, Member> members_;  ///< By the node that stands for each in the new graph.
};

}  // namespace

bool is_dot_product(const Node& node) {
  return node.kind == OpKind::MatMul && node.results[0].shape[-2] == 1 && node.results[0].shape[-1] == 1;
}

std::optional<Graph> widen_statistics(const Graph& graph) {
  const auto has_narrow_result = [](const Node& node) { return is_narrow(node.results[0].dtype); };
  if (std::ranges::none_of(graph.nodes(), has_narrow_result) || std::ranges::none_of(graph.nodes(), is_sum)) {
    return std::nullopt;
  }
  Region region;
  return rewrite(graph, [&](const Application& op, size_t) { return region.add(op); });
}

}  // namespace cotan
