// Noise that is part of a model, as in a VAE or a speech synthesiser. Unlike dropout, it is drawn in evaluation too.
#pragma once

#include "cotan/graph.h"

namespace COTAN_PUBLIC cotan {

/// The optional input of a model that draws noise, an i64 scalar. A seed gives the same numbers on every device, up to
/// rounding, and another seed needs no new compiling. A run that is given none draws a fresh one.
inline constexpr const char* kSeedInput = "random/seed";

/// A key for the random ops that depends on the run's seed, on `name`, on how often the builder has asked for that
/// name, and on the step of each loop around it. In a `Trainer` the trainer's seed takes the place of the run's.
Value noise_key(Graph& graph, const std::string& name);

}  // namespace cotan
