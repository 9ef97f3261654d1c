// The CPU's executor and its fused kernels: values at the edges, updates, errors and memory.
#include <cmath>
#include <cstring>

#include "backends/cpu/arena_pool.h"
#include "ir/fail.h"
#include "ir/format.h"
#include "support/allocations.h"
#include "support/testing.h"
#include "transforms/differentiate.h"

namespace cotan::testing {
namespace {

void for_each_isa(const std::function<void()>& body) {
  for_each_target([&](Device device) {
    if (device == Device::Cpu) body();
  });
}

/// Integers are equal, and floats within `tolerance` of each other's size, or both NaN.
void expect_as_reference(const Graph& graph, const Feeds& feeds, double tolerance = 0) {
  const std::vector<Tensor> expected = run(Device::Reference, graph, feeds);
  for_each_isa([&] {
    const CompiledGraph compiled = Session(Device::Cpu).compile(graph);
    for (const Plan::Step& step : compiled.plan().steps) EXPECT_FALSE(step.kernel.ends_with("(plain)")) << step.kernel;
    const std::vector<Tensor> actual = compiled.run(feeds);
    for (size_t output = 0; output < expected.size(); ++output) {
      const std::string what =
          fmt::format("output {}, {}", output, graph.nodes()[graph.outputs()[output].id.node].kind);
      if (!is_float(expected[output].dtype())) {
        EXPECT_TRUE(actual[output].to_vector<int64_t>() == expected[output].to_vector<int64_t>()) << what;
        continue;
      }
      const std::vector<double> got = actual[output].to_vector<double>(), wanted = expected[output].to_vector<double>();
      const auto agree = [&](double a, double b) {
        return a == b || (std::isnan(a) && std::isnan(b)) ||
               (tolerance > 0 && std::isfinite(b) && std::abs(a - b) <= tolerance * (1 + std::abs(b)));
      };
      const auto [a, b] = std::ranges::mismatch(got, wanted, agree);
      EXPECT_TRUE(a == got.end()) << what << ", element " << a - got.begin() << ": " << *a << " is not " << *b;
    }
  });
}

Tensor edge_values(DType dtype) {
  if (is_float(dtype)) {
    const std::vector<double> values{0,   -0.0, 1,   -1,   0.5,  2.5,   -3.5,     0.3,       7,
                                     -20, 300,  3e9, -3e9, 1e19, 1e-30, INFINITY, -INFINITY, NAN};
    return Tensor(values, {std::ssize(values)}).cast(dtype);
  }
  const Ints values{0,  1,   -1,       2,         -7,        31,         32,        33,       63,
                    64, 255, 16777217, INT32_MAX, INT32_MIN, UINT32_MAX, INT64_MAX, INT64_MIN};
  return Tensor(values, {std::ssize(values)}).cast(dtype);
}

constexpr DType kAllTypes[] = {DType::F32, DType::F16, DType::BF16, DType::F64, DType::Bool, DType::I8, DType::I16,
                               DType::I32, DType::I64, DType::U8,   DType::U16, DType::U32,  DType::U64};

TEST(CpuKernels, EveryPairOfEdgeValuesFollowsTheOpTable) {
  using enum DType;
  for (const DType dtype : kAllTypes) {
    SCOPED_TRACE(to_string(dtype));
    const Tensor values = edge_values(dtype);
    Graph g;
    const Value a = g.input("a", values.shape(), dtype), b = unsqueeze(a, {1});
    Values outputs{equal(a, b), a < b, a <= b, where(a < b, a, b)};
    const auto add = [&](const Values& more) { outputs.insert(outputs.end(), more.begin(), more.end()); };
    for (const DType other : kAllTypes)
      add({cast(a, other), cast(a < b, other), cast(g.iota({dtype == Bool ? 2 : 100}, 0, dtype), other)});
    add({argmin(a, 0), argsort(a), where((cast(a, F64) > 0) ^ (cast(b, F32) < 1), a, b)});
    if (!is_float(dtype)) add({~a, a & b, a | b, a ^ b});
    if (is_integer(dtype)) add({a << b, a >> b, pow(a, b), cumsum(a, 0), sum(a ^ b, {0}), prod(a | b | 1, {1})});
    if (is_float(dtype))
      add({floor(a), ceil(a), round(a), sqrt(a), a / -4, relu(a), relu_backward(a + b, b + a * 0), clip(a, -1, 2)});
    if (dtype != Bool) {
      add({a + b, a - b, a * b, a / b, fmod(a, b), maximum(a, b), minimum(a, b), -a, abs(a), sign(a)});
      for (const int64_t axis : {0, 1})
        add({reduce_max(minimum(a, b), {axis}), reduce_min(where(a < b, b, 1), {axis}),
             argmax(where(a < b, a, b), axis), argsort(where(a < b, b, a), {axis, axis == 0})});
    }
    g.set_outputs(outputs);
    expect_as_reference(g, {{"a", values}});
  }
}

TEST(CpuKernels, ScattersCombineEveryType) {
  for (const DType dtype : kAllTypes) {
    if (dtype == DType::F16 || dtype == DType::BF16) continue;  // these are rounded only at the end
    SCOPED_TRACE(to_string(dtype));
    Graph g;
    const Value x = g.input("x", {4, 11}, dtype), updates = g.input("updates", {5, 11}, dtype);
    const Value rows = g.constant(Tensor(Ints{2, 0, 2, -1, 2}, {5, 1}));
    Values outputs;
    for (const ScatterMode mode : {ScatterMode::Add, ScatterMode::Mul, ScatterMode::Max, ScatterMode::Min})
      for (const Value& places : {rows, broadcast_to(rows, {5, 11})})
        outputs.push_back(scatter_along(x, places, updates, 0, mode));
    g.set_outputs(outputs);
    const auto whole_numbers = [&](const Value& input, uint64_t seed) {
      return Tensor::normal(input.shape(), seed, dtype == DType::Bool ? 1 : 9).cast(DType::I64).cast(dtype);
    };
    expect_as_reference(g, {{"x", whole_numbers(x, 1)}, {"updates", whole_numbers(updates, 2)}});
  }
}

TEST(CpuKernels, SmallConstantPowersKeepTheLimitsOfPow) {
  for (const DType dtype : {DType::F32, DType::F64}) {
    const Tensor values = edge_values(dtype);
    for (int halves = -33; halves <= 33; ++halves) {
      Graph g;
      g.set_outputs({pow(g.input("x", values.shape(), dtype), halves / 2.0)});
      expect_as_reference(g, {{"x", values}}, dtype == DType::F32 ? 0x1p-23 : (std::abs(halves) + 2) * 0x1p-53);
    }
  }
}

TEST(CpuKernels, AHugeAngleDoesNotChangeItsNeighboursSine) {
  for (const DType dtype : {DType::F32, DType::F64}) {
    Graph g;
    const Value x = g.input("x", {500, 2}, dtype);
    const Value beside_huge = where(g.iota(x.shape(), 1, DType::I32) < 1, x, 1e20);
    g.set_outputs({slice(sin(x), 1, {0, 1}), slice(sin(beside_huge), 1, {0, 1})});
    for_each_isa([&] {
      const std::vector<Tensor> sines = run(Device::Cpu, g, seed_graph(g));
      EXPECT_EQ(sines[0].to_vector<double>(), sines[1].to_vector<double>());
    });
  }
}

TEST(CpuKernels, DoublesAreRoundedToSixteenBitsOnce) {
  Graph g;
  const Value x = g.input("x", {4}, DType::F64);
  g.set_outputs({cast(x, DType::F16), cast(x, DType::BF16)});
  const std::vector<double> near_ties{1 + 0x1p-11 + 0x1p-40, 1 + 0x3p-11 - 0x1p-40, -1 - 0x1p-8 - 0x1p-40, 1e300};
  expect_as_reference(g, {{"x", Tensor(near_ties, {4})}});
}

TEST(CpuKernels, GatedActivationsAndTheirGradientsStayFinite) {
  const std::vector<float> values{0, 0.3, -0.7, 2, -4, 9, -13, 40, -100, 1e6, -1e6, 1e30, -1e30, NAN};
  Graph g;
  const Value x = g.input("x", {std::ssize(values)});
  Values outputs;
  for (const Activation kind : {Activation::Gelu, Activation::GeluTanh, Activation::Silu})
    outputs.insert(outputs.end(), {activation(kind, x), activation_backward(kind, x, full_like(x, 2))});
  g.set_outputs(outputs);
  expect_as_reference(g, {{"x", values}}, 1e-6);
}

TEST(CpuKernels, SixteenBitFloatsRoundToNearestEven) {
  for (const DType dtype : {DType::F16, DType::BF16}) {
    std::vector<uint16_t> patterns(1 << 16);
    for (size_t index = 0; index < patterns.size(); ++index) patterns[index] = index;
    Graph g;
    const Value wide = cast(g.input("x", {std::ssize(patterns)}, dtype), DType::F32);
    // Between neighbours, and so often just at a tie.
    const Value between = slice(wide, 0, {1}) * 0.5 + slice(wide, 0, {0, -1}) * 0.5;
    g.set_outputs({wide, cast(between, dtype), cast(wide * 1.0001, dtype)});
    expect_as_reference(g, {{"x", Tensor::wrap(patterns.data(), {{std::ssize(patterns)}, dtype})}});
  }
}

TEST(CpuKernels, StridedCopiesMoveElementsOfEverySize) {
  for (const DType dtype : {DType::U8, DType::I16, DType::F32, DType::F64}) {
    Graph g;
    const Value x = g.input("x", {3, 70, 133}, dtype);
    g.set_outputs({transpose(x, {0, 2, 1}), transpose(x, {1, 2, 0}), transpose(x, {2, 0, 1}), reverse(x, {2}),
                   tile(x, {1, 1, 2}), pad(x, {0, 1, 2}, {1, 0, 40}, {.value = 7}),
                   gather(x, g.constant(Tensor(Ints{2, -1, 0, 2}, {4})), 1)});
    expect_as_reference(g, {{"x", Tensor::normal({3, 70, 133}, 1, 50).cast(dtype)}});
  }
}

TEST(CpuKernels, ATotalOverAGridReadsEveryBroadcastAndShortRow) {
  for (const DType dtype : {DType::F32, DType::F64}) {
    for (const int64_t width : {2, 3, 7, 21}) {
      Graph g;
      const Value down = g.input("down", {5, 301, 1}, dtype), across = g.input("across", {5, 1, width}, dtype);
      const Value grid = down * across + slice(g.input("wider", {301, width + 1}, dtype), 1, {1});
      g.set_outputs({grid, reduce_max(grid), reverse(grid, {1}) * 2});
      expect_as_reference(g, seed_graph(g), dtype == DType::F32 ? 1e-6 : 1e-15);
    }
  }
}

TEST(CpuKernels, LongSumsKeepTheirPrecision) {
  for (const Shape& shape : {Shape{1 << 21, 1}, Shape{1000003, 1}, Shape{1 << 19, 4}}) {
    Graph g;
    g.set_outputs({mean(g.input("x", shape), {0})});
    EXPECT_TRUE(holds(run(Device::Cpu, g, {{"x", Tensor::full(shape, 0.1)}})[0], std::vector(shape[1], 0.1), 1e-6));
  }
}

TEST(CpuKernels, EpiloguesAreRightOnNarrowAndWideResultsWhicheverWayAFlagIsSet) {
  for (const int64_t width : {40, 128, 333, 2200}) {
    Graph g;
    const Value product = matmul(g.input("x", {210, 8}), g.input("w", {8, width})) + g.input("bias", {width});
    const Value old = g.input("old", product.shape()), flag = g.input("flag", {}, DType::Bool);
    const Value hidden = matmul(tanh(g.input("y", {210, 8})), g.find("w"));
    g.set_outputs({where(flag, old * 0.9 + product, old), where(flag, sqrt(abs(product)), 1) + cast(flag, DType::F32),
                   gelu(hidden)});
    Feeds feeds = seed_graph(g);
    for (const bool is_set : {true, false}) {
      std::erase_if(feeds, [](const Feed& feed) { return feed.name == "flag"; });
      feeds.push_back({"flag", Tensor::full({}, is_set, DType::Bool)});
      expect_as_reference(g, feeds, 1e-3);
    }
  }
}

TEST(CpuExecutable, EveryReaderSeesAParametersOldValue) {
  Graph g;
  const Value a = g.param("a", Tensor::normal({70, 70}, 1)), b = g.param("b", Tensor::normal({70, 70}, 2));
  const Value c = g.param("c", Tensor::normal({70, 70}, 3)), d = g.param("d", Tensor::normal({70, 70}, 4));
  const Value e = g.param("e", Tensor::normal({70, 70}, 5)), f = g.param("f", Tensor::normal({70, 70}, 6));
  const Value next = c * 0.5 + d;
  g.update(a, b);
  g.update(b, transpose(a));
  g.update(c, next);
  g.update(d, next * c - d);
  g.update(e, next);
  g.update(f, reverse(f, {0}) + matmul(e, f) * 0.01);
  g.set_outputs({a, next, next, c, matmul(next, c), f});
  for_each_isa([&] {
    const CompiledGraph tested = Session(Device::Cpu).compile(g), oracle = Session(Device::Reference).compile(g);
    for (int turn = 0; turn < 3; ++turn) EXPECT_TRUE(close(tested.run(), oracle.run()));
    for (const Graph::Param& param : g.params()) EXPECT_TRUE(close(tested.param(param.name), oracle.param(param.name)));
  });
}

TEST(CpuExecutable, AnIndexOutOfRangeNamesItsNodeAndChangesNothing) {
  Graph g;
  const Value table = g.param("table", Tensor::normal({5, 4}, 1)), count = g.param("count", Tensor::zeros({}));
  const Value ids = g.input("ids", {3}, DType::I64), places = g.input("places", {3, 1}, DType::I32);
  g.update(count, count + 1);
  const Value rows = [&] {
    const NameScope scope(g, "embedding");
    return gather(table, ids) * 2;
  }();
  const NameScope scope(g, "cache");
  g.set_outputs({scatter_along(table, places, rows, 0)});
  const CompiledGraph compiled = Session(Device::Cpu).compile(g);
  EXPECT_TRUE(fails_with("gather (node \"embedding\"): index -6 is out of range",
                         [&] { compiled.run({{"ids", {0, -6, 1}}, {"places", {0, 1, 2}}}); }));
  EXPECT_TRUE(holds(compiled.param("count"), {0}));
  EXPECT_TRUE(fails_with("scatter (node \"cache\"): index 5 is out of range",
                         [&] { compiled.run({{"ids", {0, -5, 1}}, {"places", {0, 5, 2}}}); }));
}

/// A little of every kind of layer, from "image" and "tokens" to a loss for "labels".
Value small_network(Graph& g) {
  const auto weight = [&](const Shape& shape) {
    return g.param("w" + std::to_string(g.params().size()), Tensor::normal(shape, g.params().size(), 0.2));
  };
  Value image = conv2d(g.input("image", {8, 3, 16, 16}), weight({16, 3, 3, 3}), weight({16}), {.padding = {1}});
  image = maxpool2d(relu(batch_norm_training(image, weight({16}), weight({16})).y), {.window = {2}});
  Value x = gather(weight({10, 64}), g.input("tokens", {8, 16}, DType::I64)) + reshape(image, {8, 16, 64});
  const Value heads = reshape(layer_norm(x, weight({64}), weight({64})), {8, 16, 2, 32});
  x = x + reshape_like(attention(heads, heads, heads, AttentionLayout::BSHD, MaskKind::Causal), x);
  x = dropout(gelu(matmul(x, weight({64, 96})) + weight({96})), 0.1, g.input("key", {2}, DType::U32, {.fill = 7}));
  return mean(softmax_cross_entropy_with_logits(log_softmax(mean(x, {1})), g.input("labels", {8}, DType::I64)));
}

Graph small_network(bool trains) {
  Graph g;
  const Value loss = small_network(g);
  g.set_outputs({loss});
  if (!trains) return g;
  Values weights;
  for (const Graph::Param& param : g.params()) weights.push_back(g.value(param.id));
  const Values gradients = append_gradients(loss, full_like(loss, 1), weights);
  for (size_t index = 0; index < weights.size(); ++index)
    g.update(weights[index], weights[index] - gradients[index] * 0.1);
  return g;
}

Feeds small_batch() {
  return {{"image", Tensor::normal({8, 3, 16, 16}, 1)},
          {"tokens", Tensor::normal({8, 16}, 2, 2).cast(DType::I64)},
          {"labels", Tensor::full({8}, 3, DType::I64)}};
}

TEST(CpuExecutable, AWarmRunAllocatesNothing) {
  const Feeds batch = small_batch();
  for (const bool trains : {false, true}) {
    const CompiledGraph compiled = Session(Device::Cpu).with_threads(2).compile(small_network(trains));
    const int64_t cold = allocation_count();
    const std::vector<Tensor> outputs = compiled.run(batch);
    compiled.run(batch, outputs);
    const int64_t warm = allocation_count();
    ASSERT_GT(warm, cold);
    compiled.run(batch, outputs);
    EXPECT_EQ(allocation_count(), warm) << (trains ? "training" : "inference");
  }
}

TEST(CpuExecutable, TrainingRepeatsBitForBit) {
  const Graph step = small_network(true);
  const auto trained = [&] {
    const CompiledGraph compiled = Session(Device::Cpu).with_threads(3).compile(step);
    for (int turn = 0; turn < 4; ++turn) compiled.run(small_batch());
    return compiled.param("w0").to_vector<float>();
  };
  EXPECT_EQ(trained(), trained());
}

TEST(CpuExecutable, AProfileTimesEachStepOfThePlan) {
  const CompiledGraph compiled = Session(Device::Cpu).compile(small_network(false));
  const Plan profile = compiled.profile(small_batch());
  ASSERT_EQ(profile.steps.size(), compiled.plan().steps.size());
  EXPECT_GT(profile.steps.back().start_seconds, 0);
  for (const Plan::Step& step : profile.steps) EXPECT_EQ(step.kernel.find("plain"), std::string::npos) << step.kernel;
}

TEST(CpuArenas, ManyExecutablesShareOneAndItGoesWithThem) {
  const size_t before = cpu::idle_arena_bytes();
  {
    std::vector<CompiledGraph> all;
    for (int64_t rows = 1024; rows < 1040; ++rows) {
      Graph g;
      g.set_outputs({sum(cumsum(g.input("x", {rows, 1024}, DType::F32, {.fill = 1}), 0), {0})});
      all.push_back(Session(Device::Cpu).compile(g));
      all.back().run();
    }
    ASSERT_GT(all.back().plan().arena_bytes, 4 << 20);
    EXPECT_LE(cpu::idle_arena_bytes(), before + all.back().plan().arena_bytes);
  }
  EXPECT_LE(cpu::idle_arena_bytes(), before);
}

}  // namespace
}  // namespace cotan::testing
