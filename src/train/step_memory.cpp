#include "train/step_memory.h"

#include "ir/fail.h"
#include "ir/format.h"
#include "ir/graph_state.h"
#include "ir/host_memory.h"
#include "ir/node.h"
#include "runtime/registry.h"

namespace cotan {
namespace {

// Of the free memory. The rest is for batches, compiled code and the copies that saving makes.
constexpr double kComfortableShare = 0.9;
constexpr size_t kUnlimited = SIZE_MAX / 2;

bool is_host(Device device) { return device == Device::Cpu || device == Device::Reference; }

FreeMemory free_memory_of(Device device) {
  return is_host(device) ? free_host_memory() : FreeMemory{free_device_bytes(device).value_or(kUnlimited)};
}

std::string in_units(size_t bytes) {
  auto number = static_cast<double>(bytes);
  for (const char* unit : {"B", "KiB", "MiB"}) {
    if (number < 1000) return fmt::format("{:.3g} {}", number, unit);
    number /= 1024;
  }
  return fmt::format("{:.2f} GiB", number);
}

std::string describe_largest(const Feeds& batch) {
  const auto largest =
      std::ranges::max_element(batch, {}, [](const Feed& feed) { return feed.value.tensor.element_count(); });
  return largest == batch.end() ? "" : fmt::format(" with \"{}\" {}", largest->name, largest->value.tensor.shape());
}

const char* advice_for(const StepMemory& step, size_t room) {
  if (step.frozen + step.trained < room)
    return "Lower the batch size (--batch), which --accumulate makes up for, or the length of the inputs";
  if (step.trained > step.frozen) return "No batch size would fit: train fewer weights, as with LoRA (--lora)";
  return "No batch size would fit: use a smaller or a quantized model";
}

}  // namespace

StepMemory::StepMemory(const Graph& step, const Plan& plan, PrecisionPolicy policy) : working(plan.arena_bytes) {
  const std::vector<bool> live = live_nodes(step);
  std::set<ValueId> updated;
  for (const Graph::Update& update : step.updates()) updated.insert(update.param);
  for (const Graph::Param& param : step.params()) {
    TensorType type = step.type(param.id);
    if (policy == PrecisionPolicy::F64 && is_float(type.dtype)) type.dtype = DType::F64;
    if (updated.contains(param.id)) {
      trained += type.byte_count();
    } else if (live[param.id.node]) {
      frozen += type.byte_count();
    }
  }
  frozen = std::max(frozen, plan.hoisted_bytes);  // a packed weight takes the place of its source
}

MemoryBudget::MemoryBudget(Device device, uint64_t limit, size_t workers, size_t variable_bytes)
    : device_(device), limit_(limit), workers_(workers) {
  if (limit > 0) return;
  free_ = free_memory_of(device);
  if (!is_host(device)) return;
  held_bytes_ = held_host_bytes();
  variable_bytes_ = variable_bytes;
}

size_t MemoryBudget::need_of(const StepMemory& step) const {
  return step.frozen + (step.trained + step.working) * (limit_ > 0 ? 1 : workers_);
}

size_t MemoryBudget::room_for(const StepMemory& step) const {
  return limit_ > 0 ? limit_ : free_.bytes + std::min(held_bytes_, step.frozen + variable_bytes_);
}

bool MemoryBudget::is_ample_for(const StepMemory& step) const {
  return static_cast<double>(need_of(step)) <=
         static_cast<double>(room_for(step)) * (limit_ > 0 ? 1 : kComfortableShare);
}

void MemoryBudget::require_room_for(const StepMemory& step, const Feeds& batch, bool recomputes) const {
  const size_t need = need_of(step);
  size_t room = room_for(step);
  if (need > room && limit_ == 0) room = std::max(room, free_memory_of(device_).bytes);  // some may have been freed
  if (need <= room || need - room <= free_.swap_bytes) return;

  fail(
      ErrorKind::OutOfMemory,
      "out of memory: a step{} needs {}, {}, which is {} more than {}. It has {} of frozen weights, {} of trained ones "
      "with the optimizer's state, and {} of working memory. {}",
      describe_largest(batch), in_units(need),
      recomputes ? "even with recomputation" : "and recomputation saves nothing", in_units(need - room),
      limit_ > 0 ? fmt::format("the memory limit of {}", in_units(room))
                 : fmt::format("the {} that {} has free", in_units(room), device_),
      in_units(step.frozen), in_units(step.trained), in_units(step.working), advice_for(step, room));
}

}  // namespace cotan
