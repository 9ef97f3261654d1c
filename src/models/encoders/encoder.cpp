// An encoder's layers, and the whole of it as a Func.
#include "cotan/layers.h"
#include "ir/fail.h"
#include "models/conventions.h"
#include "models/encoders/network.h"

namespace cotan::models {
namespace {

struct Layer {
  std::string name;
  Linear query, key, value, output, up, down;
  Norm attention_norm, mlp_norm;
  Weight attention_gain, mlp_gain;
};

Layer take_layer(EncoderParts& parts, int64_t index) {
  const EncoderDesign& design = parts.design;
  const EncoderNames& names = design.names;
  const std::string name = fmt::format("{}{}.{}", parts.prefix, names.layers, index), at = name + ".";
  const int64_t width = design.width;
  const LinearShape projection{.inputs = width, .outputs = width, .has_bias = design.has_query_key_value_bias};
  const auto gain = [&](const std::string& own) {
    return own.empty() ? Weight{} : parts.weights.take(at + own, {width});
  };
  return {.name = name,
          .query = parts.weights.linear(at + names.query, projection),
          .key = parts.weights.linear(at + names.key, projection),
          .value = parts.weights.linear(at + names.value, projection),
          .output = parts.dense(at + names.output, width, width),
          .up = parts.dense(at + names.up, width, design.is_gated ? 2 * design.mlp_width : design.mlp_width),
          .down = parts.dense(at + names.down, design.mlp_width, width),
          .attention_norm = parts.norm(at + names.attention_norm),
          .mlp_norm = parts.norm(at + names.mlp_norm),
          .attention_gain = gain(names.attention_gain),
          .mlp_gain = gain(names.mlp_gain)};
}

Value attend(const EncoderDesign& design, const Layer& layer, const Value& x, const Value& mask) {
  const Ints by_head{x.shape()[0], x.shape()[1], design.heads, design.width / design.heads};
  AttentionOptions options{.mask = mask ? unsqueeze(mask, {1, 2}) : Value()};
  if (is_training(x.graph()) && design.attention_dropout > 0) {
    options.dropout = design.attention_dropout;
    options.dropout_key = random_key(x.graph(), layer.name);
  }
  const Value q = reshape(layer.query(x), by_head), k = reshape(layer.key(x), by_head);
  const Value y = attention(q, k, reshape(layer.value(x), by_head), AttentionLayout::BSHD, options);
  return dropout_layer(layer.output(flatten(y, 2)), design.output_dropout, layer.output.name);
}

Value mlp(const EncoderDesign& design, const Layer& layer, const Value& x) {
  const Value wide = layer.up(x);
  const Values halves = design.is_gated ? split(wide, {design.mlp_width, design.mlp_width}, -1) : Values{wide};
  const Value active = activation(design.activation, halves[0]);
  return dropout_layer(layer.down(design.is_gated ? active * halves[1] : active), design.mlp_dropout, layer.down.name);
}

Value run_layer(const EncoderDesign& design, const Layer& layer, Value x, const Value& mask) {
  Graph& graph = x.graph();
  const NameScope scope(graph, layer.name);
  const auto add_branch = [&](const Norm& norm, const Weight& gain, const auto& branch) {
    Value change = branch(design.norms_first ? norm(x) : x);
    if (gain) change = change * gain.numbers(graph);
    if (is_training(graph) && design.branch_dropout > 0) {
      change = change * dropout_layer(graph.full({x.shape()[0], 1, 1}, 1), design.branch_dropout, norm.name);
    }
    x = design.norms_first ? x + change : norm(x + change);
  };
  add_branch(layer.attention_norm, layer.attention_gain,
             [&](const Value& in) { return attend(design, layer, in, mask); });
  add_branch(layer.mlp_norm, layer.mlp_gain, [&](const Value& in) { return mlp(design, layer, in); });
  return x;
}

/// The parts that no output reads: buffers, and what is left from pretraining.
std::vector<std::string> leftovers(const std::string& prefix) {
  return {"*.position_ids", "*embeddings.token_type_ids", "*.mask_token", prefix + "pooler.*", "cls.*", "lm_head.*",
          "vocab_*"};
}

}  // namespace

Trunk take_trunk(EncoderParts& parts) {
  const EncoderDesign& design = parts.design;
  if (design.width % design.heads != 0) {
    fail(ErrorKind::BadFile, "{}: a width of {} does not divide among {} heads", parts.config.origin(), design.width,
         design.heads);
  }
  std::vector<Layer> layers;
  for (int64_t index = 0; index < design.layers; ++index) layers.push_back(take_layer(parts, index));
  const Norm final_norm = design.names.final_norm.empty() ? Norm{} : parts.norm(parts.prefix + design.names.final_norm);

  return [design, layers = std::move(layers), final_norm](const Sequence& input) {
    Graph& graph = input.x.graph();
    Value x = dropout_layer(input.x, design.embedding_dropout, "embeddings");
    graph.label("hidden_states.0", x);
    for (size_t index = 0; index < layers.size(); ++index) {
      x = run_layer(design, layers[index], x, input.mask);
      graph.label(fmt::format("hidden_states.{}", index + 1), x);
    }
    x = final_norm(x);
    graph.label("last_hidden_state", x);
    return x;
  };
}

Func build_encoder(const EncoderDesign& design, const Settings& config, Weights& weights, Head head,
                   std::optional<int64_t> classes) {
  const auto has_prefix = [&](const std::string& name) { return name.starts_with(design.names.prefix); };
  EncoderParts parts{design, config, weights,
                     std::ranges::any_of(weights.names(), has_prefix) ? design.names.prefix : "", classes};

  Stem stem = take_stem(parts);
  Trunk trunk = take_trunk(parts);
  if (!head) head = take_head(parts);
  weights.finish(leftovers(parts.prefix));
  return Func(name_of_model(weights.origin()),
              [stem = std::move(stem), trunk = std::move(trunk), head = std::move(head)](Graph& graph) {
                const Sequence input = stem(graph);
                head({trunk(input), input.mask});
              });
}

}  // namespace cotan::models
