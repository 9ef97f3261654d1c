// Times f32 matrix products through the public API, beside oneDNN and OpenBLAS, and prints a Markdown table.
//
// Usage: cotan_bench_gemm [THREADS]. No operand is packed beforehand.
#include <cblas.h>
#include <cotan/cotan.h>
#include <dnnl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <stdexcept>

// Declared here because clang-tidy cannot find GCC's omp.h.
extern "C" void omp_set_num_threads(int threads);

namespace {

using namespace cotan;

constexpr int kRounds = 3;
constexpr std::chrono::milliseconds kRoundTime{200};

struct Problem {
  int m, n, k;
  bool transposes_a, transposes_b;
  const char* note;
};
constexpr Problem kProblems[] = {{1024, 1024, 1024, false, false, "square"},
                                 {128, 1536, 384, false, false, "a small transformer's layer"},
                                 {1024, 256, 1024, false, true, "its input gradient"},
                                 {256, 1024, 4096, true, false, "its weight gradient"},
                                 {12544, 64, 64, false, false, "a 1x1 convolution"}};

enum Side { kCotan, kOneDnn, kOpenBlas, kSides };

std::function<void()> prepare(Side side, const Problem& p, int threads, const Tensor& a, const Tensor& b,
                              const Tensor& c) {
  const float *left = a.data<float>().data(), *right = b.data<float>().data();
  float* result = c.mutable_data<float>().data();
  const int a_stride = a.shape()[1], b_stride = b.shape()[1];
  if (side == kOneDnn) {
    omp_set_num_threads(threads);
    return [=] {
      dnnl_sgemm(p.transposes_a ? 'T' : 'N', p.transposes_b ? 'T' : 'N', p.m, p.n, p.k, 1, left, a_stride, right,
                 b_stride, 0, result, p.n);
    };
  }
  if (side == kOpenBlas) {
    openblas_set_num_threads(threads);
    return [=] {
      cblas_sgemm(CblasRowMajor, p.transposes_a ? CblasTrans : CblasNoTrans, p.transposes_b ? CblasTrans : CblasNoTrans,
                  p.m, p.n, p.k, 1, left, a_stride, right, b_stride, 0, result, p.n);
    };
  }
  Graph graph;
  const Value x = graph.input("a", a.shape()), y = graph.input("b", b.shape());
  graph.set_outputs({matmul(p.transposes_a ? transpose(x, {1, 0}) : x, p.transposes_b ? transpose(y, {1, 0}) : y)});
  return [compiled = Session(Device::Cpu).with_threads(threads).compile(graph), feeds = Feeds{{"a", a}, {"b", b}}, c] {
    compiled.run(feeds, {&c, 1});
  };
}

/// The median GFLOP/s of one round, after checking the last row of the result.
double measure(Side side, const Problem& p, int threads) {
  const Tensor a = Tensor::normal(p.transposes_a ? Shape{p.k, p.m} : Shape{p.m, p.k}, 1);
  const Tensor b = Tensor::normal(p.transposes_b ? Shape{p.n, p.k} : Shape{p.k, p.n}, 2), c = Tensor::zeros({p.m, p.n});
  const std::function<void()> multiply = prepare(side, p, threads, a, b, c);
  multiply();
  for (int i = p.m - 1, j = 0; j < p.n; ++j) {
    double sum = 0;
    for (int k = 0; k < p.k; ++k)
      sum += a.data<float>()[p.transposes_a ? k * p.m + i : i * p.k + k] *
             b.data<float>()[p.transposes_b ? j * p.k + k : k * p.n + j];
    if (!(std::abs(sum - c.data<float>()[i * p.n + j]) < 1e-4 * std::sqrt(p.k)))
      throw std::runtime_error("wrong product");
  }
  using Clock = std::chrono::steady_clock;
  std::vector<double> seconds;
  for (const auto end = Clock::now() + kRoundTime; Clock::now() < end || seconds.size() < 5;) {
    const auto start = Clock::now();
    multiply();
    seconds.push_back(std::chrono::duration<double>(Clock::now() - start).count());
  }
  std::sort(seconds.begin(), seconds.end());
  return 2e-9 * p.m * p.n * p.k / seconds[seconds.size() / 2];
}

/// Each round has a process of its own, so that no side's idle threads spin through another's turn.
double measure_apart(Side side, const Problem& problem, int threads) {
  int ends[2];
  if (pipe(ends) != 0) throw std::runtime_error("cannot make a pipe");
  double speed = 0;
  const pid_t child = fork();
  if (child == 0) {
    speed = measure(side, problem, threads);
    _exit(write(ends[1], &speed, sizeof speed) == sizeof speed ? 0 : 1);
  }
  close(ends[1]);
  const bool answered = read(ends[0], &speed, sizeof speed) == sizeof speed;
  close(ends[0]);
  waitpid(child, nullptr, 0);
  if (!answered) throw std::runtime_error("a round failed");
  return speed;
}

}  // namespace

int main(int argc, char** argv) try {
  const int threads = Session(Device::Cpu).with_threads(argc > 1 ? std::stoi(argv[1]) : 0).threads();
  std::printf("GFLOP/s on %d threads; OpenBLAS runs its %s kernels.\n\n", threads, openblas_get_corename());
  std::printf("| M x N x K | | cotan | oneDNN | OpenBLAS | Ratio |\n|---|---|---|---|---|---|\n");
  for (const Problem& p : kProblems) {
    double best[kSides] = {};
    for (int round = 0; round < kRounds; ++round)
      for (const Side side : {kCotan, kOneDnn, kOpenBlas})
        best[side] = std::max(best[side], measure_apart(side, p, threads));
    std::printf("| %d x %d x %d | %s | %.0f | %.0f | %.0f | %.2f |\n", p.m, p.n, p.k, p.note, best[kCotan],
                best[kOneDnn], best[kOpenBlas], best[kCotan] / std::max(best[kOneDnn], best[kOpenBlas]));
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
