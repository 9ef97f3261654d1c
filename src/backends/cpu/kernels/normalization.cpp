// The norms of rows. Every variance is taken about a mean found first, so a large mean cancels nothing.
#include "backends/cpu/kernels/normalization.h"

#include <algorithm>
#include <cmath>

#include "backends/cpu/kernels/dispatch.h"
#include "backends/cpu/kernels/product.h"
#include "backends/cpu/thread_pool.h"
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/normalization.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/kernels/rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cotan::cpu::HWY_NAMESPACE {
namespace {

/// Maps a row to zero mean and unit variance. The mean is `centre` plus what rounding it to a float lost.
struct Standardizer {
  float centre = 0, remainder = 0, scale;

  HWY_INLINE Standardizer(RowNorm kind, const NormShape& shape, const float* x) {
    const auto mean = [&](const auto& term) COTAN_INLINE { return sum_over(shape.columns, term) / shape.columns; };
    const auto deviation = [&](int64_t i, auto lanes) COTAN_INLINE { return centred(load(x + i, lanes)); };
    if (kind == RowNorm::Layer) centre = mean(deviation);
    const auto variance = [&]() COTAN_INLINE {
      return mean([&](int64_t i, auto lanes) COTAN_INLINE { return deviation(i, lanes) * deviation(i, lanes); });
    };
    float spread = variance();
    if (centre * centre > 16 * spread) {  // only then does the mean's own rounding error show
      remainder = mean(deviation);
      spread = variance();
    }
    scale = 1 / std::sqrt(spread + shape.epsilon);
  }

  HWY_INLINE Floats centred(Floats x) const { return x - splat(centre) - splat(remainder); }
  HWY_INLINE Floats operator()(Floats x) const { return centred(x) * splat(scale); }
};

void norm_row(RowNorm kind, const NormShape& shape, const float* x, const float* gamma, const float* beta, float* y) {
  const Standardizer standardize(kind, shape, x);
  for_each_vector(shape.columns, [&](int64_t i, auto lanes) COTAN_INLINE {
    const Floats gain = gamma ? load(gamma + i, lanes) : splat(1.f), offset = beta ? load(beta + i, lanes) : zeros();
    store(hn::MulAdd(standardize(load(x + i, lanes)), gain, offset), y + i, lanes);
  });
}

/// Writes a row of dx, and adds its share to dgamma and dbeta, which are padded to whole vectors.
void norm_backward_row(RowNorm kind, const NormShape& shape, const float* dy, const float* x, const float* gamma,
                       const NormGradients& gradients) {
  const auto [dx, dgamma, dbeta] = gradients;
  const Standardizer standardize(kind, shape, x);
  Floats total = zeros(), along = zeros();
  for_each_vector(shape.columns, [&, dgamma = dgamma, dbeta = dbeta](int64_t i, auto lanes) COTAN_INLINE {
    const Floats normal = fill_tail(standardize(load(x + i, lanes)), lanes, 0), given = load(dy + i, lanes);
    if (dgamma) store(hn::MulAdd(given, normal, load(dgamma + i)), dgamma + i);
    if (dbeta) store(given + load(dbeta + i), dbeta + i);
    const Floats scaled = gamma ? given * load(gamma + i, lanes) : given;
    total += scaled;
    along = hn::MulAdd(scaled, normal, along);
  });
  if (!dx) return;
  const Floats mean = splat(kind == RowNorm::Layer ? sum_of_lanes(total) / shape.columns : 0);
  const Floats projection = splat(sum_of_lanes(along) / shape.columns);
  for_each_vector(shape.columns, [&, dx = dx](int64_t i, auto lanes) COTAN_INLINE {
    const Floats scaled = gamma ? load(dy + i, lanes) * load(gamma + i, lanes) : load(dy + i, lanes);
    const Floats normal = standardize(load(x + i, lanes));
    store(hn::NegMulAdd(normal, projection, scaled - mean) * splat(standardize.scale), dx + i, lanes);
  });
}

}  // namespace
}  // namespace cotan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cotan::cpu {
namespace {

double row_cycles(const NormShape& shape) { return 30 + 0.6 * static_cast<double>(shape.columns); }

/// Runs of rows that each keep two sums for every column, in scratch memory.
class ColumnSums {
 public:
  ColumnSums(const NormShape& shape, void* scratch, int threads)
      : rows_(shape.rows), pitch_(whole_lines(shape.columns)), scratch_(static_cast<float*>(scratch)) {
    constexpr int64_t kLongestRun = 4096;  // bounds the rounding error of a float sum
    threads_ = useful_threads(threads, row_cycles(shape) * static_cast<double>(rows_));
    parts_ = round_up(ceil_div(rows_, kLongestRun), threads_);
  }

