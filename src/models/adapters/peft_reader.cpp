// Reads PEFT's folder: adapter_config.json, and adapter_model.safetensors with
//
//   base_model.model.MODULE.lora_A.weight, .lora_B.weight    an update
//   base_model.model.MODULE.base_layer.bias                  a trained tensor of an adapted module
//   base_model.model.NAME                                    any other trained tensor
#include <cmath>

#include "formats/tensor_formats.h"
#include "models/adapters/adapter_file.h"
#include "text/json.h"
#include "text/pattern.h"

namespace cotan::models {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMostPatterns = kMostUpdates;
constexpr size_t kMostExpressions = 64;  // of those. Each may backtrack for a while.

/// Kinds of LoRA that compute something else, with what they are.
constexpr std::pair<const char*, const char*> kVariants[] = {
    {"use_dora", "DoRA"},
    {"lora_bias", "a bias in the update"},
    {"use_qalora", "QA-LoRA"},
    {"alora_invocation_tokens", "an adapter that starts at certain tokens"},
    {"layer_replication", "repeated layers"},
    {"target_parameters", "updates of bare parameters"},
    {"trainable_token_indices", "updates of embeddings"},
};
/// The other ways to start change the base model's weights, which the folder does not hold.
constexpr std::string_view kPlainStarts[] = {"gaussian", "eva", "orthogonal"};

bool is_off(const text::Json& value) {
  using Kind = text::Json::Kind;
  if (value.kind() == Kind::Object) return value.members().size() == 0;
  if (value.kind() == Kind::Array) return value.items().size() == 0;
  return value.is_null() || (value.kind() == Kind::Boolean && !value.boolean());
}

void refuse_variants(const Settings& config, const text::Json& root) {
  config.only("peft_type", R"("LORA")");
  for (const auto& [key, what] : kVariants)
    if (!is_off(root[key])) config.refuse(key, fmt::format("it lacks {}", what));
  const text::Json& start = root["init_lora_weights"];
  if (start.is_string() && std::ranges::count(kPlainStarts, start.string()) == 0)
    config.refuse("init_lora_weights", "that changes the base model too; have PEFT convert it to a plain LoRA");
  for (const text::Json& setting : root.members())
    if (is_off(setting)) config.ignore({setting.key()});
  // The tensors show what is adapted and trained, and the rest is for training.
  config.ignore({"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out", "bias",
                 "ensure_weight_tying", "base_model_name_or_path", "revision", "auto_mapping", "peft_version",
                 "inference_mode", "init_lora_weights", "lora_dropout", "eva_config", "runtime_config", "megatron_core",
                 "qalora_group_size"});
}

/// `rank_pattern` or `alpha_pattern`: regular expressions for the ends of modules' names. The first that matches
/// counts.
class Patterns {
 public:
  Patterns(const Settings& config, const text::Json& root, const char* key) {
    const Settings values = config.object(key);
    if (root[key].members().size() > kMostPatterns) config.refuse(key, fmt::format("the limit is {}", kMostPatterns));
    size_t expressions = 0;
    for (const text::Json& entry : root[key].members()) {
      const std::string pattern(entry.key());
      Entry& added = entries_.emplace_back(Entry{pattern, values.positive(pattern)});
      if (pattern.find_first_of(R"(\^$*+?|()[]{})") == std::string::npos) continue;
      if (++expressions > kMostExpressions)
        config.refuse(key, fmt::format("the limit is {} regular expressions", kMostExpressions));
      added.expression = std::make_unique<Expression>(fmt::format(R"(^(?:.*\.)?(?:{})$)", pattern));
    }
  }

  double value_for(const std::string& module, double fallback) const {
    const auto found = std::ranges::find_if(entries_, [&](const Entry& entry) { return entry.matches(module); });
    return found == entries_.end() ? fallback : found->value;
  }

 private:
  struct Expression {
    explicit Expression(const std::string& source) : pattern(text::Pattern::regex(source)) {}
    text::Pattern pattern;
    text::Search search{pattern};
  };
  struct Entry {
    std::string name;
    double value;
    std::unique_ptr<Expression> expression;  ///< Null for a plain name.

