// List scheduling, with a queue in which a step's urgency only ever rises.
#include "compiler/ordering.h"

#include <queue>

namespace cotan {
namespace {

// Steps on scalars count as free, so that they never hold up the updates that need them.
constexpr int64_t kNegligibleBytes = 256;

class Orderer {
 public:
  Orderer(const std::vector<StepNeeds>& steps, const TaskGraph& graph)
      : steps_(steps), graph_(graph), states_(steps.size()), buffers_(graph.buffers.size()) {
    for (int step = 0; step < std::ssize(steps); ++step) {
      states_[step].waiting = std::ssize(steps[step].dependencies);
      for (const int dependency : steps[step].dependencies) states_[dependency].dependents.push_back(step);
      for (const BufferId buffer : steps[step].reads) buffers_[buffer].readers.push_back(step);
      for (const BufferId buffer : steps[step].writes) buffers_[buffer].writers.push_back(step);
      checks_left_ += steps[step].checks_indices;
    }
    for (BufferState& buffer : buffers_) buffer.readers_left = std::ssize(buffer.readers);
    for (const auto& [parameter, value] : graph.updates) {
      buffers_[value].replaces = parameter;
      buffers_[parameter].replaced_by = value;
    }
  }

  std::vector<int> run() && {
    for (int step = 0; step < std::ssize(steps_); ++step) consider(step);
    while (!queue_.empty()) {
      const int step = std::get<2>(queue_.top());
      queue_.pop();
      if (!states_[step].is_done) take(step);
    }
    return std::move(order_);
  }

 private:
  enum class Urgency { AtOnce, InTurn, LastResort };

  struct StepState {
    int waiting = 0;
    bool is_done = false;
    std::vector<int> dependents;
  };

  struct BufferState {
    std::vector<int> readers, writers;
    int readers_left = 0;
    bool is_allocated = false;
    BufferId replaces = kNoBuffer, replaced_by = kNoBuffer;
  };

  void take(int step) {
    order_.push_back(step);
    states_[step].is_done = true;
    for (const BufferId buffer : steps_[step].writes) buffers_[buffer].is_allocated = true;
    for (const BufferId id : steps_[step].reads) {
      BufferState& buffer = buffers_[id];
      if (--buffer.readers_left == 1) consider_all(buffer.readers);
      if (buffer.readers_left <= 1 && buffer.replaced_by != kNoBuffer)
        consider_all(buffers_[buffer.replaced_by].writers);
    }
    if (steps_[step].checks_indices && --checks_left_ == 0)
      for (const PendingUpdate& update : graph_.updates) consider_all(buffers_[update.value].writers);
    for (const int dependent : states_[step].dependents)
      if (--states_[dependent].waiting == 0) consider(dependent);
  }

  void consider_all(const std::vector<int>& steps) {
    for (const int step : steps) consider(step);
  }

  void consider(int step) {
    if (states_[step].is_done || states_[step].waiting > 0) return;
    Urgency urgency = growth(step) <= kNegligibleBytes ? Urgency::AtOnce : Urgency::InTurn;
    if (updates_too_early(steps_[step])) urgency = Urgency::LastResort;
    queue_.emplace(urgency, steps_[step].position, step);
  }

  bool updates_too_early(const StepNeeds& step) const {
    return std::ranges::any_of(step.writes, [&](BufferId written) {
      const BufferId parameter = buffers_[written].replaces;
      if (parameter == kNoBuffer) return false;
      return buffers_[parameter].readers_left > std::ranges::count(step.reads, parameter) ||
             checks_left_ > step.checks_indices;
    });
  }

  /// How much more of the arena would be in use after the step than before it.
  int64_t growth(int step) const {
    int64_t bytes = 0;
    for (const BufferId id : steps_[step].writes)
      if (!buffers_[id].is_allocated && buffers_[id].readers_left > 0) bytes += arena_bytes(id);
    for (const BufferId id : steps_[step].reads)
      if (buffers_[id].readers_left == 1) bytes -= arena_bytes(id);
    return bytes;
  }

  int64_t arena_bytes(BufferId id) const {
    const Buffer& buffer = graph_.buffers[id];
    const bool is_in_arena = buffer.place.storage == Storage::Arena && buffers_[id].replaces == kNoBuffer;
    return is_in_arena ? static_cast<int64_t>(buffer.type.byte_count()) : 0;
  }

  using Entry = std::tuple<Urgency, TaskId, int>;

  const std::vector<StepNeeds>& steps_;
  const TaskGraph& graph_;
  std::vector<StepState> states_;
  std::vector<BufferState> buffers_;
  int checks_left_ = 0;
  std::priority_queue<Entry, std::vector<Entry>, std::greater<>> queue_;
  std::vector<int> order_;
};

}  // namespace

std::vector<int> order_steps(const std::vector<StepNeeds>& steps, const TaskGraph& graph) {
  return Orderer(steps, graph).run();
}

}  // namespace cotan
