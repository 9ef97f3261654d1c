// Sessions, compiled graphs, hoisting, Funcs and their cache.
#include <future>

#include "compiler/hoisting.h"
#include "compiler/pipeline.h"
#include "ir/graph_state.h"
#include "support/testing.h"

namespace cotan {
namespace {

using namespace cotan::testing;

/// x * exp(w) + b, where exp(w) can be hoisted.
Graph affine() {
  Graph g("affine");
  const Value x = g.input("x", {2}), w = g.param("w", {2});
  g.set_outputs({x * exp(w) + g.param("b", Tensor::full({}, 10))});
  return g;
}

TEST(Func, ABuilderMayRefuseTheSizesOfAProbeWithItsOwnException) {
  const Func pairs("pairs", [](Graph& g) {
    const Value tokens = g.input("input_ids", {1, Dim("length")}, DType::I32);
    if (tokens.shape()[1] % 2 != 0) throw std::invalid_argument("tokens come in pairs");
    return sum(tokens);
  });
  EXPECT_TRUE(holds(pairs.run_on(Device::Cpu, {{"input_ids", Tensor::full({1, 4}, 2, DType::I32)}})[0], {8}));
  EXPECT_EQ(pairs.outputs().size(), 1);
}

TEST(CompiledGraph, TakesParametersAsCopiesAndSeesEachChange) {
  for_each_device([](Device device) {
    CompiledGraph step = Session(device).compile(affine());
    std::vector<float> w{0, 0};
    step.set_param("w", std::span(w));
    w[0] = 1;
    const Tensor first = step.run({{"x", {1, 2}}})[0];
    step.set_param("w", w);
    step.set_param("b", {0});
    EXPECT_TRUE(holds(step.run({{"x", {1, 2}}})[0], {2.718282, 2}, 1e-6));
    EXPECT_TRUE(holds(first, {11, 12}));
    EXPECT_TRUE(holds(step.param("w"), {1, 0}));
  });
}

TEST(CompiledGraph, UpdatesAtTheEndOfEachRunAndLeavesSnapshotsAlone) {
  Graph g;
  const Value a = g.param("a", Tensor::full({2}, 1)), b = g.param("b", Tensor::full({2}, 5));
  g.update(a, b);
  g.update(b, a + b);
  g.set_outputs({a});
  for_each_device([&](Device device) {
    const CompiledGraph step = Session(device).compile(g);
    EXPECT_TRUE(holds(step.run()[0], {1, 1}));
    const Tensor snapshot = step.param("b");
    EXPECT_TRUE(holds(step.run()[0], {5, 5}));
    EXPECT_TRUE(holds(step.param("b"), {11, 11}));
    EXPECT_TRUE(holds(snapshot, {6, 6}));
    EXPECT_TRUE(holds(g.params()[0].value, {1, 1}));
  });
}

TEST(CompiledGraph, SeesAChangedParameterAfterManyRuns) {
  for_each_device([](Device device) {
    CompiledGraph step = Session(device).compile(affine());
    step.set_param("w", {0, 0});
    for (int b = 0; b < 6; ++b) {
      step.set_param("b", {b});
      for (int turn = 0; turn < 3; ++turn) EXPECT_TRUE(holds(step.run({{"x", {1, 2}}})[0], {1.0 + b, 2.0 + b}));
    }
  });
}

TEST(CompiledGraph, ReportsABadIndexAmongItsParametersOnEveryRun) {
  Graph g;
  const Value picked = gather(g.param("table", Tensor::zeros({3})), g.param("index", Tensor::full({2}, 3, DType::I64)));
  g.set_outputs({g.input("x", {2}) + picked});
  for_each_device([&](Device device) {
    const CompiledGraph step = Session(device).compile(g);
    for (int turn = 0; turn < 3; ++turn) {
      EXPECT_TRUE(fails_with("out of range", [&] { step.run({{"x", {1, 2}}})[0].to_vector<float>(); }));
    }
  });
}

TEST(CompiledGraph, NamesEachMistakeInACall) {
  CompiledGraph step = Session(Device::Cpu).compile(affine());
  const Tensor x = Tensor::zeros({2});
  EXPECT_TRUE(fails_with("parameter \"w\" has no value", [&] { step.run({{"x", x}}); }));
  step.set_param("w", x);
  const auto into = [&](const Tensor& output) { step.run({{"x", x}}, {&output, 1}); };
  const std::pair<const char*, std::function<void()>> mistakes[] = {
      {"input \"x\", f32[2], was not given", [&] { step.run(); }},
      {"no input \"X\"; did you mean \"x\"?", [&] { step.run({{"X", x}}); }},
      {"\"w\" is a parameter", [&] { step.run({{"x", x}, {"w", x}}); }},
      {"given twice", [&] { step.run({{"x", x}, {"x", x}}); }},
      {"must be f32[2], but was given f32[1,2]", [&] { step.run({{"x", x.reshape({1, 2})}}); }},
      {"must be f32[2], but was given f64[2]", [&] { step.run({{"x", x.cast(DType::F64)}}); }},
      {"takes 2 numbers, but was given 3", [&] { step.set_param("w", {1, 2, 3}); }},
      {"no parameter \"weight\"", [&] { step.set_param("weight", x); }},
      {"overlaps", [&] { into(x); }},
      {"read-only", [&] { into(x.frozen()); }},
      {"but its tensor is f32[3]", [&] { into(Tensor::zeros({3})); }},
      {"has no outputs", [] { Session(Device::Cpu).compile(Graph()); }},
  };
  for (const auto& [words, mistake] : mistakes) EXPECT_TRUE(fails_with(words, mistake)) << words;
}

TEST(Session, F64WidensInputsParametersAndOutputs) {
  Graph g = affine();
  g.bind("w", {1, 0});
  for_each_device([&](Device device) {
    if (!supports_graph(device, g, PrecisionPolicy::F64)) return;
    const Tensor y = run(Session(device).with_policy(PrecisionPolicy::F64), g, {{"x", Tensor::full({2}, 1)}})[0];
    EXPECT_EQ(y.dtype(), DType::F64);
    EXPECT_TRUE(holds(y, {12.718281828459045, 11}, 1e-14));
  });
}

TEST(Session, AutoTakesARealGpuOrElseTheCpu) {
  std::vector<Device> real;
  for (const DeviceStatus& status : devices())
    if (status.available && !status.emulated) real.push_back(status.device);
  const auto is_real = [&](Device device) { return std::ranges::count(real, device) > 0; };
  const Device order[] = {Device::Cuda, Device::Mlx, Device::Gpu, Device::Cpu};
  EXPECT_EQ(Session().device(), *std::ranges::find_if(order, is_real));
}

TEST(Session, AnUnavailableDeviceIsAnErrorAndNeverAnother) {
  for (const DeviceStatus& status : devices()) {
    EXPECT_FALSE(status.detail.empty());
    if (status.available) continue;
    EXPECT_TRUE(fails_with(status.detail, [&] { Session(status.device).compile(affine()); }, ErrorKind::Device));
  }
  EXPECT_TRUE(fails_with(
      "cpu:1 is not available", [] { Session(Device::Cpu.with_index(1)).compile(affine()); }, ErrorKind::Device));
  EXPECT_TRUE(supports_graph(Device::Ane, affine()));  // which needs no hardware
}

TEST(Support, ARefusalInsideADecompositionNamesTheUsersNode) {
  struct WithoutErf : Backend {
    bool lowers(OpKind kind) const override { return kind != OpKind::Erf; }
    bool claims(const Graph& /*graph*/, const Node& /*node*/) const override { return false; }
    std::optional<std::string> refusal(const Graph& /*graph*/, const Node& node) const override {
      return lowers(node.kind) ? std::nullopt : std::optional<std::string>("it has no erf");
    }
    std::vector<DeviceStatus> status() const override { return {}; }
    std::unique_ptr<Executable> compile(const Graph& /*graph*/, const CompileOptions& /*options*/) const override {
      return {};
    }
  } backend;
  Graph g;
  const Value x = silu(g.input("x", {2}));
  g.set_outputs({x});
  EXPECT_FALSE(first_refusal(lower(g, backend, PrecisionPolicy::AlwaysF32), backend));
  const NameScope scope(g, "act");
  g.set_outputs({gelu(x)});
  EXPECT_EQ(first_refusal(lower(g, backend, PrecisionPolicy::AlwaysF32), backend)->name, "act");
}

TEST(Hoisting, TakesFrozenWorkButNotViewsGrowthOrWhatIsUpdated) {
  Graph g;
  const Value x = g.input("x", {300, 300}), w = g.param("w", {300}), moving = g.param("moving", {300});
  const Value outer = unsqueeze(w, {1}) * w;
  g.set_outputs({x * exp(w) + outer + sin(moving)});
  g.update(moving, moving + 1);
  const HoistedGraph split = hoist(g);
  ASSERT_EQ(split.values.size(), 1);
  EXPECT_EQ(split.values[0].params, std::vector<std::string>{"w"});
  EXPECT_EQ(count_nodes(split.prologue, OpKind::Exp), 1);
  EXPECT_EQ(count_nodes(split.main, OpKind::Exp), 0);
  EXPECT_EQ(count_nodes(split.main, OpKind::Sin), 1);

  Graph other;  // the same value has the same key in another graph, and another value does not
  const Value same = other.param("w", {300});
  other.set_outputs({exp(same), log(same)});
  EXPECT_EQ(hoist(other).values[0].key, split.values[0].key);
  EXPECT_NE(hoist(other).values[1].key, split.values[0].key);
}

/// sum(x * exp(w)) for each row, counting the builder's calls after the one that checks the parameter's name.
Func counted_model(const std::shared_ptr<std::atomic<int>>& builds = std::make_shared<std::atomic<int>>()) {
  const auto builder = [builds](Graph& g) {
    ++*builds;
    const Value scaled = g.input("x", {Dim("batch"), 2}) * exp(g.param("w", {2}));
    g.label("scaled", scaled);
    return sum(scaled, {1});
  };
  Func model = Func("model", builder).with_param("w", {0, 0});
  EXPECT_EQ(builds->exchange(0), 1);
  return model;
}

TEST(Func, BuildsOnceForEachSignatureAndSharesThatBetweenParameterValues) {
  for_each_device([](Device device) {
    const auto builds = std::make_shared<std::atomic<int>>();
    const Func model = counted_model(builds);
    EXPECT_TRUE(holds(model.run_on(device, {{"x", {1, 2}}})[0], {3}));
    EXPECT_TRUE(holds(model.run_on(device, {{"x", {1, 2, 3, 4}}})[0], {3, 7}));
    EXPECT_TRUE(holds(model.with_param("w", {0, 1}).run_on(device, {{"x", {5, 1}}})[0], {7.718282}, 1e-6));
    EXPECT_TRUE(holds(model.run_on(device, {{"x", {5, 1}}})[0], {6}));
    EXPECT_EQ(*builds, 2);
  });
}

TEST(Func, TheCacheIsBoundedAndEmptiedWithItsFunc) {
  clear_cache();
  const auto builds = std::make_shared<std::atomic<int>>();
  std::optional<Func> model = counted_model(builds);
  const auto call = [&](int64_t batch) { model->run_on(Device::Reference, {{"x", Tensor::zeros({batch, 2})}}); };
  call(4);
  const size_t one = cache_bytes();
  set_cache_limit(2 * one);
  for (const int64_t batch : {2, 4, 3, 4, 2}) call(batch);
  EXPECT_EQ(*builds, 4);  // 3 took the place of 2, which had been unused for longest
  EXPECT_LE(cache_bytes(), 2 * one);
  set_cache_limit(size_t{1} << 30);
  EXPECT_GT(cache_bytes(), 0);
  model.reset();
  EXPECT_EQ(cache_bytes(), 0);
}

TEST(Func, AValueThatDecidesAShapeIsPartOfTheSignature) {
  const Func head("head", [](Graph& g) {
    const Value x = g.input("x", {4}), count = g.input("count", {}, DType::I64);
    return slice(x, 0, {0, known_value(count * 2).item<int64_t>()});
  });
  EXPECT_TRUE(holds(head.run({{"x", {1, 2, 3, 4}}, {"count", {1}}})[0], {1, 2}));
  EXPECT_TRUE(holds(head.run({{"x", {5, 6, 7, 8}}, {"count", {2}}})[0], {5, 6, 7, 8}));
  EXPECT_TRUE(holds(head.grad({"x"}).run({{"x", {5, 6, 7, 8}}, {"count", {1}}})[0], {1, 1, 0, 0}));
  const Func weighed("weighed", [](Graph& g) { return g.constant(known_value(g.param("w", {1}))); });
  for (const double weight : {2, 3}) EXPECT_TRUE(holds(weighed.with_param("w", {weight}).run()[0], {weight}));
}

TEST(Func, AnInitialValueCannotDependOnTheSignature) {
  const Func scaled("scaled", [](Graph& g) {
    const Value x = g.input("x", {Dim("n")});
    return x * g.param("s", Tensor::full({}, x.shape()[0] / 2));
  });
  EXPECT_TRUE(holds(scaled.run({{"x", {1, 2}}})[0], {1, 2}));
  EXPECT_TRUE(holds(scaled.run({{"x", {1, 2, 3}}})[0], {1, 2, 3}));
  EXPECT_TRUE(fails_with("different initial values", [&] { scaled.run({{"x", {1, 2, 3, 4}}}); }));
}

TEST(Func, NamesEachMistake) {
  const Func model = counted_model();
  const Func pair("pair", [](Graph& g) {
    const Value a = g.input("a", {Dim("n")});
    return a + g.input("b", {Dim("n")});
  });
  const Func counter("counter", [](Graph& g) { g.update(g.param("n", {}), g.full({}, 1)); });
  const std::pair<const char*, std::function<void()>> mistakes[] = {
      {"no input \"X\"; did you mean \"x\"?", [&] { model.run({{"X", {1, 2}}}); }},
      {"input \"x\" is [batch,2] and was not given", [&] { model.run(); }},
      {"must have shape [batch,2], but was given [2,3]", [&] { model.run({{"x", Tensor::zeros({2, 3})}}); }},
      {"3 flat numbers do not settle", [&] { model.run({{"x", {1, 2, 3}}}); }},
      {"no parameter \"W\"", [&] { model.with_param("W", {1, 2}).run({{"x", {1, 2}}}); }},
      {"takes 2 numbers", [&] { model.with_param("w", {1}).run({{"x", {1, 2}}}); }},
      {"axis \"n\" is 2 elsewhere", [&] { pair.run({{"a", Tensor::zeros({2})}, {"b", Tensor::zeros({1})}}); }},
      {"a Func is immutable", [&] { counter.run(); }},
      {"no value \"scald\"; did you mean \"scaled\"?", [&] { model.with_outputs({"scald"}).run({{"x", {1, 2}}}); }},
  };
  for (const auto& [words, mistake] : mistakes) EXPECT_TRUE(fails_with(words, mistake)) << words;
}

TEST(Func, TransformsKeepDynamicAxesAndCompose) {
  const Func model = counted_model();
  const Tensor x(std::vector<float>{1, 2, 3, 4}, {2, 2});
  EXPECT_TRUE(holds(model.grad({"w"}).run({{"x", x}})[0], {4, 6}));
  EXPECT_TRUE(holds(model.value_and_grad({"w"}).run({{"x", {1, 2}}, {"d_output", {3}}})[1], {3, 6}));
  EXPECT_TRUE(holds(model.jvp({"w"}).run({{"x", x}, {"tangent.w", {1, 0}}})[1], {1, 3}));
  EXPECT_TRUE(holds(model.hvp({"w"}).run({{"x", x}, {"tangent.w", {1, 2}}})[2], {4, 12}));
  EXPECT_TRUE(holds(model.jacobian({"w"}).run({{"x", x}})[1], {1, 2, 3, 4}));
  EXPECT_TRUE(holds(model.grad({"w"}).grad({"x"}).run({{"x", x}, {"d_output2", {5, 7}}})[0], {5, 7, 5, 7}));

  const Func per_sample = model.grad({"w"}).vmap({"x"});
  EXPECT_TRUE(holds(per_sample.run({{"x", x.reshape({2, 1, 2})}})[0], {1, 2, 3, 4}));
  EXPECT_EQ(to_string(per_sample.inputs()[0].shape), "[vmap,batch,2]");
  EXPECT_EQ(model.graph({}, {{"batch", 7}}).find("x").shape(), (Shape{7, 2}));
}

TEST(Func, CalledTwiceInAnotherItSharesItsParameters) {
  const Func tower = counted_model().with_param("w", {0, 1}).with_outputs({"scaled"});
  const Func twins("twins", [=](Graph& g) {
    const Value other = g.input("other", {Dim("batch"), 2});
    const Value first = tower.call(g)[0];
    return sum(first) + sum(tower.call(g, {{"x", other}})[0]);
  });
  const Feeds feeds{{"other", Tensor::full({3, 2}, 1)}, {"x", {10, 0}}};
  EXPECT_EQ(names_of(twins.inputs()), (std::vector<std::string>{"other", "x"}));
  EXPECT_TRUE(holds(twins.grad({"w"}).run(feeds)[0], {13, 3 * 2.718282}, 1e-5));
  EXPECT_TRUE(holds(twins.with_param("w", {0, 0}).run(feeds)[0], {16}));

  const Func clash("clash", [=](Graph& g) { return tower.call(g)[0] + tower.with_param("w", {2, 2}).call(g)[0]; });
  EXPECT_TRUE(fails_with("declared twice with different values", [&] { clash.run({{"x", {1, 2}}}); }));
}

TEST(Func, ASlowCompileHoldsUpNoOtherCall) {
  std::promise<void> entered, release;
  const Func model("model", [&](Graph& g) {
    const Value x = g.input("x", {Dim("n")});
    if (x.shape()[0] == 2) {
      entered.set_value();
      release.get_future().wait();
    }
    return -x;
  });
  auto slow = std::async(std::launch::async, [&] { return model.run({{"x", {1, 2}}}); });
  entered.get_future().wait();
  EXPECT_TRUE(holds(model.run({{"x", {3}}})[0], {-3}));
  release.set_value();
  EXPECT_TRUE(holds(slow.get()[0], {-1, -2}));
}

}  // namespace
}  // namespace cotan
