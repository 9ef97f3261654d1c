// Other ways to spell a loop: step by step, as a scan, or as a loop of shorter loops.
#pragma once

#include "ops/rewrite.h"

namespace cotan {

/// A scan's results from a copy of its body for each step, whose nodes go through `rule`.
Values unroll_scan(const Application& op, const RewriteRule& rule = nullptr);

/// A cond's results from both its branches, which is right only if neither can fault.
Values select_between_branches(const Application& op);

/// A longer bound stands for none, as the largest integer does in a file.
inline constexpr int64_t kLongestBound = int64_t{1} << 32;

/// A `While` that has a bound, as a scan of that length whose steps do nothing once the predicate is false.
Node as_scan(const Node& bounded);

/// For a device that has no loops: unrolls them, and computes both branches of a cond. A loop stays if it has no
/// bound, or would come to more than `kMostUnrolledNodes`.
Graph without_bodies(const Graph& graph);
inline constexpr int64_t kMostUnrolledNodes = 1 << 21;

/// The results of a loop of a known length, from a loop that recomputes, each of whose steps takes `every` of these.
Values with_checkpoints(const Application& op, int64_t every);

enum class Checkpoints { LongBounds, AllLoops };
/// Readies a graph's loops for a gradient. A long one gets a checkpoint at about every square root of its length.
/// That always pays for a bound, which few runs reach.
Graph with_checkpoints(Graph graph, Checkpoints which);

}  // namespace cotan
