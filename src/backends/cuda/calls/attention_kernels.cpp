// A block owns `kOwned` queries or keys of one head, 16 for each warp, and meets the other side `kMet` at a time.
//
// A warp's sums lie as the tensor cores have them: in each 16 x 8 piece, a thread has two neighbouring columns of two
// rows. f32 goes to them as three terms, which lie side by side in a tile's row. Where a card cannot do that, the tiles
// are f32, and the same layout is filled by plain arithmetic. So one set of kernels serves all.
#include "backends/cuda/calls/attention_kernels.h"

namespace cotan::cuda {

const std::string_view kAttentionTiles = R"(
enum Sight { kSeesSome = 1, kHidesSome = 2 };  // bits

template <class Element> struct Strided {
  Element* data;
  i64 strides[4];
  INLINE Element* at(i64 a, i64 b, i64 c, i64 d = 0) const {
    return data + a * strides[0] + b * strides[1] + c * strides[2] + d * strides[3];
  }
};

struct Problem {
  Strided<T> q;                           // [B, S, H, D], as are the next seven
  Strided<Kept> k, v;
  Strided<T> y, dy, dq, dk, dv;
  Strided<truth> mask;                    // [B, H, queries, keys]
  Strided<u8> cells;                      // the same, with a `Sight` for each square of `kCellSide`
  Strided<Bias> bias;
  Strided<f32> dbias;
  Strided<f32> shift, log_sum, agreement;  // [B, H, queries]; the last is the sum of y * dy
  const u32* key;
  const truth* is_wanted;  // for each sample, or null for all
  i64 queries, keys, heads, sharing;  // `sharing` query heads have one key head
  i64 nearest, farthest;              // the bounds on a visible key's position less the query's
};

constexpr int kOwned = kWarps * 16, kPieces = kMet / 8;
constexpr int padded(int depth) { return (depth + 15) / 16 * 16; }
constexpr int term_pitch(int depth) { return padded(depth) + 16 / sizeof(S); }  // neighbouring rows begin in other banks
constexpr int pitch(int depth) { return kTerms * term_pitch(depth); }
template <int Depth> using Sums = f32[padded(Depth) / 8][4];
using Scores = f32[kPieces][4];
// Whether the sums are so few that a kernel can be held to the registers of three or four blocks on a processor.
constexpr bool kIsLight = is_half<S> && kTerms == 1 && kDepth + kValueDepth <= 128;

INLINE S* shared_tiles() { extern __shared__ uint4 all_tiles[]; return reinterpret_cast<S*>(all_tiles); }

// Where the thread's entry `slot` of a piece lies, in the block's tile.
INLINE int row_of(int slot) { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + slot / 2 * 8; }
INLINE int column_of(int piece, int slot) { return piece * 8 + threadIdx.x % 4 * 2 + slot % 2; }

template <int Pieces, class Visit> INLINE void for_each_entry(Visit visit) {
#pragma unroll
  for (int piece = 0; piece < Pieces; ++piece)
#pragma unroll
    for (int slot = 0; slot < 4; ++slot) visit(piece, slot);
}

// Rows and depth beyond the tensor's are zero.
template <int Rows, int Depth, class Element>
INLINE void load_tile(S* tile, const Strided<Element>& from, int batch, int head, int first, int count) {
  constexpr int across = padded(Depth) / kLanes;
  const Element* source = from.at(batch, first, head);
#pragma unroll 4
  for (int turn = 0; turn < (Rows * across + kWarps * 32 - 1) / (kWarps * 32); ++turn) {
    const u32 at = turn * kWarps * 32 + threadIdx.x;
    if (Rows * across % (kWarps * 32) != 0 && at >= Rows * across) break;
    const int row = at / across, column = at % across * kLanes;
    const bool is_there = first + row < count && column < Depth;
    const Element* start = is_there ? source + row * from.strides[1] + column : source;
    if constexpr (kCopiesAside && is_same<Element, S>) {
      copy_aside(tile + row * pitch(Depth) + column, start, is_there ? 16 : 0);
    } else {
      f32 values[kLanes] = {};
      if (is_there) load_lanes(values, start);
      if constexpr (kTerms > 1) store_terms(values, tile + row * pitch(Depth) + column, term_pitch(Depth));
      else store_lanes(values, tile + row * pitch(Depth) + column);
    }
  }
}

INLINE void wait_for_tiles() {
  if constexpr (kCopiesAside) asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();
}

template <int Depth>
INLINE void store_sums(const Sums<Depth>& sums, const Strided<T>& to, int batch, int head, int first, int count) {
  constexpr int lanes = 2 - Depth % 2;
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    if (first + row_of(2 * row) >= count) continue;
    T* line = to.at(batch, first + row_of(2 * row), head) + column_of(0, 0);
#pragma unroll
    for (int entry = 0; entry < padded(Depth) / 4; entry += lanes) {
      const int ahead = entry / 2 * 8 + entry % 2;
      f32 values[lanes];
      for (int lane = 0; lane < lanes; ++lane) values[lane] = sums[entry / 2][2 * row + entry % 2 + lane];
      if (ahead + 6 < Depth || ahead + column_of(0, 0) < Depth) store_rounded(values, line + ahead);
    }
  }
}

