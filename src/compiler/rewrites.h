// The rewrites that a backend may run in `prepare`, in the order given here. Each expects a simplified graph.
// They may leave dead nodes, and give the graph back untouched if it has nothing for them.
#pragma once

#include "cotan/graph.h"

namespace cotan {

/// What becomes of a layer norm along an image's one spatial axis, as which an exporter's instance norm may arrive.
enum class NormsAlongLines : uint8_t { Kept, AsGroupNorms };

/// Makes every convolution, pool and batch norm `channels_last`. The transposes that this takes are pushed through the
/// ops between them until they cancel, so that a network converts once on the way in and at most once on the way out.
Graph to_channels_last(Graph graph, NormsAlongLines norms = NormsAlongLines::Kept);

/// Turns the transpose of a matmul into the matmul of the transposes, where nothing else reads it. A matmul takes any
/// strides for nothing, and its result is then in the order that its readers want: that of the weights, for a gradient.
Graph orient_products(Graph graph);

/// A scaled matrix cannot give its source back, so that stays in memory beside it.
enum class LargeMatrices : uint8_t { Scaled, Kept };

/// Moves per-channel scales that follow a convolution or matmul into its weights, and gathers the shifts into one bias,
/// where all of them are frozen. Hoisting then computes both once. Inference batch norm is the usual case.
/// That is right only for moderate scales, so it adds an output for each fold: an assumption, as `Backend` describes.
Graph fold_channel_scales(Graph graph, bool may_assume = true, LargeMatrices large = LargeMatrices::Scaled);

/// A target that `runs_formulas` shares its long totals among threads as they are.
enum class LongTotals : uint8_t { Split, Kept };

/// Splits each reduction of a few very long rows in two, so that the first half has rows enough for every thread.
Graph split_long_reductions(Graph graph, LongTotals totals = LongTotals::Split);

}  // namespace cotan
