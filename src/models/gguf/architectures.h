// What llama.cpp's architectures can hold, and which of a decoder's tensors lies where in a GGUF file.
#pragma once

#include "models/decoder_design.h"

namespace cotan::models {

/// All that a file leaves unsaid, because llama.cpp has it in its code.
struct Architecture {
  std::string_view name;     ///< `general.architecture`.
  std::string_view family;   ///< The `model_type` whose names and layers it has.
  std::string_view sibling;  ///< Another that is stored under this name.

  bool permutes_rows = false;     ///< Of queries and keys, so that a rotation pairs neighbours.
  bool takes_any_bias = false;    ///< All take those of queries, keys and values.
  bool sizes_heads = false;       ///< Otherwise the heads divide the width.
  bool is_always_tied = false;    ///< It has no `output.weight`.
  bool scales_embedding = false;  ///< By the root of the width.
  /// A file with so many layers scales its scores as if the heads divided the width: that is Gemma's 27B.
  int64_t layers_of_odd_scale = 0;
  double attention_cap = 0, logit_cap = 0;  ///< Where the file names none. Only one that has the first can name it.
  bool takes_logit_cap = false;

  /// Of the usual pattern of windows, in which the last layer of each period has none. Without a period, llama.cpp
  /// ignores windows, and cotan gives one to every layer unless the file has a pattern.
  int64_t period = 0;
  int64_t window = 0;  ///< Where the file names none.
  /// With this, layers with a window are not scaled, and turn at this base unless the file names another.
  std::optional<double> windowed_base;

  bool rotates = true;
  bool rotates_part = false;  ///< Of a head.
  bool takes_divisors = false, takes_long_divisors = false;
};

// These throw `ErrorKind::Unsupported`, with the name.
const Architecture& architecture_named(std::string_view name);
const Architecture& architecture_of_family(std::string_view family);

// Tensors that tell of the design.
inline constexpr const char* kEmbeddingTensor = "token_embd.weight";
inline constexpr const char* kHeadTensor = "output.weight";
inline constexpr const char* kDivisorsTensor = "rope_freqs.weight";
inline constexpr const char* kShortDivisorsTensor = "rope_factors_short.weight";
inline constexpr const char* kLongDivisorsTensor = "rope_factors_long.weight";

/// A tensor in a file, and how it differs from its parameter.
struct TensorPlace {
  std::string name, parameter;
  Shape shape;                 ///< In the file.
  bool stays_f32 = false;      ///< Whatever type the matrices have.
  bool is_transposed = false;  ///< The parameter is [inputs, outputs].
  bool has_one_added = false;
  int64_t permuted_heads = 0;
  /// A factor on so many first rows multiplies the scores of `layer`.
  int64_t query_rows = 0, layer = 0;
};
/// In the order of the model. The parameters' names start with the design's first prefix.
std::vector<TensorPlace> places_of(const DecoderDesign& design, const Architecture& architecture);

/// Within each head a folder has the rows a0 a1 .. b0 b1 .., and a file a0 b0 a1 b1 ...
enum class RowOrder { Halves, Neighbours };
/// From the other order. Rows are whole blocks, so this serves quantized bytes too. It fills `result`, if
/// that is given.
Tensor with_row_order(const Tensor& rows, int64_t heads, RowOrder order, Tensor result = {});
/// Of a matrix of floats.
Tensor transposed(const Tensor& matrix);

}  // namespace cotan::models
