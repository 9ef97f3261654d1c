// Asking a tuned model for its answers, and measuring them.
#pragma once

#include <stop_token>

#include "cotan/examples.h"

namespace COTAN_PUBLIC cotan {

struct PredictOptions {
  Session device;
  int64_t batch = 32;
  std::stop_token stop;
};

/// A label with its probability, or else values: the targets' numbers, or an embedding.
struct Prediction {
  std::string label;
  double probability = 0;
  std::vector<double> values;
};
/// One for each example, in their order.
std::vector<Prediction> predict(const Pipeline& model, const Examples& examples, const PredictOptions& options = {});
Prediction predict(const Pipeline& model, std::string_view text, const PredictOptions& options = {});

struct ClassScores {
  std::string label;
  int64_t examples = 0;
  std::optional<double> precision, recall;  ///< Nothing where it was never predicted, or never occurs.
};
struct Evaluation {
  double loss = 0;
  std::optional<double> accuracy;
  std::vector<ClassScores> classes;
};
Evaluation evaluate(const Pipeline& model, const Examples& examples, const PredictOptions& options = {});

}  // namespace cotan
