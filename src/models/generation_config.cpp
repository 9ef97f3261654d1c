// Reads the generation settings of Transformers, of ONNX Runtime GenAI and of GGUF.
#include "models/generation_config.h"

#include <cmath>

#include "cotan/gguf.h"
#include "formats/file.h"
#include "formats/neighbours.h"
#include "formats/onnx/carried_metadata.h"
#include "ir/fail.h"
#include "models/model_files.h"

namespace cotan::models {
namespace {

namespace fs = std::filesystem;

/// A way of generating that cotan lacks.
struct Lack {
  std::string_view key;
  std::string_view off;  ///< The JSON that turns it off.
  bool needs_sampling = false;
};

constexpr Lack kLacks[] = {
    {"num_beams", "1"},
    {"penalty_alpha", "0"},
    {"guidance_scale", "1"},
    {"dola_layers", "[]"},
    {"min_length", "0"},
    {"min_new_tokens", "0"},
    {"exponential_decay_length_penalty", "[]"},
    {"no_repeat_ngram_size", "0"},
    {"encoder_no_repeat_ngram_size", "0"},
    {"encoder_repetition_penalty", "1"},
    {"forced_bos_token_id", "[]"},
    {"forced_eos_token_id", "[]"},
    {"forced_decoder_ids", "[]"},
    {"force_words_ids", "[]"},
    {"constraints", "[]"},
    {"bad_words_ids", "[]"},
    {"suppress_tokens", "[]"},
    {"begin_suppress_tokens", "[]"},
    {"sequence_bias", "[]"},
    {"stop_strings", "[]"},
    {"token_healing", "false"},
    {"watermarking_config", "{}"},
    {.key = "typical_p", .off = "1", .needs_sampling = true},
    {.key = "epsilon_cutoff", .off = "0", .needs_sampling = true},
    {.key = "eta_cutoff", .off = "0", .needs_sampling = true},
    {.key = "top_h", .off = "1", .needs_sampling = true},
};

/// Keys that `ConfigReader` reads, and those that cannot change a token.
constexpr std::string_view kKnownKeys[] = {
    "do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "eos_token_id", "bos_token_id",
    // How long, how many and from which seed is for the caller to say.
    "max_length", "max_new_tokens", "max_time", "num_return_sequences", "random_seed",
    // These are for beams.
    "early_stopping", "length_penalty", "diversity_penalty", "num_beam_groups", "low_memory",
    // These are for a faster way to the same tokens.
    "use_cache", "cache_implementation", "cache_config", "max_cache_len", "past_present_share_buffer", "batch_size",
    "chunk_size", "prefill_chunk_size", "compile_config", "disable_compile", "continuous_batching_config",
    "attn_implementation", "use_mtp", "is_assistant", "num_assistant_tokens", "num_assistant_tokens_schedule",
    "assistant_confidence_threshold", "assistant_early_exit", "assistant_lookbehind", "target_lookbehind",
    "prompt_lookup_num_tokens", "max_matching_ngram_size",
    // These are for what else is returned.
    "output_attentions", "output_hidden_states", "output_scores", "output_logits", "return_dict_in_generate",
    "return_legacy_cache", "renormalize_logits", "remove_invalid_values", "pad_token_id", "decoder_start_token_id",
    "generation_kwargs", "transformers_version"};

bool has_name(const auto& names, std::string_view name) { return std::ranges::find(names, name) != std::end(names); }

/// Throws an error of that kind, whose message starts with `where`.
void check_ranges(const Sampling& sampling, ErrorKind kind, std::string_view where) {
  const auto check = [&](bool is_in_range, std::string_view name, double value, std::string_view range) {
    if (!is_in_range || !std::isfinite(value)) fail(kind, "{}{} is {}, but must be {}", where, name, value, range);
  };
  const auto& [temperature, top_k, top_p, min_p, penalty] = sampling;
  check(temperature >= 0, "temperature", temperature, "a finite number from 0 up");
  check(top_k >= 0, "top_k", static_cast<double>(top_k), "0 or more");
  check(top_p >= 0 && top_p <= 1, "top_p", top_p, "from 0 to 1");
  check(min_p >= 0 && min_p <= 1, "min_p", min_p, "from 0 to 1");
  check(penalty > 0, "repetition_penalty", penalty, "a finite number above 0");
}

class ConfigReader {
 public:
  explicit ConfigReader(std::span<const std::string> ignored) : ignored_(ignored) {}

  GenerationConfig read_folder(const fs::path& folder) && {
    const fs::path genai = folder / "genai_config.json", own = folder / "generation_config.json";
    if (stamp_of(genai)) {
      if (stamp_of(own)) read_tokens(Settings::read(own));
      read_genai(Settings::read(genai));
    } else if (stamp_of(own) || stamp_of(folder / "config.json")) {
      // Older models have these settings among all the others.
      const Settings settings = Settings::read(stamp_of(own) ? own : folder / "config.json");
      read_tokens(settings);
      read_search(settings);
      if (stamp_of(own)) note_unknown(settings);
    }
    return finish();
  }

