// Scaled dot-product attention and its backward op.
#include <cmath>

#include "ops/family.h"

namespace cotan {
namespace {

constexpr ReduceOptions kKeep{.keep_dims = true};

/// Between [B, S, H, D] and [B, H, S, D].
Value swap_heads(const Value& x) { return transpose(x, {0, 2, 1, 3}); }

Shape score_shape(const Shape& q, const Shape& k) { return {q[0], q[2], q[1], k[1]}; }

Types infer_attention(const Node& node, const Types& operands, const Check& check) {
  const AttentionAttributes& options = attributes<AttentionAttributes>(node);
  check_count(operands, options.forward_operand_count(), check);
  const TensorType &q = operands[0], &k = operands[1], &v = operands[2];
  check.is_float(q);
  check(q.dtype == k.dtype && q.dtype == v.dtype, "types differ: {}, {} and {}", q.dtype, k.dtype, v.dtype);
  check(q.shape.rank() == 4 && k.shape.rank() == 4 && v.shape.rank() == 4, "q, k and v must have rank 4");
  check(q.shape[0] == k.shape[0] && q.shape[3] == k.shape[3] && k.shape.with(3, 0) == v.shape.with(3, 0),
        "as [B,S,H,D], q {}, k {} and v {} do not agree", q.shape, k.shape, v.shape);
  check(k.shape[2] > 0 && q.shape[2] % k.shape[2] == 0, "{} query heads do not divide among {} key heads", q.shape[2],
        k.shape[2]);

  const Shape scores = score_shape(q.shape, k.shape);
  if (options.has_mask) {
    const TensorType& mask = operands[options.mask_operand()];
    check(mask.dtype == DType::Bool, "the mask must be bool, but is {}; an additive one is a bias", mask);
    check_broadcasts(mask, scores, "the mask", check);
  }
  if (options.has_bias) {
    check.is_float(operands[options.bias_operand()]);
    check_broadcasts(operands[options.bias_operand()], scores, "the bias", check);
  }
  if (options.dropout > 0) check.has_type(operands[options.key_operand()], {{2}, DType::U32}, "the dropout key");
  const TensorType statistic{{scores[0], scores[1], scores[2]}, accumulator_type(q.dtype)};
  return {{q.shape.with(3, v.shape[3]), q.dtype}, statistic, statistic};
}

Types infer_attention_backward(const Node& node, const Types& operands, const Check& check) {
  const AttentionAttributes& options = attributes<AttentionAttributes>(node);
  const size_t count = options.forward_operand_count();
  check_count(operands, count + 4, check);
  const Types forward = infer_attention(node, {operands.begin(), operands.end() - 4}, check);
  for (size_t i = 0; i < 3; ++i) check.has_type(operands[count + i], forward[i], "a result of the forward op");
  check.has_type(operands.back(), forward[0], "dy, as [B,S,H,D],");
  Types gradients(operands.begin(), operands.begin() + 3);
  if (options.has_bias) gradients.push_back(operands[options.bias_operand()]);
  return gradients;
}

/// The parts of both decompositions. The query heads that share a key head are stacked as further queries, so that
/// keys are never repeated, and their gradients are summed by the products themselves.
class Heads {
 public:
  explicit Heads(const Application& op)
      : op_(op), options_(op.attributes<AttentionAttributes>()), scores_(score_shape(op[0].shape(), op[1].shape())) {}

  /// From [B, S, H, D].
  static Value keys(const Value& x) { return swap_heads(widen(x)); }
  Value queries(const Value& x) const { return stacked(keys(x)); }

  /// From [B, H, queries, N], and back.
  Value stacked(const Value& x) const {
    const int64_t key_heads = op_[1].shape()[2];
    return reshape_to(x, {scores_[0], key_heads, scores_[1] / key_heads * scores_[2], x.shape()[3]});
  }
  Value unstacked(const Value& x) const { return reshape_to(x, scores_.with(3, x.shape()[3])); }

  /// [B, H, queries, keys], with -inf for a hidden key.
  Value scores() const {
    Value result = unstacked(matmul(queries(op_[0]), transpose(keys(op_[1])))) * options_.scale;
    if (options_.has_bias) result = result + cast(op_[options_.bias_operand()], result.dtype());
    if (options_.has_mask) result = where(op_[options_.mask_operand()], result, -HUGE_VAL);
    if (!options_.left && !options_.right) return result;
    const Shape square{scores_[2], scores_[3]};
    const Value ahead = op_.graph.iota(square, 1, DType::I32) - op_.graph.iota(square, 0, DType::I32);
    const auto bound = [](int64_t distance) { return std::clamp<int64_t>(distance, INT32_MIN, INT32_MAX); };
    if (options_.left) result = where(ahead >= bound(options_.offset - *options_.left), result, -HUGE_VAL);
    if (options_.right) result = where(ahead <= bound(options_.offset + *options_.right), result, -HUGE_VAL);
    return result;
  }

