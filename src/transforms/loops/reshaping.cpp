// Other ways to spell a loop.
#include "transforms/loops/reshaping.h"

#include <cmath>

#include "ops/bodies.h"
#include "ops/family.h"

namespace cotan {
namespace {

// Shorter loops keep few enough steps. A bound's idle steps each cost a cond and a copy of the carries.
constexpr int64_t kShortestRecomputed = 16, kShortestLongBound = 1024;

Shape without_first_axis(const Shape& shape) { return std::span(shape.begin() + 1, shape.end()); }

/// Near the square root, and a divisor if one is near, so that no steps are left over.
int64_t checkpoint_distance(int64_t length) {
  constexpr int64_t kMostTried = 64;
  const auto root = static_cast<int64_t>(std::sqrt(length));
  for (int64_t every = root; every > root / 2 && every > root - kMostTried; --every)
    if (length % every == 0) return every;
  return root;
}

}  // namespace

Values unroll_scan(const Application& op, const RewriteRule& rule) {
  const auto& loop = op.attributes<LoopAttributes>();
  const int64_t length = *loop.length;
  Values arguments = op.operands;
  std::vector<Values> ys(op.node.results.size() - loop.carries, Values(length));
  for (int64_t step = 0; step < length; ++step) {
    const int64_t place = loop.reverse ? length - 1 - step : step;
    for (size_t i = loop.carries; i < loop.first_invariant(); ++i)
      arguments[i] = reshape_to(slice(op[i], 0, {place, place + 1}), without_first_axis(op[i].shape()));
    const Values outputs = inline_graph(*loop.body, op.graph, arguments, rule);
    std::copy_n(outputs.begin(), loop.carries, arguments.begin());
    for (size_t i = 0; i < ys.size(); ++i) ys[i][place] = outputs[loop.carries + i];
  }
  Values results = part_of(arguments, 0, loop.carries);
  for (const Values& places : ys)
    results.push_back(places.empty() ? zeros(op.graph, op.node.results[results.size()]) : stack(places));
  return results;
}

Values select_between_branches(const Application& op) {
  const auto& [if_true, if_false] = op.attributes<CondAttributes>();
  Values results = inline_graph(*if_true, op.graph, part_of(op.operands, 1));
  const Values others = inline_graph(*if_false, op.graph, part_of(op.operands, 1));
  for (size_t i = 0; i < results.size(); ++i) results[i] = where(op[0], results[i], others[i]);
  return results;
}

Node as_scan(const Node& bounded) {
  const size_t carries = attributes<LoopAttributes>(bounded).carries;
  Node scan = with_bodies(bounded, [&](const Graph& body) {
    Graph step(body.name());
    Values arguments;
    for (const ValueId input : input_ids(body)) arguments.push_back(add_input(step, body.type(input)));
    step.set_outputs(emit_cond(
        arguments[0], [&] { return inline_graph(body, step, arguments); },
        [&] { return part_of(arguments, 0, carries); }));
    return remove_dead_nodes(std::move(step));
  });
  scan.kind = OpKind::Scan;
  return scan;
}

Graph without_bodies(const Graph& graph) {
  return rewrite(graph, [](const Application& op, size_t /*index*/) -> Values {
    if (!has_bodies(op.node)) return {};
    const auto* loop = find_attributes<LoopAttributes>(op.node);
    if (loop && !loop->length) return {};
    const Node flat = with_bodies(op.node.kind == OpKind::While ? as_scan(op.node) : op.node, without_bodies);
    if (!loop) return select_between_branches({op.graph, flat, op.operands});
    const int64_t nodes = std::ssize(bodies_of(flat)[0]->nodes());
    return *loop->length <= kMostUnrolledNodes / nodes ? unroll_scan({op.graph, flat, op.operands}) : Values();
  });
}

Values with_checkpoints(const Application& op, int64_t every) {
  const auto& loop = op.attributes<LoopAttributes>();
  const int64_t length = *loop.length, groups = length / every, grouped = groups * every;
  const Values xs = part_of(op.operands, loop.carries, loop.first_invariant());
  const auto take_steps = [&](int64_t count, const Values& carries_and_xs) {
    LoopAttributes shorter = loop;
    shorter.length = count;
    return emit_all(op.node.kind, joined(carries_and_xs, part_of(op.operands, loop.first_invariant())),
                    make_attributes(std::move(shorter)));
  };
  const auto take_groups = [&](const Values& carries) {
    LoopBuilder outer(op.graph);
    Values arguments;
    for (const Value& carry : carries) arguments.push_back(outer.add_carry(carry));
    for (const Value& x : xs) arguments.push_back(outer.add_x(split_axis(slice(x, 0, {0, grouped}), 0, groups, every)));
    Values results = outer.finish(op.node.kind, {.length = groups, .reverse = loop.reverse, .recomputes = true},
                                  take_steps(every, arguments));
    for (Value& y : std::span(results).subspan(loop.carries)) y = merge_axes(y, 0);
    return results;
  };
  const auto take_rest = [&](Values arguments) {
    for (const Value& x : xs) arguments.push_back(slice(x, 0, {grouped, length}));
    return take_steps(length - grouped, arguments);
  };

  const auto carries_of = [&](const Values& values) { return part_of(values, 0, loop.carries); };
  if (grouped == length) return take_groups(carries_of(op.operands));
  const Values first = loop.reverse ? take_rest(carries_of(op.operands)) : take_groups(carries_of(op.operands));
  Values results = loop.reverse ? take_groups(carries_of(first)) : take_rest(carries_of(first));
  for (size_t i = loop.carries; i < results.size(); ++i)
    results[i] = loop.reverse ? concat({results[i], first[i]}) : concat({first[i], results[i]});
  return results;
}

Graph with_checkpoints(Graph graph, Checkpoints which) {
  if (!has_bodies(graph)) return graph;
  graph = with_bodies(std::move(graph), [&](const Graph& body) { return with_checkpoints(body, which); });
  return remove_dead_nodes(rewrite(graph, [&](const Application& op, size_t /*index*/) -> Values {
    const auto* loop = find_attributes<LoopAttributes>(op.node);
    if (!loop || loop->length.value_or(INT64_MAX) > kLongestBound || loop->recomputes) return {};
    const bool is_long = which == Checkpoints::AllLoops
                             ? *loop->length >= kShortestRecomputed
                             : op.node.kind == OpKind::While && *loop->length >= kShortestLongBound;
    return is_long ? with_checkpoints(op, checkpoint_distance(*loop->length)) : Values();
  }));
}

}  // namespace cotan
