// The attention kernels, in terms of `kAttentionTiles`: the survey of a mask, the forward pass and the two backward
// ones.
#include "backends/cuda/calls/attention_kernels.h"

namespace cotan::cuda {

const std::string_view kAttentionSurvey = R"(
KERNEL(256)(Strided<truth> mask, Cell* cells, u8* sights, i64 heads, i64 queries, i64 keys) {
  const u32 down = (queries + kCellSide - 1) / kCellSide, across = (keys + kCellSide - 1) / kCellSide;
  const u32 plane = blockIdx.x / across / down, column = threadIdx.x % kCellSide, quarter = threadIdx.x / kCellSide;
  const i64 key = min(blockIdx.x % across * i64(kCellSide) + column, keys - 1);
  const i64 first = blockIdx.x / across % down * i64(kCellSide) + quarter * 16;
  await_earlier();
  u32 bits = 0;  // of the thread's key, for 16 queries
#pragma unroll
  for (int row = 0; row < 16; ++row)
    bits |= held(*mask.at(plane / u32(heads), plane % u32(heads), min(first + row, queries - 1), key)) << row;
  auto& [of_queries, of_keys] = cells[blockIdx.x].lines;
  reinterpret_cast<u16*>(of_keys + column)[quarter] = bits;
#pragma unroll
  for (int row = 0; row < 16; ++row) {
    const u32 half = __ballot_sync(~0u, bits >> row & 1);
    if (column % 32 == row) reinterpret_cast<u32*>(of_queries + quarter * 16 + row)[column / 32] = half;
  }
  const bool sees = __syncthreads_or(bits != 0), hides = __syncthreads_or(bits != 0xffff);
  if (threadIdx.x == 0) sights[blockIdx.x] = sees * kSeesSome | hides * kHidesSome;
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
