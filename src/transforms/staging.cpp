// What a graph keeps for the questions of its builder, and passing those from a nested graph to the call's.
#include "transforms/staging.h"

#include "ops/loops.h"
#include "ops/rewrite.h"

namespace cotan {
namespace {

/// An annotation: the builders that tell what they can reach, the outermost first.
struct Tellers {
  size_t first_node = 0;  ///< Of the outermost.
  std::vector<ReachableValues::List> lists;
};

/// Keeps a copy of a growing graph in another. Nothing there reads it, so it costs nothing once the call is built.
class Mirror {
 public:
  Mirror(Graph& outer, std::function<Value(const Value&)> source)
      : outer_(outer), source_(std::move(source)), outer_nodes_(outer.nodes().size()) {}

  Inquiry reflect(const Inquiry& inquiry) {
    const Graph& inner = inquiry.questions[0].decisive.graph();  // which a builder may have moved
    for (auto index = static_cast<uint32_t>(copies_.size()); index < inner.nodes().size(); ++index)
      copies_.push_back(copy(inner.value({index, 0})));
    Inquiry outside{.room = inquiry.room, .needed = [this, &inquiry] { return with_outer(inquiry.needed()); }};
    for (const auto& [decisive, carried] : inquiry.questions) {
      const Question question{copy_of(decisive.id()), copy_of(carried.id())};
      if (question.decisive && question.carried) outside.questions.push_back(question);
      if (!outside.questions.empty()) continue;
      fail(ErrorKind::Unsupported,
           "the result of {} decides a shape or a branch, but depends on what vmap maps, or on random numbers that are "
           "drawn within a transform",
           describe_node(decisive.node()));
    }
    return outside;
  }

 private:
  Value copy_of(ValueId id) const { return copies_[id.node].at(id.result); }

  Values copy(const Value& first) const {
    const Node& node = first.node();
    if (is_placeholder(node)) return {Value()};
    if (node.kind == OpKind::Input || node.kind == OpKind::Parameter) return {source_(first)};
    Application op{outer_, node};
    for (const ValueId operand : node.operands) op.operands.push_back(copy_of(operand));
    if (std::ranges::any_of(op.operands, std::logical_not())) return Values(node.results.size());
    return node.kind == OpKind::Guard ? Values{op[0]} : copy_node(op);
  }

  Values with_outer(const Values& needed_inside) const {
    Values needed = needed_values(outer_, outer_nodes_);
    for (const Value& value : needed_inside) {
      if (const Value copied = copy_of(value.id())) needed.push_back(copied);
    }
    return needed;
  }

  Graph& outer_;
  std::function<Value(const Value&)> source_;
  size_t outer_nodes_;  ///< Before the first copy.
  std::vector<Values> copies_;
};

}  // namespace

void set_staging(Graph& graph, Staging staging) { annotation<Staging>(graph) = std::move(staging); }

void end_staging(Graph& graph) {
  std::erase_if(state_of(graph).annotations, [](const std::any& each) { return each.type() == typeid(Staging); });
}

bool stages_eagerly(const Graph& graph) {
  const Staging* staging = find_annotation<Staging>(graph);
  return staging && staging->is_eager;
}

ReachableValues::ReachableValues(Graph& graph, List list) : graph_(graph) {
  auto& tellers = annotation<Tellers>(graph);
  if (tellers.lists.empty()) tellers.first_node = graph.nodes().size();
  tellers.lists.push_back(std::move(list));
}

ReachableValues::~ReachableValues() { find_annotation<Tellers>(graph_)->lists.pop_back(); }

Values needed_values(const Graph& graph, size_t end) {
  Values needed;
  if (const Tellers* tellers = find_annotation<Tellers>(graph); tellers && !tellers->lists.empty()) {
    end = std::min(end, tellers->first_node);
    for (const ReachableValues::List& list : tellers->lists) list(needed);
  }
  for (uint32_t index = 0; index < end; ++index) {
    const Node& node = graph.nodes()[index];
    if (!is_costly(node)) continue;
    for (uint32_t result = 0; result < node.results.size(); ++result) needed.push_back(graph.value({index, result}));
  }
  return needed;
}

bool is_costly(const Node& node) { return op_of(node).flops != nullptr || has_bodies(node); }

void stage_through(Graph& inner, Graph& outer, std::function<Value(const Value&)> source) {
  const Staging* enclosing = find_annotation<Staging>(outer);
  if (!enclosing) return;
  if (state_of(outer).frames.front().is_probe) return set_staging(inner, *enclosing);  // it computes nothing
  const auto mirror = std::make_shared<Mirror>(outer, std::move(source));
  const auto answer = [mirror, pass_on = enclosing->answer](const Inquiry& inquiry) {
    return pass_on(mirror->reflect(inquiry));
  };
  set_staging(inner, {.answer = answer, .is_eager = enclosing->is_eager});
}

}  // namespace cotan
