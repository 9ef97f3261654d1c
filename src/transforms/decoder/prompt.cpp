// Holds the probe of a short prompt to a step: its attentions, and what its positions give the tokens.
#include "transforms/decoder/prompt.h"

#include <set>

#include "ops/cached_attention.h"
#include "transforms/axes.h"
#include "transforms/decoder/attention.h"
#include "transforms/decoder/token_flow.h"
#include "transforms/raise_matchers.h"

namespace cotan::decoder {
namespace {

constexpr int64_t kPromptTokens = 3;  // the middle one has a token on either side

void check_attentions(const Graph& prompt, const Graph& step) {
  Ints expected;
  for (const Node& node : step.nodes()) {
    if (node.kind != OpKind::CachedAttention) continue;
    const std::optional<int64_t> window = attributes<CachedAttentionAttributes>(node).window;
    expected.push_back(std::min(window.value_or(kPromptTokens), kPromptTokens));
  }
  const Ints windows = follow_tokens(prompt).windows;
  if (windows.size() != expected.size())
    refuse("a prompt meets {} attentions, and a token {}", windows.size(), expected.size());
  if (windows != expected) refuse("its attentions give a prompt other windows than a token");
}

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
  check_attentions(prompt, step.graph);
  check_positions(prompt, step.graph);
}

}  // namespace cotan::decoder
