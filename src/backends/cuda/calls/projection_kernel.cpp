// A thread keeps one span of x in registers, and multiplies it with that span of many rows of W. A block has a run of
// rows of each matrix, and streams them through a ring of stages in shared memory:
//
//             thread 0   thread 1   ...
//   team 0  |  span 0  |  span 1  | ... |   `kEach` rows   \  one stage,
//   team 1  |  span 0  |  span 1  | ... |   `kEach` rows   /  for one turn
//
// A block takes half of a processor. So the next kernel's blocks can fill their rings while this one runs. Every
// processor gets one, even if that has no rows: an idle one would get two of the next kernel's, which then end late.
// A norm's gamma goes into x, and its scale into the finished sums, so nothing waits for the sum of squares.
#include "backends/cuda/calls/projection_kernel.h"

namespace cotan::cuda {

const std::string_view kExactFactor = R"(
struct Stored {
  const u8 *bytes, *scales, *zeros;
  INLINE Stored from(i64 row) const { return {bytes + row * kRowBytes}; }
};

// The vectors of a span lie apart, so that a warp reads neighbouring ones.
struct Factor {
  static constexpr int kVector = 16 / sizeof(Weight), kVectors = kSpan / kVector;
  f32 values[kVectors][kRows][kVector] = {}, gammas[kVectors][kVector] = {};

  static INLINE int place_of(int vector) { return (vector * kTeamThreads + threadIdx.x % kTeamThreads) * kVector; }
  static INLINE bool has(int vector) { return (vector + 1) * kTeamThreads * kVector <= kDepth || place_of(vector) < kDepth; }

  INLINE explicit Factor(const Gamma* gamma) {
#pragma unroll
    for (int vector = 0; vector < kVectors; ++vector)
      if (kNormalizes && has(vector)) load_lanes(gammas[vector], gamma + place_of(vector));
  }

  // The first team's threads add up the squares.
  INLINE void take(const T* x, int rows, f32 (&squares)[kRows]) {
#pragma unroll
    for (int at = 0; at < kVectors * kRows; ++at)
      if (has(at / kRows)) load_lanes(values[at / kRows][at % kRows], x + min(at % kRows, rows - 1) * kDepth + place_of(at / kRows));
    if (!kNormalizes) return;
#pragma unroll
    for (int at = 0; at < kVectors * kRows * kVector; ++at) {
      const int vector = at / kVector / kRows, row = at / kVector % kRows;
      f32& value = values[vector][row][at % kVector];
      if (threadIdx.x < kTeamThreads) squares[row] = fmaf(value, value, squares[row]);
      value *= gammas[vector][at % kVector];
    }
  }

  INLINE void multiply(const Stored& rows, int row, f32* sums) const {
#pragma unroll
    for (int vector = 0; vector < kVectors; ++vector) {
      f32 weights[kVector] = {};
      if (has(vector)) load_lanes(weights, (const Weight*)rows.bytes + row * kDepth + place_of(vector));
#pragma unroll
      for (int at = 0; at < kRows * kVector; ++at)
        sums[at % kRows] = fmaf(weights[at / kRows], values[vector][at % kRows][at / kRows], sums[at % kRows]);
    }
  }
};
)";

// A large card reads 4-bit weights faster than f32 arithmetic gets through them. So each span of x is rounded to 16-bit
// multiples of a unit, and an instruction takes two codes.
const std::string_view kRoundedFactor = R"(
// In the order that the codes have. The unit's padding puts the spans of a warp in different banks.
struct alignas(16) RoundedSpan { u16 multiples[kSpan]; f32 unit; };

struct Factor {
  // The block rounds x together, in pieces of four. What lies past the depth is zero.
  static constexpr int kPieces = (kTeamThreads * kSpan / 4 + kThreads - 1) / kThreads;
  f32 gammas[kPieces][4] = {};
  u32 pairs[2 * kWords];
  f32 unit, totals[kGroups];

  static INLINE u32 place_of(int piece) { return (piece * kThreads + threadIdx.x) * 4; }
  template <class Element> static INLINE void load_piece(f32 (&to)[4], const Element* all, int piece) {
    if (kDepth % 4 == 0) {
      if ((piece + 1) * kThreads * 4 <= kDepth || place_of(piece) < kDepth) load_lanes(to, all + place_of(piece));
      return;
    }
#pragma unroll
    for (int k = 0; k < 4; ++k)
      if (place_of(piece) + k < kDepth) to[k] = held(all[place_of(piece) + k]);
  }

