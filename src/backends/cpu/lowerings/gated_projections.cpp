// Trains the 1x1 convolution after a squeeze-and-excitation without ever multiplying an image by its gate.
//
// For one image, with x as [pixels, inputs], the filters w as [outputs, inputs], a gate g for each input, and m = dyᵀ
// x:
//
//     y  = (x g) wᵀ               = x (w g)ᵀ
//     dx = (dy w) g               = dy (w g)
//     dw = dyᵀ (x g)              = m g, summed over the images
//     dg = the sum of (dy w) x    = the sum of m w over the outputs
//
// The products on the right are as large as those on the left, and all else is on matrices of the filters' size.
#include <map>

#include "backends/cpu/lowerings/layer_graph.h"
#include "backends/cpu/lowerings/layer_rewrites.h"
#include "ops/rewrite.h"
#include "transforms/raise_matchers.h"

namespace cotan::cpu {
namespace {

// An image must be so many times the size of the filters, since there are twice as many passes over those.
constexpr int64_t kFewestPixelsPerOutput = 3;

enum class Role : uint8_t { Result, InputGradient, WeightGradient, GateGradient };

/// Values of the graph that is being rewritten.
struct Projection {
  Value x, gate, spread_gate, filters, dy;
  std::map<Role, uint32_t> nodes;
};

bool is_one_by_one(const Node& node, const Shape& x, const Shape& y) {
  return x.rank() <= 5 && attributes<WindowAttributes>(node).channels_last && is_pointwise(convolution_of(node, x, y));
}

/// The other factor, if `product` is one of `factor` and something else.
Value other_factor(const Value& product, const Value& factor) {
  if (!is(product, OpKind::Mul)) return {};
  const Value left = operand(product, 0), right = operand(product, 1);
  return is_same(left, factor) ? right : is_same(right, factor) ? left : Value();
}

/// [images, 1, ..., 1, channels]
Shape gate_shape(Shape image) {
  for (int axis = 1; axis + 1 < image.rank(); ++axis) image = image.with(axis, 1);
  return image;
}

/// The number for each image and channel that `spread` repeats over the pixels, perhaps while channels were first.
Value gate_of(const Value& spread) {
  const Value broadcast = skip(OpKind::Transpose, spread);
  if (!is(broadcast, OpKind::Broadcast)) return {};
  Value gate = operand(broadcast);
  const auto* transpose = find_attributes<TransposeAttributes>(spread.node());
  const Ints order = transpose ? transpose->order : all_axes(spread.rank());
  if (order[0] != 0 || gate.rank() != spread.rank()) return {};
  const Shape wanted = gate_shape(spread.shape());
  for (int axis = 0; axis < spread.rank(); ++axis)
    if (gate.shape()[order[axis]] != wanted[axis]) return {};
  return gate;
}

/// The x, the gate and the dy of a weight gradient whose image is gated, and large enough.
std::optional<Projection> start_projection(const Value& gradient) {
  if (!is(gradient, OpKind::ConvBackwardWeight) || gradient.dtype() != DType::F32) return std::nullopt;
  const Value gated = operand(gradient, 0), dy = operand(gradient, 1);
  const Shape& shape = gated.shape();
  if (!is(gated, OpKind::Mul) || shape.element_count() == 0 || dy.shape().element_count() == 0 ||
      !is_one_by_one(gradient.node(), shape, dy.shape()) ||
      shape.element_count() / (shape[0] * shape[-1]) < kFewestPixelsPerOutput * dy.shape()[-1])
    return std::nullopt;
  for (const size_t side : {0, 1}) {
    const Value spread = operand(gated, side), gate = gate_of(spread), x = operand(gated, 1 - side);
    if (gate && spread.shape() == shape && x.shape() == shape)
      return Projection{
          .x = x, .gate = gate, .spread_gate = spread, .dy = dy, .nodes = {{Role::WeightGradient, gradient.id().node}}};
  }
  return std::nullopt;
}

/// Finds the other three nodes, and tells whether they all exist and are all that read the two large intermediates.
bool complete(Projection& layer, const Graph& graph, const std::vector<bool>& live, const ValueMap<int>& uses) {
  const Value gated = operand(graph.value({layer.nodes.at(Role::WeightGradient), 0}));
  const Shape& shape = gated.shape();
  Value ungated;  // dy w
  for (uint32_t index = gated.id().node; index < live.size(); ++index) {
    if (!live[index]) continue;
    const Value value = graph.value({index, 0});
    if (is(value, OpKind::Conv) && is_same(operand(value), gated) && value.shape() == layer.dy.shape() &&
        is_one_by_one(value.node(), shape, value.shape())) {
      layer.filters = operand(value, 1), layer.nodes[Role::Result] = index;
    } else if (is(value, OpKind::ConvBackwardInput) && layer.filters && is_same(operand(value), layer.dy) &&
               is_same(operand(value, 1), layer.filters) && value.shape() == shape &&
               is_one_by_one(value.node(), shape, layer.dy.shape()) && !ungated) {
      ungated = value;
    } else if (ungated) {
      const auto is_product_with = [&](const Value& product, const Value& factor) {
        const Value other = other_factor(product, ungated);
        return other && is_same(other, factor);
      };
      if (is_product_with(value, layer.spread_gate)) layer.nodes[Role::InputGradient] = index;
      if (is(value, OpKind::ReduceSum) && value.shape() == gate_shape(shape) &&
          is_product_with(operand(value), layer.x) && uses[operand(value).id()] == 1)
        layer.nodes[Role::GateGradient] = index;
    }
  }
  return layer.nodes.size() == 4 && uses[gated.id()] == 2 && uses[ungated.id()] == 2;
}

/// Builds the right-hand sides above, each shared part once.
class Builder {
 public:
  Builder(const Projection& layer, Rewriter& rewriter) : layer_(layer), rewriter_(rewriter) {}

