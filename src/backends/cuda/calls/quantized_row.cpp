// The product of one row with block-quantized weights, which is how a model generates a token.
//
// From Hopper on, a card reads 4-bit weights faster than f32 arithmetic gets through them. So a thread rounds one span
// of x to 16-bit integers, keeps that in registers, and multiplies it with that span of many rows of W, two codes with
// each instruction. A block's rows are one run of bytes, which the copy engine streams through a ring of stages:
//
//             thread 0   thread 1   ...
//   team 0  |  span 0  |  span 1  | ... |   `kEach` rows   \  one stage
//   team 1  |  span 0  |  span 1  | ... |   `kEach` rows   /
//
// A block takes half of a processor. So the next product's blocks can fill their rings while this one runs.
#include "backends/cuda/calls/calls.h"
#include "backends/cuda/calls/stored_matrix.h"
#include "backends/cuda/epilogue.h"

namespace cotan::cuda {
namespace {

constexpr std::string_view kStage = R"(
constexpr int kThreads = 32 * kTeamWarps * kTeams, kStageRows = kTeams * kEach;

INLINE u32 in_shared(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// A stage's rows of one stored operand. They keep their place within a vector, since only whole vectors are copied.
template <class Element, int Length> struct Rows {
  static constexpr int kRowSize = Length * sizeof(Element);
  uint4 vectors[(kStageRows * kRowSize + 30) / 16];

  static INLINE u32 skew_of(const Element* first) { return kRowSize % 16 == 0 ? 0 : u64(first) % 16; }
  INLINE const Element* copy_of(const Element* first) const { return (const Element*)((const u8*)vectors + skew_of(first)); }
  INLINE void load(const Element* first, int rows, u32 barrier) {
    if (Length == 0) return;
    const u32 bytes = (skew_of(first) + rows * kRowSize + 15) / 16 * 16;
    asm volatile("mbarrier.expect_tx.shared.b64 [%3], %2;"
                 "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 :: "r"(in_shared(vectors)), "l"((const u8*)first - skew_of(first)), "r"(bytes), "r"(barrier) : "memory");
  }
};

// One thread opens and loads it, and all await it.
struct Stage {
  Rows<u8, kRowBytes> bytes;
  Rows<Scale, kRowGroups> scales;
  Rows<Zero, kHasZeros ? kRowGroups : 0> zeros;
  u64 barrier;

  INLINE void open() {
    asm volatile("mbarrier.init.shared.b64 [%0], 1; fence.proxy.async.shared::cta;" :: "r"(in_shared(&barrier)) : "memory");
  }
  INLINE void load(const Stored& first, int rows) {
    bytes.load(first.bytes, rows, in_shared(&barrier));
    scales.load(first.scales, rows, in_shared(&barrier));
    zeros.load(first.zeros, rows, in_shared(&barrier));
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" :: "r"(in_shared(&barrier)) : "memory");
  }
  INLINE Stored await(const Stored& first, u32 round) const {
    asm volatile("{ .reg .pred done; AGAIN: mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @!done bra AGAIN; }"
                 :: "r"(in_shared(&barrier)), "r"(round % 2) : "memory");
    return {bytes.copy_of(first.bytes), scales.copy_of(first.scales), zeros.copy_of(first.zeros)};
  }
};
static_assert(sizeof(Stage) == kStageBytes);
)";

constexpr std::string_view kRoundedSpan = R"(
// A span of x as multiples of `unit`, in the order that the codes have. What lies past the depth is zero.
struct RoundedSpan {
  u32 pairs[kWords][2];
  f32 unit, totals[kGroups];

  INLINE RoundedSpan(const T* x, int index) {
    constexpr int piece = kDepth * sizeof(T) % 16 == 0 ? 16 / sizeof(T) : 1;
    f32 values[kSpan / piece][piece] = {}, largest = 0x1p-110f;  // which keeps the unit a normal number
#pragma unroll
    for (int k = 0; k < kSpan; k += piece)
      if (kDepth == 32 * kTeamWarps * kSpan || index * kSpan + k < kDepth) load_lanes(values[k / piece], x + index * kSpan + k);
#pragma unroll
    for (int k = 0; k < kSpan; ++k) largest = op_max(largest, fabsf(values[k / piece][k % piece]));
    unit = fmaf(largest, 1 / 32767.f, largest * 0);  // NaN unless all are finite
    const f32 inverse = __frcp_rn(unit);
    // Adding 1.5 * 2^23 leaves the nearest integer in the lowest bits.
    const auto rounded = [&](int k) { return __float_as_uint(fmaf(values[k / piece][k % piece], inverse, 0x1.8p23f)); };
    u32 ones[kWords];
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      const int first = word / kInterleaved * 4 * kInterleaved + word % kInterleaved;
      pairs[word][0] = __byte_perm(rounded(first), rounded(first + kInterleaved), 0x5410);
      pairs[word][1] = __byte_perm(rounded(first + 2 * kInterleaved), rounded(first + 3 * kInterleaved), 0x5410);
      ones[word] = 0x01010101;
    }
#pragma unroll
    for (int group = 0; group < kGroups; ++group) totals[group] = dot(ones, group);
  }

  INLINE f32 dot(const u32 (&codes)[kWords], int group) const {
    i32 sum = 0;
#pragma unroll
    for (int word = group * kWords / kGroups; word < (group + 1) * kWords / kGroups; ++word)
      asm("dp2a.lo.s32.u32 %0, %1, %3, %0; dp2a.hi.s32.u32 %0, %2, %3, %0;"
          : "+r"(sum) : "r"(pairs[word][0]), "r"(pairs[word][1]), "r"(codes[word]));
    return sum;
  }

  INLINE f32 times(const Span& span) const {
    f32 sum = 0;
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      sum = fmaf(fmaf(-(kBias + span.zero), totals[group], dot(span.codes, group)), span.scales[group], sum);
      if (kHasMinimum) sum = fmaf(totals[group], span.minimums[group], sum);
    }
    return sum * unit;
  }
};
)";

