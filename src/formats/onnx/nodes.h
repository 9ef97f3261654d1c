// Reading a node's parts, for the passes that look at a file without building it.
#pragma once

#include "formats/onnx/model.h"

namespace cotan::onnx {

inline bool is_op(const NodeDef& node, std::string_view op_type) {
  return node.domain.empty() && node.op_type == op_type;
}

/// Empty for an absent one.
inline std::string input_of(const NodeDef& node, size_t i) { return i < node.inputs.size() ? node.inputs[i] : ""; }

/// Of a list, the first.
inline int64_t integer_of(const NodeDef& node, std::string_view attribute, int64_t otherwise) {
  const Attribute* found = node.find(attribute);
  return found && !found->ints.empty() ? found->ints[0] : otherwise;
}

inline float real_of(const NodeDef& node, std::string_view attribute, float otherwise) {
  const Attribute* found = node.find(attribute);
  return found && !found->floats.empty() ? found->floats[0] : otherwise;
}

}  // namespace cotan::onnx
