// Prints the FLOP/s of fused multiply-adds that read no memory, on THREADS threads: the most that any kernel could do.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

#include "terminal.h"

namespace {

constexpr int kSteps = 50'000'000;
constexpr int kRounds = 5;

using Floats4 [[gnu::vector_size(16)]] = float;
using Floats8 [[gnu::vector_size(32)]] = float;
using Floats16 [[gnu::vector_size(64)]] = float;

/// Gives the operations that it did. The chains must be enough to hide the latency, and few enough for the registers.
template <class Vector, int kChains>
[[gnu::always_inline]] inline double multiply_add() {
  constexpr int kLanes = sizeof(Vector) / sizeof(float);
  volatile float opaque = 0.5F;
  const Vector half = Vector{} + opaque;
  Vector chains[kChains];
  for (Vector& chain : chains) chain = half + opaque;
  for (int step = 0; step < kSteps; ++step) {
#pragma GCC unroll 32
    for (Vector& chain : chains) chain = chain * half + half;
  }
  for (const Vector& chain : chains) {
    for (int lane = 0; lane < kLanes; ++lane) opaque = chain[lane];
  }
  return 2.0 * kSteps * kChains * kLanes;
}

#ifdef __x86_64__
[[gnu::target("avx512f")]] double with_avx512() { return multiply_add<Floats16, 12>(); }
[[gnu::target("avx2,fma")]] double with_avx2() { return multiply_add<Floats8, 12>(); }
double with_widest() {
  if (__builtin_cpu_supports("avx512f")) return with_avx512();
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") ? with_avx2() : multiply_add<Floats4, 12>();
}
#else
double with_widest() { return multiply_add<Floats4, 24>(); }
#endif

}  // namespace

int main(int count, char** words) {
  const int threads = count > 1 ? std::stoi(words[1]) : 1;
  double best = 0;
  for (int round = 0; round < kRounds; ++round) {
    const double start = cotan::cli::now();
    std::vector<std::thread> others;
    for (int i = 1; i < threads; ++i) others.emplace_back(with_widest);
    const double operations = with_widest();
    for (std::thread& other : others) other.join();
    best = std::max(best, operations * threads / (cotan::cli::now() - start));
  }
  std::printf("%.0f\n", best);
}
