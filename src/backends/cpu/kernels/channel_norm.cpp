// Sums down the columns of each part of a sample, merges those in f64, and applies the factors.
#include "backends/cpu/kernels/channel_norm.h"

#include <algorithm>
#include <cmath>

#include "backends/cpu/kernels/dispatch.h"
#include "backends/cpu/kernels/product.h"
#include "backends/cpu/thread_pool.h"
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/channel_norm.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/kernels/norm_activations-inl.h"

#ifndef COTAN_CHANNEL_NORM_BLOCKS
#define COTAN_CHANNEL_NORM_BLOCKS
namespace cotan::cpu::channel_norm {

/// A sample's factors, each a list for the columns. The activation's input is (x - centre) gain + offset, and the
/// standardised x is (x - centre - remainder) scale: the remainder is what rounding the mean to a float lost.
enum Factor : uint8_t { Centre, Gain, Offset, Remainder, Scale, FactorCount };

/// Some rows of a sample. Lists for the columns are padded to whole vectors, and lie a pitch apart.
struct Block {
  int64_t rows, columns, pitch;
  const float *x, *dy, *factors;
  float* sums;  // two lists
  float* result;
};

struct Loops {
  void (*add_moments)(const Block& block, const float* origin);
  void (*normalize)(const Block& block);
  void (*add_gradients)(const Block& block);
  void (*differentiate)(const Block& block);
};

}  // namespace cotan::cpu::channel_norm
#endif

HWY_BEFORE_NAMESPACE();
namespace cotan::cpu::HWY_NAMESPACE {
namespace {

using namespace channel_norm;

// The loops go down so many rows for each vector of columns, with its factors and sums in registers.
constexpr int64_t kRowsAtOnce = 16;
// So many of them go through a costly activation side by side, which about fills 16 registers.
constexpr int kAbreast = 4;

template <int kCount>
using Rows = std::integral_constant<int, kCount>;

/// Calls `body(column, lanes, down)` for each vector of columns in each band of rows, and `down(visit)` calls
/// `visit(at, rows)` on the band's rows, a few at a time, and gives the first of those and their number. That order
/// hides the stream from the hardware, so it prefetches the next band of each of the `streams`, in order.
template <NormActivation kActivation, size_t kStreams, class Body>
HWY_INLINE void for_each_band(const Block& block, const float* const (&streams)[kStreams], const Body& body) {
  for (int64_t first = 0; first < block.rows; first += kRowsAtOnce) {
    const int64_t rows = std::min(kRowsAtOnce, block.rows - first), columns = block.columns;
    for_each_vector(columns, [&](int64_t column, auto lanes) COTAN_INLINE {
      body(column, lanes, [&](const auto& visit) COTAN_INLINE {
        int64_t at = first * columns + column, ahead = (first + rows) * columns + column * rows;
        const auto take = [&]<int kCount>(Rows<kCount> count) COTAN_INLINE {
          COTAN_UNROLL
          for (size_t line = 0; line < kCount * kLanes; line += kCacheLineBytes / sizeof(float))
            abreast<kStreams>([&](int stream) COTAN_INLINE { __builtin_prefetch(streams[stream] + ahead + line); });
          visit(at, count);
          at += kCount * columns, ahead += kCount * kLanes;
        };
        int64_t left = rows;
        for (; is_costly(kActivation) && left >= kAbreast; left -= kAbreast) take(Rows<kAbreast>());
        for (; left > 0; --left) take(Rows<1>());
        return std::pair(first, rows);
      });
    });
  }
}

/// Adds the values to `sum`, and their products with the others to `products`, with one addition in each chain.
template <int kCount>
HWY_INLINE void add_sums(const Floats (&values)[kCount], const Floats (&others)[kCount], Floats& sum,
                         Floats& products) {
  Floats own_sum = values[0], own_products = values[0] * others[0];
  abreast<kCount - 1>([&](int row) COTAN_INLINE {
    own_sum += values[row + 1];
    own_products = hn::MulAdd(values[row + 1], others[row + 1], own_products);
  });
  sum += own_sum, products += own_products;
}

/// Leaves each column's mean, as a distance from `origin`, and its sum of squared deviations. Each band is measured
/// from the mean of those before it, so a large mean cancels nothing.
void add_moments(const Block& given, const float* origin) {
  const Block block = given;  // a copy cannot alias the stores
  float *const means = block.sums, *const squares = block.sums + block.pitch;
  for_each_vector(block.columns, [&](int64_t column, auto lanes) COTAN_INLINE {
    store(load(block.x + column, lanes) - load(origin + column, lanes), means + column);
    store(zeros(), squares + column);
  });
  for_each_band<NormActivation::None>(block, {block.x}, [&](int64_t column, auto lanes, const auto& down) COTAN_INLINE {
    const Floats start = load(origin + column, lanes), mean = load(means + column);
    Floats sum = zeros(), square = zeros();
    const auto [done, rows] = down([&]<int kCount>(int64_t at, Rows<kCount>) COTAN_INLINE {
      Floats deviations[kCount];
      abreast<kCount>([&](int row) COTAN_INLINE {
        deviations[row] = load(block.x + at + row * block.columns, lanes) - start - mean;
      });
      add_sums(deviations, deviations, sum, square);
    });
    const Floats step = sum * splat(1.F / static_cast<float>(done + rows));
    store(mean + step, means + column);
    store(hn::NegMulAdd(sum, step, square) + load(squares + column), squares + column);
  });
}

struct Affine {
  Floats centre, gain, offset;

