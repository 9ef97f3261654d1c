// What the kernels of attention and its backward op share. None of them holds more scores than one tile's.
//
// A group owns 64 rows of one side, the queries or the keys, and meets the other side 64 at a time. For each meeting it
// multiplies along the depth, works on the scores in registers, and multiplies them into its sums:
//
//                 64 others                        64 columns of the depth, for each chunk
//            +-----------------+                  +-----------------+
//   64 own   | [4 x 4]         |   x others'  ->  | [4 x 4]         |    Each of 16 x 16 threads has one block,
//            |                 |     rows         |                 |    a `Tile`, whose vectors run down
//            +-----------------+                  +-----------------+
//
// Blocks of 8 x 4 would read workgroup memory less. But on an H200 a kernel with more than two of those took three to
// eight times as long, as it would if they left the registers.
#pragma once

#include "backends/webgpu/site.h"

namespace cotan::webgpu {

/// An operand that has a row for each query or key, [B, S, H, D].
struct Rows {
  std::string name;
  size_t operand;
};

enum class Owner : uint8_t { Queries, Keys };

/// One kernel. A shader that `launch`es defines `meet(first_other)` and `finish()`. These may call:
///
///   score_all(products, products, first)   scaled and biased, and -inf where hidden
///   dropped_all(x, x, first)               x under dropout
class AttentionTiles {
 public:
  static constexpr int64_t kSide = 64;

  AttentionTiles(Site& site, Owner owner);

  static int64_t chunks_in(int64_t depth) { return divide_up(depth, kSide); }

  Shader& shader() { return shader_; }
  /// Defines `NAME(first_other) -> Tile`: the products of the queries' and the keys' rows.
  void define_products(std::string_view name, const Rows& of_queries, const Rows& of_keys);
  /// Defines `NAME_all(a: Tile, b: Tile, first_other) -> Tile`, from the shader's `NAME(a, b, own, other)`. That takes
  /// four own rows, from `own` on, and one other.
  void define_elementwise(std::string_view name);
  /// Defines sums for a result that has a row for each own one, and these:
  ///   add_to_NAME(weights: Tile, first_other)   adds the others' rows of `summed`
  ///   scale_NAME(factors: Tile)   store_NAME()
  void define_sums(std::string_view name, const Rows& summed, size_t result);

  /// Each group meets all that its rows can see.
  void launch() &&;
  /// For a shader that has a `work` of its own.
  void launch(int64_t groups) &&;

 private:
  void define_pairs(std::string_view name, size_t operand);
  void define_scores();

  Site& site_;
  Owner owner_;
  Shader shader_;
};

/// Defines `NAME_four(row, column)`, in the `batch` and `head` that are private variables. It repeats the last row, and
/// is zero past the depth.
void define_rows(Shader& shader, const Site& site, const Rows& rows);

}  // namespace cotan::webgpu
