// The contents of an ONNX file, as plain structs. Whatever cotan has no use for stays encoded in `other_fields`, so
// that a model is written back as it came.
#pragma once

#include <functional>
#include <map>
#include <optional>

#include "cotan/tensor.h"

namespace cotan::onnx {

using Strings = std::vector<std::string>;

/// `TensorProto.DataType`, but for complex numbers.
// clang-format off
enum class ElementType : int32_t {
  Undefined = 0, Float = 1, Uint8 = 2, Int8 = 3, Uint16 = 4, Int16 = 5, Int32 = 6, Int64 = 7, String = 8, Bool = 9,
  Float16 = 10, Double = 11, Uint32 = 12, Uint64 = 13, Bfloat16 = 16,
  Float8E4M3FN = 17, Float8E4M3FNUZ = 18, Float8E5M2 = 19, Float8E5M2FNUZ = 20, Uint4 = 21, Int4 = 22, Float4E2M1 = 23,
  Float8E8M0 = 24, Uint2 = 25, Int2 = 26, Float6E2M3 = 27, Float6E3M2 = 28,
};
// clang-format on

/// Nothing for a type that tensors cannot hold.
std::optional<DType> to_dtype(ElementType type);
ElementType to_element_type(DType dtype);
/// The standard's name, such as "FLOAT8E5M2".
std::string type_name(ElementType type);

struct StoredTensor {
  std::string name;
  ElementType type = ElementType::Undefined;
  /// Frozen. It holds a type that is no `DType` in one that is. Null for a type that cotan lacks.
  Tensor value;
  Strings strings;  ///< The elements of a tensor of strings.
  /// The parameter that it becomes, or empty for a constant. Unlike names, these differ across all subgraphs.
  std::string parameter;
  std::string other_fields;
};

struct GraphDef;

struct Attribute {
  enum class Type : int32_t { Undefined, Float, Int, String, Tensor, Graph, Floats, Ints, Strings };

  std::string name;
  Type type = Type::Undefined;
  // A single value is a list of one.
  std::vector<float> floats;
  Ints ints;
  Strings strings;
  std::vector<StoredTensor> tensors;
  std::vector<GraphDef> graphs;
  std::string reference;  ///< In a function: the caller's attribute that gives the value.
  std::string other_fields;
};

struct NodeDef {
  std::string op_type;
  Strings inputs, outputs;  ///< An empty name is an absent one.
  std::vector<Attribute> attributes;
  std::string name;
  std::string domain;       ///< Empty for the standard's own ops.
  std::string overload;     ///< Chooses among functions of one name.
  std::string name_scopes;  ///< The modules that the node lies in, as PyTorch's exporter lists them in the metadata.
  int64_t opset = 0;        ///< The version of `domain` that applies.
  std::string other_fields;

  const Attribute* find(std::string_view attribute) const;
  /// The name, or for an unnamed node that of its first output.
  const std::string& display_name() const;
};

struct ValueInfo {
  enum class Kind { Unknown, Tensor, OptionalTensor, Sequence, OptionalSequence, Map, SequenceOfMaps, Other };

  std::string name;
  Kind kind = Kind::Unknown;
  ElementType type = ElementType::Undefined;      ///< Like `shape`, of the tensors that it holds.
  ElementType key_type = ElementType::Undefined;  ///< Of a map.
  std::optional<Dims> shape;
  std::string other_fields;  ///< Holds the type too, if it was read from a file.
};

struct GraphDef {
  std::string name;
  std::vector<NodeDef> nodes;
  std::vector<StoredTensor> initializers;
  std::vector<ValueInfo> inputs, outputs, value_infos;
  std::string other_fields;
};

/// The version for each domain.
using Opsets = std::map<std::string, int64_t>;

struct FunctionDef {
  std::string name, domain, overload;
  Strings inputs, outputs;
  std::vector<Attribute> defaults;
  std::vector<NodeDef> nodes;
  Opsets opsets;
  std::string encoded;  ///< The whole message.
};

struct Model {
  int64_t ir_version = 0;
  std::string producer;
  Opsets opsets;
  GraphDef graph;
  std::vector<FunctionDef> functions;
  std::string other_fields;
};

/// Visits the graph, and then every graph inside it.
void for_each_graph(const GraphDef& graph, const std::function<void(const GraphDef&)>& visit);
void for_each_mutable_graph(GraphDef& graph, const std::function<void(GraphDef&)>& visit);
/// Visits the node's inputs, and the names that its subgraphs take from outside.
void for_each_read(const NodeDef& node, const std::function<void(const std::string&)>& visit);
/// Visits the initializers and the tensors of `Constant` nodes, in subgraphs too, each with the name that nodes use.
void for_each_stored(GraphDef& graph, const std::function<void(const std::string&, StoredTensor&)>& visit);
/// Replaces every name of a value that the node or its subgraphs mention.
void rename_values(NodeDef& node, const std::function<std::string(const std::string&)>& rename);

}  // namespace cotan::onnx
