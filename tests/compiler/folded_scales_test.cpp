// Folding scales into weights changes rounding alone, whatever values the parameters have or are given later.
#include <cmath>

#include "compiler/hoisting.h"
#include "cotan/cotan.h"
#include "support/testing.h"

namespace cotan {
namespace {

using namespace cotan::testing;

Tensor pair_of(float first, float second) { return {std::vector{first, second}, {2}}; }

/// ((x w) / divisor + 1) * factor, whose columns are `size` times `weight` before the division.
struct Chain {
  const char* name;
  float size, weight, divisor, factor;
  double expected;  ///< In the second column, which gets the values above.
};

TEST(FoldedScales, GiveWhatTheGraphDoesForExtremeValuesSetAfterCompiling) {
  const Chain chains[] = {
      {"ordinary", 1, 1, 2, 4, 6},
      {"a zero factor", 1, 1, 2, 0, 0},
      {"a zero divisor", 1, 1, 0, 1, HUGE_VAL},
      {"an infinite factor", 1, 1, 1, -INFINITY, -HUGE_VAL},
      {"an infinite divisor", 1, 1, INFINITY, 1, 1},
      {"weights that would overflow", 0x1p-100, 0x1p120, 0x1p-10, 1, 0x1p30},
      {"weights that would vanish", 0x1p125, 0x1p-120, 0x1p5, 0x1p-40, 0x1p-39},
      {"terms that would overflow", 0x1p100, 1, 0x1p-27, 1, 0x1p127},
      {"scales that would overflow together", 0x1p-100, 1, 0x1p-100, 0x1p100, 0x1p101},
      {"ordinary again", 1, 1, 4, 4, 5},
  };
  Graph g;
  const Value product = matmul(g.input("x", {1, 2}), g.param("w", {2, 2}));
  g.set_outputs({slice((product / g.param("divisor", {2}) + 1) * g.param("factor", {2}), 1, {1, 2})});
  for_each_device([&](Device device) {
    CompiledGraph compiled = Session(device).compile(g);
    for (const auto& [name, size, weight, divisor, factor, expected] : chains) {
      compiled.set_param("w", std::vector<float>{0, weight, 0, -2 * weight});
      compiled.set_param("divisor", pair_of(1, divisor));
      compiled.set_param("factor", pair_of(1, factor));
      EXPECT_TRUE(holds(compiled.run({{"x", std::vector{3 * size, size}}})[0], {expected},
                        1e-6 * std::min(std::abs(expected), 1e38)))
          << name;
    }
  });
}

TEST(FoldedScales, BatchNormWithoutVarianceGivesInfinitiesAndStillUpdatesOnce) {
  Graph g;
  const Value y =
      conv2d(g.input("x", {1, 2, 1, 2}), g.param("w", Tensor(std::vector<float>{1, -2, 1, -2}, {2, 2, 1, 1})));
  const Value mean = g.param("mean", pair_of(1, 1)), variance = g.param("variance", pair_of(4, 0));
  g.set_outputs({batch_norm(y, {}, {}, mean, variance, {.eps = 0})});
  const Value runs = g.param("runs", Tensor::zeros({}));
  g.update(runs, runs + 1);
  for_each_device([&](Device device) {
    const CompiledGraph compiled = Session(device).compile(g);
    for (int turn = 0; turn < 2; ++turn)
      EXPECT_TRUE(holds(compiled.run({{"x", std::vector<float>{5, 1, 1, 1}}})[0], {1, -1, HUGE_VAL, -HUGE_VAL}, 1e-6));
    EXPECT_TRUE(holds(compiled.param("runs"), {2}));
  });
}

TEST(FoldedScales, OrdinaryAndZeroScalesRunFolded) {
  Graph g;
  g.set_outputs({matmul(g.input("x", {4, 2}), g.param("w", Tensor::normal({2, 2}, 1))) * g.param("scale", {2})});
  CompiledGraph compiled = Session(Device::Cpu).compile(g);
  const auto kernel_with = [&](float scale) {
    compiled.set_param("scale", pair_of(1e-6, scale));
    return compiled.profile({{"x", Tensor::normal({4, 2}, 2)}}).steps[0].kernel;
  };
  const std::string folded = compiled.plan().steps[0].kernel;
  EXPECT_EQ(kernel_with(300), folded);
  EXPECT_NE(kernel_with(INFINITY), folded);
  EXPECT_EQ(kernel_with(0), folded);
}

TEST(FoldedScales, RaisingKeepsExtremeScalesApart) {
  Graph g;
  const Value x = g.param("x", Tensor(std::vector<float>{-1, 1, 1, -1}, {1, 1, 4}));
  const Value normalized = group_norm(x, g.param("gamma", Tensor::full({1}, 2)), g.param("beta", Tensor::full({1}, 1)),
                                      {.groups = 1, .eps = 0});
  const Value scaled = reshape(normalized, {1, 2, 2}) * g.param("scale", pair_of(1, INFINITY).reshape({2, 1}));
  const Value q = g.param("q", Tensor(std::vector<float>{0x1p70, 0, 0, 0x1p70}, {2, 2}));
  const Value attended =
      matmul(softmax(matmul(q * 0x1p-70, transpose(q * 0x1p-70)) * std::log(3)), g.iota({2, 1}, 0, DType::F32));
  g.set_outputs({scaled, attended});
  for_each_device([&](Device device) {
    const std::vector<Tensor> results = run(Session(device), g);
    EXPECT_TRUE(holds(results[0], {-1, 3, HUGE_VAL, -HUGE_VAL}, 1e-5));
    EXPECT_TRUE(holds(results[1], {0.25, 0.75}, 1e-5));
  });
}

TEST(Hoisting, KeysDifferByEveryOptionThatCouldChangeTheBits) {
  Graph g;
  const Value w = g.param("w", {8, 8});
  g.set_outputs({exp(w), exp(matmul(w, w))});
  const auto keys = [&](const CompileOptions& options) {
    const std::vector<HoistedValue> values = hoist(g, {options}).values;
    return std::pair(values.at(0).key, values.at(1).key);
  };
  const auto [elementwise, product] = keys({});
  EXPECT_NE(keys({.policy = PrecisionPolicy::Tf32}).second, product);
  EXPECT_NE(keys({.compute_units = ComputeUnits::CpuAndNeuralEngine}).first, elementwise);
  EXPECT_NE(keys({.threads = 2}).second, product);
  EXPECT_EQ(keys({.threads = 2}).first, elementwise);
}

TEST(Hoisting, AFuncsResultDoesNotDependOnTheSessionsThatRanBefore) {
  const auto model = [] {
    return Func("deep product", [](Graph& g) {
      return g.input("x", {}) *
             matmul(g.param("a", Tensor::normal({6, 1 << 15}, 1)), g.param("b", Tensor::normal({1 << 15, 8}, 2)));
    });
  };
  const auto result = [](const Func& func, int threads) {
    return func.run_on(Session(Device::Cpu).with_threads(threads), {{"x", Tensor::full({}, 1)}})[0].to_vector<double>();
  };
  const Func used = model();
  const std::vector<double> fresh = result(model(), 1);
  ASSERT_NE(result(used, 4), fresh);  // the threads share the depth
  EXPECT_EQ(result(used, 1), fresh);
}

}  // namespace
}  // namespace cotan
