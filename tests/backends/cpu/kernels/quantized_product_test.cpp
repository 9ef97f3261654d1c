#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <random>

#include "backends/cpu/kernels/decoded_weights.h"
#include "backends/cpu/kernels/kernel_testing.h"
#include "backends/cpu/kernels/rounded_product.h"
#include "ir/elements.h"

namespace cotan::cpu {
namespace {

using Bytes = std::vector<uint8_t>;

/// Random stored operands, the weights that they stand for, and their packed form.
class Matrix {
 public:
  /// With `code`, every byte of codes is that.
  explicit Matrix(const QuantizedShape& shape, std::optional<uint8_t> code = {})
      : panels(std::make_shared<CodePanels>(shape)), packed_(panels->byte_count() / 4), code_(code) {
    std::visit([&](const auto& coding) { draw(coding); }, shape.coding);
    panels->pack(operands(), 0, rows(), packed(), 2);
  }

  StoredOperands<const uint8_t> operands() const { return {stored[0].data(), stored[1].data(), stored[2].data()}; }
  uint8_t* packed() const { return reinterpret_cast<uint8_t*>(static_cast<float*>(packed_)); }
  int64_t rows() const { return panels->shape.rows; }
  int64_t depth() const { return panels->shape.depth; }

  /// x W^T, or x W.
  std::vector<double> times(const float* x, int64_t count, bool is_forward = true) const {
    const int64_t inner = is_forward ? depth() : rows(), outer = is_forward ? rows() : depth();
    const int64_t inner_stride = is_forward ? 1 : depth(), outer_stride = is_forward ? depth() : 1;
    std::vector<double> y;
    for (int64_t at = 0; at < count * outer; ++at) {
      const float *left = x + at / outer * inner, *right = weights.data() + at % outer * outer_stride;
      double sum = 0;
      for (int64_t k = 0; k < inner; ++k) sum += static_cast<double>(left[k]) * right[k * inner_stride];
      y.push_back(sum);
    }
    return y;
  }

  std::shared_ptr<const CodePanels> panels;
  std::array<Bytes, 3> stored;
  std::vector<float> weights;

 private:
  Bytes draw_codes(int64_t count) {
    Bytes bytes(count);
    for (uint8_t& byte : bytes) byte = code_.value_or(random_());
    return bytes;
  }

  /// Stores numbers from `low` to `high` as an operand, and gives them back.
  std::vector<float> draw_numbers(Bytes& operand, int64_t count, DType dtype, float low, float high) {
    std::vector<float> numbers(count);
    for (float& number : numbers) number = std::uniform_real_distribution(low, high)(random_);
    operand.resize(count * size_of(dtype));
    convert(numbers.data(), DType::F32, operand.data(), dtype, count);
    convert(operand.data(), dtype, numbers.data(), DType::F32, count);
    return numbers;
  }

  void draw(BlockFormat format) {
    const BlockLayout& layout = layout_of(format);
    const int64_t blocks = rows() * depth() / layout.weights;
    stored[0] = draw_codes(blocks * layout.bytes);
    // The exponents keep each term of a weight below a quarter, and make some scales subnormal.
    const auto set_exponent = [](uint8_t& high_byte, int bits) {
      high_byte = (high_byte & 0x83) | std::max(0, 12 - bits) << 2;
    };
    const int code_bits = layout.codebook == Codebook::None ? layout.codes.bits() : 8;
    for (uint8_t* block = stored[0].data(); block != std::to_address(stored[0].end()); block += layout.bytes) {
      set_exponent(block[layout.scale_at + 1], code_bits + layout.group_scales.bits());
      if (layout.has_minimum()) set_exponent(block[layout.minimum_at + 1], layout.group_minimums.bits());
    }
    weights.resize(rows() * depth());
    decode_blocks(layout, stored[0].data(), blocks, weights.data());
  }

