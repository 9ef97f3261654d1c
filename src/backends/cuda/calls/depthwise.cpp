// Convolution in which each channel has a window of its own, and its adjoints. The tensor cores have nothing to share
// here, so these are plain sums, arranged to load little. cuDNN's best are slower, and it must first compile them for
// each shape.
//
// A thread has a few channels of a strip of places along the last axis. For each line of the window it loads the span
// under the strip once, and every value then serves as many taps as the line has:
//
//   span    s0 s1 s2 s3 s4 s5        result 0 = s0 w0 + s1 w1 + s2 w2
//   strip      r0 r1 r2 r3           result 1 = s1 w0 + s2 w1 + s3 w2, ...
//
// Under dilation, the places of a strip and of its span lie that far apart. The strips of neighbouring threads lie
// below each other, so the lines that they share come from L1.
#include "backends/cuda/calls/depthwise.h"

#include "backends/cuda/calls/calls.h"
#include "backends/cuda/epilogue.h"
#include "ops/building.h"
#include "ops/window.h"

namespace cotan::cuda {
namespace {

// Strips lie in the target, which is y, or x if `kIsAdjoint`. Spans lie in the source, which is the other.
constexpr std::string_view kStrips = R"(
constexpr int kTarget0 = kIsAdjoint ? kInput0 : kOutput0, kSource0 = kIsAdjoint ? kOutput0 : kInput0;
constexpr int kTarget1 = kIsAdjoint ? kInput1 : kOutput1, kSource1 = kIsAdjoint ? kOutput1 : kInput1;
constexpr int kTarget2 = kIsAdjoint ? kInput2 : kOutput2, kSource2 = kIsAdjoint ? kOutput2 : kInput2;
constexpr int kVectors = kChannels / kLanes, kWindowLines = kWindow0 * kWindow1;

// An adjoint's strips start at multiples of the stride, so all have their taps in the same phase.
constexpr int kPhase = (kBefore2 % kStride2 + kStride2) % kStride2, kLead = (kWindow2 - 1) / kStride2;
constexpr int kSpan = kIsAdjoint ? (kStrip - 1 + kPhase) / kStride2 + kLead + 1 : (kStrip - 1) * kStride2 + kWindow2;

// The entry of the span that a place of the strip meets under a tap, or -1.
constexpr int entry_of(int place, int tap) {
  if (!kIsAdjoint) return place * kStride2 + tap;
  const int distance = place + kPhase - tap;
  return distance % kStride2 == 0 ? distance / kStride2 + kLead : -1;
}

// What lies outside the line is zero.
template <int Count> INLINE void load_places(f32 (&to)[Count][kLanes], const T* line, int first, int length) {
#pragma unroll
  for (int place = 0; place < Count; ++place) {
    const int at = first + place * kDilation2;
    Packed<T, kLanes> packed{};
    if (u32(at) < length) packed.words = *reinterpret_cast<const decltype(packed.words)*>(line + at * kChannels);
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane) to[place][lane] = held(packed.lanes[lane]);
  }
}

struct Strip {
  int sample, at0, at1, start;

  INLINE explicit Strip(u32 index) {
    const int along = index / kTarget1 % kStripsPerLine;
    sample = index / kTarget1 / kStripsPerLine / kTarget0;
    at0 = index / kTarget1 / kStripsPerLine % kTarget0;
    at1 = index % kTarget1;
    start = along / kDilation2 * kDilation2 * kStrip + along % kDilation2;
  }

  INLINE bool has(int place) const {
    return kTarget2 % (kStrip * kDilation2) == 0 || start + place * kDilation2 < kTarget2;
  }
  INLINE int line_offset() const { return ((sample * kTarget0 + at0) * kTarget1 + at1) * kTarget2 * kChannels; }

  // False if this line of the window meets only padding.
  INLINE bool load_span(f32 (&span)[kSpan][kLanes], const T* source, int window_line) const {
    const int shift0 = window_line / kWindow1 * kDilation0 - kBefore0;
    const int shift1 = window_line % kWindow1 * kDilation1 - kBefore1;
    const int from0 = kIsAdjoint ? output_at(at0 - shift0, kStride0, kOutput0) : at0 * kStride0 + shift0;
    const int from1 = kIsAdjoint ? output_at(at1 - shift1, kStride1, kOutput1) : at1 * kStride1 + shift1;
    if (u32(from0) >= kSource0 || u32(from1) >= kSource1) return false;
    const int first =
        kIsAdjoint ? start / kStride2 + (kBefore2 - kPhase) / kStride2 - kLead * kDilation2 : start * kStride2 - kBefore2;
    load_places(span, source + ((sample * kSource0 + from0) * kSource1 + from1) * kSource2 * kChannels, first, kSource2);
    return true;
  }
};
)";

