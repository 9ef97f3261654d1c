// Splitting off the work that depends only on parameters which the graph never updates.
#pragma once

#include "cotan/graph.h"

namespace cotan {

/// For each node, whether it depends only on constants and on parameters that the graph never updates.
std::vector<bool> frozen_nodes(const Graph& graph);

struct HoistedValue {
  std::string key;                  ///< A hash of the whole computation. Equal keys give equal values, in any graph.
  std::vector<std::string> params;  ///< What it is computed from.
};

struct HoistedGraph {
  /// Has only the inputs and parameters that it reads or updates, and then a parameter for each hoisted value.
  /// None of those is bound.
  Graph main;
  /// Has an output for each hoisted value.
  Graph prologue;
  std::vector<HoistedValue> values;
};

/// Views stay behind, since they are free, and so does whatever is much larger than what it is made from.
/// Without `enabled`, nothing is hoisted.
HoistedGraph hoist(const Graph& graph, bool enabled = true);

/// The part of a prologue that computes these outputs, with only the parameters that it reads.
Graph select_outputs(const Graph& prologue, const std::vector<size_t>& outputs);

}  // namespace cotan
