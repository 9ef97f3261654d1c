// Deriving a step from the longest probe, and holding it to the others.
#include "transforms/decoder/token_step.h"

#include <set>

#include "ir/graph_state.h"
#include "ops/building.h"
#include "ops/cached_attention.h"
#include "transforms/axes.h"
#include "transforms/decoder/length.h"
#include "transforms/decoder/single_out.h"
#include "transforms/passes.h"

namespace cotan::decoder {
namespace {

constexpr size_t kMostTurns = 8;          // each costs a probe
constexpr int64_t kLongestPrompt = 2048;  // its whole mask is computed

std::string_view settings_of(const Node& node) {
  return node.attributes ? std::string_view(node.attributes->text) : "";
}

/// A graph's nodes that depend on the tokens, and for each other node a hash of its whole computation.
struct Outline {
  explicit Outline(const Graph& graph) : depends(token_dependent_nodes(graph)) {
    for (const Node& node : graph.nodes()) {
      if (depends[keys.size()]) {
        path.push_back(keys.size());
        keys.push_back(path.size());
        continue;
      }
      const bool is_named = node.kind == OpKind::Input || node.kind == OpKind::Parameter;
      size_t hash = std::hash<std::string_view>()(is_named ? std::string_view(node.name) : settings_of(node));
      const auto mix = [&](size_t word) { hash = (hash ^ hash >> 32 ^ word) * 0x9e3779b97f4a7c15 + 1; };
      mix(static_cast<size_t>(node.kind));
      mix(static_cast<size_t>(node.results[0].dtype));
      for (const int64_t size : node.results[0].shape) mix(size);
      for (const ValueId operand : node.operands) mix(keys[operand.node] + operand.result);
      keys.push_back(hash);
    }
  }

