// Cutting the guarded reads out of a graph, and computing them for a run's feeds.
#include "runtime/read_checks.h"

#include <fmt/format.h>

#include <ranges>

#include "ir/graph_state.h"
#include "ir/same_data.h"
#include "ops/bodies.h"
#include "ops/guard.h"

namespace cotan {
namespace {

/// For each node, whether only the program itself can compute it.
std::vector<bool> staged_nodes(const Graph& graph) {
  std::vector<bool> is_staged(graph.nodes().size());
  for (const Node& node : graph.nodes()) {
    if (ends_stage(node)) is_staged[node.operands[1].node] = true;
  }
  for (size_t index = 0; const Node& node : graph.nodes()) {
    const bool follows = std::ranges::any_of(node.operands, [&](ValueId id) { return bool(is_staged[id.node]); });
    if (follows || node.kind == OpKind::Parameter) is_staged[index] = true;
    ++index;
  }
  return is_staged;
}

Graph computing(const Graph& graph, const std::vector<ValueId>& wanted) {
  Graph part(graph.name());
  const auto declare = [&](ValueId id) {
    const Graph::Input& input = *find_input(graph, graph.nodes()[id.node].name);
    return part.input(input.name, graph.type(id).shape, graph.type(id).dtype, input);
  };
  part.set_outputs(Excerpt(graph, wanted, [](ValueId /*id*/) { return false; }).copy_to(part, declare));
  return part;
}

}  // namespace

ReadChecks::ReadChecks(Graph& graph) {
  const std::vector<bool> is_staged = staged_nodes(graph);
  const auto is_taken = [&](size_t index) { return graph.nodes()[index].kind == OpKind::Guard && !is_staged[index]; };
  std::vector<ValueId> guarded;
  for (size_t index = 0; index < is_staged.size(); ++index) {
    if (is_taken(index)) guarded.push_back(guards_.emplace_back(graph.nodes()[index]).operands[1]);
  }
  if (guarded.empty()) return;
  program_ = std::make_shared<Program>(computing(graph, guarded), Session(Device::Reference));
  graph =
      rewrite(graph, [&](const Application& op, size_t index) { return is_taken(index) ? Values{op[0]} : Values(); });
}

void ReadChecks::require_all(const Feeds& feeds) {
  if (!program_) return;
  const Graph& interface = program_->interface();
  const auto is_read = [&](const Feed& feed) { return feed.value.tensor && find_input(interface, feed.name); };
  const auto is_same = [](const Feed& a, const Feed& b) {
    return a.name == b.name && same_data(a.value.tensor, b.value.tensor);
  };
  auto given = feeds | std::views::filter(is_read);
  // A run may leave out the inputs that decided, and so take the decisions as they are. An optional one has its fill.
  const auto is_optional = [](const Graph::Input& input) { return input.fill.has_value(); };
  if (given.empty() && std::ranges::none_of(interface.inputs(), is_optional)) return;
  const std::lock_guard lock(mutex_);
  if (passed_ && std::ranges::equal(given, *passed_, is_same)) return;

  Feeds read(given.begin(), given.end());
  for (Feed& feed : read) feed.value.tensor = feed.value.tensor.to(Device::Cpu).clone();
  compute_and_compare(read);
  passed_ = std::move(read);
}

void ReadChecks::compute_and_compare(const Feeds& read) const {
  const Graph& interface = program_->interface();
  Feeds feeds = read;
  for (auto& [name, value] : feeds) {  // the policy `F64` takes wider floats
    const DType declared = find_source(interface, name).dtype();
    if (is_float(declared) && is_float(value.tensor.dtype())) value.tensor = value.tensor.cast(declared);
  }
  ParameterStore none(Device::Reference);
  const std::vector<Tensor> values = program_->run(none, feeds);
  const std::string names = fmt::format("{}", fmt::join(names_of(interface.inputs()), "\" or \""));
  for (size_t i = 0; i < guards_.size(); ++i) {
    const Tensor& seen = attributes<GuardAttributes>(guards_[i]).seen;
    require(same_data(values[i].cast(seen.dtype()), seen),
            "the values of input \"{}\" decide a shape or a branch. The graph was built for {}, and this run decides "
            "otherwise, with {}. Run the Func itself, which follows them",
            names, to_string(seen), to_string(values[i]));
  }
}

}  // namespace cotan
