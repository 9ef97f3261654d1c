// What a value is follows from the nodes that make it, and only where they do not tell from the file's declaration.
#include "formats/onnx/import/ports.h"

#include <numeric>

#include "formats/onnx/import/flow.h"
#include "formats/onnx/import/strings.h"
#include "ir/boundary.h"
#include "ir/graph_state.h"

namespace cotan::onnx {
namespace {

using Ports = std::map<std::string, Port, std::less<>>;

bool is_plain(const Port& port) { return port.kind == Port::Kind::Tensor && !port.is_optional && !port.has_strings; }

Port declared_port(const ValueInfo& info) {
  using enum ValueInfo::Kind;
  Port port{.name = info.name,
            .is_optional = info.kind == OptionalTensor || info.kind == OptionalSequence,
            .has_strings = info.type == ElementType::String};
  if (info.kind == Sequence || info.kind == OptionalSequence) port.kind = Port::Kind::Sequence;
  if (info.kind == Map || info.kind == SequenceOfMaps) port.kind = Port::Kind::Maps;
  return port;
}

Port made_port(const NodeDef& node, size_t output, const Ports& ports) {
  if (is_any(node, {"Identity", "Optional", "OptionalGetElement"})) {
    const auto given = node.inputs.empty() ? ports.end() : ports.find(node.inputs[0]);
    Port port = given == ports.end() ? Port() : given->second;
    if (node.op_type != "Identity") port.is_optional = node.op_type == "Optional";
    return port;
  }
  if (node.op_type == "ZipMap") return {.kind = Port::Kind::Maps, .keys = keys_of(node)};
  if (is_any(node, {"SequenceConstruct", "SequenceEmpty", "SequenceErase", "SequenceInsert", "SequenceMap",
                    "SplitToSequence"}))
    return {.kind = Port::Kind::Sequence};
  const auto is_strings = [&](const std::string& name) { return ports.contains(name) && ports.at(name).has_strings; };
  return {.has_strings = gives_strings(node, output, is_strings)};
}

Ports ports_of_values(const GraphDef& graph) {
  Ports ports;
  const auto add = [&](const std::string& name, Port port) {
    if (is_plain(port) || name.empty()) return;
    port.name = name;
    ports.emplace(name, std::move(port));
  };
  for (const ValueInfo& input : graph.inputs) add(input.name, declared_port(input));
  for (const StoredTensor& stored : graph.initializers)
    add(stored.name, {.has_strings = stored.type == ElementType::String});
  for (const NodeDef& node : graph.nodes) {
    for (size_t i = 0; i < node.outputs.size(); ++i) add(node.outputs[i], made_port(node, i, ports));
    const auto read =
        is_any(node, {"CastMap", "DictVectorizer"}) && !node.inputs.empty() ? ports.find(node.inputs[0]) : ports.end();
    if (read != ports.end()) read->second.keys = keys_of(node);
  }
  for (const ValueInfo& output : graph.outputs) {
    const Port declared = declared_port(output);
    add(output.name, declared);
    if (declared.is_optional) ports[output.name].is_optional = true;
  }
  return ports;
}

/// A tensor of the model that had the name of a sequence's member would be taken for it.
void check_names(const GraphDef& graph, const Ports& ports) {
  for (const Strings& names : {names_of(graph.inputs), names_of(graph.outputs), names_of(graph.initializers)}) {
    for (const std::string& name : names) {
      const auto owner = ports.find(std::string_view(name).substr(0, name.rfind('.')));
      if (owner == ports.end() || owner->first == name || !owner->second.is_carried_by(name)) continue;
      fail(ErrorKind::Unsupported, "the name \"{}\" is needed for a part of \"{}\"", name, owner->first);
    }
  }
}

/// A classical model names ai.onnx.ml, or the converter for scikit-learn. One that reads a size could treat its rows by
/// their number.
bool is_tabular(const GraphDef& graph, const Model& file) {
  constexpr size_t kMostBytes = 1 << 20;  // of weights, which each block reads again, and should find in L2
  size_t bytes = 0;
  for (const StoredTensor& stored : graph.initializers) bytes += stored.value.byte_count();
  const auto is_table = [](const ValueInfo& input) { return !input.shape || input.shape->size() <= 2; };
  const auto reads_sizes = [](const NodeDef& node) { return is_any(node, {"Shape", "Size", "If", "Loop", "Scan"}); };
  const bool is_classical = file.opsets.contains(std::string(kMlDomain)) || file.producer == "skl2onnx";
  return is_classical && bytes <= kMostBytes && std::ranges::all_of(graph.inputs, is_table) &&
         std::ranges::none_of(graph.nodes, reads_sizes);
}

Ints keys_of_cast(const NodeDef& node) {
  const Attribute *form = node.find("map_form"), *most = node.find("max_map");
  if (!form || form->strings != Strings{"SPARSE"}) return {};
  Ints keys(most && most->ints.size() == 1 ? std::clamp<int64_t>(most->ints[0], 1, kMostSparseKeys) : 1);
  std::iota(keys.begin(), keys.end(), 0);
  return keys;
}

bool is_probe(const Graph& graph) { return state_of(graph).frames.back().is_probe; }

/// Without a declared shape, the rank is that of the argument. `own_axes` are those of its carrier alone.
Dims dims_of(const Graph& graph, const std::string& tensor, const ValueInfo& input, int own_axes = 0) {
  if (input.shape) return *input.shape;
  const auto& arguments = state_of(graph).frames.back().arguments;
  const auto argument = arguments.find(tensor);
  Dims dims;
  dims.assign(argument == arguments.end() ? 1 : std::max(argument->second.type.shape.rank() - own_axes, 0), Dim(""));
  return dims;
}

Item declare_sequence(Graph& graph, const Port& port, const ValueInfo& input, DType dtype) {
  Values members;
  while (is_fed(graph, member_name(port.name, members.size())) || (members.empty() && is_probe(graph))) {
    const std::string name = member_name(port.name, members.size());
    Dims dims = dims_of(graph, name, input);
    for (Dim& dim : dims) dim.name.clear();  // each member has sizes of its own
    members.push_back(
        graph.input(name, dims, dtype, {.fill = port.is_optional ? std::optional<Scalar>(0) : std::nullopt}));
  }
  if (members.empty() && !is_fed(graph, port.name + kEmptySuffix)) {
    require(port.is_optional, "input \"{0}\" is a sequence, and neither \"{0}.0\" nor \"{0}{1}\" was given", port.name,
            kEmptySuffix);
    return {};
  }
  if (members.empty()) graph.input(port.name + kEmptySuffix, {0}, DType::Bool);
  return Item(std::move(members));
}

std::string_view describe_kind(const Item& item) {
  if (item.strings || item.maps) return item.strings ? "strings" : "maps";
  return item.tensor ? "a tensor" : item.sequence ? "a sequence" : "an empty optional value";
}

bool suits(const Item& item, const Port& port) {
  if (!item) return port.is_optional;
  if (port.kind == Port::Kind::Sequence) return item.sequence != nullptr;
  if (port.kind == Port::Kind::Tensor) return static_cast<bool>(port.has_strings ? item.strings : item.tensor);
  return item.maps && item.maps.shape()[1] == std::visit([](const auto& keys) { return std::ssize(keys); }, port.keys);
}

}  // namespace

Boundary find_boundary(const GraphDef& graph, const Model& file) {
  Ports ports = ports_of_values(graph);
  std::set<std::string_view> outer;
  for (const auto* infos : {&graph.inputs, &graph.outputs}) {
    for (const ValueInfo& info : *infos) outer.insert(info.name);
  }
  std::erase_if(ports, [&](const auto& entry) {
    return !outer.contains(entry.first) && !entry.second.has_strings && entry.second.kind != Port::Kind::Maps;
  });
  if (!ports.empty()) check_names(graph, ports);
  Boundary boundary{.is_tabular = is_tabular(graph, file)};
  for (auto& [name, port] : ports) boundary.ports.push_back(std::move(port));
  return boundary;
}

decltype(Port::keys) keys_of(const NodeDef& node) {
  if (node.op_type == "CastMap") return keys_of_cast(node);
  for (const Attribute& attribute : node.attributes) {
    if (attribute.name.starts_with("__")) continue;
    if (!attribute.strings.empty()) return attribute.strings;
    if (!attribute.ints.empty()) return attribute.ints;
  }
  return {};
}

Item declare_port(Graph& graph, const Port& port, const ValueInfo& input, DType dtype) {
  if (port.kind == Port::Kind::Sequence) return declare_sequence(graph, port, input, dtype);
  if (port.is_optional && !is_fed(graph, port.name) && !is_probe(graph)) return {};
  const InputOptions options{.fill = port.is_optional ? std::optional<Scalar>(0) : std::nullopt};
  if (port.has_strings) {
    Dims dims = dims_of(graph, port.name, input, 1);
    dims.emplace_back(port.name + ".bytes");
    return as_strings(graph.input(port.name, dims, DType::U8, options));
  }
  Item item;
  const int64_t keys = std::visit([](const auto& list) { return std::ssize(list); }, port.keys);
  item.maps = graph.input(port.name, {Dim(""), keys > 0 ? Dim(keys) : Dim("")}, dtype, options);
  return item;
}

void add_output(Graph& graph, const std::string& name, const Item& item, const Port* port) {
  if (port ? !suits(item, *port) : !item.tensor)
    fail(ErrorKind::Unsupported, "output \"{}\" is {}, and is not declared so", name, describe_kind(item));
  if (!item || (item.sequence && item.sequence->empty()))
    return graph.add_output(name + (item ? kEmptySuffix : kNoneSuffix), graph.full({0}, false, DType::Bool));
  if (!item.sequence)
    return graph.add_output(name, item.tensor ? item.tensor : item.strings ? item.strings : item.maps);
  for (size_t i = 0; i < item.sequence->size(); ++i) graph.add_output(member_name(name, i), (*item.sequence)[i]);
}

}  // namespace cotan::onnx
