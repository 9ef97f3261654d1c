// What the jobs on tensors and those on raw data share, and the checks of their options.
#include "tuning/task.h"

#include <charconv>

#include "cotan/parallel.h"
#include "ir/fail.h"

namespace cotan {
namespace tuning {
namespace {

bool is_any(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::ranges::find(names, name) != names.end();
}

void check_recipe(const TrainOptions& options) {
  const Recipe& recipe = options.recipe;
  require(recipe.epochs.value_or(1) >= 1, "--epochs must be 1 or more");
  require(recipe.batch.value_or(1) >= 1, "--batch must be 1 or more");
  require(options.trainer.accumulate >= 1, "--accumulate must be 1 or more");
  require(is_any(recipe.optimizer, {"sgd", "adam", "adamw", "lion", "muon"}),
          "--optimizer takes one of sgd, adam, adamw, lion, muon, not \"{}\"", recipe.optimizer);
  require(recipe.momentum == 0 || recipe.optimizer == "sgd", "--momentum needs --optimizer sgd");
  require(!recipe.nesterov || recipe.momentum > 0, "--nesterov needs --momentum");
  require(!options.trainer.lora.alpha || options.trainer.lora.rank > 0, "--lora-alpha needs --lora");
  require(recipe.dropout || !options.trainer.update_statistics,
          "--no-dropout trains the model as it is evaluated, so it does not go with --update-statistics");
  const Schedule& schedule = options.trainer.schedule;
  require(schedule.warmup_steps == 0 && schedule.decay == Decay::None && options.trainer.clip_norm == 0,
          "the warm-up, the decay and the clipping go in the recipe, and not in the trainer's options");
}

void check_holding_out(const TrainOptions& options, bool is_tensors) {
  const std::optional<double>& share = options.recipe.eval_split;
  require(!share || (*share >= 0 && *share < 1), "--eval-split takes a share from 0 to below 1, such as 0.1");
  require(!share || options.eval.empty(), "give --eval or --eval-split, not both");
  const bool may_hold_out = !options.eval.empty() || (share ? *share > 0 : !is_tensors);
  require(options.recipe.keep != Keep::Best || may_hold_out, "--keep best needs --eval or --eval-split");
}

void check_head(const TrainOptions& options) {
  const auto needs_head = [&](bool is_given, std::string_view flag) {
    require(!is_given || options.new_head > 0, "{} needs --new-head", flag);
  };
  require(options.new_head >= 0, "--new-head must be 1 or more");
  needs_head(options.head.pooling != Pooling::None, "--pool");
  needs_head(options.head.mask.has_value(), "--mask");
  needs_head(options.head.padding_mask.has_value(), "--padding-mask");
  needs_head(options.head.channel_axis.has_value(), "--channel-axis");
}

void check_loss(const LossOptions& loss) {
  require(is_any(loss.name, {"", "cross-entropy", "next-token", "mse", "bce", "contrastive"}),
          "--loss takes one of cross-entropy, next-token, mse, bce, contrastive, not \"{}\"", loss.name);
  const auto needs_classes = [&](bool is_given, std::string_view flag) {
    require(!is_given || is_any(loss.name, {"", "cross-entropy", "next-token"}),
            "{} needs --loss cross-entropy or next-token", flag);
  };
  needs_classes(loss.label_smoothing != 0, "--label-smoothing");
  needs_classes(loss.class_axis.has_value(), "--class-axis");
  needs_classes(loss.shift.has_value(), "--shift");
  require(!loss.scores || !is_any(loss.name, {"mse", "contrastive"}), "--scores means nothing to --loss {}", loss.name);
}

void check_for_tensors(const TrainOptions& options) {
  const DataOptions& data = options.data;
  require(data.text.empty() && data.features.empty() && data.encoding.empty() && !data.max_length && !data.objective,
          "--text, --features, --encoding and --max-length are for tables and texts, not for tensors");
  require(options.loss.name != "contrastive",
          "--loss contrastive takes a table with two columns of texts, not tensors");
  require(!data.target.empty() || options.loss.name == "next-token",
          "--target is required: the entry of the data that the model should predict");
  require(data.target.size() <= 1, "--target takes one entry of a file of tensors");
}

void check_for_examples(const TrainOptions& options) {
  require(options.loss.name != "bce", "--loss bce takes tensors. For a column of two labels, leave --loss out");
  require(!options.loss.shift, "--shift is for tensors: texts are shifted as their job needs");
  require(options.data.has_targets, "data without targets cannot be trained on");
}

/// A folder may have dots in its name, as in "Qwen2.5-0.5B", but "tuned.pt" is a wish for a file.
bool looks_like_a_file(const std::filesystem::path& path) {
  const std::string extension = path.extension().string();
  const auto is_letter = [](char letter) { return std::isalpha(static_cast<unsigned char>(letter)) != 0; };
  std::error_code ignored;
  return extension.size() > 1 && std::all_of(extension.begin() + 1, extension.end(), is_letter) &&
         !is_directory(path, ignored);
}

void check_outputs(const TrainOptions& options) {
  require(is_any(options.output.extension().string(), {".onnx", ".gguf", ".safetensors"}) ||
              !looks_like_a_file(options.output),
          "--output must end in .onnx or .gguf, in .safetensors for the changed weights alone, or in / for a folder");
  if (options.adapter_output.empty()) return;
  require(options.trainer.lora.rank > 0, "--adapter-output needs --lora, such as --lora 8");
  require(options.adapter_output.extension() == ".gguf" || !looks_like_a_file(options.adapter_output),
          "--adapter-output must end in .gguf, or in / for a folder in PEFT's layout");
  require(options.adapter_output.extension() != ".gguf" || options.trainer.unfreeze.empty(),
          "a GGUF adapter cannot hold what --unfreeze trains in full; name a folder for it, or give --output");
  require((options.adapter_output / "").lexically_normal() != (options.output / "").lexically_normal(),
          "--adapter-output would overwrite --output; choose another name");
}

}  // namespace

int64_t TaskData::size() const {
  if (examples()) return examples()->size();
  const Shape& shape = std::get<Feeds>(contents_).front().value.tensor.shape();
  return shape.rank() > 0 ? shape[0] : 0;
}

bool TaskData::fit(Trainer& trainer, const FitOptions& options, bool augments) const {
  if (examples()) return trainer.fit(examples()->batches({.size = options.batch, .augments = augments}), options);
  bool is_finished = false;
  naming_file([&] { is_finished = trainer.fit(std::get<Feeds>(contents_), options); });
  return is_finished;
}

Metrics TaskData::evaluate(Trainer& trainer, const EvaluateOptions& options) const {
  if (examples()) return trainer.evaluate(examples()->batches({.size = options.batch}), options);
  Metrics metrics;
  naming_file([&] { metrics = trainer.evaluate(std::get<Feeds>(contents_), options); });
  return metrics;
}

void TaskData::naming_file(const std::function<void()>& work) const {
  constexpr std::string_view kStart = "row ";
  try {
    work();
  } catch (const JobError& error) {
    const std::string_view message = error.what();
    if (!message.starts_with(kStart)) throw;
    int64_t row = 0;
    const char* rest = std::from_chars(message.data() + kStart.size(), message.data() + message.size(), row).ptr;
    throw JobError(error.kind(),
                   fmt::format("{}, row {}{}", file_.string(), rows_.empty() ? row : rows_.at(row), rest));
  }
}

Loss named_loss(const LossOptions& options, const std::string& target) {
  if (options.name == "mse") return mse_loss(target);
  if (options.name == "bce") return bce_loss(target, {options.scores});
  const CrossEntropyLossOptions settings{.label_smoothing = options.label_smoothing,
                                         .scores = options.scores,
                                         .class_axis = options.class_axis,
                                         .shift = options.shift};
  return options.name == "next-token" ? next_token_loss(target, settings) : cross_entropy_loss(target, settings);
}

}  // namespace tuning

void Tuning::check(const std::filesystem::path& data, const TrainOptions& options) {
  const bool is_tensors = holds_tensors(data);
  is_tensors ? tuning::check_for_tensors(options) : tuning::check_for_examples(options);
  require(options.eval.empty() || holds_tensors(options.eval) == is_tensors,
          "--data and --eval must both be tensors, or neither");
  tuning::check_head(options);
  tuning::check_loss(options.loss);
  tuning::check_recipe(options);
  tuning::check_holding_out(options, is_tensors);
  tuning::check_outputs(options);
}

}  // namespace cotan
