// Rewriting a graph's types as a precision policy says.
#include <cmath>

#include "ir/graph_state.h"
#include "ops/bodies.h"
#include "ops/building.h"
#include "ops/linear_algebra.h"
#include "ops/linear_cross_entropy.h"
#include "ops/rewrite.h"
#include "transforms/passes.h"
#include "transforms/retyping.h"
#include "transforms/statistics.h"

namespace cotan {
namespace {

DType widest(DType dtype) { return is_float(dtype) ? DType::F64 : dtype; }

Graph widen_to_f64(const Graph& graph) {
  Graph wide(graph.name());
  Rewriter rewriter(graph, wide);
  for (const auto& input : graph.inputs()) {
    const auto& [shape, dtype] = graph.type(input.id);
    rewriter[input.id] = wide.input(input.name, shape, widest(dtype), input);
  }
  for (const auto& param : graph.params()) {
    const auto& [shape, dtype] = graph.type(param.id);
    rewriter[param.id] = wide.param(param.name, shape, widest(dtype), param);
    if (param.value) wide.bind(param.name, param.value.cast(widest(dtype)));
  }
  rewriter.run([](const Application& op, size_t) {
    if (const auto* constant = find_attributes<ConstantAttributes>(op.node)) {
      return Values{op.graph.constant(constant->value.cast(widest(op.type().dtype)))};
    }
    Node node = with_bodies(op.node, widen_to_f64);
    for (TensorType& type : node.results) type.dtype = widest(type.dtype);
    return copy_node({op.graph, node, op.operands});
  });
  rewriter.finish();
  return wide;
}

/// Whether a result stays as small as the operand, so that what fits in f16 still does.
bool is_tame(Activation kind) {
  using enum Activation;
  constexpr Activation kTame[] = {Relu,      Gelu,        GeluTanh, Silu,     Elu, LeakyRelu,
                                  HardSwish, HardSigmoid, Mish,     Softsign, Clip};
  return std::find(std::begin(kTame), std::end(kTame), kind) != std::end(kTame);
}

bool is_one(const Value& scale) { return fill_value(scale).value_or(0).as<double>() == 1; }

/// A cast of integers, codes less their zero point, or the constant that either was folded to.
bool makes_integers(const Graph& graph, const Node& node) {
  if (node.kind == OpKind::Cast) return is_integer(graph.type(node.operands[0]).dtype);
  if (node.kind == OpKind::Dequantize) return is_one(graph.value(node.operands[1]));
  const auto* constant = find_attributes<ConstantAttributes>(node);
  return constant && constant->value.dtype() == DType::F32 &&
         std::ranges::all_of(constant->value.data<float>(), [](float x) { return x == std::trunc(x); });
}

/// For each node, whether it gives integers as floats, perhaps shifted by a zero point. The twins of integer
/// products are made of these. Their cotangents are scaled to below the range of f16.
std::vector<bool> integer_nodes(const Graph& graph) {
  std::vector<bool> integers;
  for (const Node& node : graph.nodes()) {
    constexpr OpKind kKeepers[] = {OpKind::Add, OpKind::Sub, OpKind::Pad, OpKind::Concat};
    const bool keeps = op_of(node).op_class == OpClass::View || std::ranges::count(kKeepers, node.kind) > 0;
    const bool inherits = keeps && std::ranges::any_of(node.operands, [&](ValueId id) { return integers[id.node]; });
    integers.push_back(inherits || makes_integers(graph, node));
  }
  return integers;
}

/// For each node, whether it follows from linear algebra or leads to it, with no layer between, such as an activation
/// or a norm. The products that finish a factorisation or its derivative are among these, and their terms cancel. So
/// are those that make a matrix, whose rounding a solver multiplies by the condition number.
std::vector<bool> algebraic_nodes(const Graph& graph) {
  const auto& nodes = graph.nodes();
  std::vector<bool> algebraic, leads(nodes.size());
  for (const Node& node : nodes) {
    const bool inherits = std::ranges::any_of(node.operands, [&](ValueId id) { return algebraic[id.node]; });
    algebraic.push_back(is_linear_algebra(node.kind) || (inherits && !op_of(node).is_composite()));
  }
  for (size_t index = nodes.size(); index-- > 0;) {
    const Node& node = nodes[index];
    if (!is_linear_algebra(node.kind) && (!leads[index] || op_of(node).is_composite())) continue;
    algebraic[index] = true;
    for (const ValueId operand : node.operands) leads[operand.node] = true;
  }
  return algebraic;
}

/// Whether a product's quantized weights stand for integers, as they do where it was raised from such a twin.
bool has_unscaled_weights(const Application& op) {
  constexpr size_t kScales = 2;
  return op.operands.size() > kScales && is_one(op[kScales]);
}

/// Runs the products of a graph in a 16-bit type, and keeps what they give in that type through views, biases,
/// residual sums, activations, pools and norms. Every other op gets f32, so sums, softmax, losses and masks stay exact.
class MixedPrecision {
 public:
  MixedPrecision(const Graph& source, DType half)
      : source_(source),
        half_(half),
        trains_(std::ranges::any_of(source.nodes(), [](const Node& node) { return op_of(node).is_backward; })),
        integers_(integer_nodes(source)),
        algebraic_(algebraic_nodes(source)),
        target_(source.name()),
        rewriter_(source, target_) {}

