// Softmax, cross-entropy, the norms and attention, against plain loops in f64.
#include <gtest/gtest.h>

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <memory>

#include "backends/cpu/kernels/attention.h"
#include "backends/cpu/kernels/kernel_testing.h"
#include "backends/cpu/kernels/normalization.h"
#include "backends/cpu/kernels/softmax.h"
#include "cotan/error.h"

namespace cotan::cpu {
namespace {

using Doubles = std::vector<double>;
constexpr std::pair<int64_t, int64_t> kMatrices[] = {{0, 5}, {1, 1}, {3, 7}, {5, 16}, {301, 83}, {2, 9001}, {4500, 3}};

/// Replaces scores by probabilities, and returns the shift and the log of the sum. All are zero if every score is -inf.
std::pair<double, double> normalise(double* scores, int64_t count) {
  double shift = -INFINITY, sum = 0;
  for (int64_t i = 0; i < count; ++i) shift = std::max(shift, scores[i]);
  if (shift == -INFINITY) shift = 0, sum = 1;
  for (int64_t i = 0; i < count; ++i) sum += scores[i] = std::exp(scores[i] - shift);
  for (int64_t i = 0; i < count; ++i) scores[i] /= sum;
  return {shift, std::log(sum)};
}

TEST(SoftmaxKernels, MatchAPlainLoop) {
  for (const auto& matrix : kMatrices) {
    const int64_t rows = matrix.first, columns = matrix.second, size = rows * columns;
    const Fenced x(size, 1, 6, 1000), dy(size, 2), dloss(rows, 3);
    if (size > 1) x[1] = -INFINITY;
    Doubles y(x + 0, x + size), dx(size), loss(rows), dlogits(size);
    std::vector<int64_t> labels(rows);
    for (int64_t row = 0, at = 0; row < rows; ++row, at += columns) {
      normalise(&y[at], columns);
      labels[row] = row % 4 == 1 ? -100 : row * 5 % columns;
      double mean = 0;
      for (int64_t i = at; i < at + columns; ++i) mean += y[i] * dy[i];
      for (int64_t i = at; i < at + columns; ++i) dx[i] = y[i] * (dy[i] - mean);
      if (labels[row] < 0) continue;
      loss[row] = -std::log(y[at + labels[row]]);
      for (int64_t i = 0; i < columns; ++i) dlogits[at + i] = (y[at + i] - (i == labels[row])) * dloss[row];
    }
    on_every_isa([&](int threads) {
      const Fenced result(size), gradient(size), losses(rows), shift(rows), log_sum(rows);
      softmax(rows, columns, x, result, threads);
      softmax_backward(rows, columns, result, dy, gradient, threads);
      expect_close("y", result, y, 1e-6);
      expect_close("dx", gradient, dx, 1e-6);
      const CrossEntropy problem{rows, columns, -100, x, labels.data()};
      cross_entropy(problem, losses, shift, log_sum, threads);
      cross_entropy_backward(problem, shift, log_sum, dloss, gradient, threads);
      expect_close("loss", losses, loss, 1e-6);
      expect_close("dlogits", gradient, dlogits, 1e-6);
    });
  }
}

TEST(SoftmaxKernels, RefuseALabelOutOfRange) {
  const Fenced logits(3, 1), out(3);
  for (const int64_t label : {-1, 3}) {
    const CrossEntropy problem{1, 3, -100, logits, &label};
    EXPECT_THROW(cross_entropy(problem, out, out + 1, out + 2, 1), Error);
    EXPECT_THROW(cross_entropy_backward(problem, logits, logits, logits, out, 1), Error);
  }
}

/// Normalises the rows of a matrix.
struct ExpectedNorm {
  Doubles y, dx, dgamma, dbeta;

