#include "backends/cpu/thread_pool.h"

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <stdexcept>
#include <thread>
#include <vector>

#include "backends/cpu/platform.h"

namespace cotan::cpu {
namespace {

/// Whether a loop runs each task once, and never gives one worker number to two calls at a time.
bool loop_is_sound(int threads, int tasks) {
  std::vector<std::atomic<int>> runs(tasks), users(threads);
  std::atomic<bool> sound = true;
  parallel_for(threads, tasks, [&](int64_t task, int worker) {
    if (users.at(worker)++ != 0) sound = false;
    ++runs.at(task);
    --users[worker];
  });
  for (const auto& count : runs) sound = sound && count == 1;
  return sound;
}

/// Runs two tasks that wait for each other, which ends only if a second thread joins in.
void meet_a_helper() {
  std::atomic<int> arrived = 0;
  parallel_for(2, 2, [&](int64_t, int) {
    for (++arrived; arrived < 2;) std::this_thread::yield();
  });
}

TEST(ThreadPool, RunsEveryTaskOnce) {
  for (const int threads : {1, 2, 3, 1000})
    for (const int tasks : {0, 1, 2, 7, 5000}) EXPECT_TRUE(loop_is_sound(threads, tasks)) << threads << " " << tasks;
}

TEST(ThreadPool, RangesCoverTheCountAndSmallWorkStaysWhole) {
  std::atomic<int64_t> covered = 0, calls = 0;
  const auto count = [&](int64_t begin, int64_t end, int) { covered += end - begin, ++calls; };
  parallel_ranges(4, 0, 1, count);
  parallel_ranges(4, 100, 1, count);
  EXPECT_EQ(calls, 1);
  parallel_ranges(4, 1001, 1e6, count);
  EXPECT_EQ(covered, 1101);
  EXPECT_GT(calls, 4);
}

TEST(ThreadPool, CarriesAnExceptionToTheCaller) {
  for (const int64_t bad : {0, 999}) {
    const auto body = [&](int64_t task, int) {
      if (task == bad) throw std::range_error("bad task");
    };
    EXPECT_THROW(parallel_for(2, 1000, body), std::range_error);
  }
  EXPECT_TRUE(loop_is_sound(2, 1000));
}

TEST(ThreadPool, ServesConcurrentAndNestedCallers) {
  std::atomic<int> failures = 0;
  std::vector<std::thread> callers(4);
  for (std::thread& caller : callers)
    caller = std::thread([&] { parallel_for(2, 200, [&](int64_t, int) { failures += !loop_is_sound(3, 50); }); });
  for (std::thread& caller : callers) caller.join();
  EXPECT_EQ(failures, 0);
}

TEST(ThreadPool, WakesAfterSleepingAndAfterFork) {
  if (available_cores() < 2) GTEST_SKIP() << "needs two cores";
  meet_a_helper();
  usleep(2000);
  meet_a_helper();
  const pid_t child = fork();
  if (child == 0) {
    alarm(20);
    meet_a_helper();
    _exit(0);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

TEST(Platform, ForcesEachSupportedInstructionSet) {
  const Isa usual = active_isa();
  for (const Isa isa : supported_isas()) {
    const ScopedIsa forced(isa);
    EXPECT_EQ(active_isa(), isa);
  }
  EXPECT_EQ(active_isa(), usual);
}

}  // namespace
}  // namespace cotan::cpu
