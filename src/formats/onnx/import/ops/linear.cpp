// Importers for matrix products, einsum and determinants.
#include "formats/onnx/import/ops/linear.h"

#include "cotan/numerics.h"

namespace cotan::onnx {
namespace {

Value scaled(const Value& x, double factor) {
  if (factor == 1) return x;
  return is_float(x.dtype()) ? x * factor : cast(cast(x, DType::F64) * factor, x.dtype());
}

Value gemm(const Call& op) {
  const auto oriented = [&](const Value& x, const char* swaps) {
    return op.integer(swaps, 0) != 0 && x.rank() > 1 ? transpose(x) : x;
  };
  const Value& a = op.opset < 29 ? op.of_rank(0, 2) : op[0];
  Value product = scaled_matmul(oriented(a, "transA"), oriented(op.of_rank(1, 2), "transB"), op.real("alpha", 1));
  if (!op.has_input(2) || op.real("beta", 1) == 0) return product;
  return product + broadcast_to(scaled(op[2], op.real("beta", 1)), product.shape());
}

/// Gaussian elimination with partial pivoting, a column at a time for all matrices at once.
Value determinant(const Call& op) {
  constexpr int64_t kMaxSize = 1024;  // each column adds some twenty nodes
  const Shape& shape = op[0].shape();
  op.check(shape.rank() >= 2 && shape[-1] == shape[-2], "{} does not end in square matrices", shape);
  if (shape[-1] > kMaxSize) op.refuse(fmt::format("matrices are larger than the limit, {} rows", kMaxSize));
  Value rest = widen(op[0]);
  Value product = op.graph.full(shape.with(-1, 1).with(-2, 1), 1, rest.dtype());
  for (int64_t size = shape[-1]; size > 0; --size) {
    const Value best = argmax(abs(slice(rest, -1, {0, 1})), -2, {.keep_dims = true});
    const Value rows = along_axis(op.graph.iota({size}), shape.rank() - 2, shape.rank());
    rest = gather_along(rest, where(equal(rows, 0), best, where(equal(rows, best), 0, rows)), -2);
    const Value top = slice(rest, -2, {0, 1}), below = slice(rest, -2, {1}), pivot = slice(top, -1, {0, 1});
    product = product * where(equal(best, 0), pivot, -pivot);
    const Value factors = slice(below, -1, {0, 1}) / where(equal(pivot, 0), 1, pivot);
    rest = slice(below, -1, {1}) - factors * slice(top, -1, {1});
  }
  return cast(squeeze(product, {-2, -1}), op[0].dtype());
}

constexpr Importer kImporters[] = {
    {"Det", determinant},
    {"Einsum", [](const Call& op) { return einsum(op.text("equation"), op.tensors()); }, "...", "equation"},
    {"Gemm", gemm, "a b c", "alpha beta transA transB"},
    {"MatMul", [](const Call& op) { return matmul(op[0], op[1]); }, "a b"},
};

}  // namespace

Value scaled_matmul(const Value& a, const Value& b, double factor) {
  if (a.dtype() != DType::F16 || factor == 1) return scaled(matmul(a, b), factor);
  return cast(matmul(widen(a), widen(b)) * factor, DType::F16);
}

Importers linear_importers() { return kImporters; }

}  // namespace cotan::onnx
