// The plain description that drives the one decoder builder. A family is a way of filling it from a configuration.
//
//   x = embedding(tokens) * embedding_scale + position_embedding(positions)
//   for each layer:   x += attention_result_norm(output(attend(query, key, value of attention_norm(x))))
//                     x += mlp_result_norm(down(activation(gate) * up of mlp_norm(x)))
//   logits = head(final_norm(x))
#pragma once

#include "cotan/nn.h"
#include "models/decoder.h"
#include "models/rotary_design.h"
#include "models/weights.h"

namespace cotan::models {

/// The modules' names, which by default are Llama's. A decoder lacks those that are empty.
struct DecoderNames {
  /// What may come before all names but the head's. The first that the weights have is taken.
  std::vector<std::string> prefixes = {"model.", ""};
  std::string embedding = "embed_tokens";
  std::string position_embedding;
  std::string layers = "layers";  ///< Then come a dot, the layer's number, a dot, and the names below.

  std::string attention_norm = "input_layernorm";
  std::string query_key_value;  ///< One matrix, in place of the next three.
  std::string query = "self_attn.q_proj", key = "self_attn.k_proj", value = "self_attn.v_proj";
  std::string query_norm, key_norm;  ///< Over each head, before the rotation.
  std::string output = "self_attn.o_proj";
  std::string attention_result_norm;

  std::string mlp_norm = "post_attention_layernorm";
  std::string gate_up;                 ///< One matrix, in place of the next two.
  std::string gate = "mlp.gate_proj";  ///< Without a gate, the activation is applied to `up`.
  std::string up = "mlp.up_proj", down = "mlp.down_proj";
  std::string mlp_result_norm;

  std::string final_norm = "norm";
  std::vector<std::string> head_prefixes = {""};
  std::string head = "lm_head";
  /// Tensors that files may have and that no layer reads, as for `Weights::finish`.
  std::vector<std::string> leftovers = {"*.rotary_emb.inv_freq"};
};

struct DecoderDesign {
  std::string family;  ///< The `model_type`.
  DecoderNames names;

  int64_t vocabulary = 0, context = 0, layers = 0;
  int64_t width = 0, mlp_width = 0;
  int64_t heads = 0, key_heads = 0, head_size = 0;

  NormDesign norm = {.kind = NormDesign::Kind::Rms};
  Activation activation = Activation::Silu;
  bool has_query_key_value_bias = false, has_output_bias = false, has_mlp_bias = false;
  bool has_transposed_matrices = false;  ///< Those in the layers are [inputs, outputs].
  bool has_tied_head = false;
  double embedding_scale = 1;

  std::optional<double> attention_scale;    ///< 1 / sqrt(head_size) by default.
  bool divides_scale_by_depth = false;      ///< By the layer's number, counted from 1.
  bool has_scaled_queries = false;          ///< They make up for another scale, which a GGUF file could not state.
  double attention_cap = 0, logit_cap = 0;  ///< Above 0, x becomes cap * tanh(x / cap).
  /// For each layer, or for none: a query sees only keys fewer than this many places back.
  std::vector<std::optional<int64_t>> windows;

  std::optional<RotaryDesign> rotary;
  std::optional<RotaryDesign> windowed_rotary;  ///< For the layers that have a window, if theirs differs.

  double embedding_dropout = 0, attention_dropout = 0, residual_dropout = 0;
  /// The row of the embedding that looking it up gives no gradient.
  std::optional<int64_t> padding_token;
  Tokens end_tokens;
};

/// The `model_type`s that `design_decoder` knows.
std::vector<std::string> decoder_families();
/// Reads a config.json as Transformers does. The caller then calls `require_all_known`.
DecoderDesign design_decoder(const Settings& config);

/// Takes the layers from `weights`, and finishes those. Throws if the design contradicts itself or the tensors.
Decoder build_decoder(DecoderDesign design, Weights& weights);

}  // namespace cotan::models
