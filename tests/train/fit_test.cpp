// Loops over data, stopping, and checkpoints.
#include <unistd.h>

#include <thread>

#include "cotan/tensor_files.h"
#include "train/models.h"

namespace cotan::training_test {
namespace {

const Loss kLabels = cross_entropy_loss("y");

/// A trainer with every kind of state.
Trainer stateful(uint64_t seed = 0) {
  const Func model =
      mlp(Dim("batch"), [](const Value& x) { return dropout_layer(batch_norm_layer(x, "norm"), 0.3, "drop"); });
  return {model,
          kLabels,
          AdamW{.lr = 0.01},
          {.policy = PrecisionPolicy::AutoMixed,
           .seed = seed,
           .schedule = {.warmup_steps = 2},
           .accumulate = 2,
           .unfreeze = {"head*"},
           .lora = {2}}};
}

class Fit : public testing::Test {
 protected:
  void TearDown() override { std::filesystem::remove_all(folder_); }
  const std::filesystem::path folder_ = testing::TempDir() + "cotan-fit-" + std::to_string(getpid());
};

TEST_F(Fit, UsesEveryRowOnceInEachEpoch) {
  // Each step moves the entries of its rows, and no others, by 1 / rows.
  const Func table("table", [](Graph& g) {
    return gather(g.param("t", Tensor::zeros({7})), g.input("row", {Dim("n")}, DType::I64));
  });
  const Loss total("total", [](Graph&, const Values& out) { return -sum(out[0]); });
  Trainer trainer(table, total, SGD{.lr = 1});
  std::vector<std::vector<double>> after;
  Ints sizes;
  const auto record = [&](const Progress& progress) {
    EXPECT_EQ(progress.total_steps, 6);
    sizes.push_back(progress.samples);
    after.push_back(weights_of(trainer)["t"]);
  };
  EXPECT_TRUE(
      trainer.fit({{"row", std::vector<int32_t>{0, 1, 2, 3, 4, 5, 6}}}, {.epochs = 2, .batch = 3, .on_step = record}));
  EXPECT_EQ(sizes, (Ints{3, 3, 1, 3, 3, 1}));
  expect_near(after[2], std::vector<double>(7, 1));
  expect_near(after[5], std::vector<double>(7, 2));
  for (double& count : after[3]) count = std::round(count - 1);
  EXPECT_NE(after[3], after[0]) << "each epoch has its own order";
}

TEST_F(Fit, AScheduleWithNoLengthEndsWithTheRun) {
  Trainer trainer(mlp(), kLabels, SGD{.lr = 1}, {.schedule = {.decay = Decay::Linear}});
  std::vector<double> rates;
  trainer.fit(samples(4), {.epochs = 2, .batch = 2, .on_step = [&](const Progress& p) { rates.push_back(p.lr); }});
  expect_near(rates, {1, 0.75, 0.5, 0.25});
  expect_refusal([&] { trainer.step(samples(2)); }, "decay_steps");
}

TEST_F(Fit, RefusesDataThatDoesNotLineUp) {
  Trainer trainer(mlp(), kLabels, SGD{});
  expect_refusal([&] { trainer.fit({samples(4)[0], samples(5)[1]}); }, "\"y\" has 5 rows, but \"x\" has 4");
  expect_refusal([&] { trainer.fit(rows_of(samples(4), 0, 0)); }, "no rows");
  expect_refusal([&] { trainer.fit({{"x", Tensor::zeros({4, 5}, DType::U8)}, samples(4)[1]}); }, "normalise");
}

TEST_F(Fit, AStoppedRunResumesToTheSameBits) {
  const Feeds data = samples(22);
  Trainer unbroken = stateful();
  unbroken.fit(data, {.epochs = 3, .batch = 4});
  for (const int64_t last_step : {1, 3, 5}) {
    std::filesystem::remove_all(folder_);
    std::stop_source source;
    const auto stop_in_time = [&](const Progress& progress) {
      if (progress.step == last_step) source.request_stop();
    };
    Trainer stopped = stateful();
    EXPECT_FALSE(stopped.fit(
        data, {.epochs = 2, .batch = 4, .checkpoint = folder_, .stop = source.get_token(), .on_step = stop_in_time}));
    EXPECT_EQ(stopped.steps(), last_step);
    EXPECT_TRUE(stateful().fit(data, {.epochs = 2, .batch = 4, .checkpoint = folder_}));
    Trainer extended = stateful();
    extended.fit(data, {.epochs = 3, .batch = 4, .checkpoint = folder_});
    EXPECT_EQ(weights_of(extended), weights_of(unbroken));
    stopped.fit(data, {.epochs = 3, .batch = 4});
    EXPECT_EQ(weights_of(stopped), weights_of(unbroken));
  }
}

TEST_F(Fit, ASourceOnAnotherThreadMayFillOneBufferAndFailAndBeResumed) {
  const Feeds data = samples(24);
  int64_t failing_batch = 3;
  const auto start = [&, caller = std::this_thread::get_id()](const EpochStart& where) {
    return [&, next = where.skip, buffer = Tensor::empty({4, 5})]() mutable -> std::optional<Batch> {
      EXPECT_NE(std::this_thread::get_id(), caller);
      if (next == failing_batch) throw Error(ErrorKind::BadFile, "no such row");
      if (next == 6) return std::nullopt;
      const Feeds rows = rows_of(data, 4 * next, 4 * (next + 1));
      ++next;
      std::ranges::copy(rows[0].value.tensor.data<float>(), buffer.mutable_data<float>().begin());
      return Batch{{{"x", buffer}, rows[1]}};
    };
  };
  const auto make = [] { return Trainer(mlp(), kLabels, Adam{.lr = 0.01}, {.accumulate = 2}); };
  const BatchSource source(start, 6);
  expect_refusal([&] { make().fit(source, {.epochs = 2, .checkpoint = folder_}); }, "no such row");

  failing_batch = -1;
  Trainer resumed = make(), unbroken = make();
  Ints sizes;
  const auto record = [&](const Progress& progress) { sizes.push_back(progress.samples); };
  resumed.fit(source, {.epochs = 2, .checkpoint = folder_, .on_step = record});
  EXPECT_EQ(sizes, (Ints{4, 8, 8, 8, 8})) << "the checkpoint has half of the second update";
  unbroken.fit(data, {.epochs = 2, .batch = 4, .shuffle = false});
  EXPECT_EQ(weights_of(resumed), weights_of(unbroken));
  EXPECT_EQ(resumed.evaluate(source).loss, unbroken.evaluate(data, {.batch = 4}).loss);
}

TEST_F(Fit, ASecondFitWithTheSameFolderKeepsTheStepsTakenSince) {
  Trainer saving = stateful(), unsaved = stateful();
  saving.fit(samples(8), {.batch = 4, .shuffle = false, .checkpoint = folder_});
  unsaved.fit(samples(8), {.batch = 4, .shuffle = false});
  for (Trainer* trainer : {&saving, &unsaved}) {
    for (int i = 0; i < 4; ++i) trainer->step(samples(4, i));
  }
  const auto check = [](const Progress& progress) { EXPECT_EQ(progress.total_steps, 4); };
  saving.fit(samples(8), {.epochs = 2, .batch = 4, .shuffle = false, .checkpoint = folder_, .on_step = check});
  unsaved.fit(samples(8), {.batch = 4, .shuffle = false});
  EXPECT_EQ(saving.steps(), 4);
  EXPECT_EQ(weights_of(saving), weights_of(unsaved));
}

TEST_F(Fit, ACheckpointInBytesHoldsAnUnfinishedAccumulation) {
  Trainer first = stateful(), second = stateful();
  for (int i = 0; i < 3; ++i) first.step(samples(4, i));
  first.set_lr(0.5);
  second.load_checkpoint(first.save_checkpoint());
  for (int i = 3; i < 8; ++i) EXPECT_EQ(first.step(samples(5, i)).loss(), second.step(samples(5, i)).loss());
  EXPECT_EQ(first.save_checkpoint(), second.save_checkpoint());
}

TEST_F(Fit, RefusesTheCheckpointOfAnotherRun) {
  const FitOptions options{.epochs = 2, .batch = 4, .checkpoint = folder_};
  const auto resume = [&](const Func& model, const Optimizer& optimizer, const TrainerOptions& settings,
                          const Feeds& data) { Trainer(model, kLabels, optimizer, settings).fit(data, options); };
  resume(mlp(), SGD{}, {}, samples(8));
  expect_refusal([&] { resume(mlp(), SGD{}, {}, samples(8, 2)); }, "the data \"x\" differs");
  expect_refusal([&] { resume(mlp(), SGD{.lr = 0.5}, {}, samples(8)); },
                 "learning rate differs: it has 0.01, and this run has 0.5");
  expect_refusal([&] { resume(mlp(), Adam{.lr = 0.01}, {}, samples(8)); }, "optimizer differs");
  expect_refusal([&] { resume(mlp(), SGD{}, {.seed = 1}, samples(8)); }, "seed differs");
  expect_refusal([&] { resume(mlp().with_param("head.b", {1, 2, 3}), SGD{}, {}, samples(8)); },
                 "parameter \"head.b\" differs");
  expect_refusal([&] { resume(mlp(Dim("batch"), relu), SGD{}, {}, samples(8)); }, "the model differs");
  Trainer trainer(mlp(), kLabels, SGD{});
  expect_refusal([&] { trainer.fit(samples(8), {.batch = 2, .checkpoint = folder_}); }, "batch size differs");
  expect_refusal([&] { trainer.fit(samples(8), {.batch = 4, .checkpoint = folder_}); }, "already past epoch 1");
}

TEST_F(Fit, RefusesADamagedCheckpointAndStaysAsItWas) {
  Trainer trainer(mlp(), kLabels, Adam{});
  trainer.step(samples(4));
  const TensorFile early = load_tensors(trainer.save_checkpoint());
  trainer.step(samples(4));
  const std::vector<std::byte> before = trainer.save_checkpoint();
  const std::pair<std::function<void(TensorFile&)>, const char*> damages[] = {
      {[](TensorFile& file) { file.metadata.clear(); }, "not a cotan checkpoint"},
      {[](TensorFile& file) { file.metadata["version"] = "2"; }, "version 2"},
      {[](TensorFile& file) { file.metadata["position"] = "{}"; }, "damaged"},
      {[](TensorFile& file) { file.tensors.erase("second.w"); }, "lacks \"second.w\""},
      {[](TensorFile& file) { file.tensors["second.w"] = Tensor::zeros({2}); }, "is f32[2]"}};
  for (const auto& [damage, message] : damages) {
    TensorFile file = early;
    damage(file);
    expect_refusal([&] { trainer.load_checkpoint(to_safetensors(file)); }, message);
  }
  EXPECT_EQ(trainer.save_checkpoint(), before);
}

}  // namespace
}  // namespace cotan::training_test
