#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <vector>

#include "backends/cpu/kernels/dispatch.h"
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/vector_math_test.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/kernels/vector_math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cotan::cpu::HWY_NAMESPACE {
namespace {

double exact_sigmoid(double x) { return 1 / (1 + std::exp(-x)); }
double exact_cumulative(double x) { return std::erfc(-x / std::sqrt(2.0)) / 2; }

struct Function {
  const char* name;
  Floats (*vector)(Floats);
  double (*exact)(double);
  double ulps;
  double ulps_per_square = 0;  // of the argument, for functions that round x^2 on the way into an exponential
  double absolute = 0;
};

void check_functions(const std::vector<float>& arguments) {
  const Function functions[] = {
      {"exp", math::exp, std::exp, 2},
      {"expm1", math::expm1, std::expm1, 3},
      {"log", math::log, std::log, 2},
      {"log1p", math::log1p, std::log1p, 3},
      {"tanh", math::tanh, std::tanh, 4},
      {"erf", math::erf, std::erf, 3},
      {"sin", math::sin, std::sin, 3},
      {"cos", math::cos, std::cos, 3},
      {"tan", math::tan, std::tan, 5},
      {"atan", math::atan, std::atan, 3},
      {"sigmoid", math::sigmoid, exact_sigmoid, 3},
      {"softplus", math::softplus, [](double x) { return x > 40 ? x : std::log1p(std::exp(x)); }, 4},
      {"silu", math::silu, [](double x) { return x < -1e3 ? 0 : x * exact_sigmoid(x); }, 4, 0, 1e-42},
      {"gelu", math::gelu, [](double x) { return x < -1e3 ? 0 : x * exact_cumulative(x); }, 8, 1, 1e-37},
      {"gelu_tanh", math::gelu_tanh,
       [](double x) { return x < -1e3 ? 0 : x * exact_sigmoid(std::sqrt(8 / M_PI) * (x + 0.044715 * x * x * x)); }, 5,
       3, 1e-42},
      {"gelu_derivative", math::gelu_derivative,
       [](double x) {
         return exact_cumulative(x) + (std::isinf(x) ? 0 : x * std::exp(-x * x / 2) / std::sqrt(2 * M_PI));
       },
       4, 0, 2e-7},
      {"silu_derivative", math::silu_derivative,
       [](double x) { return exact_sigmoid(x) * (1 + (std::isinf(x) ? 0 : x * exact_sigmoid(-x))); }, 5, 0, 5e-8},
      {"gelu_tanh_derivative", math::gelu_tanh_derivative,
       [](double x) {
         const double u = std::sqrt(8 / M_PI) * (x + 0.044715 * x * x * x);
         const double slope = std::isinf(x) ? 0 : std::sqrt(8 / M_PI) * (x + 3 * 0.044715 * x * x * x);
         return exact_sigmoid(u) * (1 + slope * exact_sigmoid(-u));
       },
       5, 0, 1e-7},
  };
  std::vector<float> results(arguments.size());
  for (const Function& function : functions) {
    for_each_vector(arguments.size(), [&](int64_t at, int64_t lanes) HWY_ATTR {
      store(function.vector(load(&arguments[at], lanes)), &results[at], lanes);
    });
    for (size_t at = 0; at < arguments.size(); ++at) {
      const double x = arguments[at], exact = function.exact(x);
      const float rounded = static_cast<float>(exact), size = std::abs(rounded);
      if (results[at] == rounded || (std::isnan(results[at]) && std::isnan(rounded))) continue;
      const double ulps = function.ulps + function.ulps_per_square * std::min(x * x, 200.0);
      const double allowed = ulps * (std::nextafter(size, kInfinity) - size) + function.absolute;
      if (std::abs(results[at] - exact) <= allowed) continue;
      ADD_FAILURE() << function.name << "(" << x << ") is off by " << results[at] - exact << " from " << exact;
      break;
    }
  }
}

}  // namespace
}  // namespace cotan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cotan::cpu {

TEST(VectorMath, IsWithinAFewUlpsEverywhere) {
  std::vector<float> arguments{0.f, -0.f,   1.f,    -1.f,    INFINITY, -INFINITY,
                               NAN, 88.72f, 88.73f, -103.9f, 1e-45f,   3.4e38f};
  for (uint64_t bits = 0; bits >> 32 == 0; bits += 400'009) arguments.push_back(std::bit_cast<float>(uint32_t(bits)));
  for (int step = -6000; step < 6000; ++step) arguments.push_back(static_cast<float>(step) * 0.00173f);
  for (int turns = 1; turns < 5000; turns += 3) arguments.push_back(static_cast<float>(turns * M_PI / 2));
  for (const Isa isa : supported_isas()) {
    SCOPED_TRACE(isa_name(isa));
    COTAN_DISPATCH(isa, check_functions)(arguments);
  }
}

}  // namespace cotan::cpu
#endif
