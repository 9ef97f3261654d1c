// Follows the axis of tokens from node to node.
#include "transforms/decoder/token_flow.h"

#include "ir/elements.h"
#include "transforms/axes.h"
#include "transforms/decoder/attention.h"
#include "transforms/passes.h"

namespace cotan::decoder {
namespace {

[[noreturn]] void refuse_mixing(const Node& node) {
  refuse("the tokens of a prompt meet in {}, which has no past", describe_node(node));
}

class Follower {
 public:
  explicit Follower(const Graph& graph) : graph_(graph), tokens_(graph.find(kTokens).shape()[1]), sources_(graph) {}

  TokenFlow run() && {
    const std::vector<bool> is_live = live_nodes(graph_);
    for (uint32_t index = 0; index < is_live.size(); ++index) {
      if (!is_live[index]) continue;
      const Node& node = graph_.nodes()[index];
      const Source first = sources_[{index, 0}] = visit(node);
      if (first.kind < Source::EachToken || node.kind == OpKind::DynamicQuantize) continue;
      for (uint32_t result = 1; result < node.results.size(); ++result) sources_[{index, result}] = mixed_in(node);
    }
    const Source& logits = sources_[graph_.outputs()[0].id];
    if (logits.kind == Source::Mixed) refuse_mixing(*logits.node);
    return {std::move(sources_), std::move(windows_)};
  }

 private:
  static Source mixed_in(const Node& node) { return {Source::Mixed, 0, &node}; }

  Source visit(const Node& node) {
    if (node.kind == OpKind::Input)
      return node.name == kTokens ? Source{Source::EachToken, 1} : Source{Source::Positions};
    if (node.kind == OpKind::Attention) return attend(node);
    Source result;
    for (size_t operand = 0; operand < node.operands.size(); ++operand) {
      const Source own = carried(node, operand);
      const bool clashes = std::min(own.kind, result.kind) == Source::EachToken &&
                           std::max(own.kind, result.kind) != Source::Mixed && own.stride != result.stride;
      if (clashes) return mixed_in(node);
      if (own.kind > result.kind) result = own;
    }
    return result;
  }

  Source carried(const Node& node, size_t operand) const {
    const Source& source = sources_[node.operands[operand]];
    const OpClass op_class = op_of(node).op_class;
    if (source.kind == Source::Positions && op_class == OpClass::Reduction) return mixed_in(node);
    const bool keeps_order =
        op_class == OpClass::Elementwise || node.kind == OpKind::Reshape || node.kind == OpKind::DynamicQuantize;
    if (source.kind != Source::EachToken || keeps_order) return source;

    const Shape& shape = graph_.type(node.operands[operand]).shape;
    const std::optional<int64_t> axis = token_axis(shape, source.stride, tokens_);
    if (!axis) return mixed_in(node);
    const auto [link, to] = flow_of(graph_, node, operand)[*axis];
    const int64_t within_axis = source.stride / split_at(shape, *axis).inner;
    if (link == AxisFlow::Aligned) return {Source::EachToken, within_axis * split_at(node.results[0].shape, to).inner};
    return shape[*axis] == tokens_ && takes_last(node, *axis) ? Source{Source::LastToken, 0, &node} : mixed_in(node);
  }

  bool takes_last(const Node& node, int64_t axis) const {
    if (node.kind == OpKind::Slice) return attributes<SliceAttributes>(node).start[axis] == tokens_ - 1;
    const Tensor index = node.kind == OpKind::Gather ? constant_value(graph_.value(node.operands[1])) : Tensor();
    return index && index.element_count() == 1 && (index.item<int64_t>() + 1) % tokens_ == 0;
  }

  Source attend(const Node& node) {
    for (size_t operand = 0; operand < 3; ++operand) {
      const ValueId id = node.operands[operand];
      const Source& source = sources_[id];
      if (source.node) refuse_mixing(*source.node);
      const auto [rows, tokens, stride] = split_at(graph_.type(id).shape, 1);
      if (tokens != tokens_ || source.stride != stride) refuse_mixing(node);
    }
    // A long prompt's mask is slow to compute, and most layers share one.
    const std::vector<ValueId> masks(node.operands.begin() + 3, node.operands.end());
    const auto [known, is_new] = known_windows_.try_emplace({node.attributes->text, masks});
    if (is_new) known->second = window_of(node);
    windows_.push_back(known->second);
    return {Source::EachToken, split_at(node.results[0].shape, 1).inner};
  }

  int64_t window_of(const Node& attention) const {
    Evaluator evaluator(graph_, 0);
    const std::vector<KeyRange> seen = seen_keys(graph_, attention, evaluator);
    const int64_t window = std::max<int64_t>(tokens_ - seen.back().first, 1);
    for (int64_t token = 0; token < tokens_; ++token) {
      if (seen[token] != KeyRange{std::max<int64_t>(token + 1 - window, 0), token})
        refuse("{} is not causal: token {} of a prompt sees those from {} to {}", describe_node(attention), token,
               seen[token].first, seen[token].last);
    }
    return window;
  }

  const Graph& graph_;
  int64_t tokens_;
  ValueMap<Source> sources_;
  Ints windows_;
  std::map<std::pair<std::string, std::vector<ValueId>>, int64_t> known_windows_;
};

}  // namespace

TokenFlow follow_tokens(const Graph& prompt) { return Follower(prompt).run(); }

std::optional<int64_t> token_axis(const Shape& shape, int64_t stride, int64_t tokens) {
  for (int64_t axis = 0; axis < shape.rank(); ++axis) {
    const auto [outer, length, inner] = split_at(shape, axis);
    if (length > 0 && inner > 0 && stride % inner == 0 && length % (stride / inner * tokens) == 0) return axis;
  }
  return std::nullopt;
}

}  // namespace cotan::decoder
