// The seam between the CPU backend and the kernels that run whole nodes, such as matmul and attention.
//
// A lowering sees only f32 where the graph has floats, unless it `takes_f64`, and never an empty operand or result. The
// backend widens f16 and bf16 for it (half_precision.h). It decomposes a composite that no lowering takes, and runs
// such a primitive's plain evaluation.
#pragma once

#include <functional>

#include "backends/cpu/kernels/epilogue.h"
#include "compiler/view.h"
#include "ops/op.h"

namespace cotan::cpu {

/// A node at compile time.
struct Site {
  const Node& node;            ///< For the kind, attributes and result types. Its operand ids mean nothing here.
  std::vector<View> operands;  ///< Contiguous, unless `reads_strided` allowed otherwise.
  std::vector<DType> dtypes;   ///< The operands'.
  int threads;
  /// If the lowering `writes_pitched`: the elements from one row of the first result to the next, or 0 if it is dense.
  int64_t result_pitch = 0;
};

/// The memory of one run of a node.
struct Invocation {
  const void* const* operands;  ///< With the views' offsets applied.
  void* const*
      results;    ///< Dense but for a pitch. Null where `optional_results` allows it and nothing reads the result.
  void* scratch;  ///< Aligned to a cache line.
  const Epilogue& epilogue;

  template <class T = float>
  const T* operand(size_t index) const {
    return static_cast<const T*>(operands[index]);
  }
  template <class T = float>
  T* result(size_t index = 0) const {
    return static_cast<T*>(results[index]);
  }
};

/// A node that is ready to run. It must not refer to its `Site`. The backend adds the node's name to what `run` throws.
struct Routine {
  std::string name;  ///< For plans and profiles.
  size_t scratch_bytes = 0;
  std::function<void(const Invocation&)> run;
};

struct Lowering {
  OpKind kind = OpKind::BackendOp;
  std::function<Routine(const Site&)> lower;

  /// Whether it takes this node. Null takes all. Windows and batch norms are made `channels_last` after this is asked,
  /// and before `lower` is.
  bool (*accepts)(const Node& node, const Types& operands) = nullptr;
  bool takes_f64 = false;
  /// Whether it can read an operand that is not contiguous where it lies. If not, or if null, it gets a copy.
  bool (*reads_strided)(const Node& node, size_t operand, const View& view) = nullptr;
  /// Whether it applies `Invocation::epilogue` to its first result, whose last axis gives the columns.
  bool takes_epilogue = false;
  /// Whether it can write those rows some way apart, as into its part of a concat.
  bool writes_pitched = false;
  /// A bit for each operand whose memory the first result may take over, when both are dense and of one size.
  uint32_t overwritable_operands = 0;
  /// A bit for each result that it can leave out.
  uint32_t optional_results = 0;
  /// A bit for each operand that it reads as f16 or bf16 too.
  uint32_t narrow_operands = 0;
  /// For plans: the operations in the products of a step that `emit_step` adds.
  double flops = 0;

  /// Called before hoisting, on an f32 node with a frozen operand. It may replace the node by `emit_step`s, of which
  /// those with only frozen operands, such as packing, will run once. Giving nothing keeps the node.
  Values (*specialize)(const Application& op, const std::vector<bool>& frozen, int threads) = nullptr;

  /// For a step that packs weights and loses nothing: writes all its operands again from its results, bit for bit. It
  /// writes them dense, whatever views they were read through, and on the calling thread alone. With this, the memory
  /// of the weights is given back once they are packed.
  std::function<void(const void* const* results, void* const* operands)> unpack = nullptr;
};

/// Adds a `BackendOp` node that `lowering` runs. `identity` must tell apart any two steps that could give different
/// results of the same types from the same operands, since hoisted results are shared by it.
Values emit_step(std::string identity, Lowering lowering, const Values& operands, const Types& results);

}  // namespace cotan::cpu
