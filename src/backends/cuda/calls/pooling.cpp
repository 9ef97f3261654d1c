// Pools, and the walk over a window that they share with convolution. A thread has some channels of one place.
#include "backends/cuda/calls/calls.h"
#include "ops/window.h"

namespace cotan::cuda {
namespace {

constexpr int kSpatialAxes = 3;  // fewer are filled up with axes of size 1

constexpr std::string_view kWindowWalks = R"(
constexpr i64 kInputArea = i64(kInput0) * kInput1 * kInput2, kOutputArea = i64(kOutput0) * kOutput1 * kOutput2;
constexpr i64 kTaps = i64(kWindow0) * kWindow1 * kWindow2;

// Places are flat over the spatial axes. Calls `meet(tap, input place)`, in row-major order.
template <class Meet> INLINE void for_each_input(Index output, Meet meet) {
  const Index start0 = output / kOutput2 / kOutput1 * kStride0 - kBefore0;
  const Index start1 = output / kOutput2 % kOutput1 * kStride1 - kBefore1;
  const Index start2 = output % kOutput2 * kStride2 - kBefore2;
  for (Index tap0 = 0; tap0 < kWindow0; ++tap0)
    for (Index tap1 = 0; tap1 < kWindow1; ++tap1)
      for (Index tap2 = 0; tap2 < kWindow2; ++tap2) {
        const Index at0 = start0 + tap0 * kDilation0, at1 = start1 + tap1 * kDilation1;
        const Index at2 = start2 + tap2 * kDilation2;
        if (at0 >= 0 && at0 < kInput0 && at1 >= 0 && at1 < kInput1 && at2 >= 0 && at2 < kInput2)
          meet((tap0 * kWindow1 + tap1) * kWindow2 + tap2, (at0 * kInput1 + at1) * kInput2 + at2);
      }
}

// The input place under one tap of an output's window, or -1 in the padding.
INLINE Index input_at(u32 output, u32 tap) {
  const Index at0 = Index(output / kOutput2 / kOutput1) * kStride0 - kBefore0 + Index(tap / kWindow2 / kWindow1) * kDilation0;
  const Index at1 = Index(output / kOutput2 % kOutput1) * kStride1 - kBefore1 + Index(tap / kWindow2 % kWindow1) * kDilation1;
  const Index at2 = Index(output % kOutput2) * kStride2 - kBefore2 + Index(tap % kWindow2) * kDilation2;
  const bool is_inside = (at0 >= 0) & (at0 < kInput0) & (at1 >= 0) & (at1 < kInput1) & (at2 >= 0) & (at2 < kInput2);
  return is_inside ? (at0 * kInput1 + at1) * kInput2 + at2 : -1;
}

// The output whose window has a tap at this distance from the padded input's start, or -1.
INLINE Index output_at(Index distance, Index stride, Index count) {
  return distance >= 0 && distance % stride == 0 && distance / stride < count ? distance / stride : -1;
}

// The output place whose window has this tap on the input, or -1.
INLINE Index output_under(u32 input, u32 tap) {
  const Index at0 = output_at(Index(input / kInput2 / kInput1) + kBefore0 - Index(tap / kWindow2 / kWindow1) * kDilation0, kStride0, kOutput0);
  const Index at1 = output_at(Index(input / kInput2 % kInput1) + kBefore1 - Index(tap / kWindow2 % kWindow1) * kDilation1, kStride1, kOutput1);
  const Index at2 = output_at(Index(input % kInput2) + kBefore2 - Index(tap % kWindow2) * kDilation2, kStride2, kOutput2);
  return (at0 | at1 | at2) >= 0 ? (at0 * kOutput1 + at1) * kOutput2 + at2 : -1;
}

// Calls `meet(tap, output place)` for each window that has the input.
template <class Meet> INLINE void for_each_output(Index input, Meet meet) {
  for (Index tap0 = 0; tap0 < kWindow0; ++tap0)
    for (Index tap1 = 0; tap1 < kWindow1; ++tap1)
      for (Index tap2 = 0; tap2 < kWindow2; ++tap2) {
        const Index at0 = output_at(input / kInput2 / kInput1 + kBefore0 - tap0 * kDilation0, kStride0, kOutput0);
        const Index at1 = output_at(input / kInput2 % kInput1 + kBefore1 - tap1 * kDilation1, kStride1, kOutput1);
        const Index at2 = output_at(input % kInput2 + kBefore2 - tap2 * kDilation2, kStride2, kOutput2);
        if (at0 >= 0 && at1 >= 0 && at2 >= 0)
          meet((tap0 * kWindow1 + tap1) * kWindow2 + tap2, (at0 * kOutput1 + at1) * kOutput2 + at2);
      }
}
)";

constexpr std::string_view kPool = R"(
KERNEL(256)(const T* x, T* y, i32* positions, i64 count) {
  await_earlier();
  const i64 at = thread_in_grid() * kLanes;
  if (at >= count) return;
  const T* sample = x + at / kChannels / kOutputArea * kInputArea * kChannels + at % kChannels;
  Held<T> results[kLanes];
  i32 winners[kLanes];
  for (int lane = 0; lane < kLanes; ++lane) results[lane] = 0, winners[lane] = -1;
  for_each_input(at / kChannels % kOutputArea, [&](Index, Index input) {
    Held<T> values[kLanes];
    load_lanes(values, sample + i64(input) * kChannels);
    for (int lane = 0; lane < kLanes; ++lane) {
      if (kSums) results[lane] += values[lane];
      else if (winners[lane] < 0 || is_above(values[lane], results[lane]))
        results[lane] = values[lane], winners[lane] = input;
    }
  });
  for (int lane = 0; kSums && lane < kLanes; ++lane) results[lane] = op_cast<T>(results[lane]);
  if (y) store_lanes(results, y + at);
  if (positions) store_lanes(winners, positions + at);
}
)";

