// The rotary scalings, and the cosines and sines that they give.
#include "models/rotary_design.h"

#include <cmath>
#include <numbers>

#include "cotan/ops.h"

namespace cotan::models {
namespace {

using Scaling = RotaryDesign::Scaling;

double plain_speed(const RotaryDesign& rotary, int64_t pair) {
  return std::pow(rotary.base, -2.0 * pair / rotary.size);
}

/// How often a pair that turns by one radian at each position goes round in the original context.
double most_turns(const RotaryDesign& rotary) { return rotary.original_context / (2 * std::numbers::pi); }

double ramp(double x, double start, double end) { return std::clamp((x - start) / (end - start), 0.0, 1.0); }

double yarn_ramp(const RotaryDesign& rotary, int64_t pair) {
  constexpr double kLeastLength = 0.001;  // as in the paper's code
  const auto pair_with = [&](double turns) {
    return rotary.size / 2.0 * std::log(most_turns(rotary) / turns) / std::log(rotary.base);
  };
  const double first = pair_with(rotary.many_turns), last = pair_with(rotary.few_turns);
  const double start = std::max(rotary.rounds_ramp ? std::floor(first) : first, 0.0);
  const double end = std::min(rotary.rounds_ramp ? std::ceil(last) : last, rotary.size - 1.0);
  return ramp(pair, start, end == start ? start + kLeastLength : end);
}

/// From 0 for a pair that keeps its speed, to 1 for one that is slowed by the whole factor.
double slowed_share(const RotaryDesign& rotary, int64_t pair) {
  switch (rotary.scaling) {
    case Scaling::Linear: return 1;
    case Scaling::Llama3:
      return ramp(plain_speed(rotary, pair) * most_turns(rotary), rotary.many_turns, rotary.few_turns);
    case Scaling::Yarn: return yarn_ramp(rotary, pair);
    default: return 0;
  }
}

/// In radians for each position.
Value speeds(Graph& graph, const RotaryDesign& rotary, const std::vector<double>& slowdowns) {
  std::vector<float> all;
  for (int64_t pair = 0; pair < rotary.size / 2; ++pair) all.push_back(plain_speed(rotary, pair) / slowdowns[pair]);
  return graph.constant(Tensor(all, {std::ssize(all)}));
}

/// What the larger base does to each pair's speed: nothing to the first, and the last is slowed by the whole stretch.
Value dynamic_factors(const RotaryDesign& rotary, const Value& lengths) {
  const Value excess = cast(maximum(lengths - rotary.original_context, 0), DType::F32);
  const Value stretch = excess * (rotary.factor / rotary.original_context) + 1;
  const int64_t pairs = rotary.size / 2;
  return pow(stretch, lengths.graph().iota({pairs}, 0, DType::F32) * (-1.0 / std::max<int64_t>(pairs - 1, 1)));
}

}  // namespace

std::vector<double> slowdowns_of(const RotaryDesign& rotary) {
  std::vector<double> slowdowns = rotary.divisors;
  slowdowns.resize(rotary.size / 2, 1);
  for (int64_t pair = 0; pair < rotary.size / 2; ++pair) {
    const double share = slowed_share(rotary, pair);
    slowdowns[pair] /= 1 - share + share / rotary.factor;
  }
  return slowdowns;
}

Rotation rotation_at(const RotaryDesign& rotary, const Value& positions, const Value& lengths) {
  Graph& graph = positions.graph();
  Value speed = speeds(graph, rotary, slowdowns_of(rotary));
  if (lengths && rotary.scaling == Scaling::Dynamic) speed = speed * dynamic_factors(rotary, unsqueeze(lengths, {-1}));
  if (lengths && rotary.scaling == Scaling::LongRope) {
    const Value is_long = unsqueeze(lengths, {-1}) > rotary.original_context;
    speed = where(is_long, speeds(graph, rotary, rotary.long_divisors), speed);
  }
  const Value angles = unsqueeze(cast(positions, DType::F32), {-1}) * speed;
  if (rotary.amplitude == 1) return {cos(angles), sin(angles)};
  return {cos(angles) * rotary.amplitude, sin(angles) * rotary.amplitude};
}

}  // namespace cotan::models
