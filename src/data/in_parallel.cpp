// Threads that take the next index until none is left.
#include "data/in_parallel.h"

#include <algorithm>
#include <atomic>
#include <future>
#include <mutex>
#include <vector>

#include "platform/system.h"

namespace cotan::data {

void in_parallel(int64_t count, const std::function<void(int64_t)>& task) {
  static const int64_t cores = std::max(permitted_cores(), 1);
  std::atomic<int64_t> next = 0;
  std::mutex mutex;
  int64_t first_failure = count;
  std::exception_ptr error;
  const auto work = [&] {
    for (int64_t index = next++; index < count; index = next++) {
      try {
        task(index);
      } catch (...) {
        next = count;  // all lower indices have been taken, and will finish
        const std::lock_guard lock(mutex);
        if (index < first_failure) error = std::current_exception();
        first_failure = std::min(first_failure, index);
      }
    }
  };
  std::vector<std::future<void>> helpers;
  for (int64_t helper = 1; helper < std::min(cores, count); ++helper)
    helpers.push_back(std::async(std::launch::async | std::launch::deferred, work));
  work();
  for (std::future<void>& helper : helpers) helper.get();
  if (error) std::rethrow_exception(error);
}

int64_t run_count(int64_t count) {
  constexpr int64_t kShortestRun = 32, kMostRuns = 1024;  // which keep a large machine evenly busy
  return std::min((count + kShortestRun - 1) / kShortestRun, kMostRuns);
}

void in_runs(int64_t count, const std::function<void(int64_t, int64_t)>& task) {
  const int64_t runs = run_count(count);
  in_parallel(runs, [&](int64_t run) {
    for (int64_t index = count * run / runs; index < count * (run + 1) / runs; ++index) task(run, index);
  });
}

}  // namespace cotan::data
