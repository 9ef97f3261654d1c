// Importers for the fused ops that ONNX Runtime's optimizer writes into transformer files, in the domain com.microsoft.
#include "formats/onnx/import/ops/attention.h"

namespace cotan::onnx {
namespace {

NormOptions norm_options(const Call& op) { return {.eps = op.real("epsilon", 1e-12)}; }

Values skip_layer_norm(const Call& op) {
  const bool is_simplified = op.node.op_type == "SkipSimplifiedLayerNormalization";
  const Value total = add_optional(op[0], op.optional(is_simplified ? 3 : 4)) + op[1];
  if (op.wants_output(1) || op.wants_output(2)) op.refuse("the outputs for training are not supported");
  return {is_simplified ? rms_norm(total, op[2], norm_options(op))
                        : layer_norm(total, op[2], op.optional(3), norm_options(op)),
          {},
          {},
          total};
}

Values embed_layer_norm(const Call& op) {
  const Value& tokens = op.of_rank(0, 2);
  Value total = gather(op[2], tokens) + gather(op[3], op.has_input(8) ? op[8] : op.graph.iota({tokens.shape()[1]}));
  if (op.has_input(1)) total = total + gather(op[4], op[1]);
  const Value lengths =
      op.has_input(7) ? sum(cast(equal(op[7], 1), DType::I32), {1}) : op.graph.full({tokens.shape()[0]}, 0, DType::I32);
  return {layer_norm(total, op[5], op[6], norm_options(op)), lengths, total};
}

Value fused_matmul(const Call& op) {
  const auto operand = [&](size_t input, const char* flag) {
    return op.flag(flag) && op[input].rank() > 1 ? transpose(op[input]) : op[input];
  };
  return matmul(operand(0, "transA"), operand(1, "transB")) * op.real("alpha", 1);
}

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

AttentionOptions base_options(const Call& op, size_t bias) {
  AttentionOptions options{.bias = op.optional(bias)};
  if (op.real("scale", 0) != 0) options.scale = op.real("scale");
  return options;
}

/// These ops add a finite number to the scores of padding, instead of hiding it.
Value padded_attention(const Call& op, const Value& q, const Value& k, const Value& v, int64_t past, size_t mask) {
  AttentionOptions options = base_options(op, 5);
  options.causal = op.flag("unidirectional") && q.shape()[2] > 1;
  options.query_offset = past;
  if (op.has_input(mask)) {
    const Value penalty =
        where(visible_keys(op, op[mask], q.shape()[0], k.shape()[2]), 0, op.real("mask_filter_value", -10000));
    options.bias = add_optional(options.bias ? cast(options.bias, DType::F32) : Value(), penalty);
  }
  return merge_heads(attention(q, k, v, AttentionLayout::BHSD, options));
}

/// The projections and the attention in one.
Values projected_attention(const Call& op) {
  const Value projected = add_optional(matmul(op.of_rank(0, 3), op.of_rank(1, 2)), op.optional(2));
  const Ints widths = op.has("qkv_hidden_sizes") ? op.ints("qkv_hidden_sizes") : Ints(3, projected.shape()[2] / 3);
  op.check(widths.size() == 3, "qkv_hidden_sizes is {}", widths);
  Values parts = split(projected, widths, 2);
  for (Value& part : parts) part = split_heads(op, part, op.integer("num_heads"));
  for (int64_t i = 0; i < 2 && op.has_input(4); ++i) {
    parts[1 + i] = concat({squeeze(slice(op.of_rank(4, 5), 0, {i, i + 1}), {0}), parts[1 + i]}, 2);
  }
  const Value y = padded_attention(op, parts[0], parts[1], parts[2], op.has_input(4) ? op[4].shape()[3] : 0, 3);
  return {y, op.wants_output(1) ? stack({parts[1], parts[2]}) : Value()};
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
    if (i > 0 && op.has_input(5 + i)) part = concat({op[5 + i], part}, 2);
  }
  return {padded_attention(op, parts[0], parts[1], parts[2], op.has_input(6) ? op[6].shape()[2] : 0, 4), parts[1],
          parts[2]};
}

/// Each sample's new keys go after its own past ones, in a cache that may be longer than both.
Values grouped_query_attention(const Call& op) {
  const int64_t heads = op.integer("num_heads"), shared = op.integer("kv_num_heads"),
                length = op.of_rank(0, 3).shape()[1];
  op.check(heads > 0 && shared > 0 && std::max(heads, shared) <= INT32_MAX, "it has {} and {} heads", heads, shared);
  Values parts = op.has_input(1) ? Values{split_heads(op, op[0], heads), split_heads(op, op[1], shared),
                                          split_heads(op, op[2], shared)}
                                 : split(split_heads(op, op[0], heads + 2 * shared), {heads, shared, shared}, 1);
  const int64_t total = op.known_int(6);
  const Value ends = reshape(cast(op[5], DType::I64), {-1, 1}) + 1;
  const Value positions = (total == length ? full_like(ends, 0) : ends - length) + op.graph.iota({1, length}, 1);
  for (size_t i = 0; i < 2 && op.flag("do_rotary"); ++i) {
    const Value rows = op.has_input(9) ? op.of_rank(9, 2) : positions;
    parts[i] = rotate_heads(op, parts[i], gather(op.of_rank(7, 2), rows), gather(op.of_rank(8, 2), rows),
                            op.flag("rotary_interleaved"));
  }
  const int64_t keys = std::max(total, op.has_input(3) ? op.of_rank(3, 4).shape()[2] : 0);
  const Value places = unsqueeze(positions, {1, 3}), key_positions = op.graph.iota({1, 1, 1, keys}, 3);
  for (size_t i = 1; i < 3; ++i) {
    const Value past = op.has_input(2 + i) && total != length ? op[2 + i] : slice(parts[i], 2, {0, 0});
    parts[i] = scatter_along(pad(past, Ints(4), {0, 0, keys - past.shape()[2], 0}), places, parts[i], 2);
  }

  AttentionOptions options = base_options(op, 10);
  options.mask = key_positions <= places;
  if (const int64_t window = op.integer("local_window_size", -1); window >= 0)
    options.mask = options.mask & (places - key_positions < window);
  const double softcap = op.real("softcap", 0);
  if (softcap > 0 && options.bias) op.refuse("a softcap together with a bias is not supported");
  const Value y = softcap > 0 ? attend_in_steps(parts[0], parts[1], parts[2], options, softcap).y
                              : attention(parts[0], parts[1], parts[2], AttentionLayout::BHSD, options);
  return {merge_heads(y), parts[1], parts[2]};
}

Value rotary(const Call& op) {
  if (op.real("scale", 1) != 1) op.refuse("a scale is not supported");
  const bool is_packed = op[0].rank() == 3;
  const int64_t table_heads = op[0].shape()[-1] / std::max<int64_t>(2 * op.of_rank(2, 2).shape()[1], 1);
  const int64_t heads = op.integer("num_heads", 0) > 0 ? op.integer("num_heads") : table_heads;
  const Value x = is_packed ? split_heads(op, op[0], heads) : op.of_rank(0, 4);
  // One number is the position of the first token.
  const Value rows = op[1].rank() < 2 ? op[1] + op.graph.iota({1, x.shape()[2]}, 1, op[1].dtype()) : op[1];
  const int64_t width = op.integer("rotary_embedding_dim", 0);
  const auto table = [&](size_t input) {
    return slice(gather(op[input], rows), 2, {0, width > 0 ? width / 2 : INT32_MAX});
  };
  const Value y = rotate_heads(op, x, table(2), table(3), op.flag("interleaved"));
  return is_packed ? merge_heads(y) : y;
}

constexpr Importer kImporters[] = {
    {"Attention", projected_attention, "x w bias mask past attention_bias",
     "do_rotary=0 mask_filter_value num_heads past_present_share_buffer=0 qkv_hidden_sizes rotary_embedding_dim scale "
     "unidirectional",
     kMicrosoftDomain},
    {"BiasGelu", [](const Call& op) { return gelu(op[0] + op[1]); }, "x bias", "", kMicrosoftDomain},
    {"EmbedLayerNormalization", embed_layer_norm,
     "tokens segments token_table position_table segment_table scale bias mask positions", "epsilon mask_index_type",
     kMicrosoftDomain},
    {"FastGelu", [](const Call& op) { return gelu_tanh(add_optional(op[0], op.optional(1))); }, "x bias", "",
     kMicrosoftDomain},
    {"FusedMatMul", fused_matmul, "a b", "alpha transA transB transBatchA=0 transBatchB=0", kMicrosoftDomain},
    {"Gelu", [](const Call& op) { return gelu(op[0]); }, "x", "", kMicrosoftDomain},
    {"GroupQueryAttention", grouped_query_attention,
     "q k v past_key past_value last_positions total cos sin positions attention_bias",
     "causal=1 do_rotary k_norm_epsilon k_quant_type=NONE kv_cache_bit_width=0 kv_num_heads local_window_size "
     "num_heads q_norm_epsilon qk_norm_epsilon qk_output=0 rotary_interleaved scale sliding_window_cache=0 "
     "smooth_softmax=0 softcap v_quant_type=NONE",
     kMicrosoftDomain},
    {"MultiHeadAttention", multi_head_attention, "q k v bias mask attention_bias past_key past_value",
     "mask_filter_value num_heads scale unidirectional", kMicrosoftDomain},
    {"QuickGelu", [](const Call& op) { return op[0] * sigmoid(op[0] * op.real("alpha", 1.702)); }, "x", "alpha",
     kMicrosoftDomain},
    {"RotaryEmbedding", rotary, "x positions cos sin",
     "interleaved is_packed_batching=0 num_heads rotary_embedding_dim scale", kMicrosoftDomain},
    {"SkipLayerNormalization", skip_layer_norm, "x skip scale shift bias", "epsilon", kMicrosoftDomain},
    {"SkipSimplifiedLayerNormalization", skip_layer_norm, "x skip scale bias", "epsilon", kMicrosoftDomain},
};

}  // namespace

Importers microsoft_importers() { return kImporters; }

}  // namespace cotan::onnx