constexpr std::string_view kConvolve = R"(
KERNEL(kThreads)(const T* source, const T* w, T* result, i64 strips, const __grid_constant__ Parameters parameters) {
  await_earlier();
  const u32 thread = thread_in_grid();
  if (thread / kVectors >= strips) return;
  const int channel = thread % kVectors * kLanes;
  const Strip strip(thread / kVectors);

  f32 sums[kStrip][kLanes] = {};
#pragma unroll 1
  for (int window_line = 0; window_line < kWindowLines; ++window_line) {
    f32 span[kSpan][kLanes];
    if (!strip.load_span(span, source + channel, window_line)) continue;
#pragma unroll
    for (int tap = 0; tap < kWindow2; ++tap) {
      f32 weights[kLanes];
      load_lanes(weights, w + (window_line * kWindow2 + tap) * kChannels + channel);
#pragma unroll
      for (int place = 0; place < kStrip; ++place) {
        const int entry = entry_of(place, tap);
        if (entry < 0) continue;
#pragma unroll
        for (int lane = 0; lane < kLanes; ++lane) sums[place][lane] = fmaf(span[entry][lane], weights[lane], sums[place][lane]);
      }
    }
  }

#pragma unroll
  for (int place = 0; place < kStrip; ++place) {
    if (!strip.has(place)) return;
    const int position = strip.line_offset() + (strip.start + place * kDilation2) * kChannels + channel;
    for (f32& sum : sums[place]) sum = op_cast<T>(sum);
    if (kKeepsResult) store_lanes(sums[place], result + position);
    work(parameters, sums[place], position / kLanes);
  }
}
)";

// A thread has one line of the window, and sums over the strips of one part.
constexpr std::string_view kWeightGradient = R"(
KERNEL(kThreads)(const T* x, const T* dy, f32* result, i64 strips, i64 parts) {
  await_earlier();
  const u32 thread = thread_in_grid(), part = thread / kVectors / kWindowLines;
  if (part >= parts) return;
  const int channel = thread % kVectors * kLanes, window_line = thread / kVectors % kWindowLines;

  f32 sums[kWindow2][kLanes] = {};
#pragma unroll 1
  for (u32 index = part; index < u32(strips); index += u32(parts)) {
    const Strip strip(index);
    f32 slopes[kStrip][kLanes], span[kSpan][kLanes];
    if (!strip.load_span(span, x + channel, window_line)) continue;
    load_places(slopes, dy + strip.line_offset() + channel, strip.start, kTarget2);
#pragma unroll
    for (int place = 0; place < kStrip; ++place) {
      if (!strip.has(place)) break;  // its zero would still pass on a NaN of x
#pragma unroll
      for (int tap = 0; tap < kWindow2; ++tap) {
#pragma unroll
        for (int lane = 0; lane < kLanes; ++lane)
          sums[tap][lane] = fmaf(span[entry_of(place, tap)][lane], slopes[place][lane], sums[tap][lane]);
      }
    }
  }
#pragma unroll
  for (int tap = 0; tap < kWindow2; ++tap)
    store_lanes(sums[tap], result + ((part * kWindowLines + window_line) * kWindow2 + tap) * kChannels + channel);
}
)";

constexpr int64_t kLargestOffset = 1 << 30;
constexpr int64_t kLongestWindow = 100, kLongestStride = 7;  // along the last axis, which is unrolled
// Long strips of few channels load least for their registers. A warp's pairs of channels still fill cache lines.
constexpr int64_t kStripReach = 14, kShortStrip = 4, kLongestPairedWindow = 32;
constexpr int64_t kBusyThreads = 128 << 10;  // as many as a large card runs at once
constexpr int kThreads = 128;

struct Strips {
  int64_t lanes, length, per_line, count;
};

Strips choose_strips(OpKind kind, const WindowAttributes& window, const Shape& target) {
  const int64_t stride = window.stride.back(), dilation = window.dilation.back();
  const int64_t lanes = window.groups % 2 == 0 && window.window.back() <= kLongestPairedWindow ? 2 : 1;
  const bool is_adjoint = kind == OpKind::ConvBackwardInput;
  // A small image is cut finer, to have work for enough threads.
  const int64_t longest = std::min(is_adjoint ? kStripReach : kStripReach / stride,
                                   std::max(target.element_count() / lanes / kBusyThreads, kShortStrip));
  const int64_t places = parts_of(target[-2], dilation);
  int64_t length = parts_of(places, parts_of(places, longest));
  if (is_adjoint) length = parts_of(length, stride) * stride;
  const int64_t per_line = parts_of(places, length) * std::min(dilation, target[-2]);
  return {lanes, length, per_line, target.element_count() / window.groups / target[-2] * per_line};
}

