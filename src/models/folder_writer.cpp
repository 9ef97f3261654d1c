// Gathers a folder's files, writes them beside their place, and moves them there in one step.
#include "models/folder_writer.h"

#include <set>

#include "formats/tensor_formats.h"
#include "models/settings.h"
#include "platform/replace_folder.h"

namespace cotan::models {
namespace {

namespace fs = std::filesystem;

constexpr const char* kConfigFile = "config.json";
constexpr uint64_t kLargestCompanion = 256 << 20;  // Gemma's tokenizer has 33 MB

/// The entry of the weights' metadata that lists the folder's other files, a line for each. They may be replaced.
constexpr const char* kWrittenFilesKey = "cotan.files";

// clang-format off
constexpr const char* kCompanions[] = {
    kConfigFile, "generation_config.json", "preprocessor_config.json", "processor_config.json",
    "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
    "vocab.txt", "vocab.json", "merges.txt", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model",
    "chat_template.jinja", "chat_template.json"};
// clang-format on

void copy_if_there(const fs::path& source, const std::string& name, FolderContents& contents) {
  const std::string path = source / name;
  const std::optional<FileStamp> stamp = stamp_of(path);
  if (!stamp) return;
  expect(stamp->size <= kLargestCompanion, "{}: its {} bytes are past the limit of {}", path, stamp->size,
         kLargestCompanion);
  contents.files[name] = text_of(read_file(path).bytes);
}

/// As PyTorch spells it.
std::string type_that_holds(const std::map<std::string, Tensor>& tensors) {
  std::set<DType> types;
  for (const auto& [name, tensor] : tensors)
    if (is_float(tensor.dtype())) types.insert(tensor.dtype());
  if (types == std::set{DType::F16}) return "float16";
  return types == std::set{DType::BF16} ? "bfloat16" : "float32";
}

/// With links resolved, and without the slash that a shell completes.
fs::path place_of(const fs::path& path) {
  const fs::path place = fs::weakly_canonical(fs::absolute(path));
  return place.has_filename() ? place : place.parent_path();
}

/// Empty unless cotan wrote these weights as part of a folder.
std::set<fs::path> files_written_with(const fs::path& weights) {
  if (!stamp_of(weights)) return {};
  const std::optional<std::string> lines = read_watched(weights, [](const FileContents& file) {
    const Outline outline = is_safetensors(file.bytes) ? outline_safetensors(file.bytes) : Outline();
    const auto found = outline.metadata.find(kWrittenFilesKey);
    return found == outline.metadata.end() ? std::nullopt : std::optional(found->second);
  });
  if (!lines) return {};
  std::set<fs::path> files{weights.filename()};
  for (size_t start = 0, end = 0; (end = lines->find('\n', start)) != std::string::npos; start = end + 1) {
    const fs::path file = lines->substr(start, end - start);
    files.insert({file, file.parent_path()});
  }
  return files;
}

void require_only_earlier_output(const fs::path& path, const fs::path& place, const std::string& weights_name) {
  if (!fs::exists(place)) return;
  expect(fs::is_directory(place), "{}: a folder would replace this file; choose another name, or remove it first",
         path.string());
  const std::set<fs::path> written = files_written_with(place / weights_name);
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(place)) {
    const fs::path name = entry.path().lexically_relative(place);
    expect(written.contains(name),
           "{}: the folder holds \"{}\", which is no part of {} that cotan saved there; choose another name, or remove "
           "the folder first",
           path.string(), name.string(), weights_name == kAdapterWeights ? "an adapter" : "a model");
  }
}

[[noreturn]] void fail_to_write(const fs::path& path, const fs::filesystem_error& error) {
  fail(ErrorKind::BadFile, "{}: cannot write: {}", path.string(), error.code().message());
}

}  // namespace

FolderContents model_folder(const fs::path& source, std::map<std::string, Tensor> tensors, const JsonEntries& config) {
  Settings::read(source / kConfigFile);  // within its limits
  FolderContents contents;
  for (const char* name : kCompanions) copy_if_there(source, name, contents);
  contents.files[kConfigFile] = json_object(config, contents.files[kConfigFile]);
  set_weights(contents, std::move(tensors));
  return contents;
}

