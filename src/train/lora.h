// LoRA: a frozen weight W acts as W + (alpha / rank) B A, with A [rank, in] and B [out, rank] trained in its place.
#pragma once

#include "cotan/trainer.h"

namespace cotan {

inline constexpr const char* kLoraA = ".lora_a";
inline constexpr const char* kLoraB = ".lora_b";

struct Adapter {
  Graph::Param weight;
  int input_axis = 0;  ///< The weight's axis that its matmuls sum over.

  std::string a_name() const { return weight.name + kLoraA; }
  std::string b_name() const { return weight.name + kLoraB; }
};

/// Throws if a matmul's weight is quantised: a merged update could not be written back to it.
/// It needs the graph as the model built it, before constants are folded.
void refuse_integer_weights(const Graph& model);

/// The weights that get an adapter. Throws if there are none.
std::vector<Adapter> choose_adapters(const Graph& model, const TrainerOptions& options);

/// Adds the low-rank path beside each matmul that reads an adapted weight, so that no full-size gradient is computed.
Graph insert_adapters(const Graph& model, const std::vector<Adapter>& adapters, const TrainerOptions& options);

/// The weight with its update added.
Tensor merge_adapter(const Adapter& adapter, const Tensor& a, const Tensor& b, const TrainerOptions& options);

}  // namespace cotan
