// Measures what a device can do, and holds a profile's steps against that.
#include "cotan/bounds.h"

#include <cmath>
#include <map>
#include <numeric>
#include <set>

#include "cotan/ops.h"
#include "ops/integer.h"

namespace cotan {
namespace {

constexpr int kMostTries = 20;
constexpr double kSecondsForTries = 0.04;
constexpr double kLongestProbe = 0.025;  // seconds: one that takes so long is large enough for its device
constexpr int64_t kSmallestSide = 64, kLargestSide = 4096;
constexpr size_t kFewestBytes = 64 << 10,
                 kMostBytes = 256 << 20;  // from within any second-level cache, to past the last
constexpr int64_t kRowLength = 1024;

/// The types that a step's products may be computed in: those of its factors, which are its first operands.
std::set<DType> arithmetic_of(const Plan::Step& step) {
  std::set<DType> types;
  for (const TensorType& factor : std::span(step.operands).first(std::min<size_t>(step.operands.size(), 2))) {
    if (is_float(factor.dtype)) types.insert(factor.dtype);
    if (factor.dtype == DType::I8 || factor.dtype == DType::U8) types.insert(DType::I8);
  }
  return types;
}

/// For each step, the bytes that lie outside the run: weights and inputs. A plan does not name its tensors, so these
/// are the operands of a size and type that no earlier step has written.
std::vector<double> outside_bytes(const Plan& plan) {
  std::set<std::pair<DType, int64_t>> written;
  std::vector<double> all;
  for (const Plan::Step& step : plan.steps) {
    double outside = 0, total = 0;
    for (const TensorType& type : step.operands) {
      total += static_cast<double>(type.byte_count());
      if (!written.contains({type.dtype, type.shape.element_count()}))
        outside += static_cast<double>(type.byte_count());
    }
    for (const TensorType& type : step.results) {
      total += static_cast<double>(type.byte_count());
      written.insert({type.dtype, type.shape.element_count()});
    }
    all.push_back(total > 0 ? static_cast<double>(step.bytes) * outside / total : 0);
  }
  return all;
}

double total_of(const std::vector<double>& parts) { return std::accumulate(parts.begin(), parts.end(), 0.0); }

/// A graph that is timed for its device's sake. Its result goes to a parameter, so that no run allocates.
class Probe {
 public:
  explicit Probe(const Session& session) : session_(session) {}

  Value input(const Shape& shape, DType dtype = DType::F32) {
    const std::string name = fmt::format("x{}", feeds_.size());
    feeds_.push_back({name, Tensor::full(shape, 1, dtype).to(session_.device())});
    return graph_.input(name, shape, dtype);
  }
  Value weights(const Shape& shape, DType dtype) { return graph_.param("w", Tensor::full(shape, 1, dtype)); }

  /// The best of a few runs.
  double seconds_for(const Value& result) {
    graph_.update(graph_.param("y", Tensor::zeros(result.shape(), result.dtype())), result);
    const CompiledGraph compiled = session_.compile(graph_);
    compiled.run(feeds_);
    double best = HUGE_VAL, spent = 0;
    for (int attempt = 0; attempt < kMostTries && spent < kSecondsForTries; ++attempt) {
      double seconds = 0;
      for (const Plan::Step& step : compiled.profile(feeds_).steps) seconds += step.seconds;
      best = std::min(best, seconds);
      spent += seconds;
    }
    return best;
  }