  static INLINE void round(const f32 (&values)[4], u32 place, RoundedSpan* spans) {
    f32 largest = 0x1p-110f;  // which keeps the unit a normal number
#pragma unroll
    for (const f32 value : values) largest = op_max(largest, fabsf(value));
    combine_members<kSpan / 4>(largest, [](f32 a, f32 b) { return op_max(a, b); });
    if (place >= kTeamThreads * kSpan) return;
    RoundedSpan& span = spans[place / kSpan];
    const f32 unit = span.unit = fmaf(largest, 1 / 32767.f, largest * 0);  // NaN unless all are finite
    const f32 inverse = __frcp_rn(unit);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const u32 k = place % kSpan + i, word = k / (4 * kInterleaved) * kInterleaved + k % kInterleaved;
      // Adding 1.5 * 2^23 leaves the nearest integer in the lowest bits.
      span.multiples[word * 4 + k / kInterleaved % 4] = __float_as_uint(fmaf(values[i], inverse, 0x1.8p23f));
    }
  }

  INLINE explicit Factor(const Gamma* gamma) {
#pragma unroll
    for (int piece = 0; kNormalizes && piece < kPieces; ++piece) load_piece(gammas[piece], gamma, piece);
  }

  INLINE void take(const T* x, int, f32 (&squares)[1]) {
    extern __shared__ uint4 shared[];
    RoundedSpan* spans = reinterpret_cast<RoundedSpan*>(shared + kStages * kStageBytes / 16);
    f32 values[kPieces][4] = {};
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) load_piece(values[piece], x, piece);
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
#pragma unroll
      for (int k = 0; kNormalizes && k < 4; ++k) {
        squares[0] = fmaf(values[piece][k], values[piece][k], squares[0]);
        values[piece][k] *= gammas[piece][k];
      }
      round(values[piece], place_of(piece), spans);
    }
    __syncthreads();
    const RoundedSpan& own = spans[threadIdx.x % kTeamThreads];
    load_lanes(pairs, reinterpret_cast<const u32*>(own.multiples));
    unit = own.unit;
    u32 ones[kWords];
#pragma unroll
    for (u32& word : ones) word = 0x01010101;
#pragma unroll
    for (int group = 0; group < kGroups; ++group) totals[group] = dot(ones, group);
  }

  INLINE f32 dot(const u32 (&codes)[kWords], int group) const {
    i32 sum = 0;
#pragma unroll
    for (int word = group * kWords / kGroups; word < (group + 1) * kWords / kGroups; ++word)
      asm("dp2a.lo.s32.u32 %0, %1, %3, %0; dp2a.hi.s32.u32 %0, %2, %3, %0;"
          : "+r"(sum) : "r"(pairs[2 * word]), "r"(pairs[2 * word + 1]), "r"(codes[word]));
    return sum;
  }

  INLINE void multiply(const Stored& rows, int row, f32* sums) const {
    const Span span = rows.read(row, min(threadIdx.x % kTeamThreads, kSpans - 1u));
    f32 sum = 0;
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      sum = fmaf(fmaf(-(kBias + span.zero), totals[group], dot(span.codes, group)), span.scales[group], sum);
      if (kHasMinimum) sum = fmaf(totals[group], span.minimums[group], sum);
    }
    sums[0] = sum * unit;
  }
};
)";

const std::string_view kProjection = R"(
constexpr int kStageRows = kTeams * kEach;

