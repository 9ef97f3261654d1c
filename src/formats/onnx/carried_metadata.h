// GGUF metadata inside an ONNX file, so that one file has a language model's tokenizer and generation config too.
#pragma once

#include "cotan/gguf.h"

namespace cotan::onnx {

struct Model;

/// In carried metadata: the most tokens that the model takes.
inline constexpr const char* kCarriedContextKey = "general.context_length";

/// Adds an entry to the model's `metadata_props`: a GGUF file without tensors, in base64.
void carry(Model& model, const GgufMetadata& metadata);
/// Nothing unless `path` is an .onnx file that has that entry. Throws `ErrorKind::BadFile` for a damaged one.
std::optional<GgufMetadata> carried_by(const std::filesystem::path& path);

}  // namespace cotan::onnx
