// Several workers in one process. tests/python/test_ranks.py has those in several.
#include <gmock/gmock.h>

#include <set>

#include "support/testing.h"
#include "train/models.h"

namespace cotan::training_test {
namespace {

using cotan::testing::for_each_device;

const Loss kLabels = cross_entropy_loss("y");
const std::vector<Device> kTwo(2, Device::Cpu), kThree(3, Device::Cpu);

Feeds with_ignored_labels(Feeds batch, int64_t count) {
  Ints labels = batch[1].value.tensor.to_vector<int64_t>();
  std::fill_n(labels.begin(), std::min<int64_t>(count, std::ssize(labels)), -100);
  batch[1].value = Tensor(labels, {std::ssize(labels)});
  return batch;
}

/// Batches of many sizes, down to one row. In some, a whole worker's labels are ignored, and in one all are.
void expect_to_follow_one_worker(const Func& model, const Optimizer& optimizer, TrainerOptions options,
                                 double tolerance = 1e-5) {
  Trainer several(model, kLabels, optimizer, options);
  options.devices.clear();
  options.shares.clear();
  options.device = Device::Cpu;
  Trainer one(model, kLabels, optimizer, options);
  const Ints sizes{12, 12, 7, 1, 2};
  for (int step = 0; step < 20; ++step) {
    const Feeds batch = with_ignored_labels(samples(sizes[step % 5], step), step % 3 == 1 ? 6 : 0);
    ASSERT_NEAR(several.step(batch).loss(), one.step(batch).loss(), tolerance) << "step " << step;
  }
  expect_same_weights(several, one, tolerance);
  const Metrics actual = several.evaluate(samples(9), {.batch = 4}), expected = one.evaluate(samples(9));
  EXPECT_NEAR(actual.loss, expected.loss, tolerance);
  EXPECT_EQ(actual.accuracy, expected.accuracy);
}

/// Wide enough for several buckets.
Func deep_model() {
  return {"deep", [](Graph& g) {
            Value x = dense(g.input("x", {Dim("batch"), 5}), "first", 256);
            for (int layer = 0; layer < 4; ++layer) x = x + tanh(dense(x, "layer" + std::to_string(layer), 256) / 16);
            return dense(x, "head", 3) / 16;
          }};
}

std::vector<double> shares_of(const Trainer& trainer) {
  std::vector<double> shares;
  for (const Worker& worker : trainer.workers()) shares.push_back(worker.share);
  return shares;
}

TEST(Workers, TheCpuAndAnyOtherDeviceFollowOneWorker) {
  for_each_device([](Device device) {
    expect_to_follow_one_worker(mlp(), SGD{.lr = 0.1, .momentum = 0.5},
                                {.devices = {Device::Cpu, device}, .shares = {1, 2}});
  });
}

TEST(Workers, FollowOneWorkerUnderEveryOption) {
  const SGD sgd{.lr = 0.1};
  expect_to_follow_one_worker(mlp(), AdamW{.lr = 0.01}, {.devices = kThree}, 1e-4);
  expect_to_follow_one_worker(mlp(), sgd, {.devices = kThree, .shares = {5, 0, 1}});
  expect_to_follow_one_worker(mlp(), sgd, {.clip_norm = 0.1, .accumulate = 2, .devices = kTwo});
  expect_to_follow_one_worker(mlp(), sgd, {.unfreeze = {"head*"}, .lora = {2}, .recompute = true, .devices = kTwo});
  expect_to_follow_one_worker(mlp(), sgd, {.policy = PrecisionPolicy::F64, .devices = kTwo}, 1e-12);
  expect_to_follow_one_worker(mlp(), sgd, {.policy = PrecisionPolicy::AutoMixed, .devices = kTwo}, 5e-3);
  expect_to_follow_one_worker(mlp(2), sgd, {.devices = kThree});
  expect_to_follow_one_worker(deep_model(), sgd, {.devices = kTwo, .shares = {1, 3}});
}

TEST(Workers, FitUsesALastBatchThatIsSmallerThanTheirNumber) {
  Trainer several(mlp(), kLabels, SGD{.lr = 0.1}, {.devices = kThree}), one(mlp(), kLabels, SGD{.lr = 0.1});
  for (Trainer* trainer : {&several, &one}) trainer->fit(samples(13), {.epochs = 3, .batch = 6});
  expect_same_weights(several, one);
}

TEST(Workers, DivideFlatNumbersButNotAnInputWithAnotherAxis) {
  const Func model("scaled", [](Graph& g) {
    return dense(g.input("x", {Dim("batch"), 5}), "head", 3) * sum(g.input("scales", {Dim("n")}));
  });
  Feeds batch = samples(4);
  batch = {{"x", batch[0].value.tensor.to_vector<float>()},
           {"y", batch[1].value.tensor.to_vector<int64_t>()},
           {"scales", {0.1F, 0.2F, 0.3F, 0.4F}}};
  Trainer several(model, kLabels, SGD{}, {.devices = kTwo}), one(model, kLabels, SGD{});
  EXPECT_NEAR(several.step(batch).loss(), one.step(batch).loss(), 1e-6);
}

TEST(Workers, BucketsStartDuringTheBackwardPassAndAreAwaitedAfterIt) {
  for (const auto policy : {PrecisionPolicy::AlwaysF32, PrecisionPolicy::AutoMixed}) {
    for (const bool recompute : {false, true}) {
      Trainer trainer(deep_model(), kLabels, AdamW{}, {.policy = policy, .recompute = recompute, .devices = kTwo});
      std::string order;  // a letter for each run of steps: Products, Starts and Finishes
      for (const Plan::Step& step : trainer.prepare(samples(64)).steps) {
        const bool is_product = step.kernel.starts_with("matmul") || step.kernel.starts_with("gemm");
        const char letter = step.kernel == "all_reduce_start" ? 'S' : (step.kernel == "all_reduce_finish" ? 'F' : 'P');
        if ((letter != 'P' || is_product) && !order.ends_with(letter)) order += letter;
      }
      EXPECT_THAT(order, ::testing::MatchesRegex("(PS){4,5}F"))
          << to_string(policy) << (recompute ? ", recomputing" : "");
    }
  }
}

TEST(Workers, AStepIsSplitWhereTheBackendCannotSum) {
  Trainer trainer(mlp(), kLabels, SGD{}, {.devices = {Device::Reference, Device::Cpu}, .shares = {1, 1}});
  const Plan plan = trainer.profile(samples(4));
  EXPECT_EQ(std::ranges::count(plan.steps, "all_reduce (on the host)", &Plan::Step::kernel), 1);
  EXPECT_TRUE(std::ranges::is_sorted(plan.steps, {}, &Plan::Step::start_seconds));
}

TEST(Workers, DropoutDiffersBetweenThem) {
  // The gradient of each entry is the share of the rows that kept it.
  const Func model("masks", [](Graph& g) {
    return dropout_layer(g.input("x", {Dim("batch"), 64}), 0.5, "drop") * g.param("w", Tensor::zeros({64}));
  });
  const Loss total("total", [](Graph&, const Values& out) { return -sum(out[0], {1}); });
  Trainer trainer(model, total, SGD{.lr = 1}, {.devices = kTwo});
  trainer.step({{"x", Tensor::full({2, 64}, 1)}});
  const std::vector<double> kept = weights_of(trainer)["w"];
  EXPECT_EQ(std::set(kept.begin(), kept.end()), (std::set<double>{0, 1, 2}));
}

TEST(Workers, FollowOneWorkerWhateverTheModelAndLossDoWithRows) {
  using Body = std::function<Value(const Value&)>;
  const auto expect_one_workers = [](const Func& model, const Loss& loss, const Feeds& batch, bool is_divided) {
    Trainer several(model, loss, SGD{.lr = 0.1}, {.devices = kThree, .shares = {1, 3, 2}});
    Trainer one(model, loss, SGD{.lr = 0.1}, {.device = Device::Cpu});
    for (int step = 0; step < 2; ++step) EXPECT_NEAR(several.step(batch).loss(), one.step(batch).loss(), 1e-4);
    expect_same_weights(several, one);
    EXPECT_NEAR(several.evaluate(batch).loss, one.evaluate(batch).loss, 1e-4);
    EXPECT_EQ(shares_of(several)[1], is_divided ? 0.5 : 1);
  };
  for (const Body& mixing :
       std::vector<Body>{[](auto& x) { return cumsum(x, 0); }, [](auto& x) { return x - mean(x, {0}); },
                         [](auto& x) { return batch_norm_layer(x, "norm"); }}) {
    expect_one_workers(mlp(Dim("batch"), mixing), kLabels, samples(7), false);
  }
  const auto own = [](const Body& body) {
    return Loss("own", [=](Graph&, const Values& out) { return body(out[0]); });
  };
  const Feeds inputs{samples(7)[0]};
  expect_one_workers(mlp(), own([](auto& y) { return sum(y * y); }), inputs, true);
  expect_one_workers(mlp(), own([](auto& y) { return mean(y * y) + sum(y.graph().find("head.w")); }), inputs, true);
  expect_one_workers(mlp(),
                     Loss("terms", [](Graph& g, const Values& out) { return LossTerms{sum(out[0]), g.full({}, 1)}; }),
                     inputs, true);
  expect_one_workers(mlp(), own([](auto& y) { return sqrt(mean(y * y)); }), inputs, false);
  const Body contrastive = [](const Value& y) {
    return softmax_cross_entropy_with_logits(matmul(y, transpose(y)), y.graph().iota({y.shape()[0]}));
  };
  expect_one_workers(mlp(), own(contrastive), inputs, false);
}

TEST(Workers, LocalBatchNormUsesEachOnesRowsAndSavesTheMeanOfTheirStatistics) {
  const Func model(
      "norm", [](Graph& g) { return batch_norm_layer(g.input("x", {Dim("batch"), 1}), "norm", {.momentum = 0.5}); });
  Trainer trainer(model, mse_loss("x"), SGD{}, {.devices = kThree, .shares = {2, 0, 3}, .local_statistics = true});
  trainer.step({{"x", Tensor({0.0F, 2.0F, 10.0F, 13.0F, 16.0F}, {5, 1})}});
  expect_near(weights_of(trainer)["norm.running_mean"], {0.5 * (0.4 * 1 + 0.6 * 13)});
  expect_near(weights_of(trainer)["norm.running_var"], {0.5 + 0.5 * (0.4 * 2 + 0.6 * 9)});
}

TEST(Workers, ABadRowOfOneLeavesAllAsTheyWere) {
  for (const Device other : {Device::Cpu, Device::Reference}) {
    const TrainerOptions options{.accumulate = 2, .devices = {Device::Cpu, other}, .shares = {1, 1}};
    const Func model = mlp(Dim("batch"), [](const Value& x) { return batch_norm_layer(x, "norm"); });
    Trainer troubled(model, kLabels, Adam{}, options), untroubled(model, kLabels, Adam{}, options);
    for (int step = 0; step < 4; ++step) {
      const Ints labels = step < 2 ? Ints{0, 1, 2, 7} : Ints{7, 1, 2, 0};
      expect_refusal([&] { troubled.step({samples(4)[0], {"y", Tensor(labels, {4})}}); }, "7");
      EXPECT_EQ(troubled.step(samples(4, step)).loss(), untroubled.step(samples(4, step)).loss());
    }
    EXPECT_EQ(troubled.save_checkpoint(), untroubled.save_checkpoint());
  }
}

TEST(Workers, ALossThatIsNotFiniteOnOneSkipsTheStepOnAll) {
  Trainer several(mlp(), kLabels, SGD{}, {.devices = kTwo}), one(mlp(), kLabels, SGD{});
  Feeds batch = samples(4);
  batch[0].value.tensor.mutable_data<float>().back() = NAN;
  for (Trainer* trainer : {&several, &one}) {
    EXPECT_TRUE(trainer->step(batch).skipped());
    EXPECT_FALSE(trainer->step(samples(4)).skipped());
  }
  expect_same_weights(several, one);
}

TEST(Workers, SharesFollowTheirSpeedsAndStayInTheCheckpoint) {
  const std::vector devices{Device::Reference, Device::Cpu};
  Trainer measured(deep_model(), kLabels, SGD{}, {.devices = devices});
  measured.step(samples(4));
  EXPECT_LT(shares_of(measured)[0], 0.4) << "the interpreter is many times slower";

  Trainer given(mlp(), kLabels, SGD{}, {.devices = devices, .shares = {3, 1}});
  given.step(samples(4));
  const auto after_loading = [&](const TrainerOptions& options) {
    Trainer trainer(mlp(), kLabels, SGD{}, options);
    trainer.load_checkpoint(given.save_checkpoint());
    trainer.step(samples(4));
    return shares_of(trainer);
  };
  expect_near(after_loading({.devices = devices}), {0.75, 0.25});
  expect_near(after_loading({.devices = devices, .shares = {1, 4}}), {0.2, 0.8});
  expect_near(after_loading({.devices = kTwo}), {0.5, 0.5});
}

TEST(Workers, ACheckpointResumesWithAnotherNumberOfThem) {
  Trainer unbroken(mlp(), kLabels, SGD{.momentum = 0.9}, {.accumulate = 2});
  std::vector<std::byte> checkpoint;
  int batch = 0;
  for (const auto& devices : {kTwo, kThree, std::vector<Device>(), kTwo}) {
    Trainer resumed(mlp(), kLabels, SGD{.momentum = 0.9}, {.accumulate = 2, .devices = devices});
    if (batch > 0) resumed.load_checkpoint(checkpoint);
    for (const int end = batch + 3; batch < end; ++batch) {
      EXPECT_NEAR(resumed.step(samples(6, batch)).loss(), unbroken.step(samples(6, batch)).loss(), 1e-5);
    }
    expect_same_weights(resumed, unbroken);
    checkpoint = resumed.save_checkpoint();
  }
}

TEST(Workers, UnlikeDevicesStayTogetherOverALongRun) {
  Trainer several(mlp(), kLabels, SGD{}, {.devices = {Device::Cpu, Device::Reference}, .shares = {1, 1}});
  Trainer one(mlp(), kLabels, SGD{});
  for (Trainer* trainer : {&several, &one}) trainer->fit(samples(4), {.epochs = 260, .batch = 4});
  expect_same_weights(several, one);
}

TEST(Workers, MistakesAreNamed) {
  const auto make = [](const TrainerOptions& options) { return Trainer(mlp(), kLabels, SGD{}, options); };
  expect_refusal([&] { make({.devices = kTwo, .shares = {1, 2, 3}}); }, "3 shares for 2 workers");
  expect_refusal([&] { make({.devices = kTwo, .shares = {1, -1}}); }, "0 or more");
  expect_refusal([&] { make({.devices = kTwo, .shares = {0, 0}}); }, "above 0");
  expect_refusal([&] { make({.device = Device::Cpu, .devices = kTwo}); }, "not both");
  expect_refusal([&] { make({.devices = {Device::Cpu, Device::Cuda.with_index(99)}}); }, "cuda:99 is not available");
  expect_refusal([&] { make({.devices = kTwo}).step(rows_of(samples(4), 0, 0)); }, "no rows");
  expect_refusal([&] { make({.devices = kTwo}).step({samples(4)[0], samples(5)[1]}); }, "\"y\" is [5]");
}

TEST(Workers, OneCardGoesThroughNcclAndTwoOnOneCardDoNot) {
  if (!is_available(Device::Cuda)) GTEST_SKIP() << "there is no CUDA device";
  const TrainerOptions options{.devices = {Device::Cuda}};
  Trainer trainer(deep_model(), kLabels, SGD{}, options);
  ASSERT_TRUE(trainer.workers()[0].uses_nccl) << "is NCCL installed?";
  EXPECT_GT(std::ranges::count(trainer.prepare(samples(8)).steps, "all_reduce (NCCL)", &Plan::Step::kernel), 1);
  expect_to_follow_one_worker(deep_model(), SGD{.lr = 0.1}, options);
  expect_to_follow_one_worker(mlp(), SGD{.lr = 0.1}, {.policy = PrecisionPolicy::F64, .devices = {Device::Cuda}});
  EXPECT_FALSE(Trainer(mlp(), kLabels, SGD{}, {.devices = {Device::Cuda, Device::Cuda}}).workers()[0].uses_nccl);
  expect_to_follow_one_worker(deep_model(), SGD{.lr = 0.1}, {.devices = {Device::Cuda, Device::Cuda}});
}

TEST(StepGraph, TakesTheStepThatTheTrainerWould) {
  Trainer trainer(mlp(), kLabels, Adam{.lr = 0.5});
  trainer.step(samples(4));
  const CompiledGraph step = Session(Device::Cpu).compile(trainer.step_graph(samples(4, 2)));
  Feeds feeds = samples(4, 2);
  feeds.push_back({"training/lr", {0.5}});
  EXPECT_NEAR(step.run(feeds)[0].to_vector<double>()[0], trainer.step(samples(4, 2)).loss(), 1e-6);
  expect_near(step.param("head.w").to_vector<double>(), weights_of(trainer)["head.w"]);
}

}  // namespace
}  // namespace cotan::training_test
