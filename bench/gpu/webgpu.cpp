// Times `gpu` beside `cuda` in true f32, and single layers on `gpu`. It prints the tables of docs/webgpu.md.
#include <cotan/transforms.h>
#include <fmt/core.h>

#include <random>

#include "networks.h"
#include "terminal.h"

namespace cotan::cli {
namespace {

constexpr int kQueuedCalls = 20;  // back to back, with one wait at the end
constexpr double kTolerance = 1e-3;

struct Workload {
  std::string name;
  std::function<Value(Layers&, const Values&)> build;
  Tensor x, labels;  ///< With labels, a call is a step of AdamW.
};

struct Flags {
  std::string only;
  Strings devices;
  double seconds = 1;
  bool profiles = false;
};

struct Timing {
  double first_seconds, seconds;
  std::vector<float> result;  ///< The output, or the loss of the third step.
};

Tensor tokens(const Shape& shape, int64_t vocabulary, unsigned seed) {
  std::mt19937 random(seed);
  const Tensor tensor = Tensor::empty(shape, DType::I64);
  for (int64_t& token : tensor.mutable_data<int64_t>()) token = static_cast<int64_t>(random() % vocabulary);
  return tensor;
}

std::vector<Workload> workloads() {
  const auto product = [](Layers& layers, const Values& x) {
    return matmul(x[0], layers.weight("w", x[0].shape(), 4096));
  };
  const Transformer minilm{6, 384, 12, 30522, false};
  return {{"matmul 4096", product, Tensor::normal({4096, 4096}, 1)},
          {"resnet50, batch 1", ResNet50{true}, Tensor::normal({1, 3, 224, 224}, 1)},
          {"resnet50, batch 32", ResNet50{true}, Tensor::normal({32, 3, 224, 224}, 1)},
          {"minilm, 1 x 128", minilm, tokens({1, 128}, minilm.vocabulary, 1)},
          {"minilm, 32 x 128", minilm, tokens({32, 128}, minilm.vocabulary, 1)},
          {"gpt-mini step, 8 x 128", Transformer{4, 256, 4, 256, true}, tokens({8, 128}, 256, 1),
           tokens({8, 128}, 256, 2)}};
}

/// `queue(count)` makes so many calls, and waits for the last.
double median_seconds(const std::function<void(int)>& queue, double seconds) {
  std::vector<double> times;
  for (const double end = now() + seconds; now() < end || times.size() < 3;) {
    const double start = now();
    queue(kQueuedCalls);
    times.push_back((now() - start) / kQueuedCalls);
  }
  std::ranges::sort(times);
  return times[times.size() / 2];
}

void print_profile(const Plan& plan) {
  for (const Plan::Step& step : plan.steps) {
    Strings operands;
    for (const TensorType& type : step.operands) operands.push_back(to_string(type));
    print(fmt::format("{:.1f} us\t{}\t{}", step.seconds * 1e6, step.kernel, join(operands, " ")));
  }
}

Timing time_on(Device device, const Workload& workload, const Flags& flags) {
  Feeds batch{{"x", workload.x.to(device)}};
  const TensorFile no_weights;
  const Func model(workload.name, [&](Graph& graph) {
    Layers layers(graph, no_weights);
    return workload.build(layers, {graph.input("x", workload.x.shape(), workload.x.dtype())});
  });
  const Graph graph = model.graph();
  const double start = now();
  if (workload.labels) {
    batch.push_back({"labels", workload.labels.to(device)});
    Trainer trainer(model, cross_entropy_loss("labels"), AdamW{.lr = 1e-4}, {.device = device});
    const auto queue = [&](int count) {
      while (--count > 0) trainer.step(batch);
      return static_cast<float>(trainer.step(batch).loss());
    };
    queue(1);
    Timing timing{.first_seconds = now() - start, .result = {queue(2)}};
    timing.seconds = median_seconds(queue, flags.seconds);
    if (flags.profiles) print_profile(trainer.profile(batch));
    return timing;
  }
  const CompiledGraph compiled = Session(device).compile(graph);
  const std::vector<Tensor> outputs = compiled.run(batch);
  const auto wait = [&] { outputs[0].reshape({outputs[0].element_count()}).rows(0, 1).to(Device::Cpu); };
  wait();
  Timing timing{.first_seconds = now() - start, .result = outputs[0].to_vector<float>()};
  const auto queue = [&](int count) {
    while (count-- > 0) compiled.run(batch, outputs);
    wait();
  };
  timing.seconds = median_seconds(queue, flags.seconds);
  if (flags.profiles) print_profile(compiled.profile(batch));
  return timing;
}

/// The largest, as a share of the largest value.
double difference(const std::vector<float>& a, const std::vector<float>& b) {
  double error = 0, scale = 0;
  for (size_t index = 0; index < a.size(); ++index) {
    if (!std::isfinite(a[index] - b[index])) return HUGE_VAL;
    error = std::max<double>(error, std::abs(a[index] - b[index]));
    scale = std::max<double>(scale, std::abs(b[index]));
  }
  return error / scale;
}

void compare(const Flags& flags) {
  const Strings names = flags.devices.empty() ? Strings{"gpu", "cuda"} : flags.devices;
  if (names.size() != 2) throw UsageError("give --device twice, or not at all");
  print(fmt::format("| Workload | {}, ms | {}, ms | Speed | First result, s | Difference |", names[0], names[1]));
  print("|---|--:|--:|--:|--:|--:|");
  for (const Workload& workload : workloads()) {
    if (!workload.name.starts_with(flags.only)) continue;
    const Timing ours = time_on(parse_device(names[0]), workload, flags);
    const Timing theirs = time_on(parse_device(names[1]), workload, flags);
    const double error = difference(ours.result, theirs.result);
    print(fmt::format("| {} | {:.3g} | {:.3g} | {:.2f} | {:.1f} / {:.1f} | {:.0e} |", workload.name, ours.seconds * 1e3,
                      theirs.seconds * 1e3, theirs.seconds / ours.seconds, ours.first_seconds, theirs.first_seconds,
                      error));
    if (!(error <= kTolerance)) throw Error(ErrorKind::Internal, "the two devices' results differ");
  }
}

/// Images are channels-last, as they are within a network.
struct Layer {
  std::string name;
  std::function<Value(const Values&)> build;
  std::vector<Shape> inputs;
};

std::vector<Layer> single_layers() {
  const auto attending = [](MaskKind mask) {
    return [=](const Values& x) { return attention(x[0], x[1], x[2], AttentionLayout::BSHD, mask); };
  };
  const auto on_image = [](const std::function<Value(const Value&, const Values&)>& layer) {
    return [=](const Values& x) { return transpose(layer(transpose(x[0], {0, 3, 1, 2}), x), {0, 2, 3, 1}); };
  };
  const auto convolving = [&](const ConvOptions& options) {
    return on_image([=](const Value& image, const Values& x) { return conv(image, x[1], options); });
  };
  const auto widening = on_image(
      [](const Value& image, const Values& x) { return conv_transpose(image, x[1], {.stride = {2}, .padding = {1}}); });
  const auto thrice = [](const Shape& shape) { return std::vector(3, shape); };
  return {
      {"matmul, 4096 on each side", [](const Values& x) { return matmul(x[0], x[1]); }, {{4096, 4096}, {4096, 4096}}},
      {"conv 3x3, 32x28x28x128", convolving({.padding = {1}}), {{32, 28, 28, 128}, {128, 128, 3, 3}}},
      {"conv 4x4 transposed, 16x32x32x256", widening, {{16, 32, 32, 256}, {256, 128, 4, 4}}},
      {"conv 7x7 depthwise, 32x56x56x96",
       convolving({.padding = {3}, .groups = 96}),
       {{32, 56, 56, 96}, {96, 1, 7, 7}}},
      {"attention, 4x2048x12x64", attending(MaskKind::None), thrice({4, 2048, 12, 64})},
      {"attention causal, 4x2048x12x64", attending(MaskKind::Causal), thrice({4, 2048, 12, 64})},
      {"attention causal, 1x4096x16x128", attending(MaskKind::Causal), thrice({1, 4096, 16, 128})}};
}

/// By the device's own clock: the best of some runs.
void time_layers(const std::string& only, DType dtype) {
  constexpr int kRuns = 7;
  print("| Layer with its gradients | ms | TFLOP/s | Working memory, MiB |");
  print("|---|--:|--:|--:|");
  for (const Layer& layer : single_layers()) {
    if (!layer.name.starts_with(only)) continue;
    Graph forward;
    Values inputs;
    for (const Shape& shape : layer.inputs)
      inputs.push_back(forward.input(fmt::format("x{}", inputs.size()), shape, dtype));
    forward.set_outputs({layer.build(inputs)});
    const Graph graph = grad_with_loss(forward, Names(inputs.begin(), inputs.end()));
    Feeds feeds;
    for (const Graph::Input& input : graph.inputs())
      feeds.push_back({input.name, Tensor::full(graph.type(input.id).shape, 0.125, dtype).to(Device::Gpu)});
    const CompiledGraph compiled = Session(Device::Gpu).compile(graph);
    double best = HUGE_VAL, flops = 0;
    for (const Plan::Step& step : compiled.plan().steps) flops += step.flops;
    for (int run = 0; run < kRuns; ++run) {
      const Plan::Step last = compiled.profile(feeds).steps.back();
      best = std::min(best, last.start_seconds + last.seconds);
    }
    print(fmt::format("| {} | {:.3g} | {:.1f} | {} |", layer.name, best * 1e3, flops / best / 1e12,
                      compiled.plan().arena_bytes >> 20));
  }
}

Verb layers_verb() {
  struct LayerFlags {
    std::string only, type = "f32";
  };
  auto flags = std::make_shared<LayerFlags>();
  return {.name = "layers",
          .summary = "Time single layers with their gradients on gpu",
          .example = "cotan_bench_webgpu layers --only attention --type f16",
          .flags = {{"--only", &flags->only, "NAME", "The layers whose names start so"},
                    {"--type", &flags->type, "", "Of all their tensors", false, {"f32", "f16"}}},
          .run = [flags] { time_layers(flags->only, flags->type == "f16" ? DType::F16 : DType::F32); }};
}

Verb compare_verb() {
  auto flags = std::make_shared<Flags>();
  return {.name = "compare",
          .summary = "Time each workload on two devices, whose results must agree",
          .example = "cotan_bench_webgpu compare --only minilm",
          .flags = {{"--only", &flags->only, "NAME", "The workloads whose names start so"},
                    {"--device", &flags->devices, "DEVICE", "Twice (default gpu and cuda)"},
                    {"--seconds", &flags->seconds, "S", "For each timing"},
                    {"--profile", &flags->profiles, "", "List each step with its time"}},
          .run = [flags] { compare(*flags); }};
}

}  // namespace
}  // namespace cotan::cli

int main(int count, char** words) {
  using namespace cotan::cli;
  return run_command({"cotan_bench_webgpu", "Times WebGPU beside CUDA.", {compare_verb(), layers_verb()}}, count,
                     words);
}
