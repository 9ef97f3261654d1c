// What a LanguageModel holds.
#pragma once

#include "models/generation_config.h"
#include "models/step.h"

namespace cotan {

/// All that a language model has but its decoder, and so all that `with_params` leaves as it is.
struct TextSide {
  models::GenerationConfig config;
  std::optional<Tokenizer> tokenizer;
  std::exception_ptr tokenizer_error;  ///< Why there is none.
  std::filesystem::path origin;        ///< Absolute: the model's folder or file.
  bool is_from_file = false;
};

struct [[gnu::visibility("hidden")]] LanguageModel::State {
  State(models::Decoder decoder, TextSide text);

  models::StepPrograms programs;
  TextSide text;
  Tokens end_tokens;
};

namespace models {
/// With the tokenizer and the generation config of the model at `path`.
LanguageModel with_text_side(Decoder decoder, const std::filesystem::path& path, const ModelOptions& options);
}  // namespace models

}  // namespace cotan
