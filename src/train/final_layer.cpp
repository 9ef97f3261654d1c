// Walks back from an output to the nearest layers.
#include "train/final_layer.h"

#include "ops/building.h"
#include "train/output_layer.h"
#include "transforms/raise_matchers.h"

namespace cotan {
namespace {

bool is_layer(const Node& node) {
  return is_matrix_product(node) || node.kind == OpKind::Conv || node.kind == OpKind::ConvBackwardInput ||
         node.kind == OpKind::Attention;
}

/// For each node, whether it carries the data itself, as opposed to a weight, a mask or dropout's choices.
std::vector<bool> carrying_nodes(const Graph& graph) {
  const std::vector<bool> depends = input_dependent_nodes(graph);
  std::vector<bool> carries;
  for (const Node& node : graph.nodes()) {
    const bool is_source = node.kind == OpKind::Input
                               ? node.name.text().find("mask") == std::string::npos
                               : is_layer(node) || node.kind == OpKind::Gather || node.kind == OpKind::QuantizedGather;
    const bool inherits = std::ranges::any_of(node.operands, [&](ValueId id) { return carries[id.node]; });
    carries.push_back(depends[carries.size()] && is_float(node.results[0].dtype) && (is_source || inherits));
  }
  return carries;
}

bool is_pointwise(const WindowAttributes& window) {
  const Ints ones(window.spatial_rank(), 1), none(window.spatial_rank());
  return window.groups == 1 && window.window == ones && window.stride == ones && window.before == none &&
         window.after == none;
}

/// Whether a product stands beside an integer one for its derivative. It then works on codes, which are no features.
bool is_twin(const Value& product) {
  Value weights = operand(product, 1);
  while (op_of(weights.node()).op_class == OpClass::View) weights = operand(weights);
  return is(weights, OpKind::Dequantize) && number(operand(weights, 1)) == 1;
}

/// What was quantized to give those codes. Null if that is unknown, or was itself counted in steps.
Value floats_behind_twin(const Value& product) {
  const Value centred = skip(OpKind::StraightThrough, skip(OpKind::Reshape, operand(product)));
  const Value codes = is(centred, OpKind::Dequantize) ? operand(centred) : Value();
  if (is(codes, OpKind::DynamicQuantize)) return skip(OpKind::StopGradient, operand(codes));
  return is(codes, OpKind::Quantize) && number(operand(codes, 1)) != 1 ? operand(codes) : Value();
}

bool is_scaling(const Value& value) {
  const OpKind kind = value.node().kind;
  return (kind == OpKind::Mul || kind == OpKind::Div) &&
         (fill_value(operand(value, 0)) || fill_value(operand(value, 1)));
}

/// Whether a node after a layer leaves its results what they were, scores, as a ReLU or a norm would not.
bool keeps_scores(const Value& value, const std::vector<bool>& carries, bool is_scaled_later) {
  const Node& node = value.node();
  const auto carried = std::ranges::count_if(node.operands, [&](ValueId id) { return carries[id.node]; });
  const auto is_zero = [&](size_t index) { return fill_value(operand(value, index)).value_or(1).as<double>() == 0; };
  switch (node.kind) {
    case OpKind::Activation: {
      const auto& activation = attributes<ActivationAttributes>(node);
      return activation.kind == Activation::Clip && activation.alpha != 0;
    }
    case OpKind::Max: return carried == 1 && !is_zero(0) && !is_zero(1);
    case OpKind::Tanh: return is_scaled_later && is_scaling(operand(value));  // a soft cap
    case OpKind::Select: return carried == 1 && operand(value).node().kind != OpKind::Less;
    case OpKind::Sub:
    case OpKind::Mul:
    case OpKind::Div:
    case OpKind::Min: return carried == 1;
    case OpKind::Add:
    case OpKind::Neg:
    case OpKind::Exp:
    case OpKind::Cast:
    case OpKind::Concat:
    case OpKind::Pad:
    case OpKind::Gather:
    case OpKind::WindowSum:
    case OpKind::MaxPool:
    case OpKind::BatchNorm:
    case OpKind::StraightThrough:
    case OpKind::Barrier: return true;
    default: return op_of(node).op_class == OpClass::View || op_of(node).op_class == OpClass::Reduction;
  }
}

/// The one node that the data last came through, or a null value. Sets `is_bare`.
Value sole_source(const Value& output, const std::vector<bool>& carries, bool& is_bare) {
  const Graph& graph = output.graph();
  std::vector<bool> is_read(output.id().node + 1);
  is_read.back() = true;
  Value source;
  bool is_scaled = false;
  for (uint32_t index = is_read.size(); index-- > 0;) {
    if (!is_read[index] || !carries[index]) continue;
    const Node& node = graph.nodes()[index];
    if (is_layer(node) || std::ranges::none_of(node.operands, [&](ValueId id) { return carries[id.node]; })) {
      if (source) return {};
      source = graph.value({index, 0});
      continue;
    }
    is_bare = is_bare && keeps_scores(graph.value({index, 0}), carries, is_scaled);
    is_scaled = is_scaled || is_scaling(graph.value({index, 0}));
    for (const ValueId id : node.operands) is_read[id.node] = true;
  }
  return source;
}

/// A matmul takes rows. Of the shapes that they were reshaped from, this takes the one like the output's, or else the
/// one with the most axes.
Value unmerged_rows(const Value& input, const Value& product, const Value& output, bool is_pooled) {
  Value best = input;
  const int64_t width = best.shape()[-1];
  const bool has_class_axis = product.shape()[-1] > 1 || (output.rank() > 0 && output.shape()[-1] == 1);
  const bool has_every_row = has_class_axis && output.shape().element_count() == product.shape().element_count();
  for (Value rows = best; rows.rank() > 0 && rows.shape()[-1] == width; rows = operand(rows)) {
    const bool hides_positions = is_pooled && rows.node().kind == OpKind::Reshape &&
                                 operand(rows).rank() > rows.rank() && operand(rows).shape()[-1] == width &&
                                 std::ranges::count(operand(rows).shape(), rows.shape()[0]) == 0;
    if (has_every_row && rows.rank() == output.rank() && !hides_positions) return rows;
    if (rows.rank() > best.rank()) best = rows;
    if (rows.node().kind != OpKind::Reshape) break;
  }
  return best;
}

/// Notes the transposes between the layer and the output.
void follow_order(Value value, const Value& product, const std::vector<bool>& carries, FinalLayer& layer) {
  layer.order = all_axes(layer.features.rank());
  while (value.id().node != product.id().node) {
    const Node& node = value.node();
    if (const auto* transpose = find_attributes<TransposeAttributes>(node);
        transpose && value.rank() == layer.features.rank()) {
      for (int64_t& axis : layer.order) axis = transpose->order[axis];
    }
    value = value.graph().value(*std::ranges::find_if(node.operands, [&](ValueId id) { return carries[id.node]; }));
  }
}

}  // namespace

Value scores_behind(const Value& output) {
  const std::vector<bool> depends = input_dependent_nodes(output.graph());
  for (Value value = output; depends[value.id().node];) {
    const Node& node = value.node();
    if (node.kind == OpKind::ArgMax || node.kind == OpKind::ArgMin) return operand(value);
    const bool only_translates = op_of(node).op_class == OpClass::View || node.kind == OpKind::Cast ||
                                 node.kind == OpKind::Gather || !is_float(value.dtype());
    if (!only_translates || node.operands.empty()) break;
    value = value.graph().value(*std::ranges::find_if(node.operands, [&](ValueId id) { return depends[id.node]; }));
  }
  return output;
}

std::optional<FinalLayer> final_layer(const Value& output, bool is_pooled) {
  const Value logits = logits_of(output).value;
  const std::vector<bool> carries = carrying_nodes(output.graph()), depends = input_dependent_nodes(output.graph());
  FinalLayer layer;
  const Value product = sole_source(output, carries, layer.is_bare);
  if (!product || !is_layer(product.node()) || depends[operand(product, 1).id().node]) return std::nullopt;
  const Value input = is_twin(product) ? floats_behind_twin(product) : operand(product);
  if (!input) return std::nullopt;
  if (is_matrix_product(product.node())) {
    layer.features = unmerged_rows(input, product, output, is_pooled);
    layer.channel_axis = layer.features.rank() - 1;
    layer.classes = product.shape()[-1];
  } else if (product.node().kind == OpKind::Conv && is_pointwise(attributes<WindowAttributes>(product.node()))) {
    layer.features = input;
    layer.channel_axis = attributes<WindowAttributes>(product.node()).channel_axis();
    layer.classes = product.shape()[layer.channel_axis];
  } else {
    return std::nullopt;
  }
  follow_order(output, product, carries, layer);
  const int64_t class_axis = is_matrix_product(product.node()) ? product.rank() - 1 : layer.channel_axis;
  layer.path = ScorePath::trace({product, class_axis}, logits, carries);
  return layer;
}

}  // namespace cotan
