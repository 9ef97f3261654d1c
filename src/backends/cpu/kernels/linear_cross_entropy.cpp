// Cuts the labelled rows into chunks, and turns each row of logits into its loss and its gradient where it lies.
#include "backends/cpu/kernels/linear_cross_entropy.h"

#include <cmath>

#include "backends/cpu/kernels/dispatch.h"
#include "backends/cpu/kernels/softmax.h"
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/linear_cross_entropy.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/kernels/rows-inl.h"
#include "backends/cpu/kernels/vector_math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cotan::cpu::HWY_NAMESPACE {
namespace {

void scale_and_cap(const OutputLayerShape& shape, float* row) {
  const float cap = shape.cap, scale = cap > 0 ? shape.scale / cap : shape.scale;
  for_each_vector(shape.classes, [&](int64_t i, auto lanes) COTAN_INLINE {
    const Floats scaled = load(row + i, lanes) * splat(scale);
    store(cap > 0 ? math::tanh(scaled) * splat(cap) : scaled, row + i, lanes);
  });
}

/// Gives the loss of a row of x W^T + bias. Given `dy`, it leaves that row's gradient in its place.
float score_row(const OutputLayerShape& shape, float* row, int64_t label, int64_t* best, const float* dy) {
  const int64_t count = shape.classes;
  if (shape.scale != 1 || shape.cap > 0) scale_and_cap(shape, row);
  const float shift = row_maximum(row, count);
  if (best) *best = (std::find(row, row + count, shift) - row) % count;  // a NaN is found nowhere
  const auto shifted = [=](int64_t i, auto lanes) COTAN_INLINE { return load(row + i, lanes) - splat(shift); };
  const auto power = [=](int64_t i, auto lanes) COTAN_INLINE { return math::exp_bounded(shifted(i, lanes)); };
  const float total = sum_over(count, power);
  const float on_label = 1 - shape.smoothing, on_each = shape.smoothing / static_cast<float>(count);
  float loss = std::log(total) - on_label * (row[label] - shift);
  if (shape.smoothing > 0) loss -= on_each * sum_over(count, shifted);
  if (!dy) return loss;

  const float factor = *dy * shape.scale, inverse_cap = shape.cap > 0 ? 1 / shape.cap : 0;
  // A class that the bias rules out has a logit of -inf, which no cap would leave.
  const auto slope = [=](Floats logit) COTAN_INLINE {
    const Floats squashed = inverse_cap > 0 ? logit * splat(inverse_cap) : zeros();
    return hn::NegMulAdd(squashed, squashed, splat(1)) * splat(factor);
  };
  const float label_slope = hn::GetLane(slope(splat(row[label])));
  const Floats inverse_total = splat(1 / total);
  for_each_vector(count, [&](int64_t i, auto lanes) COTAN_INLINE {
    store(hn::MulSub(power(i, lanes), inverse_total, splat(on_each)) * slope(load(row + i, lanes)), row + i, lanes);
  });
  row[label] -= on_label * label_slope;
  return loss;
}

void add_row(const float* row, int64_t count, float* sums) {
  for_each_vector(count, [&](int64_t i, auto lanes)
                             COTAN_INLINE { store(load(sums + i, lanes) + load(row + i, lanes), sums + i, lanes); });
}

}  // namespace
}  // namespace cotan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cotan::cpu {
namespace {

using Pass = DecodedProduct::Pass;

// Each chunk fetches W from memory and packs or decodes it, twice. That is about 5% of the work of the longest chunk,
// and a fifth of the shortest's. Between the two, a chunk's logits take 64 MiB.
constexpr int64_t kShortestChunk = 16 * kStripRows, kLongestChunk = 64 * kStripRows, kChunkLogits = 1 << 24;
constexpr double kCyclesPerLogit = 2;

int64_t rows_in_a_chunk(const OutputLayerShape& shape) {
  const int64_t most = std::clamp(kChunkLogits / shape.classes, kShortestChunk, kLongestChunk);
  return round_up(ceil_div(shape.rows, ceil_div(shape.rows, most)), kStripRows);
}

size_t bytes_of(int64_t floats) { return whole_lines(floats) * sizeof(float); }

void multiply(const std::variant<Gemm, DecodedProduct>& product, const float* a, const void* weights, float* c,
              const Epilogue& epilogue, void* scratch) {
  std::visit([&](const auto& plan) { plan.run(a, static_cast<const uint8_t*>(weights), c, epilogue, scratch); },
             product);
}

}  // namespace

