// One sweep from the last node to the first finds what the new outputs need.
#include "formats/onnx/import/cut.h"

#include <ranges>
#include <set>

#include "ir/graph_state.h"
#include "ir/node.h"

namespace cotan::onnx {
namespace {

Strings tensors_of(const GraphDef& graph) {
  Strings names = names_of(graph.inputs);
  for (const NodeDef& node : graph.nodes) names.insert(names.end(), node.outputs.begin(), node.outputs.end());
  for (const StoredTensor& initializer : graph.initializers) names.push_back(initializer.name);
  std::erase(names, "");
  return names;
}

/// With its type, if the file states one.
ValueInfo declaration_of(const GraphDef& graph, const std::string& name) {
  for (const auto* infos : {&graph.outputs, &graph.inputs, &graph.value_infos}) {
    if (const auto found = std::ranges::find(*infos, name, &ValueInfo::name); found != infos->end()) return *found;
  }
  return {name};
}

}  // namespace

void cut(GraphDef& graph, const Strings& outputs) {
  const Strings known = tensors_of(graph);
  std::set<std::string> needed;
  std::vector<ValueInfo> declared;
  for (const std::string& name : outputs) {
    require(std::ranges::count(known, name) > 0, "it has no tensor \"{}\"; {}", name, suggest(name, known));
    if (needed.insert(name).second) declared.push_back(declaration_of(graph, name));
  }
  graph.outputs = std::move(declared);

  const auto is_needed = [&](const std::string& name) { return needed.contains(name); };
  std::vector<NodeDef> kept;
  for (NodeDef& node : graph.nodes | std::views::reverse) {
    if (std::ranges::none_of(node.outputs, is_needed)) continue;
    for_each_read(node, [&](const std::string& name) { needed.insert(name); });
    kept.push_back(std::move(node));
  }
  std::ranges::reverse(kept);
  graph.nodes = std::move(kept);

  std::set<std::string> dropped;
  for (const StoredTensor& initializer : graph.initializers) {
    if (!is_needed(initializer.name)) dropped.insert(initializer.name);
  }
  std::erase_if(graph.initializers, [&](const StoredTensor& tensor) { return dropped.contains(tensor.name); });
  std::erase_if(graph.inputs, [&](const ValueInfo& input) {
    return dropped.contains(input.name) || (!is_needed(input.name) && input.kind == ValueInfo::Kind::Other);
  });
  std::erase_if(graph.value_infos,
                [&](const ValueInfo& info) { return !is_needed(info.name) || std::ranges::count(outputs, info.name); });
}

}  // namespace cotan::onnx
