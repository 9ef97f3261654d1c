// Folds chains such as (conv(x, w) - mean) * scale + beta into conv(x, w * scale) + (beta - mean * scale).
#include <cfloat>
#include <cmath>
#include <map>
#include <utility>

#include "compiler/hoisting.h"
#include "compiler/per_channel.h"
#include "compiler/rewrites.h"
#include "compiler/widened.h"
#include "ops/building.h"
#include "ops/rewrite.h"

namespace cotan {
namespace {

/// A product, and the nodes that follow it one after another: reshapes, and arithmetic with a frozen value per channel.
struct Chain {
  uint32_t product;
  int weight_axis;    ///< The channels' axis in the weights.
  int axis_from_end;  ///< Their axis in each value of the chain, as a negative number.
  std::vector<uint32_t> links;
  int scales = 0, shifts = 0;
};

/// Scaling the results of so deep a product takes about a hundredth of its time.
bool is_large_matrix(const TensorType& weights) {
  constexpr int64_t kLeastDepth = 512;
  constexpr size_t kLeastBytes = 1 << 20;
  return weights.shape[-2] >= kLeastDepth && weights.byte_count() >= kLeastBytes;
}

class ChainFinder {
 public:
  ChainFinder(const Graph& graph, LargeMatrices large)
      : graph_(graph), large_(large), frozen_(frozen_nodes(graph)), uses_(count_uses(graph)) {}

  /// Those that are worth folding, by their last node.
  std::map<uint32_t, Chain> find() && {
    const std::vector<bool> live = live_nodes(graph_);
    for (uint32_t index = 0; index < live.size(); ++index) {
      if (!live[index] || frozen_[index]) continue;
      start_at(index);
      extend_with(index);
    }
    std::erase_if(chains_, [](const auto& entry) { return entry.second.scales == 0 && entry.second.shifts < 2; });
    return std::move(chains_);
  }

 private:
  void start_at(uint32_t index) {
    const Node& node = graph_.nodes()[index];
    const auto* window = find_attributes<WindowAttributes>(node);
    const bool is_transposed = node.kind == OpKind::ConvBackwardInput && window->groups == 1;
    if (node.kind != OpKind::MatMul && node.kind != OpKind::Conv && !is_transposed) return;
    // Scaling 16-bit weights would round them again, and scaling shared ones would keep them twice.
    const auto& [shape, dtype] = node.results[0];
    if (dtype != DType::F32 || shape.element_count() == 0 || !frozen_[node.operands[1].node] ||
        uses_[node.operands[1]] > 1)
      return;
    if (window) {
      chains_[index] = {index, is_transposed ? 1 : 0, window->channel_axis() - shape.rank()};
    } else if (graph_.nodes()[node.operands[1].node].kind != OpKind::Broadcast) {
      if (large_ == LargeMatrices::Kept && is_large_matrix(graph_.type(node.operands[1]))) return;
      chains_[index] = {index, shape.rank() - 1, -1};
    }
  }

  void extend_with(uint32_t index) {
    const Node& node = graph_.nodes()[index];
    for (size_t side = 0; side < node.operands.size(); ++side) {
      const auto found = chains_.find(node.operands[side].node);
      if (found == chains_.end() || uses_[node.operands[side]] > 1 || !continues(found->second, node, side)) continue;
      auto entry = chains_.extract(found);
      entry.key() = index;
      entry.mapped().links.push_back(index);
      entry.mapped().scales += node.kind == OpKind::Mul || node.kind == OpKind::Div;
      entry.mapped().shifts += node.kind == OpKind::Add || node.kind == OpKind::Sub;
      chains_.insert(std::move(entry));
      return;
    }
  }

  bool continues(const Chain& chain, const Node& node, size_t side) const {
    const Shape& shape = node.results[0].shape;
    // Scaled, weights that are stored in 16 bits would take twice the memory.
    const bool scales = node.kind == OpKind::Mul || node.kind == OpKind::Div;
    if (scales && is_widened(graph_, graph_.nodes()[chain.product].operands[1])) return false;
    switch (node.kind) {
      case OpKind::Reshape:
        return chain.axis_from_end == -1 && shape.rank() > 0 && shape[-1] == graph_.type(node.operands[0]).shape[-1];
      case OpKind::Sub:
      case OpKind::Div: return side == 0 && is_frozen_vector(node.operands[1], shape.rank() + chain.axis_from_end);
      case OpKind::Add:
      case OpKind::Mul: return is_frozen_vector(node.operands[1 - side], shape.rank() + chain.axis_from_end);
      default: return false;
    }
  }

