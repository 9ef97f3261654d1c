// The families of decoders: what each one's config.json means, and what it means by the keys that it leaves out.
#include <cmath>

#include "ir/fail.h"
#include "models/conventions.h"
#include "models/decoder_design.h"
#include "models/rotary_settings.h"

namespace cotan::models {
namespace {

constexpr int64_t kMostLayers = 4096;

/// A family's values for the keys that all of Llama's descendants have.
struct Defaults {
  int64_t vocabulary = 32000, context;
  int64_t layers = 32, width = 4096, mlp_width, heads = 32;
  std::optional<int64_t> key_heads, head_size;  ///< By default they follow from the heads.
  double eps = 1e-6;
  const char *activation_key = "hidden_act", *activation = "silu";
  bool has_tied_head = false;
  std::optional<int64_t> end_token, padding_token;
};

/// For a key that null turns off.
std::optional<int64_t> unless_null(const Settings& config, const char* key, std::optional<int64_t> fallback) {
  return config.is_null(key) ? std::nullopt : fallback;
}

std::optional<int64_t> read_window(const Settings& config, std::optional<int64_t> fallback) {
  return config.has("sliding_window") ? config.size("sliding_window") : unless_null(config, "sliding_window", fallback);
}

double read_cap(const Settings& config, const char* key, double fallback) {
  return config.is_null(key) ? 0 : config.positive(key, fallback);
}

int64_t read_layers(const Settings& config, const char* key, int64_t fallback) {
  const int64_t layers = config.size(key, fallback);
  if (layers > kMostLayers) config.refuse(key, fmt::format("the limit is {}", kMostLayers));
  return layers;
}

/// Those outside the vocabulary, which a small model may have from its family, can never come.
Tokens read_end_tokens(const Settings& config, std::optional<int64_t> fallback, int64_t vocabulary) {
  Ints given = config.integers("eos_token_id");
  if (!config.has("eos_token_id") && unless_null(config, "eos_token_id", fallback)) given = {*fallback};
  std::erase_if(given, [&](int64_t token) { return token < 0 || token >= vocabulary; });
  return {given.begin(), given.end()};
}

std::optional<int64_t> read_padding_token(const Settings& config, std::optional<int64_t> fallback, int64_t vocabulary) {
  if (!config.has("pad_token_id")) return unless_null(config, "pad_token_id", fallback);
  const int64_t token = config.integer("pad_token_id");
  return token < 0 ? token + vocabulary : token;
}

DecoderDesign read_shared(const Settings& config, const Defaults& defaults) {
  DecoderDesign design{.vocabulary = config.size("vocab_size", defaults.vocabulary),
                       .context = config.size("max_position_embeddings", defaults.context),
                       .layers = read_layers(config, "num_hidden_layers", defaults.layers),
                       .width = config.size("hidden_size", defaults.width),
                       .mlp_width = config.size("intermediate_size", defaults.mlp_width),
                       .heads = config.size("num_attention_heads", defaults.heads)};
  const char* key_heads = "num_key_value_heads";
  design.key_heads = config.size(key_heads, unless_null(config, key_heads, defaults.key_heads).value_or(design.heads));
  design.head_size = config.size("head_dim", defaults.head_size.value_or(design.width / design.heads));
  design.norm.eps = config.positive("rms_norm_eps", defaults.eps);
  design.activation = read_activation(config, defaults.activation_key, defaults.activation);
  design.has_tied_head = config.flag("tie_word_embeddings", defaults.has_tied_head);
  design.attention_dropout = config.rate("attention_dropout", 0);
  design.end_tokens = read_end_tokens(config, defaults.end_token, design.vocabulary);
  design.padding_token = read_padding_token(config, defaults.padding_token, design.vocabulary);
  return design;
}

void read_attention_bias(const Settings& config, DecoderDesign& design) {
  design.has_query_key_value_bias = design.has_output_bias = config.flag("attention_bias", false);
}

/// `layer_types` has the last word on which layers have the window.
void place_windows(const Settings& config, std::optional<int64_t> window,
                   const std::function<bool(int64_t layer)>& has_by_default, DecoderDesign& design) {
  constexpr const char *kKey = "layer_types", *kSliding = "sliding_attention", *kFull = "full_attention";
  const std::vector<std::string> types = config.texts(kKey);
  if (config.has(kKey) && std::ssize(types) != design.layers)
    config.fail(kKey, fmt::format("lists {} layers, but there are {}", types.size(), design.layers));
  for (int64_t layer = 0; layer < design.layers; ++layer) {
    if (!types.empty() && types[layer] != kSliding && types[layer] != kFull)
      config.refuse(kKey, fmt::format("it lacks \"{}\"", types[layer]));
    const bool has_window = types.empty() ? has_by_default(layer) : types[layer] == kSliding;
    if (has_window && !window) config.fail("sliding_window", fmt::format("is off, but layer {} slides", layer));
    design.windows.push_back(has_window ? window : std::nullopt);
  }
}

/// Transformers 4 has `rope_scaling`, and 5 has `rope_parameters`.
bool has_old_rotary(const Settings& config) { return !config.object("rope_scaling").keys().empty(); }

void add_rotary(const Settings& config, DecoderDesign& design, RotaryContext context = {}) {
  context.head_size = design.head_size;
  context.context = design.context;
  design.rotary =
      read_rotary(config, config.object(has_old_rotary(config) ? "rope_scaling" : "rope_parameters"), context);
}

DecoderDesign llama(const Settings& config) {
  DecoderDesign design = read_shared(config, {.context = 2048, .mlp_width = 11008, .end_token = 2});
  read_attention_bias(config, design);
  design.has_mlp_bias = config.flag("mlp_bias", false);
  add_rotary(config, design);
  config.only("rope_interleaved", "false");
  config.ignore({"is_llama_config", "max_sequence_length"});
  return design;
}

DecoderDesign mistral(const Settings& config) {
  DecoderDesign design = read_shared(config, {.context = 131072, .mlp_width = 14336, .key_heads = 8, .end_token = 2});
  const std::optional<int64_t> window = read_window(config, 4096);
  place_windows(config, window, [&](int64_t) { return window.has_value(); }, design);
  add_rotary(config, design);
  return design;
}

DecoderDesign qwen(const Settings& config, std::optional<int64_t> head_size) {
  DecoderDesign design = read_shared(
      config, {.vocabulary = 151936, .context = 32768, .mlp_width = 22016, .key_heads = 32, .head_size = head_size});
  config.ignore({"sliding_window"});
  const std::optional<int64_t> window =
      config.flag("use_sliding_window", false) ? read_window(config, 4096) : std::nullopt;
  const int64_t first_sliding = config.integer("max_window_layers", 28);
  place_windows(config, window, [&](int64_t layer) { return window && layer >= first_sliding; }, design);
  add_rotary(config, design);
  config.only("use_mrope", "false");
  return design;
}

DecoderDesign qwen2(const Settings& config) {
  DecoderDesign design = qwen(config, std::nullopt);
  design.has_query_key_value_bias = true;
  config.only("attention_bias", "true");
  return design;
}

void add_head_norms(DecoderNames& names) {
  names.query_norm = "self_attn.q_norm";
  names.key_norm = "self_attn.k_norm";
}

DecoderDesign qwen3(const Settings& config) {
  DecoderDesign design = qwen(config, 128);
  read_attention_bias(config, design);
  add_head_norms(design.names);
  return design;
}

/// One layer in each `period` has no window.
DecoderDesign gemma(const Settings& config, int64_t vocabulary, int64_t context, int64_t period) {
  DecoderDesign design = read_shared(config, {.vocabulary = vocabulary,
                                              .context = context,
                                              .layers = 26,
                                              .width = 2304,
                                              .mlp_width = 9216,
                                              .heads = 8,
                                              .key_heads = 4,
                                              .head_size = 256,
                                              .activation_key = "hidden_activation",
                                              .activation = "gelu_pytorch_tanh",
                                              .has_tied_head = true,
                                              .end_token = 1,
                                              .padding_token = 0});
  design.names.attention_result_norm = "post_attention_layernorm";
  design.names.mlp_norm = "pre_feedforward_layernorm";
  design.names.mlp_result_norm = "post_feedforward_layernorm";
  design.norm.adds_one = true;
  design.embedding_scale = std::sqrt(design.width);
  design.attention_scale = 1 / std::sqrt(config.positive("query_pre_attn_scalar", 256));
  read_attention_bias(config, design);
  place_windows(config, read_window(config, 4096), [&](int64_t layer) { return (layer + 1) % period != 0; }, design);
  config.only("use_bidirectional_attention", "false");
  config.ignore({"hidden_act", "sliding_window_size"});  // older names, which published files have beside the new
  return design;
}

DecoderDesign gemma2(const Settings& config) {
  DecoderDesign design = gemma(config, 256000, 8192, 2);
  design.attention_cap = read_cap(config, "attn_logit_softcapping", 50);
  design.logit_cap = read_cap(config, "final_logit_softcapping", 30);
  add_rotary(config, design);
  config.only("sliding_window_pattern", "2");
  return design;
}

DecoderDesign gemma3_text(const Settings& config) {
  DecoderDesign design = gemma(config, 262208, 131072, config.size("sliding_window_pattern", 6));
  add_head_norms(design.names);
  design.logit_cap = read_cap(config, "final_logit_softcapping", 0);
  config.only("attn_logit_softcapping", "null");  // Transformers reads it, and then does not apply it

  const Settings by_layer_type = config.object("rope_parameters");
  const Settings full = has_old_rotary(config) ? config.object("rope_scaling") : by_layer_type.object("full_attention");
  design.rotary = read_rotary(config, full, {.head_size = design.head_size, .context = design.context, .base = 1e6});
  design.windowed_rotary =
      read_rotary(config, by_layer_type.object("sliding_attention"),
                  {.head_size = design.head_size, .context = design.context, .base_key = "rope_local_base_freq"});
  return design;
}

/// The part that reads text, of a model that also sees pictures.
DecoderDesign gemma3(const Settings& config) {
  const Settings text = config.object("text_config");
  text.only("final_logit_softcapping", "null");
  DecoderDesign design = gemma3_text(text);
  design.names.prefixes = {"language_model.model.", "model.language_model.", "language_model."};
  design.names.head_prefixes = {"", "language_model."};
  design.names.leftovers.insert(design.names.leftovers.end(), {"*vision_tower.*", "*multi_modal_projector.*"});
  design.has_tied_head = config.flag("tie_word_embeddings", true);
  if (config.has("eos_token_id")) design.end_tokens = read_end_tokens(config, std::nullopt, design.vocabulary);
  config.ignore({"vision_config", "mm_tokens_per_image", "boi_token_index", "eoi_token_index", "image_token_index"});
  return design;
}

DecoderDesign phi3(const Settings& config) {
  DecoderDesign design = read_shared(config, {.vocabulary = 32064,
                                              .context = 4096,
                                              .width = 3072,
                                              .mlp_width = 8192,
                                              .eps = 1e-5,
                                              .end_token = 32000,
                                              .padding_token = 32000});
  design.names.query_key_value = "self_attn.qkv_proj";
  design.names.gate_up = "mlp.gate_up_proj";
  design.residual_dropout = config.rate("resid_pdrop", 0);
  design.windows.assign(design.layers, read_window(config, std::nullopt));
  add_rotary(config, design, {.may_be_partial = true, .calls_longrope_yarn = true, .original_context = 4096});
  for (const char* key : {"full_attn_mod", "interpolate_factor"}) config.only(key, "1");
  config.ignore({"embd_pdrop"});  // Transformers does not apply it
  return design;
}

DecoderNames gpt2_names() {
  return {.prefixes = {"transformer.", ""},
          .embedding = "wte",
          .position_embedding = "wpe",
          .layers = "h",
          .attention_norm = "ln_1",
          .query_key_value = "attn.c_attn",
          .output = "attn.c_proj",
          .mlp_norm = "ln_2",
          .gate = "",
          .up = "mlp.c_fc",
          .down = "mlp.c_proj",
          .final_norm = "ln_f",
          .leftovers = {"*.attn.bias", "*.attn.masked_bias", "multiple_choice_head.*"}};
}

DecoderDesign gpt2(const Settings& config) {
  DecoderDesign design{.names = gpt2_names(),
                       .vocabulary = config.size("vocab_size", 50257),
                       .context = config.size("max_position_embeddings", config.size("n_positions", 1024)),
                       .layers = read_layers(config, "num_hidden_layers", read_layers(config, "n_layer", 12)),
                       .width = config.size("hidden_size", config.size("n_embd", 768)),
                       .heads = config.size("num_attention_heads", config.size("n_head", 12)),
                       .norm = {.eps = config.positive("layer_norm_epsilon", 1e-5)},
                       .activation = read_activation(config, "activation_function", "gelu_new"),
                       .has_query_key_value_bias = true,
                       .has_output_bias = true,
                       .has_mlp_bias = true,
                       .has_transposed_matrices = true,
                       .has_tied_head = config.flag("tie_word_embeddings", true),
                       .divides_scale_by_depth = config.flag("scale_attn_by_inverse_layer_idx", false),
                       .embedding_dropout = config.rate("embd_pdrop", 0.1),
                       .attention_dropout = config.rate("attn_pdrop", 0.1),
                       .residual_dropout = config.rate("resid_pdrop", 0.1)};
  design.mlp_width = config.size("n_inner", 4 * design.width);
  design.key_heads = design.heads;
  design.head_size = design.width / design.heads;
  if (!config.flag("scale_attn_weights", true)) design.attention_scale = 1;
  design.end_tokens = read_end_tokens(config, 50256, design.vocabulary);
  config.only("n_special", "0");
  config.ignore({"n_ctx", "n_vocab", "predict_special_tokens", "reorder_and_upcast_attn", "summary_activation",
                 "summary_first_dropout", "summary_proj_to_labels", "summary_type", "summary_use_proj"});
  return design;
}

struct Family {
  std::string_view name;
  DecoderDesign (*read)(const Settings& config);
};
constexpr Family kFamilies[] = {{"gemma2", gemma2}, {"gemma3", gemma3}, {"gemma3_text", gemma3_text},
                                {"gpt2", gpt2},     {"llama", llama},   {"mistral", mistral},
                                {"phi3", phi3},     {"qwen2", qwen2},   {"qwen3", qwen3}};

/// Classes such as LlamaForSequenceClassification have another head.
void require_next_token_head(const Settings& config) {
  for (const std::string& name : config.texts("architectures")) {
    const bool names_a_task = name.find("For") != std::string::npos;
    if (names_a_task && !name.ends_with("ForCausalLM") && !name.ends_with("ForConditionalGeneration"))
      config.refuse("architectures", "a decoder's head must predict the next token");
  }
}

}  // namespace

std::vector<std::string> decoder_families() {
  std::vector<std::string> names;
  for (const Family& family : kFamilies) names.emplace_back(family.name);
  return names;
}

DecoderDesign design_decoder(const Settings& config) {
  std::vector<std::string_view> names;
  for (const Family& family : kFamilies) names.push_back(family.name);
  const Family& family = kFamilies[config.choice("model_type", names)];
  require_next_token_head(config);
  config.ignore({"is_decoder"});
  config.only("is_causal", "true");

  DecoderDesign design = family.read(config);
  design.family = family.name;
  // Qwen's instructions for a long context add Yarn, and leave the stated context as it was.
  if (design.rotary && design.rotary->scaling == RotaryDesign::Scaling::Yarn) {
    const double stretched = std::min<double>(design.rotary->factor * design.rotary->original_context, kLargestSize);
    design.context = std::max(design.context, static_cast<int64_t>(stretched));
  }
  return design;
}

}  // namespace cotan::models
