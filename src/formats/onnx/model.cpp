// Element types, and walks over a model's graphs.
#include "formats/onnx/model.h"

#include <unordered_set>

namespace cotan::onnx {
namespace {

/// In the order of `DType`.
constexpr ElementType kElementTypes[] = {
    ElementType::Float,  ElementType::Float16, ElementType::Bfloat16, ElementType::Double, ElementType::Bool,
    ElementType::Int8,   ElementType::Int16,   ElementType::Int32,    ElementType::Int64,  ElementType::Uint8,
    ElementType::Uint16, ElementType::Uint32,  ElementType::Uint64};

// clang-format off
constexpr const char* kTypeNames[] = {
    "UNDEFINED", "FLOAT", "UINT8", "INT8", "UINT16", "INT16", "INT32", "INT64", "STRING", "BOOL", "FLOAT16", "DOUBLE",
    "UINT32", "UINT64", "COMPLEX64", "COMPLEX128", "BFLOAT16", "FLOAT8E4M3FN", "FLOAT8E4M3FNUZ", "FLOAT8E5M2",
    "FLOAT8E5M2FNUZ", "UINT4", "INT4", "FLOAT4E2M1", "FLOAT8E8M0", "UINT2", "INT2", "FLOAT6E2M3", "FLOAT6E3M2"};
// clang-format on

}  // namespace

std::optional<DType> to_dtype(ElementType type) {
  const auto* found = std::find(std::begin(kElementTypes), std::end(kElementTypes), type);
  if (found == std::end(kElementTypes)) return std::nullopt;
  return static_cast<DType>(found - kElementTypes);
}

ElementType to_element_type(DType dtype) { return kElementTypes[static_cast<int>(dtype)]; }

std::string type_name(ElementType type) {
  const int number = static_cast<int>(type);
  return number >= 0 && number < std::ssize(kTypeNames) ? kTypeNames[number] : "number " + std::to_string(number);
}

const Attribute* NodeDef::find(std::string_view attribute) const {
  for (const Attribute& candidate : attributes) {
    if (candidate.name == attribute) return &candidate;
  }
  return nullptr;
}

const std::string& NodeDef::display_name() const { return name.empty() && !outputs.empty() ? outputs[0] : name; }

void for_each_graph(const GraphDef& graph, const std::function<void(const GraphDef&)>& visit) {
  visit(graph);
  for (const NodeDef& node : graph.nodes) {
    for (const Attribute& attribute : node.attributes) {
      for (const GraphDef& inner : attribute.graphs) for_each_graph(inner, visit);
    }
  }
}

void for_each_mutable_graph(GraphDef& graph, const std::function<void(GraphDef&)>& visit) {
  for_each_graph(graph, [&](const GraphDef& each) { visit(const_cast<GraphDef&>(each)); });
}

void for_each_read(const NodeDef& node, const std::function<void(const std::string&)>& visit) {
  for (const std::string& input : node.inputs) {
    if (!input.empty()) visit(input);
  }
  for (const Attribute& attribute : node.attributes) {
    for (const GraphDef& graph : attribute.graphs) {
      std::unordered_set<std::string_view> own;
      for (const ValueInfo& input : graph.inputs) own.insert(input.name);
      for (const StoredTensor& initializer : graph.initializers) own.insert(initializer.name);
      for (const NodeDef& inner : graph.nodes) own.insert(inner.outputs.begin(), inner.outputs.end());
      const auto visit_outer = [&](const std::string& name) {
        if (!own.contains(name)) visit(name);
      };
      for (const NodeDef& inner : graph.nodes) for_each_read(inner, visit_outer);
      for (const ValueInfo& output : graph.outputs) visit_outer(output.name);
    }
  }
}

void for_each_stored(GraphDef& graph, const std::function<void(const std::string&, StoredTensor&)>& visit) {
  for_each_mutable_graph(graph, [&](GraphDef& each) {
    for (StoredTensor& initializer : each.initializers) visit(initializer.name, initializer);
    for (NodeDef& node : each.nodes) {
      if (node.op_type != "Constant" || !node.domain.empty() || node.outputs.empty()) continue;
      for (Attribute& attribute : node.attributes) {
        for (StoredTensor& tensor : attribute.tensors) visit(node.outputs[0], tensor);
      }
    }
  });
}

void rename_values(NodeDef& node, const std::function<std::string(const std::string&)>& rename) {
  const auto replace = [&](std::string& name) {
    if (!name.empty()) name = rename(name);
  };
  for (std::string& input : node.inputs) replace(input);
  for (std::string& output : node.outputs) replace(output);
  for (Attribute& attribute : node.attributes) {
    for (GraphDef& graph : attribute.graphs) {
      for (auto* infos : {&graph.inputs, &graph.outputs, &graph.value_infos}) {
        for (ValueInfo& info : *infos) replace(info.name);
      }
      for (StoredTensor& initializer : graph.initializers) replace(initializer.name);
      for (NodeDef& inner : graph.nodes) rename_values(inner, rename);
    }
  }
}

}  // namespace cotan::onnx
