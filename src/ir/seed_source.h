// The seeds of the runs that are given none.
#pragma once

#include <atomic>

#include "cotan/tensor.h"

namespace cotan {

/// A seed's high half is the system's entropy, and its low half counts the seeds so far. Noise that a file seeds itself
/// reads only the low half. So it differs from run to run, and yet is the same each time that the model is opened.
class SeedSource {
 public:
  /// An i64 scalar. Thread-safe.
  Tensor next();

 private:
  std::atomic<uint32_t> count_ = 0;
};

}  // namespace cotan
