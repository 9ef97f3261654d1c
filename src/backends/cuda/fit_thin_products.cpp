// Products of a large matrix with a thin one, such as LoRA's, take as long as reading the large one. So those that
// share it become one product, with their thin factors side by side.
#include <map>
#include <utility>

#include "backends/cuda/reordering.h"
#include "backends/cuda/rewrites.h"
#include "ops/rewrite.h"
#include "transforms/axes.h"

namespace cotan::cuda {
namespace {

constexpr int64_t kThinnest = 8, kThickest = 64;  // whole vectors, and so few that the tensor cores outrun the memory
constexpr int64_t kFewestElements = 1 << 20;      // of the large factor; fewer are read in the time of a kernel's start
constexpr uint32_t kMostNodesApart = 256;         // about a layer

/// Thin products of one large factor, which is operand `side` of each.
struct Siblings {
  size_t side = 0;
  std::vector<uint32_t> products;
};

class ThinProducts {
 public:
  explicit ThinProducts(const Graph& graph) : graph_(graph), is_data_(input_dependent_nodes(graph)) {}

  /// With `are_ready`, the thin factors of all come before the first product.
  std::vector<Siblings> find(bool are_ready) const {
    std::vector<Siblings> all;
    std::map<std::pair<ValueId, size_t>, size_t> latest;
    for (uint32_t index = 0; index < graph_.nodes().size(); ++index) {
      const std::optional<size_t> side = large_side(at(index));
      if (!side) continue;
      const auto [entry, is_new] = latest.try_emplace({at(index).operands[*side], *side}, all.size());
      if (!is_new) {
        const uint32_t first = all[entry->second].products[0];
        if (are_ready ? thin_factor(index, *side).node > first : index - first > kMostNodesApart)
          entry->second = all.size();
      }
      if (entry->second == all.size()) all.push_back({*side});
      all[entry->second].products.push_back(index);
    }
    return all;
  }

  /// Siblings wait for the last of them. Small values that need no input, such as the factors' casts, come first of
  /// all, where their kernels can be merged.
  Graph arranged(const std::vector<Siblings>& all) const {
    Timetable timetable(graph_);
    for (uint32_t index = 0; index < graph_.nodes().size(); ++index)
      if (!is_data_[index] && at(index).results[0].shape.element_count() < kFewestElements) timetable.set(index, 0);
    for (const Siblings& siblings : all)
      for (const uint32_t product : siblings.products) timetable.set(product, siblings.products.back());
    return std::move(timetable).sorted();
  }

  Graph joined() const {
    std::map<uint32_t, Siblings> by_first;
    for (const Siblings& siblings : find(/*are_ready=*/true))
      if (siblings.products.size() > 1) by_first[siblings.products[0]] = siblings;
    Graph target(graph_.name());
    Rewriter rewriter(graph_, target);
    rewriter.copy_declarations();
    rewriter.run([&](const Application& op, size_t index) {
      const auto found = by_first.find(index);
      return found == by_first.end() ? Values() : Values{join(op, found->second, rewriter)};
    });
    rewriter.finish();
    return remove_dead_nodes(std::move(target));
  }

 private:
  const Node& at(uint32_t index) const { return graph_.nodes()[index]; }
  ValueId thin_factor(uint32_t product, size_t side) const { return at(product).operands[1 - side]; }

  std::optional<size_t> large_side(const Node& node) const {
    if (node.kind != OpKind::MatMul || node.results[0].shape.rank() != 2) return std::nullopt;
    for (const int side : {0, 1}) {
      const ValueId large = node.operands[side];
      const int64_t thickness = node.results[0].shape[1 - side];
      if (thickness > 0 && thickness % kThinnest == 0 && thickness <= kThickest && is_data_[large.node] &&
          graph_.type(large).shape.element_count() >= kFewestElements)
        return side;
    }
    return std::nullopt;
  }

  /// Gives each sibling its part of the one product, and returns the first's.
  Value join(const Application& op, const Siblings& siblings, Rewriter& rewriter) const {
    const auto& [side, products] = siblings;
    const int axis = side == 0 ? 1 : 0;
    // The factors are joined as they lie in memory.
    const bool are_transposed = at(thin_factor(products[0], side).node).kind == OpKind::Transpose;
    Values factors;
    for (const uint32_t product : products) {
      const Value& factor = rewriter[thin_factor(product, side)];
      factors.push_back(are_transposed ? transpose(factor) : factor);
    }
    const Value thin = are_transposed ? transpose(concat(factors, 1 - axis)) : concat(factors, axis);
    const Value all = side == 0 ? matmul(op[0], thin) : matmul(thin, op[1]);
    int64_t end = 0;
    for (const uint32_t product : products) {
      const int64_t start = std::exchange(end, end + graph_.type({product}).shape[axis]);
      rewriter[{product}] = slice(all, axis, {start, end});
    }
    return rewriter[{products[0]}];
  }

  const Graph& graph_;
  std::vector<bool> is_data_;
};

}  // namespace

Graph fit_thin_products(Graph graph) {
  const ThinProducts products(graph);
  const std::vector<Siblings> all = products.find(/*are_ready=*/false);
  if (std::ranges::none_of(all, [](const Siblings& siblings) { return siblings.products.size() > 1; })) return graph;
  // Once to bring siblings together, and once more for the factors that joining them has made.
  const Graph joined = ThinProducts(products.arranged(all)).joined();
  return ThinProducts(joined).arranged({});
}

}  // namespace cotan::cuda
