// Writing cotan's nodes in the standard's ops.
#pragma once

#include "formats/onnx/export/samples.h"
#include "formats/onnx/export/sizes.h"
#include "ops/op.h"
#include "ops/open_sizes.h"

namespace cotan::onnx {

/// A tensor of the file that broadcasts to a value. Most ONNX ops broadcast by themselves, so few are ever expanded.
struct Written {
  std::string name;
  Shapes shapes;
};

Shapes shapes_of(const Sampled& value);

bool is_empty(const Sampled& value);

/// The tensor with exactly the value's shape. `written` then stands for that.
const std::string& expand(Written& written, const Shapes& shapes, Emitter& out, Sizes& sizes);

/// One result of a node, with the node's operands already written.
struct Export {
  Emitter& out;
  Sizes& sizes;
  const Sampled& value;
  const std::vector<Sampled>& operand_values;
  std::vector<Written*> operands;

  const Node& node() const { return value[0].node(); }
  Shapes operand_shapes(size_t operand) const { return shapes_of(operand_values[operand]); }
  const TensorType& operand_type(size_t operand) const { return operand_values[operand][0].type(); }
  const std::string& full(size_t operand) const {
    return expand(*operands[operand], operand_shapes(operand), out, sizes);
  }
  /// For a tensor that has the value's whole shape.
  Written result(std::string name) const { return {std::move(name), shapes_of(value)}; }
  /// A number, from each sample's node.
  Series series(const std::function<int64_t(const Value&)>& read) const;

  /// Throws `Unlike` unless every sample has the same attributes.
  template <class T>
  const T& attributes() const {
    check_attributes_agree();
    return cotan::attributes<T>(node());
  }
  void check_attributes_agree() const;
};

/// Whether `write_node` takes this node. Any other is first rewritten by `lower`.
bool is_standard(const Value& value, int64_t opset);
Values lower(const Application& op);

Written write_node(const Export& op);
/// For a value that in every sample is empty, or has no operands.
Written write_constant(const Export& op);
/// For a constant whose elements differ between the samples.
Written write_table(const Export& op);
/// The number in each sample, as a scalar of the value's type.
Written write_number(const Export& op, const std::vector<Scalar>& numbers);
/// 0, 1, ... along an axis of the value, as i64.
Written positions_along(const Export& op, int64_t axis);
/// For reshapes, slices, reversals and pads.
Written write_rearrangement(const Export& op);
/// For convolutions and pools.
Written write_window(const Export& op);

/// The operands, if every sample has noted the same call for the value. `write_call` then takes the place of its nodes.
std::vector<Sampled> operands_of_call(const Sampled& value);
Written write_call(const Export& op);

/// For a reduction, Squeeze or Unsqueeze, whose axes became an input in some opset.
Written write_over_axes(const Export& op, const std::string& op_type, const Ints& axes, AttributeList attributes = {});
/// Takes the elements from `starts` to `ends` on each of `axes`.
std::string write_slice(const Export& op, const std::string& x, const Ints& axes, const std::vector<Series>& starts,
                        const std::vector<Series>& ends, const Ints& steps);

}  // namespace cotan::onnx
