// Runs the operations one by one the first time, and from then on as one CUDA graph in which branches overlap.
// A call that no graph can hold cuts it in two.
#include "backends/cuda/executable.h"

#include "backends/cuda/capture.h"
#include "backends/cuda/dependencies.h"
#include "backends/cuda/dialect.h"

namespace cotan::cuda {
namespace {

// So many sets of parameters can take turns without a new capture, or as many as have so many operations together.
constexpr size_t kFewestReplays = 4, kMostReplayedOperations = 4096, kMostReplays = 64;
constexpr size_t kBytesPerOperation = 8192;  // about what the driver keeps for a graph's node

/// The arena and then each parameter.
using Addresses = std::vector<char*>;

char* address_of(const Tensor& tensor) { return static_cast<char*>(const_cast<void*>(tensor.raw())); }

class CudaExecutable : public Executable {
 public:
  CudaExecutable(const Graph& graph, Card& card, const Setting& setting)
      : card_(card),
        queue_(per_card<Queue>(card)),
        lowered_(lower_graph(graph, setting)),
        demand_(queue_, lowered_.plan.arena_bytes, lowered_.places),
        checks_(std::make_shared<std::vector<IndexCheck>>(std::move(lowered_.checks))),
        bundles_(find_bundles(lowered_)),
        bundled_kernels_(bundles_.size()) {
    load_kernels(setting.facts);
    stretches_ = find_stretches();
    for (Tensor& constant : lowered_.constants) constant = on_card(constant);
    if (lowered_.counter_bytes > 0)
      counters_ = on_card(Tensor::zeros({static_cast<int64_t>(lowered_.counter_bytes)}, DType::U8));
    // What follows no step follows the copy of the inputs, which steps take to be steady.
    for (const Bundle& bundle : bundles_)
      for (const int index : bundle.operations)
        operations_[index].operation.launch.starts_early &= !bundle.dependencies.empty();
  }

  void run(const Call& call) const override {
    std::vector<Tensor> realigned;
    Addresses addresses{nullptr};
    addresses.reserve(1 + call.params.size());
    for (const Tensor& param : call.params) {
      // Only a slice of the caller's memory can be out of line, and such a parameter is never written.
      const bool is_aligned = reinterpret_cast<uintptr_t>(param.raw()) % kAlignment == 0;
      addresses.push_back(address_of(is_aligned ? param : realigned.emplace_back(on_card(param))));
    }
    if (call.profile || !Queue::is_round_trip(call.inputs, call.outputs, lowered_.places))
      return enqueue(call, std::move(addresses));
    Queue::Turn turn(demand_);
    addresses[0] = turn.arena();
    turn.round_trip(call.inputs, call.outputs, lowered_.places, checks_,
                    [&] { replay({std::move(addresses), /*is_round_trip=*/true}, turn); });
  }

  Plan plan() const override { return lowered_.plan; }

  size_t resident_bytes() const override {
    size_t bytes = operations_.size() * kBytesPerOperation;
    for (const Tensor& constant : lowered_.constants) bytes += constant.byte_count();
    for (const auto& kernel : kernels_) bytes += kernel->code_bytes;
    return bytes;
  }

 private:
  struct Loaded {
    Operation& operation;
    size_t step;
    Function kernel = nullptr;
  };
  /// All that can differ between runs.
  struct Run {
    Addresses addresses;
    bool is_round_trip = false;

    bool operator==(const Run&) const = default;
  };
  struct Replay {
    Run run;
    std::vector<Owned<ReadyGraph>> graphs;  // one for each stretch, made when the run comes a second time
  };
  /// Bundles that one graph can hold. The one at `end`, if any, is a call that none can.
  struct Stretch {
    int begin, end;
  };

  std::vector<Stretch> find_stretches() const {
    std::vector<Stretch> stretches{{0, 0}};
    for (const Bundle& bundle : bundles_) {
      const int next = stretches.back().end + 1;
      if (operations_[bundle.operations[0]].operation.is_capturable) {
        stretches.back().end = next;
      } else {
        stretches.push_back({next, next});
      }
    }
    return stretches;
  }

  /// It waits only for outputs on the host.
  void enqueue(const Call& call, Addresses addresses) const {
    std::vector<Tensor> outputs(call.outputs.begin(), call.outputs.end());
    for (Tensor& output : outputs)
      if (output.device() == Device::Cpu) output = queue_.allocate(output.type());
    {
      Queue::Turn turn(demand_);
      addresses[0] = turn.arena();
      turn.take_inputs(call.inputs, lowered_.places, !checks_->empty());
      call.profile ? profile(addresses, turn.stream(), *call.profile) : replay({std::move(addresses)}, turn);
      turn.give_outputs(outputs, call.inputs, lowered_.places, checks_);
    }
    for (size_t index = 0; index < outputs.size(); ++index)
      if (call.outputs[index].device() == Device::Cpu) queue_.copy(outputs[index], call.outputs[index]);
  }