  bool is_frozen_vector(ValueId value, int channel_axis) const {
    return frozen_[value.node] && is_per_channel(graph_.value(value), channel_axis);
  }

  const Graph& graph_;
  LargeMatrices large_;
  std::vector<bool> frozen_;
  ValueMap<int> uses_;
  std::map<uint32_t, Chain> chains_;
};

/// A larger scale could overflow the terms of a sum that fits, or magnify the rounding of the shift. The product of two
/// that are no smaller cannot underflow, so a zero scale is truly zero.
Value is_moderate(const Value& scale) {
  constexpr double kLeastScale = 0x1p-60, kGreatestScale = 0x1p16;
  const Value size = abs(scale);
  return equal(size, 0) | ((size >= kLeastScale) & (size <= kGreatestScale));
}

/// For each channel, whether its scaled weights stay far from overflow, and those that are normal numbers stay so.
Value keeps_range(const Value& weights, int axis, const Value& scale) {
  constexpr double kGreatestWeight = 0x1p60;
  Ints others = all_axes(weights.rank());
  others.erase(others.begin() + axis);
  const Value sizes = abs(weights), factor = abs(scale);
  const Value least = reduce_min(where(sizes < FLT_MIN, HUGE_VAL, sizes), others);
  return (reduce_max(sizes, others) * factor <= kGreatestWeight) & (equal(factor, 0) | (least * factor >= FLT_MIN));
}

/// Gives the chain's result, and adds an assumption that says for each channel whether that is right.
Value fold(const Graph& graph, const Chain& chain, Rewriter& rewriter, Graph& target, Values& assumptions) {
  Value scale, shift, is_safe;
  const auto assume = [&](const Value& condition) { is_safe = is_safe ? is_safe & condition : condition; };
  uint32_t previous = chain.product;
  for (const uint32_t index : chain.links) {
    const Node& link = graph.nodes()[index];
    const bool follows_first = link.operands[0].node == std::exchange(previous, index);
    if (link.kind == OpKind::Reshape) continue;
    const Value other = rewriter[link.operands[follows_first ? 1 : 0]];
    const Value vector = channel_vector(other, other.rank() + chain.axis_from_end);
    if (link.kind == OpKind::Add || link.kind == OpKind::Sub) {
      shift = add_optional(shift, link.kind == OpKind::Add ? vector : -vector);
    } else {
      const Value factor = link.kind == OpKind::Mul ? vector : reciprocal(vector);
      if (scale) assume(is_moderate(factor));
      scale = scale ? scale * factor : factor;
      assume(is_moderate(scale));
      if (shift) shift = shift * factor;
    }
  }
  const Node& product = graph.nodes()[chain.product];
  Value weights = rewriter[product.operands[1]];
  if (shift) assume(is_finite(shift));
  if (scale) {
    assume(keeps_range(weights, chain.weight_axis, scale));
    weights = weights * along_axis(scale, chain.weight_axis, weights.rank());
  }
  assumptions.push_back(is_safe);
  const Value scaled = copy_node({target, product, {rewriter[product.operands[0]], weights}})[0];
  const Value result = reshape_to(scaled, graph.nodes()[previous].results[0].shape);
  return shift ? result + along_axis(shift, result.rank() + chain.axis_from_end, result.rank()) : result;
}

}  // namespace

Graph fold_channel_scales(Graph graph, bool may_assume, LargeMatrices large) {
  if (!may_assume) return graph;
  const std::map<uint32_t, Chain> chains = ChainFinder(graph, large).find();
  if (chains.empty()) return graph;
  Graph target(graph.name());
  Rewriter rewriter(graph, target);
  rewriter.copy_declarations();
  Values assumptions;
  rewriter.run([&](const Application&, size_t index) -> Values {
    const auto chain = chains.find(index);
    if (chain == chains.end()) return {};
    return {fold(graph, chain->second, rewriter, target, assumptions)};
  });
  rewriter.finish();
  for (const Value& assumption : assumptions)
    target.add_output(fmt::format("#assumption{}", target.outputs().size()), assumption);
  return target;
}

}  // namespace cotan
