// What the tests of the CPU kernels share: fenced buffers, a comparison, and a loop over instruction sets and threads.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

#include "backends/cpu/kernels/epilogue.h"

namespace cotan::cpu {

/// Floats that end at an unreadable page, so that a kernel which reads or writes past them crashes the test.
class Fenced {
 public:
  /// Filled with NaN, which shows any element that a kernel reads too early or never writes.
  explicit Fenced(int64_t count);
  /// Filled with seeded values within `spread` of `centre`.
  Fenced(int64_t count, uint32_t seed, float spread = 1, float centre = 0);
  Fenced(const Fenced&) = delete;
  Fenced& operator=(const Fenced&) = delete;
  ~Fenced();

  operator float*() const { return data_; }
  int64_t size() const { return count_; }

 private:
  int64_t count_;
  size_t mapped_bytes_;
  char* mapping_;
  float* data_;
};

/// Aligned scratch memory.
inline Fenced scratch_of(size_t bytes) { return Fenced(static_cast<int64_t>((bytes + 63) / 64 * 16)); }

/// Expects |actual - expected| <= tolerance (1 + |expected|), and the same infinities and NaNs.
void expect_close(const char* what, const Fenced& actual, const std::vector<double>& expected, double tolerance = 2e-5);

/// Calls `body(threads)` on every instruction set, with one thread and with several.
void on_every_isa(const std::function<void(int threads)>& body);

/// Runs a kernel with a dense [rows, columns] result twice: without an epilogue, and with every part of one.
void check_with_epilogues(const std::vector<double>& expected, int64_t columns, int threads, double tolerance,
                          const std::function<void(float* result, const Epilogue& epilogue)>& run);

}  // namespace cotan::cpu
