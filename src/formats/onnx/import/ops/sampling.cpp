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

/// Every combination of one tap on each axis, with its position in those axes merged. Their sizes end `shape`.
Taps combined(const Call& op, const std::vector<Taps>& axes, const Shape& shape) {
  const size_t first_axis = shape.rank() - axes.size();
  constexpr size_t kMaxTerms = 256;  // cubic on four axes
  Taps merged = axes[0];
  for (size_t axis = 1; axis < axes.size(); ++axis) {
    if (merged.size() * axes[axis].size() > kMaxTerms) op.refuse("it has too many spatial axes");
    Taps next;
    for (const Tap& outer : merged) {
      for (const Tap& inner : axes[axis]) {
        next.push_back({outer.index * shape[first_axis + axis] + inner.index, outer.weight * inner.weight});
      }
    }
    merged = std::move(next);
  }
  return merged;
}

/// The weighted values of those. The image is [N, C, ...], each tap [N, 1, P], and each term [N, C, P].
Values sample_terms(const Call& op, const Value& image, const std::vector<Taps>& axes) {
  const Value flat = flatten(image, 2);
  Values terms;
  for (const Tap& tap : combined(op, axes, image.shape()))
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

/// How RoI align divides its boxes along one axis. The values are [boxes, 1, 1, 1, 1].
struct Bins {
  Value start, size;
  Value samples;  ///< In each bin.
  int64_t count, most_samples;
};

Bins bins_of(const Call& op, const Value& boxes, int64_t axis) {
  constexpr int64_t kMostSamples = 1024;
  const bool is_centred = op.has("coordinate_transformation_mode")
                              ? op.choice("coordinate_transformation_mode", {"half_pixel", "output_half_pixel"}) == 0
                              : op.opset >= 16;
  const auto each_box = [&](int64_t column) {
    return reshape(slice(boxes, 1, {column, column + 1}), {boxes.shape()[0], 1, 1, 1, 1});
  };
  const Value start = each_box(1 - axis), extent = each_box(3 - axis) - start;
  const int64_t count = op.integer(axis == 0 ? "output_height" : "output_width", 1);
  const int64_t ratio = op.integer("sampling_ratio", 0);
  const Value size = (is_centred ? extent : maximum(extent, 1)) / count;
  // Without a ratio, there is about a sample for each pixel.
  const Value samples = ratio > 0 ? full_like(size, ratio) : stop_gradient(maximum(ceil(size), 0));
  int64_t most = std::max<int64_t>(ratio, 1);
  if (ratio <= 0 && boxes.shape()[0] > 0) {
    most = op.known(cast(reduce_max(maximum(samples, 1)), DType::I64), "its largest box").item<int64_t>();
    if (most > kMostSamples) op.refuse(fmt::format("a bin takes more than the limit, {} samples a side", kMostSamples));
  }
  return {is_centred ? start - 0.5 : start, size, samples, count, most};
}

/// The taps of each of `points`, which are [boxes, rows, columns, samples down, samples across]. A box with fewer
/// samples than there is room for repeats its last, which leaves a maximum as it is, and has no weight in a mean.
Taps roi_taps(const Bins& bins, const Shape& points, int64_t axis, int64_t size, bool is_mean) {
  Graph& graph = bins.start.graph();
  const auto counter = [&](int64_t along) {
    return along_axis(graph.iota({points[along]}, 0, bins.start.dtype()), along, points.rank());
  };
  const Value sample = counter(3 + axis), step = (minimum(sample, bins.samples - 1) + 0.5) / maximum(bins.samples, 1);
  const Value position = bins.start + (counter(1 + axis) + step) * bins.size;
  const Value counts = (position >= -1) & (position <= size) & (is_mean ? sample < bins.samples : bins.samples > 0);
  const Value share = is_mean ? 1 / maximum(bins.samples, 1) : full_like(bins.samples, 1);
  Taps taps = keep_inside(linear_taps(minimum(maximum(position, 0), size - 1)), size, Outside::Border);
  for (Tap& tap : taps) tap.weight = where(counts, tap.weight * share, 0);
  return taps;
}

/// Both taps of all samples as one, [boxes, rows or 1, columns or 1, the terms of a bin].
Tap in_each_bin(const Taps& taps, const Shape& points, int64_t axis) {
  const Shape terms{points[0], axis == 0 ? points[1] : 1, axis == 1 ? points[2] : 1, 2 * points[3], 2 * points[4]};
  const auto joined = [&](Value Tap::* part) {
    const Value both = concat({taps[0].*part, taps[1].*part}, 3 + axis);
    return flatten(broadcast_to(both, terms), 3);
  };
  return {joined(&Tap::index), joined(&Tap::weight)};
}

/// With the channels last, each term is one dense row.
Value roi_align(const Call& op) {
  const Value &image = op.of_rank(0, 4), boxes = widen(op.of_rank(1, 2)) * op.real("spatial_scale", 1);
  const Shape& shape = image.shape();
  const bool is_mean = op.choice("mode", {"avg", "max"}) == 0;
  const Bins down = bins_of(op, boxes, 0), across = bins_of(op, boxes, 1);
  const Shape points = {boxes.shape()[0], down.count, across.count, down.most_samples, across.most_samples};
  const Tap row = in_each_bin(roi_taps(down, points, 0, shape[2], is_mean), points, 0);
  const Tap column = in_each_bin(roi_taps(across, points, 1, shape[3], is_mean), points, 1);

  const Value owners = along_axis(cast(op.of_rank(2, 1), DType::I64), 0, 4);
  const Value indices = (owners * shape[2] + row.index) * shape[3] + column.index, weights = row.weight * column.weight;
  const Value rows = reshape(transpose(image, {0, 2, 3, 1}), {shape.with(1, 1).element_count(), shape[1]});
  const Value pixels = pad(rows, {0, 0}, {1, 0});  // which makes a copy of what would be a strided view
  const Value terms = cast(gather(pixels, indices, 0), weights.dtype()) * unsqueeze(weights, {4});
  return cast(transpose(is_mean ? sum(terms, {3}) : reduce_max(terms, {3}), {0, 3, 1, 2}), image.dtype());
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
