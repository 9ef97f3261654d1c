// A pool of more cores than the machine may have, so that its teams are large and its helpers often descheduled.
#include "backends/cpu/pool.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <stdexcept>
#include <thread>
#include <vector>

namespace cotan::cpu {
namespace {

constexpr int kCores = 12;

class Caller {
 public:
  ~Caller() {
    if (booking_) pool().release(*booking_);
  }

  void run(int threads, int64_t tasks, Team::Body body) { pool().run(booking_, threads, tasks, body); }
  int team_size() const { return booking_->team.size(); }

  /// Ends only if that many threads are in the loop at once.
  void meet(int threads) {
    std::atomic<int> arrived = 0;
    run(threads, threads, [&](int64_t, int) {
      for (++arrived; arrived < threads;) std::this_thread::yield();
    });
  }

  /// Whether each task runs once, and no two calls have one worker number at a time. The counts are plain, so that
  /// ThreadSanitizer sees any that the pool leaves unordered.
  bool loop_is_sound(int threads, int tasks) {
    std::vector<int> runs(tasks), calls(threads);
    run(threads, tasks, [&](int64_t task, int worker) {
      const int before = calls.at(worker);
      if (task % 8 == 0) std::this_thread::yield();
      ++runs.at(task);
      calls[worker] = before + 1;
    });
    for (const int count : calls) tasks -= count;
    return tasks == 0 && std::ranges::count(runs, 1) == std::ssize(runs);
  }

 private:
  static Pool& pool() {
    static Pool* const pool = new Pool(kCores);
    return *pool;
  }

  Pool::Booking* booking_ = nullptr;
};

TEST(ThreadTeams, GrowToTheLargestLoopAndWakeEveryHelper) {
  Caller caller;
  caller.meet(3);
  caller.meet(kCores);
  std::this_thread::sleep_for(std::chrono::milliseconds(20));
  caller.meet(kCores);
  EXPECT_TRUE(caller.loop_is_sound(1000, 2000));
  EXPECT_EQ(caller.team_size(), kCores);
}

TEST(ThreadTeams, GiveUpHelpersAmidARunAndGetThemBack) {
  Caller first;
  first.meet(kCores);
  {
    Caller second;
    second.run(kCores, kCores, [](int64_t, int) {});
    EXPECT_EQ(first.team_size(), kCores / 2);
    second.meet(kCores / 2);

    Caller modest;
    modest.meet(2);
    EXPECT_EQ(first.team_size(), (kCores - 2) / 2);
    EXPECT_EQ(second.team_size(), (kCores - 2) / 2);
  }
  first.meet(kCores);
}

TEST(ThreadTeams, LeaveOnlyItsPresentTaskToAHelperThatIsHeldUp) {
  constexpr int kTasks = 100;
  Caller caller;
  std::atomic<int> done = 0;
  std::atomic<bool> is_held_up = false;
  caller.run(4, kTasks, [&](int64_t, int worker) {
    if (worker == 1 && !is_held_up.exchange(true))
      while (done < kTasks - 1) std::this_thread::yield();
    while (!is_held_up) std::this_thread::yield();
    ++done;
  });
  EXPECT_EQ(done, kTasks);
}

TEST(ThreadTeams, StaySoundWhileCallersComeAndGoAndTasksThrow) {
  std::vector<std::thread> threads(3);
  for (int thread = 0; thread < std::ssize(threads); ++thread) {
    threads[thread] = std::thread([thread] {
      for (int round = 0; round < 10; ++round) {
        Caller caller;
        for (int loop = 0; loop < 5; ++loop)
          EXPECT_TRUE(caller.loop_is_sound(2 + (thread + round * 3 + loop * 5) % kCores, 2 + round * loop));
        EXPECT_THROW(caller.run(kCores, 30, [](int64_t, int) { throw std::range_error("bad"); }), std::range_error);
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
}

}  // namespace
}  // namespace cotan::cpu
