// Attention over a cache. The live length is read on the card, so one captured graph serves every length.
#include "ops/cached_attention.h"

#include <numeric>

#include "backends/cuda/calls/attention_kernels.h"
#include "backends/cuda/calls/calls.h"

namespace cotan::cuda {
namespace {

// What all three kernels begin with. `Kept` is the cache's type.
constexpr std::string_view kStep = R"(
struct Heads { const T* data; i64 strides[4]; };  // [B, S, H, D]

struct Step {
  Kept* cache;
  Heads q, k, v;
  const i32 *starts, *counts;
  const Angle *cos, *sin;
  T* y;
  i64 places, capacity, window;

  // The keys of a head, or with `side` 1 its values.
  INLINE Kept* lines(i64 batch, int side, int key_head) const {
    return cache + ((batch * 2 + side) * kKeyHeads + key_head) * capacity * kDepth;
  }

  INLINE f32 element(const Heads& of, bool is_rotated, i64 batch, int place, int head, int at) const {
    const T* line = of.data + batch * of.strides[0] + place * of.strides[1] + head * of.strides[2];
    const f32 own = held(line[at * of.strides[3]]);
    if (kPairs == 0 || !is_rotated || at >= 2 * kPairs) return own;
    const bool is_second = kInterleaved ? at % 2 : at >= kPairs;
    const int partner = kInterleaved ? at ^ 1 : is_second ? at - kPairs : at + kPairs;
    const i64 angle = (batch * places + place) * kPairs + (kInterleaved ? at / 2 : min(at, partner));
    const f32 turned = held(line[partner * of.strides[3]]) * held(sin[angle]);
    return op_cast<T>(own * held(cos[angle]) + (is_second ? turned : -turned));
  }
};
)";

// One token for each row. A block has up to four query heads that share their keys, and every `splits`th turn of those
// keys. A team of threads takes whole keys, of which each thread has eight elements:
//
//               member 0   member 1   ...
//   team 0    | 8 of D   | 8 of D   | ... |    key 0, and keys `kTeams`, 2 `kTeams` and 3 `kTeams`
//   team 1    |          |          |     |    key 1, and so on
//
// The first turn's keys and values are in registers before the kernel ahead has ended. The new ones never come from the
// cache, so no block waits for their write. If several blocks had keys, the last to finish merges their sums.
// As with projections, every processor has a block, also if that has no keys.
constexpr std::string_view kOneToken = R"(
constexpr int kTeams = 256 / kMembers, kEach = kTurn / kTeams, kGroupBlocks = (kSharing + kBlockHeads - 1) / kBlockHeads;
using Part = f32[8 / kPiece][kPiece];  // a member's elements of one head

INLINE int place_of(int piece) { return (piece * kMembers + threadIdx.x % kMembers) * kPiece; }
template <class Element> INLINE void load_part(Part& part, const Element* line, bool is_there = true) {
#pragma unroll
  for (int piece = 0; piece < 8 / kPiece; ++piece) {
    for (f32& element : part[piece]) element = 0;
    if (is_there && (kDepth == 8 * kMembers || place_of(piece) < kDepth)) load_lanes(part[piece], line + place_of(piece));
  }
}
template <class Visit> INLINE void for_each_element(Visit visit) {
#pragma unroll
  for (int at = 0; at < 8; ++at) visit(at / kPiece, at % kPiece);
}
template <class Combine> INLINE void combine_teams_of_warp(f32& x, Combine combine) {
#pragma unroll
  for (int distance = kMembers; distance < 32; distance *= 2) x = combine(x, from_partner(x, distance));
}

// Weights are exp(score - shift_of(largest)).
INLINE f32 shift_of(f32 largest) { return largest == -infinity() ? 0 : largest; }

struct alignas(16) Partial { f32 sums[kBlockHeads][kDepth], largest[kBlockHeads], total[kBlockHeads]; };

// One element of several partials together. The loads of a batch are in flight at once.
template <int Batch> struct Merged {
  f32 sum = 0, largest = -infinity(), total = 0;

  INLINE Merged(const Partial* partials, int count, int head, int at) {
    for (int first = 0; first < count; first += Batch) {
      f32 sums[Batch], largests[Batch], totals[Batch];
      const f32 before = largest;
#pragma unroll
      for (int i = 0; i < Batch; ++i) {
        const Partial& partial = partials[min(first + i, count - 1)];
        sums[i] = partial.sums[head][at], totals[i] = partial.total[head];
        largests[i] = first + i < count ? partial.largest[head] : -infinity();
        largest = op_max(largest, largests[i]);
      }
      const f32 shift = shift_of(largest), rescale = __expf(before - shift);
      sum *= rescale, total *= rescale;
#pragma unroll
      for (int i = 0; i < Batch; ++i) {
        const f32 weight = __expf(largests[i] - shift);
        sum = fmaf(weight, sums[i], sum), total = fmaf(weight, totals[i], total);
      }
    }
  }
  INLINE f32 result() const { return total == 0 ? 0 : sum / total; }
};

// One head's softmax so far. `largest` is the whole warp's, and the sums are the team's.
struct Running {
  Part sums = {};
  f32 largest = -infinity(), total = 0;

