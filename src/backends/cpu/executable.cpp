// Schedules a graph, compiles each step, and runs the steps in order on one arena.
#include "backends/cpu/executable.h"

#include <chrono>
#include <variant>

#include "backends/cpu/arena_pool.h"
#include "backends/cpu/calls.h"
#include "backends/cpu/epilogue_plan.h"
#include "backends/cpu/fused/strided_copy.h"
#include "backends/cpu/team_scope.h"
#include "backends/cpu/thread_pool.h"
#include "compiler/borrows_arena.h"
#include "compiler/formulas.h"
#include "ir/stopping.h"

namespace cotan::cpu {
namespace {

// More streams than the hardware prefetches gain nothing from sharing a loop.
constexpr int kMaxKernelAccesses = 24;
// About what a step's tables and code take. It only has to make the cache's limit count executables too.
constexpr size_t kBytesPerStep = 2048;
constexpr size_t kLargeStepBytes = 256 << 10;  // takes a hundred times as long as reading the clock

class CpuTarget : public Target {
 public:
  CpuTarget() {
    alignment = kCacheLineBytes;
    max_kernel_accesses = kMaxKernelAccesses;
    runs_formulas = true;
  }

  bool fuses(const Graph& graph, const Node& node) const override {
    return can_interpret(node, operand_types(graph, node));
  }

  bool reads_in_place(const Graph& graph, const Node& node, size_t operand, const View& view) const override {
    if (view.is_contiguous()) return true;
    const Lowering* lowering = find_direct_lowering(graph, node);
    return lowering && lowering->reads_strided && lowering->reads_strided(node, operand, view);
  }

  bool takes_epilogue(const Graph& graph, const Node& node) const override {
    const Lowering* lowering = find_direct_lowering(graph, node);
    return lowering && lowering->takes_epilogue;
  }

  bool may_overwrite(const Graph& graph, const Node& node, size_t operand) const override {
    const Lowering* lowering = find_direct_lowering(graph, node);
    return lowering && (lowering->overwritable_operands >> operand & 1);
  }

  bool may_omit(const Graph& graph, const Node& node, size_t result) const override {
    const Lowering* lowering = find_direct_lowering(graph, node);
    return lowering && (lowering->optional_results >> result & 1);
  }
};

/// Where a step finds one of its tensors.
struct Address {
  std::optional<Place> place;  // nothing gives a null pointer
  int64_t byte_offset = 0;
};

Address address_of(const ScheduledGraph& schedule, BufferId id, int64_t offset) {
  if (id == kNoBuffer) return {};
  const auto& [type, place] = schedule.buffers[id];
  return {place, offset * static_cast<int64_t>(size_of(type.dtype))};
}

struct CompiledStep {
  Routine call;
  std::variant<std::monostate, FusedKernel, StridedCopy, EpiloguePlan> kernel;
  std::vector<Address> addresses;  // of the call's operands, its results, and the kernel's accesses
  size_t operand_count = 0, result_count = 0;
  bool heeds_stop = false;  // once it has run

  /// The call's scratch memory comes first.
  size_t kernel_scratch_offset() const { return round_up(call.scratch_bytes, kCacheLineBytes); }

  size_t scratch_bytes() const {
    const FusedKernel* fused = std::get_if<FusedKernel>(&kernel);
    if (const auto* epilogue = std::get_if<EpiloguePlan>(&kernel); epilogue && epilogue->rest) fused = &*epilogue->rest;
    return kernel_scratch_offset() + (fused ? fused->scratch_bytes() : 0);
  }

  void run(void* const* pointers, char* scratch) const {
    if (const auto* fused = std::get_if<FusedKernel>(&kernel)) return fused->run(pointers, scratch);
    if (const auto* copy = std::get_if<StridedCopy>(&kernel)) return copy->run(pointers);

    if (const auto* plan = std::get_if<EpiloguePlan>(&kernel)) return run_with_epilogue(*plan, pointers, scratch);
    call.run({pointers, pointers + operand_count, scratch, {}});
  }

