// A decoder's forward pass: over whole sequences, or over the next tokens of those in a cache.
#include <cmath>

#include "cotan/layers.h"
#include "ir/fail.h"
#include "models/cache_input.h"
#include "models/conventions.h"
#include "models/decoder_layers.h"
#include "ops/cached_attention.h"

namespace cotan::models {
namespace {

using Scaling = RotaryDesign::Scaling;

/// What one layer's attention is given. The heads are [B, S, heads, size], and not yet rotated.
struct Heads {
  size_t layer;
  Value q, k, v;
  Rotation rotation;  ///< Null for a decoder that has none.
  double scale;
  std::optional<int64_t> window;
};

/// All that differs between the two uses.
struct Pass {
  Value positions;                                 ///< [B, S] or [1, S].
  Value lengths;                                   ///< As for `rotation_at`.
  std::function<Value(const Heads&)> attend;       ///< Gives [B, S, heads, size].
  std::function<Value(const Value&)> keep_wanted;  ///< Of [B, S, ...], the places whose logits are wanted.
};

Value scaled(const Value& x, double factor) { return factor == 1 ? x : x * factor; }

Heads project(const DecoderDesign& design, const DecoderLayer& layer, const Value& x) {
  const int64_t queries = design.heads * design.head_size, keys = design.key_heads * design.head_size;
  const Values flat = layer.query_key_value ? split(layer.query_key_value(x), {queries, keys, keys}, -1)
                                            : Values{layer.query(x), layer.key(x), layer.value(x)};
  const auto by_head = [&](const Value& all) {
    return reshape(all, {all.shape()[0], all.shape()[1], all.shape()[2] / design.head_size, design.head_size});
  };
  return {.q = layer.query_norm(by_head(flat[0])), .k = layer.key_norm(by_head(flat[1])), .v = by_head(flat[2])};
}

Value mlp(const DecoderDesign& design, const DecoderLayer& layer, const Value& x) {
  if (!layer.gate && !layer.gate_up) return layer.down(activation(design.activation, layer.up(x)));
  const Values halves = layer.gate_up ? split(layer.gate_up(x), {design.mlp_width, design.mlp_width}, -1)
                                      : Values{layer.gate(x), layer.up(x)};
  return layer.down(activation(design.activation, halves[0]) * halves[1]);
}

Value run_layer(const DecoderNetwork& network, size_t index, const Pass& pass, const Rotation& rotation, Value x) {
  const DecoderDesign& design = network.design;
  const DecoderLayer& layer = network.layers[index];
  const NameScope scope(x.graph(), layer.name);

  Heads heads = project(design, layer, layer.attention_norm(x));
  heads.layer = index;
  heads.rotation = rotation;
  heads.window = design.windows[index];
  heads.scale = design.attention_scale.value_or(1 / std::sqrt(design.head_size));
  if (design.divides_scale_by_depth) heads.scale /= index + 1;
  Value attended = flatten(pass.attend(heads), 2);
  // After the last attention, no place affects another.
  if (index + 1 == network.layers.size()) {
    attended = pass.keep_wanted(attended);
    x = pass.keep_wanted(x);
  }

  x = x +
      dropout_layer(layer.attention_result_norm(layer.output(attended)), design.residual_dropout, layer.output.name);
  const Value mixed = mlp(design, layer, layer.mlp_norm(x));
  return x + dropout_layer(layer.mlp_result_norm(mixed), design.residual_dropout, layer.down.name);
}

/// From the tokens' rows of the embedding to their logits.
Value run_network(const DecoderNetwork& network, const Pass& pass, const Value& embedded) {
  const DecoderDesign& design = network.design;
  Graph& graph = embedded.graph();
  const auto rotation_of = [&](const RotaryDesign& rotary) {
    const NameScope scope(graph, "rotary_emb");
    return rotation_at(rotary, pass.positions, pass.lengths);
  };
  const Rotation rotation = design.rotary ? rotation_of(*design.rotary) : Rotation{};
  const Rotation windowed_rotation = design.windowed_rotary ? rotation_of(*design.windowed_rotary) : rotation;

  const NameScope scope(graph, network.embedding.name);
  Value x = scaled(embedded, design.embedding_scale);
  if (network.position_embedding) x = x + network.position_embedding(pass.positions);
  x = dropout_layer(x, design.embedding_dropout, network.embedding.name);
  for (size_t layer = 0; layer < network.layers.size(); ++layer) {
    graph.label(fmt::format("hidden_states.{}", layer), x);
    x = run_layer(network, layer, pass, design.windows[layer] ? windowed_rotation : rotation, x);
  }
  x = network.final_norm(x);
  graph.label(fmt::format("hidden_states.{}", network.layers.size()), x);
  graph.label("last_hidden_state", x);

  const NameScope head_scope(graph, network.head.name);
  const Value logits = network.head(x);
  return design.logit_cap > 0 ? tanh(logits / design.logit_cap) * design.logit_cap : logits;
}

bool has_scaling(const DecoderDesign& design, Scaling scaling) {
  const auto has = [&](const std::optional<RotaryDesign>& rotary) { return rotary && rotary->scaling == scaling; };
  return has(design.rotary) || has(design.windowed_rotary);
}

/// Texts may share a row. Each starts where the positions stop rising, and is as if it were alone.
struct PackedTexts {
  explicit PackedTexts(const Value& given) : positions(given) {
    const Value previous = slice(pad(positions, {0, 1}, {0, 0}), 1, {.stop = -1});
    const Value text = cumsum(cast(positions <= previous, DType::I32), 1);
    is_same_text = equal(unsqueeze(text, {2}), unsqueeze(text, {1}));
  }
  /// [B, S]: that of the text at each place.
  Value lengths() const { return reduce_max(where(is_same_text, unsqueeze(positions, {1}), 0), {2}) + 1; }