  // `visible` counts the keys from the team's first on.
  INLINE void add(const f32* query, const Part (&keys)[kEach], const Part (&values)[kEach], int visible) {
    Part q;
    load_part(q, query);
    f32 scores[kEach] = {};
    const f32 before = largest;
#pragma unroll
    for (int each = 0; each < kEach; ++each) {
      for_each_element([&](int piece, int k) { scores[each] = fmaf(q[piece][k], keys[each][piece][k], scores[each]); });
      combine_members<kMembers>(scores[each], [](f32 a, f32 b) { return a + b; });
      scores[each] *= scale();
      if (cap() > 0) scores[each] = cap() * tanhf(scores[each] / cap());
      if (each * kTeams >= visible) scores[each] = -infinity();
      largest = op_max(largest, scores[each]);
    }
    combine_teams_of_warp(largest, [](f32 a, f32 b) { return op_max(a, b); });
    const f32 shift = shift_of(largest), rescale = __expf(before - shift);
    total *= rescale;
    for_each_element([&](int piece, int k) { sums[piece][k] *= rescale; });
#pragma unroll
    for (int each = 0; each < kEach; ++each) {
      const f32 weight = __expf(scores[each] - shift);
      total += weight;
      for_each_element([&](int piece, int k) { sums[piece][k] = fmaf(weight, values[each][piece][k], sums[piece][k]); });
    }
  }

