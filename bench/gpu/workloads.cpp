// cotan's side of the GPU benchmarks, whose networks gpu_networks.py defines for the peers. compare.py starts all.
#include <iostream>

#include "inputs.h"
#include "measure.h"
#include "networks.h"
#include "terminal.h"

namespace cotan::cli {
namespace {

struct Network {
  const char* name;
  std::function<Value(Layers&, const Values&)> build;
  bool trains = true;
};

struct Flags {
  std::string weights, batch, output, precision = "mixed-bf16";
  int64_t compared_steps = 3;
};

/// A run or a training step. What it gives waits for the card, and fetches the result or the loss.
using Call = std::function<std::function<Tensor()>()>;

struct Prepared {
  Call call;
  std::function<Plan()> profile;
  std::function<double()> count_flops;
};

Prepared prepare(const Network& network, const TensorFile& weights, const TensorFile& data, const Session& session) {
  Feeds batch;
  for (const char* name : {"x", "condition", "labels"})
    if (data.tensors.contains(name)) batch.push_back({name, data.tensors.at(name).to(Device::Cuda)});
  const Func model(network.name, [=](Graph& graph) {
    Values inputs;
    for (const auto& [name, value] : batch)
      if (name != "labels") inputs.push_back(graph.input(name, value.tensor.shape(), value.tensor.dtype()));
    Layers layers(graph, weights);
    const Value result = network.build(layers, inputs);
    for (const auto& [name, tensor] : weights.tensors)
      if (tensor.shape().rank() == 1) graph.bind(name, tensor);  // which the layers only fill
    return result;
  });
  // Each product of the forward pass has two in the backward pass.
  const auto flops = [=] { return count_flops(model.graph()) * (network.trains ? 3 : 1); };
  if (!network.trains) {
    const CompiledGraph compiled = session.compile(model.graph());
    return {[=] { return [result = compiled.run(batch)[0]] { return result.to(Device::Cpu); }; },
            [=] { return compiled.profile(batch); }, flops};
  }
  const Loss loss = is_float(batch.back().value.tensor.dtype()) ? mse_loss("labels") : cross_entropy_loss("labels");
  const auto trainer = std::make_shared<Trainer>(model, loss, AdamW{.lr = 1e-4},
                                                 TrainerOptions{.device = Device::Cuda, .policy = session.policy()});
  return {[=] { return [result = trainer->step(batch)] { return Tensor::full({}, result.loss()); }; },
          [=] { return trainer->profile(batch); }, flops};
}

double median_seconds(const Call& call, double seconds) {
  std::vector<double> times;
  for (const double end = now() + seconds; now() < end || times.empty();) {
    const double start = now();
    for (int64_t index = 1; index < kQueuedCalls; ++index) call();
    call()();
    times.push_back((now() - start) / kQueuedCalls);
  }
  std::ranges::sort(times);
  return times[times.size() / 2];
}

void print_profile(const Plan& plan) {
  for (const Plan::Step& step : plan.steps) {
    std::cerr << step.seconds * 1e6 << " us\t" << step.kernel << "\t";
    for (const TensorType& type : step.operands) std::cerr << to_string(type) << " ";
    std::cerr << "->";
    for (const TensorType& type : step.results) std::cerr << " " << to_string(type);
    std::cerr << "\n";
  }
}

void serve(const Network& network, const Flags& flags) {
  const TensorFile batch = load_tensors(flags.batch);
  const TensorFile weights = flags.weights.empty() ? TensorFile() : load_tensors(flags.weights);
  Tensor::zeros({}).to(Device::Cuda);  // PyTorch's clock also starts with the card open
  const double start = now();
  const auto [call, profile, flops] =
      prepare(network, weights, batch, Session(Device::Cuda).with_policy(parse_policy(flags.precision)));
  std::vector<float> results = call()().to_vector<float>();
  const double first_seconds = now() - start;
  while (network.trains && std::ssize(results) < flags.compared_steps) results.push_back(call()().item<float>());
  save_tensors({{{"results", Tensor(results, {std::ssize(results)})}}}, flags.output);
  std::cout << first_seconds << '\n' << std::flush;
  for (std::string line; std::getline(std::cin, line);) {
    if (line == "profile") print_profile(profile());
    const bool is_number = line != "profile" && line != "flops";
    std::cout << (is_number ? median_seconds(call, std::stod(line)) : flops()) << '\n' << std::flush;
  }
}

Verb verb_for(const Network& network) {
  auto flags = std::make_shared<Flags>();
  return {.name = network.name,
          .summary = "Answer a number of seconds with the time of a call, and `flops` or `profile` with its FLOPs",
          .example =
              std::string("echo 2 | cotan_bench_gpu ") + network.name + " --input batch.safetensors --output first.npz",
          .flags = {{"--input", &flags->batch, "FILE", "The batch"},
                    {"--weights", &flags->weights, "FILE", "The first weights (default seeded ones)"},
                    {"--output", &flags->output, "FILE.npz", "Where to save the result, or the first losses"},
                    {"--precision", &flags->precision, "POLICY", "As for the cotan command"},
                    {"--steps", &flags->compared_steps, "N", "How many losses to save"}},
          .run = [network, flags] { serve(network, *flags); }};
}

std::vector<Verb> all_verbs() {
  return {verb_for({"mlp", mlp}),
          verb_for({"gpt-mini", Transformer{4, 256, 4, 256, true}}),
          verb_for({"gpt2", Transformer{12, 768, 12, 50304, true}}),
          verb_for({"resnet50", ResNet50{false}}),
          verb_for({"dit", dit}),
          verb_for({"resnet50-inference", ResNet50{true}, false}),
          verb_for({"minilm-inference", Transformer{6, 384, 12, 30522, false}, false})};
}

}  // namespace
}  // namespace cotan::cli

int main(int count, char** words) {
  using namespace cotan::cli;
  return run_command({"cotan_bench_gpu", "Times the GPU workloads.", all_verbs()}, count, words);
}
