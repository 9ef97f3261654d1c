// Work on many files or rows at once. The kernels' pool is not used, since its threads spin while they wait.
#pragma once

#include <cstdint>
#include <functional>

namespace cotan::data {

/// Calls `task` with each index below `count`, on the machine's cores. If tasks throw, the error is that of the lowest
/// index, as in a plain loop.
void in_parallel(int64_t count, const std::function<void(int64_t index)>& task);

/// The same for short tasks. One thread takes a whole run of indices, in order. The runs depend on the count alone, so
/// what is summed by run comes out the same on any machine.
void in_runs(int64_t count, const std::function<void(int64_t run, int64_t index)>& task);
int64_t run_count(int64_t count);

}  // namespace cotan::data
