// Cutting a graph at its loops and conds.
#include "compiler/segments.h"

#include <map>
#include <set>

#include "ops/all_reduce.h"
#include "ops/bodies.h"

namespace cotan {
namespace {

class Cutter {
 public:
  Cutter(const Graph& graph, std::vector<bool> is_repeated) : graph_(graph), is_repeated_(std::move(is_repeated)) {
    const std::vector<bool> live = live_nodes(graph);
    is_repeated_.resize(live.size());
    for (uint32_t index = 0; index < live.size(); ++index) {
      const Node& node = graph.nodes()[index];
      const OpClass op_class = op_of(node).op_class;
      if (op_class == OpClass::Source || op_class == OpClass::View) is_repeated_[index] = true;
      home_.push_back(controls_.size());
      if (live[index] && has_bodies(node)) controls_.push_back(index);
    }
    keep_all_reduces_together();
    wanted_.resize(controls_.size() + 1);
  }

  /// From the last segment to the first, since each must give what the later ones read.
  Segments run() && {
    Segments segments{std::vector<Segment>(wanted_.size())};
    const size_t last = controls_.size();
    for (const ValueId output : output_ids(graph_)) {
      const bool is_early = is_made_before(output, last) && early_outputs_.insert(output).second;
      segments.is_early.push_back(is_early);
      is_early ? request(output) : segments.all[last].outputs.push_back(output);
    }
    build(segments.all[last], last);
    for (size_t place = last; place-- > 0;) {
      Segment& segment = segments.all[place];
      add_control(segment, place);
      segment.outputs.assign(wanted_[place].begin(), wanted_[place].end());
      build(segment, place);
    }
    return segments;
  }

 private:
  const Node& node_of(ValueId id) const { return graph_.nodes()[id.node]; }

  /// Their two halves share state within one run of an executable.
  void keep_all_reduces_together() {
    const auto& nodes = graph_.nodes();
    const auto finish = std::ranges::find_if(
        nodes, [](const Node& node) { return find_all_reduce(node, AllReduceAttributes::Finish) != nullptr; });
    if (finish == nodes.end()) return;
    const size_t home = home_[finish - nodes.begin()];
    for (size_t index = 0; index < nodes.size(); ++index)
      if (nodes[index].kind == OpKind::AllReduce) home_[index] = home;
  }

  bool is_made_before(ValueId id, size_t segment) const { return !is_repeated_[id.node] && home_[id.node] < segment; }

  /// Has the segment that makes the value give it. A loop gives all its results anyway.
  void request(ValueId id) {
    if (!is_repeated_[id.node] && !has_bodies(node_of(id))) wanted_[home_[id.node]].insert(id);
  }

  void add_control(Segment& segment, size_t place) {
    segment.control = controls_[place];
    for (ValueId operand : graph_.nodes()[controls_[place]].operands) {
      while (node_of(operand).kind == OpKind::Reshape) operand = node_of(operand).operands[0];
      segment.operands.push_back(operand);
      const OpKind kind = node_of(operand).kind;
      if (kind == OpKind::Input || kind == OpKind::Parameter) continue;
      if (is_repeated_[operand.node]) wanted_[place].insert(operand);
      request(operand);
    }
  }

  void build(Segment& segment, size_t place) {
    std::vector<ValueId> wanted = segment.outputs;
    if (!segment.control)
      for (const auto& [param, value] : graph_.updates()) wanted.insert(wanted.end(), {param, value});
    const Excerpt excerpt(graph_, wanted, [&](ValueId id) { return is_made_before(id, place); });

    Graph& part = segment.graph = Graph(graph_.name());
    const Values values = excerpt.copy_to(part, [&](ValueId id) {
      const bool is_param = node_of(id).kind == OpKind::Parameter;
      (is_param ? segment.params : segment.inputs).push_back(id);
      request(id);
      return is_param ? add_param(part, graph_.type(id)) : add_input(part, graph_.type(id));
    });
    part.set_outputs(part_of(values, 0, segment.outputs.size()));
    for (size_t i = segment.outputs.size(); i < values.size(); i += 2) part.update(values[i], values[i + 1]);
  }

  const Graph& graph_;
  std::vector<bool> is_repeated_;
  std::vector<size_t> home_;  // for each node, the segment that it stands in, or follows if it has bodies
  std::vector<uint32_t> controls_;
  std::vector<std::set<ValueId>> wanted_;  // of each segment
  std::set<ValueId> early_outputs_;
};

}  // namespace

Segments cut_into_segments(const Graph& graph, std::vector<bool> is_repeated) {
  return Cutter(graph, std::move(is_repeated)).run();
}

}  // namespace cotan
