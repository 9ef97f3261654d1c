// The functions on vectors of doubles, against those of long double, on each instruction set.
#include <gtest/gtest.h>

#include <bit>
#include <cfloat>
#include <cmath>
#include <random>
#include <vector>

#include "backends/cpu/kernels/dispatch.h"
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/double_math_test.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/kernels/double_math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cotan::cpu::HWY_NAMESPACE {
namespace {

/// The error in units of the last place. It is infinite for a wrong NaN, infinity or sign of zero.
double error_of(double result, long double exact) {
  const auto rounded = static_cast<double>(exact);
  if (std::isnan(rounded) && std::isnan(result)) return 0;
  if (std::isnan(result) || std::signbit(result) != std::signbit(rounded)) return HUGE_VAL;
  if (!std::isfinite(rounded) || exact == 0) return result == rounded ? 0 : HUGE_VAL;
  const int exponent = std::max(std::ilogb(exact), DBL_MIN_EXP - 1);
  return static_cast<double>(std::abs(result - exact) / std::ldexp(1.0L, exponent - 52));
}

template <Doubles f(Doubles)>
Doubles of_first(Doubles a, Doubles /*b*/) {
  return f(a);
}

template <class Exact>
void check(const char* name, Doubles (*vector)(Doubles, Doubles), Exact exact, double ulps, std::vector<double> a,
           std::vector<double> b = {}) {
  const size_t count = a.size();
  a.resize(count + kDoubleLanes);
  b.resize(a.size());
  double worst = 0, results[kDoubleLanes];
  size_t worst_at = 0;
  for (size_t at = 0; at < count; ++at) {
    if (at % kDoubleLanes == 0) store(vector(load(&a[at]), load(&b[at])), results);
    if (const double error = error_of(results[at % kDoubleLanes], exact(a[at], b[at])); error > worst)
      worst = error, worst_at = at;
  }
  EXPECT_LE(worst, ulps) << name << " of " << std::hexfloat << a[worst_at] << ", " << b[worst_at];
}

void check_functions(const std::vector<double>& arguments) {
  const struct {
    const char* name;
    Doubles (*vector)(Doubles, Doubles);
    long double (*exact)(long double);
    double ulps;
  } functions[] = {
      {"exp", of_first<f64::exp>, ::expl, 1.5},
      {"expm1", of_first<f64::expm1>, ::expm1l, 2.5},
      {"log", of_first<f64::log>, ::logl, 1.5},
      {"log1p", of_first<f64::log1p>, ::log1pl, 2},
      {"sin", of_first<f64::sin>, ::sinl, 2.5},
      {"cos", of_first<f64::cos>, ::cosl, 2.5},
      {"tan", of_first<f64::tan>, ::tanl, 4},
      {"atan", of_first<f64::atan>, ::atanl, 2.5},
      {"tanh", of_first<f64::tanh>, ::tanhl, 3},
      {"sigmoid", of_first<f64::sigmoid>, [](long double x) { return 1 / (1 + std::exp(-x)); }, 3},
      {"erf", of_first<f64::erf>, ::erfl, 2.5},
  };
  for (const auto& function : functions)
    check(
        function.name, function.vector, [&](double x, double) { return function.exact(x); }, function.ulps, arguments);
}

void check_pairs(const std::vector<double>& a, const std::vector<double>& b) {
  check("pow", f64::pow, ::powl, 1.5, a, b);
  check("fmod", f64::fmod, ::fmodl, 0, a, b);
}

void check_exact_powers(const std::vector<double>& a, const std::vector<double>& b) {
  check("pow", f64::pow, [](double x, double y) { return std::pow(x, y); }, 0, a, b);
}

}  // namespace
}  // namespace cotan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cotan::cpu {
namespace {

/// COTAN_MATH_SAMPLES asks for a longer search.
int64_t sample_count() {
  const char* wanted = std::getenv("COTAN_MATH_SAMPLES");
  return wanted ? std::strtoll(wanted, nullptr, 10) : 3000;
}

std::vector<double> edges() {
  std::vector<double> values{NAN};
  for (const double size :
       {0.0, 5e-324, 1e-310, DBL_MIN, 0x1p-54, 0.5,        1 - 0x1p-53, 1.0,  1 + 0x1p-52, 1.5,     2.0,
        3.0, 709.78, 709.79, 745.1,   745.2,   0x1p52 + 1, 0x1p53 + 2,  1e22, DBL_MAX,     HUGE_VAL})
    values.insert(values.end(), {size, -size});
  return values;
}

double between(std::mt19937_64& random, double low, double high) {
  return low + (high - low) * static_cast<double>(random() >> 11) * 0x1p-53;
}

}  // namespace

TEST(DoubleMath, IsWithinAFewUlpsEverywhere) {
  std::mt19937_64 random;
  std::vector<double> arguments = edges();
  arguments.push_back(0x1.6c6cbc45dc8dep+5);  // within 2^-60 of a multiple of pi / 2
  for (int sample = 0; sample < sample_count(); ++sample) {
    const long double turns = std::floor(std::exp2(between(random, 0, 40)));
    arguments.insert(
        arguments.end(),
        {std::bit_cast<double>(random()), between(random, -750, 750), between(random, -7, 7), between(random, -1, 1),
         between(random, 0.5, 2), std::exp2(between(random, -60, 60)), static_cast<double>(turns * std::acos(0.0L))});
  }
  for (const Isa isa : supported_isas()) {
    SCOPED_TRACE(isa_name(isa));
    COTAN_DISPATCH(isa, check_functions)(arguments);
  }
}

TEST(DoubleMath, PowersAndRemaindersAreRightEverywhere) {
  std::mt19937_64 random;
  std::vector<double> a, b;
  const auto add = [&](double first, double second) { a.push_back(first), b.push_back(second); };
  for (const double first : edges())
    for (const double second : edges()) add(first, second);
  for (int sample = 0; sample < sample_count(); ++sample) {
    for (const double base : {between(random, 0.5, 2), std::abs(std::bit_cast<double>(random()))})
      add(base, between(random, -750, 715) / std::log(base));
    add(between(random, -9, 9), std::round(between(random, -40, 40)));
    const double modulus = between(random, -3, 3);
    add(modulus * std::round(std::exp2(between(random, 0, 56))), modulus);
  }
  for (const Isa isa : supported_isas()) {
    SCOPED_TRACE(isa_name(isa));
    COTAN_DISPATCH(isa, check_pairs)(a, b);
  }
}

TEST(DoubleMath, APowerThatADoubleHoldsIsExact) {
  std::vector<double> a, b;
  const auto add = [&](double first, double second) { a.push_back(first), b.push_back(second); };
  for (int exponent = -1074; exponent < 1024; ++exponent) add(2, exponent);
  for (int base = 2; base < 1000; ++base) {
    add(base * base, 0.5);
    for (int exponent = 0; std::pow(base, exponent) < 0x1p53; ++exponent) add(-base, exponent);
  }
  for (const Isa isa : supported_isas()) COTAN_DISPATCH(isa, check_exact_powers)(a, b);
}

}  // namespace cotan::cpu
#endif
