#include "transforms/recompute.h"

#include <cmath>
#include <map>

#include "ops/rewrite.h"

namespace cotan {
namespace {

enum class Role {
  Static,      ///< Depends on no input, as weights and their views do.
  Activation,  ///< Of the forward pass.
  Residual,    ///< Added by differentiation, but from activations alone.
  Backward,
};

std::vector<Role> assign_roles(const Graph& graph, ValueId cotangent) {
  std::vector<Role> roles;
  for (const Node& node : graph.nodes()) {
    Role role = node.kind == OpKind::Input ? Role::Activation : Role::Static;
    for (const ValueId operand : node.operands) role = std::max(role, roles[operand.node]);
    if (role == Role::Activation && roles.size() > cotangent.node && node.kind != OpKind::Input) role = Role::Residual;
    roles.push_back(roles.size() == cotangent.node ? Role::Backward : role);
  }
  return roles;
}

/// What the forward nodes hold, and for how long. A view holds nothing, and passes its readers on to its operand.
struct Lifetimes {
  std::vector<double> bytes;
  std::vector<size_t> last_forward_reader;
  std::vector<bool> is_read_backward;

  Lifetimes(const Graph& graph, const std::vector<Role>& roles)
      : bytes(roles.size()), last_forward_reader(roles.size()), is_read_backward(roles.size()) {
    const std::vector<bool> live = live_nodes(graph);
    for (size_t i = roles.size(); i-- > 0;) {
      if (!live[i]) continue;
      const Node& node = graph.nodes()[i];
      const bool is_forward = roles[i] == Role::Activation;
      const bool is_view = op_of(node).op_class == OpClass::View;
      if (is_forward && !is_view && node.kind != OpKind::Input) {
        for (const TensorType& type : node.results) bytes[i] += static_cast<double>(type.byte_count());
      }
      for (const ValueId operand : node.operands) {
        size_t& last = last_forward_reader[operand.node];
        if (is_forward) last = std::max(last, is_view ? last_forward_reader[i] : i);
        if (!is_forward || (is_view && is_read_backward[i])) is_read_backward[operand.node] = true;
      }
    }
  }
};

/// The segment of each of the first `count` nodes. With k segments, memory is that of k cuts and of one segment, which
/// is least at k = sqrt(everything / one cut). Each cut is then moved to the narrowest place near its even share.
std::vector<size_t> cut_into_segments(const Lifetimes& lifetimes, size_t count) {
  std::vector<double> saved(count), crossing(count), released(count);
  double total = 0, alive = 0;
  for (size_t i = 0; i < count; ++i) {
    saved[i] = total += lifetimes.is_read_backward[i] ? lifetimes.bytes[i] : 0;
    released[std::max(i, lifetimes.last_forward_reader[i])] += lifetimes.bytes[i];
    crossing[i] = alive += lifetimes.bytes[i] - released[i];
  }
  std::vector<double> sorted = crossing;
  std::sort(sorted.begin(), sorted.end());
  const double narrow_cut = std::max(sorted[count / 4], 1.0);
  const double segments = std::max(std::round(std::sqrt(total / narrow_cut)), 2.0);

  std::map<int64_t, size_t> cuts;
  for (size_t i = 0; i < count && total > 0; ++i) {
    const double share = saved[i] / total * segments;
    const int64_t nearest = std::llround(share);
    if (nearest == 0 || static_cast<double>(nearest) >= segments) continue;
    const auto badness = [&](size_t at) {
      return std::pair(crossing[at], std::abs(saved[at] / total * segments - nearest));
    };
    size_t& best = cuts.try_emplace(nearest, i).first->second;
    if (badness(i) < badness(best)) best = i;
  }
  std::vector<size_t> segment(count);
  for (const auto& [number, last] : cuts) {
    if (last + 1 < count) segment[last + 1] = 1;
  }
  for (size_t i = 1; i < count; ++i) segment[i] += segment[i - 1];
  return segment;
}

class Recomputation {
 public:
  Recomputation(const Graph& source, ValueId cotangent)
      : source_(source), target_(source.name()), rewriter_(source, target_), roles_(assign_roles(source, cotangent)) {
    const Lifetimes lifetimes(source, roles_);
    segment_ = cut_into_segments(lifetimes, cotangent.node);
    const size_t last_segment = segment_.back();  // the backward pass starts there, so dropping it would save nothing
    for (size_t i = 0; i < roles_.size(); ++i) {
      const Node& node = source.nodes()[i];
      bool drop = roles_[i] == Role::Residual;
      if (roles_[i] == Role::Activation && node.kind != OpKind::Input) {
        const bool crosses = segment_[lifetimes.last_forward_reader[i]] > segment_[i];
        drop = segment_[i] < last_segment && (!crosses || op_of(node).op_class == OpClass::View);
      }
      is_dropped_.push_back(drop);
    }
  }

  Graph run() && {
    rewriter_.declare_sources();
    rewriter_.run([&](const Application& op, size_t index) -> Values {
      if (roles_[index] != Role::Backward) return {};
      const std::vector<ValueId>& old = op.node.operands;
      const auto arrived =
          std::find_if(old.begin(), old.end(), [&](ValueId id) { return roles_[id.node] == Role::Backward; });
      if (arrived == old.end()) return {};
      Application patched = op;
      for (size_t k = 0; k < old.size(); ++k) {
        if (is_dropped_[old[k].node]) patched.operands[k] = compute_again(old[k], rewriter_[*arrived]);
      }
      return copy_node(patched);
    });
    rewriter_.finish();
    return remove_dead_nodes(target_);
  }

 private:
  /// Copies the dropped nodes that `id` needs. They wait for `after`, and cannot be merged with their originals.
  Value compute_again(ValueId id, const Value& after) {
    std::map<ValueId, Value> barriers;
    for (std::vector<uint32_t> pending{id.node}; !pending.empty();) {
      const uint32_t index = pending.back();
      const Node& node = source_.nodes()[index];
      const size_t waiting = pending.size();
      for (const ValueId operand : node.operands) {
        if (is_dropped_[operand.node] && !copies_.contains(operand.node)) pending.push_back(operand.node);
      }
      if (pending.size() > waiting) continue;
      pending.pop_back();
      if (copies_.contains(index)) continue;
      const NameScope scope(target_, node.name);
      Values operands;
      for (const ValueId operand : node.operands) {
        if (is_dropped_[operand.node]) {
          operands.push_back(copies_[operand.node][operand.result]);
        } else if (roles_[operand.node] == Role::Static) {
          operands.push_back(rewriter_[operand]);
        } else {
          Value& barrier = barriers[operand];
          if (!barrier) barrier = emit(OpKind::Barrier, {rewriter_[operand], after});
          operands.push_back(barrier);
        }
      }
      copies_[index] = copy_node({target_, node, operands});
    }
    return copies_[id.node][id.result];
  }

  const Graph& source_;
  Graph target_;
  Rewriter rewriter_;
  std::vector<Role> roles_;
  std::vector<size_t> segment_;
  std::vector<bool> is_dropped_;
  std::map<uint32_t, Values> copies_;
};

}  // namespace

Graph recompute_activations(const Graph& graph, ValueId cotangent) { return Recomputation(graph, cotangent).run(); }

}  // namespace cotan