  std::vector<bool> depends;
  std::vector<uint32_t> path;
  std::vector<size_t> keys;  ///< By node: its place on the path, or that hash.
};

/// A window does not show until the past is longer.
std::string settings_at(const Node& node, int64_t past) {
  if (node.kind != OpKind::CachedAttention) return std::string(settings_of(node));
  CachedAttentionAttributes options = attributes<CachedAttentionAttributes>(node);
  if (options.window > past) options.window.reset();
  return describe(options);
}

/// An operand that does not depend on the tokens, and that another step computes in another way.
struct Fork {
  uint32_t node;
  size_t operand;
  ValueId other;
};

/// A bias has an entry for each place that its probe had.
bool is_bias(const Node& node, size_t operand) { return has_cache_bias(node) && operand == kCacheBias; }

[[noreturn]] void refuse_difference(const Node& node, int64_t past) {
  refuse("{} depends on the past's length in a way that cotan cannot follow, as a past of {} shows",
         describe_node(node), past);
}

/// Throws unless the two take the tokens through the same ops, as far as a past of that length shows.
std::vector<Fork> find_forks(const Joined& step, const Joined& other, int64_t past) {
  const Outline ours(step.graph), theirs(other.graph);
  const auto is_same = [&](ValueId a, ValueId b) {
    return ours.keys[a.node] == theirs.keys[b.node] && a.result == b.result;
  };
  std::vector<Fork> forks;
  for (size_t at = 0; at < ours.path.size(); ++at) {
    const Node& node = step.graph.nodes()[ours.path[at]];
    if (at == theirs.path.size()) refuse_difference(node, past);
    const Node& twin = other.graph.nodes()[theirs.path[at]];
    if (node.kind != twin.kind || node.results != twin.results || node.operands.size() != twin.operands.size() ||
        settings_at(node, past) != settings_at(twin, past)) {
      refuse_difference(node, past);
    }
    for (size_t operand = 0; operand < node.operands.size(); ++operand) {
      const ValueId a = node.operands[operand], b = twin.operands[operand];
      if (is_same(a, b)) continue;
      const bool are_alike = step.graph.type(a) == other.graph.type(b) || is_bias(node, operand);
      if (ours.depends[a.node] || theirs.depends[b.node] || !are_alike) refuse_difference(node, past);
      forks.push_back({ours.path[at], operand, b});
    }
  }
  const auto id = &Graph::Output::id;
  if (!std::ranges::equal(step.graph.outputs(), other.graph.outputs(), is_same, id, id) || step.layers != other.layers)
    refuse("its outputs depend on the past's length, as a past of {} shows", past);
  return forks;
}

/// The elements that lie within `shape`, which differs from the tensor's in its last axis at most.
std::vector<double> leading_columns(const Tensor& tensor, const Shape& shape) {
  std::vector<double> all = tensor.to_vector<double>(), kept;
  if (tensor.shape() == shape) return all;
  for (auto row = all.begin(); row != all.end(); row += tensor.shape()[-1])
    kept.insert(kept.end(), row, row + std::min(shape[-1], tensor.shape()[-1]));
  return kept;
}

void check_against(const Joined& step, const Joined& truth, int64_t past) {
  Evaluator ours(step.graph, past), theirs(truth.graph, past);
  for (const Fork& fork : find_forks(step, truth, past)) {
    const Node& node = step.graph.nodes()[fork.node];
    const Tensor &found = ours(node.operands[fork.operand]), &expected = theirs(fork.other);
    if (leading_columns(found, expected.shape()) != expected.to_vector<double>()) refuse_difference(node, past);
  }
}

/// Throws if a position lies beyond a table.
void check_tables(const Graph& step, int64_t past) {
  const std::vector<bool> on_tokens = token_dependent_nodes(step), on_inputs = input_dependent_nodes(step);
  Evaluator evaluator(step, past);
  for (uint32_t index = 0; index < on_inputs.size(); ++index) {
    if (on_inputs[index] && !on_tokens[index]) evaluator({index, 0});
  }
}

/// What `derive` gives for the longest past that it takes. Tables can end in many ways, so that is found by bisection.
template <class Derive>
auto for_longest_past(int64_t at_least, int64_t at_most, const Derive& derive) {
  std::optional<decltype(derive(at_most))> best;
  const auto succeeds = [&](int64_t past) {
    try {
      best = derive(past);
      return true;
    } catch (const Error& error) {
      if (error.kind() == ErrorKind::OutOfMemory || error.kind() == ErrorKind::Internal) throw;
      return false;
    }
  };
  if (succeeds(at_most)) return std::move(*best);
  best = derive(at_least);
  for (int64_t longest = at_least, too_long = at_most; longest + 1 < too_long;) {
    const int64_t middle = (longest + too_long) / 2;
    (succeeds(middle) ? longest : too_long) = middle;
  }
  return std::move(*best);
}

std::set<int64_t> windows_of(const Graph& step) {
  std::set<int64_t> windows;
  for (const Node& node : step.nodes()) {
    if (node.kind != OpKind::CachedAttention) continue;
    if (const auto window = attributes<CachedAttentionAttributes>(node).window) windows.insert(*window);
  }
  return windows;
}

class Derivation {
 public:
  Derivation(const Model& model, int64_t rows)
      : model_(model), rows_(rows), short_probe_(probe(kShortPast)), short_step_(join(short_probe_, kShortPast)) {}

  TokenStep up_to(int64_t at_most) const {
    return checked(for_longest_past(kLeastLongPast, at_most, [&](int64_t past) { return conjecture(past); }));
  }

 private:
  struct Conjecture {
    TokenStep step;
    Ints turns;
  };

  Graph probe(int64_t past) const { return build_probe(model_, {.rows = rows_, .past = past}); }
  Joined join(const Graph& probe, int64_t past) const { return join_pasts(probe, past, model_.may_have_biases); }

  Conjecture conjecture(int64_t past) const {
    Graph built = probe(past);
    std::vector<Tie> ties(ties_of(built).begin(), ties_of(built).end());
    RuntimeLength general = with_runtime_length(std::move(built), past, short_probe_);
    TokenStep step{join(general.graph, past), std::move(ties), 1, past};
    check_tables(step.graph, past);
    return {std::move(step), std::move(general.turns)};
  }

