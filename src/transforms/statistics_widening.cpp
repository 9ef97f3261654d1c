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
constexpr int kDeepestSummand = 4;

bool is_narrow(DType dtype) { return accumulator_type(dtype) != dtype; }
bool sums_in_f32(DType dtype) { return accumulator_type(dtype) == DType::F32; }
bool is_view(const Node& node) { return op_of(node).op_class == OpClass::View; }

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
    if (node.kind == OpKind::ReduceSum) return enter(op, {copy_in_f32(node, {summand(op[0])}), kStatisticSteps});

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

  /// Computes again, in f32, the outermost product and the powers within it.
  Value summand(const Value& value, bool is_outermost = true, int depth = 0) const {
    if (find(value) || depth == kDeepestSummand) return wide(value);
    if (is(value, OpKind::Cast) && value.dtype() == DType::F32 && is_narrow(operand(value).dtype()))
      return summand(operand(value), is_outermost, depth + 1);
    const bool is_product = is(value, OpKind::Mul) && (is_outermost || is_same(operand(value, 0), operand(value, 1)));
    const bool only_moves = is(value, OpKind::Reshape) || is(value, OpKind::Transpose);
    if (!is_narrow(value.dtype()) || !(is_product || is(value, OpKind::Pow) || only_moves)) return wide(value);
    Values operands = values_of(value.node().operands, value.graph());
    for (Value& inner : operands) inner = summand(inner, is_outermost && only_moves, depth + 1);
    return copy_in_f32(value.node(), operands);
  }

  std::unordered_map<uint32_t, Member> members_;  ///< By the node that stands for each in the new graph.
};

}  // namespace

std::optional<Graph> widen_statistics(const Graph& graph) {
  const auto has_narrow_result = [](const Node& node) { return is_narrow(node.results[0].dtype); };
  if (std::ranges::none_of(graph.nodes(), has_narrow_result) ||
      std::ranges::count(graph.nodes(), OpKind::ReduceSum, &Node::kind) == 0) {
    return std::nullopt;
  }
  Region region;
  return rewrite(graph, [&](const Application& op, size_t) { return region.add(op); });
}

}  // namespace cotan
