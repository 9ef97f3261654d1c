// Spells a design in the keys that Transformers 4 and 5 both read, and reads it again to find what was lost.
#include "models/config_writer.h"

#include <cmath>

#include "ir/fail.h"
#include "models/gguf/design.h"
#include "models/json_writer.h"

namespace cotan::models {
namespace {

using Scaling = RotaryDesign::Scaling;

constexpr std::pair<std::string_view, const char*> kClasses[] = {
    {"gemma2", "Gemma2ForCausalLM"}, {"gemma3_text", "Gemma3ForCausalLM"}, {"gpt2", "GPT2LMHeadModel"},
    {"llama", "LlamaForCausalLM"},   {"mistral", "MistralForCausalLM"},    {"phi3", "Phi3ForCausalLM"},
    {"qwen2", "Qwen2ForCausalLM"},   {"qwen3", "Qwen3ForCausalLM"}};

std::string whole(int64_t number) { return std::to_string(number); }
std::string cap(double number) { return number > 0 ? json_real(number) : "null"; }

std::string reals(const std::vector<double>& numbers) {
  std::vector<std::string> texts;
  for (const double number : numbers) texts.push_back(json_real(number));
  return json_list(texts);
}

std::optional<int64_t> window_of(const DecoderDesign& design) {
  const auto first = std::ranges::find_if(design.windows, [](const auto& window) { return window.has_value(); });
  return first == design.windows.end() ? std::nullopt : *first;
}

std::string scaling_of(const RotaryDesign& rotary) {
  if (rotary.scaling == Scaling::LongRope) {
    return json_object({{"rope_type", json_text("longrope")},
                        {"short_factor", reals(rotary.divisors)},
                        {"long_factor", reals(rotary.long_divisors)},
                        {"original_max_position_embeddings", whole(rotary.original_context)},
                        {"attention_factor", json_real(rotary.amplitude)}});
  }
  if (rotary.scaling == Scaling::Yarn) {
    return json_object({{"rope_type", json_text("yarn")},
                        {"factor", json_real(rotary.factor)},
                        {"original_max_position_embeddings", whole(rotary.original_context)},
                        {"beta_slow", json_real(rotary.few_turns)},
                        {"beta_fast", json_real(rotary.many_turns)},
                        {"truncate", json_flag(rotary.rounds_ramp)},
                        {"attention_factor", json_real(rotary.amplitude)}});
  }
  if (rotary.divisors.empty()) {
    return rotary.scaling == Scaling::None
               ? "null"
               : json_object({{"rope_type", json_text("linear")}, {"factor", json_real(rotary.factor)}});
  }
  // A file has only what Llama 3's scaling comes to. Its published models differ in nothing but the factor.
  return json_object({{"rope_type", json_text("llama3")},
                      {"factor", json_real(std::ranges::max(rotary.divisors))},
                      {"low_freq_factor", "1.0"},
                      {"high_freq_factor", "4.0"},
                      {"original_max_position_embeddings", "8192"}});
}

JsonEntries gpt2_entries(const DecoderDesign& design) {
  return {{"n_positions", whole(design.context)}, {"n_layer", whole(design.layers)},
          {"n_embd", whole(design.width)},        {"n_inner", whole(design.mlp_width)},
          {"n_head", whole(design.heads)},        {"layer_norm_epsilon", json_real(design.norm.eps)}};
}

void add_windows(const DecoderDesign& design, const std::string& family, JsonEntries& entries) {
  const std::optional<int64_t> window = window_of(design);
  if (family == "llama") return;
  entries["sliding_window"] = window ? whole(*window) : "null";
  if (family.starts_with("qwen")) entries["use_sliding_window"] = json_flag(window.has_value());
  if (family == "phi3" || family == "mistral") return;  // all their layers are alike
  std::vector<std::string> types;
  for (const std::optional<int64_t>& own : design.windows)
    types.push_back(json_text(own ? "sliding_attention" : "full_attention"));
  entries["layer_types"] = json_list(types);
}

JsonEntries rotary_entries(const DecoderDesign& design, const std::string& family) {
  const RotaryDesign& rotary = *design.rotary;
  JsonEntries entries{{"max_position_embeddings", whole(design.context)},
                      {"num_hidden_layers", whole(design.layers)},
                      {"hidden_size", whole(design.width)},
                      {"intermediate_size", whole(design.mlp_width)},
                      {"num_attention_heads", whole(design.heads)},
                      {"num_key_value_heads", whole(design.key_heads)},
                      {"head_dim", whole(design.head_size)},
                      {"rms_norm_eps", json_real(design.norm.eps)},
                      {"rope_theta", json_real(rotary.base)},
                      {"rope_scaling", scaling_of(rotary)}};
  add_windows(design, family, entries);
  if (family != "qwen2" && design.has_query_key_value_bias) entries["attention_bias"] = "true";
  if (design.has_mlp_bias) entries["mlp_bias"] = "true";
  if (family == "phi3") {
    entries["original_max_position_embeddings"] = whole(rotary.original_context);
    entries["partial_rotary_factor"] = json_real(static_cast<double>(rotary.size) / design.head_size);
  }
  if (family.starts_with("gemma")) {
    entries["query_pre_attn_scalar"] = whole(std::llround(std::pow(*design.attention_scale, -2)));
    entries["attn_logit_softcapping"] = cap(design.attention_cap);
    entries["final_logit_softcapping"] = cap(design.logit_cap);
  }
  if (family == "gemma3_text") entries["rope_local_base_freq"] = json_real(design.windowed_rotary->base);
  return entries;
}

}  // namespace

std::string config_of(const DecoderDesign& design) {
  const std::string family = design.family == "llama" && window_of(design) ? "mistral" : design.family;
  JsonEntries entries = design.rotary ? rotary_entries(design, family) : gpt2_entries(design);
  const auto* named = std::ranges::find(kClasses, family, &std::pair<std::string_view, const char*>::first);
  entries.insert({{"model_type", json_text(family)},
                  {"architectures", json_list({json_text(named->second)})},
                  {"vocab_size", whole(design.vocabulary)},
                  {"tie_word_embeddings", json_flag(design.has_tied_head)}});
  std::string text = json_object(entries);

  const DecoderDesign read = design_decoder(Settings::parse(text, "its configuration"));
  const std::string_view lost = design.has_query_key_value_bias != read.has_query_key_value_bias
                                    ? "its biases (attention_bias)"
                                    : first_difference(design, read);
  if (!lost.empty()) fail(ErrorKind::Unsupported, "a configuration of the family \"{}\" cannot hold {}", family, lost);
  return text;
}

}  // namespace cotan::models
