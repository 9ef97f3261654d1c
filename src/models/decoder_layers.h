// A decoder's layers with their weights, and its forward pass.
#pragma once

#include "models/decoder_design.h"

namespace cotan::models {

/// As `DecoderNames` lists them. What the design lacks is null.
struct DecoderLayer {
  std::string name;
  Norm attention_norm;
  Linear query_key_value, query, key, value;
  Norm query_norm, key_norm;
  Linear output;
  Norm attention_result_norm, mlp_norm;
  Linear gate_up, gate, up, down;
  Norm mlp_result_norm;
};

struct DecoderNetwork {
  DecoderDesign design;
  Embedding embedding, position_embedding;
  std::vector<DecoderLayer> layers;
  Norm final_norm;
  Linear head;
};

/// Throws if the design contradicts itself or the tensors.
DecoderNetwork take_network(DecoderDesign design, Weights& weights);

/// The builders of `Decoder::whole` and `Decoder::step`.
void build_whole(const DecoderNetwork& network, Graph& graph);
void build_step(const DecoderNetwork& network, Graph& graph);

}  // namespace cotan::models
