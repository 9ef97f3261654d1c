// Importers for the ops that select as many elements as the data says. Each builds a padded result, and counts it.
#include "formats/onnx/import/ops/selection.h"

#include <cmath>

#include "cotan/loops.h"
#include "cotan/stages.h"
#include "formats/onnx/nodes.h"
#include "ir/elements.h"
#include "ops/suppression.h"
#include "transforms/selection.h"

namespace cotan::onnx {
namespace {

Value column(const Value& matrix, int64_t index) { return squeeze(slice(matrix, 1, {index, index + 1}), {1}); }

/// The input with the axis that the op works along. Without that attribute it is flattened.
std::pair<Value, int64_t> input_and_axis(const Call& op) {
  if (op.has("axis")) return {op[0], op.axis(op[0].rank())};
  return {reshape(op[0], {op[0].shape().element_count()}), 0};
}

Padded padded_compress(const Call& op) { return nonzero_positions(op.of_rank(1, 1)); }

Value compress(const Call& op) {
  const auto [x, axis] = input_and_axis(op);
  return gather(x, without_padding(padded_compress(op)), axis);
}

/// Each box as its least coordinates, and then its greatest.
Value corners_of(const Call& op) {
  const Value boxes = widen(op.of_rank(0, 3));
  op.check(boxes.shape()[2] == 4, "each box must have 4 coordinates, but they are {}", boxes.shape());
  const Value first = slice(boxes, 2, {0, 2}), second = slice(boxes, 2, {2, 4});
  if (op.flag("center_point_box")) return concat({first - second / 2, first + second / 2}, 2);
  return concat({minimum(first, second), maximum(first, second)}, 2);
}

/// Rows of a sample, a class and a box.
Padded padded_suppression(const Call& op) {
  Value scores = widen(op.of_rank(1, 3));
  const auto number = [&](size_t input) { return cast(reshape(op[input], {}), scores.dtype()); };
  if (op.has_input(4)) scores = where(scores > number(4), scores, NAN);
  const Value overlap = op.has_input(3) ? number(3) : op.graph.full({}, 0, scores.dtype());
  const int64_t most = op.has_input(2) ? std::clamp<int64_t>(op.known_int(2), 0, scores.shape()[2]) : 0;
  const Value taken = non_max_suppression(corners_of(op), scores, overlap, most);
  const auto [places, count] = nonzero_positions(taken >= 0);
  const Value boxes = gather(reshape_like(cast(taken, DType::I64), places), places);
  return {concat({slice(coordinates_of(places, taken.shape()), 1, {0, 2}), unsqueeze(boxes, {1})}, 1), count};
}

/// The stable order of a matrix's rows, as words are ordered: by the last column first, and by the first in the end.
Value order_of_rows(const Value& rows) {
  if (rows.shape()[1] == 1) return argsort(column(rows, 0));
  const ScanStep<Value, Value> by_column = [](const Value& order, const Value& keys) {
    return std::pair(gather(order, argsort(gather(keys, order))), Value());
  };
  return scan(by_column, rows.graph().iota({rows.shape()[0]}), transpose(rows), {.reverse = true}).first;
}

/// For the slices in sorted order: where each came from, which run of equal ones it is in, and where the runs begin.
enum UniqueColumn { kOrigin, kRun, kRunStart };

Padded padded_unique(const Call& op) {
  const auto [x, axis] = input_and_axis(op);
  const auto [outer, length, inner] = split_at(x.shape(), axis);
  if (length == 0) return {op.graph.full({0, 3}, 0, DType::I64), op.graph.full({}, 0, DType::I64)};
  const Value numbers = x.dtype() == DType::Bool ? cast(x, DType::I32) : stop_gradient(x);
  const Value rows = reshape(move_axis(numbers, axis, 0), {length, outer * inner});
  const Value order = order_of_rows(rows), sorted = gather(rows, order);
  const Value changes = not_equal(slice(sorted, 0, {1, length}), slice(sorted, 0, {0, length - 1}));
  const Value begins_run = pad(sum(cast(changes, DType::I32), {1}) > 0, {1}, {0}, {.value = true});
  const auto [starts, count] = nonzero_positions(begins_run);
  return {stack({order, cumsum(cast(begins_run, DType::I64)) - 1, starts}, 1), count};
}

Values unique(const Call& op) {
  const auto [x, axis] = input_and_axis(op);
  const auto [table, count] = counted(padded_unique(op));
  const Value origins = column(table, kOrigin), starts = slice(column(table, kRunStart), 0, {0, count});
  const Value ends = slice(pad(starts, {0}, {1}, {.value = table.shape()[0]}), 0, {1, count + 1});
  Value firsts = gather(origins, starts), sizes = ends - starts;
  Value runs = scatter_along(full_like(origins, 0), origins, column(table, kRun), 0);
  if (!op.flag("sorted", true)) {
    const Value by_appearance = argsort(firsts);
    firsts = gather(firsts, by_appearance);
    sizes = gather(sizes, by_appearance);
    runs = gather(argsort(by_appearance), runs);
  }
  return {gather(x, firsts, axis), firsts, runs, sizes};
}

constexpr std::pair<std::string_view, Padded (*)(const Call&)> kPaddedForms[] = {
    {"Compress", padded_compress},
    {"NonMaxSuppression", padded_suppression},
    {"NonZero", [](const Call& op) { return nonzero_positions(op[0]); }},
    {"Unique", padded_unique},
};

auto padded_form(const NodeDef& node) {
  return std::ranges::find_if(kPaddedForms, [&](const auto& form) { return is_op(node, form.first); });
}

constexpr Importer kImporters[] = {
    {"Compress", compress, "x condition", "axis"},
    {"NonMaxSuppression", [](const Call& op) { return without_padding(padded_suppression(op)); },
     "boxes scores most overlap least_score", "center_point_box"},
    {"NonZero", [](const Call& op) { return transpose(nonzero(op[0])); }},
    {"Unique", unique, "x", "axis sorted"},
};

}  // namespace

bool counts_its_results(const NodeDef& node) { return padded_form(node) != std::end(kPaddedForms); }

Padded padded_result(const Call& op) { return padded_form(op.node)->second(op); }

Value computed_slice(const Value& x, int64_t axis, const Value& start, const Value& end, int64_t step) {
  const int64_t size = x.shape()[axis], last = step > 0 ? size : size - 1;
  step = std::clamp(step, -size - 1, size + 1);  // a longer one takes the same, and could overflow
  const auto within = [&](const Value& position, int64_t first) {
    return minimum(maximum(where(position < 0, position + size, position), first), last);
  };
  const Value from = within(start, 0), to = within(end, step > 0 ? 0 : -1);
  const Value distance = maximum(step > 0 ? to - from : from - to, 0);
  const auto [first, length] = counted({reshape(from, {1}), (distance + (std::abs(step) - 1)) / std::abs(step)});
  return gather(x, first + x.graph().iota({length}) * step, axis);
}

Importers selection_importers() { return kImporters; }

}  // namespace cotan::onnx
