// Batch and group norms as calls of `ChannelNorm`, with the activations that follow them.
#include "backends/cpu/lowerings/channel_norms.h"

#include <map>
#include <set>

#include "backends/cpu/kernels/channel_norm.h"
#include "backends/cpu/lowerings/families.h"
#include "ops/rewrite.h"

namespace cotan::cpu {
namespace {

bool is_norm(const Node& node) { return node.kind == OpKind::BatchNorm || node.kind == OpKind::GroupNorm; }
bool is_norm_backward(const Node& node) {
  return node.kind == OpKind::BatchNormBackward || node.kind == OpKind::GroupNormBackward;
}

ChannelNormShape shape_of(const Node& node, NormActivation activation = NormActivation::None) {
  const Shape& x = result_shape(node);
  const auto& norm = attributes<NormAttributes>(node);
  if (!norm.channels_last) fail(ErrorKind::Internal, "{}: its kernel needs channels last", describe_node(node));
  const bool is_by_group = node.kind == OpKind::GroupNorm || node.kind == OpKind::GroupNormBackward;
  const int64_t samples = is_by_group ? x[0] : 1;
  return {.samples = samples,
          .pixels = x.element_count() / (samples * x[-1]),
          .channels = x[-1],
          .groups = is_by_group ? norm.groups : x[-1],
          .epsilon = static_cast<float>(norm.eps),
          .activation = activation};
}

std::string_view suffix_for(NormActivation activation) {
  constexpr std::string_view kNames[] = {"", "+relu", "+silu", "+gelu"};
  return kNames[static_cast<size_t>(activation)];
}

/// A norm or a backward op by itself, whose factors are then in scratch memory.
Routine lower_alone(const Site& site) {
  const ChannelNorm plan(shape_of(site.node), site.threads);
  return {name_of(site), plan.scratch_bytes() + plan.factor_floats() * sizeof(float),
          [plan, kind = site.node.kind](const Invocation& run) {
            float* const factors = reinterpret_cast<float*>(static_cast<char*>(run.scratch) + plan.scratch_bytes());
            const float* const x = run.operand(0);
            if (kind == OpKind::GroupNorm || kind == OpKind::BatchNorm) {
              ChannelNormResults results{.y = run.result(0), .factors = factors};
              if (kind == OpKind::BatchNorm) results.mean = run.result(1), results.variance = run.result(2);
              return plan.run(x, run.operand(1), run.operand(2), results, run.scratch);
            }
            // Without an activation no gradient depends on beta, so gamma can stand in for it.
            plan.run(x, run.operand(2), run.operand(2), {.factors = factors}, run.scratch);
            plan.run_backward(x, run.operand(1), factors, {run.result(0), run.result(1), run.result(2)}, run.scratch);
          }};
}

Values emit_routine(const Node& node, const ChannelNormShape& shape, Lowering lowering,
                    void (*call)(const ChannelNorm&, const Invocation&), const Values& operands, const Types& results) {
  const std::string name = fmt::format("{}{}", op_of(node).name, suffix_for(shape.activation));
  lowering.lower = [=](const Site& site) -> Routine {
    const ChannelNorm plan(shape, site.threads);
    return {name, plan.scratch_bytes(), [plan, call](const Invocation& run) { call(plan, run); }};
  };
  return emit_step(name + " " + node.attributes->text, std::move(lowering), operands, results);
}

/// Gives the activation's result, the mean, the variance and the factors.
Values emit_forward(const Application& op, NormActivation activation) {
  const ChannelNormShape shape = shape_of(op.node, activation);
  const TensorType statistic{{shape.samples * shape.groups}}, factors{{ChannelNorm(shape, 1).factor_floats()}};
  const auto call = [](const ChannelNorm& plan, const Invocation& run) {
    plan.run(run.operand(0), run.operand(1), run.operand(2),
             {.y = run.result(0), .mean = run.result(1), .variance = run.result(2), .factors = run.result(3)},
             run.scratch);
  };
  return emit_routine(op.node, shape, {.overwritable_operands = 0b1, .optional_results = 0b111}, call, op.operands,
                      {op.type(), statistic, statistic, factors});
}

Values emit_backward(const Application& op, NormActivation activation, const Value& dy, const Value& factors) {
  const auto call = [](const ChannelNorm& plan, const Invocation& run) {
    plan.run_backward(run.operand(0), run.operand(1), run.operand(2), {run.result(0), run.result(1), run.result(2)},
                      run.scratch);
  };
  return emit_routine(op.node, shape_of(op.node, activation),
                      {.overwritable_operands = is_costly(activation) ? 0b10U : 0b11U, .optional_results = 0b111}, call,
                      {op[0], dy, factors}, op.node.results);
}

/// Of an activation or its backward op. `None` for any other node.
NormActivation activation_of(const Node& node) {
  if (node.kind == OpKind::Relu || node.kind == OpKind::ReluBackward) return NormActivation::Relu;
  if (node.kind != OpKind::Activation && node.kind != OpKind::ActivationBackward) return NormActivation::None;
  switch (attributes<ActivationAttributes>(node).kind) {
    case Activation::Silu: return NormActivation::Silu;
    case Activation::Gelu: return NormActivation::Gelu;
    default: return NormActivation::None;
  }
}

/// What goes with each norm and each backward op, by their places in the graph.
class Matches {
 public:
  struct Backward {
    uint32_t norm;
    ValueId dy;
    NormActivation activation = NormActivation::None;
  };

