#include "runtime/worker_program.h"

#include <chrono>

#include "ir/graph_state.h"
#include "ops/rewrite.h"
#include "runtime/registry.h"
#include "transforms/passes.h"

namespace cotan {
namespace {

using enum AllReduceAttributes::Half;

std::string name_of_sum(size_t bucket) { return fmt::format("training/sum{}", bucket); }

std::vector<const Node*> starts_of(const Graph& graph) {
  std::vector<const Node*> starts;
  for (const Node& node : graph.nodes()) {
    if (find_all_reduce(node, Start)) starts.push_back(&node);
  }
  return starts;
}

Graph up_to_all_reduces(const Graph& step) {
  Graph graph = step;
  Values parts;
  for (const Node* start : starts_of(graph)) parts.push_back(graph.value(start->operands[0]));
  graph.set_outputs(parts);
  state_of(graph).updates.clear();
  state_of(graph).updated.clear();
  // The weights still count as updated, or each step would hoist work from them anew.
  const std::vector<bool> live = live_nodes(graph);
  for (const Graph::Update& update : step.updates()) {
    if (live[update.param.node]) graph.update(graph.value(update.param), graph.value(update.param));
  }
  return remove_dead_nodes(std::move(graph));
}

/// Whatever else it needs of the first part, it computes again.
Graph after_all_reduces(const Graph& step) {
  return remove_dead_nodes(rewrite(step, [](const Application& op, size_t) -> Values {
    const AllReduceAttributes* finish = find_all_reduce(op.node, Finish);
    if (!finish) return {};
    return {op.graph.input(name_of_sum(finish->bucket), op.type().shape, op.type().dtype)};
  }));
}

}  // namespace

WorkerProgram::WorkerProgram(const Graph& graph, const Session& session) {
  const bool widens = session.policy() == PrecisionPolicy::F64 && !starts_of(graph).empty();
  const std::optional<Graph> wide = widens ? std::optional(apply_policy(graph, session.policy())) : std::nullopt;
  const Graph& step = wide ? *wide : graph;
  const Backend& backend = available_backend(session.device());
  bool is_claimed = true;
  for (const Node* start : starts_of(step)) {
    buckets_.push_back(start->results[0]);
    collective_ = std::dynamic_pointer_cast<HostCollective>(find_all_reduce(*start, Start)->collective);
    is_claimed = is_claimed && backend.claims(step, *start);
  }
  if (is_claimed || !collective_) {
    first_ = std::make_shared<Program>(step, session);
  } else {
    first_ = std::make_shared<Program>(up_to_all_reduces(step), session);
    rest_ = std::make_shared<Program>(after_all_reduces(step), session);
  }
}

Tensor WorkerProgram::run(ParameterStore& store, const Feeds& feeds, Plan* profile) const {
  if (!rest_) return first_->run(store, feeds, profile)[0];
  const auto count = static_cast<int>(buckets_.size());
  Tensors parts;
  for (int bucket = 0; bucket < count; ++bucket) parts.push_back(collective_->part(bucket));
  first_->run(store, feeds, parts, profile);

  const auto started = std::chrono::steady_clock::now();
  for (int bucket = 0; bucket < count; ++bucket) collective_->start(bucket);
  Feeds with_sums = feeds;
  for (int bucket = 0; bucket < count; ++bucket) {
    with_sums.push_back({name_of_sum(bucket), collective_->finish(bucket)});
  }
  const std::chrono::duration<double> waited = std::chrono::steady_clock::now() - started;

  Plan rest;
  Tensor output = rest_->run(store, with_sums, profile ? &rest : nullptr)[0];
  if (profile) *profile = join(std::move(*profile), rest, waited.count());
  return output;
}

Plan WorkerProgram::join(Plan first, const Plan& rest, double seconds) const {
  const double end = first.steps.empty() ? 0 : first.steps.back().start_seconds + first.steps.back().seconds;
  first.steps.push_back({"all_reduce (on the host)", {}, buckets_, buckets_, end, seconds});
  for (Plan::Step step : rest.steps) {
    step.start_seconds += end + seconds;
    first.steps.push_back(std::move(step));
  }
  first.arena_bytes = std::max(first.arena_bytes, rest.arena_bytes);
  first.hoisted_bytes += rest.hoisted_bytes;
  return first;
}

Plan WorkerProgram::plan() const { return rest_ ? join(first_->plan(), rest_->plan(), 0) : first_->plan(); }

size_t WorkerProgram::resident_bytes() const {
  return first_->resident_bytes() + (rest_ ? rest_->resident_bytes() : 0);
}

}  // namespace cotan
