// The speed at which some threads can read memory that no cache holds.
#pragma once

#include <cotan/tensor.h>

#include <algorithm>
#include <thread>
#include <vector>

#include "terminal.h"

namespace cotan::bench {

inline constexpr size_t kStreamedBytes = 384 << 20;  // several times any cache

class Bandwidth {
 public:
  explicit Bandwidth(int threads) : threads_(threads) {}

  /// Bytes a second, in whichever way is quickest.
  double measure() const {
    const size_t share = memory_.byte_count() / threads_;
    const uint8_t* const bytes = memory_.data<uint8_t>().data();
    double best = 0;
    for (const auto read : {read_lines<1, 4096>, read_lines<4, 1024>, read_lines<4, 256>, read_lines<4, 0>}) {
      const double start = cli::now();
      std::vector<std::thread> others;
      for (int i = 1; i < threads_; ++i) others.emplace_back(read, bytes + i * share, share);
      read(bytes, share);
      for (std::thread& other : others) other.join();
      best = std::max(best, static_cast<double>(share * threads_) / (cli::now() - start));
    }
    return best;
  }

 private:
  /// Fetches every cache line, along some streams at once, and may ask for each `Lead` bytes ahead.
  template <size_t Streams, size_t Lead>
  static void read_lines(const uint8_t* bytes, size_t count) {
    constexpr size_t kLine = 64, kSkew = 17 * kLine;  // which keeps the streams out of each other's cache sets
    const size_t length = count / Streams - kSkew;
    unsigned sum = 0;
    for (size_t at = 0; at + Lead < length; at += kLine) {
      for (size_t stream = 0; stream < Streams; ++stream) {
        if (Lead > 0) __builtin_prefetch(bytes + stream * length + at + Lead);
        sum += bytes[stream * length + at];
      }
    }
    [[maybe_unused]] const volatile unsigned kept = sum;
  }

  int threads_;
  Tensor memory_ = Tensor::full({kStreamedBytes}, 1, DType::U8);
};

}  // namespace cotan::bench
