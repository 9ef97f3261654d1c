// cotan check: holds each available device against Reference.
#include <fmt/core.h>

#include <cmath>

#include "divergence.h"
#include "inputs.h"
#include "json.h"
#include "shared_flags.h"
#include "terminal.h"

namespace cotan::cli {
namespace {

constexpr double kSlowFlops = 1e9;        // a few seconds of reference
constexpr double kSensitivityMargin = 2;  // the device crosses fewer kinks than the nudge does, but other ones too

struct CheckFlags {
  std::string model;
  Strings inputs;
  bool grad = false;
  double tolerance = 0;
  SharedFlags shared;
};

struct Verdict {
  std::string device;
  std::string status;  ///< "ok", "diverges", "unsupported" or "failed".
  std::string detail;
  Json::Fields fields;
};

double default_tolerance(const Graph& graph, PrecisionPolicy policy) {
  if (policy == PrecisionPolicy::F64) return 1e-9;
  const auto is_narrow = [](const Node& node) {
    if (node.kind == OpKind::QuantizedMatMul) return true;  // a device may round its activations to 8 bits
    return is_float(node.results[0].dtype) && size_of(node.results[0].dtype) == 2;
  };
  const bool is_exact =
      policy == PrecisionPolicy::AlwaysF32 && std::none_of(graph.nodes().begin(), graph.nodes().end(), is_narrow);
  return is_exact ? 1e-3 : 5e-2;
}

/// A value near halfway between two codes may get either, which moves all that follows by a whole step.
bool rounds_to_codes(const Graph& graph) {
  return std::ranges::any_of(graph.nodes(), [](const Node& node) {
    return node.kind == OpKind::Quantize || node.kind == OpKind::DynamicQuantize;
  });
}

std::vector<Session> sessions_to_check(const SharedFlags& shared) {
  if (shared.device != "auto") return shared.sessions();
  const Session settings = shared.session();
  std::vector<Session> sessions;
  for (const DeviceStatus& status : devices()) {
    if (!status.available || status.device == Device::Reference || status.device == Device::Auto) continue;
    sessions.push_back(Session(status.device).with_policy(settings.policy()).with_threads(settings.threads()));
  }
  return sessions;
}

/// Differentiates by every float input and trainable parameter. The cotangent is random, since ones can hide a fault:
/// the gradient of a softmax's sum is zero.
Graph with_gradients(const Func& model, const Graph& forward, Feeds& feeds) {
  Names wrt;
  for (const Graph::Input& input : forward.inputs()) {
    if (is_float(forward.type(input.id).dtype)) wrt.emplace_back(input.name);
  }
  for (const Graph::Param& param : forward.params()) {
    if (param.trainable && is_float(forward.type(param.id).dtype)) wrt.emplace_back(param.name);
  }
  if (wrt.empty())
    throw Error(ErrorKind::InvalidArgument, "--grad: the model has no float input or trainable parameter");
  Graph graph = model.value_and_grad(wrt).graph(feeds);  // a loop may need another form than it has in `forward`
  const Graph::Input& cotangent = graph.inputs().back();
  const auto& [shape, dtype] = graph.type(cotangent.id);
  feeds.push_back({cotangent.name, Tensor::normal(shape, /*seed=*/feeds.size(), 1, dtype)});
  return graph;
}

/// A graph with its inputs, and what `Reference` makes of them.
struct Trial {
  Graph graph;
  Feeds feeds;
  std::vector<Tensor> expected;
};

Trial run_trial(const Graph& graph, const Feeds& feeds, const Session& reference, bool is_made_up) {
  const double flops = count_flops(graph);
  if (flops > kSlowFlops) say(fmt::format("Running {} FLOPs on reference, which is slow.", format_count(flops)));
  Trial trial{graph, feeds, reference.compile(graph).run(feeds)};
  for (size_t i = 0; i < trial.expected.size(); ++i) {
    const std::vector<double> values = trial.expected[i].to_vector<double>();
    if (values.empty() && is_made_up)
      say(fmt::format("\"{}\" is empty for made-up inputs, so it shows nothing; give real data with --input.",
                      graph.outputs()[i].name));
    if (values.empty() || !std::all_of(values.begin(), values.end(), [](double x) { return std::isnan(x); })) continue;
    throw std::runtime_error(fmt::format("\"{}\" is all NaN on reference, so there is nothing to compare{}",
                                         graph.outputs()[i].name, is_made_up ? "; give real data with --input" : ""));
  }
  return trial;
}

/// The output with the largest error among those past their limits, or else among all.
size_t worst_output(const std::vector<double>& errors, const std::vector<double>& limits) {
  const auto rank = [&](size_t i) { return std::pair(errors[i] > limits[i], errors[i]); };
  size_t worst = 0;
  for (size_t i = 1; i < errors.size(); ++i) worst = rank(i) > rank(worst) ? i : worst;
  return worst;
}

Verdict judge(const Graph& graph, Comparison comparison, const std::vector<Tensor>& expected, bool allows_for_kinks) {
  const std::string device = to_string(comparison.device.device());
  const std::vector<double> errors = errors_of(comparison.device.compile(graph).run(comparison.feeds), expected);
  std::vector<double> limits;
  for (const Tensor& output : expected) limits.push_back(is_float(output.dtype()) ? comparison.tolerance : 0);
  size_t worst = worst_output(errors, limits);
  std::string remark;
  if (allows_for_kinks && errors[worst] > limits[worst] && std::isfinite(errors[worst])) {
    say("Measuring how much of the difference is owed to rounding.");
    const std::vector<double> moves = sensitivities(graph, comparison, expected);
    for (size_t i = 0; i < limits.size(); ++i) limits[i] = std::max(limits[i], kSensitivityMargin * moves[i]);
    worst = worst_output(errors, limits);
    remark = ", which rounding explains";
  }
  const double error = errors[worst];
  const Graph::Output& output = graph.outputs()[worst];
  const std::string detail = fmt::format("largest error {:.1e}, in \"{}\"", error, output.name);
  if (error <= limits[worst]) return {device, "ok", detail + remark, {{"error", error}, {"output", output.name}}};

  comparison.tolerance = std::max(comparison.tolerance, limits[worst]);
  const size_t index = first_diverging_node(graph, output.id, comparison);
  const Node& node = graph.nodes()[index];
  const std::string name =
      node.name.empty() ? fmt::format("node {}", index) : fmt::format("node \"{}\"", node.name.text());
  return {device,
          "diverges",
          fmt::format("first at {} ({}); {}", to_string(node.kind), name, detail),
          {{"error", error}, {"output", output.name}, {"node", node.name.text()}, {"op", to_string(node.kind)}}};
}

void report(const std::vector<Verdict>& verdicts, double tolerance, bool as_json) {
  std::vector<Strings> rows;
  std::vector<Json> entries;
  for (auto [device, status, detail, fields] : verdicts) {
    rows.push_back({device, status, detail});
    fields.insert(fields.begin(), {{"device", device}, {"status", status}, {"detail", detail}});
    entries.push_back(Json::object(fields));
  }
  if (as_json) return print(Json::object({{"tolerance", tolerance}, {"devices", entries}}).text());
  print_table(rows, "");
}

void check(const CheckFlags& flags) {
  const std::vector<Session> sessions = sessions_to_check(flags.shared);
  const PrecisionPolicy policy = parse_policy(flags.shared.precision);
  const Session reference =
      Session(Device::Reference).with_policy(policy == PrecisionPolicy::F64 ? policy : PrecisionPolicy::AlwaysF32);
  const Func model = load_model(flags.model, flags.shared.for_model());
  const Feeds given = read_inputs(flags.inputs, model);
  Feeds feeds = complete_inputs(given, model, flags.shared.shapes);
  const bool is_made_up = feeds.size() > given.size();
  // Differentiating rewrites the forward pass too, so the model as written is always checked on its own.
  const Trial forward = run_trial(model.graph(feeds), feeds, reference, is_made_up);
  std::optional<Trial> backward;
  if (flags.grad) {
    const Graph graph = with_gradients(model, forward.graph, feeds);
    backward = run_trial(graph, feeds, reference, is_made_up);
  }
  const double tolerance = flags.tolerance > 0 ? flags.tolerance : default_tolerance(forward.graph, policy);

  std::vector<Verdict> verdicts;
  Strings failures;
  for (const Session& session : sessions) {
    try {
      Verdict verdict = judge(forward.graph, {session, reference, forward.feeds, tolerance}, forward.expected,
                              flags.tolerance == 0 && rounds_to_codes(forward.graph));
      if (backward && verdict.status == "ok") {
        verdict = judge(backward->graph, {session, reference, backward->feeds, tolerance}, backward->expected,
                        flags.tolerance == 0);
      }
      verdicts.push_back(verdict);
    } catch (const Error& error) {
      verdicts.push_back({to_string(session.device()),
                          error.kind() == ErrorKind::Unsupported ? "unsupported" : "failed", error.what()});
    }
    // A device that declines a model is only at fault if the user asked for it.
    const Verdict& verdict = verdicts.back();
    if (verdict.status == "ok" || (verdict.status == "unsupported" && flags.shared.device == "auto")) continue;
    failures.push_back(fmt::format("{} {}: {}", verdict.device, verdict.status, verdict.detail));
  }
  report(verdicts, tolerance, flags.shared.json);
  if (!failures.empty()) throw std::runtime_error(join(failures, "; "));
}

}  // namespace

Verb check_verb() {
  auto flags = std::make_shared<CheckFlags>();
  const Flag grad{"--grad", &flags->grad, "", "Check the gradients of all float inputs and trainable parameters too"};
  const Flag tolerance{"--tolerance", &flags->tolerance, "X",
                       "The error allowed, as a share of each output's scale (default 0.001 in f32)"};
  return {.name = "check",
          .summary = "Compare each available device with reference, and name the first node that diverges",
          .example = "cotan check model.onnx --grad --shape input_ids=2x16",
          .flags = flags->shared.after(
              {model_argument(flags->model), input_flag(flags->inputs), flags->shared.cut_flag(), grad, tolerance}),
          .run = [flags] { check(*flags); }};
}

}  // namespace cotan::cli
