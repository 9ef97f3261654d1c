// In Winograd convolution, a NaN, an infinity or an outlier reaches only the results that depend on it.
#include <cmath>

#include "backends/cpu/platform.h"
#include "cotan/cotan.h"
#include "ir/format.h"
#include "support/testing.h"

namespace cotan {
namespace {

using namespace cotan::testing;

struct Layer {
  int64_t batch, inputs, outputs, side;
  const char* algorithm;
};

// With the widest vectors. Channels do not fill those, and tiles overhang the image.
constexpr Layer kLayers[] = {{1, 33, 35, 22, "(winograd 4x4)"},
                             {2, 35, 43, 11, "(winograd 4x4, late)"},
                             {40, 50, 49, 2, "(winograd 2x2)"},
                             {12, 63, 67, 2, "(winograd 2x2, late)"}};

/// Half of x and dy are zeros, as after a relu, so that many gradients do not depend on a given value.
struct Data {
  explicit Data(const Layer& layer)
      : x(Tensor::normal({layer.batch, layer.inputs, layer.side, layer.side}, 1)),
        w(Tensor::normal({layer.outputs, layer.inputs, 3, 3}, 2, 0.1)),
        dy(Tensor::normal({layer.batch, layer.outputs, layer.side, layer.side}, 3)) {
    for (const Tensor& image : {x, dy})
      for (float& value : image.mutable_data<float>()) value = std::max(value, 0.f);
  }
  Tensor x, w, dy;
};

/// Sets a pixel of the first image, in every `step`th channel.
void set_pixel(const Tensor& image, int64_t row, int64_t column, float value, int64_t step = 7) {
  const int64_t side = image.shape()[3];
  for (int64_t channel = 1; channel < image.shape()[1]; channel += step)
    image.mutable_data<float>()[(channel * side + row) * side + column] = value;
}

/// y, dx and dw from convolutions that do no padding of their own, and the sums of their terms' magnitudes.
std::vector<Tensor> plain_results(const Data& data) {
  Graph g;
  const Value x = g.param("x", data.x), w = g.param("w", data.w), dy = g.param("dy", data.dy);
  const auto padded = [](const Value& image) { return pad(image, {0, 0, 1, 1}, {0, 0, 1, 1}); };
  const auto passes = [&](const Value& x, const Value& w, const Value& dy) {
    return Values{conv2d(padded(x), w), conv2d(padded(dy), reverse(move_axis(w, 0, 1), {2, 3})),
                  conv2d_backward_weight(padded(x), w, dy)};
  };
  Values outputs = passes(x, w, dy);
  for (const Value& bound : passes(abs(x), abs(w), abs(dy))) outputs.push_back(bound);
  outputs[0] = maximum(outputs[0] + dy, -1);
  outputs[3] = outputs[3] + abs(dy);
  g.set_outputs(outputs);
  return run(Session(Device::Reference), g);
}

/// `floor` is the error allowed to a result that has few terms or none.
void expect_plain_results(const Layer& layer, const Data& data, double floor = 1e-4) {
  const std::vector<Tensor> plain = plain_results(data);
  for (const cpu::Isa isa : cpu::supported_isas()) {
    const cpu::ScopedIsa forced(isa);
    for (const bool is_frozen : {true, false}) {
      SCOPED_TRACE(fmt::format("{} on {}, frozen: {}", layer.algorithm, cpu::isa_name(isa), is_frozen));
      Graph g;
      const Value x = g.input("x", data.x.shape()), dy = g.input("dy", data.dy.shape());
      const Value w = is_frozen ? g.param("w", data.w) : g.input("w", data.w.shape());
      const ConvOptions same{.padding = {1}};
      g.set_outputs({maximum(conv2d(x, w, same) + dy, -1), conv2d_backward_input(x, w, dy, same),
                     conv2d_backward_weight(x, w, dy, same)});
      Feeds feeds{{"x", data.x}, {"dy", data.dy}};
      if (!is_frozen) feeds.push_back({"w", data.w});
      const CompiledGraph compiled = Session(Device::Cpu).with_threads(is_frozen ? 1 : 3).compile(g);
      const auto has_algorithm = [&](const Plan::Step& step) {
        return step.kernel.find(layer.algorithm) != std::string::npos;
      };
      if (isa == cpu::supported_isas().front()) {
        ASSERT_TRUE(std::ranges::any_of(compiled.plan().steps, has_algorithm));
      }

      const std::vector<Tensor> results = compiled.run(feeds);
      for (size_t pass = 0; pass < 3; ++pass) {
        const float *found = results[pass].data<float>().data(), *wanted = plain[pass].data<float>().data(),
                    *bound = plain[pass + 3].data<float>().data();
        for (int64_t at = 0, count = results[pass].element_count(); at < count; ++at) {
          if (found[at] == wanted[at] || (std::isnan(found[at]) && std::isnan(wanted[at]))) continue;
          if (std::isfinite(wanted[at]) && std::abs(found[at] - wanted[at]) <= floor + 1e-5 * bound[at]) continue;
          FAIL() << "pass " << pass << " at " << at << ": " << found[at] << ", not " << wanted[at];
        }
      }
    }
  }
}

TEST(WinogradOutliers, APixelStaysWithinItsWindows) {
  for (const Layer& layer : kLayers) {
    for (const float value : {NAN, -INFINITY, 1e7f}) {
      SCOPED_TRACE(value);
      const Data data(layer);
      set_pixel(data.x, layer.side / 2, 1, value);
      set_pixel(data.dy, 0, layer.side - 1, value);
      // Every result of a 2x2 image depends on each pixel, so only the weight gradient tells there.
      expect_plain_results(layer, data);
    }
  }
}

TEST(WinogradOutliers, AWeightStaysWithinItsResults) {
  for (const Layer& layer : kLayers) {
    for (const float value : {INFINITY, 1e7f}) {
      SCOPED_TRACE(value);
      const Data data(layer);
      data.w.mutable_data<float>()[(2 * layer.inputs + 20) * 9 + 1] = value;
      expect_plain_results(layer, data);
    }
  }
}

TEST(WinogradOutliers, ARegionOfMissingValuesStaysWithinItsWindows) {
  const Layer& layer = kLayers[0];
  const Data data(layer);
  for (int64_t row = 0; row < 18; ++row) {
    for (int64_t column = 0; column < layer.side; ++column) {
      if (row < 17) set_pixel(data.x, row, column, -1e9);
      set_pixel(data.dy, row, column, 0, 1);  // the loss leaves them out
    }
  }
  expect_plain_results(layer, data);
}

TEST(WinogradOutliers, ALoneValueLeavesZerosAroundIt) {
  const Layer& layer = kLayers[0];
  const Data data(layer);
  for (const Tensor& image : {data.x, data.dy}) std::ranges::fill(image.mutable_data<float>(), 0.f);
  set_pixel(data.x, 5, 6, 1e7);
  set_pixel(data.dy, 6, 6, 1);
  expect_plain_results(layer, data, 1e-5);
  set_pixel(data.x, 17, 17, 1);
  set_pixel(data.dy, 17, 18, 1);
  expect_plain_results(layer, data, 1e-5);
}

/// Both passes along a line. Each result is within a few roundings of its own window's samples, times the `sizes` of
/// the weights: so it is exactly zero where those samples are.
void expect_plain_lines(const Tensor& x, const Tensor& w, const Tensor& sizes) {
  Graph g;
  const Value source = g.input("x", x.shape()), filters = g.param("w", w);
  const ConvOptions valid{.dilation = {2}};
  const auto passes = [&](const Value& source, const Value& filters) {
    return Values{conv(source, filters, valid), conv_transpose(source, filters, {.dilation = {2}})};
  };
  g.set_outputs(passes(abs(source), abs(g.param("sizes", sizes))));
  const std::vector<Tensor> bounds = run(Device::Reference, g, {{"x", x}});
  g.set_outputs(passes(source, filters));
  const std::vector<Tensor> plain = run(Device::Reference, g, {{"x", x}});
  for (const cpu::Isa isa : cpu::supported_isas()) {
    const cpu::ScopedIsa forced(isa);
    const CompiledGraph compiled = Session(Device::Cpu).compile(g);
    const auto is_winograd = [](const Plan::Step& step) { return step.kernel.ends_with("(winograd 1-D)"); };
    ASSERT_EQ(std::ranges::count_if(compiled.plan().steps, is_winograd), 2);
    const std::vector<Tensor> results = compiled.run({{"x", x}});
    for (size_t pass = 0; pass < 2; ++pass) {
      const auto found = results[pass].data<float>(), wanted = plain[pass].data<float>();
      const auto bound = bounds[pass].data<float>();
      for (size_t at = 0; at < found.size(); ++at) {
        if (found[at] == wanted[at] || (std::isnan(found[at]) && std::isnan(wanted[at]))) continue;
        if (std::isfinite(wanted[at]) && std::abs(found[at] - wanted[at]) <= 1e-5 * bound[at]) continue;
        FAIL() << cpu::isa_name(isa) << ", pass " << pass << " at " << at << ": " << found[at] << ", not "
               << wanted[at];
      }
    }
  }
}

TEST(WinogradOutliers, ASampleOfALineStaysWithinItsWindows) {
  constexpr int64_t kChannels = 35, kLength = 190;
  for (const int64_t taps : {3, 5, 7}) {
    SCOPED_TRACE(taps);
    const Tensor x = Tensor::normal({1, kChannels, kLength}, 1);
    float* const samples = x.mutable_data<float>().data();
    samples[3 * kLength + 1] = NAN, samples[34 * kLength + 42] = -INFINITY, samples[9 * kLength + 83] = 1e7;
    for (int64_t channel = 0; channel < kChannels; ++channel) std::fill_n(samples + channel * kLength + 121, 30, 0.f);
    const Shape filters{kChannels, kChannels, taps};
    expect_plain_lines(x, Tensor::normal(filters, 2, 0.1), Tensor::full(filters, 0.1));
  }
}

TEST(WinogradOutliers, AWeightOfALineStaysWithinItsResults) {
  const Tensor x = Tensor::normal({1, 35, 190}, 1), w = Tensor::normal({35, 35, 7}, 2, 0.1);
  std::fill_n(x.mutable_data<float>().data() + 20 * 190, 95, 0.f);
  w.mutable_data<float>()[(20 * 35 + 20) * 7 + 5] = 1e7;
  expect_plain_lines(x, w, w);
}

}  // namespace
}  // namespace cotan
