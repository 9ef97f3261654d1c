// Posts a team's loops, deals out their tasks, and has its helpers wait, sleep and wake.
#include "backends/cpu/team.h"

#include <algorithm>
#include <chrono>
#include <thread>
#include <utility>

#include "backends/cpu/thread_pool.h"
#include "platform/topology.h"

namespace cotan::cpu {
namespace {

using Clock = std::chrono::steady_clock;

// Long enough to bridge the gap between two runs in a loop, short enough that an idle process costs nothing.
constexpr std::chrono::microseconds kSpinTime{50};
// Amid a run a helper waits this much longer, but lets any other thread have its core. Waking takes some 50 µs, which
// is little beside a longer wait.
constexpr std::chrono::microseconds kYieldTime{1000};
// Waking a thread is a system call, so each thread wakes only so many: 64 are up after three rounds.
constexpr int kWokenByEach = 4;

/// Spins until `done()` holds or kSpinTime has passed, and says which.
template <class Condition>
bool spin_until(Condition done) {
  if (done()) return true;
  const auto deadline = Clock::now() + kSpinTime;
  do {
    for (int attempt = 0; attempt < 32; ++attempt) {
      if (done()) return true;
      relax_core();
    }
  } while (Clock::now() < deadline);
  return false;
}

}  // namespace

void Team::run(int threads, int64_t tasks, Body body) {
  const int64_t first = notice_.end.load(std::memory_order_relaxed);
  const Loop loop{.first = first, .end = first + tasks, .workers = std::min(threads, size())};
  most_workers_ = std::max(most_workers_, loop.workers);
  post(loop, body);
  work(loop, 0);
  const auto is_done = [&] { return finished_tasks() == loop.end; };
  if (!spin_until(is_done))
    while (!is_done()) std::this_thread::yield();
  if (!error_) return;
  notice_.has_failed = false;
  std::rethrow_exception(std::exchange(error_, nullptr));
}

void Team::serve(int seat) {
  for (int64_t known_end = 0; seat < size(); await_news(seat, known_end)) {
    const Loop loop = read_notice();
    known_end = loop.end;
    if (loop.first < loop.end && seat < loop.workers) work(loop, seat);
  }
}

/// The first store leaves the notice with no tasks, and only the last gives it some again.
void Team::post(const Loop& loop, Body body) {
  notice_.first.store(loop.first, std::memory_order_relaxed);
  notice_.workers.store(loop.workers, std::memory_order_release);
  notice_.body = body;
  notice_.end.store(loop.end);
}

/// Reads in the opposite order. So it gives one whole loop, or no tasks if it met the posting of the next.
Team::Loop Team::read_notice() const {
  const int64_t end = notice_.end.load();
  const int workers = notice_.workers.load();
  return {.first = notice_.first.load(), .end = end, .workers = workers};
}

void Team::work(const Loop& loop, int seat) {
  const int first_woken = seat * kWokenByEach + 1;
  for (int other = first_woken; other < std::min(first_woken + kWokenByEach, loop.workers); ++other) wake(other);
  const int cluster = current_cluster();
  if (seats_[seat].cluster.load(std::memory_order_relaxed) != cluster) seats_[seat].cluster = cluster;

  // Its own run comes first, then those whose data is in the cache that it shares, and then all.
  for (const bool goes_far : {false, true}) {
    for (int step = 0; step < loop.workers; ++step) {
      const int owner = (seat + step) % loop.workers;
      if (goes_far || seats_[owner].cluster.load(std::memory_order_relaxed) == cluster) work_on_run(loop, owner, seat);
      if (notice_.end.load(std::memory_order_relaxed) != loop.end) return;
    }
  }
}

/// A run that is spent is only read, so its line stays in the cache of every thread that looks.
void Team::work_on_run(const Loop& loop, int owner, int seat) {
  const int64_t begin = loop.first + part_start(loop.end - loop.first, loop.workers, owner);
  const int64_t end = loop.first + part_start(loop.end - loop.first, loop.workers, owner + 1);
  std::atomic<int64_t>& next = seats_[owner].next;
  for (int64_t seen = next.load(std::memory_order_relaxed); seen < end && seat < size();) {
    const int64_t task = std::max(seen, begin);
    if (!next.compare_exchange_weak(seen, task + 1, std::memory_order_relaxed)) continue;
    run_task(task - loop.first, seat);
    seen = next.load(std::memory_order_relaxed);
  }
}

void Team::run_task(int64_t task, int seat) noexcept {
  try {
    if (!notice_.has_failed.load(std::memory_order_relaxed)) notice_.body(task, seat);
  } catch (...) {
    if (!notice_.has_failed.exchange(true)) error_ = std::current_exception();
  }
  std::atomic<int64_t>& finished = seats_[seat].finished;
  finished.store(finished.load(std::memory_order_relaxed) + 1, std::memory_order_release);
}

/// These loads overlap, where threads that added to one counter would have to queue.
int64_t Team::finished_tasks() const {
  int64_t count = 0;
  for (int seat = 0; seat < most_workers_; ++seat) count += seats_[seat].finished.load(std::memory_order_acquire);
  return count;
}

/// Returns when there is a new loop for the seat, or the seat is gone. It also does on being woken, even if the loop
/// is over by then, so that the helper is spinning when the next one comes.
void Team::await_news(int seat, int64_t known_end) {
  const auto has_news = [&] { return seat >= size() || (notice_.end != known_end && seat < notice_.workers); };
  if (spin_until(has_news)) return;
  for (const auto deadline = Clock::now() + kYieldTime; is_held_ && Clock::now() < deadline;) {
    std::this_thread::yield();
    if (has_news()) return;
  }
  if (spin_until(has_news)) return;  // the run may have just ended, and the next be about to start

  Seat& own = seats_[seat];
  std::unique_lock lock(own.mutex);
  own.is_asleep = true;
  if (!has_news()) own.alarm.wait(lock, [&] { return !own.is_asleep; });
  own.is_asleep = false;
}

void Team::wake(int seat) {
  Seat& sleeper = seats_[seat];
  if (!sleeper.is_asleep) return;
  {
    const std::lock_guard lock(sleeper.mutex);
    sleeper.is_asleep = false;
  }
  sleeper.alarm.notify_one();
}

void Team::resize(int size) {
  if (size == this->size()) return;
  const int before = notice_.size.exchange(size);
  for (int seat = size; seat < before; ++seat) wake(seat);
}

std::optional<int> Team::take_vacant_seat() {
  for (int seat = 1; seat < size(); ++seat)
    if (!std::exchange(seats_[seat].is_taken, true)) return seat;
  return std::nullopt;
}

}  // namespace cotan::cpu
