// The steps that a convolutional network gets on the CPU, and that they match `Reference`.
#include <algorithm>
#include <cmath>
#include <map>

#include "support/testing.h"

namespace cotan::testing {
namespace {

/// Builds layers with seeded, frozen weights.
class Network {
 public:
  Value image(const Shape& shape) { return graph_.input("x", shape); }

  Value numbers(const Value& x) { return parameter({1, x.shape()[1], 1, 1}, 1); }

  Value layer(const Value& x, int64_t outputs, int64_t side = 1, int64_t stride = 1, int64_t groups = 1) {
    const int64_t inputs = x.shape()[1] / groups;
    const Value filters = parameter({outputs, inputs, side, side}, 1 / std::sqrt(inputs * side * side));
    return conv(x, filters, parameter({outputs}, 0.5), {.stride = {stride}, .padding = {side / 2}, .groups = groups});
  }

  Value parameter(const Shape& shape, double spread) {
    ++count_;
    return graph_.param("w" + std::to_string(count_), Tensor::normal(shape, count_, spread));
  }

  /// On each instruction set, and with few and many threads. With one, `wanted` says how many steps have each name.
  void check(const Values& outputs, const std::map<std::string, int>& wanted) {
    for (const Value& output : outputs) graph_.add_output("y" + std::to_string(graph_.outputs().size()), output);
    const Feeds feeds = seed_graph(graph_);
    const std::vector<Tensor> expected = run(Device::Reference, graph_, feeds);
    for_each_target([&](Device device) {
      if (device != Device::Cpu) return;
      for (const int threads : {1, 2, 16}) {
        const CompiledGraph compiled = Session(device).with_threads(threads).compile(graph_);
        EXPECT_TRUE(close(compiled.run(feeds), expected, 1e-4)) << threads << " threads";
        if (threads == 1) expect_steps(compiled.plan(), wanted);
      }
    });
  }

 private:
  static void expect_steps(const Plan& plan, const std::map<std::string, int>& wanted) {
    std::string all;
    for (const Plan::Step& step : plan.steps) all += step.kernel + "\n";
    for (const auto& entry : wanted) {
      const auto has_name = [&](const Plan::Step& step) { return step.kernel.starts_with(entry.first); };
      EXPECT_EQ(std::ranges::count_if(plan.steps, has_name), entry.second) << entry.first << " in\n" << all;
    }
  }

  Graph graph_;
  uint64_t count_ = 0;
};

Value channels(const Value& x, int64_t begin, int64_t end) { return slice(x, 1, {begin, end}); }

TEST(CpuLayers, EachAlgorithmReadsASliceAndWritesItsPartOfAConcat) {
  Network net;
  const Value stem = net.layer(net.image({2, 3, 25, 29}), 70, 3, 2);
  const Value part = channels(stem, 3, 51);
  const Value joined = concat(
      {silu(net.layer(part, 37, 3)), relu(net.layer(part, 9, 3, 1, 3)), hard_swish(net.layer(part, 48, 5, 1, 48)),
       net.layer(part, 48, 3, 1, 12), leaky_relu(net.layer(part, 21)), gelu(net.layer(part, 48) + part)},
      1);
  net.check({maxpool(joined, {.window = {2}})}, {{"conv (winograd", 1}, {"conv (narrow groups)", 1}, {"copy", 1}});
}

TEST(CpuLayers, AFirstLayerReadsPlanesWithOrWithoutPadding) {
  Network net;
  const Value x = net.image({2, 3, 12, 17});
  net.check({net.layer(x, 20, 1, 2), net.layer(x, 20), hard_sigmoid(net.layer(x, 20, 7, 2))}, {{"copy", 0}});
}

}  // namespace
}  // namespace cotan::testing
