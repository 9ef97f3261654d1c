// Opening a model as it is published: an ONNX file, a GGUF file, or a folder.
#pragma once

#include <filesystem>

#include "cotan/func.h"

namespace COTAN_PUBLIC cotan {

struct ModelOptions {
  /// As in `OnnxOptions`.
  std::vector<std::string> trainable;
  /// Maps the files instead of reading them. They must not change while the model lives.
  bool map_files = false;
  /// Settings in the model's configuration that cotan does not know, and that you know to make no difference.
  std::vector<std::string> ignored_settings;
  /// LoRA's updates for this model: a folder in PEFT's layout, or a GGUF adapter. One for another model throws.
  std::filesystem::path adapter;
  /// As in `OnnxOptions`. Only `load_model` takes it.
  std::vector<std::string> outputs;
};

/// Opens an ONNX file, a GGUF file, or a folder in the layout of Hugging Face or of ONNX Runtime GenAI.
/// Inputs, outputs and parameters have the names that Transformers gives them, and no code from the folder is run.
/// A family or a setting that cotan lacks throws `ErrorKind::Unsupported`, with its name.
Func load_model(const std::filesystem::path& path, const ModelOptions& options = {});

}  // namespace cotan
