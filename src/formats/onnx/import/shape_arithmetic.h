// Exporters spell out the arithmetic on shapes anew in every layer, and it is most of a transformer's nodes. Since the
// layers have the same shapes, a build can do each sum once.
#pragma once

#include <unordered_map>

#include "formats/onnx/import/call.h"
#include "ir/digest.h"

namespace cotan::onnx {

/// Stands for the op and the attributes of a node that may be such arithmetic.
std::optional<Digest> arithmetic_of(const NodeDef& node);

/// The integers that one build has made from shapes and constants alone.
class ShapeArithmetic {
 public:
  /// What decides the node's one result, if that is such an integer.
  std::optional<Digest> key_of(const NodeDef& node, const Digest& arithmetic, const Items& inputs);
  /// Null if it has not been made.
  Value find(const Digest& key) const;
  void add(const Digest& key, const Value& result);

 private:
  Digester digester_;
  std::unordered_map<Digest, Value, DigestHash> results_;
  std::vector<bool> is_result_;  ///< For each node.
};

}  // namespace cotan::onnx
