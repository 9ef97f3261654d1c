// The keys that describe a decoder in a GGUF file. Each comes after the architecture's name and a dot.
#pragma once

#include <cmath>
#include <cstdint>
#include <string_view>

namespace cotan::models::keys {

using Key = std::string_view;

inline constexpr Key kVocabulary = "vocab_size";
inline constexpr Key kContext = "context_length";
inline constexpr Key kLayers = "block_count";
inline constexpr Key kWidth = "embedding_length";
inline constexpr Key kMlpWidth = "feed_forward_length";

inline constexpr Key kHeads = "attention.head_count";
inline constexpr Key kKeyHeads = "attention.head_count_kv";
inline constexpr Key kKeySize = "attention.key_length";
inline constexpr Key kValueSize = "attention.value_length";
inline constexpr Key kRmsEps = "attention.layer_norm_rms_epsilon";
inline constexpr Key kLayerEps = "attention.layer_norm_epsilon";
inline constexpr Key kWindow = "attention.sliding_window";
/// A period, or for each layer whether it has a window.
inline constexpr Key kWindowPattern = "attention.sliding_window_pattern";
inline constexpr Key kAttentionCap = "attn_logit_softcapping";
inline constexpr Key kLogitCap = "final_logit_softcapping";

inline constexpr Key kRotarySize = "rope.dimension_count";
inline constexpr Key kBase = "rope.freq_base";
inline constexpr Key kWindowedBase = "rope.freq_base_swa";
inline constexpr Key kScaling = "rope.scaling.type";
inline constexpr Key kFactor = "rope.scaling.factor";
inline constexpr Key kOriginalContext = "rope.scaling.original_context_length";
/// Under YaRN, it multiplies `yarn_amplitude`.
inline constexpr Key kAmplitude = "rope.scaling.attn_factor";

inline bool has_window_in_period(int64_t layer, int64_t period) { return period == 0 || (layer + 1) % period != 0; }
inline double yarn_amplitude(double factor) { return factor > 1 ? 1 + 0.1 * std::log(factor) : 1; }

}  // namespace cotan::models::keys
