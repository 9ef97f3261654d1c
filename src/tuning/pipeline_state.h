// What a Pipeline holds.
#pragma once

#include <future>
#include <set>

#include "cotan/layers.h"
#include "cotan/pipeline.h"

namespace cotan {

struct [[gnu::visibility("hidden")]] Pipeline::State {
  enum class Source {
    Own,
    Onnx,
    Encoder,  ///< A folder in Hugging Face's layout.
    Decoder,  ///< Such a folder, or a GGUF file.
  };

  State(Func given, Preprocessing preprocessing)
      : model(std::move(given)), func(model), preprocessing(std::move(preprocessing)) {}

  /// Makes a pipeline of this, with the `func` and the `language_model` that follow from the rest.
  Pipeline finish() &&;
  /// For a decoder from a folder or a GGUF file. It sets `model` too.
  void set_language_model(const LanguageModel& built);

  Func model;
  /// Whether the first output of `model` has the targets standardised, and not in their own units.
  bool is_standardised = true;
  Func func;  ///< `model` as it is trained, with the targets standardised.
  Preprocessing preprocessing;
  std::vector<std::string> new_params;
  /// Those that `with_params` has set, and among them those that came from the options' adapter.
  std::set<std::string> given_params, adapter_params;

  Source source = Source::Own;
  std::filesystem::path origin;  ///< Absolute: the folder or the file.
  ModelOptions options;

  /// Valid for what looks like a decoder. An ONNX file has to show that it is one, which takes a while and can fail.
  std::shared_future<LanguageModel> language_model;

  // What `suited_to` has done to an encoder's folder.
  std::string architecture;  ///< The class of its new head, if it has one.
  std::string last_layer;    ///< Of that head.
  bool has_new_pooling = false;
};

namespace tuning {

/// As `suited_to` for classes or numbers, but with a new head whatever the model has.
Pipeline with_usual_head(const Pipeline& model, Preprocessing job, uint64_t seed);
/// The model with the options' new head, and with all of its preprocessing that the head does not outdate.
Pipeline with_head(const Pipeline& model, int64_t outputs, const HeadOptions& options);

}  // namespace tuning
}  // namespace cotan