  HWY_INLINE Affine(const Block& block, int64_t column)
      : centre(load(block.factors + Centre * block.pitch + column)),
        gain(load(block.factors + Gain * block.pitch + column)),
        offset(load(block.factors + Offset * block.pitch + column)) {}

  /// Reads some rows from `at` on, as distances from the centre and as the activation's inputs.
  template <int kCount>
  HWY_INLINE void read(const Block& block, int64_t at, auto lanes, Floats (&centred)[kCount],
                       Floats (&z)[kCount]) const {
    abreast<kCount>([&](int row) COTAN_INLINE {
      centred[row] = load(block.x + at + row * block.columns, lanes) - centre;
      z[row] = hn::MulAdd(centred[row], gain, offset);
    });
  }
};

template <int kCount>
HWY_INLINE void write(const Block& block, int64_t at, auto lanes, const Floats (&values)[kCount]) {
  abreast<kCount>([&](int row) COTAN_INLINE { store(values[row], block.result + at + row * block.columns, lanes); });
}

template <NormActivation kActivation>
void normalize(const Block& given) {
  const Block block = given;
  for_each_band<kActivation>(block, {block.x, block.result},
                             [&](int64_t column, auto lanes, const auto& down) COTAN_INLINE {
                               const Affine affine(block, column);
                               down([&]<int kCount>(int64_t at, Rows<kCount>) COTAN_INLINE {
                                 Floats centred[kCount], z[kCount];
                                 affine.read(block, at, lanes, centred, z);
                                 activate<kActivation>(z);
                                 write(block, at, lanes, z);
                               });
                             });
}

/// Leaves each column's sums of dz, and of dz (x - centre). A costly dz goes to the result, if there is one.
template <NormActivation kActivation>
void add_gradients(const Block& given) {
  const Block block = given;
  float *const totals = block.sums, *const products = block.sums + block.pitch;
  std::fill_n(block.sums, 2 * block.pitch, 0.F);
  for_each_band<kActivation>(
      block, {block.x, block.dy}, [&](int64_t column, auto lanes, const auto& down) COTAN_INLINE {
        const Affine affine(block, column);
        Floats total = zeros(), product = zeros();
        down([&]<int kCount>(int64_t at, Rows<kCount>) COTAN_INLINE {
          Floats centred[kCount], dz[kCount];
          affine.read(block, at, lanes, centred, dz);
          before_activation<kActivation>(
              dz, [&](int row) COTAN_INLINE { return load(block.dy + at + row * block.columns, lanes); });
          if (is_costly(kActivation) && block.result) write(block, at, lanes, dz);
          add_sums(dz, centred, total, product);
        });
        store(total + load(totals + column), totals + column);
        store(product + load(products + column), products + column);
      });
}

/// dx = dz gain + (x - centre) slope + shift, where the sums are the slopes and the shifts.
template <NormActivation kActivation>
void differentiate(const Block& given) {
  const Block block = given;
  for_each_band<kActivation>(
      block, {block.x, block.dy}, [&](int64_t column, auto lanes, const auto& down) COTAN_INLINE {
        const Affine affine(block, column);
        const Floats slope = load(block.sums + column, lanes), shift = load(block.sums + block.pitch + column, lanes);
        down([&]<int kCount>(int64_t at, Rows<kCount>) COTAN_INLINE {
          Floats centred[kCount], dz[kCount];
          affine.read(block, at, lanes, centred, dz);
          before_activation<kActivation>(
              dz, [&](int row) COTAN_INLINE { return load(block.dy + at + row * block.columns, lanes); });
          abreast<kCount>([&](int row) COTAN_INLINE {
            dz[row] = hn::MulAdd(dz[row], affine.gain, hn::MulAdd(centred[row], slope, shift));
          });
          write(block, at, lanes, dz);
        });
      });
}

template <NormActivation kActivation>
constexpr Loops kLoops{.add_moments = add_moments,
                       .normalize = normalize<kActivation>,
                       .add_gradients = add_gradients<kActivation>,
                       .differentiate = differentiate < is_costly(kActivation) ? NormActivation::None : kActivation > };

const Loops& loops_for(NormActivation activation) {
  switch (activation) {
    case NormActivation::Relu: return kLoops<NormActivation::Relu>;
    case NormActivation::Silu: return kLoops<NormActivation::Silu>;
    case NormActivation::Gelu: return kLoops<NormActivation::Gelu>;
    default: return kLoops<NormActivation::None>;
  }
}

}  // namespace
}  // namespace cotan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cotan::cpu {
namespace {

using namespace channel_norm;

constexpr int64_t kLongestPart = 2048;  // in rows, which bounds the rounding error of a float sum
constexpr int64_t kLineFloats = kCacheLineBytes / sizeof(float);
// Merging costs some cycles for each column, which fewer rows would not repay.
constexpr int64_t kFewestFoldedRows = 64;
constexpr double kCyclesPerElement = 0.6;

/// How many pixels go in a row, so that as far as possible it is whole cache lines, and so whole vectors.
int64_t pixels_in_a_row(const ChannelNormShape& shape) {
  int64_t count = 1;
  while (count * shape.channels % kLineFloats != 0 && shape.pixels % (2 * count) == 0 &&
         shape.pixels >= 2 * count * kFewestFoldedRows)
    count *= 2;
  return count;
}

}  // namespace