// The tensor cores' fragments of 16 x 16 values.
struct Fragments {
  u32 terms[kTerms][4];

  template <bool Transposes, int Depth> INLINE void load(const S* row) {
#pragma unroll
    for (int term = 0; term < kTerms; ++term) load_fragments<Transposes>(terms[term], row + term * term_pitch(Depth));
  }
  template <class Tile> INLINE void put(int word, f32 first, f32 second) {
    if constexpr (kTerms == 1) {
      terms[0][word] = pack<Tile>(first, second);
    } else {
      f32 a[3], b[3];
      split_terms(first, a[0], a[1], a[2]), split_terms(second, b[0], b[1], b[2]);
      for (int term = 0; term < kTerms; ++term) terms[term][word] = upper_halves(a[term], b[term]);
    }
  }
};

// Adds to two neighbouring pieces.
template <class Tile> INLINE void multiply(f32 (*sums)[4], const Fragments& a, const Fragments& b) {
#pragma unroll
  for (int piece = 0; piece < 2; ++piece) {
    f32 own[4] = {};
#pragma unroll
    for (int order = kTerms - 1; order >= 0; --order)
#pragma unroll
      for (int term = 0; term <= order; ++term)
        multiply_fragments<Tile>(kTerms > 1 ? own : sums[piece], a.terms[term], b.terms[order - term] + 2 * piece);
    for (int slot = 0; kTerms > 1 && slot < 4; ++slot) sums[piece][slot] += own[slot];
  }
}

// scores = owned x met^T
template <int Depth, class Tile> INLINE void compare(Scores& scores, const Tile* owned, const Tile* met) {
  const int lane = threadIdx.x % 32;
  for_each_entry<kPieces>([&](int piece, int slot) { scores[piece][slot] = 0; });
  if constexpr (is_half<Tile>) {
#pragma unroll
    for (int at = 0; at < padded(Depth); at += 16) {
      Fragments a, b;
      a.load<false, Depth>(owned + (threadIdx.x / 32 * 16 + lane % 16) * pitch(Depth) + at + lane / 16 * 8);
#pragma unroll
      for (int piece = 0; piece < kPieces; piece += 2) {
        b.load<false, Depth>(met + (piece * 8 + lane / 16 * 8 + lane % 8) * pitch(Depth) + at + lane / 8 % 2 * 8);
        multiply<Tile>(scores + piece, a, b);
      }
    }
  } else {
#pragma unroll 1
    for (int at = 0; at < Depth; at += 4) {
      for_each_entry<kPieces>([&](int piece, int slot) {
        f32 a[4], b[4];
        load_lanes(a, owned + row_of(slot) * pitch(Depth) + at);
        load_lanes(b, met + column_of(piece, slot) * pitch(Depth) + at);
        for (int i = 0; i < 4; ++i) scores[piece][slot] = fmaf(a[i], b[i], scores[piece][slot]);
      });
    }
  }
}

