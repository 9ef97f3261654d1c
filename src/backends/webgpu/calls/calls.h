// The nodes that are not fused.
#pragma once

#include "backends/webgpu/site.h"
#include "ops/op.h"

namespace cotan::webgpu {

// These two also run the step's epilogue. A `MatMul` in f32 may have a right operand in 16 bits.
void lower_matmul(Site& site);
/// A `BackendOp` with `ConvolutionAttributes`.
void lower_convolution(Site& site);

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

/// The deepest heads that attention's kernels take.
inline constexpr int64_t kMostAttentionDepth = 256;
/// Whether the next two take this `Attention` or `AttentionBackward`.
bool can_attend(const Node& node, const Types& operands, const Abilities& abilities);
/// The mask and the bias may have any strides, and the other operands of rank 4 any that leave their depth dense.
void lower_attention(Site& site);
/// Likewise. It can leave out any result.
void lower_attention_backward(Site& site);
/// The new cache may have the old one's memory.
void lower_cached_attention(Site& site);

/// For the kernels of pools and convolutions. A place is flat over the samples and the spatial axes, and a tap over the
/// window. `input_of(output, tap)` and `output_of(input, tap)` give the place that the tap joins to another, or -1.
/// `input_at` and `output_at` do that on coordinates, which `place_at` checks. There are also `kTaps` and `kInputArea`.
void define_window(Shader& shader, const WindowAttributes& window, const Shape& input, const Shape& output);

}  // namespace cotan::webgpu
