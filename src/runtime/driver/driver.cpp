// Carries out a script. All its memory is there before the first instruction, and a step of a loop allocates nothing.
#include "runtime/driver/driver.h"

#include <mutex>
#include <utility>

#include "backends/cpu/arena_pool.h"
#include "ir/stopping.h"
#include "ops/bodies.h"
#include "runtime/driver/script.h"

namespace cotan::driver {
namespace {

char* address_of(const Tensor& tensor) { return static_cast<char*>(const_cast<void*>(tensor.raw())); }

/// The state of one run. It owns no memory, and serves the next run too.
class Machine {
 public:
  Machine(const Script& script, const Backend& backend, Device device)
      : addresses(script.places), backend_(backend), device_(device), tensors_(script.slots) {}

  void execute(const Block& block) {
    for (const Instruction& instruction : block)
      std::visit([this](const auto& each) { carry_out(each); }, static_cast<const Instruction::variant&>(instruction));
  }

  std::vector<char*> addresses;  ///< For each place.
  char* arena = nullptr;         ///< On the host.
  Plan* profile = nullptr;

 private:
  Tensor tensor_at(Place place, const TensorType& type) const {
    return Tensor::wrap(addresses[place], type, {}, device_);
  }

  bool read_flag(Place place) const {
    if (device_ == Device::Cpu) return *addresses[place] != 0;
    const TensorType type{{}, DType::Bool};
    char flag = 0;
    backend_.copy(tensor_at(place, type), Tensor::wrap(&flag, type));
    return flag != 0;
  }

  void carry_out(const Run& run) {
    const std::span<Tensor> tensors(tensors_.data() + run.first_slot, run.slots.size());
    for (size_t i = 0; i < tensors.size(); ++i) {
      const auto& [place, type] = run.slots[i];
      if (!tensors[i] || tensors[i].raw() != addresses[place]) tensors[i] = tensor_at(place, type);
    }
    const Call call{tensors.first(run.inputs), tensors.subspan(run.inputs, run.params),
                    tensors.subspan(run.inputs + run.params)};
    profile ? time(run, call) : start(run, call);
  }

  void start(const Run& run, const Call& call) const {
    run.borrower ? run.borrower->run_in(arena, call) : run.executable->run(call);
  }

  void time(const Run& run, Call call) const {
    Plan own = run.executable->plan();
    call.profile = &own;
    start(run, call);
    for (size_t i = 0; i < own.steps.size(); ++i) profile->steps[run.first_step + i].seconds += own.steps[i].seconds;
  }

  void carry_out(const Copy& copy) const {
    if (copy.type.byte_count() > 0) backend_.copy(tensor_at(copy.from, copy.type), tensor_at(copy.to, copy.type));
  }

  void carry_out(const Await& await) const { read_flag(await.byte); }

  void carry_out(const Loop& loop) {
    int64_t next_check = 0;
    for (int64_t step = 0; step < loop.length && (!loop.predicate || read_flag(*loop.predicate)); ++step) {
      if (step == next_check) {
        heed_stop();
        next_check += loop.steps_between_checks;
      }
      const int64_t row = loop.reverse ? loop.length - 1 - step : step;
      for (const auto& [place, whole, bytes] : loop.rows) addresses[place] = addresses[whole] + row * bytes;
      execute(loop.body);
    }
  }

  void carry_out(const Branch& branch) { execute(read_flag(branch.predicate) ? branch.if_true : branch.if_false); }

  const Backend& backend_;
  Device device_;
  Tensors tensors_;  // for each slot
};

class Driver final : public Executable {
 public:
  Driver(const Graph& graph, const Backend& backend, const CompileOptions& options)
      : backend_(backend), device_(options.device), script_(write_script(graph, backend, options)) {
    constexpr size_t kAlignment = 256;  // more than any kernel asks of packed weights
    size_t& end = script_.plan.arena_bytes;
    for (const Script::Buffer& buffer : script_.buffers) {
      offsets_.push_back((end + kAlignment - 1) / kAlignment * kAlignment);
      require(buffer.bytes < SIZE_MAX / 2 - end, "\"{}\" keeps more of its loops' steps than memory could hold",
              graph.name());
      end = offsets_.back() + buffer.bytes;
    }
    if (device_ == Device::Cpu) demand_.emplace(end);
  }

  void run(const Call& call) const override {
    std::unique_ptr<Machine> machine = take_machine();
    machine->profile = call.profile;
    device_ == Device::Cpu ? run_on_host(*machine, call) : run_on_device(*machine, call);
    if (call.profile) {
      double elapsed = 0;
      for (Plan::Step& step : call.profile->steps) step.start_seconds = std::exchange(elapsed, elapsed + step.seconds);
    }
    const std::lock_guard lock(mutex_);
    idle_.push_back(std::move(machine));
  }

  Plan plan() const override { return script_.plan; }
  size_t resident_bytes() const override { return script_.resident_bytes; }

 private:
  std::unique_ptr<Machine> take_machine() const {
    const std::lock_guard lock(mutex_);
    if (idle_.empty()) return std::make_unique<Machine>(script_, backend_, device_);
    std::unique_ptr<Machine> machine = std::move(idle_.back());
    idle_.pop_back();
    return machine;
  }

  void execute(Machine& machine, const Call& call) const {
    auto place = machine.addresses.begin();
    for (const std::span<const Tensor> tensors : {call.inputs, call.params, call.outputs})
      place = std::ranges::transform(tensors, place, address_of).out;
    machine.execute(script_.instructions);
  }

  /// The executables' arena and the buffers are one block from the pool.
  void run_on_host(Machine& machine, const Call& call) const {
    const cpu::ArenaLease memory(*demand_);
    machine.arena = memory.data();
    for (size_t i = 0; i < offsets_.size(); ++i)
      machine.addresses[script_.buffers[i].place] = memory.data() + offsets_[i];
    execute(machine, call);
  }

  /// Each buffer is a tensor of its own, since a device may limit their size.
  void run_on_device(Machine& machine, const Call& call) const {
    Tensors buffers, inputs, outputs;
    for (const auto& [place, bytes] : script_.buffers) {
      buffers.push_back(backend_.allocate({{static_cast<int64_t>(bytes)}, DType::U8}, device_));
      machine.addresses[place] = address_of(buffers.back());
    }
    for (const Tensor& input : call.inputs) inputs.push_back(input.to(device_));
    for (const Tensor& output : call.outputs)
      outputs.push_back(output.device() == device_ ? output : backend_.allocate(output.type(), device_));
    execute(machine, {inputs, call.params, outputs});
    for (size_t i = 0; i < outputs.size(); ++i)
      if (call.outputs[i].device() != device_) backend_.copy(outputs[i], call.outputs[i]);
  }

  const Backend& backend_;
  Device device_;
  Script script_;
  std::vector<size_t> offsets_;  // of the buffers, on the host
  std::optional<cpu::ArenaDemand> demand_;
  mutable std::mutex mutex_;
  mutable std::vector<std::unique_ptr<Machine>> idle_;
};

}  // namespace
}  // namespace cotan::driver

namespace cotan {

std::unique_ptr<Executable> compile_executable(const Graph& prepared, const Backend& backend,
                                               const CompileOptions& options) {
  // The oracle evaluates loops like any other node.
  if (!backend.optimizes() || !has_bodies(prepared)) return backend.compile(prepared, options);
  return std::make_unique<driver::Driver>(prepared, backend, options);
}

}  // namespace cotan
