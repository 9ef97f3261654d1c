// Cuts a depthwise convolution of bytes into blocks of pixels by slabs of channels.
#include "backends/cpu/kernels/integer_depthwise.h"

#include <algorithm>

#include "backends/cpu/kernels/integer_depthwise_slab.h"
#include "backends/cpu/kernels/integer_product.h"

namespace cotan::cpu {
namespace {

constexpr int64_t kSlabBytes = kSlabColumns * sizeof(int32_t);
// The stacks under one line of results leave half of L1 to the input and the sums.
constexpr int64_t kStackBytes = 16 << 10;
// Arranging the weights is then a small part of a task.
constexpr int64_t kBlockPixels = 448;
constexpr double kCyclesPerProduct = 0.08;

}  // namespace

IntegerDepthwise::IntegerDepthwise(const IntegerConvolutionShape& shape, int threads)
    : shape_(shape),
      repeats_(shape.out_channels / shape.groups),
      isa_(active_isa()),
      pixels_(shape.batch * output_pixels(shape.window)),
      slabs_(ceil_div(shape.out_channels, kSlabColumns)) {
  shape_.in_channels = shape_.groups = shape.out_channels;
  if (pixels_ == 0) return;
  if (repeats_ > 1) repeated_bytes_ = shape.batch * input_pixels(shape.window) * shape.out_channels;
  workers_ = useful_threads(threads, kCyclesPerProduct * static_cast<double>(pixels_ * packed_bytes()));
  blocks_ = std::min(pixels_, count_row_blocks(pixels_, kBlockPixels, slabs_, workers_));

  // Scratch is sized for stacks of two, which any run may need. A line is not much shorter than its taps reach.
  const WindowAxis& axis = shape.window[2];
  const int64_t stacks = ceil_div(shape.window[0].kernel * shape.window[1].kernel, 2);
  const int64_t overlap = (axis.kernel - 1) * axis.dilation;
  const int64_t longest = ceil_div(std::max(kStackBytes / (stacks * kSlabBytes), 2 * overlap + 1), axis.stride);
  longest_line_ = ceil_div(axis.output, ceil_div(axis.output, longest));
  sums_start_ = round_up(stacks * axis.kernel, terms_per_pass(false)) * kSlabBytes;
  stacks_start_ = sums_start_ + (kBandRows + longest_line_) * kSlabBytes;
  worker_bytes_ = stacks_start_ + ((longest_line_ - 1) * axis.stride + overlap + 1) * stacks * kSlabBytes;
}

void IntegerDepthwise::pack_weights(const void* weights, void* packed) const {
  const int64_t taps = kernel_taps(shape_.window), channels = shape_.groups;
  for (int64_t channel = 0; channel < channels; ++channel)
    for (int64_t tap = 0; tap < taps; ++tap)
      static_cast<uint8_t*>(packed)[tap * channels + channel] =
          static_cast<const uint8_t*>(weights)[channel * taps + tap] ^ sign_flip(shape_.weights_are_signed);
}

void IntegerDepthwise::unpack_weights(const void* packed, void* weights) const {
  const int64_t taps = kernel_taps(shape_.window), channels = shape_.groups;
  for (int64_t channel = 0; channel < channels; ++channel)
    for (int64_t tap = 0; tap < taps; ++tap)
      static_cast<uint8_t*>(weights)[channel * taps + tap] =
          static_cast<const uint8_t*>(packed)[tap * channels + channel] ^ sign_flip(shape_.weights_are_signed);
}

int64_t IntegerDepthwise::repeated_start() const {
  return (workers_ - 1) * round_up(worker_bytes_, kScratchPitch) + worker_bytes_;
}

const void* IntegerDepthwise::repeat_channels(const void* x, void* scratch) const {
  uint8_t* const repeated = static_cast<uint8_t*>(scratch) + repeated_start();
  parallel_ranges(workers_, repeated_bytes_ / repeats_, kCyclesPerProduct * static_cast<double>(repeats_),
                  [&](int64_t begin, int64_t end, int) {
                    repeat_bytes(isa_, static_cast<const uint8_t*>(x) + begin, end - begin, repeats_,
                                 repeated + begin * repeats_);
                  });
  return repeated;
}

void IntegerDepthwise::run(IntegerOperands operands, void* y, const IntegerEpilogue& epilogue, void* scratch) const {
  if (repeated_bytes_ > 0) operands.a = repeat_channels(operands.a, scratch);
  const IntegerFinish finish(epilogue, y, shape_.groups, isa_);
  const bool weights_are_centred = are_centred(operands, shape_.weights_are_signed, shape_.groups);
  parallel_for(workers_, blocks_ * slabs_, [&](int64_t task, int worker) {
    const Interval pixels = part_of({0, pixels_}, blocks_, task / slabs_);
    const int64_t channel = task % slabs_ * kSlabColumns;
    const ResultBlock block{pixels.begin, pixels.end - pixels.begin, channel,
                            std::min(kSlabColumns, shape_.groups - channel)};
    const auto part = [&](int64_t start) {
      return reinterpret_cast<int32_t*>(static_cast<std::byte*>(scratch) +
                                        worker * round_up(worker_bytes_, kScratchPitch) + start);
    };
    convolve_slab(isa_, {.shape = shape_,
                         .operands = operands,
                         .finish = finish,
                         .weights_are_centred = weights_are_centred,
                         .block = block,
                         .longest_line = longest_line_,
                         .weights = part(0),
                         .sums = part(sums_start_),
                         .stacks = part(stacks_start_)});
    if (epilogue.on_block) epilogue.on_block(block, worker);
  });
}

}  // namespace cotan::cpu