ChannelNorm::ChannelNorm(const ChannelNormShape& shape, int threads)
    : shape_(shape),
      isa_(active_isa()),
      rows_(shape.pixels / pixels_in_a_row(shape)),
      columns_(shape.channels * pixels_in_a_row(shape)),
      pitch_(whole_lines(columns_)),
      threads_(useful_threads(threads, kCyclesPerElement * static_cast<double>(shape.samples * rows_ * columns_))),
      takes_whole_samples_(shape.samples % threads_ == 0 || shape.samples >= int64_t{4} * threads_) {
  part_rows_ = ceil_div(rows_, round_up(ceil_div(rows_, kLongestPart), takes_whole_samples_ ? 1 : threads_));
  parts_ = ceil_div(rows_, part_rows_);
}

int64_t ChannelNorm::factor_floats() const { return shape_.samples * FactorCount * pitch_; }

size_t ChannelNorm::scratch_bytes() const { return shape_.samples * (parts_ + 1) * 2 * pitch_ * sizeof(float); }

/// After its parts' sums, a sample has two more lists for what is made of those.
float* ChannelNorm::sums_of(void* scratch, int64_t sample, int64_t index) const {
  return static_cast<float*>(scratch) + (sample * (parts_ + 1) + index) * 2 * pitch_;
}

