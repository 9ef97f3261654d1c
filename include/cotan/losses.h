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

/// What a loss trains a model to predict, which decides the activation that a new head ends in.
enum class LossKind {
  Other,
  Classes,     ///< One of several.
  Binary,      ///< Yes or no, for each element.
  Regression,  ///< Any number.
};

/// Any function of a model's outputs. It declares its targets as inputs of the graph, as a `Func`'s builder would,
/// and like one it is kept and called for each new signature: capture by value.
struct Loss {
  using Terms = std::function<LossTerms(Graph& graph, const Values& outputs)>;

  /// `name` stands for the loss and its settings in checkpoints.
  Loss(std::string name, Terms terms, LossKind kind = LossKind::Other)
      : name(std::move(name)), terms(std::move(terms)), kind(kind) {}
  /// The mean of the elements of what `function` returns. A scalar counts once for each row of the first output.
  Loss(std::string name, std::function<Value(Graph& graph, const Values& outputs)> function);

  std::string name;
  Terms terms;
  LossKind kind = LossKind::Other;
};

// These read the first output that has a gradient (see `Func::with_outputs`) and the entry of the batch called
// `target`, which may also be an input of the model. What that output holds, and which of its axes has the classes,
// they find from the graph. The options are for where it does not tell.

/// What a classifier's output holds.
enum class Scores { Logits, Probabilities, LogProbabilities };

struct CrossEntropyLossOptions {
  int64_t ignore_index = -100;
  double label_smoothing = 0;
  std::optional<Scores> scores;
  std::optional<int64_t> class_axis;
  /// Whether position i predicts the target at i + 1. By default it does if the targets repeat the input tokens, and
  /// does not if they are those tokens already shifted. Where they are neither, only `next_token_loss` shifts.
  std::optional<bool> shift;
};
/// Targets are class numbers, in the output's shape without the class axis, or probabilities in its whole shape.
Loss cross_entropy_loss(const std::string& target, CrossEntropyLossOptions options = {});
/// Position i of the output [batch, length, C] predicts position i + 1 of the targets. Where the batch has an
/// `attention_mask`, a pair counts only if both positions are unmasked. If `target` is an input of the model and the
/// batch has `labels`, those are the targets.
Loss next_token_loss(const std::string& target, CrossEntropyLossOptions options = {});
/// Mean squared error. The shapes must match, apart from a trailing 1.
Loss mse_loss(const std::string& target);

struct BceLossOptions {
  std::optional<Scores> scores;
};
/// Binary cross-entropy, against targets from 0 to 1. The shapes must match, apart from a trailing 1.
Loss bce_loss(const std::string& target, BceLossOptions options = {});

struct ContrastiveLossOptions {
  /// The output's rows come in groups of so many: an anchor, its match, and then texts that do not match it.
  int64_t group = 2;
  double scale = 20;  ///< Multiplies the cosines.
};
/// Draws each anchor's embedding towards its match's, and away from all the batch's other candidates.
Loss contrastive_loss(ContrastiveLossOptions options = {});

}  // namespace cotan
