// cotan bench: times a model's inference, a whole training step, or generating.
#include <cotan/noise.h>
#include <cotan/output_files.h>
#include <cotan/stages.h>
#include <cotan/trainer.h>
#include <fmt/core.h>

#include "bench_generation.h"
#include "inputs.h"
#include "measure.h"
#include "terminal.h"

namespace cotan::cli {
namespace {

constexpr const char* kLabels = "the labels";
constexpr const char* kLosses = "losses";

struct BenchFlags {
  std::string model, target, loss = "cross-entropy", output;
  Strings inputs;
  bool train = false, update_statistics = false;
  int64_t steps = 1, lora_rank = 0;
  TokenBenchFlags tokens;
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

bool runs_behind_host(Device device) {
  return device.kind != DeviceKind::Cpu && device.kind != DeviceKind::Reference && device.kind != DeviceKind::Ane;
}

Feeds on_device(Feeds feeds, Device device) {
  if (!runs_behind_host(device)) return feeds;
  for (Feed& feed : feeds) feed.value = feed.value.tensor.to(device);
  return feeds;
}

/// `finish` does the same work as `start`, and then waits for it.
Workload repeated(Device device, const std::function<void()>& start, const std::function<void()>& finish) {
  const int64_t repeats = runs_behind_host(device) ? kQueuedCalls : 1;
  const auto call = [=] {
    for (int64_t index = 1; index < repeats; ++index) start();
    finish();
  };
  return {.call = call, .repeats = repeats};
}

Feeds read_batch(const BenchFlags& flags, const Func& model) {
  Feeds feeds = read_inputs(flags.inputs, model), labels;
  if (!flags.target.empty()) {
    const Feed* target = find_named(feeds, flags.target);
    if (!target) throw UsageError(fmt::format("--target is \"{}\", but no --input has such an entry", flags.target));
    labels = {{kLabels, target->value}};
    const std::vector<InputSpec> inputs = model.inputs();
    if (!find_named(inputs, flags.target)) feeds.erase(feeds.begin() + (target - feeds.data()));
  }
  feeds = complete_inputs(feeds, model, flags.measure.shared.shapes);
  if (flags.train) feeds.push_back(labels.empty() ? Feed{kLabels, made_up_labels(model, feeds)} : labels[0]);
  return feeds;
}

void bench_training(const BenchFlags& flags, const Func& model, Feeds batch, double start) {
  const Session session = flags.measure.shared.session();
  std::erase_if(batch, [](const Feed& feed) { return feed.name == kSeedInput; });  // a trainer has its own
  batch = on_device(std::move(batch), session.device());
  Trainer trainer(model, flags.loss == "mse" ? mse_loss(kLabels) : cross_entropy_loss(kLabels), AdamW{.lr = 1e-4},
                  {.device = session.device(),
                   .policy = session.policy(),
                   .threads = session.threads(),
                   .lora = {.rank = flags.lora_rank},
                   .update_statistics = flags.update_statistics});
  Workload workload = repeated(session.device(), [&] { trainer.step(batch); }, [&] { trainer.step(batch).loss(); });
  workload.profile = [&] { return trainer.profile(batch); };
  if (const Feed* tokens = find_named(batch, "input_ids")) workload.tokens = tokens->value.tensor.element_count();
  std::vector<double> losses{trainer.step(batch).loss()};
  workload.first_result_seconds = now() - start;
  while (std::ssize(losses) < flags.steps) losses.push_back(trainer.step(batch).loss());
  if (!flags.output.empty())
    save_tensors_as(FileKind::Results, {{{kLosses, Tensor(losses, {flags.steps})}}}, flags.output);
  measure(workload, flags.measure);
}

TensorFile named_tensors(const Results& outputs) {
  TensorFile file;
  for (size_t index = 0; index < outputs.size(); ++index) file.tensors[outputs.names()[index]] = outputs[index];
  return file;
}

void bench_inference(const BenchFlags& flags, const Func& model, Feeds feeds, double start) {
  const Session session = flags.measure.shared.session();
  // A model whose shapes depend on its data has no one graph, and runs in stages.
  const std::optional<Graph> graph = static_graph(model, feeds);
  if (!graph && flags.inputs.empty())
    say("Its shapes depend on its data, so its time does too; --input gives real data.");
  const std::optional<CompiledGraph> compiled = graph ? std::optional(session.compile(*graph)) : std::nullopt;
  feeds = on_device(std::move(feeds), session.device());
  const auto run = [&] { return compiled ? compiled->run(feeds) : model.run_on(session, feeds); };
  const auto fetch = [&] {
    Results outputs = run();
    for (Tensor& output : outputs) output = output.to(Device::Cpu);
    return outputs;
  };
  Workload workload = repeated(session.device(), run, fetch);
  workload.profile = [&] { return compiled ? compiled->profile(feeds) : profile(model, session, feeds); };
  workload.count_flops = [&] { return graph ? count_flops(*graph) : count_flops(model.graph(feeds)); };
  TensorFile first = named_tensors(fetch());
  workload.first_result_seconds = now() - start;
  if (!flags.output.empty()) save_tensors_as(FileKind::Results, first, flags.output);
  first = {};
  measure(workload, flags.measure);
}

void bench(const BenchFlags& flags) {
  if (!flags.train && (!flags.target.empty() || flags.update_statistics || flags.steps > 1))
    throw UsageError("--target, --update-statistics and --steps need --train");
  require_usage(flags.train || flags.lora_rank == 0, "--lora needs --train");
  if (flags.loss == "mse" && flags.target.empty()) throw UsageError("--loss mse needs --target");
  const bool has_own_data = !flags.inputs.empty() || !flags.measure.shared.shapes.empty() || !flags.output.empty();
  require_usage(!flags.tokens.is_wanted() || !(flags.train || has_own_data),
                "--prompt and --generate take no --train, --input, --shape or --output");
  flags.tokens.check();
  flags.measure.check();
  if (flags.tokens.is_wanted()) return bench_generation(flags.model, flags.tokens, flags.measure);
  RunFiles files = files_read(flags.model, flags.inputs);
  files.writes("--output", flags.output);
  files.writes("--profile", flags.measure.profile);
  if (flags.train && !flags.output.empty()) check_output(flags.output, {FileKind::Results, {kLosses}});
  const double opened = now();
  const Func model = load_model(flags.model, flags.measure.shared.for_model());
  const double load_seconds = now() - opened;
  Feeds feeds = read_batch(flags, model);
  (flags.train ? bench_training : bench_inference)(flags, model, std::move(feeds), now() - load_seconds);
}

}  // namespace

Verb bench_verb() {
  auto flags = std::make_shared<BenchFlags>();
  const std::vector<Flag> own = {
      model_argument(flags->model),
      input_flag(flags->inputs),
      flags->measure.shared.cut_flag(),
      {"--train", &flags->train, "", "Time an AdamW step"},
      {"--lora", &flags->lora_rank, "RANK", "Train low-rank updates in place of the weights", false, {}, 1},
      {"--target", &flags->target, "NAME", "The entry of --input to predict (default made-up classes)"},
      {"--loss", &flags->loss, "", "The loss on the model's first output", false, {"cross-entropy", "mse"}},
      {"--update-statistics", &flags->update_statistics, "", "Let batch norm use and follow the batch's statistics"},
      {"--steps", &flags->steps, "N", "Training steps before the timed ones", false, {}, 1},
      {"--output", &flags->output, "FILE", "A .npz or .safetensors file for the outputs, or those steps' losses"}};
  return {.name = "bench",
          .summary = "Time a model's inference, a training step, or generating",
          .example = "cotan bench model.onnx --shape input_ids=1x128 --profile trace.json",
          .flags = flags->measure.after(flags->tokens.after(own)),
          .run = [flags] { bench(*flags); }};
}

}  // namespace cotan::cli
