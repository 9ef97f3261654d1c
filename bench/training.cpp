// cotan's side of the training benchmarks: one AdamW step of each model, which networks.py defines for the peers.
#include <cotan/cotan.h>

#include "inputs.h"
#include "layers.h"
#include "measure.h"
#include "terminal.h"

namespace cotan::cli {
namespace {

constexpr int kComparedSteps = 3;  // enough for the gradients and both of AdamW's moments to show in the loss

Value mlp(Layers& layers, Value x) {
  x = relu(layers.linear(x, "hidden", 256));
  return layers.linear(x, "head", 10);
}

Value cnn(Layers& layers, Value x) {
  x = maxpool2d(relu(layers.conv(x, "conv0", 32, 3, 1, true)), {.window = {2}});
  x = maxpool2d(relu(layers.conv(x, "conv1", 64, 3, 1, true)), {.window = {2}});
  x = relu(layers.linear(flatten(x, 1), "hidden", 128));
  return layers.linear(x, "head", 10);
}

Value gpt_mini(Layers& layers, Value x) {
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

Value resnet18(Layers& layers, Value x) {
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

Value tagger(Layers& layers, Value x) {
  for (const char* name : {"layer0", "layer1"}) x = layers.bidirectional_lstm(x, name, 256);
  return layers.linear(x, "head", 16);
}

Value bert(Layers& layers, Value x) {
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

Value to_pixels(const Value& image) { return transpose(image, {0, 2, 3, 1}); }
Value to_image(const Value& pixels) { return transpose(pixels, {0, 3, 1, 2}); }

Value efficientnet(Layers& layers, Value x) {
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

Value convnext(Layers& layers, Value x) {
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

Value unet(Layers& layers, Value x) {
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
};

struct TrainingFlags {
  std::string data;
  std::string output;
  MeasureFlags measure;
};

double step_flops(const Func& model) {
  const Graph graph = model.graph();
  Names trained;
  for (const Graph::Param& param : graph.params()) {
    if (param.trainable) trained.emplace_back(param.name);
  }
  return count_flops(grad_with_loss(graph, trained));
}

void time_steps(const Network& network, const TrainingFlags& flags) {
  flags.measure.check();
  const Session session = flags.measure.shared.session();
  TensorFile data = flags.data.empty() ? TensorFile() : load_tensors(flags.data);
  const auto& [shape, dtype] = network.input;
  data.tensors.emplace("x", is_float(dtype) ? Tensor::normal(shape, 0) : random_integers(shape, network.classes, 0));
  data.tensors.emplace("labels", random_integers(network.labels, network.classes, 1));
  const Feeds batch = {{"x", data.tensors["x"]}, {"labels", data.tensors["labels"]}};

  const double start = now();
  const Func model(network.name, [network, data](Graph& graph) {
    Layers layers(graph, data);
    return network.build(layers, graph.input("x", network.input.shape, network.input.dtype));
  });
  Trainer trainer(model, cross_entropy_loss("labels"), AdamW{.lr = 1e-4},
                  {.device = session.device(), .policy = session.policy(), .threads = session.threads()});
  const auto step = [&] { return trainer.step(batch).loss(); };
  std::vector<double> losses = {step()};
  const double first_result_seconds = now() - start;
  while (losses.size() < kComparedSteps) losses.push_back(step());
  if (!flags.output.empty()) save_tensors({{{"losses", Tensor(losses, {kComparedSteps})}}}, flags.output);
  measure({first_result_seconds, step, [&] { return trainer.profile(batch); }, [&] { return step_flops(model); }},
          flags.measure);
}

Verb verb_for(const Network& network) {
  auto flags = std::make_shared<TrainingFlags>();
  return {.name = network.name,
          .summary = "Time a step on " + to_string(network.input),
          .example = std::string("cotan_bench_training ") + network.name + " --profile trace.json",
          .flags = flags->measure.after({{"--input", &flags->data, "FILE.npz", "x, labels and the first weights"},
                                         {"--output", &flags->output, "FILE.npz", "Where to save the first losses"}}),
          .run = [network, flags] { time_steps(network, *flags); }};
}

std::vector<Verb> all_verbs() {
  return {verb_for({"mlp", mlp, {{128, 784}}, {128}, 10}),
          verb_for({"cnn", cnn, {{64, 1, 28, 28}}, {64}, 10}),
          verb_for({"gpt-mini", gpt_mini, {{8, 128}, DType::I64}, {8, 128}, 256}),
          verb_for({"resnet18", resnet18, {{16, 3, 64, 64}}, {16}, 10}),
          verb_for({"lstm", tagger, {{32, 64, 128}}, {32, 64}, 16}),
          verb_for({"bert", bert, {{8, 96}, DType::I64}, {8}, 4}),
          verb_for({"efficientnet", efficientnet, {{16, 3, 96, 96}}, {16}, 10}),
          verb_for({"convnext", convnext, {{16, 3, 64, 64}}, {16}, 10}),
          verb_for({"unet", unet, {{4, 3, 64, 64}}, {4, 64, 64}, 4})};
}

}  // namespace
}  // namespace cotan::cli

int main(int count, char** words) {
  using namespace cotan::cli;
  return run_command({"cotan_bench_training", "Times one AdamW step.", all_verbs()}, count, words);
}
