// The sources of the attention kernels, whose memory is linear in the length, and their tiles.
#pragma once

#include "backends/cuda/site.h"
#include "ops/attributes.h"

namespace cotan::cuda {

/// What all the kernels begin with.
extern const std::string_view kAttentionTiles;
/// Packs each cell of a mask into bits, and notes whether it hides all, some or none. The others pass over tiles that
/// are all hidden, as most are where several texts share a row.
extern const std::string_view kAttentionSurvey;
/// Defines `attend(problem, places)`, for a kernel to call.
extern const std::string_view kAttentionForward;
/// Gives dq and the bias's gradient. It runs first, since it also sums y * dy over each row. A block takes `kSamples`
/// samples in turn. If those are several, all keys are in one tile, and the samples share their bias.
extern const std::string_view kAttentionBackwardByQueries;
/// Gives dk and dv.
extern const std::string_view kAttentionBackwardByKeys;

struct BiasForm {
  DType dtype = DType::F32;
  bool is_dense = false;    ///< Along the keys.
  bool is_one_row = false;  ///< The same for all queries.
};

struct AttentionTiles {
  DType queries, keys, dtype;  ///< In memory, and in the tiles. Values are as keys.
  int terms = 1;               ///< That a tile holds each value as.
  int64_t depth, value_depth;
  bool can_copy_aside;
  int warps = 4, met = 64, stages = 1;
  int shared_bytes = 0;

  bool fit(const CardFacts& card) const;
  /// `kAttentionTiles` with its constants. Every row of the inputs can be loaded `lanes` elements at a time.
  Definitions define(int64_t lanes, const AttentionAttributes& options, const BiasForm& bias, double cap = 0) const;
  /// For a kernel whose blocks own parts of this [B, S, H, D].
  Launch launch(const Shape& owned) const;
};
/// Adds these kernels to the site's attention, for just the samples that a list of bools marks.
void attend_again(Site& site, const Argument& is_wanted);

/// The largest that fit, or else the smallest.
AttentionTiles choose_tiles(const CardFacts& card, DType queries, DType keys, int64_t depth, int64_t value_depth,
                            bool is_backward);

}  // namespace cotan::cuda
