// Cuts an integer product into tasks, and runs each as a series of block products.
//
// With zero points u for A and v for B, the sum of (a - u)(b - v) is that of (a - u) b, less v times a sum over the row
// of A. A dot product sums a b, and u times a sum over the column of B is taken from that too.
#include "backends/cpu/kernels/integer_product.h"

#include <algorithm>
#include <new>
#include <utility>

#include "backends/cpu/kernels/integer_runs.h"
#include "backends/cpu/kernels/integer_trimmed.h"

namespace cotan::cpu {
namespace {

constexpr int64_t kSlabPanels = kSlabColumns / kIntegerPanelColumns;
// With this many rows, weights come from memory faster than they are used, so a thread may as well read them all.
constexpr int64_t kAmpleRows = 96;
// The sums of a block then take 48 KiB.
constexpr int64_t kMostBlockRows = 192;
// With fewer slabs for each thread, their shares would be too unequal.
constexpr int64_t kSlabsPerThread = 4;
// A thread that helps with a smaller block spends longer on making its rows ready again than it saves.
constexpr int64_t kLeastSharedProducts = 8 << 20;
// Measuring the energy of A takes about what it saves on one panel.
constexpr int64_t kLeastColumnsForEnergy = 2 * kIntegerPanelColumns + 1;
// A zero point needs the sums of B's lanes, which cost as much as they save on one row.
constexpr int64_t kLeastRowsForLaneSums = 2;
// Narrow runs are a tenth quicker than trimmed rows. Choosing for each costs more, unless many in a row go that way.
constexpr int64_t kLeastDepthForRuns = 384;
constexpr double kLeastNarrowShare = 0.8;
// For estimating the work: a core's multiply-adds in a cycle, and the rows that take as long as fetching B does.
constexpr double kProductsPerCycle = 64, kRowsPerFetch = 4;

Measures choose_measures(Isa isa, int64_t rows, int64_t columns, int32_t zero_point) {
  if (has_dot_product(isa) || (zero_point != 0 && rows < kLeastRowsForLaneSums)) return Measures::None;
  return columns < kLeastColumnsForEnergy ? Measures::Peak : Measures::PeakAndEnergy;
}

RowsAhead rows_ahead(const void* array, int64_t element_bytes, int64_t at, int64_t row_stride, int64_t columns) {
  if (array == nullptr) return {};
  return {reinterpret_cast<uintptr_t>(array) + at * element_bytes, row_stride * element_bytes, columns * element_bytes};
}

}  // namespace

int64_t count_row_blocks(int64_t rows, int64_t most_rows, int64_t slabs, int threads) {
  const int64_t blocks = ceil_div(rows, most_rows);
  const bool shares_rows = blocks > 1 || rows >= threads * kAmpleRows || slabs < threads * kSlabsPerThread;
  return shares_rows ? round_up(blocks, threads) : blocks;
}

struct IntegerProduct::Run {
  const IntegerOperands& operands;
  IntegerFinish finish;
  int32_t zero_point;  // of A, once flipped
  bool weights_are_centred;
  Measures measures;
  std::byte* scratch;

  bool needs_lane_sums() const { return measures != Measures::None && zero_point != 0; }
};

/// The start of a worker's scratch.
struct IntegerProduct::Worker {
  int64_t block;  // whose rows are ready, numbered through all matrices
  int64_t matrix, first_row;
  ByteRows rows;
  TrimmedRows trimmed;
  int32_t band_starts[kMostBlockRows / kBandRows + 1];
  SlabTerms terms;
  LaneSums lane_sums;

  bool is_trimmed() const { return trimmed.lane_quads != 0; }

