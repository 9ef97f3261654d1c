// LoRA's updates apart from their model: in PEFT's layout, and as llama.cpp's GGUF adapters.
#pragma once

#include "cotan/pipeline.h"

namespace COTAN_PUBLIC cotan {

/// Each weight W acts as W + (alpha / rank) B A.
struct LoraAdapter {
  struct Update {
    Tensor a;  ///< [rank, in].
    Tensor b;  ///< [out, rank].
  };
  std::map<std::string, Update> updates;  ///< By the name of the weight.
  double alpha = 0;
  std::map<std::string, Tensor> trained;  ///< Parameters that were trained in full, such as a new head.
};

/// Writes a .gguf file, or else a folder in PEFT's layout, whole or not at all. `ModelOptions::adapter` reads both.
/// `model` is the one that it was trained on.
void save_adapter(const LoraAdapter& adapter, const Pipeline& model, const std::filesystem::path& path);
/// Throws what `save_adapter` would for this kind of model and this path, and writes nothing.
void check_saving_adapter(const Pipeline& model, const std::filesystem::path& path);

}  // namespace cotan
