// Repeats a call against the clock.
#include "measure.h"

#include <fmt/core.h>
#include <sys/resource.h>

#include <fstream>

#include "plan_report.h"
#include "terminal.h"

namespace cotan::cli {
namespace {

constexpr double kWarmUpShare = 0.1;
constexpr size_t kFewestCalls = 5;
constexpr size_t kMostCalls = 100'000;  // more would show in the peak memory, and say nothing new
constexpr int kProfileTries = 5;

/// Sorted.
std::vector<double> time_calls(const std::function<void()>& call, double seconds) {
  const double warm = now() + kWarmUpShare * seconds;
  do {
    call();
  } while (now() < warm);
  ProgressBar progress("Timing", 100);
  std::vector<double> times;
  for (double spent = 0; times.size() < kFewestCalls || (spent < seconds && times.size() < kMostCalls);) {
    const double start = now();
    call();
    times.push_back(now() - start);
    spent += times.back();
    progress.update(100 * std::min({spent / seconds, double(times.size()) / kFewestCalls, 1.0}));
  }
  std::sort(times.begin(), times.end());
  return times;
}

/// The fastest of several, which is the least disturbed.
Plan best_profile(const std::function<Plan()>& profile) {
  const auto seconds = [](const Plan& plan) {
    return plan.steps.empty() ? 0 : plan.steps.back().start_seconds + plan.steps.back().seconds;
  };
  Plan best = profile();
  for (int attempt = 1; attempt < kProfileTries; ++attempt) {
    if (Plan next = profile(); seconds(next) < seconds(best)) best = std::move(next);
  }
  return best;
}

}  // namespace

size_t peak_memory() {
  // Linux's getrusage also counts what the parent had when it forked.
  std::ifstream status("/proc/self/status");
  size_t kibibytes = 0;
  for (std::string word; status >> word;) {
    if (word == "VmHWM:" && status >> kibibytes) return kibibytes * 1024;
  }
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return usage.ru_maxrss;  // in bytes, on macOS
}

std::vector<Flag> MeasureFlags::after(std::vector<Flag> flags) {
  flags.push_back(
      {.name = "--seconds", .target = &seconds, .value = "X", .help = "How long to time it for", .minimum = 0.001});
  flags.push_back(
      {"--profile", &profile, "FILE.json", "Write a Chrome trace, and show the kernels against their bounds"});
  return shared.after(std::move(flags));
}

void MeasureFlags::check() const {
  if (!profile.empty() && !profile.ends_with(".json")) throw UsageError("--profile must end in .json");
  check_trace(profile);
  shared.session();
}

void measure(const Workload& workload, const MeasureFlags& flags) {
  std::vector<double> times = time_calls(workload.call, flags.seconds);
  for (double& time : times) time /= static_cast<double>(workload.repeats);
  const size_t runs = times.size() * workload.repeats;
  const double median = times[times.size() / 2];
  const size_t peak = peak_memory();
  const double flops = workload.count_flops ? workload.count_flops() : 0;
  const double token_rate = static_cast<double>(workload.tokens.value_or(0)) / median;
  const Session session = flags.shared.session();
  const bool profiles = !flags.profile.empty();
  const Plan profile = profiles ? best_profile(workload.profile) : Plan();
  if (profiles) write_trace(profile, flags.profile);
  const Peaks peaks = profiles ? measure_peaks(session, profile) : Peaks();

  const std::string device = to_string(session.device());
  if (flags.shared.json) {
    return print(Json::object({{"device", device},
                               {"precision", to_string(session.policy())},
                               {"threads", session.threads()},
                               {"compile_ms", workload.first_result_seconds * 1e3},
                               {"median_ms", median * 1e3},
                               {"min_ms", times[0] * 1e3},
                               {"runs", runs},
                               {"peak_bytes", peak},
                               {"idle_bytes", flags.idle_bytes},
                               {"flops", workload.count_flops ? Json(flops) : Json()},
                               {"tokens_per_second", workload.tokens ? Json(token_rate) : Json()},
                               {"peaks", profiles ? peaks_json(peaks) : Json()},
                               {"profile", profiles ? profile_json(profile, peaks) : Json()}})
                     .text());
  }
  std::string rate = workload.tokens ? fmt::format("{:.1f} tokens/s", token_rate) : "";
  if (flops > 0) rate = fmt::format("{:.1f} GFLOP/s", flops / median / 1e9);
  print_table({{"device", device, fmt::format("{}, {} threads", to_string(session.policy()), session.threads())},
               {"first result", format_seconds(workload.first_result_seconds)},
               {"median", format_seconds(median), rate},
               {"fastest", format_seconds(times[0]), fmt::format("of {} runs", runs)},
               {"peak memory", format_bytes(peak)}},
              "");
  if (!profiles) return;
  print_profile(profile, peaks);
  print_peaks(peaks);
}

}  // namespace cotan::cli
