// A separable filter that widens as the picture shrinks. It goes along the rows first, and rounds to bytes after each
// pass, because the models' own preprocessing does: where a filter overshoots, the order shows. Sums are of
// integers, which every processor rounds alike.
#include "data/resampling.h"

#include <cmath>
#include <numbers>

namespace cotan::data {
namespace {

using Filter = PictureSettings::Filter;

constexpr int kWeightBits = 22;  // leaves an i32 room for a level, a sign and an overshoot
constexpr int32_t kOne = 1 << kWeightBits;

struct Kernel {
  double radius;
  double (*weight)(double distance);  ///< From 0 to below the radius.
};

double triangle(double distance) { return 1 - distance; }

/// Catmull and Rom's.
double cubic(double distance) {
  if (distance < 1) return 1 + distance * distance * (1.5 * distance - 2.5);
  return -0.5 * (distance - 1) * (distance - 2) * (distance - 2);
}

double windowed_sinc(double distance) {
  const double angle = std::numbers::pi * distance;
  return distance == 0 ? 1 : 3 * std::sin(angle) * std::sin(angle / 3) / (angle * angle);
}

Kernel kernel_of(Filter filter) {
  if (filter == Filter::Lanczos) return {.radius = 3, .weight = windowed_sinc};
  if (filter == Filter::Bicubic) return {.radius = 2, .weight = cubic};
  return {.radius = 1, .weight = triangle};
}

/// The neighbouring pixels that make one of the result.
struct Taps {
  int64_t first = 0;
  std::vector<int32_t> weights;  ///< They add up to about `kOne`.
};

Taps taps_around(double centre, double step, int64_t size, Filter filter) {
  const auto within = [&](double place) { return std::clamp<int64_t>(std::floor(place), 0, size - 1); };
  if (filter == Filter::Nearest) return {within(centre), {kOne}};
  const Kernel kernel = kernel_of(filter);
  const double stretch = std::max(std::abs(step), 1.0), reach = kernel.radius * stretch;
  Taps taps{.first = within(centre - reach + 0.5)};
  std::vector<double> weights;
  double total = 0;
  for (int64_t pixel = taps.first; pixel <= within(centre + reach - 0.5); ++pixel) {
    const double distance = std::abs(pixel + 0.5 - centre) / stretch;
    total += weights.emplace_back(distance < kernel.radius ? kernel.weight(distance) : 0);
  }
  for (const double weight : weights) taps.weights.push_back(std::lround(weight / total * kOne));
  return taps;
}

/// The taps for each pixel along one axis of the result, and the part of the picture that they reach.
struct Axis {
  Axis(const Sampling& sampling, int64_t size, Filter filter) : begin(size) {
    for (int64_t i = 0; i < sampling.count; ++i) {
      taps.push_back(taps_around(sampling.start + (i + 0.5) * sampling.step, sampling.step, size, filter));
      begin = std::min(begin, taps.back().first);
      end = std::max(end, taps.back().first + std::ssize(taps.back().weights));
    }
  }

  std::vector<Taps> taps;
  int64_t begin, end = 0;
};

uint8_t to_byte(int32_t sum) { return std::clamp((sum + kOne / 2) >> kWeightBits, 0, 255); }

// Along a row the channels stay interleaved, and each weight is repeated to match. Four pixels fill three vectors:
//
//   levels   R0 G0 B0 R1 | G1 B1 R2 G2 | B2 R3 G3 B3
//   weights  w0 w0 w0 w1 | w1 w1 w2 w2 | w2 w3 w3 w3
constexpr size_t kGroup = 12;

std::vector<int32_t> interleaved(const std::vector<int32_t>& weights) {
  std::vector<int32_t> repeated;
  for (const int32_t weight : weights) repeated.insert(repeated.end(), 3, weight);
  repeated.resize((repeated.size() + kGroup - 1) / kGroup * kGroup);
  return repeated;
}

void blend_pixel(const int32_t* levels, std::span<const int32_t> weights, uint8_t* result) {
  int32_t sums[kGroup] = {};
  for (size_t at = 0; at < weights.size(); at += kGroup)
    for (size_t lane = 0; lane < kGroup; ++lane) sums[lane] += levels[at + lane] * weights[at + lane];
  for (int channel = 0; channel < 3; ++channel)
    result[channel] = to_byte(sums[channel] + sums[channel + 3] + sums[channel + 6] + sums[channel + 9]);
}

Tensor resample_across(const Tensor& picture, Axis columns) {
  const int64_t height = picture.shape()[0], width = picture.shape()[1], reached = (columns.end - columns.begin) * 3;
  for (Taps& taps : columns.taps) taps.weights = interleaved(taps.weights);
  Tensor result = Tensor::empty({height, std::ssize(columns.taps), 3}, DType::U8);
  const uint8_t* from = picture.data<uint8_t>().data();
  uint8_t* to = result.mutable_data<uint8_t>().data();
  std::vector<int32_t> levels(reached + kGroup);
  for (int64_t y = 0; y < height; ++y) {
    std::copy_n(from + (y * width + columns.begin) * 3, reached, levels.data());
    for (const Taps& taps : columns.taps) {
      blend_pixel(&levels[(taps.first - columns.begin) * 3], taps.weights, to);
      to += 3;
    }
  }
  return result;
}

/// `part` has only the rows that are reached.
Tensor resample_down(const Tensor& part, const Axis& rows) {
  Tensor result = Tensor::empty(part.shape().with(0, std::ssize(rows.taps)), DType::U8);
  const int64_t length = part.shape()[1] * 3;
  uint8_t* to = result.mutable_data<uint8_t>().data();
  std::vector<int32_t> sums;
  for (const Taps& taps : rows.taps) {
    sums.assign(length, 0);
    const uint8_t* row = part.data<uint8_t>().data() + (taps.first - rows.begin) * length;
    for (const int32_t weight : taps.weights) {
      for (int64_t i = 0; i < length; ++i) sums[i] += weight * row[i];
      row += length;
    }
    to = std::transform(sums.begin(), sums.end(), to, to_byte);
  }
  return result;
}

}  // namespace

Tensor resample(const Tensor& picture, const Sampling& rows, const Sampling& columns, Filter filter) {
  const Axis down(rows, picture.shape()[0], filter);
  return resample_down(resample_across(picture.rows(down.begin, down.end), {columns, picture.shape()[1], filter}),
                       down);
}

}  // namespace cotan::data
