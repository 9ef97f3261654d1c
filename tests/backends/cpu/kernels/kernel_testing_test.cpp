// The body of kernel_testing.h, and a test that its fence holds.
#include "backends/cpu/kernels/kernel_testing.h"

#include <gtest/gtest.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>

#include "backends/cpu/platform.h"

namespace cotan::cpu {

Fenced::Fenced(int64_t count) : count_(count) {
  const size_t page = sysconf(_SC_PAGESIZE), usable = (count * sizeof(float) + page - 1) / page * page;
  mapped_bytes_ = usable + page;
  mapping_ = static_cast<char*>(mmap(nullptr, mapped_bytes_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0));
  mprotect(mapping_ + usable, page, PROT_NONE);
  memset(mapping_, 0xff, usable);
  data_ = reinterpret_cast<float*>(mapping_ + usable) - count;
}

Fenced::Fenced(int64_t count, uint32_t seed, float spread, float centre) : Fenced(count) {
  uint64_t state = seed;
  for (int64_t index = 0; index < count; ++index) {
    state = state * 6364136223846793005 + 1442695040888963407;
    data_[index] = centre + spread * (static_cast<float>(state >> 40) * 0x1p-23f - 1);
  }
}

Fenced::~Fenced() { munmap(mapping_, mapped_bytes_); }

void expect_close(const char* what, const Fenced& actual, const std::vector<double>& expected, double tolerance) {
  ASSERT_EQ(actual.size(), expected.size()) << what;
  const float* values = actual;
  for (const double wanted : expected) {
    const double value = *values++;
    if (std::isfinite(wanted) && std::abs(value - wanted) <= tolerance * (1 + std::abs(wanted))) continue;
    if (value == wanted || (std::isnan(value) && std::isnan(wanted))) continue;
    FAIL() << what << "[" << values - 1 - actual << "] is " << value << " and should be " << wanted;
  }
}

void on_every_isa(const std::function<void(int threads)>& body) {
  for (const Isa isa : supported_isas()) {
    const ScopedIsa forced(isa);
    for (const int threads : {1, 2, 6}) {
      SCOPED_TRACE(testing::Message() << isa_name(isa) << ", threads " << threads);
      body(threads);
    }
  }
}

void check_with_epilogues(const std::vector<double>& expected, int64_t columns, int threads, double tolerance,
                          const std::function<void(float* result, const Epilogue& epilogue)>& run) {
  const int64_t size = std::ssize(expected);
  const Fenced plain(size), finished(size), bias(columns, 91), residual(size, 92);
  run(plain, {});
  expect_close("result", plain, expected, tolerance);

  if (size > 0) residual[size / 2] = NAN;
  const auto add_one = [&](const ResultBlock& block, int worker) {
    EXPECT_LT(worker, threads);
    for (int64_t row = block.first_row; row < block.first_row + block.rows; ++row)
      for (int64_t column = 0; column < block.columns; ++column)
        finished[row * columns + block.first_column + column] += 1;
  };
  run(finished, {bias, residual, -1.5f, 4, add_one});
  std::vector<double> wanted = expected;
  for (int64_t at = 0; at < size; ++at)
    wanted[at] = std::clamp(wanted[at] + bias[at % columns] + residual[at], -1.5, 4.0) + 1;
  expect_close("result after the epilogue", finished, wanted, 2 * tolerance);
}

TEST(KernelTesting, TheFenceFollowsTheLastElement) {
  const Fenced buffer(5, 1);
  int ends[2];
  ASSERT_EQ(pipe(ends), 0);
  EXPECT_EQ(write(ends[1], buffer + 4, sizeof(float)), sizeof(float));
  EXPECT_EQ(write(ends[1], buffer + 5, sizeof(float)), -1);
  close(ends[0]);
  close(ends[1]);
}

}  // namespace cotan::cpu
