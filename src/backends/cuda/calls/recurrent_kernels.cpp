// One loop over the steps serves both passes, which differ only in their cells (recurrent_cells.cpp).
#include "backends/cuda/calls/recurrent_kernels.h"

#include "backends/cuda/calls/fragments.h"

namespace cotan::cuda {
namespace {

// A warp loads a chunk of a tile as one vector for each lane: four for each of eight rows. The order along the depth is
// free as long as the weights agree, so that vector is the second operand of two tensor core products as it comes.
// Without tensor cores the layout is the same, and a word is one f32.
constexpr std::string_view kLayout = R"(
constexpr int kWarps = kThreads / 32, kLanes = 16 / sizeof(Passed), kWordLanes = kLanes / 4;
constexpr int kSums = kIsBackward ? 1 : kGates, kPassed = kIsBackward ? kGates : 1;  // for each unit
constexpr int kDepth = kTeam * kPassed * kUnits;                                     // in that order
constexpr int kVectors = 2 * kStrips * kChunks, kTileVectors = kSplits * kChunks * 32;
constexpr u32 kMark = ~0u;  // a NaN in every type

// A thread has the sums `line` and `line + 8` of each strip, and one `part` of each chunk. The tensor cores choose
// which. Otherwise neighbours share a part, so that they read the same words of shared memory.
struct Share {
  int lane = threadIdx.x % 32, split = threadIdx.x / 32 % kSplits;
  int line = kHasTensorCores ? lane / 4 : lane % 8, part = kHasTensorCores ? lane % 4 : lane / 8;
  int first_sum = threadIdx.x / 32 / kSplits * kStrips * 16 + line;
};

INLINE u32 word_of(f32 low, f32 high) {
  if constexpr (kWordLanes == 2) return pack<Passed>(low, high); else return __float_as_uint(low);
}
)";

constexpr std::string_view kSetup = R"(
KERNEL(kThreads)(const T* weights, uint4* packed, uint4* ring, i64 ring_vectors) {
  const int vector = blockIdx.x % kVectors, member = blockIdx.x / kVectors % kTeam;
  weights += i64(blockIdx.x / kVectors / kTeam) * kGates * kWidth * kWidth;
  const auto weight = [&](int sum, int depth) {
    const int own = member * kUnits + sum % kUnits, other = depth / (kPassed * kUnits) * kUnits + depth % kUnits;
    if (sum >= kSums * kUnits || own >= kWidth || other >= kWidth) return 0.f;
    return held(kIsBackward ? weights[i64(depth / kUnits % kGates * kWidth + other) * kWidth + own]
                            : weights[i64(sum / kUnits * kWidth + own) * kWidth + other]);
  };
  const Share share;
  const int chunk = share.split * kChunks + vector / 2 / kStrips, strip = vector / 2 % kStrips;
  u32 words[4];
#pragma unroll
  for (int word = 0; word < 4; ++word) {
    const int sum = share.first_sum + strip * 16 + word % 2 * 8;
    const int depth = (chunk * 4 + share.part) * kLanes + (vector % 2 * 2 + word / 2) * kWordLanes;
    words[word] = word_of(weight(sum, depth), weight(sum, depth + kWordLanes - 1));
  }
  packed[thread_in_grid()] = {words[0], words[1], words[2], words[3]};
  for (i64 at = thread_in_grid(); at < ring_vectors; at += i64(gridDim.x) * kThreads) ring[at] = {kMark, kMark, kMark, kMark};
}
)";

constexpr std::string_view kMemories = R"(
constexpr int kCells = (kRows * kUnits + kThreads - 1) / kThreads;  // of a thread, in a tile
constexpr int kPartialStride = kWarps / kSplits * kStrips * 16 + 4;  // whose rows then begin in different banks

