// A block stays on its processor, and takes one tile of 128 x `kColumns` results after another. Its warps have three
// jobs, and pass work on through shared memory, so that the tensor cores wait for neither loads nor stores:
//
//   loader, 1 thread  -->  a ring of stages  -->  multipliers, 8 warps  -->  one tile  -->  finishers
//   (the copy engine)      64 deep each           (sums in registers)        rounded        (the epilogue)
//
// Two blocks form a pair, with tiles one above the other. Each loads half of their right factor, into both rings.
// A stage is made of boxes of 64 x 64 elements, which lie as in memory but for the hardware's swizzle:
//
//   | left, rows 0-63 | left, rows 64-127 | right, columns 0-63 | right, columns 64-127 | ...
#include "backends/cuda/calls/product_sum_kernel.h"

namespace cotan::cuda {

const std::string_view kProductSumKernel = R"(
struct alignas(64) TileMap { u64 opaque[16]; };
struct Problem {
  struct { TileMap left, right; } factors[kTerms];
  T* result;
  i64 rows, columns;
  Parameters parameters;
};

constexpr int kRows = 2 * kSide, kRightBoxes = kColumns / kSide, kStageBytes = (2 + kRightBoxes) * kBoxBytes;
constexpr int kMultipliers = 256;  // threads; then come `kFinishers`, and the loader's warp
constexpr int kVector = 8, kVectorsAcross = kColumns / kVector;
constexpr int kBandPairs = 8;  // tiles that run at once then form a square, which reads the least from memory

struct Barrier {
  u64 state;

  INLINE u32 address() const { return __cvta_generic_to_shared(this); }
  INLINE void start(u32 arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(address()), "r"(arrivals));
  }
  INLINE void arrive() { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(address()) : "memory"); }
  INLINE void arrive_in(u32 block) {
    asm volatile("{ .reg .b32 far; mapa.shared::cluster.u32 far, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [far]; }"
                 :: "r"(address()), "r"(block) : "memory");
  }
  INLINE void expect(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" :: "r"(address()), "r"(bytes) : "memory");
  }
  // For its use of this number, from 0. Use -1 is over from the start.
  INLINE void wait(int use) {
    asm volatile("{ .reg .pred over; again: mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1; @!over bra again; }"
                 :: "r"(address()), "r"(use & 1) : "memory");
  }
};

struct Shared {
  char stages[kStages][kStageBytes];
  Vector<T, kVector> tile[kRows][kVectorsAcross];
  char inboxes[kInboxBytes];
  Barrier loaded[kStages], consumed[kStages], staged, finished;

  // The swizzle puts a column of vectors in different banks.
  INLINE T* vector_at(int row, int across) { return tile[row][across ^ row % 8].lanes; }
};

struct Ring {
  int stage = 0, lap = 0;
  INLINE void advance() { if (++stage == kStages) stage = 0, ++lap; }
};

// The tiles of this block.
struct Tiles {
  u32 down, across, index = blockIdx.x / 2;  // of pairs
  int turn = 0;

  INLINE Tiles(const Problem& p)
      : down((u32(p.rows) + 2 * kRows - 1) / (2 * kRows)), across((u32(p.columns) + kColumns - 1) / kColumns) {}
  INLINE bool has_more() const { return index < down * across; }
  INLINE bool is_last() const { return index + gridDim.x / 2 >= down * across; }
  INLINE void advance() { index += gridDim.x / 2, ++turn; }
  // The first row and column.
  INLINE int2 corner() const {
    const u32 top = index / (kBandPairs * across) * kBandPairs, within = index % (kBandPairs * across);
    const u32 height = min(down - top, u32(kBandPairs));
    return make_int2(((top + within % height) * 2 + blockIdx.x % 2) * kRows, within / height * kColumns);
  }
};

// What lies beyond the matrix becomes zero.
template <bool IsForBoth>
INLINE void load_box(char* to, const TileMap& map, bool is_depth_dense, int first, int deep, Barrier& loaded) {
  const u32 address = __cvta_generic_to_shared(to);
  const int x = is_depth_dense ? deep : first, y = is_depth_dense ? first : deep;
#define COPY_BOX "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
  if constexpr (IsForBoth)
    asm volatile(COPY_BOX ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;"
                 :: "r"(address), "l"(&map), "r"(x), "r"(y), "r"(loaded.address()), "h"(u16(0b11)) : "memory");
  else
    asm volatile(COPY_BOX " [%0], [%1, {%2, %3}], [%4];"
                 :: "r"(address), "l"(&map), "r"(x), "r"(y), "r"(loaded.address()) : "memory");
}

