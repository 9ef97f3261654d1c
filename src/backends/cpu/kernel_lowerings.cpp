// Turns the nodes that have a kernel of their own into calls of it.
#include <algorithm>
#include <numeric>

#include "backends/cpu/kernels/attention.h"
#include "backends/cpu/kernels/convolution.h"
#include "backends/cpu/kernels/gemm.h"
#include "backends/cpu/kernels/normalization.h"
#include "backends/cpu/kernels/planar_convolution.h"
#include "backends/cpu/kernels/pooling.h"
#include "backends/cpu/kernels/softmax.h"
#include "backends/cpu/lowering.h"

namespace cotan::cpu {
namespace {

/// The kernels compute in f32, to which the backend widens f16 and bf16.
bool takes_floats(const Node& node, const Types& operands) {
  const auto is_f64 = [](const TensorType& type) { return type.dtype == DType::F64; };
  return is_float(node.results[0].dtype) && std::none_of(operands.begin(), operands.end(), is_f64);
}

bool any_strides(const Node&, size_t, const View&) { return true; }

const Shape& result_shape(const Node& node) { return node.results[0].shape; }
int64_t row_count(const Shape& shape) { return shape.element_count() / shape[-1]; }
std::string name_of(const Site& site) { return std::string(op_of(site.node).name); }

/// Adds a step that packs frozen weights, and so runs only once.
Value emit_packing(const std::string& format, const Value& weights, int64_t floats, Lowering lowering) {
  return emit_step(fmt::format("pack for {} {}", isa_name(active_isa()), format), std::move(lowering), {weights},
                   {{Shape{floats}, DType::F32}})[0];
}

// Matrix products

MatrixStrides matrix_strides(const View& view) {
  return {view.strides[view.shape.rank() - 2], view.strides[view.shape.rank() - 1]};
}

Routine lower_product(const Site& site, bool b_is_packed) {
  const View &a = site.operands[0], b = b_is_packed ? a : site.operands[1], c = dense_view(result_shape(site.node));
  GemmShape shape{c.shape[-2],       c.shape[-1], a.shape[-1], matrix_strides(a),
                  matrix_strides(b), c.shape[-1], {},          b_is_packed};
  for (int axis = 0; axis < c.shape.rank() - 2; ++axis)
    shape.batch.push_back({c.shape[axis], a.strides[axis], b.strides[axis], c.strides[axis]});
  const Gemm gemm(shape, site.threads);
  return {"matmul", gemm.scratch_bytes(), [gemm](const Invocation& run) {
            gemm.run(run.operand(0), run.operand(1), run.result(), run.epilogue, run.scratch);
          }};
}

Routine lower_matrix_packing(const Site& site) {
  return {"pack matrix", 0, [b = site.operands[0], threads = site.threads](const Invocation& run) {
            pack_matrix(run.operand(0), b.shape[-2], b.shape[-1], matrix_strides(b), run.result(), threads);
          }};
}

Values pack_frozen_matrix(const Application& op, const std::vector<bool>& frozen, int) {
  Value b = op[1];
  const int64_t k = b.shape()[-2], n = b.shape()[-1];
  if (b.node().kind == OpKind::Broadcast) b = op.graph.value(b.node().operands[0]);
  const bool is_one_matrix = b.shape()[-2] == k && b.shape()[-1] == n && b.shape().element_count() == k * n;
  if (frozen[0] || !frozen[1] || !is_one_matrix || op[0].shape().element_count() * n == 0) return {};
  const Value packed = emit_packing("matmul", b, packed_matrix_floats(k, n),
                                    {.lower = lower_matrix_packing, .reads_strided = any_strides});
  return emit_step("packed matmul",
                   {.lower = [](const Site& site) { return lower_product(site, true); },
                    .reads_strided = any_strides,
                    .takes_epilogue = true},
                   {op[0], packed}, op.node.results);
}

// Windows

/// `input` and `output` are the forward pass's.
Window window_of(const Node& node, const Shape& input, const Shape& output) {
  const auto& along = attributes<WindowAttributes>(node);
  if (!along.channels_last && node.kind != OpKind::Conv)
    fail(ErrorKind::Internal, "{}: its kernel needs channels last", describe_node(node));
  const int first = along.first_spatial_axis();
  Window window;
  for (int axis = 0; axis < along.spatial_rank(); ++axis)
    window[window.size() - along.spatial_rank() + axis] = {input[first + axis],  output[first + axis],
                                                           along.window[axis],   along.stride[axis],
                                                           along.dilation[axis], along.before[axis]};
  return window;
}

bool takes_window(const Node& node, const Types& operands) {
  return takes_floats(node, operands) && attributes<WindowAttributes>(node).spatial_rank() <= 3;
}

/// The input gradient is planned for each phase of the stride.
bool takes_phases(const Node& node, const Types& operands) {
  constexpr double kMostPhases = 1 << 16;
  const Ints& strides = attributes<WindowAttributes>(node).stride;
  return takes_window(node, operands) &&
         std::accumulate(strides.begin(), strides.end(), 1.0, std::multiplies<double>()) <= kMostPhases;
}

ConvolutionShape convolution_of(const Node& node, const Shape& x, const Shape& y) {
  const auto& along = attributes<WindowAttributes>(node);
  return {x[0], x[along.channel_axis()], y[along.channel_axis()], along.groups, window_of(node, x, y)};
}

bool is_planar(const Node& node) { return !attributes<WindowAttributes>(node).channels_last; }

Convolution plan_convolution(const Node& node, const Shape& source, bool weights_are_packed, int threads) {
  if (node.kind == OpKind::Conv)
    return {convolution_of(node, source, result_shape(node)), ConvolutionPass::Forward, weights_are_packed, threads};
  return {convolution_of(node, result_shape(node), source), ConvolutionPass::InputGradient, weights_are_packed,
          threads};
}

Routine convolution_routine(const Node& node, const Convolution& plan) {
  return {fmt::format("{} ({})", op_of(node).name, plan.algorithm()), plan.scratch_bytes(),
          [plan](const Invocation& run) {
            plan.run(run.operand(0), run.operand(1), run.result(), run.epilogue, run.scratch);
          }};
}

Routine lower_convolution(const Site& site) {
  if (is_planar(site.node)) {
    const PlanarConvolution plan(convolution_of(site.node, site.operands[0].shape, result_shape(site.node)),
                                 site.threads);
    return {"conv (planar)", plan.scratch_bytes(), [plan](const Invocation& run) {
              plan.run(run.operand(0), run.operand(1), run.result(), run.epilogue, run.scratch);
            }};
  }
  return convolution_routine(site.node, plan_convolution(site.node, site.operands[0].shape, false, site.threads));
}

Values pack_frozen_filters(const Application& op, const std::vector<bool>& frozen, int threads) {
  const auto is_empty = [](const Shape& shape) { return shape.element_count() == 0; };
  if (frozen[0] || !frozen[1] || is_planar(op.node) || is_empty(op[0].shape()) || is_empty(op.type().shape)) return {};
  const Convolution plan = plan_convolution(op.node, op[0].shape(), true, threads);
  std::string identity = fmt::format("{} {} {}", op_of(op.node).name, plan.algorithm(), op.node.attributes->text);
  if (op.node.kind == OpKind::ConvBackwardInput) identity += to_string(op.type().shape.with(0, 1));
  Routine packing{"pack filters", 0,
                  [plan](const Invocation& run) { plan.pack_weights(run.operand(0), run.result()); }};
  const Value packed =
      emit_packing(identity, op[1], plan.packed_floats(), {.lower = [packing](const Site&) { return packing; }});
  Routine routine = convolution_routine(op.node, plan);
  return emit_step("packed " + identity, {.lower = [routine](const Site&) { return routine; }, .takes_epilogue = true},
                   {op[0], packed}, op.node.results);
}

Routine lower_weight_gradient(const Site& site) {
  const ConvolutionWeightGradient plan(convolution_of(site.node, site.operands[0].shape, site.operands[1].shape),
                                       site.threads);
  return {fmt::format("{} ({})", name_of(site), plan.algorithm()), plan.scratch_bytes(),
          [plan](const Invocation& run) { plan.run(run.operand(0), run.operand(1), run.result(), run.scratch); }};
}

Routine lower_pool(const Site& site) {
  const OpKind kind = site.node.kind;
  Shape x = site.operands[0].shape, y = result_shape(site.node);
  if (kind == OpKind::MaxPoolBackward) std::swap(x, y);
  const PoolShape shape{x[0], x[-1], window_of(site.node, x, y)};
  return {name_of(site), 0, [kind, shape, threads = site.threads](const Invocation& run) {
            if (kind == OpKind::WindowSum)
              window_sum(shape, run.operand(0), 1, run.result(), threads);
            else if (kind == OpKind::MaxPool)
              max_pool(shape, run.operand(0), run.result(), run.result<int32_t>(1), threads);
            else
              max_pool_backward(shape, run.operand(1), run.operand<int32_t>(0), run.result(), threads);
          }};
}

// Rows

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
            if (kind == OpKind::BatchNorm)
              return batch_norm(shape, operand(0), operand(1), operand(2), run.result(0), run.result(1), run.result(2),
                                run.scratch, threads);
            const NormGradients gradients{run.result(0), run.result(1), run.result(2)};
            if (kind == OpKind::BatchNormBackward)
              return batch_norm_backward(shape, operand(1), operand(0), operand(2), operand(3), operand(4), gradients,
                                         run.scratch, threads);
            row_norm_backward(row_kind, shape, operand(1), operand(0), operand(2), gradients, run.scratch, threads);
          }};
}

