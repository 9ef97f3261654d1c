// Finds the backward pass of h = silu(g) * u, and the five thin products that LoRA takes of its wide values:
//
//   dg = silu_backward(g, dh * u)      du = dh * silu(g)      dg B      du B      T^T dg      T^T du      T^T h
#include <map>

#include "backends/cuda/calls/adapted_gate.h"
#include "backends/cuda/reordering.h"
#include "backends/cuda/rewrites.h"
#include "ops/building.h"
#include "ops/rewrite.h"

namespace cotan::cuda {
namespace {

constexpr int64_t kThickest = 64;  // of a factor that may be an adapter's

struct ThinProduct {
  uint32_t node;
  ValueId wide, thin;  ///< Neither is transposed.
};

/// One `BackendOp`, and the nodes that its results replace.
struct AdaptedGate {
  std::vector<ValueId> operands;
  std::vector<uint32_t> replaced;
  Types results;

  uint32_t first_place() const { return std::ranges::max(operands).node + 1; }
};

class GateFinder {
 public:
  GateFinder(const Graph& graph, const CardFacts& card) : graph_(graph), card_(card) {
    for (uint32_t index = 0; index < graph.nodes().size(); ++index)
      if (const Node& node = at({index}); node.kind == OpKind::MatMul && node.results[0].shape.rank() == 2) note(index);
  }

  std::vector<AdaptedGate> run() const {
    std::vector<AdaptedGate> gates;
    for (uint32_t index = 0; index < graph_.nodes().size(); ++index)
      if (is_silu({index}, OpKind::ActivationBackward))
        if (std::optional<AdaptedGate> gate = match({index})) gates.push_back(std::move(*gate));
    return gates;
  }

 private:
  /// A wide value by what it is computed from: dg by itself, and silu(g) * x by g and x.
  using Key = std::pair<ValueId, ValueId>;
  using Products = std::map<Key, ThinProduct>;

  const Node& at(ValueId value) const { return graph_.nodes()[value.node]; }

  bool is_silu(ValueId value, OpKind kind) const {
    return at(value).kind == kind && attributes<ActivationAttributes>(at(value)).kind == Activation::Silu;
  }

  ValueId before_reshapes(ValueId value) const {
    while (at(value).kind == OpKind::Reshape) value = at(value).operands[0];
    return value;
  }

  /// What has the same elements in the same order, but for rounding to `narrow`.
  ValueId source_of(ValueId value, DType narrow) const {
    for (;; value = at(value).operands[0]) {
      const OpKind kind = at(value).kind;
      const DType dtype = graph_.type(value).dtype;
      if (kind != OpKind::Reshape && kind != OpKind::Barrier && kind != OpKind::Cast) return value;
      if (dtype != narrow && dtype != DType::F32) return value;
    }
  }

  Key key_of(ValueId wide) const {
    const DType dtype = graph_.type(wide).dtype;
    const ValueId source = source_of(wide, dtype);
    if (at(source).kind != OpKind::Mul) return {source, source};
    for (const int side : {0, 1})
      if (const ValueId factor = source_of(at(source).operands[side], dtype); is_silu(factor, OpKind::Activation))
        return {source_of(at(factor).operands[0], dtype), source_of(at(source).operands[1 - side], dtype)};
    return {source, source};
  }

  void note(uint32_t product) {
    const ValueId left = at({product}).operands[0], right = at({product}).operands[1];
    const Shape& shape = graph_.type({product}).shape;
    if (graph_.type({product}).dtype != graph_.type(left).dtype) return;
    const auto add = [&](Products& all, const ThinProduct& one) { all.try_emplace(key_of(one.wide), one); };
    if (at(left).kind != OpKind::Transpose) {
      if (shape[1] <= kThickest) add(across_, {product, left, right});
    } else if (shape[0] <= kThickest) {
      add(down_, {product, right, at(left).operands[0]});
    } else if (shape[1] <= kThickest) {
      add(down_, {product, at(left).operands[0], right});
    }
  }