INLINE void load_tiles(const Problem& p, Shared& shared) {
  Ring ring;
  for (Tiles tiles(p); tiles.has_more(); tiles.advance()) {
    const int2 corner = tiles.corner();
#pragma unroll
    for (int index = 0; index < kTerms; ++index) {
      const Term term = term_at(index);
#pragma unroll 1
      for (int deep = 0; deep < term.depth; deep += kSide, ring.advance()) {
        char* stage = shared.stages[ring.stage];
        Barrier& loaded = shared.loaded[ring.stage];
        shared.consumed[ring.stage].wait(ring.lap - 1);
        loaded.expect(kStageBytes);
#pragma unroll
        for (int each = 0; each < kRightBoxes / 2; ++each) {
          const int box = 2 * each + blockIdx.x % 2;
          load_box<true>(stage + (2 + box) * kBoxBytes, p.factors[index].right, term.right_is_depth_dense,
                         corner.y + box * kSide, deep, loaded);
        }
#pragma unroll
        for (int box = 0; box < 2; ++box)
          load_box<false>(stage + box * kBoxBytes, p.factors[index].left, term.left_is_depth_dense,
                          corner.x + box * kSide, deep, loaded);
      }
    }
  }
  // The block must outlive the other's last arrivals at its barriers.
  for (int stage = 0; stage < kStages; ++stage, ring.advance()) shared.consumed[ring.stage].wait(ring.lap - 1);
}

// The epilogue of one tile. A thread keeps to one column of vectors, and the multipliers help with the last tile. So few
// threads cannot wait for memory: each has an inbox, to which it copies what the epilogue will read, `kSlots` rows ahead.
template <bool IsLast> struct Finisher {
  static constexpr int kTeam = kFinishers + (IsLast ? kMultipliers : 0), kRowsApart = kTeam / kVectorsAcross;

  const Problem& p;
  Shared& shared;
  int2 corner;
  u32 member = threadIdx.x - (IsLast ? 0 : kMultipliers);
  int across = member % kVectorsAcross, column = corner.y + across * kVector;
  int rows = column < int(p.columns) ? min(int(p.rows) - corner.x, kRows) : 0;

  INLINE u32 position_of(int row) const { return (corner.x + row) * int(p.columns) + column; }
  // After the last tile's products, the stages have room for all.
  INLINE char* inbox(int slot) const {
    return (IsLast ? shared.stages[0] : shared.inboxes) + (slot * kTeam + member) * kSlotBytes;
  }

  INLINE void order(int row, int slot) const {
    Parameters parameters = p.parameters;
    for_each_stream(parameters, [&](auto* data, bool has_rows, int start) {
      const char* from = reinterpret_cast<const char*>(data + (has_rows ? position_of(row) : column));
#pragma unroll
      for (int at = 0; at < kVector * sizeof *data; at += 16)
        if (row < rows) copy_aside(inbox(slot) + start + at, from + at, 16);
    });
    if constexpr (kSlotBytes > 0) asm volatile("cp.async.commit_group;" ::: "memory");
  }

  INLINE void finish(int row, int slot) const {
    if constexpr (kSlotBytes > 0) asm volatile("cp.async.wait_group %0;" :: "n"(kSlots - 1) : "memory");
    const u32 position = position_of(row);
    __builtin_assume(position < 1 << 30);
    Parameters parameters = p.parameters;  // whose streams are made to point so that this place is in the inbox
    for_each_stream(parameters, [&](auto*& data, bool has_rows, int start) {
      data = reinterpret_cast<decltype(+data)>(inbox(slot) + start) - (has_rows ? position : column);
    });
    const T* sums = shared.vector_at(row, across);
    if (kKeepsResult) *reinterpret_cast<uint4*>(p.result + position) = *reinterpret_cast<const uint4*>(sums);
#pragma unroll 1
    for (int lane = 0; lane < kVector; lane += kLanes) {
      f32 product[kLanes];
      load_lanes(product, sums + lane);
      work(parameters, product, (position + lane) / kLanes);
    }
  }

  INLINE void run(int turn) const {
    const int first = member / kVectorsAcross;
    if (IsLast) shared.staged.wait(turn);
#pragma unroll 1
    for (int slot = 0; slot < kSlots; ++slot) order(first + slot * kRowsApart, slot);
    shared.staged.wait(turn);
#pragma unroll 1
    for (int row = first, slot = 0; row < rows; row += kRowsApart, slot = slot + 1 == kSlots ? 0 : slot + 1) {
      finish(row, slot);
      order(row + kSlots * kRowsApart, slot);
    }
  }
};