  /// llama.cpp always samples. Here a file does if it says how, so that it behaves like the folder that it came from.
  GenerationConfig read_gguf(const GgufMetadata& metadata, const fs::path& path) && {
    config_.origin = path.string();
    prefix_ = "general.sampling.";
    const auto has = [&](const char* key) { return metadata.find(prefix_ + key) && !is_ignored(key); };
    const auto real = [&](const char* key, double fallback) {
      return has(key) ? metadata.real(prefix_ + key) : fallback;
    };

    samples_ = has("temp") || has("top_k") || has("top_p") || has("min_p");
    Sampling& sampling = config_.sampling;
    sampling.temperature = real("temp", 1);
    if (has("top_k")) sampling.top_k = std::max<int64_t>(metadata.integer(prefix_ + "top_k"), 0);
    sampling.top_p = real("top_p", 1);
    sampling.min_p = real("min_p", 0);

    constexpr double kWholeText = -1;
    const double reach = real("penalty_last_n", kWholeText);
    if (reach != 0) sampling.repetition_penalty = real("penalty_repeat", 1);
    if (sampling.repetition_penalty != 1 && reach != kWholeText) note_lack({"penalty_last_n"});
    for (const char* key : {"xtc_probability", "mirostat"}) {
      if (real(key, 0) != 0) note_lack({.key = key, .needs_sampling = true});
    }
    constexpr std::string_view kKnown[] = {"temp",           "top_k",          "top_p",           "min_p",
                                           "penalty_last_n", "penalty_repeat", "xtc_probability", "xtc_threshold",
                                           "mirostat",       "mirostat_tau",   "mirostat_eta"};
    for (const auto& [key, value] : metadata) {
      if (!key.starts_with(prefix_)) continue;
      const std::string_view name = std::string_view(key).substr(prefix_.size());
      if (!has_name(kKnown, name)) note_lack({.key = name, .needs_sampling = name == "sequence"});
    }
    return finish();
  }

 private:
  bool is_ignored(std::string_view key) const {
    return has_name(ignored_, key) || has_name(ignored_, prefix_ + std::string(key));
  }

  void note_lack(const Lack& lack) {
    if (is_ignored(lack.key)) return;
    (lack.needs_sampling ? config_.lacking_if_sampled : config_.lacking).push_back(prefix_ + std::string(lack.key));
  }

  void note_unknown(const Settings& settings) {
    for (const std::string& key : settings.keys()) {
      const bool is_known = has_name(kKnownKeys, key) || std::ranges::count(kLacks, key, &Lack::key) > 0;
      const bool is_bookkeeping = key.starts_with('_');
      if (!is_known && !is_bookkeeping && settings.has(key)) note_lack({key});
    }
  }

  void read_tokens(const Settings& settings) {
    for (const int64_t token : settings.integers("eos_token_id")) config_.end_tokens.push_back(token);
    if (settings.has("bos_token_id")) config_.first_token = settings.integer("bos_token_id");
  }

  void read_search(const Settings& settings) {
    config_.origin = settings.origin();
    const auto real = [&](const char* key, double fallback) {
      return is_ignored(key) ? fallback : settings.real(key, fallback);
    };
    samples_ = !is_ignored("do_sample") && settings.flag("do_sample", false);
    Sampling& sampling = config_.sampling;
    sampling.temperature = real("temperature", 1);
    if (!is_ignored("top_k")) sampling.top_k = settings.integer("top_k", sampling.top_k);
    sampling.top_p = real("top_p", 1);
    sampling.min_p = real("min_p", 0);
    sampling.repetition_penalty = real("repetition_penalty", 1);
    for (const Lack& lack : kLacks) {
      try {
        settings.only(lack.key, lack.off);
      } catch (const Error&) {
        note_lack(lack);
      }
    }
  }

  void read_genai(const Settings& settings) {
    read_tokens(settings.object("model"));
    prefix_ = "search.";
    const Settings search = settings.object("search");
    read_search(search);
    note_unknown(search);
    // GenAI takes a top_p of 0 for none. Its exporter spells greedy twice, which must not undo a caller's temperature.
    if (config_.sampling.top_p == 0) config_.sampling.top_p = 1;
    if (!samples_ && config_.sampling.top_k == 1) config_.sampling.top_k = Sampling().top_k;
  }

  GenerationConfig finish() {
    check_ranges(config_.sampling, ErrorKind::BadFile, config_.origin + ": ");
    if (config_.sampling.temperature > 0) config_.temperature_if_sampled = config_.sampling.temperature;
    if (!samples_) config_.sampling.temperature = 0;
    return std::move(config_);
  }

  std::span<const std::string> ignored_;
  std::string prefix_;  ///< Of the keys, as errors name them.
  bool samples_ = false;
  GenerationConfig config_;
};

}  // namespace

Sampling GenerationConfig::sampling_for(const ReplyOptions& options) const {
  const bool turns_sampling_on = options.top_k || options.top_p || options.min_p;
  const Sampling chosen{
      .temperature = options.temperature.value_or(turns_sampling_on ? temperature_if_sampled : sampling.temperature),
      .top_k = options.top_k.value_or(sampling.top_k),
      .top_p = options.top_p.value_or(sampling.top_p),
      .min_p = options.min_p.value_or(sampling.min_p),
      .repetition_penalty = options.repetition_penalty.value_or(sampling.repetition_penalty)};
  check_ranges(chosen, ErrorKind::InvalidArgument, "");

  std::string names;
  for (const std::string& name : lacking) names += fmt::format(", \"{}\"", name);
  if (chosen.temperature > 0) {
    for (const std::string& name : lacking_if_sampled) names += fmt::format(", \"{}\"", name);
  }
  if (names.empty()) return chosen;
  fail(ErrorKind::Unsupported,
       "{}: cotan cannot generate with {}. To do without a setting, name it in ignored_settings or --ignore-setting",
       origin, names.substr(2));
}

GenerationConfig read_generation_config(const fs::path& model, std::span<const std::string> ignored) {
  if (kind_of_model(model) == ModelKind::Gguf)
    return ConfigReader(ignored).read_gguf(load_gguf(model, {.map_files = true}).metadata, model);
  if (const auto carried = onnx::carried_by(model)) return ConfigReader(ignored).read_gguf(*carried, model);
  return ConfigReader(ignored).read_folder(folder_of_model(model));
}

}  // namespace cotan::models
