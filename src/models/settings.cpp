// Reads settings from JSON, and finds those that nobody read.
#include "models/settings.h"

#include <cfloat>
#include <cmath>
#include <nlohmann/json.hpp>
#include <set>

#include "formats/file.h"
#include "ir/fail.h"

namespace cotan::models {
namespace {

using nlohmann::json;

constexpr uint64_t kLargestFile = 32 << 20;  // the index of a model with 100,000 tensors has 10 MB
constexpr int kDeepest = 32;                 // printing and comparing recurse
constexpr size_t kLongestQuote = 60, kMostNamed = 12;

// clang-format off
/// These cannot change what a model computes.
constexpr std::string_view kHarmlessKeys[] = {
    // Where it came from, and how a framework should run it.
    "architectures", "attn_implementation", "auto_map", "base_model_pp_plan", "base_model_tp_plan",
    "cache_implementation", "chunk_size_feed_forward", "custom_pipelines", "dtype", "flash_attn",
    "gradient_checkpointing", "initializer_range", "keys_to_ignore_at_inference", "license", "model_name", "model_type",
    "name_or_path", "pretraining_tp", "processor_class", "tf_legacy_loss", "tokenizer_class", "torch_dtype",
    "torchscript", "transformers.js_config", "transformers_version", "unsloth_fixed", "unsloth_version", "use_bfloat16",
    "use_cache", "use_flash_attention", "use_flash_attention_2", "use_flash_attn",
    // What it returns, and what it was trained for.
    "finetuning_task", "id2label", "label2id", "loss_type", "num_labels", "output_attentions", "output_hidden_states",
    "output_past", "problem_type", "return_dict", "task_specific_params",
    // Defaults for generating, from before they had a file of their own.
    "bad_words_ids", "begin_suppress_tokens", "diversity_penalty", "do_sample", "early_stopping",
    "encoder_no_repeat_ngram_size", "eos_token_ids", "exponential_decay_length_penalty", "length_penalty", "max_length",
    "max_new_tokens", "min_length", "no_repeat_ngram_size", "num_beam_groups", "num_beams", "num_return_sequences",
    "output_scores", "prefix", "remove_invalid_values", "repetition_penalty", "return_dict_in_generate",
    "suppress_tokens", "temperature", "top_k", "top_p", "typical_p"};
/// Nor can these while they are false or empty. Some tools write them for every model.
constexpr std::string_view kHarmlessWhenOff[] = {
    "add_cross_attention", "attention_bias", "is_decoder", "is_encoder_decoder", "lm_head_bias", "mlp_bias",
    "pruned_heads", "tie_encoder_decoder"};
// clang-format on

bool is_harmless(std::string_view key, const json& value) {
  if (std::ranges::count(kHarmlessWhenOff, key) > 0) return value == false || value.empty();
  return value.is_null() || key.starts_with('_') || key.ends_with("_token_id") ||
         std::ranges::count(kHarmlessKeys, key) > 0;
}

bool is_shallow(const json& value, int depth = 0) {
  if (!value.is_structured()) return true;
  return depth < kDeepest &&
         std::all_of(value.begin(), value.end(), [&](const json& item) { return is_shallow(item, depth + 1); });
}

std::string quote(const json& value) {
  const std::string text = value.dump(-1, ' ', /*ensure_ascii=*/true);
  return text.size() > kLongestQuote ? text.substr(0, kLongestQuote) + "..." : text;
}

bool is_real(const json& value) { return value.is_number() && std::abs(value.get<double>()) <= FLT_MAX; }
bool is_whole(const json& value) {
  constexpr double kLargestExact = 0x1p53;
  return value.is_number() && std::abs(value.get<double>()) < kLargestExact &&
         value.get<double>() == std::floor(value.get<double>());
}

/// What a value must be.
struct Rule {
  const char* name;
  bool (*admits)(const json&);
};
constexpr Rule kFlag{"true or false", [](const json& value) { return value.is_boolean(); }};
constexpr Rule kInteger{"a whole number", is_whole};
constexpr Rule kSize{"a whole number from 1 to 2^30", [](const json& value) {
                       return is_whole(value) && value.get<int64_t>() >= 1 && value.get<int64_t>() <= kLargestSize;
                     }};
constexpr Rule kReal{"a number", is_real};
constexpr Rule kPositive{"a number above 0",
                         [](const json& value) { return is_real(value) && value.get<float>() > 0; }};
constexpr Rule kRate{"a number from 0 to below 1", [](const json& value) {
                       return is_real(value) && value.get<double>() >= 0 && value.get<double>() < 1;
                     }};
constexpr Rule kText{"a text", [](const json& value) { return value.is_string(); }};
constexpr Rule kObject{"an object", [](const json& value) { return value.is_object(); }};

struct Document {
  std::string origin;
  json root;
  json nothing = json::object();
  std::set<const json*> read;    ///< With all that they hold.
  std::set<const json*> opened;  ///< Objects and lists of objects, whose keys are read one by one.
};

}  // namespace

/// An object in a document.
struct Settings::Place {
  std::shared_ptr<Document> document;
  const json* object;
  std::string path;  ///< What comes before its keys in messages.

