// Reverse mode through bodies.
//
// A scan's gradient is a scan in the other direction, which carries the cotangents of the carries. The forward scan
// keeps, as further ys, each step's carries and the results of its costly ops. The backward one computes the rest
// again. A `While` first becomes a scan. A cond's gradient is a cond that runs its branch again.
#include <map>

#include "ir/graph_state.h"
#include "ops/bodies.h"
#include "ops/family.h"
#include "transforms/loops/reshaping.h"
#include "transforms/loops/rules.h"
#include "transforms/loops/totals.h"

namespace cotan {
namespace {

/// A body followed by its backward pass. Its inputs are the body's, and then the cotangents of the flagged outputs.
struct Joint {
  Graph graph;
  Values inputs, outputs;  ///< The body's own.
  size_t forward_nodes;
  Values cotangents;  ///< For each of those inputs. Null is zero.

  Joint(const Graph& body, const Reach& flowing) : graph(body.name()) {
    for (const ValueId input : input_ids(body)) inputs.push_back(add_input(graph, body.type(input)));
    outputs = inline_graph(body, graph, inputs);
    forward_nodes = graph.nodes().size();
    Values arriving, active;
    for (size_t i = 0; i < outputs.size(); ++i)
      arriving.push_back(flowing.results[i] ? add_input(graph, outputs[i].type()) : Value());
    for (size_t i = 0; i < inputs.size(); ++i) active.push_back(flowing.inputs[i] ? inputs[i] : Value());
    cotangents = pull_back(graph, outputs, arriving, active);
  }
};

/// What lies on a way from an active operand to a result that has a cotangent.
Reach flowing_values(const Node& node, const Values& cotangents, const Flags& active) {
  Reach flowing = reach_from(node, active, Follow::Derivatives);
  const Reach awaited = reach_to(node, flags_of(cotangents), Follow::Derivatives);
  for (size_t i = 0; i < flowing.inputs.size(); ++i) flowing.inputs[i] = flowing.inputs[i] && awaited.inputs[i];
  for (size_t i = 0; i < flowing.results.size(); ++i) flowing.results[i] = flowing.results[i] && awaited.results[i];
  return flowing;
}

Value or_zeros(const Value& cotangent, const Value& primal) { return cotangent ? cotangent : full_like(primal, 0); }

Values pull_back_cond(Graph& graph, const Node& node, const Values& cotangents, const Reach& flowing) {
  const Values operands = values_of(node.operands, graph);
  Values arguments = part_of(operands, 1);
  for (size_t i = 0; i < cotangents.size(); ++i)
    if (flowing.results[i]) arguments.push_back(cotangents[i]);
  const auto backward = [&](const Graph& body) {
    Joint joint(body, flowing);
    Values leaving;
    for (size_t i = 0; i < joint.inputs.size(); ++i)
      if (flowing.inputs[i]) leaving.push_back(or_zeros(joint.cotangents[i], joint.inputs[i]));
    joint.graph.set_outputs(leaving);
    return inline_graph(joint.graph, graph, arguments);
  };
  const auto& branches = attributes<CondAttributes>(node);
  const Values results =
      emit_cond(operands[0], [&] { return backward(*branches.if_true); }, [&] { return backward(*branches.if_false); });

  Values leaving(1);
  auto next = results.begin();
  for (const bool flows : flowing.inputs) leaving.push_back(flows ? *next++ : Value());
  return leaving;
}

/// Whether computing it again costs about what storing and loading it would.
bool is_cheap(const Graph& graph, const Node& node) {
  using enum OpKind;
  // A sum's derivative reads no operand, so keeping a sum of products takes less room than keeping those.
  const auto is_product = [&](ValueId id) { return graph.nodes()[id.node].kind == MatMul; };
  if (node.kind == Add && std::ranges::all_of(node.operands, is_product)) return false;
  constexpr OpKind kOnePass[] = {Relu, Activation, Concat, Pad, Gather, RandomBits, StopGradient, CustomGradient};
  const OpClass op_class = op_of(node).op_class;
  return op_class == OpClass::Elementwise || op_class == OpClass::View || std::ranges::count(kOnePass, node.kind) > 0;
}

/// Whether its derivative looks for the operand that equals its result. That operand may round differently when it is
/// computed again, so the result must come from it, and not from the forward scan.
bool picks_extreme(const Node& node) {
  if (node.kind != OpKind::Scatter) return node.kind == OpKind::ReduceMax || node.kind == OpKind::ReduceMin;
  const ScatterMode mode = attributes<IndexAttributes>(node).mode;
  return mode == ScatterMode::Max || mode == ScatterMode::Min;
}

class ScanGradient {
 public:
  ScanGradient(Graph& graph, uint32_t index, const Reach& flowing)
      : graph_(graph),
        index_(index),
        loop_(attributes<LoopAttributes>(node())),
        operands_(values_of(node().operands, graph)),
        flowing_(flowing),
        joint_(*loop_.body, flowing),
        totals_(/*may_stack=*/!loop_.recomputes) {}

