// Writing a `Model` as the bytes of an ONNX file.
#pragma once

#include "formats/onnx/model.h"

namespace cotan::onnx {

/// Protobuf's limit on the size of a message.
inline constexpr size_t kMaxFileBytes = INT32_MAX;

/// Throws past `kMaxFileBytes`.
std::vector<std::byte> write_model(const Model& model);

/// Whole or not at all. A model of more than `max_bytes` gets a second file for its weights, under a name that is not
/// in use, so that the old model stays whole until the new one takes its place. The old one's data then goes too,
/// unless another model reads it.
void write_model(const Model& model, const std::string& path, size_t max_bytes = kMaxFileBytes);

}  // namespace cotan::onnx
