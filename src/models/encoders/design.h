// The plain description that drives the one encoder builder. A family is a way of filling it from a configuration.
//
//   x = the embedded tokens, or the embedded patches of a picture behind a class token
//   for each layer, with the norms after:    x = attention_norm(x + attend(x));   x = mlp_norm(x + mlp(x))
//                   with the norms before:   x += attend(attention_norm(x));      x += mlp(mlp_norm(x))
//   outputs = head(final_norm(x))
#pragma once

#include <variant>

#include "cotan/nn.h"
#include "models/settings.h"

namespace cotan::models {

/// The modules' names, which by default are BERT's. An encoder lacks those that are empty.
struct EncoderNames {
  std::string prefix = "bert.";          ///< A model with a head has it before all names but the head's.
  std::string layers = "encoder.layer";  ///< Then come a dot, the layer's number, a dot, and the names below.

  std::string query = "attention.self.query", key = "attention.self.key", value = "attention.self.value";
  std::string output = "attention.output.dense", attention_norm = "attention.output.LayerNorm";
  std::string up = "intermediate.dense", down = "output.dense", mlp_norm = "output.LayerNorm";
  std::string attention_gain, mlp_gain;  ///< Vectors that scale each branch.

  std::string final_norm;
  std::string pooler = "pooler.dense";
};

struct TokenInput {
  int64_t vocabulary = 0, positions = 0;
  int64_t types = 0;  ///< With fewer than two, the model takes no `token_type_ids`.
  std::optional<int64_t> padding_token;
  /// As in RoBERTa: padding has the position `padding_token`, and the other tokens count on from there.
  bool counts_past_padding = false;
};

struct PictureInput {
  int64_t channels = 0;
  Ints size, patch;      ///< Height and width.
  bool resizes = false;  ///< Takes any size, by resizing the table of positions.
};

/// What the published heads of a family are made of.
struct HeadDesign {
  // Over the vocabulary: `projector(norm(activation(transform(x)))) + bias`.
  std::string transform = "cls.predictions.transform.dense", norm = "cls.predictions.transform.LayerNorm";
  std::string projector = "cls.predictions.decoder", bias = "cls.predictions.bias";
  Activation transform_activation = Activation::Gelu;
  bool is_tied = true;

  // For a whole text: `classifier(activation(summary(first token)))`, where no `summary` stands for the pooler.
  std::string summary, classifier = "classifier";
  Activation summary_activation = Activation::Tanh;
  int64_t summary_width = 0;
  bool reads_mean = false;  ///< A picture's classifier reads the patches' mean beside the class token.

  double summary_dropout = 0, classifier_dropout = 0, token_dropout = 0, answer_dropout = 0;
};

struct EncoderDesign {
  std::string family;      ///< The `model_type`.
  std::string class_name;  ///< How the names of its classes begin in Transformers.
  EncoderNames names;
  std::variant<TokenInput, PictureInput> input;
  HeadDesign head;

  int64_t layers = 0, width = 0, heads = 0, mlp_width = 0;
  double eps = 1e-12;
  Activation activation = Activation::Gelu;
  bool is_gated = false;  ///< `up` gives two halves, and the activation of the first multiplies the second.
  bool norms_first = false;
  bool has_query_key_value_bias = true;

  double embedding_dropout = 0, attention_dropout = 0, output_dropout = 0, mlp_dropout = 0;
  double branch_dropout = 0;  ///< Of a whole branch, for each sample.
};

/// The `model_type`s that `design_encoder` knows.
std::vector<std::string> encoder_families();
/// Reads a config.json as Transformers does.
EncoderDesign design_encoder(const Settings& config);

}  // namespace cotan::models