 private:
  Session session_;
  Graph graph_;
  Feeds feeds_;
};

double time_launch(const Session& session) {
  Probe probe(session);
  return probe.seconds_for(neg(probe.input({1})));
}

double time_product(const Session& session, int64_t side, DType dtype) {
  Probe probe(session);
  const bool is_integer = dtype == DType::I8;
  const Value x = probe.input({side, side}, is_integer ? DType::U8 : dtype), w = probe.weights({side, side}, dtype);
  return probe.seconds_for(is_integer ? integer_matmul({x}, {w}) : matmul(x, w));
}

/// The quicker of copying and only reading, which is what a CPU does best.
double time_traffic(const Session& session, size_t bytes) {
  const Shape half{static_cast<int64_t>(bytes / 2 / sizeof(float)) / kRowLength, kRowLength};
  const double copying = [&] {
    Probe probe(session);
    return probe.seconds_for(neg(probe.input(half)));
  }();
  Probe probe(session);
  const Value a = probe.input(half), b = probe.input(half);
  return std::min(copying, probe.seconds_for(sum(a + b, {1})));
}

/// Where the launch is nearly all of a probe's time, what remains is mostly noise, and is not let fall to nothing.
double after_launch(double seconds, double launch) {
  constexpr double kLeastShare = 0.125, kShortest = 1e-9;
  return std::max({seconds - launch, kLeastShare * seconds, kShortest});
}

double product_flops(int64_t side) { return 2 * std::pow(static_cast<double>(side), 3); }

/// Each product is the largest that the rate of the one before lets it afford.
double measure_product(const Session& session, DType dtype, double launch) {
  double best = 0;
  for (int64_t side = kSmallestSide, timed = 0; side > timed;) {
    timed = side;
    const double seconds = time_product(session, side, dtype);
    best = std::max(best, product_flops(side) / after_launch(seconds, launch));
    while (side < kLargestSide && seconds * product_flops(2 * side) / product_flops(timed) < kLongestProbe) side *= 2;
  }
  return best;
}

std::vector<Peaks::Bandwidth> measure_bandwidths(const Session& session, double most_needed, double launch) {
  std::vector<Peaks::Bandwidth> all;
  for (size_t bytes = kFewestBytes; bytes <= kMostBytes; bytes *= 4) {
    const double seconds = time_traffic(session, bytes);
    all.push_back({bytes, static_cast<double>(bytes) / after_launch(seconds, launch)});
    if (static_cast<double>(bytes) >= most_needed || seconds > kLongestProbe) break;
  }
  return all;
}

/// Where so many bytes are in use. Between two measured sizes it goes by their logarithms.
double seconds_per_byte(const Peaks& peaks, double bytes) {
  const auto& sizes = peaks.bandwidths;
  const auto above =
      std::ranges::find_if(sizes, [&](const auto& size) { return static_cast<double>(size.bytes) > bytes; });
  if (above == sizes.begin()) return 1 / above->bytes_per_second;
  const auto below = above - 1;
  if (above == sizes.end()) return 1 / below->bytes_per_second;
  const auto start = static_cast<double>(below->bytes), end = static_cast<double>(above->bytes);
  return std::lerp(1 / below->bytes_per_second, 1 / above->bytes_per_second,
                   std::log(bytes / start) / std::log(end / start));
}

/// At the rate of the step's quickest type, or of the device's if the step shows none.
double arithmetic_seconds(const Plan::Step& step, const Peaks& peaks) {
  if (step.flops == 0) return 0;
  const std::set<DType> types = arithmetic_of(step);
  double rate = 0;
  for (const auto& [dtype, flops_per_second] : peaks.products)
    if (types.empty() || types.contains(dtype)) rate = std::max(rate, flops_per_second);
  require(rate > 0, "the peaks have no rate for the products of step \"{}\"; measure them for this plan", step.kernel);
  return step.flops / rate;
}

StepBound bound_of(double launch, double arithmetic, double memory) {
  const double work = std::max(arithmetic, memory);
  if (work <= launch) return {launch + work, Bottleneck::Launch};
  return {launch + work, arithmetic > memory ? Bottleneck::Arithmetic : Bottleneck::Memory};
}

std::vector<Cliff> find_cliffs(const Plan& profile, const std::vector<StepBound>& bounds) {
  std::map<std::string, Cliff> alike;
  for (size_t index = 0; index < bounds.size(); ++index) {
    const Plan::Step& step = profile.steps[index];
    if (step.seconds == 0) continue;
    std::string likeness = fmt::format("{} {}", step.kernel, step.flops);
    for (const Types* types : {&step.operands, &step.results})
      for (const TensorType& type : *types) likeness += to_string(type);
    Cliff& cliff = alike[likeness];
    cliff.steps.push_back(index);
    cliff.seconds += step.seconds;
    cliff.bound_seconds += bounds[index].seconds;
  }
  std::vector<Cliff> cliffs;
  for (auto& [key, cliff] : alike)
    if (cliff.seconds > cliff.bound_seconds) cliffs.push_back(std::move(cliff));
  std::ranges::stable_sort(cliffs, std::greater(),
                           [](const Cliff& cliff) { return cliff.seconds - cliff.bound_seconds; });
  return cliffs;
}

}  // namespace

std::string to_string(Bottleneck bottleneck) {
  constexpr const char* kNames[] = {"launch", "arithmetic", "memory"};
  return kNames[static_cast<int>(bottleneck)];
}

Peaks measure_peaks(const Session& session, const Plan& plan) {
  // A plan's types are those that its policy has left.
  const Session plain =
      Session(session.device())
          .with_threads(session.threads())
          .with_compute_units(session.compute_units())
          .with_policy(session.policy() == PrecisionPolicy::Tf32 ? session.policy() : PrecisionPolicy::AlwaysF32);
  std::set<DType> types;
  double most_bytes = total_of(outside_bytes(plan));
  bool has_products = false;
  for (const Plan::Step& step : plan.steps) {
    most_bytes = std::max(most_bytes, static_cast<double>(step.bytes));
    if (step.flops > 0) types.merge(arithmetic_of(step));
    has_products |= step.flops > 0;
  }
  if (has_products && types.empty()) types.insert(DType::F32);

  Peaks peaks{.launch_seconds = time_launch(plain)};
  for (const DType dtype : types)
    peaks.products.push_back({dtype, measure_product(plain, dtype, peaks.launch_seconds)});
  peaks.bandwidths = measure_bandwidths(plain, most_bytes, peaks.launch_seconds);
  return peaks;
}

Bounds find_bounds(const Plan& profile, const Peaks& peaks) {
  const auto is_measured = [](const Peaks::Bandwidth& size) { return size.bytes > 0 && size.bytes_per_second > 0; };
  require(!peaks.bandwidths.empty() && std::ranges::all_of(peaks.bandwidths, is_measured) &&
              std::ranges::is_sorted(peaks.bandwidths, {}, &Peaks::Bandwidth::bytes),
          "the peaks need positive bandwidths, by ascending size");
  // What a run has just made may be in a cache that holds the step. Weights are only in one that holds them all.
  const std::vector<double> outside = outside_bytes(profile);
  const double all_outside = total_of(outside);
  Bounds bounds;
  for (size_t index = 0; index < profile.steps.size(); ++index) {
    const Plan::Step& step = profile.steps[index];
    const auto bytes = static_cast<double>(step.bytes);
    const double memory = (bytes - outside[index]) * seconds_per_byte(peaks, bytes) +
                          outside[index] * seconds_per_byte(peaks, std::max(bytes, all_outside));
    bounds.steps.push_back(bound_of(peaks.launch_seconds, arithmetic_seconds(step, peaks), memory));
    bounds.seconds += step.seconds;
    if (step.seconds > 0) bounds.bound_seconds += bounds.steps.back().seconds;
  }
  bounds.cliffs = find_cliffs(profile, bounds.steps);
  return bounds;
}

}  // namespace cotan
