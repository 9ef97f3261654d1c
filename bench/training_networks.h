// The networks of the training benchmarks, which networks.py defines for the peers.
#pragma once

#include <cotan/cotan.h>

#include <random>

#include "layers.h"

namespace cotan::cli {

inline Value mlp(Layers& layers, Value x) {
  x = relu(layers.linear(x, "hidden", 256));
  return layers.linear(x, "head", 10);
}

inline Value cnn(Layers& layers, Value x) {
  x = maxpool2d(relu(layers.conv(x, "conv0", 32, 3, 1, true)), {.window = {2}});
  x = maxpool2d(relu(layers.conv(x, "conv1", 64, 3, 1, true)), {.window = {2}});
  x = relu(layers.linear(flatten(x, 1), "hidden", 128));
  return layers.linear(x, "head", 10);
}

inline Value gpt_mini(Layers& layers, Value x) {
  constexpr int64_t kLayers = 4, kWidth = 256, kHeads = 4, kVocabulary = 256;
  const int64_t batch = x.shape()[0], length = x.shape()[1];
  const Value tokens = layers.weight("tokens", {kVocabulary, kWidth}, kWidth);
  x = gather(tokens, x) + layers.weight("positions", {length, kWidth}, kWidth);
  for (int64_t layer = 0; layer < kLayers; ++layer) {
    const std::string block = "block" + std::to_string(layer);
    const Value qkv = layers.linear(layers.norm(x, block + ".norm0"), block + ".qkv", 3 * kWidth);
    const Values parts = split(reshape(qkv, {batch, length, 3 * kHeads, -1}), {kHeads, kHeads, kHeads}, 2);
    const Value mixed = attention(parts[0], parts[1], parts[2], AttentionLayout::BSHD, MaskKind::Causal);
    x = x + layers.linear(reshape_like(mixed, x), block + ".out", kWidth);
    const Value hidden = gelu(layers.linear(layers.norm(x, block + ".norm1"), block + ".up", 4 * kWidth));
    x = x + layers.linear(hidden, block + ".down", kWidth);
  }
  return matmul(layers.norm(x, "norm"), transpose(tokens));
}

inline Value resnet18(Layers& layers, Value x) {
  x = maxpool2d(relu(layers.normed_conv(x, "stem", 64, 7, 2)), {.window = {3}, .stride = {2}, .padding = {1}});
  for (int index = 0; index < 8; ++index) {
    const std::string block = "block" + std::to_string(index);
    const int64_t channels = 64 << (index / 2), stride = channels == x.shape()[1] ? 1 : 2;
    const Value shortcut = stride == 1 ? x : layers.normed_conv(x, block + ".shortcut", channels, 1, stride);
    x = relu(layers.normed_conv(x, block + ".conv0", channels, 3, stride));
    x = relu(layers.normed_conv(x, block + ".conv1", channels, 3, 1) + shortcut);
  }
  return layers.linear(mean(x, {2, 3}), "head", 10);
}

inline Value tagger(Layers& layers, Value x) {
  for (const char* name : {"layer0", "layer1"}) x = layers.bidirectional_lstm(x, name, 256);
  return layers.linear(x, "head", 16);
}

inline Value bert(Layers& layers, Value x) {
  constexpr int64_t kLayers = 2, kWidth = 384, kHeads = 12, kVocabulary = 8192;
  const int64_t batch = x.shape()[0], length = x.shape()[1];
  const Value tokens = layers.weight("tokens", {kVocabulary, kWidth}, kWidth);
  x = layers.norm(gather(tokens, x) + layers.weight("positions", {length, kWidth}, kWidth), "norm");
  for (int64_t layer = 0; layer < kLayers; ++layer) {
    const std::string block = "block" + std::to_string(layer);
    Values parts;
    for (const char* name : {".q", ".k", ".v"})
      parts.push_back(reshape(layers.linear(x, block + name, kWidth), {batch, length, kHeads, -1}));
    const Value mixed = attention(parts[0], parts[1], parts[2], AttentionLayout::BSHD);
    x = layers.norm(x + layers.linear(reshape_like(mixed, x), block + ".out", kWidth), block + ".norm0");
    const Value hidden = gelu(layers.linear(x, block + ".up", 4 * kWidth));
    x = layers.norm(x + layers.linear(hidden, block + ".down", kWidth), block + ".norm1");
  }
  return layers.linear(mean(x, {1}), "head", 4);
}

inline Value to_pixels(const Value& image) { return transpose(image, {0, 2, 3, 1}); }
inline Value to_image(const Value& pixels) { return transpose(pixels, {0, 3, 1, 2}); }

inline Value efficientnet(Layers& layers, Value x) {
  constexpr struct {
    int64_t channels, side, stride;
  } kBlocks[] = {{24, 3, 2}, {24, 3, 1}, {40, 5, 2}, {40, 5, 1}, {80, 3, 2}};
  x = silu(layers.normed_conv(x, "stem", 16, 3, 2));
  for (int index = 0; const auto& [channels, side, stride] : kBlocks) {
    const std::string block = "block" + std::to_string(index++);
    const int64_t width = x.shape()[1];
    Value y = silu(layers.normed_conv(x, block + ".expand", 6 * width, 1, 1));
    y = silu(batch_norm_layer(layers.depthwise(y, block + ".depthwise", side, stride), block + ".depthwise.norm"));
    const Value squeezed = silu(layers.linear(mean(y, {2, 3}), block + ".squeeze", width / 4));
    const Value gate = sigmoid(layers.linear(squeezed, block + ".excite", 6 * width));
    y = layers.normed_conv(y * reshape(gate, {-1, 6 * width, 1, 1}), block + ".project", channels, 1, 1);
    x = stride == 1 ? x + y : y;
  }
  return layers.linear(mean(x, {2, 3}), "head", 10);
}

inline Value convnext(Layers& layers, Value x) {
  constexpr struct {
    int64_t width, side, stride;
  } kStages[] = {{96, 5, 4}, {192, 3, 2}};
  for (int index = 0; const auto& [width, side, stride] : kStages) {
    const std::string stage = "stage" + std::to_string(index++);
    x = layers.conv(x, stage, width, side, stride, true);
    for (const std::string& block : {stage + ".block0", stage + ".block1"}) {
      const Value y = layers.norm(to_pixels(layers.depthwise(x, block + ".depthwise", 7, 1)), block + ".norm");
      x = x + to_image(layers.linear(gelu(layers.linear(y, block + ".up", 4 * width)), block + ".down", width));
    }
  }
  return layers.linear(layers.norm(mean(x, {2, 3}), "norm"), "head", 10);
}

inline Value unet(Layers& layers, Value x) {
  const auto block = [&](const Value& image, const std::string& name, int64_t channels, int64_t stride = 1) {
    return silu(layers.grouped_norm(layers.conv(image, name, channels, 3, stride, true), name + ".norm", 8));
  };
  const auto join = [](const Value& coarse, const Value& fine) {
    return concat({resize(coarse, {fine.shape()[2], fine.shape()[3]}, {.mode = ResizeMode::Nearest}), fine}, 1);
  };
  const Value top = block(x, "stem", 32);
  const Value middle = block(block(top, "down0", 64, 2), "middle", 64);
  x = block(block(middle, "down1", 128, 2), "bottom", 128);
  x = block(join(block(join(x, middle), "up1", 64), top), "up0", 32);
  return to_pixels(layers.conv(x, "head", 4, 1, 1, true));
}

struct Network {
  const char* name;
  Value (*build)(Layers& layers, Value x);
  TensorType input;
  Shape labels;
  int64_t classes;

