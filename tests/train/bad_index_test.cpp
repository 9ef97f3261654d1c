// An index out of range in the model, which a GPU finds only while the step runs.
#include "cotan/trainer.h"
#include "support/testing.h"

namespace cotan {
namespace {

using namespace cotan::testing;

void expect_no_update(const std::function<Value(const Value& weights, const Value& at)>& layer) {
  const Tensor first = Tensor::normal({3}, 1);
  const Func model("layer", [=](Graph& g) { return layer(g.param("w", first), g.input("at", {3}, DType::I32)); });
  for_each_target([&](Device device) {
    Trainer trainer(model, mse_loss("y"), SGD{.lr = 0.1}, {.device = device});
    const auto step = [&](int last) { trainer.step({{"at", {0, 1, last}}, {"y", {1.F, 2.F, 3.F}}}).loss(); };
    for (const int last : {3, -4}) EXPECT_TRUE(fails_with("out of range", [&] { step(last); }));
    EXPECT_TRUE(holds(trainer.weights()[0].value.tensor, first.to_vector<double>()));
    step(-3);
    EXPECT_FALSE(holds(trainer.weights()[0].value.tensor, first.to_vector<double>()));
  });
}

TEST(BadIndex, InALookupOfIntegersChangesNoWeight) {
  expect_no_update([](const Value& w, const Value& at) { return w * cast(gather(at + 1, at), DType::F32); });
}

TEST(BadIndex, InAWriteChangesNoWeight) {
  expect_no_update(
      [](const Value& w, const Value& at) { return w * scatter_along(full_like(w, 1), at, full_like(w, 2), 0); });
}

TEST(BadIndex, KeepsAGraphFromMakingItsUpdates) {
  Graph graph;
  const Value table = graph.param("table", Tensor({1.F, 2.F, 3.F}, {3})), runs = graph.param("runs", Tensor::zeros({}));
  const Value row = gather(table, graph.input("at", {1}, DType::I32));
  graph.update(table, table + row);
  graph.update(runs, runs + 1);
  graph.set_outputs({row, softmax_cross_entropy_with_logits(table, graph.input("label", {}, DType::I32))});
  for_each_target([&](Device device) {
    const CompiledGraph compiled = Session(device).compile(graph);
    const auto run = [&](int at, int label) { compiled.run({{"at", {at}}, {"label", {label}}})[0].to(Device::Cpu); };
    EXPECT_TRUE(fails_with("out of range", [&] { run(3, 0); }));
    EXPECT_TRUE(fails_with("out of range", [&] { run(0, 3); }));
    run(-1, -100);
    EXPECT_TRUE(holds(compiled.param("table"), {4, 5, 6}));
    EXPECT_TRUE(holds(compiled.param("runs"), {1}));
  });
}

}  // namespace
}  // namespace cotan
