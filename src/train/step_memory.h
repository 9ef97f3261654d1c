// What a step takes of its device's memory, and whether there is that much.
#pragma once

#include "cotan/session.h"
#include "platform/free_memory.h"

namespace cotan {

/// In bytes.
struct StepMemory {
  StepMemory(const Graph& step, const Plan& plan, PrecisionPolicy policy);

  size_t frozen = 0;   ///< Weights that stay as they are, packed or not.
  size_t trained = 0;  ///< Those that change, and the optimizer's state.
  size_t working = 0;  ///< Activations and gradients.
};

/// The room that one worker's steps have: the caller's limit, or what was free before the worker first ran.
class MemoryBudget {
 public:
  /// `workers` of this process share the device. `variable_bytes` of what they train are in the host's memory already.
  MemoryBudget(Device device, uint64_t limit, size_t workers, size_t variable_bytes);

  /// Whether it fits, and leaves some room for the rest of the program.
  bool is_ample_for(const StepMemory& step) const;
  /// Throws unless it fits at all, saying by how much it does not, and what to lower.
  void require_room_for(const StepMemory& step, const Feeds& batch, bool recomputes) const;

 private:
  size_t need_of(const StepMemory& step) const;
  /// With what such a step reads, and cotan held before.
  size_t room_for(const StepMemory& step) const;

  Device device_;
  uint64_t limit_;
  size_t workers_;
  FreeMemory free_;
  size_t held_bytes_ = 0, variable_bytes_ = 0;
};

}  // namespace cotan
