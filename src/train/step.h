// From a model's graph to that of a whole step: loss, backward pass and optimizer.
#pragma once

#include "cotan/trainer.h"

namespace cotan {

/// The scalar input through which a step gets its learning rate.
inline constexpr const char* kLrInput = "training/lr";

enum class Phase {
  Evaluate,
  Accumulate,  ///< Adds the gradients to those of the batches before.
  Update,
};

/// Makes each trained f16 or bf16 parameter an f32 one of the same name, which is cast where it is read.
Graph with_master_weights(const Graph& model, const TrainerOptions& options);

/// Gives `graph` one output: the loss's sum, its count and, if it has that, how many were right.
void append_evaluation(Graph& graph, const Loss& loss);

/// Gives `graph` the step's updates, and one output: the loss, and 1 if the step was skipped.
/// The parameters that it declares without a value start as zeros. Returns those that the optimizer updates.
std::vector<TrainedParam> append_step(Graph& graph, const Loss& loss, const Optimizer& optimizer,
                                      const TrainerOptions& options, Phase phase);

/// The parameter that holds an optimizer's state for the parameter `name`, and has the type of `like`.
Value declare_state(const std::string& slot, const std::string& name, const Value& like);

}  // namespace cotan
