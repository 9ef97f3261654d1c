// Numbering a graph's names.
#include "formats/onnx/import/numbering.h"

#include "formats/onnx/import/shape_arithmetic.h"

namespace cotan::onnx {

Numbering::Numbering(const GraphDef& definition) : graph(definition) {
  const auto place_of = [&](const std::string& name) -> Place {
    if (name.empty()) return kAbsent;
    const size_t place = places.add(name);
    if (place == names.size()) names.emplace_back(name);
    return place;
  };
  for (const ValueInfo& input : graph.inputs) place_of(input.name);
  for (const StoredTensor& initializer : graph.initializers) initializers.push_back(place_of(initializer.name));
  steps.reserve(graph.nodes.size());
  for (const NodeDef& node : graph.nodes) {
    Step& step = steps.emplace_back(Step{.name = node.display_name(), .arithmetic = arithmetic_of(node)});
    for (const std::string& input : node.inputs) step.inputs.push_back(place_of(input));
    for (const std::string& output : node.outputs) step.outputs.push_back(place_of(output));
  }

  std::vector<bool> is_read;
  size_t step = steps.size();
  const std::function<void(const std::string&)> read = [&](const std::string& name) {
    const Place place = place_of(name);
    is_read.resize(names.size());
    if (place == kAbsent || is_read[place]) return;
    is_read[place] = true;
    last_reads.push_back({place, step});
  };
  for (const ValueInfo& output : graph.outputs) read(output.name);
  while (step-- > 0) for_each_read(graph.nodes[step], read);
}

Numberings number_graphs(const GraphDef& graph) {
  Numberings numberings;
  for_each_graph(graph, [&](const GraphDef& each) { numberings.try_emplace(&each, each); });
  return numberings;
}

}  // namespace cotan::onnx