  Graph run() && {
    rewriter_.declare_sources();
    rewriter_.run([this](const Application& op, size_t index) {
      return lower(op, op.node.kind == OpKind::MatMul && algebraic_[index] ? Ints() : half_operands(op));
    });
    finish_in_written_types(rewriter_, source_);
    return remove_dead_nodes(std::move(target_));
  }

 private:
  bool is_lowered(const Application& op, size_t operand) const {
    return op[operand].dtype() != source_.type(op.node.operands[operand]).dtype;
  }

  bool reads_integers(const Application& op) const {
    return std::ranges::any_of(op.node.operands, [&](ValueId id) { return integers_[id.node]; });
  }

  /// The value that `x` is a view of.
  Value viewed(Value x) const {
    while (op_of(x.node()).op_class == OpClass::View) x = target_.value(x.node().operands[0]);
    return x;
  }

  /// Casts before any views, so that a weight is cast once however it is transposed or broadcast.
  Value narrow(const Value& x) {
    Values views;
    Value result = x;
    for (; op_of(result.node()).op_class == OpClass::View; result = target_.value(result.node().operands[0])) {
      views.push_back(result);
    }
    result = cast(result, half_);
    for (auto view = views.rbegin(); view != views.rend(); ++view) result = emit_like(view->node(), {result})[0];
    return result;
  }

  Values emit_like(const Node& node, const Values& operands) const {
    Types stated = node.results;
    for (TensorType& type : stated) type.dtype = type.dtype == DType::F32 ? half_ : type.dtype;
    return emit_all(node.kind, operands, node.attributes, stated);
  }

  /// A vector of parameters, and so no mask, whose values may be far beyond f16.
  bool is_bias(const Value& x) const {
    const Value stored = viewed(x);
    return stored.node().kind == OpKind::Parameter && stored.rank() == 1 &&
           find_param(target_, Name(stored).text)->trainable;
  }

  /// Whether a term of a sum is in the 16-bit type. So is, in training, one that is read from weights stored in bf16: a
  /// model's residual stream then has the type of its embedding, and the backward pass keeps half as much of it.
  bool is_narrow_term(const Application& op, size_t operand) const {
    if (is_lowered(op, operand)) return true;
    if (!trains_ || half_ != DType::BF16) return false;
    Value stored = viewed(op[operand]);
    if (stored.node().kind == OpKind::Gather) stored = viewed(target_.value(stored.node().operands[0]));
    return stored.node().kind == OpKind::Cast && target_.type(stored.node().operands[0]).dtype == half_ &&
           viewed(target_.value(stored.node().operands[0])).node().kind == OpKind::Parameter;
  }

