// Composites in terms of Core ML's own layer_norm and softmax. The group and adaptive norms decompose into these.
#include <cmath>

#include "backends/coreml/rewrites.h"
#include "ops/building.h"
#include "ops/norms.h"
#include "ops/window.h"

namespace cotan::coreml {
namespace {

constexpr ReduceOptions kKeep{.keep_dims = true};
constexpr int64_t kMostPoolTaps = 64;  // a pool's gradient looks at up to this many windows for each position

/// Core ML does not say how its norm bears a large mean, so that is taken out first.
Value centered(const Value& x) { return widen(x) - mean(widen(x), {-1}, kKeep); }

Value layer_norm_forward(const Application& op) {
  Values operands{centered(op[0])};
  for (size_t i = 1; i < op.operands.size(); ++i) operands.push_back(op[i]);
  const auto fits_the_op = [](const Value& vector) { return is_stored(vector) && vector.dtype() == DType::F32; };
  if (std::all_of(operands.begin() + 1, operands.end(), fits_the_op)) {
    return cast(emit(OpKind::LayerNorm, operands, op.node.attributes), op.type().dtype);
  }
  Value y = emit(OpKind::LayerNorm, {operands[0]}, op.node.attributes) * widen(op[1]);
  if (operands.size() > 2) y = y + widen(op[2]);
  return cast(y, op.type().dtype);
}

Values layer_norm_backward(const Application& op) {
  const Value x = centered(op[0]), dy = widen(op[1]);
  Normalized forward{.mean = mean(x, {-1}, kKeep)};
  forward.x = emit(OpKind::LayerNorm, {x}, op.node.attributes);
  forward.variance = mean(x * x, {-1}, kKeep) - forward.mean * forward.mean;  // the mean is only a rounding error
  forward.inverse_deviation = rsqrt(maximum(forward.variance, 0) + op.attributes<NormAttributes>().eps);
  const Value dx = normalize_backward(forward, op.operands.size() > 2 ? dy * widen(op[2]) : dy, {-1});
  const auto& [shape, dtype] = op.node.results[1];
  return {cast(dx, op.type().dtype), cast(sum_to(dy * forward.x, shape), dtype), cast(sum_to(dy, shape), dtype)};
}

Value cross_entropy_backward(const Application& op) {
  const Value labels = unsqueeze(op[1], {1}), classes = op.graph.iota({op[0].shape()[1], 1}, 0, DType::I32);
  const Value is_ignored = equal(labels, op.attributes<CrossEntropyAttributes>().ignore_index);
  const Value checked = take(classes, where(is_ignored, 0, labels), 0);  // refuses a label out of range
  const Value target = cast(equal(flatten(classes), checked), DType::F32);
  return cast(where(is_ignored, 0, (softmax(widen(op[0])) - target) * unsqueeze(widen(op[4]), {1})), op.type().dtype);
}

/// Attention whose products stay in the operands' type, as the Neural Engine needs, round one softmax in f32.
/// The query heads that share a key head are stacked as further queries.
class Attention {
 public:
  explicit Attention(const Application& op)
      : op_(op),
        options_(op.attributes<AttentionAttributes>()),
        scores_{op[0].shape()[0], op[0].shape()[2], op[0].shape()[1], op[1].shape()[1]},
        q_(stacked(swap_heads(op[0])) * options_.scale),  // scaled first, so that f16 has room for the products
        k_(swap_heads(op[1])),
        v_(swap_heads(op[2])),
        probabilities_(probabilities()) {}

  Values forward() const {
    Values results = op_of(op_.node).decompose(op_);  // for the statistics, which `backward` leaves unread
    results[0] = swap_heads(unstacked(matmul(narrow(dropped(probabilities_)), v_)));
    return results;
  }

  Values backward() const {
    const Value dy = stacked(swap_heads(op_.operands.back()));
    const Value dprobabilities = dropped(widen(unstacked(matmul(dy, transpose(v_)))));
    const Value dscores = probabilities_ * (dprobabilities - sum(probabilities_ * dprobabilities, {3}, kKeep));
    Values gradients{swap_heads(unstacked(matmul(narrow(dscores), k_) * options_.scale)),
                     swap_heads(matmul(transpose(narrow(dscores)), q_)),
                     swap_heads(matmul(transpose(narrow(dropped(probabilities_))), dy))};
    if (options_.has_bias) {
      const Value& bias = op_[options_.bias_operand()];
      gradients.push_back(cast(sum_to(dscores, bias.shape()), bias.dtype()));
    }
    return gradients;
  }

