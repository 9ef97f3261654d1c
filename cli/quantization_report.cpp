// Sums up the layers that were quantized and left, and the outputs' errors.
#include "quantization_report.h"

#include <fmt/core.h>

#include <cmath>
#include <map>

#include "terminal.h"

namespace cotan::cli {
namespace {

constexpr double kLargeError = 0.5;  // good files stay under half of this
constexpr size_t kShownOutputs = 8;  // a language model also gives its cache

struct Tally {
  std::string first;
  int64_t nodes = 0, weights = 0;
};

std::string method_of(const QuantizationReport& report, const std::string& quantization) {
  if (quantization != "int8") return "weights";
  return report.calibrated_rows > 0 ? "static" : "dynamic";
}

void print_layers(const QuantizationReport& report, bool are_quantized) {
  std::map<std::pair<std::string, std::string>, Tally> tallies;
  for (const auto& [node, op, shape, format, reason] : report.layers) {
    if (format.empty() == are_quantized) continue;
    Tally& tally = tallies.try_emplace({op, are_quantized ? format : reason}, Tally{node}).first->second;
    ++tally.nodes;
    tally.weights += shape.element_count();
  }
  std::vector<Strings> rows;
  for (const auto& [kind, tally] : tallies) {
    const std::string example = fmt::format(" ({}\"{}\")", tally.nodes > 1 ? "first: " : "", tally.first);
    rows.push_back({fmt::format("{} {}", tally.nodes, kind.first), format_count(tally.weights) + " weights",
                    kind.second + (are_quantized ? "" : example)});
  }
  if (!rows.empty()) print(are_quantized ? "Quantized" : "Left as floats");
  print_table(rows);
}

void print_errors(const QuantizationReport& report, const std::string& source) {
  if (report.outputs.empty()) {
    if (report.measured_rows > 0) say(fmt::format("The error is not measured: no output is finite on the {}.", source));
    return;
  }
  std::vector<Strings> rows;
  double worst = 0;
  for (const auto& [name, relative_error, largest_difference, cosine] : report.outputs) {
    if (std::isnan(relative_error) || relative_error > worst) worst = relative_error;
    if (rows.size() == kShownOutputs) continue;
    rows.push_back({name, fmt::format("{:.3g}% off", 100 * relative_error),
                    fmt::format("largest difference {:.3g}", largest_difference),
                    fmt::format("cosine {:.6f}", cosine)});
  }
  print(fmt::format("Against the float model, on {} row{} of {}", report.measured_rows,
                    report.measured_rows == 1 ? "" : "s", source));
  print_table(rows);
  if (report.outputs.size() > rows.size())
    print(fmt::format("  and {} more; the worst of all is {:.3g}% off", report.outputs.size() - rows.size(),
                      100 * worst));
  if (!(worst < kLargeError))
    say("An output is far from the float model's: try the file on your task before you use it.");
}

}  // namespace

void print_quantization(const QuantizationReport& report, const std::string& quantization, const std::string& source) {
  print_layers(report, true);
  print_layers(report, false);
  const std::string method = method_of(report, quantization);
  if (method == "static") print(fmt::format("Activations: static, calibrated on {} rows", report.calibrated_rows));
  const auto is_in_groups = [](const QuantizationReport::Layer& layer) { return layer.format == "q8_0"; };
  if (method == "static" && std::ranges::any_of(report.layers, is_in_groups))
    print("  The output is too sensitive for that in the q8_0 layers, which round each 32 by their own range");
  if (method == "dynamic") print("Activations: dynamic, quantized by their range in each call");
  print_errors(report, source);
  const auto is_convolution = [](const QuantizationReport::Layer& layer) { return layer.op == "Conv"; };
  if (method == "dynamic" && std::ranges::any_of(report.layers, is_convolution))
    say("Convolutions run faster when their activations are calibrated: give --data.");
}

Json::Fields quantization_fields(const QuantizationReport& report, const std::string& quantization,
                                 const std::string& source) {
  std::vector<Json> layers, outputs;
  for (const auto& [node, op, shape, format, reason] : report.layers) {
    layers.push_back(Json::object({{"node", node},
                                   {"op", op},
                                   {"shape", shape.to_vector()},
                                   {"format", format.empty() ? Json() : Json(format)},
                                   {"reason", reason}}));
  }
  for (const auto& [name, relative_error, largest_difference, cosine] : report.outputs) {
    outputs.push_back(Json::object({{"name", name},
                                    {"relative_error", relative_error},
                                    {"largest_difference", largest_difference},
                                    {"cosine", cosine}}));
  }
  return {{"bytes_before", report.bytes_before},
          {"quantization", quantization},
          {"method", method_of(report, quantization)},
          {"calibrated_rows", report.calibrated_rows},
          {"layers", layers},
          {"measured_on", outputs.empty() ? Json() : Json(source)},
          {"measured_rows", report.measured_rows},
          {"outputs", outputs}};
}

}  // namespace cotan::cli
