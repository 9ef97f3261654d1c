// One step and its options. tests/python/test_train.py holds the optimizers against optax.
#include "train/models.h"

namespace cotan::training_test {
namespace {

using Strings = std::vector<std::string>;
const Loss kLabels = cross_entropy_loss("y");

Trainer trained(const Func& model, const TrainerOptions& options, const Feeds& batch, int steps = 3,
                const Optimizer& optimizer = SGD{.lr = 0.5}) {
  Trainer trainer(model, kLabels, optimizer, options);
  for (int i = 0; i < steps; ++i) trainer.step(batch);
  return trainer;
}

/// Its output is the input "x", plus a parameter that is zero.
Func passthrough(const Dims& shape) {
  return {"passthrough", [=](Graph& g) { return g.input("x", shape) + g.param("zero", Tensor::zeros({})); }};
}

Feeds with_nan(Feeds batch) {
  batch[0].value = batch[0].value.tensor.clone();
  batch[0].value.tensor.mutable_data<float>()[0] = NAN;
  return batch;
}

TEST(Trainer, AnSgdStepSubtractsTheGradientOnEveryDevice) {
  const Feeds batch = samples(7);
  const Func loss("loss", [](Graph& g) {
    return mean(softmax_cross_entropy_with_logits(mlp().call(g)[0], g.input("y", {7}, DType::I64)));
  });
  const std::vector<Tensor> expected = loss.value_and_grad({"second.w"}).run_on(Device::Reference, batch);
  std::vector<double> stepped = weights_of(trained(mlp(), {}, batch, 1, SGD{.lr = 0}))["second.w"];
  ASSERT_EQ(stepped.size(), expected[1].element_count());
  for (size_t i = 0; i < stepped.size(); ++i) stepped[i] -= 0.5 * expected[1].data<float>()[i];
  for (const DeviceStatus& status : devices()) {
    if (!status.available) continue;
    Trainer trainer(mlp(), kLabels, SGD{.lr = 0.5}, {.device = status.device});
    EXPECT_NEAR(trainer.step(batch).loss(), expected[0].item<double>(), 1e-5);
    expect_near(weights_of(trainer)["second.w"], stepped);
  }
}

TEST(Trainer, EveryOptimizerLearnsAndTheModelIsASnapshot) {
  const Feeds batch = samples(32);
  for (const Optimizer& optimizer : std::vector<Optimizer>{SGD{.lr = 0.1, .momentum = 0.9}, Adam{.lr = 0.03},
                                                           AdamW{.lr = 0.03}, Lion{.lr = 0.02}, Muon{.lr = 0.05}}) {
    Trainer trainer(mlp(), kLabels, optimizer);
    const double first = trainer.step(batch).loss();
    const Func early = trainer.model();
    const std::vector<float> before = early.run({batch[0]})[0].to_vector<float>();
    for (int i = 0; i < 30; ++i) trainer.step(batch);
    EXPECT_LT(trainer.evaluate(batch).loss, first / 2) << optimizer.name;
    EXPECT_EQ(early.run({batch[0]})[0].to_vector<float>(), before);
  }
}

TEST(Trainer, AnOptimizerOfOnesOwnKeepsState) {
  const Optimizer heavy_ball("heavy ball", 0.1, [](ParamStep& step) {
    return step.param - step.lr * step.keep("velocity", 0.9 * step.state("velocity") + step.gradient);
  });
  expect_same_weights(trained(mlp(), {}, samples(8), 4, heavy_ball),
                      trained(mlp(), {}, samples(8), 4, SGD{.lr = 0.1, .momentum = 0.9}));
}

TEST(Trainer, SchedulesScaleTheRate) {
  const auto factors = [](const Schedule& schedule) {
    std::vector<double> values;
    for (int step = 0; step < 6; ++step) values.push_back(schedule.factor(step));
    return values;
  };
  expect_near(factors({.warmup_steps = 4}), {0.25, 0.5, 0.75, 1, 1, 1});
  expect_near(factors({2, Decay::Linear, 2, 0.5}), {0.5, 1, 1, 0.75, 0.5, 0.5});
  expect_near(factors({0, Decay::Cosine, 3}), {1, 0.75, 0.25, 0, 0, 0});
  expect_near(factors({0, Decay::Step, 2, 0.1}), {1, 1, 0.1, 0.1, 0.01, 0.01});

  Trainer by_hand(mlp(), kLabels, SGD{});
  for (const double lr : {0.25, 0.5, 0.5}) {
    by_hand.set_lr(lr);
    by_hand.step(samples(8));
  }
  expect_same_weights(trained(mlp(), {.schedule = {.warmup_steps = 2}}, samples(8)), by_hand);
}

TEST(Trainer, AccumulationGivesTheMeanOverLabelsThatAreNotIgnored) {
  Feeds batch = samples(9);
  std::fill_n(batch[1].value.tensor.mutable_data<int64_t>().begin(), 3, -100);
  Trainer whole(mlp(), kLabels, AdamW{.lr = 0.1}, {.clip_norm = 0.5});
  Trainer parts(mlp(), kLabels, AdamW{.lr = 0.1}, {.clip_norm = 0.5, .accumulate = 3});
  for (int step = 0; step < 3; ++step) {
    EXPECT_EQ(parts.step(rows_of(batch, 0, 2)).loss(), 0);  // every label is ignored
    parts.step(rows_of(batch, 2, 4));
    EXPECT_NEAR(parts.step(rows_of(batch, 4, 9)).loss(), whole.step(batch).loss(), 1e-5);
  }
  EXPECT_EQ(parts.steps(), 3);
  expect_same_weights(parts, whole, 1e-4);
}

TEST(Trainer, ClippingBoundsTheGlobalNorm) {
  const Weights before = weights_of(trained(mlp(), {}, samples(8), 1, SGD{.lr = 0}));
  double squares = 0;
  for (const auto& [name, values] : weights_of(trained(mlp(), {.clip_norm = 0.01}, samples(8), 1, SGD{.lr = 1}))) {
    for (size_t i = 0; i < values.size(); ++i) squares += std::pow(values[i] - before.at(name)[i], 2);
  }
  EXPECT_NEAR(std::sqrt(squares), 0.01, 1e-6);
  expect_same_weights(trained(mlp(), {.clip_norm = 1000}, samples(8)), trained(mlp(), {}, samples(8)));
}

TEST(Trainer, AStepThatIsNotFiniteLeavesNoTrace) {
  const Func model = mlp(Dim("batch"), [](const Value& x) { return batch_norm_layer(x, "norm"); });
  for (const int64_t accumulate : {1, 2}) {
    const TrainerOptions options{.accumulate = accumulate};
    Trainer trainer = trained(model, options, samples(8), 2, AdamW{});
    for (int i = 0; i < accumulate; ++i) EXPECT_TRUE(trainer.step(with_nan(samples(8))).skipped());
    for (int i = 0; i < 2; ++i) EXPECT_FALSE(trainer.step(samples(8)).skipped());
    EXPECT_EQ(weights_of(trainer), weights_of(trained(model, options, samples(8), 4, AdamW{})));
  }
}

TEST(Trainer, UnderClippingAGradientThatIsNotFiniteSkipsTheStep) {
  const Func root("root",
                  [](Graph& g) { return exp(log(g.input("x", {1}) * g.param("w", Tensor::full({1}, 2))) * 0.5); });
  Trainer trainer(root, mse_loss("y"), SGD{}, {.clip_norm = 1});
  const StepResult result = trainer.step({{"x", {0.0}}, {"y", {1.0}}});
  EXPECT_EQ(result.loss(), 1);
  EXPECT_TRUE(result.skipped());
  EXPECT_EQ(weights_of(trainer)["w"], std::vector<double>{2});
}

TEST(Trainer, LossScalingBacksOffFromOverflowAndSavesSmallGradients) {
  for (const double size : {1e-8, 1e3}) {
    const Loss scaled("scaled", [=](Graph&, const Values& out) { return out[0] * out[0] * size; });
    Trainer mixed(mlp(), scaled, SGD{.lr = 0.1 / size}, {.policy = PrecisionPolicy::AutoMixed});
    Trainer exact(mlp(), scaled, SGD{.lr = 0.1 / size});
    int skipped = 0;
    while (mixed.step({samples(8)[0]}).skipped()) ASSERT_LT(++skipped, 17);
    exact.step({samples(8)[0]});
    EXPECT_EQ(skipped > 0, size > 1);
    expect_same_weights(mixed, exact, 1e-3);
  }
}

TEST(Trainer, HalfWeightsHaveF32MastersAndKeepTheirType) {
  const Func half("half", [](Graph& g) {
    return cast(g.input("x", {1}), DType::BF16) * g.param("w", Tensor::full({1}, 1, DType::BF16));
  });
  Trainer trainer(half, mse_loss("y"), Adam{.lr = 1e-3});  // each step is below half of bf16's spacing
  for (int i = 0; i < 50; ++i) trainer.step({{"x", {1.0}}, {"y", {5.0}}});
  EXPECT_EQ(trainer.weights()[0].value.tensor.dtype(), DType::BF16);
  EXPECT_NEAR(trainer.model().run({{"x", {1.0}}})[0].item<double>(), 1.05, 0.005);
}

TEST(Trainer, F64AndRecomputationChangeOnlyRounding) {
  const Func model = mlp(Dim("batch"), [](Value x) {
    for (int i = 0; i < 6; ++i) {
      const std::string name = "block" + std::to_string(i);
      x = x + dropout_layer(gelu(batch_norm_layer(dense(x, name, 8), name + ".norm")), 0.2, name);
    }
    return x;
  });
  const Trainer plain = trained(model, {}, samples(16), 2, SGD{.lr = 0.1});
  expect_same_weights(trained(model, {.recompute = true}, samples(16), 2, SGD{.lr = 0.1}), plain);
  expect_same_weights(trained(model, {.policy = PrecisionPolicy::F64}, samples(16), 2, SGD{.lr = 0.1}), plain);
}

TEST(Trainer, RecomputationShrinksThePlannedMemory) {
  if (!is_available(Device::Cpu)) GTEST_SKIP() << "only the CPU device plans memory";
  const Func deep = mlp(Dim("batch"), [](Value x) {
    for (int i = 0; i < 16; ++i)
      x = x + dense(gelu(dense(x, "up" + std::to_string(i), 64)), "down" + std::to_string(i), 8);
    return x;
  });
  const auto arena = [&](bool recompute) {
    return Trainer(deep, kLabels, SGD{}, {.device = Device::Cpu, .recompute = recompute})
        .prepare(samples(4096))
        .arena_bytes;
  };
  EXPECT_LT(arena(true), arena(false) / 2);
}

TEST(Trainer, ProgramsForOtherShapesAndDecisiveValuesShareTheWeights) {
  const Func model("model", [](Graph& g) {
    const auto count = known_value(g.input("count", {}, DType::I64)).item<int64_t>();
    return sum(slice(g.input("x", {Dim("n")}), 0, {0, count})) * g.param("w", Tensor::zeros({}));
  });
  Trainer trainer(model, {"negated", [](Graph&, const Values& out) { return -out[0]; }}, SGD{.lr = 1});
  int64_t total = 0;
  for (int64_t step = 0; step < 90; ++step) {  // 70 signatures, and then the first ones again
    trainer.step({{"x", Tensor::full({2 + step % 70 / 2}, 1)}, {"count", {1 + step % 2}}});
    total += 1 + step % 2;
  }
  EXPECT_EQ(weights_of(trainer)["w"][0], total);
}

TEST(Trainer, ACycleOfMoreShapesThanAreKeptCompilesFewOfThemAgain) {
  constexpr int64_t kShapes = 264;
  const auto builds = std::make_shared<int64_t>();
  const Func model("model", [builds](Graph& g) {
    ++*builds;
    return sum(g.input("x", {Dim("n")})) * g.param("w", Tensor::zeros({}));
  });
  Trainer trainer(model, {"negated", [](Graph&, const Values& out) { return -out[0]; }}, SGD{.lr = 1},
                  {.device = Device::Cpu});
  const auto builds_in_a_cycle = [&] {
    *builds = 0;
    for (int64_t size = 1; size <= kShapes; ++size) trainer.step({{"x", Tensor::full({size}, 1)}});
    return *builds;
  };
  const int64_t first = builds_in_a_cycle(), second = builds_in_a_cycle();
  EXPECT_GT(second, 0);
  EXPECT_LT(second, first / 4);
  EXPECT_EQ(weights_of(trainer)["w"][0], kShapes * (kShapes + 1));
}

TEST(Trainer, PatternsChooseWhatIsTrained) {
  const Func model("model", [](Graph& g) {
    const Value table = weight(g, "table", {5}, {.trainable = false});
    const Value hidden = matmul(g.input("x", {Dim("n"), 5}) + table,
                                weight(g, "onnx::MatMul_7", {5, 5}, {.aliases = {"/layer.0/query"}}));
    return Values{dense(hidden + stop_gradient(weight(g, "teacher", {5})), "head", 3), dense(hidden, "unused", 2)};
  });
  const auto names = [&](const TrainerOptions& options) {
    return trained_names(trained(model, options, samples(2), 1));
  };
  EXPECT_EQ(names({}), (Strings{"head.b", "head.w", "onnx::MatMul_7"}));
  EXPECT_EQ(names({.train_only = {"*/qu?ry", "*.b"}}), (Strings{"head.b", "onnx::MatMul_7"}));
  EXPECT_EQ(names({.freeze = {"head*"}, .unfreeze = {"t*e"}}), (Strings{"onnx::MatMul_7", "table"}));
  EXPECT_EQ(names({.train_only = {"table"}}), Strings{"table"});
  expect_refusal([&] { names({.train_only = {"head*", "query"}}); }, "try \"*query*\"");
  expect_refusal([&] { names({.freeze = {"nothing"}}); }, "\"nothing\" matches no parameter");
  expect_refusal([&] { names({.train_only = {"tab*"}}); }, "not trainable");
  expect_refusal([&] { names({.freeze = {"*"}}); }, "nothing to train");
}

TEST(Trainer, BadBatchesAndSettingsAreRefused) {
  const Feeds good = samples(4);
  Trainer trainer(mlp(), kLabels, SGD{});
  expect_refusal([&] { trainer.step({good[0]}); }, "\"y\"");
  expect_refusal([&] { trainer.step({good[0], good[1], {"z", {1}}}); }, "\"z\"");
  expect_refusal([&] { trainer.step({good[0], samples(5)[1]}); }, "needs labels [4]");
  expect_refusal([&] { trainer.step({{"x", Tensor::zeros({4, 5}, DType::U8)}, good[1]}); }, "normalise");
  expect_refusal([&] { trainer.step({good[0], {"y", {0, 1, 2, 3}}}).loss(); }, "out of range");
  expect_refusal([&] { Trainer(mlp(), kLabels, SGD{.lr = NAN}); }, "learning rate");
  expect_refusal([&] { Trainer(mlp(), kLabels, Adam{.beta1 = 1}); }, "beta1");
  expect_refusal([&] { Trainer(mlp(), kLabels, SGD{}, {.accumulate = 0}); }, "accumulate");
  trainer.step(good);
  EXPECT_EQ(weights_of(trainer), weights_of(trained(mlp(), {}, good, 1, SGD{})));
}

TEST(Losses, GiveWorkedValues) {
  const double ln2 = std::log(2), ln3 = std::log(3), ln4 = std::log(4);
  const Tensor logits(std::vector<float>{0, 0, 0, static_cast<float>(ln3), 5, 7}, {3, 2});
  const auto metrics = [&](const Loss& loss, const Tensor& y) {
    return Trainer(passthrough({Dim("n"), 2}), loss, SGD{})
        .evaluate({{"x", logits.rows(0, y.shape()[0])}, {"y", y}}, {.batch = 2});
  };
  const Tensor labels(Ints{0, 0, -100}, {3});
  EXPECT_NEAR(metrics(kLabels, labels).loss, (ln2 + ln4) / 2, 1e-6);
  EXPECT_EQ(metrics(kLabels, labels).accuracy, 0.5);
  EXPECT_NEAR(metrics(kLabels, labels.cast(DType::F32).reshape({3, 1})).loss, (ln2 + ln4) / 2, 1e-6);
  EXPECT_NEAR(metrics(cross_entropy_loss("y", {.ignore_index = 255}), Tensor(std::vector<uint8_t>{0, 255}, {2})).loss,
              ln2, 1e-6);
  const double smoothed = (ln2 + 0.9 * ln4 + 0.1 * (ln4 - ln3)) / 2;
  EXPECT_NEAR(metrics(cross_entropy_loss("y", {.label_smoothing = 0.2}), labels).loss, smoothed, 1e-6);
  const Tensor first_class(std::vector<float>{1, 0, 1, 0}, {2, 2});
  EXPECT_NEAR(metrics(cross_entropy_loss("y", {.label_smoothing = 0.2}), first_class).loss, smoothed, 1e-6);
  EXPECT_NEAR(metrics(bce_loss("y"), first_class).loss, (3 * ln2 + ln4) / 4, 1e-6);
  EXPECT_NEAR(metrics(mse_loss("y"), first_class).loss, (2 + ln3 * ln3) / 4, 1e-6);
  EXPECT_FALSE(metrics(mse_loss("y"), first_class).accuracy);
  expect_refusal([&] { metrics(mse_loss("y"), Tensor::zeros({2})); }, "is [2], but the model's output is [2,2]");
  expect_refusal([&] { metrics(bce_loss("y"), Tensor::zeros({2, 1})); }, "is [2,1]");
}

TEST(Losses, NextTokenShiftsAndSkipsPaddingOnEitherSide) {
  const Tensor logits = Tensor::normal({2, 4, 5}, 3);
  const Func model = passthrough({2, 4, 5});
  const Metrics shifted = Trainer(model, next_token_loss("ids"), SGD{})
                              .evaluate({{"x", logits},
                                         {"ids", Tensor(Ints{1, 2, 3, 0, 0, 4, 1, 2}, {2, 4})},
                                         {"attention_mask", Tensor(Ints{1, 1, 1, 0, 0, 1, 1, 1}, {2, 4})}});
  const Tensor by_hand(Ints{2, 3, -100, -100, -100, 1, 2, -100}, {2, 4});
  EXPECT_NEAR(shifted.loss, Trainer(model, kLabels, SGD{}).evaluate({{"x", logits}, {"y", by_hand}}).loss, 1e-6);
}

TEST(Losses, AFinalSoftmaxIsUndone) {
  const std::function<Value(const Value&)> endings[] = {
      [](const Value& x) { return softmax(x); }, [](const Value& x) { return log_softmax(x); },
      [](const Value& x) { return flatten(softmax(unsqueeze(x, {2}), 1), 1); }};
  const Trainer plain = trained(mlp(), {}, samples(6));
  for (const auto& ending : endings) {
    for (const Dim& batch : {Dim("batch"), Dim(1)})
      expect_same_weights(trained(mlp(batch, nullptr, ending), {}, samples(6)), plain);
  }
}

TEST(FixedBatch, TrainsOnAnyNumberOfRows) {
  const Trainer dynamic = trained(mlp(), {}, samples(7));
  for (const int fixed : {1, 3, 10}) expect_same_weights(trained(mlp(fixed), {}, samples(7)), dynamic);
  const Feeds flat{{"x", samples(7)[0].value.tensor.to_vector<float>()},
                   {"y", samples(7)[1].value.tensor.to_vector<int>()}};
  expect_same_weights(trained(mlp(1), {}, flat), dynamic);
  expect_same_weights(trained(mlp(1, nullptr, [](const Value& x) { return flatten(x); }), {}, samples(7)), dynamic);
}

TEST(FixedBatch, BatchNormSeesTheWholeBatch) {
  const auto norm = [](const Value& x) { return batch_norm_layer(x, "norm"); };
  expect_same_weights(trained(mlp(1, norm), {}, samples(7)), trained(mlp(Dim("batch"), norm), {}, samples(7)));
  expect_refusal([&] { trained(mlp(2, norm), {}, samples(7)); }, "multiple");
}

TEST(Layers, BatchNormTracksStatisticsUnlessFrozen) {
  const auto model = [](bool frozen) {
    return Func("norm",
                [=](Graph& g) { return batch_norm_layer(g.input("x", {Dim("n"), 1}), "n", {.frozen = frozen}); });
  };
  const Feeds batch{{"x", Tensor(std::vector<float>{1, 5}, {2, 1})}, {"y", {-1.0, 1.0}}};
  for (const auto& [frozen, update] : {std::pair(false, false), {true, true}, {true, false}}) {
    Trainer trainer(model(frozen), mse_loss("y"), SGD{.lr = 0}, {.update_statistics = update});
    const bool tracks = !frozen || update;
    EXPECT_NEAR(trainer.step(batch).loss(), tracks ? 0 : 10, 1e-3);
    const double mean = tracks ? 0.3 : 0, variance = tracks ? 0.9 + 0.8 : 1;
    expect_near(trainer.model().run({batch[0]})[0].to_vector<double>(),
                {(1 - mean) / std::sqrt(variance), (5 - mean) / std::sqrt(variance)}, 1e-4);
  }
}

TEST(Layers, DropoutDependsOnSeedStepCallAndRowButNotInEvaluation) {
  // The loss is the share of elements on which two masks differ, which is a half if they are independent.
  const Loss differences("differences", [](Graph&, const Values& out) { return abs(out[0] - out[1]) / 2; });
  const Feeds ones{{"x", Tensor::full({2, 2000}, 1)}};
  for (const Dim& batch : {Dim("batch"), Dim(1)}) {
    const Func twice("twice", [=](Graph& g) {
      const Value x = passthrough({batch, 2000}).call(g)[0];
      return Values{dropout_layer(x, 0.5, "drop"), dropout_layer(x, 0.5, "drop")};
    });
    const auto losses = [&](const Loss& loss, uint64_t seed) {
      Trainer trainer(twice, loss, SGD{.lr = 0}, {.seed = seed});
      EXPECT_EQ(trainer.evaluate(ones).loss, 0);
      return std::vector{trainer.step(ones).loss(), trainer.step(ones).loss()};
    };
    const std::vector<double> first = losses(differences, 0);
    expect_near(first, {0.5, 0.5}, 0.04);
    EXPECT_NE(first[0], first[1]);
    EXPECT_EQ(losses(differences, 0), first);
    EXPECT_NE(losses(differences, 1), first);
    const Loss across_rows("rows", [](Graph&, const Values& out) { return abs(out[0] - reverse(out[0], {0})) / 2; });
    expect_near(losses(across_rows, 0), {0.5, 0.5}, 0.05);
  }
}

TEST(Lora, AdaptsUnsharedWeightsInEveryOrientationAndMergesExactly) {
  const Func model("model", [](Graph& g) {
    Value x = tanh(dense(g.input("x", {Dim("n"), 5}), "plain", 6));
    x = tanh(matmul(x, transpose(weight(g, "transposed", {7, 6}))));
    x = transpose(tanh(matmul(weight(g, "left", {4, 7}), transpose(x))));
    for (const char* node : {"once", "again"}) {
      const NameScope scope(g, node);
      x = matmul(x, weight(g, "shared", {4, 4}));
    }
    x = matmul(x, weight(g, "tied", {4, 4})) + gather(weight(g, "tied", {4, 4}), g.full({}, 0, DType::I64));
    return softmax(dense(tanh(x), "head", 3));
  });
  const Feeds batch = samples(16);
  Trainer trainer(model, kLabels, AdamW{.lr = 0.05}, {.lora = {.rank = 2, .alpha = 6}});
  const double before = trainer.evaluate(batch).loss;
  EXPECT_NEAR(trainer.step(batch).loss(), before, 1e-6);
  EXPECT_EQ(trained_names(trainer), (Strings{"left.lora_a", "left.lora_b", "plain.w.lora_a", "plain.w.lora_b",
                                             "transposed.lora_a", "transposed.lora_b"}));
  for (int i = 0; i < 10; ++i) trainer.step(batch);
  EXPECT_LT(trainer.evaluate(batch).loss, 0.8 * before);
  EXPECT_NEAR(Trainer(trainer.model(), kLabels, SGD{}).evaluate(batch).loss, trainer.evaluate(batch).loss, 1e-5);

  EXPECT_EQ(trained_names(trained(model, {.train_only = {"left"}, .unfreeze = {"head.b"}, .lora = {2}}, batch, 1)),
            (Strings{"head.b", "left.lora_a", "left.lora_b"}));
  expect_refusal([&] { trained(model, {.train_only = {"left", "head*"}, .lora = {2}}, batch); },
                 "\"head*\" matches nothing that LoRA");
}

TEST(NewHead, ReplacesTheFinalLayerAndIsAlwaysTrained) {
  const Func model = with_new_head(mlp(1, nullptr, [](const Value& x) { return softmax(x); }), 4);
  const Feeds row{samples(1)[0]};
  EXPECT_EQ(model.graph(row).outputs()[0].name, "scores");
  const std::vector<double> probabilities = model.run(row)[0].to_vector<double>();
  EXPECT_NEAR(probabilities.at(0) + probabilities.at(1) + probabilities.at(2) + probabilities.at(3), 1, 1e-6);
  const Trainer trainer = trained(model, {.train_only = {"*d.w"}, .lora = {1}}, samples(4));
  EXPECT_EQ(trained_names(trainer),
            (Strings{"new_head.bias", "new_head.weight", "second.w.lora_a", "second.w.lora_b"}));
  EXPECT_EQ(trainer.trained()[1].type.shape, Shape({6, 4}));
}

TEST(NewHead, IsAppendedAfterPoolingThatRespectsTheMask) {
  const Func encoder("encoder", [](Graph& g) {
    g.input("attention_mask", {Dim("n"), Dim("s")}, DType::I64);
    return tanh(g.input("x", {Dim("n"), Dim("s"), 1}));
  });
  const Feeds batch{{"x", Tensor(std::vector<float>{0.1, 0.2, 9}, {1, 3, 1})},
                    {"attention_mask", Tensor(Ints{1, 1, 0}, {1, 3})}};
  const auto pooled = [&](Pooling pooling) {
    return with_new_head(encoder, 1, {pooling}).with_param("new_head.weight", {1.0}).run(batch)[0].to_vector<double>();
  };
  expect_near(pooled(Pooling::Mean), {(std::tanh(0.1) + std::tanh(0.2)) / 2});
  expect_near(pooled(Pooling::First), {std::tanh(0.1)});
  expect_near(pooled(Pooling::None), {std::tanh(0.1), std::tanh(0.2), 1});
}

}  // namespace
}  // namespace cotan::training_test
