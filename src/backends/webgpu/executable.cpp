// A run is one submission: the inputs go into the arena, the dispatches follow each other, and the outputs come out.
// So the bind groups depend only on the parameters, and are made once.
#include "backends/webgpu/executable.h"

#include <chrono>
#include <list>
#include <utility>

#include "backends/webgpu/lowering.h"
#include "backends/webgpu/queue.h"

namespace cotan::webgpu {
namespace {

using wgpu::api;
using Encoder = Owned<wgpu::Encoder>;

// Sets of parameters that can take turns. Each keeps its buffers alive, so there are more only of those that mostly
// have the same ones, as conversations with one model do.
constexpr size_t kMostBindings = 2, kMostSimilarBindings = 16;
constexpr size_t kBytesPerDispatch = 2048;  // about what the driver keeps for a bind group
constexpr size_t kBindingUnit = 16;         // the widest element of a binding
constexpr size_t kMostTimedSteps = 2048;    // for one set of queries

std::string explain(const Fault& fault, const IndexCheck& check) {
  if (fault.kind == Fault::Kind::Index) return check.complaint(fault.index);
  if (fault.kind == Fault::Kind::TooWide)
    return check.node + ": an i64 value is out of range for 32 bits, and this adapter has no shader-int64";
  return check.node + ": the software driver ended a loop early, after its limit of 65,535 turns; use cpu";
}

class WebGpuExecutable : public Executable {
 public:
  WebGpuExecutable(const Graph& graph, Queue& queue)
      : queue_(queue),
        gpu_(queue.gpu()),
        lowered_(lower_graph(graph, gpu_.abilities())),
        checks_(std::make_shared<std::vector<IndexCheck>>(std::move(lowered_.checks))) {
    load_dispatches();
    for (Tensor& constant : lowered_.constants) constant = on_device(constant);
  }

  void run(const Call& call) const override {
    std::vector<Tensor> params(call.params.begin(), call.params.end());
    std::vector<Tensor> outputs(call.outputs.begin(), call.outputs.end());
    // Only a slice of the caller's tensor can be out of line, and such a parameter is never written.
    for (Tensor& param : params)
      if (reinterpret_cast<uintptr_t>(param.raw()) % kAlignment != 0) param = on_device(param);
    for (Tensor& output : outputs)
      if (!queue_.has_own_words(output)) output = queue_.allocate(output.type());
    submit({call.inputs, params, outputs, call.profile});
    for (size_t index = 0; index < outputs.size(); ++index)
      if (outputs[index].raw() != call.outputs[index].raw()) queue_.copy(outputs[index], call.outputs[index]);
  }

  Plan plan() const override { return lowered_.plan; }

  size_t resident_bytes() const override {
    size_t bytes = loaded_.size() * kBytesPerDispatch;
    for (const Tensor& constant : lowered_.constants) bytes += constant.byte_count();
    return bytes;
  }

 private:
  struct Loaded {
    const Dispatch& dispatch;
    Range numbers;
    const Pipeline* pipeline = nullptr;
  };
  struct Binding {
    std::vector<Owned<wgpu::Buffer>> pages;
    std::vector<const void*> params;
    std::vector<Owned<wgpu::BindGroup>> groups;  // for each dispatch
  };

  void load_dispatches() {
    std::vector<std::string_view> sources;
    std::vector<int32_t> numbers;
    for (const std::vector<Dispatch>& step : lowered_.steps) {
      for (const Dispatch& dispatch : step) {
        const size_t bytes = aligned(std::span(dispatch.numbers).size_bytes());
        loaded_.push_back({dispatch, {nullptr, std::span(numbers).size_bytes(), bytes}});
        numbers.insert(numbers.end(), dispatch.numbers.begin(), dispatch.numbers.end());
        numbers.resize(aligned(numbers.size(), kAlignment / sizeof(int32_t)));
        sources.push_back(dispatch.source);
      }
      step_starts_.push_back(loaded_.size());
    }
    if (loaded_.empty()) return;
    const std::vector<const Pipeline*> pipelines = gpu_.compile(sources);
    numbers_ = gpu_.make_buffer(std::span(numbers).size_bytes(), wgpu::kUniform | wgpu::kCopyTo);
    for (size_t index = 0; index < loaded_.size(); ++index) {
      loaded_[index].pipeline = pipelines[index];
      loaded_[index].numbers.buffer = numbers_.get();
    }
    for (std::vector<Dispatch>& step : lowered_.steps)
      for (Dispatch& dispatch : step) std::string().swap(dispatch.source);
    const auto turn = queue_.take_turn();
    gpu_.write({numbers_.get(), 0, std::span(numbers).size_bytes()}, numbers.data());
  }

