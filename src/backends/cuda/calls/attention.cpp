// Fits the attention kernels to a node: their tiles, constants and arguments.
#include "backends/cuda/calls/attention_kernels.h"
#include "backends/cuda/calls/calls.h"
#include "backends/cuda/calls/fragments.h"

namespace cotan::cuda {
namespace {

constexpr int kRowsPerWarp = 16, kWarpThreads = 32;
constexpr int kStatisticsBytes = 1536;                     // of shared memory, beside the tiles
constexpr int kFewestBlocksWithTwoStages = 3;              // on a processor; a second stage is not worth any of those
constexpr int kCellSide = 64;                              // of the largest tile
constexpr int kCellBytes = 2 * kCellSide * kCellSide / 8;  // its bits, both ways
// A block that takes several samples adds to their bias's gradient only once. There must still be blocks for all.
constexpr int64_t kMostBlockSamples = 16, kFewestBlocksEach = 4;

constexpr std::string_view kForwardEntry = R"(
KERNEL(kWarps * 32, kIsLight ? 4 : 0)(const __grid_constant__ Problem p) {
  if (is_wanted(p, p.queries, p.heads)) attend(p, p.queries);
}
)";

struct Survey {
  Strided cells, sights;
};

class AttentionLowering {
 public:
  /// Without `is_wanted`, all samples are.
  explicit AttentionLowering(Site& site, const Argument& is_wanted = {})
      : site_(site),
        is_wanted_(is_wanted),
        options_(attributes<AttentionAttributes>(site.node())),
        is_backward_(site.node().kind != OpKind::Attention),
        forward_(options_.forward_operand_count()),
        tiles_(choose_tiles(site.setting.facts, site.dtype(0), site.dtype(1), site.view(0).shape[3],
                            site.view(2).shape[3], is_backward_)) {}

  void run() && {
    const Shape &q = site_.view(0).shape, &k = site_.view(1).shape;
    Definitions definitions = tiles_.define(lanes(), options_, bias_form());
    const Arguments arguments = problem(options_.has_mask ? survey_mask(definitions) : Survey());
    const auto launch = [&](std::string_view kernel, const Shape& owned) {
      site_.launch(definitions.before(kernel), tiles_.launch(owned), arguments);
    };
    if (!is_backward_) {
      definitions.line(kAttentionForward);
      return launch(kForwardEntry, q);
    }
    if (site_.has_result(3)) site_.clear(site_.result(3));
    const int64_t samples = samples_of_block();
    definitions.number("kGivesBias", site_.has_result(3)).number("kSamples", samples);
    launch(kAttentionBackwardByQueries, q.with(0, q[0] / samples));
    launch(kAttentionBackwardByKeys, k);
  }

 private:
  Strided operand(size_t index, bool is_there = true) const {
    return is_there ? Strided{site_.operand(index), site_.view(index)} : Strided();
  }
  Strided result(size_t index) const {
    return site_.has_result(index) ? Strided{site_.result(index), dense_view(site_.node().results[index].shape)}
                                   : Strided();
  }
  Strided gradient(size_t index) const { return is_backward_ ? attention_gradient(site_, index) : Strided(); }
  /// One of y, shift and log_sum.
  Strided forward_result(size_t index) const { return is_backward_ ? operand(forward_ + index) : result(index); }

  BiasForm bias_form() const {
    if (!options_.has_bias) return {};
    const Strides& strides = site_.view(options_.bias_operand()).strides;
    return {.dtype = site_.dtype(options_.bias_operand()), .is_dense = strides[3] == 1, .is_one_row = strides[2] == 0};
  }

  int64_t samples_of_block() const {
    if (!site_.has_result(3) || site_.node().results[3].shape[0] > 1 || site_.view(1).shape[1] > tiles_.met) return 1;
    const Shape& q = site_.view(0).shape;
    const int64_t spare = tiles_.launch(q).blocks / (kFewestBlocksEach * site_.setting.facts.processors);
    int64_t samples = std::clamp<int64_t>(spare, 1, kMostBlockSamples);
    while (q[0] % samples != 0) --samples;
    return samples;
  }

