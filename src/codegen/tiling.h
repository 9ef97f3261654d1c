// How a kernel's domain is shared among the threads of a GPU.
//
// Threads come in groups, which can wait for each other, and a thread works on `lanes` neighbouring positions at once.
// A flat kernel gives each thread one such vector. In any other, a group is `teams` teams of `team_size` threads, and a
// team takes a row at a time: all of it if the kernel reduces rows, and otherwise one tile of it.
#pragma once

#include "codegen/kernel.h"

namespace cotan {

struct GpuLimits {
  int max_group_size = 1024;
  int subgroup_size = 32;  ///< Threads that run in step. Groups are made of whole ones.
  int vector_bytes = 16;   ///< The widest load.
  int most_lanes = 8;      ///< More would spend registers without widening any 16-bit load.
  int processors = 128;    ///< Enough groups are made to keep this many busy.
};

struct Tiling {
  bool is_flat = false;
  int lanes = 1;
  int team_size = 1, teams = 1;  ///< Powers of two.
  int64_t chunks = 1;            ///< The vectors that a thread takes from each row.
  int64_t tiles = 1;             ///< The groups that share a row.
  int64_t splits = 1;            ///< The groups that share the rows of one batch entry and tile.
  bool keeps_values = true;      ///< Whether a row stays in registers between passes, or is computed again in each.
  int64_t group_count = 1;

  int group_size() const { return team_size * teams; }
};

/// Without `may_split`, one group finishes each column reduction.
Tiling choose_tiling(const Kernel& kernel, const GpuLimits& limits, bool may_split = true);

/// Whether an access is the same in every row.
bool ignores_rows(const Kernel& kernel, const Access& access);

/// Stands for the memory that holds the partial results of column reductions.
inline constexpr BufferId kPartials = -2;

/// A kernel whose column reductions are split among groups, and the one that finishes them.
/// In `first`, the stores of those reductions step from one split to the next by their stride on the first row axis.
struct SplitKernel {
  Kernel first, second;
  size_t partials_bytes = 0;
};
SplitKernel split_column_reductions(const Kernel& kernel, int64_t splits);

}  // namespace cotan
