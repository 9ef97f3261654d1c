// Exporters guard attention against rows that see no key, and mask it in ways that differ only in such rows. A
// decoder's token always sees itself, so here the guards go and every mask becomes a bias, which `raise` then takes.
#include "transforms/decoder/attention.h"

#include <cmath>
#include <set>

#include "ir/graph_state.h"
#include "ops/rewrite.h"
#include "transforms/passes.h"
#include "transforms/raise_matchers.h"

namespace cotan::decoder {
namespace {

constexpr int kLongestWalk = 16;
constexpr double kHidden = -10000;  // the least that exporters hide a key with

bool only_masks(double bias) { return bias == 0 || bias <= kHidden; }
bool hides(const Value& score) { return number(score).value_or(0) <= kHidden; }

/// As `number`, but also for a parameter, which is what an importer makes of a scale that may have been learnt.
std::optional<double> factor_in(Value value) {
  while (op_of(value.node()).op_class == OpClass::View) value = operand(value);
  if (!is(value, OpKind::Parameter) || value.shape().element_count() != 1) return number(value);
  const Tensor& stored = find_param(value.graph(), value.node().name)->value;
  return stored ? std::optional(stored.item<double>()) : std::nullopt;
}

/// The operand that `where(max(scores) == -inf, a, b)` takes for a row that has a key, or 0 for another node.
size_t guarded_side(OpKind kind, const Value& first_operand) {
  if (kind != OpKind::Select) return 0;
  const Value condition = skip(OpKind::Broadcast, first_operand), test = skip(OpKind::Not, condition);
  if (!is(test, OpKind::Equal) || !is(operand(test, 0), OpKind::ReduceMax) || number(operand(test, 1)) != -HUGE_VAL)
    return 0;
  return is(condition, OpKind::Not) ? 1 : 2;
}

Values drop_markers_and_guards(const Application& op, size_t /*index*/) {
  if (op.node.kind == OpKind::StraightThrough) return {op[0]};
  const size_t side = op.operands.empty() ? 0 : guarded_side(op.node.kind, op[0]);
  return side > 0 ? Values{op[side]} : Values();
}

/// cotan itself saves the query heads of a key head as further queries, [B, Hk, G * S, D]. For the reshape that takes
/// such a product apart again, this gives the product with repeated keys or values.
Values unstack_heads(const Application& op) {
  if (op.node.kind != OpKind::Reshape || !is(op[0], OpKind::MatMul)) return {};
  const Shape &stacked = op[0].shape(), &apart = op.type().shape;
  if (stacked.rank() != 4 || apart.rank() != 4 || apart[0] != stacked[0] || apart[3] != stacked[3]) return {};
  if (apart.element_count() == 0 || apart[1] == stacked[1] || apart[1] % stacked[1] != 0) return {};
  const auto repeated = [&](const Value& heads) {
    const Value single = unsqueeze(heads, {2});
    return reshape_to(broadcast_to(single, single.shape().with(2, apart[1] / stacked[1])),
                      heads.shape().with(1, apart[1]));
  };
  const Value shared = operand(op[0], 1);
  const bool is_keys = is(shared, OpKind::Transpose) && attributes<TransposeAttributes>(shared.node()).order[3] != 3;
  return {matmul(reshape_to(skip(OpKind::Reshape, operand(op[0])), apart.with(3, shared.shape()[2])),
                 is_keys ? transpose(repeated(transpose(shared))) : repeated(shared))};
}

Values respell(const Application& op, size_t index) {
  const Values unstacked = unstack_heads(op);
  return unstacked.empty() ? drop_markers_and_guards(op, index) : unstacked;
}

/// What lies between a softmax and the product of queries and keys.
struct ScorePath {
  std::vector<uint32_t> steps;  ///< Masks with a fill, clamps from below, a cap's tanh, and scaling by parameters.
  double cap = 0;
  Value keys;  ///< Null if the softmax is of something else.
};

ScorePath follow_scores(Value scores, const std::vector<bool>& depends) {
  const auto varies = [&](const Value& value) { return bool(depends[value.id().node]); };
  ScorePath path;
  double factor = 1;
  for (int step = 0; step < kLongestWalk; ++step) {
    const Node& node = scores.node();
    Values operands = values_of(node.operands, scores.graph());
    const auto inner = std::ranges::find_if(operands, varies);
    if (node.kind == OpKind::MatMul && std::ranges::all_of(operands, varies)) path.keys = operands[1];
    if (std::ranges::count_if(operands, varies) != 1) break;
    Value next = std::move(*inner);
    const bool is_first = inner == operands.begin();
    operands.erase(inner);

    const bool is_scaled = node.kind == OpKind::Mul || (node.kind == OpKind::Div && is_first);
    const bool is_filled = node.kind == OpKind::Max || (node.kind == OpKind::Select && !is_first);
    const bool is_capped = path.cap > 0;  // then only scaling may come before
    if (is_scaled && factor_in(operands[0]) > 0) {
      factor *= std::pow(*factor_in(operands[0]), node.kind == OpKind::Mul ? 1 : -1);
      if (!number(operands[0])) path.steps.push_back(scores.id().node);
    } else if (!is_capped && (node.kind == OpKind::Tanh || (is_filled && hides(operands.back())))) {
      if (node.kind == OpKind::Tanh) path.cap = factor;
      path.steps.push_back(scores.id().node);
    } else if (node.kind != OpKind::Cast && node.kind != OpKind::Reshape && (is_capped || node.kind != OpKind::Add)) {
      break;
    }
    scores = std::move(next);
  }
  return path;
}

/// The past that the keys begin with, or null.
Value past_behind(Value keys) {
  for (int step = 0; step < kLongestWalk && !is(keys, OpKind::Input); ++step) {
    const bool is_scaled = is(keys, OpKind::Mul) || is(keys, OpKind::Div);
    const bool is_view = op_of(keys.node()).op_class == OpClass::View;
    if (!is_scaled && !is_view && !is(keys, OpKind::Cast) && !is(keys, OpKind::Concat)) break;
    keys = operand(keys, is_scaled && number(operand(keys, 0)) ? 1 : 0);
  }
  return role_of(keys.node()) == Role::Past ? keys : Value();
}

/// For a node among `ScorePath::steps`.
Value plain_step(const Application& op) {
  if (op.node.kind == OpKind::Tanh) return op[0];
  if (op.node.kind == OpKind::Div) return op[0] / *factor_in(op[1]);
  if (op.node.kind == OpKind::Mul) return factor_in(op[1]) ? op[0] * *factor_in(op[1]) : op[1] * *factor_in(op[0]);
  if (op.node.kind == OpKind::Max) return hides(op[1]) ? op[0] : op[1];
  const bool shows = hides(op[2]);
  const Value condition = skip(OpKind::Broadcast, op[0]);
  const Value bias = shows ? where(condition, 0, -HUGE_VAL) : where(condition, -HUGE_VAL, 0);
  return op[shows ? 1 : 2] + cast(bias, op.type().dtype);
}

/// Narrows each query's range to the keys that a mask or a bias, [B, H, queries, keys], leaves.
void narrow(std::vector<KeyRange>& ranges, const Tensor& term, const Node& attention) {
  const std::vector<double> entries = term.to_vector<double>();
  const int64_t queries = term.shape()[2], keys = term.shape()[3], plane = queries * keys;
  const bool is_mask = term.dtype() == DType::Bool;
  const auto is_visible = [&](int64_t at) {
    if (is_mask) return entries[at] != 0;
    if (only_masks(entries[at])) return entries[at] == 0;
    refuse("{} has a bias that is no mask, as ALiBi is", describe_node(attention));
  };
  for (int64_t at = 0; at < std::ssize(entries); ++at) {
    if (is_visible(at) != is_visible(at % plane))
      refuse("the mask of {} differs between heads or rows", describe_node(attention));
  }
  for (int64_t query = 0; query < std::ssize(ranges); ++query) {
    const auto sees = [&](int64_t key) { return is_visible(query % queries * keys + key % keys); };
    auto& [first, last] = ranges[query];
    while (first <= last && !sees(first)) ++first;
    while (first <= last && !sees(last)) --last;
    for (int64_t key = first; key <= last; ++key) {
      if (!sees(key)) refuse("the mask of {} is neither causal nor a window", describe_node(attention));
    }
  }
}

}  // namespace

RaisedProbe raise_probe(const Graph& probe) {
  Graph graph = remove_dead_nodes(rewrite(simplify(probe), respell));
  const std::vector<bool> depends = token_dependent_nodes(graph);
  const bool is_prompt = probe.find(kTokens).shape()[1] > 1;
  std::set<size_t> steps;
  std::map<std::string, double> caps;
  std::vector<double> prompt_caps;
  for (const Node& node : graph.nodes()) {
    if (node.kind != OpKind::Softmax) continue;
    const ScorePath path = follow_scores(graph.value(node.operands[0]), depends);
    const Value past = path.keys ? past_behind(path.keys) : Value();
    if (!(is_prompt ? path.keys : past)) continue;
    steps.insert(path.steps.begin(), path.steps.end());
    if (past) {
      caps[past.node().name] = path.cap;
    } else {
      prompt_caps.push_back(path.cap);
    }
  }
  const RewriteRule plain = [&](const Application& op, size_t index) {
    return steps.contains(index) ? Values{plain_step(op)} : Values();
  };
  if (!steps.empty()) graph = simplify(rewrite(graph, plain));
  return {rewrite(raise(std::move(graph)), drop_markers_and_guards), caps, prompt_caps};
}

bool has_true_bias(const Node& attention, Evaluator& evaluator) {
  const auto& options = attributes<AttentionAttributes>(attention);
  return options.has_bias &&
         !std::ranges::all_of(evaluator(attention.operands[options.bias_operand()]).to_vector<double>(), only_masks);
}

std::vector<KeyRange> seen_keys(const Graph& graph, const Node& attention, Evaluator& evaluator, Bias bias) {
  const auto& options = attributes<AttentionAttributes>(attention);
  if (options.dropout > 0) refuse("{} has dropout", describe_node(attention));
  const int64_t queries = attention.results[0].shape[1], keys = graph.type(attention.operands[1]).shape[1];
  std::vector<KeyRange> ranges;
  for (int64_t own = options.offset; own < options.offset + queries; ++own) {
    ranges.push_back({options.left ? std::max<int64_t>(own - *options.left, 0) : 0,
                      options.right ? std::min(own + *options.right, keys - 1) : keys - 1});
  }
  const size_t end = bias == Bias::Masks ? options.key_operand() : options.bias_operand();
  for (size_t term = options.mask_operand(); term < end; ++term)
    narrow(ranges, evaluator(attention.operands[term]), attention);
  return ranges;
}

}  // namespace cotan::decoder
