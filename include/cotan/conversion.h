// Writing a model in another format: as a GGUF file that llama.cpp runs, an ONNX file, or a Hugging Face folder.
#pragma once

#include "cotan/gguf.h"
#include "cotan/language_model.h"

namespace COTAN_PUBLIC cotan {

struct SaveOptions {
  /// Of the matrices that are not quantized: f16, bf16 or f32. By default f16 in GGUF, and else as they are stored.
  std::optional<DType> dtype;
  /// For GGUF: a name that `quantize_gguf` takes. An ONNX file is quantized afterwards, by `quantize_onnx`.
  std::string quantize;
};

/// Writes .gguf, .onnx, or else a folder in Hugging Face's layout, whole or not at all. That has the parameters'
/// present values, the tokenizer, the chat template and the generation config. What the format cannot hold throws
/// `ErrorKind::Unsupported`, with its name. It gives remarks for the user, such as that there was no tokenizer.
///
/// LoRA's updates are merged. Unless the options name a type, the weights that they change get one that holds them.
///
/// An ONNX file has Optimum's interface: `input_ids`, `attention_mask`, `position_ids` and `past_key_values.N.key` and
/// `.value`, which may be empty, give `logits` and `present.N.key` and `.value`.
std::vector<std::string> save_language_model(const LanguageModel& model, const std::filesystem::path& path,
                                             const SaveOptions& options = {});
/// Throws what that would for this path and this kind of model, and writes nothing.
void check_saving_language_model(const LanguageModel& model, const std::filesystem::path& path,
                                 const SaveOptions& options = {});

/// The same for whatever `load_model` opens, though only a decoder can become a GGUF file. The model's files are
/// mapped, and `output` may not be one of them. The last two are as in `ModelOptions`.
std::vector<std::string> convert_model(const std::filesystem::path& model, const std::filesystem::path& output,
                                       const SaveOptions& options = {},
                                       const std::vector<std::string>& ignored_settings = {},
                                       const std::filesystem::path& adapter = {});

/// By the name of a `BlockFormat`, or "q4_k_m": llama.cpp's mix of `Q4_K` and `Q6_K`, which is only for a model.
GgufFile quantize_gguf(GgufFile file, std::string_view name);

}  // namespace cotan