  void draw(const GroupCoding& coding) {
    const QuantizedShape& shape = panels->shape;
    const int64_t groups = ceil_div(depth(), coding.group), count = rows() * groups;
    const int codes = 1 << coding.bits, lowest = coding.is_signed ? -codes / 2 : 0;
    const float step = coding.codebook == Codebook::None ? 0.25F / codes : 0.25F;
    stored[0] = draw_codes(count * coding.group * coding.bits / 8);
    const std::vector<float> scales = draw_numbers(stored[1], count, shape.scale_type, -step, step);
    const std::vector<float> zeros = coding.zero
                                         ? std::vector<float>(count, *coding.zero)
                                         : draw_numbers(stored[2], count, shape.zero_type, lowest, lowest + codes - 1);
    for (int64_t at = 0; at < rows() * depth(); ++at) {
      const int64_t place = at / depth() * groups * coding.group + at % depth(), bit = place * coding.bits % 8;
      const int code =
          stored[0][place * coding.bits / 8] >> (coding.highest_first ? 8 - coding.bits - bit : bit) & (codes - 1);
      const float level =
          coding.codebook == Codebook::None ? (code ^ -lowest) + lowest : levels_of(coding.codebook)[code];
      weights.push_back((level - zeros[place / coding.group]) * scales[place / coding.group]);
    }
  }