// Attention

SequenceStrides sequence_strides(const View& view) { return {view.strides[0], view.strides[1], view.strides[2]}; }
ScoreStrides score_strides(const View& view) {
  return {view.strides[0], view.strides[1], view.strides[2], view.strides[3]};
}

bool attention_reads_strided(const Node& node, size_t operand, const View& view) {
  const auto& options = attributes<AttentionAttributes>(node);
  const bool is_sequence = operand < 3 || operand == options.forward_operand_count() + 3;
  return is_sequence ? view.strides[3] == 1 : operand < options.key_operand();
}

AttentionShape attention_of(const Site& site) {
  const auto& options = attributes<AttentionAttributes>(site.node);
  const View &q = site.operands[0], &k = site.operands[1], &v = site.operands[2];
  // A window wider than this hides nothing, and bounding it keeps sums of positions from overflowing.
  const auto bounded = [widest = q.shape[1] + k.shape[1] + std::abs(options.offset)](std::optional<int64_t> reach) {
    return reach < widest ? reach : std::nullopt;
  };
  return {.batch = q.shape[0],
          .heads = q.shape[2],
          .key_heads = k.shape[2],
          .queries = q.shape[1],
          .keys = k.shape[1],
          .depth = q.shape[3],
          .value_depth = v.shape[3],
          .q = sequence_strides(q),
          .k = sequence_strides(k),
          .v = sequence_strides(v),
          .dy = sequence_strides(site.operands.back()),
          .mask = options.has_mask ? score_strides(site.operands[options.mask_operand()]) : ScoreStrides{},
          .bias = options.has_bias ? score_strides(site.operands[options.bias_operand()]) : ScoreStrides{},
          .scale = static_cast<float>(options.scale),
          .offset = options.offset,
          .left = bounded(options.left),
          .right = bounded(options.right),
          .dropout_threshold = dropout_threshold(options.dropout),
          .dropout_scale = options.dropout < 1 ? static_cast<float>(1 / (1 - options.dropout)) : 0};
}

