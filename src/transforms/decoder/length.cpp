// Exporters get positions from a shape, from a sum over the mask, or from a range. All of those come down to a few
// integers next to the past's length, and what is computed from those then follows by itself.
#include "transforms/decoder/length.h"

#include <set>

#include "ir/graph_state.h"
#include "ops/building.h"
#include "transforms/axes.h"
#include "transforms/batching.h"
#include "transforms/passes.h"

namespace cotan::decoder {
namespace {

constexpr int64_t kReach = 2;                   // of a number from the length: the total is 1 more, OPT's position 2
constexpr int64_t kMostConditionElements = 64;  // of a value behind a branch, which is computed for every length
static_assert(kShortPast + kReach < kLeastLongPast - kReach);

/// The value, if it is one constant integer, or the same one for each row.
std::optional<int64_t> constant_integer(const Value& value, int64_t rows) {
  const int64_t count = value.shape().element_count();
  if (!is_integer(value.dtype()) || count == 0 || count > rows || value.node().results.size() > 1) return std::nullopt;
  const Tensor known = constant_value(value);
  if (!known) return std::nullopt;
  const Ints numbers = known.to_vector<int64_t>();
  return std::ranges::count(numbers, numbers[0]) == count ? std::optional(numbers[0]) : std::nullopt;
}

class LengthRule {
 public:
  LengthRule(const Graph& probe, int64_t past, const Graph& short_probe)
      : past_(past), rows_(probe.find(kTokens).shape()[0]), depends_(token_dependent_nodes(probe)) {
    const std::vector<bool> is_live = live_nodes(short_probe);
    for (uint32_t index = 0; index < is_live.size(); ++index) {
      if (!is_live[index] && !state_of(short_probe).known.contains(index)) continue;
      const std::optional<int64_t> number = constant_integer(short_probe.value({index, 0}), rows_);
      if (number && is_close(*number)) coincidences_.emplace(short_probe.nodes()[index].name, *number);
    }
  }

  Values operator()(const Application& op, size_t index) const {
    if (depends_[index]) return {};
    Values copy = copy_node(op);
    const auto at_run_time = [&](int64_t number) { return op.graph.find(kLength) + (number - past_); };
    const std::optional<int64_t> number = constant_integer(copy[0], rows_);
    if (number && is_close(*number) && !coincidences_.contains({op.node.name, *number}))
      return {broadcast_to(cast(at_run_time(*number), op.type().dtype), op.type().shape)};
    if (op.node.kind != OpKind::Slice || number) return copy;
    const Ints& start = op.attributes<SliceAttributes>().start;
    for (int axis = 0; axis < op[0].rank(); ++axis) {
      if (is_close(start[axis]) && op.type().shape == op[0].shape().with(axis, 1))
        return {gather(op[0], reshape(at_run_time(start[axis]), {1}), axis)};
    }
    return copy;
  }

 private:
  bool is_close(int64_t number) const { return number >= past_ - kReach && number <= past_ + kReach; }

  int64_t past_, rows_;
  std::vector<bool> depends_;
  std::set<std::pair<std::string, int64_t>> coincidences_;  ///< By the name of the node.
};

/// The outputs of `conditions` are single bools.
Ints find_turns(const Graph& conditions, int64_t longest) {
  Graph all;
  Rewriter rewriter(conditions, all);
  rewriter[conditions.find(kLength).id()] = all.iota({longest}) + 1;
  const RewriteRule batch = batching_rule(conditions, longest);
  rewriter.run([&](const Application& op, size_t index) {
    if (op.type().shape.element_count() > kMostConditionElements)
      refuse("a branch depends on the past's length through {}", describe_node(op.node));
    return batch(op, index);
  });
  all.set_outputs(rewriter.outputs());
  std::set<int64_t, std::greater<>> turns;
  for (const Tensor& result : interpret(all, {}, {})) {
    const std::span<const bool> taken = result.data<bool>();
    for (int64_t at = 1; at < std::ssize(taken); ++at) {
      if (taken[at] != taken[at - 1]) turns.insert(at + 1);
    }
  }
  return {turns.begin(), turns.end()};
}

}  // namespace

RuntimeLength with_runtime_length(Graph probe, int64_t past, const Graph& short_probe) {
  // A branch leaves no node, but its condition is among the values that were computed while building.
  const size_t outputs = probe.outputs().size();
  for (const auto& [index, results] : state_of(probe).known) {
    if (results[0].dtype() == DType::Bool && results[0].element_count() == 1)
      probe.add_output(fmt::format("#condition{}", index), probe.value({index, 0}));
  }
  RuntimeLength result{rewrite(probe, LengthRule(probe, past, short_probe))};

  const std::vector<Graph::Output> all = result.graph.outputs();
  const std::vector<bool> follows_length = input_dependent_nodes(result.graph);
  Values conditions;
  for (const Graph::Output& condition : std::span(all).subspan(outputs)) {
    if (follows_length[condition.id.node]) conditions.push_back(result.graph.value(condition.id));
  }
  if (!conditions.empty()) {
    result.graph.set_outputs(conditions);
    result.turns = find_turns(result.graph, past);
  }
  state_of(result.graph).frames[0].set_outputs({all.begin(), all.begin() + static_cast<ptrdiff_t>(outputs)});
  return result;
}

}  // namespace cotan::decoder
