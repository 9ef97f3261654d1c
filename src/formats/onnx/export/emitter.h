// Adding nodes and constants to an ONNX graph, under names that are not yet in use.
#pragma once

#include <unordered_map>

#include "formats/onnx/model.h"

namespace cotan::onnx {

using AttributeList = std::vector<Attribute>;
Attribute integer_attribute(std::string name, int64_t value);
Attribute list_attribute(std::string name, Ints values);
Attribute real_attribute(std::string name, double value);
Attribute text_attribute(std::string name, std::string value);

class Emitter {
 public:
  Emitter(GraphDef& graph, int64_t opset) : graph_(graph), opset_(opset) {}

  GraphDef& graph() { return graph_; }
  int64_t opset() const { return opset_; }
  /// Throws if the opset is older.
  void need_opset(int64_t version, std::string_view op_type) const;

  /// Takes the name, or a numbered one like it if it is taken.
  std::string claim(const std::string& wanted);
  /// The same for the names of nodes, which may be empty.
  std::string claim_node(const std::string& wanted);
  /// New values are named after this.
  void set_prefix(std::string prefix) { prefix_ = std::move(prefix); }

  /// Adds a node, and gives the name of its last output.
  std::string add(const std::string& op_type, Strings inputs, AttributeList attributes = {}, size_t outputs = 1);
  /// Makes a tensor an output under a name that was claimed for it. One that `add` named is renamed at the end.
  void name_output(const std::string& tensor, const std::string& name);
  void apply_output_names();

  /// The name must have been claimed.
  void add_initializer(const std::string& name, const Tensor& value);
  /// Equal small constants are stored once.
  std::string constant(const Tensor& value);
  std::string integers(const Ints& values) { return constant(Tensor(values, {std::ssize(values)})); }
  std::string scalar(Scalar value, DType dtype) { return constant(Tensor::full({}, value, dtype)); }
  std::string cast(const std::string& input, DType dtype);

 private:
  /// Each name that is taken, with the last number that was tried after it.
  using Names = std::unordered_map<std::string, int>;
  static std::string claim(Names& taken, const std::string& wanted);

  GraphDef& graph_;
  int64_t opset_;
  std::string prefix_;
  Names values_, nodes_;
  std::unordered_map<std::string, std::string> added_;  ///< The results of `add`, each with its name as an output.
  std::map<std::string, std::string> small_constants_;
};

}  // namespace cotan::onnx
