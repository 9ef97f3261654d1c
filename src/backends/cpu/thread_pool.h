// Parallel loops on the one pool of threads that the whole process shares.
//
// A loop asks for `threads` threads, the caller among them, and gets as many as are free: none may be, when other
// callers hold the cores. Results repeat bit for bit all the same, provided that the work is cut into tasks by the
// requested count alone, and that partial sums are kept per task and never per worker.
#pragma once

#include <cstdint>

#include "backends/cpu/function_ref.h"
#include "ir/ceil_div.h"

namespace cotan::cpu {

/// Calls `body(task, worker)` for every task in [0, tasks) and returns when all are done. `worker` is below `threads`
/// and no two calls that overlap have the same one, so it can index scratch memory. Each worker starts on its own run
/// of consecutive tasks, the same from loop to loop, which keeps rows in its cache; then it helps with the others'
/// runs. Allocates nothing. If calls throw, the remaining tasks may be skipped and one exception is rethrown here.
void parallel_for(int threads, int64_t tasks, FunctionRef<void(int64_t task, int worker)> body);

/// How many of `threads` repay their start-up on work that would take one core about `cycles`.
int useful_threads(int threads, double cycles);

/// Calls `body(begin, end, worker)` on ranges that together cover [0, count), using only as many threads as are useful.
void parallel_ranges(int threads, int64_t count, double cycles_per_item,
                     FunctionRef<void(int64_t begin, int64_t end, int worker)> body);

/// Where part `index` starts when `count` items are cut into `parts` nearly equal runs.
constexpr int64_t part_start(int64_t count, int64_t parts, int64_t index) { return count * index / parts; }

constexpr int64_t round_up(int64_t value, int64_t multiple) { return ceil_div(value, multiple) * multiple; }

}  // namespace cotan::cpu
