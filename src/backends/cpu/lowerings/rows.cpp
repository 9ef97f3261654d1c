// Softmax, cross-entropy and the norms of rows as calls of their kernels.
#include "backends/cpu/kernels/normalization.h"
#include "backends/cpu/kernels/softmax.h"
#include "backends/cpu/lowerings/families.h"

namespace cotan::cpu {
namespace {

int64_t row_count(const Shape& shape) { return shape.element_count() / shape[-1]; }

Routine lower_softmax(const Site& site) {
  const Shape& shape = result_shape(site.node);
  return {name_of(site), 0,
          [is_forward = site.node.kind == OpKind::Softmax, rows = row_count(shape), columns = shape[-1],
           threads = site.threads](const Invocation& run) {
            if (is_forward)
              softmax(rows, columns, run.operand(0), run.result(), threads);
            else
              softmax_backward(rows, columns, run.operand(0), run.operand(1), run.result(), threads);
          }};
}

Routine lower_cross_entropy(const Site& site) {
  const Shape& logits = site.operands[0].shape;
  const CrossEntropy sizes{logits[0], logits[1], attributes<CrossEntropyAttributes>(site.node).ignore_index};
  return {name_of(site), 0,
          [is_forward = site.node.kind == OpKind::SoftmaxCrossEntropy, sizes,
           threads = site.threads](const Invocation& run) {
            const CrossEntropy problem{sizes.rows, sizes.classes, sizes.ignore_index, run.operand(0),
                                       run.operand<int64_t>(1)};
            if (is_forward)
              cross_entropy(problem, run.result(0), run.result(1), run.result(2), threads);
            else
              cross_entropy_backward(problem, run.operand(2), run.operand(3), run.operand(4), run.result(), threads);
          }};
}

Routine lower_norm(const Site& site) {
  const Shape& x = site.operands[0].shape;
  const NormShape shape{row_count(x), x[-1], static_cast<float>(attributes<NormAttributes>(site.node).eps)};
  const OpKind kind = site.node.kind;
  const RowNorm row_kind = kind == OpKind::RmsNorm || kind == OpKind::RmsNormBackward ? RowNorm::Rms : RowNorm::Layer;
  const bool is_by_row = kind == OpKind::LayerNorm || kind == OpKind::RmsNorm;
  return {name_of(site), is_by_row ? 0 : norm_scratch_bytes(shape, site.threads),
          [=, operands = site.operands.size(), threads = site.threads](const Invocation& run) {
            const auto operand = [&](size_t index) { return index < operands ? run.operand(index) : nullptr; };
            if (is_by_row) return row_norm(row_kind, shape, operand(0), operand(1), operand(2), run.result(), threads);
            const NormGradients gradients{run.result(0), run.result(1), run.result(2)};
            row_norm_backward(row_kind, shape, operand(1), operand(0), operand(2), gradients, run.scratch, threads);
          }};
}

}  // namespace

std::vector<Lowering> row_lowerings() {
  using enum OpKind;
  std::vector<Lowering> rows{
      {.kind = Softmax, .lower = lower_softmax, .overwritable_operands = 0b1},
      {.kind = SoftmaxBackward, .lower = lower_softmax, .overwritable_operands = 0b11},
      {.kind = SoftmaxCrossEntropy, .lower = lower_cross_entropy},
      {.kind = SoftmaxCrossEntropyBackward, .lower = lower_cross_entropy, .overwritable_operands = 0b1},
      {.kind = LayerNorm, .lower = lower_norm, .overwritable_operands = 0b1},
      {.kind = RmsNorm, .lower = lower_norm, .overwritable_operands = 0b1},
      {.kind = LayerNormBackward, .lower = lower_norm, .overwritable_operands = 0b11, .optional_results = 0b111},
      {.kind = RmsNormBackward, .lower = lower_norm, .overwritable_operands = 0b11, .optional_results = 0b111},
  };
  for (Lowering& row : rows) row.accepts = takes_floats;
  return rows;
}

}  // namespace cotan::cpu
