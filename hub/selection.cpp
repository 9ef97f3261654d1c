// A folder's weights are safetensors if it has those, and otherwise its one GGUF or ONNX model.
#include "selection.h"

#include <cotan/gguf.h>
#include <cotan/model_family.h>
#include <cotan/output_files.h>
#include <fmt/ranges.h>

#include "cache.h"

namespace cotan::hub {
namespace {

using Names = std::initializer_list<const char*>;

std::string offer(std::vector<std::string> models) {
  constexpr size_t kMostNamed = 30;
  if (models.size() > kMostNamed) {
    models.resize(kMostNamed);
    models.emplace_back("...");
  }
  return models.empty() ? "" : fmt::format("; name one as hf:OWNER/NAME/FILE: {}", fmt::join(models, ", "));
}

class Selection {
 public:
  Selection(const Listing& listing, Wanted wanted, const Get& get) : listing_(listing), wanted_(wanted), get_(get) {}

  fs::path of_file(const fs::path& file) {
    if (file.extension() == ".gguf") {
      for (const fs::path& part : gguf_parts(file)) need(part);
    } else if (file.extension() == ".onnx") {
      for (fs::path folder = file; !folder.empty();) add_descriptions(folder = folder.parent_path());
      if (wanted_ == Wanted::Model) add_onnx(file);
      if (wanted_ == Wanted::Tokenizer) return folder_with_tokenizer(file);
    } else {
      if (file.filename() == "tokenizer.json") add_descriptions(file.parent_path());
      need(file);
    }
    return file;
  }

  fs::path of_folder(const fs::path& folder) {
    if (wanted_ == Wanted::Adapter) return of_adapter(folder);
    const bool has_shards = has(folder / "model.safetensors.index.json");
    const bool has_safetensors = has_shards || has(folder / "model.safetensors");
    const bool suffices = wanted_ == Wanted::Tokenizer ? has_tokenizer(folder) : has_safetensors;
    if (!suffices) return of_file(only_model(folder));
    if (wanted_ == Wanted::Model) check_family(folder);
    add_descriptions(folder);
    if (wanted_ == Wanted::Tokenizer) return folder;
    add_modules(folder);
    if (add(folder / "model.safetensors")) return folder;
    const fs::path index = need(folder / "model.safetensors.index.json");
    for (const std::string& shard : read_shard_names(read_text(index).value_or(""))) need(folder / shard);
    return folder;
  }

 private:
  bool has(const fs::path& path) const { return listing_.contains(path.generic_string()); }

  fs::path of_adapter(const fs::path& folder) {
    if (!has(folder / "adapter_config.json")) {
      const std::vector<std::string> files = models_in(folder);
      if (files.size() != 1) refuse("the repository has no adapter_config.json{}", offer(files));
      return of_file(files[0]);
    }
    if (!has(folder / "adapter_model.safetensors") && has(folder / "adapter_model.bin"))
      refuse("its weights are a pickle, which is code, and cotan runs none");
    need(folder / "adapter_config.json");
    add_preprocessing(folder);
    need(folder / "adapter_model.safetensors");
    return folder;
  }

  fs::path need(const fs::path& path) {
    if (!has(path)) refuse("the repository lacks {}, which the model needs", path.generic_string());
    return get_(path.generic_string());
  }

  std::optional<fs::path> add(const fs::path& path) { return has(path) ? std::optional(need(path)) : std::nullopt; }

  void add_each(const fs::path& folder, Names names) {
    for (const char* name : names) add(folder / name);
  }

  bool has_tokenizer(const fs::path& folder) const {
    return has(folder / "tokenizer.json") || has(folder / "vocab.txt") || has(folder / "vocab.json");
  }

  fs::path folder_with_tokenizer(fs::path path) const {
    while (!path.empty() && !has_tokenizer(path)) path = path.parent_path();
    return path;
  }

  /// Before gigabytes are downloaded in vain. A broken configuration is for whoever opens the model to report.
  void check_family(const fs::path& folder) {
    const std::optional<fs::path> config = add(folder / "config.json");
    if (!config) return;
    try {
      model_family(config->parent_path());
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::Unsupported) return;
      std::string_view cause = error.what();
      if (cause.starts_with(config->native())) cause.remove_prefix(config->parent_path().native().size() + 1);
      const std::string others = offer(models_in(folder));
      throw Error(error.kind(),
                  fmt::format("{}{}{}", cause, others.empty() ? "" : ". The repository has other forms", others));
    }
  }

  void add_preprocessing(const fs::path& folder) {
    add_each(folder, {"cotan_inputs.json", "cotan_labels.json", "preprocessor_config.json"});
  }

  void add_descriptions(const fs::path& folder) {
    add_preprocessing(folder);
    add_each(folder, {"config.json", "generation_config.json", "genai_config.json", "tokenizer_config.json",
                      "special_tokens_map.json", "chat_template.jinja", "chat_template.json"});
    if (!add(folder / "tokenizer.json"))
      add_each(folder, {"vocab.txt", "vocab.json", "merges.txt", "added_tokens.json"});
  }

  void add_modules(const fs::path& folder) {
    const std::optional<fs::path> modules = add(folder / "modules.json");
    if (!modules) return;
    add_each(folder, {"sentence_bert_config.json", "config_sentence_transformers.json"});
    for (const std::string& module : read_module_folders(read_text(*modules).value_or(""))) {
      add_each(folder / module, {"config.json", "model.safetensors"});
    }
  }

  void add_onnx(const fs::path& file) {
    const fs::path local = need(file), folder = canonical(local.parent_path());
    for (const fs::path& data : external_data_of(folder / local.filename())) {
      need((file.parent_path() / data.lexically_relative(folder)).lexically_normal());
    }
  }

  /// GGUF and ONNX files, with a split one as its first part.
  std::vector<std::string> models_in(const fs::path& folder) const {
    const std::string prefix = (folder / "").generic_string();
    std::vector<std::string> models;
    for (const auto& [path, file] : listing_) {
      const bool is_model = path.ends_with(".onnx") || (path.ends_with(".gguf") && gguf_parts(path).front() == path);
      if (is_model && path.starts_with(prefix)) models.push_back(path);
    }
    return models;
  }

  fs::path only_model(const fs::path& folder) const {
    for (const char* usual : {"model.onnx", "onnx/model.onnx"}) {
      if (has(folder / usual)) return folder / usual;
    }
    const std::vector<std::string> models = models_in(folder);
    if (models.size() == 1) return models[0];
    if (!models.empty()) refuse("there are several models{}", offer(models));
    if (has(folder / "pytorch_model.bin")) refuse("its weights are a pickle, which is code, and cotan runs none");
    if (!folder.empty()) refuse("the repository has no model {}{}", folder.generic_string(), offer(models_in({})));
    refuse("the repository has no model.safetensors, and no GGUF or ONNX file");
  }

  const Listing& listing_;
  Wanted wanted_;
  const Get& get_;
};

}  // namespace

std::string get_needed(const Listing& listing, const std::string& file, Wanted wanted, const Get& get) {
  Selection selection(listing, wanted, get);
  return (listing.contains(file) ? selection.of_file(file) : selection.of_folder(file)).generic_string();
}

}  // namespace cotan::hub
