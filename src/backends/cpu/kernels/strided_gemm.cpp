// Shares a batch of products among threads: whole matrices if there are many, and otherwise the cells of a grid.
#include "backends/cpu/kernels/strided_gemm.h"

#include <cmath>
#include <cstdlib>
#include <numeric>

#include "backends/cpu/kernels/product.h"

namespace cotan::cpu {
namespace {

// Cells start at multiples of a cache line of doubles, so that no two threads write to one.
constexpr int64_t kGrain = kCacheLineBytes / sizeof(double);
// With a few tasks each, threads that run at different speeds still finish together.
constexpr int64_t kTasksPerThread = 4;
// Each task copies B for itself, which is about 2% of the work of so many rows.
constexpr int64_t kFewestTaskRows = 192;
// A larger result has enough rows and columns for every thread, so its depth is never split.
constexpr int64_t kLargestPartial = 128 * 128;
// To write a partial sum, and for another core to fetch and add it.
constexpr double kCyclesPerPartial = 3;
// For each element of an operand that another core has just written.
constexpr double kCyclesFromOtherCore = 1;
// Of integers. It only decides whether threads pay, and how they share.
constexpr double kCyclesPerIntegerProduct = 0.15;

int64_t cell_size(int64_t size, int64_t parts) { return std::min(size, round_up(ceil_div(size, parts), kGrain)); }

}  // namespace

StridedGemm::StridedGemm(DType dtype, const StridedProduct& product, const std::vector<BatchAxis>& batch, int threads)
    : product_(product), workers_(threads) {
  if (dtype != DType::F64) wrapping_ = wrapping_product(active_isa(), size_of(dtype));
  take_batch(batch);
  share_among_threads();
  shorten_cells();
  if (!wrapping_) blocking_.emplace(largest_part(cell_));
}

/// Merges the axes that it can. Inner ones that share one B are just more rows.
void StridedGemm::take_batch(const std::vector<BatchAxis>& batch) {
  for (auto axis = batch.rbegin(); axis != batch.rend(); ++axis) {
    if (axis->size == 1) continue;
    const auto continues = [&](const BatchAxis& inner) {
      return axis->a_stride == inner.size * inner.a_stride && axis->b_stride == inner.size * inner.b_stride &&
             axis->c_stride == inner.size * inner.c_stride;
    };
    if (outer_.empty() && product_.rows == 1 && axis->b_stride == 0) {
      product_.rows = axis->size, product_.a.row = axis->a_stride, product_.c.row = axis->c_stride;
    } else if (outer_.empty() && continues({product_.rows, product_.a.row, 0, product_.c.row})) {
      product_.rows *= axis->size;
    } else if (!outer_.empty() && continues(outer_.back())) {
      outer_.back().size *= axis->size;
    } else {
      outer_.push_back(*axis);
    }
  }
  for (const BatchAxis& axis : outer_) matrices_ *= axis.size;
  if (outer_.empty()) return;
  const auto [size, a_stride, b_stride, c_stride] = outer_.front();
  product_.matrices = size, product_.a.matrix = a_stride, product_.b.matrix = b_stride, product_.c.matrix = c_stride;
  outer_.erase(outer_.begin());
}

/// Picks the grid of rows, columns and depth whose slowest cell finishes first.
void StridedGemm::share_among_threads() {
  const int64_t rows = product_.rows, columns = product_.columns, depth = product_.depth;
  cell_ = {rows, columns, depth};
  cell_cycles_ = cycles_of(cell_);
  workers_ = useful_threads(workers_, cell_cycles_ * matrices_);
  if (workers_ == 1 || matrices_ >= kTasksPerThread * workers_) return;

  // The matrices of a batch are cut only as far as it takes for all threads to get as many cells.
  const int64_t cells = workers_ / std::gcd<int64_t>(workers_, matrices_);
  const bool may_split = !wrapping_ && matrices_ == 1 && rows * columns <= kLargestPartial;
  // Threads most likely made the operands by their outermost axis. In a weight's gradient that is the depth.
  const bool lies_by_depth =
      std::abs(product_.a.column) > std::abs(product_.a.row) && std::abs(product_.b.row) >= std::abs(product_.b.column);
  double best = INFINITY;
  for (int64_t splits = 1; splits <= (may_split ? cells : 1); ++splits) {
    const double adding = splits > 1 ? kHandOffCycles + kCyclesPerPartial * rows * columns : 0;
    for (int64_t across = 1; across <= std::min(cells / splits, ceil_div(columns, kGrain)); ++across) {
      const Cell cell{cell_size(rows, cells / splits / across), cell_size(columns, across), cell_size(depth, splits)};
      const int64_t foreign = lies_by_depth ? cell.depth - depth / cells : 0;  // steps of the depth
      const double cycles = cycles_of(cell) + kCyclesFromOtherCore * foreign * (cell.rows + cell.columns);
      if (cycles + adding < best) best = cycles + adding, cell_ = cell, cell_cycles_ = cycles;
    }
  }
}

/// So that each thread has a few, and that each is still in L2 for the epilogue if B is cheap to copy again.
void StridedGemm::shorten_cells() {
  const int64_t cached = cache_sizes().l2_bytes / 4 / int64_t{sizeof(double)};
  const int64_t for_cache = cell_.depth * cell_.columns <= cached ? ceil_div(cell_.rows * cell_.columns, cached) : 1;
  const int64_t for_threads = workers_ > 1 && matrices_ < kTasksPerThread * workers_ ? kTasksPerThread : 1;
  const int64_t tasks = std::clamp<int64_t>(cell_.rows / kFewestTaskRows, 1, std::max(for_cache, for_threads));
  cell_.rows = cell_size(cell_.rows, tasks), cell_cycles_ /= static_cast<double>(tasks);
}

StridedProduct StridedGemm::largest_part(const Cell& cell) const {
  StridedProduct part = product_;
  part.rows = cell.rows, part.columns = cell.columns, part.depth = cell.depth;
  return part;
}

/// For one matrix.
double StridedGemm::cycles_of(const Cell& cell) const {
  if (!wrapping_) return F64Blocking(largest_part(cell)).cycles() / static_cast<double>(product_.matrices);
  const double rows = cell.rows, columns = cell.columns;
  return (kCyclesPerIntegerProduct * rows * columns + rows + columns) * cell.depth;
}

int64_t StridedGemm::partial_doubles() const { return round_up(product_.rows * product_.columns, kGrain); }

/// A partial result is dense, and in the order that C has.
MatrixPlaces StridedGemm::partial_places() const {
  if (product_.c.row == 1) return {.row = 1, .column = product_.rows};
  return {.row = product_.columns, .column = 1};
}

size_t StridedGemm::scratch_bytes() const {
  if (wrapping_) return 0;
  return (workers_ * blocking_->scratch_doubles() + (splits() - 1) * partial_doubles()) * sizeof(double);
}

size_t StridedGemm::most_scratch_bytes(int threads) {
  return (threads * F64Blocking::most_scratch_doubles() + (threads - 1) * kLargestPartial) * sizeof(double);
}

void StridedGemm::for_each_part(const Epilogue& epilogue, PartProduct multiply) const {
  const int64_t down = ceil_div(product_.rows, cell_.rows), across = ceil_div(product_.columns, cell_.columns);
  const int64_t cells = down * across * splits();
  parallel_ranges(workers_, matrices_ * cells, cell_cycles_, [&](int64_t begin, int64_t end, int worker) {
    while (begin < end) {
      const int64_t matrix = begin / cells, cell = begin % cells, split = cell / down / across;
      StridedProduct part = product_;
      if (split > 0) part.c = partial_places();
      part.keep_matrices(matrix % product_.matrices, cells == 1 ? end - begin : 1);
      part.keep_rows(cell % down * cell_.rows, cell_.rows);
      part.keep_columns(cell / down % across * cell_.columns, cell_.columns);
      part.keep_depth(split * cell_.depth, cell_.depth);
      int64_t rest = matrix / product_.matrices;
      for (const auto& [size, a_stride, b_stride, c_stride] : outer_) {
        const int64_t index = rest % size;
        part.a.first += index * a_stride, part.b.first += index * b_stride, part.c.first += index * c_stride;
        rest /= size;
      }
      begin += part.matrices;
      multiply(part, split, worker);
      if (!epilogue.on_block) continue;
      const auto [row, column] = std::div(part.c.first, product_.columns);
      epilogue.on_block({row, part.matrices * part.rows, column, part.columns}, worker);
    }
  });
}

void StridedGemm::add_partials(const double* partials, double* c) const {
  const int64_t count = splits() - 1, size = partial_doubles();
  const MatrixPlaces from = partial_places(), to = product_.c;
  const auto cycles = static_cast<double>(count * product_.columns);
  parallel_ranges(workers_, product_.rows, cycles, [&](int64_t begin, int64_t end, int) {
    for (int64_t index = 0; index < count; ++index)
      for (int64_t i = begin; i < end; ++i)
        for (int64_t j = 0; j < product_.columns; ++j) c[to.at(0, i, j)] += partials[index * size + from.at(0, i, j)];
  });
}

void StridedGemm::run(const void* a, const void* b, void* c, const Epilogue& epilogue, void* scratch) const {
  if (wrapping_)
    return for_each_part(epilogue, [&](const StridedProduct& part, int64_t, int) { wrapping_(part, a, b, c); });
  run({static_cast<const double*>(a), static_cast<const double*>(b), static_cast<double*>(c)}, epilogue, scratch);
}

void StridedGemm::run(const F64Operands& operands, const Epilogue& epilogue, void* scratch) const {
  double* const copies = static_cast<double*>(scratch);
  double* const partials = copies + workers_ * blocking_->scratch_doubles();
  // The first cell along the depth goes to C, and each other one to a partial result.
  const auto multiply = [&](const StridedProduct& part, int64_t split, int worker) {
    F64Operands arrays = operands;
    if (split > 0) arrays.c = partials + (split - 1) * partial_doubles(), arrays.adds = false;
    blocking_->run(part, arrays, copies + worker * blocking_->scratch_doubles());
  };
  if (splits() == 1) return for_each_part(epilogue, multiply);
  for_each_part({}, multiply);
  add_partials(partials, operands.c);
  visit_all_rows(epilogue, product_.rows, product_.columns, workers_);
}

}  // namespace cotan::cpu
