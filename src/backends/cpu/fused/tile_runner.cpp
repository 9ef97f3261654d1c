// Binds a tile's slots to memory or to buffers, and takes it through the phases.
#include "backends/cpu/fused/tile_runner.h"

#include <cstring>

#include "backends/cpu/thread_pool.h"
#include "ops/bad_index.h"

namespace cotan::cpu {
namespace {

constexpr size_t kMostCursors = 24;
// About what a core works through while a line comes from memory.
constexpr int64_t kPrefetchElements = 512;

/// The part of a tile that a per-row slot covers.
ResultBlock first_column_if(bool per_row, const ResultBlock& tile) {
  return per_row ? ResultBlock{tile.first_row, tile.rows, 0, 1} : tile;
}

/// Calls `body(row, column, along_rows, along_columns)` for rectangles that cover the tile, each with even strides in
/// the stream's memory. `row` and `column` count from the tile's corner.
template <class Body>
void for_each_even_block(const Stream& stream, const ResultBlock& tile, Body body) {
  for (int64_t row = 0; row < tile.rows;) {
    AxisWalk::Run rows = stream.rows.from(tile.first_row + row);
    rows.length = std::min(rows.length, tile.rows - row);
    for (int64_t column = 0; column < tile.columns;) {
      AxisWalk::Run columns = stream.columns.from(tile.first_column + column);
      columns.length = std::min(columns.length, tile.columns - column);
      body(row, column, rows, columns);
      column += columns.length;
    }
    row += rows.length;
  }
}

/// Calls `body(position, offset, stride, length)` for runs of neighbours in the dense tile, and where the stream has
/// them.
template <class Body>
void for_each_run(const Stream& stream, const ResultBlock& tile, Body body) {
  for_each_even_block(stream, tile, [&](int64_t row, int64_t column, AxisWalk::Run rows, AxisWalk::Run columns) {
    if (tile.columns == 1) return body(row, rows.offset + columns.offset, rows.stride, rows.length);
    for (int64_t step = 0; step < rows.length; ++step)
      body((row + step) * tile.columns + column, rows.offset + step * rows.stride + columns.offset, columns.stride,
           columns.length);
  });
}

template <class Unsigned>
void write_indices(const Stream& stream, int64_t first, const ResultBlock& tile, void* slot) {
  constexpr int kBunch = 8;  // a fixed count lets -O2 vectorise
  for_each_run(stream, tile, [&](int64_t position, int64_t offset, int64_t stride, int64_t length) {
    Unsigned* to = static_cast<Unsigned*>(slot) + position;
    Unsigned value = first + offset;
    const Unsigned step = stride;
    for (; length >= kBunch; length -= kBunch, to += kBunch, value += kBunch * step)
      for (Unsigned lane = 0; lane < kBunch; ++lane) to[lane] = value + lane * step;
    for (; length > 0; --length, value += step) *to++ = value;
  });
}

/// The indices of a tile, checked, as offsets in the table.
struct IndexReader {
  const Lookup& lookup;
  const void* indices;
  bool are_long;

