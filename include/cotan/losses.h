// What a Trainer minimises.
#pragma once

#include <functional>

#include "cotan/graph.h"

namespace COTAN_PUBLIC cotan {

/// A batch's loss as scalars that add up across batches, so that a mean over several of them is exact.
struct LossTerms {
  Value sum;
  Value count;    ///< What `sum` is divided by, such as the number of labels that are not ignored.
  Value correct;  ///< How many of those were predicted rightly. Null where that means nothing.
};

/// Any function of a model's outputs. It declares its targets as inputs of the graph, as a `Func`'s builder would,
/// and like one it is kept and called for each new signature: capture by value.
struct Loss {
  using Terms = std::function<LossTerms(Graph& graph, const Values& outputs)>;

  /// `name` stands for the loss and its settings in checkpoints.
  Loss(std::string name, Terms terms) : name(std::move(name)), terms(std::move(terms)) {}
  /// The mean of the elements of what `function` returns. A scalar counts once for each row of the first output.
  Loss(std::string name, std::function<Value(Graph& graph, const Values& outputs)> function);

  std::string name;
  Terms terms;
};

// These read the model's first output (see `Func::with_outputs`) and the entry of the batch called `target`, which may
// also be an input of the model. All but `mse_loss` use the logits before a final softmax or sigmoid.

struct CrossEntropyLossOptions {
  int64_t ignore_index = -100;
  double label_smoothing = 0;
};
/// For logits [..., C]. Targets are class numbers [...] or [..., 1], or probabilities [..., C].
Loss cross_entropy_loss(const std::string& target, CrossEntropyLossOptions options = {});
/// Position i of logits [batch, length, C] predicts position i + 1 of the targets. Where the batch has an
/// `attention_mask`, a pair counts only if both positions are unmasked.
Loss next_token_loss(const std::string& target, CrossEntropyLossOptions options = {});
/// Mean squared error. The shapes must match, apart from a trailing 1.
Loss mse_loss(const std::string& target);
/// Binary cross-entropy with logits. The shapes must match, apart from a trailing 1.
Loss bce_loss(const std::string& target);

}  // namespace cotan
