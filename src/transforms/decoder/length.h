// Making the length of a decoder's past, which a probe holds as numbers, a value that comes with each run.
#pragma once

#include "transforms/decoder/probe.h"

namespace cotan::decoder {

/// The past of the probe that tells lengths from other numbers, and the least past that it tells them at.
inline constexpr int64_t kShortPast = 2, kLeastLongPast = 8;

struct RuntimeLength {
  Graph graph;
  /// From the longest down: each length up to the probe's that decides some branch otherwise than the one before it.
  Ints turns;
};
/// In a probe of one token after `past`, each integer that is close to `past`, and each slice of a table that starts
/// there, follows `kLength` instead. Integers that `short_probe` has too stay. That is only a conjecture: whoever uses
/// it must check it at other lengths.
RuntimeLength with_runtime_length(Graph probe, int64_t past, const Graph& short_probe);

}  // namespace cotan::decoder
