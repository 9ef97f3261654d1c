// The memory of a card's tensors, which is taken and freed in the order of one stream.
#pragma once

#include "backends/cuda/card.h"

namespace cotan::cuda {

/// Freed memory stays in the pool for the next tensors, since getting it from the card again takes milliseconds.
/// Thread-safe. Use it with the card current.
class Pool {
 public:
  Pool(const Card& card, Stream stream);

  Result allocate(void** memory, size_t bytes);
  /// If that leaves more idle than is allowed, it trims. Failures are ignored, since the driver may have shut down.
  void free(void* memory, size_t bytes);
  /// Beside a fixed amount, so much may be idle from now on. It trims if more is.
  void allow_idle(size_t bytes);
  /// Waits for the stream, and gives the card all that is idle.
  Result trim();
  size_t idle_bytes() const;

 private:
  void trim_if_wasteful();

  Stream stream_;
  MemoryPool pool_ = nullptr;
  std::mutex mutex_;
  // Counted here, since asking the driver after each tensor would slow a small run.
  size_t used_ = 0, most_used_ = 0;  // since the last trim
  size_t allowed_ = 0;
};

}  // namespace cotan::cuda
