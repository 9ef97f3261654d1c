// What is particular to Core ML: its refusals, its boundary, its compute units, its cache, and training through it.
#include "cotan/coreml.h"

#include <fstream>

#include "support/replay_runner.h"
#include "support/testing.h"
#include "train/models.h"

namespace cotan {
namespace {

using namespace cotan::testing;
namespace fs = std::filesystem;

Graph graph_of(const std::function<Value(Graph&)>& build) {
  Graph graph;
  graph.set_outputs({build(graph)});
  return graph;
}

Graph layer(DType dtype = DType::F32) {
  return graph_of([&](Graph& g) {
    return silu(matmul(g.input("x", {2, 3}, dtype), g.param("W", Tensor::normal({3, 4}, 1, 1, dtype))));
  });
}

int count_steps(const Graph& graph, const std::string& kernel) {
  const Plan plan = Session(Device::Ane).compile(graph).plan();
  return static_cast<int>(std::ranges::count(plan.steps, kernel, &Plan::Step::kernel));
}

TEST(CoreMlSupport, IsAnsweredOnEverySystem) {
  EXPECT_TRUE(supports_graph(Device::Ane, grad_with_loss(layer(), {"W"}), PrecisionPolicy::AutoMixed));
  EXPECT_TRUE(supports(Device::Ane, OpKind::AdaLayerNormBackward));
  EXPECT_FALSE(supports_graph(Device::Ane, layer(), PrecisionPolicy::AutoMixedBf16));
  const Graph wide = graph_of([](Graph& g) {
    const Value x = g.input("x", {2});
    const NameScope scope(g, "precise");
    return exp(cast(x, DType::F64));
  });
  const UnsupportedOp refused = first_unsupported_op(Device::Ane, wide).value_or(UnsupportedOp{});
  EXPECT_EQ(refused.name, "precise");
  EXPECT_EQ(refused.reason, "Core ML has no f64");
  EXPECT_TRUE(fails_with("precise", [&] { save_coreml(wide, "never.mlpackage"); }, ErrorKind::Unsupported));
}

TEST(CoreMlSupport, WithoutTheFrameworkTheDeviceSaysWhatItNeeds) {
  if (coreml::current_runner()) GTEST_SKIP() << "Core ML is there";
  EXPECT_FALSE(is_available(Device::Ane));
  EXPECT_TRUE(fails_with("needs macOS", [] { Session(Device::Ane).compile(layer()); }, ErrorKind::Device));
}

TEST(CoreMlOutputs, AreCopiedByTheirStrides) {
  const std::vector<float> padded{1, 2, 3, 0, 4, 5, 6, 0};
  const auto copy = [&](const Ints& strides) {
    return coreml::copy_strided(std::as_bytes(std::span(padded)), {{2, 3}, DType::F32}, strides);
  };
  EXPECT_TRUE(holds(copy({4, 1}), {1, 2, 3, 4, 5, 6}));
  EXPECT_TRUE(holds(copy({1, 2}), {1, 3, 4, 2, 0, 5}));
  EXPECT_TRUE(fails_with("strides", [&] { copy({6, 1}); }, ErrorKind::Device));
}

class CoreMl : public ::testing::Test {
 protected:
  static void expect_like_reference(const Graph& graph, const Feeds& feeds) {
    EXPECT_TRUE(close(run(Device::Ane, graph, feeds), run(Device::Reference, graph, feeds)));
  }

