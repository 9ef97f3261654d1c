// A program with static shapes, and handles to the results in it.
#pragma once

#include <compare>
#include <deque>
#include <memory>
#include <memory_resource>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "cotan/node_parts.h"
#include "cotan/op_kind.h"
#include "cotan/tensor.h"

namespace COTAN_PUBLIC cotan {

class Graph;
struct GraphState;
struct Attributes;

/// A result of a node, by position. It means something only beside its graph.
struct ValueId {
  uint32_t node = 0;
  uint32_t result = 0;
  auto operator<=>(const ValueId&) const = default;
};

/// One op in a graph.
struct Node {
  using Operands = ShortList<ValueId, 3>;
  using Results = ShortList<TensorType, 1>;

  OpKind kind;
  Operands operands;  ///< Results of earlier nodes.
  Results results;
  SharedText name;                               ///< From the user's model. May be empty, or shared with other nodes.
  std::shared_ptr<const Attributes> attributes;  ///< Opaque outside the library.
};
using Nodes = std::pmr::deque<Node>;

/// A handle to one result in a graph. It follows the graph through a move, but does not belong to a copy.
class Value {
 public:
  /// A null handle, which stands for an absent operand.
  Value() = default;
  explicit operator bool() const { return state_ != nullptr; }

  ValueId id() const { return id_; }
  /// Throws if the graph has been destroyed.
  Graph& graph() const;
  const Node& node() const {
    if (!state_) fail_as_null();
    return *node_;
  }
  const TensorType& type() const { return node().results[id_.result]; }
  const Shape& shape() const { return type().shape; }
  DType dtype() const { return type().dtype; }
  int rank() const { return shape().rank(); }

 private:
  friend class Graph;
  [[noreturn]] static void fail_as_null();

  std::shared_ptr<GraphState> state_;
  const Node* node_ = nullptr;
  ValueId id_;
};
using Values = std::vector<Value>;

/// An input or parameter, given by its `Value` or by its name.
struct Name {
  Name(const char* name) : text(name) {}
  Name(std::string name) : text(std::move(name)) {}
  Name(const Value& value);
  std::string text;
};
using Names = std::vector<Name>;

struct InputOptions {
  std::optional<Scalar> fill;  ///< With this the input is optional: every element has this value when it is not fed.
};

struct ParamOptions {
  bool trainable = true;             ///< Whether a `Trainer` updates it, unless told otherwise.
  std::vector<std::string> aliases;  ///< Other names that a pattern may match, such as the path of its module.
  std::string note;                  ///< A remark for the user, such as why it is not trainable.
};

/// Copies share weights. One thread may build a graph; any number may read a finished one.
class Graph {
 public:
  struct Input : InputOptions {
    std::string name;
    ValueId id;
  };
  struct Param : ParamOptions {
    std::string name;
    ValueId id;
    Tensor value;  ///< Read-only, or null until one is bound.
  };
  struct Output {
    std::string name;
    ValueId id;
  };
  struct Update {
    ValueId param;
    ValueId value;
  };

  explicit Graph(std::string name = "graph");
  Graph(const Graph& other);
  Graph(Graph&& other) noexcept;
  Graph& operator=(Graph other) noexcept;
  ~Graph();

  /// Dynamic axes are for a `Func`'s builder, where they take their sizes from the call.
  Value input(const std::string& name, const Dims& shape, DType dtype = DType::F32, const InputOptions& options = {});
  /// Declaring a parameter again, with the same type, gives the same `Value`.
  Value param(const std::string& name, const Shape& shape, DType dtype = DType::F32, const ParamOptions& options = {});
  Value param(const std::string& name, std::initializer_list<int64_t> shape, DType dtype = DType::F32,
              const ParamOptions& options = {}) {
    return param(name, Shape(shape), dtype, options);  // so that {} is a scalar's shape, and not a null tensor
  }
  /// Declares a parameter and binds it, if it has no value yet.
  Value param(const std::string& name, Tensor initial, const ParamOptions& options = {});
  Value constant(Tensor value);
  /// A bare number. It takes the type of a tensor that it meets, or that it is cast to, and is rounded only then.
  /// A fraction that meets none is f32.
  template <Number T>
  Value constant(T number) {
    return bare_number(number, std::is_floating_point_v<T> ? DType::F32 : dtype_of<T>());
  }
  Value full(const Shape& shape, Scalar value, DType dtype = DType::F32);
  /// Each element is its position along `axis`.
  Value iota(const Shape& shape, int64_t axis = 0, DType dtype = DType::I64);

  /// Replaces the outputs. They are called `output0` and on.
  void set_outputs(const Values& values);
  void add_output(const std::string& name, const Value& value);
  /// Writes `value` to `param` at the end of each run. Within a run every reader sees the old value.
  void update(const Value& param, const Value& value);
  /// Gives a parameter its value.
  void bind(const Name& param, TensorArg value);
  /// Lets `find` and `Func::with_outputs` reach an inner value. Transforms do not keep labels.
  void label(const std::string& name, const Value& value);

  const std::string& name() const;
  /// In dependency order. References to nodes stay valid as the graph grows.
  const Nodes& nodes() const;
  const std::vector<Input>& inputs() const;
  const std::vector<Param>& params() const;
  const std::vector<Output>& outputs() const;
  const std::vector<Update>& updates() const;
  const TensorType& type(ValueId id) const { return nodes()[id.node].results[id.result]; }
  Value value(ValueId id) const;
  /// The input, parameter, output or label of that name, or else a null `Value`.
  Value find(std::string_view name) const;

 private:
  friend struct GraphState;
  GraphState& state() const;
  Value bare_number(Scalar number, DType dtype);
  std::shared_ptr<GraphState> state_;
};

/// While it lives, new nodes of the graph get this name, which errors and profiles then show.
class NameScope {
 public:
  NameScope(Graph& graph, SharedText name);
  NameScope(const NameScope&) = delete;
  NameScope& operator=(const NameScope&) = delete;
  ~NameScope();

 private:
  GraphState& state_;
  SharedText outer_;
};

/// One line for each node.
std::string to_string(const Graph& graph);
/// The graph in Graphviz's language.
std::string to_dot(const Graph& graph);
/// Throws unless every node's operands and results agree with its op's rules.
void verify(const Graph& graph);
/// The operations in matmuls, convolutions and attention that the outputs need, counting a multiply-add as two.
double count_flops(const Graph& graph);

}  // namespace cotan
