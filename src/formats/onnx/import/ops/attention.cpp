// Importers for the standard's Attention and RotaryEmbedding.
#include "formats/onnx/import/ops/attention.h"

#include <cmath>

namespace cotan::onnx {
namespace {

Value both(const Value& mask, const Value& other) { return mask ? mask & other : other; }

/// Gives each query head its own copy of its key or value head.
Value repeat_heads(const Value& x, int64_t heads) {
  const Shape& shape = x.shape();
  const Shape grouped = {shape[0], shape[1], heads / std::max<int64_t>(shape[1], 1), shape[2], shape[3]};
  return reshape_to(broadcast_to(unsqueeze(x, {2}), grouped), shape.with(1, heads));
}

/// A mask may stop short of the last keys, which it then hides.
void add_mask(const Value& given, int64_t keys, DType dtype, AttentionOptions& options) {
  const Value mask = with_rank(given, 4);
  const Ints before(4), after = {0, 0, 0, mask.shape()[3] == 1 ? 0 : std::max<int64_t>(keys - mask.shape()[3], 0)};
  if (mask.dtype() == DType::Bool) {
    options.mask = pad(mask, before, after);
  } else {
    options.bias = pad(cast(mask, dtype), before, after, {.value = -INFINITY});
  }
}

Values standard_attention(const Call& op) {
  const bool is_packed = op[0].rank() == 3;
  const auto heads = [&](size_t input, const char* count) {
    return is_packed ? split_heads(op, op[input], op.integer(count)) : op.of_rank(input, 4);
  };
  const auto after_past = [&](size_t past, const Value& x) {
    return op.has_input(past) ? concat({op[past], x}, 2) : x;
  };
  const Value q = heads(0, "q_num_heads");
  const Value k = after_past(4, heads(1, "kv_num_heads")), v = after_past(5, heads(2, "kv_num_heads"));

  AttentionOptions options{.causal = op.flag("is_causal"), .query_offset = op.has_input(4) ? op[4].shape()[2] : 0};
  if (op.has("scale")) options.scale = op.real("scale");
  if (op.has_input(3)) add_mask(op[3], k.shape()[2], q.dtype(), options);
  if (op.has_input(6)) {
    options.mask = both(options.mask, op.graph.iota({1, 1, 1, k.shape()[2]}, 3) < along_axis(op.of_rank(6, 1), 0, 4));
  }

  const auto packed = [&](const Value& y) { return is_packed ? merge_heads(y) : y; };
  const double softcap = op.real("softcap", 0);
  if (softcap <= 0 && !op.wants_output(3)) {
    return {packed(attention(q, k, cast(v, q.dtype()), AttentionLayout::BHSD, options)), k, v};
  }
  const AttentionSteps steps = attend_in_steps(q, k, cast(v, q.dtype()), options, softcap);
  const Value scores[] = {steps.scaled, steps.biased, steps.capped, steps.probabilities};
  const int64_t step = op.integer("qk_matmul_output_mode", 0);
  op.check(step >= 0 && step < std::ssize(scores), "qk_matmul_output_mode is {}", step);
  return {packed(steps.y), k, v, cast(scores[step], q.dtype())};
}

Value standard_rotary(const Call& op) {
  const bool is_packed = op[0].rank() == 3;
  const Value x = is_packed ? split_heads(op, op[0], op.integer("num_heads")) : op.of_rank(0, 4);
  const int64_t width = op.integer("rotary_embedding_dim", 0);
  const auto table = [&](size_t input) {
    const Value rows = op.has_input(3) ? gather(op.of_rank(input, 2), op.of_rank(3, 2)) : op.of_rank(input, 3);
    const int64_t pairs = (width == 0 ? x.shape()[3] : width) / 2;
    op.check(rows.shape()[2] >= pairs, "the table {} is too narrow for {} pairs", op[input].shape(), pairs);
    return slice(rows, 2, {0, pairs});
  };
  const Value y = rotate_heads(op, x, table(1), table(2), op.flag("interleaved"));
  return is_packed ? merge_heads(y) : y;
}

constexpr Importer kImporters[] = {
    {"Attention", standard_attention, "q k v mask past_key past_value lengths",
     "is_causal kv_num_heads q_num_heads qk_matmul_output_mode scale softcap softmax_precision"},
    {"RotaryEmbedding", standard_rotary, "x cos sin positions", "interleaved num_heads rotary_embedding_dim"}};

}  // namespace

Value split_heads(const Call& op, const Value& x, int64_t heads) {
  const Shape& shape = x.shape();
  op.check(shape.rank() == 3 && heads > 0 && shape[2] % heads == 0, "{} does not split into {} heads", shape, heads);
  return transpose(reshape(x, {shape[0], shape[1], heads, shape[2] / heads}), {0, 2, 1, 3});
}

Value merge_heads(const Value& x) { return flatten(transpose(x, {0, 2, 1, 3}), 2); }

AttentionSteps attend_in_steps(const Value& q, const Value& k, const Value& v, const AttentionOptions& options,
                               double softcap) {
  const int64_t heads = q.shape()[1], queries = q.shape()[2], keys = k.shape()[2];
  Value visible = options.mask;
  if (options.causal) {
    const Value ahead = q.graph().iota({queries, keys}, 1) - q.graph().iota({queries, keys}, 0);
    visible = both(visible, ahead <= options.query_offset.value_or(keys - queries));
  }
  const auto hide = [&](const Value& scores) { return visible ? where(visible, scores, -INFINITY) : scores; };

  AttentionSteps steps;
  const double scale = options.scale.value_or(1 / std::sqrt(q.shape()[3]));
  steps.scaled = matmul(widen(q) * scale, transpose(widen(repeat_heads(k, heads))));
  steps.biased = hide(options.bias ? steps.scaled + widen(options.bias) : steps.scaled);
  visible = not_equal(steps.biased, -INFINITY);
  steps.capped = softcap > 0 ? hide(tanh(steps.biased / softcap) * softcap) : steps.biased;
  // A row with no visible key gives zeros, as in the fused op.
  const Value has_key = sum(cast(visible, DType::I32), {3}, {.keep_dims = true}) > 0;
  steps.probabilities = where(has_key, softmax(where(has_key, steps.capped, 0)), 0);
  steps.y = matmul(cast(steps.probabilities, v.dtype()), repeat_heads(v, heads));
  return steps;
}

Value rotate_heads(const Call& op, const Value& x, const Value& cos, const Value& sin, bool interleaved) {
  const int64_t width = 2 * cos.shape()[2];
  op.check(width <= x.shape()[3], "{} pairs do not fit in the heads of {}", width / 2, x.shape());
  const auto per_head = [&](const Value& table) { return unsqueeze(cast(table, x.dtype()), {1}); };
  Value rotated = rotary_embedding(slice(x, 3, {0, width}), per_head(cos), per_head(sin), {interleaved});
  return width == x.shape()[3] ? rotated : concat({rotated, slice(x, 3, {width})}, 3);
}

Importers attention_importers() { return kImporters; }

}  // namespace cotan::onnx
