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

}  // namespace cotan::data
