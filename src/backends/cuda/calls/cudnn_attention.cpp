// Attention spelled out as the graphs that cuDNN recognises and runs as fused kernels.
//
// It keeps one statistic for each row, the sum of ours, which a huge bias would swallow. So it gets a tamed copy
// of the bias. Where all of a row is huge, as for a sample that is all padding, our own kernels do that sample again.
// So they do where a score could be large enough to outweigh a tamed entry.
#include <bit>
#include <cmath>

#include "backends/cuda/calls/attention_kernels.h"
#include "backends/cuda/calls/calls.h"
#include "backends/cuda/cudnn.h"

namespace cotan::cuda {
namespace {

using Tensor = CudnnGraph::Tensor;
using enum CudnnGraph::Pointwise;

// Below this our own kernels are about as fast, and need no second of compiling for each new length.
constexpr int64_t kShortestLength = 256;
constexpr int64_t kMostDepth = 128, kLanes = kVectorBytes / 2;

// A warp takes a row. cuDNN gets no entry so low that rounding it could overflow a weight.
constexpr int64_t kRowThreads = 32;
constexpr std::string_view kTameBias = R"(
struct Rows { const Bias* data; i64 sample_stride, head_stride, query_stride, key_stride, count, heads, queries, keys; };

// So many `sharers` among the samples have each row.
KERNEL(256)(Rows rows, Tame* tame, truth* is_odd, i64 sharers) {
  constexpr f32 kLowest = -1048576, kMostPeak = 1024;
  const i64 row = thread_in_grid() / 32, query = row % rows.queries, plane = row / rows.queries, sample = plane / rows.heads;
  await_earlier();
  if (row >= rows.count) return;
  const Bias* line = rows.data + sample * rows.sample_stride + plane % rows.heads * rows.head_stride + query * rows.query_stride;
  const int keys = rows.keys, visible = kIsCausal ? query + 1 : keys;
  f32 peak = -infinity();
#pragma unroll 4
  for (int key = threadIdx.x % 32 * kLanes; key < keys; key += 32 * kLanes) {
    Held<Bias> entries[kLanes];
    f32 tamed[kLanes];
    load_lanes(entries, line + key * rows.key_stride);
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane) {
      if (key + lane < visible) peak = op_max(peak, f32(entries[lane]));
      tamed[lane] = fminf(fmaxf(entries[lane], kLowest), kMostPeak);
    }
    store_lanes(tamed, tame + row * keys + key);
  }
  combine_members<32>(peak, [](f32 a, f32 b) { return op_max(a, b); });
  const bool is_huge = !(fabsf(peak) <= kMostPeak);
  if (!is_huge && !kIsOnlyRow) return;  // the marks have been cleared
  for (int sharer = threadIdx.x % 32; sharer < sharers; sharer += 32) put(is_odd[sample + sharer], is_huge);
}
)";

// A few threads take a query or a key. If none has a scaled square above a quarter of -kLowest, no score is above that.
constexpr std::string_view kFindLongVectors = R"(
struct Vectors { const T* data; i64 sample_stride, place_stride, head_stride, count, places, heads, depth; };

KERNEL(256)(Vectors vectors, truth* is_odd) {
  constexpr f32 kMostSquare = 262144;
  const i64 vector = thread_in_grid() / kThreads, place = vector / vectors.heads, sample = place / vectors.places;
  const int first = threadIdx.x % kThreads * kLanes;
  await_earlier();
  f32 square = 0;
  if (vector < vectors.count && first < vectors.depth) {
    Held<T> entries[kLanes];
    load_lanes(entries, vectors.data + sample * vectors.sample_stride + place % vectors.places * vectors.place_stride +
                            vector % vectors.heads * vectors.head_stride + first);
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane) square += f32(entries[lane]) * f32(entries[lane]);
  }
  combine_members<kThreads>(square, [](f32 a, f32 b) { return a + b; });
  if (vector < vectors.count && first == 0 && !(square * scale() <= kMostSquare)) put(is_odd[sample], true);
}
)";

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

bool takes_bias(const Site& site, const AttentionAttributes& options) {
  const Strides& strides = site.view(options.bias_operand()).strides;
  // Under a causal mask, the queries that share a row would each see another peak of it.
  return !(options.right && strides[2] == 0) && strides[3] != 0 && !site.has_result(3) &&
         site.view(1).shape[1] % kLanes == 0;
}

bool suits_cudnn(const Site& site, const AttentionAttributes& options) {
  const bool is_plain_or_causal = !options.left && (!options.right || options.offset + *options.right == 0);
  if (size_of(site.dtype(0)) != 2 || options.has_mask || options.dropout > 0 || !is_plain_or_causal) return false;
  if (options.has_bias && !takes_bias(site, options)) return false;
  return std::ranges::all_of(site.step.operands, [&](const BufferView& operand) {
    const auto& [shape, strides, offset] = operand.view;
    if (options.has_bias && &operand == &site.step.operands[options.bias_operand()]) return true;
    if (shape.rank() < 4) return operand.view.is_contiguous();
    for (int axis = 0; axis < 3; ++axis)
      if (shape[axis] > 1 && strides[axis] <= 0) return false;
    return shape[1] >= kShortestLength && shape[3] == site.view(0).shape[3] && shape[3] <= kMostDepth &&
           (shape[3] | offset | strides[0] | strides[1] | strides[2]) % kLanes == 0;
  });
}

