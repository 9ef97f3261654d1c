// Saves a language model as GGUF or ONNX, with what it needs for text.
#include "cotan/conversion.h"

#include "cotan/onnx.h"
#include "cotan/output_files.h"
#include "formats/onnx/carried_metadata.h"
#include "formats/onnx/writer.h"
#include "ir/fail.h"
#include "ir/format.h"
#include "models/gguf/end_tokens.h"
#include "models/gguf/saving.h"
#include "models/language_model_state.h"
#include "models/model_files.h"
#include "models/onnx_decoder.h"
#include "models/onnx_export.h"
#include "text/gguf_tokenizer.h"

namespace cotan {
namespace models {
namespace {

namespace fs = std::filesystem;
using Remarks = std::vector<std::string>;

/// Whether it is to be GGUF. Throws for a request that cannot succeed.
bool check_request(const fs::path& path, const SaveOptions& options) {
  const bool is_gguf = path.extension() == ".gguf";
  require(is_gguf || path.extension() == ".onnx", "{}: a model is saved as .gguf or .onnx", path.string());
  const DType dtype = options.dtype.value_or(DType::F16);
  require(is_float(dtype) && dtype != DType::F64, "a model is saved in f16, bf16 or f32, not in {}", dtype);
  require(is_gguf || options.quantize.empty(),
          "an ONNX file is saved with floats, and then quantized by quantize_onnx");
  check_output(is_gguf ? gguf_parts(path)[0] : path, {is_gguf ? FileKind::GgufModel : FileKind::Model});
  return is_gguf;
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

void save_as_gguf(const LanguageModel& model, const Snapshot& snapshot, const fs::path& path,
                  const SaveOptions& options, Remarks& remarks) {
  GgufMetadata text;  // first, since it may be refused and the weights take long
  add_text_side(text, model, remarks);
  add_generation_config(text, model, remarks);
  GgufFile file = gguf_of(snapshot, options, remarks);
  std::ranges::move(text, std::back_inserter(file.metadata));
  save_gguf(file, path);
}

void save_as_onnx(const LanguageModel& model, const Snapshot& snapshot, const fs::path& path,
                  const SaveOptions& options, Remarks& remarks) {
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
  onnx::Model file = onnx_of(snapshot, options.dtype, remarks);
  onnx::carry(file, text);
  onnx::write_model(file, path);
}

/// Whether the decoder's builder makes it.
bool has_design(const fs::path& model) {
  const ModelKind kind = kind_of_model(model);
  if (kind != ModelKind::Folder) return kind == ModelKind::Gguf;
  return std::ranges::count(decoder_families(), read_config(model).text("model_type")) > 0;
}

}  // namespace
}  // namespace models

void check_saving_language_model(const LanguageModel& /*model*/, const std::filesystem::path& path,
                                 const SaveOptions& options) {
  models::check_request(path, options);
}

std::vector<std::string> save_language_model(const LanguageModel& model, const std::filesystem::path& path,
                                             const SaveOptions& options) {
  const bool is_gguf = models::check_request(path, options);
  models::Remarks remarks;
  try {
    const models::Snapshot snapshot = models::snapshot_of(model.state().programs.decoder(), model.func());
    (is_gguf ? models::save_as_gguf : models::save_as_onnx)(model, snapshot, path, options, remarks);
  } catch (const Error& error) {
    fail(error.kind(), "\"{}\" cannot be saved as {}: {}", model.func().name(), is_gguf ? "GGUF" : "ONNX",
         error.what());
  }
  return remarks;
}

std::vector<std::string> convert_model(const std::filesystem::path& model, const std::filesystem::path& output,
                                       const SaveOptions& options, const std::vector<std::string>& ignored_settings,
                                       const std::filesystem::path& adapter) {
  const bool is_onnx_folder = models::kind_of_model(model) == models::ModelKind::OnnxFolder;
  for (const std::filesystem::path& read : gguf_parts(is_onnx_folder ? models::find_onnx_model(model) : model)) {
    for (const std::filesystem::path& written : gguf_parts(output)) {
      std::error_code unless_both_exist;
      require(!equivalent(read, written, unless_both_exist), "cannot convert {} over itself; name another file",
              read.string());
    }
  }
  const bool is_gguf = models::check_request(output, options);
  const ModelOptions mapped{.map_files = true, .ignored_settings = ignored_settings, .adapter = adapter};
  if (models::has_design(model)) return save_language_model(load_language_model(model, mapped), output, options);

  const Func other = load_model(model, mapped);
  if (is_gguf)
    fail(ErrorKind::Unsupported, "{}: only a decoder in safetensors or GGUF can be written as a GGUF model",
         model.string());
  require(!options.dtype, "{}: only a decoder in safetensors or GGUF can be given another type", model.string());
  save_onnx(other, output);
  return {};
}

}  // namespace cotan
