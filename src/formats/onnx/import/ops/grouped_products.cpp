// The importer for GroupedMatMul, in which each row picks the matrices that it is multiplied by.
//
// Shapes are static and the groups' sizes are not. So the picks are sorted into tiles of one height, each for one
// group, and there are as many tiles as the worst case needs:
//
//   picks of the groups     a a a a a b c c
//   tiles of 3 rows         a a a | a a . | b . . | c c .
#include "formats/onnx/import/call.h"
#include "ops/family.h"

namespace cotan::onnx {
namespace {

struct Tiling {
  int64_t height, tiles;
};

/// Low tiles waste few rows, and high ones fetch few matrices.
Tiling cheapest_tiling(int64_t picks, int64_t groups) {
  constexpr int64_t kRowsPerFetch = 16;  // fetching a matrix takes about as long as multiplying so many rows by it
  const auto cost = [](const Tiling& tiling) { return tiling.tiles * (tiling.height + kRowsPerFetch); };
  Tiling best{1, picks};
  for (int64_t height = 2; height <= picks; height *= 2) {
    const Tiling tiling{height, (picks + std::min(picks, groups) * (height - 1)) / height};
    if (cost(tiling) < cost(best)) best = tiling;
  }
  return best;
}

/// For each pick, its row among all those of the tiles.
Value places_of(const Value& picks, int64_t groups, int64_t height) {
  const Value marks = one_hot(picks, groups, DType::I32);
  const Value earlier = flatten(gather_along(cumsum(marks, 0) - marks, unsqueeze(picks, {1}), 1));
  const Value heights = (sum(marks, {0}) + (height - 1)) / height * height;
  return gather(cumsum(heights) - heights, picks) + earlier;
}

class Weights {
 public:
  explicit Weights(const Call& op) : stack_(op.of_rank(1, 3)), is_transposed_(op.integer("transB", 0) != 0) {}

  int64_t groups() const { return stack_.shape()[0]; }
  int64_t columns() const { return stack_.shape()[is_transposed_ ? 1 : 2]; }
  Value all() const { return oriented(stack_); }
  Value of(const Value& groups) const { return oriented(gather(stack_, groups)); }

 private:
  Value oriented(const Value& matrices) const { return is_transposed_ ? transpose(matrices) : matrices; }

  Value stack_;
  bool is_transposed_;
};

/// [picks, columns].
Value multiply_in_tiles(const Value& x, const Weights& weights, const Value& choices) {
  Graph& graph = x.graph();
  const Value picks = flatten(choices), rows = flatten(graph.iota(choices.shape(), 0, DType::I32));
  const auto [height, tiles] = cheapest_tiling(picks.shape()[0], weights.groups());
  if (height == 1) return squeeze(matmul(unsqueeze(gather(x, rows), {1}), weights.of(picks)), {1});

  // What no pick fills multiplies the first row by the first matrix, and is never read.
  const Value places = places_of(picks, weights.groups(), height);
  const Value tile_rows = scatter_along(zeros(graph, {{tiles * height}, DType::I32}), places, rows, 0);
  const Value tile_groups = scatter_along(zeros(graph, {{tiles}, picks.dtype()}), places / height, picks, 0);
  const Value products = matmul(gather(x, split_axis(tile_rows, 0, tiles, height)), weights.of(tile_groups));
  return gather(merge_axes(products, 0), places);
}

Value grouped_matmul(const Call& op) {
  const Value &x = op.of_rank(0, 2), choices = as_indices(op.of_rank(2, 2), op.check);
  const Weights weights(op);
  op.check(choices.shape()[0] == x.shape()[0], "{} does not have choices for each row of {}", choices.shape(),
           x.shape());
  // Where a row takes most of the groups, or none, it is as well to multiply by all.
  const bool takes_all = choices.shape().element_count() == 0 || weights.groups() < 2 * choices.shape()[1];
  const Value y = takes_all ? gather_along(transpose(matmul(x, weights.all()), {1, 0, 2}), unsqueeze(choices, {2}), 1)
                            : reshape_to(multiply_in_tiles(x, weights, choices),
                                         {x.shape()[0], choices.shape()[1], weights.columns()});
  return op.has_input(3) ? y + gather(op.of_rank(3, 2), choices) : y;
}

constexpr Importer kImporters[] = {{"GroupedMatMul", grouped_matmul, "x weights groups bias", "transB"}};

}  // namespace

Importers grouped_product_importers() { return kImporters; }

}  // namespace cotan::onnx
