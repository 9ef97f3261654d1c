// Depthwise convolution of bytes, with a channel in each 32-bit lane.
//
// The input lines under a line of results are first stacked, so that a lane holds one channel of several: four bytes
// for a dot product, or else two 16-bit numbers. Each stack then serves every tap along the line.
//
//   input lines   a0 a1 a2 a3 ...
//                 b0 b1 b2 b3 ...   ->   stacks (a0 b0 c0) (a1 b1 c1) (a2 b2 c2) ...   ->   3 dot products a result
//                 c0 c1 c2 c3 ...
#include "backends/cpu/kernels/integer_depthwise.h"

#include <algorithm>

#include "backends/cpu/kernels/dispatch.h"
#include "backends/cpu/kernels/integer_product.h"
#include "backends/cpu/kernels/window_lines.h"
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/integer_depthwise.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/kernels/byte_lanes-inl.h"

#ifndef COTAN_INTEGER_DEPTHWISE_TASK
#define COTAN_INTEGER_DEPTHWISE_TASK
namespace cotan::cpu {
namespace {

/// Some pixels of one slab of channels. In scratch memory, each stack, term and pixel's sums has kSlabColumns lanes.
struct DepthwiseTask {
  const IntegerConvolutionShape& shape;
  const IntegerOperands& operands;
  const IntegerFinish& finish;
  bool weights_are_centred;
  ResultBlock block;
  int64_t longest_line;
  int32_t *weights, *sums, *stacks;
};

/// A term is one stack times its weights. This many, which make up a 3 x 3 window, are added in one pass.
constexpr int terms_per_pass(bool uses_dot) { return uses_dot ? 3 : 6; }

}  // namespace
}  // namespace cotan::cpu
#endif

HWY_BEFORE_NAMESPACE();
namespace cotan::cpu::HWY_NAMESPACE {
namespace {

template <bool kDot>
class SlabConvolution {
 public:
  explicit SlabConvolution(const DepthwiseTask& task)
      : task_(task),
        axis_(task.shape.window[2]),
        channels_(task.block.columns),
        lines_(task.shape.window[0].kernel * task.shape.window[1].kernel),
        stacks_(ceil_div(lines_, kHeight)),
        term_count_(stacks_ * axis_.kernel),
        flip_(sign_flip(task.shape.x_is_signed != kTakesSigned)) {
    std::fill_n(padding_, kSlabColumns, static_cast<uint8_t>(task.operands.a_zero_point));
    task.finish.load_terms(task.block.first_column, channels_, terms_);
    arrange_weights();
  }

  void run() {
    const ResultBlock& block = task_.block;
    int64_t finished = block.first_row;
    const Interval pixels{block.first_row, block.first_row + block.rows};
    for_each_line(task_.shape.window, pixels, task_.longest_line, [&](const ResultLine& line) HWY_ATTR {
      const int64_t count = line.width.end - line.width.begin, end = line.first_pixel + count;
      stack_input(line);
      add_terms(count, task_.sums + (line.first_pixel - finished) * kSlabColumns);
      if (end - finished < kBandRows && end < pixels.end) return;
      task_.finish.apply(terms_, task_.sums, end - finished, finished * task_.shape.groups + block.first_column);
      finished = end;
    });
  }

 private:
  static constexpr int kHeight = kDot ? 4 : 2, kBits = 32 / kHeight, kTerms = terms_per_pass(kDot);
  static constexpr bool kTakesSigned = kDot && std::is_signed_v<LeftByte>;
  // The vectors of channels whose weights for one pass stay in registers.
  static constexpr int kSpan = 2;

  /// One input line for each level of a stack. Padding is one pixel, with a stride of zero.
  struct Sources {
    const uint8_t* pixels[kHeight];
    int64_t strides[kHeight];
  };

  /// The same byte at every level of a stack.
  static HWY_INLINE Ints at_every_level(uint8_t byte) {
    return hn::Set(kInts, static_cast<int32_t>(byte * (kDot ? 0x01010101u : 0x00010001u)));
  }

