// Finds the products that can be one step.
#include "backends/cpu/lowerings/sibling_products.h"

#include <map>

#include "backends/cpu/kernels/rounded_product.h"
#include "compiler/hoisting.h"
#include "ops/attributes.h"
#include "ops/building.h"
#include "ops/rewrite.h"

namespace cotan::cpu {
namespace {

/// The nodes of one step.
struct Merger {
  std::vector<uint32_t> products;
  std::optional<Activation> gate;
};
/// By the node that the step takes the place of: the first product, or the multiplication by a gate.
using Mergers = std::map<uint32_t, Merger>;

class Search {
 public:
  explicit Search(const Graph& graph)
      : graph_(graph), frozen_(frozen_nodes(graph)), live_(live_nodes(graph)), uses_(count_uses(graph)) {}

  Mergers run() && {
    for (uint32_t index = 0; index < live_.size(); ++index)
      if (is_candidate(index)) unmerged_[index] = kind_of(node(index));
    for (uint32_t index = 0; index < live_.size(); ++index) {
      if (!live_[index] || node(index).kind != OpKind::Mul) continue;
      const auto& factors = node(index).operands;
      if (!merge_gated(index, factors[0], factors[1])) merge_gated(index, factors[1], factors[0]);
    }
    merge_the_rest();
    return std::move(mergers_);
  }

 private:
  /// Equal for siblings: x, and all that decides a packed form but its rows.
  using Kind = std::pair<ValueId, std::string>;

  const Node& node(uint32_t index) const { return graph_.nodes()[index]; }

  bool is_candidate(uint32_t index) const {
    const auto& operands = node(index).operands;
    return live_[index] && !frozen_[index] && is_rounded_product(graph_, node(index)) &&
           std::all_of(operands.begin() + 1, operands.end(), [&](ValueId stored) { return frozen_[stored.node]; });
  }

  Kind kind_of(const Node& product) const {
    std::string form = product.attributes->text;
    for (const ValueId operand : product.operands) form += to_string(graph_.type(operand).dtype);
    return {product.operands[0], std::move(form)};
  }

  /// The node that a value is a reshape of, or its own, unless something else reads either.
  std::optional<uint32_t> source_of(ValueId value) const {
    for (; uses_[value] == 1; value = node(value.node).operands[0])
      if (node(value.node).kind != OpKind::Reshape) return value.node;
    return std::nullopt;
  }

  bool merge_gated(uint32_t multiplication, ValueId gates, ValueId values) {
    const std::optional<uint32_t> activation = source_of(gates), second = source_of(values);
    if (!activation || !second || node(*activation).kind != OpKind::Activation) return false;
    const Activation gate = attributes<ActivationAttributes>(node(*activation)).kind;
    const std::optional<uint32_t> first = source_of(node(*activation).operands[0]);
    if (!first || !unmerged_.contains(*first) || !unmerged_.contains(*second)) return false;
    if (unmerged_[*first] != unmerged_[*second] || !gate_kernel(active_isa(), gate)) return false;
    unmerged_.erase(*first);
    unmerged_.erase(*second);
    mergers_[multiplication] = {{*first, *second}, gate};
    return true;
  }

  void merge_the_rest() {
    std::map<Kind, uint32_t> open;
    for (const auto& [index, kind] : unmerged_) {
      std::vector<uint32_t>& products = mergers_[open.try_emplace(kind, index).first->second].products;
      products.push_back(index);
      if (products.size() == kMostSiblings) open.erase(kind);
    }
    std::erase_if(mergers_, [](const auto& entry) { return entry.second.products.size() == 1; });
  }

  const Graph& graph_;
  const std::vector<bool> frozen_, live_;
  const ValueMap<int> uses_;
  std::map<uint32_t, Kind> unmerged_;
  Mergers mergers_;
};

/// A step stands where its first product did, so the nodes that make the others' weights must come ahead of their turn.
void copy_weights_first(const Graph& graph, const Mergers& mergers, Rewriter& rewriter, Graph& target) {
  std::vector<bool> is_needed(graph.nodes().size());
  const auto need = [&](std::span<const ValueId> values) {
    for (const ValueId value : values) is_needed[value.node] = true;
  };
  for (const auto& [place, merger] : mergers)
    for (const uint32_t product : merger.products) need(std::span(graph.nodes()[product].operands).subspan(1));
  for (size_t index = is_needed.size(); index-- > 0;)
    if (is_needed[index]) need(graph.nodes()[index].operands);

  for (uint32_t index = 0; index < is_needed.size(); ++index) {
    if (!is_needed[index] || rewriter[{index, 0}]) continue;
    Application op{target, graph.nodes()[index]};
    for (const ValueId operand : op.node.operands) op.operands.push_back(rewriter[operand]);
    uint32_t result = 0;
    for (Value& copy : copy_node(op)) rewriter[{index, result++}] = std::move(copy);
  }
}

}  // namespace

Graph merge_sibling_products(Graph graph, int threads) {
  if (std::ranges::count(graph.nodes(), OpKind::QuantizedMatMul, &Node::kind) < 2) return graph;
  const Mergers mergers = Search(graph).run();
  if (mergers.empty()) return graph;

  Graph target(graph.name());
  Rewriter rewriter(graph, target);
  rewriter.copy_declarations();
  copy_weights_first(graph, mergers, rewriter, target);
  rewriter.run([&](const Application& op, size_t index) -> Values {
    const auto found = mergers.find(index);
    if (found == mergers.end()) return {};
    const auto& [products, gate] = found->second;
    std::vector<QuantizedMatrix> matrices;
    for (const uint32_t product : products) {
      Application sibling{target, graph.nodes()[product]};
      for (const ValueId operand : sibling.node.operands) sibling.operands.push_back(rewriter[operand]);
      matrices.push_back(matrix_of(sibling));
    }
    const Value x = rewriter[graph.nodes()[products[0]].operands[0]];
    const Values results = emit_rounded_products(x, matrices, gate, threads);
    for (size_t other = 1; other < results.size(); ++other) rewriter[{products[other], 0}] = results[other];
    return {reshape_to(results[0], op.type().shape)};
  });
  rewriter.finish();
  return target;
}

}  // namespace cotan::cpu
