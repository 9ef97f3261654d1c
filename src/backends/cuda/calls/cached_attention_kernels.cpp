// `T` is the type of q, k, v and y, `Kept` that of the cache, and `Angle` that of the cosines and sines.
#include "backends/cuda/calls/cached_attention_kernels.h"

namespace cotan::cuda {

const std::string_view kCachedStep = R"(
struct Heads { const T* data; i64 strides[4]; };  // [B, S, H, D]
// An input is chosen by its index. NVRTC 13.0 crashes for Blackwell on a choice among references into a parameter.
enum Input { kQuery, kKey, kValue };

struct Step {
  Kept* cache;
  Heads inputs[3];  // by `Input`
  const i32 *starts, *counts;
  const Angle *cos, *sin;
  T* y;
  i64 places, capacity, window;

  // The keys of a head, or with `side` 1 its values.
  INLINE Kept* lines(i64 batch, int side, int key_head) const {
    return cache + ((batch * 2 + side) * kKeyHeads + key_head) * capacity * kDepth;
  }

  INLINE f32 element(Input input, i64 batch, int place, int head, int at) const {
    const Heads& of = inputs[input];
    const T* line = of.data + batch * of.strides[0] + place * of.strides[1] + head * of.strides[2];
    const f32 own = held(line[at * of.strides[3]]);
    if (kPairs == 0 || input == kValue || at >= 2 * kPairs) return own;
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
const std::string_view kCachedToken = R"(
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

using Fresh = f32[kBlockHeads + 2][kDepth];  // the queries, the key and the value

// What a block has to do. A unit is the heads that it could take, and a run is every `splits`th turn of their keys.
struct Share {
  int unit, split, batch, key_head, first_head, heads;
  int position, runs, run, first_key, stride;
  bool is_inside, takes_one_head;  // the second while there are blocks to spare

  INLINE Share(const Step& p, u32 units, int splits) : unit(blockIdx.x % units), split(blockIdx.x / units) {
    batch = unit / kGroupBlocks / kKeyHeads, key_head = unit / kGroupBlocks % kKeyHeads;
    first_head = key_head * kSharing + unit % kGroupBlocks * kBlockHeads;
    heads = min(kBlockHeads, (key_head + 1) * kSharing - first_head);
    is_inside = p.starts[batch] >= 0 && p.starts[batch] < p.capacity;
    position = is_inside ? p.starts[batch] : 0;
    const int begin = max(position - int(p.window) + 1, 0);
    runs = min((position - begin) / kTurn + 1, splits);
    takes_one_head = kBlockHeads > 1 && runs * kBlockHeads <= splits;
    run = takes_one_head ? split / kBlockHeads : split;
    first_key = begin + run * kTurn, stride = splits * kTurn;
  }
  INLINE int busy_blocks() const { return takes_one_head ? runs * kBlockHeads : runs; }
  INLINE int own_head() const { return takes_one_head ? split % kBlockHeads : 0; }
  INLINE int own_end() const { return takes_one_head ? min(own_head() + 1, heads) : heads; }
};

// A thread's keys and values of one turn.
struct Met {
  Kept *all_keys, *all_values;
  Part keys[kEach], values[kEach];

  // It also sends the next turn's on their way.
  INLINE void load(const Share& share, int first) {
#pragma unroll
    for (int each = 0; each < kEach; ++each) {
      const i64 slot = first + int(threadIdx.x / kMembers) + each * kTeams;
      const i64 next = (slot + share.stride) * kDepth + threadIdx.x % kMembers * 8;
      load_part(keys[each], all_keys + slot * kDepth, slot < share.position);
      load_part(values[each], all_values + slot * kDepth, slot < share.position);
      if (next < i64(share.position) * kDepth)
        asm volatile("prefetch.global.L2 [%0]; prefetch.global.L2 [%1];" :: "l"(all_keys + next), "l"(all_values + next));
    }
  }

  // Takes the block's run, whose first turn is loaded, and posts the warp's sums.
  template <int Heads> INLINE void attend(const Share& share, const Fresh& fresh, int first_head, Partial& posted) {
    Running running[Heads];
#pragma unroll 1
    for (int first = share.first_key;;) {
      const int visible = share.position + 1 - first - int(threadIdx.x / kMembers);
#pragma unroll
      for (int each = 0; each < kEach; ++each) {
        if (each * kTeams + 1 != visible) continue;
        load_part(keys[each], fresh[kBlockHeads]);
        load_part(values[each], fresh[kBlockHeads + 1]);
      }
#pragma unroll
      for (int head = 0; head < Heads; ++head) running[head].add(fresh[first_head + head], keys, values, visible);
      if (Heads < kBlockHeads || (first += share.stride) > share.position) break;
      load(share, first);
    }
#pragma unroll
    for (int head = 0; head < Heads; ++head) running[head].post(posted, first_head + head);
  }
};

INLINE void stage(const Step& p, const Share& share, Fresh& fresh) {
  constexpr int elements = (kBlockHeads + 2) * kDepth;
  f32 staged[(elements + 255) / 256];
#pragma unroll
  for (int turn = 0; turn * 256 < elements; ++turn) {
    const int index = min(turn * 256 + threadIdx.x, elements - 1u), line = index / kDepth, at = index % kDepth;
    const bool is_query = line < kBlockHeads, is_key = line == kBlockHeads;
    const int head = is_query ? share.first_head + min(line, share.heads - 1) : share.key_head;
    const f32 element = p.element(is_query ? kQuery : is_key ? kKey : kValue, share.batch, 0, head, at);
    staged[turn] = is_query ? element : op_cast<Kept>(element);
  }
#pragma unroll
  for (int turn = 0; turn * 256 < elements; ++turn)
    if (const int index = turn * 256 + threadIdx.x; index < elements) fresh[index / kDepth][index % kDepth] = staged[turn];
}

INLINE void merge(const Share& share, const Partial (&by_warp)[8], Partial* by_run, u32* arrivals, T* y) {
  for (int at = share.own_head() * kDepth + threadIdx.x; at < share.own_end() * kDepth; at += 256) {
    const int head = at / kDepth;
    const Merged<8> block(by_warp, 8, head, at % kDepth);
    if (share.runs == 1) {
      put(y[at], block.result());
      continue;
    }
    Partial& own = by_run[share.run];
    own.sums[head][at % kDepth] = block.sum;
    if (at % kDepth == 0) own.largest[head] = block.largest, own.total[head] = block.total;
  }
  if (share.runs == 1 || !is_last_to_arrive(arrivals, share.busy_blocks())) return;
  for (int at = threadIdx.x; at < share.heads * kDepth; at += 256)
    put(y[at], Merged<16>(by_run, share.runs, at / kDepth, at % kDepth).result());
}

// The bound is above the block's 256 threads, so as to leave registers for a block of the kernel before or after.
KERNEL(384)(const __grid_constant__ Step p, Partial* partials, u32* arrivals, i64 units, i64 splits) {
  __shared__ __align__(16) Fresh fresh;
  __shared__ Partial by_warp[8];
  if (!kIsSteady) await_earlier();
  const Share share(p, units, splits);
  Met met;
  met.all_keys = p.lines(share.batch, 0, share.key_head), met.all_values = p.lines(share.batch, 1, share.key_head);
  if (share.run < share.runs) met.load(share, share.first_key);
  if (kIsSteady) await_earlier();

  const bool is_live = share.is_inside && p.counts[share.batch] > 0;
  stage(p, share, fresh);
  __syncthreads();
  if (share.run >= share.runs) return;  // only now, when the next kernel's blocks have been placed
  T* y = p.y + (i64(share.batch) * kKeyHeads * kSharing + share.first_head) * kDepth;
  if (!is_live) {
    for (int at = threadIdx.x; at < share.heads * kDepth; at += 256) put(y[at], 0.f);
    return;
  }
  if (share.split == 0 && share.unit % kGroupBlocks == 0 && threadIdx.x < kDepth) {
    put_exact(met.all_keys[i64(share.position) * kDepth + threadIdx.x], fresh[kBlockHeads][threadIdx.x]);
    put_exact(met.all_values[i64(share.position) * kDepth + threadIdx.x], fresh[kBlockHeads + 1][threadIdx.x]);
  }
  if (share.takes_one_head) met.attend<1>(share, fresh, share.own_head(), by_warp[threadIdx.x / 32]);
  else met.attend<kBlockHeads>(share, fresh, 0, by_warp[threadIdx.x / 32]);
  __syncthreads();
  merge(share, by_warp, partials + i64(share.unit) * splits, arrivals + share.unit, y);
}
)";

const std::string_view kCacheWriting = R"(
KERNEL(256)(const __grid_constant__ Step p, T* queries, i64 count) {
  constexpr int heads = kKeyHeads * kSharing, lines = heads + 2 * kKeyHeads;
  const i64 index = thread_in_grid(), token = index / kDepth / lines, batch = token / p.places;
  const int at = index % kDepth, line = index / kDepth % lines, place = token % p.places;
  await_earlier();
  if (index >= count) return;
  if (line < heads) {
    put(queries[(token * heads + line) * kDepth + at], p.element(kQuery, batch, place, line, at));
    put(p.y[(token * heads + line) * kDepth + at], 0.f);
    return;
  }
  const i64 slot = i64(p.starts[batch]) + place;
  if (place >= p.counts[batch] || slot < 0 || slot >= p.capacity) return;
  const int side = (line - heads) / kKeyHeads, key_head = (line - heads) % kKeyHeads;
  put(p.lines(batch, side, key_head)[slot * kDepth + at], p.element(side == 0 ? kKey : kValue, batch, place, key_head, at));
}
)";

const std::string_view kCachedTiles = R"(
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

}  // namespace cotan::cuda
