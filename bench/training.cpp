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
  return {verb_for({"mlp", mlp, {{128, 784}}, {128}, 10}), verb_for({"cnn", cnn, {{64, 1, 28, 28}}, {64}, 10}),
          verb_for({"gpt-mini", gpt_mini, {{8, 128}, DType::I64}, {8, 128}, 256}),
          verb_for({"resnet18", resnet18, {{16, 3, 64, 64}}, {16}, 10}),
          verb_for({"lstm", tagger, {{32, 64, 128}}, {32, 64}, 16})};
}

}  // namespace
}  // namespace cotan::cli

int main(int count, char** words) {
  using namespace cotan::cli;
  return run_command({"cotan_bench_training", "Times one AdamW step.", all_verbs()}, count, words);
}
