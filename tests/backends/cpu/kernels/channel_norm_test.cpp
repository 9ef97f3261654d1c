// Batch and group norm with their activations, against a plain loop in f64.
#include "backends/cpu/kernels/channel_norm.h"

#include <gtest/gtest.h>

#include <cmath>

#include "backends/cpu/kernels/kernel_testing.h"

namespace cotan::cpu {
namespace {

/// The activation's value and its slope.
std::pair<double, double> activated(NormActivation activation, double z) {
  const double sigmoid = 1 / (1 + std::exp(-z)), cumulative = std::erfc(-z / std::sqrt(2.0)) / 2;
  switch (activation) {
    case NormActivation::Relu: return {std::max(z, 0.0), z > 0};
    case NormActivation::Silu: return {z * sigmoid, sigmoid * (1 + z * (1 - sigmoid))};
    case NormActivation::Gelu: return {z * cumulative, cumulative + z * std::exp(-z * z / 2) / std::sqrt(2 * M_PI)};
    default: return {z, 1};
  }
}

struct Expected {
  std::vector<double> y, dx, dgamma, dbeta, mean, variance;

  Expected(const ChannelNormShape& shape, const float* x, const float* dy, const float* gamma, const float* beta)
      : y(shape.samples * shape.pixels * shape.channels), dx(y), dgamma(shape.channels), dbeta(dgamma) {
    const int64_t size = shape.channels / shape.groups, count = shape.pixels * size;
    for (int64_t group = 0; group < shape.samples * shape.groups; ++group) {
      const int64_t first = group / shape.groups * shape.pixels * shape.channels + group % shape.groups * size;
      const auto average = [&](const auto& term) {
        double sum = 0;
        for (int64_t index = 0; index < count; ++index)
          sum += term(first + index / size * shape.channels + index % size);
        return sum / static_cast<double>(count);
      };
      const double centre = mean.emplace_back(average([&](int64_t at) { return x[at]; }));
      variance.push_back(average([&](int64_t at) { return (x[at] - centre) * (x[at] - centre); }));
      const double scale = 1 / std::sqrt(variance.back() + shape.epsilon);
      const auto normal = [&](int64_t at) { return (x[at] - centre) * scale; };
      const double drift = average([&](int64_t at) {
        const int64_t channel = at % shape.channels;
        const auto [value, slope] = activated(shape.activation, normal(at) * gamma[channel] + beta[channel]);
        y[at] = value;
        dgamma[channel] += dy[at] * slope * normal(at);
        dbeta[channel] += dy[at] * slope;
        return dx[at] = dy[at] * slope * gamma[channel];
      });
      const double along = average([&](int64_t at) { return dx[at] * normal(at); });
      average([&](int64_t at) { return dx[at] = (dx[at] - drift - normal(at) * along) * scale; });
    }
  }
};

void check(const ChannelNormShape& shape, float centre) {
  SCOPED_TRACE(::testing::Message() << shape.samples << " x " << shape.pixels << " x " << shape.channels);
  const Fenced x(shape.samples * shape.pixels * shape.channels, 1, 1, centre), dy(x.size(), 2);
  const Fenced gamma(shape.channels, 3), beta(shape.channels, 4);
  const Expected expected(shape, x, dy, gamma, beta);
  on_every_isa([&](int threads) {
    const ChannelNorm plan(shape, threads);
    const Fenced y(x.size()), dx(x.size()), dgamma(gamma.size()), dbeta(gamma.size());
    const Fenced mean(shape.samples * shape.groups), variance(mean.size()), factors(plan.factor_floats());
    plan.run(x, gamma, beta, {.y = y, .mean = mean, .variance = variance, .factors = factors},
             scratch_of(plan.scratch_bytes()));
    expect_close("y", y, expected.y);
    expect_close("mean", mean, expected.mean, 2e-7);
    expect_close("variance", variance, expected.variance);
    std::copy_n(dy + 0, dy.size(), dx + 0);
    plan.run_backward(x, dx, factors, {.dx = dx, .dbeta = dbeta}, scratch_of(plan.scratch_bytes()));
    plan.run_backward(x, dy, factors, {.dgamma = dgamma}, scratch_of(plan.scratch_bytes()));
    expect_close("dx", dx, expected.dx);
    expect_close("dgamma", dgamma, expected.dgamma);
    expect_close("dbeta", dbeta, expected.dbeta);
  });
}

TEST(ChannelNorm, MatchesAPlainLoopEvenUnderALargeMean) {
  constexpr int64_t kSizes[][4] = {{1, 1, 1, 1},       {1, 3, 7, 7},    {1, 5, 16, 16},   {1, 301, 83, 83},
                                   {1, 2, 9001, 9001}, {1, 4500, 3, 3}, {1, 4501, 24, 3}, {2, 1024, 40, 8},
                                   {13, 300, 36, 1},   {5, 49, 12, 12}};
  for (const auto& [samples, pixels, channels, groups] : kSizes)
    for (const float centre : {0.F, 1e5F}) check({samples, pixels, channels, groups, 1e-2F}, centre);
}

TEST(ChannelNorm, TakesTheActivationThatFollows) {
  for (const auto activation : {NormActivation::Relu, NormActivation::Silu, NormActivation::Gelu}) {
    check({1, 301, 83, 83, 1e-2F, activation}, 1e3F);
    check({3, 256, 20, 4, 1e-2F, activation}, 0);
  }
}

}  // namespace
}  // namespace cotan::cpu
