// Follows an axis of a loop's results through its body, in both directions, until it has reached all that it can.
#include "backends/cpu/small_loops/trajectories.h"

#include <map>
#include <set>

#include "ir/elements.h"
#include "ops/attributes.h"
#include "transforms/axes.h"

namespace cotan::cpu::small_loops {
namespace {

constexpr int64_t kFewestTrajectories = 3;  // fewer take less time one after the other than a block does
constexpr size_t kMostAxesTried = 8;
constexpr int kAnyAxis = -1;  // for values whose elements are in the same order

/// The axis that holds so many evenly spaced places, if one does.
LaneAxis axis_holding(const Shape& shape, int64_t stride, int64_t count) {
  for (int axis = 0; axis < shape.rank(); ++axis) {
    const auto [outer, length, inner] = split_at(shape, axis);
    if (stride % inner == 0 && length * inner % (stride * count) == 0) return {axis, stride};
  }
  return {};
}

class AxisGraph {
 public:
  AxisGraph(const Graph& body, size_t carries) : body_(body), links_(body.nodes().size()) {
    for (uint32_t index = 0; index < links_.size(); ++index) add_node(index);
    for (size_t i = 0; i < carries; ++i) link(body.inputs()[i].id.node, kAnyAxis, body.outputs()[i].id.node, kAnyAxis);
  }

  /// Nothing if some op mixes the places of that axis.
  std::optional<Trajectories> follow(uint32_t start, int axis) const {
    Trajectories found{shape_of(start)[axis], std::vector<LaneAxis>(links_.size())};
    std::vector<std::pair<uint32_t, int64_t>> pending{{start, stride_of(start, axis)}};
    while (!pending.empty()) {
      const auto [node, stride] = pending.back();
      pending.pop_back();
      LaneAxis& lanes = found.axes[node];
      if (lanes.stride == stride) continue;
      if (lanes) return std::nullopt;
      lanes = axis_holding(shape_of(node), stride, found.count);
      if (!lanes || mixed_.contains({node, lanes.axis})) return std::nullopt;
      for (const auto& [own_axis, other, other_axis] : links_[node]) {
        if (own_axis == kAnyAxis) pending.emplace_back(other, stride);
        if (own_axis == lanes.axis)
          pending.emplace_back(other, stride / stride_of(node, own_axis) * stride_of(other, other_axis));
      }
    }
    return found;
  }

 private:
  struct Link {
    int own_axis;
    uint32_t other;
    int other_axis;
  };

  const Shape& shape_of(uint32_t node) const { return body_.nodes()[node].results[0].shape; }
  int64_t stride_of(uint32_t node, int axis) const { return split_at(shape_of(node), axis).inner; }

  void link(uint32_t a, int axis_of_a, uint32_t b, int axis_of_b) {
    links_[a].push_back({axis_of_a, b, axis_of_b});
    links_[b].push_back({axis_of_b, a, axis_of_a});
  }

  void add_node(uint32_t index) {
    const Node& node = body_.nodes()[index];
    const auto operand = [&](size_t i) { return node.operands[i].node; };
    if (node.kind == OpKind::Reshape) return link(operand(0), kAnyAxis, index, kAnyAxis);
    for (size_t i = 0; i < node.operands.size(); ++i) add_operand(index, i);

    // An axis that is summed over joins the operands that have it.
    const int last = shape_of(index).rank() - 1;
    if (node.kind == OpKind::MatMul) link(operand(0), last, operand(1), last - 1);
    if (node.kind == OpKind::Scatter) {
      const auto axis = static_cast<int>(attributes<IndexAttributes>(node).axis);
      link(operand(1), axis, operand(2), axis);
    }
  }

  void add_operand(uint32_t index, size_t which) {
    using enum OpKind;
    const Node& node = body_.nodes()[index];
    const uint32_t operand = node.operands[which].node;
    const bool sums = node.kind == ReduceSum || node.kind == MatMul ||
                      (node.kind == Scatter && attributes<IndexAttributes>(node).mode == ScatterMode::Add);
    const bool broadcasts = node.kind == Broadcast || node.kind == Gather || node.kind == Scatter;
    const std::vector<AxisFlow> flows = flow_of(body_, node, which);
    for (int axis = 0; axis < std::ssize(flows); ++axis) {
      const auto to = static_cast<int>(flows[axis].to);
      switch (flows[axis].link) {
        case AxisFlow::Aligned: link(operand, axis, index, to); break;
        case AxisFlow::Lost:
          if (!sums) mixed_.emplace(operand, axis);
          break;
        case AxisFlow::Mixed:
          if (!broadcasts || shape_of(operand)[axis] > 1) mixed_.emplace(index, to);
          [[fallthrough]];
        case AxisFlow::Indexed: mixed_.emplace(operand, axis); break;
      }
    }
  }

  const Graph& body_;
  std::vector<std::vector<Link>> links_;      // for each node
  std::set<std::pair<uint32_t, int>> mixed_;  // nodes and their axes
};

}  // namespace

Shape Trajectories::shape_of(const Graph& body, uint32_t node) const {
  const Shape& whole = body.nodes()[node].results[0].shape;
  return axes[node] ? whole.with(axes[node].axis, whole[axes[node].axis] / count) : whole;
}

std::vector<Trajectories> find_trajectories(const Graph& body, size_t carries) {
  std::vector<Trajectories> found{{.axes = std::vector<LaneAxis>(body.nodes().size())}};
  std::multimap<int64_t, std::pair<uint32_t, int>, std::greater<>> starts;  // the longest axes first
  for (const Graph::Output& output : body.outputs()) {
    const Shape& shape = body.type(output.id).shape;
    for (int axis = 0; axis < shape.rank(); ++axis)
      if (shape[axis] >= kFewestTrajectories) starts.insert({shape[axis], {output.id.node, axis}});
  }
  if (starts.empty()) return found;

  const AxisGraph graph(body, carries);
  size_t tried = 0;
  for (const auto& [size, start] : starts) {
    const auto has_it = [&start = start](const Trajectories& known) {
      return known.axes[start.first].axis == start.second;
    };
    if (std::ranges::any_of(found, has_it)) continue;
    if (std::optional<Trajectories> way = graph.follow(start.first, start.second)) found.push_back(std::move(*way));
    if (++tried == kMostAxesTried) break;
  }
  return found;
}

}  // namespace cotan::cpu::small_loops
