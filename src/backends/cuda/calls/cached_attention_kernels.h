// The sources of the kernels for attention over a cache. cached_attention.cpp defines their constants.
#pragma once

#include <string_view>

namespace cotan::cuda {

/// What all three kernels begin with.
extern const std::string_view kCachedStep;
/// The whole op, for one token in each row.
extern const std::string_view kCachedToken;
/// For more tokens: rotates the queries, writes the cache, and clears y, whose padding the tiles leave alone.
extern const std::string_view kCacheWriting;
/// Then plain attention, on the part of the cache that is live in a block's row. It follows `kAttentionForward`.
extern const std::string_view kCachedTiles;

}  // namespace cotan::cuda
