// The steps that a convolutional network gets on the CPU, and that they match `Reference`.
#include <algorithm>
#include <cmath>
#include <map>

#include "backends/cpu/platform.h"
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
  /// An output that was computed channels-last takes a copy.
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
  net.check({net.layer(x, 20, 1, 2), net.layer(x, 20), hard_sigmoid(net.layer(x, 20, 7, 2))}, {{"copy", 3}});
}

TEST(CpuLayers, AnExpansionADepthwiseLayerAndAProjectionAreOneStep) {
  Network net;
  const Value stem = relu(net.layer(net.image({2, 3, 59, 37}), 19, 3, 2));
  const Value first = net.layer(clip(net.layer(stem, 19, 3, 1, 19), 0, 6), 11);
  const Value wide = hard_swish(net.layer(first, 43));
  const Value second = net.layer(silu(net.layer(wide, 43, 5, 1, 43)), 11) + first;
  const Value third = gelu(net.layer(net.layer(net.layer(channels(second, 2, 9), 40), 40, 3, 2, 10), 21));
  const Value fourth = net.layer(net.layer(second, 11, 4, 2, 11), 5);
  net.check({concat({third, net.layer(second, 3, 1, 2)}, 1), fourth}, {{"conv (implicit gemm, depthwise, 1x1)", 1},
                                                                       {"conv (1x1, depthwise, 1x1)", 1},
                                                                       {"conv (1x1, narrow groups, 1x1)", 1},
                                                                       {"conv (depthwise, 1x1)", 1}});
}

TEST(CpuLayers, ADepthwiseLayerSumsItsPixelsForSqueezeAndExcitation) {
  Network net;
  const auto excited = [&](const Value& y) {
    const Value squeezed = relu(net.layer(mean(y, {2, 3}, {.keep_dims = true}), 6));
    return net.layer(y * sigmoid(net.layer(squeezed, y.shape()[1])), 13);
  };
  const Value wide = silu(net.layer(net.image({3, 10, 17, 13}), 203));
  const Value first = excited(silu(net.layer(wide, 203, 3, 1, 203)));
  const Value second = excited(relu(net.layer(first, 13, 3, 2, 13)));
  net.check({first, second}, {{"conv (1x1, depthwise) with sums", 1}, {"conv (depthwise) with sums", 1}});
}

TEST(CpuLayers, ALargeImageIsScaledInCache) {
  Network net;
  const int64_t width = cpu::cache_sizes().l2_bytes / (3 * 19 * 25 * sizeof(float)) + 1;
  const Value wide = net.layer(net.image({3, 2, 25, width}), 19);
  net.check({net.layer(sigmoid(mean(wide, {2, 3}, {.keep_dims = true})) * wide, 3)},
            {{"conv (1x1) of joined input", 1}});
}

TEST(CpuLayers, ADenseBlockMakesNoConcat) {
  Network net;
  const auto normed = [&](const Value& x) { return (x - net.numbers(x)) * net.numbers(x) + net.numbers(x); };
  Values parts{net.layer(net.image({2, 3, 10, 14}), 270)};
  Value joined = parts[0];
  for (int depth = 0; depth < 3; ++depth) {
    parts.push_back(net.layer(depth == 1 ? silu(normed(joined)) : relu(normed(joined)), 11));
    joined = depth == 0 ? concat({joined, parts.back()}, 1) : concat(parts, 1);
  }
  const Value nested = concat({joined, channels(parts[1], 1, 4)}, 1);
  const Value halved = avgpool(conv(relu(normed(nested)), net.parameter({9, 306, 1, 1}, 0.05)), {.window = {2}});
  net.check({halved}, {{"conv (1x1) of joined input", 2}, {"join", 1}, {"window_sum", 1}, {"copy", 1}});
}

TEST(CpuLayers, AShuffleIsOnePass) {
  Network net;
  const auto shuffled = [](const Value& x, int64_t groups) {
    const Value grouped = reshape(x, {2, groups, -1, 5, 7});
    return reshape(transpose(grouped, {0, 2, 1, 3, 4}), x.shape().to_vector());
  };
  const Value stem = net.layer(net.image({2, 3, 5, 7}), 42);
  const Value first = shuffled(concat({channels(stem, 0, 21), net.layer(channels(stem, 21, 42), 21)}, 1), 2);
  net.check({net.layer(shuffled(net.layer(first, 21), 3), 20)}, {{"interleave", 2}, {"copy", 1}});
}

TEST(CpuLayers, ALonePointwiseLayerConvertsNoLayouts) {
  Network net;
  net.check({relu(net.layer(net.image({2, 37, 9, 7}), 21))}, {{"matmul", 1}, {"copy", 0}});
}

}  // namespace
}  // namespace cotan::testing
