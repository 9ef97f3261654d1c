// Joining each past of a decoder to its present, as the cache of one `CachedAttention`.
#pragma once

#include "ops/cached_attention.h"
#include "transforms/decoder/probe.h"

namespace cotan::decoder {

struct JoinedPast {
  std::string input;
  std::vector<size_t> presents;  ///< The model's outputs that are this past with the new token.
  bool is_cast = false;          ///< Whether its elements change type on the way there.
  bool operator==(const JoinedPast&) const = default;
};

struct JoinedLayer {
  JoinedPast keys, values;
  int64_t heads, head_size;
  bool operator==(const JoinedLayer&) const = default;
};

struct Joined {
  /// From `kTokens`, `kLength` and what is encoded to the model's outputs that are no presents. It is simplified. Its
  /// `CachedAttention` nodes are the layers in order, each on an empty cache of one place, which its user replaces.
  Graph graph;
  std::vector<JoinedLayer> layers;
};

/// The operands of such a node, for one token's queries, keys and values, [B, 1, H, D].
CachedAttentionOperands on_empty_cache(const Value& q, const Value& k, const Value& v);

/// For a probe of one token after `past`. Throws unless each past only gets the token's keys or values appended, and
/// is then an output, and is read by one attention that sees all of it or its last places. Attention to what is
/// encoded stays as it is.
Joined join_pasts(const Graph& probe, int64_t past, bool may_have_biases);

}  // namespace cotan::decoder
