// Asking a tuned model for its answers, and measuring them.
#pragma once

#include <stop_token>

#include "cotan/examples.h"

namespace COTAN_PUBLIC cotan {

struct PredictOptions {
  Session device;
  int64_t batch = 32;    ///< A model that was exported at one batch size gets that.
  std::stop_token stop;  ///< After a stop `predict` throws, and `evaluate` gives the figures of the batches so far.
  std::function<void(int64_t done)> on_progress;  ///< After each batch, with the number of examples so far.
};

/// The likeliest label with its probability, or else values: the targets' numbers in their own units, an embedding, or
/// the first output of a model that does not say what it gives. Where several labels may hold at once, the values are
/// the probabilities of all of them.
struct Prediction {
  std::string label;
  double probability = 0;
  std::vector<double> values;
};
/// One for each example, in their order.
std::vector<Prediction> predict(const Pipeline& model, const Examples& examples, const PredictOptions& options = {});
Prediction predict(const Pipeline& model, std::string_view text, const PredictOptions& options = {});

/// Writes .csv, .tsv or .jsonl, whole or not at all: the examples' table, or their files, with columns for the answers.
/// CSV keeps the table's separator and decimal mark, and has an apostrophe before whatever could be a formula.
void save_predictions(const Pipeline& model, const Examples& examples, const std::vector<Prediction>& predictions,
                      const std::filesystem::path& path);
/// Throws if that could not write `path`, or might not replace what is there. It replaces only earlier predictions.
void check_predictions_file(const std::filesystem::path& path);

struct ClassReport {
  std::string label;
  int64_t examples = 0;
  std::optional<double> precision, recall;  ///< Nothing where it was never predicted, or never occurs.
};
/// In the target's own units.
struct TargetReport {
  std::string name;
  double mean_absolute_error = 0, root_mean_square_error = 0;
};
struct Evaluation {
  double loss = 0;
  /// Of the labels, of the next tokens, or of finding each text's match among those of its batch.
  std::optional<double> accuracy;
  std::vector<ClassReport> classes;
  std::vector<TargetReport> targets;
};
/// The examples are to be loaded with `is_for_evaluation`, or to be those that the model was suited to.
Evaluation evaluate(const Pipeline& model, const Examples& examples, const PredictOptions& options = {});

}  // namespace cotan