// sums += weights x met
template <int Depth, class Tile> INLINE void blend(Sums<Depth>& sums, const Scores& weights, const Tile* met) {
  const int lane = threadIdx.x % 32;
  if constexpr (is_half<Tile>) {
#pragma unroll
    for (int piece = 0; piece < kPieces; piece += 2) {
      Fragments a, b;
#pragma unroll
      for (int word = 0; word < 4; ++word)
        a.put<Tile>(word, weights[piece + word / 2][word % 2 * 2], weights[piece + word / 2][word % 2 * 2 + 1]);
#pragma unroll
      for (int at = 0; at < padded(Depth) / 8; at += 2) {
        b.load<true, Depth>(met + (piece * 8 + lane % 16) * pitch(Depth) + at * 8 + lane / 16 * 8);
        multiply<Tile>(sums + at, a, b);
      }
    }
  } else {
#pragma unroll 1
    for (int holder = 0; holder < 4; ++holder) {  // among the four threads of a row
      for_each_entry<kPieces>([&](int piece, int slot) {
        const f32 weight = __shfl_sync(~0u, weights[piece][slot], holder, 4);
#pragma unroll
        for (int at = 0; at < padded(Depth) / 8; ++at) {
          f32 b[2];
          load_lanes(b, met + (piece * 8 + holder * 2 + slot % 2) * pitch(Depth) + column_of(at, 0));
          for (int i = 0; i < 2; ++i) sums[at][slot / 2 * 2 + i] = fmaf(weight, b[i], sums[at][slot / 2 * 2 + i]);
        }
      });
    }
  }
}

// exp(x), in half the instructions, since it gives zero below the normal numbers.
INLINE f32 weight_of(f32 x) {
  x *= 1.44269504f;
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

INLINE u32 mix(u32 x) {
  x = (x ^ x >> 16) * 0x7feb352du;
  x = (x ^ x >> 15) * 0x846ca68bu;
  return x ^ x >> 16;
}

struct Head {
  const Problem& problem;
  int batch, head;

  // For the tile with this corner.
  INLINE int sight(int query, int key) const {
    return kHasMask ? *problem.cells.at(batch, head, query / kCellSide, key / kCellSide) : kSeesSome;
  }

  // Makes scores of a tile's products. Its rows are the block's own: queries, or with `IsByKeys` keys.
  template <bool IsByKeys> INLINE void score(Scores& scores, int first_owned, int first_met, int sight) const {
    const Problem& p = problem;
    constexpr int met_axis = IsByKeys ? 2 : 3;
    const int nearest = IsByKeys ? -p.farthest : p.nearest, farthest = IsByKeys ? -p.nearest : p.farthest;
    const int start = first_met + column_of(0, 0);
    const i64 bias_step = IsByKeys ? (kBiasIsOneRow ? 0 : p.bias.strides[2]) : (kHasDenseBias ? 1 : p.bias.strides[3]);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int own = first_owned + row_of(2 * row), query = IsByKeys ? start : own, key = IsByKeys ? own : start;
      const int begin = max(own + nearest, 0), end = min(own + farthest + 1, int(IsByKeys ? p.queries : p.keys));
      const u32 seen = own < int(IsByKeys ? p.keys : p.queries) ? max(end - begin, 0) : 0;
      const truth* mask = p.mask.at(batch, head, query, key);
      const Bias* bias = p.bias.at(batch, head, kBiasIsOneRow ? 0 : query, key);
#pragma unroll
      for (int entry = 0; entry < 2 * kPieces; ++entry) {
        const int ahead = entry / 2 * 8 + entry % 2;
        bool is_visible = u32(start - begin + ahead) < seen;
        f32 x = scores[entry / 2][2 * row + entry % 2] * scale();
        if (cap() > 0) x = cap() * tanhf(x / cap());
        // One row, as for padding, is read wherever it exists, so that entries can share a load.
        const bool reads_bias = kBiasIsOneRow ? key + !IsByKeys * ahead < int(p.keys) : is_visible;
        if (kHasBias) x += reads_bias ? f32(held(bias[ahead * bias_step])) : 0;
        if (kHasMask && sight & kHidesSome && is_visible) is_visible = held(mask[ahead * p.mask.strides[met_axis]]);
        scores[entry / 2][2 * row + entry % 2] = is_visible ? x : -infinity();
      }
    }
  }

  INLINE f32 dropped(f32 x, int query, int key) const {
    if (!kDrops) return x;
    const u32 position = ((batch * problem.heads + head) * problem.queries + query) * problem.keys + key;
    return mix(mix(position + problem.key[0]) ^ problem.key[1]) >= kDropThreshold ? x * keep_scale() : 0;
  }

  INLINE f32* statistic(const Strided<f32>& of, int query) const {
    return of.at(batch, head, min(query, int(problem.queries) - 1));
  }
};

