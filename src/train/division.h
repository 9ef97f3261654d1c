// How several workers share a batch, so that they get what one alone would.
#pragma once

#include <list>

#include "runtime/sharding.h"
#include "train/forward.h"

namespace cotan {

struct Division {
  enum Kind {
    InParts,
    TooFewRows,  ///< Or they do not fill the parts of a model that takes a fixed number. One worker takes them all.
    MixesRows,   ///< The same, because of the model or the loss.
  };
  Kind kind = InParts;
  /// What a worker without rows computes on, since it must still take part in every sum.
  int64_t stand_in_rows = 1;
  /// For the loss's sum, its count and how many were right: as `Assembly::share_power`.
  std::array<int, 3> share_powers{};
};

/// Finds the division of each signature of batch, and remembers it.
class Divisions {
 public:
  Divisions(Func model, const Loss& loss, const TrainerOptions& options)
      : model_(std::move(model)), loss_(loss), options_(options) {}

  /// The model takes `unit` rows at a time.
  Division of(const Rows& batch, int64_t unit, bool training);

 private:
  struct Known {
    int64_t rows;
    bool training;
    BatchSignature first_row;
    Division division;
  };
  /// The model and the loss, as their builders made them, with the loss's terms as outputs.
  Graph trace(const Feeds& batch, BatchSignature& signature, bool training) const;
  Division find(const Rows& batch, int64_t unit, Known& known) const;

  const Func model_;
  const Loss& loss_;
  const TrainerOptions& options_;
  std::list<Known> known_;  ///< The most recently used first.
};

}  // namespace cotan
