// cotan's side of the GPU benchmarks, whose networks gpu_networks.py defines for the peers. compare.py and lora.py
// start all.
#include <cotan/adapters.h>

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
  std::string weights, batch, output, factors, precision = "mixed-bf16";
  int64_t compared_steps = 3, rank = 16;
};

/// A run or a training step. What it gives waits for the card, and fetches the result or the loss.
using Call = std::function<std::function<Tensor()>()>;

struct Prepared {
  Call call;
  std::function<Plan()> profile;
  std::function<double()> count_flops;
  bool trains = true;
};

/// Reads the files, and gives what opens the model and compiles it.
using Opener = std::function<std::function<Prepared()>(const Flags&, const Feeds& batch, const Session&)>;

Prepared training(const std::shared_ptr<Trainer>& trainer, const Feeds& batch, std::function<double()> flops) {
  return {[=] { return [result = trainer->step(batch)] { return Tensor::full({}, result.loss()); }; },
          [=] { return trainer->profile(batch); }, std::move(flops)};
}

Prepared prepare_lora(const Flags& flags, const Feeds& batch, const Session& session) {
  const auto trainer = std::make_shared<Trainer>(
      load_model(flags.weights), next_token_loss("labels"), AdamW{.lr = 1e-4},
      TrainerOptions{.device = Device::Cuda, .policy = session.policy(), .lora = {.rank = flags.rank}});
  trainer->prepare(batch);
  TensorFile factors;
  for (const auto& [weight, update] : trainer->adapter().updates) factors.tensors[weight] = update.a;
  if (!flags.factors.empty()) save_tensors(factors, flags.factors);
  return training(trainer, batch, [=] { return count_flops(trainer->step_graph(batch)); });
}

Prepared prepare(const Network& network, const TensorFile& weights, const Feeds& batch, const Session& session) {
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
            [=] { return compiled.profile(batch); }, flops, false};
  }
  const Loss loss = is_float(batch.back().value.tensor.dtype()) ? mse_loss("labels") : cross_entropy_loss("labels");
  const auto trainer = std::make_shared<Trainer>(model, loss, AdamW{.lr = 1e-4},
                                                 TrainerOptions{.device = Device::Cuda, .policy = session.policy()});
  return training(trainer, batch, flops);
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

void serve(const Opener& open, const Flags& flags) {
  const TensorFile data = load_tensors(flags.batch);
  Feeds batch;  // on the card, since PyTorch's clock also starts with that open
  for (const char* name : {"x", "condition", "input_ids", "position_ids", "labels"})
    if (data.tensors.contains(name)) batch.push_back({name, data.tensors.at(name).to(Device::Cuda)});
  const auto compile = open(flags, batch, Session(Device::Cuda).with_policy(parse_policy(flags.precision)));
  const double start = now();
  const auto [call, profile, flops, trains] = compile();
  std::vector<float> results = call()().to_vector<float>();
  const double first_seconds = now() - start;
  while (trains && std::ssize(results) < flags.compared_steps) results.push_back(call()().item<float>());
  save_tensors({{{"results", Tensor(results, {std::ssize(results)})}}}, flags.output);
  std::cout << first_seconds << '\n' << std::flush;
  for (std::string line; std::getline(std::cin, line);) {
    if (line == "profile") print_profile(profile());
    const bool is_number = line != "profile" && line != "flops";
    std::cout << (is_number ? median_seconds(call, std::stod(line)) : flops()) << '\n' << std::flush;
  }
}

Verb verb_for(const char* name, const Opener& open) {
  auto flags = std::make_shared<Flags>();
  return {.name = name,
          .summary = "Answer a number of seconds with the time of a call, and `flops` or `profile` with its FLOPs",
          .example = std::string("echo 2 | cotan_bench_gpu ") + name + " --input batch.safetensors --output first.npz",
          .flags = {{"--input", &flags->batch, "FILE", "The batch"},
                    {"--weights", &flags->weights, "FILE", "The first weights (default seeded ones)"},
                    {"--output", &flags->output, "FILE.npz", "Where to save the result, or the first losses"},
                    {"--precision", &flags->precision, "POLICY", "As for the cotan command"},
                    {"--steps", &flags->compared_steps, "N", "How many losses to save"},
                    {"--rank", &flags->rank, "N", "LoRA's rank"},
                    {"--factors", &flags->factors, "FILE", "Where to save LoRA's first values"}},
          .run = [open, flags] { serve(open, *flags); }};
}

Verb verb_for(const Network& network) {
  return verb_for(network.name, [=](const Flags& flags, const Feeds& batch, const Session& session) {
    const TensorFile weights = flags.weights.empty() ? TensorFile() : load_tensors(flags.weights);
    return [=] { return prepare(network, weights, batch, session); };
  });
}

std::vector<Verb> all_verbs() {
  return {verb_for({"mlp", mlp}),
          verb_for({"gpt-mini", Transformer{4, 256, 4, 256, true}}),
          verb_for({"gpt2", Transformer{12, 768, 12, 50304, true}}),
          verb_for({"resnet50", ResNet50{false}}),
          verb_for({"dit", dit}),
          verb_for({"resnet50-inference", ResNet50{true}, false}),
          verb_for({"minilm-inference", Transformer{6, 384, 12, 30522, false}, false}),
          verb_for("lora", [](const Flags& flags, const Feeds& batch, const Session& session) {
            return [=] { return prepare_lora(flags, batch, session); };
          })};
}

}  // namespace
}  // namespace cotan::cli

int main(int count, char** words) {
  using namespace cotan::cli;
  return run_command({"cotan_bench_gpu", "Times the GPU workloads.", all_verbs()}, count, words);
}
