// Rounds x once, and shares its products with the codes among threads. The columns of all the results are put end to
// end and cut into pieces, so that several small matrices are shared as evenly as a large one.
//
// A few rows are bound by memory, and a piece is a panel, which is multiplied where it lies as its stream goes past.
//
// Many rows are bound by arithmetic, and a piece is a tile's width. A chunk of its weights is unpacked into L1, and all
// of a task's strips of x stream past it:
//
//                tile   tile   ...  <- a task's columns: its chunk of x stays in L2 for all of them
//     strip    +------+------+
//     strip    |      |      |      The task's sums lie in scratch memory, tile after tile, until the last chunk.
//
// With a gate, a piece has two ways: the same rows of either matrix.
#include "backends/cpu/kernels/rounded_product.h"

#include <algorithm>

namespace cotan::cpu {
namespace {

// No more rows than this are multiplied by codes where they lie.
constexpr int64_t kMostStreamingRows = 4;
// A task's sums then take at most 128 KiB of L2, and unpacking about 2% of its time.
constexpr int64_t kTaskRows = 256, kTaskColumns = 128;
// A lone strip waits for memory, and reads it an eighth quicker along two tiles than by turns along many.
constexpr int64_t kLoneStripTiles = 2;
// Rows are cut finer than that only to give each thread a few tasks, and not below this many.
constexpr int64_t kTasksPerThread = 4, kFewestTaskRows = 32;
// Up to here, unpacking W twice was measured to cost less than fetching rows that another core has rounded.
constexpr int64_t kNarrowColumnsPerRow = 8;
// Roughly: to round a value of x, and to multiply a weight by a row.
constexpr double kCyclesPerValue = 1, kCyclesPerProduct = 0.02;

constexpr Epilogue kNoEpilogue;

const uint8_t* bytes_of(const void* packed) { return static_cast<const uint8_t*>(packed); }

/// Unpacking narrow codes again for each row costs less than a tile does, until the rows fill over half of its strip.
bool are_few(int64_t rows, const CodePanels& panels, const RoundedKernels& kernels) {
  return rows <= kMostStreamingRows && (panels.bits == 8 || 2 * rows <= kernels.tile_rows);
}

}  // namespace

bool RoundedProduct::suits(const CodePanels& panels, int64_t rows, int activation_bits) {
  if (activation_bits > 16) return false;
  const RoundedKernels kernels = rounded_kernels(active_isa(), panels, activation_bits);
  return are_few(rows, panels, kernels) || kernels.multiply_tiles != nullptr;
}

RoundedProduct::RoundedProduct(const Siblings& siblings, int64_t rows, int activation_bits, int threads)
    : kernels_(rounded_kernels(active_isa(), *siblings.matrices[0], activation_bits)),
      gate_(siblings.gate ? gate_kernel(active_isa(), *siblings.gate) : nullptr),
      ways_(siblings.gate ? 2 : 1),
      threads_(threads),
      rows_(rows),
      strips_(rows) {
  std::ranges::copy(siblings.matrices, matrices_.begin());
  for (size_t result = 0; result < siblings.matrices.size() / ways_; ++result)
    columns_[result] = matrices_[result]->shape.rows;
  are_few(rows, coding(), kernels_) ? plan_streams() : plan_tiles();
  const int64_t units = std::ssize(coding().chunks) * kChunkUnits * strips_ * strip_rows_;
  rounded_bytes_ = round_up(units * kernels_.unit_bytes, kCacheLineBytes);
}

void RoundedProduct::cut_into_pieces(int64_t width) {
  piece_width_ = width;
  for (int result = 0; result < kMostSiblings; ++result)
    first_pieces_[result + 1] = first_pieces_[result] + ceil_div(columns_[result], width);
}

void RoundedProduct::plan_streams() {
  cut_into_pieces(kPanelRows);
  streams_.emplace(piece_count(), ways_, coding().panel_bytes, threads_);
}

void RoundedProduct::plan_tiles() {
  cut_into_pieces(kernels_.tile_columns);
  strip_rows_ = kernels_.tile_rows;
  strips_ = ceil_div(rows_, strip_rows_);
  const int64_t columns = piece_count() * ways_ * piece_width_;
  const double products = static_cast<double>(rows_) * static_cast<double>(columns * coding().shape.depth);
  threads_ = useful_threads(threads_, kCyclesPerProduct * products);
  const int64_t tasks = threads_ > 1 ? kTasksPerThread * threads_ : 1;
  // Beside a narrow W, x is the more to fetch. Then each thread keeps to the rows that it has rounded.
  const bool is_narrow = columns <= kNarrowColumnsPerRow * rows_ && rows_ >= threads_ * 2 * kFewestTaskRows;
  const int64_t row_parts = is_narrow ? threads_ : 1;
  const int64_t widest = strips_ == 1 ? kLoneStripTiles * piece_width_ : kTaskColumns;
  column_blocks_ = std::min(piece_count(), round_up(ceil_div(columns, widest), tasks / row_parts));
  row_blocks_ = std::max(round_up(ceil_div(rows_, kTaskRows), row_parts),
                         std::min(ceil_div(tasks, column_blocks_), rows_ / kFewestTaskRows));
  const int64_t task_columns = ceil_div(piece_count(), column_blocks_) * ways_ * piece_width_;
  worker_bytes_ = sizeof(float) * ceil_div(strips_, row_blocks_) * strip_rows_ * task_columns;
}

RoundedProduct::Place RoundedProduct::place_of(int64_t piece) const {
  int result = 0;
  while (piece >= first_pieces_[result + 1]) ++result;
  return {result, (piece - first_pieces_[result]) * piece_width_};
}

/// What a result has of a run of pieces, in all rows. It may have no columns.
ResultBlock RoundedProduct::columns_of(int result, int64_t first_piece, int64_t end_piece) const {
  const auto column_at = [&](int64_t piece) {
    return std::clamp<int64_t>((piece - first_pieces_[result]) * piece_width_, 0, columns_[result]);
  };
  return {0, rows_, column_at(first_piece), column_at(end_piece) - column_at(first_piece)};
}

RoundedRows RoundedProduct::strips_from(const Operands& operands, int64_t first, int64_t count) const {
  const int64_t strip_units = kChunkUnits * strip_rows_;
  return {bytes_of(operands.scratch) + first * strip_units * kernels_.unit_bytes, strips_ * strip_units, count};
}

/// Copies of the last row fill its strip.
void RoundedProduct::round_strips(const Operands& operands, int64_t begin, int64_t end) const {
  const int64_t strip_units = kChunkUnits * strip_rows_;
  for (int64_t row = begin * strip_rows_; row < end * strip_rows_; ++row) {
    const int64_t first_unit = row / strip_rows_ * strip_units + row % strip_rows_;
    kernels_.round(coding(), kernels_.levels, operands.x + std::min(row, rows_ - 1) * coding().shape.depth,
                   static_cast<char*>(operands.scratch) + first_unit * kernels_.unit_bytes, strip_rows_,
                   strips_ * strip_units);
  }
}

void RoundedProduct::run(const Operands& operands) const {
  parallel_ranges(threads_, strips_, kCyclesPerValue * static_cast<double>(strip_rows_ * coding().shape.depth),
                  [&](int64_t begin, int64_t end, int) { round_strips(operands, begin, end); });
  streams_ ? run_streams(operands) : run_tiles(operands);
}

// A few rows

void RoundedProduct::run_streams(const Operands& operands) const {
  const auto on_finished = [&](int64_t first_piece, int64_t end_piece, int worker) {
    const ResultBlock block = columns_of(0, first_piece, end_piece);
    if (block.columns > 0) operands.epilogue.on_block(block, worker);
  };
  streams_->run([&](std::span<const int64_t> pieces) { multiply_side_by_side(operands, pieces); },
                operands.epilogue.on_block ? on_finished : Streams::OnFinished());
}

void RoundedProduct::multiply_side_by_side(const Operands& operands, std::span<const int64_t> pieces) const {
  const uint8_t* panels[kStreams];
  size_t count = 0;
  for (const int64_t piece : pieces) {
    const auto [result, column] = place_of(piece);
    for (int way = 0; way < ways_; ++way)
      panels[count++] = bytes_of(operands.packed[result + way]) + column / kPanelRows * coding().panel_bytes;
  }
  alignas(kCacheLineBytes) float all_sums[kStreams * kMostStreamingRows * kPanelRows];
  kernels_.multiply_panels(coding(), kernels_.levels, {panels, count}, strips_from(operands, 0, rows_), all_sums);

  const int64_t size = rows_ * kPanelRows;
  float* sums = all_sums;
  for (const int64_t piece : pieces) {
    const int result = place_of(piece).result;
    if (gate_) gate_(sums, sums + size, size);
    kernels_.finish_panel(sums, 0, columns_of(result, piece, piece + 1), result == 0 ? operands.epilogue : kNoEpilogue,
                          static_cast<float*>(operands.results[result]), columns_[result]);
    sums += ways_ * size;
  }
}

// Many rows

void RoundedProduct::run_tiles(const Operands& operands) const {
  parallel_for(threads_, row_blocks_ * column_blocks_,
               [&](int64_t task, int worker) { run_tile_task(operands, task, worker); });
}

/// A chunk of a tile's weights.
Upcoming RoundedProduct::upcoming(const Operands& operands, int64_t piece, int way, int64_t chunk) const {
  const Place place = place_of(std::min(piece, piece_count() - 1));
  const CodePanels& w = *matrices_[place.result + way];
  const auto start_in = [&](int64_t panel) {
    return bytes_of(operands.packed[place.result + way]) + std::min(panel, w.panel_count() - 1) * w.panel_bytes +
           w.chunks[chunk].start;
  };
  return {start_in(place.column / kPanelRows), start_in(place.column / kPanelRows + 1), w.chunks[chunk].bytes};
}

void RoundedProduct::run_tile_task(const Operands& operands, int64_t task, int worker) const {
  const int64_t row_block = task / column_blocks_, column_block = task % column_blocks_;
  const int64_t first_strip = part_start(strips_, row_blocks_, row_block);
  const RoundedRows x =
      strips_from(operands, first_strip, part_start(strips_, row_blocks_, row_block + 1) - first_strip);
  const int64_t begin = part_start(piece_count(), column_blocks_, column_block);
  const int64_t end = part_start(piece_count(), column_blocks_, column_block + 1);
  const int64_t first_row = first_strip * strip_rows_, rows = x.strips * strip_rows_, size = rows * piece_width_;
  auto* const sums =
      reinterpret_cast<float*>(static_cast<char*>(operands.scratch) + rounded_bytes_ + worker * worker_bytes_);
  const auto sums_of = [&](int64_t piece, int way = 0) { return sums + ((piece - begin) * ways_ + way) * size; };
  std::fill(sums, sums_of(end), 0.F);

  StagedChunk staged;
  const int64_t chunks = std::ssize(coding().chunks);
  for (int64_t chunk = 0; chunk < chunks; ++chunk) {
    const bool is_last = chunk + 1 == chunks;
    for (int64_t piece = begin; piece < end; ++piece) {
      const auto [result, column] = place_of(piece);
      for (int way = 0; way < ways_; ++way) {
        const CodePanels& w = *matrices_[result + way];
        kernels_.stage(w, kernels_.levels, bytes_of(operands.packed[result + way]), column, chunk, staged);
        // After its last chunk, a thread most likely goes on to the columns that follow.
        const Upcoming next =
            is_last ? upcoming(operands, piece + end - begin, way, 0) : upcoming(operands, piece, way, chunk + 1);
        kernels_.multiply_tiles(w, staged, chunk, x, next, sums_of(piece, way));
      }
      if (is_last && gate_) gate_(sums_of(piece), sums_of(piece, 1), size);
    }
  }

  for (int result = place_of(begin).result; result <= place_of(end - 1).result; ++result) {
    ResultBlock block = columns_of(result, begin, end);
    block.first_row = first_row, block.rows = std::min(rows, rows_ - first_row);
    const Epilogue& epilogue = result == 0 ? operands.epilogue : kNoEpilogue;
    kernels_.finish_tiles(sums_of(std::max(begin, first_pieces_[result])), ways_ * size, block, epilogue,
                          static_cast<float*>(operands.results[result]), columns_[result]);
    if (epilogue.on_block) epilogue.on_block(block, worker);
  }
}

}  // namespace cotan::cpu
