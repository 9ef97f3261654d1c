// What the attention kernels share: their tiles, the products of those, and the walk over them.
//
// A block owns `kOwned` queries or keys of one head, 16 for each warp, and meets the other side `kMet` at a time.
//
// A warp's sums lie as the tensor cores have them: in each 16 x 8 piece, a thread has two neighbouring columns of two
// rows. f32 goes to them as three terms, which lie side by side in a tile's row. Where a card cannot do that, the tiles
// are f32, and the same layout is filled by plain arithmetic. So one set of kernels serves all.
#include "backends/cuda/calls/attention_kernels.h"

namespace cotan::cuda {

const std::string_view kAttentionTiles = R"(
enum Sight { kSeesSome = 1, kHidesSome = 2 };  // bits
// A square of a mask as bits: each query's keys, and then each key's queries.
struct Cell { u64 lines[2][kCellSide]; };
static_assert(kCellSide == 64, "a line is one word");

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
  Strided<Cell> cells;                    // [B, H, queries, keys], by squares of `kCellSide`
  Strided<u8> sights;                     // a `Sight` for each of those
  Strided<Bias> bias;                     // [B, H, queries, keys]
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

// The random ops' hash, mix(mix(position + key[0]) ^ key[1]), where `mix` is fold, scramble and fold. Folding twice undoes
// itself, so the two folds in the middle are left to the key alone.
INLINE u32 random_bits(u32 position, const u32* key) {
  const auto fold = [](u32 x) { return x ^ x >> 16; };
  const auto scramble = [](u32 x) { return x *= 0x7feb352du, (x ^ x >> 15) * 0x846ca68bu; };
  return fold(scramble(scramble(fold(position + key[0])) ^ fold(key[1])));
}

struct Head {
  const Problem& problem;
  int batch, head;

  // For the tile with this corner.
  INLINE int sight(int query, int key) const {
    return kHasMask ? *problem.sights.at(batch, head, query / kCellSide, key / kCellSide) : kSeesSome;
  }

  // Makes scores of a tile's products. Its rows are the block's own: queries, or with `IsByKeys` keys.
  template <bool IsByKeys> INLINE void score(Scores& scores, int first_owned, int first_met, int sight) const {
    const Problem& p = problem;
    const int query = IsByKeys ? first_met : first_owned, queries = IsByKeys ? kMet : kOwned;
    const int key = IsByKeys ? first_owned : first_met, keys = IsByKeys ? kOwned : kMet;
    const bool is_inside = query + queries <= int(p.queries) && key + keys <= int(p.keys);
    const bool is_in_band = key - (query + queries - 1) >= int(p.nearest) && key + keys - 1 - query <= int(p.farthest);
    if (is_inside && is_in_band && !(sight & kHidesSome)) score_entries<IsByKeys, true>(scores, first_owned, first_met);
    else score_entries<IsByKeys, false>(scores, first_owned, first_met);
  }

  // Most tiles are seen whole, and their entries need no tests.
  template <bool IsByKeys, bool IsWhole> INLINE void score_entries(Scores& scores, int first_owned, int first_met) const {
    const Problem& p = problem;
    const int nearest = IsByKeys ? -p.farthest : p.nearest, farthest = IsByKeys ? -p.nearest : p.farthest;
    const int start = first_met + column_of(0, 0);
    const i64 bias_step = IsByKeys ? (kBiasIsOneRow ? 0 : p.bias.strides[2]) : (kHasDenseBias ? 1 : p.bias.strides[3]);
    const Cell* cell = p.cells.at(batch, head, (IsByKeys ? first_met : first_owned) / kCellSide,
                                  (IsByKeys ? first_owned : first_met) / kCellSide);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int own = first_owned + row_of(2 * row), query = IsByKeys ? start : own, key = IsByKeys ? own : start;
      const int begin = max(own + nearest, 0), end = min(own + farthest + 1, int(IsByKeys ? p.queries : p.keys));
      const u32 seen = own < int(IsByKeys ? p.keys : p.queries) ? max(end - begin, 0) : 0;
      const u64 unmasked = kHasMask && !IsWhole ? cell->lines[IsByKeys][u32(own) % kCellSide] >> u32(start) % kCellSide : ~0ull;
      const Bias* bias = p.bias.at(batch, head, kBiasIsOneRow ? 0 : query, key);
#pragma unroll
      for (int entry = 0; entry < 2 * kPieces; ++entry) {
        const int ahead = entry / 2 * 8 + entry % 2;
        const bool is_in_band = IsWhole || u32(start - begin + ahead) < seen;
        f32 x = scores[entry / 2][2 * row + entry % 2] * scale();
        if (cap() > 0) x = cap() * tanhf(x / cap());
        // One row, as for padding, is read wherever it exists, so that entries can share a load.
        const bool reads_bias = kBiasIsOneRow && !IsWhole ? key + !IsByKeys * ahead < int(p.keys) : is_in_band;
        if (kHasBias) x += reads_bias ? f32(held(bias[ahead * bias_step])) : 0;
        scores[entry / 2][2 * row + entry % 2] = is_in_band & (unmasked >> ahead & 1) ? x : -infinity();
      }
    }
  }

  INLINE f32 dropped(f32 x, int query, int key) const {
    if (!kDrops) return x;
    const u32 position = ((batch * problem.heads + head) * problem.queries + query) * problem.keys + key;
    return random_bits(position, problem.key) >= kDropThreshold ? x * keep_scale() : 0;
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

}  // namespace cotan::cuda
