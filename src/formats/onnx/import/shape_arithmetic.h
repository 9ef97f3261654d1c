// Exporters spell out the arithmetic on shapes anew in every layer, and it is most of a transformer's nodes. Since the
// layers have the same shapes, a build can do each sum once.
#pragma once

#include <unordered_map>
#include <unordered_set>

#include "formats/onnx/import/call.h"

namespace cotan::onnx {

/// The integers that one build has made from shapes and constants alone.
class ShapeArithmetic {
 public:
  /// What decides the node's one result, if that is such an integer. Otherwise empty.
  std::string key_of(const NodeDef& node, const Items& inputs) const;
  /// Null if it has not been made.
  Value find(const std::string& key) const;
  void add(std::string key, const Value& result);

 private:
  std::unordered_map<std::string, Value> results_;
  std::unordered_set<uint32_t> nodes_;  ///< Of those.
};

}  // namespace cotan::onnx
