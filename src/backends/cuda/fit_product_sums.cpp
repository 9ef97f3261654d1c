// Finds products that are only added up, through any reshapes and beside any other terms.
#include "backends/cuda/calls/product_sum.h"
#include "backends/cuda/rewrites.h"
#include "ops/building.h"
#include "ops/rewrite.h"

namespace cotan::cuda {
namespace {

// A sum keeps the factors of its first product until those of its last are there, so it stays within about a layer.
constexpr uint32_t kMostNodesApart = 256;

/// What a value is the sum of.
struct Terms {
  std::vector<uint32_t> products;
  std::vector<ValueId> others;
};

class SumFinder {
 public:
  SumFinder(const Graph& graph, const CardFacts& card) : graph_(graph), card_(card), uses_(count_uses(graph)) {}

  /// By the `Add` that gives each.
  std::map<uint32_t, Terms> run() && {
    for (uint32_t index = 0; index < graph_.nodes().size(); ++index) {
      const Node& node = graph_.nodes()[index];
      if (node.kind == OpKind::MatMul) terms_[index] = {{index}};
      if (node.kind == OpKind::Reshape && is_open(node.operands[0])) terms_[index] = terms_[node.operands[0].node];
      if (node.kind == OpKind::Add) add(index, node.operands[0], node.operands[1]);
    }
    return std::move(sums_);
  }

 private:
  bool is_open(ValueId value) const { return uses_[value] == 1 && terms_.contains(value.node); }

  void add(uint32_t index, ValueId first, ValueId second) {
    if (!is_open(first) && !is_open(second)) return;
    Terms all;
    for (const ValueId operand : {first, second}) {
      const Terms part = is_open(operand) ? terms_[operand.node] : Terms{{}, {operand}};
      all.products.insert(all.products.end(), part.products.begin(), part.products.end());
      all.others.insert(all.others.end(), part.others.begin(), part.others.end());
    }
    if (index - std::ranges::min(all.products) > kMostNodesApart) return;
    if (is_open(first) && is_open(second)) {
      if (!gains(all.products)) return;
      sums_[index] = all;
    }
    terms_[index] = std::move(all);
  }

  bool gains(const std::vector<uint32_t>& products) const {
    ProductSum sum{graph_.type({products[0]})};
    for (const uint32_t product : products) {
      if (graph_.type({product}) != sum.result) return false;
      sum.depths.push_back(graph_.type(graph_.nodes()[product].operands[0]).shape[-1]);
    }
    return gains_from_summing(card_, sum, 0);
  }

  const Graph& graph_;
  const CardFacts& card_;
  ValueMap<int> uses_;
  std::map<uint32_t, Terms> terms_, sums_;
};

}  // namespace

Graph fit_product_sums(Graph graph, const CardFacts& card) {
  const std::map<uint32_t, Terms> sums = SumFinder(graph, card).run();
  if (sums.empty()) return graph;
  Graph target(graph.name());
  Rewriter rewriter(graph, target);
  rewriter.copy_declarations();
  rewriter.run([&](const Application& op, size_t index) -> Values {
    const auto found = sums.find(index);
    if (found == sums.end()) return {};
    const auto& [products, others] = found->second;
    Node sum{.kind = OpKind::BackendOp,
             .results = {graph.type({products[0]})},
             .name = graph.nodes()[products[0]].name,
             .attributes = make_attributes(ProductSumAttributes())};
    for (const uint32_t product : products)
      for (const ValueId factor : graph.nodes()[product].operands) sum.operands.push_back(rewriter[factor].id());
    Value total = reshape_to(append(target, std::move(sum))[0], op.type().shape);
    for (const ValueId other : others) total = total + reshape_to(rewriter[other], op.type().shape);
    return {total};
  });
  rewriter.finish();
  return remove_dead_nodes(std::move(target));
}

}  // namespace cotan::cuda
