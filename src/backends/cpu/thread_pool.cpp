// The pool: helper threads that callers borrow, one loop at a time.
#include "backends/cpu/thread_pool.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>

#include "backends/cpu/platform.h"

namespace cotan::cpu {
namespace {

// Long enough to bridge the gap between two kernels of one graph, short enough that an idle process costs nothing.
constexpr std::chrono::microseconds kSpinTime{50};
// Handing work to a spinning thread and collecting it takes a few cache misses each way, some 1,000 cycles in all.
constexpr double kCyclesPerThread = 6000;
// With a few ranges each, threads that run at different speeds still finish together.
constexpr int kRangesPerThread = 4;
// Bounds a loop's bookkeeping, which lives on the caller's stack.
constexpr int kMostThreads = 256;

/// Spins until `done()` holds or kSpinTime has passed, and says which.
template <class Condition>
bool spin_until(Condition done) {
  if (done()) return true;
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  do {
    for (int attempt = 0; attempt < 32; ++attempt) {
      if (done()) return true;
      relax_core();
    }
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

/// One parallel loop in progress.
class Loop {
 public:
  Loop(int workers, int64_t tasks, FunctionRef<void(int64_t, int)> body) : workers_(workers), body_(body) {
    for (int worker = 0; worker < workers; ++worker) {
      runs_[worker].next = part_start(tasks, workers, worker);
      runs_[worker].end = part_start(tasks, workers, worker + 1);
    }
  }

  void work(int worker) noexcept {
    try {
      for (int step = 0; step < workers_; ++step) {
        Run& run = runs_[(worker + step) % workers_];
        for (int64_t task; (task = __atomic_fetch_add(&run.next, 1, __ATOMIC_RELAXED)) < run.end;) body_(task, worker);
      }
    } catch (...) {
      if (!failed_.exchange(true)) error_ = std::current_exception();
    }
  }

  void rethrow() const {
    if (error_) std::rethrow_exception(error_);
  }

 private:
  // `next` is no std::atomic, whose constructor would clear all kMostThreads cache lines for every loop.
  struct alignas(kCacheLineBytes) Run {
    int64_t next, end;
  };

  int workers_;
  FunctionRef<void(int64_t, int)> body_;
  std::atomic<bool> failed_{false};
  std::exception_ptr error_;
  Run runs_[kMostThreads];
};

/// A thread that one caller at a time may borrow. It starts when first borrowed.
class alignas(kCacheLineBytes) Helper {
 public:
  /// Offers a loop, unless another caller has this helper. After true, `release` must follow.
  bool borrow(Loop& loop, int worker) {
    State idle = State::Idle;
    if (!state_.compare_exchange_strong(idle, State::Borrowed)) return false;
    loop_ = &loop;
    worker_ = worker;
    if (!started_) start();
    state_ = State::Offered;
    if (asleep_) {
      const std::lock_guard lock(mutex_);
      wake_.notify_one();
    }
    return true;
  }

  /// Withdraws the offer if the thread has not taken it up, so that nobody waits for a thread to wake. Otherwise waits
  /// for its last task.
  void release() {
    State offered = State::Offered;
    if (state_.compare_exchange_strong(offered, State::Idle)) return;
    const auto finished = [this] { return state_.load(std::memory_order_acquire) == State::Borrowed; };
    while (!spin_until(finished)) std::this_thread::yield();
    state_.store(State::Idle, std::memory_order_release);
  }

 private:
  enum class State { Idle, Borrowed, Offered, Working };

  void start() {
    try {
      std::thread([this] { serve(); }).detach();
      started_ = true;
    } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): the caller then does the work itself
    }
  }

  [[noreturn]] void serve() {
    const auto has_offer = [this] { return state_ == State::Offered; };
    for (;;) {
      if (!spin_until(has_offer)) {
        std::unique_lock lock(mutex_);
        asleep_ = true;
        if (!has_offer()) wake_.wait(lock);  // even if that offer is withdrawn, spin for the next one
        asleep_ = false;
      }
      State offered = State::Offered;
      if (!state_.compare_exchange_strong(offered, State::Working)) continue;
      loop_->work(worker_);
      state_.store(State::Borrowed, std::memory_order_release);
    }
  }

  std::atomic<State> state_{State::Idle};
  std::atomic<bool> asleep_{false};
  bool started_ = false;
  int worker_ = 0;
  Loop* loop_ = nullptr;
  std::mutex mutex_;
  std::condition_variable wake_;
};

class Pool {
 public:
  /// The pool is never destroyed, so that exit neither waits for its threads nor frees what they are using. A forked
  /// child has none of those threads, and starts afresh in the same memory.
  static Pool& shared() {
    static Pool* const pool = [] {
      call_after_fork([] { shared().forget_threads(); });
      return new Pool;
    }();
    return *pool;
  }

  void run(int threads, int64_t tasks, FunctionRef<void(int64_t, int)> body) {
    // Each caller occupies a core itself, which leaves that many fewer for helpers.
    const int free_cores = cores_ - ++callers_;
    const int workers = std::clamp(free_cores + 1, 1, threads);
    Loop loop(workers, tasks, body);
    Helper* borrowed[kMostThreads];
    int count = 0;
    for (int index = 0; index < free_cores && count + 1 < workers; ++index)
      if (helpers_[index].borrow(loop, count + 1)) borrowed[count++] = &helpers_[index];
    loop.work(0);
    for (int index = 0; index < count; ++index) borrowed[index]->release();
    --callers_;
    loop.rethrow();
  }

 private:
  void forget_threads() {
    for (int index = 0; index < cores_ - 1; ++index) std::construct_at(&helpers_[index]);
    callers_ = 0;
  }

  const int cores_ = std::min(available_cores(), kMostThreads);
  const std::unique_ptr<Helper[]> helpers_ = std::make_unique<Helper[]>(cores_ - 1);
  std::atomic<int> callers_{0};
};

}  // namespace

void parallel_for(int threads, int64_t tasks, FunctionRef<void(int64_t, int)> body) {
  if (threads > 1 && tasks > 1) return Pool::shared().run(std::min<int64_t>(threads, tasks), tasks, body);
  for (int64_t task = 0; task < tasks; ++task) body(task, 0);
}

int useful_threads(int threads, double cycles) {
  return std::max(1, static_cast<int>(std::min<double>(threads, cycles / kCyclesPerThread)));
}

void parallel_ranges(int threads, int64_t count, double cycles_per_item,
                     FunctionRef<void(int64_t, int64_t, int)> body) {
  const double cycles = cycles_per_item * static_cast<double>(count);
  const int workers = useful_threads(threads, cycles);
  const int each = workers == 1 ? 1 : useful_threads(kRangesPerThread, cycles / workers);
  const int64_t ranges = std::min<int64_t>(count, workers * each);
  parallel_for(workers, ranges, [&](int64_t range, int worker) {
    body(part_start(count, ranges, range), part_start(count, ranges, range + 1), worker);
  });
}

}  // namespace cotan::cpu
