// Prints what the runtime adds to the arithmetic: a call on a tiny graph, and fused chains beside hand-written loops.
#include <cotan/cotan.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <functional>
#include <stdexcept>

#include "terminal.h"

// The compiler vectorises each loop for every one of these, and the loader picks the widest that the machine has.
#if defined(__x86_64__) && defined(__ELF__)
#define VECTOR_LOOP [[gnu::target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")]]
#else
#define VECTOR_LOOP
#endif

namespace {

using namespace cotan;

constexpr int kRounds = 5;
constexpr double kRoundSeconds = 0.02;
constexpr int64_t kSizes[] = {1 << 14, 1 << 18, 1 << 23};  // three such tensors fit L2, L3 and neither

/// Each chain is written once, for graph values and for floats.
float relu(float x) { return x < 0 ? 0 : x; }
using std::sqrt;
const auto kAffine = [](auto&& a, auto&& b) { return relu(a * 1.5F + b) * 0.5F; };
const auto kPolynomial = [](auto&& a, auto&& b) { return (((a * 0.1F + 0.2F) * a + 0.3F) * a + 0.4F) * b + a; };
const auto kNormalised = [](auto&& a, auto&& b) { return (a * 0.9F + b * 0.1F) / (sqrt(b * b + 1.0F) + 0.001F); };

VECTOR_LOOP void affine(const float* a, const float* b, float* __restrict y, int64_t count) {
  for (int64_t i = 0; i < count; ++i) y[i] = kAffine(a[i], b[i]);
}
VECTOR_LOOP void polynomial(const float* a, const float* b, float* __restrict y, int64_t count) {
  for (int64_t i = 0; i < count; ++i) y[i] = kPolynomial(a[i], b[i]);
}
VECTOR_LOOP void normalised(const float* a, const float* b, float* __restrict y, int64_t count) {
  for (int64_t i = 0; i < count; ++i) y[i] = kNormalised(a[i], b[i]);
}

struct Chain {
  const char* name;
  std::function<Value(Value, Value)> build;
  void (*loop)(const float* a, const float* b, float* y, int64_t count);
};

/// The seconds that a call takes in one round. Short calls are timed in bunches, which hides the clock's own cost.
double median_seconds(const std::function<void()>& call, int bunch) {
  std::vector<double> times;
  for (const double end = cli::now() + kRoundSeconds; cli::now() < end || times.size() < 5;) {
    const double start = cli::now();
    for (int i = 0; i < bunch; ++i) call();
    times.push_back((cli::now() - start) / bunch);
  }
  std::ranges::sort(times);
  return times[times.size() / 2];
}

/// The best median of each call, from rounds that alternate.
std::vector<double> best_seconds(const std::vector<std::function<void()>>& calls, int bunch) {
  std::vector<double> best(calls.size(), INFINITY);
  for (int round = 0; round < kRounds; ++round)
    for (size_t i = 0; i < calls.size(); ++i) best[i] = std::min(best[i], median_seconds(calls[i], bunch));
  return best;
}

Func func_of(const Chain& chain, int64_t count) {
  return {chain.name,
          [chain, count](Graph& graph) { return chain.build(graph.input("a", {count}), graph.input("b", {count})); }};
}

void print_chain(const Chain& chain, const Session& session) {
  std::printf("| %s |", chain.name);
  for (const int64_t count : kSizes) {
    const Tensor a = Tensor::normal({count}, 1), b = Tensor::normal({count}, 2), y = Tensor::zeros({count});
    const Feeds feeds{{"a", a}, {"b", b}};
    const CompiledGraph compiled = session.compile(func_of(chain, count).graph());
    const auto fused = [&] { compiled.run(feeds, {&y, 1}); };
    const auto by_hand = [&] {
      chain.loop(a.data<float>().data(), b.data<float>().data(), y.mutable_data<float>().data(), count);
    };
    by_hand();
    const auto is_close = [](float x, float z) { return std::abs(x - z) <= 1e-4 * (1 + std::abs(z)); };
    if (const Tensor found = compiled.run(feeds)[0];
        !std::ranges::equal(found.data<float>(), y.data<float>(), is_close))
      throw std::runtime_error("the two sides disagree");
    const std::vector<double> seconds = best_seconds({fused, by_hand}, count == kSizes[0] ? 8 : 1);
    std::printf(" %.2f |", seconds[0] / seconds[1]);
  }
  std::printf("\n");
}

void print_tiny_calls(const Chain& chain) {
  constexpr int64_t kCount = 4;
  const Func func = func_of(chain, kCount);
  const Session session(Device::Cpu);
  const CompiledGraph compiled = session.compile(func.graph());
  const Feeds feeds{{"a", Tensor::normal({kCount}, 1)}, {"b", Tensor::normal({kCount}, 2)}};
  const Tensor y = Tensor::zeros({kCount});
  const std::vector<double> seconds = best_seconds(
      {[&] { compiled.run(feeds, {&y, 1}); }, [&] { compiled.run(feeds); }, [&] { func.run_on(session, feeds); }}, 100);
  std::printf(
      "A call on a tiny graph takes %.2f µs into the caller's tensor, %.2f µs into a new one, and %.2f µs through a "
      "`Func`.\n",
      seconds[0] * 1e6, seconds[1] * 1e6, seconds[2] * 1e6);
}

}  // namespace

int main() try {
  const Chain chains[] = {{"affine and relu, 4 ops", kAffine, affine},
                          {"polynomial, 8 ops", kPolynomial, polynomial},
                          {"division by a root, 8 ops", kNormalised, normalised}};
  std::printf("| A fused chain's time over a hand-written loop's, on one thread |");
  for (const int64_t count : kSizes) std::printf(" %d Ki elements |", static_cast<int>(count >> 10));
  std::printf("\n|---|--:|--:|--:|\n");
  for (const Chain& chain : chains) print_chain(chain, Session(Device::Cpu).with_threads(1));
  std::printf("\n");
  print_tiny_calls(chains[0]);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