  Tensor on_device(const Tensor& tensor) const {
    Tensor copy = queue_.allocate(tensor.type());
    queue_.copy(tensor, copy);
    return copy;
  }

  Range in_arena(const Region& region, const Binding& binding) const {
    const size_t position = region.place.position;
    return {binding.pages[position / lowered_.page_span].get(), position % lowered_.page_span, region.bytes};
  }

  static bool has_most_of(const Binding& binding, std::span<const Tensor> params) {
    size_t same = 0, other = 0;
    for (size_t index = 0; index < params.size(); ++index)
      (binding.params[index] == params[index].raw() ? same : other) += params[index].byte_count();
    return same > other;
  }

  const Binding& bind(std::span<const Tensor> params) const {
    Binding binding;
    for (const size_t bytes : lowered_.page_bytes)
      binding.pages.push_back(bytes > 0 ? queue_.arena_page(binding.pages.size(), bytes) : nullptr);
    for (const Tensor& param : params) binding.params.push_back(param.raw());
    bindings_.remove_if([&](const Binding& old) { return old.pages != binding.pages; });
    if (const auto found = std::ranges::find(bindings_, binding.params, &Binding::params); found != bindings_.end()) {
      bindings_.splice(bindings_.begin(), bindings_, found);
      return *found;
    }

    for (const auto& [dispatch, numbers, pipeline] : loaded_) {
      std::vector<Range> ranges{numbers};
      for (const Region& region : dispatch.regions) {
        const auto [storage, position] = region.place;
        ranges.push_back(
            storage == Storage::Arena
                ? in_arena(region, binding)
                : queue_.locate(storage == Storage::Constant ? lowered_.constants[position] : params[position]));
        ranges.back().bytes = aligned(region.bytes, kBindingUnit);
      }
      binding.groups.push_back(gpu_.bind(*pipeline, ranges));
    }
    while (bindings_.size() >= kMostBindings &&
           (bindings_.size() == kMostSimilarBindings || !has_most_of(bindings_.back(), params)))
      bindings_.pop_back();
    return bindings_.emplace_front(std::move(binding));
  }

  void submit(const Call& call) const {
    const auto turn = queue_.take_turn();
    const Binding& binding = bind(call.params);
    Encoder encoder = gpu_.begin();
    for (size_t index = 0; index < call.inputs.size(); ++index)
      if (call.inputs[index].byte_count() > 0)
        queue_.put(encoder, call.inputs[index], in_arena(lowered_.inputs[index], binding));
    const Range fault = lowered_.fault ? in_arena(*lowered_.fault, binding) : Range();
    if (fault.buffer) api().clear(encoder.get(), fault.buffer, fault.offset, fault.bytes);

    call.profile ? profile(encoder, binding, *call.profile) : add_steps(encoder, binding, 0, lowered_.steps.size());

    for (size_t index = 0; index < call.outputs.size(); ++index) {
      const Tensor& output = call.outputs[index];
      if (output.byte_count() == 0) continue;
      const Range from = in_arena(lowered_.outputs[index], binding), to = queue_.locate(output);
      api().copy(encoder.get(), from.buffer, from.offset, to.buffer, to.offset, aligned(to.bytes, sizeof(uint32_t)));
    }
    queue_.faults().pass_on(call.inputs, call.outputs);
    fault.buffer ? submit_and_watch(encoder, fault, call.outputs) : gpu_.submit(encoder);
  }