  void load_kernels(const CardFacts& facts) {
    std::vector<std::string> sources;
    std::vector<std::pair<Function*, const Loaded*>> targets;
    for (size_t step = 0; step < lowered_.steps.size(); ++step)
      for (Operation& operation : lowered_.steps[step].operations) operations_.push_back({operation, step});
    for (size_t index = 0; index < bundles_.size(); ++index) {
      if (bundles_[index].operations.size() == 1) continue;
      const Loaded& first = operations_[bundles_[index].operations[0]];
      sources.push_back(bundled(first.operation.source, bundle_capacity(first.operation)));
      targets.emplace_back(&bundled_kernels_[index], &first);
    }
    for (Loaded& loaded : operations_) {
      if (loaded.operation.call) continue;
      sources.push_back(std::move(loaded.operation.source));
      targets.emplace_back(&loaded.kernel, &loaded);
    }
    const std::vector<std::string_view> views(sources.begin(), sources.end());
    kernels_ = per_card<KernelStore>(card_).load(views, facts.architecture);
    for (size_t index = 0; index < kernels_.size(); ++index) {
      const auto& [function, user] = targets[index];
      kernels_[index]->check_fit(user->operation.launch, facts, lowered_.plan.steps[user->step].kernel);
      *function = kernels_[index]->function;
    }
    std::ranges::sort(kernels_);
    kernels_.erase(std::ranges::unique(kernels_).begin(), kernels_.end());
  }

  Tensor on_card(const Tensor& tensor) const {
    Tensor copy = queue_.allocate(tensor.type());
    queue_.copy(tensor, copy);
    return copy;
  }

  void* resolve(const Argument& argument, size_t step, const Addresses& addresses) const {
    switch (argument.kind) {
      case Argument::Kind::Number: return reinterpret_cast<void*>(argument.value);
      case Argument::Kind::Fault: return addresses[0];
      case Argument::Kind::Counter: return address_of(counters_) + argument.value;
      case Argument::Kind::Scratch: return addresses[0] + lowered_.steps[step].scratch_offset + argument.value;
      default: break;
    }
    const auto [storage, position] = lowered_.buffers[argument.buffer].place;
    if (storage == Storage::Constant) return address_of(lowered_.constants[position]) + argument.value;
    return (storage == Storage::Parameter ? addresses[1 + position] : addresses[0] + position) + argument.value;
  }

  void issue(const Loaded& loaded, const Addresses& addresses, Stream stream) const {
    const auto& [operation, step, kernel] = loaded;
    std::vector<void*> arguments;
    for (const Argument& argument : operation.arguments) arguments.push_back(resolve(argument, step, addresses));
    if (!kernel) return operation.call(stream, arguments.data());
    if (operation.pack) return card_.launch(kernel, operation.launch, operation.pack(arguments), stream);
    card_.launch(kernel, operation.launch, std::as_bytes(std::span(arguments)), stream);
  }

  void replay(Run run, const Queue::Turn& turn) const {
    const auto found = std::ranges::find(replays_, run, &Replay::run);
    if (found == replays_.end()) {
      if (run.is_round_trip) turn.receive(lowered_.places, turn.stream());
      for (const Loaded& loaded : operations_) issue(loaded, run.addresses, turn.stream());
      if (run.is_round_trip) turn.reply(lowered_.places, turn.stream());
      const size_t most = std::clamp(kMostReplayedOperations / (operations_.size() + 1), kFewestReplays, kMostReplays);
      if (replays_.size() == most) replays_.pop_back();
      replays_.push_front({std::move(run)});
      return;
    }
    replays_.splice(replays_.begin(), replays_, found);
    if (found->graphs.empty()) {
      std::vector<Owned<ReadyGraph>> graphs;
      for (const Stretch& stretch : stretches_) graphs.push_back(capture(run, stretch, turn));
      found->graphs = std::move(graphs);
      turn.trim_pool();  // of what only the start needed, such as the first copies of parameters
    }
    for (size_t index = 0; index < stretches_.size(); ++index) {
      if (index > 0) issue_bundle(stretches_[index - 1].end, run.addresses, turn.stream());
      check(driver().launch_graph(found->graphs[index].get(), turn.stream()), "launch a graph");
    }
  }