  const json* find(std::string_view key) const {
    const auto found = object->find(std::string(key));
    return found == object->end() || found->is_null() ? nullptr : &*found;
  }

  [[noreturn]] void fail(std::string_view key, std::string_view cause, ErrorKind kind = ErrorKind::BadFile) const {
    cotan::fail(kind, "{}: \"{}{}\" {}", document->origin, path, key, cause);
  }

  void check(std::string_view key, const json& value, const Rule& rule) const {
    if (!rule.admits(value)) fail(key, fmt::format("must be {}, but is {}", rule.name, quote(value)));
  }

  template <class T>
  T get(std::string_view key, const Rule& rule, std::optional<T> fallback) const {
    const json* value = find(key);
    if (!value && !fallback) fail(key, "is missing");
    if (!value) return std::move(*fallback);
    check(key, *value, rule);
    document->read.insert(value);
    return value->get<T>();
  }

  /// Adds the key to `record`.
  std::vector<const json*> items(std::string_view key, const Rule& rule, std::set<const json*>& record) const {
    const json* value = find(key);
    if (!value) return {};
    record.insert(value);
    if (!value->is_array()) {
      check(key, *value, rule);
      return {value};
    }
    std::vector<const json*> all;
    for (const json& item : *value) {
      if (!rule.admits(item)) check(fmt::format("{}.{}", key, all.size()), item, rule);
      all.push_back(&item);
    }
    return all;
  }

  template <class T>
  std::vector<T> list(std::string_view key, const Rule& rule) const {
    std::vector<T> values;
    for (const json* item : items(key, rule, document->read)) values.push_back(item->get<T>());
    return values;
  }

  Place inner(std::string_view key, const json& value) const {
    document->opened.insert(&value);
    return {document, &value, fmt::format("{}{}.", path, key)};
  }

