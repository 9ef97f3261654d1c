// Telling the batch, the positions and the channels of a value apart.
//
// A reshape merges and splits axes, so an axis is kept as a list of factors, outermost first, each of which remembers
// where it came from. The tall product of a linear layer turns {batch} {length} {width} into {batch, length} {width},
// and the reshape after it finds the three again, even if their sizes are equal or 1.
#include <set>
#include <utility>

#include "ops/bodies.h"
#include "transforms/axes.h"
#include "transforms/loops/outline.h"

namespace cotan {
namespace {

constexpr int kNone = -1;

struct Factor {
  int64_t size = 1;
  int origin = kNone;  ///< The axis of an input that it stems from, as an index into `Roles::origins_`.
  int layer = kNone;   ///< The node that made it as its channels.
};
using Axis = std::vector<Factor>;
using Layout = std::vector<Axis>;

int newest_layer(const Axis& axis) {
  int newest = kNone;
  for (const Factor& factor : axis) newest = std::max(newest, factor.layer);
  return newest;
}

/// One factor in place of several that can no longer be told apart.
Factor blend(const Axis& axis, int64_t size) {
  const auto largest = std::ranges::max_element(axis, {}, &Factor::size);
  return {size, largest == axis.end() ? kNone : largest->origin, newest_layer(axis)};
}

/// Moves factors from the front of `rest` into an axis of that size.
Axis take_axis(std::deque<Factor>& rest, int64_t size) {
  Axis axis;
  for (int64_t wanted = size; wanted > 1;) {
    Factor& next = rest.front();
    if (wanted % next.size == 0) {
      wanted /= next.size;
      axis.push_back(next);
      rest.pop_front();
    } else if (next.size % wanted == 0) {
      next.size /= wanted;
      axis.push_back({std::exchange(wanted, 1), next.origin, next.layer});
    } else {
      rest[1] = blend({next, rest[1]}, next.size * rest[1].size);
      rest.pop_front();
    }
  }
  return axis;
}

Layout regroup(const Layout& from, const Shape& to) {
  std::deque<Factor> rest;
  for (const Axis& axis : from) rest.insert(rest.end(), axis.begin(), axis.end());
  Layout layout;
  for (int64_t index = 0; index < to.rank(); ++index) {
    Axis& axis = layout.emplace_back(take_axis(rest, to[index]));
    // A factor of 1 gets an axis of 1 if there is one, and otherwise rides on the one before, away from the channels.
    const bool is_awaited = index + 1 < to.rank() && to[index + 1] == 1;
    while (!rest.empty() && rest.front().size == 1 && (axis.empty() || !is_awaited)) {
      axis.push_back(rest.front());
      rest.pop_front();
    }
  }
  return layout;
}

/// Whether the op mixes the samples only by statistics of them all, so that each is still a sample.
bool shares_statistics(const Node& node) {
  return node.kind == OpKind::BatchNorm || node.kind == OpKind::DynamicQuantize;
}

class Roles {
 public:
  Roles(const Value& value, const std::vector<InputSpec>& declared)
      : graph_(value.graph()), is_data_(input_dependent_nodes(graph_)), layouts_(value.id().node + 1) {
    for (uint32_t index = 0; index < layouts_.size(); ++index) {
      const Node& node = graph_.nodes()[index];
      if (!is_data_[index] || node.results[0].shape.element_count() == 0) continue;
      layouts_[index] = node.kind == OpKind::Input ? input(node, declared) : result(node, static_cast<int>(index));
    }
  }

  std::vector<AxisRole> of(const Value& value) const {
    std::vector<AxisRole> roles(value.rank(), AxisRole::Unknown);
    Layout layout = layout_of(value.id());
    for (size_t axis = 0; axis < layout.size(); ++axis) {
      if (value.shape()[axis] > 1) std::erase_if(layout[axis], [](auto& f) { return f.size == 1 && f.layer != kNone; });
    }
    const int64_t batch = batch_in(layout).axis;
    if (batch != kNone) layout[batch].clear();
    Ints channels = channel_axes(layout);
    if (channels.empty()) channels = lone_new_axis(layout, value.shape());
    for (int64_t axis = 0; axis < std::ssize(layout); ++axis) {
      if (axis == batch) {
        roles[axis] = AxisRole::Batch;
      } else if (std::ranges::count(channels, axis) > 0) {
        roles[axis] = AxisRole::Channel;
      } else if (!channels.empty()) {
        roles[axis] = AxisRole::Position;
      }
    }
    return roles;
  }

