// Recognises the gathers that repeat each pixel, as a resize to the nearest does, and the scatters that are their
// gradients. Those take a pass or three for each axis, and what replaces them takes one for all.
#include <map>

#include "backends/cpu/lowerings/layer_rewrites.h"
#include "ops/rewrite.h"
#include "transforms/raise_matchers.h"

namespace cotan::cpu {
namespace {

// A broadcast copies runs of the last axis, and gains nothing if those are under a vector.
constexpr int64_t kShortestRun = 8;
// Each term of a sum is a stream through memory.
constexpr size_t kMostTerms = 16;

/// How often a gather or a scatter meets each place of its first operand, if it goes through them in order. Otherwise
/// 0.
int64_t repeats_of(const Node& node, const Value& x, Value indices) {
  const auto& index = attributes<IndexAttributes>(node);
  const int64_t count = indices.shape()[index.axis], length = x.shape()[index.axis];
  if (x.dtype() != DType::F32 || x.shape().element_count() == 0 || index.axis == x.rank() - 1 ||
      x.shape()[-1] < kShortestRun || count != indices.shape().element_count() || count <= length ||
      count % length != 0)
    return 0;
  if (node.kind == OpKind::Scatter && index.mode != ScatterMode::Add) return 0;
  // A list along one axis keeps its order in any transpose.
  while (is(indices, OpKind::Transpose)) indices = operand(indices);
  indices = skip(OpKind::Reshape, indices);
  if (!is(indices, OpKind::Constant)) return 0;
  const Ints places = attributes<ConstantAttributes>(indices.node()).value.to_vector<int64_t>();
  for (int64_t place = 0; place < count; ++place)
    if (places[place] != place / (count / length)) return 0;
  return count / length;
}

class RepeatRule {
 public:
  Values apply(const Application& op) {
    if (op.node.kind != OpKind::Gather && op.node.kind != OpKind::Scatter) return {};
    const int64_t repeats = repeats_of(op.node, op[0], op[1]), axis = op.attributes<IndexAttributes>().axis;
    if (repeats == 0) return {};
    return op.node.kind == OpKind::Gather ? repeat(op[0], op.type().shape) : add_up(op[0], op[2], axis, repeats);
  }

 private:
  Values repeat(const Value& x, const Shape& shape) {
    const auto earlier = sources_.find(x.id());
    const Value source = earlier == sources_.end() ? x : earlier->second;
    Ints narrow, wide;
    for (int each = 0; each < shape.rank(); ++each) {
      const int64_t size = source.shape()[each];
      narrow.push_back(size), wide.push_back(size);
      if (shape[each] > size) narrow.push_back(1), wide.push_back(shape[each] / size);
    }
    if (wide.size() > kMaxRank) return {};
    const Value result = reshape_to(broadcast_to(reshape_to(source, narrow), wide), shape);
    sources_[result.id()] = source;
    return {result};
  }

  Values add_up(const Value& start, const Value& updates, int64_t axis, int64_t repeats) {
    const auto earlier = terms_.find(updates.id());
    Values wholes{updates}, terms;
    if (earlier != terms_.end() && earlier->second.size() * repeats <= kMostTerms) wholes = earlier->second;
    if (wholes.size() * repeats > kMostTerms) return {};
    if (number(start) != 0) terms.push_back(start);
    for (const Value& whole : wholes)
      for (int64_t phase = 0; phase < repeats; ++phase)
        terms.push_back(slice(whole, axis, {.start = phase, .step = repeats}));
    Value total;
    for (const Value& term : terms) total = add_optional(total, term);
    terms_[total.id()] = terms;
    return {total};
  }

  std::map<ValueId, Value> sources_;  // of the repeats so far
  std::map<ValueId, Values> terms_;   // of the sums
};

}  // namespace

Graph spell_out_repeats(Graph graph) {
  const auto is_repeat = [&](const Node& node) {
    return (node.kind == OpKind::Gather || node.kind == OpKind::Scatter) &&
           repeats_of(node, graph.value(node.operands[0]), graph.value(node.operands[1])) > 0;
  };
  if (std::ranges::none_of(graph.nodes(), is_repeat)) return graph;
  RepeatRule rule;
  return remove_dead_nodes(rewrite(graph, [&](const Application& op, size_t) { return rule.apply(op); }));
}

}  // namespace cotan::cpu
