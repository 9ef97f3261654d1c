// Finding a decoder's attentions in a probe, and which keys they show to each query.
#pragma once

#include "transforms/decoder/probe.h"

namespace cotan::decoder {

struct RaisedProbe {
  /// It may have dead nodes. It equals the probe where each query sees some key, but for the caps.
  Graph graph;
  /// By the past of the keys: the caps on the scores, which `Attention` cannot hold.
  std::map<std::string, double> caps;
  std::vector<double> prompt_caps;  ///< The same for each spelled attention that has no past.
};
/// Simplifies and raises. It finds more spellings of attention than `raise` alone can, which must be right for any
/// mask.
RaisedProbe raise_probe(const Graph& probe);

/// The keys from `first` to `last`.
struct KeyRange {
  int64_t first, last;
  bool operator==(const KeyRange&) const = default;
};
/// Whether an `Attention` node has a bias that does more than hide keys.
bool has_true_bias(const Node& attention, Evaluator& evaluator);

enum class Bias { Masks, IsKept };
/// What each query of an `Attention` node sees. Throws unless that is one range, the same in each row and head, whose
/// scores are left as they are.
std::vector<KeyRange> seen_keys(const Graph& graph, const Node& attention, Evaluator& evaluator,
                                Bias bias = Bias::Masks);

}  // namespace cotan::decoder