  INLINE void post(Partial& to, int head) {
    const auto plus = [](f32 a, f32 b) { return a + b; };
    combine_teams_of_warp(total, plus);
    to.largest[head] = largest, to.total[head] = total;
    for_each_element([&](int piece, int k) {
      combine_teams_of_warp(sums[piece][k], plus);
      if (threadIdx.x % 32 < kMembers && place_of(piece) < kDepth) to.sums[head][place_of(piece) + k] = sums[piece][k];
    });
  }
};

// The bound is above the block's 256 threads, so as to leave registers for a block of the kernel before or after.
KERNEL(384)(const __grid_constant__ Step p, Partial* partials, u32* arrivals, i64 units, i64 splits) {
  __shared__ __align__(16) f32 fresh[kBlockHeads + 2][kDepth];  // the queries, the key and the value
  __shared__ Partial by_warp[8];
  const u32 split = blockIdx.x / u32(units), unit = blockIdx.x % u32(units), batch = unit / kGroupBlocks / kKeyHeads;
  const int key_head = unit / kGroupBlocks % kKeyHeads, first_head = key_head * kSharing + unit % kGroupBlocks * kBlockHeads;
  const int heads = min(kBlockHeads, (key_head + 1) * kSharing - first_head);
  if (!kIsSteady) await_earlier();
  const bool is_inside = p.starts[batch] >= 0 && p.starts[batch] < p.capacity;
  const int position = is_inside ? p.starts[batch] : 0, begin = max(position - int(p.window) + 1, 0);
  const int busy = min((position - begin) / kTurn + 1, int(splits)), stride = splits * kTurn;

  Kept *all_keys = p.lines(batch, 0, key_head), *all_values = p.lines(batch, 1, key_head);
  Part keys[kEach], values[kEach];
  const auto load = [&](int first) {
#pragma unroll
    for (int each = 0; each < kEach; ++each) {
      const i64 slot = first + each * kTeams, next = (slot + stride) * kDepth + threadIdx.x % kMembers * 8;
      load_part(keys[each], all_keys + slot * kDepth, slot < position);
      load_part(values[each], all_values + slot * kDepth, slot < position);
      if (next < i64(position) * kDepth)
        asm volatile("prefetch.global.L2 [%0]; prefetch.global.L2 [%1];" :: "l"(all_keys + next), "l"(all_values + next));
    }
  };
  const int team = threadIdx.x / kMembers;
  if (split < busy) load(begin + split * kTurn + team);
  if (kIsSteady) await_earlier();

  const bool is_live = is_inside && p.counts[batch] > 0;
  constexpr int elements = (kBlockHeads + 2) * kDepth;
  f32 staged[(elements + 255) / 256];
#pragma unroll
  for (int turn = 0; turn * 256 < elements; ++turn) {
    const int at = min(turn * 256 + threadIdx.x, elements - 1u), line = at / kDepth;
    staged[turn] = line < kBlockHeads ? p.element(p.q, true, batch, 0, first_head + min(line, heads - 1), at % kDepth)
                                      : op_cast<Kept>(p.element(line == kBlockHeads ? p.k : p.v, line == kBlockHeads, batch, 0, key_head, at % kDepth));
  }
#pragma unroll
  for (int turn = 0; turn * 256 < elements; ++turn)
    if (const int at = turn * 256 + threadIdx.x; at < elements) fresh[at / kDepth][at % kDepth] = staged[turn];
  __syncthreads();
  if (split >= busy) return;  // only now, when the next kernel's blocks have been placed
  T* y = p.y + (i64(batch) * kKeyHeads * kSharing + first_head) * kDepth;
  if (!is_live) {
    for (int at = threadIdx.x; at < heads * kDepth; at += 256) put(y[at], 0.f);
    return;
  }
  if (split == 0 && unit % kGroupBlocks == 0 && threadIdx.x < kDepth) {
    put_exact(all_keys[i64(position) * kDepth + threadIdx.x], fresh[kBlockHeads][threadIdx.x]);
    put_exact(all_values[i64(position) * kDepth + threadIdx.x], fresh[kBlockHeads + 1][threadIdx.x]);
  }

  Running running[kBlockHeads];
#pragma unroll 1
  for (int first = begin + split * kTurn;;) {
#pragma unroll
    for (int each = 0; each < kEach; ++each) {
      if (first + team + each * kTeams != position) continue;
      load_part(keys[each], fresh[kBlockHeads]);
      load_part(values[each], fresh[kBlockHeads + 1]);
    }
#pragma unroll
    for (int head = 0; head < kBlockHeads; ++head) running[head].add(fresh[head], keys, values, position + 1 - first - team);
    if ((first += stride) > position) break;
    load(first + team);
  }
#pragma unroll
  for (int head = 0; head < kBlockHeads; ++head) running[head].post(by_warp[threadIdx.x / 32], head);
  __syncthreads();

  partials += i64(unit) * splits;
  for (int at = threadIdx.x; at < heads * kDepth; at += 256) {
    const int head = at / kDepth;
    const Merged<8> block(by_warp, 8, head, at % kDepth);
    if (busy == 1) {
      put(y[at], block.result());
      continue;
    }
    partials[split].sums[head][at % kDepth] = block.sum;
    if (at % kDepth == 0) partials[split].largest[head] = block.largest, partials[split].total[head] = block.total;
  }
  if (busy == 1 || !is_last_to_arrive(arrivals + unit, busy)) return;
  for (int at = threadIdx.x; at < heads * kDepth; at += 256) put(y[at], Merged<16>(partials, busy, at / kDepth, at % kDepth).result());
}
)";

