// Stream capture, with the dependencies in the caller's hands.
#include "backends/cuda/capture.h"

namespace cotan::cuda {
namespace {

constexpr int kRelaxedCapture = 2;  // the stricter modes would make other threads' allocations fail meanwhile
constexpr unsigned kReplaceDependencies = 1, kRecordInReplays = 1;

}  // namespace

Capture::Capture() {
  check(driver().begin_capture(stream(), kRelaxedCapture), "begin a graph");
  is_open_ = true;
}

Capture::~Capture() {
  CapturedGraph abandoned = nullptr;
  if (is_open_ && driver().end_capture(stream(), &abandoned) == Result::Success) Release()(abandoned);
}

std::vector<GraphNode> Capture::last_nodes() const {
  int status = 0;
  const GraphNode* nodes = nullptr;
  size_t count = 0;
  check(driver().get_capture(stream(), &status, nullptr, nullptr, &nodes, &count), "look at a graph");
  return {nodes, nodes + count};
}

void Capture::continue_from(std::span<const GraphNode> nodes) const {
  check(driver().set_capture_dependencies(stream(), nodes.data(), nodes.size(), kReplaceDependencies),
        "branch a graph");
}

Owned<Event> Capture::mark() const {
  Owned<Event> event = make_event(true);
  check(driver().record_event(event.get(), stream(), kRecordInReplays), "record an event");
  return event;
}

Owned<ReadyGraph> Capture::finish() {
  CapturedGraph graph = nullptr;
  is_open_ = false;
  check(driver().end_capture(stream(), &graph), "end a graph");
  const Owned<CapturedGraph> owner(graph);
  ReadyGraph ready = nullptr;
  check(driver().instantiate(&ready, graph, 0), "prepare a graph");
  return Owned<ReadyGraph>(ready);
}

double seconds_between(const Owned<Event>& first, const Owned<Event>& second) {
  float milliseconds = 0;
  check(driver().wait_for_event(second.get()), "finish its work");
  check(driver().milliseconds_between(&milliseconds, first.get(), second.get()), "time its work");
  return milliseconds / 1e3;
}

}  // namespace cotan::cuda