  void submit_and_watch(const Encoder& encoder, const Range& fault, std::span<const Tensor> outputs) const {
    Download download(gpu_, sizeof(Fault));
    download.fetch(encoder, {fault.buffer, fault.offset, sizeof(Fault)});
    gpu_.submit(encoder);
    download.request();
    const auto outcome = [download, checks = checks_]() mutable -> std::optional<std::string> {
      if (!download.has_ended()) return std::nullopt;
      Fault found{};
      download.take(0, &found, sizeof found);
      return found.kind == Fault::Kind::None ? "" : explain(found, checks->at(found.check));
    };
    queue_.faults().expect(outcome, outputs);
    queue_.faults().collect();
  }

  void add_steps(const Encoder& encoder, const Binding& binding, size_t first, size_t end,
                 const wgpu::Timestamps* timestamps = nullptr) const {
    const wgpu::PassDescriptor descriptor{.timestamps = timestamps};
    const Owned<wgpu::Pass> pass = wgpu::own(api().begin_pass(encoder.get(), &descriptor), api().release_pass);
    for (size_t index = step_starts_[first]; index < step_starts_[end]; ++index) {
      const auto& [dispatch, numbers, pipeline] = loaded_[index];
      api().set_pipeline(pass.get(), pipeline->handle.get());
      api().set_bind_group(pass.get(), 0, binding.groups[index].get(), 0, nullptr);
      api().dispatch(pass.get(), dispatch.groups_across, dispatch.groups_down, 1);
    }
    api().end_pass(pass.get());
  }

  /// Leaves a new encoder.
  void finish_work(Encoder& encoder) const {
    gpu_.submit(encoder);
    gpu_.wait();
    encoder = gpu_.begin();
  }

  void time_on_host(Encoder& encoder, const Binding& binding, Plan& plan) const {
    finish_work(encoder);
    for (size_t step = 0; step < plan.steps.size(); ++step) {
      const auto start = std::chrono::steady_clock::now();
      add_steps(encoder, binding, step, step + 1);
      finish_work(encoder);
      plan.steps[step].seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    }
  }

  void time_on_device(Encoder& encoder, const Binding& binding, Plan& plan, size_t first) const {
    const auto count = static_cast<uint32_t>(std::min(kMostTimedSteps, plan.steps.size() - first));
    std::vector<uint64_t> ticks(2 * size_t{count});
    const size_t bytes = std::span(ticks).size_bytes();
    const wgpu::QueriesDescriptor descriptor{.count = 2 * count};
    const auto queries = wgpu::own(api().create_queries(gpu_.handle(), &descriptor), api().release_queries);
    const Owned<wgpu::Buffer> buffer = gpu_.make_buffer(bytes, wgpu::kResolve | wgpu::kCopyFrom);
    for (uint32_t step = 0; step < count; ++step) {
      const wgpu::Timestamps timestamps{.queries = queries.get(), .start = 2 * step, .end = 2 * step + 1};
      add_steps(encoder, binding, first + step, first + step + 1, &timestamps);
    }
    api().resolve(encoder.get(), queries.get(), 0, 2 * count, buffer.get(), 0);
    finish_work(encoder);
    queue_.read({buffer.get(), 0, bytes}, ticks.data());
    for (size_t step = 0; step < count; ++step)
      plan.steps[first + step].seconds =
          static_cast<double>(ticks[2 * step + 1] - ticks[2 * step]) * gpu_.tick_seconds();
  }

  void profile(Encoder& encoder, const Binding& binding, Plan& plan) const {
    if (gpu_.abilities().has_timestamps) {
      for (size_t first = 0; first < plan.steps.size(); first += kMostTimedSteps)
        time_on_device(encoder, binding, plan, first);
    } else {
      time_on_host(encoder, binding, plan);
    }
    double elapsed = 0;
    for (Plan::Step& step : plan.steps) step.start_seconds = std::exchange(elapsed, elapsed + step.seconds);
  }

  Queue& queue_;
  Gpu& gpu_;
  LoweredGraph lowered_;
  IndexChecks checks_;
  Owned<wgpu::Buffer> numbers_;
  std::vector<Loaded> loaded_;
  std::vector<size_t> step_starts_{0};   // in `loaded_`, and then its end
  mutable std::list<Binding> bindings_;  // the latest first; guarded by the turn
};

}  // namespace

std::unique_ptr<Executable> make_executable(const Graph& graph, Device device) {
  return std::make_unique<WebGpuExecutable>(graph, Queue::of(device));
}

}  // namespace cotan::webgpu
