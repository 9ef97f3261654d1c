// The few collectives that cotan needs of MPI. The library is loaded when a job of several ranks first asks for it.
#pragma once

#include <atomic>
#include <mutex>
#include <optional>

#include "cotan/tensor.h"

namespace cotan {

/// Every rank must make the same calls in the same order, one at a time. While it waits for the others, a call sleeps,
/// and so leaves the core to the backward pass.
///
/// When the process exits, it tells the ranks that still run, and then ends MPI, unless the program started MPI itself.
class Mpi {
 public:
  /// Throws unless it reaches all `rank_count()` ranks. It is never destroyed.
  static Mpi& world();

  /// Each rank's text, or nothing for a rank that is exiting.
  std::vector<std::optional<std::string>> gather(std::optional<std::string_view> text);
  /// From rank 0.
  void broadcast(std::span<std::byte> bytes);
  /// In place, for a host tensor of f32 or f64.
  void sum(const Tensor& tensor);

  /// Says that this rank is out of step for good. Further calls throw, and its exit aborts the job.
  void abandon() { is_abandoned_ = true; }

  /// Held for a run of calls that belong together.
  std::recursive_mutex turn;

 private:
  /// A pointer in Open MPI, and an int in MPICH. Either travels in a register.
  using Handle = uintptr_t;
  struct Interface;

  Mpi();
  void check(int result, const char* action);
  /// Starts a nonblocking call, which is given a place for its request, and waits for it.
  template <class Call>
  void complete(const char* action, Call call);
  void gather_bytes(const void* own, void* all, size_t bytes_each);
  void leave();

  std::unique_ptr<const Interface> mpi_;
  Handle ranks_ = 0;  ///< A communicator of cotan's own.
  int process_;
  std::atomic<bool> is_abandoned_ = false;
};

}  // namespace cotan
