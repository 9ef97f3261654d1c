// The nodes that are not fused. Each has a kernel of cotan's own for every type, and some try a library first.
#pragma once

#include "backends/cuda/site.h"
#include "codegen/rewrites.h"

namespace cotan::cuda {

// These two also run the step's epilogue. A `MatMul` of 16-bit floats may give f32.
void lower_matmul(Site& site);
void lower_convolution(Site& site);
/// They lower the whole step as one kernel, or give false if it is not a small one in f16, bf16 or true f32.
bool multiply_if_small(Site& site);
bool convolve_if_small(Site& site);
/// The same for a large one in true f32, on Hopper's tensor cores.
bool multiply_by_terms(Site& site);
bool convolve_by_terms(Site& site);

/// A convolution's three tensors, of which `kind` says which is the result.
struct Side {
  Argument memory;
  Shape shape;
};
struct Sides {
  Side x, w, y;
};
Sides sides_of(const Site& site, OpKind kind, const Argument& result_memory);

void lower_decoding(Site& site);
/// For what `fit_quantized` leaves. It also runs the step's epilogue.
void lower_quantized_matmul(Site& site);

/// `WindowSum`, `WindowArgMax`, `MaxPool` and `MaxPoolBackward`, all channels-last.
void lower_pool(Site& site);
void lower_arg_reduction(Site& site);
void lower_cumsum(Site& site);
void lower_argsort(Site& site);
/// The result may have the memory of the first operand.
void lower_scatter(Site& site);

/// The deepest heads that `lower_attention` takes: its sums for one are all in registers.
inline constexpr int64_t kMostAttentionDepth = 256;
/// Whether the card has the shared memory for `AttentionBackward` on these operands. The forward op always fits.
bool attention_backward_fits(const CardFacts& card, const std::vector<TensorType>& operands);
/// `Attention` or `AttentionBackward`, but not in f64. The latter's bias is f32. Each operand may have any strides that
/// leave the depth dense. A `BackendOp` with attention's attributes is a backward op whose one result is dq, dk and dv
/// joined along the heads.
void lower_attention(Site& site);
/// A tensor as attention's kernels take it.
struct Strided {
  Argument memory;
  View view;
};
/// Where the gradient of operand 0, 1 or 2 goes.
Strided attention_gradient(const Site& site, size_t operand);
/// False if cuDNN is missing, or has no fast kernel for this node.
bool attend_by_cudnn(Site& site);

/// Not in f64, and with heads up to `kMostAttentionDepth` deep. q, k and v may have any strides, and the new cache may
/// have the old one's memory.
void lower_cached_attention(Site& site);

/// The most tokens that `lower_sample` takes: their weights add up in 64 bits.
inline constexpr int64_t kMostSampledTokens = 1 << 23;
/// Not in f64.
void lower_sample(Site& site);

/// For the kernels of pools and convolutions: the sizes, `input_at`, `for_each_input` and `for_each_output`.
Definitions define_window(const WindowAttributes& window, const Shape& input, const Shape& output);

}  // namespace cotan::cuda
