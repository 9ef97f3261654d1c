// Simplifying a loop or a cond. Its bodies are simplified with what is known of its operands and its readers. It is
// then built anew, without the carries and ys that nothing needs, and without the work that every step would repeat.
#include <map>

#include "ir/graph_state.h"
#include "ops/bodies.h"
#include "ops/family.h"
#include "transforms/loops/reshaping.h"
#include "transforms/loops/rules.h"
#include "transforms/passes.h"
#include "transforms/simplifier.h"

namespace cotan {
namespace {

constexpr size_t kSmallBytes = 16 << 10;  // so little may leave a loop whatever it is made from

/// On a body that has been through all this. Without it, the time would grow exponentially with the nesting.
struct IsSimplest {};

bool is_always(const Value& predicate, bool truth) {
  const std::optional<Scalar> filled = fill_value(predicate);
  return filled && (filled->as<double>() != 0) == truth;
}

/// For each input of the bodies, whether it is always its operand: an invariant, or a carry that is handed on as it is.
Flags steady_inputs(const Node& node) {
  const auto* loop = find_attributes<LoopAttributes>(node);
  if (!loop) return Flags(node.operands.size() - 1, true);
  const Graph& body = *loop->body;
  Flags steady;
  for (size_t i = 0; i < body.inputs().size(); ++i)
    steady.push_back(i < loop->carries ? body.outputs()[i].id == body.inputs()[i].id : i >= loop->first_invariant());
  if (node.kind == OpKind::While) steady[0] = false;  // the predicate must stay a carry
  return steady;
}

Values arguments_of(const Application& op) { return part_of(op.operands, op.node.kind == OpKind::Cond ? 1 : 0); }

bool is_simplest(const Application& op, const Flags& kept) {
  const auto is_marked = [](const Body& body) { return find_annotation<IsSimplest>(*body) != nullptr; };
  if (std::ranges::count(kept, false) > 0 || !std::ranges::all_of(bodies_of(op.node), is_marked)) return false;
  const Flags steady = steady_inputs(op.node);
  const Values arguments = arguments_of(op);
  std::set<ValueId> seen;
  for (size_t i = 0; i < arguments.size(); ++i)
    if (steady[i] && (is_copied_into_bodies(arguments[i].node()) || !seen.insert(arguments[i].id()).second))
      return false;
  return true;
}

/// A body of the same types. It reads one input of those that are equal, has its own copy of those that are small
/// constants, and gives zeros for what is not kept.
Graph specialize(const Graph& body, const Application& op, const Flags& kept) {
  const Flags steady = steady_inputs(op.node);
  const Values arguments = arguments_of(op);
  Graph special(body.name());
  Values inputs;
  for (const ValueId input : input_ids(body)) inputs.push_back(add_input(special, body.type(input)));
  Values read = inputs;
  std::map<ValueId, Value> first_of;
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (!steady[i]) continue;
    const Node& node = arguments[i].node();
    read[i] = is_copied_into_bodies(node) ? copy_node({special, node})[0]
                                          : first_of.try_emplace(arguments[i].id(), inputs[i]).first->second;
  }

  Values outputs = inline_graph(body, special, read);
  const auto* loop = find_attributes<LoopAttributes>(op.node);
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (!kept[i]) outputs[i] = full_like(outputs[i], 0);
    if (loop && i < loop->carries && steady[i]) outputs[i] = inputs[i];
  }
  special.set_outputs(outputs);
  return simplify(special);
}

/// Marks the node that a builder has just added, and looks for an equal one.
Values settle(const Values& results, Simplifier& simplifier) {
  if (results.empty()) return {};
  Graph& graph = results[0].graph();
  const Node& node = results[0].node();
  for (const Body& body : bodies_of(node)) state_of(*body).annotations.emplace_back(IsSimplest());
  return simplifier.find_or_copy({graph, node, values_of(node.operands, graph)});
}

/// Gives the null results the rebuilt node's, if they are kept, and zeros otherwise.
Values complete(Values results, const Values& rebuilt, const Flags& kept, const Application& op,
                Simplifier& simplifier) {
  auto next = rebuilt.begin();
  for (size_t i = 0; i < results.size(); ++i)
    if (!results[i]) results[i] = kept[i] ? *next++ : simplifier.fill(op.graph, op.node.results[i], 0);
  return results;
}

