// What the tests of the CUDA backend share: lowering and compiling without a card, and comparing on one.
#pragma once

#include <set>

#include "backends/cuda/executable.h"
#include "backends/cuda/lowering.h"
#include "conformance/table.h"

namespace cotan::cuda {

using conformance::Case;

Case attention_case(const std::string& name, const Shape& q, const Shape& k, const AttentionOptions& options = {});
Case conv_case(const std::string& name, const Shape& x, const Shape& w, const ConvOptions& options);
Graph with_gradients(const Case& row, DType floats);
/// The case's own, and a cotangent if the graph takes one.
Feeds feeds_for(const Case& row, Graph graph, DType floats);

LoweredGraph lowered(const Graph& graph, PrecisionPolicy policy = PrecisionPolicy::AlwaysF32,
                     const CardFacts& card = {});
std::set<std::string> sources_of(const LoweredGraph& graph);
/// Compiles them to PTX in a few programs, which costs far less than one each.
void compile_together(const std::set<std::string>& sources);

/// Whether it has linear algebra or a Fourier transform, which do not run with `Libraries::None`.
bool needs_libraries(const Graph& graph);
/// On the first card, with the kernels that a card of these facts would get. Nothing is hoisted.
std::vector<Tensor> run_as_on(const CardFacts& card, Libraries libraries, const Graph& graph, const Feeds& feeds);
double relative_error(const Tensor& actual, const Tensor& expected);
/// The value and the gradients, in f32, f16 and bf16, launched and then replayed.
void expect_like_cpu(const Case& row);

}  // namespace cotan::cuda
