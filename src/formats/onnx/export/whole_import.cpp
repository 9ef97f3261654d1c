// Tells whether a graph is no more than an import, and gives that import's file its new weights and outputs.
#include "formats/onnx/export/whole_import.h"

#include "formats/onnx/export/splice.h"
#include "formats/onnx/import/cut.h"
#include "formats/onnx/import/sharing.h"
#include "ir/graph_state.h"

namespace cotan::onnx {
namespace {

/// Null unless the graph has the nodes of one import, and no others.
const ImportRecord* only_import(const Graph& graph) {
  const std::vector<const ImportRecord*> records = records_of(graph);
  const bool is_all =
      records.size() == 1 && records[0]->first_node == 0 && records[0]->end_node == graph.nodes().size();
  return is_all ? records[0] : nullptr;
}

bool is_same(const Graph::Output& a, const Graph::Output& b) { return a.name == b.name && a.id == b.id; }

/// The file's names for its outputs, if it is only a cut of one imported model that has strings, sequences or maps.
/// Such a model keeps them as the file has them, where any other is written with the tensors that carry them.
Strings cut_among_ports(const Graph& graph) {
  const ImportRecord* record = only_import(graph);
  if (!record) return {};
  const Boundary& boundary = record->source->boundary;
  const auto is_optional_tensor = [](const Port& port) { return port.kind == Port::Kind::Tensor && !port.has_strings; };
  if (std::ranges::all_of(boundary.ports, is_optional_tensor)) return {};
  Strings names;
  for (const Graph::Output& output : graph.outputs()) {
    const bool is_labelled = find_label(graph, output.name) == output.id;
    if (!is_labelled && std::ranges::none_of(record->outputs, std::bind_front(is_same, output))) return {};
    const Port* port = boundary.carried_by(output.name);
    names.push_back(port ? port->name : output.name);
  }
  return names;
}

/// Gives each new output that the file does not declare its type, where that is known.
void cut_and_declare(GraphDef& file, const Strings& outputs, const Graph& graph, const Interface& interface) {
  cut(file, outputs);
  for (ValueInfo& output : file.outputs) {
    const auto dims = interface.outputs.find(output.name);
    const Port* port = records_of(graph)[0]->source->boundary.find(output.name);
    const bool is_tensor = !port || port->kind == Port::Kind::Tensor;
    if (output.kind != ValueInfo::Kind::Unknown || dims == interface.outputs.end() || !is_tensor) continue;
    const bool has_strings = port && port->has_strings;
    output = {.name = output.name,
              .kind = ValueInfo::Kind::Tensor,
              .type = has_strings ? ElementType::String : to_element_type(graph.find(output.name).dtype()),
              .shape = dims->second};
    if (has_strings) output.shape->pop_back();
  }
}

}  // namespace

bool is_whole_import(const Graph& graph) {
  const ImportRecord* record = only_import(graph);
  return record && std::ranges::equal(graph.outputs(), record->outputs, is_same);
}

std::optional<Model> as_imported(const std::vector<Graph>& graphs, const Interface& interface) {
  const bool is_whole = std::ranges::all_of(graphs, is_whole_import);
  const Strings outputs = cut_among_ports(graphs[0]);
  if (!is_whole && outputs.empty()) return std::nullopt;
  const Source& source = *records_of(graphs[0])[0]->source;
  Model model = with_new_weights(source, graphs[0]);
  merge_again(model, source.separations);
  if (!is_whole) cut_and_declare(model.graph, outputs, graphs[0], interface);
  return model;
}

}  // namespace cotan::onnx
