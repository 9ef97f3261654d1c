// How a run's epochs were rated, and where the best one's weights are.
#pragma once

#include <map>

#include "cotan/tensor.h"

namespace cotan {

/// "Weights" are all that a step writes but for what only training reads: parameters, LoRA's updates and statistics.
inline bool is_weight(std::string_view variable) { return !variable.starts_with("training/"); }

/// Whatever reads the model reads the stores. So a finished run puts the best weights there, and the next step takes
/// the latest back. Nothing is copied while the two are the same.
///
///              the stores have   `others` has
///   Latest     both              nothing
///   Aside      the latest        the best
///   Shown      the best          the latest
struct Ratings {
  enum class Best { None, Latest, Aside, Shown };

  std::vector<double> values;  ///< For each epoch of the run. What is not finite is NaN.
  Best best = Best::None;
  std::map<std::string, Tensor> others;

  /// For the weights that the stores have after that many epochs, which must be the latest.
  void add(int64_t epochs, double rating);
  /// For a new run. Weights that are shown stay so until it takes a step.
  void forget();
  bool has_any() const;
};

}  // namespace cotan