// In shared memory, counted in vectors.
constexpr int kStagedStart = kNear * kThreads;
constexpr int kSlotStart = kStagedStart + (kHasTensorCores ? 0 : kWindow * kThreads);
constexpr int kPartialStart = kSlotStart + (kTeam == 1 ? kTiles * kTileVectors : 0);
constexpr int kStateStart = kPartialStart + kSplits * kRows * kPartialStride / 4;
static_assert((kStateStart + kTiles * kCells * kThreads / 2) * 16 == kSharedBytes);

INLINE uint4* in_shared(int start) {
  extern __shared__ uint4 vectors[];
  return vectors + start;
}
INLINE f32* partials(int split, int row) {
  return reinterpret_cast<f32*>(in_shared(kPartialStart)) + (split * kRows + row) * kPartialStride;
}

INLINE uint4 peek(const uint4* from) {
  if constexpr (kTeam == 1) return *from;
  uint4 x;
  asm volatile("ld.relaxed.gpu.global.v4.u32 {%0,%1,%2,%3}, [%4];" : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w) : "l"(from) : "memory");
  return x;
}
INLINE void post_if(bool is_wanted, u32* to, u32 word) {
  if constexpr (kTeam > 1)  // the compiler would branch around each
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p st.relaxed.gpu.global.u32 [%0], %1; }" :: "l"(to), "r"(word), "r"(u32(is_wanted)) : "memory");
  else if (is_wanted) *to = word;
}
INLINE void fence() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

struct Weights {
  const uint4* packed;
  uint4 held[kHeld];

  INLINE Weights(const uint4* own) : packed(own + threadIdx.x) {
#pragma unroll
    for (int vector = 0; vector < kHeld; ++vector) held[vector] = packed[vector * kThreads];
#pragma unroll 4
    for (int vector = 0; vector < kNear; ++vector) near(vector) = packed[(kHeld + vector) * kThreads];
  }
  static INLINE uint4& near(int vector) { return in_shared(0)[vector * kThreads + threadIdx.x]; }
  INLINE uint4 operator[](int vector) const {
    if (vector < kHeld) return held[vector % kHeld];
    return vector < kHeld + kNear ? near(vector - kHeld) : packed[vector * kThreads];
  }
};
)";

// A warp's `Sums` over its chunks. Each `total` is of the row 2 * part and the next.
constexpr std::string_view kTensorSums = R"(
struct Sums {
  static constexpr int kChains = kStrips < 4 ? 2 : 1;  // so that a product need not wait for the one before
  f32 sums[kStrips][kChains][4] = {};

  INLINE void stage(const uint4 (&)[kWindow]) {}
  INLINE void add(const Weights& weights, int chunk, uint4 values) {
    const u32 words[4] = {values.x, values.y, values.z, values.w};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        const uint4 own = weights[(chunk * kStrips + strip) * 2 + half];
        const u32 fragment[4] = {own.x, own.y, own.z, own.w};
        multiply_fragments<Passed>(sums[strip][half % kChains], fragment, words + 2 * half);
      }
    }
  }
  INLINE float2 total(int strip, int half) {
    const f32 *first = sums[strip][0] + 2 * half, *last = sums[strip][kChains - 1] + 2 * half;
    return kChains == 1 ? float2{first[0], first[1]} : float2{first[0] + last[0], first[1] + last[1]};
  }
};
)";

constexpr std::string_view kPlainSums = R"(
struct Sums {
  f32 sums[kStrips][2][8] = {};