  int64_t operator[](int64_t position) const {
    const int64_t given =
        are_long ? static_cast<const int64_t*>(indices)[position] : static_cast<const int32_t*>(indices)[position];
    const int64_t index = given < 0 && lookup.wraps ? given + lookup.length : given;
    if (index < 0 || index >= lookup.length) [[unlikely]]
      fail_index(lookup.node, given, lookup.length);
    return index * lookup.stride;
  }
};

template <int64_t kBytes>
void gather_elements(const Stream& stream, const char* table, const IndexReader& indices, const ResultBlock& tile,
                     char* to) {
  for_each_run(stream, tile, [&](int64_t position, int64_t offset, int64_t stride, int64_t length) {
    for (const int64_t end = position + length; position < end; ++position, offset += stride)
      std::memcpy(to + position * kBytes, table + (offset + indices[position]) * kBytes, kBytes);
  });
}

}  // namespace

void fail_index(std::string_view node, int64_t index, int64_t length) {
  fail(ErrorKind::InvalidArgument, "{}: {}", node, describe_bad_index(index, length));
}

void transfer(const Stream& stream, Direction direction, char* memory, char* buffer, int64_t element_bytes,
              const ResultBlock& tile) {
  const auto copy = [&](Block from, Block to, int64_t rows, int64_t columns) {
    if (direction == Direction::ToMemory) std::swap(from, to);
    stream.copy(from, to, rows, columns);
  };
  // A single column may wind through a grid, in runs that are too short to copy one by one.
  if (tile.columns == 1 && !stream.rows.is_one_run()) {
    memory += stream.columns.from(tile.first_column).offset * element_bytes;
    for (int64_t row = 0; row < tile.rows;) {
      const auto [first, runs, run_stride] = stream.rows.sheet_from(tile.first_row + row, tile.rows - row);
      copy({memory + first.offset * element_bytes, run_stride, first.stride},
           {buffer + row * element_bytes, first.length, 1}, runs, first.length);
      row += runs * first.length;
    }
    return;
  }
  for_each_even_block(stream, tile, [&](int64_t row, int64_t column, AxisWalk::Run rows, AxisWalk::Run columns) {
    copy({memory + (rows.offset + columns.offset) * element_bytes, rows.stride, columns.stride},
         {buffer + (row * tile.columns + column) * element_bytes, tile.columns, 1}, rows.length, columns.length);
  });
}

size_t TileRunner::table_bytes(const TileProgram& program) {
  return program.slots.size() * sizeof(Slot) + program.loads.size() * sizeof(Buffered);
}

TileRunner::TileRunner(const FusedKernel& kernel, void* const* pointers, char* scratch, int worker)
    : kernel_(kernel),
      program_(kernel.program_),
      pointers_(pointers),
      scratch_(scratch + worker * kernel.worker_bytes_),
      slots_(reinterpret_cast<Slot*>(scratch_)),
      buffered_(reinterpret_cast<Buffered*>(slots_ + program_.slots.size())) {
  for (int slot = 0; slot < std::ssize(program_.slots); ++slot)
    slots_[slot] = {buffer_of(slot), program_.slots[slot].is_one_strip ? 0 : -1};
  for (size_t load = 0; load < program_.loads.size(); ++load) {
    const Stream& stream = program_.loads[load];
    buffered_[load] = {};
    if (program_.slots[stream.slot].is_one_strip)
      stream.copy({memory_of(stream), 0, 0}, {buffer_of(stream.slot), 0, 1}, 1, kernel.machine_->strip_length);
  }
}

void TileRunner::run(const ResultBlock& block, FusedKernel::TileShape shape, char* totals, size_t totals_stride) {
  totals_ = totals;
  totals_stride_ = totals_stride;
  if (shape.rows > 1 || kernel_.needs_whole_rows_) return run_tiles(block, shape);
  // Long rows leave their last few columns to tiles of their own, so that only those go through buffers.
  const int64_t rest = block.columns % kernel_.machine_->strip_length, end = block.first_column + block.columns - rest;
  for (int64_t column = block.first_column; column < end; column += kTileElements)
    run_rows({block.first_row, block.rows, column, std::min(kTileElements, end - column)});
  if (rest > 0) run_tiles({block.first_row, block.rows, end, rest}, {kTileElements / rest, rest});
}

void TileRunner::run_tiles(const ResultBlock& block, FusedKernel::TileShape shape) {
  for (int64_t row = 0; row < block.rows; row += shape.rows)
    for (int64_t column = 0; column < block.columns; column += shape.columns)
      run_tile({block.first_row + row, std::min(shape.rows, block.rows - row), block.first_column + column,
                std::min(shape.columns, block.columns - column)});
}

/// Each row is a tile. Where all streams are in place, going to the next only has to move their pointers.
void TileRunner::run_rows(const ResultBlock& block) {
  ResultBlock tile{block.first_row, 1, block.first_column, block.columns};
  struct Cursor {
    Slot* slot;
    int64_t step;
  };
  Cursor cursors[kMostCursors];
  Prefetch prefetches[kMostCursors];
  size_t count = 0, prefetch_count = 0;
  const auto follow = [&](const Stream& stream) {
    const SlotSpec& spec = program_.slots[stream.slot];
    if (spec.is_one_strip) return true;
    const AxisWalk::Run rows = stream.rows.from(block.first_row);
    char* const memory = in_place(stream, tile);
    if (!memory || stream.is_buffered || rows.length < block.rows || count == kMostCursors) return false;
    slots_[stream.slot].data = memory;
    cursors[count++] = {&slots_[stream.slot], rows.stride * spec.element_bytes};
    // The hardware follows a stream, but not its jumps between the rows of a block of a wider matrix.
    if (spec.element_bytes == 4 && block.rows > 1 && rows.stride > block.columns)
      prefetches[prefetch_count++] = {stream.slot, ceil_div(kPrefetchElements, block.columns) * rows.stride};
    return true;
  };
  if (!std::ranges::all_of(program_.loads, follow) || !std::ranges::all_of(program_.stores, follow))
    return run_tiles(block, {1, block.columns});

  for (; tile.first_row < block.first_row + block.rows; ++tile.first_row) {
    for (const Phase& phase : program_.phases) run_phase(phase, tile, {prefetches, prefetch_count});
    for (const auto& [slot, step] : std::span(cursors, count)) slot->data = static_cast<char*>(slot->data) + step;
  }
}

void TileRunner::run_tile(const ResultBlock& tile) {
  for (size_t load = 0; load < program_.loads.size(); ++load) bind_load(program_.loads[load], buffered_[load], tile);
  for (const Stream& store : program_.stores) {
    char* const memory = store.is_buffered ? nullptr : in_place(store, tile);
    slots_[store.slot].data = memory ? memory : buffer_of(store.slot);
  }
  for (const Phase& phase : program_.phases) run_phase(phase, first_column_if(phase.per_row, tile));
  for (const Stream& store : program_.stores) {
    const SlotSpec& slot = program_.slots[store.slot];
    if (slots_[store.slot].data == buffer_of(store.slot))
      transfer(store, Direction::ToMemory, memory_of(store), buffer_of(store.slot), slot.element_bytes,
               first_column_if(slot.per_row, tile));
  }
}

void TileRunner::bind_load(const Stream& stream, Buffered& buffered, const ResultBlock& tile) {
  const SlotSpec& slot = program_.slots[stream.slot];
  if (slot.is_one_strip) return;
  char* const memory = in_place(stream, tile);
  slots_[stream.slot].data = memory ? memory : buffer_of(stream.slot);
  if (memory) return;
  if (stream.rows.stands_still()) {
    if (buffered.first_column == tile.first_column && buffered.columns == tile.columns && buffered.rows >= tile.rows)
      return;
    buffered = {tile.first_column, tile.columns, tile.rows};
  }
  transfer(stream, Direction::ToBuffer, memory_of(stream), buffer_of(stream.slot), slot.element_bytes,
           first_column_if(slot.per_row, tile));
}

char* TileRunner::in_place(const Stream& stream, const ResultBlock& tile) const {
  const SlotSpec& slot = program_.slots[stream.slot];
  if (slot.per_row || (tile.rows * tile.columns & (kernel_.machine_->strip_length - 1)) != 0) return nullptr;
  const AxisWalk::Run rows = stream.rows.from(tile.first_row), columns = stream.columns.from(tile.first_column);
  if (tile.columns > 1 && (columns.stride != 1 || columns.length < tile.columns)) return nullptr;
  if (tile.rows > 1 && (rows.stride != tile.columns || rows.length < tile.rows)) return nullptr;
  return memory_of(stream) + (rows.offset + columns.offset) * slot.element_bytes;
}

char* TileRunner::memory_of(const Stream& stream) const {
  return static_cast<char*>(stream.access >= 0 ? pointers_[stream.access] : const_cast<uint64_t*>(&stream.constant));
}

void TileRunner::run_phase(const Phase& phase, const ResultBlock& tile, std::span<const Prefetch> prefetches) {
  switch (phase.kind) {
    case Phase::Kind::Strips:
      return kernel_.machine_->run(&program_.code[phase.first_instruction], slots_,
                                   tile.rows * tile.columns * (phase.is_wide ? 2 : 1), prefetches);
    case Phase::Kind::Index: {
      const auto write =
          program_.slots[phase.to].element_bytes == 8 ? write_indices<uint64_t> : write_indices<uint32_t>;
      return write(program_.tables[phase.stream], phase.offset, tile, slots_[phase.to].data);
    }
    case Phase::Kind::Gather: return gather(phase, tile);
    case Phase::Kind::Move: {
      void *const from = slots_[phase.from].data, *const to = slots_[phase.to].data;
      if (from == to) return;
      const Block source = program_.slots[phase.from].per_row ? Block{from, 1, 0} : Block{from, tile.columns, 1};
      return phase.copy(source, {to, tile.columns, 1}, tile.rows, tile.columns);
    }
    case Phase::Kind::ReduceRows:
      return phase.reduction.rows(slots_[phase.from].data, tile.rows, tile.columns, slots_[phase.to].data);
    case Phase::Kind::ReduceColumns: {
      char* const totals =
          totals_ + phase.to * totals_stride_ + tile.first_column * program_.slots[phase.from].element_bytes;
      return phase.reduction.columns(slots_[phase.from].data, tile.rows, tile.columns, totals);
    }
  }
}

void TileRunner::gather(const Phase& phase, const ResultBlock& tile) {
  const Stream& table = program_.tables[phase.stream];
  const IndexReader indices{program_.lookups[phase.lookup], slots_[phase.from].data,
                            program_.slots[phase.from].element_bytes == 8};
  const int64_t bytes = program_.slots[phase.to].element_bytes;
  char* const to = static_cast<char*>(slots_[phase.to].data);
  if (program_.slots[phase.from].per_row && tile.columns > 1) {
    char* const memory = memory_of(table);
    return for_each_even_block(table, tile, [&](int64_t top, int64_t left, AxisWalk::Run rows, AxisWalk::Run columns) {
      for (int64_t row = top; row < top + rows.length; ++row, rows.offset += rows.stride) {
        table.copy({memory + (rows.offset + columns.offset + indices[row]) * bytes, 0, columns.stride},
                   {to + (row * tile.columns + left) * bytes, tile.columns, 1}, 1, columns.length);
      }
    });
  }
  const auto gather = bytes == 1   ? gather_elements<1>
                      : bytes == 2 ? gather_elements<2>
                      : bytes == 4 ? gather_elements<4>
                                   : gather_elements<8>;
  gather(table, memory_of(table), indices, tile, to);
}

}  // namespace cotan::cpu
