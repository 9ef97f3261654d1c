// Preparing a graph segment by segment, and joining the results into one graph again.
#include "compiler/preparation.h"

#include <map>

#include "compiler/hoisting.h"
#include "compiler/segments.h"
#include "compiler/takes_loops.h"
#include "ir/graph_state.h"
#include "ops/bodies.h"
#include "ops/building.h"

namespace cotan {
namespace {

/// The frozen nodes that no loop leads to. Each segment gets its own copy, so that the backend sees them as frozen.
std::vector<bool> plainly_frozen_nodes(const Graph& graph) {
  std::vector<bool> frozen = frozen_nodes(graph);
  for (size_t index = 0; index < frozen.size(); ++index) {
    const Node& node = graph.nodes()[index];
    const auto is_frozen = [&](ValueId operand) { return frozen[operand.node]; };
    if (has_bodies(node) || !std::ranges::all_of(node.operands, is_frozen)) frozen[index] = false;
  }
  return frozen;
}

/// A prepared body, less what it computes from frozen arguments alone.
class PreparedBody {
 public:
  /// `may_not_run` says that the first argument is a predicate. Nothing that could fault is then taken out.
  PreparedBody(const Graph& body, const Values& arguments, const std::vector<bool>& is_frozen, bool may_not_run,
               const Backend& backend, CompileOptions options) {
    Graph graph(body.name());
    Values sources;
    const size_t unread = arguments.size() - body.inputs().size();  // a cond's predicate
    for (size_t i = 0; i < arguments.size(); ++i) {
      const TensorType& type = i < unread ? arguments[i].type() : body.type(body.inputs()[i - unread].id);
      sources.push_back(is_frozen[i] ? add_param(graph, type) : add_input(graph, type));
      position_[sources.back().node().name] = i;
    }
    graph.set_outputs(inline_graph(body, graph, part_of(sources, unread)));
    if (may_not_run) graph = with_faults_tied(graph);

    options.may_assume = false;
    HoistedGraph split = hoist(prepare(graph, backend, options), {options});
    main_ = std::move(split.main);
    hoisted_ = inline_by_name(split.prologue, arguments, {});
  }

  /// Adds the rest to the graph of `arguments`, and gives its outputs.
  Values inline_on(const Values& arguments) const { return inline_by_name(main_, arguments, hoisted_); }

 private:
  /// Makes whatever is frozen and could fault wait for the first input.
  static Graph with_faults_tied(const Graph& graph) {
    const std::vector<bool> frozen = frozen_nodes(graph);
    return rewrite(graph, [&](Application op, size_t index) -> Values {
      if (!frozen[index] || !may_fault(op.node)) return {};
      op.operands[0] = emit(OpKind::Barrier, {op[0], op.graph.value(op.graph.inputs()[0].id)});
      return copy_node(op);
    });
  }

  /// Its last parameters are the hoisted values.
  Values inline_by_name(const Graph& part, const Values& arguments, const Values& hoisted) const {
    Rewriter rewriter(part, arguments[0].graph());
    for (const Graph::Input& input : part.inputs()) rewriter[input.id] = arguments[position_.at(input.name)];
    const size_t own = part.params().size() - hoisted.size();
    for (size_t i = 0; i < part.params().size(); ++i) {
      const Graph::Param& param = part.params()[i];
      rewriter[param.id] = i < own ? arguments[position_.at(param.name)] : hoisted[i - own];
    }
    rewriter.run();
    return rewriter.outputs();
  }

  std::map<std::string, size_t> position_;
  Graph main_;
  Values hoisted_;
};

class Preparation {
 public:
  Preparation(const Graph& source, const Backend& backend, const CompileOptions& options)
      : source_(source),
        backend_(backend),
        options_(options),
        frozen_(frozen_nodes(source)),
        target_(source.name()),
        values_(source, target_) {}

