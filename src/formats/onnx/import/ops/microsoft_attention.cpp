// Importers for ONNX Runtime's multi-head attention and rotary embedding, in the domain com.microsoft.
#include "formats/onnx/import/ops/attention.h"
#include "formats/onnx/import/ops/quantization.h"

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

/// These ops add a finite number to the scores of padding, instead of hiding it.
Value padded_attention(const Call& op, const Values& parts, int64_t past, const Value& mask, const Value& bias) {
  const Value &q = parts[0], &k = parts[1], &v = parts[2];
  AttentionOptions options{.scale = stated_scale(op), .bias = bias};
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

/// `look_up` gives a table's rows for the tokens of [B, H, S, D].
Value rotate_by_tables(const Call& op, const std::function<Value(const Value& table, int64_t length)>& look_up) {
  const bool is_packed = op[0].rank() == 3;
  const int64_t table_heads = op[0].shape()[-1] / std::max<int64_t>(2 * op.of_rank(2, 2).shape()[1], 1);
  const int64_t heads = op.integer("num_heads", 0) > 0 ? op.integer("num_heads") : table_heads;
  const Value x = is_packed ? split_heads(op, op[0], heads) : op.of_rank(0, 4);
  if (const int64_t width = op.integer("rotary_embedding_dim", 0); width > 0 && width != 2 * op[2].shape()[1])
    op.refuse("ONNX Runtime misreads tables that are wider than rotary_embedding_dim / 2; cut them to that width");
  const Value cos = look_up(op[2], x.shape()[2]), sin = look_up(op.of_rank(3, 2), x.shape()[2]);
  const Value y = rotate_heads(op, x, cos, sin, op.flag("interleaved"));
  return is_packed ? merge_heads(y) : y;
}

Value rotary(const Call& op) {
  return rotate_by_tables(op, [&](const Value& table, int64_t length) {
    // One number is the position of the first token.
    return gather(table, op[1].rank() < 2 ? op[1] + op.graph.iota({1, length}, 1, op[1].dtype()) : op[1]);
  });
}

/// For each of a table's columns, which position of a token it goes by: 0 for time, 1 for height and 2 for width.
Ints streams_of_columns(const Call& op, int64_t columns) {
  const Ints counts = op.ints("mrope_section");
  const auto fits = [&](int64_t count) { return count >= 0 && count <= columns; };
  op.check(counts.size() == 3 && std::ranges::all_of(counts, fits) && counts[0] + counts[1] + counts[2] == columns,
           "its three sections must add up to the tables' {} columns", columns);
  const bool take_turns = op.flag("mrope_layout");
  Ints streams;
  for (int64_t column = 0; column < columns; ++column) {
    const int64_t by_turn = column / 3 < counts[column % 3] ? column % 3 : 0;
    streams.push_back(take_turns ? by_turn : (column >= counts[0]) + (column >= counts[0] + counts[1]));
  }
  return streams;
}

Value multimodal_rotary(const Call& op) {
  op.check(op.of_rank(1, 3).shape()[0] == 3, "its positions are {}, and not [3,B,S]", op[1].shape());
  return rotate_by_tables(op, [&](const Value& table, int64_t /*length*/) {
    const Value streams = op.constant(streams_of_columns(op, table.shape()[1]));
    return squeeze(gather_along(gather(table, op[1]), reshape(streams, {1, 1, 1, -1}), 0), {0});
  });
}

constexpr Importer kImporters[] = {
    {"Attention", projected_attention, "x w bias mask past attention_bias",
     "do_rotary=0 mask_filter_value num_heads past_present_share_buffer=0 qkv_hidden_sizes rotary_embedding_dim scale "
     "unidirectional",
     kMicrosoftDomain},
    {"MRotaryEmbedding", multimodal_rotary, "x positions cos sin",
     "interleaved is_packed_batching=0 mrope_layout mrope_section num_heads rotary_embedding_dim scale=1",
     kMicrosoftDomain},
    {"MultiHeadAttention", multi_head_attention, "q k v bias mask attention_bias past_key past_value",
     "mask_filter_value num_heads scale unidirectional", kMicrosoftDomain},
    {"QAttention", quantized_attention, "x w bias x_scale w_scale mask x_zero w_zero past",
     "do_rotary=0 mask_filter_value num_heads past_present_share_buffer=0 scale unidirectional", kMicrosoftDomain},
    {"RotaryEmbedding", rotary, "x positions cos sin",
     "interleaved is_packed_batching=0 num_heads rotary_embedding_dim scale=1", kMicrosoftDomain},
};

}  // namespace

std::optional<double> stated_scale(const Call& op) {
  return op.real("scale", 0) != 0 ? std::optional(op.real("scale")) : std::nullopt;
}

Importers microsoft_attention_importers() { return kImporters; }

}  // namespace cotan::onnx