/// Some values of a body, in the outer graph, where others are `known`.
Values inline_some(const Graph& body, const std::vector<ValueId>& wanted, Graph& target,
                   const std::map<ValueId, Value>& known, const RewriteRule& rule = nullptr) {
  const Excerpt excerpt(body, wanted, [&](ValueId id) { return known.contains(id); });
  return excerpt.copy_to(target, [&](ValueId id) { return known.at(id); }, rule);
}

/// Nothing leaves a branch, which may never be taken.
Values rebuild_cond(const Application& op, const Flags& kept, Simplifier& simplifier) {
  const Values rebuilt = rebuild(op, [&](const Graph& body, const Values& arguments) {
    std::map<ValueId, Value> known;
    for (size_t i = 0; i < arguments.size(); ++i) known[body.inputs()[i].id] = arguments[i];
    std::vector<ValueId> wanted;
    for (size_t i = 0; i < kept.size(); ++i)
      if (kept[i]) wanted.push_back(body.outputs()[i].id);
    return inline_some(body, wanted, op.graph, known);
  });
  return complete(Values(kept.size()), settle(rebuilt, simplifier), kept, op, simplifier);
}

class LoopRebuilder {
 public:
  LoopRebuilder(const Application& op, const Flags& needed, Simplifier& simplifier)
      : op_(op),
        loop_(op.attributes<LoopAttributes>()),
        body_(*loop_.body),
        simplifier_(simplifier),
        steady_(steady_inputs(op.node)),
        kept_(reach_to(op.node, needed, Follow::Values)),
        results_(needed.size()) {
    for (size_t i = 0; i < steady_.size(); ++i)
      if (steady_[i]) known_[body_.inputs()[i].id] = op[i];
    classify_nodes();
  }

  Values run() && {
    std::vector<ValueId> wanted;
    for (size_t i = 0; i < results_.size(); ++i) {
      if (kept_.results[i]) results_[i] = without_loop(i);
      if (kept_.results[i] && !results_[i]) wanted.push_back(body_.outputs()[i].id);
    }
    std::vector<ValueId> leaving = Excerpt(body_, wanted, [&](ValueId id) { return leaves_[id.node]; }).given();
    std::erase_if(leaving, [&](ValueId id) { return !leaves_[id.node]; });
    const Values moved = outside(leaving);
    for (size_t i = 0; i < leaving.size(); ++i) known_[leaving[i]] = moved[i];

    LoopBuilder builder(op_.graph);
    const std::vector<ValueId> read = Excerpt(body_, wanted, [&](ValueId id) { return known_.contains(id); }).given();
    for (size_t i = 0; i < loop_.first_invariant(); ++i) {
      const ValueId input = body_.inputs()[i].id;
      if (i < loop_.carries && kept_.inputs[i] && !steady_[i]) known_[input] = builder.add_carry(op_[i]);
      if (i >= loop_.carries && std::ranges::binary_search(read, input)) known_[input] = builder.add_x(op_[i]);
    }
    const Values rebuilt = builder.finish(op_.node.kind, loop_, inline_some(body_, wanted, op_.graph, known_));
    return complete(std::move(results_), settle(rebuilt, simplifier_), kept_.results, op_, simplifier_);
  }

 private:
  /// Views stay, since they are free. So does what is larger than all that it is made from, such as decoded weights,
  /// which a backend may rather read as they are stored.
  void classify_nodes() {
    std::vector<size_t> footprint;  // the stored bytes that a node stands for
    for (const Node& node : body_.nodes()) {
      const auto index = static_cast<uint32_t>(footprint.size());
      bool varies = node.kind == OpKind::Input && !known_.contains({index, 0});
      if (op_.node.kind == OpKind::While && may_fault(node)) varies = true;  // the loop may take no step
      const size_t bytes = node.results[0].byte_count();
      size_t made_from = node.kind == OpKind::Input || node.kind == OpKind::Constant ? bytes : 0;
      for (const ValueId operand : node.operands) {
        varies = varies || varies_[operand.node];
        made_from = std::min(made_from + footprint[operand.node], bytes);
      }
      const OpClass op_class = op_of(node).op_class;
      const bool decodes = node.kind == OpKind::Dequantize || node.kind == OpKind::DecodeWeights;
      const bool is_work = op_class != OpClass::Source && op_class != OpClass::View && !decodes;
      varies_.push_back(varies);
      leaves_.push_back(!varies && is_work && bytes <= std::max(made_from, kSmallBytes));
      footprint.push_back(leaves_.back() ? bytes : made_from);
    }
  }

