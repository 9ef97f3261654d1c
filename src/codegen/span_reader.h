// Prints, from the description of a quantized matrix, how a GPU thread reads a span: consecutive weights of one row.
//
// The text is both CUDA C++ and WGSL, and all its integers are u32. It fills a `span` of this form, in which weight k
// of group g is `step(span, k) * scales[g] + minimums[g]`:
//
//   codes[words]      a byte for each weight, which may be interleaved
//   scales[groups], minimums[groups], zero
//
// It calls these, which each backend defines. `at + more` counts the bytes of the first stored operand.
//
//   byte_at, short_at, word_at (at, more)                     a word that begins with 1, 2 or 4 aligned bytes
//   pair_at, quad_at (at, more)                               a vector of 2 or 4 aligned words
//   half_at(at, more)                                         an f16, as f32
//   scale_at(group), zero_at(group)                           the other stored operands, as f32
//   shifted(low, high, bits)                                  the low word of a pair that is shifted right
//   byte_less(word, byte, number)                             one of a word's bytes less a whole number, as f32
//   level_of(word, byte)                                      what that byte stands for in the codebook
#pragma once

#include "ops/quantized.h"

namespace cotan {

/// Of the first stored operand, in bytes.
inline constexpr int kCodesAlignment = 16;

struct SpanReader {
  int weights, words, groups;  ///< In a span.
  int64_t spans, row_bytes;    ///< In a row. The last span may reach past the depth.
  /// So many words take turns with their bytes: with 2, the even weights are in one and the odd ones in the next.
  int interleaved = 1;
  int bias;  ///< Without levels, a step is its byte less this and the zero.
  bool has_minimum;
  std::span<const float> levels;
  std::string read;  ///< Statements that fill `span` with number `index` of `row`.
  std::string step;  ///< An expression of `span` and `k`.
};

/// `most_weights` is a power of two from 4 on. A span has fewer if the blocks or groups are not whole spans otherwise.
/// `let` is how the language begins the definition of a constant.
SpanReader print_span_reader(const QuantizedAttributes& quantized, const Types& stored, int most_weights,
                             std::string_view let);

}  // namespace cotan
