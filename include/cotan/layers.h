// Layers that differ between training and evaluation, and a new head for a trained model.
#pragma once

#include "cotan/func.h"
#include "cotan/losses.h"

namespace COTAN_PUBLIC cotan {

/// Whether a builder is being run for a `Trainer`'s step, also under a transform such as `vmap` or `grad`. All other
/// calls, `Trainer::evaluate` too, are evaluation.
bool is_training(const Graph& graph);

/// A key for the random ops that depends only on the trainer's seed, the batch's number, `name`, and how often the
/// builder has asked for that name. In evaluation, only on the last two.
Value random_key(Graph& graph, const std::string& name);

/// Dropout with `random_key(name)` in training, and `x` itself in evaluation.
Value dropout_layer(const Value& x, double rate, const std::string& name);

struct BatchNormLayerOptions {
  double eps = 1e-5;
  double momentum = 0.1;  ///< The share of each batch in the running statistics, whose variance is the unbiased one.
  bool frozen = false;    ///< Trains as in evaluation, unless `TrainerOptions::update_statistics` is set.
};
/// In training, normalises with the batch's statistics and moves the parameters `mean` and `variance` towards them.
/// In evaluation, normalises with those parameters. So it does if the trainer's patterns freeze it, and for a batch of
/// one row among larger ones.
Value batch_norm_layer(const Value& x, const Value& gamma, const Value& beta, const Value& mean, const Value& variance,
                       BatchNormLayerOptions options = {});
/// The same with new parameters: `NAME.weight`, `NAME.bias`, `NAME.running_mean` and `NAME.running_var`.
Value batch_norm_layer(const Value& x, const std::string& name, BatchNormLayerOptions options = {});

/// How the positions of a sequence or an image become one row for each sample. Padding is left out, on either side.
enum class Pooling { None, Mean, First };

struct HeadOptions {
  Pooling pooling = Pooling::None;
  uint64_t seed = 0;
  /// What the head is to predict. By default a `Trainer` whose loss reads it says so, and then the trained weights.
  std::optional<LossKind> loss;

  // For where the graph and the names of its inputs do not tell. A mask that the model lacks becomes an i64 input.
  std::optional<std::string> mask;          ///< The input that is nonzero for real positions, or "" to pool all.
  std::optional<std::string> padding_mask;  ///< Or the one that is nonzero for padding.
  std::optional<int64_t> channel_axis;      ///< Of the output that a head is appended to.
};
/// Replaces the linear layer or 1 x 1 convolution that gives the model's scores, with the arithmetic after it, and
/// keeps the output's name and the model's choice of positions. If there is none, appends one with the output `logits`,
/// or `scores` behind an activation. The other outputs are dropped.
/// Where the old layer gave probabilities the new one does too, by the activation that suits the loss.
/// The parameters are `new_head.weight` and `new_head.bias`, or `new_head2` and on where those are taken.
/// A `Trainer` always trains them.
Func with_new_head(const Func& model, int64_t classes, HeadOptions options = {});

}  // namespace cotan
