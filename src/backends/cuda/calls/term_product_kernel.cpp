// A block takes a tile of 128 x `kColumns` results, 64 of the depth at a step. Its warps have two jobs:
//
//   loaders, 8 warps                  two stages          multipliers, 8 warps
//   (split f32 into terms)     -->    of three terms -->  (a step's sums on the tensor cores, then plain additions)
//
// A term is made of boxes:   | left, rows 0-63 | left, rows 64-127 | right, columns 0-63 | right, columns 64-127 |
//
// The tiles that would not fill the card in its last round are each cut into parts along the depth. The last block to
// finish a part adds them up, in their order.
#include "backends/cuda/calls/term_product_kernel.h"

namespace cotan::cuda {

const std::string_view kTermProductKernel = R"(
struct Factor { const f32* data; i64 count, line_stride, batch_stride; };  // `count` rows, or on the right columns
struct Problem {
  Factor left, right;
  f32* result;
  i64 depth, whole_tiles, parts;
  float4* partials;
  u32* counters;
};

constexpr int kRows = 2 * kSide, kThreads = 256, kVector = 4;  // so many threads have each job
constexpr int kTermBytes = (kRows + kColumns) / kSide * kBoxBytes, kStageBytes = 3 * kTermBytes;
constexpr int kAcross = kSide / kVector, kLinesAtOnce = kThreads / kAcross, kTurns = kSide / kLinesAtOnce;

// One side arrives at each of these barriers, and the other waits. Each half of the multipliers goes at its own pace.
struct Barrier {
  int number, threads;

  static INLINE Barrier of_free(int stage) { return {1 + stage, 2 * kThreads}; }
  static INLINE Barrier of_filled(int stage, int half) { return {3 + 2 * stage + half, kThreads + kThreads / 2}; }
  INLINE void arrive() const { asm volatile("bar.arrive %0, %1;" :: "r"(number), "r"(threads) : "memory"); }
  INLINE void wait() const { asm volatile("bar.sync %0, %1;" :: "r"(number), "r"(threads) : "memory"); }
};

// As the tensor cores have them: four for each piece of 16 x 8, of which a warp has one row.
using Sums = f32[kColumns / 2];

struct Tile {
  int batch, first_row, first_column;
  int cut = -1, part = 0;  // its number among the tiles that are cut into parts
  int begin, end;          // of its depth

  INLINE Tile(const Problem& p) {
    u32 index = blockIdx.x, parts = 1;
    if (const int beyond = index - p.whole_tiles; beyond >= 0)
      parts = p.parts, cut = beyond / parts, part = beyond % parts, index = p.whole_tiles + cut;
    const u32 across = (u32(p.right.count) + kColumns - 1) / kColumns, down = (u32(p.left.count) + kRows - 1) / kRows;
    first_column = index % across * kColumns, first_row = index / across % down * kRows, batch = index / across / down;
    const u32 steps = (u32(p.depth) + kSide - 1) / kSide, each = steps / parts, longer = steps % parts;
    begin = (part * each + min(u32(part), longer)) * kSide;
    end = min(begin + (each + (part < longer)) * kSide, u32(p.depth));
  }
};

// A loader's share of one step of a factor. What lies beyond the factor is zero.
template <int Count, bool IsDepthDense, int Locate(u32, u32, u32)> struct Share {
  static constexpr int kVectors = Count / kLinesAtOnce;
  f32 values[kVectors][kVector];

  INLINE Share(const Factor& factor, const Tile& tile, int first, int start) {
    const f32* data = factor.data + tile.batch * factor.batch_stride;
    const int member = threadIdx.x % kThreads, count = factor.count;
#pragma unroll
    for (int vector = 0; vector < kVectors; ++vector) {
      const int side = first + vector / kTurns * kSide;
      const int line = (IsDepthDense ? side : start) + vector % kTurns * kLinesAtOnce + member / kAcross;
      const int place = (IsDepthDense ? start : side) + member % kAcross * kVector;
      const int offset = Locate(line, place, factor.line_stride);
      const bool is_there = (line < (IsDepthDense ? count : tile.end)) & (place < (IsDepthDense ? tile.end : count)) & (offset >= 0);
      const float4 four = is_there ? __ldcg(reinterpret_cast<const float4*>(data + offset)) : float4{};
      values[vector][0] = four.x, values[vector][1] = four.y, values[vector][2] = four.z, values[vector][3] = four.w;
    }
  }

  INLINE void store(char* boxes) const {
    const int line = threadIdx.x % kThreads / kAcross, across = threadIdx.x % kAcross;
    boxes += line * kLineBytes + (across / 2 ^ line % 8) * 16 + across % 2 * 8;
#pragma unroll
    for (int vector = 0; vector < kVectors; ++vector)
      store_terms(values[vector], reinterpret_cast<bf16*>(boxes + vector * kLinesAtOnce * kLineBytes), kTermBytes / sizeof(bf16));
  }
};

INLINE void load_tile(const Problem& p, const Tile& tile, char* stages) {
#pragma unroll 1
  for (int start = tile.begin, stage = 0; start < tile.end; start += kSide, stage ^= 1) {
    // Positions are worked out anew in each step, since there are no registers to keep them in.
    int first_row = tile.first_row, first_column = tile.first_column;
    asm volatile("" : "+r"(first_row), "+r"(first_column));
    const Share<kRows, kLeftIsDepthDense, locate_left> left(p.left, tile, first_row, start);
    const Share<kColumns, kRightIsDepthDense, locate_right> right(p.right, tile, first_column, start);
    Barrier::of_free(stage).wait();
    left.store(stages + stage * kStageBytes);
    right.store(stages + stage * kStageBytes + 2 * kBoxBytes);
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    for (int half = 0; half < 2; ++half) Barrier::of_filled(stage, half).arrive();
  }
}

// For the 64 rows of this thread's four warps.
INLINE void multiply_stage(Sums& sums, const char* stage, int half) {
  constexpr int kLeftTerms[] = {0, 1, 2, 0, 1, 0}, kRightTerms[] = {2, 1, 0, 1, 0, 0};
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  const u64 left = describe_slice(stage + half * kBoxBytes, kLeftIsDepthDense, 0);
  const u64 right = describe_slice(stage + 2 * kBoxBytes, kRightIsDepthDense, 0);
#pragma unroll
  for (int pair = 0; pair < 6; ++pair) {
#pragma unroll
    for (int deep = 0; deep < kSide; deep += 16) {
      MULTIPLY(sums, left + (kLeftTerms[pair] * kTermBytes + deep * (kLeftIsDepthDense ? 2 : kLineBytes)) / 16,
               right + (kRightTerms[pair] * kTermBytes + deep * (kRightIsDepthDense ? 2 : kLineBytes)) / 16,
               int(pair + deep > 0), int(!kLeftIsDepthDense), int(!kRightIsDepthDense));
    }
  }
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
#pragma unroll
  for (f32& sum : sums) asm volatile("" : "+f"(sum) :: "memory");  // or the compiler could read it before the wait
}

INLINE void multiply_tile(const Tile& tile, const char* stages, int half, Sums& sums) {
  const auto release = [&](int stage, int next_start) {
    if (next_start < tile.end) Barrier::of_free(stage).arrive();
  };
  release(0, tile.begin), release(1, tile.begin + kSide);
  Sums step_sums = {};
#pragma unroll 1
  for (int start = tile.begin, stage = 0; start < tile.end; start += kSide, stage ^= 1) {
    Barrier::of_filled(stage, half).wait();
    multiply_stage(step_sums, stages + stage * kStageBytes, half);
    release(stage, start + 2 * kSide);
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) sums[i] += step_sums[i];
  }
}

