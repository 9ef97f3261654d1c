// Keys for the nodes that compute shapes.
#include "formats/onnx/import/shape_arithmetic.h"

#include "formats/onnx/nodes.h"

namespace cotan::onnx {
namespace {

constexpr std::string_view kShape = "Shape";
constexpr std::string_view kArithmetic[] = {
    "Constant",        kShape, "Unsqueeze", "Gather", "Concat", "Squeeze", "Slice", "Reshape", "Transpose",
    "ConstantOfShape", "Add",  "Sub",       "Mul",    "Div",    "Equal",   "Where"};

/// False for anything but integers.
bool add_attribute(const Attribute& attribute, Digester& key) {
  if (!attribute.floats.empty() || !attribute.strings.empty() || !attribute.graphs.empty()) return false;
  key.add_text(attribute.name).add(attribute.ints.size()).add(attribute.tensors.size());
  for (const int64_t number : attribute.ints) key.add(number);
  for (const StoredTensor& tensor : attribute.tensors) {
    if (tensor.type != ElementType::Int64 || tensor.value.element_count() > 2 * kMaxRank) return false;
    key.add_data(tensor.value);
  }
  return true;
}

}  // namespace

std::optional<Digest> arithmetic_of(const NodeDef& node) {
  const bool is_arithmetic = node.op_type == "Cast" ? ElementType(integer_of(node, "to", 0)) == ElementType::Int64
                                                    : std::ranges::count(kArithmetic, node.op_type) > 0;
  if (!is_arithmetic || !node.domain.empty() || node.outputs.size() != 1) return std::nullopt;
  Digester key;
  key.add_text(node.op_type).add(node.opset).add(node.inputs.size());
  for (const Attribute& attribute : node.attributes)
    if (!add_attribute(attribute, key)) return std::nullopt;
  return key.finish();
}

std::optional<Digest> ShapeArithmetic::key_of(const NodeDef& node, const Digest& arithmetic, const Items& inputs) {
  if (inputs.empty()) return arithmetic;
  const bool reads_shape = node.op_type == kShape;
  const auto is_settled = [&](const Item& input) {
    const uint32_t producer = input.tensor.id().node;
    return input.tensor && (reads_shape || (producer < is_result_.size() && is_result_[producer]));
  };
  if (!std::ranges::all_of(inputs, is_settled)) return std::nullopt;
  digester_.add(arithmetic);
  for (const Item& input : inputs)
    reads_shape ? digester_.add_type({input.tensor.shape()}) : digester_.add(input.tensor.id());
  return digester_.finish();
}

Value ShapeArithmetic::find(const Digest& key) const {
  const auto found = results_.find(key);
  return found == results_.end() ? Value() : found->second;
}

void ShapeArithmetic::add(const Digest& key, const Value& result) {
  results_.emplace(key, result);
  is_result_.resize(std::max<size_t>(is_result_.size(), result.id().node + 1));
  is_result_[result.id().node] = true;
}

}  // namespace cotan::onnx
