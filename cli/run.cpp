// cotan run and cotan grad: compute a model's outputs, or those and its gradients, and save or summarise them.
#include <cotan/noise.h>
#include <cotan/output_files.h>
#include <cotan/stages.h>
#include <fmt/core.h>

#include <cmath>
#include <numeric>

#include "inputs.h"
#include "ports.h"
#include "shared_flags.h"
#include "terminal.h"

namespace cotan::cli {
namespace {

constexpr size_t kShownElements = 6;
constexpr int64_t kNoSeed = -1;

struct RunFlags {
  std::string model;
  Strings inputs;
  std::string output;
  Strings wrt;
  bool jacobian = false;
  int64_t seed = kNoSeed;
  SharedFlags shared;
};

struct Summary {
  double min = NAN, mean = NAN, max = NAN;  ///< Of the finite elements.
  size_t not_finite = 0;
};

Summary summarise(const Tensor& tensor) {
  std::vector<double> values = tensor.to_vector<double>();
  const size_t not_finite = std::erase_if(values, [](double value) { return !std::isfinite(value); });
  if (values.empty()) return {.not_finite = not_finite};
  const auto [min, max] = std::minmax_element(values.begin(), values.end());
  return {*min, std::accumulate(values.begin(), values.end(), 0.0) / values.size(), *max, not_finite};
}

std::string describe_values(const Tensor& tensor) {
  const int64_t count = tensor.element_count();
  const Tensor first = tensor.reshape({count}).rows(0, std::min<int64_t>(count, kShownElements));
  Strings shown;
  if (is_float(tensor.dtype())) {
    for (const double value : first.to_vector<double>()) shown.push_back(fmt::format("{:.6g}", value));
  } else if (tensor.dtype() == DType::U64) {
    for (const uint64_t value : first.to_vector<uint64_t>()) shown.push_back(std::to_string(value));
  } else {
    for (const int64_t value : first.to_vector<int64_t>()) shown.push_back(std::to_string(value));
  }
  if (count <= kShownElements) return join(shown, " ");
  const auto [min, mean, max, not_finite] = summarise(tensor);
  return fmt::format("{} ...  min {:.4g}, mean {:.4g}, max {:.4g}{}", join(shown, " "), min, mean, max,
                     not_finite > 0 ? fmt::format(", {} not finite", not_finite) : "");
}

Json describe_in_json(const std::string& name, const Port* port, const Tensor& output) {
  Json::Fields fields = type_fields(port, output.dtype(), output.shape());
  fields.emplace(fields.begin(), "name", name);
  if (port && port->has_strings && output.dtype() == DType::U8) {
    fields.emplace_back("values", to_strings(output));
  } else {
    const auto [min, mean, max, not_finite] = summarise(output);
    fields.insert(fields.end(), {{"min", min}, {"mean", mean}, {"max", max}, {"not_finite", not_finite}});
  }
  return Json::object(fields);
}

void report(const Func& model, const Results& outputs, Device device, const RunFlags& flags) {
  const std::span<const std::string> names = outputs.names();
  if (!flags.output.empty()) save_results(model, outputs, flags.output);
  if (flags.shared.json) {
    std::vector<Json> entries;
    for (size_t i = 0; i < names.size(); ++i)
      entries.push_back(describe_in_json(names[i], boundary_of(model).carried_by(names[i]), outputs[i]));
    print(Json::object({{"device", to_string(device)}, {"outputs", entries}}).text());
  } else if (flags.output.empty()) {
    std::vector<Strings> rows;
    for (size_t i = 0; i < names.size(); ++i) {
      const Port* port = boundary_of(model).carried_by(names[i]);
      const std::optional<std::string> contents = describe_contents(port, outputs[i], kShownElements);
      rows.push_back({names[i], describe_type(port, outputs[i].dtype(), outputs[i].shape()),
                      contents ? *contents : describe_values(outputs[i])});
    }
    print_table(rows, "");
  }
}

/// Converts the data for these inputs, but leaves floats as they are where all will be f64.
Feeds feeds_for(std::vector<InputSpec> inputs, const Feeds& stored, PrecisionPolicy policy) {
  for (InputSpec& input : inputs) {
    if (policy == PrecisionPolicy::F64 && is_float(input.dtype)) input.dtype = DType::F64;
  }
  return convert_inputs(stored, inputs);
}

Results run_graph(const Graph& graph, const Session& session, const Feeds& stored, const RunFlags& flags) {
  const CompiledGraph compiled = session.compile(graph);
  if (!flags.output.empty()) check_output(flags.output, {FileKind::Results, compiled.output_names()});
  std::vector<InputSpec> inputs;
  for (const Graph::Input& input : graph.inputs())
    inputs.push_back({input.name, graph.type(input.id).shape, graph.type(input.id).dtype});
  return compiled.run(feeds_for(inputs, stored, session.policy()));
}

bool is_cotangent(const Feed& feed, const std::vector<InputSpec>& inputs) {
  return feed.name.starts_with("d_output") && !find_named(inputs, feed.name);
}

void run_model(const RunFlags& flags) {
  if (!flags.output.empty() && !flags.output.ends_with(".npz") && !flags.output.ends_with(".safetensors")) {
    throw UsageError(fmt::format("--output must end in .npz or .safetensors, unlike \"{}\"", flags.output));
  }
  files_read(flags.model, flags.inputs).writes("--output", flags.output);
  const Session session = flags.shared.session();
  const Strings wrt = flags.wrt.empty() ? Strings() : split(join(flags.wrt, ","), ',');
  const Func model = load_model(flags.model, flags.shared.for_model({.trainable = wrt}));
  const std::vector<InputSpec> inputs = model.inputs();
  Feeds stored = read_stored_inputs(flags.inputs, model);
  if (flags.seed != kNoSeed && find_named(inputs, kSeedInput))
    stored.push_back({kSeedInput, Tensor::full({}, flags.seed, DType::I64)});
  check_shapes(stored, model, flags.shared.shapes);

  Feeds own = stored;
  const bool has_cotangent = std::erase_if(own, [&](const Feed& feed) { return is_cotangent(feed, inputs); }) > 0;
  const Names names(wrt.begin(), wrt.end());
  const Func computed = wrt.empty() ? model : flags.jacobian ? model.jacobian(names) : model.value_and_grad(names);
  const std::optional<Graph> graph = static_graph(computed, convert_inputs(own, inputs));
  const Results outputs = graph ? run_graph(*graph, session, stored, flags)
                                : computed.run_on(session, feeds_for(inputs, stored, session.policy()));
  if (!wrt.empty() && !flags.jacobian && !has_cotangent) {
    say(fmt::format("No {} was given, so \"{}\" is summed, and these are the gradients of that sum.",
                    graph ? graph->inputs().back().name : "d_output", outputs.names()[0]));
  }
  report(model, outputs, session.device(), flags);
}

std::vector<Flag> run_flags(RunFlags& flags, std::vector<Flag> more = {}) {
  more.insert(more.begin(), {model_argument(flags.model), input_flag(flags.inputs), flags.shared.cut_flag()});
  more.push_back(
      {"--output", &flags.output, "FILE", "A .npz or .safetensors file for the results, in place of a summary"});
  more.push_back({"--seed", &flags.seed, "N", "For a model that draws noise (default a fresh one)"});
  return flags.shared.after(more);
}

}  // namespace

Verb run_verb() {
  auto flags = std::make_shared<RunFlags>();
  return {.name = "run",
          .summary = "Compute a model's outputs",
          .example = "cotan run model.onnx --input x=images.npy --output out.npz",
          .flags = run_flags(*flags),
          .run = [flags] { run_model(*flags); }};
}

Verb grad_verb() {
  auto flags = std::make_shared<RunFlags>();
  const Flag wrt{"--wrt", &flags->wrt, "NAME,NAME", "The inputs and parameters to differentiate by", true};
  const Flag jacobian{"--jacobian", &flags->jacobian, "", "Give the gradient of every element of the output"};
  return {.name = "grad",
          .summary = "Compute the gradients of the first output, weighted by the input d_output or else summed",
          .example = "cotan grad model.onnx --input inputs.npz --wrt x,fc.weight --output gradients.npz",
          .flags = run_flags(*flags, {wrt, jacobian}),
          .run = [flags] { run_model(*flags); }};
}

}  // namespace cotan::cli
