// Nodes' typed attributes, and the raw way of adding a node to a graph.
#pragma once

#include <typeinfo>

#include "cotan/graph.h"
#include "ir/digest.h"
#include "ir/fail.h"
#include "ir/format.h"

namespace cotan {

/// Holds a struct `T` that has a free function `std::string describe(const T&)`. That text is printed, and it is the
/// attributes' identity: two nodes of one kind with equal operands, result types and text are the same computation.
struct Attributes {
  Attributes(const std::type_info& held, std::string described);

  const std::type_info& type;
  std::string text;
  Digest digest;  ///< Of the text.
};
using AttributesPtr = std::shared_ptr<const Attributes>;

template <class T>
struct AttributesOf : Attributes {
  explicit AttributesOf(T fields) : Attributes(typeid(T), describe(fields)), value(std::move(fields)) {}
  T value;
};

template <class T>
AttributesPtr make_attributes(T value) {
  return std::make_shared<AttributesOf<T>>(std::move(value));
}

/// Null unless the node's attributes are a `T`.
template <class T>
const T* find_attributes(const Node& node) {
  if (!node.attributes || node.attributes->type != typeid(T)) return nullptr;
  return &static_cast<const AttributesOf<T>&>(*node.attributes).value;
}

/// `matmul (node "/layer.0/query")`, or `matmul` for a node with no name.
std::string describe_node(std::string_view op, std::string_view name);
std::string describe_node(const Node& node);

template <class T>
const T& attributes(const Node& node) {
  if (const T* value = find_attributes<T>(node)) return *value;
  fail(ErrorKind::Internal, "{}: wrong kind of attributes", describe_node(node));
}

/// Of `Constant`. The tensor is frozen and on the host.
struct ConstantAttributes {
  Tensor value;
};
/// Of `Fill`: every element has one value. All scalar constants take this form.
struct FillAttributes {
  Scalar value;
};
/// Of ops along one axis, which is never negative.
struct AxisAttributes {
  int64_t axis;
};
std::string describe(const ConstantAttributes& constant);
std::string describe(const FillAttributes& fill);
std::string describe(const AxisAttributes& along);

/// Adds a node as it is, with no shape rule, and gives its results. A node with no name takes the scope's.
Values append(Graph& graph, Node node);
/// The same, but gives its first result alone.
Value append_first(Graph& graph, Node node);
/// All the results of the node at that place.
Values results_at(const Graph& graph, uint32_t node);

/// The ids of values, after checking that they belong to `graph`.
std::vector<ValueId> ids_of(const Values& values, const Graph& graph);
Node::Operands as_operands(const Values& values, const Graph& graph);
Values values_of(std::span<const ValueId> ids, const Graph& graph);

/// For each node, whether an output, an update or a guard depends on it.
std::vector<bool> live_nodes(const Graph& graph);

/// For each node, how many results those before it have; and last, how many all have.
std::vector<uint32_t> results_before(const Graph& graph);

/// A table with an entry for each result of each node that a graph has now.
template <class T>
class ValueMap {
 public:
  explicit ValueMap(const Graph& graph, const T& initial = T())
      : first_(results_before(graph)), entries_(first_.back(), Entry{initial}) {}
  T& operator[](ValueId id) { return entries_[first_[id.node] + id.result].value; }
  const T& operator[](ValueId id) const { return entries_[first_[id.node] + id.result].value; }

 private:
  struct Entry {  // avoids std::vector<bool>
    T value;
  };
  std::vector<uint32_t> first_;
  std::vector<Entry> entries_;
};

/// How often each value is an operand of a live node, an output or an update.
ValueMap<int> count_uses(const Graph& graph);

}  // namespace cotan
