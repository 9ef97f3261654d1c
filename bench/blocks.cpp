// Times products with block-quantized weights through the public API, and prints a Markdown table: with one row, the
// share of the memory's bandwidth at which the stored bytes are read, and with 128, the speed over cotan's own f32.
//
// Usage: cotan_bench_blocks [THREADS [FORMAT...]]
#include <cotan/cotan.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <optional>
#include <stdexcept>

#include "bandwidth.h"
#include "terminal.h"

namespace {

using namespace cotan;

constexpr int64_t kManyRows = 128, kWeightsForManyRows = 1 << 24;
constexpr int64_t kEncodedRows = 64;  // a matrix repeats these, since encoding is slow
constexpr int kRounds = 7;

struct Size {
  int64_t rows, depth;
};
constexpr Size kSizes[] = {{4096, 4096}, {320, 1024}};

template <class Body>
double seconds_of(const Body& body) {
  const double start = cli::now();
  body();
  return cli::now() - start;
}

Tensor encoded_matrix(Size size, BlockFormat format) {
  const Tensor some = quantize(Tensor::normal({kEncodedRows, size.depth}, 1), format);
  const Tensor all = Tensor::empty(some.shape().with(0, size.rows), DType::U8);
  for (size_t at = 0; at < all.byte_count(); at += some.byte_count())
    std::memcpy(&all.mutable_data<uint8_t>()[at], some.raw(), some.byte_count());
  return all.frozen();
}

/// The sum of the products of one x with so many matrices, which have the same values but each their own memory.
class Products {
 public:
  Products(const Session& session, int64_t rows, int64_t count, const Tensor& weights,
           std::optional<BlockFormat> format, int64_t depth)
      : feeds_{{"x", Tensor::normal({rows, depth}, 2)}},
        compiled_(session.compile(build(count, weights, format))),
        results_(compiled_.run(feeds_)) {}

  double seconds() const {
    return seconds_of([&] { compiled_.run(feeds_, results_); });
  }

  /// Throws unless this is `times` the other's result, to the rounding of x.
  void check_against(const Products& other, double times) const {
    const std::span<const float> got = results_[0].data<float>(), wanted = other.results_[0].data<float>();
    double error = 0, size = 0;
    for (size_t at = 0; at < got.size(); ++at) {
      const double difference = got[at] / times - wanted[at];
      error += difference * difference;
      size += wanted[at] * wanted[at];
    }
    if (!(error < 1e-4 * size)) throw std::runtime_error("wrong product");
  }

 private:
  Graph build(int64_t count, const Tensor& weights, std::optional<BlockFormat> format) const {
    Graph graph;
    const Value x = graph.input("x", feeds_[0].value.tensor.shape());
    Value sum;
    for (int64_t i = 0; i < count; ++i) {
      const Value w = graph.param("w" + std::to_string(i), weights);
      const Value y = format ? quantized_matmul(x, w, *format) : matmul(x, transpose(w));
      sum = sum ? sum + y : y;
    }
    graph.set_outputs({sum});
    return graph;
  }

  Feeds feeds_;
  CompiledGraph compiled_;
  std::vector<Tensor> results_;
};

/// Each figure is the best of some rounds, in which it takes turns with what it is compared to.
void print_row(const Session& session, const bench::Bandwidth& memory, BlockFormat format, Size size) {
  const Tensor bytes = encoded_matrix(size, format);
  const int64_t streamed = static_cast<int64_t>(bench::kStreamedBytes / bytes.byte_count());
  const int64_t count = kWeightsForManyRows / (size.rows * size.depth);
  const Products one_row(session, 1, streamed, bytes, format, size.depth);
  const Products many_rows(session, kManyRows, count, bytes, format, size.depth);
  const Products in_f32(session, kManyRows, count, dequantize(bytes, format).frozen(), std::nullopt, size.depth);
  one_row.check_against(in_f32, static_cast<double>(streamed) / static_cast<double>(count));
  many_rows.check_against(in_f32, 1);

  const double flops = 2.0 * static_cast<double>(kManyRows * count * size.rows * size.depth);
  double bandwidth = 0, reading = 0, speed = 0, f32_speed = 0;
  for (int round = 0; round < kRounds; ++round) {
    bandwidth = std::max(bandwidth, memory.measure());
    reading = std::max(reading, static_cast<double>(streamed * bytes.byte_count()) / one_row.seconds());
    speed = std::max(speed, flops / many_rows.seconds());
    f32_speed = std::max(f32_speed, flops / in_f32.seconds());
  }
  std::printf("| %s | %d x %d | %.1f | %.1f | %.0f%% | %.0f | %.0f | %.2f |\n", to_string(format).c_str(),
              static_cast<int>(size.rows), static_cast<int>(size.depth), reading / 1e9, bandwidth / 1e9,
              100 * reading / bandwidth, speed / 1e9, f32_speed / 1e9, speed / f32_speed);
  std::fflush(stdout);
}

}  // namespace

int main(int count, char** words) try {
  const Session session = Session(Device::Cpu).with_threads(count > 1 ? std::stoi(words[1]) : 0);
  const std::vector<std::string> chosen(words + std::min(count, 2), words + count);
  const bench::Bandwidth memory(session.threads());
  std::printf("| Format | N x K | 1 row, GB/s | Memory, GB/s | Share | 128 rows, GFLOP/s | In f32 | Ratio |\n");
  std::printf("|---|---|--:|--:|--:|--:|--:|--:|\n");
  for (int index = 0; index <= static_cast<int>(BlockFormat::IQ4_XS); ++index) {
    const auto format = static_cast<BlockFormat>(index);
    if (!chosen.empty() && std::ranges::count(chosen, to_string(format)) == 0) continue;
    for (const Size size : kSizes) print_row(session, memory, format, size);
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