  static INLINE uint4* staged(int slot) { return in_shared(kStagedStart) + slot * kThreads + threadIdx.x / 32 * 32; }
  INLINE void stage(const uint4 (&window)[kWindow]) {
#pragma unroll
    for (int slot = 0; slot < kWindow; ++slot) staged(slot)[threadIdx.x % 32] = window[slot];
    __syncwarp();
  }
  INLINE void add(const Weights& weights, int chunk, uint4) {
    uint4 own[kStrips][2];
#pragma unroll
    for (int vector = 0; vector < 2 * kStrips; ++vector) own[vector / 2][vector % 2] = weights[chunk * kStrips * 2 + vector];
    const auto step = [](f32& sum, u32 a, u32 b) { sum = fmaf(__uint_as_float(a), __uint_as_float(b), sum); };
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const uint4 values = staged(chunk % kWindow)[row * 4 + Share().part];
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        f32 &low = sums[strip][0][row], &high = sums[strip][1][row];
        const uint4 first = own[strip][0], second = own[strip][1];
        step(low, first.x, values.x), step(high, first.y, values.x), step(low, first.z, values.y), step(high, first.w, values.y);
        step(low, second.x, values.z), step(high, second.y, values.z), step(low, second.z, values.w), step(high, second.w, values.w);
      }
    }
  }
  // Adds up the four parts. In each of two rounds, a thread gives half of its rows away.
  INLINE float2 total(int strip, int half) {
    f32 (&rows)[8] = sums[strip][half];
#pragma unroll
    for (int kept = 4; kept >= 2; kept /= 2) {
      const bool is_upper = threadIdx.x & kept * 4;
#pragma unroll
      for (int row = 0; row < 4; ++row) {
        if (row >= kept || row >= kRows) continue;
        const f32 given = is_upper ? rows[row] : rows[row + kept];
        rows[row] = (is_upper ? rows[row + kept] : rows[row]) + from_partner(given, kept * 4);
      }
    }
    return {rows[0], rows[1]};
  }
};
)";

constexpr std::string_view kProduct = R"(
// Loads again whatever still has the mark, which is the largest word.
INLINE void await(uint4 (&window)[kWindow], const uint4* from) {
  for (;;) {
    u32 largest[kWindow], overall = 0;
#pragma unroll
    for (int slot = 0; slot < kWindow; ++slot) {
      largest[slot] = max(max(window[slot].x, window[slot].y), max(window[slot].z, window[slot].w));
      overall = max(overall, largest[slot]);
    }
    if (!__any_sync(~0u, overall == kMark)) return;
#pragma unroll
    for (int slot = 0; slot < kWindow; ++slot)
      if (largest[slot] == kMark) window[slot] = peek(from + slot * 32);
  }
}

// Waits for a tile's values, and leaves their product with this member's weights in `partials`.
INLINE void multiply(const Weights& weights, const uint4* tile) {
  const Share share;
  const uint4* own = tile + share.split * kChunks * 32 + share.lane;
  const auto order = [&](int chunk) {
    const int depth = ((share.split * kChunks + chunk) * 4 + share.lane % 4) * kLanes;
    return chunk < kChunks && share.lane / 4 < kRows && depth < kDepth ? peek(own + chunk * 32) : uint4{};
  };
  uint4 window[kWindow];
#pragma unroll
  for (int slot = 0; slot < kWindow; ++slot) window[slot] = order(slot);
  Sums sums;
#pragma unroll
  for (int first = 0; first < kChunks; first += kWindow) {
    if constexpr (kTeam > 1) await(window, own + first * 32);
    sums.stage(window);
#pragma unroll
    for (int slot = 0; slot < kWindow; ++slot) {
      if (first + slot < kChunks) sums.add(weights, first + slot, window[slot]);
      window[slot] = order(first + slot + kWindow);
    }
    __syncwarp();
  }
  f32* to = partials(share.split, 2 * share.part) + share.first_sum;
#pragma unroll
  for (int line = 0; line < 2 * kStrips; ++line) {
    const float2 pair = sums.total(line / 2, line % 2);
    if (2 * share.part < kRows) to[line * 8] = pair.x;
    if (2 * share.part + 1 < kRows) to[kPartialStride + line * 8] = pair.y;
  }
}
)";

// Step s reads slot s and writes the next. A member that has read all of slot s knows that the others are done with the
// one before, and marks its words there again. Nobody looks at those until the ring has come round, and by then the
// writer has passed a fence, and the reader, after seeing a later value of that writer's, one of its own.
constexpr std::string_view kSteps = R"(
constexpr int kFenceSteps = (kSlots - 4) / 2;
constexpr int kLookahead = 4;  // the steps that it takes operands to come from the card's memory

