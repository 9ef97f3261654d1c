// What only C++ can show of loops: its overloads, a warm run's allocations, and stop scopes.
#include "cotan/loops.h"

#include "cotan/stopping.h"
#include "support/allocations.h"
#include "support/testing.h"

namespace cotan {
namespace {

using namespace cotan::testing;

TEST(Loops, TakeOneValueOrSeveral) {
  Graph g;
  const Value xs = g.input("xs", {4}), one = g.full({}, 1);
  const auto fibonacci = [](const Values& pair, const Value& /*none*/) {
    return std::pair(Values{pair[1], pair[0] + pair[1]}, pair[0]);
  };
  const auto running_sum = [](const Value& total, const Value& x) { return std::pair(total + x, total + x); };
  const auto [total, sums] = scan(running_sum, one, xs, {.reverse = true});
  const Value power = while_loop([&](const Value& x) { return x < total; }, [](const Value& x) { return x * 2; }, one);
  const auto less = [](const Value& a, const Value& b) { return a - b; };
  const auto both = [](const Value& a, const Value& b) { return a + b; };
  g.set_outputs(
      {scan(fibonacci, {one, one}, {}, {.length = 6}).second, sums, cond(power > 10, less, both, power, one)});
  for_each_device([&](Device device) {
    if (device == Device::Ane) return;  // the while loop has no bound
    const std::vector<Tensor> results = run(device, g, {{"xs", {1.F, 2.F, 3.F, 4.F}}});
    EXPECT_TRUE(holds(results[0], {1, 1, 2, 3, 5, 8}));
    EXPECT_TRUE(holds(results[1], {11, 10, 8, 5}));
    EXPECT_TRUE(holds(results[2], {15}));
  });
}

TEST(Loops, AWarmRunAllocatesNothing) {
  Graph g;
  const auto step = [&](const Value& h, const Value& x) {
    Value next = tanh(matmul(h, g.param("w", {16, 16})) + x);
    return std::pair(cond(sum(next) > 0, [&] { return next; }, [&] { return -next; }), next);
  };
  g.set_outputs({scan(step, g.full({2, 16}, 0), g.input("xs", {30, 2, 16})).second});
  const Feeds feeds = seed_graph(g);
  const CompiledGraph compiled = Session(Device::Cpu).compile(g);
  const Tensor outputs[] = {Tensor::empty({30, 2, 16})};
  compiled.run(feeds, outputs);
  const int64_t before = allocation_count();
  compiled.run(feeds, outputs);
  EXPECT_EQ(allocation_count(), before);
  EXPECT_TRUE(close(outputs[0], run(Device::Reference, g, feeds)[0]));
}

TEST(Loops, DeepNestingCompiles) {
  Graph g;
  const std::function<Value(const Value&, int)> nest = [&](const Value& x, int depth) {
    if (depth == 0) return x * 3;
    return cond(x > 0, [&] { return nest(x + 1, depth - 1); }, [&] { return x; });
  };
  g.set_outputs({nest(g.input("x", {}), 24)});
  EXPECT_TRUE(holds(run(Device::Cpu, g, {{"x", {1.F}}})[0], {75}));
}

TEST(StopScope, EndsALongPlainRunBeforeItsUpdates) {
  Graph g;
  const Value count = g.param("count", Tensor::zeros({}));
  Value x = g.input("x", {256, 256});
  for (int layer = 0; layer < 3; ++layer) x = matmul(x, x) * 0.01;
  g.update(count, count + 1 + 0 * sum(x));
  const Feeds feeds = seed_graph(g);
  const CompiledGraph compiled = Session(Device::Cpu).compile(g);
  {
    const std::stop_source source;
    const StopScope outer(source.get_token()), inner([] { return false; });
    compiled.run(feeds);
    source.request_stop();
    EXPECT_TRUE(fails_with("stopped", [&] { compiled.run(feeds); }, ErrorKind::Stopped));
  }
  compiled.run(feeds);
  EXPECT_TRUE(holds(compiled.param("count"), {2}));
}

}  // namespace
}  // namespace cotan
