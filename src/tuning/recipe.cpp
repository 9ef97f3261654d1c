// The usual settings for each job, and the Trainer that a recipe stands for.
#include "tuning/recipe.h"

#include "tuning/pipeline_state.h"

#include <cmath>
#include <utility>

#include "ir/ceil_div.h"
#include "ir/fail.h"
#include "transforms/training_mode.h"
#include "tuning/wrappers.h"

namespace cotan::tuning {
namespace {

/// A job's usual recipe with AdamW. Little data gets smaller batches, and then more epochs, so as to take enough steps.
struct Usual {
  double lr;
  Decay decay;
  int64_t batch, least_batch;
  int64_t epochs, most_epochs;
  int64_t least_steps;
};

// clang-format off
constexpr Usual kTexts    {.lr = 5e-5, .decay = Decay::Linear, .batch = 16, .least_batch = 8,
                           .epochs = 3, .most_epochs = 20, .least_steps = 200};
// The other pairs of a batch are each one's wrong answers, so batches are larger.
constexpr Usual kPairs    {.lr = 2e-5, .decay = Decay::Linear, .batch = 32, .least_batch = 16,
                           .epochs = 3, .most_epochs = 10, .least_steps = 100};
// Features from self-supervised training, such as DINOv2's, do not survive a text encoder's rate.
constexpr Usual kPictures {.lr = 2e-5, .decay = Decay::Cosine, .batch = 16, .least_batch = 8,
                           .epochs = 3, .most_epochs = 10, .least_steps = 60};
// Such a model is small, and has often not been trained at all.
constexpr Usual kColumns  {.lr = 3e-3, .decay = Decay::Cosine, .batch = 32, .least_batch = 8,
                           .epochs = 10, .most_epochs = 100, .least_steps = 2000};
// An answer takes some 50 steps to be learned word for word.
constexpr Usual kNextToken{.lr = 5e-5, .decay = Decay::Linear, .batch = 8, .least_batch = 4,
                           .epochs = 3, .most_epochs = 40, .least_steps = 60};
// clang-format on

constexpr int64_t kLeastBatchesInEpoch = 8;  // with fewer, the batch is halved
constexpr int64_t kLongEpoch = 10'000;       // in steps; one such is enough

// A tenth of three epochs. It does not follow the run's own length, since more epochs may continue a checkpoint.
constexpr double kWarmupEpochs = 0.3;
constexpr int64_t kLongestWarmup = 500;

constexpr double kHeadRate = 1e-3;            // a head starts from nothing
constexpr int64_t kLargeModel = 250'000'000;  // values; from BERT-large on, the higher rates diverge now and then
constexpr double kLargeModelRate = 2e-5;

// LoRA wants ten times the rate of full training where alpha is the rank, and more for a short run.
constexpr double kLoraRate = 5e-4, kShortLoraRate = 1e-3;
constexpr int64_t kFewExamples = 1000;

// A new head's first gradients wreck good features, and a few pictures cannot mend them. So the rest of the model
// learns at a share of its rate, which grows with the data.
constexpr double kAmplePictures = 2000, kLeastPictureShare = 0.1;

const Usual& usual_for(const Preprocessing& job) {
  if (job.objective == Objective::NextToken) return kNextToken;
  if (job.objective == Objective::Pairs) return kPairs;
  if (!job.number_columns.empty()) return kColumns;
  return job.text_columns.empty() ? kPictures : kTexts;
}

double usual_rate(const Usual& usual, const Func& model, int64_t examples, const LoraOptions& lora) {
  if (lora.rank > 0) return std::max(usual.lr, examples < kFewExamples ? kShortLoraRate : kLoraRate);
  int64_t values = 0;
  for (const ParamSpec& param : model.params()) values += param.type.shape.element_count();
  return values > kLargeModel ? kLargeModelRate : usual.lr;
}

/// Calls `use` with the default settings of the recipe's optimizer.
template <class Use>
auto with_settings(const Recipe& recipe, const Use& use) {
  if (recipe.optimizer == "sgd") return use(SGD{.momentum = recipe.momentum, .nesterov = recipe.nesterov});
  if (recipe.optimizer == "adam") return use(Adam{});
  if (recipe.optimizer == "lion") return use(Lion{});
  if (recipe.optimizer == "muon") return use(Muon{});
  return use(AdamW{});
}

Recipe with_optimizers_defaults(Recipe recipe) {
  with_settings(recipe, [&](const auto& settings) {
    recipe.lr = recipe.lr.value_or(settings.lr);
    recipe.weight_decay = recipe.weight_decay.value_or(settings.weight_decay);
  });
  return recipe;
}

/// Norms and biases are told by their shapes, since an exported model's names need not tell.
Optimizer sparing_vectors(Optimizer optimizer) {
  optimizer.name += ", no decay of norms and biases";
  optimizer.rule = [rule = optimizer.rule](ParamStep& step) {
    const Ints sizes = step.param.shape().to_vector();
    const bool is_vector = sizes.size() != 2 && std::ranges::count(sizes, 1) + 1 >= std::ssize(sizes);
    if (is_vector && !step.own_decay) step.own_decay = 0;
    return rule(step);
  };
  return optimizer;
}

Optimizer optimizer_of(const Task& task) {
  const Recipe& recipe = task.recipe;
  Optimizer optimizer = with_settings(recipe, [&](auto settings) {
    settings.lr = *recipe.lr;
    settings.weight_decay = *recipe.weight_decay;
    return Optimizer(settings);
  });
  if (task.training.examples()) optimizer = sparing_vectors(std::move(optimizer));
  for (const auto& [pattern, rate] : recipe.lr_for) optimizer = optimizer.with_lr(pattern, rate);
  for (const auto& [pattern, decay] : recipe.weight_decay_for) optimizer = optimizer.with_weight_decay(pattern, decay);
  return optimizer;
}

Func in_evaluation(const Func& model) {
  return {model.name(), [model](Graph& graph) {
            const bool was_hidden = std::exchange(mode_of(graph).hides_training, true);
            Values outputs = model.call(graph);
            mode_of(graph).hides_training = was_hidden;
            return outputs;
          }};
}

/// Examples come standardised as the model has it, and tensors in their own units.
Func in_units_of_data(const Task& task) {
  if (task.training.examples()) return task.model.func();
  const Preprocessing& units = task.model.preprocessing();
  return with_input_in_own_units(with_output_in_own_units(task.model.func(), units.targets), units.number_columns);
}

}  // namespace

Recipe recipe_for_tensors(const TrainOptions& options) {
  Recipe recipe = with_optimizers_defaults(options.recipe);
  recipe.epochs = recipe.epochs.value_or(FitOptions().epochs);
  recipe.batch = recipe.batch.value_or(FitOptions().batch);
  recipe.warmup_steps = recipe.warmup_steps.value_or(0);
  recipe.decay = recipe.decay.value_or(Decay::None);
  recipe.clip_norm = recipe.clip_norm.value_or(0);
  recipe.eval_split = recipe.eval_split.value_or(0);
  recipe.keep = recipe.keep.value_or(Keep::Last);
  recipe.augment = false;
  return recipe;
}

Recipe recipe_for_examples(const TrainOptions& options, const Pipeline& model, const Examples& training) {
  const Usual& usual = usual_for(training.preprocessing());
  Recipe recipe = options.recipe;

  int64_t batch = usual.batch;
  while (batch > usual.least_batch && training.size() < kLeastBatchesInEpoch * batch) batch /= 2;
  recipe.batch = recipe.batch.value_or(batch);

  const int64_t batches = *training.batches({.size = *recipe.batch}).count;
  require(&usual != &kPairs || training.preprocessing().text_columns.size() > 2 || batches < training.size(),
          "a pair is learnt against the other pairs of its batch, and here each would be alone: {}",
          *recipe.batch == 1 ? "raise --batch" : "the data needs two pairs that have no text in common");
  const int64_t steps = ceil_div(batches, options.trainer.accumulate);
  const int64_t enough = std::clamp(ceil_div(usual.least_steps, steps), usual.epochs, usual.most_epochs);
  recipe.epochs = recipe.epochs.value_or(steps >= kLongEpoch ? 1 : enough);
  const auto warmup = static_cast<int64_t>(std::ceil(kWarmupEpochs * static_cast<double>(steps)));
  recipe.warmup_steps = recipe.warmup_steps.value_or(std::min(warmup, kLongestWarmup));
  recipe.decay = recipe.decay.value_or(usual.decay);
  recipe.clip_norm = recipe.clip_norm.value_or(1);
  recipe.augment &= &usual == &kPictures;

  // SGD's steps follow the gradients' size, so AdamW's rates say nothing of its own.
  if (!recipe.lr && recipe.optimizer != "sgd") {
    const double scale = recipe.optimizer == "lion" ? Lion().lr / AdamW().lr : 1;
    double rate = usual_rate(usual, model.func(), training.size(), options.trainer.lora);
    if (&usual == &kPictures) rate *= std::clamp(training.size() / kAmplePictures, kLeastPictureShare, 1.0);
    recipe.lr = scale * rate;
    for (const std::string& name : model.new_params())
      if (rate < kHeadRate) recipe.lr_for.insert(recipe.lr_for.begin(), {name, scale * kHeadRate});
  }
  return with_optimizers_defaults(std::move(recipe));
}

Trainer make_trainer(const Task& task, const TrainOptions& options) {
  TrainerOptions settings = options.trainer;
  settings.schedule = {.warmup_steps = *task.recipe.warmup_steps, .decay = *task.recipe.decay};
  settings.clip_norm = *task.recipe.clip_norm;
  settings.unfreeze.insert(settings.unfreeze.end(), task.new_params.begin(), task.new_params.end());
  // A head that came with an adapter goes on being trained with it.
  const Pipeline::State& given = task.model.state();
  for (const std::string& name : {given.last_layer + ".weight", given.last_layer + ".bias"}) {
    if (given.adapter_params.contains(name) && settings.freeze.empty()) settings.unfreeze.push_back(name);
  }
  const Func model = in_units_of_data(task);
  if (task.recipe.dropout) return {model, task.loss, optimizer_of(task), settings};
  Loss loss = task.loss;
  loss.name += ", without dropout";  // for checkpoints to compare
  return {in_evaluation(model), loss, optimizer_of(task), settings};
}

}  // namespace cotan::tuning
