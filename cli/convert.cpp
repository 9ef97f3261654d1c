// cotan convert: writes a model again, as its weights, at fixed shapes, or as its gradient graph.
#include <cotan/onnx.h>
#include <cotan/tensor_files.h>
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

void check_settings(const Settings& settings) {
  const std::string& output = settings.output;
  if (output.ends_with(".mlpackage"))
    throw Error(ErrorKind::Unsupported, "this cotan has no Core ML backend to write " + output);
  if (!output.ends_with(".onnx") && !output.ends_with(".safetensors")) {
    throw UsageError(fmt::format("OUT must end in .onnx or .safetensors, and \"{}\" does not", output));
  }
  if (!settings.wrt.empty() && output.ends_with(".safetensors"))
    throw UsageError("--wrt writes a graph, so OUT must be .onnx");
  if (settings.shared.precision != "f32") throw UsageError("convert keeps the model's types, and takes no --precision");
}

void convert(const Settings& settings) {
  check_settings(settings);
  const Strings wrt = settings.wrt.empty() ? Strings() : split(settings.wrt, ',');
  Func model = load_onnx(settings.model, {.trainable = wrt});
  const auto sized_graph = [&](const Func& func) {
    return func.graph(complete_inputs({}, func, settings.shared.shapes));
  };

  if (settings.output.ends_with(".safetensors")) {
    TensorFile file;
    const Graph graph = sized_graph(model);
    for (const Graph::Param& param : graph.params()) file.tensors[param.name] = param.value;
    save_tensors(file, settings.output);
  } else {
    if (!wrt.empty()) model = model.value_and_grad({wrt.begin(), wrt.end()});
    if (settings.shared.shapes.empty()) {
      save_onnx(model, settings.output);
    } else {  // a graph that no transform has touched would be saved as the file that it came from, dynamic axes too
      save_onnx(decompose_backward_ops_except(sized_graph(model)), settings.output);
    }
  }
  const size_t bytes = std::filesystem::file_size(settings.output);
  print(settings.shared.json ? Json::object({{"output", settings.output}, {"bytes", bytes}}).text()
                             : fmt::format("saved {} ({})", settings.output, format_bytes(static_cast<double>(bytes))));
}

}  // namespace

Verb convert_verb() {
  auto settings = std::make_shared<Settings>();
  return {.name = "convert",
          .summary = "Write a model as ONNX, as its gradient graph, or as its weights",
          .example = "cotan convert model.onnx gradient.onnx --wrt image --shape image=1x3x224x224",
          .flags = settings->shared.after({
              {"MODEL", &settings->model, "FILE", "The ONNX model", true},
              {"OUT", &settings->output, "FILE", "A .onnx file, or .safetensors for the weights", true},
              {"--wrt", &settings->wrt, "NAME,NAME", "Add the first output's gradients for these inputs or parameters"},
          }),
          .run = [settings] { convert(*settings); }};
}

}  // namespace cotan::cli