  /// The most elements that every row of the inputs can be loaded by.
  int64_t lanes() const {
    int64_t all = kVectorBytes / static_cast<int64_t>(size_of(site_.dtype(0)));
    for (const auto& [memory, view] :
         {operand(0), operand(1), operand(2), forward_result(0), operand(forward_ + 3, is_backward_)})
      if (view.shape.rank() > 0)
        all |= view.offset | view.shape[3] | view.strides[0] | view.strides[1] | view.strides[2];
    return all & -all;
  }

  /// Launches `kAttentionSurvey`, whose cells repeat along the axes that the mask does.
  Survey survey_mask(const Definitions& definitions) const {
    const auto [memory, view] = operand(options_.mask_operand());
    Shape own = view.shape;
    for (int axis = 0; axis < own.rank(); ++axis)
      if (view.strides[axis] == 0) own = own.with(axis, 1);
    View cells = dense_view({own[0], own[1], parts_of(own[2], kCellSide), parts_of(own[3], kCellSide)});
    for (int axis = 0; axis < own.rank(); ++axis)
      if (own[axis] == 1) cells.strides[axis] = 0;
    const int64_t count = cells.shape.element_count();
    const Argument bits = site_.scratch(count * kCellBytes), sights = site_.scratch(count);
    site_.launch(definitions.before(kAttentionSurvey), {count, kBlockThreads},
                 {memory, view.strides[0], view.strides[1], view.strides[2], view.strides[3], bits, sights, own[1],
                  own[2], own[3]});
    return {.cells = {bits, cells}, .sights = {sights, cells}};
  }

  /// The kernels' `Problem`.
  Arguments problem(const Survey& mask) const {
    const Shape &q = site_.view(0).shape, &k = site_.view(1).shape;
    const Shape rows{q[0], q[2], q[1]};
    const Strided agreement{site_.scratch(is_backward_ ? TensorType{rows}.byte_count() : 0), dense_view(rows)};
    Arguments arguments;
    for (const auto& [memory, view] :
         {operand(0), operand(1), operand(2), forward_result(0), operand(forward_ + 3, is_backward_), gradient(0),
          gradient(1), gradient(2), mask.cells, mask.sights, operand(options_.bias_operand(), options_.has_bias),
          result(3), forward_result(1), forward_result(2), agreement}) {
      arguments.insert(arguments.end(), {memory, view.strides[0], view.strides[1], view.strides[2], view.strides[3]});
    }
    const int64_t nearest = options_.left ? std::clamp(options_.offset - *options_.left, -q[1], k[1]) : -q[1];
    const int64_t farthest = options_.right ? std::clamp(options_.offset + *options_.right, -q[1], k[1]) : k[1];
    arguments.insert(arguments.end(), {operand(options_.key_operand(), options_.dropout > 0).memory, is_wanted_, q[1],
                                       k[1], q[2], q[2] / k[2], nearest, farthest});
    return arguments;
  }

  Site& site_;
  Argument is_wanted_;
  const AttentionAttributes& options_;
  bool is_backward_;
  size_t forward_;  // the number of the forward op's operands
  AttentionTiles tiles_;
};

/// Makes them smaller until they fit, or can be no smaller.
AttentionTiles fitted(AttentionTiles tiles, const CardFacts& card, bool is_backward) {
  const auto row_bytes = [&](int64_t length) {
    return tiles.terms * (static_cast<int>((length + 15) / 16 * 16 * size_of(tiles.dtype)) + kVectorBytes);
  };
  const int both = row_bytes(tiles.depth) + row_bytes(tiles.value_depth);
  // Fewer scores at a time leave registers for wide sums, and keep the unrolled f32 code short.
  if (tiles.dtype == DType::F32 || tiles.terms > 1 || tiles.depth + tiles.value_depth > 128) tiles.met = 32;
  for (;; tiles.warps > 1 ? tiles.warps /= 2 : tiles.met /= 2) {
    tiles.shared_bytes = tiles.warps * kRowsPerWarp * (is_backward ? both : row_bytes(tiles.depth)) + tiles.met * both;
    if (tiles.fit(card) || tiles.met == kRowsPerWarp) break;
  }
  const int doubled = tiles.shared_bytes + tiles.met * both;
  if (tiles.can_copy_aside && tiles.terms == 1 && kFewestBlocksWithTwoStages * doubled <= card.shared_bytes)
    tiles.stages = 2, tiles.shared_bytes = doubled;
  return tiles;
}

}  // namespace

