// Chooses the part of a picture that a model sees, and turns that into its input.
#include <random>

#include "data/picture_formats.h"
#include "data/picture_settings.h"
#include "data/resampling.h"
#include "ir/fail.h"
#include "ir/format.h"

namespace cotan {
namespace {

using data::Sampling;

// Each side of a random crop is this share of the largest, or more. On average that is the 7/8 that most models cut
// out of the middle, and a subject is never lost, as it is in the small crops of long training runs.
constexpr double kLeastCropSide = 0.75;

struct Crop {
  Sampling rows, columns;
};

/// The middle `count` pixels of an axis of `size` that has been resized to `resized`.
Sampling middle(int64_t size, int64_t resized, int64_t count) {
  const double step = static_cast<double>(size) / resized;
  const int64_t margin = (resized - count) / 2;
  return {margin * step, step, count};
}

Crop middle_crop(int64_t height, int64_t width, const PictureSettings& settings) {
  std::array resized = settings.stretched.value_or(std::array{settings.height, settings.width});
  if (const std::optional<int64_t> edge = settings.shortest_edge)
    resized = {*edge * height / std::min(height, width), *edge * width / std::min(height, width)};
  return {middle(height, resized[0], settings.height), middle(width, resized[1], settings.width)};
}

Crop random_crop(int64_t height, int64_t width, const PictureSettings& settings, uint64_t seed) {
  std::mt19937_64 engine(seed);  // the standard fixes its numbers, but not those of its distributions
  const auto uniform = [&] { return static_cast<double>(engine() >> 11) * 0x1p-53; };
  const auto somewhere = [&](int64_t size, double largest_step, int64_t count) {
    const double step = largest_step * (1 - (1 - kLeastCropSide) * uniform());
    return Sampling{(size - step * count) * uniform(), step, count};
  };
  double down = static_cast<double>(height) / settings.height, across = static_cast<double>(width) / settings.width;
  if (settings.shortest_edge) down = across = std::min(down, across);  // the model knows things in their own shape

  const Sampling rows = somewhere(height, down, settings.height), columns = somewhere(width, across, settings.width);
  const Sampling mirrored{columns.start + columns.step * columns.count, -columns.step, columns.count};
  return {rows, uniform() < 0.5 ? mirrored : columns};
}

Tensor normalised(const Tensor& picture, const PictureSettings& settings) {
  Tensor result = Tensor::empty({3, settings.height, settings.width});
  const std::span<const uint8_t> from = picture.data<uint8_t>();
  float* to = result.mutable_data<float>().data();
  for (int channel = 0; channel < 3; ++channel) {
    std::array<float, 256> values;
    for (int level = 0; level < std::ssize(values); ++level)
      values[level] = (level * settings.scale - settings.mean[channel]) / settings.deviation[channel];
    for (size_t at = channel; at < from.size(); at += 3) *to++ = values[from[at]];
  }
  return result;
}

}  // namespace

Tensor prepare_picture(const Tensor& picture, const PictureSettings& settings, std::optional<uint64_t> seed) {
  const Shape& shape = picture.shape();
  require(picture.dtype() == DType::U8 && shape.rank() == 3 && shape[2] == 3 && shape.element_count() > 0,
          "prepare_picture: a picture is u8[height,width,3] and not empty, but this is {}", picture.type());
  data::check_picture_size(shape[0], shape[1]);
  data::check_settings(settings, ErrorKind::InvalidArgument);
  const Crop crop = seed ? random_crop(shape[0], shape[1], settings, *seed) : middle_crop(shape[0], shape[1], settings);
  return normalised(data::resample(picture.to(Device::Cpu), crop.rows, crop.columns, settings.filter), settings);
}

}  // namespace cotan
