// Stands in for src/backends/cpu/thread_pool.cpp: runs each loop's tasks in turn, and times them.
#include "recording_pool.h"

#include <chrono>

#include "backends/cpu/team_scope.h"
#include "backends/cpu/thread_pool.h"

namespace cotan::cpu {
namespace {

Recording recording;
double program_start = 0;
int scopes = 0;
bool is_in_loop = false;

double clock_seconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

double now() { return recording.seconds + (clock_seconds() - program_start); }

}  // namespace

Recording take_recording() {
  Recording taken = recording;  // a copy, so that the next one has its memory already
  recording.loops.clear();
  recording.task_seconds.clear();
  recording.seconds = 0;
  return taken;
}

TeamScope::TeamScope() {
  if (scopes++ == 0) program_start = clock_seconds();
}

TeamScope::~TeamScope() {
  if (--scopes == 0) recording.seconds = now();
}

/// Every task is worker 0's, since each real worker would find its scratch memory in its own cache.
void parallel_for(int threads, int64_t tasks, FunctionRef<void(int64_t, int)> body) {
  if (threads <= 1 || tasks <= 1 || is_in_loop || scopes == 0) {
    for (int64_t task = 0; task < tasks; ++task) body(task, 0);
    return;
  }
  is_in_loop = true;
  std::vector<double>& seconds = recording.task_seconds;
  Recording::Loop loop{.threads = threads, .start_seconds = now(), .first_task = seconds.size()};
  loop.end_seconds = loop.start_seconds;
  for (int64_t task = 0; task < tasks; ++task) {
    body(task, 0);
    const double end = now();
    seconds.push_back(end - loop.end_seconds);
    loop.end_seconds = end;
  }
  loop.end_task = seconds.size();
  recording.loops.push_back(loop);
  is_in_loop = false;
}

}  // namespace cotan::cpu
