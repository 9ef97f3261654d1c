// Func::run_sharded, and how rows are divided.
#include <mutex>

#include "runtime/sharding.h"
#include "support/testing.h"

namespace cotan::testing {
namespace {

/// Notes in `sizes` the number of rows of each signature that it is built for.
Func layer(const std::shared_ptr<Ints>& sizes = std::make_shared<Ints>()) {
  return {"layer", [sizes, mutex = std::make_shared<std::mutex>()](Graph& g) {
            const Value x = g.input("x", {Dim("batch"), 3});
            const Value y = matmul(x, g.param("w", Tensor::normal({3, 2}, 1))) * g.input("gain", {Dim("n")});
            const std::lock_guard lock(*mutex);
            sizes->push_back(x.shape()[0]);
            return Values{y, flatten(y), argmax(y)};
          }};
}

Feeds batch_of(int64_t rows) { return {{"x", Tensor::normal({rows, 3}, 2)}, {"gain", {2.0F, 3.0F}}}; }

TEST(RunSharded, MatchesOneDeviceAtAnyNumberOfRows) {
  const Func model = layer();
  for_each_device([&](Device device) {
    for (const int64_t rows : {1, 2, 7}) {
      const std::vector<Tensor> joined = model.run_sharded({Device::Cpu, device, Device::Cpu}, batch_of(rows));
      const std::vector<Tensor> whole = model.run_on(Device::Cpu, batch_of(rows));
      EXPECT_TRUE(close(joined[0], whole[0]));
      EXPECT_TRUE(close(joined[1], whole[1]));
      EXPECT_EQ(joined[2].to_vector<int64_t>(), whole[2].to_vector<int64_t>());
      EXPECT_EQ(joined[0].device(), Device::Cpu);
    }
  });
  EXPECT_EQ(model.run_sharded({Device::Cpu, Device::Cpu}, batch_of(0))[0].shape(), (Shape{0, 2}));
}

TEST(RunSharded, FollowsTheSharesAndTheChosenInputs) {
  const auto sizes = std::make_shared<Ints>();
  layer(sizes).run_sharded({Device::Cpu, Device::Cpu}, batch_of(12), {.shares = {1, 3}});
  EXPECT_EQ(std::ranges::count(*sizes, 3), 1);
  EXPECT_EQ(std::ranges::count(*sizes, 9), 1);

  const Func pairs("pairs", [](Graph& g) { return g.input("a", {Dim("m")}) * g.input("b", {Dim("n")}); });
  const Feeds feeds{{"a", {1.0F, 2.0F, 3.0F, 4.0F}}, {"b", {5.0F, 6.0F, 7.0F, 8.0F}}};
  EXPECT_TRUE(holds(pairs.run_sharded({Device::Cpu, Device::Cpu}, feeds, {.inputs = {"a", "b"}})[0], {5, 12, 21, 32}));
}

TEST(RunSharded, GivesOneWorkersResultWhereRowsMix) {
  const std::vector two(2, Device::Cpu);
  const Feeds feeds = batch_of(6);  // so that each part has as many rows as the weight
  EXPECT_TRUE(close(layer().grad({"w"}).run_sharded(two, feeds), layer().grad({"w"}).run_on(Device::Cpu, feeds)));
  const std::vector<std::function<Value(const Value&)>> bodies{
      [](auto& x) { return sum(x); },
      [](auto& x) { return x - mean(x, {0}); },
      [](auto& x) { return cumsum(x, 0); },
      [](auto& x) { return x / x.shape()[0]; },
      [](auto& x) { return x + x.graph().iota(x.shape(), 0, DType::F32); },
      [](auto& x) { return flatten(transpose(x)); },
  };
  for (const auto& body : bodies) {
    const Func model("mixing", [=](Graph& g) { return body(g.input("x", {Dim("batch"), 3})); });
    EXPECT_TRUE(close(model.run_sharded(two, {feeds[0]}, {.shares = {1, 2}}), model.run_on(Device::Cpu, {feeds[0]})));
  }
}

TEST(RunSharded, RefusesWhatCannotBeDivided) {
  const std::vector two(2, Device::Cpu);
  const Feeds feeds = batch_of(6);
  const Func fixed("fixed", [](Graph& g) { return g.input("x", {6, 3}); });
  EXPECT_TRUE(fails_with("needs a dynamic first axis", [&] { fixed.run_sharded(two, {feeds[0]}); }));
  EXPECT_TRUE(fails_with("has no input \"z\"", [&] { layer().run_sharded(two, feeds, {.inputs = {"z"}}); }));
  EXPECT_TRUE(fails_with("has 2 rows, but", [&] { layer().run_sharded(two, feeds, {.inputs = {"x", "gain"}}); }));
  EXPECT_TRUE(fails_with("1 shares for 2", [&] { layer().run_sharded(two, feeds, {.shares = {1}}); }));
  EXPECT_TRUE(fails_with("at least one worker", [&] { layer().run_sharded(std::vector<Session>(), feeds); }));
}

TEST(Shares, DivideEveryRowAndFollowOnlyClearDifferencesInSpeed) {
  EXPECT_EQ(divide_rows(10, {1, 1, 1}), (Ints{0, 3, 7, 10}));
  EXPECT_EQ(divide_rows(1, {1, 1, 1}), (Ints{0, 0, 1, 1}));
  EXPECT_EQ(divide_rows(11, {1, 0, 2}, 4), (Ints{0, 4, 4, 11}));
  EXPECT_EQ(shares_for({1, 4}), (std::vector{1.0, 0.25}));
  EXPECT_EQ(shares_for({1, 1.1}), (std::vector{1.0, 1.0}));
}

}  // namespace
}  // namespace cotan::testing
