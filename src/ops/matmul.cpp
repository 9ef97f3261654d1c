// The matrix product.
#include "ir/bare.h"
#include "ops/family.h"
#include "ops/matrices.h"

namespace cotan {
namespace {

Types infer_matmul(const Node& /*node*/, const Types& operands, const Check& check) {
  check_count(operands, 2, check);
  const TensorType &a = operands[0], &b = operands[1];
  check(a.dtype == b.dtype && a.dtype != DType::Bool, "needs numbers of one type, but was given {} and {}", a, b);
  check(a.shape.rank() >= 2 && b.shape == with_matrix(leading_axes(a.shape), a.shape[-1], b.shape[-1]),
        "shapes do not agree: {} x {}", a.shape, b.shape);
  return {{a.shape.with(-1, b.shape[-1]), a.dtype}};
}

Tensor evaluate_matmul(const Node& node, const Tensors& operands) {
  const TensorType& type = node.results[0];
  const int64_t m = type.shape[-2], n = type.shape[-1], k = operands[0].shape()[-1];
  const int64_t rows = type.shape.with(-1, 1).element_count();
  return in_wide_type(type.dtype, [&]<class T>(T) {
    const std::vector<T> a = operands[0].to_vector<T>(), b = operands[1].to_vector<T>();
    std::vector<T> c(type.shape.element_count());
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t i = 0; i < k; ++i) {
        const T factor = a[row * k + i];
        const T* from = b.data() + (row / m * k + i) * n;
        T* to = c.data() + row * n;
        for (int64_t j = 0; j < n; ++j) to[j] = plain::kAdd(to[j], plain::kMul(factor, from[j]));
      }
    }
    return store(c, type);
  });
}

Value transpose_matmul(const Application& op, const Value& cotangent, size_t operand) {
  return operand == 0 ? matmul(cotangent, transpose(op[1])) : matmul(transpose(op[0]), cotangent);
}

}  // namespace

Ops matmul_ops() {
  return {{.kind = OpKind::MatMul,
           .name = "matmul",
           .infer = infer_matmul,
           .evaluate = evaluate_matmul,
           .jvp = bilinear_jvp,
           .transpose = transpose_matmul,
           .batch = [](const Application& op, const Mapped&, int64_t) { return Values{matmul(op[0], op[1])}; },
           .flops =
               [](const Node& node, const Types& operands) {
                 return 2.0 * node.results[0].shape.element_count() * operands[0].shape[-1];
               }}};
}

Value matmul(const Value& a, const Value& b) {
  const Check check("matmul", a);
  check(a.rank() > 0 && b.rank() > 0, "a scalar is no matrix: {} x {}", a.shape(), b.shape());
  check(a.shape()[-1] == b.shape()[b.rank() == 1 ? 0 : -2], "inner sizes differ: {} x {}", a.shape(), b.shape());
  if (a.dtype() != b.dtype()) {
    const Values alike = unified({a, b}, "matmul");
    check(alike[0].dtype() == alike[1].dtype(), "types differ: {} x {}; cast one of them", a.type(), b.type());
    return matmul(alike[0], alike[1]);
  }
  if (b.rank() == 1) return squeeze(matmul(a, unsqueeze(b, {1})), {-1});
  if (a.rank() == 1) return squeeze(matmul(unsqueeze(a, {0}), b), {-2});

  const int64_t m = a.shape()[-2], k = a.shape()[-1], n = b.shape()[-1];
  const Shape leading = broadcast_shapes(leading_axes(a.shape()), leading_axes(b.shape()), check);
  if (a.rank() > b.rank() && leading_axes(b.shape()).element_count() == 1) {
    // Shared weights: one tall product, whose weight gradient is again one product.
    const Value rows = reshape_to(a, {leading.element_count() * m, k});
    return reshape_to(emit(OpKind::MatMul, {rows, reshape_to(b, {k, n})}), with_matrix(leading, m, n));
  }
  return emit(OpKind::MatMul,
              {broadcast_to(a, with_matrix(leading, m, k)), broadcast_to(b, with_matrix(leading, k, n))});
}

}  // namespace cotan