struct TameBias {
  Argument entries, is_odd;
  TensorType type;  ///< With a size of 1 for each axis that the bias repeats along.
};

class CudnnAttention {
 public:
  CudnnAttention(Site& site, const std::optional<TameBias>& bias)
      : site_(site),
        bias_(bias),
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
    const Tensor dy = operand(y_ + 3),
                 v = graph_.in_memory(site_.operand(2), dtype_, transposed(by_heads(site_.view(2))));
    const Tensor products = graph_.pointwise(Mul, {dy, operand(y_)}, graph_.temporary(packed_view(dy.view.shape)));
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
    return graph_.lower(0, true);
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
    const Tensor scaled = graph_.pointwise(Mul, {graph_.multiply(q_, k_, graph_.temporary(scores_)), scale_});
    if (!bias_) return scaled;
    View rows = packed_view(bias_->type.shape);
    // It also accepts an axis of size 1 for the queries, but 9.19 then gives wrong gradients.
    if (rows.shape[2] == 1) rows.shape = rows.shape.with(2, scores_.shape[2]), rows.strides[2] = 0;
    return graph_.pointwise(Add, {scaled, graph_.in_memory(bias_->entries, bias_->type.dtype, rows)});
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
    site_.launch(std::string(kAdd), launch_for(count), {site_.operand(y_ + 1), site_.operand(y_ + 2), sums, count});
  }

  Site& site_;
  std::optional<TameBias> bias_;
  size_t y_ = 3 + bias_.has_value();  // among a backward op's operands; the statistics and dy follow
  CudnnGraph graph_;
  DType dtype_;
  Tensor q_, k_, scale_;  // the keys are transposed
  View rows_, scores_;
};

void mark_long_vectors(Site& site, size_t operand, double scale, const Argument& is_odd) {
  const auto& [shape, strides, offset] = site.view(operand);
  const int64_t count = shape[0] * shape[1] * shape[2];
  const auto threads = static_cast<int64_t>(std::bit_ceil<uint64_t>(shape[3] / kLanes));
  Definitions definitions;
  definitions.type("T", site.dtype(operand)).number("kLanes", kLanes).number("kThreads", threads);
  site.launch(definitions.real("scale", std::abs(scale)).before(kFindLongVectors), launch_for(count * threads),
              {site.operand(operand), strides[0], strides[1], strides[2], count, shape[1], shape[2], shape[3], is_odd});
}

TameBias tame_bias(Site& site, const AttentionAttributes& options) {
  const size_t operand = options.bias_operand();
  const auto& [shape, strides, offset] = site.view(operand);
  const int64_t samples = site.view(0).shape[0];
  Shape own = shape;
  for (int axis = 0; axis < 3; ++axis)
    if (strides[axis] == 0) own = own.with(axis, 1);
  const int64_t rows = own[0] * own[1] * own[2];
  const bool is_only_row = rows == own[0], stays_narrow = site.dtype(operand) == DType::BF16 && own[2] > 1;
  const TensorType type{own, stays_narrow && site.dtype(0) == DType::BF16 ? DType::BF16 : DType::F32};
  const TameBias tame{site.scratch(type.byte_count()), site.scratch(samples), type};
  if (!is_only_row) site.clear(tame.is_odd);

  const bool has_vectors = strides[3] == 1 && (offset | strides[0] | strides[1] | strides[2]) % kLanes == 0;
  Definitions definitions;
  definitions.type("Bias", site.dtype(operand)).type("Tame", type.dtype).number("kLanes", has_vectors ? kLanes : 1);
  definitions.number("kIsCausal", options.right.has_value()).number("kIsOnlyRow", is_only_row);
  site.launch(definitions.before(kTameBias), launch_for(rows * kRowThreads),
              {site.operand(operand), strides[0], strides[1], strides[2], strides[3], rows, own[1], own[2], own[3],
               tame.entries, tame.is_odd, samples / own[0]});
  for (const size_t side : {0, 1}) mark_long_vectors(site, side, options.scale, tame.is_odd);
  return tame;
}

}  // namespace

bool attend_by_cudnn(Site& site) {
  const auto& options = attributes<AttentionAttributes>(site.node());
  if (!suits_cudnn(site, options) || !CudnnGraph::is_usable(site)) return false;
  const auto bias = options.has_bias ? std::optional(tame_bias(site, options)) : std::nullopt;
  CudnnAttention attention(site, bias);
  if (!(site.node().kind == OpKind::Attention ? attention.forward() : attention.backward())) {
    site.operations.clear();
    site.scratch_bytes = 0;
    return false;
  }
  if (bias) attend_again(site, bias->is_odd);
  return true;
}

}  // namespace cotan::cuda
