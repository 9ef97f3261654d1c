// What a model's files say about generating, and how a caller's options combine with that.
#pragma once

#include "cotan/language_model.h"

namespace cotan::models {

struct GenerationConfig {
  std::string origin;  ///< The file, for errors.
  Sampling sampling;
  double temperature_if_sampled = 1;  ///< For a caller who turns sampling on without giving one.
  Ints end_tokens;
  std::optional<int64_t> first_token;

  /// Settings that would change the text, and that cotan lacks. They matter only once somebody generates.
  std::vector<std::string> lacking, lacking_if_sampled;

  /// Throws for an option out of range, and for a setting that is lacking.
  Sampling sampling_for(const ReplyOptions& options) const;
};

/// From a GGUF file's metadata, or from the first of `genai_config.json`, `generation_config.json` and `config.json`
/// in the model's folder. Settings that are `ignored` count as missing.
GenerationConfig read_generation_config(const std::filesystem::path& model, std::span<const std::string> ignored);

}  // namespace cotan::models