AttentionOperands attention_operands(const AttentionAttributes& options, const Invocation& run) {
  return {run.operand(0),
          run.operand(1),
          run.operand(2),
          options.has_mask ? run.operand<bool>(options.mask_operand()) : nullptr,
          options.has_bias ? run.operand(options.bias_operand()) : nullptr,
          options.dropout > 0 ? run.operand<uint32_t>(options.key_operand()) : nullptr};
}

Routine lower_attention(const Site& site) {
  const Attention plan(attention_of(site), site.threads);
  return {name_of(site), plan.scratch_bytes(),
          [plan, options = attributes<AttentionAttributes>(site.node)](const Invocation& run) {
            plan.run(attention_operands(options, run), run.result(0), run.result(1), run.result(2), run.scratch);
          }};
}

Routine lower_attention_backward(const Site& site) {
  const auto& options = attributes<AttentionAttributes>(site.node);
  const AttentionShape shape = attention_of(site);
  // Whether anything reads dbias is known only at run time, and without it more heads can run at once.
  const AttentionBackward plain(shape, std::nullopt, site.threads);
  const AttentionBackward with_dbias =
      options.has_bias ? AttentionBackward(shape, score_strides(dense_view(site.node.results[3].shape)), site.threads)
                       : plain;
  return {name_of(site), std::max(plain.scratch_bytes(), with_dbias.scratch_bytes()), [=](const Invocation& run) {
            const size_t y = options.forward_operand_count();
            float* dbias = options.has_bias ? run.result(3) : nullptr;
            (dbias ? with_dbias : plain)
                .run(attention_operands(options, run), run.operand(y), run.operand(y + 1), run.operand(y + 2),
                     run.operand(y + 3), {run.result(0), run.result(1), run.result(2), dbias}, run.scratch);
          }};
}

}  // namespace

