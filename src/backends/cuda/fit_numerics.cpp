// Brings Fourier transforms and factorizations to the forms that NVIDIA's libraries take.
#include <cmath>
#include <numbers>

#include "backends/cuda/rewrites.h"
#include "backends/cuda/solvers.h"
#include "cotan/ops.h"
#include "ops/building.h"
#include "ops/fourier.h"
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
  if (a.shape()[-2] > a.shape()[-1] && a.shape()[-1] <= kMostJacobiRows) {  // only their R can go in a batch
    const Values qr = scaled_qr(a), factors = scaled_svd(qr[1]);
    return {matmul(qr[0], factors[0]), factors[1], factors[2]};
  }
  const Value scale = magnitude(a, {-2, -1});
  const Values factors = emit_all(OpKind::Svd, {a / scale});
  return {factors[0], factors[1] * without_rows(scale), factors[2]};
}

}  // namespace

Graph fit_transforms(Graph graph) {
  const auto is_scaled = [](const Node& node) {
    return node.kind == OpKind::Fourier && attributes<FourierAttributes>(node).scale != 1;
  };
  if (std::ranges::none_of(graph.nodes(), is_scaled)) return graph;
  return rewrite(graph, [&](const Application& op, size_t) -> Values {
    if (!is_scaled(op.node)) return {};
    FourierAttributes transform = op.attributes<FourierAttributes>();
    const double scale = std::exchange(transform.scale, 1);
    return {fourier(op[0], transform) * scale};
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
