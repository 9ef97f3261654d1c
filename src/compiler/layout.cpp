// Layout: matmuls give their results in the order that is wanted, windows and channel norms go channels-last, and the
// ops between those follow.
//
// A value that is held in another order appears in the new graph as a transpose of what is held. An op that meets such
// a transpose works on what is held instead, and gives a transpose itself. Those that end up unread are dead nodes.
#include <map>

#include "compiler/rewrites.h"
#include "ops/building.h"
#include "ops/rewrite.h"

namespace cotan {
namespace {

/// Axis i of what is held is axis `order[i]` of the value.
using Order = Ints;

Order channels_last_order(int rank) {
  Order order = all_axes(rank);
  std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  return order;
}

template <class List>
Ints permuted(const List& list, const Order& order) {
  Ints result;
  for (const int64_t axis : order) result.push_back(list[axis]);
  return result;
}

int64_t held_axis(int64_t axis, const Order& order) { return std::ranges::find(order, axis) - order.begin(); }

/// How many of a node's first operands and results are images. Both are 0 if it is not to be made channels-last.
struct Images {
  size_t operands = 0, results = 0;
};

Images images_of(const Node& node) {
  if (const auto* window = find_attributes<WindowAttributes>(node); window && !window->channels_last) {
    if (node.kind == OpKind::ConvBackwardWeight) return {2, 0};
    return {node.kind == OpKind::MaxPoolBackward ? 2U : 1U, node.results.size()};
  }
  const bool is_norm = node.kind == OpKind::BatchNorm || node.kind == OpKind::GroupNorm;
  const bool is_backward = node.kind == OpKind::BatchNormBackward || node.kind == OpKind::GroupNormBackward;
  if ((is_norm || is_backward) && !attributes<NormAttributes>(node).channels_last) return {is_norm ? 1U : 2U, 1};
  return {};
}

/// Group norm is as fast in either order, so it only goes along with others.
bool needs_channels_last(const Node& node) {
  return images_of(node).operands > 0 && node.kind != OpKind::GroupNorm && node.kind != OpKind::GroupNormBackward;
}

template <class T>
AttributesPtr with_channels_last(T fields) {
  fields.channels_last = true;
  return make_attributes(std::move(fields));
}

/// Whether the op does the same whatever the order of its axes, once its attributes follow that order.
bool follows_any_order(const Node& node) {
  using enum OpKind;
  const OpClass op_class = op_of(node).op_class;
  if (op_class == OpClass::Elementwise || op_class == OpClass::Reduction) return true;
  constexpr OpKind kOthers[] = {Broadcast, Slice,  Reverse, Pad,     Concat,   Gather,     Scatter,
                                ArgMax,    ArgMin, CumSum,  Barrier, Quantize, Dequantize, DynamicQuantize};
  return std::ranges::find(kOthers, node.kind) != std::end(kOthers);
}

AttributesPtr attributes_in_order(const Node& node, const Order& order) {
  if (const auto* along = find_attributes<AxisAttributes>(node))
    return make_attributes(AxisAttributes{held_axis(along->axis, order)});
  if (const auto* over = find_attributes<AxesAttributes>(node)) {
    Ints axes;
    for (const int64_t axis : over->axes) axes.push_back(held_axis(axis, order));
    std::ranges::sort(axes);
    return make_attributes(AxesAttributes{axes});
  }
  if (const auto* slice = find_attributes<SliceAttributes>(node))
    return make_attributes(SliceAttributes{permuted(slice->start, order), permuted(slice->step, order)});
  if (const auto* pad = find_attributes<PadAttributes>(node))
    return make_attributes(PadAttributes{permuted(pad->before, order), permuted(pad->after, order),
                                         permuted(pad->interior, order), pad->value});
  if (const auto* index = find_attributes<IndexAttributes>(node))
    return make_attributes(IndexAttributes{held_axis(index->axis, order), index->wraps, index->mode});
  return node.attributes;
}

class LayoutRule {
 public:
  explicit LayoutRule(NormsAlongLines norms) : norms_(norms) {}

  Values apply(const Application& op) {
    if (const Images images = images_of(op.node); images.operands > 0) {
      const auto* window = find_attributes<WindowAttributes>(op.node);
      return in_order(op, channels_last_order(op[0].rank()), images,
                      window ? with_channels_last(*window) : with_channels_last(op.attributes<NormAttributes>()));
    }
    if (op.node.kind == OpKind::Transpose) return note_channels_last(op);
    if (op.node.kind == OpKind::Reshape) return reshape_space(op);
    if (op.node.kind == OpKind::LayerNorm && norms_ == NormsAlongLines::AsGroupNorms) return normalize_lines(op);
    if (!follows_any_order(op.node)) return {};
    // Only a barrier's first operand is data.
    const size_t count = op.node.kind == OpKind::Barrier ? 1 : op.operands.size();
    for (size_t operand = 0; operand < count; ++operand) {
      const auto held = held_.find(op[operand].id());
      if (held == held_.end()) continue;
      const Order& order = held->second.order;
      return in_order(op, order, {count, 1}, attributes_in_order(op.node, order));
    }
    return {};
  }