void set_weights(FolderContents& contents, std::map<std::string, Tensor> tensors) {
  const std::string type = json_text(type_that_holds(tensors));
  const JsonEntries typed{{"torch_dtype", type}, {"dtype", type}};  // Transformers 4 reads the first, and 5 the second
  std::string& text = contents.files.at(kConfigFile);
  JsonEntries entries = typed;
  for (const char* part : {"text_config", "vision_config"})
    if (Settings::parse(text, kConfigFile).is_object(part)) entries[part] = json_object(typed, json_member(text, part));
  text = json_object(entries, text);
  contents.weights.tensors = std::move(tensors);
}

void add_sentence_modules(FolderContents& contents, const fs::path& source) {
  if (!stamp_of(source / "modules.json")) return;
  for (const char* name : {"modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"})
    copy_if_there(source, name, contents);
  for (const Settings& module : Settings::read(source / "modules.json").objects("items")) {
    const std::string name = module.text("path"), prefix = name + ".";
    if (name.empty()) continue;
    if (name.find_first_of(std::string_view("/\\\n\0", 4)) != std::string::npos || name.starts_with('.'))
      module.fail("path", "must name a folder in the model's");
    copy_if_there(source, name + "/" + kConfigFile, contents);
    TensorFile own{.metadata = {{"format", "pt"}}};
    std::erase_if(contents.weights.tensors, [&](const auto& entry) {
      return entry.first.starts_with(prefix) &&
             own.tensors.emplace(entry.first.substr(prefix.size()), entry.second).second;
    });
    if (!own.tensors.empty()) contents.files[name + "/" + kModelWeights] = text_of(to_safetensors(own));
  }
}

bool names_a_file(const fs::path& path) {
  constexpr std::string_view kExtensions[] = {".bin",       ".csv",         ".gguf",   ".json", ".jsonl",
                                              ".mlpackage", ".npy",         ".npz",    ".onnx", ".pt",
                                              ".pth",       ".safetensors", ".tflite", ".tsv",  ".txt"};
  return std::ranges::count(kExtensions, path.extension().native()) > 0;
}

void check_folder(const fs::path& path, const fs::path& base, const std::string& weights_name,
                  uint64_t least_bytes) try {
  require(!path.empty() && !names_a_file(path), "{}: a model is saved as .gguf, as .onnx or as a folder",
          path.string());
  const fs::path place = place_of(path);
  std::error_code unless_both_exist;
  expect(!fs::equivalent(place, base, unless_both_exist), "{}: it is the base model's folder; choose another name",
         path.string());
  require_only_earlier_output(path, place, weights_name);
  clear_partial_files(place);
  const ScratchFolder scratch(place.parent_path());
  try {
    FileWriter(scratch / weights_name).require_room(least_bytes);
  } catch (const Error&) {
    fail(ErrorKind::BadFile, "{}: cannot write: there is no room for {} bytes", path.string(), least_bytes);
  }
} catch (const fs::filesystem_error& error) {
  fail_to_write(path, error);
}

void write_folder(FolderContents contents, const fs::path& path, const fs::path& base) try {
  uint64_t bytes = 0;
  for (const auto& [name, tensor] : contents.weights.tensors) bytes += tensor.byte_count();
  check_folder(path, base, contents.weights_name, bytes);

  const fs::path place = place_of(path);
  const ScratchFolder scratch(place.parent_path());
  const fs::path fresh = scratch / "folder";
  fs::create_directory(fresh);
  contents.weights.metadata["format"] = "pt";  // which Transformers insists on
  std::string& listed = contents.weights.metadata[kWrittenFilesKey];
  for (const auto& [name, text] : contents.files) {
    fs::create_directories((fresh / name).parent_path());
    write_file(fresh / name, bytes_of(text));
    listed += name + "\n";
  }
  save_tensors(contents.weights, fresh / contents.weights_name);
  require_only_earlier_output(path, place, contents.weights_name);  // again, since the weights took a while
  replace_folder(fresh, place);
} catch (const fs::filesystem_error& error) {
  fail_to_write(path, error);
}

}  // namespace cotan::models
