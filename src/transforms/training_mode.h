// How a builder learns that it is being run for training, and the batch norm that then follows the batches.
#pragma once

#include <set>

#include "cotan/layers.h"

namespace cotan {

/// The operands of a batch norm that keeps running statistics. Gamma and beta may be null.
struct RunningNorm {
  Value gamma, beta, mean, variance;
  BatchNormLayerOptions options;
};

/// The parameters of a run that cotan 0.1 began, as its checkpoint lists them. That release made one parameter of each
/// tensor that a file stores, and dropped nothing in an imported model or under a transform. Such a run goes on so.
struct PinnedParams {
  std::set<std::string> all;
  std::set<std::string> changed;  ///< Trained, adapted, or moved as statistics.
  bool operator==(const PinnedParams&) const = default;
};

/// An annotation on the graph that a model is being built in.
struct Mode {
  enum class Statistics {
    Now,
    Later,   ///< The graph holds one part of the batch and will be mapped over all, so batch norms have to wait.
    Stored,  ///< They would have to wait, but the graph is differentiated first.
  };

  std::optional<ValueId> key;   ///< Only in training.
  bool hides_training = false;  ///< Layers act as in evaluation. The key is then only for a model's own noise.
  std::map<std::string, int64_t> key_requests, noise_requests;
  std::function<bool(const RunningNorm&)> follows_batches;  ///< Only in training.
  Statistics statistics = Statistics::Now;
  bool is_lone_row = false;  ///< The batch has one row where others have several, so it says nothing of their spread.
  const PinnedParams* pinned = nullptr;
  /// A new head pools and ends as in cotan 0.1, whose response is to be compared.
  bool has_first_release_head = false;
  /// If it is not null, takes the names of a file's numbers that were made constants, each with the reason.
  std::map<std::string, std::string>* constants = nullptr;
};

/// The input through which a graph gets its random key.
inline constexpr const char* kKeyInput = "training/key";

/// The graph's mode, which is evaluation until it is changed.
Mode& mode_of(Graph& graph);
const Mode& mode_of(const Graph& graph);

/// Whether the norm uses and tracks the statistics of this graph's batches.
bool follows_batches(const RunningNorm& norm);
/// Normalises with the batch's statistics and moves the running ones if it follows the batches, or else with those.
Value running_batch_norm(const Value& x, const RunningNorm& norm);

/// In a graph that was built with `Statistics::Later` and then mapped, fills in the batch norms that had to wait.
Graph complete_batch_norms(const Graph& mapped);
bool has_waiting_batch_norms(const Graph& graph);

/// As `Graph::update`, but a parameter that is already updated makes both moves.
void add_update(const Value& param, const Value& next);

}  // namespace cotan
