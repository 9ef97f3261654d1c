// Convolution and pooling, against loops over every pair of an output pixel and a tap.
#include <gtest/gtest.h>

#include <cmath>

#include "backends/cpu/kernels/convolution.h"
#include "backends/cpu/kernels/kernel_testing.h"
#include "backends/cpu/kernels/planar_convolution.h"
#include "backends/cpu/kernels/pooling.h"
#include "backends/cpu/platform.h"

namespace cotan::cpu {
namespace {

WindowAxis axis(int64_t input, int64_t kernel, int64_t stride = 1, int64_t before = 0, int64_t after = 0,
                int64_t dilation = 1) {
  return {input, (input + before + after - (kernel - 1) * dilation - 1) / stride + 1, kernel, stride, dilation, before};
}
Window square(const WindowAxis& side) { return {WindowAxis{}, side, side}; }

/// Calls `body(output, tap, input)` in row-major order wherever the input is no padding. Pixels count through the
/// batch.
void for_each_tap(int64_t batch, const Window& w, const std::function<void(int64_t, int64_t, int64_t)>& body) {
  for (int64_t output = 0; output < batch * output_pixels(w); ++output) {
    for (int64_t tap = 0; tap < kernel_taps(w); ++tap) {
      int64_t input = 0, stride = 1, outputs = output, taps = tap;
      bool inside = true;
      for (int i = 2; i >= 0; --i) {
        const int64_t at = outputs % w[i].output * w[i].stride + taps % w[i].kernel * w[i].dilation - w[i].pad_before;
        inside = inside && at >= 0 && at < w[i].input;
        input += at * stride, stride *= w[i].input, outputs /= w[i].output, taps /= w[i].kernel;
      }
      if (inside) body(output, tap, outputs * stride + input);
    }
  }
}

void check_convolution(const ConvolutionShape& shape) {
  const int64_t in = shape.in_channels, out = shape.out_channels, taps = kernel_taps(shape.window);
  const int64_t group_in = in / shape.groups, group_out = out / shape.groups;
  SCOPED_TRACE(testing::Message() << in << " to " << out << " channels, width " << shape.window[2].input);
  const Fenced x(shape.batch * input_pixels(shape.window) * in, 1), w(out * group_in * taps, 2, 0.25f);
  const Fenced dy(shape.batch * output_pixels(shape.window) * out, 3, 0.25f);
  std::vector<double> y(dy.size()), dx(x.size()), dw(w.size());
  for_each_tap(shape.batch, shape.window, [&](int64_t output, int64_t tap, int64_t input) {
    for (int64_t o = 0; o < out; ++o) {
      const int64_t from = input * in + o / group_out * group_in, weight = o * group_in * taps + tap;
      const float *xs = x + from, *ws = w + weight;
      double sum = 0, given = dy[output * out + o], *dxs = dx.data() + from, *dws = dw.data() + weight;
      for (int64_t i = 0; i < group_in; ++i)
        sum += double{xs[i]} * ws[i * taps], dxs[i] += given * ws[i * taps], dws[i * taps] += given * xs[i];
      y[output * out + o] += sum;
    }
  });
  on_every_isa([&](int threads) {
    for (const bool forward : {true, false}) {
      for (const bool is_packed : {false, true}) {
        SCOPED_TRACE(testing::Message() << "forward " << forward << ", packed " << is_packed);
        const Convolution plan(shape, forward ? ConvolutionPass::Forward : ConvolutionPass::InputGradient, is_packed,
                               threads);
        const Fenced packed(plan.packed_floats());
        if (is_packed) plan.pack_weights(w, packed);
        check_with_epilogues(
            forward ? y : dx, forward ? out : in, threads, 5e-5, [&](float* result, const Epilogue& epilogue) {
              plan.run(forward ? x : dy, is_packed ? packed : w, result, epilogue, scratch_of(plan.scratch_bytes()));
            });
      }
    }
    const ConvolutionWeightGradient plan(shape, threads);
    const Fenced result(w.size());
    plan.run(x, dy, result, scratch_of(plan.scratch_bytes()));
    expect_close("dw", result, dw, 1e-4);
  });
}

const Window kAwkwardWindows[] = {
    square(axis(7, 3, 1, 1, 1)),
    square(axis(19, 3, 2, 1, 1)),
    square(axis(6, 1)),
    square(axis(7, 1, 2)),
    square(axis(8, 2, 2)),
    square(axis(11, 3, 2, 2, 1, 2)),                                  // dilation and stride share a factor
    {WindowAxis{}, axis(9, 2, 3, 0, 2, 2), axis(23, 4, 2, 5, 6, 3)},  // and do not
    {WindowAxis{}, axis(4, 2, 1, 3, 4), axis(12, 3, 1, -2, -1)},      // padding wider than the kernel, and negative
    {WindowAxis{}, WindowAxis{}, axis(40, 5, 1, 4, 0)},
    {WindowAxis{}, WindowAxis{}, axis(2, 3, 5, 1, 1)},  // a stride longer than the input
    {axis(5, 3, 2, 1, 1), axis(4, 2, 1, 0, 1), axis(6, 3, 1, 2, 2, 2)},
    square(axis(0, 1, 1, 1, 1)),
};

TEST(Convolution, MatchesAPlainLoopForAwkwardWindows) {
  for (const Window& window : kAwkwardWindows) {
    SCOPED_TRACE(&window - kAwkwardWindows);
    check_convolution({2, 5, 19, 1, window});
    check_convolution({2, 12, 9, 3, window});
    check_convolution({2, 19, 19, 19, window});
  }
}

TEST(Convolution, MatchesAPlainLoopForEveryKindOfLayer) {
  check_convolution({0, 3, 4, 1, square(axis(5, 3))});
  check_convolution({0, 3, 3, 3, square(axis(5, 3))});
  check_convolution({1, 3, 32, 1, square(axis(33, 7, 2, 3, 3))});
  check_convolution({3, 1, 8, 1, square(axis(28, 3, 1, 1, 1))});
  check_convolution({1, 4, 12, 4, square(axis(9, 3, 1, 1, 1))});
  check_convolution({2, 40, 40, 40, square(axis(30, 5, 1, 2, 2))});
  check_convolution({1, 9, 9, 9, square(axis(16, 7, 1, 3, 4))});
  check_convolution({1, 9, 9, 9, square(axis(7, 3, 1, 1, 1))});
  for (const int64_t taps : {3, 5}) check_convolution({2, 35, 35, 35, square(axis(38, taps, 2, taps / 2, taps / 2))});
  check_convolution({2, 128, 128, 2, square(axis(5, 3, 2, 1, 1))});
  check_convolution({1, 70, 120, 1, square(axis(13, 1))});
  for (const int64_t outputs : {5, 27}) check_convolution({3, 70, outputs, 1, square(axis(13, 1))});
  check_convolution({2, 60, 18, 1, square(axis(37, 2, 2))});
  check_convolution({1, 19, 3, 1, {WindowAxis{}, WindowAxis{}, axis(5300, 2, 3, 4, 3)}});  // padded in pieces
}

TEST(Convolution, MatchesAPlainLoopForNarrowGroups) {
  for (const int64_t group : {2, 4, 8, 16, 32}) {
    const int64_t groups = group < 16 ? 5 : 3, channels = group * groups;
    const ConvolutionShape shape{
        2, channels, channels, groups, {WindowAxis{}, axis(3, 3, 1, 1, 1), axis(14, 3, 1, 1, 1)}};
    EXPECT_STREQ(Convolution(shape, ConvolutionPass::Forward, true, 1).algorithm(), "narrow groups");
    check_convolution(shape);
    check_convolution({1, channels, channels, groups, {axis(2, 2), axis(4, 2, 2, 1, 0), axis(19, 3, 2, 3, 1)}});
  }
}

TEST(Convolution, MatchesAPlainLoopForDepthwiseLinesOfEveryWidth) {
  for (int64_t width = 1; width <= 17; ++width)
    for (const auto& [taps, stride] : {std::pair(2, 1), {3, 1}, {3, 2}, {5, 1}, {5, 2}, {7, 1}})
      check_convolution(
          {1, 17, 17, 17, {WindowAxis{}, axis(2, 2, 1, 1, 0), axis(width, taps, stride, taps / 2, taps / 2)}});
}

TEST(Convolution, MatchesAPlainLoopWhereWinogradIsChosen) {
  const std::pair<ConvolutionShape, std::string> cases[] = {
      {{1, 35, 43, 1, {WindowAxis{}, axis(15, 3, 1, 1, 1), axis(12, 3, 1, 0, 1)}}, "winograd 4x4, late"},
      {{5, 27, 21, 1, {WindowAxis{}, axis(23, 3, 1, 4, -1), axis(46, 3, 1, -1, 3)}}, "winograd 4x4"},
      {{17, 130, 70, 1, square(axis(2, 3, 1, 1, 1))}, "winograd 2x2, late"},
      {{75, 50, 81, 1, square(axis(2, 3, 1, 1, 1))}, "winograd 2x2"},
  };
  for (const auto& [shape, algorithm] : cases) {
    const ScopedIsa forced(supported_isas().front());
    EXPECT_EQ(Convolution(shape, ConvolutionPass::Forward, true, 1).algorithm(), algorithm);
    check_convolution(shape);
  }
}

TEST(Convolution, MatchesAPlainLoopOnSmallImages) {
  const ConvolutionShape shapes[] = {
      {16, 131, 70, 1, square(axis(2, 3, 1, 1, 1))},  // in several blocks of depth
      {29, 65, 107, 1, square(axis(1, 3, 1, 1, 1))},  // with taps that meet only padding, and a ragged panel
      {15, 64, 67, 1, square(axis(4, 3, 2, 1, 1))},
      {16, 66, 64, 1, {axis(2, 2, 1, 1, 0), axis(1, 1, 1, 1, 0), axis(7, 3, 3, 2, 1, 2)}},  // and pixels that meet none
  };
  for (const ConvolutionShape& shape : shapes) {
    SCOPED_TRACE(&shape - shapes);
    EXPECT_STREQ(Convolution(shape, ConvolutionPass::Forward, false, 1).algorithm(), "small images");
    EXPECT_STREQ(ConvolutionWeightGradient(shape, 1).algorithm(), "small images");
    check_convolution(shape);
  }
}

TEST(Convolution, MatchesAPlainLoopWhereAGradientHasAThinSide) {
  const ConvolutionShape shapes[] = {
      {7, 1, 32, 1, square(axis(29, 3, 1, 1, 1))},
      {3, 2, 16, 1, square(axis(19, 3, 2, 2, 1, 2))},                            // with several lines at a time
      {2, 1, 48, 1, {axis(3, 2), axis(2, 2, 1, 1, 0), axis(150, 4, 2, 3, -1)}},  // and with pieces of lines
      {3, 17, 96, 1, square(axis(23, 1))},
      {3, 80, 7, 1, square(axis(23, 1))},
  };
  for (const ConvolutionShape& shape : shapes) {
    EXPECT_STREQ(ConvolutionWeightGradient(shape, 1).algorithm(), "thin") << &shape - shapes;
    check_convolution(shape);
  }
}

Window line(const WindowAxis& along) { return {WindowAxis{}, WindowAxis{}, along}; }

TEST(Convolution, MatchesAPlainLoopWhereWinogradIsChosenAlongALine) {
  const ConvolutionShape shapes[] = {
      {1, 35, 43, 1, line(axis(810, 3, 1, 1, 1))},         // in several blocks
      {1, 33, 32, 1, line(axis(250, 4, 1, -2, 9, 2))},     // with results that see only padding
      {2, 32, 37, 1, line(axis(703, 5, 1, 80, 0, 20))},    // whose phases are cut
      {9, 40, 83, 1, line(axis(21, 7, 1, 3, 3))},          // with several images in a block
      {1, 130, 33, 1, line(axis(101, 11, 1, 15, 15, 3))},  // and several blocks of depth
      {1, 32, 35, 1, {WindowAxis{}, axis(3, 1), axis(67, 8)}},
      {1, 48, 48, 1, line(axis(150, 9, 1, 4, 4))},
  };
  for (const ConvolutionShape& shape : shapes) {
    for (const Isa isa : supported_isas()) {
      const ScopedIsa forced(isa);
      EXPECT_STREQ(Convolution(shape, ConvolutionPass::Forward, true, 1).algorithm(), "winograd 1-D")
          << &shape - shapes;
    }
    check_convolution(shape);
  }
}

TEST(Convolution, ALineOfAnyLengthReadsOnePacking) {
  const Fenced w(32 * 32 * 5, 1);
  for (const ConvolutionPass pass : {ConvolutionPass::Forward, ConvolutionPass::InputGradient}) {
    for (const int64_t stride : {1, 4}) {
      const Convolution brief({1, 32, 32, 1, line(axis(5, 5, stride, 2, 2))}, pass, true, 1);
      const Convolution lengthy({1, 32, 32, 1, line(axis(999, 5, stride, 2, 2))}, pass, true, 1);
      EXPECT_EQ(std::string(brief.algorithm()) != lengthy.algorithm(), stride == 1);
      EXPECT_EQ(brief.packed_form(), lengthy.packed_form());
      const Fenced packed(brief.packed_floats()), unpacked(w.size());
      brief.pack_weights(w, packed);
      lengthy.unpack_weights(packed, unpacked);
      expect_close("weights", unpacked, {w + 0, w + w.size()}, 0);
    }
  }
}

TEST(Convolution, MatchesAPlainLoopOnPlanarImages) {
  const ConvolutionShape shapes[] = {{2, 6, 10, 2, {WindowAxis{}, axis(7, 3, 2, 4, 1), axis(101, 3, 1, 1, 2, 2)}},
                                     {1, 3, 3, 3, {WindowAxis{}, axis(90, 2, 1, -1, 1), axis(50, 2, 1, 3, -1)}},
                                     {1, 2, 4, 1, {WindowAxis{}, axis(5, 2, 1, -1, 0), axis(4200, 2, 1, -2, 0)}},
                                     {2, 3, 6, 3, {WindowAxis{}, axis(23, 3, 1, 1, 1), axis(61, 5, 1, 2, 2)}},
                                     {1, 2, 2, 2, {WindowAxis{}, axis(23, 3, 2, 0, 0, 2), axis(61, 3, 1, 0, 0, 2)}},
                                     {1, 2, 10, 2, {WindowAxis{}, axis(41, 3, 1, 1, 1), axis(341, 3, 1, 1, 20)}},
                                     {1, 1, 1, 1, {WindowAxis{}, WindowAxis{}, axis(9000, 5, 1, 2, 2)}}};
  for (const ConvolutionShape& shape : shapes) {
    ASSERT_TRUE(PlanarConvolution::suits(shape));
    const int64_t inputs = input_pixels(shape.window), outputs = output_pixels(shape.window),
                  taps = kernel_taps(shape.window);
    const int64_t group_in = shape.in_channels / shape.groups, group_out = shape.out_channels / shape.groups;
    const Fenced x(shape.batch * shape.in_channels * inputs, 1), w(shape.out_channels * group_in * taps, 2);
    std::vector<double> y(shape.batch * shape.out_channels * outputs);
    for_each_tap(1, shape.window, [&](int64_t output, int64_t tap, int64_t input) {
      for (int64_t plane = 0; plane < shape.batch * shape.out_channels; ++plane)
        for (int64_t i = 0; i < group_in; ++i)
          y[plane * outputs + output] += double{x[(plane / group_out * group_in + i) * inputs + input]} *
                                         w[(plane % shape.out_channels * group_in + i) * taps + tap];
    });
    on_every_isa([&](int threads) {
      const PlanarConvolution plan(shape, threads);
      check_with_epilogues(y, shape.window[2].output, threads, 1e-5, [&](float* result, const Epilogue& epilogue) {
        plan.run(x, w, result, epilogue, scratch_of(plan.scratch_bytes()));
      });
    });
  }
}

void check_pools(const PoolShape& shape) {
  const int64_t channels = shape.channels, pixels = input_pixels(shape.window);
  const Fenced x(shape.batch * pixels * channels, 1, 3), dy(shape.batch * output_pixels(shape.window) * channels, 2);
  for (int64_t at = 0; at < x.size(); ++at)  // with many ties, and zeros of both signs
    x[at] = at % 53 == 0 ? (at % 2 ? NAN : -NAN) : at % 7 < 2 ? -INFINITY : std::round(x[at]);
  std::vector<double> largest(dy.size(), -INFINITY), sums(dy.size()), dx(x.size());
  std::vector<int32_t> winners(dy.size(), -1);
  for_each_tap(shape.batch, shape.window, [&](int64_t output, int64_t, int64_t input) {
    for (int64_t c = 0, at = output * channels; c < channels; ++c, ++at) {
      const double value = x[input * channels + c];
      sums[at] += value / 2;
      if (winners[at] < 0 || (!std::isnan(largest[at]) && !(value <= largest[at])))
        largest[at] = value, winners[at] = input % pixels;
    }
  });
  for (int64_t at = 0; at < dy.size(); ++at)
    if (winners[at] >= 0)
      dx[(at / (dy.size() / shape.batch) * pixels + winners[at]) * channels + at % channels] += dy[at];
  on_every_isa([&](int threads) {
    const Fenced y(dy.size()), y_with_winners(dy.size()), indices(dy.size()), summed(dy.size()), gradient(x.size());
    auto* found = reinterpret_cast<int32_t*>(static_cast<float*>(indices));
    max_pool(shape, x, y, nullptr, threads);
    max_pool(shape, x, y_with_winners, found, threads);
    max_pool_backward(shape, dy, found, gradient, threads);
    window_sum(shape, x, 0.5f, summed, threads);
    expect_close("y", y, largest, 0);
    expect_close("y with winners", y_with_winners, largest, 0);
    EXPECT_EQ(std::vector(found, found + dy.size()), winners);
    expect_close("dx", gradient, dx);
    expect_close("sums", summed, sums);
  });
}

TEST(Pooling, MatchesAPlainLoopForAwkwardWindows) {
  for (const Window& window : kAwkwardWindows) {
    SCOPED_TRACE(&window - kAwkwardWindows);
    for (const int64_t channels : {1, 83}) check_pools({2, channels, window});
  }
  check_pools({2, 11, square(axis(7, 2, 2))});
  check_pools({2, 11, {WindowAxis{}, axis(9, 2, 3, 0, 0, 2), axis(7, 3, 3, 0, 2)}});
  check_pools({0, 3, kAwkwardWindows[0]});
}

}  // namespace
}  // namespace cotan::cpu
