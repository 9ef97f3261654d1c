#include "transforms/recompute.h"

#include <cmath>
#include <map>
#include <numeric>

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

/// For each place between forward nodes, from before the first to after the last.
struct Places {
  std::vector<double> crossing{0};  ///< The bytes that a cut there would keep.
  std::vector<double> saved{0};     ///< The bytes before it that the backward pass reads.

  Places(const Lifetimes& lifetimes, size_t count) {
    std::vector<double> released(count);
    for (size_t i = 0; i < count; ++i) {
      released[std::max(i, lifetimes.last_forward_reader[i])] += lifetimes.bytes[i];
      crossing.push_back(crossing.back() + lifetimes.bytes[i] - released[i]);
      saved.push_back(saved.back() + (lifetimes.is_read_backward[i] ? lifetimes.bytes[i] : 0));
    }
  }
};

struct Cuts {
  std::vector<size_t> places;
  double peak = 0;  ///< All that the cuts keep, and the largest segment.
};

/// The cuts that keep least, among those whose segments are within `budget` or one node long.
Cuts cheapest_cuts(const Places& places, double budget) {
  const size_t end = places.saved.size() - 1;
  std::vector<double> kept(end + 1);
  std::vector<size_t> previous(end + 1);
  std::deque<size_t> candidates{0};  // in order of place and of `kept`
  for (size_t place = 1; place <= end; ++place) {
    while (candidates.size() > 1 && places.saved[place] - places.saved[candidates[0]] > budget) candidates.pop_front();
    previous[place] = candidates[0];
    kept[place] = kept[previous[place]] + places.crossing[place];
    while (!candidates.empty() && kept[candidates.back()] >= kept[place]) candidates.pop_back();
    candidates.push_back(place);
  }
  Cuts cuts;
  for (size_t place = end; place > 0; place = previous[place]) {
    if (place < end) cuts.places.push_back(place);
    cuts.peak = std::max(cuts.peak, kept[end] + places.saved[place] - places.saved[previous[place]]);
  }
  return cuts;
}

/// The segment of each of the first `count` nodes, under the budget that gives the lowest peak.
std::vector<size_t> cut_into_segments(const Lifetimes& lifetimes, size_t count) {
  constexpr int kBudgetsTried = 32;  // each 0.85 of the last, down to 1/150 of everything
  const Places places(lifetimes, count);
  Cuts best{.peak = INFINITY};
  for (int i = 0; i < kBudgetsTried; ++i) {
    Cuts cuts = cheapest_cuts(places, places.saved.back() * std::pow(0.85, i));
    if (cuts.peak < best.peak) best = std::move(cuts);
  }
  std::vector<size_t> segment(count);
  for (const size_t place : best.places) segment[place] = 1;
  std::partial_sum(segment.begin(), segment.end(), segment.begin());
  return segment;
}

/// For each node, whether the backward pass computes it again.
using Dropped = std::vector<bool>;

bool reads_any(const Node& node, const std::vector<bool>& flagged) {
  return std::ranges::any_of(node.operands, [&](ValueId operand) { return flagged[operand.node]; });
}

Dropped all_within_segments(const Graph& graph, const std::vector<Role>& roles, ValueId cotangent) {
  const Lifetimes lifetimes(graph, roles);
  const std::vector<size_t> segment = cut_into_segments(lifetimes, cotangent.node);
  const size_t last_segment = segment.back();  // the backward pass starts there, so dropping it would save nothing
  Dropped dropped;
  for (size_t i = 0; i < roles.size(); ++i) {
    const Node& node = graph.nodes()[i];
    bool drop = roles[i] == Role::Residual && reads_any(node, dropped);
    if (roles[i] == Role::Activation && node.kind != OpKind::Input) {
      const bool crosses = segment[lifetimes.last_forward_reader[i]] > segment[i];
      drop = segment[i] < last_segment && (!crosses || op_of(node).op_class == OpClass::View);
    }
    dropped.push_back(drop);
  }
  return dropped;
}

bool takes_one_pass(const Node& node) {
  return op_of(node).op_class == OpClass::Elementwise || node.kind == OpKind::Activation ||
         node.kind == OpKind::LayerNorm || node.kind == OpKind::RmsNorm;
}

Dropped cheap_ones(const Graph& graph, const std::vector<Role>& roles) {
  const Lifetimes lifetimes(graph, roles);
  Dropped dropped;
  std::vector<bool> is_gone;  // by the time of the backward pass
  for (size_t i = 0; i < roles.size(); ++i) {
    const Node& node = graph.nodes()[i];
    const bool is_computed = roles[i] == Role::Activation && node.kind != OpKind::Input;
    const bool follows_operands = roles[i] == Role::Residual || (is_computed && op_of(node).op_class == OpClass::View);
    const bool is_read = lifetimes.is_read_backward[i];
    if (follows_operands) {
      dropped.push_back(reads_any(node, dropped));
      is_gone.push_back(reads_any(node, is_gone));
    } else {
      const bool is_cheap = takes_one_pass(node) && is_float(node.results[0].dtype) && !reads_any(node, is_gone);
      dropped.push_back(is_computed && is_read && is_cheap);
      is_gone.push_back(is_computed && !is_read);
    }
  }
  return dropped;
}

class Recomputation {
 public:
  Recomputation(const Graph& source, const std::vector<Role>& roles, Dropped dropped)
      : source_(source),
        target_(source.name()),
        rewriter_(source, target_),
        roles_(roles),
        is_dropped_(std::move(dropped)) {}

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
    return remove_dead_nodes(std::move(target_));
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
  const std::vector<Role>& roles_;
  Dropped is_dropped_;
  std::map<uint32_t, Values> copies_;
};

}  // namespace

Graph recompute_activations(const Graph& graph, ValueId cotangent) {
  const std::vector<Role> roles = assign_roles(graph, cotangent);
  return Recomputation(graph, roles, all_within_segments(graph, roles, cotangent)).run();
}

Graph recompute_cheap_activations(const Graph& graph, ValueId cotangent) {
  const std::vector<Role> roles = assign_roles(graph, cotangent);
  return Recomputation(graph, roles, cheap_ones(graph, roles)).run();
}

}  // namespace cotan