  void issue_bundle(size_t index, const Addresses& addresses, Stream stream) const {
    const Loaded& first = operations_[bundles_[index].operations[0]];
    if (!bundled_kernels_[index]) return issue(first, addresses, stream);
    Launch shape = first.operation.launch;
    shape.blocks = 0;
    std::vector<void*> arguments;
    for (const int member : bundles_[index].operations) {
      const auto& [operation, step, kernel] = operations_[member];
      shape.blocks += operation.launch.blocks;
      arguments.push_back(resolve(shape.blocks, step, addresses));
      for (const Argument& argument : operation.arguments) arguments.push_back(resolve(argument, step, addresses));
    }
    arguments.resize(bundle_capacity(first.operation) * (first.operation.arguments.size() + 1));
    card_.launch(bundled_kernels_[index], shape, std::as_bytes(std::span(arguments)), stream);
  }

  Owned<ReadyGraph> capture(const Run& run, const Stretch& stretch, const Queue::Turn& turn) const {
    Capture capture;
    if (run.is_round_trip && stretch.begin == 0) turn.receive(lowered_.places, capture.stream());
    const std::vector<GraphNode> start = capture.last_nodes();
    std::vector<std::vector<GraphNode>> ends(stretch.begin);  // earlier stretches have ended
    std::set<int> unawaited;
    const auto follow = [&](const auto& bundles) {
      std::vector<GraphNode> nodes;
      for (const int bundle : bundles) nodes.insert(nodes.end(), ends[bundle].begin(), ends[bundle].end());
      capture.continue_from(nodes.empty() ? start : nodes);
    };
    for (int index = stretch.begin; index < stretch.end; ++index) {
      follow(bundles_[index].dependencies);
      issue_bundle(index, run.addresses, capture.stream());
      ends.push_back(capture.last_nodes());
      for (const int other : bundles_[index].dependencies) unawaited.erase(other);
      unawaited.insert(index);
    }
    follow(unawaited);  // a capture may end only once its stream follows every branch
    if (run.is_round_trip && stretch.end == std::ssize(bundles_)) turn.reply(lowered_.places, capture.stream());
    return capture.finish();
  }

  /// The steps run one after another, as a graph if one can hold them, so that their times leave out the host's.
  void profile(const Addresses& addresses, Stream stream, Plan& plan) const {
    std::optional<Capture> capture;
    if (stretches_.size() == 1) capture.emplace();
    std::vector<Owned<Event>> marks;
    const auto mark = [&] {
      marks.push_back(capture ? capture->mark() : make_event(true));
      if (!capture) check(driver().record_event(marks.back().get(), stream, 0), "record an event");
    };
    for (const Loaded& loaded : operations_) {
      if (loaded.step == marks.size()) mark();
      issue(loaded, addresses, capture ? capture->stream() : stream);
    }
    mark();
    const Owned<ReadyGraph> graph = capture ? capture->finish() : nullptr;
    if (graph) check(driver().launch_graph(graph.get(), stream), "launch a graph");
    check(driver().wait_for_stream(stream), "finish its work");
    for (size_t step = 0; step + 1 < marks.size(); ++step) {
      plan.steps[step].start_seconds = seconds_between(marks[0], marks[step]);
      plan.steps[step].seconds = seconds_between(marks[step], marks[step + 1]);
    }
  }

  Card& card_;
  Queue& queue_;
  LoweredGraph lowered_;
  Queue::Demand demand_;  // its end finds the kernels below idle
  LoadedKernels kernels_;
  IndexChecks checks_;
  Tensor counters_;
  std::vector<Bundle> bundles_;
  std::vector<Function> bundled_kernels_;  // null for a bundle of one
  std::vector<Loaded> operations_;
  std::vector<Stretch> stretches_;
  mutable std::list<Replay> replays_;  // the latest first; guarded by the turn
};

}  // namespace

std::unique_ptr<Executable> make_executable(const Graph& graph, const CompileOptions& options, Libraries libraries,
                                            const std::optional<CardFacts>& facts) {
  Card& card = Card::at(options.device.index);
  const Card::Scope scope(card);
  const Setting setting{facts.value_or(card.facts()), libraries == Libraries::Installed ? &card : nullptr,
                        options.policy == PrecisionPolicy::Tf32, !graph.updates().empty()};
  return std::make_unique<CudaExecutable>(graph, card, setting);
}

}  // namespace cotan::cuda
