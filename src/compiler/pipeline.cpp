// The way from a user's graph to one that a backend can take.
#include "compiler/pipeline.h"

#include <cstring>

#include "ir/graph_state.h"
#include "ops/bodies.h"
#include "ops/linear_algebra.h"
#include "transforms/loops/projection.h"
#include "transforms/loops/reshaping.h"
#include "transforms/passes.h"
#include "transforms/raise_integers.h"
#include "transforms/statistics.h"

namespace cotan {
namespace {

/// Replaces each marker of this kind by its first operand.
Graph without(OpKind marker, const Graph& graph) {
  const auto skip = [&](const Application& op, size_t) { return op.node.kind == marker ? Values{op[0]} : Values(); };
  return with_bodies(rewrite(graph, skip), [&](const Graph& body) { return without(marker, body); });
}

/// Every later pass would copy these, and none reads them.
Graph without_remarks(Graph graph) {
  for (Graph::Param& param : state_of(graph).params) static_cast<ParamOptions&>(param) = {.trainable = param.trainable};
  return graph;
}

/// The backend judges the types of a node that has bodies, and all that is in them.
std::optional<std::string> refusal_of(const Graph& lowered, const Node& node, const Backend& backend) {
  if (is_linear_algebra(node.kind) && !backend.lowers(node.kind))
    return fmt::format("the device has no linear algebra, so use cpu or cuda for {}", builders_of(node.kind));
  std::optional<std::string> reason = backend.refusal(lowered, node);
  if (reason || !has_bodies(node)) return reason;
  if (!backend.lowers(node.kind))
    return fmt::format(
        "the device has no loops, and one is unrolled only if it has a bound and comes to at most {} ops",
        kMostUnrolledNodes);
  for (const Body& body : bodies_of(node)) {
    const std::optional<UnsupportedOp> inner = first_refusal(*body, backend);
    if (!inner) continue;
    const std::string own_name = inner->name == node.name ? "" : inner->name;
    return fmt::format("{} in its body: {}", describe_node(to_string(inner->kind), own_name), inner->reason);
  }
  return std::nullopt;
}

}  // namespace

void Backend::copy(const Tensor& from, const Tensor& to) const {
  if (to.byte_count() > 0) std::memmove(to.mutable_raw(), from.raw(), to.byte_count());
}

Graph lower(const Graph& graph, const Backend& backend, PrecisionPolicy policy) {
  // Widening comes first, so that constants fold in f64. Narrowing comes after raising, since it must know a mask or a
  // statistic when it sees one.
  const bool widens = policy == PrecisionPolicy::F64;
  const bool is_mixed = policy == PrecisionPolicy::AutoMixed || policy == PrecisionPolicy::AutoMixedBf16;
  const bool narrows = is_mixed && !backend.applies(policy);
  std::optional<Graph> rewritten;
  const auto current = [&]() -> const Graph& { return rewritten ? *rewritten : graph; };
  const auto has = [&](OpKind kind) {
    return any_node_within(current(), [&](const Node& node) { return node.kind == kind; });
  };
  const auto drop = [&](OpKind marker) {
    if (has(marker)) rewritten = without(marker, current());
  };
  drop(OpKind::Guard);  // the runtime has seen to those
  drop(OpKind::StraightThrough);
  if (widens) rewritten = apply_policy(current(), policy);
  if (backend.optimizes() || narrows) {
    rewritten = raise(without_remarks(simplify(current())));
  } else if (Graph written = current(); std::optional<Graph> steady = steady_statistics(written)) {
    rewritten = std::move(steady);
  }
  if (backend.optimizes() && has_bodies(current())) rewritten = with_projected_inputs(current());
  const KeepWhole claims = [&](const Graph& owner, const Node& node) { return backend.claims(owner, node); };
  const bool multiplies_codes = backend.lowers(OpKind::IntegerMatMul) || backend.lowers(OpKind::QuantizedMatMul);
  if (backend.optimizes() && multiplies_codes && has(OpKind::Dequantize)) rewritten = raise_integers(current(), claims);
  if (narrows) rewritten = apply_policy(current(), policy);
  const auto stays = [&](const Node& node) {
    return node.kind != OpKind::StopGradient && !has_bodies(node) &&
           (!op_of(node).is_composite() || claims(current(), node));
  };
  if (backend.optimizes() && !narrows && std::ranges::all_of(current().nodes(), stays)) return std::move(*rewritten);
  rewritten =
      with_bodies(decompose(current(), claims), [&](const Graph& body) { return lower(body, backend, policy); });
  if (!backend.lowers(OpKind::Scan) && has_bodies(current())) rewritten = without_bodies(current());
  drop(OpKind::StopGradient);
  return backend.optimizes() ? simplify(current()) : std::move(*rewritten);
}

std::optional<UnsupportedOp> first_refusal(const Graph& lowered, const Backend& backend) {
  const std::vector<bool> live = live_nodes(lowered);
  for (size_t index = 0; index < live.size(); ++index) {
    const Node& node = lowered.nodes()[index];
    if (!live[index] || op_of(node).is_composite()) continue;
    if (auto reason = refusal_of(lowered, node, backend))
      return UnsupportedOp{index, node.kind, node.name, std::move(*reason)};
  }
  return std::nullopt;
}

}  // namespace cotan