  void find_unknown(std::span<const std::string> ignored, std::vector<std::string>& unknown) const {
    for (const auto& [key, value] : object->items()) {
      const std::string name = path + key;
      if (document->read.contains(&value) || std::ranges::count(ignored, name) > 0) continue;
      if (document->opened.contains(&value)) {
        inner(key, value).find_unknown(ignored, unknown);
      } else if (!is_harmless(key, value)) {
        unknown.push_back(fmt::format("\"{}\" ({})", name, quote(value)));
      }
    }
  }
};

Settings Settings::read(const std::filesystem::path& file) {
  const std::string path = file.string();
  const std::optional<FileStamp> stamp = stamp_of(path);
  if (!stamp) cotan::fail(ErrorKind::BadFile, "{}: there is no such file", path);
  if (stamp->size > kLargestFile)
    cotan::fail(ErrorKind::BadFile, "{}: its {} bytes are past the limit of {}", path, stamp->size, kLargestFile);
  return parse(text_of(read_file(path).bytes), path);
}

Settings Settings::parse(std::string_view text, std::string origin) {
  const auto document = std::make_shared<Document>();
  document->origin = std::move(origin);
  const auto reject = [&](std::string_view cause) {
    cotan::fail(ErrorKind::BadFile, "{}: {}", document->origin, cause);
  };
  json& root = document->root;
  try {
    root = json::parse(text.begin(), text.end());
  } catch (const json::exception& error) {
    const std::string instead = identify_file(bytes_of(text));
    const std::string_view detail = error.what();  // after a code in brackets
    reject(instead.empty() ? fmt::format("it is not JSON:{}", detail.substr(detail.find(']') + 1, 200))
                           : "it is not JSON, but " + instead);
  }
  if (!is_shallow(root)) reject(fmt::format("it is nested deeper than the limit of {}", kDeepest));
  if (root.is_array()) root = json::object({{"items", std::move(root)}});
  if (!root.is_object()) reject("it is not a JSON object");
  return Settings(std::make_shared<Place>(Place{document, &root}));
}

const std::string& Settings::origin() const { return place_->document->origin; }

bool Settings::has(std::string_view key) const { return place_->find(key) != nullptr; }
bool Settings::is_null(std::string_view key) const { return !has(key) && place_->object->contains(std::string(key)); }
bool Settings::is_object(std::string_view key) const { return has(key) && place_->find(key)->is_object(); }

std::vector<std::string> Settings::keys() const {
  std::vector<std::string> all;
  for (const auto& item : place_->object->items()) all.push_back(item.key());
  return all;
}

bool Settings::flag(std::string_view key, std::optional<bool> fallback) const {
  return place_->get(key, kFlag, fallback);
}
int64_t Settings::integer(std::string_view key, std::optional<int64_t> fallback) const {
  return place_->get(key, kInteger, fallback);
}
int64_t Settings::size(std::string_view key, std::optional<int64_t> fallback) const {
  return place_->get(key, kSize, fallback);
}
double Settings::real(std::string_view key, std::optional<double> fallback) const {
  return place_->get(key, kReal, fallback);
}
double Settings::positive(std::string_view key, std::optional<double> fallback) const {
  return place_->get(key, kPositive, fallback);
}
double Settings::rate(std::string_view key, std::optional<double> fallback) const {
  return place_->get(key, kRate, fallback);
}
std::string Settings::text(std::string_view key, std::optional<std::string> fallback) const {
  return place_->get(key, kText, std::move(fallback));
}

size_t Settings::choice(std::string_view key, std::span<const std::string_view> known,
                        std::optional<std::string> fallback) const {
  const std::string chosen = text(key, std::move(fallback));
  const auto found = std::ranges::find(known, chosen);
  if (found != known.end()) return found - known.begin();
  std::string advice;
  for (const std::string_view each : known) advice += fmt::format("{}{}", advice.empty() ? "it has " : ", ", each);
  refuse(key, advice);
}

Ints Settings::integers(std::string_view key) const { return place_->list<int64_t>(key, kInteger); }
std::vector<double> Settings::reals(std::string_view key) const { return place_->list<double>(key, kReal); }
std::vector<std::string> Settings::texts(std::string_view key) const { return place_->list<std::string>(key, kText); }

Settings Settings::object(std::string_view key) const {
  const json* value = place_->find(key);
  if (value) place_->check(key, *value, kObject);
  return Settings(std::make_shared<Place>(place_->inner(key, value ? *value : place_->document->nothing)));
}

std::vector<Settings> Settings::objects(std::string_view key) const {
  std::vector<Settings> all;
  for (const json* item : place_->items(key, kObject, place_->document->opened))
    all.push_back(Settings(std::make_shared<Place>(place_->inner(fmt::format("{}.{}", key, all.size()), *item))));
  return all;
}

void Settings::ignore(std::initializer_list<std::string_view> keys) const {
  for (const std::string_view key : keys) place_->document->read.insert(place_->find(key));
}

void Settings::only(std::string_view key, std::string_view allowed) const {
  if (has(key) && *place_->find(key) != json::parse(allowed.begin(), allowed.end()))
    refuse(key, fmt::format("it must be {}", allowed));
  ignore({key});
}

void Settings::fail(std::string_view key, std::string_view cause) const { place_->fail(key, cause); }

void Settings::refuse(std::string_view key, std::string_view advice) const {
  const std::string value = has(key) ? quote(*place_->find(key)) : "missing";
  place_->fail(key, fmt::format("is {}, which cotan does not support{}{}", value, advice.empty() ? "" : "; ", advice),
               ErrorKind::Unsupported);
}

void Settings::require_all_known(std::span<const std::string> ignored) const {
  std::vector<std::string> unknown;
  place_->find_unknown(ignored, unknown);
  if (unknown.empty()) return;
  std::string list = unknown[0];
  for (size_t i = 1; i < std::min(unknown.size(), kMostNamed); ++i) list += ", " + unknown[i];
  if (unknown.size() > kMostNamed) list += fmt::format(" and {} more", unknown.size() - kMostNamed);
  cotan::fail(ErrorKind::Unsupported,
              "{}: cotan does not know the setting{} {} for this model. If you know that a setting makes no "
              "difference, name it in ignored_settings (--ignore-setting)",
              origin(), unknown.size() > 1 ? "s" : "", list);
}

}  // namespace cotan::models