INLINE u32 in_shared(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// A stage's rows of one stored operand. They keep their place within a vector, since only whole vectors are copied.
template <class Element, int Length> struct Rows {
  static constexpr int kRowSize = Length * sizeof(Element);
  uint4 vectors[(kStageRows * kRowSize + 30) / 16];

  static INLINE u32 skew_of(const Element* first) { return kRowSize % 16 == 0 ? 0 : u64(first) % 16; }
  static INLINE const uint4* start_of(const Element* first) { return (const uint4*)((const u8*)first - skew_of(first)); }
  static INLINE u32 count_of(const Element* first, int rows) { return (skew_of(first) + rows * kRowSize + 15) / 16; }
  INLINE const Element* copy_of(const Element* first) const { return (const Element*)((const u8*)vectors + skew_of(first)); }

  INLINE void load(const Element* first, int rows, u32 barrier) {
    if (Length == 0 || rows <= 0) return;
    if constexpr (kHasCopyEngine) {
      // Weights are read once, and should not push activations and code out of L2.
      asm volatile("{ .reg .b64 once; createpolicy.fractional.L2::evict_first.b64 once, 1.0;"
                   "mbarrier.expect_tx.shared.b64 [%3], %2;"
                   "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], once; }"
                   :: "r"(in_shared(vectors)), "l"(start_of(first)), "r"(16 * count_of(first, rows)), "r"(barrier) : "memory");
    } else {
#pragma unroll 4
      for (u32 at = threadIdx.x; at < count_of(first, rows); at += kThreads) {
        if constexpr (kCopiesAside) copy_aside(vectors + at, start_of(first) + at, 16); else vectors[at] = start_of(first)[at];
      }
    }
  }
};

// All threads call these. The copy engine needs only one of them to load.
struct Stage {
  Rows<u8, kRowBytes> bytes;
  Rows<Scale, kRowGroups> scales;
  Rows<Zero, kHasZeros ? kRowGroups : 0> zeros;
  u64 barrier;

  INLINE void open() {
    if constexpr (kHasCopyEngine) {
      if (threadIdx.x == 0)
        asm volatile("mbarrier.init.shared.b64 [%0], 1; fence.proxy.async.shared::cta;" :: "r"(in_shared(&barrier)) : "memory");
    }
  }
  INLINE void load(const Stored& first, int rows) {
    if (kHasCopyEngine && threadIdx.x > 0) return;
    bytes.load(first.bytes, rows, in_shared(&barrier));
    scales.load(first.scales, rows, in_shared(&barrier));
    zeros.load(first.zeros, rows, in_shared(&barrier));
    if constexpr (kHasCopyEngine) asm volatile("mbarrier.arrive.shared.b64 _, [%0];" :: "r"(in_shared(&barrier)) : "memory");
    if constexpr (kCopiesAside) asm volatile("cp.async.commit_group;" ::: "memory");
  }
  INLINE Stored await(const Stored& first, u32 turn) const {
    if constexpr (kHasCopyEngine) {
      asm volatile("{ .reg .pred done; AGAIN: mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @!done bra AGAIN; }"
                   :: "r"(in_shared(&barrier)), "r"(turn / kStages % 2) : "memory");
    } else {
      if constexpr (kCopiesAside) {
        if (turn + kStages <= kTurns) asm volatile("cp.async.wait_group %0;" :: "n"(kStages - 1) : "memory");
        else asm volatile("cp.async.wait_all;" ::: "memory");
      }
      __syncthreads();
    }
    return {bytes.copy_of(first.bytes), scales.copy_of(first.scales), zeros.copy_of(first.zeros)};
  }
};
static_assert(sizeof(Stage) == kStageBytes);

struct Matrix { Stored stored; i64 rows, block_rows, first_turn, first_column; };
struct Problem { Matrix matrices[kMatrices]; const T* x; const Gamma* gamma; T* result; i64 rows, columns; };

// The rows that this block takes in one turn. The last blocks may have none.
struct Turn {
  Stored stored;
  int rows, first_column;

  INLINE Turn(const Problem& p, int turn) {
    int which = 0;
#pragma unroll
    for (int later = 1; later < kMatrices; ++later) which += turn >= int(p.matrices[later].first_turn);
    const Matrix& matrix = p.matrices[which];
    const int done = (turn - int(matrix.first_turn)) * kStageRows, first = blockIdx.x * int(matrix.block_rows) + done;
    stored = matrix.stored.from(first);
    rows = min(min(int(matrix.rows) - first, int(matrix.block_rows) - done), kStageRows);
    first_column = int(matrix.first_column) + first;
  }
};

// Gives the first 32 / N threads of a warp its total of the first value, and so on. The threads halve their values at
// each exchange, so N totals take little longer than one.
template <int N, int Left = N / 2> INLINE f32 total_apart(f32 (&values)[N]) {
  if constexpr (Left == 0) {
    combine_members<32 / N>(values[0], [](f32 a, f32 b) { return a + b; });
    return values[0];
  } else {
    const bool is_upper = threadIdx.x & 32 / N * Left;
#pragma unroll
    for (int i = 0; i < Left; ++i) {
      const f32 lower = values[i], upper = values[Left + i];
      values[i] = (is_upper ? upper : lower) + from_partner(is_upper ? lower : upper, 32 / N * Left);
    }
    return total_apart<N, Left / 2>(values);
  }
}

// Puts a warp's total of each value in its column of `to`.
template <int N, int Warps> INLINE void post(f32 (&values)[N], f32 (*to)[Warps]) {
  const f32 total = total_apart(values);
  if (threadIdx.x % (32 / N) == 0) to[threadIdx.x % 32 / (32 / N)][threadIdx.x / 32 % Warps] = total;
}

template <int Warps> INLINE f32 total_of(const f32 (&parts)[Warps]) {
  f32 total = 0;
#pragma unroll
  for (const f32 part : parts) total += part;
  return total;
}

INLINE Stage& stage_of(int turn) {
  extern __shared__ uint4 shared[];
  return reinterpret_cast<Stage*>(shared)[turn % kStages];
}
INLINE void load_turn(const Problem& p, int index) {
  const Turn turn(p, index);
  stage_of(index).load(turn.stored, turn.rows);
}

// A turn's sums are added up during the next one, which hides the wait for them. So the first entry is not used.
using Parts = f32[1 + kTurns][kStageRows * kRows][kTeamThreads / 32];
using Squares = f32[kRows][kThreads / 32];

INLINE void multiply_turns(const Problem& p, const Factor& factor, Parts& parts) {
  const u32 team = threadIdx.x / kTeamThreads;
  f32 sums[kEach * kRows] = {};
#pragma unroll 1
  for (u32 turn = 0; turn < kTurns; ++turn) {
    const Stored copy = stage_of(turn).await(Turn(p, turn).stored, turn);
    post(sums, parts[turn] + team * kEach * kRows);
#pragma unroll
    for (f32& sum : sums) sum = 0;
    // Rows that start alike within a word share the arithmetic of their addresses.
    constexpr int period = kRowBytes % 4 == 0 ? 1 : 2;
#pragma unroll
    for (int each = 0; each < kEach; ++each)
      factor.multiply(copy.from(team * kEach + each / period * period), each % period, sums + each * kRows);
    if (turn + kStages >= kTurns) continue;
    __syncthreads();
    load_turn(p, turn + kStages);
  }
  post(sums, parts[kTurns] + team * kEach * kRows);
}

INLINE void deliver(const Problem& p, const Parameters& parameters, const Parts& parts, const Squares& squares) {
  constexpr int turns = kGates ? kTurns / 2 : kTurns;
#pragma unroll 1
  for (u32 at = threadIdx.x; at < kRows * turns * kStageRows; at += kThreads) {
    const int column = at % kStageRows, index = at / kStageRows % turns, row = at / kStageRows / turns;
    const Turn turn(p, index);
    if (column >= turn.rows || row >= p.rows) continue;
    const f32 scale = kNormalizes ? rsqrtf(total_of(squares[row]) * (1.f / kDepth) + eps()) : 1;
    const auto product_at = [&](int entry) { return op_cast<T>(total_of(parts[1 + entry][column * kRows + row]) * scale); };
    f32 product[] = {product_at(index)};
    if (kGates) product[0] = op_cast<T>(op_cast<T>(gate(product[0])) * product_at(turns + index));
    const int position = row * int(p.columns) + turn.first_column + column;
    if (kKeepsResult) put_exact(p.result[position], product[0]);
    work(parameters, product, position);
  }
}

KERNEL(kThreads, kResidents)(const __grid_constant__ Problem p, const __grid_constant__ Parameters parameters) {
  __shared__ Parts parts;
  __shared__ Squares all_squares;
  if (!kIsSteady) await_earlier();
#pragma unroll 1
  for (int turn = 0; turn < kStages; ++turn) stage_of(turn).open(), load_turn(p, turn);
  Factor factor(p.gamma);
  __syncthreads();
  if (kIsSteady) await_earlier();

  f32 squares[kRows] = {};
  factor.take(p.x, p.rows, squares);
  if (kNormalizes) post(squares, all_squares);
  multiply_turns(p, factor, parts);
  __syncthreads();
  deliver(p, parameters, parts, all_squares);
}
)";

}  // namespace cotan::cuda
