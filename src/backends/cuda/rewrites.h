// The CUDA backend's own rewrites. Those that it shares with other GPUs are in codegen/rewrites.h.
#pragma once

#include "backends/cuda/card.h"
#include "compiler/backend.h"

namespace cotan::cuda {

/// All that `Backend::prepare` does for such a card.
Graph prepare_for(const CardFacts& card, Graph graph, const CompileOptions& options = {.may_assume = false});

/// Makes products of a few rows the `BackendOp`s of calls/projection.h, where those take them. Norms and activations
/// must still be whole. Under a mixed policy the rounding around them is left out, since it would only take time.
Graph fit_projections(Graph graph, const CardFacts& card, bool is_mixed);

/// Has f32 products and gathers read frozen weights that are cast from 16 bits as they are stored. No simplification
/// may follow.
Graph fit_narrow_weights(Graph graph, const CardFacts& card, bool allows_tf32);

/// Brings attention's backward op to the forms that calls.h asks for, and has `CachedAttention` follow a mixed policy.
Graph fit_attention(Graph graph, bool is_mixed);

/// Makes the backward pass of a gate between low-rank updates the `BackendOp` of calls/adapted_gate.h, where that takes
/// it. The activations must still be whole.
Graph fit_adapted_gates(Graph graph, const CardFacts& card);

/// Has the backward pass of any other gated layer compute the gate again, in one kernel with its gradients. The
/// activations must still be whole. No simplification may follow.
Graph fit_gates(Graph graph);

/// Has the backward op of an activation after a batch or group norm apply that norm again. No simplification may
/// follow.
Graph fit_normed_activations(Graph graph);

/// Joins the thin products that share a large factor.
Graph fit_thin_products(Graph graph);

/// Keeps the f32 copies of 16-bit values that are sliced or joined out of memory.
Graph fit_halves(Graph graph);

/// Makes products that are added up the `BackendOp`s of calls/product_sum.h, where those gain.
Graph fit_product_sums(Graph graph, const CardFacts& card);

/// Merges gathers by constant tables, turns their gradients into gathers, and has other scatters share no zeros.
Graph fit_lookups(Graph graph);

/// Makes channels-last convolutions from or to a few channels products, with the `BackendOp` of calls/unfolding.h.
Graph fit_few_channels(Graph graph);

/// Makes channels-last convolutions the `BackendOp`s of calls/depthwise.h, where those take them.
Graph fit_depthwise(const Graph& graph);

/// Takes the scale out of each Fourier transform, to where it fuses with what follows.
Graph fit_transforms(Graph graph);

/// Brings factorizations to the forms that cuSOLVER does well.
Graph fit_factorizations(Graph graph);

}  // namespace cotan::cuda