bool stays_channels_first(const Graph& graph) {
  return std::ranges::all_of(graph.nodes(), [&](const Node& node) {
    if (node.kind == OpKind::BatchNorm || node.kind == OpKind::BatchNormBackward) return false;
    const auto* along = find_attributes<WindowAttributes>(node);
    if (!along) return true;
    const ValueId x = node.operands[0];
    // A transposed image is most likely channels-last already.
    return node.kind == OpKind::Conv && along->spatial_rank() <= 2 && graph.nodes()[x.node].kind != OpKind::Transpose &&
           PlanarConvolution::suits(convolution_of(node, graph.type(x).shape, result_shape(node)));
  });
}

std::vector<Lowering> kernel_lowerings() {
  using enum OpKind;
  const auto rows = [](OpKind kind, Routine (*lower)(const Site&), uint32_t overwritable, uint32_t optional = 0) {
    return Lowering{kind, lower, takes_floats, nullptr, false, overwritable, optional};
  };
  const auto lower_matmul = [](const Site& site) { return lower_product(site, false); };
  return {
      {MatMul, lower_matmul, takes_floats, any_strides, true, 0, 0, pack_frozen_matrix},
      {Conv, lower_convolution, takes_window, nullptr, true, 0, 0, pack_frozen_filters},
      {ConvBackwardInput, lower_convolution, takes_phases, nullptr, true, 0, 0, pack_frozen_filters},
      {ConvBackwardWeight, lower_weight_gradient, takes_window},
      {WindowSum, lower_pool, takes_window},
      {.kind = MaxPool, .lower = lower_pool, .accepts = takes_window, .optional_results = 0b10},
      {MaxPoolBackward, lower_pool, takes_window},
      rows(Softmax, lower_softmax, 0b1),
      rows(SoftmaxBackward, lower_softmax, 0b11),
      rows(SoftmaxCrossEntropy, lower_cross_entropy, 0),
      rows(SoftmaxCrossEntropyBackward, lower_cross_entropy, 0b1),
      rows(LayerNorm, lower_norm, 0b1),
      rows(RmsNorm, lower_norm, 0b1),
      rows(BatchNorm, lower_norm, 0b1),
      rows(LayerNormBackward, lower_norm, 0b11, 0b111),
      rows(RmsNormBackward, lower_norm, 0b11, 0b111),
      rows(BatchNormBackward, lower_norm, 0b11, 0b111),
      {OpKind::Attention, lower_attention, takes_floats, attention_reads_strided, false, 0, 0b110},
      {OpKind::AttentionBackward, lower_attention_backward, takes_floats, attention_reads_strided, false, 0, 0b1000},
  };
}

}  // namespace cotan::cpu
