// Two orders. In list scheduling, multiply-adds go on for as long as any is ready, so that the other terms gather
// meanwhile. Chains are followed depth first.
#include "backends/cpu/small_loops/scheduling.h"

#include <cmath>
#include <set>
#include <utility>

#include "backends/cpu/small_loops/costs.h"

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

class ChainScheduler {
 public:
  ChainScheduler(const LoopTerms& loop, const TermIds& ids)
      : terms_(loop.terms), ids_(ids), arrivals_(terms_.size(), -HUGE_VAL), is_due_(terms_.size()) {
    for (const TermId id : ids) is_due_[id] = true;
    // The first step shows which carries come late to the second.
    for (const Carry& carry : loop.carries) arrivals_[carry.state] = 0;
    time_step();
    for (const Carry& carry : loop.carries) arrivals_[carry.state] = arrivals_[carry.next];
    time_step();
  }

  std::vector<TermIds> run() && {
    TermIds latest_first = ids_;
    std::ranges::stable_sort(latest_first, std::greater(), [&](TermId id) { return arrivals_[id]; });
    for (const TermId id : latest_first) take(id);
    return std::move(runs_);
  }

 private:
  void time_step() {
    for (const TermId id : ids_) {
      double ready = 0;
      for (const TermId operand : terms_[id].operands()) ready = std::max(ready, arrivals_[operand]);
      arrivals_[id] = ready + latency_of(terms_[id].operation);
    }
  }

  void take(TermId id) {
    if (!is_due_[id]) return;
    is_due_[id] = false;
    const Term& term = terms_[id];
    TermIds operands(term.operands().begin(), term.operands().end());
    std::ranges::stable_sort(operands, {}, [&](TermId operand) { return arrivals_[operand]; });
    for (const TermId operand : operands) take(operand);
    if (runs_.empty() || !can_join(runs_.back(), term)) runs_.emplace_back();
    runs_.back().push_back(id);
  }

  bool can_join(const TermIds& run, const Term& term) const {
    return terms_[run[0]].operation == term.operation &&
           (term.operation.code == Code::MultiplyAdd || std::ranges::find_first_of(run, term.operands()) == run.end());
  }

  const Terms& terms_;
  const TermIds& ids_;
  std::vector<double> arrivals_;  // for each term, in cycles
  std::vector<bool> is_due_;
  std::vector<TermIds> runs_;
};

}  // namespace

std::vector<TermIds> schedule(const Terms& terms, const TermIds& ids, bool has_lanes) {
  return Scheduler(terms, ids, has_lanes).run();
}

std::vector<TermIds> schedule_in_chains(const LoopTerms& loop, const TermIds& ids) {
  return ChainScheduler(loop, ids).run();
}

}  // namespace cotan::cpu::small_loops
