// cotan eval: a model's loss and accuracy on some data.
#include <fmt/core.h>

#include <algorithm>

#include "terminal.h"
#include "training_summary.h"

namespace cotan::cli {
namespace {

std::optional<Objective> objective_of(const std::string& loss) {
  if (loss == "cross-entropy") return Objective::Classes;
  if (loss == "mse") return Objective::Numbers;
  if (loss == "contrastive") return Objective::Pairs;
  return loss == "next-token" ? std::optional(Objective::NextToken) : std::nullopt;
}

void print_figures(const Evaluation& evaluation, std::optional<int64_t> examples, bool as_json) {
  if (as_json) {
    return print(Json::object({{"loss", evaluation.loss},
                               {"accuracy", evaluation.accuracy ? Json(*evaluation.accuracy) : Json()},
                               {"examples", examples ? Json(*examples) : Json()},
                               {"classes", classes_of(evaluation)},
                               {"targets", targets_of(evaluation)}})
                     .text());
  }
  std::string line = fmt::format("loss {:.5g}", evaluation.loss);
  if (evaluation.accuracy) line += fmt::format(", accuracy {:.2f}%", 100 * *evaluation.accuracy);
  if (examples) line += fmt::format(", on {} {}", *examples, *examples == 1 ? "example" : "examples");
  print(line);
  for (const std::string& row : describe_classes(evaluation)) print(row);
  for (const std::string& row : describe_targets(evaluation)) print(row);
}

void run(const TrainingSettings& settings) {
  const Session session = settings.shared.session();
  require_usage(settings.shared.shapes.empty(), "eval takes its shapes from the data, and not from --shape");
  const bool is_tensors = holds_tensors(settings.data);
  require_usage(is_tensors || (settings.scores.empty() && settings.class_axis.empty() && settings.shift.empty()),
                "--scores, --class-axis and --shift are for a file of tensors");
  TrainOptions options = options_of(settings);
  if (is_tensors) {
    options.on_remark = say;
    const Func model = load_model(settings.model, settings.shared.for_model());
    const auto [loss, accuracy] = evaluate_tensors(model, settings.data, options);
    return print_figures({loss, accuracy}, std::nullopt, settings.shared.json);
  }

  const Pipeline model = load_pipeline(settings.model, settings.shared.for_model());
  options.data.is_for_evaluation = true;
  if (!model.is_decoder() || options.loss.name != "cross-entropy")
    options.data.objective = objective_of(options.loss.name);
  const Examples examples = load_examples(settings.data, model, options.data);
  for (const std::string& remark : examples.remarks()) say(remark);

  ProgressBar bar("evaluating", examples.size());
  const Evaluation evaluation = evaluate(model, examples,
                                         {.device = session,
                                          .batch = options.recipe.batch.value_or(PredictOptions().batch),
                                          .on_progress = [&](int64_t done) { bar.update(done); }});
  bar.clear();
  print_figures(evaluation, examples.size(), settings.shared.json);
}

/// Those of `train` that say what the data is, and what the loss is.
std::vector<Flag> eval_flags(TrainingSettings& settings) {
  const Strings kept{"MODEL", "--data", "--loss", "--scores", "--class-axis", "--shift"};
  std::vector<Flag> flags = flags_of(settings);
  std::erase_if(flags, [&](const Flag& flag) { return std::ranges::count(kept, flag.name) == 0; });
  flags.push_back({"--batch", &settings.batch, "N", "Examples in a batch (default 32)", false, {}, 1});
  return settings.shared.after(settings.columns.after(std::move(flags)));
}

}  // namespace

Verb eval_verb() {
  auto settings = std::make_shared<TrainingSettings>();
  return {.name = "eval",
          .summary = "Measure a model's loss and accuracy on your data",
          .example = "cotan eval topics.onnx --data test.csv",
          .flags = eval_flags(*settings),
          .run = [settings] { run(*settings); }};
}

}  // namespace cotan::cli