  Fenced packed_;
  std::optional<uint8_t> code_;
  std::minstd_rand random_{7};  // NOLINT(bugprone-random-generator-seed): tests repeat
};

/// Every format, and groups of every kind. Each has a ragged panel, and most a ragged chunk.
std::vector<QuantizedShape> every_coding() {
  using enum DType;
  std::vector<QuantizedShape> shapes;
  for (const BlockLayout& layout : block_layouts())
    shapes.push_back({layout.format, 19, layout.weights == 32 ? 288 : 512});
  const QuantizedShape in_groups[] = {
      {GroupCoding{.zero = 8}, 19, 288},
      {GroupCoding{.group = 16, .is_signed = true, .zero = 0}, 19, 270, F16},
      {GroupCoding{.group = 128}, 19, 300, BF16},
      {GroupCoding{.group = 48, .is_signed = true}, 19, 333, F32, I8},
      {GroupCoding{.group = 6}, 19, 100, F16, F16},
      {GroupCoding{.group = 600, .zero = 7}, 19, 37},
      {GroupCoding{.group = 64, .highest_first = true, .zero = 0, .codebook = Codebook::Nf4}, 19, 320},
      {GroupCoding{.group = 16, .highest_first = true, .zero = 0, .codebook = Codebook::Fp4}, 19, 80},
      {GroupCoding{.bits = 2, .zero = 2}, 19, 70},
      {GroupCoding{.bits = 2, .group = 16, .highest_first = true}, 19, 270, F32, F32},
      {GroupCoding{.bits = 8, .group = 301, .is_signed = true, .zero = 0}, 19, 301},
      {GroupCoding{.bits = 8, .group = 16}, 19, 77},
  };
  shapes.insert(shapes.end(), std::begin(in_groups), std::end(in_groups));
  return shapes;
}

void for_every_coding(const std::function<void(const QuantizedShape&)>& body) {
  int index = 0;
  for (const QuantizedShape& shape : every_coding()) {
    SCOPED_TRACE(testing::Message() << "coding " << index++);
    body(shape);
  }
}

/// For matrices too small to be shared among threads.
void on_each_isa(const std::function<void()>& body) {
  on_every_isa([&](int threads) {
    if (threads == 1) body();
  });
}

void multiply(const Matrix& w, const float* x, int64_t rows, int bits, float* y, const Epilogue& epilogue = {},
              int threads = 1) {
  if (!RoundedProduct::suits(*w.panels, rows, bits)) {
    const DecodedProduct product(w.panels, rows, DecodedProduct::Pass::Forward, threads);
    return product.run(x, w.packed(), y, epilogue, scratch_of(product.scratch_bytes()));
  }
  const RoundedProduct product({{w.panels}}, rows, bits, threads);
  const void* const packed[] = {w.packed()};
  void* const results[] = {y};
  product.run({x, packed, results, epilogue, scratch_of(product.scratch_bytes())});
}

/// Makes x whole steps, of which every other value has 127. Rounding keeps that, unless it scales each pair.
void put_on_grid(const Fenced& x, int64_t depth) {
  for (int64_t at = 0; at < x.size(); ++at)
    x[at] = (at % depth % 2 == 0 ? std::copysign(127.F, x[at]) : std::round(127 * x[at])) / (64 << at / depth % 3);
}

/// Makes x what every way of rounding keeps: in each row, one size with either sign, or zero.
void keep_signs(const Fenced& x, int64_t depth) {
  for (int64_t at = 0; at < x.size(); ++at) x[at] = std::round(1.4F * x[at]) / (1 << at / depth % 3);
}

/// Rounds each 32 values to the nearest of so many steps on either side of zero.
void round_plainly(const Fenced& x, double steps, float* rounded) {
  for (int64_t at = 0; at < x.size(); ++at) {
    const auto [low, high] = std::minmax_element(x + at / 32 * 32, x + at / 32 * 32 + 32);
    const double step = std::max(-*low, *high) / steps;
    rounded[at] = step > 0 ? static_cast<float>(std::nearbyint(x[at] / step) * step) : 0;
  }
}

TEST(CodePanels, UnpackingGivesBackEveryBit) {
  for_every_coding([](const QuantizedShape& shape) {
    const Matrix w(shape);
    std::array<Bytes, 3> back;
    for (int operand = 0; operand < 3; ++operand) back[operand].resize(w.stored[operand].size(), 0xAA);
    w.panels->unpack(w.packed(), {back[0].data(), back[1].data(), back[2].data()});
    EXPECT_EQ(back, w.stored);
  });
}

TEST(CodePanels, TakeLittleMoreThanTheStoredBytes) {
  for (const BlockLayout& layout : block_layouts())
    EXPECT_LE(CodePanels({layout.format, 320, 1024}).byte_count(), 1.06 * 320 * 1024 / layout.weights * layout.bytes)
        << layout.name;
  for (const int64_t group : {16, 32, 64, 128, 256, 1024})
    EXPECT_LE(CodePanels({GroupCoding{.group = group}, 320, 1024}).byte_count(),
              1.06 * 320 * (512 + 5.0 * 1024 / group))
        << group;
}

TEST(RowDecoder, GivesTheVeryWeights) {
  for_every_coding([](const QuantizedShape& shape) {
    const Matrix w(shape);
    constexpr int64_t kCount = 21;
    const auto row_at = [](int64_t at) { return at * 7 % 19; };
    on_each_isa([&] {
      const RowDecoder decoder(w.panels, kCount, 1);
      const Fenced from_packed(kCount * w.depth()), from_stored(kCount * w.depth());
      decoder.run(w.packed(), row_at, from_packed);
      decoder.run(w.operands(), row_at, from_stored, scratch_of(decoder.scratch_bytes()));
      for (int64_t at = 0; at < kCount; ++at)
        for (const float* rows : {from_packed + 0, from_stored + 0})
          ASSERT_EQ(std::memcmp(static_cast<const void*>(rows + at * w.depth()), &w.weights[row_at(at) * w.depth()],
                                w.depth() * sizeof(float)),
                    0)
              << at;
    });
  });
}

TEST(QuantizedProduct, LosesNothingButTheRoundingOfX) {
  for_every_coding([](const QuantizedShape& shape) {
    const Matrix w(shape);
    for (const int64_t rows : {2, 9}) {
      for (const int bits : {8, 16, 32}) {
        SCOPED_TRACE(testing::Message() << rows << " rows of " << bits << " bits");
        const Fenced x(rows * w.depth(), 1);
        bits == 8 ? keep_signs(x, w.depth()) : put_on_grid(x, w.depth());
        const std::vector<double> expected = w.times(x, rows);
        const bool rounds_levels = bits < 32 && w.panels->codebook >= Codebook::Nf4;
        on_each_isa([&] {
          const Fenced y(rows * w.rows());
          multiply(w, x, rows, bits, y);
          expect_close("y", y, expected, rounds_levels ? 3e-4 : 1e-5);
        });
      }
    }
  });
}

TEST(QuantizedProduct, RoundsEachUnitOfXToTheNearestOfItsOwnSteps) {
  const Matrix w({BlockFormat::Q4_0, 19, 96});
  for (const int64_t rows : {1, 5}) {
    for (const auto& [bits, steps] : {std::pair{8, 127.0}, {16, 127.0 * 256}}) {
      const Fenced x(rows * 96, 1), rounded(rows * 96);
      for (int64_t at = 0; at < x.size(); ++at) x[at] *= static_cast<float>(at / 32 % 3 * 5);
      round_plainly(x, steps, rounded);
      on_each_isa([&, bits = bits] {
        const Fenced y(rows * w.rows());
        multiply(w, x, rows, bits, y);
        expect_close("y", y, w.times(rounded, rows), bits == 8 ? 1e-5 : 2e-4);  // some Arm kernels do not round to 16
      });
    }
  }
}

TEST(QuantizedProduct, CodesOfEightBitsCostXNoAccuracy) {
  const Matrix w({BlockFormat::Q8_0, 19, 288});
  const Fenced x(9 * 288, 1), rounded(9 * 288), other(9 * 288, 2);
  for (int64_t at = 0; at < x.size(); ++at) x[at] += other[at];
  round_plainly(x, 127, rounded);
  const std::vector<double> exact = w.times(x, 9);
  const auto error_of = [&](const auto& y) {
    double squares = 0;
    for (int64_t at = 0; at < std::ssize(exact); ++at) squares += std::pow(y[at] - exact[at], 2);
    return std::sqrt(squares);
  };
  on_each_isa([&] {
    const Fenced y(9 * w.rows());
    multiply(w, x, 9, 8, y);
    EXPECT_LE(error_of(y), 1.001 * error_of(w.times(rounded, 9)));
  });
}

TEST(QuantizedProduct, ExtremeCodesAndValuesDoNotSaturate) {
  for_every_coding([](QuantizedShape shape) {
    shape.rows = 1;
    for (const uint8_t code : {0x00, 0x7F, 0x80, 0xFF}) {
      const Matrix w(shape, code);
      const Fenced x(5 * w.depth());
      for (int64_t at = 0; at < x.size(); ++at) x[at] = at / w.depth() % 2 == 0 ? 0.125F : -0.125F;
      for (const int64_t rows : {2, 5}) {
        const std::vector<double> expected = w.times(x, rows);
        on_each_isa([&] {
          for (const int bits : {8, 16}) {
            const Fenced y(rows);
            multiply(w, x, rows, bits, y);
            expect_close("y", y, expected, 5e-5);
          }
        });
      }
    }
  });
}

TEST(QuantizedProduct, ABadValueSpoilsItsOwnRowAlone) {
  const Matrix w({BlockFormat::Q4_1, 19, 96});
  for (const int64_t rows : {4, 11}) {
    const Fenced x(rows * 96, 1);
    put_on_grid(x, 96);
    std::fill_n(x + 96, 96, 0x1p-140F);  // whose step has no reciprocal
    x[37] = NAN, x[3 * 96 + 95] = -INFINITY;
    const std::vector<double> expected = w.times(x, rows);
    on_each_isa([&] {
      for (const int bits : {8, 16, 32}) {
        const Fenced y(rows * 19);
        multiply(w, x, rows, bits, y);
        for (int64_t at = 0; at < y.size(); ++at) {
          if (at / 19 == 0 || at / 19 == 3) {
            EXPECT_TRUE(std::isnan(y[at]) || y[at] == expected[at]) << at;
          } else {
            EXPECT_NEAR(y[at], expected[at], 1e-3) << at;
          }
        }
      }
    });
  }
}

TEST(QuantizedProduct, SharesLargerProductsAndAppliesEpilogues) {
  for (const auto& [rows, columns, depth] : {std::array<int64_t, 3>{1, 403, 288}, {13, 277, 288}, {261, 37, 96}}) {
    const Matrix w({BlockFormat::Q5_0, columns, depth});
    const Fenced x(rows * depth, 1);
    put_on_grid(x, depth);
    const std::vector<double> expected = w.times(x, rows);
    on_every_isa([&, rows = rows](int threads) {
      for (const int bits : {8, 32})
        check_with_epilogues(expected, w.rows(), threads, 2e-5, [&](float* y, const Epilogue& epilogue) {
          multiply(w, x, rows, bits, y, epilogue, threads);
        });
    });
  }
}

TEST(QuantizedProduct, SiblingsEachGetTheirOwnResultAndTheFirstItsEpilogue) {
  constexpr int64_t kDepth = 288;
  const Matrix first({BlockFormat::Q4_1, 211, kDepth}), second({BlockFormat::Q4_1, 5, kDepth}),
      third({BlockFormat::Q4_1, 150, kDepth});
  const void* const packed[] = {first.packed(), second.packed(), third.packed()};
  for (const int64_t rows : {1, 3, 13}) {
    const Fenced x(rows * kDepth, 1);
    put_on_grid(x, kDepth);
    const std::vector<double> expected[] = {first.times(x, rows), second.times(x, rows), third.times(x, rows)};
    on_every_isa([&](int threads) {
      const RoundedProduct product({{first.panels, second.panels, third.panels}}, rows, 8, threads);
      check_with_epilogues(expected[0], first.rows(), threads, 2e-5, [&](float* y, const Epilogue& epilogue) {
        const Fenced y_second(rows * second.rows()), y_third(rows * third.rows());
        void* const results[] = {y, y_second + 0, y_third + 0};
        product.run({x, packed, results, epilogue, scratch_of(product.scratch_bytes())});
        expect_close("the second y", y_second, expected[1], 2e-5);
        expect_close("the third y", y_third, expected[2], 2e-5);
      });
    });
  }
}

TEST(QuantizedProduct, AGateMultipliesTheSecondProductByTheActivationOfTheFirst) {
  const QuantizedShape shape{BlockFormat::Q5_0, 181, 288};
  const Matrix gates(shape), values(shape, 0x5A);
  const void* const packed[] = {gates.packed(), values.packed()};
  for (const int64_t rows : {1, 3, 13}) {
    const Fenced x(rows * shape.depth, 1);
    put_on_grid(x, shape.depth);
    std::vector<double> expected = values.times(x, rows);
    const std::vector<double> before_silu = gates.times(x, rows);
    for (size_t at = 0; at < expected.size(); ++at) expected[at] *= before_silu[at] / (1 + std::exp(-before_silu[at]));
    on_every_isa([&](int threads) {
      const RoundedProduct product({{gates.panels, values.panels}, Activation::Silu}, rows, 8, threads);
      check_with_epilogues(expected, shape.rows, threads, 2e-5, [&](float* y, const Epilogue& epilogue) {
        void* const results[] = {y};
        product.run({x, packed, results, epilogue, scratch_of(product.scratch_bytes())});
      });
    });
  }
}

void check_backward(const QuantizedShape& shape, int64_t rows, int threads) {
  const Matrix w(shape);
  const Fenced dy(rows * w.rows(), 1);
  const std::vector<double> expected = w.times(dy, rows, false);
  on_each_isa([&] {
    const DecodedProduct product(w.panels, rows, DecodedProduct::Pass::Backward, threads, {.may_pair = true});
    check_with_epilogues(expected, w.depth(), threads, 1e-5, [&](float* dx, const Epilogue& epilogue) {
      product.run(dy, w.packed(), dx, epilogue, scratch_of(product.scratch_bytes()));
    });
  });
}

TEST(DecodedProduct, RunsBackwardsFromTheSamePanels) {
  for_every_coding([](const QuantizedShape& shape) { check_backward(shape, 2, 1); });
  check_backward({BlockFormat::Q8_0, 277, 160}, 7, 2);
  check_backward({BlockFormat::Q4_K, 144, 256}, 97, 2);
  check_backward({GroupCoding{.group = 24}, 21, 70}, 200, 6);
}

}  // namespace
}  // namespace cotan::cpu
