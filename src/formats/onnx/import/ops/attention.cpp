// Importers for the standard's Attention, FlexAttention and RotaryEmbedding.
#include "formats/onnx/import/ops/attention.h"

#include <cmath>

namespace cotan::onnx {
namespace {

enum Input : size_t { kQuery, kKey, kValue, kMask, kPastKey, kPastValue, kLengths };

Value both(const Value& mask, const Value& other) { return mask ? mask & other : other; }

/// Gives each query head its own copy of its key or value head.
Value repeat_heads(const Value& x, int64_t heads) {
  const Shape& shape = x.shape();
  const Shape grouped = {shape[0], shape[1], heads / std::max<int64_t>(shape[1], 1), shape[2], shape[3]};
  return reshape_to(broadcast_to(unsqueeze(x, {2}), grouped), shape.with(1, heads));
}

/// A mask may stop short of the last keys, which it then hides. Before opset 24, a mask of one key broadcasts.
void add_mask(const Call& op, int64_t keys, AttentionOptions& options) {
  const Value mask = with_rank(op[kMask], 4);
  const bool broadcasts = op.opset < 24 && mask.shape()[3] == 1;
  const Ints before(4), after = {0, 0, 0, broadcasts ? 0 : std::max<int64_t>(keys - mask.shape()[3], 0)};
  if (mask.dtype() == DType::Bool) {
    options.mask = pad(mask, before, after);
  } else {
    options.bias = pad(is_float(mask.dtype()) ? mask : cast(mask, DType::F32), before, after, {.value = -INFINITY});
  }
}

/// How many keys before and after its own position a query sees. Nothing is no limit.
struct Band {
  std::optional<int64_t> left, right;
};

Band read_band(const Call& op) {
  const auto limit = [&](const char* attribute) -> std::optional<int64_t> {
    const int64_t size = op.integer(attribute, -1);
    op.check(size >= -1, "{} is {}", attribute, size);
    if (size == -1) return std::nullopt;
    return std::min<int64_t>(size, INT32_MAX);
  };
  return {limit("left_window_size"), op.flag("is_causal") ? 0 : limit("right_window_size")};
}

/// The queries follow the past keys, or end with their sample's last key that is not padding, or else start at the
/// first.
void hide_keys(const Call& op, int64_t queries, int64_t keys, bool is_fused, AttentionOptions& options) {
  const Band band = read_band(op);
  const Value positions = op.graph.iota({1, 1, 1, keys}, 3);
  const Value lengths = op.has_input(kLengths) ? along_axis(op.of_rank(kLengths, 1), 0, 4) : Value();
  if (lengths) options.mask = both(options.mask, positions < lengths);
  if (!band.left && !band.right) return;

  const int64_t past = op.has_input(kPastKey) ? op[kPastKey].shape()[2] : 0;
  const bool follows_lengths = lengths && !op.has_input(kPastKey);
  if (is_fused && !follows_lengths && (band.right == 0 || band.right == band.left)) {  // these need no mask in memory
    options.query_offset = past;
    options.causal = band.right == 0;
    if (band.left) options.window = *band.left + 1;
    return;
  }
  const Value own = op.graph.iota({1, 1, queries, 1}, 2);
  const Value ahead = positions - (follows_lengths ? own + (lengths - queries) : own + past);
  if (band.left) options.mask = both(options.mask, ahead >= -*band.left);
  if (band.right) options.mask = both(options.mask, ahead <= *band.right);
}

Values standard_attention(const Call& op) {
  const bool is_packed = op[kQuery].rank() == 3;
  const auto heads = [&](size_t input, const char* count) {
    return is_packed ? split_heads(op, op[input], op.integer(count)) : op.of_rank(input, 4);
  };
  const auto after_past = [&](size_t past, const Value& x) {
    return op.has_input(past) ? concat({op[past], x}, 2) : x;
  };
  const Value q = heads(kQuery, "q_num_heads");
  const Value k = after_past(kPastKey, heads(kKey, "kv_num_heads"));
  const Value v = after_past(kPastValue, heads(kValue, "kv_num_heads"));

  const double softcap = op.real("softcap", 0);
  const bool is_fused = softcap <= 0 && !op.wants_output(3);
  AttentionOptions options;
  if (op.has("scale")) options.scale = op.real("scale");
  if (op.has_input(kMask)) add_mask(op, k.shape()[2], options);
  hide_keys(op, q.shape()[2], k.shape()[2], is_fused, options);

  const auto packed = [&](const Value& y) { return is_packed ? merge_heads(y) : y; };
  if (is_fused) return {packed(attention(q, k, cast(v, q.dtype()), AttentionLayout::BHSD, options)), k, v};
  const AttentionSteps steps = attend_in_steps(q, k, cast(v, q.dtype()), options, {softcap});
  const Value scores[] = {steps.scaled, steps.capped, steps.biased, steps.probabilities};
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

/// A subgraph of FlexAttention, if it has that one, applied to the scores or the probabilities.
Value modified(const Call& op, const char* modifier, const Value& x) {
  if (!op.has(modifier)) return x;
  const Items results = op.run(op.subgraph(modifier), {x});
  op.check(results.size() == 1 && results[0].tensor && results[0].tensor.type() == x.type(), "its {} must give one {}",
           modifier, x.type());
  return results[0].tensor;
}

Value flex_attention(const Call& op) {
  const Value &q = op.of_rank(kQuery, 4), &k = op.of_rank(kKey, 4), &v = op.of_rank(kValue, 4);
  const double scale = op.real("scale", 1 / std::sqrt(q.shape()[3]));
  if (!op.has("score_mod") && !op.has("prob_mod")) return attention(q, k, v, AttentionLayout::BHSD, {.scale = scale});
  const DType dtype = op.dtype("softmax_precision", accumulator_type(q.dtype()));
  const Value scores = cast(attend_in_steps(q, k, v, {.scale = scale}, {}).scaled, dtype);
  const Value probabilities = modified(op, "prob_mod", softmax(modified(op, "score_mod", scores)));
  return cast(matmul(probabilities, cast(repeat_heads(v, q.shape()[1]), dtype)), q.dtype());
}

constexpr Importer kImporters[] = {
    {"Attention", standard_attention, "q k v mask past_key past_value lengths",
     "is_causal kv_num_heads left_window_size q_num_heads qk_matmul_output_mode right_window_size scale softcap "
     "softmax_precision"},
    {"FlexAttention", flex_attention, "q k v", "prob_mod scale score_mod softmax_precision", "ai.onnx.preview"},
    {"RotaryEmbedding", standard_rotary, "x cos sin positions", "interleaved num_heads rotary_embedding_dim"}};

}  // namespace

Value split_heads(const Call& op, const Value& x, int64_t heads) {
  const Shape& shape = x.shape();
  op.check(shape.rank() == 3 && heads > 0 && shape[2] % heads == 0, "{} does not split into {} heads", shape, heads);
  return transpose(reshape(x, {shape[0], shape[1], heads, shape[2] / heads}), {0, 2, 1, 3});
}

Value merge_heads(const Value& x) { return flatten(transpose(x, {0, 2, 1, 3}), 2); }

AttentionSteps attend_in_steps(const Value& q, const Value& k, const Value& v, const AttentionOptions& options,
                               const ScoreOptions& scoring) {
  const int64_t heads = q.shape()[1], keys = k.shape()[2];
  const double scale = options.scale.value_or(1 / std::sqrt(q.shape()[3]));
  AttentionSteps steps;
  steps.scaled = matmul(widen(q) * scale, transpose(widen(repeat_heads(k, heads))));
  steps.capped = scoring.softcap > 0 ? tanh(steps.scaled / scoring.softcap) * scoring.softcap : steps.scaled;
  const DType dtype = steps.scaled.dtype();
  steps.biased = options.bias ? steps.capped + cast(options.bias, dtype) : steps.capped;
  if (options.mask) steps.biased = where(options.mask, steps.biased, -INFINITY);

  Value scores = steps.biased;
  if (scoring.sinks) {
    const Value sinks = along_axis(cast(scoring.sinks, dtype), 1, 4);
    scores = concat({scores, broadcast_to(sinks, scores.shape().with(3, 1))}, 3);
  }
  // A row with no visible key gives zeros, as in the fused op.
  const Value has_key = not_equal(reduce_max(scores, {3}, {.keep_dims = true}), -INFINITY);
  steps.probabilities = slice(where(has_key, softmax(where(has_key, scores, 0)), 0), 3, {0, keys});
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
