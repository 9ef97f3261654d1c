// Opening a GGUF file as a decoder.
#pragma once

#include "cotan/gguf.h"
#include "models/decoder.h"

namespace cotan::models {

/// Its parameters have the names and the layout of the folder that it was made from, and the file's names as aliases.
/// Only GPT-2's matrices differ, where some are quantized: they stay [outputs, inputs].
Decoder load_gguf_decoder(const std::filesystem::path& path, const ModelOptions& options);
/// `origin` stands for the file in errors.
Decoder gguf_decoder(GgufFile file, const std::string& origin, const ModelOptions& options);

}  // namespace cotan::models