ChannelNorm::Part ChannelNorm::part_at(int64_t sample, int64_t index) const {
  return {.sample = sample,
          .index = index,
          .offset = (sample * rows_ + index * part_rows_) * columns_,
          .rows = rows_of(index)};
}

/// A thread that has a whole sample finds it in its cache for the last phase. That is skipped if `apply` is null.
void ChannelNorm::in_three_phases(PartBody add_up, FunctionRef<void(int64_t)> settle, PartBody apply) const {
  if (takes_whole_samples_) {
    return parallel_for(threads_, shape_.samples, [&](int64_t sample, int) {
      for (int64_t index = 0; index < parts_; ++index) add_up(part_at(sample, index));
      settle(sample);
      for (int64_t index = parts_ - 1; index >= 0 && apply; --index) apply(part_at(sample, index));
    });
  }
  const int64_t tasks = shape_.samples * parts_, share = tasks / threads_;
  parallel_for(threads_, tasks, [&](int64_t task, int) { add_up(part_at(task / parts_, task % parts_)); });
  for (int64_t sample = 0; sample < shape_.samples; ++sample) settle(sample);
  if (!apply) return;
  // Each thread goes back through its share, and so begins with what it read last.
  parallel_for(threads_, tasks, [&](int64_t task, int) {
    if (task < share * threads_) task += share - 1 - task % share * 2;
    apply(part_at(task / parts_, task % parts_));
  });
}

/// Calls `body(column, channel)`.
template <class Body>
void ChannelNorm::for_each_column(int64_t group, const Body& body) const {
  const int64_t size = shape_.channels / shape_.groups;
  for (int64_t pixel = 0; pixel < columns_; pixel += shape_.channels)
    for (int64_t channel = group * size; channel < (group + 1) * size; ++channel) body(pixel + channel, channel);
}

void ChannelNorm::settle_factors(int64_t sample, const float* x, const float* gamma, const float* beta,
                                 const ChannelNormResults& results, void* scratch) const {
  const float* const origin = x + sample * rows_ * columns_;
  float* const factors = results.factors + sample * FactorCount * pitch_;
  std::fill_n(factors, FactorCount * pitch_, 0.F);
  const int64_t size = shape_.channels / shape_.groups;
  const double share = 1 / static_cast<double>(shape_.pixels * size);
  for (int64_t group = 0; group < shape_.groups; ++group) {
    const double start = origin[group * size];
    double sum = 0, squares = 0;
    for (int64_t index = 0; index < parts_; ++index) {
      const auto count = static_cast<double>(rows_of(index));
      const float* const sums = sums_of(scratch, sample, index);
      for_each_column(group, [&](int64_t column, int64_t) {
        const double distance = origin[column] - start + sums[column];
        sum += count * distance;
        squares += count * distance * distance + sums[pitch_ + column];
      });
    }
    const double mean = start + sum * share, variance = std::max((squares - sum * sum * share) * share, 0.0);
    const auto centre = static_cast<float>(mean), remainder = static_cast<float>(mean - centre);
    const float scale = 1 / std::sqrt(static_cast<float>(variance) + shape_.epsilon);
    if (results.mean) results.mean[sample * shape_.groups + group] = centre;
    if (results.variance) results.variance[sample * shape_.groups + group] = static_cast<float>(variance);
    for_each_column(group, [&](int64_t column, int64_t channel) {
      const float gain = gamma[channel] * scale;
      factors[Centre * pitch_ + column] = centre;
      factors[Gain * pitch_ + column] = gain;
      factors[Offset * pitch_ + column] = beta[channel] - remainder * gain;
      factors[Remainder * pitch_ + column] = remainder;
      factors[Scale * pitch_ + column] = scale;
    });
  }
}

