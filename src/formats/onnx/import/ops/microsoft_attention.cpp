// Importers for ONNX Runtime's attention ops and rotary embedding, in the domain com.microsoft.
#include "formats/onnx/import/ops/attention.h"
#include "formats/onnx/import/ops/quantization.h"
#include "ir/graph_state.h"
#include "ops/open_sizes.h"
#include "transforms/decoder/annotations.h"
#include "transforms/passes.h"

namespace cotan::onnx {
namespace {

/// Which keys a padding mask leaves, as [B, 1, queries or 1, keys]. A vector gives each sample's end, and then
/// perhaps each one's start.
Value visible_keys(const Call& op, const Value& mask, int64_t batch, int64_t keys) {
  if (mask.rank() == 2 || mask.rank() == 3) return unsqueeze(mask, mask.rank() == 2 ? Ints{1, 2} : Ints{1}) > 0;
  if (mask.shape() != Shape{batch} && mask.shape() != Shape{2 * batch})
    op.refuse(fmt::format("a mask of {} is not supported", mask.shape()));
  const Value positions = op.graph.iota({1, 1, 1, keys}, 3, mask.dtype());
  Value visible = positions < along_axis(slice(mask, 0, {0, batch}), 0, 4);
  return mask.shape()[0] == batch ? visible : visible & (positions >= along_axis(slice(mask, 0, {batch}), 0, 4));
}

AttentionOptions base_options(const Call& op, const Value& bias) {
  AttentionOptions options{.bias = bias};
  if (op.real("scale", 0) != 0) options.scale = op.real("scale");
  return options;
}

/// These ops add a finite number to the scores of padding, instead of hiding it.
Value padded_attention(const Call& op, const Values& parts, int64_t past, const Value& mask, const Value& bias) {
  const Value &q = parts[0], &k = parts[1], &v = parts[2];
  AttentionOptions options = base_options(op, bias);
  options.causal = op.flag("unidirectional") && q.shape()[2] > 1;
  if (options.causal && past + q.shape()[2] != k.shape()[2])
    op.refuse("unidirectional attention is not defined where the new keys are not as many as the queries");
  if (mask) {
    const Value penalty =
        where(visible_keys(op, mask, q.shape()[0], k.shape()[2]), 0, op.real("mask_filter_value", -10000));
    options.bias = add_optional(options.bias ? cast(options.bias, DType::F32) : Value(), penalty);
  }
  return merge_heads(attention(q, k, v, AttentionLayout::BHSD, options));
}

/// From Q, K and V side by side. The input `past` has the earlier keys and values.
Values packed_attention(const Call& op, const Value& projected, size_t past, const Value& mask, const Value& bias) {
  const Ints widths = op.has("qkv_hidden_sizes") ? op.ints("qkv_hidden_sizes") : Ints(3, projected.shape()[2] / 3);
  op.check(widths.size() == 3, "qkv_hidden_sizes is {}", widths);
  Values parts = split(projected, widths, 2);
  for (Value& part : parts) part = split_heads(op, part, op.integer("num_heads"));
  for (int64_t i = 0; i < 2 && op.has_input(past); ++i) {
    parts[1 + i] = concat({squeeze(slice(op.of_rank(past, 5), 0, {i, i + 1}), {0}), parts[1 + i]}, 2);
  }
  const Value y = padded_attention(op, parts, op.has_input(past) ? op[past].shape()[3] : 0, mask, bias);
  return {y, op.wants_output(1) ? stack({parts[1], parts[2]}) : Value()};
}

/// The projections and the attention in one.
Values projected_attention(const Call& op) {
  const Value projected = add_optional(matmul(op.of_rank(0, 3), op.of_rank(1, 2)), op.optional(2));
  return packed_attention(op, projected, 4, op.optional(3), op.optional(5));
}

/// Only the projections are of integers.
Values quantized_attention(const Call& op) {
  op.check(op[0].rank() == 3 && op[1].rank() == 2, "its input is {}, and its weights are {}", op[0].shape(),
           op[1].shape());
  const Value scale = reshape(op[3], {}) * per_axis(op[4], -1, 1);
  const Value projected = scaled_product(op, codes_of(op, 0, 6, -2), codes_of(op, 1, 7, -1), scale) + op[2];
  return packed_attention(op, projected, 8, op.optional(5), {});
}

Values multi_head_attention(const Call& op) {
  // Q, K and V come apart or packed as [B, S, H, 2 or 3, D]. A cross-attention cache comes split into heads.
  Values parts;
  while (parts.size() < 3) {
    const Value& given = op[parts.size()];
    if (given.rank() != 5) parts.push_back(given);
    op.check(given.rank() != 5 || given.shape()[3] == 3 - parts.size(), "{} does not pack the inputs", given.shape());
    for (int64_t i = 0; given.rank() == 5 && i < given.shape()[3]; ++i)
      parts.push_back(flatten(slice(given, 3, {i, i + 1}), 2));
  }
  int64_t first_bias = 0;
  for (size_t i = 0; i < 3; ++i) {
    Value& part = parts[i];
    if (part.rank() == 4) continue;
    const int64_t width = part.shape()[-1];
    if (op.has_input(3)) part = part + slice(op[3], 0, {first_bias, first_bias + width});
    first_bias += width;
    part = split_heads(op, part, op.integer("num_heads"));
    if (i > 0 && op.has_input(5 + i) && op.of_rank(5 + i, 4).shape()[2] > 0) part = concat({op[5 + i], part}, 2);
  }
  return {padded_attention(op, parts, op.has_input(6) ? op[6].shape()[2] : 0, op.optional(4), op.optional(5)), parts[1],
          parts[2]};
}

namespace grouped {

enum Input : size_t {
  kQuery,
  kKey,
  kValue,
  kPastKey,
  kPastValue,
  kLastPositions,
  kTotal,
  kCos,
  kSin,
  kPositions,
  kBias,
  kSinks,
  kKeyScale,
  kValueScale,
  kQueryNorm,
  kKeyNorm
};

/// Where the tokens of one step of grouped-query attention lie in the cache.
struct Step {
  bool is_prompt;   ///< Nothing is cached yet, and samples are padded on the right.
  Value ends;       ///< [B, 1]: how many keys each sample has after the step.
  Value positions;  ///< [B, S].
  int64_t capacity;
  bool is_dense = false;  ///< Constants show that every sample fills the cache, so the step only appends.
};

bool fills_cache(const Call& op, const Step& step, int64_t total) {
  const int64_t length = op[kQuery].shape()[1], past = op.has_input(kPastKey) ? op[kPastKey].shape()[2] : 0;
  const bool brings_keys = length > 0 && (!op.has_input(kKey) || op.of_rank(kKey, 3).shape()[1] == length);
  const Tensor ends = brings_keys && past + length == total && !sizes_are_open() ? constant_value(step.ends) : Tensor();
  return ends && std::ranges::count(ends.data<int64_t>(), total) == ends.element_count();
}

Step read_step(const Call& op) {
  const int64_t length = op.of_rank(kQuery, 3).shape()[1], total = op.known_int(kTotal);
  Step step{.is_prompt = total == length, .ends = reshape(cast(op[kLastPositions], DType::I64), {-1, 1}) + 1};
  step.positions = (step.is_prompt ? full_like(step.ends, 0) : step.ends - length) + op.graph.iota({1, length}, 1);
  step.capacity = std::max(total, op.has_input(kPastKey) ? op.of_rank(kPastKey, 4).shape()[2] : 0);
  step.is_dense = fills_cache(op, step, total);
  return step;
}

Value normed(const Call& op, const Value& x, size_t gain, const char* epsilon) {
  if (!op.has_input(gain)) return x;
  return rms_norm(x, op.of_rank(gain, 1), {.eps = op.real(epsilon, op.real("qk_norm_epsilon", 1e-6))});
}

Value rotate(const Call& op, const Step& step, const Value& x) {
  if (!op.flag("do_rotary") || x.shape()[2] == 0) return x;
  Value rows = op.has_input(kPositions) ? op.of_rank(kPositions, 2) : step.positions;
  // Of a prompt's stated positions only the very first counts.
  if (op.has_input(kPositions) && step.is_prompt) rows = slice(flatten(rows), 0, {0, 1}) + step.positions;
  return rotate_heads(op, x, gather(op.of_rank(kCos, 2), rows), gather(op.of_rank(kSin, 2), rows),
                      op.flag("rotary_interleaved"));
}

/// Puts each sample's new keys or values after its own past ones. What lies beyond may be anything, and is cleared.
Value append(const Call& op, const Step& step, size_t past, const Value& added) {
  if (step.is_dense) return step.is_prompt ? added : concat({op[past], added}, 2);
  const bool reads_past = op.has_input(past) && (!step.is_prompt || added.shape()[2] == 0);
  Value cache = reads_past ? op[past] : slice(added, 2, {0, 0});
  cache = where(op.graph.iota({cache.shape()[2], 1}) < unsqueeze(step.ends, {2, 3}), cache, 0);
  cache = pad(cache, Ints(4), {0, 0, step.capacity - cache.shape()[2], 0});
  return added.shape()[2] == 0 ? cache : scatter_along(cache, unsqueeze(step.positions, {1, 3}), added, 2);
}

AttentionOptions read_options(const Call& op, const Step& step, bool is_fused) {
  AttentionOptions options = base_options(op, op.optional(kBias));
  // The bias covers the keys in use, and the cache may be longer.
  if (options.bias) options.bias = pad(op.of_rank(kBias, 4), Ints(4), {0, 0, 0, step.capacity - op[kBias].shape()[3]});
  const bool is_causal = op.flag("causal", true);
  const int64_t window = op.integer("local_window_size", -1);
  op.check(is_causal || window < 0, "a local window needs causal attention");
  if (step.is_dense && is_fused && window != 0) {  // no mask is needed
    options.causal = is_causal;
    if (window > 0) options.window = window;
    return options;
  }
  // A prompt's padding sees what its last token sees.
  const Value queries = unsqueeze(minimum(step.positions, step.ends - 1), {1, 3});
  const Value keys = op.graph.iota({1, 1, 1, step.capacity}, 3);
  options.mask = is_causal ? keys <= queries : keys < unsqueeze(step.ends, {2, 3});
  if (window >= 0) options.mask = options.mask & (queries - keys < window);
  return options;
}

Values attend_to_whole_cache(const Call& op) {
  if (op.has_input(kKeyScale) || op.has_input(kValueScale)) op.refuse("a quantized cache is not supported");
  const int64_t heads = op.integer("num_heads"), shared = op.integer("kv_num_heads");
  op.check(heads > 0 && shared > 0 && std::max(heads, shared) <= INT32_MAX, "it has {} and {} heads", heads, shared);
  const Values parts = op.has_input(kKey)
                           ? Values{split_heads(op, op[kQuery], heads), split_heads(op, op[kKey], shared),
                                    split_heads(op, op[kValue], shared)}
                           : split(split_heads(op, op[kQuery], heads + 2 * shared), {heads, shared, shared}, 1);
  const Step step = read_step(op);
  const Value q = rotate(op, step, normed(op, parts[0], kQueryNorm, "q_norm_epsilon"));
  const Value k = append(op, step, kPastKey, rotate(op, step, normed(op, parts[1], kKeyNorm, "k_norm_epsilon")));
  const Value v = append(op, step, kPastValue, parts[2]);

  ScoreOptions scoring{op.real("softcap", 0), op.has_input(kSinks) ? op.of_rank(kSinks, 1) : Value()};
  if (!scoring.sinks && op.integer("smooth_softmax", -1) == 1) scoring.sinks = op.graph.full({heads}, 0);
  const bool is_fused = scoring.softcap <= 0 && !scoring.sinks;
  const AttentionOptions options = read_options(op, step, is_fused);
  const Value y = is_fused ? attention(q, k, v, AttentionLayout::BHSD, options)
                           : cast(attend_in_steps(widen(q), widen(k), widen(v), options, scoring).y, v.dtype());
  return {merge_heads(y), k, v};
}

/// With `sliding_window_cache`, a past is a buffer that holds the latest positions from its start, and that drops all
/// but a window's worth whenever it is full. One that is too short for that is taken for a past that grows.
Values attend(const Call& op) {
  const int64_t window = op.integer("local_window_size", -1);
  const int64_t capacity = op.has_input(kPastKey) ? op.of_rank(kPastKey, 4).shape()[2] : 0;
  if (!op.flag("sliding_window_cache") || find_annotation<decoder::KeepsWholePasts>(op.graph))
    return attend_to_whole_cache(op);
  const int64_t total = op.known_int(kTotal), length = op.of_rank(kQuery, 3).shape()[1];
  op.check(window > 0 && (capacity >= window || capacity + length == total),
           "a buffer of {} places cannot hold its window of {}", capacity, window);
  if (capacity < window) return attend_to_whole_cache(op);

  const int64_t dropped_at_once = capacity - window + 1;
  const auto first_held = [&](const Value& ends) {
    return (maximum(ends - capacity, 0) + (dropped_at_once - 1)) / dropped_at_once * dropped_at_once;
  };
  const auto shifted = [&](const Value& from, const Value& shift, int64_t count) {
    const Value places = op.graph.iota({1, 1, count, 1}, 2) + shift;
    return gather_along(from, minimum(maximum(places, 0), from.shape()[2] - 1), 2);
  };
  const Value ends = reshape(cast(op[kLastPositions], DType::I64), {-1, 1, 1, 1}) + 1;
  Items inputs = op.items();
  for (const size_t past : {kPastKey, kPastValue})
    inputs[past] = shifted(op[past], -first_held(ends - length), std::max<int64_t>(total - length, 0));
  const Values whole = attend_to_whole_cache(op.with_inputs(inputs));
  return {whole[0], shifted(whole[1], first_held(ends), capacity), shifted(whole[2], first_held(ends), capacity)};
}

}  // namespace grouped

Value rotary(const Call& op) {
  const bool is_packed = op[0].rank() == 3;
  const int64_t table_heads = op[0].shape()[-1] / std::max<int64_t>(2 * op.of_rank(2, 2).shape()[1], 1);
  const int64_t heads = op.integer("num_heads", 0) > 0 ? op.integer("num_heads") : table_heads;
  const Value x = is_packed ? split_heads(op, op[0], heads) : op.of_rank(0, 4);
  // One number is the position of the first token.
  const Value rows = op[1].rank() < 2 ? op[1] + op.graph.iota({1, x.shape()[2]}, 1, op[1].dtype()) : op[1];
  if (const int64_t width = op.integer("rotary_embedding_dim", 0); width > 0 && width != 2 * op[2].shape()[1])
    op.refuse("ONNX Runtime misreads tables that are wider than rotary_embedding_dim / 2; cut them to that width");
  const Value y = rotate_heads(op, x, gather(op[2], rows), gather(op.of_rank(3, 2), rows), op.flag("interleaved"));
  return is_packed ? merge_heads(y) : y;
}

constexpr Importer kImporters[] = {
    {"Attention", projected_attention, "x w bias mask past attention_bias",
     "do_rotary=0 mask_filter_value num_heads past_present_share_buffer=0 qkv_hidden_sizes rotary_embedding_dim scale "
     "unidirectional",
     kMicrosoftDomain},
    // The bit width only concerns a quantized cache.
    {"GroupQueryAttention", grouped::attend,
     "q k v past_key past_value last_positions total cos sin positions attention_bias sinks k_scale v_scale q_norm "
     "k_norm",
     "causal do_rotary k_norm_epsilon k_quant_type=NONE kv_cache_bit_width kv_num_heads local_window_size "
     "num_heads q_norm_epsilon qk_norm_epsilon qk_output=0 rotary_interleaved scale sliding_window_cache "
     "smooth_softmax softcap v_quant_type=NONE",
     kMicrosoftDomain},
    {"MultiHeadAttention", multi_head_attention, "q k v bias mask attention_bias past_key past_value",
     "mask_filter_value num_heads scale unidirectional", kMicrosoftDomain},
    {"QAttention", quantized_attention, "x w bias x_scale w_scale mask x_zero w_zero past",
     "do_rotary=0 mask_filter_value num_heads past_present_share_buffer=0 scale unidirectional", kMicrosoftDomain},
    {"RotaryEmbedding", rotary, "x positions cos sin",
     "interleaved is_packed_batching=0 num_heads rotary_embedding_dim scale=1", kMicrosoftDomain},
};

}  // namespace

Importers microsoft_attention_importers() { return kImporters; }

}  // namespace cotan::onnx
