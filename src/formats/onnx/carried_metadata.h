// What cotan keeps among an ONNX file's properties, so that one file is a whole model.
#pragma once

#include <map>

#include "cotan/gguf.h"

namespace cotan::onnx {

struct Model;

using Properties = std::map<std::string, std::string>;

/// Puts these among the model's `metadata_props`, in place of all whose keys start with `prefix`, and under that.
void set_properties(Model& model, std::string_view prefix, const Properties& properties);
/// Those whose keys start with `prefix`, without it. There are none unless `path` is an .onnx file.
Properties properties_of(const std::filesystem::path& path, std::string_view prefix);

/// Before the name of each of a tokenizer's files.
inline constexpr const char* kTokenizerPrefix = "cotan.tokenizer/";

/// In carried metadata: the most tokens that the model takes.
inline constexpr const char* kCarriedContextKey = "general.context_length";

/// Sets a property with a language model's tokenizer and generation config: a GGUF file without tensors, in base64.
void carry(Model& model, const GgufMetadata& metadata);
/// Nothing unless `path` is an .onnx file that has that property. Throws `ErrorKind::BadFile` for a damaged one.
std::optional<GgufMetadata> carried_by(const std::filesystem::path& path);

}  // namespace cotan::onnx
