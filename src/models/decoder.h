// What every kind of language-model file is turned into, and all that generating needs to know of it.
#pragma once

#include "cotan/language_model.h"

namespace cotan::models {

struct DecoderNetwork;

/// The keys and values of one layer.
struct CacheLayer {
  int64_t heads, head_size;
  Shape shape(int64_t rows, int64_t capacity) const { return {rows, 2, heads, capacity, head_size}; }
};

/// The inputs of `Decoder::step`. Row b holds starts[b] tokens, and brings counts[b] more, as for `CachedAttention`.
inline constexpr const char* kTokensInput = "tokens";  ///< i32[B, S]. The padding is valid tokens too.
inline constexpr const char* kStartsInput = "starts";  ///< i32[B].
inline constexpr const char* kCountsInput = "counts";  ///< i32[B].
/// i32[B]: the length of each row once its whole prompt is in. An input only with `Decoder::rescales_past`.
inline constexpr const char* kTotalsInput = "totals";
/// Of any capacity, and any float type.
inline std::string cache_name(size_t layer) { return "cache." + std::to_string(layer); }

struct Decoder {
  Func whole;  ///< What `load_model` gives.
  /// Gives f32 logits [B, V] for the token after each row's last, and then each layer's new cache. It has the
  /// parameters of `whole`, under the same names. Its graph depends on B, S and the caches' types alone.
  Func step;
  std::vector<CacheLayer> layers;
  int64_t vocabulary;  ///< V.
  int64_t context;
  bool is_quantized = false;
  /// A row that is longer than this encodes all its positions otherwise, so its cache must then be filled again.
  std::optional<int64_t> rescales_past;
  Tokens end_tokens;  ///< Those that the configuration names. A generation config and a tokenizer add theirs.
  /// What it was built from, with the weights that it was loaded with. Null for an ONNX file.
  std::shared_ptr<const DecoderNetwork> network;
};

/// For whatever `load_model` opens. Throws, saying what the model is instead, if it is no decoder.
Decoder load_decoder(const std::filesystem::path& path, const ModelOptions& options);

}  // namespace cotan::models
