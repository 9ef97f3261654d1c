// The memory plan. Buffers that steps turn into each other in place share a slot, and slots share the arena.
#include "compiler/memory_plan.h"

#include <map>
#include <queue>
#include <set>

namespace cotan {
namespace {

/// Hands out ranges of an arena that grows at its end, by best fit.
class ArenaAllocator {
 public:
  size_t allocate(size_t bytes) {
    if (const auto fit = by_size_.lower_bound({bytes, 0}); fit != by_size_.end()) {
      const auto [size, offset] = *fit;
      erase(offset, size);
      if (size > bytes) insert(offset + bytes, size - bytes);
      return offset;
    }
    const size_t offset = absorb_gap_before(end_);
    if (__builtin_add_overflow(offset, bytes, &end_))
      fail(ErrorKind::OutOfMemory, "the graph needs more memory than there can be");
    return offset;
  }

  void free(size_t offset, size_t bytes) {
    size_t end = offset + bytes;
    if (const auto next = by_offset_.find(end); next != by_offset_.end()) {
      end += next->second;
      erase(next->first, next->second);
    }
    offset = absorb_gap_before(offset);
    insert(offset, end - offset);
  }

  size_t size() const { return end_; }

 private:
  /// Removes the gap that ends at `offset`, if there is one, and gives its start.
  size_t absorb_gap_before(size_t offset) {
    const auto next = by_offset_.lower_bound(offset);
    if (next == by_offset_.begin()) return offset;
    const auto [start, size] = *std::prev(next);
    if (start + size != offset) return offset;
    erase(start, size);
    return start;
  }

  void insert(size_t offset, size_t size) {
    by_offset_.emplace(offset, size);
    by_size_.emplace(size, offset);
  }

  void erase(size_t offset, size_t size) {
    by_offset_.erase(offset);
    by_size_.erase({size, offset});
  }

  std::map<size_t, size_t> by_offset_;
  std::set<std::pair<size_t, size_t>> by_size_;
  size_t end_ = 0;
};

/// Whether each position of a kernel reads `read` only where it then writes `written`.
bool kernel_can_replace(const Kernel& kernel, BufferId read, BufferId written) {
  for (const Lookup& lookup : kernel.lookups)
    if (kernel.accesses[lookup.index_access].buffer == read) return false;
  for (const Instruction& store : kernel.instructions) {
    if (store.opcode != Opcode::Store || kernel.accesses[store.access].buffer != written) continue;
    if (kernel.instructions[store.operands[0]].opcode == Opcode::ReduceColumn) return false;
    const Access& to = kernel.accesses[store.access];
    for (const Instruction& load : kernel.instructions) {
      if (load.access < 0 || kernel.accesses[load.access].buffer != read) continue;
      const Access& from = kernel.accesses[load.access];
      if (load.opcode != Opcode::Load || load.per_row != store.per_row) return false;
      if (from.offset != to.offset || from.strides != to.strides || size_of(from.dtype) != size_of(to.dtype))
        return false;
    }
  }
  return true;
}

Step copy_step(const TensorType& type, BufferId from, BufferId to) {
  const View view = coalesced(dense_view(type.shape));
  Kernel kernel{.domain = view.shape};
  kernel.accesses = {{from, type.dtype, 0, view.strides}, {to, type.dtype, 0, view.strides}};
  kernel.instructions = {{.opcode = Opcode::Load, .dtype = type.dtype, .access = 0},
                         {.opcode = Opcode::Store, .dtype = type.dtype, .operands = {0, -1, -1}, .access = 1}};
  return {.kernel = std::move(kernel)};
}

class MemoryPlanner {
 public:
  MemoryPlanner(const Graph& graph, const Target& target, ScheduledGraph& schedule)
      : graph_(graph), target_(target), schedule_(schedule), lives_(schedule.buffers.size()) {}

  void run(std::span<const PendingUpdate> updates) && {
    for (int step = 0; step < std::ssize(schedule_.steps); ++step) record_uses(step);
    for (const PendingUpdate& update : updates) place_update(update);
    for (int step = 0; step < std::ssize(schedule_.steps); ++step) assign_slots(step);
    place_slots();
    for (size_t buffer = 0; buffer < lives_.size(); ++buffer)
      if (lives_[buffer].slot >= 0) schedule_.buffers[buffer].place = slots_[lives_[buffer].slot].place;
  }

 private:
  struct Life {
    int first_write = -1, last_write = -1, last_use = -1;
    int slot = -1;
    bool is_taken_over = false;
  };

  struct Slot {
    size_t bytes;
    int first_step, last_step;
    Place place;
  };

