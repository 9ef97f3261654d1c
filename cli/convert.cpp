// cotan convert: writes a model again, as its weights, at fixed shapes, as its gradient graph, or for Core ML.
#include <cotan/coreml.h>
#include <cotan/onnx.h>
#include <cotan/output_files.h>
#include <fmt/core.h>

#include "inputs.h"
#include "json.h"
#include "shared_flags.h"
#include "terminal.h"

namespace cotan::cli {
namespace {

struct Settings {
  std::string model, output, wrt;
  SharedFlags shared;
};

/// A shell completes the name of a folder with a slash.
bool is_package(const std::string& path) { return path.ends_with(".mlpackage") || path.ends_with(".mlpackage/"); }

size_t bytes_at(const std::filesystem::path& path) {
  if (!is_directory(path)) return file_size(path);
  size_t bytes = 0;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(path)) {
    if (entry.is_regular_file()) bytes += entry.file_size();
  }
  return bytes;
}

void check_settings(const Settings& settings) {
  const std::string& output = settings.output;
  if (is_package(output)) return;
  if (!output.ends_with(".onnx") && !output.ends_with(".safetensors")) {
    throw UsageError(fmt::format("OUT must end in .onnx, .safetensors or .mlpackage, and \"{}\" does not", output));
  }
  if (!settings.wrt.empty() && output.ends_with(".safetensors"))
    throw UsageError("--wrt writes a graph, so OUT must be .onnx or .mlpackage");
  if (settings.shared.precision != "f32") throw UsageError("only an .mlpackage takes a --precision");
}

void convert(const Settings& settings) {
  check_settings(settings);
  RunFiles files = files_read(settings.model, {});
  const bool is_same_model = settings.output.ends_with(".onnx") && settings.wrt.empty();
  is_same_model ? files.writes_model("OUT", settings.output) : files.writes("OUT", settings.output);
  const Strings wrt = settings.wrt.empty() ? Strings() : split(settings.wrt, ',');
  Func model = load_onnx(settings.model, {.trainable = wrt});
  const auto sized = [&] { return sized_graph({}, model, settings.shared.shapes); };

  if (settings.output.ends_with(".safetensors")) {
    TensorFile file;
    const Graph graph = sized();
    for (const Graph::Param& param : graph.params()) file.tensors[param.name] = param.value;
    save_tensors_as(FileKind::Weights, file, settings.output);
  } else {
    if (!wrt.empty()) model = model.value_and_grad({wrt.begin(), wrt.end()});
    if (is_package(settings.output)) {
      save_coreml(sized(), settings.output, {parse_policy(settings.shared.precision)});
    } else if (settings.shared.shapes.empty()) {
      save_onnx(model, settings.output);
    } else {  // a graph that no transform has touched would be saved as the file that it came from, dynamic axes too
      save_onnx(decompose_backward_ops_except(sized()), settings.output);
    }
  }
  const size_t bytes = bytes_at(settings.output);
  print(settings.shared.json ? Json::object({{"output", settings.output}, {"bytes", bytes}}).text()
                             : fmt::format("saved {} ({})", settings.output, format_bytes(static_cast<double>(bytes))));
}

}  // namespace

Verb convert_verb() {
  auto settings = std::make_shared<Settings>();
  return {.name = "convert",
          .summary = "Write a model or its gradient graph as ONNX or for Core ML, or write its weights",
          .example = "cotan convert model.onnx gradient.onnx --wrt image --shape image=1x3x224x224",
          .flags = settings->shared.after({
              {"MODEL", &settings->model, "FILE", "The ONNX model", true},
              {"OUT", &settings->output, "FILE", "A .onnx file, a Core ML .mlpackage, or .safetensors for the weights",
               true},
              {"--wrt", &settings->wrt, "NAME,NAME", "Add the first output's gradients for these inputs or parameters"},
          }),
          .run = [settings] { convert(*settings); }};
}

}  // namespace cotan::cli