    bool matches(const std::string& module) const {
      if (expression) return !expression->search.find_all(module).empty();
      return module.ends_with(name) && (module == name || module[module.size() - name.size() - 1] == '.');
    }
  };
  std::vector<Entry> entries_;
};

void add_tensor(AdapterFile& adapter, std::string name, const Tensor& tensor) {
  constexpr std::string_view kA = ".lora_A.weight", kB = ".lora_B.weight", kAdapted = ".base_layer.";
  if (name.starts_with(kPeftPrefix)) name.erase(0, kPeftPrefix.size());
  if (name.ends_with(kA) || name.ends_with(kB)) {
    const auto factor = name.ends_with(kA) ? &LoraAdapter::Update::a : &LoraAdapter::Update::b;
    return adapter.add_factor(name.substr(0, name.size() - kA.size()), factor, tensor);
  }
  if (name.find(".lora_") != std::string::npos) {
    const bool is_embedding = name.find(".lora_embedding_") != std::string::npos;
    fail(ErrorKind::Unsupported, "cotan lacks {}, such as \"{}\"",
         is_embedding ? "updates of embeddings" : "tensors of other kinds of LoRA", name);
  }
  if (const size_t at = name.find(kAdapted); at != std::string::npos) name.replace(at, kAdapted.size(), ".");
  expect(is_float(tensor.dtype()), "the tensor \"{}\" should hold floats, but is {}", name, tensor.type());
  expect(adapter.trained.emplace(name, tensor).second, "it has the tensor \"{}\" twice", name);
}

void read_tensors(const fs::path& folder, AdapterFile& adapter) {
  const fs::path path = folder / kAdapterWeights;
  if (!stamp_of(path) && stamp_of(folder / "adapter_model.bin")) {
    fail(ErrorKind::Unsupported,
         "{}: its weights are a pickle, which is code, and cotan runs none; load it in PEFT and call save_pretrained",
         folder.string());
  }
  expect(stamp_of(path).has_value(), "{}: it has no {}", folder.string(), kAdapterWeights);
  const TensorFile file = load_tensors(path);
  try {
    for (const auto& [name, tensor] : file.tensors) add_tensor(adapter, name, tensor);
    adapter.check_pairs();
  } catch (const Error& error) {
    blame(path.string(), error);
  }
  if (file.metadata.contains(kBaseSamplesKey)) adapter.base_samples = file.metadata.at(kBaseSamplesKey);
}

/// Puts into each A whatever makes its scale other than alpha / rank.
void settle_scales(const Settings& config, const text::Json& root, AdapterFile& adapter) {
  constexpr int64_t kUsual = 8;
  const double usual_rank = config.size("r", kUsual);
  adapter.alpha = config.positive("lora_alpha", kUsual);
  const bool divides_by_root = config.flag("use_rslora", false);
  const Patterns ranks(config, root, "rank_pattern"), alphas(config, root, "alpha_pattern");
  for (auto& [module, update] : adapter.updates) {
    const double rank = ranks.value_for(module, usual_rank);
    if (rank != update.a.shape()[0])
      config.fail("r", fmt::format("gives \"{}\" the rank {}, but it has {}", module, rank, update.a.shape()[0]));
    const double factor =
        alphas.value_for(module, adapter.alpha) / adapter.alpha * (divides_by_root ? std::sqrt(rank) : 1);
    if (factor != 1) update.a = scaled(update.a, factor);
  }
}

}  // namespace

AdapterFile read_peft(const fs::path& folder, std::span<const std::string> ignored_settings) {
  const fs::path path = folder / kAdapterConfig;
  expect(stamp_of(path).has_value(), "{}: it is no adapter, for it has no {}", folder.string(), kAdapterConfig);
  const Settings config = Settings::read(path);
  const text::JsonDocument in_order(text_of(read_file(path).bytes));
  if (in_order.root().kind() != text::Json::Kind::Object)
    fail(ErrorKind::BadFile, "{}: it is no object", path.string());
  refuse_variants(config, in_order.root());

  AdapterFile adapter;
  adapter.origin = folder;
  adapter.task = config.text("task_type", "");
  for (const std::string& module : config.texts("modules_to_save")) adapter.copied_modules.insert(module);
  read_tensors(folder, adapter);
  settle_scales(config, in_order.root(), adapter);
  config.require_all_known(ignored_settings);
  return adapter;
}

}  // namespace cotan::models
