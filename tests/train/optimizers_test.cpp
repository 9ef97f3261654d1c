// Rates and decay by name, and the guard before every update.
#include "support/testing.h"
#include "train/models.h"

namespace cotan::training_test {
namespace {

Weights after_a_step(const Optimizer& optimizer, const TrainerOptions& options = {}) {
  Trainer trainer(mlp(), cross_entropy_loss("y"), optimizer, options);
  trainer.step(samples(8));
  return weights_of(trainer);
}

TEST(Optimizer, PatternsGiveRatesAndDecaysOfTheirOwnAndTheLastHolds) {
  const TrainerOptions warming{.schedule = {.warmup_steps = 4}};
  const Optimizer usual = AdamW{.lr = 0.1, .weight_decay = 0.5};
  Weights found = after_a_step(
      usual.with_lr("*", 7).with_lr("*.w", 0.1).with_lr("head.*", 0.4).with_weight_decay("*.b", 0), warming);
  expect_near(found["first.w"], after_a_step(usual, warming)["first.w"]);
  expect_near(found["first.b"], after_a_step(AdamW{.lr = 7, .weight_decay = 0}, warming)["first.b"]);
  expect_near(found["head.w"], after_a_step(AdamW{.lr = 0.4, .weight_decay = 0.5}, warming)["head.w"]);
  expect_near(after_a_step(Optimizer(SGD{}).with_weight_decay("head.w", 2))["head.w"],
              after_a_step(SGD{.weight_decay = 2})["head.w"]);
}

TEST(Optimizer, APatternThatWouldDoNothingIsRefused) {
  const Optimizer plain("plain", 0.1, [](ParamStep& step) { return step.param - step.lr * step.gradient; });
  expect_refusal([&] { after_a_step(plain.with_lr("heed*", 1)); }, "matches no parameter");
  expect_refusal([&] { after_a_step(plain.with_weight_decay("head*", 1)); }, "does not ask for weight_decay");
}

TEST(Optimizer, NeverSeesAGradientThatIsNotFinite) {
  // The loss is finite, but the root's derivative at a negative number is not.
  const Func model("root", [](Graph& g) {
    const Value h = matmul(g.input("x", {Dim("n"), 2}), g.param("w", Tensor::full({2, 1}, 1)));
    return where(h > 0, sqrt(h), 0) + g.param("b", Tensor::zeros({1}));
  });
  const auto batch = [](float x) {
    return Feeds{{"x", Tensor({1.0F, 1.0F, x, x}, {2, 2})}, {"t", Tensor::full({2, 1}, 1)}};
  };
  cotan::testing::for_each_device([&](Device device) {
    for (const TrainerOptions& options : {TrainerOptions{.device = device},
                                          {.device = device, .accumulate = 2},
                                          {.devices = {Device::Cpu, device}, .shares = {1, 1}}}) {
      Trainer troubled(model, mse_loss("t"), AdamW{.lr = 0.1}, options),
          calm(model, mse_loss("t"), AdamW{.lr = 0.1}, options);
      StepResult result = troubled.step(batch(-1));
      if (options.accumulate > 1) result = troubled.step(batch(2));
      EXPECT_TRUE(std::isfinite(result.loss()));
      EXPECT_TRUE(result.skipped());
      for (Trainer* trainer : {&troubled, &calm}) {
        for (int step = 0; step < 2; ++step) EXPECT_FALSE(trainer->step(batch(3)).skipped());
      }
      expect_same_weights(troubled, calm, 1e-7);
    }
  });
}

}  // namespace
}  // namespace cotan::training_test
