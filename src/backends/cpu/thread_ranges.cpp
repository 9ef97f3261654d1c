// How many threads a piece of work is worth, and how a range is cut for them.
#include <algorithm>

#include "backends/cpu/thread_pool.h"

namespace cotan::cpu {
namespace {

// Handing out a loop and collecting it takes a few cache misses each way, and its data must then move between cores.
constexpr double kFewestSharedCycles = 12000;
// Further threads hear the same broadcast, and cost only the misses that they wait for themselves.
constexpr double kCyclesPerThread = 3000;
// With a few ranges each, threads that run at different speeds still finish together.
constexpr int kRangesPerThread = 4;

}  // namespace

int useful_threads(int threads, double cycles) {
  if (cycles < kFewestSharedCycles) return 1;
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
