// Times products of few rows with block-quantized weights on an NVIDIA card, and prints a Markdown table: the speed at
// which the stored bytes are read, and its share of a copy's, which counts what it reads and writes.
//
// Each product reads the result of the one before, as in a model, so the time between kernels counts too.
//
// Usage: cotan_bench_gpu_blocks [cuda|gpu [ROWS [FORMAT...]]]
#include <cotan/cotan.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <stdexcept>

#include "terminal.h"

namespace {

using namespace cotan;

constexpr int64_t kChainWeights = 1 << 30;  // even in four bits, ten times any cache
constexpr int64_t kEncodedRows = 8;         // a matrix repeats these, since encoding is slow
constexpr int kRounds = 7, kQueuedCalls = 20;

struct Size {
  int64_t rows, depth;
};
/// Those of an 8-billion model's attention, of its MLP, and of a head. A chain repeats one list.
std::vector<std::vector<Size>> layers() { return {{{4096, 4096}}, {{14336, 4096}, {4096, 14336}}, {{65536, 4096}}}; }

struct Coding {
  std::string name;
  BlockFormat format;
  bool is_in_groups = false;  ///< As ONNX's MatMulNBits has the same weights.
};

/// The median for one of so many calls in a row. Each gives a tensor that it writes.
double seconds_of(const std::function<Tensor()>& call) {
  std::vector<double> times;
  for (int round = 0; round < kRounds; ++round) {
    const double start = cli::now();
    for (int index = 1; index < kQueuedCalls; ++index) call();
    const Tensor last = call();
    last.reshape({last.element_count()}).rows(0, 1).to(Device::Cpu);
    times.push_back((cli::now() - start) / kQueuedCalls);
  }
  std::ranges::sort(times);
  return times[kRounds / 2];
}

/// Always through CUDA, since WebGPU's allocations would take most of the time.
double copy_bandwidth() {
  const Tensor memory = Tensor::full({1 << 27}, 1).to(Device::Cuda);
  return 2 * static_cast<double>(memory.byte_count()) / seconds_of([&] { return memory.clone(); });
}

Tensor encoded_matrix(Size size, BlockFormat format, uint64_t seed) {
  const Tensor floats = Tensor::normal({kEncodedRows, size.depth}, seed, 1 / std::sqrt(size.depth));
  const Tensor some = quantize(floats, format), all = Tensor::empty(some.shape().with(0, size.rows), DType::U8);
  for (size_t at = 0; at < all.byte_count(); at += some.byte_count())
    std::memcpy(&all.mutable_data<uint8_t>()[at], some.raw(), some.byte_count());
  return all.frozen();
}

/// Its first output is the first product, and its second the last.
Graph chain_of(const std::vector<Size>& layer, const Coding& coding, int64_t rows) {
  Graph graph;
  Values products{graph.input("x", {rows, layer[0].depth})};
  for (int64_t weights = 0; weights < kChainWeights;) {
    for (const Size size : layer) {
      const Value w = graph.param(std::to_string(weights), encoded_matrix(size, coding.format, products.size()));
      products.push_back(quantized_matmul(slice(products.back(), 1, {.stop = size.depth}), w, coding.format));
      weights += size.rows * size.depth;
    }
  }
  graph.set_outputs({products[1], products.back()});
  return coding.is_in_groups ? load_onnx(to_onnx(graph)).graph() : graph;
}

/// Throws unless the first result of a chain is right.
void check(const Tensor& product, const Tensor& x, Size size, BlockFormat format) {
  const Tensor row = dequantize(encoded_matrix({kEncodedRows, size.depth}, format, 1), format).rows(0, 1);
  double wanted = 0;
  for (int64_t k = 0; k < size.depth; ++k) wanted += double{row.data<float>()[k]} * x.data<float>()[k];
  if (!(std::abs(product.to_vector<double>()[0] - wanted) < 1e-3)) throw std::runtime_error("wrong product");
}

double reading_speed(Device device, const std::vector<Size>& layer, const Coding& coding, int64_t rows) {
  const Graph graph = chain_of(layer, coding, rows);
  double bytes = 0;
  for (const Graph::Param& param : graph.params()) bytes += static_cast<double>(param.value.byte_count());
  const CompiledGraph compiled = Session(device).compile(graph);
  const Tensor x = Tensor::normal({rows, layer[0].depth}, 0);
  const Feeds feeds{{"x", x.to(device)}};
  const std::vector<Tensor> results = compiled.run(feeds);
  check(results[0], x, layer[0], coding.format);
  return bytes / seconds_of([&] {
           compiled.run(feeds, results);
           return results[1];
         });
}

std::vector<Coding> all_codings() {
  std::vector<Coding> codings{{"groups", BlockFormat::Q4_0, true}};
  for (int index = 0; index <= static_cast<int>(BlockFormat::IQ4_XS); ++index)
    codings.push_back({to_string(static_cast<BlockFormat>(index)), static_cast<BlockFormat>(index)});
  return codings;
}

}  // namespace

int main(int count, char** words) try {
  const Device device = parse_device(count > 1 ? words[1] : "cuda");
  const int64_t rows = count > 2 ? std::stoi(words[2]) : 1;
  const std::vector<std::string> chosen(words + std::min(count, 3), words + count);
  const double bandwidth = copy_bandwidth();
  std::printf("| GB/s, and the share of %.0f | 4096 x 4096 | 14336 x 4096 and back | 65536 x 4096 |\n",
              bandwidth / 1e9);
  std::printf("|---|--:|--:|--:|\n");
  for (const Coding& coding : all_codings()) {
    if (!chosen.empty() && std::ranges::count(chosen, coding.name) == 0) continue;
    std::printf("| %s |", coding.name.c_str());
    for (const std::vector<Size>& layer : layers()) {
      const double speed = reading_speed(device, layer, coding, rows);
      std::printf(" %.0f, %.0f%% |", speed / 1e9, 100 * speed / bandwidth);
    }
    std::printf("\n");
    std::fflush(stdout);
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