  std::optional<AdaptedGate> match(ValueId dg) const {
    const DType dtype = graph_.type(dg).dtype;
    const ValueId g = source_of(at(dg).operands[0], dtype);
    const Node& scaling = at(source_of(at(dg).operands[1], dtype));
    if (scaling.kind != OpKind::Mul) return std::nullopt;
    const auto [u, dh] = std::minmax({source_of(scaling.operands[0], dtype), source_of(scaling.operands[1], dtype)});
    const Key of_dg{dg, dg}, of_du{g, dh}, of_h{g, u};
    std::vector<ThinProduct> products;
    for (const auto& [all, key] :
         {std::pair{&across_, of_dg}, {&across_, of_du}, {&down_, of_dg}, {&down_, of_du}, {&down_, of_h}}) {
      if (!all->contains(key)) return std::nullopt;
      products.push_back(all->at(key));
    }

    const TensorType wide{graph_.type(products[0].wide).shape, dtype};
    const int64_t rank = graph_.type(products[0].thin).shape[1];
    if (u == dh || !gains_from_adapted_gate(card_, wide, rank)) return std::nullopt;
    AdaptedGate gate{
        .operands = {dh, g, u}, .replaced = {dg.node, before_reshapes(products[1].wide).node}, .results = {wide, wide}};
    for (const ThinProduct& product : products) {
      if (graph_.type(product.wide) != wide || graph_.type(product.thin).shape[1] != rank) return std::nullopt;
      gate.operands.push_back(product.thin);
      gate.replaced.push_back(product.node);
      gate.results.push_back({graph_.type({product.node}).shape, dtype});
    }
    const auto is_narrow = [&](ValueId operand) { return graph_.type(operand).dtype == dtype; };
    return std::ranges::all_of(gate.operands, is_narrow) ? std::optional(std::move(gate)) : std::nullopt;
  }

  const Graph& graph_;
  const CardFacts& card_;
  Products across_, down_;  // those that sum over the wide value's columns, and over its rows
};

/// Adds the op, and gives each replaced node its new value.
void replace(const AdaptedGate& gate, const Graph& source, Graph& target, Rewriter& rewriter) {
  Node node{.kind = OpKind::BackendOp,
            .results = gate.results,
            .name = source.nodes()[gate.replaced[0]].name,
            .attributes = make_attributes(AdaptedGateAttributes())};
  for (const ValueId operand : gate.operands) {
    const bool is_wide = node.operands.size() < kWideGateOperands;
    node.operands.push_back((is_wide ? reshape_to(rewriter[operand], gate.results[0].shape) : rewriter[operand]).id());
  }
  const Values made = append(target, std::move(node));
  for (size_t index = 0; index < made.size(); ++index)
    rewriter[{gate.replaced[index]}] = reshape_to(made[index], source.type({gate.replaced[index]}).shape);
}

/// The product with h is made before dh is, and must wait for it.
Graph arranged(const Graph& graph, const std::vector<AdaptedGate>& gates) {
  Timetable timetable(graph);
  for (const AdaptedGate& gate : gates)
    for (const uint32_t node : gate.replaced) timetable.set(node, std::max(node, gate.first_place()));
  return std::move(timetable).sorted();
}

}  // namespace

Graph fit_adapted_gates(Graph graph, const CardFacts& card) {
  if (std::ranges::count(graph.nodes(), OpKind::ActivationBackward, &Node::kind) == 0) return graph;
  const std::vector<AdaptedGate> found = GateFinder(graph, card).run();
  if (found.empty()) return graph;
  const Graph source = arranged(graph, found);
  std::map<size_t, AdaptedGate> by_place;
  for (AdaptedGate& gate : GateFinder(source, card).run())
    if (const uint32_t place = std::ranges::min(gate.replaced); place >= gate.first_place())
      by_place[place] = std::move(gate);

  Graph target(source.name());
  Rewriter rewriter(source, target);
  rewriter.copy_declarations();
  rewriter.run([&](const Application& /*op*/, size_t index) -> Values {
    if (!by_place.contains(index)) return {};
    replace(by_place[index], source, target, rewriter);
    return {rewriter[{static_cast<uint32_t>(index)}]};
  });
  rewriter.finish();
  return remove_dead_nodes(std::move(target));
}

}  // namespace cotan::cuda
