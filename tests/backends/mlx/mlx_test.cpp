// The mlx device, where MLX's rules differ from ours and the shared tests do not reach.
#include <gmock/gmock.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cmath>
#include <future>
#include <random>

#include "backends/mlx/loader.h"
#include "cotan/layers.h"
#include "cotan/trainer.h"
#include "support/random_graph.h"
#include "support/testing.h"

namespace cotan::mlx {
namespace {

using namespace cotan::testing;
using ::testing::Contains;
using ::testing::HasSubstr;
using ::testing::Not;

class OnMlx : public ::testing::Test {
 protected:
  void SetUp() override {
    if (device_status().available) return;
    ASSERT_FALSE(is_named(Device::Mlx)) << device_status().detail;
    GTEST_SKIP() << device_status().detail;
  }
};

Tensor numbers(const std::vector<double>& values, DType dtype = DType::F32) {
  return Tensor(values, {std::ssize(values)}).cast(dtype);
}

/// Integers are equal, and floats within `tolerance` or both NaN.
void expect_as_reference(const Graph& graph, const Feeds& feeds, double tolerance = 0) {
  const std::vector<Tensor> actual = run(Device::Mlx, graph, feeds), expected = run(Device::Reference, graph, feeds);
  for (size_t i = 0; i < expected.size(); ++i) {
    SCOPED_TRACE("output " + std::to_string(i));
    ASSERT_EQ(actual[i].type(), expected[i].type());
    if (is_float(expected[i].dtype())) {
      EXPECT_TRUE(holds(actual[i], expected[i].to_vector<double>(), tolerance));
    } else {
      EXPECT_EQ(actual[i].to_vector<int64_t>(), expected[i].to_vector<int64_t>());
    }
  }
}

std::vector<std::string> kernels_of(const Graph& graph) {
  std::vector<std::string> kernels;
  for (const Plan::Step& step : Session(Device::Mlx).compile(graph).plan().steps) kernels.push_back(step.kernel);
  return kernels;
}

TEST(MlxSupport, WhatItLacksIsRefusedByNameWithoutLoadingIt) {
  if (const auto reason = missing_from_build()) GTEST_SKIP() << *reason;
  Graph g, huge;
  g.set_outputs({gelu(g.input("x", {2}))});
  EXPECT_TRUE(supports_graph(Device::Mlx, g));
  EXPECT_THAT(first_unsupported_op(Device::Mlx, g, PrecisionPolicy::F64)->reason, HasSubstr("f64"));
  huge.set_outputs({-huge.input("x", {1 << 16, 1 << 15})});
  EXPECT_THAT(first_unsupported_op(Device::Mlx, huge)->reason, HasSubstr("[65536,32768] is larger"));
}

TEST_F(OnMlx, RandomGraphsAgreeWithReference) {
  for (uint64_t seed = 0; seed < (is_named(Device::Mlx) ? 1000 : 100); ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    EXPECT_NO_THROW(EXPECT_EQ(test::disagreement_with_reference(test::make_random_graph(seed), Device::Mlx), ""));
  }
}

TEST_F(OnMlx, IntegerOpsFollowOurRulesForEachPairOfEdgeValues) {
  using enum DType;
  const Tensor edges(std::vector<int64_t>{0, 1, -1, 2, -2, 7, -7, 8, 16, 32, 63, 64, 127, -128, -32768, INT32_MIN,
                                          INT32_MAX, INT64_MIN, INT64_MAX},
                     {19});
  for (const DType dtype : {I8, I16, I32, I64, U8, U16, U32, U64}) {
    SCOPED_TRACE(to_string(dtype));
    Graph g;
    const Value b = g.input("x", {19}, dtype), a = reshape(b, {19, 1});
    g.set_outputs({a / b,
                   fmod(a, b),
                   pow(a, b),
                   a << b,
                   a >> b,
                   -b,
                   abs(b),
                   sign(b),
                   ~b,
                   maximum(a, b),
                   a < b,
                   sum(b),
                   prod(b | 1),
                   cumsum(b),
                   argmax(b),
                   argsort(b),
                   argsort(b, {.descending = true}),
                   matmul(a * b, a + b),
                   cast(b, Bool),
                   cast(b, I16),
                   cast(b, F32)});
    expect_as_reference(g, {{"x", edges.cast(dtype)}});
  }
}

TEST_F(OnMlx, FloatOpsFollowOurRulesForEachPairOfEdgeValues) {
  const Tensor edges = numbers({0, 1, -1, NAN, 2.5, -7, 1, 300, NAN, 0x1p31, -0x1p63, 0x1p64, HUGE_VAL, -HUGE_VAL});
  for (const DType dtype : {DType::F32, DType::F16, DType::BF16}) {
    SCOPED_TRACE(to_string(dtype));
    Graph g;
    const Value b = g.input("x", {14}, dtype), a = reshape(b, {14, 1});
    Values results{fmod(a, b), sign(b),       maximum(a, b), minimum(a, b),
                   argsort(b), argmax(a * b), argmin(a - b), argsort(b, {.descending = true})};
    for (int type = static_cast<int>(DType::Bool); type <= static_cast<int>(DType::U64); ++type)
      results.push_back(cast(b, static_cast<DType>(type)));
    g.set_outputs(results);
    expect_as_reference(g, {{"x", edges.cast(dtype)}});
  }
}

TEST_F(OnMlx, LongSumsAndTheEndsOfExpAndErfKeepTheirDigits) {
  Graph g;
  const Value x = g.input("x", {2});
  g.set_outputs({mean(g.input("many", {1 << 22})), log(exp(x)), erf(x) / x});
  expect_as_reference(g, {{"many", Tensor::full({1 << 22}, 1.1)}, {"x", numbers({88.5, 1e-5})}}, 1e-5);
}

TEST_F(OnMlx, AnyNonzeroByteIsTrue) {
  Graph g;
  const Value x = g.input("x", {3}, DType::Bool);
  g.set_outputs({~x, cast(x, DType::I32), x & reverse(x, {0}), argsort(x), argmin(x)});
  const uint8_t bytes[] = {2, 0, 1};
  expect_as_reference(g, {{"x", Tensor::wrap(bytes, {{3}, DType::Bool})}});
}

TEST_F(OnMlx, ScattersTakeRepeatedIndicesInOrderAndPassNanOn) {
  using enum ScatterMode;
  for (const DType dtype : {DType::F32, DType::F16, DType::I8, DType::I64, DType::Bool}) {
    SCOPED_TRACE(to_string(dtype));
    Graph g;
    const Value x = g.input("x", {2, 3}, dtype), at = g.input("at", {1, 4}, DType::I64);
    const Value updates = g.input("updates", {2, 4}, dtype);
    Values results;
    for (const ScatterMode mode : {Replace, Add, Mul, Max, Min})
      results.push_back(scatter_along(x, at, updates, 1, mode));
    g.set_outputs(results);
    expect_as_reference(g, {{"x", numbers({1, 2, 0, NAN, 5, -6}, dtype).reshape({2, 3})},
                            {"at", {2, 0, -1, 2}},
                            {"updates", numbers({NAN, 3, 4, -2, 7, 0, -9, 3}, dtype).reshape({2, 4})}});
  }
}

TEST_F(OnMlx, ConvolutionsAndPoolsOfAnyGeometryAgreeWithReference) {
  std::mt19937 random(1);
  const auto from = [&](int64_t low, int64_t high) { return low + static_cast<int64_t>(random() % (high - low + 1)); };
  for (int trial = 0; trial < 150; ++trial) {
    const int rank = 1 + trial % 3;
    ConvOptions options{.padding = Ints(2 * rank), .groups = from(1, 3)};
    Ints x{from(1, 2), options.groups * from(1, 2)}, w{options.groups * from(1, 2), x[1] / options.groups};
    for (int axis = 0; axis < rank; ++axis) {
      options.stride.push_back(from(1, 3));
      options.dilation.push_back(from(1, 2));
      w.push_back(from(1, 3));
      const int64_t padding = (options.padding[axis] = from(-1, 3)) + (options.padding[rank + axis] = from(-1, 3));
      x.push_back(std::max<int64_t>(2, (w.back() - 1) * options.dilation.back() + 1 - padding) + from(0, 4));
    }
    Graph g;
    const Value image = g.input("x", Shape(x));
    const PoolOptions pool{.window = {3}, .stride = options.stride, .padding = {1}, .ceil_mode = trial % 2 == 0};
    g.set_outputs({concat({flatten(conv(image, g.input("w", Shape(w)), options)), flatten(maxpool(image, pool)),
                           flatten(avgpool(image, pool))})});
    Graph gradient = grad_with_loss(g, {"x", "w"});
    SCOPED_TRACE(to_string(g));
    expect_as_reference(gradient, seed_graph(gradient), 1e-4);
  }
}

TEST_F(OnMlx, NormsAndAttentionTakeItsFusedOpsWhereTheRulesAgree) {
  const auto attending = [](int64_t queries, const std::function<AttentionOptions(Graph&)>& options) {
    Graph g;
    const Value keys = rms_norm(g.input("k", {2, 5, 2, 8}), g.input("gamma", {8}), g.input("beta", {8}));
    g.set_outputs({attention(layer_norm(g.input("q", {2, queries, 4, 8}), {}, {}), keys, g.input("v", {2, 5, 2, 3}),
                             AttentionLayout::BSHD, options(g))});
    expect_as_reference(g, seed_graph(g), 1e-5);
    return kernels_of(g);
  };
  for (const int64_t queries : {1, 5, 7}) {
    EXPECT_THAT(attending(queries, [](Graph&) { return AttentionOptions{.causal = true}; }),
                ::testing::IsSupersetOf({"attention", "layer_norm", "rms_norm"}));
    const auto masked = [](Graph& g) { return AttentionOptions{.window = 2, .mask = g.input("m", {4, 1, 5}) > 0}; };
    EXPECT_THAT(attending(queries, masked), Contains("attention"));
  }
  EXPECT_THAT(attending(5, [](Graph& g) { return AttentionOptions{.bias = g.input("bias", {5})}; }),
              Not(Contains("attention")));
}

TEST_F(OnMlx, ARunWithABadIndexWritesNothing) {
  for (const int64_t rows : {3, 0}) {
    Graph g;
    const Value count = g.param("count", Tensor::zeros({}));
    g.update(count, count + 1);
    g.set_outputs({gather(g.input("table", {rows}), g.input("at", {2}, DType::I32))});
    const CompiledGraph step = Session(Device::Mlx).compile(g);
    const Tensor output = Tensor::full({2}, 7);
    const Feeds feeds{{"table", Tensor::zeros({rows})}, {"at", {0, INT32_MAX}}};
    EXPECT_TRUE(fails_with("index 2147483647 is out of range", [&] { step.run(feeds, {&output, 1}); }));
    EXPECT_TRUE(holds(output, {7, 7}));
    EXPECT_TRUE(holds(step.param("count"), {0}));
  }
}

TEST_F(OnMlx, ResultsStayOnTheDeviceAndAreReadButNeverChangedByLaterRuns) {
  Graph g;
  g.set_outputs({-g.input("x", {2})});
  const CompiledGraph negate = Session(Device::Mlx).compile(g);
  const Tensor all = numbers({1, 2, 3, 4}).to(Device::Mlx), first = negate.run({{"x", all.rows(1, 3)}})[0];
  EXPECT_EQ(first.device(), Device::Mlx);
  EXPECT_TRUE(holds(negate.run({{"x", first}})[0], {2, 3}));
  EXPECT_TRUE(holds(first, {-2, -3}));
  EXPECT_TRUE(holds(all, {1, 2, 3, 4}));
  EXPECT_GT(negate.profile({{"x", first}}).steps.at(0).seconds, 0);
}

TEST_F(OnMlx, ThreadsShareOneCompiledGraph) {
  Graph g;
  const Value total = g.param("total", Tensor::zeros({64}));
  g.update(total, total + g.input("x", {64}));
  const CompiledGraph step = Session(Device::Mlx).compile(g);
  std::vector<std::future<void>> workers;
  for (int worker = 0; worker < 4; ++worker) {
    workers.push_back(std::async(std::launch::async, [&] {
      for (int turn = 0; turn < 50; ++turn) step.run({{"x", Tensor::full({64}, 1).to(Device::Mlx)}});
    }));
  }
  for (auto& worker : workers) worker.get();
  EXPECT_TRUE(holds(step.param("total"), std::vector<double>(64, 200)));
}

TEST_F(OnMlx, WhatMlxThrowsBecomesAnError) {
  const Tensor x = Tensor::zeros({2}), y = Tensor::zeros({3});
  const Argument argument{x.raw(), x.type()};
  const Instruction wrong{OpKind::Reshape, y.type(), {0}};
  EXPECT_TRUE(fails_with(
      "[reshape]", [&] { with_module([&](Module& module) { module.run({{&argument, 1}, {&wrong, 1}}); }); },
      ErrorKind::Device));
}

TEST_F(OnMlx, AForkedChildGetsAnErrorAndDoesNotHang) {
  const pid_t child = fork();
  if (child == 0) _exit(fails_with("forked", [] { Tensor::zeros({1}).to(Device::Mlx); }, ErrorKind::Device) ? 0 : 1);
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

TEST_F(OnMlx, TrainingFollowsCpuAndACheckpointMovesBothWays) {
  const Func model("net", [](Graph& graph) {
    const Value x = conv2d(graph.input("x", {8, 3, 8, 8}), graph.param("filter", Tensor::normal({8, 3, 3, 3}, 1, 0.2)));
    const Value pooled = maxpool(gelu(batch_norm_layer(x, "norm")), {.window = {2}});
    return matmul(flatten(pooled, 1), graph.param("w", Tensor::normal({72, 5}, 2, 0.05)));
  });
  const auto trainer_on = [&](Device device) {
    return Trainer(model, cross_entropy_loss("y"), AdamW{.lr = 1e-2}, {.device = device});
  };
  const Feeds batch{{"x", Tensor::normal({8, 3, 8, 8}, 3)}, {"y", {0, 4, 1, 2, 3, -100, 0, 1}}};
  Trainer steady = trainer_on(Device::Cpu), moving = trainer_on(Device::Mlx);
  for (const Device next : {Device::Cpu, Device::Mlx, Device::Cpu}) {
    for (int step = 0; step < 4; ++step) EXPECT_NEAR(moving.step(batch).loss(), steady.step(batch).loss(), 1e-4);
    const std::vector<std::byte> checkpoint = moving.save_checkpoint();
    moving = trainer_on(next);
    moving.load_checkpoint(checkpoint);
  }
}

}  // namespace
}  // namespace cotan::mlx