  /// Its first weights are those of `data`, or else seeded.
  Func func(const TensorFile& data) const {
    return {name, [*this, data](Graph& graph) {
              Layers layers(graph, data);
              return build(layers, graph.input("x", input.shape, input.dtype));
            }};
  }

  /// The "x" and "labels" of `data`, or else made-up ones.
  Feeds batch(TensorFile data) const {
    const auto integers = [&](const Shape& shape, uint32_t seed) {
      std::minstd_rand random(seed);
      std::vector<int64_t> values(shape.element_count());
      for (int64_t& value : values) value = static_cast<int64_t>(random()) % classes;
      return Tensor(values, shape);
    };
    data.tensors.emplace("x", is_float(input.dtype) ? Tensor::normal(input.shape, 0) : integers(input.shape, 1));
    data.tensors.emplace("labels", integers(labels, 2));
    return {{"x", data.tensors["x"]}, {"labels", data.tensors["labels"]}};
  }
};

inline std::vector<Network> all_networks() {
  return {{"mlp", mlp, {{128, 784}}, {128}, 10},
          {"cnn", cnn, {{64, 1, 28, 28}}, {64}, 10},
          {"gpt-mini", gpt_mini, {{8, 128}, DType::I64}, {8, 128}, 256},
          {"resnet18", resnet18, {{16, 3, 64, 64}}, {16}, 10},
          {"lstm", tagger, {{32, 64, 128}}, {32, 64}, 16},
          {"bert", bert, {{8, 96}, DType::I64}, {8}, 4},
          {"efficientnet", efficientnet, {{16, 3, 96, 96}}, {16}, 10},
          {"convnext", convnext, {{16, 3, 64, 64}}, {16}, 10},
          {"unet", unet, {{4, 3, 64, 64}}, {4, 64, 64}, 4}};
}

}  // namespace cotan::cli