// Before the tiles: rotates the queries, writes the cache, and clears y, whose padding the tiles leave alone.
constexpr std::string_view kWriting = R"(
KERNEL(256)(const __grid_constant__ Step p, T* queries, i64 count) {
  constexpr int heads = kKeyHeads * kSharing, lines = heads + 2 * kKeyHeads;
  const i64 index = thread_in_grid(), token = index / kDepth / lines, batch = token / p.places;
  const int at = index % kDepth, line = index / kDepth % lines, place = token % p.places;
  await_earlier();
  if (index >= count) return;
  if (line < heads) {
    put(queries[(token * heads + line) * kDepth + at], p.element(p.q, true, batch, place, line, at));
    put(p.y[(token * heads + line) * kDepth + at], 0.f);
    return;
  }
  const i64 slot = i64(p.starts[batch]) + place;
  if (place >= p.counts[batch] || slot < 0 || slot >= p.capacity) return;
  const int side = (line - heads) / kKeyHeads, key_head = (line - heads) % kKeyHeads;
  put(p.lines(batch, side, key_head)[slot * kDepth + at], p.element(side == 0 ? p.k : p.v, side == 0, batch, place, key_head, at));
}
)";

// Plain attention, on the part of the cache that is live in the block's row.
constexpr std::string_view kTiles = R"(
KERNEL(kWarps * 32)(const __grid_constant__ Step step, T* queries) {
  constexpr int heads = kKeyHeads * kSharing;
  const Place place(step.places, heads, 0, 0, 0, true);
  await_earlier();
  const i64 start = step.starts[place.batch], line = step.capacity * kDepth;
  Problem p = {};
  p.heads = heads, p.sharing = kSharing;
  p.queries = min(min(i64(step.counts[place.batch]), step.places), step.capacity - start);
  p.keys = start + p.queries;
  if (place.first >= p.queries || p.keys <= 0) return;
  p.nearest = max(start - step.window + 1, -step.places), p.farthest = start;
  p.q = {queries, {step.places * heads * kDepth, heads * kDepth, kDepth, 1}};
  p.y = p.q, p.y.data = step.y;
  p.k = {step.cache, {2 * kKeyHeads * line, kDepth, line, 1}};
  p.v = p.k, p.v.data += kKeyHeads * line;
  attend(p, step.places);
}
)";

constexpr int64_t kMemberElements = 8, kTeamKeys = 4;  // whose keys and values take 64 of a thread's registers
constexpr int64_t kMostBlockHeads = 4;                 // whose sums take 32 more
constexpr int64_t kMostSplits = 32;                    // one block merges them all

class CachedAttentionLowering {
 public:
  explicit CachedAttentionLowering(Site& site)
      : site_(site),
        options_(attributes<CachedAttentionAttributes>(site.node())),
        q_(site.view(kQueries).shape),
        key_heads_(site.view(kCache).shape[2]),
        capacity_(site.view(kCache).shape[3]),
        window_(std::min(options_.window.value_or(capacity_), capacity_)),
        rotates_(site.step.operands.size() > kCosines) {}

  void run() && {
    const BufferId cache = site_.step.operands[kCache].buffer;
    const bool is_in_place = site_.share_memory(cache, site_.step.results[0]);
    if (!is_in_place) site_.copy(site_.operand(kCache), site_.result());
    if (q_[1] > 1) return attend_by_tiles();
    attend_once(is_in_place && site_.is_steady(cache) && site_.is_steady(site_.step.operands[kStarts].buffer));
  }

 private:
  Definitions define_own() const {
    Definitions definitions;
    definitions.type("T", site_.dtype(kQueries)).type("Kept", site_.dtype(kCache)).number("kDepth", q_[3]);
    return with_step(definitions);
  }