  Graph run() && {
    values_.copy_declarations();
    for (Segment& segment : cut_into_segments(source_, plainly_frozen_nodes(source_)).all) {
      if (segment.has_work()) add_segment(segment);
      if (segment.control) add_control(segment);
    }
    for (const auto& [name, id] : source_.outputs()) target_.add_output(name, values_[id]);
    for (const Value& assumption : assumptions_)
      target_.add_output(fmt::format("assumption#{}", target_.outputs().size()), assumption);
    return remove_dead_nodes(std::move(target_));
  }

 private:
  void add_segment(Segment& segment) {
    Graph& part = segment.graph;
    for (size_t i = 0; i < segment.params.size() && segment.control; ++i) {
      const Value param = part.value(part.params()[i].id);
      if (!frozen_[segment.params[i].node]) part.update(param, param);  // or it would count as frozen here
    }
    const Graph prepared = backend_.prepare(std::move(part), options_);
    Rewriter rewriter(prepared, target_);
    for (size_t i = 0; i < segment.inputs.size(); ++i) rewriter[prepared.inputs()[i].id] = values_[segment.inputs[i]];
    for (size_t i = 0; i < segment.params.size(); ++i) rewriter[prepared.params()[i].id] = values_[segment.params[i]];
    rewriter.run();

    const Values outputs = rewriter.outputs();
    for (size_t i = 0; i < segment.outputs.size(); ++i) values_[segment.outputs[i]] = outputs[i];
    assumptions_ = joined(std::move(assumptions_), part_of(outputs, segment.outputs.size()));
    if (segment.control) return;
    for (const auto& [param, value] : prepared.updates()) target_.update(rewriter[param], rewriter[value]);
  }

  void add_control(const Segment& segment) {
    const Node& node = source_.nodes()[*segment.control];
    const NameScope scope(target_, node.name);
    Application op{target_, node};
    for (size_t i = 0; i < node.operands.size(); ++i)
      op.operands.push_back(reshape_to(values_[segment.operands[i]], source_.type(node.operands[i]).shape));
    const auto prepare_bodies = [&] { return node.kind == OpKind::Cond ? prepare_cond(op) : prepare_loop(op); };
    const Values results = compile_whole_loop(backend_, source_, node, options_) ? copy_node(op) : prepare_bodies();
    for (uint32_t i = 0; i < results.size(); ++i) values_[{*segment.control, i}] = results[i];
  }

  Values prepare_loop(const Application& op) const {
    const auto& loop = op.attributes<LoopAttributes>();
    std::vector<bool> is_invariant(loop.first_invariant());
    is_invariant.resize(op.operands.size(), true);
    const PreparedBody body(*loop.body, op.operands, is_invariant, op.node.kind == OpKind::While, backend_, options_);
    return rebuild(op, [&](const Graph& /*old*/, const Values& arguments) { return body.inline_on(arguments); });
  }

  Values prepare_cond(const Application& op) const {
    std::vector<bool> is_frozen;
    for (const ValueId operand : op.node.operands) is_frozen.push_back(!is_frozen.empty() && frozen_[operand.node]);
    const auto& branches = op.attributes<CondAttributes>();
    const PreparedBody if_true(*branches.if_true, op.operands, is_frozen, true, backend_, options_);
    const PreparedBody if_false(*branches.if_false, op.operands, is_frozen, true, backend_, options_);
    return emit_cond(
        op[0], [&] { return if_true.inline_on(op.operands); }, [&] { return if_false.inline_on(op.operands); });
  }

  const Graph& source_;
  const Backend& backend_;
  const CompileOptions& options_;
  const std::vector<bool> frozen_;
  Graph target_;
  Rewriter values_;
  Values assumptions_;
};

}  // namespace

Graph prepare(const Graph& lowered, const Backend& backend, const CompileOptions& options) {
  if (!backend.optimizes() || !has_bodies(lowered)) return backend.prepare(lowered, options);
  return Preparation(lowered, backend, options).run();
}

}  // namespace cotan
