// What a Graph holds, with the call that a Func's builder is being run for.
#pragma once

#include <any>
#include <functional>
#include <map>
#include <set>
#include <unordered_map>

#include "cotan/func.h"
#include "ir/name_index.h"

namespace cotan {

/// What a builder can learn about one input of the call.
struct Argument {
  TensorType type;
  bool is_flat = false;          ///< Only the number of elements is known.
  std::function<Tensor()> read;  ///< Gives the data, and makes it part of the signature.
  Value value;                   ///< In a nested call: stands in for the input.
};

/// A parameter's value from `with_params`.
struct GivenValue : TensorArg {
  int64_t call = 0;  ///< Counts the calls that made the `Func`. Where a parameter has several names, the last one wins.
};
using ParamValues = std::map<std::string, GivenValue, std::less<>>;

/// One run of a builder. `Func::call` nests them.
struct Frame {
  std::map<std::string, Argument, std::less<>> arguments;
  std::map<std::string, int64_t> axes;  ///< The sizes of the dynamic axes that are settled so far.
  bool is_probe = false;                ///< The builder runs only to show its inputs, and any size will do.
  const ParamValues* values = nullptr;  ///< Take the place of the initial values that the builder gives.
  std::vector<InputSpec> declared;
  std::vector<Graph::Output> outputs;
  std::map<std::string, size_t, std::less<>> output_index;  ///< Where each name is in `outputs`.
  std::vector<Graph::Output> returned;  ///< The outputs of the last call that this builder made, with their names.

  void set_outputs(std::vector<Graph::Output> named);
};

/// A graph's nodes, side by side in memory that is freed at once.
struct NodeStorage {
  NodeStorage() = default;
  NodeStorage(const NodeStorage& other) : nodes(other.nodes, &memory) {}

  std::pmr::monotonic_buffer_resource memory;
  Nodes nodes{&memory};
};

struct GraphState : NodeStorage {
  Graph* owner = nullptr;
  std::string name;
  std::vector<Graph::Input> inputs;
  std::vector<Graph::Param> params;
  std::vector<Graph::Update> updates;
  std::set<ValueId> updated;  ///< The parameters of those.
  NameIndex input_index, param_index;
  std::vector<NamedValues> labels;  ///< Later ones hide earlier ones.
  SharedText scope;

  /// Never empty. The last one takes new inputs and outputs; the first is the graph's own.
  std::vector<Frame> frames{1};
  /// The nodes that `known_value` has computed.
  std::map<uint32_t, std::vector<Tensor>> known;
  /// For as many nodes as `constant_value` has seen: whether they depend on constants alone.
  std::vector<bool> is_constant;
  /// Left by builders for whoever asked for the graph, such as the file that a run of nodes came from.
  /// Like labels, transforms do not keep them.
  std::vector<std::any> annotations;

  static GraphState& of(const Graph& graph) { return graph.state(); }
};

inline GraphState& state_of(const Graph& graph) { return GraphState::of(graph); }

/// The graph's annotation of a kind that it has one of at most, or null.
template <class T>
T* find_annotation(const Graph& graph) {
  for (std::any& each : state_of(graph).annotations) {
    if (T* found = std::any_cast<T>(&each)) return found;
  }
  return nullptr;
}
/// The same, but adds one if there is none. The reference lasts until another annotation is added.
template <class T>
T& annotation(Graph& graph) {
  T* found = find_annotation<T>(graph);
  return found ? *found : state_of(graph).annotations.emplace_back().emplace<T>();
}

/// The `name` of each item.
template <class Items>
std::vector<std::string> names_of(const Items& items) {
  std::vector<std::string> names;
  for (const auto& item : items) names.push_back(item.name);
  return names;
}

/// Whether the call that a builder is being run for has this input.
bool is_fed(const Graph& graph, std::string_view input);

/// The input or parameter of that name. Throws, with the nearest name, if there is none.
Value find_source(const Graph& graph, const Name& name);
/// Null if there is none.
const Graph::Input* find_input(const Graph& graph, std::string_view name);
const Graph::Param* find_param(const Graph& graph, std::string_view name);
std::optional<ValueId> find_label(const Graph& graph, std::string_view name);

}  // namespace cotan