constexpr std::string_view kKernel = R"(
// Gives the first 32 / N threads of a warp its total of the first value, and so on. The threads halve their values at
// each exchange, so N totals take little longer than one.
template <int N> INLINE f32 total_apart(f32 (&values)[N]) {
#pragma unroll
  for (int left = N / 2; left > 0; left /= 2) {
    const bool is_upper = threadIdx.x & 32 / N * left;
#pragma unroll
    for (int i = 0; i < left; ++i) {
      const f32 kept = is_upper ? values[left + i] : values[i], given = is_upper ? values[i] : values[left + i];
      values[i] = kept + from_partner(given, 32 / N * left);
    }
  }
  combine_members<32 / N>(values[0], [](f32 a, f32 b) { return a + b; });
  return values[0];
}

KERNEL(kThreads, 1024 / kThreads)(Stored stored, const T* x, T* result, i64 all_rows,
                                  const __grid_constant__ Parameters parameters) {
  extern __shared__ uint4 shared[];
  Stage* stages = reinterpret_cast<Stage*>(shared);
  // A turn's sums are added up during the next one, which hides the wait for them. So the first entry is not used.
  __shared__ f32 parts[1 + (kBlockRows + kStageRows - 1) / kStageRows][kStageRows][kTeamWarps];
  const i64 first_row = i64(blockIdx.x) * kBlockRows;
  const int rows = min(all_rows - first_row, i64(kBlockRows)), turns = (rows + kStageRows - 1) / kStageRows;
  const Stored own = stored.from(first_row);
  const auto load = [&](Stage& stage, int turn) {
    stage.load(own.from(turn * kStageRows), min(rows - turn * kStageRows, kStageRows));
  };
  if (!kIsSteady) await_earlier();
  for (int turn = 0; threadIdx.x == 0 && turn < min(kStages, turns); ++turn) {
    stages[turn].open();
    load(stages[turn], turn);
  }
  __syncthreads();
  if (kIsSteady) await_earlier();

  const u32 team = threadIdx.x / (32 * kTeamWarps), index = threadIdx.x % (32 * kTeamWarps);
  const RoundedSpan factor(x, index);
  f32 sums[kEach] = {};
  const auto post = [&](int entry) {
    const f32 total = total_apart(sums);
    if (index % (32 / kEach) == 0) parts[entry][team * kEach + index % 32 / (32 / kEach)][index / 32] = total;
  };
#pragma unroll 1
  for (u32 turn = 0; turn < turns; ++turn) {
    Stage& stage = stages[turn % kStages];
    const Stored copy = stage.await(own.from(turn * kStageRows), turn / kStages);
    post(turn);
    // Rows that start alike within a word share the arithmetic of their addresses.
    constexpr int period = kRowBytes % 4 == 0 ? 1 : 2;
#pragma unroll
    for (int each = 0; each < kEach; ++each) {
      const Stored first = copy.from(team * kEach + each / period * period);
      sums[each] = factor.times(first.read(each % period, min(index, kSpans - 1u)));
    }
    if (turn + kStages >= turns) continue;
    __syncthreads();
    if (threadIdx.x == 0) load(stage, turn + kStages);
  }
  post(turns);
  __syncthreads();

  for (int row = threadIdx.x; row < rows; row += kThreads) {
    f32 sum = 0;
#pragma unroll
    for (const f32 part : parts[1 + row / kStageRows][row % kStageRows]) sum += part;
    const f32 product[] = {op_cast<T>(sum)};
    if (kKeepsResult) put_exact(result[first_row + row], product[0]);
    work(parameters, product, first_row + row);
  }
}
)";

