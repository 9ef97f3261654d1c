// Saves a language model as GGUF, as ONNX or as a folder, with what it needs for text.
#include "cotan/conversion.h"

#include "cotan/output_files.h"
#include "formats/onnx/carried_metadata.h"
#include "formats/onnx/export/conversion.h"
#include "formats/onnx/writer.h"
#include "ir/fail.h"
#include "ir/format.h"
#include "models/adapters/base.h"
#include "models/decoder_folder.h"
#include "models/decoder_layers.h"
#include "models/gguf/end_tokens.h"
#include "models/gguf/saving.h"
#include "models/language_model_state.h"
#include "models/onnx_export.h"
#include "text/gguf_tokenizer.h"

namespace cotan {
namespace models {
namespace {

namespace fs = std::filesystem;
using Remarks = std::vector<std::string>;

enum class Format { Gguf, Onnx, Folder };

Format format_of(const fs::path& path) {
  if (path.extension() == ".gguf") return Format::Gguf;
  return path.extension() == ".onnx" ? Format::Onnx : Format::Folder;
}

/// Throws for a request that no model can meet.
void check_request(const fs::path& path, const fs::path& origin, const SaveOptions& options) {
  const Format format = format_of(path);
  const DType dtype = options.dtype.value_or(DType::F16);
  require(is_float(dtype) && dtype != DType::F64, "a model is saved in f16, bf16 or f32, not in {}", dtype);
  require(format != Format::Onnx || options.quantize.empty(),
          "an ONNX file is saved with floats, and then quantized by quantize_onnx");
  require(format != Format::Folder || options.quantize.empty(), "a folder holds floats; name a .gguf file to quantize");
  if (format == Format::Folder) return check_folder(path, origin);
  check_output(gguf_parts(path)[0], {format == Format::Gguf ? FileKind::GgufModel : FileKind::Model});
}

/// Without a tokenizer a model still continues tokens. But one that cotan cannot read is not dropped.
void add_text_side(GgufMetadata& metadata, const LanguageModel& model, Remarks& remarks) {
  try {
    add_tokenizer(metadata, model.tokenizer(), model.vocabulary());
  } catch (const Error& missing) {
    if (std::string_view(missing.what()).find(kNoTokenizer) == std::string_view::npos) throw;
    metadata.set("tokenizer.ggml.model", "none");
    remarks.push_back(fmt::format("The file can continue tokens, but not text: {}", missing.what()));
  }
}

/// A file samples only if it says how.
void add_sampling(GgufMetadata& metadata, const Sampling& sampling) {
  const auto set = [&](const char* name, GgufValue value) {
    metadata.set(std::string("general.sampling.") + name, std::move(value));
  };
  if (sampling.repetition_penalty != 1) set("penalty_repeat", static_cast<float>(sampling.repetition_penalty));
  if (sampling.temperature == 0) return;
  // llama.cpp has defaults of its own for all of these.
  set("temp", static_cast<float>(sampling.temperature));
  set("top_k", static_cast<int32_t>(std::min<int64_t>(sampling.top_k, INT32_MAX)));
  set("top_p", static_cast<float>(sampling.top_p));
  set("min_p", static_cast<float>(sampling.min_p));
}

void add_generation_config(GgufMetadata& metadata, const LanguageModel& model, Remarks& remarks) {
  add_end_tokens(metadata, model.end_tokens());
  add_sampling(metadata, model.sampling());
  const GenerationConfig& config = model.state().text.config;
  for (const auto* keys : {&config.lacking, &config.lacking_if_sampled}) {
    for (const std::string& key : *keys)
      remarks.push_back(fmt::format("The generation setting \"{}\" is left out.", key));
  }
}

GgufMetadata gguf_text_side(const LanguageModel& model, Remarks& remarks) {
  GgufMetadata text;
  add_text_side(text, model, remarks);
  add_generation_config(text, model, remarks);
  return text;
}

void save_as_gguf(const LanguageModel& model, const fs::path& path, const SaveOptions& options, Remarks& remarks) {
  const Decoder& decoder = model.state().programs.decoder();
  const Snapshot snapshot = snapshot_of(decoder, {.asked = options, .floats = DType::F16}, remarks);
  GgufMetadata text = gguf_text_side(model, remarks);  // first, since it may be refused and the weights take long
  GgufFile file = gguf_of(snapshot, options, remarks);
  std::ranges::move(text, std::back_inserter(file.metadata));
  save_gguf(file, path);
}

/// One that came as an ONNX file keeps its nodes.
onnx::Model onnx_graph_of(const LanguageModel& model, const SaveOptions& options, Remarks& remarks) {
  const Decoder& decoder = model.state().programs.decoder();
  if (!decoder.network) {
    require(!options.dtype, "only a decoder in safetensors or GGUF can be given another type");
    return onnx::to_model(with_updates_merged(model.func(), remarks));
  }
  onnx::Model file = onnx_of(snapshot_of(decoder, {.asked = options}, remarks), options.dtype, remarks);
  if (const std::string outline = describe_outline(decoder.network->design); !outline.empty())
    onnx::set_properties(file, kOutlineProperty, {{"", outline}});
  return file;
}

void save_as_onnx(const LanguageModel& model, const fs::path& path, const SaveOptions& options, Remarks& remarks) {
  // Past its original context LongRope needs its cache filled again, which an ONNX graph cannot ask for.
  const int64_t context =
      std::min(model.context(), model.state().programs.decoder().rescales_past.value_or(model.context()));
  if (context < model.context())
    remarks.push_back(
        fmt::format("With this file cotan generates up to {} tokens, where its rotary scaling changes.", context));
  GgufMetadata text{{onnx::kCarriedContextKey, static_cast<uint32_t>(context)}};
  try {
    add_text_side(text, model, remarks);
  } catch (const Error& error) {
    remarks.push_back(fmt::format("The file has no tokenizer, so keep the model's own beside it: {}", error.what()));
  }
  add_generation_config(text, model, remarks);
  onnx::Model file = onnx_graph_of(model, options, remarks);
  onnx::carry(file, text);
  onnx::write_model(file, path);
}

/// Does all for a GGUF file but to convert and to write the weights.
void check_as_gguf(const LanguageModel& model, const SaveOptions& options, Remarks& remarks) {
  const Snapshot snapshot = snapshot_of(model.state().programs.decoder(), {.floats = DType::F16}, remarks);
  gguf_text_side(model, remarks);
  gguf_of(snapshot, {.dtype = options.dtype}, remarks);
}

/// Runs `action`, and says in its errors what could not be saved.
Remarks attempt(const LanguageModel& model, const fs::path& path, const SaveOptions& options,
                const std::function<void(Format, Remarks&)>& action) {
  constexpr const char* kNames[] = {"GGUF", "ONNX", "a folder"};
  check_request(path, model.state().text.origin, options);
  Remarks remarks;
  try {
    action(format_of(path), remarks);
  } catch (const Error& error) {
    fail(error.kind(), "\"{}\" cannot be saved as {}: {}", model.func().name(),
         kNames[static_cast<int>(format_of(path))], error.what());
  }
  return remarks;
}

}  // namespace
}  // namespace models

void check_saving_language_model(const LanguageModel& model, const std::filesystem::path& path,
                                 const SaveOptions& options) {
  using namespace models;
  attempt(model, path, options, [&](Format format, Remarks& remarks) {
    if (format == Format::Gguf) check_as_gguf(model, options, remarks);
    if (format == Format::Folder) folder_without_weights(model, remarks);
  });
}

std::vector<std::string> save_language_model(const LanguageModel& model, const std::filesystem::path& path,
                                             const SaveOptions& options) {
  using namespace models;
  return attempt(model, path, options, [&](Format format, Remarks& remarks) {
    switch (format) {
      case Format::Gguf: return save_as_gguf(model, path, options, remarks);
      case Format::Onnx: return save_as_onnx(model, path, options, remarks);
      case Format::Folder: return write_folder(folder_of(model, options, remarks), path, model.state().text.origin);
    }
  });
}

}  // namespace cotan
