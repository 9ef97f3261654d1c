// Importers for the ops that read an image at positions that are data: grid sample, RoI align and deformable
// convolution. A position becomes a few taps on each axis, and each combination of taps is one gather.
#include "formats/onnx/import/ops/windows.h"

namespace cotan::onnx {
namespace {

enum class Outside { Zeros, Border, Reflection, CornerReflection };

struct Tap {
  Value index;  ///< A whole-valued float, until `keep_inside` makes it an integer.
  Value weight;
};
using Taps = std::vector<Tap>;

Taps nearest_taps(const Value& position) { return {{round(position), full_like(position, 1)}}; }

Taps linear_taps(const Value& position) {
  const Value low = floor(position), fraction = position - low;
  return {{low, 1 - fraction}, {low + 1, fraction}};
}

Taps cubic_taps(const Value& position) {
  constexpr double kA = -0.75;  // fixed by the standard
  const auto near = [](const Value& d) { return ((kA + 2) * d - (kA + 3)) * d * d + 1; };
  const auto far = [](const Value& d) { return (((d - 5) * d + 8) * d - 4) * kA; };
  const Value low = floor(position), fraction = position - low;
  return {
      {low - 1, far(fraction + 1)}, {low, near(fraction)}, {low + 1, near(1 - fraction)}, {low + 2, far(2 - fraction)}};
}

Taps keep_inside(Taps taps, int64_t size, Outside outside) {
  for (Tap& tap : taps) {
    if (outside == Outside::Zeros) tap.weight = where((tap.index >= 0) & (tap.index < size), tap.weight, 0);
    Value index = cast(tap.index, DType::I64);
    if (outside >= Outside::Reflection && size > 1) {
      // The mirror lies on the last pixel's centre, or on its edge.
      const int64_t on_edge = outside == Outside::Reflection, period = 2 * (size - 1 + on_edge);
      index = remainder(index, period);
      index = minimum(index, period - on_edge - index);
    }
    tap.index = minimum(maximum(index, 0), size - 1);
  }
  return taps;
}

/// The weighted values of every combination of taps. The image is [N, C, ...], each tap [N, 1, P], each term [N, C, P].
Values sample_terms(const Call& op, const Value& image, const std::vector<Taps>& axes) {
  constexpr size_t kMaxTerms = 256;  // cubic on four axes
  Taps merged = axes[0];
  for (size_t axis = 1; axis < axes.size(); ++axis) {
    if (merged.size() * axes[axis].size() > kMaxTerms) op.refuse("it has too many spatial axes");
    Taps next;
    for (const Tap& outer : merged) {
      for (const Tap& inner : axes[axis]) {
        next.push_back({outer.index * image.shape()[2 + axis] + inner.index, outer.weight * inner.weight});
      }
    }
    merged = std::move(next);
  }
  const Value flat = flatten(image, 2);
  Values terms;
  for (const Tap& tap : merged)
    terms.push_back(cast(gather_along(flat, tap.index, 2), tap.weight.dtype()) * tap.weight);
  return terms;
}

Value fold(const Values& terms, Value (*combine)(const Operand&, const Operand&)) {
  Value result = terms[0];
  for (size_t i = 1; i < terms.size(); ++i) result = combine(result, terms[i]);
  return result;
}

Value grid_sample(const Call& op) {
  const Value &image = op[0], grid = widen(op.of_rank(1, image.rank()));
  const Ints sizes = spatial_sizes(op, image.shape());
  const int64_t rank = std::ssize(sizes);
  op.check(rank > 0 && grid.shape()[-1] == rank, "the grid {} does not suit {}", grid.shape(), image.shape());
  const bool aligns_corners = op.flag("align_corners");
  auto outside = static_cast<Outside>(op.choice("padding_mode", {"zeros", "border", "reflection"}));
  if (outside == Outside::Reflection && aligns_corners) outside = Outside::CornerReflection;
  constexpr Taps (*kFilters[])(const Value&) = {linear_taps, nearest_taps, cubic_taps};
  const auto filter = kFilters[op.choice("mode", {"linear", "nearest", "cubic", "bilinear", "nearest", "bicubic"}) % 3];

  std::vector<Taps> axes;
  for (int64_t axis = 0; axis < rank; ++axis) {  // the grid lists the last axis first
    const Value share = unsqueeze(flatten(slice(grid, -1, {rank - 1 - axis, rank - axis}), 1), {1}) + 1;
    const Value position = aligns_corners ? share * 0.5 * (sizes[axis] - 1) : (share * sizes[axis] - 1) * 0.5;
    axes.push_back(keep_inside(filter(position), sizes[axis], outside));
  }
  Ints shape(grid.shape().begin(), grid.shape().end() - 1);
  shape.insert(shape.begin() + 1, image.shape()[1]);
  return cast(reshape(fold(sample_terms(op, image, axes), operator+), shape), image.dtype());
}

Value affine_grid(const Call& op) {
  const Value theta = widen(op.of_rank(0, 3));
  const Shape grid = spatial_sizes(op, op.known_ints(1));
  Values coordinates = {op.graph.full(grid, 1, theta.dtype())};
  for (int64_t axis = 0; axis < grid.rank(); ++axis) {
    const Value index = op.graph.iota(grid, axis, theta.dtype());
    const Value share =
        op.flag("align_corners") ? index * 2 / std::max<int64_t>(grid[axis] - 1, 1) : (index * 2 + 1) / grid[axis];
    coordinates.insert(coordinates.begin(), share - 1);
  }
  const Value points = reshape(stack(coordinates, -1), {grid.element_count(), grid.rank() + 1});
  Ints shape = grid.to_vector();
  shape.insert(shape.begin(), theta.shape()[0]);
  shape.push_back(grid.rank());
  return cast(reshape(matmul(points, transpose(theta)), shape), op[0].dtype());
}

Value roi_align(const Call& op) {
  const Value &image = op.of_rank(0, 4), boxes = widen(op.of_rank(1, 2)) * op.real("spatial_scale", 1);
  const int64_t samples = op.integer("sampling_ratio", 0);
  if (samples <= 0) op.refuse("without a sampling_ratio the number of samples depends on computed data");
  const bool is_centred = op.has("coordinate_transformation_mode")
                              ? op.choice("coordinate_transformation_mode", {"half_pixel", "output_half_pixel"}) == 0
                              : op.opset >= 16;
  const Shape points = {boxes.shape()[0], op.integer("output_height", 1), samples, op.integer("output_width", 1),
                        samples};
  const auto each_point = [&](const Value& value) {
    return reshape(broadcast_to(value, points), {1, 1, points.element_count()});
  };
  const auto each_box = [&](int64_t column) {
    return reshape(slice(boxes, 1, {column, column + 1}), {points[0], 1, 1, 1, 1});
  };

  // The batch is one more axis to sample on.
  const Value owner = each_point(along_axis(cast(op.of_rank(2, 1), DType::I64), 0, 5));
  std::vector<Taps> axes = {{{owner, op.graph.full({}, 1, boxes.dtype())}}};
  for (const int64_t axis : {0, 1}) {
    const Value start = each_box(1 - axis), extent = each_box(3 - axis) - start;
    const int64_t size = image.shape()[2 + axis], bins = 1 + 2 * axis;
    const Value step =
        op.graph.iota(points, bins, boxes.dtype()) + (op.graph.iota(points, bins + 1, boxes.dtype()) + 0.5) / samples;
    const Value position = each_point((is_centred ? start - 0.5 : start) +
                                      step * (is_centred ? extent : maximum(extent, 1)) / points[bins]);
    Taps taps = keep_inside(linear_taps(minimum(maximum(position, 0), size - 1)), size, Outside::Border);
    for (Tap& tap : taps) tap.weight = where((position >= -1) & (position <= size), tap.weight, 0);
    axes.push_back(taps);
  }
  const Values terms = sample_terms(op, unsqueeze(transpose(image, {1, 0, 2, 3}), {0}), axes);
  Ints shape = points.to_vector();
  shape.insert(shape.begin(), image.shape()[1]);
  const Value pooled = op.choice("mode", {"avg", "max"}) == 0
                           ? mean(reshape(fold(terms, operator+), shape), {3, 5})
                           : reduce_max(reshape(fold(terms, maximum), shape), {3, 5});
  return cast(transpose(pooled, {1, 0, 2, 3}), image.dtype());
}

Value deformable_conv(const Call& op) {
  const Value &x = op[0], &w = op.of_rank(1, x.rank()), offsets = widen(op.of_rank(2, x.rank()));
  const Ints sizes = spatial_sizes(op, x.shape()), output = spatial_sizes(op, offsets.shape());
  const Window window = read_window(op, kernel_sizes(op, w), sizes);
  const int64_t rank = std::ssize(sizes), batch = x.shape()[0], groups = op.integer("group", 1),
                sets = op.integer("offset_group", 1);
  op.check(rank > 0 && groups > 0 && sets > 0 && sets <= x.shape()[1], "it has {} groups and {} offset groups", groups,
           sets);
  const int64_t taps = Shape(window.size).element_count(), places = Shape(output).element_count();
  const Value shifts = reshape(offsets, {batch * sets, taps, rank, places});

  std::vector<Taps> axes;
  for (int64_t axis = 0; axis < rank; ++axis) {
    const Value in_window =
        reshape(op.graph.iota(window.size, axis, offsets.dtype()), {taps, 1, 1}) * window.dilation[axis];
    const Value start =
        flatten(op.graph.iota(output, axis, offsets.dtype())) * window.stride[axis] - window.padding[axis];
    const Value position =
        reshape(slice(shifts, 2, {axis, axis + 1}) + (in_window + start), {batch * sets, 1, taps * places});
    axes.push_back(keep_inside(linear_taps(position), sizes[axis], Outside::Zeros));
  }
  const Value planes = reshape_to(x, x.shape().with(0, batch * sets).with(1, x.shape()[1] / sets));
  Value columns = cast(fold(sample_terms(op, planes, axes), operator+), x.dtype());
  if (op.has_input(4)) columns = columns * reshape(op[4], {batch * sets, 1, taps * places});
  const int64_t depth = w.shape()[1] * taps;
  const Value products =
      matmul(reshape(w, {groups, w.shape()[0] / groups, depth}), reshape(columns, {batch, groups, depth, places}));
  const Value y = reshape_to(products, offsets.shape().with(1, w.shape()[0]));
  return op.has_input(3) ? y + along_axis(op.of_rank(3, 1), 1, y.rank()) : y;
}

constexpr Importer kImporters[] = {
    {"AffineGrid", affine_grid, "theta size", "align_corners"},
    {"DeformConv", deformable_conv, "x w offsets bias mask", "dilations group kernel_shape offset_group pads strides"},
    {"GridSample", grid_sample, "x grid", "align_corners mode padding_mode"},
    {"RoiAlign", roi_align, "x boxes owners",
     "coordinate_transformation_mode mode output_height output_width sampling_ratio spatial_scale"},
};

}  // namespace

Importers sampling_importers() { return kImporters; }

}  // namespace cotan::onnx
