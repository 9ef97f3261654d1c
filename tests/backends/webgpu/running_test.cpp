// Tensors, runs and training on an adapter.
#include <future>

#include "backends/webgpu/on_an_adapter.h"
#include "backends/webgpu/queue.h"
#include "cotan/layers.h"
#include "cotan/trainer.h"

namespace cotan::webgpu {
namespace {

using namespace cotan::testing;

TEST_F(OnAnAdapter, AutoPicksItOnlyIfItIsRealAndThereIsNoCuda) {
  const bool is_best = !webgpu_backend().status()[0].emulated && !is_available(Device::Cuda);
  EXPECT_EQ(Session(Device::Auto).device() == Device::Gpu, is_best);
}

TEST_F(OnAnAdapter, SlicesThatShareWordsServeAsInputsParametersAndOutputs) {
  const Tensor bytes = Tensor({1, 2, 3, 4, 5, 6, 7, 8, 9}, {9}).cast(DType::U8).to(Device::Gpu);
  const Tensor target = Tensor::full({7}, 99, DType::U8).to(Device::Gpu);
  CompiledGraph add = Session(Device::Gpu).compile(graph_of([](Graph& g) -> Values {
    return {g.input("x", {3}, DType::U8) + g.param("w", {3}, DType::U8)};
  }));
  add.set_param("w", bytes.frozen().rows(6, 9));
  add.run({{"x", bytes.rows(1, 4)}}, std::vector{target.rows(2, 5)});
  EXPECT_TRUE(holds(target, {99, 99, 9, 11, 13, 99, 99}));
  EXPECT_TRUE(holds(bytes.rows(3, 6).clone(), {4, 5, 6}));

  float host = 0;
  EXPECT_TRUE(
      fails_with("cannot be wrapped", [&] { Tensor::wrap(&host, {{1}, DType::F32}, {}, Device::Gpu).item<float>(); }));
}

TEST_F(OnAnAdapter, RunsThatAreQueuedKeepTheirOwnInputsAndFaults) {
  const CompiledGraph lookup = Session(Device::Gpu).compile(graph_of([](Graph& g) -> Values {
    return {gather(g.param("table", Tensor({10.F, 20.F, 30.F}, {3})), g.input("index", {1}, DType::I64))};
  }));
  std::vector<Tensor> results;
  for (const int index : {0, 1, 2, 0, 7, 1, 2}) results.push_back(lookup.run({{"index", {index}}})[0]);
  EXPECT_TRUE(fails_with("index 7 is out of range for an axis of size 3", [&] { results[4].item<float>(); }));
  for (const int at : {0, 1, 2, 3}) EXPECT_EQ(results[at].item<float>(), 10 * (1 + at % 3));
  EXPECT_EQ(results[6].item<float>(), 30);
}

TEST_F(OnAnAdapter, ABadIndexIsReportedByWhatIsComputedFromItsResultOnAnotherThread) {
  const Func lookup("lookup",
                    [](Graph& g) { return gather(g.iota({3}, 0, DType::I32), g.input("at", {1}, DType::I32)); });
  const Func doubled("doubled", [](Graph& g) { return g.input("x", {1}, DType::I32) * 2; });
  const auto work = [&] {
    return doubled.run_on(Device::Gpu, {{"x", lookup.run_on(Device::Gpu, {{"at", {7}}})[0]}})[0];
  };
  const Tensor later = std::async(std::launch::async, work).get();
  EXPECT_TRUE(fails_with("index 7 is out of range", [&] { later.item<int>(); }));
}

TEST_F(OnAnAdapter, AProfileTimesEachStepWithOrWithoutTimestamps) {
  const auto expect_times = [] {
    const CompiledGraph compiled = Session(Device::Gpu).compile(graph_of([](Graph& g) -> Values {
      const Value x = g.input("x", {32, 32});
      return {matmul(exp(x), x)};
    }));
    const Plan plan = compiled.profile({{"x", Tensor::normal({32, 32}, 1)}});
    ASSERT_EQ(plan.steps.size(), 2);
    for (const Plan::Step& step : plan.steps) EXPECT_TRUE(step.seconds > 0 && step.seconds < 100) << step.seconds;
  };
  expect_times();
  const ScopedAbilities poor({});
  expect_times();
}

TEST_F(OnAnAdapter, TrainingFollowsCpuWithOneSubmissionForEachStep) {
  const Func model("net", [](Graph& graph) {
    const Value x =
        conv2d(graph.input("x", {16, 3, 8, 8}), graph.param("filter", Tensor::normal({8, 3, 3, 3}, 1, 0.2)));
    return matmul(flatten(gelu(batch_norm_layer(x, "norm")), 1), graph.param("w", Tensor::normal({288, 5}, 2, 0.05)));
  });
  const Feeds batch{{"x", Tensor::normal({16, 3, 8, 8}, 3)}, {"y", Tensor::normal({16, 5}, 4)}};
  Trainer on_cpu(model, mse_loss("y"), AdamW{.lr = 1e-2}, {.device = Device::Cpu});
  Trainer on_gpu(model, mse_loss("y"), AdamW{.lr = 1e-2}, {.device = Device::Gpu});
  for (int step = 0; step < 6; ++step) {
    const uint64_t before = Queue::of(Device::Gpu).gpu().submissions();
    const StepResult result = on_gpu.step(batch);
    if (step > 0) {
      EXPECT_EQ(Queue::of(Device::Gpu).gpu().submissions(), before + 1);
    }
    EXPECT_NEAR(result.loss(), on_cpu.step(batch).loss(), 1e-4);
  }
}

TEST_F(OnAnAdapter, AStepWithALabelOutOfRangeIsReportedAndChangesNoWeight) {
  const Tensor first = Tensor::normal({3, 4}, 1);
  const Func model("layer", [=](Graph& graph) { return matmul(graph.input("x", {2, 3}), graph.param("w", first)); });
  Trainer trainer(model, cross_entropy_loss("labels"), AdamW{.lr = 0.1}, {.device = Device::Gpu});
  const Feeds batch{{"x", Tensor::normal({2, 3}, 2)}, {"labels", {1, 4}}};
  EXPECT_TRUE(fails_with("index 4 is out of range", [&] { trainer.step(batch).loss(); }));
  EXPECT_TRUE(holds(trainer.weights()[0].value.tensor, first.to_vector<double>()));
}

}  // namespace
}  // namespace cotan::webgpu