  Definitions with_step(Definitions definitions) const {
    definitions.type("Angle", site_.dtype(rotates_ ? kCosines : kQueries));
    definitions.number("kPairs", rotates_ ? site_.view(kCosines).shape[2] : 0);
    definitions.number("kInterleaved", options_.interleaved);
    return definitions.number("kKeyHeads", key_heads_).number("kSharing", q_[2] / key_heads_).line(kStep);
  }

  /// The kernels' `Step`, and then these.
  Arguments step_and(std::initializer_list<Argument> others) const {
    Arguments arguments{site_.result()};
    for (const size_t operand : {kQueries, kKeys, kValues}) {
      const Strides& strides = site_.view(operand).strides;
      arguments.insert(arguments.end(), {site_.operand(operand), strides[0], strides[1], strides[2], strides[3]});
    }
    arguments.insert(arguments.end(),
                     {site_.operand(kStarts), site_.operand(kCounts), rotates_ ? site_.operand(kCosines) : 0,
                      rotates_ ? site_.operand(kSines) : 0, site_.result(1), q_[1], capacity_, window_});
    arguments.insert(arguments.end(), others);
    return arguments;
  }

  /// The elements that one load takes from the cache.
  int64_t lanes() const { return std::gcd(q_[3], kVectorBytes / static_cast<int64_t>(size_of(site_.dtype(kCache)))); }

  void attend_once(bool is_steady) const {
    const int64_t sharing = q_[2] / key_heads_, group_blocks = parts_of(sharing, kMostBlockHeads);
    const int64_t block_heads = parts_of(sharing, group_blocks), units = q_[0] * key_heads_ * group_blocks;
    const auto members = static_cast<int64_t>(std::bit_ceil<uint64_t>(parts_of(q_[3], kMemberElements)));
    const int64_t turn = kBlockThreads / members * kTeamKeys;
    const int64_t splits =
        std::clamp<int64_t>(site_.setting.facts.processors / units, 1, std::min(parts_of(window_, turn), kMostSplits));
    const int64_t partial_bytes =
        parts_of(block_heads * (q_[3] + 2) * int64_t{sizeof(float)}, kVectorBytes) * kVectorBytes;

    Definitions definitions = define_own();
    definitions.number("kBlockHeads", block_heads).number("kMembers", members).number("kTurn", turn);
    definitions.number("kPiece", lanes()).number("kIsSteady", is_steady);
    definitions.real("scale", options_.scale).real("cap", options_.cap);
    site_.launch(definitions.before(kOneToken),
                 {std::max<int64_t>(units * splits, site_.setting.facts.processors), kBlockThreads},
                 step_and({site_.scratch(units * splits * partial_bytes), site_.counters(units), units, splits}));
  }

  void attend_by_tiles() const {
    const Argument queries = site_.scratch(site_.type(kQueries).byte_count());
    const int64_t count = q_.with(2, q_[2] + 2 * key_heads_).element_count();
    site_.launch(define_own().before(kWriting), launch_for(count), step_and({queries, count}));

    const DType dtype = site_.dtype(kQueries);
    const AttentionTiles tiles = choose_tiles(site_.setting.facts, dtype, site_.dtype(kCache), q_[3], q_[3], false);
    const int64_t tile_lanes = std::gcd(lanes(), kVectorBytes / static_cast<int64_t>(size_of(dtype)));
    const Definitions definitions = tiles.define(tile_lanes, {.scale = options_.scale}, DType::F32, options_.cap);
    site_.launch(with_step(definitions).line(kAttentionForward).before(kTiles), tiles.launch(q_), step_and({queries}));
  }

  Site& site_;
  const CachedAttentionAttributes& options_;
  Shape q_;
  int64_t key_heads_, capacity_, window_;
  bool rotates_;
};

}  // namespace

void lower_cached_attention(Site& site) { CachedAttentionLowering(site).run(); }

}  // namespace cotan::cuda
