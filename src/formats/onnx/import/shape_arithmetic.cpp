// Keys for the nodes that compute shapes.
#include "formats/onnx/import/shape_arithmetic.h"

namespace cotan::onnx {
namespace {

constexpr std::string_view kArithmetic[] = {"Constant", "Shape", "Unsqueeze", "Gather", "Concat", "Squeeze",
                                            "Slice",    "Add",   "Sub",       "Mul",    "Div"};

/// The count comes first, so that no two lists of lists give one key.
void append(std::string& key, std::span<const int64_t> numbers) {
  const size_t count = numbers.size();
  key.append(reinterpret_cast<const char*>(&count), sizeof count);
  key.append(reinterpret_cast<const char*>(numbers.data()), numbers.size_bytes());
}

/// False for anything but integers.
bool append(std::string& key, const Attribute& attribute) {
  if (!attribute.floats.empty() || !attribute.strings.empty() || !attribute.graphs.empty()) return false;
  append(key, std::array{std::ssize(attribute.name), std::ssize(attribute.tensors)});
  key += attribute.name;
  append(key, attribute.ints);
  for (const StoredTensor& tensor : attribute.tensors) {
    if (tensor.type != ElementType::Int64 || tensor.value.element_count() > 2 * kMaxRank) return false;
    append(key, tensor.value.shape());
    append(key, tensor.value.data<int64_t>());
  }
  return true;
}

}  // namespace

std::string ShapeArithmetic::key_of(const NodeDef& node, const Items& inputs) const {
  const auto* op = std::ranges::find(kArithmetic, node.op_type);
  if (op == std::end(kArithmetic) || !node.domain.empty() || node.outputs.size() != 1) return {};
  std::string key;
  key.reserve(256);
  append(key, std::array<int64_t, 3>{op - kArithmetic, node.opset, std::ssize(inputs)});
  for (const Item& input : inputs) {
    if (!input.tensor) return {};
    const auto [producer, result] = input.tensor.id();
    if (*op == "Shape")
      append(key, input.tensor.shape());
    else if (nodes_.contains(producer))
      append(key, std::array<int64_t, 2>{producer, result});
    else
      return {};
  }
  for (const Attribute& attribute : node.attributes)
    if (!append(key, attribute)) return {};
  return key;
}

Value ShapeArithmetic::find(const std::string& key) const {
  const auto found = results_.find(key);
  return found == results_.end() ? Value() : found->second;
}

void ShapeArithmetic::add(std::string key, const Value& result) {
  results_.emplace(std::move(key), result);
  nodes_.insert(result.id().node);
}

}  // namespace cotan::onnx