  std::optional<InputAxis> origin_of_batch(const Value& value) const {
    const int origin = batch_in(layout_of(value.id())).origin;
    return origin == kNone ? std::nullopt : std::optional(origins_[origin].place);
  }

 private:
  struct Origin {
    InputAxis place;
    bool is_called_batch;
    bool may_vary;  ///< False for a fixed size above 1 beside a dynamic first axis.
    bool is_mixed = false;
  };

  /// Empty for what is not followed: weights, empty tensors, and an op's statistics.
  const Layout& layout_of(ValueId id) const {
    static const Layout kUnknown;
    const bool is_like_first = graph_.type(id).shape == graph_.type({id.node, 0}).shape;
    return is_like_first ? layouts_[id.node] : kUnknown;
  }

  Layout input(const Node& node, const std::vector<InputSpec>& declared) {
    const Shape& shape = node.results[0].shape;
    const auto spec = std::ranges::find(declared, node.name.text(), &InputSpec::name);
    const bool is_declared = spec != declared.end() && std::ssize(spec->shape) == shape.rank();
    Layout layout;
    for (int64_t axis = 0; axis < shape.rank(); ++axis) {
      layout.push_back({{shape[axis], static_cast<int>(origins_.size())}});
      const bool may_vary =
          !is_declared || spec->shape[axis].is_dynamic || !spec->shape[0].is_dynamic || shape[axis] == 1;
      origins_.push_back({{node.name.text(), axis}, is_declared && is_batch_name(spec->shape[axis]), may_vary});
    }
    return layout;
  }

  Layout result(const Node& node, int index) {
    const Shape& shape = node.results[0].shape;
    if (node.kind == OpKind::Reshape && !layout_of(node.operands[0]).empty()) {
      return regroup(layout_of(node.operands[0]), shape);
    }
    Layout layout;
    for (const int64_t size : shape) layout.push_back(size > 1 ? Axis{{size}} : Axis());
    for (size_t operand = 0; operand < node.operands.size(); ++operand) inherit(node, operand, layout);
    for (const int64_t axis : new_channels(node)) layout[axis] = {{.size = shape[axis], .layer = index}};
    return layout;
  }

  /// Gives the result's axes the operand's factors, where those tell more than the ones that they have.
  void inherit(const Node& node, size_t operand, Layout& layout) {
    const Layout& from = layout_of(node.operands[operand]);
    if (from.empty()) return;
    const std::vector<AxisFlow> flows = flow_of(graph_, node, operand);
    const auto worth = [&](const Axis& axis) {
      const auto has_origin = [](const Factor& factor) { return factor.origin != kNone; };
      const auto is_pure = [&](const Factor& f) { return has_origin(f) && !origins_[f.origin].is_mixed; };
      return std::tuple(newest_layer(axis), std::ranges::count_if(axis, is_pure),
                        std::ranges::any_of(axis, has_origin));
    };
    for (size_t axis = 0; axis < from.size(); ++axis) {
      const auto [link, to] = flows[axis];
      const int64_t size = graph_.type(node.operands[operand]).shape[axis];
      if (link == AxisFlow::Mixed && size == 1 && node.kind != OpKind::Concat && layout[to].size() == 1) continue;
      if (link != AxisFlow::Aligned && !shares_statistics(node)) mark_mixed(from[axis]);
      if (link == AxisFlow::Lost) continue;
      const int64_t new_size = node.results[0].shape[to];
      const Axis offered = size == new_size ? from[axis] : Axis{blend(from[axis], new_size)};
      if (worth(offered) > worth(layout[to])) layout[to] = offered;
    }
  }

  void mark_mixed(const Axis& axis) {
    const bool has_larger = std::ranges::any_of(axis, [](const Factor& factor) { return factor.size > 1; });
    for (const Factor& factor : axis) {
      if (factor.origin != kNone && (factor.size > 1 || !has_larger)) origins_[factor.origin].is_mixed = true;
    }
  }

  bool is_learned(ValueId id) const {
    std::set<uint32_t> pending = {id.node};
    while (!pending.empty()) {
      const Node& node = graph_.nodes()[pending.extract(std::prev(pending.end())).value()];
      if (node.kind == OpKind::Parameter) return true;
      for (const ValueId operand : node.operands) pending.insert(operand.node);
    }
    return false;
  }