  /// Stacks the weights as the input will be, less their zero points, and takes the input's from the offsets.
  void arrange_weights() {
    int32_t zero_points[kSlabColumns] = {};
    if (!task_.weights_are_centred)
      load_signed_zero_points(task_.operands, task_.shape.weights_are_signed, task_.block.first_column, channels_,
                              zero_points);
    const int32_t unsigned_zero = task_.operands.a_zero_point + sign_flip(task_.shape.x_is_signed);
    const Ints input_zero = hn::Set(kInts, unsigned_zero - sign_flip(kTakesSigned));
    const uint8_t* packed = static_cast<const uint8_t*>(task_.operands.packed_weights) + task_.block.first_column;
    const int64_t taps = axis_.kernel, tap_stride = task_.shape.groups, stacks = stacks_, lines = lines_;
    std::fill(task_.weights + term_count_ * kSlabColumns, task_.weights + round_up(term_count_, kTerms) * kSlabColumns,
              0);
    for_each_vector(channels_, [&](int64_t channel, auto lanes) COTAN_INLINE {
      const Ints zero_point = load(zero_points + channel) + hn::Set(kInts, 128);
      Ints total = hn::Zero(kInts);
      int32_t* to = task_.weights + channel;
      for (int64_t stack = 0; stack < stacks; ++stack) {
        for (int64_t tap = 0; tap < taps; ++tap, to += kSlabColumns) {
          Ints stacked = hn::Zero(kInts);
          COTAN_UNROLL
          for (int level = 0; level < kHeight; ++level) {
            const int64_t line = stack * kHeight + level;
            if (line >= lines) break;
            const Ints weight = load_widened(packed + (line * taps + tap) * tap_stride + channel, lanes) - zero_point;
            total += weight;
            stacked =
                hn::Or(stacked, hn::ShiftLeftSame(hn::And(weight, hn::Set(kInts, (1 << kBits) - 1)), level * kBits));
          }
          store(stacked, to);
        }
      }
      store(load(terms_.offsets + channel) - total * input_zero, terms_.offsets + channel);
    });
  }

  template <int Levels, bool kFlips>
  HWY_NOINLINE void stack_pixels(Sources sources, int64_t count, int32_t* to) const {
    const int64_t channels = channels_, to_stride = stacks_ * kSlabColumns;
    for (; count > 0; --count, to += to_stride) {
      const auto stack = [&](int64_t channel, int64_t lanes) COTAN_INLINE {
        Ints stacked = load_widened(sources.pixels[0] + channel, lanes);
        COTAN_UNROLL
        for (int level = 1; level < Levels; ++level)
          stacked =
              hn::Or(stacked, hn::ShiftLeftSame(load_widened(sources.pixels[level] + channel, lanes), level * kBits));
        store(kFlips ? hn::Xor(stacked, at_every_level(128)) : stacked, to + channel);
      };
      if (channels == kSlabColumns) {
        COTAN_UNROLL
        for (int64_t channel = 0; channel < kSlabColumns; channel += kLanes) stack(channel, kLanes);
      } else {
        for_each_vector(channels, stack);
      }
      COTAN_UNROLL
      for (int level = 0; level < Levels; ++level) sources.pixels[level] += sources.strides[level];
    }
  }

  template <int Levels = kHeight>
  HWY_INLINE void stack_levels(int levels, const Sources& sources, int64_t count, int32_t* to) const {
    if constexpr (Levels > 1)
      if (levels < Levels) return stack_levels<Levels - 1>(levels, sources, count, to);
    flip_ ? stack_pixels<Levels, true>(sources, count, to) : stack_pixels<Levels, false>(sources, count, to);
  }

  HWY_INLINE void pad(Interval pixels) const {
    const Ints padding = at_every_level(padding_[0] ^ flip_);
    int32_t* const end = task_.stacks + pixels.end * stacks_ * kSlabColumns;
    for (int32_t* to = task_.stacks + pixels.begin * stacks_ * kSlabColumns; to != end; to += kLanes)
      store(padding, to);
  }

  /// Stacks every pixel that a line of results reaches, padding included.
  void stack_input(const ResultLine& line) {
    const Window& window = task_.shape.window;
    const int64_t first = line.width.begin * axis_.stride - axis_.pad_before, pixel_stride = task_.shape.groups;
    const int64_t reach =
        (line.width.end - line.width.begin - 1) * axis_.stride + (axis_.kernel - 1) * axis_.dilation + 1;
    const Interval inside = steps_inside(first, 1, reach, axis_.input);
    if (line.width.begin != padded_.begin || line.width.end != padded_.end) {
      pad({0, inside.begin});
      pad({inside.end, reach});
      padded_ = line.width;
    }
    if (inside.begin == inside.end) return;

    const uint8_t* x = static_cast<const uint8_t*>(task_.operands.a) + task_.block.first_column;
    int32_t* to = task_.stacks + inside.begin * stacks_ * kSlabColumns;
    Sources sources{};
    int levels = 0;
    for (int64_t depth = 0, left = lines_; depth < window[0].kernel; ++depth) {
      for (int64_t height = 0; height < window[1].kernel; ++height) {
        const int64_t source = line.source(window, depth, height);
        sources.pixels[levels] = source < 0 ? padding_ : x + (source + first + inside.begin) * pixel_stride;
        sources.strides[levels++] = source < 0 ? 0 : pixel_stride;
        if (--left > 0 && levels < kHeight) continue;
        stack_levels(levels, sources, inside.end - inside.begin, to);
        to += kSlabColumns, levels = 0;
      }
    }
  }

