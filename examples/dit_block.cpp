// One block of a diffusion transformer, with adaptive norm, learns to tell the noise that was added to a signal.
#include <cotan/cotan.h>

#include <cmath>
#include <cstdio>

using namespace cotan;

namespace {

constexpr int64_t kBatch = 16, kTokens = 16, kChannels = 4, kWidth = 64, kHeads = 4;

/// With `gain` 0 the layer starts as zero, so that the block starts as the identity.
Value linear(const Value& x, const std::string& name, int64_t size, double gain = 1) {
  const int64_t inputs = x.shape()[-1];
  const Tensor initial = Tensor::normal({inputs, size}, std::hash<std::string>()(name), gain / std::sqrt(inputs));
  return matmul(x, x.graph().param(name, initial)) + x.graph().param(name + ".bias", Tensor::zeros({size}));
}

/// `x` is [batch, tokens, width], and `condition` is [batch, 1, width].
Value dit_block(Value x, const Value& condition) {
  const Values m = split(linear(silu(condition), "modulation", 6 * kWidth, 0), Ints(6, kWidth), -1);
  const Value qkv = linear(ada_layer_norm(x, m[0], m[1]), "qkv", 3 * kWidth);
  const Values heads = split(reshape(qkv, {-1, kTokens, 3 * kHeads, kWidth / kHeads}), Ints(3, kHeads), 2);
  x = x + m[2] * linear(reshape_like(attention(heads[0], heads[1], heads[2], AttentionLayout::BSHD), x), "mix", kWidth);
  return x + m[5] * linear(gelu_tanh(linear(ada_layer_norm(x, m[3], m[4]), "up", 4 * kWidth)), "down", kWidth);
}

/// Draws a noise level and noise for each sample, and gives the prediction and the truth.
Values denoise(Graph& g) {
  const Value clean = g.input("clean", {Dim("batch"), kTokens, kChannels});
  const Value level = random_uniform(random_key(g, "level"), {clean.shape()[0], 1, 1});
  const Value noise = random_normal(random_key(g, "noise"), clean.shape());
  const Value noisy = clean * sqrt(1 - level) + noise * sqrt(level);
  const Value condition = linear(sin(level * (g.iota({kWidth}, 0, DType::F32) * 0.2)), "level", kWidth);
  const Value tokens = linear(noisy, "embed", kWidth) + g.param("positions", Tensor::normal({kTokens, kWidth}, 1, 0.1));
  return {linear(dit_block(tokens, condition), "unembed", kChannels, 0), noise};
}

/// Samples whose tokens are all alike, which only attention can exploit.
Feeds batch(uint64_t seed) {
  const std::vector<float> values = Tensor::normal({kBatch, kChannels}, seed).to_vector<float>();
  std::vector<float> clean;
  for (int64_t i = 0; i < kBatch * kTokens * kChannels; ++i) {
    clean.push_back(values[i / (kTokens * kChannels) * kChannels + i % kChannels]);
  }
  return {{"clean", Tensor(clean, {kBatch, kTokens, kChannels})}};
}

}  // namespace

int main() try {
  const Loss squared_error("squared error", [](Graph&, const Values& out) { return pow(out[0] - out[1], 2); });
  Trainer trainer(Func("dit", denoise), squared_error, AdamW{.lr = 3e-3}, {.clip_norm = 1});
  const double before = trainer.evaluate(batch(0)).loss;
  for (int step = 1; step <= 200; ++step) trainer.step(batch(step));
  const double after = trainer.evaluate(batch(0)).loss;
  std::printf("held-out squared error: %.3f before, %.3f after\n", before, after);
  return after < 0.3 * before ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
