// LoRA: a frozen weight W acts as W + (alpha / rank) B A, with A [rank, in] and B [out, rank] trained in its place.
#pragma once

#include <set>

#include "cotan/trainer.h"
#include "ops/weight_updates.h"

namespace cotan {

inline constexpr const char* kLoraA = ".lora_a";
inline constexpr const char* kLoraB = ".lora_b";

struct Adapter {
  Graph::Param weight;
  int input_axis = 0;                    ///< The weight's axis that its matmuls sum over.
  std::optional<UpdatableWeight> offer;  ///< If the model takes an update apart, as it does for any quantized weight.

  bool is_quantized() const { return offer && offer->is_quantized(); }
  std::string a_name() const { return weight.name + kLoraA; }
  std::string b_name() const { return weight.name + kLoraB; }
};

/// Makes the model's quantized weights trainable, which under LoRA means that they may be adapted.
void allow_adapting(Graph& model, std::span<const UpdatableWeight> offered);

/// Adds an adapter for each weight that suits one, among those that no earlier graph has `read`: a batch may take
/// another branch. Throws if the graph reads an adapted weight in another way, or if LoRA would have nothing to train.
void add_adapters(std::vector<Adapter>& adapters, std::set<std::string>& read, const Graph& model,
                  std::span<const UpdatableWeight> offered, const TrainerOptions& options);

/// What to give the model, so that it builds the low-rank paths of its quantized weights itself.
Feeds blank_updates(const std::vector<Adapter>& adapters, const TrainerOptions& options);

/// Adds the low-rank path beside each matmul that reads an adapted float weight, so that no full-size gradient is
/// computed, and puts the adapters in the places of the blank updates.
Graph insert_adapters(const Graph& model, const std::vector<Adapter>& adapters, const TrainerOptions& options);

/// What to give the model, whose parameters are `params`, so that it has the update: the weight with the update added,
/// or the update apart if storing that sum would lose it.
Feeds merge_adapter(const Adapter& adapter, const Tensor& a, const Tensor& b,
                    const std::map<std::string, Tensor>& params, const TrainerOptions& options);

}  // namespace cotan