// False if another block will do so.
INLINE bool add_up_parts(const Problem& p, const Tile& tile, Sums& sums) {
  constexpr int kVectors = kColumns / 2 / kVector;
  float4* partials = p.partials + tile.cut * p.parts * kVectors * kThreads + threadIdx.x;
#pragma unroll
  for (int i = 0; i < kVectors; ++i)
    partials[(tile.part * kVectors + i) * kThreads] = {sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]};
  if (!is_last_to_arrive(p.counters + tile.cut, p.parts)) return false;
#pragma unroll
  for (f32& sum : sums) sum = 0;
#pragma unroll 1
  for (int part = 0; part < int(p.parts); ++part) {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const float4 four = __ldcg(partials + (part * kVectors + i) * kThreads);
      sums[4 * i] += four.x, sums[4 * i + 1] += four.y, sums[4 * i + 2] += four.z, sums[4 * i + 3] += four.w;
    }
  }
  return true;
}

// The sums go through shared memory, so that a warp has a run of one row.
INLINE void finish_tile(const Problem& p, const Parameters& parameters, const Tile& tile, char* stages, const Sums& sums) {
  auto staged = reinterpret_cast<f32 (*)[kColumns + 8]>(stages);
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kColumns / 2; i += 2) {
    const f32 pair[] = {sums[i], sums[i + 1]};
    store_lanes(pair, &staged[threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + i % 4 * 4][i / 4 * 8 + threadIdx.x % 4 * 2]);
  }
  __syncthreads();
  const int rows = p.left.count, columns = p.right.count;
#pragma unroll 2
  for (int at = threadIdx.x * kLanes; at < kRows * kColumns; at += kThreads * kLanes) {
    const int row = tile.first_row + at / kColumns, column = tile.first_column + at % kColumns;
    if (row >= rows || column >= columns) continue;
    f32 product[kLanes];
    load_lanes(product, &staged[at / kColumns][at % kColumns]);
    const int position = (tile.batch * rows + row) * columns + column;
    if (kKeepsResult) store_lanes(product, p.result + position);
    work(parameters, product, position / kLanes);
  }
}

// The loaders give the multipliers some of their registers, and end before the epilogue.
KERNEL(2 * kThreads, 1)(const __grid_constant__ Problem p, const __grid_constant__ Parameters parameters) {
  extern __shared__ __align__(1024) char swizzled[];
  const int group = __shfl_sync(~0u, threadIdx.x / 128, 0);  // which tells the compiler that a warp agrees on it
  const Tile tile(p);
  await_earlier();
  if (group < 2) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 152;");
    Sums sums = {};
    multiply_tile(tile, swizzled, group, sums);
    if (tile.cut < 0 || add_up_parts(p, tile, sums)) finish_tile(p, parameters, tile, swizzled, sums);
  } else {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 104;");
    load_tile(p, tile, swizzled);
  }
}
)";

}  // namespace cotan::cuda
