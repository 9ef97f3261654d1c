// A model with all that it needs to take raw data and give answers.
#pragma once

#include "cotan/conversion.h"
#include "cotan/losses.h"
#include "cotan/preprocessing.h"

namespace COTAN_PUBLIC cotan {

/// The entry of a batch that `Pipeline::loss` reads.
inline constexpr const char* kLabels = "labels";

/// Immutable, cheap to copy, and safe to share between threads.
class Pipeline {
 public:
  /// For a model of your own.
  explicit Pipeline(Func model, Preprocessing preprocessing = {});

  /// Its first output has the scores, the numbers, or the embedding.
  const Func& func() const;
  const Preprocessing& preprocessing() const;
  /// Whether it predicts the next token of a text.
  bool is_decoder() const;
  /// Whether it is a decoder that cotan has opened, and can generate with.
  bool generates() const;
  /// Throws, with the cause, unless it generates.
  LanguageModel language_model() const;
  /// Whether `position_ids` that start again keep the texts of one row apart, as in folders and GGUF files.
  bool takes_packed_texts() const;
  /// Those that end a reply, as far as the model or its tokenizer says.
  Tokens end_tokens() const;
  /// What its objective trains. Throws if it has none yet.
  Loss loss() const;

  /// The model for that objective, those labels and those targets. It keeps its head if that suits them. Otherwise it
  /// gets a new one: for a folder the one that Transformers would give it, and else as by `with_new_head`.
  [[nodiscard]] Pipeline suited_to(Preprocessing preprocessing, uint64_t seed = 0) const;
  /// The parameters that `suited_to` made up, and that have not been trained yet.
  const std::vector<std::string>& new_params() const;
  /// As `Func::with_params`.
  [[nodiscard]] Pipeline with_params(Feeds values) const;

  struct State;
  explicit Pipeline(std::shared_ptr<const State> state) : state_(std::move(state)) {}
  const State& state() const { return *state_; }

 private:
  std::shared_ptr<const State> state_;
};

/// Opens what `load_model` opens, with the tokenizer, the pictures' settings and the labels that are in it or beside
/// it.
Pipeline load_pipeline(const std::filesystem::path& path, const ModelOptions& options = {});

/// Writes .onnx, .gguf, or else a folder in Hugging Face's layout, whole or not at all, with the preprocessing.
/// It gives remarks for the user.
std::vector<std::string> save_pipeline(const Pipeline& pipeline, const std::filesystem::path& path,
                                       const SaveOptions& options = {});
/// Throws what `save_pipeline` would for this kind of model and this path, and writes nothing.
void check_saving(const Pipeline& pipeline, const std::filesystem::path& path);

}  // namespace cotan
