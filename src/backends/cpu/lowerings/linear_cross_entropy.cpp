// The output layer with its cross-entropy as calls of its kernel. Frozen weights are packed as their products' are, and
// so are in memory once.
#include "backends/cpu/lowerings/linear_cross_entropy.h"

#include "backends/cpu/kernels/linear_cross_entropy.h"
#include "backends/cpu/lowerings/families.h"

namespace cotan::cpu {
namespace {

using Settings = LinearCrossEntropyAttributes;

/// Of a node that takes x and the labels first. The caller says where the weights are.
OutputLayerShape shape_of(const Node& node, const Shape& x, int64_t classes) {
  const auto& settings = attributes<Settings>(node);
  return {.rows = x[0],
          .depth = x[1],
          .classes = classes,
          .ignore_index = settings.ignore_index,
          .smoothing = static_cast<float>(settings.smoothing),
          .scale = static_cast<float>(settings.scale),
          .cap = static_cast<float>(settings.cap),
          .has_gradients = op_of(node).is_backward};
}

OutputLayerResults results_of(const Settings& settings, bool has_gradients, const Invocation& run) {
  if (!has_gradients) return {.losses = run.result(0), .best = run.result<int64_t>(1)};
  return {.losses = run.result(Settings::kLossesResult),
          .dx = run.result(0),
          .dbias = settings.has_bias ? run.result(Settings::kBiasResult) : nullptr,
          .dweights = settings.quantized ? nullptr : run.result(settings.weights_result())};
}

/// Runs a node whose weights are one operand. `x` is the place of that operand, and the labels have the other of the
/// first two.
Routine routine_for(OpKind kind, const Settings& settings, const OutputLayerShape& shape, size_t x, int threads) {
  const auto plan = std::make_shared<const LinearCrossEntropy>(shape, threads);
  return {to_string(kind), plan->scratch_bytes(), [=, has_gradients = shape.has_gradients](const Invocation& run) {
            const size_t weights = settings.weights_operand();
            plan->run({.x = run.operand(x),
                       .labels = run.operand<int64_t>(1 - x),
                       .weights = run.operands[weights],
                       .bias = settings.has_bias ? run.operand(Settings::kBiasOperand) : nullptr,
                       .dy = has_gradients ? run.operand(weights + 1) : nullptr},
                      results_of(settings, has_gradients, run), run.scratch);
          }};
}

/// Quantized weights that change are packed in scratch memory at each run.
Routine with_packing(const Routine& packed, const Site& site, const OutputLayerShape& shape, size_t stored_count) {
  const size_t first = attributes<Settings>(site.node).weights_operand(), count = site.operands.size();
  return {packed.name, shape.panels->byte_count() + packed.scratch_bytes,
          [=, threads = site.threads](const Invocation& run) {
            StoredOperands<const uint8_t> stored{};
            for (size_t index = 0; index < stored_count; ++index) stored[index] = run.operand<uint8_t>(first + index);
            auto* const panels = static_cast<uint8_t*>(run.scratch);
            shape.panels->pack(stored, 0, shape.classes, panels, threads);
            std::array<const void*, 5> operands{run.operands[0], run.operands[1], run.operands[2]};
            operands[first] = panels;
            operands[first + 1] = run.operands[count - 1];
            packed.run({operands.data(), run.results, panels + shape.panels->byte_count(), run.epilogue});
          }};
}

Routine lower_node(const Site& site) {
  const auto& settings = attributes<Settings>(site.node);
  const size_t first = settings.weights_operand();
  const View& w = site.operands[first];
  OutputLayerShape shape = shape_of(site.node, site.operands[0].shape, w.shape[0]);
  if (!settings.quantized) {
    shape.strides = {w.strides[0], w.strides[1]};
    return routine_for(site.node.kind, settings, shape, 0, site.threads);
  }
  const size_t stored_count = site.operands.size() - first - shape.has_gradients;
  shape.panels = panels_of(*settings.quantized, shape.classes, std::span(site.dtypes).subspan(first, stored_count));
  return with_packing(routine_for(site.node.kind, settings, shape, 0, site.threads), site, shape, stored_count);
}

bool is_float_weights(const Node& node, size_t operand, const View& /*view*/) {
  const auto& settings = attributes<Settings>(node);
  return !settings.quantized && operand == settings.weights_operand();
}

uint32_t optional_results(OpKind kind) { return kind == OpKind::LinearCrossEntropy ? 0b10 : 0b1101; }

/// The labels go first, which tells the schedule that the step checks them.
Values emit_with_weights(const Application& op, const Value& weights, const OutputLayerShape& shape,
                         MatrixLayout layout) {
  const auto& settings = op.attributes<Settings>();
  Values operands{op[1], op[0]};
  if (settings.has_bias) operands.push_back(op[Settings::kBiasOperand]);
  operands.push_back(weights);
  if (shape.has_gradients) operands.push_back(op.operands.back());
  const auto lower = [=, kind = op.node.kind](const Site& site) {
    const View& w = site.operands[settings.weights_operand()];
    OutputLayerShape placed = shape;
    if (layout == MatrixLayout::Strided) placed.strides = {w.strides[0], w.strides[1]};
    return routine_for(kind, settings, placed, 1, site.threads);
  };
  const auto is_weights = [](const Node&, size_t operand, const View& view) {
    return operand > 1 && view.shape.rank() == 2;
  };
  Types types;
  for (const Value& operand : op.operands) types.push_back(operand.type());
  return emit_step(fmt::format("{} {} layout={}", op.node.kind, op.node.attributes->text, static_cast<int>(layout)),
                   {.lower = lower,
                    .reads_strided = is_weights,
                    .optional_results = optional_results(op.node.kind),
                    .flops = op_of(op.node).flops(op.node, types)},
                   operands, op.node.results);
}

Values pack_quantized_weights(const Application& op, const std::vector<bool>& frozen, int /*threads*/) {
  const auto& settings = op.attributes<Settings>();
  if (!settings.quantized) return {};
  const QuantizedMatrix w = stored_matrix(op);
  const auto first = frozen.begin() + static_cast<ptrdiff_t>(settings.weights_operand());
  if (!std::all_of(first, first + std::ssize(w.stored), std::identity())) return {};
  OutputLayerShape shape = shape_of(op.node, op[0].shape(), w.rows());
  shape.panels = panels_of(w);
  return emit_with_weights(op, emit_panels(w, shape.panels), shape, MatrixLayout::Packed);
}

}  // namespace

Values emit_output_layer(const Application& op, const Value& weights, MatrixLayout layout) {
  OutputLayerShape shape = shape_of(op.node, op[0].shape(), op[op.attributes<Settings>().weights_operand()].shape()[0]);
  shape.weight_type = weights.dtype();
  return emit_with_weights(op, weights, shape, layout);
}

std::vector<Lowering> linear_cross_entropy_lowerings() {
  const auto row = [](OpKind kind) {
    return Lowering{.kind = kind,
                    .lower = lower_node,
                    .accepts = takes_floats,
                    .reads_strided = is_float_weights,
                    .optional_results = optional_results(kind),
                    .specialize = pack_quantized_weights};
  };
  return {row(OpKind::LinearCrossEntropy), row(OpKind::LinearCrossEntropyBackward)};
}

}  // namespace cotan::cpu