 private:
  static Value swap_heads(const Value& x) { return transpose(x, {0, 2, 1, 3}); }
  Value stacked(const Value& x) const { return reshape(x, {scores_[0], op_[1].shape()[2], -1, x.shape()[3]}); }
  Value unstacked(const Value& x) const { return reshape_to(x, scores_.with(3, x.shape()[3])); }
  Value narrow(const Value& x) const { return stacked(cast(x, q_.dtype())); }
  Value dropped(const Value& x) const {
    return options_.dropout > 0 ? dropout(x, options_.dropout, op_[options_.key_operand()]) : x;
  }

  Value probabilities() const {
    const int64_t queries = scores_[2], keys = scores_[3];
    const int64_t low = options_.left ? std::clamp(options_.offset - *options_.left, -queries, keys) : -queries;
    const int64_t high = options_.right ? std::clamp(options_.offset + *options_.right, -queries, keys) : keys;
    Value scores = widen(unstacked(matmul(q_, transpose(k_))));
    if (options_.has_bias) scores = scores + widen(op_[options_.bias_operand()]);
    if (options_.has_mask) scores = where(op_[options_.mask_operand()], scores, -HUGE_VAL);
    if (options_.left || options_.right) {
      const Value ahead = op_.graph.iota({1, keys}, 1, DType::I32) - op_.graph.iota({queries, 1}, 0, DType::I32);
      scores = where((ahead >= low) & (ahead <= high), scores, -HUGE_VAL);
    }
    const bool each_query_has_a_key = high >= 0 && queries - 1 + low < keys;
    if (each_query_has_a_key && !options_.has_bias && !options_.has_mask) return softmax(scores);
    const Value is_masked = equal(reduce_max(scores, {3}, kKeep), -HUGE_VAL);
    return where(is_masked, 0, softmax(where(is_masked, 0, scores)));
  }

  const Application& op_;
  const AttentionAttributes& options_;
  Shape scores_;  ///< [B, H, queries, keys]
  Value q_, k_, v_, probabilities_;
};

bool is_native(Activation kind) {
  using enum Activation;
  constexpr Activation kNative[] = {Gelu, GeluTanh, Silu, Softplus, Softsign, Elu, LeakyRelu, HardSigmoid, Clip};
  return std::find(std::begin(kNative), std::end(kNative), kind) != std::end(kNative);
}

bool is_native(const WindowAttributes& pool) {
  for (int axis = 0; axis < pool.spatial_rank(); ++axis) {
    if (pool.dilation[axis] > 1 || std::max(pool.before[axis], pool.after[axis]) >= pool.window[axis]) return false;
  }
  return true;
}

}  // namespace

bool takes_whole(const Graph& graph, const Node& node) {
  // What is empty or refused is left to its primitives.
  const auto is_empty = [](const TensorType& type) { return type.shape.element_count() == 0; };
  if (std::ranges::any_of(operand_types(graph, node), is_empty) || type_refusal(graph, node)) return false;
  switch (node.kind) {
    case OpKind::Relu:
    case OpKind::Softmax:
    case OpKind::SoftmaxCrossEntropyBackward:
    case OpKind::LayerNorm:
    case OpKind::LayerNormBackward:
    case OpKind::Attention:
    case OpKind::AttentionBackward:
    case OpKind::RandomBits: return true;
    case OpKind::Activation: {
      const auto& [kind, alpha, beta] = attributes<ActivationAttributes>(node);
      return is_native(kind) && (kind != Activation::Clip || alpha < beta);
    }
    case OpKind::MaxPool: return is_native(attributes<WindowAttributes>(node));
    case OpKind::MaxPoolBackward:
      return Shape(attributes<WindowAttributes>(node).window).element_count() <= kMostPoolTaps;
    default: return false;
  }
}

Graph expand_layers(const Graph& graph) {
  return rewrite(graph, [](const Application& op, size_t) -> Values {
    switch (op.node.kind) {
      case OpKind::Softmax: return {cast(softmax(widen(op[0])), op.type().dtype)};
      case OpKind::SoftmaxCrossEntropyBackward: return {cross_entropy_backward(op)};
      case OpKind::LayerNorm: return {layer_norm_forward(op)};
      case OpKind::LayerNormBackward: return layer_norm_backward(op);
      case OpKind::Attention: return Attention(op).forward();
      case OpKind::AttentionBackward: return Attention(op).backward();
      default: return {};
    }
  });
}

}  // namespace cotan::coreml
