// Summing a step's gradients over its workers, in buckets that set out while the backward pass goes on.
#pragma once

#include <map>

#include "ops/all_reduce.h"

namespace cotan {

/// The name of the nodes that fill and start buckets.
inline constexpr const char* kBucketScope = "all_reduce";

/// For each parameter that meets the batch, its place in the forward pass. Gradients come in the opposite order.
using FirstUses = std::map<std::string, size_t>;
FirstUses find_first_uses(const Graph& forward);

/// The sum over all workers of each value times its factor, which may be null. Values go into buckets in their order,
/// so those that are ready first should come first. Those from `last_bucket` on all go into the last.
Values sum_over_workers(const Values& values, const Values& factors, size_t last_bucket,
                        const std::shared_ptr<Collective>& collective);

/// Moves the nodes that fill and start each bucket up to where its last value is made. Backends keep near that order.
Graph start_buckets_early(const Graph& graph);

}  // namespace cotan
