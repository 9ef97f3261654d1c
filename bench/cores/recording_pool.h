// What a pool that has no threads notes while it runs every task itself.
#pragma once

#include <cstddef>
#include <vector>

namespace cotan::cpu {

/// Its clock runs only within programs, as that of a profile does.
struct Recording {
  struct Loop {
    int threads;
    double start_seconds, end_seconds;
    size_t first_task, end_task;
  };

  std::vector<Loop> loops;
  std::vector<double> task_seconds;
  double seconds = 0;
};

/// Gives what was noted since the last call.
Recording take_recording();

}  // namespace cotan::cpu
