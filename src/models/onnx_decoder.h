// Decoders that somebody has exported to ONNX: with ONNX Runtime GenAI, Optimum or PyTorch, or for transformers.js.
#pragma once

#include "models/decoder.h"

namespace cotan::models {

/// The path itself, or the one model in a folder. Throws, naming them, if a folder has several.
std::filesystem::path find_onnx_model(const std::filesystem::path& path);

/// For a file or a folder. Throws, with the cause, unless its pasts and presents can be joined into caches.
Decoder load_onnx_decoder(const std::filesystem::path& path, const ModelOptions& options);
/// The same for a model that was loaded from `file`, and may have been given other parameters.
Decoder onnx_decoder_of(const Func& whole, const std::filesystem::path& file);

}  // namespace cotan::models
