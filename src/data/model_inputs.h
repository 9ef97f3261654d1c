// What kind of data a model takes, as its inputs show.
#pragma once

#include "cotan/pipeline.h"

namespace cotan::data {

inline constexpr const char* kMaskInput = "attention_mask";
inline constexpr const char* kTypesInput = "token_type_ids";
inline constexpr const char* kPositionsInput = "position_ids";

struct ModelInputs {
  /// Throws for a model that takes none of the kinds.
  explicit ModelInputs(const Pipeline& model);

  /// "\"bert\" takes texts".
  std::string description() const;
  /// Null if the model lacks it.
  const InputSpec* find(std::string_view name) const;
  /// The size of the main input's second axis, unless that is dynamic.
  std::optional<int64_t> fixed_length() const;

  enum class Kind { Tokens, Numbers, Pictures };

  std::string model_name;
  std::vector<InputSpec> all;
  InputSpec main;  ///< The one for the tokens, the numbers or the pictures.
  Kind kind;
  bool takes_packed_texts;
};

/// Throws if the model cannot be built for a text of so many tokens.
void require_takes_length(const Pipeline& model, const ModelInputs& inputs, int64_t length);

}  // namespace cotan::data