// The block's tile, and the run of the other side that the band lets it see.
struct Place {
  int batch, head, first, begin, end;

  // In a later `turn`, the block takes a sample that lies beyond all those of the turn before.
  INLINE Place(int own_count, int heads, int met_count, i64 nearest, i64 farthest, bool starts_at_end, int turn = 0) {
    const u32 tiles = (own_count + kOwned - 1) / kOwned, all_heads = gridDim.x / tiles;
    // Under a causal mask the longest runs start first. Otherwise a head's blocks run together, and share the cache.
    const u32 tile = kHasBand ? blockIdx.x / all_heads : blockIdx.x % tiles;
    const u32 plane = turn * all_heads + (kHasBand ? blockIdx.x % all_heads : blockIdx.x / tiles);
    batch = plane / heads, head = plane % heads;
    first = (starts_at_end ? tiles - 1 - tile : tile) * kOwned;
    begin = min(max(first + nearest, 0ll), i64(met_count));
    end = min(max(first + kOwned + farthest, 0ll), i64(met_count));
    if (kHasMask) begin -= begin % kMet;  // so that each tile lies in one cell
  }
};

// Whether this block's sample is.
INLINE bool is_wanted(const Problem& p, int own_count, int heads) {
  if (!kHasBias || !p.is_wanted) return true;
  await_earlier();
  return held(p.is_wanted[Place(own_count, heads, 0, 0, 0, false).batch]);
}

// In shared memory, a block's own tiles are followed by stages for those that it meets.
struct Stage {
  S front[kMet * pitch(kDepth)], back[kMet * pitch(kValueDepth)];  // k and v, or q and dy
};

// The tiles that a block meets, but for those that the mask hides. With two stages, the next is on its way while one is
// met. `Tiles` has `sight(first)`, and `bring(first, stage)`.
template <class Tiles> struct Walk {
  const Tiles& tiles;
  int next, end;

  INLINE Walk(const Tiles& tiles, const Place& place) : tiles(tiles), next(place.begin), end(place.end) { bring_next(0); }

  INLINE void bring_next(int stage) {
    while (kHasMask && next < end && !(tiles.sight(next) & kSeesSome)) next += kMet;
    if (next < end) tiles.bring(next, stage);
  }

  // Calls `meet(first, stage)`. Afterwards, all threads are done with all tiles.
  template <class Meet> INLINE void run(Meet meet) {
    for (int stage = 0; next < end; stage ^= kStages - 1) {
      const int first = next;
      next += kMet;
      wait_for_tiles();
      if (kStages > 1) bring_next(stage ^ 1);
      meet(first, stage);
      if (kStages == 1) __syncthreads(), bring_next(0);
    }
    wait_for_tiles();  // even if it met none
  }
};