 private:
  struct Held {
    Value value;
    Order order;
  };

  /// A model may itself work channels-last between its convolutions, and then transpose the result.
  Values note_channels_last(const Application& op) {
    if (op[0].rank() < 3 || op[0].node().kind == OpKind::Transpose) return {};
    const Order order = channels_last_order(op[0].rank());
    if (op.attributes<TransposeAttributes>().order != inverse_order(order)) return {};
    return {hold(op[0], order)};
  }

  /// Channels can stay last through a reshape of the other axes of an image, as in repeating its pixels.
  Values reshape_space(const Application& op) {
    const auto held = held_.find(op[0].id());
    const Shape &from = op[0].shape(), &to = op.type().shape;
    if (held == held_.end() || from.rank() < 3 || to.rank() < 3 || to[0] != from[0] || to[1] != from[1]) return {};
    const Order order = channels_last_order(to.rank());
    return {hold(reshape_to(held->second.value, permuted(to, order)), order)};
  }

  /// Each channel is a group. That spares a copy into rows, and another back.
  Values normalize_lines(const Application& op) {
    constexpr int64_t kFewestChannels = 8;  // fewer would leave most of a vector idle
    const auto held = held_.find(op[0].id());
    const Shape& shape = op[0].shape();
    if (held == held_.end() || op.operands.size() > 1 || op[0].dtype() != DType::F32 || shape.rank() != 3 ||
        shape[1] < kFewestChannels || shape.element_count() == 0)
      return {};
    const NormAttributes norm{.eps = op.attributes<NormAttributes>().eps, .groups = shape[1], .channels_last = true};
    const Values operands{held->second.value, op.graph.full({shape[1]}, 1), op.graph.full({shape[1]}, 0)};
    return {hold(emit(OpKind::GroupNorm, operands, make_attributes(norm)), held->second.order)};
  }

  Value hold(const Value& held, const Order& order) {
    const Value value = append_transpose(held, inverse_order(order));
    held_.emplace(value.id(), Held{held, order});
    return value;
  }

  Values in_order(const Application& op, const Order& order, Images images, AttributesPtr attributes) {
    Node node{op.node.kind, {}, op.node.results, op.node.name, std::move(attributes)};
    for (size_t operand = 0; operand < op.operands.size(); ++operand)
      node.operands.push_back((operand < images.operands ? held_as(op[operand], order) : op[operand]).id());
    for (size_t result = 0; result < images.results; ++result)
      node.results[result].shape = permuted(node.results[result].shape, order);

    Values results = append(op.graph, std::move(node));
    for (size_t result = 0; result < images.results; ++result) results[result] = hold(results[result], order);
    return results;
  }

  Value held_as(const Value& value, const Order& order) {
    if (const auto held = held_.find(value.id()); held != held_.end() && held->second.order == order)
      return held->second.value;
    // One transpose serves all readers, so that they share the copy if it takes one.
    Value& converted = converted_[{value.id(), order}];
    if (!converted) converted = append_transpose(value, order);
    return converted;
  }

  static Value append_transpose(const Value& x, const Order& order) {
    return append(x.graph(), {.kind = OpKind::Transpose,
                              .operands = {x.id()},
                              .results = {{permuted(x.shape(), order), x.dtype()}},
                              .attributes = make_attributes(TransposeAttributes{order})})[0];
  }

  NormsAlongLines norms_;
  std::map<ValueId, Held> held_;
  std::map<std::pair<ValueId, Order>, Value> converted_;
};

}  // namespace

Graph to_channels_last(Graph graph, NormsAlongLines norms) {
  if (std::ranges::none_of(graph.nodes(), needs_channels_last)) return graph;
  LayoutRule rule(norms);
  return rewrite(graph, [&](const Application& op, size_t) { return rule.apply(op); });
}

Graph orient_products(Graph graph) {
  const ValueMap<int> uses = count_uses(graph);
  const auto swaps_last_axes = [](const Node& node) {
    if (node.kind != OpKind::Transpose) return false;
    Order swapped = all_axes(node.results[0].shape.rank());
    std::swap(swapped.back(), swapped[swapped.size() - 2]);
    return attributes<TransposeAttributes>(node).order == swapped;
  };
  const auto is_transposed_product = [&](const Node& node) {
    return swaps_last_axes(node) && graph.nodes()[node.operands[0].node].kind == OpKind::MatMul &&
           uses[node.operands[0]] == 1;
  };
  const auto transposed = [&](const Value& x) {
    return swaps_last_axes(x.node()) ? x.graph().value(x.node().operands[0]) : transpose(x);
  };
  if (std::ranges::none_of(graph.nodes(), is_transposed_product)) return graph;
  return rewrite(graph, [&](const Application& op, size_t) -> Values {
    if (!is_transposed_product(op.node)) return {};
    const Node& product = op[0].node();
    const NameScope scope(op.graph, product.name);
    const Values factors = values_of(product.operands, op.graph);
    return emit_all(OpKind::MatMul, {transposed(factors[1]), transposed(factors[0])});
  });
}

}  // namespace cotan
