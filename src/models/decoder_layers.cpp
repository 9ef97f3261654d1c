// Checks a decoder's design, and takes its layers from the weights.
#include "models/decoder_layers.h"

#include "models/conventions.h"

#include <cmath>

#include "formats/tensor_formats.h"

namespace cotan::models {
namespace {

void check_rotary(const RotaryDesign& rotary, int64_t head_size) {
  constexpr double kLeastDivisor = 1e-6;  // keeps every angle finite
  const auto can_divide = [](double divisor) { return divisor >= kLeastDivisor; };
  expect(rotary.size > 0 && rotary.size % 2 == 0 && rotary.size <= head_size,
         "a rotary embedding cannot turn {} elements of a head of {} in pairs", rotary.size, head_size);
  expect(rotary.base > 1, "the rotary base must be above 1, but is {}", rotary.base);
  const bool has_long = rotary.scaling == RotaryDesign::Scaling::LongRope;
  expect((rotary.divisors.empty() || std::ssize(rotary.divisors) == rotary.size / 2) &&
             std::ssize(rotary.long_divisors) == (has_long ? rotary.size / 2 : 0),
         "the rotary scaling must have a factor for each of {} pairs", rotary.size / 2);
  expect(can_divide(rotary.factor) && std::ranges::all_of(rotary.divisors, can_divide) &&
             std::ranges::all_of(rotary.long_divisors, can_divide) && std::isfinite(rotary.amplitude),
         "the factors of the rotary scaling must be positive and finite");
}

void check_design(const DecoderDesign& design) {
  for (const int64_t size : {design.vocabulary, design.context, design.layers, design.width, design.mlp_width,
                             design.heads, design.key_heads, design.head_size})
    expect(size > 0 && size <= kLargestSize, "a size of {} is not from 1 to {}", size, kLargestSize);
  expect(design.heads % design.key_heads == 0, "{} query heads do not divide among {} key heads", design.heads,
         design.key_heads);
  expect(design.windows.empty() || std::ssize(design.windows) == design.layers, "{} windows are not one for each layer",
         design.windows.size());
  for (const std::optional<int64_t>& window : design.windows) expect(window.value_or(1) > 0, "a window is empty");
  if (design.rotary) check_rotary(*design.rotary, design.head_size);
  if (design.windowed_rotary) check_rotary(*design.windowed_rotary, design.head_size);
  // A cache is filled again at one length only.
  expect(!design.windowed_rotary || design.windowed_rotary->scaling != RotaryDesign::Scaling::LongRope,
         "the layers with a window cannot have a longrope scaling of their own");
}

DecoderLayer take_layer(const DecoderDesign& design, const std::string& name, Weights& weights) {
  const DecoderNames& names = design.names;
  const auto norm = [&](const std::string& module, int64_t width) {
    return module.empty() ? Norm{} : weights.norm(name + "." + module, width, design.norm);
  };
  const auto linear = [&](const std::string& module, int64_t inputs, int64_t outputs, bool has_bias) {
    if (module.empty()) return Linear{};
    return weights.linear(name + "." + module, {inputs, outputs, has_bias, design.has_transposed_matrices});
  };
  const int64_t width = design.width, queries = design.heads * design.head_size,
                keys = design.key_heads * design.head_size;

  DecoderLayer layer{.name = name, .attention_norm = norm(names.attention_norm, width)};
  layer.query_key_value = linear(names.query_key_value, width, queries + 2 * keys, design.has_query_key_value_bias);
  if (!layer.query_key_value) {
    layer.query = linear(names.query, width, queries, design.has_query_key_value_bias);
    layer.key = linear(names.key, width, keys, design.has_query_key_value_bias);
    layer.value = linear(names.value, width, keys, design.has_query_key_value_bias);
  }
  layer.query_norm = norm(names.query_norm, design.head_size);
  layer.key_norm = norm(names.key_norm, design.head_size);
  layer.output = linear(names.output, queries, width, design.has_output_bias);
  layer.attention_result_norm = norm(names.attention_result_norm, width);

  layer.mlp_norm = norm(names.mlp_norm, width);
  layer.gate_up = linear(names.gate_up, width, 2 * design.mlp_width, design.has_mlp_bias);
  if (!layer.gate_up) {
    layer.gate = linear(names.gate, width, design.mlp_width, design.has_mlp_bias);
    layer.up = linear(names.up, width, design.mlp_width, design.has_mlp_bias);
  }
  layer.down = linear(names.down, design.mlp_width, width, design.has_mlp_bias);
  layer.mlp_result_norm = norm(names.mlp_result_norm, width);
  return layer;
}

}  // namespace

DecoderNetwork take_network(DecoderDesign design, Weights& weights) {
  try {
    check_design(design);
  } catch (const Error& error) {
    blame(weights.origin(), error);
  }
  const DecoderNames& names = design.names;
  const std::string prefix = weights.prefix_of(names.final_norm + ".weight", names.prefixes);
  const std::string head = weights.prefix_of(names.head + ".weight", names.head_prefixes) + names.head;
  // Of two tensors that are tied, a file may have kept either.
  const bool has_only_head = !weights.has(prefix + names.embedding + ".weight") && weights.has(head + ".weight");
  const std::string embedding = design.has_tied_head && has_only_head ? head : prefix + names.embedding;

  DecoderNetwork network;  // with an initializer that throws, GCC 12 would destroy its design twice
  network.embedding = weights.embedding(embedding, design.vocabulary, design.width);
  if (!names.position_embedding.empty())
    network.position_embedding = weights.embedding(prefix + names.position_embedding, design.context, design.width);
  for (int64_t layer = 0; layer < design.layers; ++layer)
    network.layers.push_back(take_layer(design, fmt::format("{}{}.{}", prefix, names.layers, layer), weights));
  network.final_norm = weights.norm(prefix + names.final_norm, design.width, design.norm);
  network.head = design.has_tied_head ? weights.tied_linear(head, network.embedding)
                                      : weights.linear(head, {.inputs = design.width, .outputs = design.vocabulary});
  weights.finish(names.leftovers);
  design.windows.resize(design.layers);
  network.design = std::move(design);
  return network;
}

Decoder build_decoder(DecoderDesign description, Weights& weights) {
  const auto network = std::make_shared<const DecoderNetwork>(take_network(std::move(description), weights));
  const DecoderDesign& design = network->design;
  const bool rescales = design.rotary && design.rotary->scaling == RotaryDesign::Scaling::LongRope;
  const auto is_quantized = [&](const std::string& name) { return weights.find(name)->format.has_value(); };
  const std::string model_name = name_of_model(weights.origin());
  return {.whole = Func(model_name, [network](Graph& graph) { build_whole(*network, graph); }),
          .step = Func(model_name + ".step", [network](Graph& graph) { build_step(*network, graph); }),
          .layers = std::vector<CacheLayer>(design.layers, {design.key_heads, design.head_size}),
          .vocabulary = design.vocabulary,
          .context = design.context,
          .is_quantized = std::ranges::any_of(weights.names(), is_quantized),
          .rescales_past = rescales ? std::optional(design.rotary->original_context) : std::nullopt,
          .end_tokens = design.end_tokens,
          .network = network};
}

}  // namespace cotan::models
