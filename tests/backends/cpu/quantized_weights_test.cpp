// The plans of graphs with block-quantized weights, and when their products may round x.
#include <algorithm>

#include "cotan/trainer.h"
#include "cotan/transforms.h"
#include "ops/encoding.h"
#include "support/allocations.h"
#include "support/testing.h"

namespace cotan::testing {
namespace {

constexpr BlockFormat kFormat = BlockFormat::Q4_0;

Tensor bytes_of(const Shape& shape) { return quantize(Tensor::normal(shape, 1, 0.2), kFormat); }

int64_t count_steps(const Plan& plan, std::string_view words) {
  return std::ranges::count_if(plan.steps,
                               [&](const Plan::Step& step) { return step.kernel.find(words) != std::string::npos; });
}

/// Two layers, with a gain to train between them. So the first is behind all that is differentiated.
Value two_layers(Graph& graph) {
  const Value w = graph.param("w", bytes_of({64, 64}));
  const Value hidden = quantized_matmul(graph.input("x", {3, 64}), w, kFormat);
  return quantized_matmul(hidden * graph.param("gain", Tensor::normal({64}, 2)), w, kFormat);
}

TEST(QuantizedWeights, ATiedHeadAndItsGradientShareOnePackedMatrix) {
  const Tensor bytes = bytes_of({48, 96});
  Graph graph;
  const Value table = graph.param("table", bytes);
  const Value embedded = quantized_gather(table, graph.input("ids", {5}, DType::I64), kFormat);
  const Value logits = quantized_matmul(embedded + graph.input("x", {5, 96}), table, kFormat);
  graph.set_outputs({tanh(logits + graph.param("bias", Tensor::normal({48}, 2)))});
  EXPECT_EQ(Session(Device::Cpu).compile(graph).plan().steps.size(), 3);

  const Graph gradient = grad_with_loss(graph, {"x"});
  const Feeds feeds{{"ids", Tensor(std::vector<int64_t>{0, 47, -1, -48, 17}, {5})},
                    {"x", Tensor::normal({5, 96}, 3)},
                    {"d_output", Tensor::normal({5, 48}, 4)}};
  const CompiledGraph compiled = Session(Device::Cpu).compile(gradient);
  const std::vector<Tensor> results = compiled.run(feeds);
  EXPECT_TRUE(close(results, run(Device::Reference, gradient, feeds), 1e-5));
  EXPECT_EQ(count_steps(compiled.plan(), "quantized_"), 3);
  EXPECT_LE(compiled.plan().hoisted_bytes, 1.05 * bytes.byte_count());

  const int64_t before = allocation_count();
  compiled.run(feeds, results);
  EXPECT_EQ(allocation_count(), before);
}

/// Products of x [1, rows, 64], each with a matrix of its own that reaches it through a node.
struct Layer {
  explicit Layer(int64_t rows) : x(graph.input("x", {1, rows, 64})) {}

  Value product(int64_t columns, BlockFormat format = kFormat) {
    const Tensor bytes = quantize(Tensor::normal({columns, 64}, ++count, 0.2), format);
    const Value flat = graph.param(std::to_string(count), bytes.reshape({bytes.element_count()}));
    return quantized_matmul(x, reshape(flat, {columns, -1}), format);
  }

  /// Checks the results, with an x that rounding keeps, and gives the plan.
  Plan check(const Values& outputs) {
    graph.set_outputs(outputs);
    std::vector<float> signs = Tensor::normal(x.shape(), 99).to_vector<float>();
    for (float& sign : signs) sign = sign < 0 ? -1 : 1;
    const Feeds feeds{{"x", Tensor(signs, x.shape())}};
    const CompiledGraph compiled = Session(Device::Cpu).compile(graph);
    EXPECT_TRUE(close(compiled.run(feeds), run(Device::Reference, graph, feeds), 1e-4));
    return compiled.plan();
  }

