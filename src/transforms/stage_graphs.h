// Cutting a stage out of a graph: all that some values need, less what earlier stages of the call have computed.
#pragma once

#include <functional>

#include "ir/digest.h"
#include "ops/op.h"

namespace cotan {

/// Names each value by all that it is computed from. A call's builder may run several times, and its graph may be
/// transformed. The names tell which values are the same through all that. It follows its graph as that grows.
class ValueNames {
 public:
  /// With another `salt`, whatever depends on a parameter has another name.
  explicit ValueNames(uint64_t salt = 0) : salt_(salt) {}
  void catch_up_with(const Graph& graph);

  Digest operator[](ValueId id) const { return {nodes_[id.node].high, nodes_[id.node].low + id.result}; }
  bool follows_inputs(ValueId id) const { return follows_inputs_[id.node]; }

 private:
  uint64_t salt_;
  std::vector<Digest> nodes_;
  std::vector<bool> follows_inputs_;
};

/// Equal for graphs that compile to the same program.
Digest structure_of(const Graph& graph);

/// The input through which a stage takes the held value at that place in its list.
std::string held_input(size_t place);

struct StageGraph {
  Graph graph;
  std::vector<Digest> reads;  ///< Held values, in the order of their inputs.
};

/// The work that some values of a graph still need.
class StageCut {
 public:
  using IsHeld = std::function<bool(const Digest&)>;
  StageCut(const Graph& graph, const ValueNames& names, IsHeld is_held, const std::vector<ValueId>& wanted);

  /// What it computes on the way and should hand on, so that `needed` will not have to compute it again.
  std::vector<ValueId> worth_keeping(const Values& needed) const;
  /// The results of its costly work that was built before the graph's last guard, and so is the same whatever that saw.
  std::vector<ValueId> early_results() const;

  /// With what is wanted as its outputs, and only the inputs and parameters that it reads.
  StageGraph intermediate() const;
  /// With the graph's outputs, updates and parameters. Its outputs and then its updates must be what is wanted.
  StageGraph last() const;

 private:
  bool is_held(ValueId id) const { return is_held_(names_[id]); }
  /// Adds the value that `id` is a view of, unless there is no point in holding that.
  void keep(ValueId id, std::vector<ValueId>& kept) const;
  /// Gives the copies of what is wanted.
  Values copy_into(StageGraph& stage) const;

  const Graph& graph_;
  const ValueNames& names_;
  IsHeld is_held_;
  std::vector<ValueId> wanted_;
  std::vector<bool> computes_;  ///< For each node.
};

}  // namespace cotan
