// y = f(x) and dx = f'(x) dy become one step that gives y and f'(x), and a multiplication.
#include "backends/cpu/lowerings/activation_slopes.h"

#include <map>
#include <set>

#include "backends/cpu/kernels/slopes.h"
#include "backends/cpu/lowerings/families.h"
#include "ops/rewrite.h"

namespace cotan::cpu {
namespace {

// A smaller activation gains more from being fused with its neighbours.
constexpr int64_t kFewestElements = 1 << 16;
constexpr double kCyclesPerElement = 2;

SlopeKernel kernel_of(const Node& node) {
  return slope_kernel(active_isa(), attributes<ActivationAttributes>(node).kind);
}

bool is_large_and_costly(const Node& node, OpKind kind) {
  return node.kind == kind && node.results[0].dtype == DType::F32 &&
         result_shape(node).element_count() >= kFewestElements && kernel_of(node);
}

/// The inputs that only an activation and its own backward op read, where a matmul needs that activation's result in
/// memory anyway. The slopes then take no more memory than the input did.
std::set<ValueId> find_inputs(const Graph& graph) {
  const Nodes& nodes = graph.nodes();
  const auto is_backward = [](const Node& node) { return is_large_and_costly(node, OpKind::ActivationBackward); };
  if (std::ranges::none_of(nodes, is_backward)) return {};

  const ValueMap<int> uses = count_uses(graph);
  const std::vector<bool> live = live_nodes(graph);
  std::map<ValueId, const Node*> activations;
  std::set<ValueId> inputs;
  for (size_t index = 0; index < nodes.size(); ++index) {
    if (!live[index] || nodes[index].kind != OpKind::MatMul) continue;
    const Node* source = &nodes[nodes[index].operands[0].node];
    while (source->kind == OpKind::Reshape) source = &nodes[source->operands[0].node];
    if (is_large_and_costly(*source, OpKind::Activation)) activations[source->operands[0]] = source;
  }
  for (size_t index = 0; index < nodes.size(); ++index) {
    if (!live[index] || !is_backward(nodes[index])) continue;
    const ValueId x = nodes[index].operands[0];
    if (uses[x] == 2 && activations.contains(x) && activations[x]->attributes->text == nodes[index].attributes->text)
      inputs.insert(x);
  }
  return inputs;
}

Values emit_activation_with_slopes(const Node& node, const Value& x) {
  const std::string name = node.attributes->text + " with slopes";
  const auto lower = [name, kernel = kernel_of(node)](const Site& site) -> Routine {
    const int64_t count = result_shape(site.node).element_count();
    return {name, 0, [=, threads = site.threads](const Invocation& run) {
              parallel_ranges(threads, count, kCyclesPerElement, [&](int64_t begin, int64_t end, int) {
                kernel(run.operand(0) + begin, end - begin, run.result(0) + begin, run.result(1) + begin);
              });
            }};
  };
  return emit_step(name, {.lower = lower, .overwritable_operands = 0b1}, {x}, {x.type(), x.type()});
}

}  // namespace

Graph keep_activation_slopes(Graph graph) {
  const std::set<ValueId> inputs = find_inputs(graph);
  if (inputs.empty()) return graph;
  std::map<ValueId, Values> kept;
  return rewrite(graph, [&](const Application& op, size_t) -> Values {
    if (op.node.kind != OpKind::Activation && op.node.kind != OpKind::ActivationBackward) return {};
    if (!inputs.contains(op.node.operands[0])) return {};
    Values& results = kept[op.node.operands[0]];
    if (results.empty()) results = emit_activation_with_slopes(op.node, op[0]);
    return {op.node.kind == OpKind::Activation ? results[0] : results[1] * op[1]};
  });
}

}  // namespace cotan::cpu
