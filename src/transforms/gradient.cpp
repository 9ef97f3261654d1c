// Reverse mode. A composite may name its backward op. All else is derived: a primitive's forward derivative is built on
// placeholder tangents, and the linear nodes that this made are transposed.
#include <map>

#include "ir/graph_state.h"
#include "ops/building.h"
#include "ops/quantized.h"
#include "ops/rewrite.h"
#include "transforms/differentiate.h"
#include "transforms/loops/reshaping.h"
#include "transforms/loops/rules.h"
#include "transforms/transformable.h"

namespace cotan {
namespace {

Application application_at(Graph& graph, uint32_t index) {
  const Node& node = graph.nodes()[index];
  Application op{graph, node, values_of(node.operands, graph)};
  for (uint32_t result = 0; result < node.results.size(); ++result) op.results.push_back(graph.value({index, result}));
  return op;
}

uint32_t node_count(const Graph& graph) { return static_cast<uint32_t>(graph.nodes().size()); }

/// The values that depend on some seeds, from a first node on, each with the sum of its cotangents so far.
class Cotangents {
 public:
  Cotangents(const Graph& graph, const Values& seeds) : graph_(graph) {
    for (const Value& seed : seeds) {
      if (seed) sums_[seed.id()];
    }
  }

  /// Follows the dependence through the nodes from `first` to the graph's end.
  void spread(uint32_t first) {
    for (uint32_t index = first; index < node_count(graph_); ++index) {
      const Node& node = graph_.nodes()[index];
      const auto depends = [&](ValueId operand) { return has(operand); };
      if (node.kind == OpKind::StopGradient || std::none_of(node.operands.begin(), node.operands.end(), depends))
        continue;
      for (uint32_t result = 0; result < node.results.size(); ++result) {
        if (is_float(node.results[result].dtype)) sums_[{index, result}];
      }
    }
  }

  bool has(ValueId id) const { return sums_.contains(id); }
  /// Null while nothing has been added.
  Value operator[](ValueId id) const { return has(id) ? sums_.at(id) : Value(); }
  void add(const Value& primal, const Value& cotangent) {
    if (has(primal.id())) sums_[primal.id()] = add_optional(sums_[primal.id()], cotangent);
  }

