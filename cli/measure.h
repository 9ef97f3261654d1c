// Timing a call, and reporting its speed, memory and profile.
#pragma once

#include <cotan/session.h>

#include "shared_flags.h"

namespace cotan::cli {

/// The most memory that the process has had resident.
size_t peak_memory();

struct MeasureFlags {
  size_t idle_bytes = peak_memory();  ///< Flags are made before any work is done.
  double seconds = 2;
  std::string profile;
  SharedFlags shared;

  /// `flags`, followed by --seconds, --profile and the shared flags.
  std::vector<Flag> after(std::vector<Flag> flags);
  /// Throws for wrong usage, so that it is found before any work is done.
  void check() const;
};

/// Work that has been done once.
struct Workload {
  double first_result_seconds;
  std::function<void()> call;  ///< Returns when the result is ready.
  std::function<Plan()> profile;
  std::function<double()> count_flops;  ///< May be null.
  std::optional<int64_t> tokens;        ///< That the work takes in, if its input is text.
  int64_t repeats = 1;                  ///< How often `call` does the work.
};

/// A GPU runs behind the host. So calls to one are timed back to back, as a loop makes them, with one wait for so many.
inline constexpr int64_t kQueuedCalls = 20;

/// Prints the times and the memory, and writes the trace if one is asked for.
void measure(const Workload& workload, const MeasureFlags& flags);

}  // namespace cotan::cli
