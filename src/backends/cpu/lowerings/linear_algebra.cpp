// Linear algebra, a matrix at a time and in f64. Threads share the batch, or else the products of each large matrix.
#include "backends/cpu/lowerings/linear_algebra.h"

#include <cmath>
#include <utility>

#include "backends/cpu/kernels/column_loops.h"
#include "backends/cpu/lowerings/blocked_factors.h"
#include "backends/cpu/lowerings/families.h"
#include "backends/cpu/thread_pool.h"
#include "ir/elements.h"
#include "ops/host_matrices.h"
#include "ops/matrices.h"

namespace cotan::cpu {
namespace {

constexpr int64_t kCacheLine = 64;
constexpr double kCyclesPerMatrix = 200;  // at the least

/// How to compute one matrix's results.
struct Method {
  std::function<void(const MatrixCall&, const ProductResources&)> compute;
  int64_t work_elements = 0;
  bool has_products = false;
  double cycles = 0;  ///< Roughly, for each element of the first operand and each column of the last.
};

/// `LuSolve` and `Det` have the matrix only for their derivatives.
bool is_unread(const Node& node, size_t operand) {
  return operand == 0 && (node.kind == OpKind::LuSolve || node.kind == OpKind::Det);
}

/// Runs a method on each matrix. A worker's scratch memory is:   products | work | an f64 copy of each f32 tensor
class Batch {
 public:
  Batch(const Site& site, Method method) : method_(std::move(method)) {
    const Shape &first = site.operands[0].shape, &last = site.operands.back().shape;
    sizes_ = {first[-2], first[-1], last[-1]};
    count_ = leading_axes(first).element_count();
    cycles_ = kCyclesPerMatrix + method_.cycles * static_cast<double>(first[-2] * first[-1] * last[-1]);
    const bool shares_products = method_.has_products && count_ < site.threads;
    product_threads_ = shares_products ? site.threads : 1;
    workers_ = shares_products ? 1 : static_cast<int>(std::min<int64_t>(site.threads, count_));

    if (method_.has_products) reserve(f64_product_scratch_bytes(product_threads_));
    work_at_ = reserve(method_.work_elements * sizeof(double));
    for (size_t i = 0; i < site.operands.size(); ++i)
      operands_.push_back(is_unread(site.node, i) ? Share() : share_of({site.operands[i].shape, site.dtypes[i]}));
    for (const TensorType& type : site.node.results) results_.push_back(share_of(type));
  }

  size_t scratch_bytes() const { return workers_ * worker_bytes_; }

  void operator()(const Invocation& call) const {
    const auto run = [&](int64_t begin, int64_t end, int worker) {
      char* const scratch = static_cast<char*>(call.scratch) + worker * worker_bytes_;
      for (int64_t matrix = begin; matrix < end; ++matrix) run_one(call, matrix, scratch);
    };
    workers_ == 1 ? run(0, count_, 0) : parallel_ranges(workers_, count_, cycles_, run);
  }

 private:
  /// One matrix's part of a tensor.
  struct Share {
    int64_t elements = 0;
    size_t bytes = 0;
    std::optional<size_t> copy_at;  ///< If it is f32.
  };

  size_t reserve(size_t bytes) {
    return std::exchange(worker_bytes_, worker_bytes_ + round_up(static_cast<int64_t>(bytes), kCacheLine));
  }

  Share share_of(const TensorType& type) {
    Share share{type.shape.element_count() / count_, type.byte_count() / count_};
    if (type.dtype == DType::F32) share.copy_at = reserve(share.elements * sizeof(double));
    return share;
  }

  void run_one(const Invocation& call, int64_t matrix, char* scratch) const {
    MatrixCall one = sizes_;
    one.work = reinterpret_cast<double*>(scratch + work_at_);
    for (size_t i = 0; i < operands_.size(); ++i) {
      const auto& [elements, bytes, copy_at] = operands_[i];
      const char* const given = call.operand<char>(i) + matrix * bytes;
      if (copy_at) convert(given, DType::F32, scratch + *copy_at, DType::F64, elements);
      one.operands[i] = copy_at ? scratch + *copy_at : given;
    }
    for (size_t i = 0; i < results_.size(); ++i) {
      const auto& [elements, bytes, copy_at] = results_[i];
      if (call.results[i]) one.results[i] = copy_at ? scratch + *copy_at : call.result<char>(i) + matrix * bytes;
    }
    method_.compute(one, {scratch, product_threads_});
    for (size_t i = 0; i < results_.size(); ++i) {
      const auto& [elements, bytes, copy_at] = results_[i];
      if (call.results[i] && copy_at)
        convert(one.results[i], DType::F64, call.result<char>(i) + matrix * bytes, DType::F32, elements);
    }
  }