constexpr std::string_view kMaxPoolBackward = R"(
KERNEL(256)(const i32* positions, const T* dy, T* dx, i64 count) {
  await_earlier();
  const i64 at = thread_in_grid() * kLanes;
  if (at >= count) return;
  const i64 sample = at / kChannels / kInputArea * kOutputArea * kChannels + at % kChannels;
  const Index input = at / kChannels % kInputArea;
  Held<T> sums[kLanes] = {};
  for_each_output(input, [&](Index, Index output) {
    Held<T> values[kLanes];
    i32 winners[kLanes];
    load_lanes(values, dy + sample + i64(output) * kChannels);
    load_lanes(winners, positions + sample + i64(output) * kChannels);
    for (int lane = 0; lane < kLanes; ++lane) sums[lane] += winners[lane] == input ? values[lane] : 0;
  });
  for (int lane = 0; lane < kLanes; ++lane) sums[lane] = op_cast<T>(sums[lane]);
  store_lanes(sums, dx + at);
}
)";

}  // namespace

Definitions define_window(const WindowAttributes& window, const Shape& input, const Shape& output) {
  constexpr int64_t kLargestNarrowIndex = 1 << 28;  // a few may be added up
  Definitions definitions;
  const auto define = [&](std::string_view name, Ints values, int64_t absent) {
    values.insert(values.begin(), kSpatialAxes - values.size(), absent);
    for (int axis = 0; axis < kSpatialAxes; ++axis) definitions.number(fmt::format("k{}{}", name, axis), values[axis]);
  };
  const Shape input_space = spatial_shape(window, input), output_space = spatial_shape(window, output);
  define("Input", input_space.to_vector(), 1);
  define("Output", output_space.to_vector(), 1);
  define("Window", window.window, 1);
  define("Stride", window.stride, 1);
  define("Dilation", window.dilation, 1);
  define("Before", window.before, 0);
  int64_t largest =
      std::max({input_space.element_count(), output_space.element_count(), Shape(window.window).element_count()});
  for (int axis = 0; axis < window.spatial_rank(); ++axis)
    largest = std::max({largest, reach(window, axis), std::abs(window.before[axis]), std::abs(window.after[axis])});
  return definitions.type("Index", largest > kLargestNarrowIndex ? DType::I64 : DType::I32).line(kWindowWalks);
}

void lower_pool(Site& site) {
  const Node& node = site.node();
  const bool is_backward = node.kind == OpKind::MaxPoolBackward;
  const Shape &from = site.view(0).shape, &to = node.results[0].shape;
  const DType dtype = site.dtype(is_backward ? 1 : 0);
  int64_t lanes = kVectorBytes / static_cast<int64_t>(size_of(dtype));
  while (to[-1] % lanes != 0) lanes /= 2;
  Definitions definitions =
      define_window(attributes<WindowAttributes>(node), is_backward ? to : from, is_backward ? from : to);
  definitions.type("T", dtype)
      .number("kChannels", to[-1])
      .number("kLanes", lanes)
      .number("kSums", node.kind == OpKind::WindowSum);

  Arguments arguments{site.operand(0), site.result(0), site.result(1), to.element_count()};
  if (node.kind == OpKind::WindowArgMax) std::swap(arguments[1], arguments[2]);
  if (is_backward) arguments = {site.operand(0), site.operand(1), site.result(), to.element_count()};
  site.launch(definitions.before(is_backward ? kMaxPoolBackward : kPool), launch_for(to.element_count() / lanes),
              arguments);
}

}  // namespace cotan::cuda
