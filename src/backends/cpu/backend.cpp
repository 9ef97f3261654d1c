// What the CPU claims, and the rewrites that it wants before hoisting.
#include "backends/cpu/backend.h"

#include "backends/cpu/calls.h"
#include "backends/cpu/executable.h"
#include "backends/cpu/fused/tile_program.h"
#include "backends/cpu/half_precision.h"
#include "backends/cpu/lowerings/activation_slopes.h"
#include "backends/cpu/lowerings/channel_norms.h"
#include "backends/cpu/lowerings/families.h"
#include "backends/cpu/lowerings/integer_layers.h"
#include "backends/cpu/lowerings/layer_rewrites.h"
#include "backends/cpu/lowerings/picked_products.h"
#include "backends/cpu/lowerings/sibling_products.h"
#include "backends/cpu/lowerings/squared_norms.h"
#include "backends/cpu/lowerings/thin_products.h"
#include "backends/cpu/lowerings/weighted_rows.h"
#include "backends/cpu/small_loops/small_loop.h"
#include "compiler/hoisting.h"
#include "compiler/rewrites.h"
#include "compiler/takes_loops.h"
#include "ops/rewrite.h"
#include "platform/topology.h"
#include "transforms/passes.h"

namespace cotan::cpu {
namespace {

bool is_activation(OpKind kind) {
  return kind == OpKind::Relu || kind == OpKind::ReluBackward || kind == OpKind::Activation ||
         kind == OpKind::ActivationBackward;
}

/// Lets each lowering that has a frozen operand split off the work on it.
Graph specialize(Graph graph, int threads) {
  const std::vector<bool> frozen = frozen_nodes(graph);
  const auto specializer_of = [&](size_t index) -> const Lowering* {
    const Node& node = graph.nodes()[index];
    if (frozen[index] || std::ranges::none_of(node.operands, [&](ValueId operand) { return frozen[operand.node]; }))
      return nullptr;
    const Lowering* lowering = find_direct_lowering(graph, node);
    return lowering && lowering->specialize ? lowering : nullptr;
  };
  bool has_work = false;
  for (size_t index = 0; index < frozen.size() && !has_work; ++index) has_work = specializer_of(index) != nullptr;
  if (!has_work) return graph;

  return rewrite(graph, [&](const Application& op, size_t index) -> Values {
    const Lowering* lowering = specializer_of(index);
    if (!lowering) return {};
    std::vector<bool> frozen_operands;
    for (const ValueId operand : op.node.operands) frozen_operands.push_back(frozen[operand.node]);
    return lowering->specialize(op, frozen_operands, threads);
  });
}

class CpuBackend : public Backend, public TakesLoops {
 public:
  bool lowers(OpKind kind) const override {
    return !op_of(kind).is_composite() || is_activation(kind) || is_integer_op(kind) || !lowerings_for(kind).empty();
  }

  bool claims(const Graph& graph, const Node& node) const override {
    if (is_integer_op(node.kind)) return takes_integer_op(graph, node);
    return is_activation(node.kind) ? can_interpret(node, operand_types(graph, node))
                                    : find_lowering(graph, node) != nullptr;
  }

  std::optional<std::string> refusal(const Graph&, const Node&) const override { return std::nullopt; }

  std::vector<DeviceStatus> status() const override {
    const int cores = default_thread_count();
    return {
        {Device::Cpu, true, fmt::format("{} {}, {}", cores, cores == 1 ? "core" : "cores", isa_name(active_isa()))}};
  }

  /// bf16 has the range of f32, and here it is quicker only as a way of storing frozen weights.
  bool applies(PrecisionPolicy policy) const override { return policy == PrecisionPolicy::AutoMixedBf16; }

  Graph prepare(Graph graph, const CompileOptions& options) const override {
    graph = widen_calls(std::move(graph), options.policy);
    graph = interleave_shuffles(multiply_lone_pointwise(std::move(graph)));
    if (!stays_channels_first(graph)) graph = to_channels_last(std::move(graph), NormsAlongLines::AsGroupNorms);
    graph = move_gates_into_filters(spell_out_repeats(std::move(graph)));
    graph = lower_integer_ops(fuse_channel_norms(std::move(graph)));
    graph = fold_channel_scales(orient_products(std::move(graph)), options.may_assume, LargeMatrices::Kept);
    graph = merge_squared_norms(sum_gathered_rows_in_place(std::move(graph)));
    graph = split_long_reductions(std::move(graph), LongTotals::Kept);
    if (options.policy == PrecisionPolicy::AutoMixedBf16) graph = round_frozen_weights(graph, DType::BF16);
    graph = pool_before_pointwise(std::move(graph));
    graph = join_inputs(chain_layers(std::move(graph), options.threads), options.threads);
    graph = keep_activation_slopes(read_picked_matrices_in_place(std::move(graph)));
    graph = merge_sibling_products(specialize_products(std::move(graph)), options.threads);
    return absorb_thin_products(specialize(std::move(graph), options.threads));
  }

  std::unique_ptr<Executable> compile(const Graph& graph, const CompileOptions& options) const override {
    return make_executable(graph, options.threads);
  }

  std::unique_ptr<Executable> compile_loop(const Graph& graph, const Node& loop,
                                           const CompileOptions& options) const override {
    return compile_small_loop(graph, loop, options.threads);
  }
};

}  // namespace
}  // namespace cotan::cpu

namespace cotan {

const Backend& cpu_backend() {
  static const Backend& backend =
      *new cpu::CpuBackend;  // never destroyed: other threads may run while the process exits
  return backend;
}

}  // namespace cotan