// A block that owns queries, with their tile on its way. The launch was for so many `places`.
struct Queries : Place {
  const Problem& p;
  S* q = shared_tiles();
  Stage* stages;

  INLINE Queries(const Problem& p, int places, bool has_dy, int turn = 0)
      : Place(places, p.heads, p.keys, p.nearest, p.farthest, true, turn), p(p) {
    stages = reinterpret_cast<Stage*>(q + kOwned * (pitch(kDepth) + has_dy * pitch(kValueDepth)));
    await_earlier();
    load_tile<kOwned, kDepth>(q, p.q, batch, head, first, p.queries);
  }

  INLINE int sight(int key) const { return Head{p, batch, head}.sight(first, key); }
  INLINE void bring(int key, int stage) const {
    load_tile<kMet, kDepth>(stages[stage].front, p.k, batch, head / int(p.sharing), key, p.keys);
    load_tile<kMet, kValueDepth>(stages[stage].back, p.v, batch, head / int(p.sharing), key, p.keys);
  }
};
)";

const std::string_view kAttentionSurvey = R"(
KERNEL(256)(Strided<truth> mask, u8* cells, i64 heads, i64 queries, i64 keys) {
  const u32 down = (queries + kCellSide - 1) / kCellSide, across = (keys + kCellSide - 1) / kCellSide;
  const u32 plane = blockIdx.x / across / down;
  const i64 key = min(blockIdx.x % across * i64(kCellSide) + threadIdx.x % kCellSide, keys - 1);
  const i64 first = blockIdx.x / across % down * i64(kCellSide) + threadIdx.x / kCellSide;
  await_earlier();
  int sight = 0;
#pragma unroll
  for (int below = 0; below < kCellSide; below += 256 / kCellSide) {
    const truth* entry = mask.at(plane / u32(heads), plane % u32(heads), min(first + below, queries - 1), key);
    sight |= held(*entry) ? kSeesSome : kHidesSome;
  }
  const bool sees = __syncthreads_or(sight & kSeesSome), hides = __syncthreads_or(sight & kHidesSome);
  if (threadIdx.x == 0) cells[blockIdx.x] = sees * kSeesSome | hides * kHidesSome;
}
)";

const std::string_view kAttentionForward = R"(
INLINE void attend(const Problem& p, int places) {
  const Queries place(p, places, false);
  const Head head{p, place.batch, place.head};

  Sums<kValueDepth> y = {};
  f32 largest[2] = {-infinity(), -infinity()}, shift[2] = {}, total[2] = {};
  Walk<Queries>(place, place).run([&](int first, int stage) {
    Scores scores;
    compare<kDepth>(scores, place.q, place.stages[stage].front);
    f32 rescale[2] = {largest[0], largest[1]};
    head.score<false>(scores, place.first, first, place.sight(first));
    for_each_entry<kPieces>([&](int piece, int slot) { largest[slot / 2] = op_max(largest[slot / 2], scores[piece][slot]); });
    for (int row = 0; row < 2; ++row) {
      combine_members<4>(largest[row], [](f32 a, f32 b) { return op_max(a, b); });
      shift[row] = largest[row] == -infinity() ? 0 : largest[row];
      rescale[row] = weight_of(rescale[row] - shift[row]);
      total[row] *= rescale[row];
    }
    for_each_entry<padded(kValueDepth) / 8>([&](int piece, int slot) { y[piece][slot] *= rescale[slot / 2]; });
    for_each_entry<kPieces>([&](int piece, int slot) {
      const f32 weight = weight_of(scores[piece][slot] - shift[slot / 2]);
      total[slot / 2] += weight;
      scores[piece][slot] = head.dropped(weight, place.first + row_of(slot), first + column_of(piece, slot));
    });
    blend<kValueDepth>(y, scores, place.stages[stage].back);
  });

  for (int row = 0; row < 2; ++row) {
    combine_members<4>(total[row], [](f32 a, f32 b) { return a + b; });
    if (total[row] == 0) total[row] = 1;  // every key is hidden
    const int query = place.first + row_of(2 * row);
    if (p.shift.data && query < p.queries) *head.statistic(p.shift, query) = shift[row];
    if (p.log_sum.data && query < p.queries) *head.statistic(p.log_sum, query) = logf(total[row]);
    total[row] = 1 / total[row];
  }
  for_each_entry<padded(kValueDepth) / 8>([&](int piece, int slot) { y[piece][slot] *= total[slot / 2]; });
  store_sums<kValueDepth>(y, p.y, place.batch, place.head, place.first, p.queries);
}
)";

