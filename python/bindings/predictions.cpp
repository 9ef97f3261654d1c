// A model's answers for examples, and its figures on them.
#include "predictions.h"

#include <nanobind/stl/filesystem.h>

#include "callbacks.h"

namespace bindings {
namespace {

using Predictions = COTAN_TYPED("collections.abc.Sequence[cotan.records.Prediction]");

/// Lets Ctrl-C through between batches.
PredictOptions options_for(Like<Session> device, int64_t batch) {
  const auto heed_signals = [](int64_t /*done*/) {
    with_gil([] {
      if (PyErr_CheckSignals() != 0) throw CallbackError(nb::python_error());
    });
  };
  return {.device = *device, .batch = batch, .on_progress = heed_signals};
}

std::vector<Prediction> to_predictions(const Predictions& given) {
  std::vector<Prediction> predictions;
  for (const nb::handle item : given.object) {
    Prediction& prediction = predictions.emplace_back();
    const bool is_read = nb::isinstance<nb::tuple>(item) && nb::len(item) == 3 &&
                         nb::try_cast(nb::object(item[0]), prediction.label) &&
                         nb::try_cast(nb::object(item[1]), prediction.probability) &&
                         nb::try_cast(nb::object(item[2]), prediction.values);
    if (!is_read) refuse(item, "a Prediction");
  }
  return predictions;
}

}  // namespace

void bind_predictions(nb::module_& module) {
  const auto device = "device"_a = "auto";
  const auto batch = "batch"_a = PredictOptions().batch;
  module.def(
      "predict",
      [](const Pipeline& model, const Examples& examples, Like<Session> device, int64_t batch) {
        const PredictOptions options = options_for(device, batch);
        return without_gil([&] { return predict(model, examples, options); });
      },
      "model"_a, "examples"_a, nb::kw_only(), device, batch, "A label or values for each example, in their order.");
  module.def(
      "predict",
      [](const Pipeline& model, const std::string& text, Like<Session> device) {
        const PredictOptions options{.device = *device};
        return without_gil([&] { return predict(model, text, options); });
      },
      "model"_a, "text"_a, nb::kw_only(), device, "The same for one text.");
  module.def(
      "evaluate",
      [](const Pipeline& model, const Examples& examples, Like<Session> device, int64_t batch) {
        return without_gil(evaluate, model, examples, options_for(device, batch));
      },
      "model"_a, "examples"_a, nb::kw_only(), device, batch,
      "The loss and the accuracy, on examples that were loaded with `is_for_evaluation`.");
  module.def(
      "save_predictions",
      [](const Pipeline& model, const Examples& examples, const Predictions& predictions, Like<Path> path) {
        without_gil(save_predictions, model, examples, to_predictions(predictions), *path);
      },
      "model"_a, "examples"_a, "predictions"_a, "path"_a,
      "Writes the examples' table, or their files, with the answers: .csv, .tsv or .jsonl. No cell is a formula.");
  module.def(
      "check_predictions_file", [](Like<Path> path) { without_gil(check_predictions_file, *path); }, "path"_a,
      "Raises if `save_predictions` could not write there. It replaces only earlier predictions.");
}

}  // namespace bindings
