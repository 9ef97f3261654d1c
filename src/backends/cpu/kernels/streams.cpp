// Cuts each thread's share into tasks, of which each goes on along the streams from where the last one ended.
#include "backends/cpu/kernels/streams.h"

#include <algorithm>

#include "backends/cpu/thread_pool.h"

namespace cotan::cpu {
namespace {

// With so many in a share, a thread that starts late or runs slowly keeps nobody waiting for long.
constexpr int64_t kMostTasks = 32;
// Starting an epilogue takes as long as some pieces do, so a task that must should have this much to read.
constexpr int64_t kLongTaskBytes = 1 << 20;
constexpr double kCyclesPerByte = 0.2;  // roughly, to fetch it

}  // namespace

Streams::Streams(int64_t pieces, int ways, int64_t bytes, int threads) : pieces_(pieces), streams_(kStreams / ways) {
  const int64_t all_bytes = pieces * ways * bytes;
  threads_ = std::min<int64_t>(pieces, useful_threads(threads, kCyclesPerByte * static_cast<double>(all_bytes)));
  tasks_ = std::min(kMostTasks, ceil_div(pieces, threads_ * streams_));
  long_tasks_ = std::clamp<int64_t>(all_bytes / threads_ / kLongTaskBytes, 1, tasks_);
}

void Streams::run(Multiply multiply, OnFinished on_finished) const {
  const int64_t tasks = on_finished ? long_tasks_ : tasks_;
  parallel_for(threads_, threads_ * tasks, [=, this](int64_t task, int worker) {
    run_task(task / tasks, task % tasks, tasks, worker, multiply, on_finished);
  });
}

void Streams::run_task(int64_t share, int64_t task, int64_t tasks, int worker, Multiply multiply,
                       OnFinished on_finished) const {
  const int64_t first = part_start(pieces_, threads_, share), count = part_start(pieces_, threads_, share + 1) - first;
  int64_t starts[kStreams + 1];
  for (int stream = 0; stream <= streams_; ++stream) starts[stream] = first + part_start(count, streams_, stream);
  const int64_t length = ceil_div(count, streams_);
  const int64_t begin = part_start(length, tasks, task), end = part_start(length, tasks, task + 1);

  for (int64_t step = begin; step < end; ++step) {
    int64_t pieces[kStreams];
    size_t taken = 0;
    for (int stream = 0; stream < streams_; ++stream)
      if (starts[stream] + step < starts[stream + 1]) pieces[taken++] = starts[stream] + step;
    multiply({pieces, taken});
  }
  if (!on_finished) return;
  for (int stream = 0; stream < streams_; ++stream) {
    const int64_t from = starts[stream] + begin, to = std::min(starts[stream] + end, starts[stream + 1]);
    if (from < to) on_finished(from, to, worker);
  }
}

}  // namespace cotan::cpu
