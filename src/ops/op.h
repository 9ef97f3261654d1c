// The op table: for each kind of node, one row with all its rules.
#pragma once

#include <functional>

#include "ops/attributes.h"

namespace cotan {

using Types = std::vector<TensorType>;
using Tensors = std::vector<Tensor>;

/// Throws errors that begin with an op and its node: `matmul (node "query"): inner sizes differ`.
class Check {
 public:
  Check(std::string_view op, std::string_view node_name) : op_(op), node_name_(node_name) {}
  /// For a node that is about to be added to the graph of `operand`.
  Check(std::string_view op, const Value& operand);
  explicit Check(const Node& node);

  template <class... Args>
  void operator()(bool condition, fmt::format_string<const Args&...> format, const Args&... arguments) const {
    if (!condition) [[unlikely]]
      raise(format, fmt::make_format_args(arguments...));
  }
  /// The axis counted from the front.
  int64_t axis(int64_t axis, int rank) const;
  /// The axes counted from the front, and sorted. None may repeat.
  Ints axes(const Ints& axes, int rank) const;
  void is_float(const TensorType& type) const;
  /// `role` names the operand.
  void has_type(const TensorType& type, const TensorType& expected, std::string_view role) const;

 private:
  [[noreturn]] void raise(fmt::string_view format, fmt::format_args arguments) const;
  std::string_view op_, node_name_;
};

/// A node as a rule sees it. `node` gives the kind, attributes and result types, and may belong to another graph.
struct Application {
  Graph& graph;
  const Node& node;
  Values operands;
  Values results;  ///< Given to the derivative rules.

  const Value& operator[](size_t operand) const { return operands[operand]; }
  const TensorType& type() const { return node.results[0]; }
  template <class T>
  const T& attributes() const {
    return cotan::attributes<T>(node);
  }
};

enum class OpClass {
  Source,       ///< No operands.
  Elementwise,  ///< Each element of the result depends on the operands' elements at its position alone.
  Reduction,    ///< `ReduceSum` and its kin.
  View,         ///< One operand, read through strides.
  Other,
};

struct Op {
  OpKind kind;
  std::string_view name;
  OpClass op_class = OpClass::Other;
  bool is_backward = false;  ///< A named backward op.

  /// Checks the operands and gives the result types. Where a result's type is an attribute, `node.results` has it.
  Types (*infer)(const Node& node, const Types& operands, const Check& check) = nullptr;

  /// Primitives: the plain evaluation, on host tensors. It accumulates in f64.
  Tensor (*evaluate)(const Node& node, const Tensors& operands) = nullptr;
  /// Primitives: the result's tangent. A null tangent is zero, both ways; at least one is given.
  Value (*jvp)(const Application& op, const Values& tangents) = nullptr;
  /// Primitives with several results have these in place of the two above.
  Tensors (*evaluate_all)(const Node& node, const Tensors& operands) = nullptr;
  Values (*jvp_all)(const Application& op, const Values& tangents) = nullptr;
  /// Primitives that `jvp` rules apply to tangents: the cotangent of one operand that the op is linear in.
  Value (*transpose)(const Application& op, const Value& cotangent, size_t operand) = nullptr;

  /// Composites: the same results from other ops. A linear one may have `jvp` and `transpose` too, and so stay whole.
  Values (*decompose)(const Application& op) = nullptr;
  /// Composites, optionally: each operand's cotangent (null for none), from the first result's.
  Values (*backward)(const Application& op, const Value& cotangent) = nullptr;

  /// The results with a new first axis of `size`, when the operands flagged in `mapped` have one.
  /// A composite may have no such rule, or give nothing, and is then decomposed.
  Values (*batch)(const Application& op, const std::vector<bool>& mapped, int64_t size) = nullptr;

  /// For ops that are mostly multiply-adds: twice the number of those.
  double (*flops)(const Node& node, const Types& operands) = nullptr;

  bool is_composite() const { return decompose != nullptr; }
};

const Op& op_of(OpKind kind);
inline const Op& op_of(const Node& node) { return op_of(node.kind); }
/// Every row, in the order of `OpKind`.
std::span<const Op> op_table();

Types operand_types(const Graph& graph, const Node& node);

/// Adds a node to its operands' graph, through its shape rule. `stated` is for a result type that is an attribute.
Values emit_all(OpKind kind, const Values& operands, AttributesPtr attributes = nullptr, const Types& stated = {});
Value emit(OpKind kind, const Values& operands, AttributesPtr attributes = nullptr, const Types& stated = {});

/// Computes any node's results on the host, decomposing a composite.
Tensors evaluate(const Node& node, const Tensors& operands);
/// Evaluates a graph's live nodes in order. Gives its outputs and then its updates, which may share the arguments'
/// data.
Tensors interpret(const Graph& graph, std::span<const Tensor> inputs, std::span<const Tensor> params,
                  const std::function<void(size_t)>& after_node = nullptr);

}  // namespace cotan