/// Rows of zeros fill its last strip.
struct LinearCrossEntropy::Chunk {
  std::span<const int64_t> rows;
  bool is_first;
  float *x, *logits;
  void* scratch;

  int64_t strips() const { return ceil_div(std::ssize(rows), kStripRows); }
};

LinearCrossEntropy::LinearCrossEntropy(OutputLayerShape shape, int threads)
    : shape_(std::move(shape)),
      threads_(threads),
      chunk_rows_(rows_in_a_chunk(shape_)),
      pitch_(odd_lines(shape_.classes)),
      x_offset_(round_up(shape_.rows * static_cast<int64_t>(sizeof(int64_t)), kCacheLineBytes)),
      logits_offset_(x_offset_ + bytes_of(chunk_rows_ * shape_.depth)),
      products_offset_(logits_offset_ + bytes_of(chunk_rows_ * pitch_)) {
  const auto make_room = [&](const auto& plan) { product_bytes_ = std::max(product_bytes_, plan.scratch_bytes()); };
  for (int64_t rows = kStripRows; rows <= chunk_rows_; rows += kStripRows) {
    Products products{.logits = plan_product(rows, Pass::Forward)};
    std::visit(make_room, products.logits);
    if (shape_.has_gradients) std::visit(make_room, products.dx.emplace(plan_product(rows, Pass::Backward)));
    if (shape_.has_gradients && !shape_.panels) {
      const GemmShape outer{.m = shape_.classes,
                            .n = shape_.depth,
                            .k = rows,
                            .a = {.row = 1, .column = pitch_},
                            .b = {.row = shape_.depth, .column = 1},
                            .c_row_stride = shape_.depth};
      make_room(products.dweights.emplace(outer, threads));
    }
    products_.push_back(std::move(products));
  }
}

LinearCrossEntropy::WeightProduct LinearCrossEntropy::plan_product(int64_t rows, Pass pass) const {
  if (shape_.panels) return DecodedProduct(shape_.panels, rows, pass, threads_, {.pitch = pitch_, .may_pair = true});
  const bool is_forward = pass == Pass::Forward;
  const MatrixStrides w = shape_.strides.value_or(MatrixStrides{});
  const MatrixLayout packed = is_forward ? MatrixLayout::Packed : MatrixLayout::PackedTranspose;
  return Gemm({.m = rows,
               .n = is_forward ? shape_.classes : shape_.depth,
               .k = is_forward ? shape_.depth : shape_.classes,
               .a = {.row = is_forward ? shape_.depth : pitch_, .column = 1},
               .b = is_forward ? MatrixStrides{.row = w.column, .column = w.row} : w,
               .c_row_stride = is_forward ? pitch_ : shape_.depth,
               .b_layout = shape_.strides ? MatrixLayout::Strided : packed,
               .b_type = shape_.weight_type,
               .may_pair = shape_.has_gradients},
              threads_);
}