bool AttentionTiles::fit(const CardFacts& card) const { return shared_bytes + kStatisticsBytes <= card.shared_bytes; }

Definitions AttentionTiles::define(int64_t lanes, const AttentionAttributes& options, const BiasForm& bias,
                                   double cap) const {
  Definitions definitions;
  definitions.type("T", queries).type("Kept", keys).type("S", dtype).number("kTerms", terms);
  definitions.type("Bias", bias.dtype).number("kHasDenseBias", bias.is_dense).number("kBiasIsOneRow", bias.is_one_row);
  definitions.number("kStages", stages).number("kHasBand", options.left || options.right);
  definitions.number("kDepth", depth).number("kValueDepth", value_depth);
  definitions.number("kWarps", warps).number("kMet", met).number("kLanes", lanes);
  definitions.number("kCopiesAside", can_copy_aside && terms == 1 && lanes * size_of(dtype) == kVectorBytes);
  definitions.number("kCellSide", kCellSide).number("kHasMask", options.has_mask).number("kHasBias", options.has_bias);
  definitions.real("scale", options.scale).real("cap", cap);
  definitions.number("kDrops", options.dropout > 0).number("kDropThreshold", dropout_threshold(options.dropout));
  return definitions.real("keep_scale", 1 / (1 - options.dropout))
      .line(kFragments)
      .line(kSplitting)
      .line(kAttentionTiles);
}

Launch AttentionTiles::launch(const Shape& owned) const {
  return {owned[0] * owned[2] * parts_of(owned[1], int64_t{warps} * kRowsPerWarp), warps * kWarpThreads, shared_bytes};
}

AttentionTiles choose_tiles(const CardFacts& card, DType queries, DType keys, int64_t depth, int64_t value_depth,
                            bool is_backward) {
  const bool has_tensor_cores = card.architecture >= kTensorCoreArchitecture;
  AttentionTiles tiles{.queries = queries,
                       .keys = keys,
                       .dtype = has_tensor_cores && keys == queries ? queries : DType::F32,
                       .depth = depth,
                       .value_depth = value_depth,
                       .can_copy_aside = has_tensor_cores};
  if (has_tensor_cores && tiles.dtype == DType::F32) {
    AttentionTiles split = tiles;
    split.dtype = DType::BF16, split.terms = kTermsOfF32;
    split = fitted(split, card, is_backward);
    if (split.warps == tiles.warps) return split;  // smaller tiles would lose what the tensor cores gain
  }
  return fitted(tiles, card, is_backward);
}

bool attention_backward_fits(const CardFacts& card, const std::vector<TensorType>& operands) {
  return choose_tiles(card, operands[0].dtype, operands[1].dtype, operands[0].shape[3], operands[2].shape[3], true)
      .fit(card);
}

Strided attention_gradient(const Site& site, size_t operand) {
  const Shape& shape = site.view(operand).shape;
  if (site.node().kind == OpKind::AttentionBackward) return {site.result(operand), dense_view(shape)};
  int64_t first_head = 0;
  for (size_t earlier = 0; earlier < operand; ++earlier) first_head += site.view(earlier).shape[2];
  const View part = sliced(dense_view(site.node().results[0].shape), shape, {0, 0, first_head, 0}, Ints(4, 1));
  return {site.write(site.step.results[0], part.offset), part};
}

void attend_again(Site& site, const Argument& is_wanted) { AttentionLowering(site, is_wanted).run(); }

void lower_attention(Site& site) {
  if (site.node().kind == OpKind::BackendOp) site.call_name = to_string(OpKind::AttentionBackward);
  if (!attend_by_cudnn(site)) AttentionLowering(site).run();
}

}  // namespace cotan::cuda
