// The switch that keeps sizes open, and the calls that are noted meanwhile.
#include "ops/open_sizes.h"

#include <utility>

#include "ir/graph_state.h"

namespace cotan {
namespace {

// Not a field of the graph, since a builder and its transforms pass through many graphs that know nothing of each
// other.
thread_local bool are_open = false;

using Calls = std::map<ValueId, BuilderCall>;

Calls* calls_of(const Graph& graph) {
  for (std::any& annotation : state_of(graph).annotations) {
    if (auto* calls = std::any_cast<Calls>(&annotation)) return calls;
  }
  return nullptr;
}

}  // namespace

OpenSizes::OpenSizes() : were_open_(std::exchange(are_open, true)) {}
OpenSizes::~OpenSizes() { are_open = were_open_; }
bool sizes_are_open() { return are_open; }

Value note_call(const Value& result, BuilderCall call) {
  if (!are_open || call.axes.empty()) return result;
  if (!calls_of(result.graph())) state_of(result.graph()).annotations.emplace_back(Calls());
  calls_of(result.graph())->insert_or_assign(result.id(), std::move(call));
  return result;
}

Value last_as_many_as(const Value& x, int64_t axis, const Value& like, int64_t its_axis) {
  return note_call(slice(x, axis, {-like.shape()[its_axis]}),
                   {BuilderCall::Kind::LastAsManyAs, x.id(), {axis, its_axis}, {}, like.id()});
}

void mark_size_free(Graph& graph, std::vector<std::pair<ValueId, int64_t>> fixed_axes) {
  GraphState& state = state_of(graph);
  state.annotations.emplace_back(SizeFreeWrapper{state.frames.size() - 1, std::move(fixed_axes)});
}

const BuilderCall* find_call(const Value& result) {
  const Calls* calls = calls_of(result.graph());
  if (!calls) return nullptr;
  const auto found = calls->find(result.id());
  return found == calls->end() ? nullptr : &found->second;
}

}  // namespace cotan