void ChannelNorm::run(const float* x, const float* gamma, const float* beta, const ChannelNormResults& results,
                      void* scratch) const {
  const Loops& loops = COTAN_DISPATCH(isa_, loops_for)(shape_.activation);
  const auto block_of = [&](const Part& part) -> Block {
    return {.rows = part.rows,
            .columns = columns_,
            .pitch = pitch_,
            .x = x + part.offset,
            .factors = results.factors + part.sample * FactorCount * pitch_,
            .sums = sums_of(scratch, part.sample, part.index),
            .result = results.y ? results.y + part.offset : nullptr};
  };
  const auto apply = [&](const Part& part) { loops.normalize(block_of(part)); };
  in_three_phases([&](const Part& part) { loops.add_moments(block_of(part), x + part.sample * rows_ * columns_); },
                  [&](int64_t sample) { settle_factors(sample, x, gamma, beta, results, scratch); },
                  results.y ? PartBody(apply) : PartBody());
}

/// Leaves the sample's shares of dbeta and dgamma as the first part's sums, and the slopes and shifts after the last's.
void ChannelNorm::settle_gradients(int64_t sample, const float* factors, void* scratch) const {
  float *const sums = sums_of(scratch, sample, 0), *const slopes = sums_of(scratch, sample, parts_);
  factors += sample * FactorCount * pitch_;
  const int64_t size = shape_.channels / shape_.groups;
  const double share = 1 / static_cast<double>(shape_.pixels * size);
  for (int64_t group = 0; group < shape_.groups; ++group) {
    const double remainder = factors[Remainder * pitch_ + group * size], scale = factors[Scale * pitch_ + group * size];
    double mean = 0, projection = 0;
    for_each_column(group, [&](int64_t column, int64_t) {
      double total = 0, product = 0;
      for (const float* part = sums; part != slopes; part += 2 * pitch_)
        total += part[column], product += part[pitch_ + column];
      product = (product - remainder * total) * scale;
      sums[column] = static_cast<float>(total), sums[pitch_ + column] = static_cast<float>(product);
      mean += factors[Gain * pitch_ + column] * total * share;
      projection += factors[Gain * pitch_ + column] * product * share;
    });
    for_each_column(group, [&](int64_t column, int64_t) {
      slopes[column] = static_cast<float>(-projection * scale);
      slopes[pitch_ + column] = static_cast<float>(remainder * projection * scale - mean);
    });
  }
}

void ChannelNorm::run_backward(const float* x, const float* dy, const float* factors, const NormGradients& gradients,
                               void* scratch) const {
  const Loops& loops = COTAN_DISPATCH(isa_, loops_for)(shape_.activation);
  const auto block_of = [&](const Part& part, int64_t sums) -> Block {
    return {.rows = part.rows,
            .columns = columns_,
            .pitch = pitch_,
            .x = x + part.offset,
            .dy = dy + part.offset,
            .factors = factors + part.sample * FactorCount * pitch_,
            .sums = sums_of(scratch, part.sample, sums),
            .result = gradients.dx ? gradients.dx + part.offset : nullptr};
  };
  const auto apply = [&](const Part& part) {
    Block block = block_of(part, parts_);
    if (is_costly(shape_.activation)) block.dy = block.result;
    loops.differentiate(block);
  };
  in_three_phases([&](const Part& part) { loops.add_gradients(block_of(part, part.index)); },
                  [&](int64_t sample) { settle_gradients(sample, factors, scratch); },
                  gradients.dx ? PartBody(apply) : PartBody());
  for (const auto& [gradient, list] : {std::pair(gradients.dbeta, 0), std::pair(gradients.dgamma, 1)}) {
    for (int64_t channel = 0; channel < shape_.channels && gradient; ++channel) {
      double total = 0;
      for (int64_t sample = 0; sample < shape_.samples; ++sample)
        for (int64_t column = channel; column < columns_; column += shape_.channels)
          total += sums_of(scratch, sample, 0)[list * pitch_ + column];
      gradient[channel] = static_cast<float>(total);
    }
  }
}

}  // namespace cotan::cpu
#endif