  /// sums = addend + kTerms terms, each of which finds its stack at an offset from the result's first.
  HWY_INLINE void add_pass(const int32_t* weights, const int64_t (&offsets)[kTerms], const int32_t* addend,
                           int64_t addend_stride, int64_t count, int32_t* sums) const {
    const int64_t step = axis_.stride * stacks_ * kSlabColumns;
    for (int64_t channel = 0; channel < channels_; channel += kSpan * kLanes) {
      Ints factors[kTerms][kSpan];
      COTAN_UNROLL
      for (int index = 0; index < kTerms * kSpan; ++index)
        factors[index / kSpan][index % kSpan] =
            load(weights + index / kSpan * kSlabColumns + channel + index % kSpan * kLanes);
      const int32_t *stacks = task_.stacks + channel, *from = addend + channel;
      for (int32_t *to = sums + channel, *end = to + count * kSlabColumns; to != end; to += kSlabColumns) {
        COTAN_UNROLL
        for (int vector = 0; vector < kSpan; ++vector) {
          Ints sum = load(from + vector * kLanes);
          COTAN_UNROLL
          for (int term = 0; term < kTerms; ++term) {
            const Ints stack = load(stacks + offsets[term] + vector * kLanes), factor = factors[term][vector];
            if constexpr (kDot)
              add_quads<true>(sum, hn::BitCast(kLeftBytes, stack), hn::BitCast(kSignedBytes, factor));
            else
              add_pairs<false>(sum, hn::BitCast(kShorts, stack), hn::BitCast(kShorts, factor));
          }
          store(sum, to + vector * kLanes);
        }
        keep_in_register(stacks += step), from += addend_stride;
      }
    }
  }

  /// The last pass is made up with terms whose weights are zero.
  HWY_NOINLINE void add_terms(int64_t count, int32_t* sums) const {
    int64_t stack = 0, tap = 0;
    for (int64_t first = 0; first < term_count_; first += kTerms) {
      int64_t offsets[kTerms];
      COTAN_UNROLL
      for (int64_t& offset : offsets) {
        offset = stack < stacks_ ? (tap * axis_.dilation * stacks_ + stack) * kSlabColumns : 0;
        if (++tap == axis_.kernel) tap = 0, ++stack;
      }
      add_pass(task_.weights + first * kSlabColumns, offsets, first == 0 ? terms_.offsets : sums,
               first == 0 ? 0 : kSlabColumns, count, sums);
    }
  }

  SlabTerms terms_;
  uint8_t padding_[kSlabColumns];
  const DepthwiseTask& task_;
  WindowAxis axis_;
  int64_t channels_, lines_, stacks_, term_count_;
  uint8_t flip_;
  Interval padded_{};  // the results whose padding is in the stacks already
};

/// Weights less a zero point that is off centre do not fit the bytes of a dot product.
void convolve_slab(const DepthwiseTask& task, bool has_dot) {
  if constexpr (kMayHaveDot)
    if (has_dot && task.weights_are_centred) return SlabConvolution<kMayHaveDot>(task).run();
  SlabConvolution<false>(task).run();
}

}  // namespace
}  // namespace cotan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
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
      isa_(active_isa()),
      pixels_(shape.batch * output_pixels(shape.window)),
      slabs_(ceil_div(shape.groups, kSlabColumns)) {
  if (pixels_ == 0) return;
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

void IntegerDepthwise::run(const IntegerOperands& operands, void* y, const IntegerEpilogue& epilogue,
                           void* scratch) const {
  const auto convolve = COTAN_DISPATCH(isa_, convolve_slab);
  const IntegerFinish finish(epilogue, y, shape_.groups, isa_);
  const bool weights_are_centred = are_centred(operands, shape_.weights_are_signed, shape_.groups);
  parallel_for(workers_, blocks_ * slabs_, [&](int64_t task, int worker) {
    const Interval pixels = part_of({0, pixels_}, blocks_, task / slabs_);
    const int64_t channel = task % slabs_ * kSlabColumns;
    const ResultBlock block{pixels.begin, pixels.end - pixels.begin, channel,
                            std::min(kSlabColumns, shape_.groups - channel)};
    const auto part = [&](int64_t start) {
      return reinterpret_cast<int32_t*>(static_cast<std::byte*>(scratch) + worker * worker_bytes_ + start);
    };
    convolve({.shape = shape_,
              .operands = operands,
              .finish = finish,
              .weights_are_centred = weights_are_centred,
              .block = block,
              .longest_line = longest_line_,
              .weights = part(0),
              .sums = part(sums_start_),
              .stacks = part(stacks_start_)},
             has_dot_product(isa_));
    if (epilogue.on_block) epilogue.on_block(block, worker);
  });
}

}  // namespace cotan::cpu
#endif