constexpr int kCopyEngineArchitecture = 90;
constexpr int kRoundedBits = 16;
constexpr int kLongestSpan = 32, kShortestSpan = 16;  // a shorter one may not fill its words
constexpr int kMostWarps = 32;
constexpr int kUsualWarps = 8;        // every team loads and rounds x, and more of them start slower than they gain
constexpr int kRingBytes = 60 << 10;  // two blocks fit in the share of L1 that all kernels ask for
constexpr int kMostStageBytes = 32 << 10;
constexpr int kMostParts = 1024;  // sums of one warp for one row, which a block keeps until its end

/// How a block is laid out.
struct Ring {
  int team_warps, teams;
  int each = 4;
  std::array<int64_t, 3> row_bytes;

  int64_t stage_bytes() const {
    int64_t vectors = 1;  // the barrier
    for (const int64_t bytes : row_bytes) vectors += (teams * each * bytes + 2 * (kVectorBytes - 1)) / kVectorBytes;
    return vectors * kVectorBytes;
  }
  int64_t stages() const { return std::max<int64_t>(kRingBytes / stage_bytes(), 2); }
};

/// An even number that gives every processor as many blocks, and as few as can be.
int64_t rows_for_each_block(int64_t rows, const Ring& ring, int processors) {
  const int64_t most_at_once = int64_t{kMostParts} / ring.team_warps * processors;
  const int64_t blocks = (rows + most_at_once - 1) / most_at_once * processors;
  return (rows + 2 * blocks - 1) / (2 * blocks) * 2;
}

}  // namespace

bool multiply_if_one_row(Site& site) {
  const CardFacts& card = site.setting.facts;
  const Shape& shape = site.node().results[0].shape;
  const bool may_round = attributes<QuantizedAttributes>(site.node()).activation_bits <= kRoundedBits;
  if (shape[0] > 1 || !may_round || card.architecture < kCopyEngineArchitecture) return false;
  auto [reader, row_bytes, definitions, arguments] = stored_matrix(site, kLongestSpan);
  if (!reader.levels.empty() || reader.weights < kShortestSpan || reader.spans > 32 * kMostWarps) return false;
  // The copy engine takes whole vectors, and would read past an operand that ends within one.
  if (std::ranges::any_of(row_bytes, [&](int64_t bytes) { return shape[1] * bytes % kVectorBytes != 0; })) return false;

  const auto team_warps = static_cast<int>((reader.spans + 31) / 32);
  Ring ring{.team_warps = team_warps, .teams = std::max(kUsualWarps / team_warps, 1), .row_bytes = row_bytes};
  if (ring.stage_bytes() > kMostStageBytes) ring.each = 2;
  const auto shared_bytes = static_cast<int>(ring.stages() * ring.stage_bytes());
  if (shared_bytes + 2 * kMostParts * sizeof(float) > static_cast<size_t>(card.shared_bytes)) return false;
  const int64_t block_rows = rows_for_each_block(shape[1], ring, card.processors);
  const bool is_steady = std::ranges::all_of(
      arguments, [&](const Argument& stored) { return stored.buffer == kNoBuffer || site.is_steady(stored.buffer); });

  const PrintedEpilogue epilogue = print_epilogue(site, 1);
  definitions.number("kTeamWarps", team_warps).number("kTeams", ring.teams).number("kEach", ring.each);
  definitions.number("kStages", ring.stages())
      .number("kStageBytes", ring.stage_bytes())
      .number("kBlockRows", block_rows);
  definitions.number("kInterleaved", reader.interleaved).number("kBias", reader.bias);
  definitions.number("kHasZeros", row_bytes[2] > 0).number("kIsSteady", is_steady);
  definitions.number("kLanes", 1).number("kKeepsResult", site.step.keeps_result).line(epilogue.text);
  arguments.insert(arguments.end(), {site.operand(0), site.step.keeps_result ? site.result() : Argument(), shape[1]});
  arguments.insert(arguments.end(), epilogue.arguments.begin(), epilogue.arguments.end());
  site.launch(definitions.line(kStage).line(kRoundedSpan).before(kKernel),
              {(shape[1] + block_rows - 1) / block_rows, 32 * team_warps * ring.teams, shared_bytes}, arguments);
  return true;
}

}  // namespace cotan::cuda