  /// The operands that the node takes in the 16-bit type. None if it runs as written.
  Ints half_operands(const Application& op) const {
    const auto if_lowered = [&](size_t operand, Ints which) {
      return is_lowered(op, operand) ? std::move(which) : Ints();
    };
    if (op.node.operands.empty() || op.type().dtype != DType::F32) return {};
    if (op_of(op.node).op_class == OpClass::View) return if_lowered(0, {0});
    Ints all = all_axes(std::ssize(op.operands));
    switch (op.node.kind) {
      // Outer and dot products gain nothing, and exporters make rotary angles and sums of squares with them.
      case OpKind::MatMul:
        return op[0].shape()[-1] > 1 && !is_dot_product(op.node) && !reads_integers(op) ? all : Ints();
      case OpKind::Conv:
      case OpKind::ConvBackwardInput: return integers_[op.node.operands[1].node] ? Ints() : all;
      case OpKind::ConvBackwardWeight: return all;
      case OpKind::QuantizedMatMul:
      case OpKind::QuantizedMatMulBackward: return has_unscaled_weights(op) ? Ints() : Ints{0};
      case OpKind::LinearCrossEntropy:
      case OpKind::LinearCrossEntropyBackward: {
        const auto& layer = op.attributes<LinearCrossEntropyAttributes>();
        return layer.quantized ? Ints{0} : Ints{0, static_cast<int64_t>(layer.weights_operand())};
      }
      case OpKind::Recurrent: return {0, 1};
      case OpKind::RecurrentBackward:
      case OpKind::Attention: return {0, 1, 2};
      case OpKind::AttentionBackward: return {0, 1, 2, all.back() - 3, all.back()};
      case OpKind::Add:
        for (const size_t first : {0, 1})
          if (is_lowered(op, first) && (is_narrow_term(op, 1 - first) || is_bias(op[1 - first]))) return all;
        return {};
      case OpKind::Concat:
        return std::all_of(all.begin(), all.end(), [&](int64_t i) { return is_lowered(op, i); }) ? all : Ints();
      case OpKind::Activation:
      case OpKind::ActivationBackward:
        return is_tame(op.attributes<ActivationAttributes>().kind) ? if_lowered(0, all) : Ints();
      case OpKind::Relu:
      case OpKind::ReluBackward:
      case OpKind::MaxPool: return if_lowered(0, all);
      case OpKind::Pad: return op.attributes<PadAttributes>().value.as<double>() == 0 ? if_lowered(0, all) : Ints();
      case OpKind::MaxPoolBackward: return if_lowered(1, {1});
      case OpKind::StopGradient:
      case OpKind::Barrier:
      case OpKind::LayerNorm:
      case OpKind::RmsNorm:
      case OpKind::GroupNorm:
      case OpKind::BatchNorm:
      case OpKind::AdaLayerNorm: return if_lowered(0, {0});
      case OpKind::LayerNormBackward:
      case OpKind::RmsNormBackward:
      case OpKind::GroupNormBackward:
      case OpKind::BatchNormBackward:
      case OpKind::AdaLayerNormBackward: return if_lowered(0, {0, 1});
      default: return {};
    }
  }

  Values lower(const Application& op, const Ints& half) {
    Application typed = op;
    for (size_t i = 0; i < op.operands.size(); ++i) {
      if (op.node.kind == OpKind::Barrier && i > 0) break;  // these only give an order
      const bool narrows = std::find(half.begin(), half.end(), i) != half.end();
      typed.operands[i] = narrows ? narrow(op[i]) : cast(op[i], source_.type(op.node.operands[i]).dtype);
    }
    return half.empty() ? copy_node(typed) : emit_like(op.node, typed.operands);
  }

  const Graph& source_;
  DType half_;
  bool trains_;
  std::vector<bool> integers_, algebraic_;
  Graph target_;
  Rewriter rewriter_;
};

}  // namespace

Graph apply_policy(const Graph& graph, PrecisionPolicy policy) {
  if (policy == PrecisionPolicy::F64) return widen_to_f64(graph);
  if (policy == PrecisionPolicy::AlwaysF32 || policy == PrecisionPolicy::Tf32) return graph;
  return MixedPrecision(graph, policy == PrecisionPolicy::AutoMixed ? DType::F16 : DType::BF16).run();
}

}  // namespace cotan
