// Reads a decoder's design from a GGUF file, with the defaults that llama.cpp has.
#include <cmath>

#include "ir/fail.h"
#include "models/gguf/design.h"
#include "models/gguf/keys.h"

namespace cotan::models {
namespace {

using namespace keys;

constexpr int64_t kMostLayers = 4096;  // as in a folder

std::string quoted(const std::string& text) {
  const std::string list = to_string(GgufValue::Texts{text});
  return list.substr(1, list.size() - 2);
}

/// The keys that start with `prefix`, so that they are checked as a config.json's are.
Settings settings_of(const GgufMetadata& metadata, const std::string& prefix, const std::string& origin) {
  std::string json;
  for (const auto& [key, value] : metadata) {
    if (!key.starts_with(prefix)) continue;
    const std::string text = to_string(value);
    const bool is_json = value.type() != "string" && text != "NaN" && !text.ends_with("Infinity");
    json += fmt::format("{}{}:{}", json.empty() ? "" : ",", quoted(key), is_json ? text : quoted(text));
  }
  return Settings::parse("{" + json + "}", origin);
}

class DesignReader {
 public:
  DesignReader(const GgufFile& file, const Architecture& architecture, const std::string& origin)
      : file_(file),
        architecture_(architecture),
        prefix_(std::string(architecture.name) + "."),
        settings_(settings_of(file.metadata, prefix_, origin)) {}

  DecoderDesign read(std::span<const std::string> ignored) && {
    refuse_other_kinds();
    read_family();
    read_sizes();
    read_layers();
    read_windows();
    if (architecture_.rotates) read_rotaries();
    ignore_idle_keys();
    settings_.require_all_known(ignored);
    return std::move(design_);
  }

 private:
  std::string key(Key name) const { return prefix_ + std::string(name); }
  bool has_tensor(std::string_view name) const { return file_.find(name) != nullptr; }
  [[noreturn]] void fail_for_tensor(std::string_view name, std::string_view cause) const {
    fail(ErrorKind::BadFile, "{}: tensor \"{}\" {}", settings_.origin(), name, cause);
  }

  /// For a number that is 0 where there is none.
  int64_t size_or_zero(Key name, int64_t fallback) const {
    return settings_.integer(key(name), fallback) == 0 ? 0 : settings_.size(key(name), fallback);
  }
  double positive_or_zero(Key name, double fallback) const {
    return settings_.real(key(name), fallback) == 0 ? 0 : settings_.positive(key(name), fallback);
  }

  void refuse_other_kinds() const {
    for (const Key name : {"expert_count", "expert_used_count"}) {
      if (settings_.integer(key(name), 0) != 0) settings_.refuse(key(name), "it has no mixtures of experts");
    }
    settings_.only(key("attention.causal"), "true");
    settings_.only(key("pooling_type"), "0");
  }

  /// Published files have these, and llama.cpp reads none of them for these architectures.
  void ignore_idle_keys() const {
    settings_.ignore(
        {key(kVocabulary), key("tensor_data_layout"), key("rope.scaling.finetuned"), key("use_parallel_residual")});
    for (const std::string& name : settings_.keys()) {  // Google's Gemma 3 describes a tower that is in another file
      if (name.starts_with(key("vision.")) || name.starts_with(key("mm."))) settings_.ignore({name});
    }
  }

  void read_family() {
    const std::string config = fmt::format(R"({{"model_type": "{}"}})", architecture_.family);
    DecoderDesign usual = design_decoder(Settings::parse(config, settings_.origin()));
    design_ = {.family = std::move(usual.family),
               .names = std::move(usual.names),
               .norm = usual.norm,
               .activation = usual.activation,
               .has_transposed_matrices = usual.has_transposed_matrices};
  }