INLINE void finish_tiles(const Problem& p, Shared& shared) {
  for (Tiles tiles(p);; tiles.advance()) {
    if (tiles.is_last()) return Finisher<true>{p, shared, tiles.corner()}.run(tiles.turn);
    Finisher<false>{p, shared, tiles.corner()}.run(tiles.turn);
    __syncwarp();
    if (threadIdx.x % 32 == 0) shared.finished.arrive();
  }
}

// As the tensor cores have them: four for each piece of 16 x 8, of which a warp has one row.
using Sums = f32[kColumns / 2];

// Starts the products of one stage, for the 64 rows of this thread's four warps.
template <int Index> INLINE void multiply_stage(Sums& sums, const char* stage, int half, bool is_first) {
  constexpr Term term = term_at(Index);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
  for (int deep = 0; deep < min(term.depth, kSide); deep += 16) {
    const u64 left = describe_slice(stage + half * kBoxBytes, term.left_is_depth_dense, deep);
    const u64 right = describe_slice(stage + 2 * kBoxBytes, term.right_is_depth_dense, deep);
    MULTIPLY(sums, left, right, int(!is_first || deep > 0),
             int(!term.left_is_depth_dense), int(!term.right_is_depth_dense));
  }
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Tells both loaders that this warp is done with the stage before the ring's.
INLINE void release_previous(Shared& shared, const Ring& ring) {
  if (threadIdx.x % 32 < 2) shared.consumed[(ring.stage == 0 ? kStages : ring.stage) - 1].arrive_in(threadIdx.x % 32);
}

template <int Index = 0> INLINE void multiply_terms(Sums& sums, Shared& shared, Ring& ring, int half) {
#pragma unroll 1
  for (int deep = 0; deep < term_at(Index).depth; deep += kSide, ring.advance()) {
    const bool is_first = Index == 0 && deep == 0;
    shared.loaded[ring.stage].wait(ring.lap);
    multiply_stage<Index>(sums, shared.stages[ring.stage], half, is_first);
    asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
    if (!is_first) release_previous(shared, ring);
  }
  if constexpr (Index + 1 < kTerms) multiply_terms<Index + 1>(sums, shared, ring, half);
}

INLINE void stage_tile(Sums& sums, Shared& shared) {
#pragma unroll
  for (f32& sum : sums) asm volatile("" : "+f"(sum) :: "memory");  // or the compiler could read it before the wait
#pragma unroll
  for (int piece = 0; piece < kVectorsAcross; piece += 2) {
    const f32* two = sums + 4 * piece;
    const int row = threadIdx.x / 32 * 16 + threadIdx.x % 16;
    const u32 address = __cvta_generic_to_shared(shared.vector_at(row, piece + threadIdx.x % 32 / 16));
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 :: "r"(address), "r"(pack<T>(two[0], two[1])), "r"(pack<T>(two[2], two[3])),
                    "r"(pack<T>(two[4], two[5])), "r"(pack<T>(two[6], two[7])) : "memory");
  }
  __syncwarp();
  if (threadIdx.x % 32 == 0) shared.staged.arrive();
}

INLINE void multiply_tiles(const Problem& p, Shared& shared) {
  const int half = __shfl_sync(~0u, threadIdx.x / 128, 0);  // which tells the compiler that a warp agrees on it
  Ring ring;
  Sums sums = {};
  for (Tiles tiles(p);; tiles.advance()) {
    multiply_terms(sums, shared, ring, half);
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
    release_previous(shared, ring);
    shared.finished.wait(tiles.turn - 1);
    stage_tile(sums, shared);
    if (tiles.is_last()) return Finisher<true>{p, shared, tiles.corner()}.run(tiles.turn);
  }
}

extern "C" __global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(kMultipliers + kFinishers + 32, 1)
KERNEL_NAME(const __grid_constant__ Problem p) {
  extern __shared__ __align__(1024) char swizzled[];
  Shared& shared = *reinterpret_cast<Shared*>(swizzled);
  if (threadIdx.x == 0) {
    for (int stage = 0; stage < kStages; ++stage)
      shared.loaded[stage].start(1), shared.consumed[stage].start(2 * kMultipliers / 32);
    shared.staged.start(kMultipliers / 32), shared.finished.start(kFinishers / 32);
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
  await_earlier();
  if (threadIdx.x < kMultipliers) multiply_tiles(p, shared);
  else if (threadIdx.x < kMultipliers + kFinishers) finish_tiles(p, shared);
  else if (threadIdx.x == kMultipliers + kFinishers) load_tiles(p, shared);
}
)";

}  // namespace cotan::cuda
