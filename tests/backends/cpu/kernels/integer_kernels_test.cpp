// The kernels for 8-bit integer layers against plain loops, on every instruction set.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <random>
#include <vector>

#include "backends/cpu/kernels/byte_pooling.h"
#include "backends/cpu/kernels/integer_convolution.h"
#include "backends/cpu/kernels/integer_gemm.h"
#include "backends/cpu/kernels/kernel_testing.h"
#include "backends/cpu/kernels/quantize.h"

namespace cotan::cpu {
namespace {

/// Bytes of either type that end at an unreadable page.
class Codes {
 public:
  Codes(int64_t count, bool is_signed) : count_(count), is_signed_(is_signed), memory_((count + 3) / 4) {}
  /// Filled with `value(index)`, as far as the type allows.
  template <class Value>
  Codes(int64_t count, bool is_signed, Value value) : Codes(count, is_signed) {
    for (int64_t index = 0; index < count; ++index)
      data()[index] = static_cast<uint8_t>(std::clamp<int>(value(index), least(), least() + 255));
  }

  uint8_t* data() const { return reinterpret_cast<uint8_t*>(memory_ + memory_.size()) - count_; }
  int operator[](int64_t index) const { return (data()[index] ^ -least()) + least(); }
  int least() const { return is_signed_ ? -128 : 0; }
  std::vector<int> values() const {
    std::vector<int> all(count_);
    for (int64_t index = 0; index < count_; ++index) all[index] = (*this)[index];
    return all;
  }

 private:
  int64_t count_;
  bool is_signed_;
  Fenced memory_;
};

auto within(int spread, int centre, uint32_t seed) {
  return [=, random = std::minstd_rand(seed)](int64_t) mutable {
    return centre + static_cast<int>(random() % (2 * spread + 1)) - spread;
  };
}

int middle_of(bool is_signed) { return is_signed ? 0 : 128; }
Codes any_codes(int64_t count, bool is_signed, uint32_t seed) {
  return {count, is_signed, within(140, middle_of(is_signed), seed)};
}

std::vector<int32_t> integers_in(const Fenced& memory) {
  std::vector<int32_t> values(memory.size());
  std::copy_n(reinterpret_cast<const std::byte*>(memory + 0), values.size() * sizeof(int32_t),
              reinterpret_cast<std::byte*>(values.data()));
  return values;
}

/// A dense batch of products with B[k, n], or its transpose, and a zero point for each column.
struct ProductCase {
  IntegerGemmShape shape;
  const Codes &a, &b, &b_zeros;
  int a_zero;
  bool b_is_transposed = false;

  IntegerMatrices matrices() const {
    const MatrixStrides strides = b_is_transposed ? MatrixStrides{1, shape.k} : MatrixStrides{shape.n, 1};
    return {shape.batch, shape.k, shape.n, shape.b_is_signed, strides, shape.k * shape.n};
  }

  std::vector<int32_t> sums() const {
    const std::vector<int> left = a.values(), right = b.values(), zeros = b_zeros.values();
    const MatrixStrides strides = matrices().strides;
    std::vector<int32_t> sums(shape.batch * shape.m * shape.n);
    for (int64_t at = 0; at < std::ssize(sums); ++at) {
      const int64_t j = at % shape.n, i = at / shape.n % shape.m, g = at / shape.n / shape.m;
      for (int64_t k = 0; k < shape.k; ++k)
        sums[at] += (left[g * shape.a_batch_stride + i * shape.a_row_stride + k] - a_zero) *
                    (right[g * shape.k * shape.n + k * strides.row + j * strides.column] - zeros[j]);
    }
    return sums;
  }

  void run(int threads, void* c, const IntegerEpilogue& epilogue) const {
    const IntegerGemm gemm(shape, threads);
    const Fenced packed = scratch_of(packed_bytes(matrices())), scratch = scratch_of(gemm.scratch_bytes());
    pack_integer_matrices(matrices(), b.data(), packed, threads);
    gemm.run({a.data(), a_zero, packed, b_zeros.data(), 1}, c, epilogue, scratch);
  }

