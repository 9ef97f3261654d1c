// What an importer makes of a node's attributes once, for every signature: its trees, or its table of keys.
#pragma once

#include "formats/onnx/import/call.h"
#include "formats/onnx/source.h"

namespace cotan::onnx {

/// The result of `make` when it first succeeded for this node, which must be one of the source's own.
template <class Make>
const auto& prepared(const Call& op, const Make& make) {
  using Result = std::invoke_result_t<const Make&>;
  const auto find = [&]() -> std::shared_ptr<const void> { return std::make_shared<const Result>(make()); };
  return *static_cast<const Result*>(op.source().prepared.get({&op.node, typeid(Make)}, find));
}

}  // namespace cotan::onnx
