// What `fit` does when it is called again, when it can learn nothing, and when its checkpoint fails.
#include <gmock/gmock.h>
#include <sys/resource.h>

#include "formats/file.h"
#include "train/models.h"

namespace cotan::training_test {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

Trainer make_trainer() { return {mlp(), cross_entropy_loss("y"), Adam{.lr = 0.01}}; }

Feeds spoiled(int64_t rows) { return {{"x", Tensor::full({rows, 5}, NAN)}, samples(rows)[1]}; }

class FitAgain : public ::testing::Test {
 protected:
  FitOptions with_folder(int64_t epochs) {
    const auto keep = [this](const std::string& message) { warnings_.push_back(message); };
    return {.epochs = epochs, .batch = 4, .checkpoint = scratch_ / "run", .on_warning = keep};
  }

  const ScratchFolder scratch_{::testing::TempDir()};
  std::vector<std::string> warnings_;
};

TEST_F(FitAgain, TrainsWithAFolderAsWithout) {
  Trainer saving = make_trainer(), unsaved = make_trainer();
  for (const uint64_t seed : {1, 1, 1, 2}) {
    saving.fit(samples(8, seed), with_folder(2));
    unsaved.fit(samples(8, seed), {.epochs = 2, .batch = 4});
  }
  EXPECT_EQ(saving.steps(), 16);
  EXPECT_EQ(weights_of(saving), weights_of(unsaved));
  EXPECT_TRUE(warnings_.empty());
}

TEST_F(FitAgain, AStoppedSecondCallIsResumedByItsTrainerOrByAskingForAllEpochs) {
  Trainer unbroken = make_trainer(), stopped = make_trainer(), resumed = make_trainer();
  for (int call = 0; call < 2; ++call) unbroken.fit(samples(8), {.epochs = 2, .batch = 4});
  std::stop_source source;
  FitOptions stopping = with_folder(2);
  stopping.stop = source.get_token();
  stopping.on_step = [&](const Progress& progress) {
    if (progress.step == 5) source.request_stop();
  };
  EXPECT_TRUE(stopped.fit(samples(8), stopping));
  EXPECT_FALSE(stopped.fit(samples(8), stopping));

  expect_refusal([&] { resumed.fit(samples(8), with_folder(2)); }, "ask for 3 or more in all");
  resumed.fit(samples(8), with_folder(4));
  EXPECT_EQ(weights_of(resumed), weights_of(unbroken));
  stopped.fit(samples(8), {.epochs = 2, .batch = 4});
  EXPECT_EQ(weights_of(stopped), weights_of(unbroken));
}

TEST_F(FitAgain, AFinishedRunIsLoadedWithAWarning) {
  Trainer first = make_trainer(), second = make_trainer();
  first.fit(samples(8), with_folder(2));
  EXPECT_TRUE(second.fit(samples(8), with_folder(2)));
  EXPECT_EQ(weights_of(second), weights_of(first));
  EXPECT_THAT(warnings_, ElementsAre(HasSubstr("all 4 steps done")));
  second.fit(samples(8), with_folder(2));
  EXPECT_EQ(second.steps(), 8);
}

TEST_F(FitAgain, ARunThatSkipsEveryStepEndsEarlyAndLeavesNoCheckpoint) {
  Trainer trainer = make_trainer();
  expect_refusal([&] { trainer.fit(spoiled(8), with_folder(1)); }, "every step was skipped, 2 in all");
  expect_refusal([&] { trainer.fit(spoiled(8), with_folder(1'000'000)); }, "every step was skipped, 100 in all");
  EXPECT_TRUE(make_trainer().fit(samples(8), with_folder(1)));
}

TEST_F(FitAgain, GoodRowsThatComeLateInTheFileAreReached) {
  Feeds data = samples(120);
  const Tensor x = data[0].value.tensor.clone();
  std::ranges::fill(x.rows(0, 119).mutable_data<float>(), NAN);
  data[0].value = x;
  EXPECT_TRUE(make_trainer().fit(data, {.batch = 1, .shuffle = false}));
}

TEST_F(FitAgain, AListenerThatThrowsLeavesACheckpoint) {
  FitOptions options = with_folder(1);
  options.on_step = [](const Progress&) { throw Error(ErrorKind::BadFile, "no log"); };
  expect_refusal([&] { make_trainer().fit(samples(8), options); }, "no log");
  Trainer resumed = make_trainer();
  resumed.load_checkpoint(options.checkpoint / "checkpoint.safetensors");
  EXPECT_EQ(resumed.steps(), 1);
}

TEST_F(FitAgain, ALimitOnFileSizeCostsOnlyTheCheckpoint) {
  // A first checkpoint compiles, and NVIDIA's libraries may then write files of their own.
  Trainer earlier = make_trainer();
  earlier.step(samples(4));
  earlier.save_checkpoint();

  Trainer trainer = make_trainer();
  trainer.prepare(samples(4));
  rlimit usual{};
  getrlimit(RLIMIT_FSIZE, &usual);
  const rlimit small{100, usual.rlim_max};
  FitOptions options = with_folder(1);
  options.on_epoch = [&](const Progress&) { setrlimit(RLIMIT_FSIZE, &small); };
  const auto warn = options.on_warning;
  options.on_warning = [&](const std::string& message) {
    setrlimit(RLIMIT_FSIZE, &usual);
    warn(message);
  };
  EXPECT_TRUE(trainer.fit(samples(8), options));
  setrlimit(RLIMIT_FSIZE, &usual);
  EXPECT_THAT(warnings_, ElementsAre(HasSubstr("File too large")));
}

TEST_F(FitAgain, SpoiledWeightsAreNeverHandedOut) {
  const Optimizer spoiler("spoiler", 1, [](ParamStep& step) { return step.param / (step.lr - 1); });
  Trainer trainer(mlp(), cross_entropy_loss("y"), spoiler);
  trainer.step(samples(4));
  expect_refusal([&] { trainer.weights(); }, "not finite");
  expect_refusal([&] { trainer.model(); }, "not finite");
  expect_refusal([&] { trainer.save_checkpoint(); }, "not finite");
}

TEST_F(FitAgain, AWeightThatCameWithAnInfinityMayKeepIt) {
  const Func masked("masked", [](Graph& g) {
    return dense(g.input("x", {Dim("batch"), 5}), "head", 4) + g.param("bias", Tensor({0.F, 0.F, 0.F, -INFINITY}, {4}));
  });
  Trainer trainer(masked, cross_entropy_loss("y"), SGD{}, {.unfreeze = {"bias"}});
  trainer.fit(samples(8), with_folder(1));
  EXPECT_EQ(weights_of(trainer)["bias"][3], -INFINITY);
}

}  // namespace
}  // namespace cotan::training_test