  explicit Matches(const Graph& graph) : nodes_(graph.nodes()), uses_(count_uses(graph)) {
    const std::vector<bool> live = live_nodes(graph);
    std::map<uint32_t, NormActivation> followers;
    for (uint32_t index = 0; index < nodes_.size(); ++index) {
      const Node& node = nodes_[index];
      if (!live[index]) continue;
      if (is_norm(node)) norms_[key_of(node, node.operands[1])] = index;
      if (is_norm_backward(node)) match_backward(index);
      if (activation_of(node) != NormActivation::None && node.operands.size() == 1)
        if (const auto norm = norm_of(node.operands[0])) followers[*norm] = activation_of(node);
    }
    for (const auto& [norm, activation] : followers)
      if (uses_[{norm, 0}] == 1) activations.emplace(norm, activation);
  }

  /// The channels-last norm that gives the value as its first result.
  std::optional<uint32_t> norm_of(ValueId value) const {
    const Node& node = nodes_[value.node];
    if (value != ValueId{value.node, 0} || !is_norm(node) || !attributes<NormAttributes>(node).channels_last)
      return std::nullopt;
    return value.node;
  }

  std::map<uint32_t, NormActivation> activations;  ///< Of the norms whose result nothing else needs.
  std::map<uint32_t, Backward> backwards;
  std::set<uint32_t> differentiated;  ///< The norms of those.

 private:
  using Key = std::tuple<ValueId, ValueId, bool, std::string_view>;

  static Key key_of(const Node& node, ValueId gamma) {
    const bool is_by_group = node.kind == OpKind::GroupNorm || node.kind == OpKind::GroupNormBackward;
    return {node.operands[0], gamma, is_by_group, node.attributes->text};
  }

  void match_backward(uint32_t index) {
    const Node& node = nodes_[index];
    const auto norm = norms_.find(key_of(node, node.operands[2]));
    if (norm == norms_.end()) return;
    Backward& match = backwards[index] = {.norm = norm->second, .dy = node.operands[1]};
    differentiated.insert(match.norm);
    const Node& gate = nodes_[match.dy.node];
    if (activation_of(gate) == NormActivation::None || gate.operands.size() != 2 || uses_[match.dy] > 1) return;
    // A relu's backward op may read its result instead of its input.
    const ValueId read = gate.operands[0];
    const bool reads_result = gate.kind == OpKind::ReluBackward && nodes_[read.node].kind == OpKind::Relu;
    if (norm_of(reads_result ? nodes_[read.node].operands[0] : read) != match.norm) return;
    --uses_[read];
    match.dy = gate.operands[1];
    match.activation = activation_of(gate);
  }

  const Nodes& nodes_;
  ValueMap<int> uses_;  // less those of the backward ops that have joined a norm's
  std::map<Key, uint32_t> norms_;
};

}  // namespace

Graph fuse_channel_norms(Graph graph) {
  if (std::ranges::none_of(graph.nodes(), [](const Node& node) { return is_norm(node) || is_norm_backward(node); }))
    return graph;
  const Matches matches(graph);
  std::map<uint32_t, Value> factors;
  Graph target(graph.name());
  Rewriter rewriter(graph, target);
  rewriter.copy_declarations();
  rewriter.run([&](const Application& op, size_t index) -> Values {
    if (!is_norm(op.node) && !is_norm_backward(op.node)) {
      // Of the readers of a norm that has taken its activation, all others are now dead.
      const auto norm = op.operands.size() == 1 ? matches.norm_of(op.node.operands[0]) : std::nullopt;
      return norm && matches.activations.contains(*norm) ? Values{op[0]} : Values();
    }
    if (!op.attributes<NormAttributes>().channels_last) return op_of(op.node).decompose(op);
    if (is_norm(op.node)) {
      const auto activation = matches.activations.find(index);
      const bool is_activated = activation != matches.activations.end();
      if (!is_activated && !matches.differentiated.contains(index)) return {};
      Values results = emit_forward(op, is_activated ? activation->second : NormActivation::None);
      factors[index] = results.back();
      results.resize(op.node.results.size());
      return results;
    }
    const auto match = matches.backwards.find(index);
    if (match == matches.backwards.end()) return {};
    const auto& [norm, dy, activation] = match->second;
    return emit_backward(op, activation, rewriter[dy], factors.at(norm));
  });
  rewriter.finish();
  return remove_dead_nodes(std::move(target));
}

std::vector<Lowering> channel_norm_lowerings() {
  std::vector<Lowering> rows;
  for (const OpKind kind : {OpKind::BatchNorm, OpKind::GroupNorm})
    rows.push_back({.kind = kind, .lower = lower_alone, .accepts = takes_floats, .overwritable_operands = 0b1});
  for (const OpKind kind : {OpKind::BatchNormBackward, OpKind::GroupNormBackward}) {
    rows.push_back({.kind = kind,
                    .lower = lower_alone,
                    .accepts = takes_floats,
                    .overwritable_operands = 0b11,
                    .optional_results = 0b111});
  }
  return rows;
}

}  // namespace cotan::cpu
