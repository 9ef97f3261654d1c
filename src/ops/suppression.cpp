// Suppressing boxes that overlap better ones.
#include "ops/suppression.h"

#include "cotan/loops.h"
#include "ops/family.h"

namespace cotan {
namespace {

Types infer_suppression(const Node& node, const Types& operands, const Check& check) {
  check_count(operands, 3, check);
  const auto& [shape, dtype] = operands[1];
  check.is_float(operands[1]);
  check(shape.rank() == 3, "the scores must be [samples, classes, boxes], but are {}", shape);
  check.has_type(operands[0], {{shape[0], shape[2], 4}, dtype}, "the boxes");
  check.has_type(operands[2], {{}, dtype}, "the overlap");
  const int64_t most = stated_type(node, check).shape[-1];
  check(most <= shape[2] && shape[2] <= INT32_MAX, "it cannot take {} of {} boxes", most, shape[2]);
  return {{shape.with(2, most), DType::I32}};
}

/// Each coordinate of some boxes, with the boxes along the last axis.
struct Boxes {
  Values coordinates;

  Value area() const { return (coordinates[2] - coordinates[0]) * (coordinates[3] - coordinates[1]); }

  Boxes at(const Value& indices) const {
    Boxes picked;
    for (const Value& coordinate : coordinates) picked.coordinates.push_back(gather_along(coordinate, indices, -1));
    return picked;
  }

  Value overlap_with(const Boxes& other) const {
    const auto shared = [&](size_t axis) {
      const Value end = minimum(coordinates[axis + 2], other.coordinates[axis + 2]);
      return maximum(end - maximum(coordinates[axis], other.coordinates[axis]), 0);
    };
    const Value intersection = shared(0) * shared(1);
    return intersection / (area() + other.area() - intersection);
  }
};

/// Each step takes the best box that is left in every row, and strikes out those that it overlaps.
Values decompose_suppression(const Application& op) {
  const Value scores = widen(op[1]), limit = widen(op[2]), none = op.graph.full(op.type().shape, -1, DType::I32);
  if (op.type().shape.element_count() == 0) return {none};
  const Value order = argsort(scores, {.descending = true});
  const Boxes boxes = Boxes{split(transpose(widen(op[0])), {1, 1, 1, 1}, 1)}.at(order);

  enum Carry { kIsLeft, kTaken, kStep };
  const auto has_more = [](const Values& carry) { return reduce_max(cast(carry[kIsLeft], DType::I32)) > 0; };
  const auto take_best = [&](const Values& carry) -> Values {
    const Value best = argmax(cast(carry[kIsLeft], DType::I32), -1, {.keep_dims = true});
    const Value index =
        where(gather_along(carry[kIsLeft], best, -1), cast(gather_along(order, best, -1), DType::I32), -1);
    const Value goes = (boxes.overlap_with(boxes.at(best)) > limit) | equal(op.graph.iota(scores.shape(), -1), best);
    const Value is_its_place = equal(op.graph.iota(none.shape(), -1, DType::I32), carry[kStep]);
    return {carry[kIsLeft] & ~goes, where(is_its_place, index, carry[kTaken]), carry[kStep] + 1};
  };
  const Values start{~is_nan(gather_along(scores, order, -1)), none, op.graph.full({}, 0, DType::I32)};
  return {while_loop(has_more, take_best, start, {.max_steps = none.shape()[-1]})[kTaken]};
}

/// The new axis joins that of the samples, unless each entry has an overlap of its own.
Values batch_suppression(const Application& op, const Mapped& mapped, int64_t size) {
  if (mapped[2]) return {};
  const auto merged = [&](size_t operand) { return merge_axes(with_batch(op[operand], mapped[operand], size), 0); };
  const Shape& shape = op.type().shape;
  return {split_axis(non_max_suppression(merged(0), merged(1), op[2], shape[2]), 0, size, shape[0])};
}

}  // namespace

Ops suppression_ops() {
  return {{.kind = OpKind::NonMaxSuppression,
           .name = "non_max_suppression",
           .infer = infer_suppression,
           .decompose = decompose_suppression,
           .batch = batch_suppression}};
}

Value non_max_suppression(const Value& boxes, const Value& scores, const Value& overlap, int64_t most) {
  return emit(OpKind::NonMaxSuppression, {boxes, scores, overlap}, nullptr, {{{most}, DType::I32}});
}

}  // namespace cotan