  Value positions;     ///< [B, S].
  Value is_same_text;  ///< [B, queries, keys].
};

/// `visible` is null, or false for the keys that are padding or another text's.
Value attend_within(const DecoderNetwork& network, const Heads& heads, const Value& visible) {
  const DecoderDesign& design = network.design;
  Graph& graph = heads.q.graph();
  const auto rotated = [&](const Value& x) {
    return heads.rotation.cos ? rotate_heads(x, heads.rotation.cos, heads.rotation.sin, /*interleaved=*/false) : x;
  };
  AttentionOptions options{.scale = heads.scale, .causal = true, .window = heads.window, .mask = visible};
  if (is_training(graph) && design.attention_dropout > 0) {
    options.dropout = design.attention_dropout;
    options.dropout_key = random_key(graph, network.layers[heads.layer].name);
  }
  const Value q = rotated(heads.q), k = rotated(heads.k);
  return capped_attention(q, k, heads.v, options, design.attention_cap);
}

/// [B, S, width] -> [B, 1, width].
Value last_live(const Value& x, const Value& counts) {
  const int64_t rows = x.shape()[0], places = x.shape()[1];
  if (places == 1) return x;
  return gather_along(x, reshape(minimum(maximum(counts, 1), places) - 1, {rows, 1, 1}), 1);
}

}  // namespace

void build_whole(const DecoderNetwork& network, Graph& graph) {
  const DecoderDesign& design = network.design;
  const Value tokens = token_input(graph, "input_ids");
  const Value mask = optional_token_input(graph, "attention_mask");
  const Value given_positions = optional_token_input(graph, "position_ids");
  const int64_t length = tokens.shape()[1];
  require(given_positions || !network.position_embedding || length <= design.context,
          "\"input_ids\" has {} positions, but the model has embeddings for only {}", length, design.context);

  const Value positions = given_positions ? given_positions : graph.iota({1, length}, 1);
  const bool follows_length = has_scaling(design, Scaling::Dynamic) || has_scaling(design, Scaling::LongRope);
  Value visible, lengths;
  if (given_positions && !mask) {
    const PackedTexts texts(positions);
    visible = unsqueeze(texts.is_same_text, {1});
    if (follows_length) lengths = texts.lengths();
  } else {
    if (mask) visible = unsqueeze(cast(mask, DType::Bool), {1, 2});
    if (follows_length) lengths = reduce_max(positions) + 1;
  }
  const Pass pass{.positions = positions,
                  .lengths = lengths,
                  .attend = [&](const Heads& heads) { return attend_within(network, heads, visible); },
                  .keep_wanted = [](const Value& x) { return x; }};
  Value embedded = network.embedding(tokens);
  if (design.padding_token) embedded = without_padding_gradient(embedded, tokens, *design.padding_token);
  graph.add_output("logits", run_network(network, pass, embedded));
}

void build_step(const DecoderNetwork& network, Graph& graph) {
  const DecoderDesign& design = network.design;
  const Value tokens = graph.input(kTokensInput, {Dim("batch"), Dim("sequence")}, DType::I32);
  const auto row_input = [&](const char* name) { return graph.input(name, {Dim("batch")}, DType::I32); };
  const Value starts = row_input(kStartsInput), counts = row_input(kCountsInput);
  // A dynamic scaling starts only past the context.
  const Value lengths = has_scaling(design, Scaling::LongRope) ? unsqueeze(row_input(kTotalsInput), {1}) : Value();
  Values caches;
  for (size_t layer = 0; layer < network.layers.size(); ++layer)
    caches.push_back(cache_input(graph, layer, {design.key_heads, design.head_size}));

  const auto attend = [&](const Heads& heads) {
    const auto [cache, y] = cached_attention(
        {caches[heads.layer], heads.q, heads.k, heads.v, starts, counts, heads.rotation.cos, heads.rotation.sin},
        {.scale = heads.scale, .window = heads.window, .cap = design.attention_cap});
    caches[heads.layer] = cache;
    return y;
  };
  Value positions = unsqueeze(starts, {1}) + graph.iota(tokens.shape(), 1, DType::I32);
  if (network.position_embedding) positions = minimum(positions, design.context - 1);  // padding may lie past the table
  const Pass pass{.positions = positions, .lengths = lengths, .attend = attend, .keep_wanted = [&](const Value& x) {
                    return last_live(x, counts);
                  }};
  graph.add_output("logits", squeeze(run_network(network, pass, network.embedding(tokens)), {1}));
  for (size_t layer = 0; layer < caches.size(); ++layer) graph.add_output("new_" + cache_name(layer), caches[layer]);
}

}  // namespace cotan::models
