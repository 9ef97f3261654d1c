// Importers for the ops that make constants, read shapes or rearrange elements.
#include <cmath>

#include "formats/onnx/import/call.h"
#include "formats/onnx/import/narrow_values.h"
#include "formats/onnx/import/ops/selection.h"
#include "ir/elements.h"
#include "transforms/staging.h"

namespace cotan::onnx {
namespace {

/// Sizes from a file are clamped to this before they are added, so that no sum overflows. No tensor comes near it.
constexpr int64_t kHuge = int64_t{1} << 60;

Value constant(const Call& op) {
  op.check(op.node.attributes.size() == 1, "it must have one attribute, but has {}", op.node.attributes.size());
  const Attribute& value = op.node.attributes[0];
  if (!value.tensors.empty()) return op.stored(value.tensors[0]);
  if (value.name == "value_int") return op.graph.full({}, op.integer(value.name), DType::I64);
  if (value.name == "value_float") return op.graph.full({}, op.real(value.name));
  if (value.name == "value_ints") return op.constant(op.ints(value.name));
  if (value.name == "value_floats") return op.graph.constant(Tensor(value.floats, {std::ssize(value.floats)}));
  op.refuse(fmt::format("\"{}\" is not supported", value.name));
}

Value constant_of_shape(const Call& op) {
  const Attribute* value = op.node.find("value");
  if (!value) return op.graph.full(op.known_ints(0), 0);
  op.check(value->tensors.size() == 1 && stated_shape(value->tensors[0]).element_count() == 1,
           "its value must be one number");
  Tensor filler = value->tensors[0].value;
  if (const NumberFormat* format = find_narrow_format(value->tensors[0].type))
    filler = op.known(unpack(*format, op.graph.constant(filler)), "its value");
  return op.graph.full(op.known_ints(0), element(filler, 0), filler.dtype());
}

Value shape_of(const Call& op) {
  const Shape& shape = op[0].shape();
  const auto position = [&](int64_t axis) {
    return std::clamp<int64_t>(axis < 0 ? axis + shape.rank() : axis, 0, shape.rank());
  };
  const int64_t start = position(op.integer("start", 0)), end = position(op.integer("end", shape.rank()));
  return op.constant(Ints(shape.begin() + start, shape.begin() + std::max(start, end)));
}

Value range(const Call& op) {
  const DType dtype = op[0].dtype();
  const auto number = [&](size_t input) { return element(op.known(input).reshape({}), 0); };
  const Scalar start = number(0), delta = number(2);
  // Long doubles hold every int64. A float range is as long as its own arithmetic makes it.
  const auto exact = [](Scalar value) -> long double {
    return value.dtype() == DType::F64 ? value.as<double>() : static_cast<long double>(value.as<int64_t>());
  };
  op.check(exact(delta) != 0, "its step is 0");
  long double steps = (exact(number(1)) - exact(start)) / exact(delta);
  if (is_float(dtype)) steps = dtype == DType::F64 ? static_cast<double>(steps) : static_cast<float>(steps);
  op.check(steps < kHuge, "it has too many elements");
  const Value positions =
      op.graph.iota({static_cast<int64_t>(std::max(0.0L, std::ceil(steps)))}, 0, accumulator_type(dtype));
  return cast(positions * delta + start, dtype);
}

/// For each element of a matrix, how far it lies to the right of the diagonal.
Value diagonal_offsets(const Call& op, const Shape& shape) {
  const Shape matrix = {shape[-2], shape[-1]};
  return op.graph.iota(matrix, 1) - op.graph.iota(matrix, 0);
}

Value eye_like(const Call& op) {
  const Value& x = op.of_rank(0, 2);
  return cast(equal(diagonal_offsets(op, x.shape()), op.integer("k", 0)), op.dtype("dtype", x.dtype()));
}

Value triangle(const Call& op) {
  const Value offsets = diagonal_offsets(op, op[0].shape());
  const Value k = op.has_input(1) ? reshape(op[1], {}) : op.graph.full({}, 0, DType::I64);
  return where(op.flag("upper", true) ? offsets >= k : offsets <= k, op[0], full_like(op[0], 0));
}

Value reshape_with_zeros(const Call& op) {
  Ints sizes = op.attribute_or_input("shape", 5, 1).value_or(Ints());
  for (size_t i = 0; i < sizes.size(); ++i) {
    if (sizes[i] != 0 || op.flag("allowzero")) continue;
    op.check(i < op[0].rank(), "the shape {} copies axis {} of {}, which has none", sizes, i, op[0].shape());
    sizes[i] = op[0].shape()[i];
  }
  return reshape(op[0], sizes);
}

Value flatten_to_matrix(const Call& op) {
  const Shape& shape = op[0].shape();
  const int64_t axis = op.integer("axis", 1) == shape.rank() ? shape.rank() : op.axis(shape.rank(), 1);
  const auto count = [](const int64_t* first, const int64_t* last) {
    return Shape(std::span(first, last)).element_count();
  };
  return reshape(op[0], {count(shape.begin(), shape.begin() + axis), count(shape.begin() + axis, shape.end())});
}

Value squeeze_axes(const Call& op) {
  if (const std::optional<Ints> axes = op.attribute_or_input("axes", 13, 1)) return squeeze(op[0], *axes);
  Ints sizes = op[0].shape().to_vector();
  std::erase(sizes, 1);
  return reshape(op[0], sizes);
}

Value unsqueeze_axes(const Call& op) {
  const std::optional<Ints> axes = op.attribute_or_input("axes", 13, 1);
  op.check(axes.has_value(), "it has no axes");
  return unsqueeze(op[0], *axes);
}

Value permute(const Call& op) {
  Ints reversed = all_axes(op[0].rank());
  std::reverse(reversed.begin(), reversed.end());
  return transpose(op[0], op.has("perm") ? op.ints("perm") : reversed);
}

Value concatenate(const Call& op) {
  // Exporters join an empty cache, of shape [0], to a tensor of any rank.
  Values parts = op.tensors();
  const Value first = parts[0];
  std::erase_if(parts, [](const Value& part) { return part.shape() == Shape{0}; });
  return parts.empty() ? first : concat(parts, op.integer("axis"));
}

Values split_axis(const Call& op) {
  const int64_t axis = op.axis(op[0].rank(), 0), length = op[0].shape()[axis];
  Ints sizes = op.attribute_or_input("split", 13, 1).value_or(Ints());
  const int64_t count = std::ssize(op.node.outputs);
  op.check(count > 0, "it has no outputs");
  op.check(op.integer("num_outputs", count) == count, "num_outputs differs from its {} outputs", count);
  if (sizes.empty()) {
    const int64_t each = (length + count - 1) / count;
    for (int64_t i = 0; i < count; ++i) sizes.push_back(std::clamp<int64_t>(length - i * each, 0, each));
  }
  op.check(std::ssize(sizes) == count, "it has {} outputs for the sizes {}", count, sizes);
  return split(op[0], sizes, axis);
}

/// A window that moves with the data, or with an input, keeps its program for as long as it keeps its size.
Value slice_from_computed_starts(const Call& op) {
  const int64_t count = op.of_rank(1, 1).shape()[0];
  const Ints axes = op.has_input(3) ? op.known_ints(3) : all_axes(count);
  const Ints steps = op.has_input(4) ? op.known_ints(4) : Ints(count, 1);
  op.check(op[2].shape() == op[1].shape() && std::ssize(axes) == count && std::ssize(steps) == count,
           "its starts, ends, axes and steps differ in length");
  Value result = op[0];
  for (int64_t i = 0; i < count; ++i) {
    op.check(steps[i] != 0, "a step is 0");
    const auto entry = [&](size_t input) { return reshape(slice(cast(op[input], DType::I64), 0, {i, i + 1}), {}); };
    result = computed_slice(result, op.check.axis(axes[i], result.rank()), entry(1), entry(2),
                            std::clamp(steps[i], -kHuge, kHuge));
  }
  return result;
}

Value slice_axes(const Call& op) {
  if (op.opset >= 10 && stages_eagerly(op.graph) && knowledge_of(op[1]) != Knowledge::Free)
    return slice_from_computed_starts(op);
  const auto list = [&](const char* name, size_t input) { return op.attribute_or_input(name, 10, input); };
  const Ints starts = list("starts", 1).value_or(Ints()), ends = list("ends", 2).value_or(Ints());
  const Ints axes = list("axes", 3).value_or(all_axes(std::ssize(starts)));
  const Ints steps = list("steps", 4).value_or(Ints(starts.size(), 1));
  op.check(ends.size() == starts.size() && axes.size() == starts.size() && steps.size() == starts.size(),
           "starts {}, ends {}, axes {} and steps {} differ in length", starts, ends, axes, steps);
  const auto bounded = [](int64_t position) { return std::clamp(position, -kHuge, kHuge); };
  Value result = op[0];
  for (size_t i = 0; i < starts.size(); ++i) {
    // Going backwards, a start before the first element is the first element, where Python would take nothing.
    const int64_t start = std::max(starts[i], -op[0].shape()[op.check.axis(axes[i], op[0].rank())]);
    result = slice(result, axes[i], {bounded(start), bounded(ends[i]), bounded(steps[i])});
  }
  return result;
}

Value pad_axes(const Call& op) {
  const Value& x = op[0];
  op.check_spelling("value", 11, 2);
  const Ints pads = op.attribute_or_input("pads", 11, 1).value_or(Ints());
  const Ints axes = op.has_input(3) ? op.known_ints(3) : all_axes(x.rank());
  op.check(pads.size() == 2 * axes.size(), "the pads {} do not have two entries for each of {} axes", pads,
           axes.size());
  Ints before(x.rank()), after(x.rank());
  for (size_t i = 0; i < axes.size(); ++i) {
    const int64_t axis = op.check.axis(axes[i], x.rank());
    before[axis] = std::clamp(pads[i], -kHuge, kHuge);
    after[axis] = std::clamp(pads[axes.size() + i], -kHuge, kHuge);
  }
  const auto mode = static_cast<PadMode>(op.choice("mode", {"constant", "edge", "reflect", "wrap"}));
  if (mode != PadMode::Constant) return pad(x, before, after, {.mode = mode});
  if (!op.has_input(2) || op[2].shape().element_count() == 0)
    return pad(x, before, after, {.value = op.real("value", 0)});
  if (const std::optional<Scalar> filler = fill_value(op[2])) return pad(x, before, after, {.value = *filler});
  const Value is_inside = pad(op.graph.full(x.shape(), true, DType::Bool), before, after);
  return where(is_inside, pad(x, before, after), reshape(op[2], {}));
}

Value center_crop_pad(const Call& op) {
  const Value& x = op[0];
  const Ints sizes = op.known_ints(1), axes = op.has("axes") ? op.ints("axes") : all_axes(x.rank());
  op.check(sizes.size() == axes.size(), "the shape {} does not have a size for each of the axes {}", sizes, axes);
  Ints before(x.rank()), after(x.rank());
  for (size_t i = 0; i < axes.size(); ++i) {
    const int64_t axis = op.check.axis(axes[i], x.rank());
    const int64_t growth = x.shape().with(axis, sizes[i])[axis] - x.shape()[axis];
    before[axis] = growth / 2;
    after[axis] = growth - before[axis];
  }
  return pad(x, before, after);
}

int64_t block_size(const Call& op) {
  const int64_t block = op.integer("blocksize");
  op.check(block > 0 && block <= INT32_MAX, "the block size is {}", block);
  return block;
}

Value depth_to_space(const Call& op) {
  const Shape& shape = op.of_rank(0, 4).shape();
  const int64_t block = block_size(op), n = shape[0], c = shape[1] / (block * block), h = shape[2], w = shape[3];
  const Value blocks = op.choice("mode", {"DCR", "CRD"}) == 0
                           ? transpose(reshape(op[0], {n, block, block, c, h, w}), {0, 3, 4, 1, 5, 2})
                           : transpose(reshape(op[0], {n, c, block, block, h, w}), {0, 1, 4, 2, 5, 3});
  return reshape(blocks, {n, c, h * block, w * block});
}

Value space_to_depth(const Call& op) {
  const Shape& shape = op.of_rank(0, 4).shape();
  const int64_t block = block_size(op), n = shape[0], c = shape[1], h = shape[2] / block, w = shape[3] / block;
  const Ints order = op.choice("mode", {"DCR", "CRD"}) == 0 ? Ints{0, 3, 5, 1, 2, 4} : Ints{0, 1, 3, 5, 2, 4};
  const Value blocks = transpose(reshape(op[0], {n, c, h, block, w, block}), order);
  return reshape(blocks, {n, c * block * block, h, w});
}

constexpr Importer kImporters[] = {
    {"CenterCropPad", center_crop_pad, "x shape", "axes"},
    {"Concat", concatenate, "...", "axis"},
    {"Constant", constant, "", "value value_float value_floats value_int value_ints value_string value_strings"},
    {"ConstantOfShape", constant_of_shape, "shape", "value"},
    {"DepthToSpace", depth_to_space, "x", "blocksize mode"},
    {"Expand",
     [](const Call& op) { return broadcast_to(op[0], broadcast_shapes(op[0].shape(), op.known_ints(1), op.check)); },
     "x shape"},
    {"EyeLike", eye_like, "x", "dtype k"},
    {"Flatten", flatten_to_matrix, "x", "axis"},
    {"Pad", pad_axes, "x pads value axes", "mode pads value"},
    {"Range", range, "start limit delta", "stash_type"},
    {"Reshape", reshape_with_zeros, "x shape", "allowzero shape"},
    {"Shape", shape_of, "x", "end start"},
    {"Size", [](const Call& op) { return op.graph.full({}, op[0].shape().element_count(), DType::I64); }},
    {"Slice", slice_axes, "x starts ends axes steps", "axes ends starts"},
    {"SpaceToDepth", space_to_depth, "x", "blocksize mode"},
    {"Split", split_axis, "x split", "axis num_outputs split"},
    {"Squeeze", squeeze_axes, "x axes", "axes"},
    {"Tile", [](const Call& op) { return tile(op[0], op.known_ints(1)); }, "x repeats"},
    {"Transpose", permute, "x", "perm"},
    {"Trilu", triangle, "x k", "upper"},
    {"Unsqueeze", unsqueeze_axes, "x axes", "axes"},
};

}  // namespace

Importers shape_importers() { return kImporters; }

}  // namespace cotan::onnx
