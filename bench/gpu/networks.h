// The networks of WebGPU's benchmark.
#pragma once

#include "../layers.h"

namespace cotan::cli {

inline Value self_attention(Layers& layers, const Value& x, const std::string& block, int64_t heads, MaskKind mask) {
  const int64_t width = x.shape()[2];
  const Value qkv = reshape(layers.linear(x, block + ".qkv", 3 * width), {x.shape()[0], x.shape()[1], 3 * heads, -1});
  const Values parts = split(qkv, {heads, heads, heads}, 2);
  return layers.linear(reshape_like(attention(parts[0], parts[1], parts[2], AttentionLayout::BSHD, mask), x),
                       block + ".out", width);
}

inline Value feed_forward(Layers& layers, const Value& x, const std::string& block) {
  return layers.linear(gelu(layers.linear(x, block + ".up", 4 * x.shape()[2])), block + ".down", x.shape()[2]);
}

struct Transformer {
  int64_t depth, width, heads, vocabulary;
  bool predicts;  ///< Causal, with tied logits. Otherwise it gives the features.

  Value operator()(Layers& layers, const Values& inputs) const {
    const Value tokens = layers.weight("tokens", {vocabulary, width}, width);
    Value x = gather(tokens, inputs[0]) + layers.weight("positions", {inputs[0].shape()[1], width}, width);
    for (int64_t index = 0; index < depth; ++index) {
      const std::string block = "block" + std::to_string(index);
      x = x + self_attention(layers, layers.norm(x, block + ".norm0"), block, heads,
                             predicts ? MaskKind::Causal : MaskKind::None);
      x = x + feed_forward(layers, layers.norm(x, block + ".norm1"), block);
    }
    x = layers.norm(x, "norm");
    return predicts ? matmul(x, transpose(tokens)) : x;
  }
};

struct ResNet50 {
  bool is_folded;  ///< Its batch norms have become biases, as in an export for inference.

  Value operator()(Layers& layers, const Values& inputs) const {
    const auto conv = [&](const Value& x, const std::string& name, int64_t channels, int64_t side, int64_t stride) {
      return is_folded ? layers.conv(x, name, channels, side, stride, true)
                       : layers.normed_conv(x, name, channels, side, stride);
    };
    Value x = maxpool2d(relu(conv(inputs[0], "stem", 64, 7, 2)), {.window = {3}, .stride = {2}, .padding = {1}});
    int64_t width = 32;
    for (const int count : {3, 4, 6, 3}) {
      width *= 2;
      for (int index = 0; index < count; ++index) {
        const std::string block = "block" + std::to_string(width) + "." + std::to_string(index);
        const int64_t stride = index == 0 && width > 64 ? 2 : 1;
        const Value shortcut = index == 0 ? conv(x, block + ".shortcut", 4 * width, 1, stride) : x;
        x = relu(conv(relu(conv(x, block + ".conv0", width, 1, 1)), block + ".conv1", width, 3, stride));
        x = relu(conv(x, block + ".conv2", 4 * width, 1, 1) + shortcut);
      }
    }
    return layers.linear(mean(x, {2, 3}), "head", 1000);
  }
};

}  // namespace cotan::cli