  void record_uses(int step) {
    for (const BufferId buffer : schedule_.steps[step].reads()) lives_[buffer].last_use = step;
    for (const BufferId buffer : schedule_.steps[step].writes()) {
      Life& life = lives_[buffer];
      if (life.first_write < 0) life.first_write = step;
      life.last_write = life.last_use = step;
    }
  }

  void place_update(const PendingUpdate& update) {
    const int written = lives_[update.value].first_write, last_read = lives_[update.parameter].last_use;
    if (last_read < written ||
        (last_read == written && can_replace(schedule_.steps[written], update.parameter, update.value))) {
      schedule_.buffers[update.value].place = schedule_.buffers[update.parameter].place;
    } else {
      schedule_.steps.push_back(copy_step(schedule_.buffers[update.parameter].type, update.value, update.parameter));
      record_uses(static_cast<int>(schedule_.steps.size() - 1));
    }
  }

  /// Whether a step may write one buffer to the memory of another that it reads.
  bool can_replace(const Step& step, BufferId read, BufferId written) const {
    const bool call_writes = std::ranges::find(step.results, written) != step.results.end();
    for (size_t index = 0; index < step.operands.size(); ++index) {
      const auto& [buffer, view] = step.operands[index];
      if (buffer != read) continue;
      if (written != step.results[0] || !covers(view, schedule_.buffers[read]) ||
          !target_.may_overwrite(graph_, *step.call, index))
        return false;
    }
    if (!step.kernel) return true;
    if (!call_writes) return kernel_can_replace(*step.kernel, read, written);
    return std::ranges::none_of(step.kernel->accesses, [&](const Access& access) { return access.buffer == read; });
  }

  void assign_slots(int index) {
    const Step& step = schedule_.steps[index];
    std::vector<BufferId> candidates = step.reads();
    // An epilogue does best in its call's result, which is in cache.
    if (step.call && step.kernel) candidates.insert(candidates.begin(), step.results[0]);
    for (const BufferId written : step.writes()) {
      const Buffer& buffer = schedule_.buffers[written];
      Life& life = lives_[written];
      if (life.first_write != index || buffer.place.storage == Storage::Parameter) continue;
      const auto donor =
          std::ranges::find_if(candidates, [&](BufferId read) { return can_take_over(index, read, written); });
      if (donor == candidates.end()) {
        life.slot = static_cast<int>(slots_.size());
        slots_.push_back({buffer.type.byte_count(), index});
      } else {
        life.slot = lives_[*donor].slot;
        lives_[*donor].is_taken_over = true;
      }
      // A slot that ends as an output lies in the caller's tensor all along.
      slots_[life.slot].last_step = life.last_use;
      slots_[life.slot].place = buffer.place;
    }
  }

  bool can_take_over(int step, BufferId read, BufferId written) const {
    const Life& life = lives_[read];
    if (life.slot < 0 || life.last_use != step || life.is_taken_over || lives_[written].last_write != step)
      return false;
    const Slot& slot = slots_[life.slot];
    return slot.place.storage == Storage::Arena && slot.bytes == schedule_.buffers[written].type.byte_count() &&
           can_replace(schedule_.steps[step], read, written);
  }

  void place_slots() {
    std::vector<std::vector<const Slot*>> ending(schedule_.steps.size());
    ArenaAllocator arena;
    std::queue<const Slot*> resting;
    size_t resting_bytes = 0;
    int step = 0;
    for (Slot& slot : slots_) {
      if (slot.place.storage != Storage::Arena || slot.bytes == 0) continue;
      for (; step < slot.first_step; ++step)
        for (const Slot* ended : ending[step]) resting_bytes += resting.emplace(ended)->bytes;
      for (; resting_bytes > target_.resting_bytes; resting.pop()) {
        arena.free(resting.front()->place.position, resting.front()->bytes);
        resting_bytes -= resting.front()->bytes;
      }
      slot.bytes = (slot.bytes + target_.alignment - 1) / target_.alignment * target_.alignment;
      slot.place.position = arena.allocate(slot.bytes);
      ending[slot.last_step].push_back(&slot);
    }
    schedule_.arena_bytes = arena.size();
  }

  const Graph& graph_;
  const Target& target_;
  ScheduledGraph& schedule_;
  std::vector<Life> lives_;  // for each buffer
  std::vector<Slot> slots_;  // by first step
};

}  // namespace

void plan_memory(const Graph& graph, const Target& target, std::span<const PendingUpdate> updates,
                 ScheduledGraph& schedule) {
  MemoryPlanner(graph, target, schedule).run(updates);
}

}  // namespace cotan
