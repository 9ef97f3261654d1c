// Work in f32 on the parts of a 16-bit tensor, as in a rotary embedding. Slices and concats go through memory, so the
// casts move inside them:
//
//   narrow(concat(f(slice(widen(x))), ...))   becomes   concat(narrow(f(widen(slice(x)))), ...)
#include <map>

#include "backends/cuda/rewrites.h"
#include "compiler/widened.h"
#include "ops/rewrite.h"

namespace cotan::cuda {
namespace {

// Readers of a slice within so many nodes share its cast, which puts them in one kernel.
constexpr size_t kNearNodes = 24;

bool widens(const Graph& graph, ValueId value) {
  return graph.nodes()[value.node].kind == OpKind::Cast && is_widened(graph, value);
}

class HalvesFitter {
 public:
  explicit HalvesFitter(const Graph& source) : source_(source), uses_(count_uses(source)) {}

  bool moves(uint32_t index) const {
    const Node& node = source_.nodes()[index];
    if (node.kind == OpKind::Slice) return widens(source_, node.operands[0]) && !is_read_whole_[node.operands[0].node];
    if (node.kind != OpKind::Cast) return false;
    const ValueId whole = node.operands[0];
    return kind_of(whole) == OpKind::Concat && uses_[whole] == 1 &&
           size_of(node.results[0].dtype) < size_of(source_.type(whole).dtype);
  }

  Values fit(const Application& op, uint32_t index) {
    if (moves(index)) return {op.node.kind == OpKind::Slice ? slice_first(op) : concat_last(op)};
    if (!widens(source_, {index}) || kind_of(op.node.operands[0]) != OpKind::Slice) return {};
    auto& [copy, made] = casts_[op.node.operands[0]];
    if (!copy || index - made > kNearNodes) copy = copy_node(op)[0], made = index;
    return {copy};
  }

 private:
  OpKind kind_of(ValueId value) const { return source_.nodes()[value.node].kind; }

  /// For each node, whether anything but a slice reads it.
  std::vector<bool> find_whole_reads() const {
    std::vector<bool> is_read(source_.nodes().size());
    for (const Node& node : source_.nodes())
      for (const ValueId operand : node.operands)
        is_read[operand.node] = is_read[operand.node] || node.kind != OpKind::Slice;
    return is_read;
  }

  static Value slice_first(const Application& op) {
    const Value narrow = before_widening(op[0]);
    return cast(emit(OpKind::Slice, {narrow}, op.node.attributes, {{op.type().shape, narrow.dtype()}}),
                op.type().dtype);
  }

  static Value concat_last(const Application& op) {
    const Node whole = op[0].node();
    Values parts;
    for (const ValueId part : whole.operands) parts.push_back(cast(op.graph.value(part), op.type().dtype));
    return emit(OpKind::Concat, parts, whole.attributes);
  }

  const Graph& source_;
  ValueMap<int> uses_;
  std::vector<bool> is_read_whole_ = find_whole_reads();
  std::map<ValueId, std::pair<Value, size_t>> casts_;  // by slice: the latest, and where it was made
};

}  // namespace

Graph fit_halves(Graph graph) {
  HalvesFitter fitter(graph);
  bool has_work = false;
  for (uint32_t index = 0; index < graph.nodes().size(); ++index) has_work |= fitter.moves(index);
  if (!has_work) return graph;
  return remove_dead_nodes(rewrite(graph, [&](const Application& op, size_t index) { return fitter.fit(op, index); }));
}

}  // namespace cotan::cuda