 private:
  const Graph& graph_;
  std::map<ValueId, Value> sums_;
};

/// Each operand's cotangent for a primitive. The placeholders, and the nodes that depend on them, end up dead.
Values transpose_derivative(const Application& op, const Values& cotangents, const Cotangents& active) {
  Values tangents;
  for (const Value& operand : op.operands)
    tangents.push_back(active.has(operand.id()) ? full_like(operand, 0) : Value());
  const uint32_t first = node_count(op.graph);
  const Op& row = op_of(op.node);
  const Values pushed = row.jvp_all ? row.jvp_all(op, tangents) : Values{row.jvp(op, tangents)};

  Cotangents linear(op.graph, tangents);
  linear.spread(first);
  uint32_t index = node_count(op.graph);
  for (size_t result = 0; result < pushed.size(); ++result)
    if (pushed[result]) linear.add(pushed[result], cotangents[result]);
  while (index-- > first) {
    const Value arriving = linear[{index, 0}];
    if (!arriving) continue;
    const Application step = application_at(op.graph, index);
    const auto transpose = op_of(step.node).transpose;
    if (!transpose) fail(ErrorKind::Internal, "the derivative of {} is not linear in {}", op.node.kind, step.node.kind);
    for (size_t i = 0; i < step.operands.size(); ++i) {
      if (linear.has(step[i].id())) linear.add(step[i], transpose(step, arriving, i));
    }
  }
  for (Value& placeholder : tangents) placeholder = placeholder ? linear[placeholder.id()] : Value();
  return tangents;
}

/// Passes cotangents back through the nodes from `first` to `end`. It recurses only into decompositions.
void sweep(Graph& graph, Cotangents& cotangents, uint32_t first, uint32_t end) {
  for (uint32_t index = end; index-- > first;) {
    const Node& node = graph.nodes()[index];
    const auto is_active = [&](ValueId operand) { return cotangents.has(operand); };
    const auto is_given = [](const Value& cotangent) { return bool(cotangent); };
    Values arriving;
    for (uint32_t result = 0; result < node.results.size(); ++result) arriving.push_back(cotangents[{index, result}]);
    if (std::none_of(arriving.begin(), arriving.end(), is_given)) continue;
    if (std::none_of(node.operands.begin(), node.operands.end(), is_active)) continue;

    const NameScope scope(graph, node.name);
    const Application op = application_at(graph, index);
    if (has_bodies(node)) {
      Flags active;
      for (const ValueId operand : node.operands) active.push_back(is_active(operand));
      const Values leaving = pull_back_bodies(graph, index, arriving, active);
      for (size_t i = 0; i < leaving.size(); ++i) cotangents.add(op[i], leaving[i]);
      continue;
    }
    const Op& row = op_of(node);
    // A named backward op knows only the first result. The others get cotangents in a second differentiation.
    const bool has_backward = row.backward && std::none_of(arriving.begin() + 1, arriving.end(), is_given);
    if (row.is_composite() && !has_backward && !row.jvp) {
      const uint32_t body = node_count(graph);
      const Values results = row.decompose(op);
      const uint32_t body_end = node_count(graph);
      cotangents.spread(body);
      for (size_t i = 0; i < results.size(); ++i) cotangents.add(results[i], arriving[i]);
      sweep(graph, cotangents, body, body_end);
      continue;
    }
    const Values leaving =
        has_backward ? row.backward(op, arriving[0]) : transpose_derivative(op, arriving, cotangents);
    for (size_t i = 0; i < leaving.size(); ++i) cotangents.add(op[i], leaving[i]);
  }
}

}  // namespace

Values pull_back(Graph& graph, const Values& outputs, const Values& cotangents, const Values& wrt) {
  uint32_t first = node_count(graph), end = 0;
  for (const Value& source : wrt)
    if (source) first = std::min(first, ids_of({source}, graph)[0].node);

  Cotangents sums(graph, wrt);
  sums.spread(first);
  for (size_t i = 0; i < outputs.size(); ++i) {
    sums.add(outputs[i], cotangents[i]);
    end = std::max(end, outputs[i].id().node + 1);
  }
  sweep(graph, sums, first, end);

  Values gradients;
  for (const Value& source : wrt) gradients.push_back(source ? sums[source.id()] : Value());
  return gradients;
}

Values append_gradients(const Value& output, const Value& cotangent, const Values& wrt) {
  Check("grad", output).has_type(cotangent.type(), output.type(), "the cotangent");
  forbid_rounding(output.graph());
  Values gradients = pull_back(output.graph(), {output}, {cotangent}, wrt);
  for (size_t i = 0; i < wrt.size(); ++i)
    if (!gradients[i]) gradients[i] = full_like(wrt[i], 0);
  return gradients;
}

Values differentiable_sources(const Graph& graph, const Names& wrt) {
  Values sources;
  for (const Name& name : wrt) {
    sources.push_back(find_source(graph, name));
    require(is_float(sources.back().dtype()), "cannot differentiate with respect to \"{}\", which is {}", name.text,
            sources.back().type());
  }
  return sources;
}

Value differentiated_output(const Graph& graph, const GradOptions& options) {
  for (const auto& output : graph.outputs()) {
    if (!options.output.empty() && output.name != options.output) continue;
    require(is_float(graph.type(output.id).dtype), "cannot differentiate the output \"{}\", which is {}", output.name,
            graph.type(output.id));
    return graph.value(output.id);
  }
  require(!graph.outputs().empty(), "\"{}\" has no output to differentiate", graph.name());
  fail(ErrorKind::InvalidArgument, "\"{}\" has no output \"{}\"; {}", graph.name(), options.output,
       suggest(options.output, names_of(graph.outputs())));
}

std::string fresh_name(const Graph& graph, std::string_view stem, std::string_view suffix) {
  std::string name = fmt::format("{}{}", stem, suffix);
  for (int number = 2; graph.find(name); ++number) name = fmt::format("{}{}{}", stem, number, suffix);
  return name;
}

Graph grad_with_loss(const Graph& graph, const Names& wrt, const GradOptions& options) {
  Graph result = with_checkpoints(transformable(graph), Checkpoints::LongBounds);
  const Value output = differentiated_output(result, options);
  const Values sources = differentiable_sources(result, wrt);
  const Value cotangent = result.input(fresh_name(result, "d_output"), output.shape(), output.dtype(), {.fill = 1});
  const Values gradients = append_gradients(output, cotangent, sources);
  for (size_t i = 0; i < wrt.size(); ++i)
    result.add_output(fresh_name(result, "grad", "." + wrt[i].text), gradients[i]);
  return remove_dead_nodes(std::move(result));
}

}  // namespace cotan