  Value build(Role role) {
    switch (role) {
      case Role::Result: return product(matrices(layer_.x), swapped(gated_filters()));
      case Role::InputGradient: return product(matrices(layer_.dy), gated_filters());
      case Role::WeightGradient: return sum(moments() * gates(), {0});
      default: return sum(moments() * filters(), {1});
    }
  }

 private:
  static Value product(const Value& a, const Value& b) { return emit(OpKind::MatMul, {a, b}); }
  static Value swapped(const Value& batch) { return transpose(batch, {0, 2, 1}); }

  /// [images, pixels, channels]
  Value matrices(const Value& old) const {
    const Shape& shape = old.shape();
    return reshape_to(rewriter_[old.id()], {shape[0], shape.element_count() / (shape[0] * shape[-1]), shape[-1]});
  }
  Value gates() const {
    return reshape_to(rewriter_[layer_.gate.id()], {layer_.x.shape()[0], 1, layer_.x.shape()[-1]});
  }
  Value filters() const {
    return reshape_to(rewriter_[layer_.filters.id()], {1, layer_.dy.shape()[-1], layer_.x.shape()[-1]});
  }
  Value gated_filters() {
    if (!gated_filters_) gated_filters_ = filters() * gates();
    return gated_filters_;
  }
  Value moments() {
    if (!moments_) moments_ = product(swapped(matrices(layer_.dy)), matrices(layer_.x));
    return moments_;
  }

  const Projection& layer_;
  Rewriter& rewriter_;
  Value gated_filters_, moments_;
};

}  // namespace

Graph move_gates_into_filters(Graph graph) {
  std::vector<Projection> layers;
  for (uint32_t index = 0; index < graph.nodes().size(); ++index) {
    if (graph.nodes()[index].kind != OpKind::ConvBackwardWeight) continue;
    if (const std::optional<Projection> layer = start_projection(graph.value({index, 0}))) layers.push_back(*layer);
  }
  if (layers.empty()) return graph;
  const std::vector<bool> live = live_nodes(graph);
  const ValueMap<int> uses = count_uses(graph);
  Graph target(graph.name());
  Rewriter rewriter(graph, target);
  std::vector<Builder> builders;
  std::map<size_t, std::pair<size_t, Role>> roles;  // by node, with its builder
  for (Projection& layer : layers) {
    if (!live[layer.nodes.at(Role::WeightGradient)] || !complete(layer, graph, live, uses)) continue;
    for (const auto& [role, node] : layer.nodes) roles[node] = {builders.size(), role};
    builders.emplace_back(layer, rewriter);
  }
  if (roles.empty()) return graph;
  rewriter.copy_declarations();
  rewriter.run([&](const Application& op, size_t index) -> Values {
    const auto found = roles.find(index);
    if (found == roles.end()) return {};
    const auto [builder, role] = found->second;
    return {reshape_to(builders[builder].build(role), op.type().shape)};
  });
  rewriter.finish();
  return remove_dead_nodes(std::move(target));
}

}  // namespace cotan::cpu
