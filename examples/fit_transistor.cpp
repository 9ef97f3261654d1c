// Fits the EKV model of a transistor to its measured curves, from leakage to saturation, by Levenberg-Marquardt.
#include <cotan/cotan.h>
#include <cotan/fitting.h>

#include <cmath>
#include <cstdio>

using namespace cotan;

namespace {

constexpr double kThermalVoltage = 0.02585;
constexpr int64_t kGateSteps = 40, kDrainSteps = 12;

struct Unknown {
  const char* name;
  double guess, truth;
};
constexpr Unknown kUnknowns[] = {
    {"threshold", 0.7, 0.45}, {"slope", 1.0, 1.3}, {"specific_current", 1e-6, 2.4e-7}, {"modulation", 0, 0.08}};

/// The drain current in amperes, at each gate voltage and drain voltage of a sweep.
Value drain_current(Graph& g) {
  const auto unknown = [&](const char* name) { return g.param(name, {}, DType::F64); };
  const Value gate = g.iota({kGateSteps, 1}, 0, DType::F64) * 0.03;
  const Value drain = g.iota({kDrainSteps}, 0, DType::F64) * 0.1 + 0.05;
  const Value pinch_off = (gate - unknown("threshold")) / unknown("slope");
  const auto inversion = [](const Value& voltage) { return pow(softplus(voltage / (2 * kThermalVoltage)), 2); };
  const Value channel = inversion(pinch_off) - inversion(pinch_off - drain);
  return unknown("specific_current") * channel * (1 + unknown("modulation") * drain);
}

Func transistor(double Unknown::* which) {
  Feeds values;
  for (const Unknown& unknown : kUnknowns) values.push_back({unknown.name, {unknown.*which}});
  return Func("transistor", drain_current).with_params(values);
}

}  // namespace

int main() try {
  const Func instrument("instrument", [](Graph& g) {  // it is off by 2%
    const Value current = transistor(&Unknown::truth).call(g)[0];
    return current * (1 + g.constant(Tensor::normal(current.shape(), /*seed=*/1, 0.02, DType::F64)));
  });
  // The currents span eight decades, so their logarithms are compared.
  const Func misfit("misfit", [](Graph& g) {
    return log(transistor(&Unknown::guess).call(g)[0] / g.input("measured", {kGateSteps, kDrainSteps}, DType::F64));
  });

  const FitResult fit = levenberg_marquardt(misfit, {{"measured", instrument.run()[0]}});
  std::printf("%s, after %d steps\n", to_string(fit.status).c_str(), static_cast<int>(fit.steps));
  bool is_close = fit.converged();
  for (const auto& [name, guess, truth] : kUnknowns) {
    const double found = fit.values.at(name).item<double>();
    std::printf("%-17s %-10.4g truly %g\n", name, found, truth);
    is_close = is_close && std::abs(found / truth - 1) < 0.1;
  }
  return is_close ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
