// Telling the kinds of model apart, and reading a folder's configuration.
#pragma once

#include "cotan/models.h"
#include "models/settings.h"

namespace cotan::models {

enum class ModelKind {
  Onnx,  ///< Or any other file, of which the ONNX reader says what it is.
  Gguf,
  OnnxFolder,  ///< From ONNX Runtime GenAI, Optimum or transformers.js.
  Folder,      ///< config.json and safetensors.
};

/// By a file's first bytes, or by the names in a folder. Throws for a folder, or a part of one, that is no model.
ModelKind kind_of_model(const std::filesystem::path& path);

/// A folder's config.json. Refuses a model whose weights are quantized.
Settings read_config(const std::filesystem::path& folder);

}  // namespace cotan::models
