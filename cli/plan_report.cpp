// Prints plans and profiles.
#include "plan_report.h"

#include <fmt/core.h>

#include <cerrno>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>

#include "terminal.h"

namespace cotan::cli {
namespace {

constexpr size_t kShownNodes = 3;
constexpr size_t kShownKernels = 15;
constexpr size_t kShownCliffs = 10;

Strings type_names(const std::vector<TensorType>& types) {
  Strings names;
  for (const TensorType& type : types) names.push_back(to_string(type));
  return names;
}

std::string first_few(Strings names) {
  if (names.size() > kShownNodes + 1) {
    names[kShownNodes] = fmt::format("and {} more", names.size() - kShownNodes);
    names.resize(kShownNodes + 1);
  }
  return join(names, ", ");
}

Json::Fields step_fields(const Plan::Step& step) {
  return {{"kernel", step.kernel},
          {"nodes", step.nodes},
          {"operands", type_names(step.operands)},
          {"results", type_names(step.results)},
          {"flops", step.flops},
          {"bytes", step.bytes}};
}

std::string format_share(double part, double whole) {
  return fmt::format("{:4.1f}%", whole > 0 ? 100 * part / whole : 0);
}

void print_kernels(const Plan& profile, const Bounds& bounds) {
  struct Total {
    double seconds = 0, bound_seconds = 0;
    int steps = 0;
  };
  std::map<std::string, Total> by_kernel;
  for (size_t index = 0; const Plan::Step& step : profile.steps) {
    Total& total = by_kernel[step.kernel];
    total.seconds += step.seconds;
    total.bound_seconds += bounds.steps[index++].seconds;
    total.steps += 1;
  }
  std::multimap<double, Strings, std::greater<>> ranked;
  for (const auto& [kernel, total] : by_kernel) {
    ranked.emplace(total.seconds, Strings{format_share(total.seconds, bounds.seconds), format_seconds(total.seconds),
                                          format_seconds(total.bound_seconds), std::to_string(total.steps), kernel});
  }
  std::vector<Strings> rows = {{"share", "time", "bound", "steps", "kernel"}};
  for (const auto& [time, row] : ranked) {
    if (rows.size() <= kShownKernels) rows.push_back(row);
  }
  print_table(rows);
}

void print_cliffs(const Plan& profile, const Bounds& bounds) {
  print(fmt::format("the steps take {}, and their bounds add up to {}{}", format_seconds(bounds.seconds),
                    format_seconds(bounds.bound_seconds), bounds.cliffs.empty() ? "" : "; these lose most"));
  if (bounds.cliffs.empty()) return;
  std::vector<Strings> rows = {{"lost", "time", "bound", "by", "steps", "kernel"}};
  for (const Cliff& cliff : std::span(bounds.cliffs).first(std::min(bounds.cliffs.size(), kShownCliffs))) {
    const Plan::Step& step = profile.steps[cliff.steps[0]];
    rows.push_back({format_share(cliff.seconds - cliff.bound_seconds, bounds.seconds), format_seconds(cliff.seconds),
                    format_seconds(cliff.bound_seconds), to_string(bounds.steps[cliff.steps[0]].bottleneck),
                    std::to_string(cliff.steps.size()),
                    fmt::format("{} ({}) -> {}  {}", step.kernel, first_few(type_names(step.operands)),
                                first_few(type_names(step.results)), step.nodes.empty() ? "" : step.nodes[0])});
  }
  print_table(rows);
}

}  // namespace

void print_plan(const Plan& plan) {
  std::vector<Strings> rows;
  for (const Plan::Step& step : plan.steps) {
    rows.push_back({step.kernel, first_few(type_names(step.results)), first_few(step.nodes)});
  }
  print_table(rows);
  print(fmt::format("  {} steps, {} of working memory, {} computed once from the parameters", plan.steps.size(),
                    format_bytes(plan.arena_bytes), format_bytes(plan.hoisted_bytes)));
}

Json plan_json(const Plan& plan) {
  std::vector<Json> steps;
  for (const Plan::Step& step : plan.steps) steps.push_back(Json::object(step_fields(step)));
  return Json::object({{"steps", steps}, {"arena_bytes", plan.arena_bytes}, {"hoisted_bytes", plan.hoisted_bytes}});
}

void print_profile(const Plan& profile, const Peaks& peaks) {
  const Bounds bounds = find_bounds(profile, peaks);
  print_kernels(profile, bounds);
  print_cliffs(profile, bounds);
}

Json profile_json(const Plan& profile, const Peaks& peaks) {
  const Bounds bounds = find_bounds(profile, peaks);
  std::vector<Json> steps, cliffs;
  for (size_t index = 0; const Plan::Step& step : profile.steps) {
    const auto [bound_seconds, bottleneck] = bounds.steps[index++];
    Json::Fields fields = step_fields(step);
    fields.insert(
        fields.end(),
        {{"ms", step.seconds * 1e3}, {"bound_ms", bound_seconds * 1e3}, {"bottleneck", to_string(bottleneck)}});
    steps.push_back(Json::object(fields));
  }
  for (const Cliff& cliff : bounds.cliffs) {
    cliffs.push_back(Json::object({{"kernel", profile.steps[cliff.steps[0]].kernel},
                                   {"steps", cliff.steps},
                                   {"ms", cliff.seconds * 1e3},
                                   {"bound_ms", cliff.bound_seconds * 1e3}}));
  }
  return Json::object(
      {{"ms", bounds.seconds * 1e3}, {"bound_ms", bounds.bound_seconds * 1e3}, {"cliffs", cliffs}, {"steps", steps}});
}

void print_peaks(const Peaks& peaks) {
  Strings products, bandwidths;
  for (const auto& [dtype, rate] : peaks.products)
    products.push_back(fmt::format("{:.1f} GFLOP/s in {}", rate / 1e9, to_string(dtype)));
  for (const auto& [bytes, rate] : peaks.bandwidths)
    bandwidths.push_back(fmt::format("{:.1f} over {}", rate / 1e9, format_bytes(static_cast<double>(bytes))));
  std::vector<Strings> rows = {{"launch", format_seconds(peaks.launch_seconds)}, {"GB/s", join(bandwidths, ", ")}};
  if (!products.empty()) rows.push_back({"products", join(products, ", ")});
  print("the device at its best");
  print_table(rows);
}

Json peaks_json(const Peaks& peaks) {
  std::vector<Json> products, bandwidths;
  for (const auto& [dtype, rate] : peaks.products)
    products.push_back(Json::object({{"dtype", to_string(dtype)}, {"flops_per_second", rate}}));
  for (const auto& [bytes, rate] : peaks.bandwidths)
    bandwidths.push_back(Json::object({{"bytes", bytes}, {"bytes_per_second", rate}}));
  return Json::object({{"launch_ms", peaks.launch_seconds * 1e3}, {"products", products}, {"bandwidths", bandwidths}});
}

void check_trace(const std::string& path) {
  constexpr std::string_view kTraceStart = "{\"traceEvents\": [";
  std::error_code ignored;
  if (!std::filesystem::is_regular_file(path, ignored) || std::filesystem::is_empty(path)) return;
  std::string start(kTraceStart.size(), '\0');
  std::ifstream(path).read(start.data(), std::ssize(start));
  require_usage(
      start == kTraceStart,
      fmt::format("--profile would overwrite {}, which is not a trace of cotan's; choose another name", path));
}

void write_trace(const Plan& profile, const std::string& path) {
  std::vector<Json> events;
  for (const Plan::Step& step : profile.steps) {
    events.push_back(Json::object({{"name", step.kernel},
                                   {"ph", "X"},
                                   {"pid", 0},
                                   {"tid", 0},
                                   {"ts", step.start_seconds * 1e6},
                                   {"dur", step.seconds * 1e6},
                                   {"args", Json::object(step_fields(step))}}));
  }
  const Json trace = Json::object({{"traceEvents", events}, {"displayTimeUnit", "ms"}});
  FILE* file = std::fopen(path.c_str(), "w");
  const bool is_written = file && std::fputs(trace.text().c_str(), file) >= 0;
  if (!file || std::fclose(file) != 0 || !is_written) {
    throw Error(ErrorKind::BadFile, fmt::format("{}: cannot write: {}", path, std::strerror(errno)));
  }
}

}  // namespace cotan::cli
