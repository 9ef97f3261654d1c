// Computes what becomes of a 0 and of a 1 in the mask, up to where they meet the data, and sees which of them hides it.
#include "train/mask_meaning.h"

#include <map>
#include <set>

#include "ops/building.h"
#include "train/output_layer.h"
#include "transforms/axes.h"

namespace cotan {
namespace {

constexpr double kHidingBias = 10;  // a softmax gives next to nothing to a score that is lower by this

/// For a value that depends on the mask and on scalars alone: its element for a 0, and that for a 1.
using Outcomes = std::map<ValueId, Tensor>;

/// Null unless the node computes each element from the mask's and from scalars.
Tensor outcome_of(const Graph& graph, const Node& node, const Outcomes& outcomes) {
  if (op_of(node).op_class == OpClass::View) return outcomes.at(node.operands[0]);
  if (op_of(node).op_class != OpClass::Elementwise) return {};
  Tensors operands;
  for (const ValueId id : node.operands) {
    const std::optional<Scalar> fill = fill_value(graph.value(id));
    if (!outcomes.contains(id) && !fill) return {};
    operands.push_back(fill ? Tensor::full({2}, *fill, graph.type(id).dtype) : outcomes.at(id));
  }
  Node on_two = node;
  on_two.results[0].shape = {2};
  return evaluate(on_two, operands)[0];
}

/// Whether the value reaches a softmax with nothing but views and sums between.
bool is_score(const Graph& graph, uint32_t index) {
  std::set<uint32_t> reached = {index};
  for (uint32_t later = index + 1; later < graph.nodes().size(); ++later) {
    const Node& node = graph.nodes()[later];
    if (std::ranges::none_of(node.operands, [&](ValueId id) { return reached.contains(id.node); })) continue;
    if (node.kind == OpKind::Softmax) return true;
    if (node.kind == OpKind::Add || op_of(node).op_class == OpClass::View) reached.insert(later);
  }
  return false;
}

std::optional<MaskMeaning> by_truth(bool zero_shows, bool one_shows) {
  if (zero_shows == one_shows) return std::nullopt;
  return one_shows ? MaskMeaning::Real : MaskMeaning::Padding;
}

std::optional<MaskMeaning> by_bias(double zero, double one) {
  if (zero == 0 && one == 1) return MaskMeaning::Padding;  // the mask is itself the bias
  return by_truth(!(zero + kHidingBias <= one), !(one + kHidingBias <= zero));
}

/// What a node makes of the mask in one of its operands.
std::optional<MaskMeaning> use_of(const Graph& graph, uint32_t index, size_t operand, const Tensor& outcome) {
  const Node& node = graph.nodes()[index];
  const std::vector<double> values = outcome.to_vector<double>();
  const double zero = values[0], one = values[1];
  const auto hides = [&](size_t branch) {
    return fill_value(graph.value(node.operands[branch])).value_or(1).as<double>() <= 0;
  };
  switch (node.kind) {
    case OpKind::Mul:
      return is_float(outcome.dtype()) && zero + one == 1 ? by_truth(zero != 0, one != 0) : std::nullopt;
    case OpKind::Add: return is_float(outcome.dtype()) && is_score(graph, index) ? by_bias(zero, one) : std::nullopt;
    case OpKind::Select:
      if (operand != 0 || hides(1) == hides(2)) return std::nullopt;
      return by_truth((zero != 0) == hides(2), (one != 0) == hides(2));
    case OpKind::Attention:
      if (operand < attributes<AttentionAttributes>(node).mask_operand()) return std::nullopt;
      return outcome.dtype() == DType::Bool ? by_truth(zero != 0, one != 0) : by_bias(zero, one);
    default: return std::nullopt;
  }
}

std::optional<MaskMeaning> meaning_of(const Value& mask, bool may_be_data) {
  const Graph& graph = mask.graph();
  const std::vector<bool> depends = input_dependent_nodes(graph);
  Outcomes outcomes = {{mask.id(), Tensor(Ints{0, 1}, {2}).cast(mask.dtype())}};
  std::set<MaskMeaning> meanings;
  for (uint32_t index = mask.id().node + 1; index < graph.nodes().size(); ++index) {
    const Node& node = graph.nodes()[index];
    if (std::ranges::none_of(node.operands, [&](ValueId id) { return outcomes.contains(id); })) continue;
    if (Tensor outcome = outcome_of(graph, node, outcomes)) {
      outcomes[{index, 0}] = std::move(outcome);
      continue;
    }
    const auto is_other_data = [&](ValueId id) { return depends[id.node] && !outcomes.contains(id); };
    const auto is_weight = [&](ValueId id) { return !depends[id.node]; };
    const bool is_layer = is_matrix_product(node) || node.kind == OpKind::Conv;
    if (may_be_data && is_layer && std::ranges::any_of(node.operands, is_weight)) return std::nullopt;
    if (may_be_data && std::ranges::none_of(node.operands, is_other_data)) continue;
    for (size_t operand = 0; operand < node.operands.size(); ++operand) {
      const auto outcome = outcomes.find(node.operands[operand]);
      if (outcome == outcomes.end()) continue;
      if (const std::optional<MaskMeaning> meaning = use_of(graph, index, operand, outcome->second))
        meanings.insert(*meaning);
    }
  }
  return meanings.size() == 1 ? std::optional(*meanings.begin()) : std::nullopt;
}

}  // namespace

std::optional<MaskMeaning> mask_meaning(const Value& mask) { return meaning_of(mask, false); }
std::optional<MaskMeaning> unnamed_mask_meaning(const Value& mask) { return meaning_of(mask, true); }

}  // namespace cotan
