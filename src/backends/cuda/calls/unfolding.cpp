// Neighbouring threads have neighbouring places, so that both the image and the matrix are passed through in order.
#include "backends/cuda/calls/unfolding.h"

#include "backends/cuda/calls/calls.h"
#include "ir/format.h"

namespace cotan::cuda {
namespace {

// A thread has two columns, and the rows of one line of a window.
constexpr std::string_view kUnfold = R"(
KERNEL(256)(const T* image, i64 sample_stride, i64 channel_stride, T* matrix, i64 places, i64 columns) {
  const u32 line = blockIdx.x % kLines, column = (blockIdx.x / kLines * 256 + threadIdx.x) * 2;
  const u32 channel = line / kWindow1 / kWindow0;
  await_earlier();
  if (column >= columns) return;
  Held<T> values[kWindow2][2];
#pragma unroll
  for (int lane = 0; lane < 2; ++lane) {
    const u32 place = column + lane, output = place % u32(kOutputArea);
    const Index at0 = Index(output / kOutput2 / kOutput1) * kStride0 - kBefore0 + Index(line / kWindow1 % kWindow0) * kDilation0;
    const Index at1 = Index(output / kOutput2 % kOutput1) * kStride1 - kBefore1 + Index(line % kWindow1) * kDilation1;
    const Index start2 = Index(output % kOutput2) * kStride2 - kBefore2;
    const bool has_line = (place < places) & (channel < kChannels) & (at0 >= 0) & (at0 < kInput0) & (at1 >= 0) & (at1 < kInput1);
    const T* from = image + place / u32(kOutputArea) * sample_stride + channel * channel_stride +
                    ((at0 * kInput1 + at1) * kInput2 + start2) * i64(kPlaceStride);
#pragma unroll
    for (int tap = 0; tap < kWindow2; ++tap) {
      const Index at2 = start2 + tap * kDilation2;
      values[tap][lane] = has_line & (at2 >= 0) & (at2 < kInput2) ? held(from[i64(tap) * kDilation2 * kPlaceStride]) : 0;
    }
  }
#pragma unroll
  for (int tap = 0; tap < kWindow2; ++tap)
    if (const u32 row = line * kWindow2 + tap; row < kRows) store_lanes(values[tap], matrix + row * columns + column);
}
)";

constexpr std::string_view kFold = R"(
KERNEL(256)(const T* matrix, T* image, i64 places, i64 columns) {
  const u32 channel = blockIdx.x % kChannels, place = blockIdx.x / kChannels * 256 + threadIdx.x;
  await_earlier();
  if (place >= places) return;
  matrix += channel * kTaps * columns + place / u32(kInputArea) * kOutputArea;
  f32 sum = 0;
#pragma unroll 1
  for (int line = 0; line < kTaps; line += kWindow2) {
#pragma unroll
    for (int tap = line; tap < line + kWindow2; ++tap) {
      const Index output = output_under(place % u32(kInputArea), tap);
      sum += output < 0 ? 0 : held(matrix[tap * columns + output]);
    }
  }
  put(image[i64(place) * kChannels + channel], sum);
}
)";

/// As [N, places, C].
std::optional<View> by_places(const View& image) {
  const int64_t samples = image.shape[0], channels = image.shape[-1];
  return reshaped(image, {samples, image.shape.element_count() / samples / channels, channels});
}

}  // namespace

std::string describe(const UnfoldingAttributes& unfolding) {
  return fmt::format("{} {} to {}", unfolding.folds ? "fold" : "unfold", describe(unfolding.window), unfolding.output);
}

bool can_unfold(const View& image) { return by_places(image).has_value(); }

void lower_unfolding(Site& site) {
  const auto& [folds, window, output] = attributes<UnfoldingAttributes>(site.node());
  const Shape &operand = site.view(0).shape, &result = site.node().results[0].shape;
  const Shape &image = folds ? result : operand, &matrix = folds ? operand : result;
  const int64_t channels = image[-1], columns = matrix[1];
  Definitions definitions = define_window(window, image, output);
  definitions.type("T", site.dtype(0)).number("kChannels", channels);
  site.call_name = folds ? "fold" : "unfold";
  if (folds) {
    const int64_t places = image.element_count() / channels;
    return site.launch(definitions.before(kFold), {channels * parts_of(places, kBlockThreads), kBlockThreads},
                       {site.operand(0), site.result(), places, columns});
  }
  const int64_t lines = parts_of(matrix[0], window.window.back()), places = output.element_count() / output[-1];
  const Strides strides = by_places(site.view(0))->strides;
  site.launch(
      definitions.number("kRows", matrix[0]).number("kLines", lines).number("kPlaceStride", strides[1]).before(kUnfold),
      {lines * parts_of(columns / 2, kBlockThreads), kBlockThreads},
      {site.operand(0), strides[0], strides[2], site.result(), places, columns});
}

}  // namespace cotan::cuda
