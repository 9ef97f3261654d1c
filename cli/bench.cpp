// cotan bench: times a model's inference, or a whole training step.
#include <cotan/onnx.h>
#include <cotan/trainer.h>
#include <fmt/core.h>

#include "inputs.h"
#include "measure.h"
#include "terminal.h"

namespace cotan::cli {
namespace {

constexpr const char* kLabels = "made-up labels";

struct BenchFlags {
  std::string model;
  Strings inputs;
  bool train = false;
  MeasureFlags measure;
};

/// A class for each row of the first output.
Tensor made_up_labels(const Func& model, Feeds feeds) {
  // A trainer takes a model with a fixed batch over any number of rows, but its graph only knows the one size.
  int64_t copies = 1;
  for (const InputSpec& input : model.inputs()) {
    Feed* feed = find_named(feeds, input.name);
    if (!feed || input.shape.empty() || input.shape[0].is_dynamic) continue;
    const Tensor data = feed->value.tensor;
    const int64_t fixed = input.shape[0].size;
    if (data.shape().rank() == 0 || fixed == 0 || data.shape()[0] <= fixed) continue;
    copies = data.shape()[0] / fixed;
    feed->value = data.rows(0, fixed);
  }
  const Graph graph = model.graph(feeds);
  const TensorType& logits = graph.type(graph.outputs().at(0).id);
  if (logits.shape.rank() == 0 || logits.shape[-1] == 0) {
    throw Error(ErrorKind::InvalidArgument,
                fmt::format("--train takes the first output's last axis for classes, but it is {}", to_string(logits)));
  }
  Ints sizes(logits.shape.begin(), logits.shape.end() - 1);
  if (!sizes.empty()) sizes[0] *= copies;
  return random_integers(sizes, logits.shape[-1], /*seed=*/0);
}

void bench(const BenchFlags& flags) {
  const Session session = flags.measure.shared.session();
  const double opened = now();
  const Func model = load_onnx(flags.model);
  const double load_seconds = now() - opened;
  Feeds feeds = complete_inputs(read_inputs(flags.inputs, model), model, flags.measure.shared.shapes);
  if (flags.train) feeds.push_back({kLabels, made_up_labels(model, feeds)});

  const double start = now() - load_seconds;
  if (flags.train) {
    Trainer trainer(model, cross_entropy_loss(kLabels), AdamW{.lr = 1e-4},
                    {.device = session.device(), .policy = session.policy(), .threads = session.threads()});
    const auto step = [&] { trainer.step(feeds).loss(); };
    step();
    return measure({now() - start, step, [&] { return trainer.profile(feeds); }}, flags.measure);
  }
  const Graph graph = model.graph(feeds);
  const CompiledGraph compiled = session.compile(graph);
  const auto run = [&] { compiled.run(feeds); };
  run();
  measure({now() - start, run, [&] { return compiled.profile(feeds); }, [&] { return count_flops(graph); }},
          flags.measure);
}

}  // namespace

Verb bench_verb() {
  auto flags = std::make_shared<BenchFlags>();
  const Flag train{"--train", &flags->train, "", "Time an AdamW step, with cross-entropy against made-up labels"};
  return {.name = "bench",
          .summary = "Time a model's inference, or a training step",
          .example = "cotan bench model.onnx --shape input_ids=1x128 --profile trace.json",
          .flags = flags->measure.after({model_argument(flags->model), input_flag(flags->inputs), train}),
          .run = [flags] { bench(*flags); }};
}

}  // namespace cotan::cli
