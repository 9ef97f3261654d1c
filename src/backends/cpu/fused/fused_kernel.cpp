// Chooses a kernel's tiles, and shares them between threads.
#include "backends/cpu/fused/fused_kernel.h"

#include <numeric>

#include "backends/cpu/fused/tile_runner.h"
#include "backends/cpu/thread_pool.h"
#include "ir/elements.h"

namespace cotan::cpu {
namespace {

// From this length on a row is a tile by itself: binding the slots again costs less than copying a bias for each row.
constexpr int64_t kLongRow = 256;
// A transposed stream is read a few whole cache lines at a time on both of its axes.
constexpr int64_t kTransposedColumns = 64;
// Column sums start afresh after this many tiles, which bounds their rounding error.
constexpr int64_t kTilesPerTotal = 512;
// Rough costs for each element, which only decide whether threads pay.
constexpr double kCyclesPerStream = 0.2, kCyclesPerInstruction = 0.15;

bool is_transposed(const Stream& stream) {
  return stream.rows.from(0).stride == 1 && std::abs(stream.columns.from(0).stride) > 1;
}

}  // namespace

FusedKernel::FusedKernel(const Kernel& kernel, std::span<const Buffer> buffers, int threads)
    : machine_(&strip_machine(active_isa())),
      program_(make_tile_program(kernel, buffers, active_isa())),
      adam_(AdamLoop::from(kernel)),
      threads_(threads),
      batches_(kernel.batch_count()),
      rows_per_batch_(kernel.rows_per_batch()),
      columns_(kernel.column_count()) {
  needs_whole_rows_ = std::ranges::any_of(kernel.instructions, &Instruction::per_row);
  // A worker's buffers hold whole rows then, however long.
  if (needs_whole_rows_) threads_ = static_cast<int>(std::min<int64_t>(threads, kernel.row_count()));
  has_transposed_stream_ =
      std::ranges::any_of(program_.loads, is_transposed) || std::ranges::any_of(program_.stores, is_transposed);
  cycles_per_element_ =
      kCyclesPerStream * static_cast<double>(kernel.accesses.size()) + kCyclesPerInstruction * program_.cost;
  tile_ = tile_shape(columns_);
  lay_out_scratch();
  if (!program_.column_stores.empty()) split_column_reductions();
  if (kernel.domain.element_count() >= kTileElements) specialize_for_flag(kernel, buffers);
}

size_t FusedKernel::scratch_bytes() const {
  return std::max(threads_ * worker_bytes_ + totals_bytes_, if_flag_ ? if_flag_->scratch_bytes() : 0);
}

/// An optimizer that may skip a step selects each new value by one flag, which is nearly always true.
void FusedKernel::specialize_for_flag(const Kernel& kernel, std::span<const Buffer> buffers) {
  const auto is_flag = [&](const Instruction& load) {
    return load.opcode == Opcode::Load && load.dtype == DType::Bool &&
           kernel.accesses[load.access].strides == Strides{};
  };
  const auto flag = std::ranges::find_if(kernel.instructions, is_flag);
  if (flag == kernel.instructions.end()) return;
  Kernel chosen = kernel;
  Instruction& constant = chosen.instructions[flag - kernel.instructions.begin()];
  constant = {.dtype = DType::Bool, .per_row = flag->per_row, .constant = true};
  for (int index = 0; index < std::ssize(chosen.instructions); ++index) {
    Instruction& select = chosen.instructions[index];
    if (select.op != OpKind::Select || &chosen.instructions[select.operands[0]] != &constant) continue;
    const int if_true = select.operands[1];
    select = {};
    for (Instruction& reader : chosen.instructions) std::ranges::replace(reader.operands, index, if_true);
  }
  flag_access_ = flag->access;
  if_flag_ = std::make_shared<FusedKernel>(chosen, buffers, threads_);
}

bool FusedKernel::flag_is_set(void* const* pointers) const {
  return if_flag_ && *static_cast<const uint8_t*>(pointers[flag_access_]) != 0;
}

/// For a block that has this many of the columns.
FusedKernel::TileShape FusedKernel::tile_shape(int64_t columns) const {
  const int64_t strip = machine_->strip_length;
  if (!needs_whole_rows_) {
    if (has_transposed_stream_) {
      columns = std::min(columns, kTransposedColumns);
    } else if (columns >= kLongRow || (columns < columns_ && columns >= strip)) {
      return {1, std::min(columns, kTileElements)};
    }
  }
  // A tile of whole strips can be read where it lies.
  const int64_t rows = std::max<int64_t>(kTileElements / columns, 1), even_rows = strip / std::gcd(columns, strip);
  return {rows >= even_rows ? rows / even_rows * even_rows : rows, columns};
}

void FusedKernel::lay_out_scratch() {
  const int64_t strip = machine_->strip_length, rows = batches_ * rows_per_batch_;
  const int64_t tile_elements = std::min(rows * columns_, needs_whole_rows_ ? tile_.rows * columns_ : kTileElements);
  worker_bytes_ = round_up(TileRunner::table_bytes(program_), kCacheLineBytes);
  for (const SlotSpec& slot : program_.slots) {
    slot_offsets_.push_back(worker_bytes_);
    // A gather's indices are per row even where nothing else is, and blocks then have tiles of any height.
    const int64_t count = slot.is_one_strip                   ? 1
                          : slot.per_row && needs_whole_rows_ ? std::min(rows, tile_.rows)
                                                              : tile_elements;
    // The extra line keeps buffers from falling on the same cache sets.
    worker_bytes_ += round_up(round_up(count, strip) * slot.element_bytes, kCacheLineBytes) + kCacheLineBytes;
  }
}

void FusedKernel::split_column_reductions() {
  const int64_t tasks =
      useful_threads(threads_, cycles_per_element_ * static_cast<double>(batches_ * rows_per_batch_ * columns_));
  const int64_t row_tiles = ceil_div(rows_per_batch_, tile_.rows), column_tiles = ceil_div(columns_, tile_.columns);
  // Parts of the columns need no totals of their own, so they come first.
  column_parts_ = column_tiles >= 4 * tasks ? ceil_div(tasks, batches_) : 1;
  const int64_t shares = ceil_div(tasks, batches_ * column_parts_);
  row_parts_ = std::min(row_tiles, round_up(ceil_div(row_tiles, kTilesPerTotal), shares));
  totals_bytes_ = program_.column_stores.size() * batches_ * row_parts_ * totals_stride();
}

size_t FusedKernel::totals_stride() const {
  size_t bytes = 4;
  for (const ColumnStore& store : program_.column_stores) bytes = std::max(bytes, lane_bytes(store.dtype));
  return row_parts_ > 1 ? round_up(columns_ * bytes, kCacheLineBytes) : columns_ * bytes;
}

char* FusedKernel::totals(char* scratch, int64_t batch, int64_t part) const {
  return scratch + threads_ * worker_bytes_ +
         (batch * row_parts_ + part) * program_.column_stores.size() * totals_stride();
}

void FusedKernel::run(void* const* pointers, void* scratch) const {
  if (flag_is_set(pointers)) return if_flag_->run(pointers, scratch);
  if (adam_) return adam_->run(pointers, threads_);
  char* const memory = static_cast<char*>(scratch);
  if (!program_.column_stores.empty()) return run_with_column_reductions(pointers, memory);
  const int64_t rows = batches_ * rows_per_batch_;
  const int64_t row_tiles = ceil_div(rows, tile_.rows), column_tiles = ceil_div(columns_, tile_.columns);
  if (row_tiles * column_tiles == 1) return TileRunner(*this, pointers, memory, 0).run({0, rows, 0, columns_}, tile_);

  const double cycles = cycles_per_element_ * static_cast<double>(std::min(rows, tile_.rows) * tile_.columns);
  parallel_ranges(threads_, row_tiles * column_tiles, cycles, [&](int64_t begin, int64_t end, int worker) {
    TileRunner runner(*this, pointers, memory, worker);
    while (begin < end) {
      const int64_t row = begin / column_tiles * tile_.rows, first = begin % column_tiles;
      const int64_t across = std::min(column_tiles - first, end - begin), down = column_tiles == 1 ? end - begin : 1;
      const int64_t column = first * tile_.columns;
      runner.run(
          {row, std::min(down * tile_.rows, rows - row), column, std::min(across * tile_.columns, columns_ - column)},
          tile_);
      begin += across * down;
    }
  });
}

void FusedKernel::run_block(const ResultBlock& block, void* const* pointers, void* scratch, int worker) const {
  if (flag_is_set(pointers)) return if_flag_->run_block(block, pointers, scratch, worker);
  if (block.rows > 0 && block.columns > 0)
    TileRunner(*this, pointers, static_cast<char*>(scratch), worker).run(block, tile_shape(block.columns));
}

void FusedKernel::run_with_column_reductions(void* const* pointers, char* scratch) const {
  const int64_t row_tiles = ceil_div(rows_per_batch_, tile_.rows), column_tiles = ceil_div(columns_, tile_.columns);
  const int64_t parts = row_parts_ * column_parts_;
  const size_t stride = totals_stride();
  const double cycles =
      cycles_per_element_ * static_cast<double>(rows_per_batch_ * columns_) / static_cast<double>(parts);
  parallel_ranges(threads_, batches_ * parts, cycles, [&](int64_t begin, int64_t end, int worker) {
    TileRunner runner(*this, pointers, scratch, worker);
    for (int64_t task = begin; task < end; ++task) {
      const int64_t batch = task / parts, row_part = task % parts / column_parts_, column_part = task % column_parts_;
      const auto row_at = [&](int64_t part) {
        return std::min(part_start(row_tiles, row_parts_, part) * tile_.rows, rows_per_batch_);
      };
      const auto column_at = [&](int64_t part) {
        return std::min(part_start(column_tiles, column_parts_, part) * tile_.columns, columns_);
      };
      const ResultBlock block{batch * rows_per_batch_ + row_at(row_part), row_at(row_part + 1) - row_at(row_part),
                              column_at(column_part), column_at(column_part + 1) - column_at(column_part)};
      char* const first_totals = totals(scratch, batch, row_part);
      for (size_t index = 0; index < program_.column_stores.size(); ++index) {
        const ColumnStore& store = program_.column_stores[index];
        store.reduction.clear(first_totals + index * stride + block.first_column * lane_bytes(store.dtype),
                              block.columns);
      }
      runner.run(block, tile_, first_totals, stride);
    }
  });
  finish_column_reductions(pointers, scratch);
}

/// Combines the parts' totals in their order, and stores them.
void FusedKernel::finish_column_reductions(void* const* pointers, char* scratch) const {
  const int64_t pieces = ceil_div(columns_, kTileElements);
  const size_t stride = totals_stride();
  const double cycles = kCyclesPerStream * static_cast<double>((row_parts_ + 1) * std::min(columns_, kTileElements) *
                                                               program_.column_stores.size());
  parallel_ranges(threads_, batches_ * pieces, cycles, [&](int64_t begin, int64_t end, int) {
    for (int64_t piece = begin; piece < end; ++piece) {
      const int64_t batch = piece / pieces, column = piece % pieces * kTileElements,
                    count = std::min(kTileElements, columns_ - column);
      for (size_t index = 0; index < program_.column_stores.size(); ++index) {
        const auto& [stream, reduction, dtype] = program_.column_stores[index];
        const size_t offset = index * stride + column * lane_bytes(dtype);
        char* values = totals(scratch, batch, 0) + offset;
        for (int64_t part = 1; part < row_parts_; ++part)
          reduction.columns(totals(scratch, batch, part) + offset, 1, count, values);
        uint16_t narrow[kTileElements];
        if (size_of(dtype) < 4) {
          convert(values, dtype == DType::Bool ? DType::U32 : lane_type(dtype), narrow, dtype, count);
          values = reinterpret_cast<char*>(narrow);
        }
        transfer(stream, Direction::ToMemory, static_cast<char*>(pointers[stream.access]), values, size_of(dtype),
                 {batch, 1, column, count});
      }
    }
  });
}

}  // namespace cotan::cpu
