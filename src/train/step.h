// From a model's graph to that of a whole step: loss, backward pass and optimizer.
#pragma once

#include "cotan/trainer.h"
#include "train/buckets.h"
#include "train/division.h"

namespace cotan {

/// The scalar input through which a step gets its learning rate.
inline constexpr const char* kLrInput = "training/lr";

/// The one through which a worker learns what part of the batch it has. At 0 its rows are stand-ins, and do not count.
inline constexpr const char* kShareInput = "training/share";

/// What a step needs in order to be one worker's among several.
struct Cooperation {
  std::shared_ptr<Collective> collective;
  const FirstUses* first_uses;  ///< The same for all workers, whose graphs may differ with their number of rows.
  Division division;
};

enum class Phase {
  Evaluate,
  Accumulate,  ///< Adds the gradients to those of the batches before.
  Update,
};

/// Makes each trained f16 or bf16 parameter an f32 one of the same name, which is cast where it is read. Its value goes
/// to `values` as it is, unless that has one, or the program of each shape would hold a wide copy of its own.
Graph with_master_weights(const Graph& model, const TrainerOptions& options, std::map<std::string, Tensor>& values);

/// Appends the loss to the model's graph.
LossTerms build_loss(Graph& graph, const Loss& loss);

/// Gives `graph` one output: the loss's sum, its count and, if it has that, how many were right.
void append_evaluation(Graph& graph, const Loss& loss);

/// Gives `graph` the step's updates, and one output: the loss, 1 if the step was skipped, and the loss's count.
/// The parameters that it declares without a value start as zeros. Returns those that the optimizer updates.
/// Other batches have trained `earlier`, which this one need not reach. Their accumulated gradients are applied too.
std::vector<TrainedParam> append_step(Graph& graph, const Loss& loss, const Optimizer& optimizer,
                                      const TrainerOptions& options, Phase phase, const Cooperation* cooperation,
                                      const std::map<std::string, TrainedParam>& earlier);

/// The parameter that holds an optimizer's state for the parameter `name`, and has the type of `like`.
Value declare_state(const std::string& slot, const std::string& name, const Value& like);

}  // namespace cotan
