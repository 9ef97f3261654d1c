// List scheduling. Multiply-adds go on for as long as any is ready, so that the other terms gather meanwhile.
#include "backends/cpu/small_loops/scheduling.h"

#include <set>
#include <utility>

namespace cotan::cpu::small_loops {
namespace {

// How many instructions start while a result goes to its register and comes back. The core looks only about ten ahead.
constexpr int kLatencyOfOneLane = 6, kLatencyOfBlock = 3;

class Scheduler {
 public:
  Scheduler(const Terms& terms, const TermIds& ids, bool has_lanes)
      : terms_(terms), latency_(has_lanes ? kLatencyOfBlock : kLatencyOfOneLane), states_(terms.size()) {
    for (const TermId id : ids) states_[id].is_member = true;
    for (auto id = ids.rbegin(); id != ids.rend(); ++id) {
      for (const TermId operand : terms[*id].operands()) {
        if (!states_[operand].is_member) continue;
        ++states_[*id].awaited;
        states_[operand].readers.push_back(*id);
        states_[operand].urgency = std::max(states_[operand].urgency, states_[*id].urgency + 1);
      }
    }
    for (const TermId id : ids) {
      // One lane is bound by its longest chain. A block is bound by L1, and the written order keeps few terms alive.
      if (has_lanes) states_[id].urgency = -id;
      if (states_[id].awaited == 0) make_ready(id);
    }
  }

  std::vector<TermIds> run() && {
    // A carry that is saved at once can then take its next value in place.
    while (take_most_urgent([](Code code) { return code == Code::Load || code == Code::Store; })) {
    }
    while (take_multiply_adds() || take_most_urgent([](Code code) { return code != Code::Store; }) ||
           take_most_urgent([](Code) { return true; })) {
    }
    return std::move(runs_);
  }

 private:
  struct State {
    bool is_member = false;
    int awaited = 0, urgency = 0;
    int earliest = 0;  ///< The turn at which its operands are there.
    TermIds readers;
  };
  /// The most urgent first.
  using Queue = std::set<std::pair<int, TermId>>;

  void make_ready(TermId id) { ready_[terms_[id].operation].emplace(-states_[id].urgency, id); }

  void take(TermId id) {
    runs_.back().push_back(id);
    turn_ = std::max(turn_, states_[id].earliest) + 1;
    for (const TermId reader : states_[id].readers) {
      states_[reader].earliest = turn_ + latency_ - 1;
      if (--states_[reader].awaited == 0) make_ready(reader);
    }
  }

  /// The most urgent that need not wait, or else the one that waits least.
  Queue::const_iterator choose(const Queue& queue) const {
    auto best = queue.begin();
    for (auto entry = best; entry != queue.end(); ++entry) {
      if (states_[entry->second].earliest <= turn_) return entry;
      if (states_[entry->second].earliest < states_[best->second].earliest) best = entry;
    }
    return best;
  }

  bool take_multiply_adds() {
    const auto found = std::ranges::find_if(
        ready_, [](const auto& entry) { return entry.first.code == Code::MultiplyAdd && !entry.second.empty(); });
    if (found == ready_.end()) return false;
    runs_.emplace_back();
    for (Queue& queue = found->second; !queue.empty();) take(queue.extract(choose(queue)).value().second);
    return true;
  }

  /// Makes a run of the most urgent term whose code is allowed, and of all like it that are ready now.
  bool take_most_urgent(bool (*is_allowed)(Code)) {
    Queue* best = nullptr;
    for (auto& [operation, queue] : ready_)
      if (is_allowed(operation.code) && !queue.empty() && (!best || *queue.begin() < *best->begin())) best = &queue;
    if (!best) return false;
    runs_.emplace_back();
    for (const auto& [key, id] : std::exchange(*best, {})) take(id);
    return true;
  }

  const Terms& terms_;
  int latency_, turn_ = 0;
  std::vector<State> states_;  // for each term
  std::map<Operation, Queue> ready_;
  std::vector<TermIds> runs_;
};

}  // namespace

std::vector<TermIds> schedule(const Terms& terms, const TermIds& ids, bool has_lanes) {
  return Scheduler(terms, ids, has_lanes).run();
}

}  // namespace cotan::cpu::small_loops