  Values run(const Values& cotangents) && {
    // The backward body gives the cotangents of the carries, the terms to add up, those of the xs, and those to stack.
    Values carries, xs;
    for (size_t i = 0; i < operands_.size(); ++i) {
      const Value& cotangent = joint_.cotangents[i];
      if (i < loop_.carries && flowing_.inputs[i]) carries.push_back(or_zeros(cotangent, joint_.inputs[i]));
      if (i >= loop_.carries && i < loop_.first_invariant() && cotangent) xs.push_back(cotangent);
      if (i >= loop_.first_invariant() && cotangent) totals_.add(cotangent);
    }
    const size_t first_sum = carries.size(), first_x = first_sum + totals_.summed().size();
    const Values wanted = joined(joined(carries, totals_.summed()), joined(xs, totals_.stacked()));
    const Values results = scan_backward(ids_of(wanted, joint_.graph), cotangents, first_sum, first_x);

    const Values totals = totals_.finish(part_of(results, first_sum, first_x), part_of(results, first_x + xs.size()));
    auto carry = results.begin(), x = results.begin() + first_x, total = totals.begin();
    Values leaving(operands_.size());
    for (size_t i = 0; i < leaving.size(); ++i) {
      if (i < loop_.carries ? !flowing_.inputs[i] : !joint_.cotangents[i]) continue;
      leaving[i] = *(i < loop_.carries ? carry : i < loop_.first_invariant() ? x : total)++;
    }
    return leaving;
  }

 private:
  Node& node() const { return state_of(graph_).nodes[index_]; }

  /// The part of the joint graph that the backward body holds.
  Excerpt backward_part(const std::vector<ValueId>& wanted) const {
    const Flags varying(loop_.first_invariant(), true);
    const ValueMap<bool> varies = values_reached(joint_.graph, varying, Follow::Values);
    return {joint_.graph, wanted, [&](ValueId id) {
              const bool can_stack = joint_.graph.type(id).shape.rank() < kMaxRank;
              const Node& made_by = joint_.graph.nodes()[id.node];
              return !loop_.recomputes && id.node < joint_.forward_nodes && varies[id] && can_stack &&
                     !is_cheap(joint_.graph, made_by) && !picks_extreme(made_by);
            }};
  }

  /// Makes the forward scan stack these values, and gives the stacks.
  Values keep(const std::vector<ValueId>& values) {
    std::vector<ValueId> outputs = ids_of(joint_.outputs, joint_.graph);
    std::vector<ValueId> stacks;
    for (const ValueId id : values) {
      const size_t result = std::find(outputs.begin() + loop_.carries, outputs.end(), id) - outputs.begin();
      if (result == outputs.size()) outputs.push_back(id);
      stacks.push_back({index_, static_cast<uint32_t>(result)});
    }
    Node& scan = node();
    scan = with_bodies(std::move(scan), [&](const Graph& old) {
      Graph body(old.name());
      Values inputs;
      for (const Value& input : joint_.inputs) inputs.push_back(add_input(body, input.type()));
      const Excerpt forward(joint_.graph, outputs, [](ValueId) { return false; });
      body.set_outputs(forward.copy_to(body, [&](ValueId id) { return inputs[id.node]; }));
      return body;
    });
    scan.results = op_of(scan).infer(scan, operand_types(graph_, scan), Check(scan));
    state_of(graph_).known.erase(index_);
    return values_of(stacks, graph_);
  }

  /// The wanted values from `first_sum` to `first_y` are added up over the steps.
  Values scan_backward(const std::vector<ValueId>& wanted, const Values& cotangents, size_t first_sum, size_t first_y) {
    const Excerpt backward = backward_part(wanted);
    // The joint graph begins with the body's inputs, so there a node's index is its operand's.
    const auto is_operand = [&](ValueId id) { return id.node >= loop_.carries && id.node < operands_.size(); };
    std::vector<ValueId> kept = backward.given();
    std::erase_if(kept, [&](ValueId id) { return is_operand(id) || id.node >= joint_.forward_nodes; });
    const Values stacks = keep(kept);

    LoopBuilder builder(graph_);
    std::map<ValueId, Value> arguments;
    auto input = joint_.graph.inputs().begin() + operands_.size();
    for (size_t i = 0; i < cotangents.size(); ++i) {
      if (!flowing_.results[i]) continue;
      arguments[input++->id] =
          i < loop_.carries ? builder.add_carry(or_zeros(cotangents[i], operands_[i])) : builder.add_x(cotangents[i]);
    }
    for (size_t i = 0; i < kept.size(); ++i) arguments[kept[i]] = builder.add_x(stacks[i]);
    Values outputs = backward.copy_to(graph_, [&](ValueId id) {
      if (!is_operand(id)) return arguments.at(id);
      return id.node < loop_.first_invariant() ? builder.add_x(operands_[id.node]) : operands_[id.node];
    });
    for (size_t i = first_sum; i < first_y; ++i) {
      const Value term = widen(outputs[i]);
      outputs[i] = builder.add_carry(full_like(term, 0)) + term;
    }
    return builder.finish(OpKind::Scan,
                          {.length = loop_.length, .reverse = !loop_.reverse, .recomputes = loop_.recomputes}, outputs);
  }

  Graph& graph_;
  const uint32_t index_;
  const LoopAttributes loop_;
  const Values operands_;
  const Reach& flowing_;
  Joint joint_;
  Totals totals_;
};

}  // namespace

Values pull_back_bodies(Graph& graph, uint32_t index, const Values& cotangents, const Flags& active) {
  Node& node = state_of(graph).nodes[index];
  const Reach flowing = flowing_values(node, cotangents, active);
  if (!has_any(flowing.inputs)) return {};
  if (node.kind == OpKind::Cond) return pull_back_cond(graph, node, cotangents, flowing);
  if (node.kind == OpKind::While) {
    if (attributes<LoopAttributes>(node).length.value_or(INT64_MAX) > kLongestBound) {
      fail(ErrorKind::Unsupported,
           "{}: its gradient needs a bound on the count of steps, of at most {}; give it max_steps",
           describe_node(node), kLongestBound);
    }
    node = as_scan(node);
  }
  return ScanGradient(graph, index, flowing).run(cotangents);
}

}  // namespace cotan
