// How a Trainer tells a builder that it is training, and what the builder's layers leave for it in return.
#pragma once

#include <map>
#include <string_view>

#include "cotan/layers.h"
#include "cotan/losses.h"

namespace cotan {

/// An annotation on the graph that a model is being built in.
struct Mode {
  std::optional<ValueId> key;  ///< Only in training.
  bool update_statistics = false;
  /// The graph holds one part of the batch and will be mapped over all, so batch statistics have to wait.
  bool is_partial = false;
  std::map<std::string, int64_t> key_requests;
  LossKind loss = LossKind::Other;  ///< What the model is trained for, in evaluation too.
};

/// The graph's mode, which is evaluation until it is changed.
Mode& mode_of(Graph& graph);

/// In a graph that was built with `is_partial` and then mapped, fills in the batch norms that had to wait.
Graph complete_batch_norms(const Graph& mapped);
bool has_waiting_batch_norms(const Graph& graph);

/// A seed that depends on both arguments, and is the same in every release.
uint64_t derive_seed(uint64_t seed, std::string_view purpose);

}  // namespace cotan
