// Training on a card.
#include "backends/cuda/on_a_card.h"
#include "cotan/layers.h"
#include "cotan/trainer.h"
#include "runtime/registry.h"

namespace cotan::cuda {
namespace {

/// Says how much of the first card is free, or why that cannot be told.
[[noreturn]] void tell_free_bytes() {
  try {
    std::fputs(free_device_bytes(Device::Cuda) > 0 ? "some bytes are free" : "nothing is free", stderr);
  } catch (const Error& error) {
    std::fputs(error.what(), stderr);
  }
  std::_Exit(0);
}

TEST(CudaMemory, MayBeTheFirstThingThatAProcessAsksAbout) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");  // a fresh process, in which nothing has started the driver
  EXPECT_EXIT(tell_free_bytes(), ::testing::ExitedWithCode(0), "some bytes are free|cuda is not available");
}

TEST_F(OnACard, TrainingFollowsCpuAndACheckpointMovesBothWays) {
  const Func model("net", [](Graph& graph) {
    const Value x =
        conv2d(graph.input("x", {16, 3, 8, 8}), graph.param("filter", Tensor::normal({8, 3, 3, 3}, 1, 0.2)));
    return matmul(flatten(gelu(batch_norm_layer(x, "norm")), 1), graph.param("w", Tensor::normal({288, 5}, 2, 0.05)));
  });
  const auto trainer_on = [&](Device device) {
    return Trainer(model, mse_loss("y"), AdamW{.lr = 1e-2}, {.device = device});
  };
  const Feeds batch{{"x", Tensor::normal({16, 3, 8, 8}, 3)}, {"y", Tensor::normal({16, 5}, 4)}};
  Trainer steady = trainer_on(Device::Cpu), moving = trainer_on(Device::Cuda);
  for (const Device next : {Device::Cpu, Device::Cuda, Device::Cpu}) {
    for (int step = 0; step < 4; ++step) EXPECT_NEAR(moving.step(batch).loss(), steady.step(batch).loss(), 1e-4);
    const std::vector<std::byte> checkpoint = moving.save_checkpoint();
    moving = trainer_on(next);
    moving.load_checkpoint(checkpoint);
  }
}

TEST_F(OnACard, AStepWithALabelOutOfRangeIsReportedAndChangesNoWeight) {
  const Tensor first = Tensor::normal({3, 4}, 1);
  const Func model("layer", [=](Graph& graph) { return matmul(graph.input("x", {2, 3}), graph.param("w", first)); });
  Trainer trainer(model, cross_entropy_loss("labels"), AdamW{.lr = 0.1}, {.device = Device::Cuda});
  const Feeds batch{{"x", Tensor::normal({2, 3}, 2)}, {"labels", {1, 4}}};
  EXPECT_TRUE(testing::fails_with("index 4 is out of range", [&] { trainer.step(batch).loss(); }));
  EXPECT_TRUE(testing::holds(trainer.weights()[0].value.tensor, first.to_vector<double>()));
}

}  // namespace
}  // namespace cotan::cuda
