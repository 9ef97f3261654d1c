// A cond becomes a select between its branches. A loop becomes a few steps, each of which may or may not be taken, on
// xs that are reduced along their first axis.
#include "transforms/loops/outline.h"

#include "ir/graph_state.h"
#include "ops/bodies.h"
#include "ops/family.h"
#include "transforms/loops/reshaping.h"

namespace cotan {
namespace {

constexpr size_t kMostOutlinedNodes = 1 << 16;

/// On a `Barrier` behind each carry, so that loops of different lengths have different outlines.
struct StepCount {
  std::optional<int64_t> length;
};
std::string describe(const StepCount& steps) { return fmt::format("steps={}", steps.length.value_or(-1)); }

Value any_place(const Value& xs) {
  return cast(reduce_max(xs.dtype() == DType::Bool ? cast(xs, DType::U8) : xs, {0}), xs.dtype());
}

Values outline_loop(const Application& op) {
  const auto& loop = op.attributes<LoopAttributes>();
  // What is known of a carry can change twice, from independent to aligned to mixed, and one may wait for another.
  const size_t steps = 2 * loop.carries + 1;
  if (steps * loop.body->nodes().size() > kMostOutlinedNodes) return {};
  Values arguments = op.operands, outputs;
  for (size_t i = loop.carries; i < loop.first_invariant(); ++i) arguments[i] = any_place(op[i]);
  for (size_t step = 0; step < steps; ++step) {
    const Value is_taken = op.node.kind == OpKind::While ? arguments[0] : op.graph.full({}, 1, DType::Bool);
    outputs = inline_graph(*loop.body, op.graph, arguments);
    for (size_t i = 0; i < loop.carries; ++i) {
      arguments[i] = outputs[i] =
          emit(OpKind::Barrier, {where(is_taken, outputs[i], arguments[i])}, make_attributes(StepCount{loop.length}));
    }
  }
  for (Value& y : std::span(outputs).subspan(loop.carries)) y = with_batch(y, false, *loop.length);
  return outputs;
}

Values outline_node(const Application& op, size_t /*index*/) {
  if (!has_bodies(op.node)) return {};
  const Node flat = with_bodies(op.node, [](const Graph& body) { return outline_of(body, output_ids(body)); });
  const Application inner{op.graph, flat, op.operands};
  return flat.kind == OpKind::Cond ? select_between_branches(inner) : outline_loop(inner);
}

}  // namespace

Graph outline_of(const Graph& graph, const std::vector<ValueId>& outputs) {
  Graph outline(graph.name());
  Rewriter sources(graph, outline);
  sources.copy_declarations();
  const auto source_of = [&](ValueId id) {
    if (!sources[id]) return add_placeholder(outline, graph.type(id));  // of a loop that is still being built
    const auto known = state_of(graph).known.find(id.node);
    if (known != state_of(graph).known.end()) state_of(outline).known[sources[id].id().node] = known->second;
    return sources[id];
  };
  for (const ValueId input : input_ids(graph)) source_of(input);
  outline.set_outputs(Excerpt(graph, outputs, [](ValueId) { return false; }).copy_to(outline, source_of, outline_node));
  return outline;
}

}  // namespace cotan
