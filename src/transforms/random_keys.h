// Where a graph's random keys come from: the trainer's key in a training step, and otherwise the run's seed.
#pragma once

#include "cotan/noise.h"

namespace cotan {

/// Makes the seed an input, for a builder that may not come to draw with it in every call. A step needs none.
void declare_seed(Graph& graph);
/// For a builder's calls that are not given a seed: this one.
void assume_seed(Graph& graph, uint64_t seed);

/// As `noise_key`, for noise with a seed of its own, which takes the place of the entropy in a fresh one.
Value seeded_noise_key(Graph& graph, const std::string& name, uint32_t own_seed);

/// Whether a loop's body is being built, where a key differs from step to step.
bool is_within_loop(Graph& graph);

/// For a graph that was built apart and is copied into `outer`: its seed, or one for each entry that it was mapped
/// over. Null if the input of `outer` will do as it is.
Value nested_seed(Graph& outer, const Shape& shape);

}  // namespace cotan
