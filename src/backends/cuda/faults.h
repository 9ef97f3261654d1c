// Indices that kernels found out of range, from the run that met them until somebody reads a result.
#pragma once

#include <list>
#include <mutex>
#include <thread>

#include "backends/cuda/driver.h"
#include "cotan/tensor.h"

namespace cotan::cuda {

/// As in the prelude. The first bad index of a run sets it.
struct Fault {
  int32_t is_set = 0;
  int32_t check = 0;  ///< An index into the run's `IndexChecks`.
  int64_t index = 0;
};

struct IndexCheck {
  std::string node;
  int64_t length;
};
using IndexChecks = std::shared_ptr<const std::vector<IndexCheck>>;

/// A fault is thrown by every read of its run's outputs. If none of those has been read, it is also thrown by the next
/// read of anything on the thread that started the run, since the outputs may have been dropped, or fed to another run.
/// Thread-safe.
class FaultLog {
 public:
  /// Notes a run whose fault will be at `record` once `done` has happened. Both must stay until `collect` has seen
  /// that.
  void expect(const Fault* record, Event done, IndexChecks checks, std::span<const Tensor> outputs);
  /// Looks at the runs that have ended.
  void collect();
  /// For a tensor whose run has ended.
  void throw_for(const Tensor& tensor);
  /// For memory that is freed or overwritten.
  void forget(const void* memory, size_t bytes);

 private:
  struct Range {
    uintptr_t begin, end;
    Range(const void* memory, size_t bytes) : begin(reinterpret_cast<uintptr_t>(memory)), end(begin + bytes) {}
    bool overlaps(const Range& other) const { return begin < other.end && other.begin < end; }
  };
  struct Run {
    const Fault* record;  ///< Null once it has been looked at.
    Event done;
    IndexChecks checks;
    std::vector<Range> outputs;
    std::thread::id uninformed;  ///< The thread that started it, until the fault has been thrown.
    std::string message;
  };

  std::mutex mutex_;
  std::list<Run> runs_;
};

}  // namespace cotan::cuda
