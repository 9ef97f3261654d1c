// Indices that kernels found out of range, from the run that met them until somebody reads a result.
#pragma once

#include <functional>
#include <list>
#include <mutex>
#include <optional>

#include "cotan/tensor.h"

namespace cotan {

struct IndexCheck {
  std::string node;
  int64_t length;

  std::string complaint(int64_t index) const;
};
using IndexChecks = std::shared_ptr<const std::vector<IndexCheck>>;

/// A fault is thrown by every read of its run's outputs, and of all that is computed from them. If none of those has
/// been read, it is also thrown by the next read of anything on the thread that started the run, since the outputs may
/// have been dropped.
/// Thread-safe.
class FaultLog {
 public:
  /// Gives nothing while a run is under way. Then it gives the run's fault, or "", and is not called again.
  using Outcome = std::function<std::optional<std::string>()>;

  void expect(Outcome outcome, std::span<const Tensor> outputs);
  /// For work that overwrites `outputs`, which then have the faults of `inputs` in place of their own.
  void pass_on(std::span<const Tensor> inputs, std::span<const Tensor> outputs);
  /// Looks at the runs that have ended.
  void collect();
  /// For a tensor whose run has ended.
  void throw_for(const Tensor& tensor);
  /// For memory that is freed.
  void forget(const void* memory, size_t bytes);

 private:
  struct Range {
    uintptr_t begin, end;
    Range(const void* memory, size_t bytes) : begin(reinterpret_cast<uintptr_t>(memory)), end(begin + bytes) {}
    bool overlaps(const Range& other) const { return begin < other.end && other.begin < end; }
  };
  struct Run {
    Outcome outcome;  ///< Null once it is known.
    std::vector<Range> outputs;
    std::weak_ptr<const void> uninformed;  ///< The thread that started it, until it ends or the fault has been thrown.
    std::string message;

    bool reaches(const Tensor& tensor) const;
  };

  std::mutex mutex_;
  std::list<Run> runs_;
};

}  // namespace cotan
