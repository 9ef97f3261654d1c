// Importers for Resize and Upsample. Each axis is resampled by itself, with taps that are worked out here.
#include <cmath>

#include "formats/onnx/import/call.h"

namespace cotan::onnx {
namespace {

enum class Filter { Nearest, Linear, Cubic };
enum class Mapping { HalfPixel, HalfPixelSymmetric, PytorchHalfPixel, AlignCorners, Asymmetric, Crop, TfHalfPixel };
enum class Rounding { HalfDown, HalfUp, Floor, Ceil };

constexpr int64_t kMaxLength = int64_t{1} << 40;  // of an axis: past all memory, and exact in a double

struct Axis {
  int64_t index, from, to;
  double scale = 1;
  double start = 0, end = 1;  ///< The region of interest, as shares of the axis.
};

/// Where output position `i` lies in the input.
double source_position(const Axis& axis, Mapping mapping, int64_t i) {
  const double half_pixel = (i + 0.5) / axis.scale - 0.5;
  const double share = axis.to > 1 ? static_cast<double>(i) / (axis.to - 1) : 0;
  switch (mapping) {
    case Mapping::HalfPixel: return half_pixel;
    case Mapping::HalfPixelSymmetric: return half_pixel + (axis.from - axis.to / axis.scale) / 2;
    case Mapping::PytorchHalfPixel: return axis.to > 1 ? half_pixel : 0;
    case Mapping::AlignCorners: return share * (axis.from - 1);
    case Mapping::Asymmetric: return i / axis.scale;
    case Mapping::Crop: return std::lerp(axis.start, axis.end, axis.to > 1 ? share : 0.5) * (axis.from - 1);
    case Mapping::TfHalfPixel: return half_pixel + 0.5;
  }
  return 0;
}

double round_position(double position, Rounding rounding) {
  // Scales are stored as f32, so a position that is meant to be a tie misses it by a rounding error.
  const double tie = std::round(2 * position) / 2;
  if (std::abs(position - tie) < 1e-7 * (1 + std::abs(tie))) position = tie;
  switch (rounding) {
    case Rounding::HalfDown: return std::ceil(position - 0.5);
    case Rounding::HalfUp: return std::floor(position + 0.5);
    case Rounding::Floor: return std::floor(position);
    case Rounding::Ceil: return std::ceil(position);
  }
  return 0;
}

/// Keys's cubic convolution kernel.
double cubic_weight(double distance, double a) {
  if (distance <= 1) return ((a + 2) * distance - (a + 3)) * distance * distance + 1;
  return distance < 2 ? (((distance - 5) * distance + 8) * distance - 4) * a : 0;
}

int64_t clamp_to(const Axis& axis, double position) {
  return static_cast<int64_t>(std::clamp<double>(position, 0, axis.from - 1));
}

Value resize_nearest(const Call& op, const Value& x, const Axis& axis, const std::vector<double>& positions) {
  auto rounding =
      static_cast<Rounding>(op.choice("nearest_mode", {"round_prefer_floor", "round_prefer_ceil", "floor", "ceil"}));
  if (op.opset < 11 && !op.has("nearest_mode")) rounding = axis.scale < 1 ? Rounding::Ceil : Rounding::Floor;
  const int64_t factor = axis.to / axis.from;
  bool is_repetition = factor * axis.from == axis.to;
  Ints indices;
  for (const double position : positions) {
    indices.push_back(clamp_to(axis, round_position(position, rounding)));
    is_repetition = is_repetition && indices.back() == (std::ssize(indices) - 1) / factor;
  }
  if (!is_repetition || x.rank() == kMaxRank) return resample(x, axis.index, indices, {}, 1);
  const Value each = unsqueeze(x, {axis.index + 1});  // a view, which fuses with its consumer
  return reshape_to(broadcast_to(each, each.shape().with(axis.index + 1, factor)), x.shape().with(axis.index, axis.to));
}

Value resize_filtered(const Call& op, const Value& x, const Axis& axis, const std::vector<double>& positions,
                      Filter filter) {
  const double stretch = op.flag("antialias") ? std::max(1 / axis.scale, 1.0) : 1;
  const double reach = std::ceil((filter == Filter::Cubic ? 2 : 1) * stretch);
  check_table("its filter", 2 * reach * axis.to);
  const auto taps = static_cast<int64_t>(2 * reach);
  const double a = op.real("cubic_coeff_a", -0.75);
  const bool excludes_outside = op.flag("exclude_outside");
  Ints indices;
  std::vector<double> weights;
  for (const double position : positions) {
    double total = 0;
    for (int64_t tap = 0; tap < taps; ++tap) {
      const double at = std::floor(position) - reach + 1 + tap, distance = std::abs(at - position) / stretch;
      const double weight = filter == Filter::Cubic ? cubic_weight(distance, a) : std::max(1 - distance, 0.0);
      indices.push_back(clamp_to(axis, at));
      weights.push_back(excludes_outside && indices.back() != at ? 0 : weight);
      total += weights.back();
    }
    for (double& weight : std::span(weights).last(taps)) weight /= total == 0 ? 1 : total;
  }
  return resample(x, axis.index, indices, weights, taps);
}

Value resize_axis(const Call& op, const Value& x, const Axis& axis, Filter filter, Mapping mapping) {
  if (axis.from == axis.to && axis.scale == 1 && axis.start == 0 && axis.end == 1) return x;
  if (axis.to == 0) return slice(x, axis.index, {0, 0});
  op.check(axis.from > 0, "axis {} of {} is empty", axis.index, x.shape());
  check_table("its axis", axis.to);
  std::vector<double> positions, inside;
  for (int64_t i = 0; i < axis.to; ++i) {
    positions.push_back(source_position(axis, mapping, i));
    op.check(std::isfinite(positions.back()), "its region of interest is not finite");
    inside.push_back(positions.back() >= 0 && positions.back() <= axis.from - 1);
  }
  Value y = filter == Filter::Nearest ? resize_nearest(op, x, axis, positions)
                                      : resize_filtered(op, x, axis, positions, filter);
  if (mapping != Mapping::Crop) return y;
  const Value outside = cast(op.graph.full({}, op.real("extrapolation_value", 0)), y.dtype());
  return where(along_axis(op.constant(inside, DType::Bool), axis.index, x.rank()), y, outside);
}

void apply_sizes(const Call& op, const Ints& sizes, std::vector<Axis>& axes) {
  op.check(sizes.size() == axes.size(), "the sizes {} do not have an entry for each of {} axes", sizes, axes.size());
  double smallest = INFINITY, largest = 0;
  for (size_t i = 0; i < axes.size(); ++i) {
    op.check(sizes[i] >= 0 && sizes[i] <= kMaxLength, "the sizes are {}", sizes);
    axes[i].to = sizes[i];
    if (axes[i].from > 0) axes[i].scale = static_cast<double>(sizes[i]) / axes[i].from;
    smallest = std::min(smallest, axes[i].scale);
    largest = std::max(largest, axes[i].scale);
  }
  const size_t policy = op.choice("keep_aspect_ratio_policy", {"stretch", "not_larger", "not_smaller"});
  if (policy == 0) return;
  for (Axis& axis : axes) {
    axis.scale = policy == 1 ? smallest : largest;
    axis.to = std::llround(axis.scale * axis.from);
  }
}

void apply_scales(const Call& op, const std::vector<float>& scales, std::vector<Axis>& axes) {
  op.check(scales.size() == axes.size(), "it has {} scales for {} axes", scales.size(), axes.size());
  for (size_t i = 0; i < axes.size(); ++i) {
    // In f32, as the standard's shape inference has it.
    const float length = axes[i].from * static_cast<float>(axes[i].end - axes[i].start) * scales[i];
    op.check(scales[i] > 0 && length >= 0 && length <= kMaxLength, "the scale of axis {} is {}", axes[i].index,
             scales[i]);
    axes[i].scale = scales[i];
    axes[i].to = static_cast<int64_t>(length);
  }
}

Value resize_image(const Call& op) {
  const Value& x = op[0];
  const std::string mode = op.text("mode", "nearest");  // the oldest files say "bilinear"
  const auto filter =
      mode == "bilinear" ? Filter::Linear : static_cast<Filter>(op.choice("mode", {"nearest", "linear", "cubic"}));
  auto mapping = static_cast<Mapping>(op.choice(
      "coordinate_transformation_mode", {"half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners",
                                         "asymmetric", "tf_crop_and_resize", "tf_half_pixel_for_nn"}));
  op.check(op.opset >= 11 || op.input_count() <= 2, "it has the inputs of opset 11, but the model has opset {}",
           op.opset);
  if (op.opset < 11 && !op.has("coordinate_transformation_mode")) mapping = Mapping::Asymmetric;

  std::vector<Axis> axes;
  for (const int64_t axis : op.has("axes") ? op.ints("axes") : all_axes(x.rank())) {
    axes.push_back({op.check.axis(axis, x.rank()), x.shape()[axis], x.shape()[axis]});
  }
  op.check.axes(op.ints("axes"), x.rank());
  if (mapping == Mapping::Crop && op.has_input(1)) {
    const std::vector<double> region = op.known(1).to_vector<double>();
    op.check(region.size() == 2 * axes.size(), "its region of interest does not have two entries for each axis");
    for (size_t i = 0; i < axes.size(); ++i) {
      axes[i].start = region[i];
      axes[i].end = region[axes.size() + i];
    }
  }
  if (op.has_input(3) && op[3].shape().element_count() > 0) {
    apply_sizes(op, op.known_ints(3), axes);
  } else {
    apply_scales(op, op.has("scales") ? op.reals("scales") : op.known(op.opset < 11 ? 1 : 2).to_vector<float>(), axes);
  }

  const bool rounds = filter != Filter::Nearest && !is_float(x.dtype());
  Value y = rounds ? cast(x, DType::F32) : filter == Filter::Nearest ? x : widen(x);
  for (const Axis& axis : axes) y = resize_axis(op, y, axis, filter, mapping);
  return cast(rounds ? round(y) : y, x.dtype());
}

constexpr Importer kImporters[] = {{"Resize", resize_image, "x roi scales sizes",
                                    "antialias axes coordinate_transformation_mode cubic_coeff_a exclude_outside "
                                    "extrapolation_value keep_aspect_ratio_policy mode nearest_mode"},
                                   {"Upsample", resize_image, "x scales", "mode scales"}};

}  // namespace

Importers resize_importers() { return kImporters; }

}  // namespace cotan::onnx
