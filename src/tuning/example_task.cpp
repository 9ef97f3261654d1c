// Jobs on raw data, which follow from the model and the examples: the head, the loss, and what is held out.
#include <set>

#include "ir/fail.h"
#include "ir/graph_state.h"
#include "tuning/pipeline_state.h"
#include "tuning/recipe.h"

namespace cotan::tuning {
namespace {

namespace fs = std::filesystem;

/// How many examples are held out where nobody has said.
struct Holding {
  double share;
  int64_t most;            ///< More would cost time and tell no more.
  int64_t least_examples;  ///< Of fewer, none can be spared.
};
constexpr Holding kUsualHolding{.share = 0.1, .most = 2000, .least_examples = 20};
constexpr Holding kNextTokenHolding{.share = 0.05, .most = 500, .least_examples = 40};

constexpr int64_t kMostSingleFacts = 200;  // up to here, each answer may be one that the model is meant to learn
constexpr int64_t kLeastJudges = 20;       // fewer held-out examples would choose the best epoch by luck
constexpr int64_t kSampleSize = 128;

// A model has learned something in the data's own units if it errs by less than this share of a constant answer's
// error.
constexpr double kTrainedError = 0.8;
// A head that errs by three deviations of the targets gives other units, which a tuning's small steps cannot undo.
constexpr double kForeignError = 9;

DataOptions data_options(const Pipeline& model, const TrainOptions& options) {
  DataOptions data = options.data;
  const std::string& loss = options.loss.name;
  if (data.objective || loss.empty()) return data;
  if (loss == "mse") {
    data.objective = Objective::Numbers;
  } else if (loss == "contrastive") {
    data.objective = Objective::Pairs;
  } else if (loss == "next-token" || (model.is_decoder() && data.target.empty())) {
    data.objective = Objective::NextToken;
  } else {
    data.objective = Objective::Classes;
  }
  return data;
}

/// Without LoRA only its norms would be trained.
void require_lora_if_quantized(const Pipeline& model, const TrainerOptions& options) {
  if (!model.is_decoder() || options.lora.rank > 0 || !options.train_only.empty() || !options.unfreeze.empty()) return;
  const auto is_quantized = [](const ParamSpec& param) {
    return param.type.shape.rank() >= 2 && (param.type.dtype == DType::U8 || param.type.dtype == DType::I8);
  };
  require(std::ranges::none_of(model.func().params(), is_quantized),
          "the weights of {} are quantized, and only LoRA trains those: add --lora 8, and save the result with "
          "--adapter-output tuned.gguf or with --output",
          model.func().name());
}

Examples sample_of(const Examples& examples, uint64_t seed) {
  if (examples.size() <= kSampleSize) return examples;
  const Examples some =
      examples.split(static_cast<double>(kSampleSize) / static_cast<double>(examples.size()), seed).second;
  return some.size() > 0 ? some : examples;
}

/// Numbers are standardised for training, which would undo what a model has already learned of them as they are.
Examples in_units_of(const Pipeline& model, const Examples& examples, const fs::path& path,
                     const TrainOptions& options) {
  const Preprocessing& standardised = examples.preprocessing();
  Preprocessing plain = standardised;
  double variance = 0;
  for (NumberColumn& column : plain.number_columns) column = {column.name};
  for (NumberColumn& target : plain.targets) {
    variance += target.deviation * target.deviation / static_cast<double>(plain.targets.size());
    target = {target.name};
  }
  const bool is_plain = plain.number_columns == standardised.number_columns && plain.targets == standardised.targets;
  if (is_plain || model.preprocessing().objective || options.new_head > 0) return examples;
  const Pipeline as_it_came = model.suited_to(plain);
  if (!as_it_came.new_params().empty()) return examples;

  Examples as_they_are = load_examples(path, as_it_came, data_options(model, options));
  const Examples sample = sample_of(as_they_are, options.trainer.seed);
  const Evaluation found = evaluate(as_it_came, sample, {.device = Device::Cpu});  // the same on every rank
  const bool is_trained = found.classes.empty() ? found.loss < kTrainedError * variance
                                                : 1 - *found.accuracy < kTrainedError * (1 - chance_of(found));
  if (!is_trained) return examples;
  remark(options, "the model already knows these numbers in their own units, so they are not standardised");
  return as_they_are;
}

/// A head for numbers is kept for other columns too, unless they turn out to hold another quantity.
Pipeline with_suitable_head(const Pipeline& model, const Examples& examples, const TrainOptions& options) {
  const Preprocessing &own = model.preprocessing(), &job = examples.preprocessing();
  const uint64_t seed = options.trainer.seed;
  Pipeline suited = model.suited_to(job, seed);
  const bool is_in_doubt = own.objective == Objective::Numbers && job.objective == Objective::Numbers &&
                           suited.new_params().empty() && names_of(own.targets) != names_of(job.targets);
  if (!is_in_doubt || evaluate(suited, sample_of(examples, seed), {.device = Device::Cpu}).loss < kForeignError)
    return suited;
  remark(options, "the model's own answers are far from these targets, so it gets a new head");
  return with_usual_head(model, job, seed);
}

/// The model for these examples.
Pipeline suit(const Pipeline& model, const Examples& examples, const TrainOptions& options) {
  if (options.new_head == 0) return with_suitable_head(model, examples, options);
  const Preprocessing& job = examples.preprocessing();
  const bool is_classes = job.objective == Objective::Classes;
  require(is_classes || job.objective == Objective::Numbers,
          "--new-head is for classes or numbers; name their column with --target");
  const int64_t outputs = is_classes ? std::ssize(job.labels) : std::ssize(job.targets);
  require(options.new_head == outputs, "--new-head is {}, but the data has {} {}; leave it out", options.new_head,
          outputs, is_classes ? "classes" : "targets");
  HeadOptions head = options.head;
  const bool is_usual = head.pooling == Pooling::None && !head.mask && !head.padding_mask && !head.channel_axis;
  if (is_usual) return with_usual_head(model, job, options.trainer.seed);

  head.seed += options.trainer.seed;
  head.loss = is_classes ? LossKind::Classes : LossKind::Regression;
  if (head.pooling == Pooling::None) head.pooling = Pooling::Mean;
  return with_head(model, outputs, head).suited_to(job);
}

Loss loss_for(const Pipeline& model, LossOptions options) {
  if (options.label_smoothing == 0 && !options.scores && !options.class_axis) return model.loss();
  const Objective objective = *model.preprocessing().objective;
  require(objective == Objective::Classes || objective == Objective::NextToken,
          "--label-smoothing, --scores and --class-axis are for classes and for next tokens");
  options.name = objective == Objective::Classes ? "cross-entropy" : "next-token";
  if (objective == Objective::NextToken) options.shift = true;
  return named_loss(options, kLabels);
}

/// The tokens that each example teaches.
std::set<Ints> answers_in(const Examples& examples) {
  std::set<Ints> answers;
  for (int64_t example = 0; example < examples.size(); ++example) {
    const Feeds batch = examples.batch({&example, 1});
    Ints tokens = std::ranges::find(batch, kLabels, &Feed::name)->value.tensor.to_vector<int64_t>();
    std::erase(tokens, CrossEntropyLossOptions().ignore_index);
    answers.insert(std::move(tokens));
  }
  return answers;
}

/// The share that can be held out without the model missing something. It says why where that is 0.
double usual_share(const Examples& examples, const TrainOptions& options) {
  const bool is_next_token = examples.preprocessing().objective == Objective::NextToken;
  const Holding& holding = is_next_token ? kNextTokenHolding : kUsualHolding;
  const int64_t count = examples.size();
  const auto none = [&](std::string_view reason) {
    remark(options, fmt::format("nothing is held out, since {} (--eval or --eval-split overrules that)", reason));
    return 0.0;
  };
  if (count < holding.least_examples) return none(fmt::format("{} examples are too few to spare any", count));
  if (is_next_token && count < kMostSingleFacts) {
    const auto [training, held_out] = examples.split(holding.share, options.trainer.seed);
    if (!std::ranges::includes(answers_in(training), answers_in(held_out)))
      return none("the model would never see what those examples teach");
  }
  return std::min(holding.share, static_cast<double>(holding.most) / static_cast<double>(count));
}

Keep epoch_to_keep(const std::optional<Examples>& held_out, const TrainOptions& options) {
  const Recipe& given = options.recipe;
  require(held_out || given.keep != Keep::Best, "--keep best needs held-out examples: give --eval or --eval-split");
  if (given.keep || !held_out) return given.keep.value_or(Keep::Last);
  if (!options.eval.empty() || given.eval_split || held_out->size() >= kLeastJudges) return Keep::Best;
  remark(options, fmt::format("the last epoch is kept, since {} held-out examples are too few to tell the best "
                              "(--keep best overrules that)",
                              held_out->size()));
  return Keep::Last;
}

/// Rows that were cut and files that were passed over must be heard of, so without a listener they are warnings.
void tell_of(const Examples& examples, const TrainOptions& options) {
  for (const std::string& text : examples.remarks()) options.on_remark ? remark(options, text) : warn(options, text);
}

}  // namespace

double chance_of(const Evaluation& evaluation) {
  int64_t all = 0, largest = 0;
  for (const ClassReport& report : evaluation.classes) {
    all += report.examples;
    largest = std::max(largest, report.examples);
  }
  return static_cast<double>(largest) / static_cast<double>(all);
}

Task task_of_examples(const Pipeline& model, const fs::path& path, const TrainOptions& options) {
  const uint64_t seed = options.trainer.seed;
  DataOptions data = data_options(model, options);
  require_lora_if_quantized(model, options.trainer);
  Examples training = in_units_of(model, load_examples(path, model, data), path, options);
  tell_of(training, options);
  const Pipeline suited = suit(model, training, options);

  std::optional<Examples> held_out;
  double share = 0;
  if (options.eval.empty()) {
    share = options.recipe.eval_split ? *options.recipe.eval_split : usual_share(training, options);
    if (share > 0) std::tie(training, held_out) = training.split(share, seed);
    if (held_out && held_out->size() == 0) {
      remark(options, "nothing is held out, since no example can be spared");
      held_out.reset();
    }
  } else {
    data.is_for_evaluation = true;
    held_out = load_examples(options.eval, suited, data);
    tell_of(*held_out, options);
  }

  Task task{.model = suited,
            .new_params = suited.new_params(),
            .loss = loss_for(suited, options.loss),
            .is_classifier = training.preprocessing().objective == Objective::Classes,
            .recipe = recipe_for_examples(options, suited, training),
            .training = TaskData(training)};
  task.recipe.eval_split = held_out ? share : 0;
  task.recipe.keep = epoch_to_keep(held_out, options);
  if (held_out) {
    task.held_out.emplace(*held_out);
  } else {
    task.sample.emplace(sample_of(training, seed));
  }
  return task;
}

}  // namespace cotan::tuning