const std::string_view kAttentionBackwardByQueries = R"(
INLINE void add_to_bias(const Queries& place, int first, const Scores& slopes) {
  const Problem& p = place.p;
  for_each_entry<kPieces>([&](int piece, int slot) {
    const int query = place.first + row_of(slot), key = first + column_of(piece, slot);
    if (query < p.queries && key < p.keys) atomicAdd(p.dbias.at(place.batch, place.head, query, key), slopes[piece][slot]);
  });
}

INLINE void take_sample(const Queries& place, Scores& bias_slopes) {
  const Problem& p = place.p;
  const Head head{p, place.batch, place.head};
  S* dy = place.q + kOwned * pitch(kDepth);
  load_tile<kOwned, kValueDepth>(dy, p.dy, place.batch, place.head, place.first, p.queries);
  Walk<Queries> walk(place, place);

  f32 shift[2], log_sum[2], agreement[2] = {};
  for (int row = 0; row < 2; ++row) {
    const int query = min(place.first + row_of(2 * row), int(p.queries) - 1);
    shift[row] = *head.statistic(p.shift, query), log_sum[row] = *head.statistic(p.log_sum, query);
    for (int at = threadIdx.x % 4 * kLanes; at < kValueDepth; at += 4 * kLanes) {
      f32 a[kLanes], b[kLanes];
      load_lanes(a, p.y.at(place.batch, query, place.head) + at);
      load_lanes(b, p.dy.at(place.batch, query, place.head) + at);
      for (int lane = 0; lane < kLanes; ++lane) agreement[row] = fmaf(a[lane], b[lane], agreement[row]);
    }
    combine_members<4>(agreement[row], [](f32 a, f32 b) { return a + b; });
    *head.statistic(p.agreement, query) = agreement[row];
  }

  Sums<kDepth> dq = {};
  walk.run([&](int first, int stage) {
    const auto& [k, v] = place.stages[stage];
    Scores scores, slopes;
    compare<kDepth>(scores, place.q, k);
    head.score<false>(scores, place.first, first, place.sight(first));
    compare<kValueDepth>(slopes, dy, v);
    for_each_entry<kPieces>([&](int piece, int slot) {
      const int query = place.first + row_of(slot), key = first + column_of(piece, slot), row = slot / 2;
      const f32 weight = weight_of(scores[piece][slot] - shift[row] - log_sum[row]);
      slopes[piece][slot] = weight * (head.dropped(slopes[piece][slot], query, key) - agreement[row]);
      if (kSamples > 1) bias_slopes[piece][slot] += slopes[piece][slot];
    });
    if (kGivesBias && kSamples == 1) add_to_bias(place, first, slopes);
    blend<kDepth>(dq, slopes, k);
  });
  for_each_entry<padded(kDepth) / 8>([&](int piece, int slot) { dq[piece][slot] *= scale(); });
  store_sums<kDepth>(dq, p.dq, place.batch, place.head, place.first, p.queries);
}

KERNEL(kWarps * 32, kIsLight ? 3 : 0)(const __grid_constant__ Problem p) {
  if (!is_wanted(p, p.queries, p.heads)) return;
  Scores bias_slopes = {};
#pragma unroll 1
  for (int turn = 0; turn < kSamples; ++turn) {
    const Queries place(p, p.queries, true, turn);
    take_sample(place, bias_slopes);
    if (turn > 0 && turn == kSamples - 1) add_to_bias(place, place.begin, bias_slopes);
  }
}
)";