  template <class T>
  T* part(int64_t start) {
    return reinterpret_cast<T*>(reinterpret_cast<std::byte*>(this) + start);
  }
};

IntegerProduct::IntegerProduct(const IntegerProductShape& shape, int threads)
    : shape_(shape),
      isa_(active_isa()),
      rows_(shape.images * output_pixels(shape.window)),
      depth_(kernel_taps(shape.window) * shape.channels),
      slabs_(ceil_div(shape.columns, kSlabColumns)),
      panel_(depth_),
      flips_a_(shape.a_is_signed != multiplies_signed_rows(isa_)),
      reads_in_place_(!flips_a_ && keeps_pixels(shape.window)) {
  if (shape.matrices * rows_ * slabs_ == 0) return;
  choose_blocks(threads);
  lay_out_scratch();
}

void IntegerProduct::choose_blocks(int threads) {
  const auto weights = static_cast<double>(shape_.matrices * shape_.columns * (depth_ + kRunDepth));
  workers_ = useful_threads(threads, weights * (static_cast<double>(rows_) + kRowsPerFetch) / kProductsPerCycle);

  const CacheSizes caches = cache_sizes();
  const int64_t fitting_rows = std::clamp(caches.l2_bytes / 2 / (depth_ + 1), kBandRows, kMostBlockRows);
  const int sharers = shape_.matrices >= workers_ ? 1 : workers_;
  const int64_t strips = ceil_div(rows_, kStripRows);
  row_blocks_ = std::min(strips, count_row_blocks(rows_, fitting_rows, slabs_, sharers));
  block_rows_ = ceil_div(strips, row_blocks_) * kStripRows;

  // Only a dot product reads B faster than L2 gives it.
  const int64_t fitting_runs = std::clamp<int64_t>(caches.l1_bytes * 2 / 3 / (kSlabPanels * kRunBytes), 1, kMostRuns);
  const int64_t chunks = ceil_div(panel_.runs, has_dot_product(isa_) ? fitting_runs : kMostRuns);
  chunk_depth_ = ceil_div(panel_.runs, chunks) * kRunDepth;
}

void IntegerProduct::lay_out_scratch() {
  patch_stride_ = panel_.runs * kRunDepth + kPatchSlack;
  const bool never_gathers = reads_in_place_ && depth_ == panel_.runs * kRunDepth;
  const int64_t runs = has_dot_product(isa_) ? 0 : block_rows_ / kStripRows * panel_.runs;
  const int64_t trimmed_rows = has_dot_product(isa_) ? 0 : block_rows_;  // which take the place of the runs
  int64_t end = sizeof(Worker);
  const auto take = [&](int64_t count, int64_t size) {
    return std::exchange(end, end + round_up(count * size, kCacheLineBytes));
  };
  scratch_ = {.sums = take(block_rows_ * kSlabColumns, sizeof(int32_t)),
              .row_sums = take(block_rows_, sizeof(int32_t)),
              .runs = take(std::max<int64_t>(runs * sizeof(StripRun), trimmed_rows * patch_stride_), 1),
              .bounds = take(runs + kMostRuns, sizeof(RunBounds)),
              .row_offsets = take(trimmed_rows, sizeof(int32_t)),
              .excesses = take(most_excesses(trimmed_rows, depth_), sizeof(uint32_t)),
              .outliers = take(most_outliers(trimmed_rows, depth_), sizeof(Outlier)),
              .patches = take(never_gathers ? 0 : block_rows_, patch_stride_),
              .bytes = end};
}

void IntegerProduct::run(const IntegerOperands& operands, void* result, const IntegerEpilogue& epilogue,
                         void* scratch) const {
  if (row_blocks_ == 0) return;
  const int64_t row_stride = shape_.columns * (shape_.is_grouped ? shape_.matrices : 1);
  const int32_t zero_point = operands.a_zero_point + sign_flip(flips_a_) * (shape_.a_is_signed ? 1 : -1);
  const Run run{.operands = operands,
                .finish = {epilogue, result, row_stride, isa_},
                .zero_point = zero_point,
                .weights_are_centred = are_centred(operands, shape_.b_is_signed, row_stride),
                .measures = choose_measures(isa_, rows_, shape_.columns, zero_point),
                .scratch = static_cast<std::byte*>(scratch)};
  for (int worker = 0; worker < workers_; ++worker) (new (&worker_of(run, worker)) Worker)->block = -1;
  const int64_t blocks = shape_.matrices * row_blocks_;
  const bool takes_whole_blocks = blocks >= workers_ && block_rows_ * depth_ * shape_.columns < kLeastSharedProducts;
  const int64_t each = takes_whole_blocks ? slabs_ : 1;
  parallel_for(workers_, blocks * slabs_ / each, [&](int64_t first, int worker) {
    for (int64_t task = first * each; task < (first + 1) * each; ++task) run_task(run, task, worker);
  });
}

IntegerProduct::Worker& IntegerProduct::worker_of(const Run& run, int index) const {
  return *reinterpret_cast<Worker*>(run.scratch + index * round_up(scratch_.bytes, kScratchPitch));
}

const uint8_t* IntegerProduct::matrix_of(const Run& run, const Worker& worker) const {
  return static_cast<const uint8_t*>(run.operands.packed_weights) +
         worker.matrix * ceil_div(shape_.columns, kIntegerPanelColumns) * panel_.bytes;
}

const RunBounds* IntegerProduct::bounds_of(const Run& run, const uint8_t* panel) const {
  const bool is_one_sided = run.operands.a_zero_point == (shape_.a_is_signed ? INT8_MIN : 0);
  return reinterpret_cast<const RunBounds*>(panel) + (is_one_sided ? panel_.runs : 0);
}

/// Rows stay where they are if the product can read them there, to the end of their last run.
ByteRows IntegerProduct::read_rows(const Run& run, int64_t matrix, Interval rows, uint8_t* patches) const {
  const int64_t stride = shape_.a_pixel_stride, first = matrix * shape_.a_matrix_stride;
  const int64_t pixels = shape_.images * input_pixels(shape_.window), count = rows.end - rows.begin;
  const int64_t size =
      pixels == 0 ? 0 : (shape_.matrices - 1) * shape_.a_matrix_stride + (pixels - 1) * stride + shape_.channels;
  const auto* a = static_cast<const uint8_t*>(run.operands.a);
  if (reads_in_place_ && first + (rows.end - 1) * stride + panel_.runs * kRunDepth <= size)
    return {a + first + rows.begin * stride, count, depth_, stride, run.zero_point};
  const PatchSource source{.data = a + std::min(first, size),
                           .end = a + size,
                           .window = shape_.window,
                           .channels = shape_.channels,
                           .pixel_stride = stride,
                           .flip = sign_flip(flips_a_),
                           .padding = static_cast<uint8_t>(run.zero_point)};
  gather_patches(isa_, source, rows, patches, patch_stride_);
  return {patches, count, depth_, patch_stride_, run.zero_point};
}

/// Judges by one strip and the first panel.
bool IntegerProduct::suits_runs(const Run& run, Worker& worker) const {
  if (depth_ < kLeastDepthForRuns || run.measures != Measures::PeakAndEnergy) return false;
  ByteRows strip = worker.rows;
  strip.count = std::min(kStripRows, strip.count);
  strip.data += (worker.rows.count - strip.count) / 2 * strip.stride;
  auto* const sizes = worker.part<RunBounds>(scratch_.bounds);
  cut_into_runs(isa_, strip, run.measures, worker.part<StripRun>(scratch_.runs), sizes);
  const RunBounds* const allowed = bounds_of(run, matrix_of(run, worker));
  int64_t narrow = 0;
  for (int64_t at = 0; at < panel_.runs; ++at)
    narrow += sizes[at].energy <= allowed[at].energy && sizes[at].peak <= allowed[at].peak;
  return static_cast<double>(narrow) >= kLeastNarrowShare * static_cast<double>(panel_.runs);
}

void IntegerProduct::prepare_rows(const Run& run, int64_t block, Worker& worker) const {
  const Interval strips = part_of({0, ceil_div(rows_, kStripRows)}, row_blocks_, block % row_blocks_);
  const Interval rows{strips.begin * kStripRows, std::min(rows_, strips.end * kStripRows)};
  worker.block = block, worker.matrix = block / row_blocks_, worker.first_row = rows.begin;
  worker.rows = read_rows(run, worker.matrix, rows, worker.part<uint8_t>(scratch_.patches));
  if (!run.weights_are_centred) sum_rows(isa_, worker.rows, worker.part<int32_t>(scratch_.row_sums));
  worker.trimmed = {.data = worker.part<uint8_t>(scratch_.runs),
                    .stride = patch_stride_,
                    .row_offsets = worker.part<int32_t>(scratch_.row_offsets),
                    .excesses = worker.part<uint32_t>(scratch_.excesses),
                    .outliers = worker.part<Outlier>(scratch_.outliers),
                    .band_starts = worker.band_starts};
  if (!has_dot_product(isa_) && !suits_runs(run, worker)) trim_rows(isa_, worker.rows, shape_.columns, worker.trimmed);
  worker.rows.depth = panel_.depth;
  if (worker.is_trimmed())
    worker.rows.data = worker.trimmed.data, worker.rows.stride = worker.trimmed.stride;
  else if (!has_dot_product(isa_))
    cut_into_runs(isa_, worker.rows, run.measures, worker.part<StripRun>(scratch_.runs),
                  worker.part<RunBounds>(scratch_.bounds));
}

/// Works out what the sums start from: a row of offsets or, if the weights have zero points, a whole block.
void IntegerProduct::start_sums(const Run& run, Worker& worker, const uint8_t* slab, const ResultBlock& block) const {
  int32_t* const offsets = worker.terms.offsets;
  run.finish.load_terms(block.first_column, block.columns, worker.terms);
  if (has_dot_product(isa_) && run.zero_point != 0) {
    for (int64_t at = 0; at < block.columns; at += kIntegerPanelColumns, slab += panel_.bytes)
      subtract_products(isa_, offsets + at, &run.zero_point, 1, reinterpret_cast<const int32_t*>(slab + panel_.sums),
                        kIntegerPanelColumns, offsets + at);
  }
  if (run.weights_are_centred) return;
  int32_t zero_points[kSlabColumns];
  load_signed_zero_points(run.operands, shape_.b_is_signed, block.first_column, block.columns, zero_points);
  subtract_products(isa_, offsets, worker.part<int32_t>(scratch_.row_sums), block.rows, zero_points, block.columns,
                    worker.part<int32_t>(scratch_.sums));
}

void IntegerProduct::run_task(const Run& run, int64_t task, int worker_index) const {
  Worker& worker = worker_of(run, worker_index);
  if (worker.block != task / slabs_) prepare_rows(run, task / slabs_, worker);

  const int64_t column = task % slabs_ * kSlabColumns;
  const ResultBlock block{.first_row = worker.first_row + (shape_.is_grouped ? 0 : worker.matrix * rows_),
                          .rows = worker.rows.count,
                          .first_column = column + (shape_.is_grouped ? worker.matrix * shape_.columns : 0),
                          .columns = std::min(kSlabColumns, shape_.columns - column)};
  const uint8_t* matrix = matrix_of(run, worker);
  const uint8_t* slab = matrix + column / kIntegerPanelColumns * panel_.bytes;
  const uint8_t* next_slab = column + kSlabColumns < shape_.columns ? slab + kSlabPanels * panel_.bytes : matrix;
  start_sums(run, worker, slab, block);
  multiply_slab(run, worker, slab, next_slab, block.first_row * run.finish.row_stride + block.first_column);
  if (run.finish.epilogue.on_block) run.finish.epilogue.on_block(block, worker_index);
}

/// `at` is the element of the result that the task starts at.
void IntegerProduct::multiply_slab(const Run& run, Worker& worker, const uint8_t* slab, const uint8_t* next_slab,
                                   int64_t at) const {
  const IntegerEpilogue& epilogue = run.finish.epilogue;
  const int64_t rows = worker.rows.count, row_stride = run.finish.row_stride, columns = worker.terms.columns;
  const int64_t residual_bytes = epilogue.residual_coding ? 1 : 4;
  const int64_t strip_rows = worker.is_trimmed() ? kTrimmedStripRows : kStripRows;
  IntegerBlock block{
      .a = worker.rows, .columns = columns, .panel_bytes = panel_.bytes, .strips = ceil_div(rows, strip_rows)};
  for (int64_t first = 0; first < panel_.depth; first += chunk_depth_) {
    const bool is_last = first + chunk_depth_ >= panel_.depth, has_sums = first > 0 || !run.weights_are_centred;
    block.a.depth = std::min(chunk_depth_, panel_.depth - first);
    block.b = slab + panel_.lines + first * kIntegerPanelColumns;
    block.next_b = is_last ? next_slab : block.b + chunk_depth_ * kIntegerPanelColumns;
    if (run.needs_lane_sums() && !worker.is_trimmed()) sum_lanes(isa_, block, worker.lane_sums);
    for (int64_t row = 0; row < rows; row += kBandRows) {
      block.a.data = worker.rows.data + row * block.a.stride + first;
      block.a.count = std::min(kBandRows, rows - row);
      block.first_strip = row / strip_rows;
      // Sums that need not be kept all use the first band's place, which stays in L1.
      block.sums = worker.part<int32_t>(scratch_.sums) + (has_sums || !is_last ? row * kSlabColumns : 0);
      block.addend = has_sums ? block.sums : worker.terms.offsets;
      block.addend_stride = has_sums ? kSlabColumns : 0;
      const int64_t band_at = at + row * row_stride;
      if (is_last) {
        run.finish.prefetch(columns, block.a.count, band_at);
        block.residual = rows_ahead(epilogue.residual, residual_bytes, band_at, row_stride, columns);
      }
      multiply_band(run, worker, block, slab, row, first);
      if (is_last) run.finish.apply(worker.terms, block.sums, block.a.count, band_at);
    }
  }
}

void IntegerProduct::multiply_band(const Run& run, Worker& worker, const IntegerBlock& block, const uint8_t* slab,
                                   int64_t first_row, int64_t first_depth) const {
  if (has_dot_product(isa_)) return multiply_by_dots(isa_, block);
  if (worker.is_trimmed())
    return multiply_trimmed(isa_, block,
                            {worker.trimmed, first_row, first_depth, first_depth + chunk_depth_ >= panel_.depth});
  const int64_t first_run = first_depth / kRunDepth, first = block.first_strip * panel_.runs + first_run;
  multiply_by_runs(isa_, block,
                   {.a = worker.part<StripRun>(scratch_.runs) + first,
                    .a_bounds = worker.part<RunBounds>(scratch_.bounds) + first,
                    .strip_stride = panel_.runs,
                    .b_bounds = bounds_of(run, slab) + first_run,
                    .lane_sums = run.needs_lane_sums() ? &worker.lane_sums : nullptr});
}

}  // namespace cotan::cpu
