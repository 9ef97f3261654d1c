// Looks at a path, and says what kind of model is there, or what is there instead.
#include "models/model_files.h"

#include <fstream>

#include "formats/file.h"
#include "ir/fail.h"

namespace cotan::models {
namespace {

namespace fs = std::filesystem;

constexpr const char* kConfigFile = "config.json";

/// A pipe can be read only once, so it is left alone.
bool starts_as_gguf(const fs::path& file) {
  std::string start(4, '\0');
  return stamp_of(file) && std::ifstream(file, std::ios::binary).read(start.data(), 4) && start == "GGUF";
}

/// The first by name, or an empty path.
fs::path file_with_extension(const fs::path& folder, std::string_view extension) {
  fs::path first;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; entry != end; entry.increment(error)) {
    if (entry->path().extension() == extension && (first.empty() || entry->path() < first)) first = entry->path();
  }
  return first;
}

/// A copy of a snapshot in Hugging Face's cache has only such links. One that passed for a missing file could change
/// the results without a word.
void refuse_broken_links(const fs::path& folder) {
  for (const char* name : {kConfigFile, "generation_config.json", "genai_config.json", "modules.json",
                           "model.safetensors", "model.safetensors.index.json"}) {
    std::error_code error;
    const fs::path file = folder / name, target = read_symlink(file, error);
    if (error || exists(file, error)) continue;
    fail(ErrorKind::BadFile, "{}: it is a link to {}, which is not there; `cp -rL` copies what links lead to",
         file.string(), target.string());
  }
}

ModelKind kind_of_folder(const fs::path& folder) {
  refuse_broken_links(folder);
  const auto has = [&](const char* name) { return stamp_of(folder / name).has_value(); };
  const bool has_adapter = has("adapter_model.safetensors") || has("adapter_model.bin");
  if (has("adapter_config.json") && (has_adapter || !has(kConfigFile))) {
    fail(ErrorKind::Unsupported,
         "{}: it holds an adapter, which is no model by itself; name its base model, and this as its adapter "
         "(--adapter)",
         folder.string());
  }
  if (has("genai_config.json")) return ModelKind::OnnxFolder;
  if (has(kConfigFile) && (has("model.safetensors") || has("model.safetensors.index.json"))) return ModelKind::Folder;
  if (!file_with_extension(folder, ".onnx").empty() || !file_with_extension(folder / "onnx", ".onnx").empty())
    return ModelKind::OnnxFolder;
  if (const fs::path file = file_with_extension(folder, ".gguf"); !file.empty())
    fail(ErrorKind::BadFile, "{}: it is a folder of GGUF files; name one, such as {}", folder.string(), file.string());
  if (!has(kConfigFile)) fail(ErrorKind::BadFile, "{}: it is a folder with no {}", folder.string(), kConfigFile);
  return ModelKind::Folder;  // whose reader says what the weights lack
}

}  // namespace

ModelKind kind_of_model(const fs::path& path) {
  std::error_code error;
  if (fs::is_directory(path, error)) return kind_of_folder(path);
  if (path.native().starts_with("hf:") && !exists(path, error)) {
    fail(ErrorKind::Unsupported,
         "{}: the command and the Python package download such names, but the C++ library takes only paths",
         path.string());
  }
  if (starts_as_gguf(path)) return ModelKind::Gguf;
  const bool is_part = path.extension() == ".safetensors" || path.extension() == ".json";
  if (is_part && stamp_of(path) && stamp_of(path.parent_path() / kConfigFile))
    fail(ErrorKind::BadFile, "{}: it is only a part of a model; name its folder", path.string());
  return ModelKind::Onnx;
}

Settings read_config(const fs::path& folder) {
  constexpr const char* kAdvice = "take the model's unquantized weights, or a GGUF file of it";
  Settings config = Settings::read(folder / kConfigFile);
  if (config.is_object("quantization_config") && config.object("quantization_config").has("quant_method"))
    config.object("quantization_config").refuse("quant_method", kAdvice);
  for (const char* key : {"quantization_config", "quantization"}) {
    if (config.has(key)) config.refuse(key, kAdvice);
  }
  return config;
}

}  // namespace cotan::models