  Values outside(const std::vector<ValueId>& steady) const {
    return inline_some(body_, steady, op_.graph, known_,
                       [&](const Application& op, size_t /*index*/) { return simplifier_.add(op); });
  }

  /// A result that takes no steps to find, or null.
  Value without_loop(size_t result) const {
    if (result < loop_.carries) return steady_[result] ? op_[result] : Value();
    const TensorType& type = op_.node.results[result];
    const ValueId y = body_.outputs()[result].id;
    if (!varies_[y.node]) return with_batch(outside({y})[0], false, type.shape[0]);
    const Value xs = xs_behind(op_, y);
    return xs ? reshape_to(xs, type.shape) : Value();
  }

  const Application& op_;
  const LoopAttributes& loop_;
  const Graph& body_;
  Simplifier& simplifier_;
  const Flags steady_;
  const Reach kept_;
  Flags varies_, leaves_;           // for each node of the body
  std::map<ValueId, Value> known_;  // values of the body, in the outer graph
  Values results_;
};

/// Whether a `While` always takes all the steps that it may.
bool is_counted(const Application& op) {
  const auto& loop = op.attributes<LoopAttributes>();
  const Value next = loop.body->value(loop.body->outputs()[0].id);
  return loop.length && is_always(op[0], true) && (is_always(next, true) || next.id() == loop.body->inputs()[0].id);
}

/// The results of a node whose course is known, or nothing.
Values short_cut(const Application& op, Simplifier& simplifier) {
  const RewriteRule simplified = [&](const Application& inner, size_t /*index*/) { return simplifier.add(inner); };
  if (const auto* branches = find_attributes<CondAttributes>(op.node)) {
    if (!fill_value(op[0])) return {};
    const Graph& taken = is_always(op[0], true) ? *branches->if_true : *branches->if_false;
    return inline_graph(taken, op.graph, arguments_of(op), simplified);
  }
  const auto& loop = op.attributes<LoopAttributes>();
  if (op.node.kind == OpKind::Scan) return *loop.length <= 1 ? unroll_scan(op, simplified) : Values();
  return is_always(op[0], false) || loop.length == 0 ? part_of(op.operands, 0, loop.carries) : Values();
}

}  // namespace

Values simplify_bodies(const Application& op, const Flags& needed, Simplifier& simplifier) {
  if (op.node.kind == OpKind::While && is_counted(op)) {
    Node scan = op.node;
    scan.kind = OpKind::Scan;
    return simplify_bodies({op.graph, scan, op.operands}, needed, simplifier);
  }
  if (Values results = short_cut(op, simplifier); !results.empty()) return results;
  const Flags kept = reach_to(op.node, needed, Follow::Values).results;
  if (is_simplest(op, kept)) return simplifier.find_or_copy(op);

  const Node node = with_bodies(op.node, [&](const Graph& body) { return specialize(body, op, kept); });
  const Application special{op.graph, node, op.operands};
  return node.kind == OpKind::Cond ? rebuild_cond(special, needed, simplifier)
                                   : LoopRebuilder(special, needed, simplifier).run();
}

ValueMap<bool> values_in_demand(const Graph& graph) {
  ValueMap<bool> needed(graph);
  for (const Graph::Output& output : graph.outputs()) needed[output.id] = true;
  for (const Graph::Update& update : graph.updates()) needed[update.value] = true;
  for (auto index = static_cast<uint32_t>(graph.nodes().size()); index-- > 0;) {
    const Node& node = graph.nodes()[index];
    if (node.kind == OpKind::Guard) needed[{index, 0}] = true;
    const Flags results = flags_of_results(needed, graph, index);
    if (!has_any(results)) continue;
    const Flags is_read = operands_reaching(node, results, Follow::Values);
    for (size_t i = 0; i < is_read.size(); ++i) needed[node.operands[i]] |= is_read[i];
  }
  return needed;
}

}  // namespace cotan
