// Cutting bodies out of the graph that they were built in.
#include "ops/bodies.h"

#include <map>
#include <set>

#include "ir/graph_state.h"
#include "ops/linear_cross_entropy.h"

namespace cotan {
namespace {

constexpr int64_t kMostCopiedElements = 4096;  // of a constant: each body's copy takes room on a device

bool is_declared(const Node& node) { return node.kind == OpKind::Input || node.kind == OpKind::Parameter; }

std::string next_name(const Graph& body) { return std::to_string(body.inputs().size() + body.params().size()); }

struct Cut {
  std::vector<Body> bodies;
  Values captures;  ///< Each body takes the placeholders, and then these.
};

/// A body for each list of outputs, made of the nodes from `first` on.
Cut cut_out(const Graph& graph, size_t first, const Values& placeholders, const std::vector<Values>& outputs) {
  const auto is_outside = [&](ValueId id) {
    const Node& node = graph.nodes()[id.node];
    return node.kind == OpKind::Guard || (id.node < first && !is_copied_into_bodies(node));
  };
  std::vector<Excerpt> excerpts;
  std::set<ValueId> captured;
  for (const Values& some : outputs) {
    const Excerpt& excerpt = excerpts.emplace_back(graph, ids_of(some, graph), is_outside);
    captured.insert(excerpt.given().begin(), excerpt.given().end());
  }
  for (const Value& placeholder : placeholders) captured.erase(placeholder.id());
  for (const ValueId id : captured)
    if (id.node >= first && is_placeholder(graph.nodes()[id.node])) fail_for_escape();

  Cut cut{.captures = values_of(std::vector(captured.begin(), captured.end()), graph)};
  for (const Excerpt& excerpt : excerpts) {
    const auto body = std::make_shared<Graph>("body");
    std::map<ValueId, Value> inputs;
    for (const Value& value : joined(placeholders, cut.captures)) inputs[value.id()] = add_input(*body, value.type());
    body->set_outputs(excerpt.copy_to(*body, [&](ValueId id) { return inputs.at(id); }));
    cut.bodies.push_back(body);
  }
  return cut;
}

}  // namespace

std::vector<ValueId> input_ids(const Graph& graph) {
  std::vector<ValueId> ids;
  for (const Graph::Input& input : graph.inputs()) ids.push_back(input.id);
  return ids;
}

std::vector<ValueId> output_ids(const Graph& graph) {
  std::vector<ValueId> ids;
  for (const Graph::Output& output : graph.outputs()) ids.push_back(output.id);
  return ids;
}

Value add_input(Graph& body, const TensorType& type) { return body.input(next_name(body), type.shape, type.dtype); }

Value add_param(Graph& body, const TensorType& type) { return body.param(next_name(body), type.shape, type.dtype); }

Excerpt::Excerpt(const Graph& source, std::vector<ValueId> wanted, const std::function<bool(ValueId)>& is_given)
    : source_(source), wanted_(std::move(wanted)) {
  std::set<ValueId> given;
  std::set<uint32_t> nodes;
  for (std::vector<ValueId> pending = wanted_; !pending.empty();) {
    const ValueId id = pending.back();
    pending.pop_back();
    const Node& node = source.nodes()[id.node];
    if (is_declared(node) || is_given(id)) {
      given.insert(id);
    } else if (nodes.insert(id.node).second) {
      pending.insert(pending.end(), node.operands.begin(), node.operands.end());
    }
  }
  given_.assign(given.begin(), given.end());
  nodes_.assign(nodes.begin(), nodes.end());
}

Values Excerpt::copy_to(Graph& target, const std::function<Value(ValueId)>& value_of_given,
                        const RewriteRule& rule) const {
  std::map<ValueId, Value> copies;
  for (const ValueId id : given_) copies[id] = value_of_given(id);
  for (const uint32_t index : nodes_) {
    Application op{target, source_.nodes()[index]};
    for (const ValueId operand : op.node.operands) op.operands.push_back(copies.at(operand));
    const NameScope scope(target, op.node.name.empty() ? state_of(target).scope : op.node.name);
    Values results = rule ? rule(op, index) : Values();
    if (results.empty()) results = copy_node(op);
    for (uint32_t result = 0; result < results.size(); ++result) copies.try_emplace({index, result}, results[result]);
  }
  Values values;
  for (const ValueId id : wanted_) values.push_back(copies.at(id));
  return values;
}

Value LoopBuilder::add_carry(const Value& init, const Value& placeholder) {
  inits_.push_back(init);
  return carries_.emplace_back(placeholder ? placeholder : add_placeholder(graph_, init.type()));
}

Value LoopBuilder::add_x(const Value& xs) {
  stacks_.push_back(xs);
  const Shape place = std::span(xs.shape().begin() + 1, xs.shape().end());
  return xs_.emplace_back(add_placeholder(graph_, {place, xs.dtype()}));
}

Values LoopBuilder::finish(OpKind kind, LoopAttributes like, const Values& outputs) const {
  if (outputs.empty()) return {};
  const Cut cut = cut_out(graph_, first_, joined(carries_, xs_), {outputs});
  like.body = cut.bodies[0];
  like.carries = carries_.size();
  like.xs = xs_.size();
  return emit_all(kind, joined(joined(inits_, stacks_), cut.captures), make_attributes(std::move(like)));
}

Values emit_cond(const Value& predicate, const std::function<Values()>& if_true,
                 const std::function<Values()>& if_false) {
  const size_t first = predicate.graph().nodes().size();
  const Values taken = if_true();
  return emit_cond(predicate, first, taken, if_false());
}

Values emit_cond(const Value& predicate, size_t first, const Values& if_true, const Values& if_false) {
  if (if_true.empty() && if_false.empty()) return {};
  const Cut cut = cut_out(predicate.graph(), first, {}, {if_true, if_false});
  return emit_all(OpKind::Cond, joined({predicate}, cut.captures),
                  make_attributes(CondAttributes{cut.bodies[0], cut.bodies[1]}));
}

Values rebuild(const Application& op, const std::function<Values(const Graph& body, const Values& arguments)>& build) {
  if (const auto* branches = find_attributes<CondAttributes>(op.node)) {
    const Values arguments = part_of(op.operands, 1);
    return emit_cond(
        op[0], [&] { return build(*branches->if_true, arguments); },
        [&] { return build(*branches->if_false, arguments); });
  }
  const auto& loop = op.attributes<LoopAttributes>();
  LoopBuilder builder(op.graph);
  Values arguments = op.operands;
  for (size_t i = 0; i < loop.first_invariant(); ++i)
    arguments[i] = i < loop.carries ? builder.add_carry(op[i]) : builder.add_x(op[i]);
  return builder.finish(op.node.kind, loop, build(*loop.body, arguments));
}

bool is_copied_into_bodies(const Node& node) {
  return node.kind == OpKind::Fill || node.kind == OpKind::Iota ||
         (node.kind == OpKind::Constant && node.results[0].shape.element_count() <= kMostCopiedElements);
}

Node with_bodies(Node node, const BodyPass& pass) {
  if (!has_bodies(node)) return node;
  const auto passed = [&](const Body& body) { return std::make_shared<const Graph>(pass(*body)); };
  if (const auto* branches = find_attributes<CondAttributes>(node)) {
    node.attributes = make_attributes(CondAttributes{passed(branches->if_true), passed(branches->if_false)});
  } else {
    LoopAttributes loop = attributes<LoopAttributes>(node);
    loop.body = passed(loop.body);
    node.attributes = make_attributes(std::move(loop));
  }
  return node;
}

Graph with_bodies(Graph graph, const BodyPass& pass) {
  if (!has_bodies(graph)) return graph;
  graph = remove_dead_nodes(std::move(graph));
  for (Node& node : state_of(graph).nodes)
    if (has_bodies(node)) node = with_bodies(std::move(node), pass);
  return graph;
}

bool has_bodies(const Graph& graph) {
  return std::ranges::any_of(graph.nodes(), [](const Node& node) { return has_bodies(node); });
}

bool any_node_within(const Graph& graph, const std::function<bool(const Node&)>& test) {
  const auto holds_within = [&](const Body& body) { return any_node_within(*body, test); };
  return std::ranges::any_of(graph.nodes(), [&](const Node& node) {
    return test(node) || (has_bodies(node) && std::ranges::any_of(bodies_of(node), holds_within));
  });
}

bool may_fault(const Node& node) {
  return has_bodies(node) || node.kind == OpKind::QuantizedGather || node.kind == OpKind::CachedAttention ||
         find_attributes<IndexAttributes>(node) || find_attributes<CrossEntropyAttributes>(node) ||
         find_attributes<LinearCrossEntropyAttributes>(node);
}

}  // namespace cotan
