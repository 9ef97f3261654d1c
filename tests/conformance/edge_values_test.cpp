// Kinks, bad indices and values that are not finite, on every device.
#include <cmath>

#include "cotan/cotan.h"
#include "support/testing.h"

namespace cotan {
namespace {

using namespace cotan::testing;

TEST(EdgeValues, ARootWrittenAsAPowerHasTheDerivativeZeroAtZero) {
  Graph g;
  const Value x = g.input("x", {4}), exponent = g.input("exponent", {4});
  g.set_outputs({pow(x, 0.5) + pow(x, exponent)});
  const Feeds feeds{{"x", std::vector<float>{0, 0, 0, 4}}, {"exponent", std::vector<float>{0.25, 1, 2, 0.5}}};
  Feeds with_tangent = feeds;
  with_tangent.push_back({"tangent.x", Tensor::full({4}, 1)});
  for_each_device([&](Device device) {
    const std::vector<Tensor> results = run(Session(device), hvp(g, {"x"}), with_tangent);
    EXPECT_TRUE(holds(results[1], {0, 1, 0, 0.5}, 1e-6));
    EXPECT_TRUE(holds(results[2], {0, 0, 2, -0.0625}, 1e-6));
    EXPECT_TRUE(holds(run(Session(device), jvp(g, {"x"}), with_tangent)[1], {0, 1, 0, 0.5}, 1e-6));
  });
}

TEST(EdgeValues, AScatterIntoAnEmptyAxisIsAnError) {
  Graph g;
  const Value x = g.input("x", {2, 0});
  EXPECT_TRUE(fails_with("out of range for an axis of size 0", [&] {
    scatter_along(x, g.input("indices", {2, 1}, DType::I64), g.input("updates", {2, 1}), 1);
  }));
  EXPECT_EQ(scatter_along(x, g.input("none", {2, 0}, DType::I64), x, 1).shape(), x.shape());
}

TEST(EdgeValues, AFractionalLabelIsCalledThat) {
  Graph g;
  g.set_outputs(
      {softmax_cross_entropy_with_logits(g.param("logits", Tensor::normal({2, 3}, 1)), g.input("labels", {2}))});
  for_each_device([&](Device device) {
    if (device.kind == DeviceKind::Ane) return;  // Core ML reports a bad index in its own words
    for (const float label : {1.5f, INFINITY}) {
      EXPECT_TRUE(fails_with("a label is not a whole number", [&] {
        run(Session(device), g, {{"labels", std::vector{0.f, label}}})[0].to(Device::Cpu);
      }));
    }
  });
}

TEST(EdgeValues, AMaxPoolsGradientThatIsNotFiniteReachesItsWinnerAlone) {
  Graph g;
  const Value x = g.input("x", {1, 1, 2, 4}), dy = g.input("dy", {1, 1, 1, 3});
  g.set_outputs({maxpool2d_backward(x, dy, {.window = {2, 2}, .stride = {1, 1}})});
  const Feeds feeds{{"x", std::vector<float>{9, 0, 8, 0, 0, 0, 0, 0}}, {"dy", std::vector<float>{INFINITY, 1, 2}}};
  for_each_device(
      [&](Device device) { EXPECT_TRUE(holds(run(Session(device), g, feeds)[0], {HUGE_VAL, 0, 3, 0, 0, 0, 0, 0})); });
}

}  // namespace
}  // namespace cotan
