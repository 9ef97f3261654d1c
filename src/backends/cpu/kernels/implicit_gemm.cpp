// Builds the index maps that turn each pass of a convolution into a Product.
#include "backends/cpu/kernels/implicit_gemm.h"

#include <algorithm>

#include "backends/cpu/thread_pool.h"

namespace cotan::cpu {
namespace {

/// A strip reads a few channels of many pixels. With many channels, those would all fall in the same sets of the cache.
PaddedImage image_for_sweeps(const ConvolutionShape& shape, int64_t channels, const std::vector<Sweep>& sweeps) {
  const PaddedImage plain(shape.batch, channels, shape.layout.x_is_planar ? 1 : channels, sweeps, shape.layout);
  const bool is_crowded = plain.floats() > 0 && channels % 128 == 0 && channels / shape.groups % 16 == 0;
  return is_crowded ? PaddedImage(shape.batch, channels, 16, sweeps, shape.layout) : plain;
}

/// Whether the layer is pointwise and has fewer outputs than inputs. Then dy is the better A, which gets transposed,
/// and x is only packed, a block at a time in cache.
bool is_projection(const ConvolutionShape& shape) {
  return shape.groups == 1 && shape.out_channels < shape.in_channels && keeps_pixels(shape.window);
}

/// A strip reads one channel of hundreds of pixels, which stay in L1 only if they are close together.
int64_t block_for_weight_gradient(const ConvolutionShape& shape) {
  if (shape.in_channels <= 8 || is_projection(shape)) return shape.in_channels;
  const int64_t channels = shape.in_channels / shape.groups;
  return channels % 4 == 0 ? 4 : channels % 2 == 0 ? 2 : 1;
}

ProductShape describe_weight_gradient(const ConvolutionShape& shape, const Sweep& sweep, const PaddedImage& image) {
  const int64_t inputs = shape.in_channels / shape.groups, outputs = shape.out_channels / shape.groups;
  if (const int64_t pixels = shape.batch * output_pixels(shape.window); is_projection(shape)) {
    return {.a_rows = {{outputs, 1}},
            .a_depth = {{pixels, outputs}},
            .b_depth = {{pixels, inputs}},
            .columns = inputs,
            .c_rows = {{outputs, inputs}}};
  }
  return {.a_batch = image.groups(shape.groups),
          .a_rows = image.patch(sweep, inputs),
          .a_depth = image.pixels(sweep),
          .b_batch = {{shape.groups, outputs}},
          .b_depth = {{shape.batch * output_pixels(shape.window), shape.out_channels}},
          .columns = outputs,
          .c_batch = {{shape.groups, outputs * inputs * kernel_taps(shape.window)}},
          .c_is_transposed = true};
}

}  // namespace

ImplicitGemm::ImplicitGemm(const ConvolutionShape& shape, ConvolutionPass pass, bool weights_are_packed,
                           DType weight_type, int threads)
    : ImplicitGemm(shape, pass == ConvolutionPass::Forward, sweeps_of(shape.window, pass), weights_are_packed,
                   weight_type, threads) {}

ImplicitGemm::ImplicitGemm(const ConvolutionShape& shape, bool is_forward, const std::vector<Sweep>& sweeps,
                           bool weights_are_packed, DType weight_type, int threads)
    : image_(image_for_sweeps(shape, is_forward ? shape.in_channels : shape.out_channels, sweeps)),
      phases_{sweeps.back()[0].result_first + 1, sweeps.back()[1].result_first + 1, sweeps.back()[2].result_first + 1},
      result_rows_(shape.batch * (is_forward ? output_pixels(shape.window) : input_pixels(shape.window))),
      result_channels_(is_forward ? shape.out_channels : shape.in_channels),
      unread_taps_(kernel_taps(shape.window)),
      weight_bytes_(static_cast<int64_t>(size_of(weight_type))),
      weights_are_packed_(weights_are_packed),
      threads_(threads) {
  const int64_t taps = kernel_taps(shape.window);
  const IndexMap::Axis inputs{shape.in_channels / shape.groups, taps};
  const IndexMap::Axis outputs{shape.out_channels / shape.groups, inputs.size * taps};
  const IndexMap::Axis summed = is_forward ? inputs : outputs, kept = is_forward ? outputs : inputs;
  const int64_t result_pitch = is_forward ? shape.y_pitch() : shape.x_pitch();
  for (const Sweep& sweep : sweeps) {
    int64_t result_stride = sweep[0].result_size * sweep[1].result_size * sweep[2].result_size * result_pitch;
    ProductShape product{.a_batch = image_.groups(shape.groups),
                         .a_rows = image_.pixels(sweep),
                         .a_depth = image_.patch(sweep, summed.size),
                         .b_batch = {{shape.groups, outputs.size * outputs.stride}},
                         .b_depth = {summed},
                         .columns = kept.size,
                         .b_column_stride = kept.stride,
                         .c_batch = {{shape.groups, kept.size}},
                         .c_rows = {{shape.batch, result_stride}},
                         .b_is_packed = weights_are_packed,
                         .is_grouped = true,
                         .b_type = weight_type};
    int64_t weight_stride = taps, first_weight = 0, first_result = 0;
    for (const AxisSweep& axis : sweep) {
      weight_stride /= axis.weight_size;
      result_stride /= std::max<int64_t>(axis.result_size, 1);
      product.b_depth.append({axis.taps, axis.weight_step * weight_stride});
      product.c_rows.append({axis.count, axis.result_step * result_stride});
      first_weight += axis.weight_first * weight_stride;
      first_result += axis.result_first * result_stride;
    }
    unread_taps_ -= sweep[0].taps * sweep[1].taps * sweep[2].taps;
    parts_.push_back({Product(product, threads), image_.origin(sweep), first_weight, packed_floats(), first_result});
  }
}

int64_t ImplicitGemm::scratch_floats() const {
  int64_t most = 0;
  for (const Part& part : parts_) most = std::max(most, part.product.scratch_floats());
  return image_.floats() + most;
}

int64_t ImplicitGemm::packed_floats() const {
  return parts_.empty() ? 0 : parts_.back().packed + parts_.back().product.packed_floats();
}

void ImplicitGemm::pack_weights(const void* weights, float* packed) const {
  for (const Part& part : parts_)
    part.product.pack(static_cast<const char*>(weights) + part.weights * weight_bytes_, packed + part.packed);
}

void ImplicitGemm::unpack_weights(const float* packed, void* weights) const {
  for (const Part& part : parts_)
    part.product.unpack(packed + part.packed, static_cast<char*>(weights) + part.weights * weight_bytes_);
}

void ImplicitGemm::run(const float* source, const float* weights, float* result, const Epilogue& epilogue,
                       float* scratch) const {
  source = image_.prepare(source, scratch, threads_);
  // The pixels of several sweeps interleave, so no block of rows is finished before the last sweep is.
  const bool is_interleaved = parts_.size() > 1;
  for (const Part& part : parts_) {
    Epilogue shifted = epilogue;
    if (epilogue.residual) shifted.residual += part.result;
    if (is_interleaved) shifted.on_block = {};
    part.product.run(source + part.source, weights + (weights_are_packed_ ? part.packed : part.weights),
                     result + part.result, shifted, scratch + image_.floats());
  }
  if (is_interleaved) visit_all_rows(epilogue, result_rows_, result_channels_, threads_);
}

ImplicitGemmWeightGradient::ImplicitGemmWeightGradient(const ConvolutionShape& shape, int threads)
    : sweep_(sweeps_of(shape.window, ConvolutionPass::Forward)[0]),
      image_(shape.batch, shape.in_channels, block_for_weight_gradient(shape), {sweep_}),
      product_(describe_weight_gradient(shape, sweep_, image_), threads),
      threads_(threads),
      is_projection_(is_projection(shape)) {}

void ImplicitGemmWeightGradient::run(const float* x, const float* dy, float* dweights, float* scratch) const {
  if (is_projection_) return product_.run(dy, x, dweights, {}, scratch);
  product_.run(image_.prepare(x, scratch, threads_) + image_.origin(sweep_), dy, dweights, {},
               scratch + image_.floats());
}

}  // namespace cotan::cpu
