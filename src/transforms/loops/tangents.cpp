// Forward mode through bodies: a tangent travels beside its value, as another carry, x or y.
#include "ops/bodies.h"
#include "ops/building.h"
#include "transforms/loops/rules.h"

namespace cotan {
namespace {

/// One list of the outputs of a body, in which each that is flagged is followed by its tangent.
Values interleaved(const Graph& body, Graph& target, const Duals& arguments, const Flags& varies) {
  const auto [outputs, tangents] = push_forward(body, target, arguments);
  Values both;
  for (size_t i = 0; i < outputs.size(); ++i) {
    both.push_back(outputs[i]);
    if (varies[i]) both.push_back(tangents[i] ? tangents[i] : full_like(outputs[i], 0));
  }
  return both;
}

Values push_through_cond(const Application& op, const Values& tangents, const Flags& varies) {
  return rebuild(op, [&](const Graph& body, const Values& arguments) {
    return interleaved(body, op.graph, {arguments, part_of(tangents, 1)}, varies);
  });
}

Values push_through_loop(const Application& op, Values tangents, const Flags& varies) {
  const auto& loop = op.attributes<LoopAttributes>();
  LoopBuilder builder(op.graph);
  Values arguments = op.operands;
  for (size_t i = 0; i < loop.carries; ++i) {
    arguments[i] = builder.add_carry(op[i]);
    if (varies[i]) tangents[i] = builder.add_carry(tangents[i] ? tangents[i] : full_like(op[i], 0));
  }
  for (size_t i = loop.carries; i < loop.first_invariant(); ++i) {
    arguments[i] = builder.add_x(op[i]);
    if (tangents[i]) tangents[i] = builder.add_x(tangents[i]);
  }
  return builder.finish(op.node.kind, loop, interleaved(*loop.body, op.graph, {arguments, tangents}, varies));
}

}  // namespace

Duals push_through_bodies(const Application& op, const Values& tangents) {
  const Flags varies = reach_from(op.node, flags_of(tangents), Follow::Derivatives).results;
  const Values both =
      op.node.kind == OpKind::Cond ? push_through_cond(op, tangents, varies) : push_through_loop(op, tangents, varies);
  Duals results;
  auto next = both.begin();
  for (const bool has_tangent : varies) {
    results.primals.push_back(*next++);
    results.tangents.push_back(has_tangent ? *next++ : Value());
  }
  return results;
}

}  // namespace cotan
