// Moves the decoding of frozen weights to just before their readers. A `Barrier` ties it to what such a reader computes
// with, which keeps it out of hoisting, and keeps the decoded weights of different layers from being alive at once.
#include <set>
#include <utility>

#include "codegen/quantized.h"
#include "compiler/hoisting.h"
#include "ops/rewrite.h"

namespace cotan {
namespace {

constexpr int64_t kSmallElements = 16384;  // keeping so few, as of a depthwise layer, costs less than a kernel's start
// Readers that follow each other within so many nodes share a copy, as the steps of an unrolled loop do. The forward
// and the backward pass of a deep model do not.
constexpr size_t kNearNodes = 128;

/// For each node, whether it is frozen and holds many weights in more bits than they are stored in.
std::vector<bool> widened_nodes(const Graph& graph, const std::vector<bool>& frozen) {
  std::vector<bool> widened(frozen.size());
  for (size_t index = 0; index < frozen.size(); ++index) {
    const Node& node = graph.nodes()[index];
    const auto& [shape, dtype] = node.results[0];
    if (!frozen[index] || size_of(dtype) == 1 || op_of(node).flops) continue;
    const int64_t size = shape.element_count();
    const bool is_view = op_of(node).op_class == OpClass::View;
    widened[index] = std::ranges::any_of(node.operands, [&](ValueId operand) {
      const TensorType& source = graph.type(operand);
      if (widened[operand.node]) return is_view || size >= source.shape.element_count();
      const bool widens = node.kind == OpKind::Cast || node.kind == OpKind::DecodeWeights;
      return widens && size > kSmallElements && (source.dtype == DType::U8 || source.dtype == DType::I8);
    });
  }
  return widened;
}

class LateCopies {
 public:
  LateCopies(const Graph& source, const std::vector<bool>& widened, Rewriter& rewriter)
      : source_(source), widened_(widened), rewriter_(rewriter), copies_(source), expiry_(widened.size()) {}

  /// For the node at `reader`. What has no recent copy starts when `awaited` is ready.
  Value of(ValueId wanted, size_t reader, const Value& awaited) {
    for (const uint32_t index : renew(wanted, reader)) {
      const Node& node = source_.nodes()[index];
      Application op{awaited.graph(), node};
      for (const ValueId id : node.operands) op.operands.push_back(widened_[id.node] ? copies_[id] : rewriter_[id]);
      if (std::ranges::none_of(node.operands, [&](ValueId id) { return widened_[id.node]; }))
        op.operands[0] = emit(OpKind::Barrier, {op[0], awaited});
      uint32_t result = 0;
      for (Value& copy : copy_node(op)) copies_[{index, result++}] = std::move(copy);
    }
    return copies_[wanted];
  }

 private:
  /// Extends the lives of the copies that `wanted` needs, and gives the nodes whose copies had expired.
  std::set<uint32_t> renew(ValueId wanted, size_t reader) {
    std::set<uint32_t> expired;
    for (std::vector<ValueId> pending{wanted}; !pending.empty();) {
      const uint32_t index = pending.back().node;
      pending.pop_back();
      if (!widened_[index] || std::exchange(expiry_[index], reader + kNearNodes) > reader) continue;
      expired.insert(index);
      const auto& operands = source_.nodes()[index].operands;
      pending.insert(pending.end(), operands.begin(), operands.end());
    }
    return expired;
  }

  const Graph& source_;
  const std::vector<bool>& widened_;
  Rewriter& rewriter_;
  ValueMap<Value> copies_;
  std::vector<size_t> expiry_;  // for each node, the first reader that its copy does not serve
};

}  // namespace

Graph widen_weights_late(Graph graph) {
  const std::vector<bool> frozen = frozen_nodes(graph), widened = widened_nodes(graph, frozen);
  if (std::ranges::none_of(widened, std::identity())) return graph;
  Graph target(graph.name());
  Rewriter rewriter(graph, target);
  LateCopies copies(graph, widened, rewriter);
  rewriter.copy_declarations();
  rewriter.run([&](Application op, size_t index) -> Values {
    if (frozen[index]) return {};
    const auto& ids = op.node.operands;
    const auto awaited = std::ranges::find_if(ids, [&](ValueId id) { return !frozen[id.node]; });
    for (size_t operand = 0; operand < ids.size(); ++operand)
      if (widened[ids[operand].node]) op.operands[operand] = copies.of(ids[operand], index, rewriter[*awaited]);
    return copy_node(op);
  });
  rewriter.finish();
  return remove_dead_nodes(std::move(target));
}

}  // namespace cotan