  int64_t floats() const { return 2 * parts_ * pitch_; }
  int64_t rows_of(int64_t part) const { return part_start(rows_, parts_, part + 1) - part_start(rows_, parts_, part); }
  float* sums(int64_t part, int which) const { return scratch_ + (2 * part + which) * pitch_; }

  /// Calls `body(first_row, rows, first_sums, second_sums)` on every run, with its sums at zero.
  void gather(FunctionRef<void(int64_t, int64_t, float*, float*)> body) const {
    parallel_for(threads_, parts_, [&](int64_t part, int) {
      std::fill_n(sums(part, 0), 2 * pitch_, 0.f);
      body(part_start(rows_, parts_, part), rows_of(part), sums(part, 0), sums(part, 1));
    });
  }

  /// Adds up the runs, a cache line of columns at a time. Either result may be null.
  void write_totals(float* first, float* second, int64_t columns) const {
    constexpr int64_t kLine = kCacheLineBytes / sizeof(float);
    const double cycles = 4.0 * kLine * static_cast<double>(parts_);  // each line comes from another core
    parallel_ranges(threads_, pitch_ / kLine, cycles, [&](int64_t begin, int64_t end, int) {
      for (int64_t column = begin * kLine; column < end * kLine; column += kLine) {
        double totals[2][kLine] = {};
        for (int64_t part = 0; part < parts_; ++part)
          for (const int which : {0, 1})
            for (int64_t lane = 0; lane < kLine; ++lane) totals[which][lane] += sums(part, which)[column + lane];
        if (first) std::copy_n(totals[0], std::min(kLine, columns - column), first + column);
        if (second) std::copy_n(totals[1], std::min(kLine, columns - column), second + column);
      }
    });
  }

 private:
  int64_t rows_, pitch_, parts_;
  float* scratch_;
  int threads_;
};

}  // namespace

size_t norm_scratch_bytes(const NormShape& shape, int threads) {
  return ColumnSums(shape, nullptr, threads).floats() * sizeof(float);
}

void row_norm(RowNorm kind, const NormShape& shape, const float* x, const float* gamma, const float* beta, float* y,
              int threads) {
  const auto norm_row = COTAN_DISPATCH(active_isa(), norm_row);
  parallel_ranges(threads, shape.rows, row_cycles(shape), [&](int64_t begin, int64_t end, int) {
    for (int64_t row = begin; row < end; ++row)
      norm_row(kind, shape, x + row * shape.columns, gamma, beta, y + row * shape.columns);
  });
}

void row_norm_backward(RowNorm kind, const NormShape& shape, const float* dy, const float* x, const float* gamma,
                       const NormGradients& gradients, void* scratch, int threads) {
  const auto backward_row = COTAN_DISPATCH(active_isa(), norm_backward_row);
  const ColumnSums sums(shape, scratch, threads);
  sums.gather([&](int64_t first, int64_t rows, float* dgamma, float* dbeta) {
    for (int64_t row = first; row < first + rows; ++row) {
      const int64_t at = row * shape.columns;
      backward_row(kind, shape, dy + at, x + at, gamma,
                   {gradients.dx ? gradients.dx + at : nullptr, gradients.dgamma ? dgamma : nullptr,
                    gradients.dbeta ? dbeta : nullptr});
    }
  });
  sums.write_totals(gradients.dgamma, gradients.dbeta, shape.columns);
}

}  // namespace cotan::cpu
#endif
