// Finding the linear layer that gives a model's scores, behind whatever arithmetic follows it.
#pragma once

#include "train/score_path.h"

namespace cotan {

/// The scores that a predicted label was chosen from, or `output` itself if it is no label.
Value scores_behind(const Value& output);

struct FinalLayer {
  /// What the layer reads, in the shape that the model gave it and not the one that suits a matmul.
  Value features;
  int64_t channel_axis = 0;
  int64_t classes = 0;

  /// Whether only scales, shifts, clips and moves follow it. Anything else may be the activation of a hidden layer.
  bool is_bare = true;
  Ints order;  ///< How its results are transposed on the way to the output.
  std::optional<ScorePath> path;
};
/// The matmul or 1 x 1 convolution, if the output depends on the data through one such layer and no other.
/// `is_pooled` asks for features with their positions apart, even if the output has merged them with the batch.
std::optional<FinalLayer> final_layer(const Value& output, bool is_pooled);

}  // namespace cotan