  Method method_;
  MatrixCall sizes_{};
  int64_t count_;
  double cycles_;
  int workers_, product_threads_;
  size_t worker_bytes_ = 0, work_at_;
  std::vector<Share> operands_, results_;
};

/// Copies an operand to the first result, where it will be worked on.
MatrixBlock<double> start_from(const MatrixCall& call, size_t operand) {
  if (call.operand(operand) != call.result())
    std::copy_n(call.operand(operand), call.rows * call.last_columns, call.result());
  return {call.result(), call.rows, call.last_columns, call.last_columns, 1};
}

TriangularBlock triangle_of(const double* data, int64_t size, const TriangularAttributes& triangle) {
  return {.square = {data, size, size, triangle.transposed ? 1 : size, triangle.transposed ? size : 1},
          .lower = triangle.lower != triangle.transposed,
          .unit_diagonal = triangle.unit_diagonal};
}

Method triangular_method(const TriangularAttributes& triangle, int64_t size) {
  const auto compute = [triangle](const MatrixCall& call, const ProductResources& resources) {
    solve_in_place(triangle_of(call.operand(0), call.rows, triangle), start_from(call, 1), resources);
  };
  return {.compute = compute, .has_products = size > kSmallTriangle, .cycles = 0.5};
}

Method lu_solve_method(bool transposed, int64_t size) {
  const auto compute = [transposed](const MatrixCall& call, const ProductResources& resources) {
    const MatrixBlock<double> x = start_from(call, 3);
    if (!transposed) exchange_rows(x.data, x.rows, x.columns, call.operand<int32_t>(2), false);
    for (const bool lower : {!transposed, transposed}) {
      const TriangularAttributes triangle{.lower = lower, .transposed = transposed, .unit_diagonal = lower};
      solve_in_place(triangle_of(call.operand(1), call.rows, triangle), x, resources);
    }
    if (transposed) exchange_rows(x.data, x.rows, x.columns, call.operand<int32_t>(2), true);
  };
  return {.compute = compute, .has_products = size > kSmallTriangle, .cycles = 1};
}

Method blocked_lu_method(int64_t size) {
  const auto compute = [](const MatrixCall& call, const ProductResources& resources) {
    factor_lu_by_blocks(start_from(call, 0), call.result<int32_t>(1), call.work, resources);
  };
  return {.compute = compute, .work_elements = size * kPanelColumns, .has_products = true, .cycles = 0.3};
}

Method blocked_cholesky_method() {
  const auto compute = [](const MatrixCall& call, const ProductResources& resources) {
    if (factor_cholesky_by_blocks(start_from(call, 0), resources)) return move_triangle_down(call.result(), call.rows);
    std::fill_n(call.result(), call.rows * call.rows, NAN);
  };
  return {.compute = compute, .has_products = true, .cycles = 0.2};
}

Method method_for(const Node& node, int64_t rows, int64_t columns) {
  const auto unblocked = [&](auto compute, double cycles) {
    return Method{.compute = [compute](const MatrixCall& call, const ProductResources&) { compute(call); },
                  .work_elements = work_elements(node.kind, rows, columns),
                  .cycles = cycles};
  };
  const auto by_columns = [&](auto compute, double cycles) {
    return unblocked([compute, loops = column_loops()](const MatrixCall& call) { compute(call, loops); }, cycles);
  };
  const bool is_small = rows <= kSmallTriangle;
  switch (node.kind) {
    case OpKind::Lu: return is_small ? unblocked(compute_lu, 2) : blocked_lu_method(rows);
    case OpKind::LuSolve: return lu_solve_method(attributes<LuSolveAttributes>(node).transposed, rows);
    case OpKind::Det: {
      const DetPart part = attributes<DetAttributes>(node).part;
      return unblocked([part](const MatrixCall& call) { compute_det(call, part); }, 0);
    }
    case OpKind::TriangularSolve: return triangular_method(attributes<TriangularAttributes>(node), rows);
    case OpKind::Cholesky: return is_small ? unblocked(compute_cholesky, 1) : blocked_cholesky_method();
    case OpKind::Qr: return by_columns(compute_qr, 3);
    case OpKind::Eigh: return by_columns(compute_eigh, 20);
    default: return by_columns(compute_svd, 40);
  }
}

Routine lower_matrices(const Site& site) {
  const Shape& shape = site.operands[0].shape;
  const Batch batch(site, method_for(site.node, shape[-2], shape[-1]));
  return {name_of(site), batch.scratch_bytes(), batch};
}

}  // namespace

std::vector<Lowering> linear_algebra_lowerings() {
  std::vector<Lowering> lowerings{{.kind = OpKind::Lu},
                                  {.kind = OpKind::LuSolve, .overwritable_operands = 0b1000},
                                  {.kind = OpKind::Det},
                                  {.kind = OpKind::TriangularSolve, .overwritable_operands = 0b10},
                                  {.kind = OpKind::Cholesky},
                                  {.kind = OpKind::Qr},
                                  {.kind = OpKind::Eigh, .optional_results = 0b10},
                                  {.kind = OpKind::Svd, .optional_results = 0b101}};
  for (Lowering& lowering : lowerings) {
    lowering.lower = lower_matrices;
    lowering.takes_f64 = true;
    lowering.reads_strided = [](const Node& node, size_t operand, const View&) { return is_unread(node, operand); };
  }
  return lowerings;
}

}  // namespace cotan::cpu