  ExpectedNorm(const NormShape& shape, bool centres, const float* x, const float* dy, const float* gamma,
               const float* beta)
      : y(shape.rows * shape.columns), dx(y), dgamma(shape.columns), dbeta(dgamma) {
    for (int64_t row = 0; row < shape.rows; ++row) {
      const int64_t first = row * shape.columns, end = first + shape.columns;
      const auto average = [&](const std::function<double(int64_t)>& term) {
        double sum = 0;
        for (int64_t at = first; at < end; ++at) sum += term(at);
        return sum / shape.columns;
      };
      const double centre = centres ? average([&](int64_t at) { return x[at]; }) : 0;
      const double variance = average([&](int64_t at) { return (x[at] - centre) * (x[at] - centre); });
      const double scale = 1 / std::sqrt(variance + shape.epsilon);
      const auto normal = [&](int64_t at) { return (x[at] - centre) * scale; };
      const auto gain = [&](int64_t at) { return gamma ? double{gamma[at % shape.columns]} : 1; };
      const double drift = centres ? average([&](int64_t at) { return dy[at] * gain(at); }) : 0;
      const double along = average([&](int64_t at) { return dy[at] * gain(at) * normal(at); });
      for (int64_t at = first; at < end; ++at) {
        y[at] = normal(at) * gain(at) + (beta ? beta[at % shape.columns] : 0);
        dx[at] = (dy[at] * gain(at) - drift - normal(at) * along) * scale;
        dgamma[at % shape.columns] += dy[at] * normal(at);
        dbeta[at % shape.columns] += dy[at];
      }
    }
  }
};

TEST(NormKernels, RowNormsMatchAPlainLoopEvenUnderALargeMean) {
  for (const auto& [rows, columns] : kMatrices) {
    for (const RowNorm kind : {RowNorm::Layer, RowNorm::Rms}) {
      for (const bool is_plain : {false, true}) {
        const NormShape shape{rows, columns, 1e-2f};
        const Fenced x(rows * columns, 1, 1, is_plain ? 1e5f : 0), dy(x.size(), 2), gains(columns, 3),
            offsets(columns, 4);
        const float *gamma = is_plain ? nullptr : gains + 0, *beta = is_plain ? nullptr : offsets + 0;
        const ExpectedNorm expected(shape, kind == RowNorm::Layer, x, dy, gamma, beta);
        on_every_isa([&](int threads) {
          const Fenced y(x.size()), dx(x.size()), dgamma(shape.columns), dbeta(shape.columns);
          const size_t bytes = norm_scratch_bytes(shape, threads);
          row_norm(kind, shape, x, gamma, beta, y, threads);
          row_norm_backward(kind, shape, dy, x, gamma, {dx, nullptr, dbeta}, scratch_of(bytes), threads);
          row_norm_backward(kind, shape, dy, x, gamma, {nullptr, dgamma, nullptr}, scratch_of(bytes), threads);
          expect_close("y", y, expected.y);
          expect_close("dx", dx, expected.dx);
          expect_close("dgamma", dgamma, expected.dgamma);
          expect_close("dbeta", dbeta, expected.dbeta);
        });
      }
    }
  }
}

uint32_t mix(uint32_t x) {
  x = (x ^ x >> 16) * 0x7feb352d;
  x = (x ^ x >> 15) * 0x846ca68b;
  return x ^ x >> 16;
}

struct AttentionCase {
  int64_t batch, heads, key_heads, queries, keys, depth, value_depth;
  std::optional<int64_t> left, right;
  const char *mask = nullptr, *bias = nullptr;  // the axes that each varies along, of "bhqk"
  double dropout = 0;
  int64_t text_length = 0;  // if set, a mask along queries and keys also keeps texts of this length apart
};

/// Dense strides for the named axes, and the count of elements.
std::pair<ScoreStrides, int64_t> lay_out(const AttentionCase& c, std::string_view axes) {
  int64_t size = 1;
  const auto next = [&](char axis, int64_t count) {
    return axes.find(axis) == axes.npos ? 0 : (size *= count) / std::max<int64_t>(count, 1);
  };
  const int64_t key = next('k', c.keys), query = next('q', c.queries), head = next('h', c.heads),
                batch = next('b', c.batch);
  return {{batch, head, query, key}, size};
}

void check_attention(const AttentionCase& c) {
  SCOPED_TRACE(testing::Message() << c.queries << " queries, " << c.keys << " keys");
  const int64_t rows = c.batch * c.heads * c.queries, key_rows = c.batch * c.key_heads * c.keys,
                dv_size = c.value_depth;
  const auto heads_first = [](int64_t heads, int64_t positions, int64_t depth) {
    return SequenceStrides{heads * positions * depth, depth, positions * depth};
  };
  const auto [mask_strides, mask_size] = lay_out(c, c.mask ? c.mask : "");
  const auto [bias_strides, bias_size] = lay_out(c, c.bias ? c.bias : "");
  const AttentionShape s{c.batch,
                         c.heads,
                         c.key_heads,
                         c.queries,
                         c.keys,
                         c.depth,
                         dv_size,
                         heads_first(c.heads, c.queries, c.depth),
                         heads_first(c.key_heads, c.keys, c.depth),
                         heads_first(c.key_heads, c.keys, dv_size),
                         heads_first(c.heads, c.queries, dv_size),
                         mask_strides,
                         bias_strides,
                         0.4f,
                         c.keys - c.queries,
                         c.left,
                         c.right,
                         static_cast<uint32_t>(c.dropout * 0x1p32),
                         static_cast<float>(1 / (1 - c.dropout))};
  const Fenced q(rows * c.depth, 1, 2), k(key_rows * c.depth, 2), v(key_rows * dv_size, 3), dy(rows * dv_size, 4),
      bias(bias_size, 5);
  const auto mask = std::make_unique<bool[]>(mask_size);
  // Where they vary by query, the mask hides all of the first row, and the bias gives the second the lowest float.
  for (int64_t at = 0; at < mask_size; ++at) mask[at] = at >= s.mask.query && mix(at + 1) % 3 != 0;
  for (int64_t at = 0; c.text_length > 0 && at < mask_size; ++at)
    mask[at] &= at % c.keys / c.text_length == at / c.keys % c.queries / c.text_length;
  for (int64_t at = 0; at < bias_size; ++at)
    if (at >= s.bias.query && at < 2 * s.bias.query)
      bias[at] = -FLT_MAX;
    else if (at % 11 == 5)
      bias[at] = -INFINITY;
  const uint32_t key[] = {0xfffffff0, 77};

  Doubles y(dy.size()), shift(rows), log_sum(rows), dq(q.size()), dk(k.size()), dv(v.size()), dbias(bias_size);
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t b = row / c.queries / c.heads, h = row / c.queries % c.heads, i = row % c.queries,
                  kh = h / (c.heads / c.key_heads);
    const auto at = [&](ScoreStrides by, int64_t j) { return b * by.batch + h * by.head + i * by.query + j * by.key; };
    const float *qs = q + row * c.depth, *dys = dy + row * dv_size;
    const float *ks = k + (b * c.key_heads + kh) * c.keys * c.depth,
                *vs = v + (b * c.key_heads + kh) * c.keys * dv_size;
    Doubles p(c.keys), dp(c.keys);
    for (int64_t j = 0; j < c.keys; ++j) {
      double product = 0;
      for (int64_t d = 0; d < c.depth; ++d) product += double{qs[d]} * ks[j * c.depth + d];
      const bool hidden = (c.left && j < i + s.offset - *c.left) || (c.right && j > i + s.offset + *c.right) ||
                          (c.mask && !mask[at(s.mask, j)]);
      p[j] = hidden ? -INFINITY : product * s.scale + (c.bias ? bias[at(s.bias, j)] : 0);
    }
    std::tie(shift[row], log_sum[row]) = normalise(p.data(), c.keys);
    const int64_t out = (b * c.queries + i) * c.heads + h;
    double mean = 0;
    for (int64_t j = 0; j < c.keys; ++j) {
      const double kept = mix(mix(row * c.keys + j + key[0]) ^ key[1]) >= s.dropout_threshold ? s.dropout_scale : 0;
      double *ys = &y[out * dv_size], *dvs = &dv[((b * c.keys + j) * c.key_heads + kh) * dv_size], weight = p[j] * kept,
             sum = 0;
      for (int64_t d = 0; d < dv_size; ++d)
        ys[d] += weight * vs[j * dv_size + d], dvs[d] += weight * dys[d], sum += double{dys[d]} * vs[j * dv_size + d];
      mean += p[j] * (dp[j] = sum * kept);
    }
    for (int64_t j = 0; j < c.keys; ++j) {
      const double dscore = p[j] * (dp[j] - mean);
      dbias[at(s.bias, j)] += dscore;
      double *dqs = &dq[out * c.depth], *dks = &dk[((b * c.keys + j) * c.key_heads + kh) * c.depth];
      for (int64_t d = 0; d < c.depth; ++d)
        dqs[d] += dscore * s.scale * ks[j * c.depth + d], dks[d] += dscore * s.scale * qs[d];
    }
  }

