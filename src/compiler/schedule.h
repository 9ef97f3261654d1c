// A graph as a device runs it: steps in order, on buffers that have their places.
//
// `make_schedule` is all that a backend needs to call. It resolves views (tasks.h), fuses (fusion.h), orders the steps
// (ordering.h) and plans the memory (memory_plan.h).
#pragma once

#include "codegen/kernel.h"
#include "cotan/session.h"

namespace cotan {

/// What the shared passes ask of a backend. Nodes that are neither views nor fused become calls.
class Target {
 public:
  virtual ~Target() = default;

  /// Whether its kernels can hold this elementwise op, reduction, gather or iota. They must copy and fill any type.
  virtual bool fuses(const Graph& graph, const Node& node) const = 0;
  /// Whether a call can read an operand through this view, which is not simply a whole buffer. If not, it gets a copy.
  virtual bool reads_in_place(const Graph& graph, const Node& node, size_t operand, const View& view) const = 0;
  /// Whether elementwise work on a call's first result should join its step.
  virtual bool takes_epilogue(const Graph& graph, const Node& node) const = 0;
  /// Whether a call's first result may take over the memory of this operand, when both are dense and of one size.
  virtual bool may_overwrite(const Graph& graph, const Node& node, size_t operand) const = 0;
  /// Whether a call can leave out this result, when nothing reads it.
  virtual bool may_omit(const Graph& graph, const Node& node, size_t result) const = 0;

  size_t alignment = 64;         ///< Of every buffer in the arena.
  int max_kernel_accesses = 24;  ///< Loads and stores in a group, beyond which fusion stops. At least 4.
  /// So much freed memory is kept from reuse, oldest out first. Steps that share none can then run side by side.
  size_t resting_bytes = 0;
  /// Whether its kernels have no registers or bindings to run out of. Its groups in f64 may then be large, and its long
  /// totals are reductions down one column, which any number of threads can share (formulas.h).
  bool runs_formulas = false;
};

enum class Storage : uint8_t { Arena, Input, Parameter, Output, Constant };

struct Place {
  Storage storage = Storage::Arena;
  /// A byte offset in the arena, or an index into the graph's inputs, parameters or outputs, or
  /// `ScheduledGraph::constants`.
  size_t position = 0;

  bool operator==(const Place&) const = default;
};

/// Dense memory for one value. Buffers whose lives do not overlap, or that a step turns into each other, share places.
struct Buffer {
  TensorType type;
  Place place;
};

struct BufferView {
  BufferId buffer = kNoBuffer;
  View view;
};

/// A call, a kernel, or a call and then a kernel: its epilogue.
///
/// An epilogue has no reductions, and its columns are the last axis of the call's first result. Its first instruction
/// loads that result, and no other does. Running it after the call is always right. It may also run block by block as
/// the call finishes them, and the call's result need not reach memory unless `keeps_result`.
struct Step {
  const Node* call = nullptr;  ///< In the graph that was scheduled.
  std::vector<BufferView> operands;
  std::vector<BufferId> results;  ///< `kNoBuffer` for those left out.
  bool keeps_result = true;

  std::optional<Kernel> kernel;
  std::vector<const Node*> nodes;  ///< All that it computes, in the graph's order.

  /// Without repeats. A call's result that its epilogue loads counts only as written.
  std::vector<BufferId> reads() const;
  std::vector<BufferId> writes() const;
};

/// Steps must run in order: the memory plan adds dependencies that buffers alone do not show.
struct ScheduledGraph {
  std::vector<Buffer> buffers;
  std::vector<Tensor> constants;  ///< On the host.
  std::vector<Step> steps;
  size_t arena_bytes = 0;
};

/// The graph has only primitives and what the backend claimed, and must outlive the schedule's pointers to its nodes.
/// Empty tensors have no steps, and only a call that has nothing else to do ever gets one as an operand.
ScheduledGraph make_schedule(const Graph& graph, const Target& target);

/// A step as a plan shows it. `call_name` is the backend's name for what runs its call, if it has one.
Plan::Step describe_step(const ScheduledGraph& schedule, const Step& step, std::string_view call_name);

}  // namespace cotan
