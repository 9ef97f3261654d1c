// The way from a user's graph to one that a backend can take.
#include "compiler/pipeline.h"

#include <cstring>

#include "ops/rewrite.h"
#include "transforms/passes.h"
#include "transforms/raise_integers.h"
#include "transforms/statistics.h"

namespace cotan {
namespace {

/// Replaces each marker of this kind by its first operand.
Graph without(OpKind marker, const Graph& graph) {
  return rewrite(graph,
                 [&](const Application& op, size_t) { return op.node.kind == marker ? Values{op[0]} : Values(); });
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
  const auto has = [&](OpKind kind) { return std::ranges::count(current().nodes(), kind, &Node::kind) > 0; };
  const auto drop = [&](OpKind marker) {
    if (has(marker)) rewritten = without(marker, current());
  };
  drop(OpKind::Guard);  // the runtime has seen to those
  drop(OpKind::StraightThrough);
  if (widens) rewritten = apply_policy(current(), policy);
  if (backend.optimizes() || narrows) {
    rewritten = raise(simplify(current()));
  } else if (Graph written = current(); std::optional<Graph> steady = steady_statistics(written)) {
    rewritten = std::move(steady);
  }
  const KeepWhole claims = [&](const Graph& owner, const Node& node) { return backend.claims(owner, node); };
  const bool multiplies_codes = backend.lowers(OpKind::IntegerMatMul) || backend.lowers(OpKind::QuantizedMatMul);
  if (backend.optimizes() && multiplies_codes && has(OpKind::Dequantize)) rewritten = raise_integers(current(), claims);
  if (narrows) rewritten = apply_policy(current(), policy);
  const auto stays = [&](const Node& node) {
    return node.kind != OpKind::StopGradient && (!op_of(node).is_composite() || claims(current(), node));
  };
  if (backend.optimizes() && !narrows && std::ranges::all_of(current().nodes(), stays)) return std::move(*rewritten);
  rewritten = decompose(current(), claims);
  drop(OpKind::StopGradient);
  return backend.optimizes() ? simplify(current()) : std::move(*rewritten);
}

std::optional<UnsupportedOp> first_refusal(const Graph& lowered, const Backend& backend) {
  const std::vector<bool> live = live_nodes(lowered);
  for (size_t index = 0; index < live.size(); ++index) {
    const Node& node = lowered.nodes()[index];
    if (!live[index] || op_of(node).is_composite()) continue;
    if (auto reason = backend.refusal(lowered, node))
      return UnsupportedOp{index, node.kind, node.name, std::move(*reason)};
  }
  return std::nullopt;
}

}  // namespace cotan
