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
          {"results", type_names(step.results)}};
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

void print_profile(const Plan& profile) {
  struct Total {
    double seconds = 0;
    int steps = 0;
  };
  std::map<std::string, Total> by_kernel;
  double seconds = 0;
  for (const Plan::Step& step : profile.steps) {
    by_kernel[step.kernel].seconds += step.seconds;
    by_kernel[step.kernel].steps += 1;
    seconds += step.seconds;
  }
  std::multimap<double, Strings, std::greater<>> ranked;
  for (const auto& [kernel, total] : by_kernel) {
    const std::string share = fmt::format("{:4.1f}%", seconds > 0 ? 100 * total.seconds / seconds : 0);
    ranked.emplace(total.seconds, Strings{share, format_seconds(total.seconds), std::to_string(total.steps), kernel});
  }
  std::vector<Strings> rows = {{"share", "time", "steps", "kernel"}};
  for (const auto& [time, row] : ranked) {
    if (rows.size() <= kShownKernels) rows.push_back(row);
  }
  print_table(rows);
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
