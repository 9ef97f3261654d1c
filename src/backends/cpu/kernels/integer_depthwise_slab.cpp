// Stacks the input and the weights of a slab of channels, and sums their products.
#include "backends/cpu/kernels/integer_depthwise_slab.h"

#include <algorithm>

#include "backends/cpu/kernels/dispatch.h"
#include "backends/cpu/kernels/window_lines.h"
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/integer_depthwise_slab.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/kernels/integer_depthwise_3x3-inl.h"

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
    const bool slides = lines_ == 3 && task_.shape.window[0].kernel == 1 && axis_.kernel == 3 && axis_.dilation == 1 &&
                        axis_.stride <= 2 && channels_ % kLanes == 0;
    if (slides) prepare_to_slide();
    int64_t finished = block.first_row;
    const Interval pixels{block.first_row, block.first_row + block.rows};
    for_each_line(task_.shape.window, pixels, task_.longest_line, [&](const ResultLine& line) HWY_ATTR {
      const int64_t count = line.width.end - line.width.begin, end = line.first_pixel + count;
      int32_t* sums = task_.sums + (line.first_pixel - finished) * kSlabColumns;
      task_.finish.prefetch(channels_, count, line.first_pixel * task_.shape.groups + block.first_column);
      if (slides) {
        slide(line, sums);
      } else {
        stack_input(line);
        add_terms(count, sums);
      }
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

  /// The same byte at every level of a stack.
  static HWY_INLINE Ints at_every_level(uint8_t byte) {
    return hn::Set(kInts, static_cast<int32_t>(byte * (kDot ? 0x01010101u : 0x00010001u)));
  }

  /// One vector of the stack whose level i is at `pixel(i)`.
  template <int Levels, bool kFlips, class Pixel>
  static HWY_INLINE Ints stack_of(const Pixel& pixel, int64_t lanes) {
    Ints stacked = load_widened(pixel(0), lanes);
    COTAN_UNROLL
    for (int level = 1; level < Levels; ++level)
      stacked = hn::Or(stacked, hn::ShiftLeftSame(load_widened(pixel(level), lanes), level * kBits));
    return kFlips ? hn::Xor(stacked, at_every_level(128)) : stacked;
  }

  /// Points one level at a line of the input, from a pixel on.
  HWY_INLINE void find_source(int64_t line, int64_t pixel, int level, StackSources& sources) const {
    const uint8_t* x = static_cast<const uint8_t*>(task_.operands.a) + task_.block.first_column;
    sources.pixels[level] = line < 0 ? padding_ : x + (line + pixel) * task_.shape.groups;
    sources.strides[level] = line < 0 ? 0 : task_.shape.groups;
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
  HWY_NOINLINE void stack_pixels(StackSources sources, int64_t count, int32_t* to) const {
    const int64_t channels = channels_, to_stride = stacks_ * kSlabColumns;
    for (; count > 0; --count, to += to_stride) {
      const auto stack = [&](int64_t channel, int64_t lanes) COTAN_INLINE {
        store(stack_of<Levels, kFlips>([&](int level) { return sources.pixels[level] + channel; }, lanes),
              to + channel);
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
  HWY_INLINE void stack_levels(int levels, const StackSources& sources, int64_t count, int32_t* to) const {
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
    const int64_t first = line.width.begin * axis_.stride - axis_.pad_before;
    const int64_t reach =
        (line.width.end - line.width.begin - 1) * axis_.stride + (axis_.kernel - 1) * axis_.dilation + 1;
    const Interval inside = steps_inside(first, 1, reach, axis_.input);
    if (line.width.begin != padded_.begin || line.width.end != padded_.end) {
      pad({0, inside.begin});
      pad({inside.end, reach});
      padded_ = line.width;
    }
    if (inside.begin == inside.end) return;

    int32_t* to = task_.stacks + inside.begin * stacks_ * kSlabColumns;
    StackSources sources{};
    int levels = 0;
    for (int64_t depth = 0, left = lines_; depth < window[0].kernel; ++depth) {
      for (int64_t height = 0; height < window[1].kernel; ++height) {
        find_source(line.source(window, depth, height), first + inside.begin, levels++, sources);
        if (--left > 0 && levels < kHeight) continue;
        stack_levels(levels, sources, inside.end - inside.begin, to);
        to += kSlabColumns, levels = 0;
      }
    }
  }

  void prepare_to_slide() {
    sliding_ = {.width = axis_.input,
                .stride = axis_.stride,
                .padding = static_cast<uint8_t>(padding_[0] ^ flip_),
                .weights = task_.weights,
                .offsets = terms_.offsets};
    if constexpr (!kDot) pair_bottom_weights(task_.weights, channels_);
  }

  HWY_INLINE void slide(const ResultLine& line, int32_t* sums) {
    sliding_.first = line.width.begin * axis_.stride - axis_.pad_before;
    sliding_.results = line.width.end - line.width.begin;
    sliding_.sums = sums;
    COTAN_UNROLL
    for (int level = 0; level < 3; ++level)
      find_source(line.source(task_.shape.window, 0, level), 0, level, sliding_.sources);
    flip_ ? slide_window<kDot, true>(sliding_, channels_) : slide_window<kDot, false>(sliding_, channels_);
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
            add_term<kDot>(sum, load(stacks + offsets[term] + vector * kLanes), factors[term][vector]);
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
  SlidingLine sliding_{};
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

void repeat_bytes(const uint8_t* from, int64_t count, int64_t repeats, uint8_t* to) {
  const hn::Full128<uint8_t> tag;
  constexpr int64_t kStep = hn::MaxLanes(tag);
  uint8_t sources[kMostRepeats * kStep];
  for (int64_t at = 0; at < repeats * kStep; ++at) sources[at] = at / repeats;
  for (; count >= kStep; count -= kStep, from += kStep)
    for (int64_t at = 0; at < repeats * kStep; at += kStep, to += kStep)
      hn::StoreU(hn::TableLookupBytes(hn::LoadU(tag, from), hn::LoadU(tag, sources + at)), tag, to);
  for (int64_t at = 0; at < count * repeats; ++at) to[at] = from[sources[at]];
}

}  // namespace
}  // namespace cotan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cotan::cpu {

void convolve_slab(Isa isa, const DepthwiseTask& task) {
  COTAN_DISPATCH(isa, convolve_slab)(task, has_dot_product(isa));
}

void repeat_bytes(Isa isa, const uint8_t* from, int64_t count, int64_t repeats, uint8_t* to) {
  COTAN_DISPATCH(isa, repeat_bytes)(from, count, repeats, to);
}

}  // namespace cotan::cpu
#endif
