// Batching through bodies.
//
// Where the predicate is mapped, a body runs for all entries if it does for any, and a select picks the results. An
// entry that should not have run is given the values of one that should. So it can meet no bad index and no endless
// loop, and makes no NaN that a gradient would pass on, unless that other entry does.
#include "transforms/batching.h"

#include "ops/bodies.h"
#include "ops/family.h"
#include "transforms/loops/rules.h"

namespace cotan {
namespace {

/// The body's outputs, of which at least the flagged ones have the new axis.
Values batch_body(const Graph& body, Graph& target, const Values& arguments, const Flags& mapped, int64_t size) {
  Values outputs = inline_graph(body, target, arguments, batching_rule(body, size));
  for (size_t i = 0; i < outputs.size(); ++i) {
    const bool has_axis = outputs[i].rank() > body.type(body.outputs()[i].id).shape.rank();
    if (mapped[i]) outputs[i] = with_batch(outputs[i], has_axis, size);
  }
  return outputs;
}

Value any_of(const Value& flags) { return reduce_max(cast(flags, DType::I32)) > 0; }

/// For each entry of the first axis, the one or the other.
Value select_entries(const Value& flags, const Value& if_true, const Value& if_false) {
  return where(along_axis(flags, 0, if_true.rank()), if_true, if_false);
}

/// In the mapped values, the first entry that runs stands in for those that do not.
Values with_stand_ins(const Value& runs, Values values, const Flags& mapped) {
  const Value first = argmax(cast(runs, DType::I32), 0, {.keep_dims = true});
  for (size_t i = 0; i < values.size(); ++i)
    if (mapped[i]) values[i] = select_entries(runs, values[i], gather(stop_gradient(values[i]), first));
  return values;
}

Values zeros_for_results(const Application& op, int64_t size) {
  Values results;
  for (const auto& [shape, dtype] : op.node.results) results.push_back(op.graph.full(batched(shape, size), 0, dtype));
  return results;
}

Values batch_cond(const Application& op, const Flags& mapped_results, int64_t size) {
  return rebuild(op, [&](const Graph& body, const Values& arguments) {
    return batch_body(body, op.graph, arguments, mapped_results, size);
  });
}

Values batch_cond_by_entry(const Application& op, const Flags& mapped, int64_t size) {
  const auto branch = [&](const Graph& body, const Value& runs) {
    const auto run = [&] {
      const Values arguments = with_stand_ins(runs, part_of(op.operands, 1), part_of(mapped, 1));
      return batch_body(body, op.graph, arguments, Flags(op.node.results.size(), true), size);
    };
    return emit_cond(any_of(runs), run, [&] { return zeros_for_results(op, size); });
  };
  const auto& branches = op.attributes<CondAttributes>();
  Values results = branch(*branches.if_true, op[0]);
  const Values others = branch(*branches.if_false, ~op[0]);
  for (size_t i = 0; i < results.size(); ++i) results[i] = select_entries(op[0], results[i], others[i]);
  return results;
}

/// The steps stay on the first axis of the xs and ys while the loop runs.
Values batch_loop(const Application& op, const Flags& mapped, const Flags& mapped_results, int64_t size) {
  const auto& loop = op.attributes<LoopAttributes>();
  LoopBuilder builder(op.graph);
  Values arguments = op.operands;
  for (size_t i = 0; i < loop.carries; ++i)
    arguments[i] = builder.add_carry(mapped_results[i] ? with_batch(op[i], mapped[i], size) : op[i]);
  for (size_t i = loop.carries; i < loop.first_invariant(); ++i)
    arguments[i] = builder.add_x(mapped[i] ? move_axis(op[i], 0, 1) : op[i]);
  Values results =
      builder.finish(op.node.kind, loop, batch_body(*loop.body, op.graph, arguments, mapped_results, size));
  for (size_t i = loop.carries; i < results.size(); ++i)
    if (mapped_results[i]) results[i] = move_axis(results[i], 1, 0);
  return results;
}

/// It gets a new predicate, in front of those of the entries: whether any of them goes on.
Values batch_while_by_entry(const Application& op, Flags mapped, int64_t size) {
  const auto& loop = op.attributes<LoopAttributes>();
  Values arguments = op.operands;
  for (size_t i = 0; i < loop.carries; ++i) arguments[i] = with_batch(op[i], mapped[i], size);
  std::fill_n(mapped.begin(), loop.carries, true);

  LoopBuilder builder(op.graph);
  builder.add_carry(any_of(arguments[0]));
  for (size_t i = 0; i < loop.carries; ++i) arguments[i] = builder.add_carry(arguments[i]);
  const Value& runs = arguments[0];
  Values next = batch_body(*loop.body, op.graph, with_stand_ins(runs, arguments, mapped), mapped, size);
  for (size_t i = 0; i < loop.carries; ++i) next[i] = select_entries(runs, next[i], arguments[i]);
  return part_of(builder.finish(OpKind::While, loop, joined({any_of(next[0])}, next)), 1);
}

}  // namespace

Values batch_bodies(const Application& op, const Flags& mapped, int64_t size) {
  if (size == 0) return zeros_for_results(op, size);
  const Flags results = reach_from(op.node, mapped, Follow::Values).results;
  if (op.node.kind == OpKind::Cond)
    return mapped[0] ? batch_cond_by_entry(op, mapped, size) : batch_cond(op, results, size);
  const bool ends_by_entry = op.node.kind == OpKind::While && results[0];
  return ends_by_entry ? batch_while_by_entry(op, mapped, size) : batch_loop(op, mapped, results, size);
}

}  // namespace cotan