  void run_with_epilogue(const EpiloguePlan& plan, void* const* pointers, char* scratch) const {
    void* const* results = pointers + operand_count;
    void* const* accesses = results + result_count;
    char* const rest_scratch = scratch + kernel_scratch_offset();
    const bool has_rest_by_block = plan.rest && plan.runs_by_block;
    const auto on_block = [&](const ResultBlock& block, int worker) {
      float* const corner = static_cast<float*>(results[0]) + block.first_row * plan.pitch + block.first_column;
      plan.activation({corner, block.rows, block.columns, plan.pitch});
      if (has_rest_by_block) plan.rest->run_block(block, accesses, rest_scratch, worker);
    };
    const auto at = [&](int access) { return access >= 0 ? static_cast<const float*>(accesses[access]) : nullptr; };
    Epilogue epilogue{at(plan.bias_access), at(plan.residual_access), plan.low, plan.high};
    if (plan.activation || has_rest_by_block) epilogue.on_block = on_block;
    call.run({pointers, results, scratch, epilogue});
    if (plan.rest && !plan.runs_by_block) plan.rest->run(accesses, rest_scratch);
  }
};

CompiledStep compile_step(const Graph& graph, const ScheduledGraph& schedule, const Step& step, int threads) {
  CompiledStep compiled{.operand_count = step.operands.size(), .result_count = step.results.size()};
  const auto add_address = [&](BufferId id, int64_t offset) {
    compiled.addresses.push_back(address_of(schedule, id, offset));
  };
  if (step.call) {
    Site site{.node = *step.call, .threads = threads};
    for (const auto& [buffer, view] : step.operands) {
      site.operands.push_back(view);
      site.dtypes.push_back(schedule.buffers[buffer].type.dtype);
      add_address(buffer, view.offset);
    }
    for (const BufferId result : step.results) add_address(result, 0);
    if (step.kernel) {
      const bool writes_pitched = find_direct_lowering(graph, *step.call)->writes_pitched;
      const auto& plan =
          compiled.kernel.emplace<EpiloguePlan>(plan_epilogue(step, schedule.buffers, writes_pitched, threads));
      if (plan.destination_access >= 0) {
        const Access& destination = step.kernel->accesses[plan.destination_access];
        compiled.addresses[compiled.operand_count] = address_of(schedule, destination.buffer, destination.offset);
        site.result_pitch = plan.pitch;
      }
    }
    compiled.call = lower_call(graph, site);
  }
  if (!step.kernel) return compiled;
  for (const Access& access : step.kernel->accesses) add_address(access.buffer, access.offset);
  if (step.call) return compiled;
  if (const std::optional<StridedCopy> copy = StridedCopy::from(*step.kernel, threads)) {
    compiled.kernel = *copy;
  } else {
    compiled.kernel.emplace<FusedKernel>(*step.kernel, schedule.buffers, threads);
  }
  return compiled;
}

/// Whether a stop should be looked for after the step. A small one would notice the cost.
bool is_large(const ScheduledGraph& schedule, const Step& step) {
  size_t bytes = 0;
  for (const std::vector<BufferId>& buffers : {step.reads(), step.writes()})
    for (const BufferId buffer : buffers) bytes += schedule.buffers[buffer].type.byte_count();
  return bytes >= kLargeStepBytes;
}

/// After such a step the run must go on to its end: it writes a parameter, or other workers count on it.
bool commits(const ScheduledGraph& schedule, const Step& step) {
  const auto is_parameter = [&](BufferId id) { return schedule.buffers[id].place.storage == Storage::Parameter; };
  return (step.call && step.call->kind == OpKind::AllReduce) || std::ranges::any_of(step.writes(), is_parameter);
}

class CpuExecutable : public Executable, public BorrowsArena {
 public:
  CpuExecutable(const Graph& graph, int threads) {
    ScheduledGraph schedule = make_schedule(graph, CpuTarget());
    // Every step has the same scratch memory, so that it stays in each core's cache.
    size_t scratch_bytes = 0;
    steps_.reserve(schedule.steps.size());
    bool is_committed = false;
    for (const Step& step : schedule.steps) {
      steps_.push_back(compile_step(graph, schedule, step, threads));
      is_committed = is_committed || commits(schedule, step);
      steps_.back().heeds_stop = !is_committed && &step != &schedule.steps.back() && is_large(schedule, step);
      plan_.steps.push_back(describe_step(schedule, step, steps_.back().call.name));
      if (const auto* fused = std::get_if<FusedKernel>(&steps_.back().kernel); fused && fused->is_adam())
        plan_.steps.back().kernel = "adam";
      if (step.call && step.call->kind == OpKind::BackendOp)
        plan_.steps.back().flops = find_lowering(graph, *step.call)->flops;
      scratch_bytes = std::max(scratch_bytes, steps_.back().scratch_bytes());
    }
    constants_ = std::move(schedule.constants);
    scratch_offset_ = schedule.arena_bytes;
    plan_.arena_bytes = schedule.arena_bytes + scratch_bytes;
    demand_.emplace(plan_.arena_bytes);
  }

  void run(const Call& call) const override {
    const ArenaLease arena(*demand_);
    run_in(arena.data(), call);
  }

  void run_in(char* arena, const Call& call) const final {
    const TeamScope team;
    if (call.profile) return profile(call, arena);
    for (const CompiledStep& step : steps_) {
      run_step(step, call, arena);
      if (step.heeds_stop) heed_stop();
    }
  }

  Plan plan() const override { return plan_; }

  size_t resident_bytes() const override {
    size_t bytes = steps_.size() * kBytesPerStep;
    for (const Tensor& constant : constants_) bytes += constant.byte_count();
    return bytes;
  }

 private:
  void run_step(const CompiledStep& step, const Call& call, char* arena) const {
    void* pointers[2 * kMaxCallTensors + kMaxFormulaAccesses];
    for (size_t index = 0; index < step.addresses.size(); ++index) {
      const auto& [place, byte_offset] = step.addresses[index];
      pointers[index] = place ? locate(*place, call, arena) + byte_offset : nullptr;
    }
    step.run(pointers, arena + scratch_offset_);
  }

  char* locate(const Place& place, const Call& call, char* arena) const {
    const auto data_of = [](const Tensor& tensor) { return static_cast<char*>(const_cast<void*>(tensor.raw())); };
    switch (place.storage) {
      case Storage::Input: return data_of(call.inputs[place.position]);
      case Storage::Parameter: return data_of(call.params[place.position]);
      case Storage::Output: return data_of(call.outputs[place.position]);
      case Storage::Constant: return data_of(constants_[place.position]);
      default: return arena + place.position;
    }
  }

  void profile(const Call& call, char* arena) const {
    const auto start = std::chrono::steady_clock::now();
    double seconds = 0;
    for (size_t index = 0; index < steps_.size(); ++index) {
      run_step(steps_[index], call, arena);
      Plan::Step& timed = call.profile->steps[index];
      timed.start_seconds = seconds;
      seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
      timed.seconds = seconds - timed.start_seconds;
    }
  }

  std::vector<CompiledStep> steps_;
  std::vector<Tensor> constants_;
  size_t scratch_offset_ = 0;
  Plan plan_;
  std::optional<ArenaDemand> demand_;
};

}  // namespace

std::unique_ptr<Executable> make_executable(const Graph& graph, int threads) {
  return std::make_unique<CpuExecutable>(graph, threads);
}

}  // namespace cotan::cpu
