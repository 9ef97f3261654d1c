// Batches that are made while a Trainer runs, for data that is not a few tensors.
#pragma once

#include <functional>
#include <map>
#include <optional>

#include "cotan/tensor.h"

namespace COTAN_PUBLIC cotan {

struct Batch {
  Feeds feeds;          ///< The model's inputs and the loss's targets.
  int64_t samples = 0;  ///< For reports, where that is not the number of rows.
};

/// Where a pass over the data begins.
struct EpochStart {
  int64_t epoch = 1;
  uint64_t seed = 0;  ///< For shuffling and augmenting. It follows from the trainer's seed and the epoch.
  bool shuffle = true;
  int64_t skip = 0;  ///< The batches that a resumed run has already taken.
};

/// A run resumes exactly if the same `EpochStart` always gives the same batches.
struct BatchSource {
  /// Gives the epoch's next batch, or nothing after its last. It is called on another thread, a few batches ahead.
  using Next = std::function<std::optional<Batch>()>;

  /// `count` is the number of batches in each epoch. Without it, a schedule that decays needs its `decay_steps`.
  explicit BatchSource(std::function<Next(const EpochStart&)> start, std::optional<int64_t> count = std::nullopt)
      : start(std::move(start)), count(count) {}

  std::function<Next(const EpochStart&)> start;
  std::optional<int64_t> count;
  /// Whatever decides the batches, by name. A checkpoint of a run with other entries is refused.
  std::map<std::string, std::string> identity;
};

}  // namespace cotan
