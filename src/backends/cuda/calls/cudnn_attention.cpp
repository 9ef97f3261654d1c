// Attention spelled out as the graphs that cuDNN recognises and runs as fused kernels.
//
// It keeps one statistic for each row, the sum of ours. Only a huge bias needs the two apart, and it is given none.
#include <cmath>

#include "backends/cuda/calls/calls.h"
#include "backends/cuda/cudnn.h"

namespace cotan::cuda {
namespace {

using Tensor = CudnnGraph::Tensor;
using enum CudnnGraph::Pointwise;

// Below this our own kernels are about as fast, and need no second of compiling for each new length.
constexpr int64_t kShortestLength = 256;
constexpr int64_t kMostDepth = 128;

View swapped(View view, int first, int second) {
  view.shape = view.shape.with(first, view.shape[second]).with(second, view.shape[first]);
  std::swap(view.strides[first], view.strides[second]);
  return view;
}
View transposed(const View& view) { return swapped(view, 2, 3); }

/// From [B, S, H, D] to [B, H, S, D], with a stride for every axis.
View by_heads(View view) {
  for (int axis = 2; axis >= 0; --axis)
    if (view.shape[axis] == 1) view.strides[axis] = view.strides[axis + 1] * view.shape[axis + 1];
  return swapped(view, 1, 2);
}

bool suits_cudnn(const Site& site, const AttentionAttributes& options) {
  const bool is_plain_or_causal = !options.left && (!options.right || options.offset + *options.right == 0);
  if (size_of(site.dtype(0)) != 2 || options.forward_operand_count() > 3 || !is_plain_or_causal) return false;
  return std::ranges::all_of(site.step.operands, [&](const BufferView& operand) {
    const auto& [shape, strides, offset] = operand.view;
    if (shape.rank() < 4) return operand.view.is_contiguous();
    for (int axis = 0; axis < 3; ++axis)
      if (shape[axis] > 1 && strides[axis] <= 0) return false;
    const int64_t lanes = kVectorBytes / 2;
    return shape[1] >= kShortestLength && shape[3] == site.view(0).shape[3] && shape[3] <= kMostDepth &&
           (shape[3] | offset | strides[0] | strides[1] | strides[2]) % lanes == 0;
  });
}

class CudnnAttention {
 public:
  explicit CudnnAttention(Site& site)
      : site_(site),
        graph_(site),
        dtype_(site.dtype(0)),
        q_(graph_.in_memory(site.operand(0), dtype_, by_heads(site.view(0)))),
        k_(graph_.in_memory(site.operand(1), dtype_, transposed(by_heads(site.view(1))))),
        scale_(graph_.scalar(static_cast<float>(attributes<AttentionAttributes>(site.node()).scale))),
        rows_(packed_view(q_.view.shape.with(3, 1))),
        scores_(packed_view(q_.view.shape.with(3, k_.view.shape[3]))) {}

  bool forward() {
    const Tensor scores = hide_later_keys(scaled_products());
    const Tensor largest = graph_.reduce(CudnnGraph::Reduction::Max, scores, graph_.temporary(rows_));
    const Tensor weights = graph_.pointwise(Exp, {graph_.pointwise(Sub, {scores, largest})});
    const Tensor total = graph_.reduce(CudnnGraph::Reduction::Sum, weights, graph_.temporary(rows_));
    const Tensor log_total = graph_.pointwise(Log, {total});
    graph_.pointwise(
        Add, {largest, log_total},
        site_.has_result(2) ? graph_.in_memory(site_.result(2), DType::F32, rows_) : graph_.temporary(rows_));
    const Tensor y = graph_.in_memory(site_.result(), dtype_, by_heads(dense_view(site_.view(0).shape)));
    graph_.multiply(graph_.pointwise(Div, {weights, total}, graph_.temporary(scores_, dtype_)), operand(2), y);
    if (!graph_.lower(0, true)) return false;
    if (site_.has_result(1)) site_.clear(site_.result(1));
    return true;
  }