  Graph graph;
  Value x;
  int count = 0;
};

TEST(QuantizedWeights, ProductsOfOneInputAndOneFormatAreOneStep) {
  for (const int64_t rows : {1, 7}) {
    Layer layer(rows);
    const Plan plan = layer.check({tanh(layer.product(40)), layer.product(8) + 1, layer.product(24, BlockFormat::Q8_0),
                                   layer.product(17), layer.product(16), layer.product(32)});
    EXPECT_EQ(count_steps(plan, "quantized_matmul (8-bit x) x4"), 1);
    EXPECT_EQ(count_steps(plan, "quantized_matmul"), 3);
  }
}

TEST(QuantizedWeights, AGatedPairIsOneStepUnlessItsPartsAreWanted) {
  for (const Activation gate : {Activation::Silu, Activation::Gelu, Activation::GeluTanh}) {
    Layer layer(gate == Activation::Gelu ? 7 : 1);
    const Value values = layer.product(40), gates = activation(gate, layer.product(40));
    const Plan plan = layer.check({(gate == Activation::Silu ? gates * values : values * gates) + 1});
    EXPECT_EQ(plan.steps.size(), 1);
    EXPECT_EQ(count_steps(plan, "gated"), 1);
  }
  for (int wanted = 0; wanted < 3; ++wanted) {
    Layer layer(2);
    const Value values = layer.product(40), before = layer.product(40), gates = silu(before);
    EXPECT_EQ(count_steps(layer.check({gates * values, Values{values, before, gates}[wanted]}), "gated"), 0);
  }
  Layer unusual(2), mixed(2);
  EXPECT_EQ(count_steps(unusual.check({tanh(unusual.product(40)) * unusual.product(40)}), "gated"), 0);
  EXPECT_EQ(count_steps(mixed.check({silu(mixed.product(40)) * mixed.product(40, BlockFormat::Q5_0)}), "gated"), 0);
}

TEST(QuantizedWeights, HalfScalesArePackedAsTheyAre) {
  const GroupCoding coding{.zero = 8};
  const std::vector<Tensor> stored = quantize(Tensor::normal({32, 256}, 1, 0.1), coding, {.scales = DType::F16});
  Graph graph;
  const QuantizedMatrix w{{graph.param("codes", stored[0]), graph.param("scales", stored[1])}, {coding, 256, 16}};
  graph.set_outputs({quantized_matmul(graph.input("x", {7, 256}, DType::F16), w)});
  const Feeds feeds = seed_graph(graph);
  const CompiledGraph compiled = Session(Device::Cpu).compile(graph);
  EXPECT_TRUE(close(compiled.run(feeds), run(Device::Reference, graph, feeds), 4e-3));
  EXPECT_EQ(compiled.plan().hoisted_bytes, stored[0].byte_count() + stored[1].byte_count());
  EXPECT_EQ(count_steps(compiled.plan(), "plain"), 0);
}

TEST(QuantizedWeights, NewWeightsArePackedAgain) {
  Graph graph;
  graph.set_outputs({two_layers(graph)});
  const Graph gradient = grad_with_loss(graph, {"x"});
  const Feeds feeds{{"x", Tensor::normal({3, 64}, 3)}};
  CompiledGraph compiled = Session(Device::Cpu).compile(gradient),
                oracle = Session(Device::Reference).compile(gradient);
  compiled.run(feeds);
  for (CompiledGraph* each : {&compiled, &oracle})
    each->set_param("w", quantize(Tensor::normal({64, 64}, 5, 0.2), kFormat));
  EXPECT_TRUE(close(compiled.run(feeds), oracle.run(feeds), 1e-5));
}

TEST(QuantizedWeights, ALargeMatrixIsPackedInPiecesAndCanStillBeRead) {
  const auto tiled = [some = bytes_of({31, 1024})] {
    const Tensor all = Tensor::empty(some.shape().with(0, 31 * 300), DType::U8);
    for (size_t at = 0; at < all.byte_count(); at += some.byte_count())
      std::ranges::copy(some.data<uint8_t>(), &all.mutable_data<uint8_t>()[at]);
    return all;
  };
  Graph graph;
  graph.set_outputs({quantized_gather(graph.param("table", tiled()), graph.input("ids", {2}, DType::I32), kFormat)});
  const CompiledGraph compiled = Session(Device::Cpu).compile(graph);
  const Tensor rows = compiled.run({{"ids", Tensor(std::vector<int32_t>{30, -1}, {2})}})[0];
  const std::vector<double> last = dequantize(bytes_of({31, 1024}).rows(30, 31), kFormat).to_vector<double>();
  EXPECT_TRUE(holds(rows.rows(0, 1), last));
  EXPECT_TRUE(holds(rows.rows(1, 2), last));
  const Tensor recovered = compiled.param("table"), original = tiled();
  EXPECT_TRUE(std::ranges::equal(recovered.data<uint8_t>(), original.data<uint8_t>()));
}

TEST(QuantizedWeights, ABadIndexIsReportedBeforeAnyUpdate) {
  for (const bool is_frozen : {true, false}) {
    const Tensor bytes = bytes_of({19, 32});
    Graph graph;
    const Value calls = graph.param("calls", Tensor::zeros({1}));
    graph.update(calls, calls + 1);
    const Value table = is_frozen ? graph.param("table", bytes) : graph.input("table", bytes.shape(), DType::U8);
    graph.set_outputs({quantized_gather(table, graph.input("ids", {2}, DType::I32), kFormat)});
    const CompiledGraph compiled = Session(Device::Cpu).compile(graph);
    for (const int32_t index : {19, -20}) {
      Feeds feeds{{"ids", Tensor(std::vector<int32_t>{3, index}, {2})}};
      if (!is_frozen) feeds.push_back({"table", bytes});
      EXPECT_TRUE(fails_with(fmt::format("index {} is out of range for an axis of size 19", index),
                             [&] { compiled.run(feeds); }));
    }
    EXPECT_TRUE(holds(compiled.param("calls"), {0}));
  }
}

TEST(QuantizedWeights, OnlyInferenceRoundsX) {
  Graph graph;
  graph.set_outputs({two_layers(graph)});
  const Feeds feeds{{"x", Tensor::normal({3, 64}, 3)}};
  const Tensor exact = run(Device::Reference, graph, feeds)[0];
  for (const Graph& derived :
       {grad_with_loss(graph, {"gain"}), jvp(graph, {"gain"}), hvp(graph, {"gain"}), jacobian(graph, {"gain"})}) {
    const Plan plan = Session(Device::Cpu).compile(derived).plan();
    EXPECT_GE(count_steps(plan, "quantized_matmul (exact)"), 2);
    EXPECT_EQ(count_steps(plan, "-bit x") + count_steps(plan, "decode_weights"), 0);
  }
  EXPECT_TRUE(close(run(Device::Cpu, grad_with_loss(graph, {"gain"}), feeds)[0], exact, 1e-5));
  const Feeds wide{{"x", feeds[0].value.tensor.cast(DType::F64)}};
  EXPECT_TRUE(
      close(run(Session(Device::Cpu).with_policy(PrecisionPolicy::F64), graph, wide)[0].cast(DType::F32), exact, 1e-5));

  const CompiledGraph inference = Session(Device::Cpu).compile(graph);
  EXPECT_EQ(count_steps(inference.plan(), "quantized_matmul (8-bit x)"), 2);
  EXPECT_FALSE(close(inference.run(feeds)[0], exact, 1e-3));
  EXPECT_GT(cosine(inference.run(feeds)[0], exact), 0.9999);
}

TEST(QuantizedWeights, ATrainerRoundsNeitherInStepsNorInEvaluation) {
  Graph graph;
  graph.set_outputs({two_layers(graph)});
  Feeds batch{{"x", Tensor::normal({3, 64}, 3)}};
  batch.push_back({"y", run(Device::Reference, graph, batch)[0]});
  const Func model("two layers", [](Graph& built) { built.set_outputs({two_layers(built)}); });
  Trainer trainer(model, mse_loss("y"), SGD{}, {.device = Device::Cpu});
  EXPECT_LT(trainer.evaluate(batch).loss, 1e-10);  // rounding gives 5e-4
  EXPECT_LT(trainer.step(batch).loss(), 1e-10);
}

}  // namespace
}  // namespace cotan::testing