Definitions define_strips(const Site& site, const Strips& strips, const Shape& x, const Shape& y) {
  const auto& [kind, window] = attributes<DepthwiseAttributes>(site.node());
  Definitions definitions = define_window(window, x, y);
  definitions.type("T", site.dtype(0)).number("kChannels", x[-1]).number("kThreads", kThreads);
  definitions.number("kLanes", strips.lanes).number("kStrip", strips.length).number("kStripsPerLine", strips.per_line);
  return definitions.number("kIsAdjoint", kind == OpKind::ConvBackwardInput).line(kStrips);
}

void convolve(Site& site, OpKind kind, const WindowAttributes& window) {
  const Shape &source = site.view(0).shape, &target = site.node().results[0].shape;
  Strips strips = choose_strips(kind, window, target);
  const PrintedEpilogue epilogue = print_epilogue(site, static_cast<int>(strips.lanes));
  strips.lanes = epilogue.lanes;
  Definitions definitions =
      kind == OpKind::Conv ? define_strips(site, strips, source, target) : define_strips(site, strips, target, source);
  definitions.number("kKeepsResult", site.step.keeps_result).line(epilogue.text);
  Arguments arguments{site.operand(0), site.operand(1), site.step.keeps_result ? site.result() : Argument(),
                      strips.count};
  arguments.insert(arguments.end(), epilogue.arguments.begin(), epilogue.arguments.end());
  const int64_t threads = strips.count * window.groups / strips.lanes;
  site.launch(definitions.before(kConvolve), {parts_of(threads, kThreads), kThreads}, arguments);
}

int64_t threads_per_part(const WindowAttributes& window, const Strips& strips) {
  return window.groups / strips.lanes * Shape(window.window).element_count() / window.window.back();
}

void sum_weight_gradient(Site& site, const WindowAttributes& window) {
  const Shape &x = site.view(0).shape, &y = site.view(1).shape;
  const Strips strips = choose_strips(OpKind::ConvBackwardWeight, window, y);
  const int64_t parts = site.node().results[0].shape[0];
  site.launch(define_strips(site, strips, x, y).before(kWeightGradient),
              {parts_of(parts * threads_per_part(window, strips), kThreads), kThreads},
              {site.operand(0), site.operand(1), site.result(), strips.count, parts});
}

}  // namespace

std::string describe(const DepthwiseAttributes& depthwise) {
  return fmt::format("depthwise {} {}", depthwise.kind, describe(depthwise.window));
}

bool is_plain_depthwise(const WindowAttributes& window, const TensorType& x, const TensorType& y) {
  if (window.groups == 1 || x.shape[-1] != window.groups || y.shape[-1] != window.groups) return false;
  if (accumulator_type(x.dtype) != DType::F32) return false;
  const int64_t stride = window.stride.back(), dilation = window.dilation.back();
  if (window.window.back() > kLongestWindow || stride > kLongestStride || (stride > 1 && dilation > 1)) return false;
  // Every offset, also one into the padding, must fit 32 bits.
  for (int axis = 0; axis < window.spatial_rank(); ++axis) {
    const int64_t margin =
        std::max({reach(window, axis), std::abs(window.before[axis]), window.stride[axis], window.dilation[axis]});
    if (margin > kLargestOffset / window.groups / kLongestWindow) return false;
  }
  const auto fits = [](const Shape& shape) {
    return shape.element_count() > 0 && shape.element_count() < kLargestOffset;
  };
  return fits(x.shape) && fits(y.shape);
}

int64_t count_gradient_parts(const WindowAttributes& window, const Shape& y) {
  const Strips strips = choose_strips(OpKind::ConvBackwardWeight, window, y);
  return std::clamp<int64_t>(kBusyThreads / threads_per_part(window, strips), 1, parts_of(strips.count, 2));
}

void lower_depthwise(Site& site) {
  const auto& [kind, window] = attributes<DepthwiseAttributes>(site.node());
  site.call_name = "depthwise_" + to_string(kind);
  kind == OpKind::ConvBackwardWeight ? sum_weight_gradient(site, window) : convolve(site, kind, window);
}

}  // namespace cotan::cuda
