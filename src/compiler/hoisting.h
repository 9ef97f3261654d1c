// Splitting off the work that depends only on parameters which the graph never updates.
#pragma once

#include "compiler/backend.h"

namespace cotan {

/// For each node, whether it depends only on constants and on parameters that the graph never updates.
std::vector<bool> frozen_nodes(const Graph& graph);

struct HoistedValue {
  std::string key;                  ///< A hash of the whole computation. On one device, equal keys give equal bits.
  std::vector<std::string> params;  ///< What it is computed from.
};

struct HoistedGraph {
  /// Has only the inputs and parameters that it reads or updates, and then a parameter for each hoisted value.
  /// None of those is bound.
  Graph main;
  /// Has an output for each hoisted value.
  Graph prologue;
  /// Ends with the assumptions, for which `main` has no parameters. The others' keys all differ.
  std::vector<HoistedValue> values;
};

struct HoistOptions {
  CompileOptions compiled;  ///< What the prologue will be compiled with.
  size_t assumptions = 0;   ///< So many of the graph's last outputs go to the prologue alone.
  bool enabled = true;      ///< Without this, nothing else does.
};

/// Views stay behind, since they are free, and so does whatever is much larger than what it is made from.
HoistedGraph hoist(const Graph& graph, const HoistOptions& options = {});

/// Whether an assumption holds, given its value on any device.
bool is_all_true(const Tensor& assumption);

/// Divides some outputs of a prologue, which ascend, into a few dozen parts that read and write about as many bytes
/// each, but no fewer than `least_bytes`. Outputs that share something large are in one part.
std::vector<std::vector<size_t>> divide_outputs(const Graph& prologue, const std::vector<size_t>& outputs,
                                                size_t least_bytes);

/// The part of a prologue that computes these outputs, with only the parameters that it reads.
Graph select_outputs(const Graph& prologue, const std::vector<size_t>& outputs);

}  // namespace cotan
