// Ordering nodes by the counts that they wait for, and looking ahead from one that is being built.
#include "formats/onnx/import/walk.h"

#include <numeric>

#include "formats/onnx/import/ops/selection.h"

namespace cotan::onnx {

void put_off_counting(GraphDef& graph) {
  if (std::ranges::none_of(graph.nodes, counts_its_results)) return;
  // Rounds take turns: the even ones have ordinary nodes, and the odd ones those that count.
  std::unordered_map<std::string_view, size_t> ready_from;
  std::vector<size_t> rounds;
  for (const NodeDef& node : graph.nodes) {
    size_t round = 0;
    for_each_read(node, [&](const std::string& name) {
      if (const auto found = ready_from.find(name); found != ready_from.end()) round = std::max(round, found->second);
    });
    const size_t counts = counts_its_results(node) ? 1 : 0;
    rounds.push_back(round + counts);
    for (const std::string& output : node.outputs) {
      if (!output.empty()) ready_from[output] = round + 2 * counts;
    }
  }
  std::vector<size_t> order(rounds.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](size_t index) { return rounds[index]; });
  std::vector<NodeDef> nodes;
  for (const size_t index : order) nodes.push_back(std::move(graph.nodes[index]));
  graph.nodes = std::move(nodes);
}

Walk::Walk(Scope& scope) : scope_(scope), definition_(scope.numbering().graph) {
  if (find_annotation<Staging>(scope.graph()))
    reachable_.emplace(scope.graph(), [this](Values& values) { list_reachable(values); });
}

std::optional<size_t> Walk::next() {
  if (begun_ == definition_.nodes.size()) return std::nullopt;
  const size_t step = begun_++;
  if (reachable_ && begun_ > foreseen_ && counts_its_results(definition_.nodes[step])) foresee_counts();
  return step;
}

void Walk::list_reachable(Values& values) const {
  for (const auto& [place, step] : scope_.numbering().last_reads) {
    if (step + 1 < begun_) break;
    const Item* item = scope_.find(place);
    if (item && item->tensor) values.push_back(item->tensor);
    if (item && item->sequence) values.insert(values.end(), item->sequence->begin(), item->sequence->end());
    if (item && (item->strings || item->maps)) values.push_back(item->strings ? item->strings : item->maps);
  }
}

/// Of the counting nodes that follow the present one, as far as their inputs are there.
void Walk::foresee_counts() {
  for (foreseen_ = begun_; foreseen_ < definition_.nodes.size(); ++foreseen_) {
    const NodeDef& node = definition_.nodes[foreseen_];
    if (!counts_its_results(node)) return;
    Items inputs;
    for (const std::string& name : node.inputs) {
      const Item* item = scope_.find(name);
      if (!name.empty() && !(item && item->tensor)) return;
      inputs.push_back(item ? *item : Item());
    }
    const NameScope named(scope_.graph(), scope_.numbering().steps[foreseen_].name);
    foresee(padded_result(Call(scope_, node, std::move(inputs))));
  }
}

}  // namespace cotan::onnx
