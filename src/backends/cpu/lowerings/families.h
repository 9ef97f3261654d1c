// The lowerings that call the kernels in kernels/, a file for each family of ops, and what those files share.
#pragma once

#include <algorithm>

#include "backends/cpu/kernels/convolution.h"
#include "backends/cpu/lowering.h"
#include "backends/cpu/platform.h"

namespace cotan::cpu {

// No two families have a lowering for the same kind.
std::vector<Lowering> product_lowerings();
std::vector<Lowering> window_lowerings();
std::vector<Lowering> row_lowerings();
std::vector<Lowering> attention_lowerings();
std::vector<Lowering> generation_lowerings();
std::vector<Lowering> integer_lowerings();
std::vector<Lowering> quantized_weight_lowerings();
std::vector<Lowering> tree_lowerings();

/// Has the frozen matrices of matmuls packed once, also for the gathers from them, and lets matmuls read 16-bit
/// operands without their casts.
Graph specialize_products(Graph graph);

/// Whether a graph's only windows are convolutions so thin that it should not be made `channels_last`.
bool stays_channels_first(const Graph& graph);

/// `input` and `output`, like `x` and `y`, are the forward pass's.
Window window_of(const Node& node, const Shape& input, const Shape& output);
ConvolutionShape convolution_of(const Node& node, const Shape& x, const Shape& y);

/// The kernels compute in f32, to which the backend widens f16 and bf16.
inline bool takes_floats(const Node& node, const Types& operands) {
  const auto is_f64 = [](const TensorType& type) { return type.dtype == DType::F64; };
  return is_float(node.results[0].dtype) && std::ranges::none_of(operands, is_f64);
}

inline bool any_strides(const Node&, size_t, const View&) { return true; }

inline const Shape& result_shape(const Node& node) { return node.results[0].shape; }
inline std::string name_of(const Site& site) { return std::string(op_of(site.node).name); }

/// Adds a step that packs frozen weights into elements of their own type, and so runs only once.
inline Value emit_packing(const std::string& format, const Value& weights, int64_t elements, Lowering lowering) {
  return emit_step(fmt::format("pack for {} {}", isa_name(active_isa()), format), std::move(lowering), {weights},
                   {{Shape{elements}, weights.dtype()}})[0];
}

}  // namespace cotan::cpu