  Value dropped(const Value& x) const {
    return options_.dropout > 0 ? dropout(x, options_.dropout, op_[options_.key_operand()]) : x;
  }

  /// To [B, S, H, D].
  Value result(const Value& x) const { return cast(swap_heads(x), op_[0].dtype()); }

 private:
  const Application& op_;
  const AttentionAttributes& options_;
  Shape scores_;
};

Values decompose_attention(const Application& op) {
  const Heads heads(op);
  const Value scores = heads.scores(), largest = reduce_max(scores, {3}, kKeep);
  const Value is_masked = equal(largest, -HUGE_VAL);
  const Value shift = stop_gradient(where(is_masked, 0, largest));
  const Value weights = exp(scores - shift), total = where(is_masked, 1, sum(weights, {3}, kKeep));
  const Value y = matmul(heads.stacked(heads.dropped(weights / total)), Heads::keys(op[2]));
  return {heads.result(heads.unstacked(y)), squeeze(shift, {3}), squeeze(log(total), {3})};
}

Values decompose_attention_backward(const Application& op) {
  const Heads heads(op);
  const AttentionAttributes& options = op.attributes<AttentionAttributes>();
  const size_t forward = options.forward_operand_count();
  const Value &y = op[forward], &shift = op[forward + 1], &log_sum = op[forward + 2], &dy = op[forward + 3];

  const Value probabilities = exp(heads.scores() - unsqueeze(shift, {3}) - unsqueeze(log_sum, {3}));
  const Value dprobabilities = heads.dropped(heads.unstacked(matmul(heads.queries(dy), transpose(Heads::keys(op[2])))));
  const Value dscores = probabilities * (dprobabilities - swap_heads(sum(widen(y) * widen(dy), {3}, kKeep)));
  const Value dproducts = heads.stacked(dscores * options.scale);
  Values gradients{
      heads.result(heads.unstacked(matmul(dproducts, Heads::keys(op[1])))),
      heads.result(matmul(transpose(dproducts), heads.queries(op[0]))),
      heads.result(matmul(transpose(heads.stacked(heads.dropped(probabilities))), heads.queries(dy))),
  };
  if (options.has_bias) {
    const Value& bias = op[options.bias_operand()];
    gradients.push_back(cast(sum_to(dscores, bias.shape()), bias.dtype()));
  }
  return gradients;
}

Values emit_backward(const Application& forward, const Value& dy) {
  Values operands = forward.operands;
  operands.insert(operands.end(), forward.results.begin(), forward.results.end());
  operands.push_back(dy);
  return emit_all(OpKind::AttentionBackward, operands, forward.node.attributes);
}

Values attention_cotangents(const Application& op, const Value& dy) {
  const AttentionAttributes& options = op.attributes<AttentionAttributes>();
  const Values gradients = emit_backward(op, dy);
  Values cotangents(gradients.begin(), gradients.begin() + 3);
  cotangents.resize(op.operands.size());
  if (options.has_bias) cotangents[options.bias_operand()] = gradients[3];
  return cotangents;
}

Values batch_attention(const Application& op, const Mapped& mapped, int64_t size) {
  const AttentionAttributes& options = op.attributes<AttentionAttributes>();
  if (options.dropout > 0) return {};  // the random bits depend on the position in the batch
  const int64_t samples = op.type().shape[0];
  Values operands;
  for (size_t i = 0; i < mapped.size(); ++i) {
    const bool is_shared = op.node.kind == OpKind::Attention && i >= 3 && !mapped[i] && op[i].shape()[0] == 1;
    const Value each = with_batch(op[i], mapped[i], size);
    operands.push_back(is_shared ? op[i] : merge_axes(broadcast_to(each, each.shape().with(1, samples)), 0));
  }
  Values results = emit_all(op.node.kind, operands, op.node.attributes);
  for (size_t i = 0; i < results.size(); ++i) {
    results[i] = sum_to(split_axis(results[i], 0, size, samples), batched(op.node.results[i].shape, size));
  }
  return results;
}

double attention_flops(const Node& node, const Types& operands) {
  const double products = node.kind == OpKind::Attention ? 1 : 2;
  const int64_t depth = operands[0].shape[3] + operands[2].shape[3];
  return 2 * products * score_shape(operands[0].shape, operands[1].shape).element_count() * depth;
}

Value as_bshd(const Value& x, AttentionLayout layout) {
  Check("attention", x)(x.rank() == 4, "q, k, v and dy must have rank 4, but one is {}", x.shape());
  return layout == AttentionLayout::BHSD ? swap_heads(x) : x;
}

Application emit_attention(const Value& q, const Value& k, const Value& v, AttentionLayout layout,
                           const AttentionOptions& options) {
  constexpr int64_t kFarthest = int64_t{1} << 40;  // keeps sums of positions from overflowing
  const Check check("attention", q);
  Values operands{as_bshd(q, layout), as_bshd(k, layout), as_bshd(v, layout)};
  const int64_t queries = operands[0].shape()[1], keys = operands[1].shape()[1];
  check(options.window.value_or(1) > 0, "the window must be positive");
  check(options.dropout >= 0 && options.dropout < 1, "dropout is {}, but must be in [0, 1)", options.dropout);
  check(options.dropout == 0 || options.dropout_key, "dropout needs a key");

  AttentionAttributes settled{.scale = options.scale.value_or(1 / std::sqrt(std::max<double>(q.shape()[3], 1))),
                              .has_mask = bool(options.mask),
                              .has_bias = bool(options.bias),
                              .dropout = options.dropout};
  if (options.window) settled.left = settled.right = std::min(*options.window, kFarthest) - 1;
  if (options.causal) settled.right = 0;
  if (settled.right) settled.offset = std::clamp(options.query_offset.value_or(keys - queries), -kFarthest, kFarthest);
  if (options.mask) operands.push_back(with_rank(options.mask, 4));
  if (options.bias) operands.push_back(with_rank(options.bias, 4));
  if (options.dropout > 0) operands.push_back(options.dropout_key);
  const Values results = emit_all(OpKind::Attention, operands, make_attributes(settled));
  return {q.graph(), results[0].node(), operands, results};
}

AttentionOptions options_for(MaskKind mask) {
  AttentionOptions options{.causal = mask != MaskKind::None};
  if (mask == MaskKind::CausalTopLeft) options.query_offset = 0;
  return options;
}

}  // namespace

std::string describe(const AttentionAttributes& attention) {
  std::string text = fmt::format("scale={}", attention.scale);
  if (attention.left || attention.right) text += fmt::format(" offset={}", attention.offset);
  if (attention.left) text += fmt::format(" left={}", *attention.left);
  if (attention.right) text += fmt::format(" right={}", *attention.right);
  if (attention.has_mask) text += " mask";
  if (attention.has_bias) text += " bias";
  if (attention.dropout > 0) text += fmt::format(" dropout={}", attention.dropout);
  return text;
}

Ops attention_ops() {
  return {
      {.kind = OpKind::Attention,
       .name = "attention",
       .infer = infer_attention,
       .decompose = decompose_attention,
       .backward = attention_cotangents,
       .batch = batch_attention,
       .flops = attention_flops},
      {.kind = OpKind::AttentionBackward,
       .name = "attention_backward",
       .is_backward = true,
       .infer = infer_attention_backward,
       .decompose = decompose_attention_backward,
       .batch = batch_attention,
       .flops = attention_flops},
  };
}

Value attention(const Value& q, const Value& k, const Value& v, AttentionLayout layout,
                const AttentionOptions& options) {
  return as_bshd(emit_attention(q, k, v, layout, options).results[0], layout);
}

Value attention(const Value& q, const Value& k, const Value& v, AttentionLayout layout, MaskKind mask) {
  return attention(q, k, v, layout, options_for(mask));
}

AttentionGradients attention_backward(const Value& q, const Value& k, const Value& v, const Value& dy,
                                      AttentionLayout layout, const AttentionOptions& options) {
  const Application forward = emit_attention(q, k, v, layout, options);
  const Values gradients = emit_backward(forward, as_bshd(dy, layout));
  return {as_bshd(gradients[0], layout), as_bshd(gradients[1], layout), as_bshd(gradients[2], layout),
          options.bias ? reshape_like(gradients[3], options.bias) : Value()};
}

AttentionGradients attention_backward(const Value& q, const Value& k, const Value& v, const Value& dy,
                                      AttentionLayout layout, MaskKind mask) {
  return attention_backward(q, k, v, dy, layout, options_for(mask));
}

}  // namespace cotan
