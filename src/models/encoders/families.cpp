// The families of encoders: for each, what its configuration means, and what its modules are called.
#include <algorithm>

#include "models/conventions.h"
#include "models/encoders/design.h"

namespace cotan::models {
namespace {

/// The keys that all families but DistilBERT spell alike.
EncoderDesign usual(const Settings& config, double eps, double dropout) {
  // Not in one initializer: if a later member's throws, GCC 12 destroys `head` twice.
  EncoderDesign design;
  design.layers = config.size("num_hidden_layers", 12);
  design.width = config.size("hidden_size", 768);
  design.heads = config.size("num_attention_heads", 12);
  design.eps = config.positive("layer_norm_eps", eps);
  design.activation = read_activation(config, "hidden_act", "gelu");
  design.attention_dropout = config.rate("attention_probs_dropout_prob", dropout);
  design.embedding_dropout = design.output_dropout = design.mlp_dropout = config.rate("hidden_dropout_prob", dropout);
  design.head.summary_width = design.width;
  return design;
}

TokenInput tokens(const Settings& config, int64_t vocabulary, int64_t padding) {
  TokenInput input{.vocabulary = config.size("vocab_size", vocabulary),
                   .positions = config.size("max_position_embeddings", 512)};
  if (!config.is_null("pad_token_id")) input.padding_token = config.integer("pad_token_id", padding);
  if (input.padding_token.value_or(0) < 0 || input.padding_token >= input.vocabulary) {
    config.fail("pad_token_id", "must be a token of the vocabulary");
  }
  return input;
}

EncoderDesign like_bert(const Settings& config, TokenInput input) {
  EncoderDesign design = usual(config, 1e-12, 0.1);
  input.types = config.size("type_vocab_size", 2);
  design.input = input;
  design.mlp_width = config.size("intermediate_size", 3072);
  design.head.is_tied = config.flag("tie_word_embeddings", true);
  design.head.classifier_dropout = design.head.token_dropout = config.rate("classifier_dropout", design.mlp_dropout);
  config.only("position_embedding_type", R"("absolute")");
  config.ignore({"sbert_ce_default_activation_function", "sentence_transformers"});  // for scores, after the logits
  return design;
}

EncoderDesign bert(const Settings& config) {
  EncoderDesign design = like_bert(config, tokens(config, 30522, 0));
  design.head.transform_activation = design.activation;
  // Google's first files have these, which its own code never read.
  config.ignore({"directionality", "pooler_fc_size", "pooler_num_attention_heads", "pooler_num_fc_layers",
                 "pooler_size_per_head", "pooler_type"});
  return design;
}

EncoderDesign like_roberta(const Settings& config, int64_t vocabulary) {
  TokenInput input = tokens(config, vocabulary, 1);
  if (!input.padding_token) config.fail("pad_token_id", "is needed to count positions");
  input.counts_past_padding = true;
  EncoderDesign design = like_bert(config, input);
  design.names.prefix = "roberta.";
  HeadDesign& head = design.head;
  head.transform = "lm_head.dense";
  head.norm = "lm_head.layer_norm";
  head.projector = "lm_head.decoder";
  head.bias = "lm_head.bias";
  head.summary = "classifier.dense";
  head.classifier = "classifier.out_proj";
  head.summary_dropout = head.classifier_dropout;
  return design;
}

EncoderDesign roberta(const Settings& config) { return like_roberta(config, 50265); }
EncoderDesign xlm_roberta(const Settings& config) { return like_roberta(config, 30522); }

EncoderDesign distilbert(const Settings& config) {
  const Activation activation = read_activation(config, "activation", "gelu");
  const double dropout = config.rate("dropout", 0.1);
  const int64_t width = config.size("dim", 768);
  config.ignore({"sinusoidal_pos_embds", "tie_weights_"});  // the table is stored either way
  return {.names = {.prefix = "distilbert.",
                    .layers = "transformer.layer",
                    .query = "attention.q_lin",
                    .key = "attention.k_lin",
                    .value = "attention.v_lin",
                    .output = "attention.out_lin",
                    .attention_norm = "sa_layer_norm",
                    .up = "ffn.lin1",
                    .down = "ffn.lin2",
                    .mlp_norm = "output_layer_norm",
                    .pooler = ""},
          .input = tokens(config, 30522, 0),
          // With bare braces, GCC 12 would destroy it twice if a later setting is bad.
          .head = HeadDesign{.transform = "vocab_transform",
                             .norm = "vocab_layer_norm",
                             .projector = "vocab_projector",
                             .bias = "vocab_projector.bias",
                             .transform_activation = activation,
                             .is_tied = config.flag("tie_word_embeddings", true),
                             .summary = "pre_classifier",
                             .summary_activation = Activation::Relu,
                             .summary_width = width,
                             .classifier_dropout = config.rate("seq_classif_dropout", 0.2),
                             .token_dropout = dropout,
                             .answer_dropout = config.rate("qa_dropout", 0.1)},
          .layers = config.size("n_layers", 6),
          .width = width,
          .heads = config.size("n_heads", 12),
          .mlp_width = config.size("hidden_dim", 3072),
          .activation = activation,
          .embedding_dropout = dropout,
          .attention_dropout = config.rate("attention_dropout", 0.1),
          .mlp_dropout = dropout};
}

/// One number stands for both.
Ints height_and_width(const Settings& config, std::string_view key, int64_t fallback) {
  Ints sizes = config.has(key) ? config.integers(key) : Ints{fallback};
  if (sizes.size() == 1) sizes.push_back(sizes[0]);
  const auto is_size = [](int64_t size) { return size >= 1 && size <= kLargestSize; };
  if (sizes.size() != 2 || !std::ranges::all_of(sizes, is_size)) config.fail(key, "must be one or two sizes");
  return sizes;
}

EncoderDesign like_vit(const Settings& config, double eps, int64_t patch, bool resizes) {
  EncoderDesign design = usual(config, eps, 0);
  design.input = PictureInput{.channels = config.size("num_channels", 3),
                              .size = height_and_width(config, "image_size", 224),
                              .patch = height_and_width(config, "patch_size", patch),
                              .resizes = resizes};
  design.norms_first = true;
  design.has_query_key_value_bias = config.flag("qkv_bias", true);
  design.names.query = "attention.attention.query";
  design.names.key = "attention.attention.key";
  design.names.value = "attention.attention.value";
  design.names.final_norm = "layernorm";
  return design;
}

EncoderDesign vit(const Settings& config) {
  EncoderDesign design = like_vit(config, 1e-12, 16, /*resizes=*/false);
  design.names.prefix = "vit.";
  design.names.attention_norm = "layernorm_before";
  design.names.mlp_norm = "layernorm_after";
  design.mlp_width = config.size("intermediate_size", 3072);
  design.head.summary_width = config.size("pooler_output_size", design.width);
  design.head.summary_activation = read_activation(config, "pooler_act", "tanh");
  config.ignore({"encoder_stride"});  // of a head that is refused
  return design;
}

EncoderDesign dinov2(const Settings& config) {
  EncoderDesign design = like_vit(config, 1e-6, 14, /*resizes=*/true);
  EncoderNames& names = design.names;
  names.prefix = "dinov2.";
  names.attention_norm = "norm1";
  names.mlp_norm = "norm2";
  names.attention_gain = "layer_scale1.lambda1";
  names.mlp_gain = "layer_scale2.lambda1";
  names.pooler = "";
  design.is_gated = config.flag("use_swiglu_ffn", false);
  names.up = design.is_gated ? "mlp.weights_in" : "mlp.fc1";
  names.down = design.is_gated ? "mlp.weights_out" : "mlp.fc2";
  const double mlp_width = design.width * config.positive("mlp_ratio", 4);
  if (mlp_width > kLargestSize) config.fail("mlp_ratio", "is too large");
  design.mlp_width = static_cast<int64_t>(mlp_width);
  if (design.is_gated) {
    design.mlp_width = (design.mlp_width * 2 / 3 + 7) / 8 * 8;
    design.activation = Activation::Silu;
  }
  design.mlp_dropout = 0;
  design.branch_dropout = config.rate("drop_path_rate", 0);
  design.head.reads_mean = true;
  // The first two are for starting to train, and the others for its use as a backbone.
  config.ignore({"layerscale_value", "use_mask_token", "apply_layernorm", "out_features", "out_indices",
                 "reshape_hidden_states", "stage_names"});
  return design;
}

struct Family {
  std::string_view model_type, class_name;
  EncoderDesign (*read)(const Settings&);
};
constexpr Family kFamilies[] = {
    {"bert", "Bert", bert},          {"dinov2", "Dinov2", dinov2}, {"distilbert", "DistilBert", distilbert},
    {"roberta", "Roberta", roberta}, {"vit", "ViT", vit},          {"xlm-roberta", "XLMRoberta", xlm_roberta},
};

}  // namespace

std::vector<std::string> encoder_families() {
  std::vector<std::string> names;
  for (const Family& family : kFamilies) names.emplace_back(family.model_type);
  return names;
}

EncoderDesign design_encoder(const Settings& config) {
  const std::vector<std::string> names = encoder_families();
  const Family& family =
      kFamilies[config.choice("model_type", std::vector<std::string_view>(names.begin(), names.end()))];
  EncoderDesign design = family.read(config);
  design.family = family.model_type;
  design.class_name = family.class_name;
  return design;
}

}  // namespace cotan::models
