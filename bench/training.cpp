// cotan's side of the training benchmarks: one AdamW step of each model.
#include <cotan/cotan.h>

#include "measure.h"
#include "terminal.h"
#include "training_networks.h"

namespace cotan::cli {
namespace {

constexpr int kComparedSteps = 3;  // enough for the gradients and both of AdamW's moments to show in the loss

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
  const TensorFile data = flags.data.empty() ? TensorFile() : load_tensors(flags.data);
  const Feeds batch = network.batch(data);

  const double start = now();
  const Func model = network.func(data);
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
  std::vector<Verb> verbs;
  for (const Network& network : all_networks()) verbs.push_back(verb_for(network));
  return verbs;
}

}  // namespace
}  // namespace cotan::cli

int main(int count, char** words) {
  using namespace cotan::cli;
  return run_command({"cotan_bench_training", "Times one AdamW step.", all_verbs()}, count, words);
}
