// cotan inspect: what a model takes, gives and holds, and what a device makes of it.
#include <fmt/core.h>

#include "gguf_files.h"
#include "inputs.h"
#include "plan_report.h"
#include "ports.h"
#include "shared_flags.h"
#include "terminal.h"

namespace cotan::cli {
namespace {

struct InspectFlags {
  std::string model;
  Strings inputs;
  bool dot = false;
  SharedFlags shared{.device = ""};
};

struct ParameterTotals {
  int64_t all = 0, trainable = 0;
  size_t bytes = 0;
};

ParameterTotals total_parameters(const Graph& graph) {
  ParameterTotals totals;
  for (const Graph::Param& param : graph.params()) {
    const TensorType& type = graph.type(param.id);
    totals.all += type.shape.element_count();
    totals.trainable += param.trainable ? type.shape.element_count() : 0;
    totals.bytes += type.byte_count();
  }
  return totals;
}

/// A plan, or else why there is none.
struct DeviceReport {
  std::string device;
  bool supported = true;
  std::string problem;
  Plan plan;
};

DeviceReport try_device(const Session& session, const Graph& graph) {
  DeviceReport report{to_string(session.device())};
  if (const auto refused = first_unsupported_op(session.device(), graph, session.policy())) {
    const std::string node = refused->name.empty() ? "" : fmt::format(" (node \"{}\")", refused->name);
    report.supported = false;
    report.problem = fmt::format("{}{} is unsupported: {}", to_string(refused->kind), node, refused->reason);
  } else if (!is_available(session.device())) {
    report.problem = "every op is supported, but the device is unavailable here; see `cotan devices`";
  } else {
    report.plan = session.compile(graph).plan();
  }
  return report;
}

void print_model(const Func& model, const Graph& graph) {
  std::vector<Strings> rows;
  for (const InputSpec& input : model.inputs()) {
    rows.push_back({input.name, describe_type(boundary_of(model).carried_by(input.name), input.dtype, input.shape),
                    input.is_optional ? "optional" : ""});
  }
  print("Inputs");
  print_table(std::exchange(rows, {}));

  for (const auto& [name, id] : graph.outputs())
    rows.push_back(
        {name, describe_type(boundary_of(model).carried_by(name), graph.type(id).dtype, graph.type(id).shape)});
  print("Outputs");
  print_table(std::exchange(rows, {}));

  for (const Graph::Param& param : graph.params()) {
    Strings remarks;
    if (!param.note.empty()) remarks.push_back(param.note);
    if (!param.aliases.empty()) remarks.push_back("also matched as " + join(param.aliases, ", "));
    rows.push_back(
        {param.name, to_string(graph.type(param.id)), param.trainable ? "trainable" : "frozen", join(remarks, "; ")});
  }
  print("Parameters");
  print_table(rows);
  const auto [all, trainable, bytes] = total_parameters(graph);
  print(fmt::format("  {} values in {} tensors, {}; {} trainable", format_count(all), rows.size(), format_bytes(bytes),
                    format_count(trainable)));
  print("FLOPs");
  print(fmt::format("  {} in matmuls, convolutions and attention", format_count(count_flops(graph))));
}

Json::Fields model_fields(const Func& model, const Graph& graph) {
  const auto typed = [&](const std::string& name, DType dtype, const Dims& shape) {
    Json::Fields fields = type_fields(boundary_of(model).carried_by(name), dtype, shape);
    fields.emplace(fields.begin(), "name", name);
    return fields;
  };
  const auto fields_of = [&](const std::string& name, ValueId id) {
    return typed(name, graph.type(id).dtype, graph.type(id).shape);
  };
  std::vector<Json> inputs, outputs, parameters;
  for (const InputSpec& input : model.inputs()) {
    Json::Fields fields = typed(input.name, input.dtype, input.shape);
    fields.emplace_back("optional", input.is_optional);
    inputs.push_back(Json::object(fields));
  }
  for (const Graph::Output& output : graph.outputs())
    outputs.push_back(Json::object(fields_of(output.name, output.id)));
  for (const Graph::Param& param : graph.params()) {
    Json::Fields fields = fields_of(param.name, param.id);
    fields.insert(fields.end(), {{"trainable", param.trainable}, {"aliases", param.aliases}, {"note", param.note}});
    parameters.push_back(Json::object(fields));
  }
  const ParameterTotals totals = total_parameters(graph);
  return {{"inputs", inputs},
          {"outputs", outputs},
          {"parameters", parameters},
          {"parameter_count", totals.all},
          {"trainable_count", totals.trainable},
          {"flops", count_flops(graph)}};
}

/// A GGUF file that is no model for cotan still has its metadata and tensors to show.
std::optional<Func> open_model(const InspectFlags& flags, bool is_needed) {
  try {
    return load_model(flags.model, flags.shared.for_model({.map_files = true}));
  } catch (const Error& error) {
    if (is_needed) throw;
    say(fmt::format("It does not open as a model: {}", error.what()));
    return std::nullopt;
  }
}

void inspect(const InspectFlags& flags) {
  std::optional<Session> session;
  if (!flags.shared.device.empty()) session = flags.shared.session();
  if (flags.dot && (flags.shared.json || session)) throw UsageError("--dot cannot be combined with --json or --device");
  Json::Fields fields;
  const bool is_gguf = is_gguf_file(flags.model);
  if (is_gguf && !flags.dot) fields = inspect_gguf(flags.model, flags.shared.json);
  const bool needs_graph = !is_gguf || flags.dot || session || !flags.shared.adapter.empty() || !flags.inputs.empty() ||
                           !flags.shared.shapes.empty();
  const std::optional<Func> model = open_model(flags, needs_graph);
  if (!model) return flags.shared.json ? print(Json::object(fields).text()) : void();
  const Graph graph = sized_graph(read_inputs(flags.inputs, *model), *model, flags.shared.shapes);
  if (flags.dot) {
    for (const std::string& line : split(to_dot(graph), '\n')) print(line);
    return;
  }

  const DeviceReport report = session ? try_device(*session, graph) : DeviceReport();
  if (flags.shared.json) {
    for (const auto& field : model_fields(*model, graph)) {
      if (!is_gguf || field.first != "parameter_count")
        fields.push_back(field);  // the file's counts weights, not bytes
    }
    if (session) {
      fields.insert(fields.end(), {{"device", report.device}, {"supported", report.supported}});
      fields.push_back(report.problem.empty() ? std::pair("plan", plan_json(report.plan))
                                              : std::pair("problem", Json(report.problem)));
    }
    return print(Json::object(fields).text());
  }
  print_model(*model, graph);
  if (!session) return;
  print("Plan on " + report.device);
  if (!report.problem.empty()) return print("  " + report.problem);
  print_plan(report.plan);
}

}  // namespace

Verb inspect_verb() {
  auto flags = std::make_shared<InspectFlags>();
  const Flag dot{"--dot", &flags->dot, "", "Print the graph in Graphviz's language"};
  return {.name = "inspect",
          .summary = "Show a model's inputs, outputs, parameters and FLOPs, and with --device its plan",
          .example = "cotan inspect model.onnx --shape input_ids=1x128 --device cpu",
          .flags = flags->shared.after(
              {model_argument(flags->model), input_flag(flags->inputs), flags->shared.cut_flag(), dot}),
          .run = [flags] { inspect(*flags); }};
}

}  // namespace cotan::cli
