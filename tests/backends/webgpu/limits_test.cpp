// What a poor adapter does: the same one, opened with WebGPU's default limits or less, and with no features.
#include "backends/webgpu/on_an_adapter.h"
#include "backends/webgpu/queue.h"
#include "conformance/table.h"
#include "cotan/linalg.h"
#include "runtime/func_state.h"

namespace cotan::webgpu {
namespace {

using namespace cotan::testing;

::testing::AssertionResult is_refused(const Graph& graph, std::string_view words, Device device = Device::Gpu) {
  const std::optional<UnsupportedOp> refused = first_unsupported_op(device, graph);
  if (!refused) return ::testing::AssertionFailure() << "it is supported";
  if (refused->reason.find(words) == std::string::npos) return ::testing::AssertionFailure() << refused->reason;
  if (!is_available(device)) return ::testing::AssertionSuccess();
  return fails_with(words, [&] { Session(device).compile(graph); }, ErrorKind::Unsupported);
}

Graph doubled(const Shape& shape, DType dtype) {
  return graph_of([&](Graph& g) -> Values { return {g.input("x", shape, dtype) * 2}; });
}

TEST(WebGpu, LeavesToTheCpuWhatItRefusesOfAPlainRun) {
  if (!is_available(Device::Gpu)) GTEST_SKIP() << "no adapter";
  const auto check = [](DType dtype, bool inverts, Device expected) {
    int builds = 0;
    const Func func("quarter", [&](Graph& g) {
      const Value x = g.input("x", {1, 1}, dtype);
      g.set_outputs({inverts ? inv(x) : x / 16});
      ++builds;
    });
    const Feeds feeds{{"x", Tensor::full({1, 1}, 4, dtype)}};
    const Tensor y = Func::State::run_preferring(func, Device::Gpu, feeds)[0];
    EXPECT_EQ(y.device(), expected);
    EXPECT_TRUE(holds(y.to(Device::Cpu), {0.25}));
    builds = 0;
    Func::State::run_preferring(func, Device::Gpu, feeds);
    EXPECT_EQ(builds, 0);
    if (expected == Device::Gpu) return;
    EXPECT_TRUE(fails_with("cannot run on gpu", [&] { func.run_on(Device::Gpu, feeds); }, ErrorKind::Unsupported));
  };
  check(DType::F32, false, Device::Gpu);
  check(DType::F64, false, Device::Cpu);
  check(DType::F32, true, Device::Cpu);
}

TEST(WebGpu, AnswersWhatItSupportsWithoutAnAdapter) {
  for (const Device device : {Device::Gpu, Device::Metal}) {
    EXPECT_TRUE(supports(device, OpKind::AttentionBackward));
    for (const DType dtype : {DType::F32, DType::F16, DType::BF16, DType::U8, DType::I16, DType::I64})
      EXPECT_TRUE(supports_graph(device, doubled({3}, dtype))) << to_string(dtype);
    EXPECT_TRUE(is_refused(doubled({3}, DType::F64), "no f64", device));
    EXPECT_FALSE(supports_graph(device, doubled({3}, DType::F32), PrecisionPolicy::F64));
  }
}

TEST(WebGpu, MetalSaysWhereItIsAndAssumesTheDefaultLimits) {
  if (is_available(Device::Metal)) GTEST_SKIP() << "this machine has Metal";
  EXPECT_TRUE(
      fails_with("device metal is not available", [] { Tensor::zeros({1}).to(Device::Metal); }, ErrorKind::Device));
  EXPECT_TRUE(supports_graph(Device::Metal, doubled({32 << 20}, DType::F32)));
  EXPECT_TRUE(is_refused(doubled({33 << 20}, DType::F32), "maxStorageBufferBindingSize is 134217728", Device::Metal));
}

TEST_F(OnAnAdapter, TheTablesIndicesAndIntegersWorkWithDefaultLimitsAndNoFeatures) {
  const ScopedAbilities poor({});
  for (const conformance::Case& row : conformance::table()) {
    const bool is_sample = row.name == "gather_rows" || row.name == "cross_entropy" || row.name == "integer_arithmetic";
    if (!is_sample && (!is_named(Device::Gpu) || row.has_linear_algebra())) continue;
    const Graph graph = row.differentiable().empty() ? row.graph() : grad_with_loss(row.graph(), row.differentiable());
    Graph seeded = graph;
    Feeds feeds = row.feeds();
    for (const Feed& feed : seed_graph(seeded))
      if (feed.name == "d_output") feeds.push_back(feed);
    if (row.name == "integer_arithmetic") feeds[1].value = Tensor::full({21}, 5, DType::I64);  // so that powers fit
    EXPECT_TRUE(close(run(Device::Gpu, graph, feeds), run(Device::Reference, graph, feeds))) << row.name;
  }
}

TEST_F(OnAnAdapter, QuantizedWeightsAreDecodedInPartsThatFitABinding) {
  const Tensor bytes = quantize(Tensor::normal({90, 96}, 1), BlockFormat::Q4_0);
  const Graph graph = graph_of([&](Graph& g) -> Values {
    return {quantized_matmul(g.input("x", {50, 96}), g.param("w", bytes), BlockFormat::Q4_0)};
  });
  const Feeds feeds{{"x", Tensor::normal({50, 96}, 2)}};
  const ScopedAbilities poor({.binding_bytes = 50 * 96 * sizeof(float)});
  EXPECT_TRUE(close(run(Device::Gpu, graph, feeds), run(Device::Reference, graph, feeds)));
}

TEST_F(OnAnAdapter, WeightsThatAreCastFrom16BitsStaySo) {
  const Graph graph = graph_of([](Graph& g) -> Values {
    const Value table = cast(g.param("table", Tensor::normal({300, 64}, 1).cast(DType::BF16)), DType::F32);
    return {matmul(gather(table, g.input("tokens", {3}, DType::I32)), transpose(table))};
  });
  EXPECT_EQ(Session(Device::Gpu).compile(graph).plan().hoisted_bytes, 0);
  EXPECT_TRUE(matches_cpu(graph, {{"tokens", Tensor(std::vector<int32_t>{7, 299, 0}, {3})}}, 1e-5));
}

TEST_F(OnAnAdapter, WithoutInt64NothingIsNarrowedSilently) {
  const ScopedAbilities poor({});
  const auto result = [](const std::function<Value(const Value&)>& op, int64_t x) {
    const Graph graph = graph_of([&](Graph& g) -> Values { return {op(g.input("x", {}, DType::I64))}; });
    return run(Device::Gpu, graph, {{"x", {x}}})[0].item<int64_t>();
  };
  const auto expect_limit = [&](const std::function<Value(const Value&)>& op, int64_t last, int64_t wanted,
                                int64_t next) {
    EXPECT_EQ(result(op, last), wanted);
    EXPECT_TRUE(fails_with("no shader-int64", [&] { result(op, next); })) << next;
  };
  expect_limit([](const Value& x) { return x / 2; }, INT32_MIN, INT32_MIN / 2, int64_t{1} << 32);
  expect_limit([](const Value& x) { return x + 1; }, INT32_MAX - 1, INT32_MAX, INT32_MAX);
  expect_limit([](const Value& x) { return -x; }, -INT32_MAX, INT32_MAX, INT32_MIN);
  expect_limit([](const Value& x) { return x * x; }, 46340, 2147395600, 46341);
  expect_limit([](const Value& x) { return x << 30; }, -2, INT32_MIN, 2);
  expect_limit([](const Value& x) { return cast(cast(x, DType::F32) * 0x1p30, DType::I64); }, 1, 1 << 30, 2);
  expect_limit([](const Value& x) { return cast(cast(x, DType::U32), DType::I64); }, 5, 5, -1);

  EXPECT_TRUE(is_refused(doubled({3}, DType::U64), "u64 needs an adapter with shader-int64"));
  EXPECT_TRUE(
      is_refused(graph_of([](Graph& g) -> Values { return {g.input("x", {}, DType::I64) + (int64_t{1} << 40)}; }),
                 "1099511627776 needs an adapter with shader-int64"));
}

TEST_F(OnAnAdapter, WorkIsSplitToStayWithinBindingsBuffersAndDispatches) {
  const ScopedAbilities tiny({.buffer_bytes = 256 << 10, .binding_bytes = 128 << 10, .groups_per_axis = 7});
  const Graph graph = graph_of([](Graph& g) -> Values {
    Value total = matmul(g.input("a", {100, 8}), g.param("b", {8, 300}));
    for (int index = 0; index < 12; ++index) total = total + g.input("x" + std::to_string(index), total.shape());
    return {total, softmax(slice(total, 0, {.stop = 40}))};
  });
  EXPECT_GT(Session(Device::Gpu).compile(graph).plan().arena_bytes, 1 << 20);
  EXPECT_TRUE(matches_cpu(graph));

  EXPECT_TRUE(is_refused(doubled({33 << 10}, DType::F32), "maxStorageBufferBindingSize is 131072"));
  EXPECT_TRUE(
      fails_with("maxBufferSize is 262144", [] { Tensor::zeros({65 << 10}).to(Device::Gpu); }, ErrorKind::Unsupported));
  EXPECT_TRUE(fails_with(
      "maxComputeWorkgroupsPerDimension is 7", [] { Session(Device::Gpu).compile(doubled({32001}, DType::F32)); },
      ErrorKind::Unsupported));
}

TEST_F(OnAnAdapter, ALostDeviceIsAnErrorWhateverIsAskedOfIt) {
  const ScopedAbilities own({});
  const CompiledGraph compiled = Session(Device::Gpu).compile(doubled({2}, DType::F32));
  const Tensor result = compiled.run({{"x", {1, 2}}})[0];
  wgpu::api().destroy_device(Queue::of(Device::Gpu).gpu().handle());
  const std::function<void()> uses[] = {[&] { result.to_vector<float>(); }, [&] { compiled.run({{"x", {1, 2}}}); },
                                        [] { Tensor::zeros({3}).to(Device::Gpu); },
                                        [] { Session(Device::Gpu).compile(doubled({3}, DType::I32)); }};
  for (const auto& use : uses) EXPECT_TRUE(fails_with("device gpu was lost", use, ErrorKind::Device));
}

}  // namespace
}  // namespace cotan::webgpu
