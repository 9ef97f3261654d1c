// Which parameters are trained: patterns, and what the options make of them.
#pragma once

#include "cotan/trainer.h"
#include "ir/graph_state.h"
#include "transforms/training_mode.h"

namespace cotan {

using Patterns = std::vector<std::string>;
std::string to_string(const Patterns& patterns);  ///< "[a*, b]"

/// Whether one of the patterns matches the parameter's name or an alias.
bool matches(const Patterns& patterns, const Graph::Param& param);
/// Throws, naming `option`, for a pattern that matches none of `params`.
void require_matches(const Patterns& patterns, const std::vector<Graph::Param>& params, std::string_view option);

/// Throws for patterns that cannot do what they ask in this model.
void check_patterns(const Graph& model, const TrainerOptions& options);

enum class Treatment { Frozen, Trained, Adapted };
/// `Adapted` is for LoRA, if the parameter turns out to be a weight that it can adapt.
Treatment treatment_of(const Graph::Param& param, const TrainerOptions& options);

/// Why the optimizer does not update the parameter, should that be so. `model` tells whether a layer does.
std::string reason_to_leave_out(const Graph::Param& param, const Graph& model, const TrainerOptions& options);

/// Whether the patterns leave a batch norm alone: none of its weights is chosen, or its statistics are frozen by name.
bool is_frozen(const RunningNorm& norm, const TrainerOptions& options);

}  // namespace cotan
