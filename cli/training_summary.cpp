// Words and JSON for a `TuningReport`.
#include "training_summary.h"

#include <fmt/core.h>

#include "terminal.h"

namespace cotan::cli {
namespace {

constexpr size_t kNamesListed = 12;

const char* name_of(Objective objective) {
  constexpr const char* kNames[] = {"classes", "numbers", "pairs", "next-token"};
  return kNames[static_cast<int>(objective)];
}

const char* name_of(Decay decay) {
  constexpr const char* kNames[] = {"constant", "cosine", "linear", "step"};
  return kNames[static_cast<int>(decay)];
}

std::string listed(Strings names) {
  for (std::string& name : names)
    if (name.find(',') != std::string::npos) name = fmt::format("\"{}\"", name);
  if (names.size() <= kNamesListed) return join(names, ", ");
  const size_t more = names.size() - kNamesListed;
  names.resize(kNamesListed);
  return fmt::format("{} and {} more", join(names, ", "), more);
}

std::string listed(const std::vector<NumberColumn>& columns) {
  Strings names;
  for (const NumberColumn& column : columns) names.push_back(column.name);
  return listed(names);
}

std::string describe_objective(const Preprocessing& job) {
  std::string source = job.number_columns.empty() ? listed(job.text_columns) : listed(job.number_columns);
  if (source.empty()) source = "pictures";
  switch (*job.objective) {
    case Objective::Classes:
      return fmt::format("{} classes from {}, by cross-entropy: {}", job.labels.size(), source, listed(job.labels));
    case Objective::Numbers: return fmt::format("numbers from {}, by squared error: {}", source, listed(job.targets));
    case Objective::Pairs: return fmt::format("embeddings that match the pairs {}, by a contrastive loss", source);
    case Objective::NextToken: break;
  }
  return "the next token; in conversations and completions, only of the answers";
}

std::string describe_recipe(const Recipe& recipe) {
  return fmt::format(
      "--epochs {} --batch {} --optimizer {} --lr {:g} --warmup {} --schedule {} --weight-decay {:g} --clip {:g}{}",
      *recipe.epochs, *recipe.batch, recipe.optimizer, *recipe.lr, *recipe.warmup_steps, name_of(*recipe.decay),
      *recipe.weight_decay, *recipe.clip_norm, recipe.augment ? ", with random crops and flips" : "");
}

std::string percent(const std::optional<double>& share) { return share ? fmt::format("{:.1f}%", 100 * *share) : "-"; }

Json or_null(const std::optional<double>& number) { return number ? Json(*number) : Json(); }
Json or_null(const std::string& text) { return text.empty() ? Json() : Json(text); }

Json::Fields fields_of(const Metrics& metrics) {
  return {{"eval_loss", metrics.loss}, {"eval_accuracy", or_null(metrics.accuracy)}};
}

Json json_of(const EpochReport& epoch) {
  Json::Fields fields{{"epoch", epoch.epoch}, {"loss", epoch.loss}, {"samples_per_second", epoch.samples_per_second}};
  if (epoch.held_out) std::ranges::copy(fields_of(*epoch.held_out), std::back_inserter(fields));
  return Json::object(fields);
}

Json json_of(const ClassReport& report) {
  return Json::object({{"label", report.label},
                       {"examples", report.examples},
                       {"precision", or_null(report.precision)},
                       {"recall", or_null(report.recall)}});
}

Json json_of(const TargetReport& report) {
  return Json::object({{"name", report.name},
                       {"mean_absolute_error", report.mean_absolute_error},
                       {"root_mean_square_error", report.root_mean_square_error}});
}

Json json_of(const LeftOut& param) { return Json::object({{"name", param.name}, {"reason", param.reason}}); }
Json json_of(const TrainedParam& param) { return param.name; }

Json json_of(const Worker& worker) {
  return Json::object({{"rank", int64_t{worker.rank}}, {"device", to_string(worker.device)}, {"share", worker.share}});
}

Json json_of(const Recipe& recipe) {
  return Json::object({{"epochs", *recipe.epochs},
                       {"batch", *recipe.batch},
                       {"optimizer", recipe.optimizer},
                       {"lr", *recipe.lr},
                       {"warmup", *recipe.warmup_steps},
                       {"schedule", name_of(*recipe.decay)},
                       {"weight_decay", *recipe.weight_decay},
                       {"clip", *recipe.clip_norm},
                       {"keep", recipe.keep == Keep::Best ? "best" : "last"}});
}

template <class Item>
Json list_of(const std::vector<Item>& items) {
  std::vector<Json> list;
  for (const Item& item : items) list.push_back(json_of(item));
  return list;
}

}  // namespace

Strings describe_job(const Tuning& tuning) {
  const TuningReport& report = tuning.report();
  Strings lines{"job: " + describe_objective(tuning.untrained().preprocessing()),
                fmt::format("examples: {} to train on, and {} held out", report.examples, report.held_out),
                "recipe: " + describe_recipe(report.recipe)};
  if (report.new_params.empty()) return lines;
  const std::vector<Optimizer::Override>& rates = report.recipe.lr_for;
  const bool has_own_rate =
      rates.size() == report.new_params.size() && std::ranges::count(report.new_params, rates[0].pattern) > 0;
  lines.push_back(fmt::format("new head{}: {}", has_own_rate ? fmt::format(", at the rate {:g}", rates[0].value) : "",
                              listed(report.new_params)));
  return lines;
}

// Names come last in these tables, where their widths cannot upset the columns.

Strings describe_classes(const Evaluation& evaluation) {
  if (evaluation.classes.empty()) return {};
  constexpr std::string_view kRow = "  {:>9}  {:>6}  {:>8}  {}";
  Strings lines{fmt::format(kRow, "precision", "recall", "examples", "class")};
  for (const auto& [label, examples, precision, recall] : evaluation.classes)
    lines.push_back(fmt::format(kRow, percent(precision), percent(recall), examples, label));
  return lines;
}

Strings describe_targets(const Evaluation& evaluation) {
  if (evaluation.targets.empty()) return {};
  Strings lines{"  mean absolute error  root mean square error  target"};
  for (const auto& [name, absolute, square] : evaluation.targets)
    lines.push_back(fmt::format("  {:>19.5g}  {:>22.5g}  {}", absolute, square, name));
  return lines;
}

Json classes_of(const Evaluation& evaluation) { return list_of(evaluation.classes); }
Json targets_of(const Evaluation& evaluation) { return list_of(evaluation.targets); }

Json summary_of(const Tuning& tuning, const TrainingSettings& settings) {
  const Trainer& trainer = tuning.trainer();
  const TuningReport& report = tuning.report();
  const std::optional<Evaluation>& after = report.after;
  const bool has_held_out_result = after && report.held_out > 0;
  return Json::object(
      {{"device", to_string(trainer.device())},
       {"workers", list_of(trainer.workers())},
       {"job", report.objective ? Json(name_of(*report.objective)) : Json()},
       {"examples", report.examples},
       {"held_out", report.held_out},
       {"recipe", json_of(report.recipe)},
       {"steps", trainer.steps()},
       {"skipped_steps", report.skipped_steps},
       {"trained", list_of(trainer.trained())},
       {"left_out", list_of(trainer.left_out())},
       {"before", report.before ? Json::object(fields_of(*report.before)) : Json()},
       {"epochs", list_of(report.epochs)},
       {"kept_epoch", report.kept_epoch},
       {"after", has_held_out_result ? Json::object(fields_of({after->loss, after->accuracy})) : Json()},
       {"classes", classes_of(after.value_or(Evaluation()))},
       {"targets", targets_of(after.value_or(Evaluation()))},
       {"worse", report.is_worse},
       {"requantized", report.requantized},
       {"updates_apart", report.updates_apart},
       {"output", or_null(settings.output)},
       {"adapter_output", or_null(settings.adapter_output)}});
}

}  // namespace cotan::cli
