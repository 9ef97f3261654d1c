// How values flow through a file's graph: who reads each one, and what it has been computed from.
#pragma once

#include <unordered_map>
#include <unordered_set>

#include "formats/onnx/model.h"

namespace cotan::onnx {

bool is_any(const NodeDef& node, std::initializer_list<std::string_view> op_types);
inline bool is_arithmetic(const NodeDef& node) { return is_any(node, {"Add", "Sub", "Mul", "Div"}); }
inline bool is_scaling(const NodeDef& node) { return is_any(node, {"Mul", "Div"}); }
inline bool is_norm(const NodeDef& node) { return node.op_type.ends_with("Normalization"); }
bool is_linear(const NodeDef& node);
/// Whether the op has inputs that are meant for weights.
bool is_layer(const NodeDef& node);
/// Whether the result holds the elements of the first input, rearranged.
bool is_rearrangement(const NodeDef& node);
/// Whether the result holds elements of the inputs, picked out, joined or bounded.
bool is_selection(const NodeDef& node);

/// "encoder.layer.0.query", from the node's metadata or its name. Empty if they do not tell.
std::string module_path(const NodeDef& node);

/// One input of one node.
struct Use {
  const NodeDef* node;
  size_t input;

  const std::string& operand() const { return node->inputs[input]; }
  const std::string& result() const { return node->outputs[0]; }
  /// The other operand of a node that has two, or else nothing.
  std::string_view partner() const { return node->inputs.size() == 2 ? node->inputs[1 - input] : std::string_view(); }
};
using UseTest = std::function<bool(const Use&)>;

/// Refers to the graph, which must not change. Subgraphs share one set of names, which at worst merges two branches.
class Flow {
 public:
  explicit Flow(GraphDef& graph);

  std::span<const Use> uses(std::string_view name) const;
  /// The value that this one is a rearrangement of, or else itself.
  std::string_view behind_rearrangements(std::string_view name) const;
  /// The node that computes the value, behind any rearrangements. Null for an input or a stored tensor.
  const NodeDef* source(std::string_view name) const;
  const NodeDef* producer(std::string_view name) const;
  /// The stored tensor that the value is, perhaps rearranged, or null.
  const Tensor* stored(std::string_view name) const;

  /// Whether it depends on the values of the model's inputs, or on noise.
  bool is_data(std::string_view name) const { return data_.contains(name); }
  /// Whether it is an input that has met no weights: at most one stored shift and one stored scale.
  bool is_raw(std::string_view name) const { return raw_.contains(name); }
  /// Whether it is made of counts and integer inputs alone.
  bool is_position(std::string_view name) const { return positions_.contains(name); }
  /// Whether a shape or a branch depends on it, so that its value must be known when compiling.
  bool decides_shape(std::string_view name) const { return decisive_.contains(name); }
  bool is_output(std::string_view name) const { return outputs_.contains(name); }

  /// Visits the uses of a value, nearest first, and goes on to the results of those for which `visit` gives true.
  void walk(std::string_view name, const UseTest& visit) const;
  /// Whether the value gets to a use that `is_goal` accepts, by way of those that `passes` accepts.
  bool reaches(std::string_view name, const UseTest& is_goal, const UseTest& passes) const;
  /// The same by way of rearrangements.
  bool feeds(std::string_view name, const UseTest& is_goal) const;

 private:
  /// What stored vectors have done to a raw input.
  struct Adjustments {
    bool is_shifted = false, is_scaled = false;
  };

  void add(const NodeDef& node);
  std::optional<Adjustments> raw_result(const NodeDef& node) const;
  bool gives_positions(const NodeDef& node) const;
  void mark_decisive(const GraphDef& graph);

  std::unordered_map<std::string_view, const Tensor*> stored_;
  std::unordered_map<std::string_view, const NodeDef*> producers_;
  std::unordered_map<std::string_view, std::vector<Use>> uses_;
  std::unordered_map<std::string_view, Adjustments> raw_;
  std::unordered_set<std::string_view> data_, positions_, decisive_, outputs_;
};

}  // namespace cotan::onnx