  void read_sizes() {
    const GgufTensor* embedding = file_.find(kEmbeddingTensor);
    if (!embedding) fail_for_tensor(kEmbeddingTensor, "is missing");
    if (embedding->shape().rank() != 2 || embedding->shape()[0] == 0) fail_for_tensor(kEmbeddingTensor, "is no matrix");
    design_.vocabulary = embedding->shape()[0];
    design_.context = settings_.size(key(kContext));
    design_.layers = settings_.size(key(kLayers));
    if (design_.layers > kMostLayers) settings_.refuse(key(kLayers), fmt::format("the limit is {}", kMostLayers));
    design_.width = settings_.size(key(kWidth));
    design_.mlp_width = settings_.size(key(kMlpWidth));

    design_.heads = settings_.size(key(kHeads));
    design_.key_heads = settings_.size(key(kKeyHeads), design_.heads);
    if (design_.heads % design_.key_heads != 0) settings_.fail(key(kKeyHeads), "must divide the number of heads");
    if (design_.heads > design_.width && !settings_.has(key(kKeySize)))
      settings_.fail(key(kHeads), "exceeds the width");
    design_.head_size = settings_.size(key(kKeySize), design_.width / design_.heads);
    if (settings_.size(key(kValueSize), design_.head_size) != design_.head_size)
      settings_.refuse(key(kValueSize), "values must have the size of keys");
  }

  void read_layers() {
    const bool is_rms = design_.norm.kind == NormDesign::Kind::Rms;
    design_.norm.eps =
        positive_or_zero(is_rms ? kRmsEps : kLayerEps, settings_.real(key(is_rms ? kRmsEps : kLayerEps)));
    settings_.ignore({key(kRmsEps), key(kLayerEps)});  // a converter writes whichever the configuration has

    design_.has_query_key_value_bias = has_tensor("blk.0.attn_q.bias") || has_tensor("blk.0.attn_qkv.bias");
    design_.has_output_bias = architecture_.takes_any_bias && has_tensor("blk.0.attn_output.bias");
    design_.has_mlp_bias = architecture_.takes_any_bias && has_tensor("blk.0.ffn_up.bias");
    design_.has_tied_head = architecture_.is_always_tied || !has_tensor(kHeadTensor);
    // Blocks run along the inputs, so such matrices cannot be turned round.
    for (const GgufTensor& tensor : file_.tensors)
      if (tensor.format && tensor.name.starts_with("blk.")) design_.has_transposed_matrices = false;

    if (architecture_.scales_embedding) design_.embedding_scale = std::sqrt(design_.width);
    design_.attention_scale = implied_attention_scale(design_, architecture_);
    design_.has_scaled_queries = file_.metadata.find(kScaledQueriesKey) != nullptr;
    if (architecture_.attention_cap > 0)
      design_.attention_cap = settings_.positive(key(kAttentionCap), architecture_.attention_cap);
    if (architecture_.takes_logit_cap) design_.logit_cap = positive_or_zero(kLogitCap, architecture_.logit_cap);
  }

  void read_windows() {
    const int64_t window = size_or_zero(kWindow, architecture_.window);
    const std::vector<bool> pattern = read_pattern();
    if (window == 0) return;
    for (const bool has_window : pattern) design_.windows.push_back(has_window ? std::optional(window) : std::nullopt);
  }

  std::vector<bool> read_pattern() const {
    const GgufValue* value = file_.metadata.find(key(kWindowPattern));
    if (const auto* list = value ? std::get_if<Tensor>(&value->contents) : nullptr; list && list->shape().rank() == 1) {
      if (list->element_count() != design_.layers)
        settings_.fail(key(kWindowPattern), "must have an entry for each layer");
      settings_.ignore({key(kWindowPattern)});
      return list->to_vector<bool>();
    }
    const int64_t period = size_or_zero(kWindowPattern, architecture_.period);
    std::vector<bool> pattern;
    for (int64_t layer = 0; layer < design_.layers; ++layer) pattern.push_back(has_window_in_period(layer, period));
    return pattern;
  }

