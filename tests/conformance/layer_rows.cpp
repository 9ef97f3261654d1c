// Rows for the layers of models: products, windows, norms, attention, recurrences and trees.
#include <cmath>

#include "conformance/rows.h"
#include "cotan/recurrent.h"
#include "ops/building.h"
#include "ops/cached_attention.h"
#include "ops/recurrent.h"
#include "ops/sampling.h"
#include "ops/trees.h"

namespace cotan::conformance {
namespace {

using enum AttentionLayout;

Cases products() {
  const auto product = [](X v) { return matmul(v[0], v[1]); };
  const auto convolved = [](const ConvOptions& options) { return [=](X v) { return conv(v[0], v[1], options); }; };
  const ConvOptions strided{.stride = {2, 1}, .padding = {1, 0, 2, 1}, .dilation = {1, 2}};
  const Data image = normal({2, 5, 9, 11}), filters = normal({7, 5, 3, 2}), response = normal({2, 7, 5, 10});
  return {
      {"matmul", {normal({13, 37}), normal({37, 19})}, product},
      {"matmul_shared", {normal({3, 7, 21}), normal({21, 67})}, product},
      {"matmul_broadcast", {normal({3, 1, 7, 5}), normal({2, 5, 19})}, product},
      {"matmul_vector", {normal({37}), normal({3, 37, 5})}, product},
      {"matmul_deep", {between({3, 701}, -0.3, 0.3), normal({701, 5})}, product},
      {"matmul_integer", {integers({5, 7}, -9, 9, DType::I32), integers({7, 3}, -9, 9, DType::I32)}, product},
      {"matmul_empty", {normal({3, 0}), normal({0, 5}), normal({5})}, [](X v) { return matmul(v[0], v[1]) + v[2]; }},
      {"matmul_transposed",
       {normal({21, 13}), normal({19, 21})},
       [](X v) { return matmul(transpose(v[0]), transpose(v[1])); }},
      {"matmul_epilogue",
       {normal({13, 21}), normal({21, 37}), normal({37}), normal({13, 37})},
       [](X v) { return gelu(matmul(v[0], v[1]) + v[2]) + v[3]; }},
      {"conv_3x3", {normal({2, 17, 9, 11}), between({19, 17, 3, 3}, -0.2, 0.2)}, convolved({.padding = {1}})},
      {"conv_1x1", {normal({2, 19, 5, 7}), normal({21, 19, 1, 1})}, convolved({})},
      {"conv_strided", {image, filters}, convolved(strided)},
      {"conv_first_layer", {normal({1, 3, 15, 13}), normal({9, 3, 7, 7})}, convolved({.stride = {2}, .padding = {3}})},
      {"conv_wide_padding", {normal({1, 2, 3, 5}), normal({3, 2, 2, 2})}, convolved({.padding = {3}})},
      {"conv_grouped", {normal({2, 6, 7, 5}), normal({9, 2, 3, 3})}, convolved({.padding = {1}, .groups = 3})},
      {"conv_depthwise",
       {normal({2, 19, 9, 7}), normal({19, 1, 3, 3})},
       convolved({.stride = {2}, .padding = {1}, .groups = 19})},
      {"conv_depthwise_multiplied", {image, normal({10, 1, 3, 3})}, convolved({.groups = 5})},
      {"conv_1d", {normal({3, 5, 23}), normal({7, 5, 4})}, convolved({.stride = {3}, .padding = {2}})},
      {"conv_3d", {normal({2, 3, 5, 4, 7}), normal({5, 3, 2, 3, 3})}, convolved({.stride = {1, 2, 2}, .padding = {1}})},
      {"conv_epilogue",
       {image, normal({5, 5, 3, 3}), normal({5})},
       [](X v) { return relu(conv2d(v[0], v[1], v[2], {.padding = {1}}) + v[0]); }},
      {"conv_transpose",
       {normal({2, 6, 5, 7}), normal({6, 2, 3, 3})},
       [](X v) {
         return conv_transpose(v[0], v[1], {.stride = {2}, .padding = {1}, .output_padding = {1, 0}, .groups = 2});
       }},
      {"conv_backward",
       {image, filters, response},
       [=](X v) {
         return joined(
             {conv2d_backward_input(v[0], v[1], v[2], strided), conv2d_backward_weight(v[0], v[1], v[2], strided)});
       }},
  };
}

Cases pools_and_norms() {
  const Data image = normal({2, 6, 9, 11}), channels = normal({6}), rows = normal({3, 5, 37}), row = normal({37});
  const PoolOptions overlapping{.window = {3}, .stride = {2}, .padding = {1}};
  const Data labels = integers({3, 5}, 0, 37), modulation = normal({3, 1, 37});
  const auto ignoring = [](const Value& given) { return where(given < 9, -100, given); };
  return {
      {"maxpool", {normal({2, 19, 9, 11})}, [=](X v) { return maxpool2d(v[0], overlapping); }},
      {"maxpool_ceil",
       {image},
       [](X v) { return maxpool(v[0], {.window = {2}, .dilation = {1, 2}, .ceil_mode = true}); }},
      {"maxpool_3d", {normal({1, 3, 5, 4, 7})}, [](X v) { return maxpool(v[0], {.window = {2, 2, 3}}); }},
      {"maxpool_backward",
       {image, normal({2, 6, 5, 6})},
       [=](X v) { return maxpool2d_backward(v[0], v[1], overlapping) + v[0]; }},
      {"avgpool", {image}, [=](X v) { return avgpool2d(v[0], overlapping); }},
      {"avgpool_counting_padding",
       {normal({2, 3, 13})},
       [](X v) { return avgpool(v[0], {.window = {4}, .stride = {3}, .padding = {2}, .count_padding = true}); }},
      {"softmax", {rows}, [](X v) { return softmax(v[0]); }},
      {"softmax_inner", {rows}, [](X v) { return softmax(v[0], 1); }},
      {"log_softmax", {rows}, [](X v) { return log_softmax(v[0]); }},
      {"cross_entropy", {rows, labels}, [=](X v) { return softmax_cross_entropy_with_logits(v[0], ignoring(v[1])); }},
      {"cross_entropy_backward",
       {rows, labels, normal({3, 5})},
       [=](X v) { return softmax_cross_entropy_backward(v[0], ignoring(v[1]), v[2]); }},
      {"layer_norm", {rows, row, row}, [](X v) { return layer_norm(v[0], v[1], v[2]); }},
      {"layer_norm_plain", {rows}, [](X v) { return layer_norm(v[0], {}, {}, {.axis = 1}); }},
      {"layer_norm_backward",
       {rows, row, rows},
       [](X v) {
         return joined({layer_norm_backward_input(v[0], v[1], v[2]), layer_norm_backward_gamma(v[0], v[1], v[2]),
                        layer_norm_backward_beta(v[0], v[1], v[2])});
       }},
      {"rms_norm",
       {rows, row, row},
       [](X v) { return rms_norm(v[0], v[1]) + rms_norm(v[0], v[1], v[2], {.eps = 0.1}); }},
      {"rms_norm_backward",
       {rows, row, rows},
       [](X v) {
         return joined({rms_norm_backward_input(v[0], v[1], v[2]), rms_norm_backward_gamma(v[0], v[1], v[2]),
                        rms_norm_backward_beta(v[0], v[1], v[2])});
       }},
      {"group_norm", {image, channels, channels}, [](X v) { return group_norm(v[0], v[1], v[2], {.groups = 3}); }},
      {"group_norm_backward",
       {image, channels, image},
       [](X v) {
         return joined({group_norm_backward_input(v[0], v[1], v[2], {3}),
                        group_norm_backward_gamma(v[0], v[1], v[2], {3}),
                        group_norm_backward_beta(v[0], v[1], v[2], {3})});
       }},
      {"batch_norm",
       {image, channels, channels, channels, positive({6})},
       [](X v) { return batch_norm(v[0], v[1], v[2], v[3], v[4]); }},
      {"batch_norm_training", {image, channels, channels}, [](X v) { return batch_norm_training(v[0], v[1], v[2]).y; }},
      {"batch_norm_statistics",
       {normal({13, 6}), channels, channels},
       [](X v) {
         const auto [y, mean, variance] = batch_norm_training(v[0], v[1], v[2]);
         return joined({y, mean, variance});
       }},
      {"ada_layer_norm", {rows, modulation, modulation}, [](X v) { return ada_layer_norm(v[0], v[1], v[2]); }},
      {"ada_rms_norm",
       {rows, modulation, row},
       [](X v) { return ada_layer_norm(v[0], v[1], v[2], {AdaNormKind::RmsNorm}); }},
      {"ada_layer_norm_backward",
       {rows, modulation, rows},
       [](X v) { return ada_layer_norm_backward_packed(v[0], v[1], v[1], v[2]); }},
  };
}

Cases attentions() {
  const auto attend = [](AttentionLayout layout, const AttentionOptions& options) {
    return [=](X v) { return attention(v[0], v[1], v[2], layout, options); };
  };
  const Data q = normal({2, 7, 3, 5}), k = normal({2, 11, 3, 5}), long_row = normal({1, 1, 131, 9});
  return {
      {"attention", {normal({2, 3, 7, 19}), normal({2, 3, 11, 19}), normal({2, 3, 11, 5})}, attend(BHSD, {})},
      {"attention_causal", {q, k, k}, attend(BSHD, {.scale = 0.7, .causal = true})},
      {"attention_top_left", {q, k, k}, [](X v) { return attention(v[0], v[1], v[2], BSHD, MaskKind::CausalTopLeft); }},
      {"attention_fewer_keys", {k, q, q}, attend(BSHD, {.causal = true})},
      {"attention_long_window", {long_row, long_row, long_row}, attend(BHSD, {.causal = true, .window = 37})},
      {"attention_both_sides", {k, k, k}, attend(BSHD, {.window = 3})},
      {"attention_grouped", {normal({2, 7, 6, 5}), k, k}, attend(BSHD, {})},
      {"attention_masked",
       {q, k, k, flags({2, 1, 7, 11}), flags({7, 1})},
       [](X v) { return attention(v[0], v[1], v[2], BSHD, {.mask = v[3] & v[4]}); }},
      {"attention_bias",
       {q, k, k, normal({3, 1, 11})},
       [](X v) { return attention(v[0], v[1], v[2], BSHD, {.bias = v[3]}); }},
      {"attention_dropout",
       {q, k, k, key()},
       [](X v) { return attention(v[0], v[1], v[2], BSHD, {.dropout = 0.25, .dropout_key = v[3]}); }},
      {"attention_packed",
       {normal({2, 7, 3, 15})},
       [](X v) {
         const Values p = split(v[0], {5, 5, 5}, 3);
         return attention(p[0], p[1], p[2], BSHD, MaskKind::Causal);
       }},
      {"attention_backward",
       {q, k, k, normal({2, 1, 7, 11}), q},
       [](X v) {
         const auto [dq, dk, dv, dbias] =
             attention_backward(v[0], v[1], v[2], v[4], BSHD, {.causal = true, .bias = v[3]});
         return joined({dq, dk, dv, dbias});
       }},
      {"rotary",
       {normal({2, 3, 7, 10}), normal({7, 5}), normal({7, 5})},
       [](X v) { return rotary_embedding(v[0], v[1], v[2]); }},
      {"rotary_interleaved",
       {normal({2, 3, 7, 10}), normal({7, 5}), normal({7, 5})},
       [](X v) { return rotary_embedding(v[0], v[1], v[2], {.interleaved = true}); }},
  };
}

Cases recurrent_layers() {
  const auto weights = [](const Shape& shape) { return between(shape, -0.5, 0.5); };
  const auto all = [](const RecurrentOutputs& outputs) { return joined({outputs.y, outputs.hidden, outputs.cell}); };
  return {
      {"lstm",
       {normal({4, 3, 5}), weights({44, 5}), weights({44, 11}), normal({44}), normal({1, 3, 11})},
       [=](X v) { return all(lstm(v[0], {v[1], v[2], v[3], v[3]}, {.hidden = tanh(v[4]), .cell = v[4]})); }},
      {"gru_both_ways_with_lengths",
       {normal({4, 5, 3}), weights({27, 3}), weights({27, 9}), normal({27}), normal({2, 5, 9}), integers({5}, 0, 5)},
       [=](X v) {
         const RecurrentOptions options{.reverse_weights = {v[1], -v[2]}, .hidden = v[4], .lengths = v[5]};
         return all(gru(v[0], {v[1], v[2], -v[3], v[3]}, options));
       }},
      {"rnn_batch_first",
       {normal({2, 5, 3}), weights({7, 3}), weights({7, 7})},
       [=](X v) { return all(rnn(v[0], {v[1], v[2]}, {.batch_first = true})); }},
      {"rnn_relu_reversed",
       {normal({3, 1, 1, 7}), weights({1, 7, 7})},
       [](X v) {
         return recurrent({.inputs = v[0], .weights = v[1], .initial = {Value()}}, {RecurrentCell::Relu, true}).hidden;
       }},
  };
}

Cases generation() {
  const auto step = [](const CachedAttentionAttributes& options) {
    return [=](X v) {
      CachedAttentionOperands operands{v[0], v[1], v[2], v[3], v[4], v[5]};
      if (v.size() > kSines) std::tie(operands.cos, operands.sin) = std::pair(v[kCosines], v[kSines]);
      if (v.size() == kCacheBias + 1) operands.bias = v[kCacheBias];
      const auto [cache, y] = cached_attention(operands, options);
      return joined({cache, y});
    };
  };
  const auto lengths = [](double low, double high) { return integers({3}, low, high, DType::I32); };
  const Data cache = normal({3, 2, 2, 19, 10}), token = normal({3, 1, 2, 10}), prompt = normal({3, 7, 2, 10});
  const auto setting = [](double low, double high) { return between({23, 1}, low, high); };
  return {
      {"cached_attention_token",
       {cache, normal({3, 1, 6, 10}), token, token, lengths(0, 19), lengths(1, 2), normal({3, 1, 5}),
        normal({3, 1, 5})},
       step({.scale = 0.3})},
      {"cached_attention_prompt",
       {cache, normal({3, 7, 6, 10}), prompt, prompt, lengths(0, 17), lengths(3, 8), normal({3, 7, 3}),
        normal({3, 7, 3})},
       step({.scale = 0.3, .window = 5, .interleaved = true})},
      {"cached_attention_biased",
       {cache, normal({3, 7, 4, 10}), prompt, prompt, lengths(0, 17), lengths(3, 8), normal({3, 7, 4, 21})},
       step({.scale = 0.3, .window = 9})},
      {"cached_attention_capped",
       {cache, prompt, prompt, prompt, lengths(-2, 12), lengths(4, 10)},
       step({.scale = 0.7, .cap = 1.5})},
      {"sample",
       {normal({23, 37}), setting(-0.3, 2), integers({23, 1}, -9, 30), setting(0.3, 1.3), setting(-0.2, 0.3),
        setting(0, 1)},
       [](X v) { return sample(v[0], concat({v[1], cast(v[2], v[1].dtype()), v[3], v[4], v[5]}, 1)); }},
  };
}

/// Tree t of nine asks whether feature t mod 5 is at most t / 4 - 1, and if not whether the next feature is above 0.
/// Its leaves are 3t to 3t + 2, and leaf l gives the weight l / 8 - 1 to target l mod `targets`.
Value nine_trees(const Value& x, int64_t targets) {
  Trees trees{.leaves = 27, .targets = targets};
  for (int64_t t = 0; t < 9; ++t) {
    trees.roots.push_back({2 * t, false});
    trees.branches.push_back({t % 5, Trees::Test::AtMost, double(t) / 4 - 1, false, {3 * t, true}, {2 * t + 1, false}});
    trees.branches.push_back({(t + 1) % 5, Trees::Test::Above, 0, false, {3 * t + 1, true}, {3 * t + 2, true}});
  }
  for (int64_t leaf = 0; leaf < trees.leaves; ++leaf)
    trees.votes.push_back({leaf, leaf % targets, double(leaf) / 8 - 1});
  return tree_ensemble(x, make_forest(trees, DType::F32));
}

Cases tree_ensembles() {
  return {{"tree_ensemble", {normal({19, 5})}, [](X v) { return nine_trees(v[0], 1); }, true},
          {"tree_ensemble_targets", {normal({19, 5})}, [](X v) { return nine_trees(v[0], 4); }, true}};
}

}  // namespace

Cases layer_rows() {
  Cases rows =
      chained({products(), pools_and_norms(), attentions(), recurrent_layers(), generation(), tree_ensembles()});
  for (const char* name : {"matmul_epilogue", "conv_strided", "layer_norm", "attention_bias"})
    std::ranges::find(rows, name, &Case::name)->is_composed = true;
  return rows;
}

}  // namespace cotan::conformance
