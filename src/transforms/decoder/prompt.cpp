// Follows the axis of tokens through the probe of a short prompt, and compares what its positions give them.
#include "transforms/decoder/prompt.h"

#include <set>

#include "ir/elements.h"
#include "ops/cached_attention.h"
#include "transforms/axes.h"
#include "transforms/decoder/attention.h"
#include "transforms/passes.h"
#include "transforms/raise_matchers.h"

namespace cotan::decoder {
namespace {

constexpr int64_t kPromptTokens = 3;  // the middle one has a token on either side

/// What a value has to do with the prompt. Where two meet, the later kind wins.
struct Source {
  enum Kind { Nothing, Positions, EachToken, LastToken, Mixed };
  Kind kind = Nothing;
  int64_t stride = 0;          ///< `EachToken`: element i, in row-major order, is of token i / stride % tokens.
  const Node* node = nullptr;  ///< Where the tokens stopped being apart.
};

class TokenFlow {
 public:
  TokenFlow(const Graph& graph, const TokenStep& step) : graph_(graph), evaluator_(graph, 0), sources_(graph) {
    for (const Node& node : step.graph.nodes()) {
      if (node.kind == OpKind::CachedAttention)
        windows_.push_back(attributes<CachedAttentionAttributes>(node).window.value_or(kPromptTokens));
    }
  }

  void check() {
    const std::vector<bool> is_live = live_nodes(graph_);
    for (uint32_t index = 0; index < is_live.size(); ++index) {
      if (is_live[index]) sources_[{index, 0}] = visit(graph_.nodes()[index]);
    }
    if (layers_ != windows_.size()) refuse("a prompt meets {} attentions, and a token {}", layers_, windows_.size());
    if (const Source& logits = sources_[graph_.outputs()[0].id]; logits.kind == Source::Mixed) refuse_mixing(logits);
  }

 private:
  [[noreturn]] static void refuse_mixing(const Source& source) {
    refuse("the tokens of a prompt meet in {}, which has no past", describe_node(*source.node));
  }

  Source visit(const Node& node) {
    if (node.kind == OpKind::Input)
      return node.name == kTokens ? Source{Source::EachToken, 1} : Source{Source::Positions};
    if (node.kind == OpKind::Attention) return attend(node);
    Source result;
    for (size_t operand = 0; operand < node.operands.size(); ++operand) {
      const Source own = carried(node, operand);
      const bool clashes = std::min(own.kind, result.kind) == Source::EachToken &&
                           std::max(own.kind, result.kind) != Source::Mixed && own.stride != result.stride;
      if (clashes) return {Source::Mixed, 0, &node};
      if (own.kind > result.kind) result = own;
    }
    return result;
  }

  Source carried(const Node& node, size_t operand) const {
    const Source& source = sources_[node.operands[operand]];
    const Source mixed{Source::Mixed, 0, &node};
    const OpClass op_class = op_of(node).op_class;
    if (source.kind == Source::Positions && op_class == OpClass::Reduction) return mixed;
    const bool keeps_order =
        op_class == OpClass::Elementwise || node.kind == OpKind::Reshape || node.kind == OpKind::DynamicQuantize;
    if (source.kind != Source::EachToken || keeps_order) return source;

    const Shape& shape = graph_.type(node.operands[operand]).shape;
    for (int64_t axis = 0; axis < shape.rank(); ++axis) {
      const auto [outer, length, inner] = split_at(shape, axis);
      if (source.stride % inner != 0 || length % (source.stride / inner * kPromptTokens) != 0) continue;
      const auto [link, to] = flow_of(graph_, node, operand)[axis];
      if (link == AxisFlow::Aligned)
        return {Source::EachToken, source.stride / inner * split_at(node.results[0].shape, to).inner};
      if (length == kPromptTokens && takes_last(node, axis)) return {Source::LastToken, 0, &node};
    }
    return mixed;
  }

  bool takes_last(const Node& node, int64_t axis) const {
    if (node.kind == OpKind::Slice) return attributes<SliceAttributes>(node).start[axis] == kPromptTokens - 1;
    const Tensor index = node.kind == OpKind::Gather ? constant_value(graph_.value(node.operands[1])) : Tensor();
    return index && index.element_count() == 1 && (index.item<int64_t>() + 1) % kPromptTokens == 0;
  }

  Source attend(const Node& node) {
    for (size_t operand = 0; operand < 3; ++operand) {
      const ValueId id = node.operands[operand];
      const Source& source = sources_[id];
      if (source.node) refuse_mixing(source);
      const auto [rows, tokens, stride] = split_at(graph_.type(id).shape, 1);
      if (tokens != kPromptTokens || source.stride != stride) refuse_mixing({.node = &node});
    }
    const int64_t window = layers_ < windows_.size() ? windows_[layers_] : kPromptTokens;
    ++layers_;
    const std::vector<KeyRange> seen = seen_keys(graph_, node, evaluator_);
    for (int64_t token = 0; token < kPromptTokens; ++token) {
      if (seen[token] != KeyRange{std::max<int64_t>(token + 1 - window, 0), token})
        refuse("{} is not causal: token {} of a prompt sees those from {} to {}", describe_node(node), token,
               seen[token].first, seen[token].last);
    }
    return {Source::EachToken, split_at(node.results[0].shape, 1).inner};
  }

  const Graph& graph_;
  Evaluator evaluator_;
  ValueMap<Source> sources_;
  Ints windows_;
  size_t layers_ = 0;
};

/// The values that the tokens meet on their way, and that do not depend on them.
std::set<ValueId> side_values(const Graph& graph) {
  const std::vector<bool> depends = token_dependent_nodes(graph), is_live = live_nodes(graph);
  std::set<ValueId> values;
  for (size_t index = 0; index < is_live.size(); ++index) {
    if (!is_live[index] || !depends[index]) continue;
    for (const ValueId operand : graph.nodes()[index].operands) {
      if (!depends[operand.node]) values.insert(skip(OpKind::Broadcast, graph.value(operand)).id());
    }
  }
  return values;
}

/// Whatever the step takes from its position, the prompt must have for each of its tokens in turn.
void check_positions(const Graph& prompt, const Graph& step) {
  const std::vector<bool> follows_length = input_dependent_nodes(step);
  const std::set<ValueId> offered = side_values(prompt);
  Evaluator in_prompt(prompt, 0);
  for (const ValueId needed : side_values(step)) {
    if (!follows_length[needed.node]) continue;
    std::vector<double> expected;
    for (int64_t position = 0; position < kPromptTokens; ++position)
      std::ranges::copy(Evaluator(step, position)(needed).to_vector<double>(), std::back_inserter(expected));
    const auto is_expected = [&](ValueId id) {
      return prompt.type(id).shape.element_count() == std::ssize(expected) &&
             in_prompt(id).to_vector<double>() == expected;
    };
    if (std::ranges::none_of(offered, is_expected))
      refuse("{} gives the tokens of a prompt other positions than single ones",
             describe_node(step.nodes()[needed.node]));
  }
}

}  // namespace

void check_prompt(const Model& model, const TokenStep& step) {
  const auto tokens = std::ranges::find(model.inputs, kTokens, &InputSpec::name);
  if (!tokens->shape[1].is_dynamic) return;  // it takes one token, and so no prompt
  Graph probe = build_probe(model, {.tokens = kPromptTokens});
  probe.set_outputs({probe.find(step.graph.outputs()[0].name)});
  const Graph prompt = raise_probe(probe).graph;
  TokenFlow(prompt, step).check();
  check_positions(prompt, step.graph);
}

}  // namespace cotan::decoder
