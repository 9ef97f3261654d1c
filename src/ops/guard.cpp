// The row of `Guard`.
#include "ops/guard.h"

#include "ir/same_data.h"
#include "ops/family.h"

namespace cotan {
namespace {

Types infer_guard(const Node& node, const Types& operands, const Check& check) {
  check_count(operands, 2, check);
  const Shape& seen = attributes<GuardAttributes>(node).seen.shape();
  check(operands[1].shape == seen, "it holds {} to a value of shape {}", operands[1], seen);
  return {operands[0]};
}

Tensor evaluate_guard(const Node& node, const Tensors& operands) {
  const Tensor& seen = attributes<GuardAttributes>(node).seen;
  if (!same_data(operands[1].cast(seen.dtype()), seen)) fail_guard(node);
  return operands[0];
}

Values batch_guard(const Application& op, const Mapped& /*mapped*/, int64_t /*size*/) {
  fail(ErrorKind::Unsupported, "vmap: {}: a shape or a branch depends on mapped data, and could differ between entries",
       describe_node(op.node));
}

}  // namespace

std::string describe(const GuardAttributes& guard) {
  std::string seen = describe(ConstantAttributes{guard.seen});
  if (guard.is_read_on_host) return seen;
  return fmt::format("{} of={:016x}{:016x}", seen, guard.carried.high, guard.carried.low);
}

Op guard_op() {
  return {.kind = OpKind::Guard,
          .name = "guard",
          .infer = infer_guard,
          .evaluate = evaluate_guard,
          .jvp = [](const Application&, const Values& tangents) { return tangents[0]; },
          .batch = batch_guard};
}

bool has_guards(const Graph& graph) { return std::ranges::count(graph.nodes(), OpKind::Guard, &Node::kind) > 0; }

bool ends_stage(const Node& node) {
  return node.kind == OpKind::Guard && !attributes<GuardAttributes>(node).is_read_on_host;
}

Value departs_from(const Node& guard, Graph& graph) {
  const Value value = graph.value(guard.operands[1]);
  const Value seen = graph.constant(attributes<GuardAttributes>(guard).seen.cast(value.dtype()));
  Value is_same = equal(value, seen);
  if (is_float(value.dtype())) is_same = is_same | (is_nan(value) & is_nan(seen));
  return minimum(sum(cast(~is_same, DType::I32)), 1);
}

void fail_guard(const Node& guard) {
  fail(ErrorKind::InvalidArgument,
       "{}: the graph was built for data on which a shape or a branch was decided by {}, and this run decides "
       "otherwise. Run the Func itself, which follows the data",
       describe_node(guard), to_string(attributes<GuardAttributes>(guard).seen));
}

}  // namespace cotan
