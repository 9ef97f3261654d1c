// A gated layer computes h = s * u, where s = activation(g). Its backward pass reads all four, but needs only g and u:
//
//   dg = activation_backward(g, dh * u)      du = dh * s      dW = dy^T h
//
// One kernel, which can be the epilogue of the product that gives dh, reads g and u and writes dg, du and h.
#include <map>

#include "backends/cuda/reordering.h"
#include "backends/cuda/rewrites.h"
#include "ops/rewrite.h"

namespace cotan::cuda {
namespace {

struct Gate {
  uint32_t s = 0;
  ValueId u, dh;
  ValueId awaited;  ///< What the product that gives dh is made from.
  uint32_t du = 0;
  std::vector<uint32_t> dws;  ///< The products that sum over the rows of h.
};

/// The value that this is a cast, a reshape or a transpose of.
ValueId origin_of(const Graph& graph, ValueId value) {
  constexpr OpKind kKeepers[] = {OpKind::Cast, OpKind::Reshape, OpKind::Transpose};
  while (std::ranges::count(kKeepers, graph.nodes()[value.node].kind) > 0)
    value = graph.nodes()[value.node].operands[0];
  return value;
}

/// The first operand of the latest call behind a value.
std::optional<ValueId> before_latest_call(const Graph& graph, ValueId value) {
  for (const Node* node = &graph.nodes()[value.node]; !node->operands.empty();
       node = &graph.nodes()[std::ranges::max(node->operands).node]) {
    if (op_of(*node).op_class == OpClass::Other) return node->operands[0];
  }
  return std::nullopt;
}

std::vector<Gate> find_gates(const Graph& graph) {
  struct Scaling {
    uint32_t node;
    ValueId other;
  };
  std::map<uint32_t, std::vector<Scaling>> scalings;   // by activation
  std::map<uint32_t, std::vector<uint32_t>> row_sums;  // by what they sum
  for (uint32_t index = 0; index < graph.nodes().size(); ++index) {
    const Node& node = graph.nodes()[index];
    if (node.kind != OpKind::Mul && node.kind != OpKind::MatMul) continue;
    for (const int side : {0, 1}) {
      const uint32_t origin = origin_of(graph, node.operands[side]).node;
      if (node.kind == OpKind::Mul) {
        if (graph.nodes()[origin].kind == OpKind::Activation)
          scalings[origin].push_back({index, node.operands[1 - side]});
      } else if ((graph.nodes()[node.operands[side].node].kind == OpKind::Transpose) == (side == 0)) {
        row_sums[origin].push_back(index);
      }
    }
  }
  std::vector<Gate> gates;
  for (const auto& [s, both] : scalings) {
    if (both.size() != 2) continue;
    const auto [h, u] = both[0];
    const auto [du, dh] = both[1];
    const std::optional<ValueId> awaited = before_latest_call(graph, dh);
    if (awaited && origin_of(graph, u).node != s)
      gates.push_back({s, origin_of(graph, u), dh, *awaited, du, row_sums[h]});
  }
  return gates;
}

class GateFitter {
 public:
  explicit GateFitter(const Graph& source)
      : source_(source), gates_(find_gates(source)), target_(source.name()), rewriter_(source, target_) {
    for (const Gate& gate : gates_) {
      late_readers_[gate.du] = &gate;
      for (const uint32_t dw : gate.dws) late_readers_[dw] = &gate;
      cotangents_[gate.dh];
    }
  }

  Graph run() && {
    rewriter_.copy_declarations();
    rewriter_.run([&](Application op, size_t index) {
      const auto reader = late_readers_.find(index);
      const Gate* gate = reader != late_readers_.end() && rewriter_[reader->second->awaited] ? reader->second : nullptr;
      for (size_t operand = 0; operand < op.operands.size(); ++operand) {
        const ValueId old = op.node.operands[operand];
        if (op.node.kind == OpKind::Mul && cotangents_.contains(old)) {
          op.operands[operand] = shared(old);
        } else if (gate && is_from_gate(old, *gate)) {
          again(gate->u, *gate);  // its barrier must come before any call that follows the kernel
          op.operands[operand] = again(old, *gate);
        }
      }
      return copy_node(op);
    });
    rewriter_.finish();
    return remove_dead_nodes(std::move(target_));
  }

 private:
  const Node& at(ValueId value) const { return source_.nodes()[value.node]; }

  /// Whether it is s or h.
  bool is_from_gate(ValueId value, const Gate& gate) const {
    const ValueId origin = origin_of(source_, value);
    const auto is_s = [&](ValueId factor) { return origin_of(source_, factor).node == gate.s; };
    const auto is_u = [&](ValueId factor) { return origin_of(source_, factor) == gate.u; };
    const std::vector<ValueId>& factors = at(origin).operands;
    return is_s(origin) ||
           (at(origin).kind == OpKind::Mul && std::ranges::any_of(factors, is_s) && std::ranges::any_of(factors, is_u));
  }

  /// Fusion joins the readers of one elementwise op, so both gradients read dh through one that does nothing.
  Value shared(ValueId dh) {
    Value& copy = cotangents_[dh];
    if (!copy) copy = emit(OpKind::Cast, {rewriter_[dh]}, nullptr, {source_.type(dh)});
    return copy;
  }

  /// Computes it from g and u. The barriers keep that out of the forward pass.
  Value again(ValueId value, const Gate& gate) {
    Value& copy = copies_[{gate.s, value}];
    if (copy) return copy;
    if (value == gate.u || value == at({gate.s}).operands[0])
      return copy = emit(OpKind::Barrier, {rewriter_[value], rewriter_[gate.awaited]});
    Application op{target_, at(value)};
    for (const ValueId operand : op.node.operands) op.operands.push_back(again(operand, gate));
    return copy = copy_node(op)[0];
  }

  const Graph& source_;
  std::vector<Gate> gates_;
  Graph target_;
  Rewriter rewriter_;
  std::map<uint32_t, const Gate*> late_readers_;
  std::map<ValueId, Value> cotangents_;
  std::map<std::pair<uint32_t, ValueId>, Value> copies_;
};

}  // namespace

Graph fit_gates(Graph graph) {
  if (std::ranges::count(graph.nodes(), OpKind::ActivationBackward, &Node::kind) == 0) return graph;
  const std::vector<Gate> gates = find_gates(graph);
  if (gates.empty()) return graph;
  Timetable timetable(graph);
  for (const Gate& gate : gates)
    for (const uint32_t dw : gate.dws) timetable.set(dw, std::max(dw, gate.du + 1));
  return GateFitter(std::move(timetable).sorted()).run();
}

}  // namespace cotan::cuda
