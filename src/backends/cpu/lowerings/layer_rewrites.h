// The rewrites that spare a convolutional network its trips to memory, in the order in which they run.
#pragma once

#include "cotan/graph.h"

namespace cotan::cpu {

// These two see channels first.

/// A graph whose only window is a 1x1 convolution gets a matmul in its place, and so converts no layouts.
Graph multiply_lone_pointwise(Graph graph);

/// Makes each shuffle of channels one pass, channels last, that reads the parts of a concat where they lie.
Graph interleave_shuffles(Graph graph);

// These two see channels last.

/// Turns a resize that repeats each pixel into one broadcast, and its gradient into one sum of slices.
Graph spell_out_repeats(Graph graph);

/// In training, scales the filters of the 1x1 convolution after a squeeze-and-excitation, and not its large image.
Graph move_gates_into_filters(Graph graph);

// The others see channels last, with scales already folded.

/// Moves an average pool in front of the 1x1 convolution that it follows, which then has fewer pixels.
Graph pool_before_pointwise(Graph graph);

/// Joins each depthwise or narrowly grouped convolution with its neighbours, where a `LayerChain` suits them.
Graph chain_layers(Graph graph, int threads);

/// Lets a 1x1 convolution make its own input in cache: from the parts of a concat, through a norm and an activation, or
/// times the scale of squeeze-and-excitation.
Graph join_inputs(Graph graph, int threads);

}  // namespace cotan::cpu