const std::string_view kAttentionBackwardByKeys = R"(
struct Statistics { f32 shift[kMet], log_sum[kMet], agreement[kMet]; };

INLINE void bring_statistic(f32& to, const f32* from) {
  if constexpr (kCopiesAside)
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" :: "r"(u32(__cvta_generic_to_shared(&to))), "l"(from) : "memory");
  else to = *from;
}

// The queries of one head, as a block that owns keys meets them.
struct QueriesMet {
  Head head;
  int first_key;
  Stage* stages;
  Statistics* statistics;

  INLINE int sight(int query) const { return head.sight(query, first_key); }
  INLINE void bring(int query, int stage) const {
    const Problem& p = head.problem;
    load_tile<kMet, kDepth>(stages[stage].front, p.q, head.batch, head.head, query, p.queries);
    load_tile<kMet, kValueDepth>(stages[stage].back, p.dy, head.batch, head.head, query, p.queries);
#pragma unroll 1
    for (int at = threadIdx.x; at < kMet; at += kWarps * 32) {
      bring_statistic(statistics[stage].shift[at], head.statistic(p.shift, query + at));
      bring_statistic(statistics[stage].log_sum[at], head.statistic(p.log_sum, query + at));
      bring_statistic(statistics[stage].agreement[at], head.statistic(p.agreement, query + at));
    }
  }
};

KERNEL(kWarps * 32, kIsLight ? 3 : 0)(const __grid_constant__ Problem p) {
  if (!is_wanted(p, p.keys, int(p.heads) / int(p.sharing))) return;
  const Place place(p.keys, int(p.heads) / int(p.sharing), p.queries, -p.farthest, -p.nearest, false);
  S *k = shared_tiles(), *v = k + kOwned * pitch(kDepth);
  Stage* stages = reinterpret_cast<Stage*>(v + kOwned * pitch(kValueDepth));
  __shared__ Statistics statistics[kStages];
  await_earlier();
  load_tile<kOwned, kDepth>(k, p.k, place.batch, place.head, place.first, p.keys);
  load_tile<kOwned, kValueDepth>(v, p.v, place.batch, place.head, place.first, p.keys);

  Sums<kDepth> dk = {};
  Sums<kValueDepth> dv = {};
  for (Head head{p, place.batch, place.head * int(p.sharing)}; head.head < (place.head + 1) * p.sharing; ++head.head) {
    const QueriesMet met{head, place.first, stages, statistics};
    Walk<QueriesMet>(met, place).run([&](int first, int stage) {
      const auto& [q, dy] = stages[stage];
      const Statistics& of = statistics[stage];
      Scores scores, slopes;
      compare<kDepth>(scores, k, q);
      head.score<true>(scores, place.first, first, met.sight(first));
      compare<kValueDepth>(slopes, v, dy);
      for_each_entry<kPieces>([&](int piece, int slot) {
        const int at = column_of(piece, slot), query = first + at, key = place.first + row_of(slot);
        const f32 weight = weight_of(scores[piece][slot] - of.shift[at] - of.log_sum[at]);
        scores[piece][slot] = head.dropped(weight, query, key);
        slopes[piece][slot] = weight * (head.dropped(slopes[piece][slot], query, key) - of.agreement[at]);
      });
      blend<kValueDepth>(dv, scores, dy);
      blend<kDepth>(dk, slopes, q);
    });
  }
  for_each_entry<padded(kDepth) / 8>([&](int piece, int slot) { dk[piece][slot] *= scale(); });
  store_sums<kDepth>(dk, p.dk, place.batch, place.head, place.first, p.keys);
  store_sums<kValueDepth>(dv, p.dv, place.batch, place.head, place.first, p.keys);
}
)";

}  // namespace cotan::cuda
