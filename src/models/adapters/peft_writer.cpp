// Writes PEFT's folder, as peft_reader.cpp draws it.
#include "ir/fail.h"
#include "models/adapters/adapter_file.h"

namespace cotan::models {
namespace {

namespace fs = std::filesystem;

bool is_picked_by(const std::string& module, const std::string& target) {
  return module == target || module.ends_with("." + target);
}

/// The shortest ends of the adapted modules' names that pick no other module.
std::set<std::string> target_modules(const AdapterFile& adapter, const AdapterBase& base) {
  std::vector<std::string> others{"pooler.dense"};  // Transformers builds it, even where nothing reads it
  for (const auto& [key, site] : base.sites)
    if (!adapter.updates.contains(site.module)) others.push_back(site.module);
  const bool has_unknown_others = base.design && base.design->family == "gemma3";  // the tower for pictures
  std::set<std::string> targets;
  for (const auto& [module, update] : adapter.updates) {
    size_t dot = has_unknown_others ? std::string::npos : module.rfind('.');
    const auto picks = [&, &name = module](const std::string& other) {
      return is_picked_by(other, name.substr(dot + 1));
    };
    while (dot != std::string::npos && dot > 0 && std::ranges::any_of(others, picks)) dot = module.rfind('.', dot - 1);
    targets.insert(module.substr(dot + 1));
  }
  return targets;
}

std::string json_texts(const std::set<std::string>& texts) {
  std::vector<std::string> values;
  for (const std::string& text : texts) values.push_back(json_text(text));
  return json_list(values);
}

/// The rank that most updates have, and the others'.
std::pair<int64_t, JsonEntries> ranks_of(const AdapterFile& adapter) {
  std::map<int64_t, int64_t> counts;
  for (const auto& [module, update] : adapter.updates) ++counts[update.a.shape()[0]];
  const int64_t usual = std::ranges::max_element(counts, {}, [](const auto& count) { return count.second; })->first;
  JsonEntries others;
  for (const auto& [module, update] : adapter.updates)
    if (update.a.shape()[0] != usual) others[module] = std::to_string(update.a.shape()[0]);
  return {usual, others};
}

/// What Transformers would load: the name on the hub for a folder in its cache, or else any folder's path.
std::string base_name(const fs::path& path) {
  constexpr std::string_view kCached = "models--";
  if (!stamp_of(path / "config.json")) return "null";
  std::string repository = path.parent_path().parent_path().filename();
  const size_t dashes = repository.find("--", kCached.size());
  if (!repository.starts_with(kCached) || dashes == std::string::npos || path.parent_path().filename() != "snapshots")
    return json_text(path.string());
  return json_text(repository.replace(dashes, 2, "/").substr(kCached.size()));
}

}  // namespace

FolderContents to_peft(const AdapterFile& adapter, const AdapterBase& base, const fs::path& base_path) {
  FolderContents contents{.weights_name = kAdapterWeights,
                          .weights = {.metadata = {{kBaseSamplesKey, adapter.base_samples}}}};
  const auto add = [&](const std::string& name, const Tensor& tensor) {
    contents.weights.tensors[std::string(kPeftPrefix) + name] = tensor;
  };
  for (const auto& [module, update] : adapter.updates) {
    add(module + ".lora_A.weight", update.a);
    add(module + ".lora_B.weight", update.b);
  }
  for (const auto& [name, tensor] : adapter.trained) {
    const std::string module = name.substr(0, name.rfind('.'));
    add(adapter.updates.contains(module) ? module + ".base_layer" + name.substr(module.size()) : name, tensor);
  }
  const auto [rank, other_ranks] = ranks_of(adapter);
  contents.files[kAdapterConfig] =
      json_object({{"peft_type", json_text("LORA")},
                   {"task_type", adapter.task.empty() ? "null" : json_text(adapter.task)},
                   {"base_model_name_or_path", base_name(base_path)},
                   {"inference_mode", "true"},
                   {"r", std::to_string(rank)},
                   {"rank_pattern", json_object(other_ranks)},
                   {"lora_alpha", fmt::format("{}", adapter.alpha)},
                   {"lora_dropout", "0.0"},
                   {"bias", json_text("none")},
                   {"fan_in_fan_out", base.design && base.design->family == "gpt2" ? "true" : "false"},
                   {"target_modules", json_texts(target_modules(adapter, base))},
                   {"modules_to_save", adapter.copied_modules.empty() ? "null" : json_texts(adapter.copied_modules)}});
  return contents;
}

}  // namespace cotan::models
