// A caller and the helpers that sit with it, who are given each loop by one broadcast.
//
// A team numbers its tasks on from loop to loop, so nothing is ever reset: a counter that an earlier loop left behind
// is simply below its run, and a helper that comes late finds every counter beyond the loop that it knows of.
//
//                  first                                   end      the notice: one line, which all helpers watch
//     tasks   ... ──┼─────────────┬────────────┬────────────┼── ...
//                   │▓▓▓▓▓▓▓░░░░░░│▓▓▓▓▓▓▓▓▓▓▓▓│░░░░░░░░░░░░│       ▓ is taken
//     seats         0      ↑next  1       next↑ 2 (its helper is away, and its `next` is still far to the left)
//
// Each thread takes tasks from its own run, and then from the others'. The caller waits for tasks and never for
// threads, so a helper that sleeps or is descheduled holds nothing up unless it is amid a task.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <mutex>
#include <optional>
#include <vector>

#include "backends/cpu/function_ref.h"
#include "backends/cpu/platform.h"

namespace cotan::cpu {

class Team {
 public:
  using Body = FunctionRef<void(int64_t task, int worker)>;

  explicit Team(int most_seats) : seats_(most_seats) {}

  /// For the caller, who has seat 0: as `parallel_for`, on up to `threads` of the seats.
  void run(int threads, int64_t tasks, Body body);
  /// For the helper in a seat: works on each loop, until the team has shrunk past that seat.
  void serve(int seat);

  // The rest is for the pool, under its lock.

  /// The seats in use, the caller's included. Some may be vacant for a while.
  int size() const { return notice_.size.load(); }
  void resize(int size);
  /// While a caller holds the team, more loops are sure to come, and helpers wait longer before they sleep.
  void set_held(bool is_held) { is_held_.store(is_held, std::memory_order_relaxed); }
  std::optional<int> take_vacant_seat();
  void vacate(int seat) { seats_[seat].is_taken = false; }

 private:
  struct Loop {
    int64_t first, end;
    int workers;
  };

  struct alignas(kCacheLineBytes) Notice {
    std::atomic<int64_t> first{0}, end{0};
    std::atomic<int> workers{0}, size{1};
    std::atomic<bool> has_failed{false};
    Body body;  // may be read only with a task in hand
  };

  struct Seat {
    // These change with every task.
    alignas(kCacheLineBytes) std::atomic<int64_t> next{0};
    std::atomic<int64_t> finished{0};  // how many tasks were ever done from this seat
    // These hardly ever do, so that reading them costs nothing.
    alignas(kCacheLineBytes) std::atomic<int> cluster{0};
    std::atomic<bool> is_asleep{false};
    bool is_taken = false;
    std::mutex mutex;
    std::condition_variable alarm;
  };

  void post(const Loop& loop, Body body);
  Loop read_notice() const;
  void work(const Loop& loop, int seat);
  void work_on_run(const Loop& loop, int owner, int seat);
  void run_task(int64_t task, int seat) noexcept;
  int64_t finished_tasks() const;
  void await_news(int seat, int64_t known_end);
  void wake(int seat);

  Notice notice_;
  std::vector<Seat> seats_;
  alignas(kCacheLineBytes) std::atomic<bool> is_held_{false};
  int most_workers_ = 0;  // of any loop so far
  std::exception_ptr error_;
};

}  // namespace cotan::cpu