  void read_rotaries() {
    RotaryDesign plain{.size = settings_.size(key(kRotarySize), design_.head_size),
                       .base = settings_.positive(key(kBase), 10000),
                       .original_context = settings_.size(key(kOriginalContext), design_.context),
                       .amplitude = settings_.positive(key(kAmplitude), 1)};
    if (plain.size % 2 != 0 || plain.size > design_.head_size)
      settings_.fail(key(kRotarySize), "must be even, and within a head");
    if (plain.size < design_.head_size && !architecture_.rotates_part)
      settings_.refuse(key(kRotarySize), "this architecture turns whole heads");
    design_.rotary = scaled(plain);

    if (architecture_.period == 0) return;
    if (!architecture_.windowed_base && !settings_.has(key(kWindowedBase))) return;
    design_.windowed_rotary = architecture_.windowed_base ? plain : *design_.rotary;
    design_.windowed_rotary->base = settings_.positive(key(kWindowedBase), architecture_.windowed_base);
  }

  RotaryDesign scaled(RotaryDesign rotary) const {
    enum Kind : size_t { kNone, kLinear, kYarn, kLongRope };
    constexpr std::string_view kKinds[] = {"none", "linear", "yarn", "longrope"};
    const size_t kind = settings_.choice(key(kScaling), kKinds, "linear");
    const double factor = positive_or_zero(kFactor, positive_or_zero("rope.scale_linear", 0));
    if (kind != kNone && factor != 0) rotary.factor = factor;
    if (rotary.factor != 1) rotary.scaling = RotaryDesign::Scaling::Linear;
    if (kind == kYarn) {
      rotary.scaling = RotaryDesign::Scaling::Yarn;
      rotary.amplitude *= yarn_amplitude(rotary.factor);
      rotary.few_turns = settings_.positive(key("rope.scaling.yarn_beta_slow"), rotary.few_turns);
      rotary.many_turns = settings_.positive(key("rope.scaling.yarn_beta_fast"), rotary.many_turns);
      rotary.rounds_ramp = settings_.flag(key("rope.scaling.yarn_truncate"), true);
      settings_.only(key("rope.scaling.yarn_ext_factor"), "1");
    }

    if (architecture_.takes_long_divisors && has_tensor(kLongDivisorsTensor)) {
      if (rotary.scaling != RotaryDesign::Scaling::None)
        fail_for_tensor(kLongDivisorsTensor, "comes with a second scaling");
      rotary.scaling = RotaryDesign::Scaling::LongRope;
      rotary.divisors = read_divisors(kShortDivisorsTensor, rotary.size / 2);
      rotary.long_divisors = read_divisors(kLongDivisorsTensor, rotary.size / 2);
    } else if (kind == kLongRope) {
      settings_.fail(key(kScaling), fmt::format("needs the tensor \"{}\"", kLongDivisorsTensor));
    } else if (architecture_.takes_divisors && has_tensor(kDivisorsTensor)) {
      rotary.divisors = read_divisors(kDivisorsTensor, rotary.size / 2);
    }
    return rotary;
  }

  std::vector<double> read_divisors(const char* name, int64_t pairs) const {
    const GgufTensor* tensor = file_.find(name);
    if (!tensor) fail_for_tensor(name, "is missing");
    if (tensor->shape() != Shape{pairs})
      fail_for_tensor(name, fmt::format("must have {} numbers, one for each pair", pairs));
    const std::vector<double> divisors = tensor->numbers().to_vector<double>();
    for (const double divisor : divisors)
      if (!std::isfinite(divisor) || divisor <= 0) fail_for_tensor(name, "must hold finite, positive numbers");
    return divisors;
  }

  const GgufFile& file_;
  const Architecture& architecture_;
  std::string prefix_;
  Settings settings_;
  DecoderDesign design_;
};

}  // namespace

DecoderDesign read_design(const GgufFile& file, const Architecture& architecture, const std::string& origin,
                          std::span<const std::string> ignored) {
  return DesignReader(file, architecture, origin).read(ignored);
}

double implied_attention_scale(const DecoderDesign& design, const Architecture& architecture) {
  const bool is_odd = design.layers == architecture.layers_of_odd_scale && design.width >= design.heads;
  const int64_t size = is_odd ? design.width / design.heads : design.head_size;
  return 1 / std::sqrt(size);
}

}  // namespace cotan::models
