// Brings Fourier transforms and factorizations to the forms that NVIDIA's libraries take.
#include <cmath>
#include <numbers>

#include "backends/cuda/rewrites.h"
#include "backends/cuda/solvers.h"
#include "cotan/ops.h"
#include "ops/fourier.h"
#include "ops/matrices.h"
#include "ops/rewrite.h"

namespace cotan::cuda {
namespace {

/// A power of two near the largest magnitude along these axes. Dividing by it is exact, and keeps the libraries' sums
/// of squares in range.
Value magnitude(const Value& a, const Ints& axes) {
  const double most_exponent = a.dtype() == DType::F64 ? 1022 : 126;
  const Value exponent = floor(log(reduce_max(abs(a), axes, {.keep_dims = true})) * std::numbers::log2e);
  return pow(2, minimum(maximum(exponent, -most_exponent), most_exponent));
}

/// For a number to each column.
Value without_rows(const Value& scale) { return squeeze(scale, {-2}); }

Values scaled_qr(const Value& a) {
  const Value scale = magnitude(a, {-2});
  const Values factors = emit_all(OpKind::Qr, {a / scale});
  return {factors[0], factors[1] * scale};
}

Values scaled_eigh(const Value& a) {
  const Value scale = magnitude(a, {-2, -1});
  const Values system = emit_all(OpKind::Eigh, {a / scale});
  return {system[0] * without_rows(scale), system[1]};
}

Values scaled_svd(const Value& a) {
  if (a.shape()[-2] > a.shape()[-1] && a.shape()[-1] <= kMostJacobiSvdRows) {  // only their R can go in a batch
    const Values qr = scaled_qr(a), factors = scaled_svd(qr[1]);
    return {matmul(qr[0], factors[0]), factors[1], factors[2]};
  }
  const Value scale = magnitude(a, {-2, -1});
  const Values factors = emit_all(OpKind::Svd, {a / scale});
  // Many rotations leave the vectors' lengths off by up to 150 roundings, and their angles by far fewer.
  const Value &u = factors[0], &vh = factors[2];
  return {u / sqrt(column_sums(u * u)), factors[1] * without_rows(scale), vh / sqrt(row_sums(vh * vh))};
}

}  // namespace

Graph fit_transforms(Graph graph) {
  if (std::ranges::count(graph.nodes(), OpKind::Fourier, &Node::kind) == 0) return graph;
  return rewrite(graph, [](const Application& op, size_t) -> Values {
    if (op.node.kind != OpKind::Fourier) return {};
    FourierAttributes transform = op.attributes<FourierAttributes>();
    const double scale = std::exchange(transform.scale, 1);
    // cuFFT takes real rows of an odd length in pairs, so that each gets the other's rounding errors and NaNs.
    const bool would_mix_rows = transform.is_real && transform.length % 2 == 1 && transform.rows(op[0].shape()) > 1;
    const Value sums = would_mix_rows ? real_from_complex(op[0], transform) : fourier(op[0], transform);
    return {scale == 1 ? sums : sums * scale};
  });
}

Graph fit_factorizations(Graph graph) {
  if (std::ranges::none_of(graph.nodes(), is_linear_algebra, &Node::kind)) return graph;
  return remove_dead_nodes(rewrite(graph, [](const Application& op, size_t) -> Values {
    switch (op.node.kind) {
      case OpKind::Qr: return scaled_qr(op[0]);
      case OpKind::Eigh: return scaled_eigh(op[0]);
      case OpKind::Svd: return scaled_svd(op[0]);
      default: return {};
    }
  }));
}

}  // namespace cotan::cuda
