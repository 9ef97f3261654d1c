// Comparing each guarded value with what its builder saw, within the program.
#include "runtime/guard_checks.h"

#include "ir/graph_state.h"
#include "ops/building.h"
#include "ops/guard.h"

namespace cotan {

GuardChecks::GuardChecks(Graph& graph) {
  std::ranges::copy_if(graph.nodes(), std::back_inserter(guards_),
                       [](const Node& node) { return node.kind == OpKind::Guard; });
  Values each;
  for (const Node& guard : guards_) {
    const NameScope scope(graph, guard.name);
    each.push_back(departs_from(guard, graph));
  }
  const Value verdicts = stack(each), all_hold = equal(sum(verdicts), 0);
  graph.add_output("stage/verdicts", verdicts);
  for (auto& [param, value] : state_of(graph).updates)
    value = where(all_hold, graph.value(value), graph.value(param)).id();
}

void GuardChecks::require_all(const Tensor& verdicts) const {
  const std::vector<int32_t> differ = verdicts.to_vector<int32_t>();
  for (size_t i = 0; i < guards_.size(); ++i) {
    if (differ[i] != 0) fail_guard(guards_[i]);
  }
}

}  // namespace cotan
