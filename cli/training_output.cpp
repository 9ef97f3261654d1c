#include "training_output.h"

#include <cotan/onnx.h>
#include <cotan/output_files.h>
#include <fmt/core.h>
#include <unistd.h>

#include "run_files.h"
#include "step_log.h"

namespace cotan::cli {
namespace {

namespace fs = std::filesystem;

bool is_onnx(const fs::path& path) { return path.extension() == ".onnx"; }

void save(const Func& model, const Feeds& weights, const fs::path& path) {
  if (is_onnx(path)) return save_onnx(model.with_params(weights), path);
  TensorFile file;
  for (const auto& [name, value] : weights) file.tensors[name] = value.tensor;
  save_tensors_as(FileKind::Weights, std::move(file), path);
}

fs::path unused_path(const fs::path& folder, const std::string& stem, const std::string& extension) {
  std::error_code ignored;
  fs::path path = folder / (stem + extension);
  for (int number = 2; exists(symlink_status(path, ignored)); ++number) {
    path = folder / fmt::format("{}.{}{}", stem, number, extension);
  }
  return path;
}

}  // namespace

void check_files(const TrainingSettings& settings) {
  const fs::path output = settings.output;
  require_usage(output.empty() || is_onnx(output) || output.extension() == ".safetensors",
                "--output must end in .onnx, or in .safetensors for the changed weights alone");
  check_log(settings.log);
  RunFiles files;
  files.reads_model(settings.model);
  files.reads("--data", settings.data);
  files.reads("--eval", settings.eval);
  if (!settings.checkpoint.empty())
    files.writes("the checkpoint", fs::path(settings.checkpoint) / "checkpoint.safetensors");
  files.writes("--log", settings.log);
  is_onnx(output) ? files.writes_model("--output", output) : files.writes("--output", output);
  if (output.empty()) return;
  if (is_directory(output) || access(absolute(output).parent_path().c_str(), W_OK | X_OK) != 0) {
    throw Error(ErrorKind::BadFile, settings.output + ": cannot be written; does its folder exist?");
  }
}

void check_planned_output(const TrainingSettings& settings, const Trainer& trainer) {
  if (settings.output.empty()) return;
  PlannedOutput output{is_onnx(settings.output) ? FileKind::Model : FileKind::Weights};
  constexpr int64_t kLeastValueBytes = 2;  // weights that are stored in 16 bits are trained in 32
  for (const TrainedParam& param : trainer.trained())
    output.least_bytes += kLeastValueBytes * param.type.shape.element_count();
  if (output.kind == FileKind::Weights && fs::exists(settings.output)) {
    for (const Feed& weight : trainer.weights()) output.names.push_back(weight.name);
  }
  check_output(settings.output, output);
}

Feeds save_output(const TrainingSettings& settings, const Func& model, const Trainer& trainer) {
  Feeds weights = trainer.weights();
  try {
    save(model, weights, settings.output);
  } catch (const std::exception& error) {
    throw std::runtime_error(fmt::format("{}. {}", error.what(), rescue(settings, model, trainer)));
  }
  return weights;
}

std::string rescue(const TrainingSettings& settings, const Func& model, const Trainer& trainer) {
  const fs::path wanted = settings.output.empty() ? fs::path(settings.model).filename() : fs::path(settings.output);
  const std::string stem = fmt::format("{}.step-{}", wanted.stem().string(), trainer.steps());
  std::error_code ignored;
  const fs::path folders[] = {wanted.parent_path(), "", fs::temp_directory_path(ignored)};
  // Weights alone need less room, and no exporter.
  const Strings extensions = is_onnx(wanted) ? Strings{".onnx", ".safetensors"} : Strings{".safetensors"};
  std::string cause;
  for (const std::string& extension : extensions) {
    for (const fs::path& folder : folders) {
      const fs::path path = unused_path(folder, stem, extension);
      try {
        save(model, trainer.weights(), path);
        return fmt::format("The tuned {} in {}", is_onnx(path) ? "model is" : "weights are", path.string());
      } catch (const std::exception& error) {
        cause = error.what();
      }
    }
  }
  return "The training could not be saved elsewhere: " + cause;
}

}  // namespace cotan::cli