  void check_at(const TokenStep& step, int64_t past) const {
    check_against(step, past == kShortPast ? short_step_ : join(probe(past), past), past);
  }

  TokenStep checked(Conjecture conjecture) const {
    TokenStep& step = conjecture.step;
    if (conjecture.turns.size() > kMostTurns) refuse("it branches at more than {} lengths of the past", kMostTurns);
    for (const int64_t turn : conjecture.turns) {
      try {
        check_at(step, turn - 1);
      } catch (const Error&) {
        step.shortest = turn;
        break;
      }
    }
    // Neighbours tell a window from chunks, and a position from whatever else happens to equal it.
    if (step.longest > step.shortest) check_at(step, step.longest - 1);
    check_at(step, std::max(step.shortest, kShortPast));
    // A window might apply only to much longer texts, and a short past shows none.
    for (const int64_t window : windows_of(step.graph)) {
      if (window > step.shortest) check_at(step, window);
    }
    return std::move(step);
  }

  const Model& model_;
  int64_t rows_;
  Graph short_probe_;
  Joined short_step_;
};

}  // namespace

TokenStep derive_token_step(const Model& model, int64_t rows, int64_t at_most) {
  if (at_most < kLeastLongPast) refuse("it has room for only {} tokens", at_most + 1);
  return Derivation(model, rows).up_to(at_most);
}

TokenStep derive_step_from_prompts(const Model& model, int64_t at_most) {
  const auto step_for = [&](int64_t past) {
    Graph probe = build_probe(model, {.tokens = past + 1});
    std::vector<Tie> ties(ties_of(probe).begin(), ties_of(probe).end());
    TokenStep step{single_out_token(std::move(probe)), std::move(ties), 1, past};
    check_tables(step.graph, past);
    return step;
  };
  const auto tokens = std::ranges::find(model.inputs, kTokens, &InputSpec::name);
  if (tokens != model.inputs.end() && tokens->shape.size() == 2 && !tokens->shape[1].is_dynamic) {
    const int64_t length = tokens->shape[1].size;
    if (length <= kShortPast || length > kLongestPrompt) refuse("it takes exactly {} tokens", length);
    return step_for(length - 1);
  }
  const TokenStep short_step = step_for(kShortPast);
  TokenStep step = for_longest_past(kShortPast, std::clamp(at_most, kShortPast, kLongestPrompt - 1), step_for);
  for (int64_t past = 0; past <= kShortPast; ++past) check_against(step, short_step, past);
  return step;
}

TokenStep combine(const TokenStep& earlier, const TokenStep& later) {
  const std::vector<Fork> forks = find_forks(later, earlier, earlier.longest);
  Graph tables = earlier.graph;
  Values forked;
  for (const Fork& fork : forks) forked.push_back(tables.value(fork.other));
  tables.set_outputs(forked);

  Graph both(later.graph.name());
  Rewriter rewriter(later.graph, both);
  rewriter.copy_declarations();
  const Value length = both.find(kLength);
  const Value is_long = maximum(both.input(kTotal, {}, DType::I64), length + 1) > later.shortest;
  const Values early = inline_graph(tables, both, {both.find(kTokens), minimum(length, earlier.longest)});
  size_t next = 0;
  rewriter.run([&](Application op, size_t index) {
    for (; next < forks.size() && forks[next].node == index; ++next) {
      Value& operand = op.operands[forks[next].operand];
      operand = where(is_long, operand, early[next]);
    }
    return copy_node(op);
  });
  rewriter.finish();
  return {{simplify(both), later.layers}, later.ties, earlier.shortest, later.longest};
}

void bind_step(const TokenStep& step, Rewriter& rewriter, const Value& tokens, const Value& length,
               const Value& total) {
  for (const auto& [name, argument] : {std::pair(kTokens, tokens), {kLength, length}, {kTotal, total}}) {
    if (const Graph::Input* input = find_input(step.graph, name)) rewriter[input->id] = argument;
  }
  add_ties(tokens.graph(), step.ties);
  rewriter.declare_sources();
}

}  // namespace cotan::decoder