  const AttentionOperands operands{
      q, k, v, c.mask ? mask.get() : nullptr, c.bias ? bias + 0 : nullptr, c.dropout > 0 ? key : nullptr};
  on_every_isa([&](int threads) {
    const Fenced result(dy.size()), shifts(rows), log_sums(rows), dqs(q.size()), dks(k.size()), dvs(v.size()),
        dbiases(bias.size());
    const Attention forward(s, threads);
    const AttentionBackward backward(s, c.bias ? std::optional(s.bias) : std::nullopt, threads);
    forward.run(operands, result, shifts, log_sums, scratch_of(forward.scratch_bytes()));
    backward.run(operands, result, shifts, log_sums, dy, {dqs, dks, dvs, c.bias ? dbiases + 0 : nullptr},
                 scratch_of(backward.scratch_bytes()));
    expect_close("y", result, y);
    expect_close("shift", shifts, shift);
    expect_close("log_sum", log_sums, log_sum);
    expect_close("dq", dqs, dq);
    expect_close("dk", dks, dk);
    expect_close("dv", dvs, dv);
    if (c.bias) expect_close("dbias", dbiases, dbias);
  });
}

TEST(AttentionKernels, MatchAPlainLoop) {
  const AttentionCase cases[] = {
      {0, 2, 2, 3, 3, 4, 4},
      {1, 2, 2, 0, 3, 4, 4},
      {1, 2, 2, 3, 0, 4, 4},
      {1, 1, 1, 1, 1, 1, 1},
      {2, 4, 2, 1, 300, 16, 16, {}, 0},
      {1, 2, 1, 53, 53, 67, 35, {}, 0},
      {1, 1, 1, 26, 26, 48, 80},
      {1, 1, 1, 70, 31, 5, 3, {}, 0},  // the first queries see nothing
      {1, 1, 1, 410, 530, 4, 5, 90, 7},
      {2, 2, 2, 29, 270, 7, 9, {}, {}, "bqk", "hqk", 0.25},
      {2, 3, 1, 27, 37, 8, 8, 20, 0, "bk", "bqk"},
      {2, 2, 2, 9, 600, 3, 3, {}, {}, "q", "k", 0.5},
      {2, 1, 1, 410, 410, 4, 5, {}, 0, "bqk", "qk", 0.25, 67},
      {1, 1, 1, 530, 530, 3, 3, {}, {}, "qk", nullptr, 0, 400},
      {2, 2, 2, 9, 21, 3, 3, {}, {}, nullptr, "bhq"},
  };
  for (const AttentionCase& c : cases) check_attention(c);
}

}  // namespace
}  // namespace cotan::cpu