  void expect_exact() const {
    const std::vector<int32_t> expected = sums();
    on_every_isa([&](int threads) {
      const Fenced c(std::ssize(expected));
      run(threads, c, {});
      EXPECT_EQ(integers_in(c), expected);
    });
  }
};

IntegerGemmShape dense(int64_t m, int64_t n, int64_t k, bool a_is_signed = false, bool b_is_signed = true) {
  return {.m = m, .n = n, .k = k, .a_is_signed = a_is_signed, .b_is_signed = b_is_signed, .a_row_stride = k};
}

TEST(IntegerKernels, ProductsOfEverySizeAndTypeAreExact) {
  constexpr int64_t kSizes[][4] = {{1, 1, 1, 1},    {1, 1, 200, 96}, {1, 2, 17, 7},    {1, 5, 48, 33},   {3, 7, 33, 20},
                                   {1, 11, 64, 64}, {1, 13, 70, 0},  {1, 29, 81, 600}, {1, 203, 20, 27}, {2, 0, 5, 3},
                                   {1, 3, 0, 4},    {1, 4, 530, 40}, {1, 9, 16, 1100}, {2, 35, 100, 48}};
  uint32_t seed = 0;
  for (const auto& [batch, m, n, k] : kSizes) {
    SCOPED_TRACE(testing::Message() << batch << " of " << m << " x " << k << " x " << n);
    ++seed;
    IntegerGemmShape shape = dense(m, n, k, seed % 3 == 0, seed % 4 != 1);
    shape.batch = batch, shape.a_row_stride += seed % 2, shape.a_batch_stride = m * shape.a_row_stride;
    const Codes a = any_codes(std::max<int64_t>(0, batch * shape.a_batch_stride - seed % 2), shape.a_is_signed, seed);
    const Codes b = any_codes(batch * k * n, shape.b_is_signed, seed + 100);
    const Codes zeros(n, shape.b_is_signed, within(seed % 5 < 2 ? 140 : 0, middle_of(shape.b_is_signed), seed));
    ProductCase{shape, a, b, zeros, a.least() + static_cast<int>(seed * 85 % 256), seed % 4 < 2}.expect_exact();
  }
}

TEST(IntegerKernels, ExtremeBytesDoNotSaturate) {
  for (int bits = 0; bits < 32; ++bits) {
    SCOPED_TRACE(bits);
    const auto extreme = [&](int bit) { return within(0, bits >> bit & 1 ? 255 : -128, 1); };
    const IntegerGemmShape shape = dense(7, 33, 72, bits & 1, bits & 2);
    const Codes a(7 * 72, shape.a_is_signed, extreme(2)), b(72 * 33, shape.b_is_signed, extreme(3));
    const Codes zeros(33, shape.b_is_signed, within(0, 0, 1));
    ProductCase{shape, a, b, zeros, a.least() + (bits & 16 ? 255 : 0)}.expect_exact();
  }
}

// Constant operands meet the Cauchy-Schwarz inequality with equality, so these runs end just either side of 16 bits,
// in their whole sums and in their pairs. Each has a size of its own, so that a tile mixes all the ways of summing.
TEST(IntegerKernels, SumsAtTheEdgeOfSixteenBitsAreExact) {
  constexpr int64_t kRows = 24, kColumns = 48, kDepth = 640;
  for (const int zero : {0, 100, 255}) {
    for (const int weight : {8, 16, -32, 45, 64, 65, -65, 127, -128}) {
      SCOPED_TRACE(testing::Message() << "zero point " << zero << ", weights " << weight);
      const Codes a(kRows * kDepth, false, [&](int64_t at) {
        const int64_t strip = at / kDepth / 6, nudge = at % kDepth / 32 - 10;
        if (strip == 3) return int64_t{zero < 128 ? 255 : 0};  // too many outliers for the rows to be trimmed
        if (strip == 2) return at % 32 == 0 ? nudge & 3 : std::min(245, 32767 / (2 * std::abs(weight))) + nudge;
        const int64_t size = at / kDepth % 6 == at % kDepth / 32 % 6 ? 2048 / std::abs(weight) + nudge : 1;
        return strip == 0 ? zero + size : zero - size;
      });
      const Codes b(kDepth * kColumns, true,
                    [&](int64_t at) { return at % kColumns % 13 == 5 ? weight : -weight / 3; });
      const Codes zeros(kColumns, true, within(0, 0, 1));
      ProductCase{dense(kRows, kColumns, kDepth), a, b, zeros, zero}.expect_exact();
    }
  }
}

// Weights of opposite signs are sure to cancel only if A is never below its zero point.
TEST(IntegerKernels, WeightsOfBothSignsAddUpWhenTheInputsHaveBoth) {
  const Codes a(6 * 512, false, [](int64_t at) { return 128 + (at % 8 < 4 ? 1 : -1) * (56 + at % 512 / 32 * 4); });
  const Codes b(512 * 48, true, [](int64_t at) { return at / 48 % 8 < 4 ? 32 : -32; }),
      zeros(48, true, within(0, 0, 1));
  for (const int zero : {0, 128}) ProductCase{dense(6, 48, 512), a, b, zeros, zero}.expect_exact();
}

TEST(IntegerKernels, SmallValuesWithOutliersAreExact) {
  for (const int zero : {0, 131}) {
    const auto mostly_small = [](int centre, uint32_t seed) {
      return [=, small = within(40, centre, seed), rare = within(300, 0, seed + 1)](int64_t at) mutable {
        return rare(at) == 0 ? centre + (small(at) - centre) * 8 : small(at);
      };
    };
    const Codes a(31 * 552, false, mostly_small(zero, 1)), b(552 * 112, true, mostly_small(0, 3));
    const Codes zeros(112, true, within(0, 0, 1));
    ProductCase{dense(31, 112, 552), a, b, zeros, zero}.expect_exact();
  }
}

// Among small values, one turn in `spacing` has lanes whose sizes add up to about what trimming allows, or to far more.
// The denser they are, the fewer quads share a lane. Some columns' weights are all at an end of their range.
TEST(IntegerKernels, TrimmedRowsAreExact) {
  constexpr int64_t kSizes[][3] = {{53, 24, 27}, {27, 136, 96}, {199, 17, 16}, {9, 70, 1100}, {26, 40, 360}};
  uint32_t seed = 0;
  for (const auto& [m, n, k] : kSizes) {
    for (const int zero : {0, 128, 40, 255}) {
      for (const int spacing : {211, 13}) {
        SCOPED_TRACE(testing::Message() << m << " x " << k << " x " << n << ", " << zero << ", " << spacing);
        const IntegerGemmShape shape = dense(m, n, k, ++seed % 3 == 0);
        const int centre = zero - (shape.a_is_signed ? 128 : 0), quarter = zero == 0 ? 64 : 32;
        const Codes a(m * k, shape.a_is_signed, [&, k = k, noise = within(1, 0, seed)](int64_t at) mutable {
          const int64_t turn = at / k * 7 + at % k / 8, kind = turn / spacing % 8;
          if (turn % spacing != 0) return centre + 5 * noise(at);
          const int size = kind == 7 ? 255 : kind == 5 && at % 8 < 4 ? 2 * quarter : quarter;
          return centre + (zero == 255 || (zero != 0 && kind % 3 == 1) ? -1 : 1) * (size + noise(at));
        });
        const Codes b(k * n, true, [n = n, any = within(140, 0, seed)](int64_t at) mutable {
          return at % n % 3 == 0 ? any(at) : at % n % 3 == 1 ? -128 : 127;
        });
        const Codes zeros(n, true, within(seed % 5 == 0 ? 140 : 0, 0, seed));
        ProductCase{shape, a, b, zeros, centre}.expect_exact();
      }
    }
  }
}

TEST(IntegerKernels, PackedMatricesUnpack) {
  for (const IntegerMatrices matrices :
       {IntegerMatrices{2, 12, 35, false, {35, 1}, 420}, IntegerMatrices{1, 37, 16, true, {1, 37}}}) {
    const int64_t size = matrices.batch * matrices.k * matrices.n;
    const Codes b = any_codes(size, matrices.is_signed, 1), again(size, matrices.is_signed);
    const Fenced packed = scratch_of(packed_bytes(matrices));
    pack_integer_matrices(matrices, b.data(), packed, 2);
    unpack_integer_matrices(matrices, packed, again.data());
    EXPECT_EQ(again.values(), b.values());
  }
}

double steps_in(const ByteCoding& coding, double number) {
  const ValueRange steps = steps_of(coding);
  return std::clamp<double>(std::nearbyint(number / coding.scale), steps.low, steps.high);
}

double number_after(const IntegerEpilogue& epilogue, int32_t sum, int64_t column, double residual) {
  double number =
      (sum + epilogue.integer_bias[column]) * epilogue.scale * epilogue.column_scales[column] + epilogue.bias[column];
  if (epilogue.rounding) number = steps_in(*epilogue.rounding, number) * epilogue.rounding->scale;
  return std::clamp<double>(number + residual, epilogue.low, epilogue.high);
}

// Scales are powers of two, so every step is exact, and many values lie halfway between two codes.
TEST(IntegerKernels, EpiloguesRoundHalvesToEven) {
  constexpr int64_t kRows = 27, kDepth = 5;
  for (int bits = 0; bits < 24; ++bits) {
    SCOPED_TRACE(bits);
    const bool gives_bytes = bits & 1, rounds = bits & 2, is_signed = bits & 4;
    const int64_t columns = 61 + 5 * bits, size = kRows * columns;
    const Codes a(kRows * kDepth, false, within(9, 9, 1)), b(kDepth * columns, true, within(30, 0, 2));
    const Codes zeros(columns, true, within(0, 0, 1)), codes = any_codes(size, !is_signed, 3);
    const Fenced scales(columns), bias(columns), floats(size);
    std::vector<int32_t> offsets(columns);
    for (int64_t j = 0; j < columns; ++j)
      scales[j] = j == 7 ? 0x1p40f : 1 << j % 3, bias[j] = j % 7 - 3, offsets[j] = 40 - j;
    for (int64_t at = 0; at < size; ++at) floats[at] = codes[at] / 4.0f;
    IntegerEpilogue epilogue{.integer_bias = offsets.data(), .scale = 0.125f, .column_scales = scales, .bias = bias};
    if (rounds) epilogue.rounding = {0.25f, 101, is_signed};
    if (bits / 8 == 1) epilogue.residual = floats;
    if (bits / 8 == 2) epilogue.residual = codes.data(), epilogue.residual_coding = {0.125f, 77, !is_signed};
    if (bits % 3 == 0) epilogue.low = -3.25f, epilogue.high = 30.75f;
    epilogue.result = gives_bytes ? IntegerResult::Bytes : IntegerResult::Floats;
    epilogue.result_coding = {bits % 5 == 0 ? -0.5f : 0.5f, is_signed ? -33 : 121, is_signed};

    const ProductCase product{dense(kRows, columns, kDepth), a, b, zeros, 8};
    const std::vector<int32_t> sums = product.sums();
    std::vector<double> numbers(size);
    std::vector<int> expected(size);
    for (int64_t at = 0; at < size; ++at) {
      const double residuals[] = {0, floats[at], (codes[at] - 77) / 8.0};
      numbers[at] = number_after(epilogue, sums[at], at % columns, residuals[bits / 8]);
      expected[at] =
          epilogue.result_coding.zero_point + static_cast<int>(steps_in(epilogue.result_coding, numbers[at]));
    }
    on_every_isa([&](int threads) {
      const Fenced result(size);
      const Codes bytes(size, is_signed);
      product.run(threads, gives_bytes ? static_cast<void*>(bytes.data()) : result, epilogue);
      if (gives_bytes)
        EXPECT_EQ(bytes.values(), expected);
      else
        expect_close("result", result, numbers, 1e-7);
    });
  }
}

// With no clamp and the least code as the zero point, packing alone saturates, unless a scale is too large for that.
TEST(IntegerKernels, CodesThatStartAtZeroSaturate) {
  constexpr int64_t kRows = 7, kColumns = 150, kDepth = 5;
  const Codes a(kRows * kDepth, false, within(20, 20, 1)), b(kDepth * kColumns, true, within(140, 0, 2));
  const Codes zeros(kColumns, true, within(0, 0, 1));
  const Fenced scales(kColumns);
  for (int64_t j = 0; j < kColumns; ++j) scales[j] = j > 140 ? 0x1p30f : std::ldexp(1.0f, -2 - static_cast<int>(j % 4));
  const ProductCase product{dense(kRows, kColumns, kDepth), a, b, zeros, 0};
  const std::vector<int32_t> sums = product.sums();
  for (const bool is_signed : {false, true}) {
    const ByteCoding coding{1, is_signed ? -128 : 0, is_signed};
    const Codes expected(kRows * kColumns, is_signed, [&](int64_t at) {
      return coding.zero_point + static_cast<int>(steps_in(coding, sums[at] * double{scales[at % kColumns]}));
    });
    on_every_isa([&](int threads) {
      const Codes codes(kRows * kColumns, is_signed);
      product.run(threads, codes.data(),
                  {.column_scales = scales, .result = IntegerResult::Bytes, .result_coding = coding});
      EXPECT_EQ(codes.values(), expected.values());
    });
  }
}

WindowAxis axis(int64_t input, int64_t kernel, int64_t stride = 1, int64_t pad = 0, int64_t dilation = 1) {
  return {input, (input + 2 * pad - (kernel - 1) * dilation - 1) / stride + 1, kernel, stride, dilation, pad};
}

/// The input pixel that a tap of a result reads, with both pixels numbered through the batch, or -1 for padding.
int64_t source_of(const Window& window, int64_t pixel, int64_t tap) {
  int64_t source = 0, stride = 1;
  for (int index = 2; index >= 0; --index) {
    const WindowAxis& w = window[index];
    const int64_t at = pixel % w.output * w.stride + tap % w.kernel * w.dilation - w.pad_before;
    if (at < 0 || at >= w.input) return -1;
    source += at * stride, stride *= w.input, pixel /= w.output, tap /= w.kernel;
  }
  return source + pixel * stride;
}

std::vector<int32_t> plain_convolution(const ConvolutionShape& shape, const std::vector<int>& x, int x_zero,
                                       const std::vector<int>& weights, const std::vector<int>& zeros) {
  const int64_t taps = kernel_taps(shape.window), pixels = shape.batch * output_pixels(shape.window);
  const int64_t inputs = shape.in_channels / shape.groups, outputs = shape.out_channels / shape.groups;
  std::vector<int32_t> y(pixels * shape.out_channels);
  for (int64_t at = 0; at < pixels * taps; ++at) {
    const int64_t pixel = at / taps, tap = at % taps, source = source_of(shape.window, pixel, tap);
    for (int64_t out = 0; source >= 0 && out < shape.out_channels; ++out)
      for (int64_t in = 0; in < inputs; ++in)
        y[pixel * shape.out_channels + out] += (x[source * shape.in_channels + out / outputs * inputs + in] - x_zero) *
                                               (weights[(out * inputs + in) * taps + tap] - zeros[out]);
  }
  return y;
}

/// Also checks the integer bias, that each block is handed over once, and that the weights unpack.
void check_convolution(const IntegerConvolutionShape& shape, bool is_centred) {
  const int64_t columns = shape.out_channels,
                size = columns * shape.in_channels / shape.groups * kernel_taps(shape.window);
  const Codes x = any_codes(shape.batch * input_pixels(shape.window) * shape.in_channels, shape.x_is_signed, 1);
  const Codes weights = any_codes(size, shape.weights_are_signed, 2);
  const Codes zeros(columns, shape.weights_are_signed,
                    within(is_centred ? 0 : 140, middle_of(shape.weights_are_signed), 3));
  const int x_zero = x.least() + 37;
  std::vector<int32_t> expected = plain_convolution(shape, x.values(), x_zero, weights.values(), zeros.values()),
                       bias(columns);
  for (int64_t column = 0; column < columns; ++column) bias[column] = 1000 * column;
  for (int64_t at = 0; at < std::ssize(expected); ++at) expected[at] += bias[at % columns] + 1;

  on_every_isa([&](int threads) {
    const IntegerConvolution convolution(shape, threads);
    const Fenced packed = scratch_of(convolution.packed_bytes()), scratch = scratch_of(convolution.scratch_bytes());
    const Fenced y(std::ssize(expected));
    const auto add_one = [&](const ResultBlock& block, int worker) {
      EXPECT_LT(worker, threads);
      for (int64_t row = block.first_row; row < block.first_row + block.rows; ++row)
        for (int64_t j = 0; j < block.columns; ++j)
          ++reinterpret_cast<int32_t*>(y + 0)[row * columns + block.first_column + j];
    };
    convolution.pack_weights(weights.data(), packed);
    convolution.run({x.data(), x_zero, packed, zeros.data(), is_centred ? 0 : 1}, y,
                    {.integer_bias = bias.data(), .on_block = add_one}, scratch);
    EXPECT_EQ(integers_in(y), expected);
    const Codes again(size, shape.weights_are_signed);
    convolution.unpack_weights(packed, again.data());
    EXPECT_EQ(again.values(), weights.values());
  });
}

const std::vector<Window>& windows() {
  static const std::vector<Window> all = {
      {{{}, axis(5, 1), axis(3, 1)}},
      {{{}, axis(6, 1, 2), axis(7, 1, 2)}},
      {{{}, axis(7, 3, 1, 1), axis(9, 3, 1, 1)}},
      {{{}, axis(8, 3, 2, 1), axis(37, 3, 2, 1)}},
      {{{}, axis(3, 3), axis(70, 3)}},
      {{{}, axis(9, 7, 2, 3), axis(12, 7, 2, 3)}},
      {{{}, axis(6, 2, 1, 3, 2), axis(2, 5, 1, 7)}},  // some windows hold only padding
      {{{}, {}, axis(150, 4, 1, 2, 9)}},
      {{axis(3, 2, 1, 1), axis(4, 3, 1, 1), axis(9, 2, 3, -1)}},
      {{{}, axis(0, 1, 1, 1), axis(3, 3, 1, 1)}},
  };
  return all;
}

void check_convolutions(const std::vector<ConvolutionShape>& channels) {
  int count = 0;
  for (const Window& window : windows()) {
    for (ConvolutionShape shape : channels) {
      SCOPED_TRACE(testing::Message() << "window " << &window - windows().data() << ", " << shape.in_channels
                                      << " channels");
      shape.window = window;
      ++count;
      check_convolution({shape, count % 2 == 0, count % 4 != 1}, count % 5 > 1);
    }
  }
}

TEST(IntegerKernels, ConvolutionsAreExact) { check_convolutions({{2, 3, 20, 1}, {1, 36, 7, 1}, {2, 10, 6, 2}}); }

TEST(IntegerKernels, DepthwiseConvolutionsAreExact) {
  check_convolutions({{2, 3, 3, 3}, {1, 112, 112, 112}, {2, 83, 83, 83}, {1, 56, 56, 56}});
}

TEST(IntegerKernels, ChannelMultipliersAreExact) { check_convolutions({{2, 8, 16, 8}, {1, 7, 35, 7}, {1, 2, 34, 2}}); }

TEST(IntegerKernels, MaxPoolIgnoresPadding) {
  int count = 0;
  for (const Window& window : windows()) {
    const bool is_signed = ++count % 2 == 0;
    const int64_t channels = 16 * count - count % 3, pixels = 2 * output_pixels(window);
    const Codes x = any_codes(2 * input_pixels(window) * channels, is_signed, count);
    std::vector<int> expected(pixels * channels, x.least());
    for (int64_t pixel = 0; pixel < pixels; ++pixel)
      for (int64_t tap = 0; tap < kernel_taps(window); ++tap)
        for (int64_t source = source_of(window, pixel, tap), c = 0; source >= 0 && c < channels; ++c)
          expected[pixel * channels + c] = std::max(expected[pixel * channels + c], x[source * channels + c]);
    on_every_isa([&](int threads) {
      const Codes y(pixels * channels, is_signed);
      max_pool_bytes({2, channels, window}, is_signed, x.data(), y.data(), threads);
      EXPECT_EQ(y.values(), expected) << count;
    });
  }
}

int plain_code(const ByteCoding& coding, float x) {
  const ValueRange steps = steps_of(coding);
  const float rounded = std::nearbyint(x / coding.scale);
  return coding.zero_point + static_cast<int>(std::isnan(x) ? steps.low : std::clamp(rounded, steps.low, steps.high));
}

TEST(IntegerKernels, QuantizingRoundsTheTrueQuotient) {
  const Fenced scales(12, 1, 0.5f, 0.51f);
  scales[0] = 0x1.fffffep-3f, scales[1] = 1e-38f, scales[2] = 1e30f, scales[3] = 1, scales[4] = -0.3f;
  for (int index = 0; index < scales.size(); ++index) {
    const ByteCoding coding{scales[index], index * 21 - (index % 2) * 128, index % 2 == 1};
    std::vector<float> values = {NAN, INFINITY, -INFINITY, 3e38f, -3e38f, -0.0f, 1e-42f};
    for (int step = -257; step < 257; ++step) {
      const float half = (step + 0.5f) * coding.scale;
      values.insert(values.end(), {std::nextafter(half, -INFINITY), half, std::nextafter(half, INFINITY)});
    }
    const Fenced x(std::ssize(values));
    std::ranges::copy(values, x + 0);
    const Codes expected(x.size(), coding.is_signed, [&](int64_t at) { return plain_code(coding, x[at]); });
    on_every_isa([&](int threads) {
      const Codes codes(x.size(), coding.is_signed);
      quantize_bytes(x, x.size(), coding, codes.data(), threads);
      EXPECT_EQ(codes.values(), expected.values()) << "scale " << coding.scale;
    });
  }
}

TEST(IntegerKernels, QuantizingMovesChannelsLast) {
  const ByteCoding coding{0.011f, 99};
  for (const auto& [channels, pixels] : {std::pair{1, 70}, {3, 17000}, {4, 530}}) {
    const Fenced x(2 * channels * pixels, 1, 2);
    const Codes expected(x.size(), false, [&, channels = channels, pixels = pixels](int64_t at) {
      return plain_code(coding,
                        x[(at / channels / pixels * channels + at % channels) * pixels + at / channels % pixels]);
    });
    on_every_isa([&, channels = channels, pixels = pixels](int threads) {
      const Codes codes(x.size(), false);
      quantize_to_channels_last(x, 2, channels, pixels, coding, codes.data(), threads);
      EXPECT_EQ(std::memcmp(codes.data(), expected.data(), x.size()), 0) << channels << " channels";
    });
  }
}

TEST(IntegerKernels, ARangeHoldsZeroAndPassesNanOn) {
  on_every_isa([](int threads) {
    for (const auto& [count, centre] : {std::pair{0, 0}, {5, 3}, {77, -3}, {40001, 0}}) {
      const Fenced x(count, 1, 1, centre);
      ValueRange expected;
      for (int index = 0; index < count; ++index)
        expected = {std::min(expected.low, x[index]), std::max(expected.high, x[index])};
      const ValueRange range = range_with_zero(x, count, threads);
      EXPECT_EQ(range.low, expected.low);
      EXPECT_EQ(range.high, expected.high);
      if (count == 0) continue;
      x[count / 3] = centre < 0 ? -NAN : NAN;
      const ValueRange spoiled = range_with_zero(x, count, threads);
      EXPECT_TRUE(std::isnan(spoiled.low) && std::isnan(spoiled.high));
    }
  });
}

}  // namespace
}  // namespace cotan::cpu
