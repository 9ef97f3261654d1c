// The sources of the attention kernels, whose memory is linear in the length. attention.cpp defines their constants.
#pragma once

#include <string_view>

namespace cotan::cuda {

/// What all three kernels begin with.
extern const std::string_view kAttentionTiles;
extern const std::string_view kAttentionForward;
/// Gives dq and the bias's gradient. It runs first, since it also sums y * dy over each row.
extern const std::string_view kAttentionBackwardByQueries;
/// Gives dk and dv.
extern const std::string_view kAttentionBackwardByKeys;

}  // namespace cotan::cuda
