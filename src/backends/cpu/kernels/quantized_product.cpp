// Rounds x, and shares its product with the codes among threads.
//
// A few rows are bound by memory: each panel streams past them once, and is multiplied where it lies. Many rows are
// bound by arithmetic: a chunk of a tile's weights is unpacked into L1, and all of a task's strips of x stream past it.
//
//                tile   tile   ...  <- a task's columns: its chunk of x stays in L2 for all of them
//     strip    +------+------+
//     strip    |      |      |      The task's sums lie in scratch memory, tile after tile, until the last chunk.
#include "backends/cpu/kernels/quantized_product.h"

#include <algorithm>

namespace cotan::cpu {
namespace {

// Up to here, unpacking the codes again for each row costs less than a tile that waits for them.
constexpr int64_t kStreamingRows = 4;
// A task's sums then take at most 128 KiB of L2, and unpacking about 2% of its time.
constexpr int64_t kTaskRows = 256, kTaskColumns = 128;
// Rows are cut finer than that only to give each thread a few tasks, and not below this many.
constexpr int64_t kTasksPerThread = 4, kFewestTaskRows = 32;
// Up to here, unpacking W twice was measured to cost less than fetching rows that another core has rounded.
constexpr int64_t kNarrowColumnsPerRow = 8;
// A task of a few rows rounds x for itself, which spares the threads a wait. So it should have this much to read.
constexpr int64_t kStreamBytes = 1 << 20;
// Roughly: to round a value of x, to fetch a packed byte, and to multiply a weight by a row.
constexpr double kCyclesPerValue = 1, kCyclesPerByte = 0.2, kCyclesPerProduct = 0.02;

/// A chunk of the tile that starts at a row of W.
Upcoming upcoming(const CodePanels& w, const uint8_t* packed, int64_t row, int64_t chunk) {
  const auto start_in = [&](int64_t panel) {
    return packed + std::min(panel, w.panel_count() - 1) * w.panel_bytes + w.chunks[chunk].start;
  };
  return {start_in(row / kPanelRows), start_in(row / kPanelRows + 1), w.chunks[chunk].bytes};
}

}  // namespace

struct QuantizedProduct::Operands {
  const float* x;
  const uint8_t* packed;
  float* y;
  const Epilogue& epilogue;
  char* scratch;
};

QuantizedProduct::QuantizedProduct(std::shared_ptr<const CodePanels> panels, int64_t rows, int activation_bits,
                                   int threads)
    : panels_(std::move(panels)),
      kernels_(rounded_kernels(active_isa(), *panels_, activation_bits)),
      rows_(rows),
      threads_(threads),
      strips_(rows) {
  if (activation_bits > 16 || (rows > kStreamingRows && !kernels_.multiply_tiles)) {
    exact_.emplace(panels_, rows, DecodedProduct::Pass::Forward, threads);
  } else if (rows > kStreamingRows) {
    plan_tiles();
  } else {
    plan_streams();
  }
}

void QuantizedProduct::plan_streams() {
  const int64_t bytes = panels_->byte_count();
  threads_ = useful_threads(threads_, kCyclesPerByte * static_cast<double>(bytes));
  const int64_t tasks_each = std::clamp<int64_t>(bytes / threads_ / kStreamBytes, 1, kTasksPerThread);
  column_blocks_ = std::min(panels_->panel_count(), threads_ * tasks_each);
  worker_bytes_ = rounded_bytes();
}

void QuantizedProduct::plan_tiles() {
  const QuantizedShape& w = panels_->shape;
  strip_rows_ = kernels_.tile_rows;
  strips_ = ceil_div(rows_, strip_rows_);
  threads_ =
      useful_threads(threads_, kCyclesPerProduct * static_cast<double>(rows_) * static_cast<double>(w.rows * w.depth));
  const int64_t tiles = ceil_div(w.rows, kernels_.tile_columns), tasks = threads_ > 1 ? kTasksPerThread * threads_ : 1;
  // Beside a narrow W, x is the more to fetch. Then each thread keeps to the rows that it has rounded.
  const bool is_narrow = w.rows <= kNarrowColumnsPerRow * rows_ && rows_ >= threads_ * 2 * kFewestTaskRows;
  const int64_t row_parts = is_narrow ? threads_ : 1;
  column_blocks_ = std::min(tiles, round_up(ceil_div(w.rows, kTaskColumns), tasks / row_parts));
  row_blocks_ = std::max(round_up(ceil_div(rows_, kTaskRows), row_parts),
                         std::min(ceil_div(tasks, column_blocks_), rows_ / kFewestTaskRows));
  shared_bytes_ = rounded_bytes();
  worker_bytes_ = sizeof(float) * ceil_div(strips_, row_blocks_) * strip_rows_ * ceil_div(tiles, column_blocks_) *
                  kernels_.tile_columns;
}

const char* QuantizedProduct::method() const {
  if (exact_) return "exact";
  return kernels_.code_bits == 8 ? "8-bit x" : "16-bit x";
}

int64_t QuantizedProduct::rounded_bytes() const {
  return round_up(std::ssize(panels_->chunks) * kChunkUnits * strips_ * strip_rows_ * kernels_.unit_bytes,
                  kCacheLineBytes);
}

size_t QuantizedProduct::scratch_bytes() const {
  return exact_ ? exact_->scratch_bytes() : shared_bytes_ + threads_ * worker_bytes_;
}

RoundedRows QuantizedProduct::strips_from(const void* units, int64_t first, int64_t count) const {
  const int64_t strip_units = kChunkUnits * strip_rows_;
  return {static_cast<const char*>(units) + first * strip_units * kernels_.unit_bytes, strips_ * strip_units, count};
}

void QuantizedProduct::run(const float* x, const uint8_t* packed, float* y, const Epilogue& epilogue,
                           void* scratch) const {
  if (exact_) return exact_->run(x, packed, y, epilogue, scratch);
  const Operands operands{x, packed, y, epilogue, static_cast<char*>(scratch)};
  if (rows_ <= kStreamingRows)
    return parallel_for(threads_, column_blocks_,
                        [&](int64_t task, int worker) { run_stream(operands, task, worker); });
  parallel_ranges(threads_, strips_, kCyclesPerValue * static_cast<double>(strip_rows_ * panels_->shape.depth),
                  [&](int64_t begin, int64_t end, int) { round_strips(x, begin, end, operands.scratch); });
  parallel_for(threads_, row_blocks_ * column_blocks_,
               [&](int64_t task, int worker) { run_tiles(operands, task, worker); });
}

char* QuantizedProduct::scratch_of(const Operands& operands, int worker) const {
  return operands.scratch + shared_bytes_ + worker * worker_bytes_;
}

/// Copies of the last row fill its strip.
void QuantizedProduct::round_strips(const float* x, int64_t begin, int64_t end, char* units) const {
  const int64_t strip_units = kChunkUnits * strip_rows_;
  for (int64_t row = begin * strip_rows_; row < end * strip_rows_; ++row) {
    const int64_t first_unit = row / strip_rows_ * strip_units + row % strip_rows_;
    kernels_.round(*panels_, kernels_.levels, x + std::min(row, rows_ - 1) * panels_->shape.depth,
                   units + first_unit * kernels_.unit_bytes, strip_rows_, strips_ * strip_units);
  }
}

void QuantizedProduct::run_stream(const Operands& operands, int64_t task, int worker) const {
  const CodePanels& w = *panels_;
  const int64_t begin = part_start(w.panel_count(), column_blocks_, task),
                end = part_start(w.panel_count(), column_blocks_, task + 1);
  const auto block_of = [&](int64_t first, int64_t last) {
    return ResultBlock{0, rows_, first * kPanelRows, std::min(w.shape.rows, last * kPanelRows) - first * kPanelRows};
  };
  for (int64_t byte = 0; byte < std::min(kStreamLead, w.panel_bytes); byte += kLineBytes)
    __builtin_prefetch(operands.packed + begin * w.panel_bytes + byte, 0, 2);
  char* const units = scratch_of(operands, worker);
  round_strips(operands.x, 0, rows_, units);
  for (int64_t panel = begin; panel < end; ++panel) {
    alignas(kCacheLineBytes) float sums[kStreamingRows * kPanelRows];
    kernels_.multiply_panel(w, kernels_.levels, operands.packed + panel * w.panel_bytes, strips_from(units, 0, rows_),
                            sums);
    kernels_.finish_panel(sums, 0, block_of(panel, panel + 1), operands.epilogue, operands.y, w.shape.rows);
  }
  if (operands.epilogue.on_block) operands.epilogue.on_block(block_of(begin, end), worker);
}

void QuantizedProduct::run_tiles(const Operands& operands, int64_t task, int worker) const {
  const CodePanels& w = *panels_;
  const int64_t width = kernels_.tile_columns, columns = w.shape.rows, tiles = ceil_div(columns, width);
  const int64_t row_block = task / column_blocks_, column_block = task % column_blocks_;
  const int64_t first_strip = part_start(strips_, row_blocks_, row_block);
  const RoundedRows x =
      strips_from(operands.scratch, first_strip, part_start(strips_, row_blocks_, row_block + 1) - first_strip);
  const int64_t begin = part_start(tiles, column_blocks_, column_block) * width;
  const int64_t end = std::min(columns, part_start(tiles, column_blocks_, column_block + 1) * width);
  const auto sums_of = [&](int64_t column) {
    return reinterpret_cast<float*>(scratch_of(operands, worker)) + (column - begin) * x.strips * strip_rows_;
  };
  std::fill(sums_of(begin), sums_of(round_up(end, width)), 0.F);

  StagedChunk staged;
  const int64_t chunks = std::ssize(w.chunks);
  for (int64_t chunk = 0; chunk < chunks; ++chunk) {
    for (int64_t column = begin; column < end; column += width) {
      kernels_.stage(w, kernels_.levels, operands.packed, column, chunk, staged);
      // After its last chunk, a thread most likely goes on to the columns that follow.
      const Upcoming next = chunk + 1 < chunks ? upcoming(w, operands.packed, column, chunk + 1)
                                               : upcoming(w, operands.packed, column + end - begin, 0);
      kernels_.multiply_tiles(w, staged, chunk, x, next, sums_of(column));
    }
  }

  const int64_t first_row = first_strip * strip_rows_, strips_rows = x.strips * strip_rows_;
  const ResultBlock block{first_row, std::min(strips_rows, rows_ - first_row), begin, end - begin};
  kernels_.finish_tiles(sums_of(begin), strips_rows * width, block, operands.epilogue, operands.y, columns);
  if (operands.epilogue.on_block) operands.epilogue.on_block(block, worker);
}

}  // namespace cotan::cpu
