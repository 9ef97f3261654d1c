// Telling a builder that its graph is about to be differentiated, where that needs another form of the same values.
#pragma once

#include "ir/graph_state.h"
#include "transforms/training_mode.h"

namespace cotan {

/// In `GraphState::annotations`, put there before a build.
struct Differentiated {};

inline bool is_differentiated(const Graph& graph) {
  return find_annotation<Differentiated>(graph) || mode_of(graph).key;
}

}  // namespace cotan