  Ints new_channels(const Node& node) const {
    const int64_t last = node.results[0].shape.rank() - 1;
    const auto is_weight = [&](size_t operand) { return !is_data_[node.operands[operand].node]; };
    switch (node.kind) {
      case OpKind::MatMul:
      case OpKind::IntegerMatMul:
        if (is_weight(1)) return {last};
        // A matrix that no parameter went into, such as a causal mask, only mixes positions.
        return is_weight(0) && is_learned(node.operands[0]) ? Ints{last - 1} : Ints();
      case OpKind::QuantizedMatMul:
      case OpKind::QuantizedMatMulBackward:
      case OpKind::QuantizedGather: return {last};
      case OpKind::Gather: return is_weight(0) && attributes<IndexAttributes>(node).axis < last ? Ints{last} : Ints();
      case OpKind::Conv:
      case OpKind::IntegerConv:
      case OpKind::ConvBackwardInput: return {attributes<WindowAttributes>(node).channel_axis()};
      case OpKind::LayerNorm:
      case OpKind::RmsNorm:
        // Without weights it may be an instance norm, over the positions.
        return node.operands.size() > 1 ? Ints{last} : Ints();
      default: return {};
    }
  }

  struct Batch {
    int64_t axis = kNone;
    int origin = kNone;
  };
  Batch batch_in(const Layout& layout) const {
    const auto rank = [&](int index) {
      const Origin& origin = origins_[index];
      return std::tuple(origin.is_called_batch, !origin.is_mixed, -origin.place.axis);
    };
    Batch best;
    for (int64_t axis = 0; axis < std::ssize(layout); ++axis) {
      for (const Factor& factor : layout[axis]) {
        if (factor.origin == kNone) continue;
        const Origin& origin = origins_[factor.origin];
        const bool may_be = origin.is_called_batch || origin.place.axis == 0 || (!origin.is_mixed && origin.may_vary);
        if (may_be && (best.origin == kNone || rank(factor.origin) > rank(best.origin))) best = {axis, factor.origin};
      }
    }
    return best;
  }

  /// Those that hold nothing but the newest channels, or if there is none, those that hold some.
  static Ints channel_axes(const Layout& layout) {
    int newest = kNone;
    for (const Axis& axis : layout) newest = std::max(newest, newest_layer(axis));
    Ints pure, merged;
    for (int64_t axis = 0; axis < std::ssize(layout); ++axis) {
      if (newest == kNone || newest_layer(layout[axis]) != newest) continue;
      const auto is_channel = [&](const Factor& factor) { return factor.layer == newest || factor.size == 1; };
      (std::ranges::all_of(layout[axis], is_channel) ? pure : merged).push_back(axis);
    }
    return pure.empty() ? merged : pure;
  }

  /// Where no layer made them, the channels are the one axis that no input has, as for distances to prototypes.
  static Ints lone_new_axis(const Layout& layout, const Shape& shape) {
    Ints found;
    for (int64_t axis = 0; axis < std::ssize(layout); ++axis) {
      const auto is_new = [](const Factor& factor) { return factor.origin == kNone; };
      if (shape[axis] > 1 && !layout[axis].empty() && std::ranges::all_of(layout[axis], is_new)) found.push_back(axis);
    }
    return found.size() == 1 ? found : Ints();
  }

  const Graph& graph_;
  const std::vector<bool> is_data_;
  std::vector<Layout> layouts_;  ///< Of each node's first result.
  std::vector<Origin> origins_;
};

/// The value, or its counterpart in an outline, which `room` then holds.
Value seen_through_loops(const Value& value, std::optional<Graph>& room) {
  if (!has_bodies(value.graph())) return value;
  room = outline_of(value.graph(), {value.id()});
  return room->value(room->outputs()[0].id);
}

}  // namespace

std::vector<AxisRole> roles_of(const Value& value, const std::vector<InputSpec>& declared) {
  std::optional<Graph> outline;
  const Value seen = seen_through_loops(value, outline);
  return Roles(seen, declared).of(seen);
}

std::optional<InputAxis> batch_origin(const Value& value, const std::vector<InputSpec>& declared) {
  std::optional<Graph> outline;
  const Value seen = seen_through_loops(value, outline);
  return Roles(seen, declared).origin_of_batch(seen);
}

}  // namespace cotan
