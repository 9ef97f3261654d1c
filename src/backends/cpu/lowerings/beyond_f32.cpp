// States f64 and integer matmuls, and f64 convolutions and pools, as calls of their kernels. None packs its weights.
#include "backends/cpu/lowerings/beyond_f32.h"

#include "backends/cpu/kernels/f64_convolution.h"
#include "backends/cpu/kernels/f64_pooling.h"
#include "backends/cpu/kernels/strided_gemm.h"
#include "backends/cpu/lowerings/families.h"

namespace cotan::cpu {
namespace {

bool reads_f64(const Node&, const Types& operands) { return operands[0].dtype == DType::F64; }
bool reads_f64_or_integers(const Node&, const Types& operands) {
  return operands[0].dtype == DType::F64 || is_integer(operands[0].dtype);
}

MatrixPlaces places_in(const View& view) {
  return {.row = view.strides[view.shape.rank() - 2], .column = view.strides[view.shape.rank() - 1]};
}

Routine lower_product(const Site& site) {
  const View &a = site.operands[0], &b = site.operands[1], c = dense_view(result_shape(site.node));
  const StridedProduct product{.rows = c.shape[-2],
                               .columns = c.shape[-1],
                               .depth = a.shape[-1],
                               .a = places_in(a),
                               .b = places_in(b),
                               .c = places_in(c)};
  std::vector<BatchAxis> batch;
  for (int axis = 0; axis < c.shape.rank() - 2; ++axis)
    batch.push_back({c.shape[axis], a.strides[axis], b.strides[axis], c.strides[axis]});
  const StridedGemm gemm(site.dtypes[0], product, batch, site.threads);
  return {"matmul", gemm.scratch_bytes(), [gemm](const Invocation& run) {
            gemm.run(run.operands[0], run.operands[1], run.results[0], run.epilogue, run.scratch);
          }};
}

Routine lower_convolution(const Site& site, F64Convolution::Pass pass, const Shape& x, const Shape& y) {
  const F64Convolution plan(convolution_of(site.node, x, y), pass,
                            attributes<WindowAttributes>(site.node).channels_last, site.threads);
  return {name_of(site) + " (tap by tap)", plan.scratch_bytes(), [plan](const Invocation& run) {
            plan.run(run.operand<double>(0), run.operand<double>(1), run.result<double>(), run.scratch);
          }};
}

Routine lower_forward(const Site& site) {
  return lower_convolution(site, F64Convolution::Pass::Forward, site.operands[0].shape, result_shape(site.node));
}

Routine lower_input_gradient(const Site& site) {
  return lower_convolution(site, F64Convolution::Pass::InputGradient, result_shape(site.node), site.operands[0].shape);
}

Routine lower_weight_gradient(const Site& site) {
  return lower_convolution(site, F64Convolution::Pass::WeightGradient, site.operands[0].shape, site.operands[1].shape);
}

PoolShape pool_of(const Site& site) {
  const Shape& x = site.operands[0].shape;
  return {x[0], x[-1], window_of(site.node, x, result_shape(site.node))};
}

Routine lower_window_sum(const Site& site) {
  return {name_of(site), 0, [shape = pool_of(site), threads = site.threads](const Invocation& run) {
            window_sum(shape, run.operand<double>(0), run.result<double>(), threads);
          }};
}

Routine lower_max_pool(const Site& site) {
  return {name_of(site), 0, [shape = pool_of(site), threads = site.threads](const Invocation& run) {
            max_pool(shape, run.operand<double>(0), run.result<double>(), run.result<int32_t>(1), threads);
          }};
}

/// A max pool whose maxima go to scratch memory. It serves f32 too.
template <class T>
Routine lower_window_argmax(const Site& site) {
  return {name_of(site), result_shape(site.node).element_count() * sizeof(T),
          [shape = pool_of(site), threads = site.threads](const Invocation& run) {
            max_pool(shape, run.operand<T>(0), static_cast<T*>(run.scratch), run.result<int32_t>(), threads);
          }};
}

}  // namespace

std::vector<Lowering> lowerings_beyond_f32() {
  using enum OpKind;
  std::vector<Lowering> rows{
      {.kind = MatMul,
       .lower = lower_product,
       .accepts = reads_f64_or_integers,
       .reads_strided = any_strides,
       .takes_epilogue = true},
      {.kind = Conv, .lower = lower_forward, .accepts = reads_f64},
      {.kind = ConvBackwardInput, .lower = lower_input_gradient, .accepts = reads_f64},
      {.kind = ConvBackwardWeight, .lower = lower_weight_gradient, .accepts = reads_f64},
      {.kind = WindowSum, .lower = lower_window_sum, .accepts = reads_f64},
      {.kind = MaxPool, .lower = lower_max_pool, .accepts = reads_f64},
      {.kind = WindowArgMax, .lower = lower_window_argmax<double>, .accepts = reads_f64},
  };
  for (Lowering& row : rows) row.takes_f64 = true;
  rows.push_back({.kind = WindowArgMax, .lower = lower_window_argmax<float>});
  return rows;
}

}  // namespace cotan::cpu
