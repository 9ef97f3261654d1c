// The rewrites that decide which values are stored in 16 bits.
#include "backends/cpu/half_precision.h"

#include <algorithm>
#include <map>

#include "backends/cpu/calls.h"
#include "backends/cpu/fused/strips.h"
#include "compiler/hoisting.h"
#include "compiler/widened.h"
#include "ops/linear_algebra.h"
#include "ops/linear_cross_entropy.h"
#include "ops/rewrite.h"
#include "transforms/retyping.h"
#include "transforms/statistics.h"

namespace cotan::cpu {
namespace {

Value operand_of(const Value& x) { return x.graph().value(x.node().operands[0]); }

/// Casts a value once, however it is reshaped, transposed or broadcast.
class Casts {
 public:
  Value operator()(Value x, DType dtype) {
    if (x.dtype() == dtype) return x;
    Values views;
    for (; op_of(x.node()).op_class == OpClass::View && x.node().kind != OpKind::Slice; x = operand_of(x))
      views.push_back(x);
    Value& result = made_[{x.id(), dtype}];
    if (!result) result = cast_or_refill(x, dtype);
    return through_views(result, views);
  }

 private:
  static Value cast_or_refill(const Value& x, DType dtype) {
    const auto* fill = find_attributes<FillAttributes>(x.node());
    if (!fill) return cast(x, dtype);
    return x.graph().full(x.shape(), Tensor::full({}, fill->value, x.dtype()).item<double>(), dtype);
  }

  std::map<std::pair<ValueId, DType>, Value> made_;
};

class CallWidening {
 public:
  CallWidening(const Graph& source, PrecisionPolicy policy)
      : source_(source), policy_(policy), target_(source.name()), rewriter_(source, target_) {}

  Graph run() && {
    rewriter_.copy_declarations();
    rewriter_.run([this](const Application& op, size_t) { return lower(op); });
    finish_in_written_types(rewriter_, source_);
    return remove_dead_nodes(std::move(target_));
  }

 private:
  DType written_type(const Application& op, size_t operand) const {
    return source_.type(op.node.operands[operand]).dtype;
  }

  /// Whether the node could show that an operand has more digits or more range than its type.
  bool needs_rounded_operands(const Node& node) const {
    if (node.kind == OpKind::MatMul) return policy_ == PrecisionPolicy::AutoMixed;
    return node.kind == OpKind::Cast || std::ranges::none_of(node.results, is_float, &TensorType::dtype);
  }

  Values lower(const Application& op) {
    Node node = op.node;
    Application typed{target_, node, op.operands};
    const size_t read = node.kind == OpKind::Barrier ? 1 : op.operands.size();  // the others only give an order
    const Lowering* lowering = find_lowering(source_, op.node);
    const auto reads_as_written = [&](size_t operand) {
      return lowering && (lowering->narrow_operands >> operand & 1);
    };

    bool is_wide = lowering != nullptr;
    for (size_t index = 0; index < read; ++index) {
      if (needs_rounded_operands(node) || reads_as_written(index))
        typed.operands[index] = casts_(op[index], written_type(op, index));
      is_wide |= typed[index].dtype() != written_type(op, index);
    }
    if (is_wide) {
      for (size_t index = 0; index < read; ++index)
        if (is_half(typed[index].dtype()) && !reads_as_written(index))
          typed.operands[index] = casts_(typed[index], DType::F32);
      for (size_t index = 0; index < node.results.size(); ++index)
        if (is_half(node.results[index].dtype) && !(lowering && writes_narrow(*lowering, index)))
          node.results[index].dtype = DType::F32;
    }
    if (const Value moved = move_before_widening(typed)) return {moved};
    return copy_node(typed);
  }

  const Graph& source_;
  PrecisionPolicy policy_;
  Graph target_;
  Rewriter rewriter_;
  Casts casts_;
};

/// For each node, whether it is made from f32 parameters, and from no integers or linear algebra: products of those
/// must stay exact.
std::vector<bool> weight_nodes(const Graph& graph) {
  std::vector<bool> has_parameter, needs_f32, is_weight;
  for (const Node& node : graph.nodes()) {
    const auto any_operand = [&](const std::vector<bool>& has) {
      return std::ranges::any_of(node.operands, [&](ValueId operand) { return has[operand.node]; });
    };
    const DType dtype = node.results[0].dtype;
    has_parameter.push_back((node.kind == OpKind::Parameter && dtype == DType::F32) || any_operand(has_parameter));
    needs_f32.push_back(is_integer(dtype) || is_linear_algebra(node.kind) || any_operand(needs_f32));
    is_weight.push_back(dtype == DType::F32 && has_parameter.back() && !needs_f32.back());
  }
  return is_weight;
}

size_t weights_operand(const Node& node) {
  const auto* layer = find_attributes<LinearCrossEntropyAttributes>(node);
  return layer ? layer->weights_operand() : 1;
}

/// Whether that operand of the node is weights whose bytes count. Exporters make rotary angles with outer products and
/// sums of squares with dot products, and depthwise filters are tiny.
bool gains_from_rounding(const Graph& graph, const Node& node) {
  switch (node.kind) {
    case OpKind::MatMul: return graph.type(node.operands[0]).shape[-1] > 1 && !is_dot_product(node);
    case OpKind::LinearCrossEntropy:
    case OpKind::LinearCrossEntropyBackward: return true;
    case OpKind::Conv:
    case OpKind::ConvBackwardInput:
      return attributes<WindowAttributes>(node).channels_last && graph.type(node.operands[1]).shape[1] > 1;
    default: return false;
  }
}

}  // namespace

Graph widen_calls(Graph graph, PrecisionPolicy policy) {
  const auto gives_halves = [](const Node& node) {
    return std::ranges::any_of(node.results, is_half, &TensorType::dtype);
  };
  if (std::ranges::none_of(graph.nodes(), gives_halves)) return graph;
  return CallWidening(graph, policy).run();
}

Graph round_frozen_weights(const Graph& graph, DType half) {
  const std::vector<bool> frozen = frozen_nodes(graph), is_weight = weight_nodes(graph);
  Casts casts;
  return rewrite(graph, [&](const Application& op, size_t index) -> Values {
    if (frozen[index] || !gains_from_rounding(graph, op.node)) return {};
    const size_t place = weights_operand(op.node);
    const ValueId weights = op.node.operands[place];
    if (!frozen[weights.node] || !is_weight[weights.node] || is_widened(graph, weights)) return {};
    Application rounded = op;
    rounded.operands[place] = casts(casts(op[place], half), DType::F32);
    return copy_node(rounded);
  });
}

}  // namespace cotan::cpu