// A tile's cells go to the threads in turn, row by row.
struct Seat {
  int cell;
  u32 number = cell * kThreads + threadIdx.x, unit = number % kUnits;
  bool exists = (cell + 1) * kThreads <= kRows * kUnits || number < kRows * kUnits;
  bool has_work = exists || number / 32 * 32 < kRows * kUnits;  // the same in a whole warp
  u32 row = exists ? number / kUnits : 0;

  INLINE State& state(int tile) const {
    return reinterpret_cast<State*>(in_shared(kStateStart))[tile * kCells * kThreads + number];
  }
  INLINE void gather(f32 (&sums)[kSums]) const {
    const f32* from = partials(0, row) + unit;
#pragma unroll
    for (int sum = 0; sum < kSums; ++sum) {
      sums[sum] = from[sum * kUnits];
#pragma unroll
      for (int split = 1; split < kSplits; ++split) sums[sum] += from[split * kRows * kPartialStride + sum * kUnits];
    }
  }
};

struct Member {
  uint4* ring;
  u32 rows, first_row;
  u32 index = blockIdx.x % kTeam, team = blockIdx.x / kTeam, direction = team % kDirections;

  INLINE uint4* slot(u32 step, u32 tile) const {
    if constexpr (kTeam == 1) return in_shared(kSlotStart) + tile * kTileVectors;
    return ring + ((team * kSlots + step % kSlots) * kTiles + tile) * kTileVectors;
  }

  INLINE Place place(u32 tile, const Seat& seat) const {
    const u32 row = first_row + (team / kDirections * kTiles + tile) * kRows + seat.row, unit = index * kUnits + seat.unit;
    return {rows * kDirections, min(row, rows - 1) * kDirections + direction, min(unit, kWidth - 1u),
            seat.exists && row < rows && unit < kWidth};
  }

  INLINE void post(uint4* slot, const Seat& seat, int gate, u32 word) const {
    const u32 depth = (index * kPassed + gate) * kUnits + seat.unit;
    const u32 offset = (depth / (4 * kLanes) * 8 + seat.row) * 16 + depth / kWordLanes % 16;
    post_if(seat.exists && threadIdx.x % kWordLanes == 0, reinterpret_cast<u32*>(slot) + offset, word);
  }

  // Rounding to 16 bits never gives the mark.
  INLINE void pass_on(uint4* slot, const Seat& seat, const f32* values, bool is_live) const {
    u32 words[kPassed];
#pragma unroll
    for (int gate = 0; gate < kPassed; ++gate) {
      const f32 value = is_live ? values[gate] : 0;
      words[gate] = kWordLanes == 2 ? word_of(value, from_partner(value, 1)) : min(word_of(value, 0), kMark - 1);
    }
#pragma unroll
    for (int gate = 0; gate < kPassed; ++gate) post(slot, seat, gate, words[gate]);
  }
};

struct Arguments { Tensors tensors; const i32* lengths; const uint4* packed; uint4* ring; i64 steps, rows, first_row, reverse; };

