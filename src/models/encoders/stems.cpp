// The way into an encoder: from tokens, or from the patches of a picture.
#include "ir/fail.h"
#include "models/conventions.h"
#include "models/encoders/network.h"

namespace cotan::models {
namespace {

Stem take_token_stem(const TokenInput& input, EncoderParts& parts) {
  const std::string at = parts.prefix + "embeddings.";
  const int64_t width = parts.design.width;
  const Embedding words = parts.words = parts.weights.embedding(at + "word_embeddings", input.vocabulary, width);
  const Embedding places = parts.weights.embedding(at + "position_embeddings", input.positions, width);
  const Embedding types =
      input.types > 0 ? parts.weights.embedding(at + "token_type_embeddings", input.types, width) : Embedding{};
  const Norm norm = parts.norm(at + "LayerNorm");

  return [=](Graph& graph) {
    const auto optional_input = [&](const char* name, int64_t fill) {
      return graph.input(name, {Dim("batch"), Dim("sequence")}, DType::I64, {.fill = fill});
    };
    const Value tokens = token_input(graph, "input_ids"), mask = optional_input("attention_mask", 1);
    const int64_t padding = input.padding_token.value_or(0);
    const int64_t length = tokens.shape()[1], longest = input.positions - (input.counts_past_padding ? padding + 1 : 0);
    require(length <= longest, "\"input_ids\" has {} positions, but the model has embeddings for only {}", length,
            longest);

    Value x = words(tokens);
    if (input.padding_token) x = without_padding_gradient(x, tokens, padding);
    if (types) x = x + types(input.types > 1 ? optional_input("token_type_ids", 0) : graph.full({1, 1}, 0, DType::I64));
    if (input.counts_past_padding) {
      const Value counts = cast(not_equal(tokens, padding), DType::I32),
                  positions = cumsum(counts, 1) * counts + padding;
      x = x + without_padding_gradient(places(positions), positions, padding);
    } else {
      x = x + places(graph.iota({1, length}, 1));
    }
    return Sequence{norm(x), cast(mask, DType::Bool)};
  };
}

/// The matrix [size, from] that resizes an axis as PyTorch's bicubic interpolation does. It is made of ops, with no
/// number that depends on `size`, so that a model which is saved with dynamic axes computes it too.
Value cubic_weights(Graph& graph, int64_t from, int64_t size) {
  constexpr double kSharpness = -0.75;
  const Value place = graph.iota({size, 1}, 0, DType::F32);
  const Value source = (place + 0.5) * (from / (reduce_max(place) + 1)) - 0.5;
  const Value taps = floor(source) + (graph.iota({1, 4}, 1, DType::F32) - 1), distance = abs(source - taps);
  const Value near = ((kSharpness + 2) * distance - (kSharpness + 3)) * distance * distance + 1;
  const Value far = (((distance - 5) * distance + 8) * distance - 4) * kSharpness;
  const Value read = equal(unsqueeze(clip(taps, 0, from - 1.0), {2}), graph.iota({1, 1, from}, 2, DType::F32));
  return sum(where(read, unsqueeze(where(distance <= 1, near, far), {2}), 0), {1});
}

/// From [1, rows * columns, width] for one grid of patches, to the same for another.
Value resize_positions(const Value& table, const Ints& from, int64_t rows, int64_t columns) {
  Graph& graph = table.graph();
  const int64_t width = table.shape()[2];
  const Value by_rows = matmul(cubic_weights(graph, from[0], rows), reshape(table, {from[0], from[1] * width}));
  return reshape(matmul(cubic_weights(graph, from[1], columns), reshape(by_rows, {rows, from[1], width})),
                 {1, -1, width});
}

Stem take_picture_stem(const PictureInput& input, EncoderParts& parts) {
  const std::string at = parts.prefix + "embeddings.", name = at + "patch_embeddings.projection";
  const int64_t width = parts.design.width;
  const Ints grid{input.size[0] / input.patch[0], input.size[1] / input.patch[1]};
  if (grid[0] == 0 || grid[1] == 0) parts.config.fail("patch_size", "is larger than the picture");
  const Weight filters = parts.weights.take(name + ".weight", {width, input.channels, input.patch[0], input.patch[1]});
  const Weight bias = parts.weights.take(name + ".bias", {width});
  const Weight class_token = parts.weights.take(at + "cls_token", {1, 1, width});
  const Weight places = parts.weights.take(at + "position_embeddings", {1, grid[0] * grid[1] + 1, width});

  return [=](Graph& graph) {
    const Value pixels =
        graph.input("pixel_values", {Dim("batch"), input.channels, input.resizes ? Dim("height") : input.size[0],
                                     input.resizes ? Dim("width") : input.size[1]});
    const NameScope scope(graph, name);
    const Value patches = conv(pixels, filters.numbers(graph), bias.numbers(graph), {.stride = input.patch});
    Value positions = places.numbers(graph);
    if (input.resizes) {
      const Value resized =
          resize_positions(slice(positions, 1, {1, {}}), grid, patches.shape()[2], patches.shape()[3]);
      positions = concat({slice(positions, 1, {0, 1}), resized}, 1);
    }
    const Value first = broadcast_to(class_token.numbers(graph), {pixels.shape()[0], 1, width});
    return Sequence{concat({first, transpose(flatten(patches, 2))}, 1) + positions};
  };
}

}  // namespace

Stem take_stem(EncoderParts& parts) {
  if (const auto* tokens = std::get_if<TokenInput>(&parts.design.input)) return take_token_stem(*tokens, parts);
  return take_picture_stem(std::get<PictureInput>(parts.design.input), parts);
}

}  // namespace cotan::models
