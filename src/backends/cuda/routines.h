// Choosing among the ways in which a library can do one thing.
#pragma once

#include "backends/cuda/site.h"

namespace cotan::cuda {

/// `run` takes its workspace after its other arguments.
struct Routine {
  size_t workspace_bytes = 0;
  HostCall run;
};

/// In the library's order of preference. Each builds its routine, which may be slow, or fail and give nothing.
using Candidates = std::vector<std::function<std::optional<Routine>()>>;

struct LibraryCall {
  std::string key;  ///< Equal for calls that have the same candidates, with the library's version.
  Arguments arguments;
  double flops = 0;  ///< Candidates are timed only where there is enough work for the choice to matter.
  std::function<Candidates()> list;
  /// The argument that a fused relu writes, if any. Many kernels' relu turns NaN into 0, so each is tried for that.
  std::optional<size_t> relu_result;
};

/// Adds the fastest candidate to the step, or gives false if there is none. Equal calls share a routine, and the choice
/// is kept on disk with the card's name.
bool call_fastest(Site& site, const LibraryCall& call);

/// Drops the routines that no program holds. The card must be current, and have finished its work.
void forget_routines(Card& card);

}  // namespace cotan::cuda
