// Optimizers, which are fragments of graph and so run on every device, and schedules for their learning rate.
#pragma once

#include <functional>
#include <map>

#include "cotan/graph.h"

namespace COTAN_PUBLIC cotan {

// The default rates suit fine-tuning; a model that starts from random weights usually wants ten times as much.
// SGD and Adam add weight decay to the gradient, and the others decouple it.

struct SGD {
  double lr = 1e-2;
  double momentum = 0;
  bool nesterov = false;
  double weight_decay = 0;
};
struct Adam {
  double lr = 1e-4;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0;
};
struct AdamW {
  double lr = 1e-4;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0.01;
};
struct Lion {
  double lr = 1e-5;
  double beta1 = 0.9;
  double beta2 = 0.99;
  double weight_decay = 0;
};
/// Orthogonalised Nesterov momentum for matrices and filters, and AdamW for the rest. A matrix's update is scaled by
/// 0.2 sqrt(max(rows, columns)), which makes it as large as AdamW's, so that one learning rate serves both.
struct Muon {
  double lr = 1e-4;
  double momentum = 0.95;
  double weight_decay = 0.01;
  std::vector<std::string> adamw_for;  ///< Patterns for matrices that get AdamW too, such as embeddings.
};

/// One parameter in one step, as an optimizer's rule sees it. All the values have the parameter's element type.
struct ParamStep {
  std::string name;
  Value param;
  Value gradient;  ///< Averaged and clipped.
  Value lr;        ///< A scalar, with the schedule applied.
  Value count;     ///< A scalar: 1 in the first update. Skipped steps are not counted.

  /// What the rule last kept under `slot`: at first, zeros of the parameter's shape.
  Value state(const std::string& slot) const;
  /// Keeps `value` for the next step, and gives it back.
  Value keep(const std::string& slot, const Value& value);

  /// What `Optimizer::with_weight_decay` has set for this parameter, or else `usual`.
  double weight_decay(double usual);

  std::map<std::string, Value> kept;  ///< What `keep` has been given, by slot.
  std::optional<double> own_decay;
  bool is_decay_heeded = false;
};

struct Optimizer {
  /// Gives the parameter's next value. It is called for each trained parameter whenever a step is compiled.
  using Rule = std::function<Value(ParamStep& step)>;

  /// `name` stands for the rule and its settings in checkpoints.
  Optimizer(std::string name, double lr, Rule rule);
  Optimizer(const SGD& settings);
  Optimizer(const Adam& settings);
  Optimizer(const AdamW& settings);
  Optimizer(const Lion& settings);
  Optimizer(const Muon& settings);

  /// Gives the parameters that match a pattern, as in `TrainerOptions`, a rate of their own. The schedule and
  /// `Trainer::set_lr` change it in proportion. Of several patterns that match, the last holds.
  [[nodiscard]] Optimizer with_lr(const std::string& pattern, double rate) const;
  /// Likewise, such as 0 for `*.bias`.
  [[nodiscard]] Optimizer with_weight_decay(const std::string& pattern, double decay) const;

  struct Override {
    std::string pattern;
    double value = 0;
  };
  std::string name;
  double lr;
  Rule rule;
  std::vector<Override> rates, decays;
};

enum class Decay { None, Cosine, Linear, Step };

/// A factor on the learning rate: a linear warm-up, and then a decay. For any other, see `Trainer::set_lr`.
struct Schedule {
  int64_t warmup_steps = 0;
  Decay decay = Decay::None;
  /// The length of the decay, or for `Step` of each stair. In `Trainer::fit`, 0 means the rest of the run.
  int64_t decay_steps = 0;
  double decay_to = 0;  ///< The final factor, or for `Step` the factor from one stair to the next.

  /// The first step is 0.
  double factor(int64_t step) const;
};

}  // namespace cotan
