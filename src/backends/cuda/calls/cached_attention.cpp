// Attention over a cache. The live length is read on the card, so one captured graph serves every length.
#include "ops/cached_attention.h"

#include <numeric>

#include "backends/cuda/calls/attention_kernels.h"
#include "backends/cuda/calls/cached_attention_kernels.h"
#include "backends/cuda/calls/calls.h"

namespace cotan::cuda {
namespace {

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
    return definitions.number("kKeyHeads", key_heads_).number("kSharing", q_[2] / key_heads_).line(kCachedStep);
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
    const int64_t splits = std::clamp<int64_t>(site_.setting.facts.processors / units, 1,
                                               std::min(parts_of(window_, turn) * block_heads, kMostSplits));
    const int64_t partial_bytes =
        parts_of(block_heads * (q_[3] + 2) * int64_t{sizeof(float)}, kVectorBytes) * kVectorBytes;

    Definitions definitions = define_own();
    definitions.number("kBlockHeads", block_heads).number("kMembers", members).number("kTurn", turn);
    definitions.number("kPiece", lanes()).number("kIsSteady", is_steady);
    definitions.real("scale", options_.scale).real("cap", options_.cap);
    site_.launch(definitions.before(kCachedToken),
                 {std::max<int64_t>(units * splits, site_.setting.facts.processors), kBlockThreads},
                 step_and({site_.scratch(units * splits * partial_bytes), site_.counters(units), units, splits}));
  }

  void attend_by_tiles() const {
    const Argument queries = site_.scratch(site_.type(kQueries).byte_count());
    const int64_t count = q_.with(2, q_[2] + 2 * key_heads_).element_count();
    site_.launch(define_own().before(kCacheWriting), launch_for(count), step_and({queries, count}));

    const DType dtype = site_.dtype(kQueries);
    const AttentionTiles tiles = choose_tiles(site_.setting.facts, dtype, site_.dtype(kCache), q_[3], q_[3], false);
    const int64_t tile_lanes = std::gcd(lanes(), kVectorBytes / static_cast<int64_t>(size_of(dtype)));
    const Definitions definitions = tiles.define(tile_lanes, {.scale = options_.scale, .right = 0}, {}, options_.cap);
    site_.launch(with_step(definitions).line(kAttentionForward).before(kCachedTiles), tiles.launch(q_),
                 step_and({queries}));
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