  ReplayRunner runner;
  const Feeds x{{"x", Tensor::normal({2, 3}, 2)}};
};

TEST_F(CoreMl, ComputeUnitsFollowThePrecisionUnlessGiven) {
  const auto units = [&](const Session& session, DType dtype = DType::F32) {
    run(session, grad_with_loss(layer(dtype), {"W"}), {{"x", Tensor::normal({2, 3}, 2, 1, dtype)}});
    return runner.last_units;
  };
  const Session ane(Device::Ane);
  EXPECT_EQ(units(ane), ComputeUnits::CpuAndGpu);
  EXPECT_EQ(units(ane, DType::F16), ComputeUnits::CpuAndNeuralEngine);
  EXPECT_EQ(units(ane.with_policy(PrecisionPolicy::AutoMixed)), ComputeUnits::CpuAndNeuralEngine);
  EXPECT_EQ(units(ane.with_compute_units(ComputeUnits::All)), ComputeUnits::All);
}

TEST_F(CoreMl, APackageIsCompiledOnceAndAgainIfItsEntryIsDamaged) {
  for (int turn = 0; turn < 2; ++turn) expect_like_reference(layer(), x);
  EXPECT_EQ(runner.compilations, 1);
  for (const auto& entry : fs::directory_iterator(runner.cache / "coreml")) fs::remove(entry.path() / "Manifest.json");
  expect_like_reference(layer(), x);
  EXPECT_EQ(runner.compilations, 2);
}

TEST_F(CoreMl, AReplacedWeightCostsOneMoreCompilation) {
  CompiledGraph found = Session(Device::Ane).compile(layer()), wanted = Session(Device::Reference).compile(layer());
  for (uint64_t seed = 5; seed < 9; ++seed) {
    EXPECT_TRUE(close(found.run(x), wanted.run(x)));
    for (CompiledGraph* each : {&found, &wanted}) each->set_param("W", Tensor::normal({3, 4}, seed));
  }
  EXPECT_EQ(runner.compilations, 2);
}

TEST_F(CoreMl, ScalarsHighRanksAndForbiddenNamesAreAdapted) {
  Graph graph;
  const Value deep = graph.input("0/deep input", {2, 1, 3, 2, 2, 3, 2}), gain = graph.input("tensor", {});
  graph.add_output("caf\xc3\xa9", transpose(deep * gain, {6, 4, 2, 0, 1, 3, 5}));
  graph.add_output("caf__", sum(deep));
  graph.add_output("program", gain);
  expect_like_reference(graph, seed_graph(graph));
}

TEST_F(CoreMl, AnI64IsNarrowedOnlyWhereItFits) {
  const Graph graph = graph_of([](Graph& g) {
    const Value ids = g.input("ids", {2}, DType::I64);
    const NameScope scope(g, "square");
    return ids * ids;
  });
  const auto square = [&](int64_t id) { return run(Device::Ane, graph, {{"ids", Tensor(Ints{-3, id}, {2})}})[0]; };
  EXPECT_TRUE(holds(square(40000), {9, 16e8}));
  EXPECT_TRUE(fails_with("square", [&] { square(70000); }, ErrorKind::Unsupported));
  EXPECT_TRUE(fails_with("\"ids\"", [&] { square(int64_t{1} << 40); }, ErrorKind::Unsupported));
}

TEST_F(CoreMl, BackwardOpsTakeItsOwnForms) {
  const Graph cnn = graph_of([](Graph& g) {
    const Value y = conv2d(g.input("x", {2, 3, 8, 8}), g.param("W", Tensor::normal({4, 3, 3, 3}, 1)));
    return layer_norm(maxpool2d(y, {.window = {2, 2}, .stride = {2, 2}}), g.input("gamma", {3}), g.input("beta", {3}));
  });
  const Graph gradient = grad_with_loss(cnn, {"x", "W"});
  EXPECT_EQ(count_steps(gradient, "max_pool"), 1);
  EXPECT_EQ(count_steps(gradient, "conv_transpose"), 0);
  EXPECT_EQ(count_steps(gradient, "conv"), 3);
  EXPECT_EQ(count_steps(gradient, "layer_norm"), 1);
  EXPECT_EQ(count_steps(gradient, "scatter") + count_steps(gradient, "scatter_along_axis"), 0);
}

TEST_F(CoreMl, ThePredictionHasTheWorkOfTheWholeGraph) {
  const Graph graph = graph_of([](Graph& g) {
    const Value y = conv(g.input("x", {1, 2, 6, 6}), g.input("a", {4, 2, 3, 3}));
    return matmul(transpose(reshape(y, {4, 16})), g.input("b", {4, 7}));
  });
  const Plan plan = Session(Device::Ane).compile(graph).plan();
  double flops = 0;
  for (const Plan::Step& op : std::span(plan.steps).first(plan.steps.size() - 1)) flops += op.flops;
  EXPECT_EQ(flops, 2 * (64 * 18 + 16 * 7 * 4));
  EXPECT_EQ(plan.steps.back().flops, flops);
  EXPECT_EQ(plan.steps.back().bytes, sizeof(float) * (72 + 72 + 28 + 112));
}

TEST_F(CoreMl, TenStepsOfASmallCnnFollowTheCpuWithOneCompilation) {
  using namespace cotan::training_test;
  const Func cnn("cnn", [](Graph& g) {
    Value y = g.input("x", {Dim("batch"), 1, 12, 12});
    for (const char* name : {"first", "second"}) {
      y = conv2d(y, weight(g, name, {4, y.shape()[1], 3, 3}), {.padding = {1}});
      y = maxpool2d(relu(batch_norm_layer(y, std::string(name) + ".norm")), {.window = {2, 2}, .stride = {2, 2}});
    }
    return dense(dropout_layer(reshape(y, {-1, 36}), 0.2, "dropout"), "head", 3);
  });
  const auto trainer = [&](Device device) {
    return Trainer(cnn, cross_entropy_loss("y"), AdamW{.lr = 1e-2}, {.device = device});
  };
  Trainer replayed = trainer(Device::Ane), cpu = trainer(Device::Cpu);
  const Feeds batch{{"x", Tensor::normal({6, 1, 12, 12}, 1)}, {"y", Tensor(Ints{0, 1, 2, 2, 1, 0}, {6})}};
  std::vector<double> found, wanted;
  for (int step = 0; step < 10; ++step) {
    found.push_back(replayed.step(batch).loss());
    wanted.push_back(cpu.step(batch).loss());
  }
  expect_near(found, wanted, 1e-4);
  EXPECT_LT(found.back(), found.front() / 2);
  EXPECT_EQ(runner.compilations, 1);
}

TEST_F(CoreMl, SavingReplacesAPackageAndNothingElse) {
  const fs::path package = runner.cache / "model.mlpackage", other = runner.cache / "notes.mlpackage";
  save_coreml(layer(), package);
  save_coreml(grad_with_loss(layer(), {"W"}), package);
  const auto model = runner.load(package, ComputeUnits::All);
  const std::vector<coreml::Model::Input> inputs{
      {"x", x[0].value.tensor}, {"W", layer().params()[0].value}, {"d_output", Tensor::full({2, 4}, 1)}};
  EXPECT_TRUE(close(model->predict(inputs, {"grad_W"})[0], run(Device::Cpu, grad_with_loss(layer(), {"W"}), x)[1]));

  fs::create_directory(other);
  std::ofstream(other / "notes.txt") << "keep";
  EXPECT_TRUE(fails_with("no Core ML package", [&] { save_coreml(layer(), other); }, ErrorKind::BadFile));
  EXPECT_TRUE(fs::exists(other / "notes.txt"));
}

}  // namespace
}  // namespace cotan
