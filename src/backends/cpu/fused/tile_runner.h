// One thread's work on a fused kernel, tile by tile.
#pragma once

#include "backends/cpu/fused/fused_kernel.h"

namespace cotan::cpu {

/// 8 KiB of f32, so that a few buffers fit L1 together.
inline constexpr int64_t kTileElements = 2048;

class TileRunner {
 public:
  /// The start of a worker's scratch memory, before the slots' buffers.
  static size_t table_bytes(const TileProgram& program);

  TileRunner(const FusedKernel& kernel, void* const* pointers, char* scratch, int worker);

  /// `totals` is where the first column reduction has its column 0, and the others follow at `totals_stride` bytes.
  void run(const ResultBlock& block, FusedKernel::TileShape shape, char* totals = nullptr, size_t totals_stride = 0);

 private:
  /// What a load's buffer holds, so that a tile that is the same again, as a bias is, needs no copy.
  struct Buffered {
    int64_t first_column, columns, rows;
  };

  void run_tiles(const ResultBlock& block, FusedKernel::TileShape shape);
  void run_rows(const ResultBlock& block);
  void run_tile(const ResultBlock& tile);
  void bind_load(const Stream& stream, Buffered& buffered, const ResultBlock& tile);
  void run_phase(const Phase& phase, const ResultBlock& tile, std::span<const Prefetch> prefetches = {});
  void gather(const Phase& phase, const ResultBlock& tile);

  /// Null unless the tile is whole strips, and contiguous in the stream's memory.
  char* in_place(const Stream& stream, const ResultBlock& tile) const;
  char* memory_of(const Stream& stream) const;
  char* buffer_of(int slot) const { return scratch_ + kernel_.slot_offsets_[slot]; }

  const FusedKernel& kernel_;
  const TileProgram& program_;
  void* const* pointers_;
  char* scratch_;
  Slot* slots_;
  Buffered* buffered_;  // for each load
  char* totals_ = nullptr;
  size_t totals_stride_ = 0;
};

enum class Direction { ToBuffer, ToMemory };

/// Copies a tile between a stream's memory and a buffer in which it is dense.
void transfer(const Stream& stream, Direction direction, char* memory, char* buffer, int64_t element_bytes,
              const ResultBlock& tile);

}  // namespace cotan::cpu