  bool backward() {
    const Tensor dy = operand(6), v = graph_.in_memory(site_.operand(2), dtype_, transposed(by_heads(site_.view(2))));
    const Tensor products = graph_.pointwise(Mul, {dy, operand(3)}, graph_.temporary(packed_view(dy.view.shape)));
    const Tensor summed = graph_.reduce(CudnnGraph::Reduction::Sum, products, graph_.temporary(rows_));
    const Tensor agreement = graph_.pointwise(Mul, {summed, graph_.scalar(1)}, in_scratch(rows_));

    const Argument statistics = site_.scratch(TensorType{rows_.shape}.byte_count());
    const Tensor shifted = graph_.pointwise(Sub, {scaled_products(), graph_.in_memory(statistics, DType::F32, rows_)});
    const Tensor weights = graph_.pointwise(Exp, {hide_later_keys(shifted)});
    sum_over_queries(weights, dy, gradient(2));

    const Tensor centred = graph_.pointwise(Sub, {graph_.multiply(dy, v, graph_.temporary(scores_)), agreement});
    const Tensor slopes = graph_.pointwise(Mul, {graph_.pointwise(Mul, {centred, weights}), scale_});
    sum_over_queries(slopes, q_, gradient(1));
    const Tensor keys = graph_.reshape(k_, graph_.temporary(transposed(k_.view)));
    graph_.pointwise(Identity, {graph_.multiply(slopes, keys, in_scratch(packed_view(q_.view.shape)))}, gradient(0));

    add_statistics(statistics);
    if (graph_.lower(0, true)) return true;
    site_.operations.pop_back();
    return false;
  }

 private:
  Tensor operand(size_t index) { return graph_.in_memory(site_.operand(index), dtype_, by_heads(site_.view(index))); }
  Tensor gradient(size_t index) {
    const auto [memory, view] = attention_gradient(site_, index);
    return graph_.in_memory(memory, dtype_, by_heads(view));
  }
  Tensor in_scratch(const View& view) {
    return graph_.in_memory(site_.scratch(TensorType{view.shape}.byte_count()), DType::F32, view);
  }

  Tensor scaled_products() {
    return graph_.pointwise(Mul, {graph_.multiply(q_, k_, graph_.temporary(scores_)), scale_});
  }

  Tensor hide_later_keys(const Tensor& scores) {
    if (!attributes<AttentionAttributes>(site_.node()).right) return scores;
    const Tensor query = graph_.pointwise(Index, {scores}, {}, 2), key = graph_.pointwise(Index, {scores}, {}, 3);
    const Tensor is_visible = graph_.pointwise(AtLeast, {query, key});
    return graph_.pointwise(Select, {scores, graph_.scalar(-INFINITY), is_visible});
  }

  /// `result` = scores^T x values, summed over the query heads that share a key head.
  void sum_over_queries(const Tensor& scores, const Tensor& values, const Tensor& result) {
    const Tensor by_keys = graph_.reshape(scores, graph_.temporary(transposed(scores_), dtype_));
    const Shape each_head = result.view.shape.with(1, scores_.shape[1]);
    if (each_head == result.view.shape) {
      graph_.multiply(by_keys, values, result);
    } else {
      graph_.reduce(CudnnGraph::Reduction::Sum,
                    graph_.multiply(by_keys, values, graph_.temporary(packed_view(each_head), dtype_)), result);
    }
  }

  void add_statistics(const Argument& sums) {
    constexpr std::string_view kAdd = R"(
KERNEL(256)(const f32* shift, const f32* log_sum, f32* sums, i64 count) {
  await_earlier();
  if (const i64 at = thread_in_grid(); at < count) sums[at] = shift[at] + log_sum[at];
}
)";
    const int64_t count = rows_.shape.element_count();
    site_.launch(std::string(kAdd), launch_for(count), {site_.operand(4), site_.operand(5), sums, count});
  }

  Site& site_;
  CudnnGraph graph_;
  DType dtype_;
  Tensor q_, k_, scale_;  // the keys are transposed
  View rows_, scores_;
};

}  // namespace

bool attend_by_cudnn(Site& site) {
  if (!suits_cudnn(site, attributes<AttentionAttributes>(site.node())) || !CudnnGraph::is_usable(site)) return false;
  CudnnAttention attention(site);
  return site.node().kind == OpKind::Attention ? attention.forward() : attention.backward();
}

}  // namespace cotan::cuda