KERNEL(kThreads, 1)(const Arguments arguments) {
  const Tensors tensors = arguments.tensors;
  const Member member{arguments.ring, u32(arguments.rows), u32(arguments.first_row)};
  const int steps = arguments.steps;
  const bool descends = (arguments.reverse || member.direction == 1) != bool(kIsBackward);
  const auto time_of = [&](int step) { return descends ? max(steps - 1 - step, 0) : min(step, steps - 1); };
  const auto passer = [&](int step, int tile, const Seat& seat, const Place& place) {
    return [&member, &seat, &place, slot = member.slot(step, tile)](const f32* values, bool is_live) {
      member.pass_on(slot, seat, values, is_live && place.is_real);
    };
  };

  Cell cells[kCells];
#pragma unroll 1
  for (int tile = 0; tile < kTiles; ++tile) {
#pragma unroll
    for (int cell = 0; cell < kCells; ++cell) {
      const Seat seat{cell};
      const Place place = member.place(tile, seat);
      seat.state(tile) = cells[cell].begin(tensors, place, steps, passer(0, tile, seat, place));
    }
  }
  const Weights weights(arguments.packed + i64(member.direction * kTeam + member.index) * kVectors * kThreads);
  __syncthreads();

  // After the last step there is one more product, which the first state's cotangent needs.
#pragma unroll 1
  for (int step = 0; step <= steps; ++step) {
    const int time = time_of(step), later = time_of(step + kLookahead);
#pragma unroll 1
    for (int tile = 0; tile < kTiles; ++tile) {
      int length[kCells];
#pragma unroll
      for (int cell = 0; cell < kCells; ++cell) {
        const Place place = member.place(tile, {cell});
        cells[cell].fetch(tensors, place, time, later);
        length[cell] = arguments.lengths ? arguments.lengths[place.sequence / kDirections] : steps;
      }
      if (kIsBackward || step < steps) multiply(weights, member.slot(step, tile));
      __syncthreads();
#pragma unroll
      for (int cell = 0; cell < kCells; ++cell) {
        const Seat seat{cell};
        if (!seat.has_work) continue;
        const Place place = member.place(tile, seat);
        const State old = seat.state(tile);
        f32 sums[kSums];
        seat.gather(sums);
        if (step == steps) {
          if (place.is_real) cells[cell].end(tensors, place, steps, sums, old);
          continue;
        }
        seat.state(tile) = cells[cell].step(tensors, place, time, time < length[cell], sums, old, passer(step + 1, tile, seat, place));
#pragma unroll
        for (int gate = 0; gate < kPassed; ++gate)
          if (kTeam > 1) member.post(member.slot(step + kSlots - 1, tile), seat, gate, kMark);
      }
      if (kTeam > 1 && tile == kTiles - 1 && u32(step + 1) % kFenceSteps == 0) fence();
      __syncthreads();
    }
  }
}
)";

/// What the layout of the weights depends on.
Definitions define_layout(const RecurrentPass& pass, const RecurrentPlan& plan) {
  Definitions definitions;
  definitions.type("T", pass.dtype).type("Passed", plan.has_tensor_cores ? pass.dtype : DType::F32);
  definitions.number("kHasTensorCores", plan.has_tensor_cores).number("kThreads", RecurrentPlan::kThreads);
  definitions.number("kIsBackward", pass.is_backward).number("kGates", gate_count(pass.cell));
  definitions.number("kWidth", pass.sizes.width).number("kUnits", plan.units).number("kTeam", plan.team);
  definitions.number("kSplits", plan.splits).number("kStrips", plan.strips).number("kChunks", plan.chunks);
  return definitions.line(kLayout);
}

}  // namespace

std::string recurrent_setup_source(const RecurrentPass& pass, const RecurrentPlan& plan) {
  return define_layout(pass, plan).before(kSetup);
}

std::string recurrent_steps_source(const RecurrentPass& pass, const RecurrentPlan& plan) {
  Definitions definitions = define_layout(pass, plan);
  definitions.number("kDirections", pass.sizes.directions);
  definitions.number("kTiles", plan.tiles).number("kRows", plan.rows).number("kSlots", RecurrentPlan::kSlots);
  definitions.number("kWindow", plan.window).number("kHeld", plan.held).number("kNear", plan.near);
  definitions.number("kSharedBytes", plan.shared_bytes);
  definitions.line(kMemories);
  plan.has_tensor_cores ? definitions.line(kFragments).line(kTensorSums) : definitions.line(kPlainSums);
  definitions.line(kProduct).line(recurrent_cell_source(pass));
  return definitions.before(kSteps);
}

}  // namespace cotan::cuda
