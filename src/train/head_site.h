// Choosing where in a model a new head goes, and which axis of the features there is which.
#pragma once

#include <mutex>

#include "train/output_layer.h"
#include "train/output_range.h"
#include "train/padding.h"
#include "train/score_path.h"

namespace cotan {

/// The activation that a model ends in, or behaves as if it did.
class OldEnding {
 public:
  FinalActivation of(const Value& output);

 private:
  std::mutex mutex_;
  std::optional<OutputRange> range_;
};

/// Where the new layer goes.
struct Site {
  Value features;
  FeatureAxes axes;
  Pooling pooling = Pooling::None;
  bool is_replacement = false;
  FinalActivation old_ending = FinalActivation::None;
  Ints order;                     ///< As in `FinalLayer`.
  std::optional<ScorePath> path;  ///< If the new scores must go the way of the old.
};

FeatureAxes axes_of(const Value& features, std::optional<int64_t> channel_axis, const std::vector<InputSpec>& inputs);

/// In place of the last layer if that can be arranged, and otherwise after the output's logits.
Site choose_site(const Value& output, const std::vector<InputSpec>& inputs, const HeadOptions& options,
                 OldEnding& old_ending);
/// After the output, whose axes cotan 0.1 told by their order.
Site first_release_site(const Value& output, const std::vector<InputSpec>& inputs, const HeadOptions& options);

}  // namespace cotan
