// `Recurrent` and `RecurrentBackward`, each as one kernel that stays on the card for all steps, with the weights in its
// registers.
//
// In both, a step multiplies what the step before passed on by the weights. Forward, each unit passes its hidden value
// and needs a sum for each gate. Backward, it passes each gate's cotangent and needs one sum.
//
// Rows are independent, so they are cut into groups. A team of blocks serves one group in one direction, and each of
// its members has some units: their weights, and their state for all the group's rows.
//
//              member 0   member 1   member 2              a member's weights:     depth, in chunks of 64 bytes
//            +----------+----------+----------+                                  +---------+---------+
//   group 0  |  tile 0  |          |          |  a team      strips of 16 sums   | warp 0  | warp 1  |
//            |  tile 1  |          |          |                                  +---------+---------+
//            +----------+----------+----------+                                  | warp 2  | warp 3  |
//   group 1  |          |          |          |  a team                          +---------+---------+
//            +----------+----------+----------+                                    split 0   split 1
//
// Members pass their values through a ring of slots in L2, and there is no barrier between them. A slot holds a mark
// that no value has until its value arrives, so a reader simply loads until the mark is gone. A team of one uses
// shared memory.
#pragma once

#include "backends/cuda/site.h"
#include "ops/recurrent.h"

namespace cotan::cuda {

struct RecurrentPass {
  RecurrentCell cell;
  bool is_backward;
  DType dtype;
  RecurrentSizes sizes;
};

/// How a pass is cut up, in the terms of the drawing.
struct RecurrentPlan {
  static constexpr int kWarps = 8, kThreads = 32 * kWarps;
  static constexpr int kTileRows = 8;  // the columns of a tensor core's product
  static constexpr int kSlots = 20;    // of the ring, which the kernel explains

  bool has_tensor_cores = false;               ///< For this type. Without them, weights and passed values are f32.
  int64_t units = 0, team = 0;                 ///< Of a member, and the members.
  int64_t groups = 0;                          ///< Of one launch. Further rows take further launches.
  int64_t tiles = 0, rows = 0;                 ///< Of a group, and of a tile.
  int64_t splits = 0, strips = 0, chunks = 0;  ///< The latter two are a warp's.
  int64_t window = 0;                          ///< The chunks that a warp has on their way at once.
  /// Of a thread's vectors of weights, so many are in registers and in shared memory. The rest come from L2 each time.
  int64_t held = 0, near = 0;
  int64_t shared_bytes = 0;

  int64_t vectors() const { return 2 * strips * chunks; }
  int64_t tile_vectors() const { return splits * chunks * 32; }
};

/// The quickest plan by an estimate. Nothing if a library's product for each step would be quicker, or none fits.
std::optional<RecurrentPlan> plan_recurrent(const RecurrentPass& pass, const CardFacts& card);

/// Not in f64. The record may be left out. Without a plan, each step is a product and a kernel for the cells.
void lower_recurrent(Site& site);

}  // namespace cotan::cuda