void LinearCrossEntropy::run(const OutputLayerOperands& operands, const OutputLayerResults& results,
                             void* scratch) const {
  auto* const labelled = static_cast<int64_t*>(scratch);
  int64_t count = 0;
  for (int64_t row = 0; row < shape_.rows; ++row) {
    if (is_labelled(operands.labels[row], shape_.classes, shape_.ignore_index)) {
      labelled[count++] = row;
      continue;
    }
    results.losses[row] = 0;
    if (results.best) results.best[row] = 0;
    if (results.dx) std::fill_n(results.dx + row * shape_.depth, shape_.depth, 0.F);
  }
  if (results.dbias) std::fill_n(results.dbias, shape_.classes, 0.F);
  if (results.dweights && count == 0) std::fill_n(results.dweights, shape_.classes * shape_.depth, 0.F);

  const auto floats_at = [&](size_t offset) { return reinterpret_cast<float*>(static_cast<char*>(scratch) + offset); };
  const int64_t chunks = ceil_div(count, chunk_rows_);
  for (int64_t index = 0; index < chunks; ++index) {
    const Chunk chunk{
        .rows = {labelled + part_start(count, chunks, index), labelled + part_start(count, chunks, index + 1)},
        .is_first = index == 0,
        .x = floats_at(x_offset_),
        .logits = floats_at(logits_offset_),
        .scratch = floats_at(products_offset_)};
    find_losses(chunk, operands, results);
    if (shape_.has_gradients) find_gradients(chunk, operands.weights, results);
  }
}

void LinearCrossEntropy::find_losses(const Chunk& chunk, const OutputLayerOperands& operands,
                                     const OutputLayerResults& results) const {
  const int64_t depth = shape_.depth, count = std::ssize(chunk.rows), padded = chunk.strips() * kStripRows;
  for (int64_t at = 0; at < count; ++at) std::copy_n(operands.x + chunk.rows[at] * depth, depth, chunk.x + at * depth);
  std::fill(chunk.x + count * depth, chunk.x + padded * depth, 0.F);
  multiply(products_[chunk.strips() - 1].logits, chunk.x, operands.weights, chunk.logits, {.bias = operands.bias},
           chunk.scratch);
  std::fill(chunk.logits + count * pitch_, chunk.logits + padded * pitch_, 0.F);

  const auto score_row = COTAN_DISPATCH(active_isa(), score_row);
  const double cycles = kCyclesPerLogit * static_cast<double>(shape_.classes);
  parallel_ranges(threads_, count, cycles, [&](int64_t begin, int64_t end, int) {
    for (int64_t at = begin; at < end; ++at) {
      const int64_t row = chunk.rows[at];
      results.losses[row] =
          score_row(shape_, chunk.logits + at * pitch_, operands.labels[row],
                    results.best ? results.best + row : nullptr, shape_.has_gradients ? operands.dy + row : nullptr);
    }
  });
}

void LinearCrossEntropy::find_gradients(const Chunk& chunk, const void* weights,
                                        const OutputLayerResults& results) const {
  const Products& products = products_[chunk.strips() - 1];
  const int64_t depth = shape_.depth, count = std::ssize(chunk.rows);
  if (results.dbias) {
    const auto add_row = COTAN_DISPATCH(active_isa(), add_row);
    parallel_ranges(threads_, shape_.classes, static_cast<double>(count), [&](int64_t begin, int64_t end, int) {
      for (int64_t at = 0; at < count; ++at)
        add_row(chunk.logits + at * pitch_ + begin, end - begin, results.dbias + begin);
    });
  }
  if (results.dweights && products.dweights) {
    // A `Product` reads each element of the residual before it writes the result's, so the two may be one.
    products.dweights->run(chunk.logits, chunk.x, results.dweights,
                           {.residual = chunk.is_first ? nullptr : results.dweights}, chunk.scratch);
  }
  if (results.dx && products.dx) {
    float* const dx = chunk.x;  // which is no longer needed
    multiply(*products.dx, chunk.logits, weights, dx, {}, chunk.scratch);
    for (int64_t at = 0; at < count; ++at) std::copy_n(dx + at * depth, depth, results.dx + chunk.rows[at] * depth);
  }
}

}  // namespace cotan::cpu
#endif
