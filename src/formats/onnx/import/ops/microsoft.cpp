// Importers for the fused norms, activations and matmul that ONNX Runtime's optimizer writes, in the domain
// com.microsoft.
#include "formats/onnx/import/ops/linear.h"
#include "formats/onnx/import/ops/quantization.h"
#include "ops/family.h"

namespace cotan::onnx {
namespace {

NormOptions norm_options(const Call& op) { return {.eps = op.real("epsilon", 1e-12)}; }

// The sums before a norm may overflow 16 bits where its result does not, so they are made wider.

Value wide(const Call& op, size_t input) { return op.has_input(input) ? widen(op[input]) : Value(); }

Values skip_layer_norm(const Call& op) {
  const bool is_simplified = op.node.op_type == "SkipSimplifiedLayerNormalization";
  const Value total = add_optional(widen(op[0]) + widen(op[1]), wide(op, is_simplified ? 3 : 4));
  const NormOptions options = norm_options(op);
  const Value y =
      is_simplified ? rms_norm(total, widen(op[2]), options) : layer_norm(total, widen(op[2]), wide(op, 3), options);
  Values results = {cast(y, op[0].dtype()), {}, {}, cast(total, op[0].dtype())};
  if (!op.wants_output(1) && !op.wants_output(2)) return results;
  const auto row_mean = [](const Value& x) { return mean(cast(x, DType::F32), {-1}, {.keep_dims = true}); };
  results[1] = is_simplified ? full_like(row_mean(total), 0) : row_mean(total);
  const Value centred = cast(total, DType::F32) - results[1];
  results[2] = rsqrt(row_mean(centred * centred) + options.eps);
  return results;
}

/// `stored` has the three tables, the scale and the shift. `positions` may be null.
Values embed_and_norm(const Call& op, const Values& stored, const Value& positions) {
  const Value& tokens = op.of_rank(0, 2);
  const auto rows = [&](size_t table, const Value& indices) { return widen(gather(stored[table], indices)); };
  Value total = rows(0, tokens) + rows(1, positions ? positions : op.graph.iota({tokens.shape()[1]}));
  if (op.has_input(1)) total = total + rows(2, op[1]);
  const Value lengths =
      op.has_input(7) ? sum(cast(equal(op[7], 1), DType::I32), {1}) : op.graph.full({tokens.shape()[0]}, 0, DType::I32);
  const Value y = layer_norm(total, widen(stored[3]), widen(stored[4]), norm_options(op));
  return {cast(y, stored[0].dtype()), lengths, cast(total, stored[0].dtype())};
}

Values embed_layer_norm(const Call& op) {
  return embed_and_norm(op, {op[2], op[3], op.has_input(1) ? op[4] : Value(), op[5], op[6]}, op.optional(8));
}

Values quantized_embed_layer_norm(const Call& op) {
  const auto real = [&](size_t input) {
    return dequantize(op, codes_of(op, input, input + 11, 0), reshape(op[input + 6], {}));
  };
  return embed_and_norm(op, {real(2), real(3), op.has_input(1) ? real(4) : Value(), real(5), real(6)}, {});
}

Value fused_matmul(const Call& op) {
  const auto operand = [&](size_t input, const char* swaps, const char* has_batch_inside) {
    Value x = op[input];
    if (x.rank() < 2) return x;
    Ints order = all_axes(x.rank());
    if (op.flag(has_batch_inside)) std::rotate(order.begin(), order.begin() + 1, order.end() - 1);
    if (op.flag(swaps)) std::swap(order[x.rank() - 2], order.back());
    return std::ranges::is_sorted(order) ? x : transpose(x, order);
  };
  return scaled_matmul(operand(0, "transA", "transBatchA"), operand(1, "transB", "transBatchB"), op.real("alpha", 1));
}

/// Each run of as many elements as there are gains is normed by itself.
Value gated_rms_norm(const Call& op) {
  const int64_t width = op.of_rank(1, 1).shape()[0];
  op.check(op[0].rank() > 0 && width > 0 && op[0].shape()[-1] % width == 0, "{} has no whole groups of {}",
           op[0].shape(), width);
  const Value groups = split_axis(widen(op[0]), op[0].rank() - 1, op[0].shape()[-1] / width, width);
  const Value normed = merge_axes(rms_norm(groups, widen(op[1]), {.eps = op.real("epsilon", 1e-5)}), op[0].rank() - 1);
  const bool is_sigmoid = op.choice("activation", {"silu", "swish", "sigmoid"}) == 2;
  return cast(normed * (is_sigmoid ? sigmoid(widen(op[2])) : silu(widen(op[2]))), op[0].dtype());
}

/// The decay and the rate that `LinearAttention` takes.
Values linear_attention_gate(const Call& op) {
  const Value decay = cast(softplus(widen(op[0]) + op[1]) * op[2], op[0].dtype());
  return {decay, op.wants_output(1) ? sigmoid(op[3]) : Value()};
}

Value scaled_silu(const Call& op) {
  const Value x = widen(op[0]);
  return silu(cast(op.has_input(1) ? x * cast(op[1], x.dtype()) : x * op.real("alpha", 1), op[0].dtype()));
}

constexpr Importer kImporters[] = {
    {"BiasGelu", [](const Call& op) { return gelu(op[0] + op[1]); }, "x bias", "", kMicrosoftDomain},
    {"EmbedLayerNormalization", embed_layer_norm,
     "tokens segments token_table position_table segment_table scale bias mask positions", "epsilon mask_index_type",
     kMicrosoftDomain},
    {"FastGelu", [](const Call& op) { return gelu_tanh(add_optional(op[0], op.optional(1))); }, "x bias", "",
     kMicrosoftDomain},
    {"FusedMatMul", fused_matmul, "a b", "alpha transA transB transBatchA transBatchB", kMicrosoftDomain},
    {"GatedAdd", [](const Call& op) { return op[0] + op[1] * op[2]; }, "x y gate", "", kMicrosoftDomain},
    {"GatedRMSNorm", gated_rms_norm, "x scale gate", "activation epsilon", kMicrosoftDomain},
    {"Gelu", [](const Call& op) { return gelu(op[0]); }, "x", "", kMicrosoftDomain},
    {"LinearAttentionGate", linear_attention_gate, "a bias scale b", "", kMicrosoftDomain},
    {"QEmbedLayerNormalization", quantized_embed_layer_norm,
     "tokens segments token_table position_table segment_table gain bias mask token_scale position_scale segment_scale "
     "gain_scale bias_scale token_zero position_zero segment_zero gain_zero bias_zero",
     "epsilon", kMicrosoftDomain},
    {"QuickGelu", [](const Call& op) { return op[0] * sigmoid(op[0] * op.real("alpha", 1.702)); }, "x", "alpha",
     kMicrosoftDomain},
    {"ScaledSiLU", scaled_silu, "x scale", "alpha", kMicrosoftDomain},
    {"SkipLayerNormalization", skip_layer_norm, "x skip scale shift bias", "epsilon", kMicrosoftDomain},
    {"SkipSimplifiedLayerNormalization", skip_layer_norm, "x skip scale bias", "epsilon", kMicrosoftDomain},
    {"TransposeMatMul", fused_matmul, "a b", "alpha transA transB", kMicrosoftDomain},
};

}  // namespace

Importers microsoft_importers() { return kImporters; }

}  // namespace cotan::onnx
