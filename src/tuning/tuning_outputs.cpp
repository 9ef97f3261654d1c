// The outputs of `train`: trying them before the training, saving them, and keeping the training when that fails.
#include <unistd.h>

#include "cotan/output_files.h"
#include "cotan/parallel.h"
#include "ir/fail.h"
#include "ops/weight_updates.h"
#include "tuning/pipeline_state.h"
#include "tuning/tuning_state.h"

namespace cotan {
namespace tuning {
namespace {

namespace fs = std::filesystem;
using Remarks = std::vector<std::string>;

struct Output {
  enum class Holds { Model, Weights, Adapter } holds;
  fs::path path;
};
using enum Output::Holds;

bool is_onnx(const fs::path& path) { return path.extension() == ".onnx"; }
bool is_weights(const fs::path& path) { return path.extension() == ".safetensors"; }
bool is_folder(const fs::path& path) { return !is_onnx(path) && !is_weights(path) && path.extension() != ".gguf"; }
fs::path without_last_slash(const fs::path& path) { return path.has_filename() ? path : path.parent_path(); }

/// The small one comes first, since it is the likelier to fit.
std::vector<Output> outputs_of(const TrainOptions& options) {
  std::vector<Output> outputs;
  if (!options.adapter_output.empty()) outputs.push_back({Adapter, options.adapter_output});
  if (!options.output.empty()) outputs.push_back({is_weights(options.output) ? Weights : Model, options.output});
  return outputs;
}

/// After training on tensors an ONNX file is written back as it was, and a decoder gets the inputs that it was trained
/// with.
Pipeline as_saved(const Pipeline& model, const Task& task, const fs::path& path) {
  if (!is_onnx(path) || task.training.examples()) return model;
  const Pipeline::State& before = task.model.state();
  const bool may_have_other_job = before.preprocessing.objective && !before.given_params.empty();
  const bool has_own_metadata = before.source == Pipeline::State::Source::Onnx && !may_have_other_job;
  return Pipeline(model.func(), has_own_metadata ? Preprocessing() : model.preprocessing());
}

/// Notes what became of the updates of the quantized weights that LoRA adapted.
void note_updates(const Feeds& saved, Tuning::State& state) {
  const std::vector<TrainedParam> trained = state.trainer.trained();
  const auto is_saved = [&](const std::string& name) { return std::ranges::count(saved, name, &Feed::name) > 0; };
  TuningReport& report = state.report;
  report.requantized.clear();
  report.updates_apart.clear();
  for (const ParamSpec& param : state.task.model.func().params()) {
    if (is_float(param.type.dtype)) continue;
    const bool is_adapted = std::ranges::count(trained, param.name + ".lora_a", &TrainedParam::name) > 0;
    if (is_adapted && is_saved(param.name)) report.requantized.push_back(param.name);
    if (is_saved(param.name + kUpdateA)) report.updates_apart.push_back(param.name);
  }
  for (auto* names : {&report.requantized, &report.updates_apart}) std::ranges::sort(*names);
}

Remarks write(Tuning::State& state, const Output& output) {
  if (output.holds == Adapter) {
    save_adapter(state.trainer.adapter(), state.task.model, output.path);
    return {};
  }
  const Feeds weights = state.trainer.weights();
  if (output.holds == Model) {
    const Pipeline tuned = as_saved(state.task.model.with_params(weights), state.task, output.path);
    const bool merges_all = tuned.state().source == Pipeline::State::Source::Decoder;  // as its remarks say
    if (is_onnx(output.path) && !merges_all) note_updates(weights, state);
    return save_pipeline(tuned, output.path);
  }
  note_updates(weights, state);
  TensorFile file;
  for (const auto& [name, value] : weights) file.tensors[name] = value.tensor;
  save_tensors_as(FileKind::Weights, std::move(file), output.path);
  return {};
}

fs::path unused_path(const fs::path& folder, const std::string& stem, const std::string& extension) {
  std::error_code ignored;
  fs::path path = folder / (stem + extension);
  for (int number = 2; exists(symlink_status(path, ignored)); ++number)
    path = folder / fmt::format("{}.{}{}", stem, number, extension);
  return path;
}

std::string rescue_as(Tuning::State& state, const Output& wanted) {
  const fs::path path = without_last_slash(wanted.path);
  const std::string extension = is_folder(path) ? "" : path.extension().string();
  const std::string stem =
      fmt::format("{}.step-{}", (extension.empty() ? path.filename() : path.stem()).string(), state.trainer.steps());
  std::vector<std::pair<Output::Holds, std::string>> forms{{wanted.holds, extension}};
  if (wanted.holds != Weights)
    forms.emplace_back(Weights, ".safetensors");  // they need no exporter, and often less room

  std::error_code ignored;
  std::string cause;
  for (const auto& [holds, ending] : forms) {
    for (const fs::path& folder : {path.parent_path(), fs::path(), fs::temp_directory_path(ignored)}) {
      const Output output{holds, unused_path(folder, stem, ending)};
      try {
        write(state, output);
        const char* what = holds == Model ? "model is" : holds == Weights ? "weights are" : "adapter is";
        return fmt::format("The tuned {} in {}", what, output.path.string());
      } catch (const std::exception& error) {
        cause = error.what();
      }
    }
  }
  return "The training could not be saved elsewhere: " + cause;
}

}  // namespace

void check_output_folders(const TrainOptions& options) {
  for (const Output& output : outputs_of(options)) {
    const fs::path path = absolute(without_last_slash(output.path));
    if ((!is_folder(path) && is_directory(path)) || access(path.parent_path().c_str(), W_OK | X_OK) != 0)
      fail(ErrorKind::BadFile, "{}: cannot be written; does its folder exist?", output.path.string());
  }
}

void check_output_formats(const Task& task, const TrainOptions& options) {
  for (const auto& [holds, path] : outputs_of(options)) {
    std::error_code ignored;
    require(is_onnx(path) || !equivalent(path, task.model.state().origin, ignored),
            "{} would overwrite the model; choose another name", path.string());
    if (holds == Adapter) check_saving_adapter(task.model, path);
    if (holds == Model) check_saving(as_saved(task.model, task, path), path);
  }
}

void check_output_room(const Trainer& trainer, const TrainOptions& options) {
  constexpr int64_t kLeastValueBytes = 2;  // weights that are stored in 16 bits are trained in 32
  if (!is_onnx(options.output) && !is_weights(options.output)) return;
  PlannedOutput output{is_onnx(options.output) ? FileKind::Model : FileKind::Weights};
  for (const TrainedParam& param : trainer.trained())
    output.least_bytes += kLeastValueBytes * param.type.shape.element_count();
  if (output.kind == FileKind::Weights && fs::exists(options.output)) {
    for (const Feed& weight : trainer.weights()) output.names.push_back(weight.name);
  }
  check_output(options.output, output);
}

}  // namespace tuning

void Tuning::save() {
  if (this_rank() > 0) return;
  std::string failures;
  for (const tuning::Output& output : tuning::outputs_of(state_->options)) {
    tuning::Remarks remarks;
    try {
      remarks = write(*state_, output);
    } catch (const std::exception& error) {
      failures += fmt::format("{}{}. {}", failures.empty() ? "" : ". ", error.what(), rescue_as(*state_, output));
    }
    for (const std::string& text : remarks) tuning::remark(state_->options, text);
  }
  if (!failures.empty()) throw Error(ErrorKind::BadFile, failures);
}

std::string Tuning::rescue() const {
  using tuning::Output;
  const std::vector<Output> outputs = tuning::outputs_of(state_->options);
  if (!outputs.empty()) return rescue_as(*state_, outputs.front());
  // A model's name may come from inside its file, so only the last part of it is used.
  const std::string name = std::filesystem::path(untrained().func().name()).filename().string();
  const bool has_adapter = untrained().is_decoder() && state_->options.trainer.lora.rank > 0;
  return rescue_as(*state_, has_adapter ? Output{Output::Holds::Adapter, name + "-adapter"}
                                        : Output{Output::Holds::Model, name + ".onnx"});
}

}  // namespace cotan
