// Connects a body's terms to the loop's tensors: its carries, the rows of its xs and ys, and its invariants.
#include "backends/cpu/small_loops/expansion.h"

#include "backends/cpu/small_loops/elements.h"

namespace cotan::cpu::small_loops {
namespace {

class Expander {
 public:
  /// A carry that `is_summed` has each trajectory's share in its lane.
  Expander(const Node& node, const Graph& body, const Trajectories& trajectories, std::vector<bool>& is_summed)
      : node_(node),
        loop_(attributes<LoopAttributes>(node)),
        body_(body),
        trajectories_(trajectories),
        is_summed_(is_summed),
        values_(body.nodes().size()) {}

  /// Nothing if it has found more carries to be summed.
  std::optional<Expansion> run() && {
    for (size_t i = 0; i < body_.inputs().size(); ++i) {
      const uint32_t input = body_.inputs()[i].id.node;
      const bool is_x = i >= loop_.carries && i < loop_.first_invariant();
      values_[input] = in_memory(input, first_row(i, body_.nodes()[input].results[0].byte_count(), is_x));
      if (i < loop_.carries) start_carry(values_[input], is_summed_[i], bool(trajectories_.axes[input]));
    }
    for (uint32_t index = 0; index < values_.size(); ++index) add_node(index);

    std::vector<TermIds> outputs;
    for (const Graph::Output& output : body_.outputs()) outputs.push_back(read(values_[output.id.node], terms()));
    const std::vector<bool> assumed = is_summed_;
    for (size_t i = 0; i < loop_.carries; ++i) is_summed_[i] = assumed[i] || has_lane_sum(outputs[i]);
    if (is_summed_ != assumed) return std::nullopt;
    for (size_t i = 0; i < outputs.size(); ++i) i < loop_.carries ? end_carry(i, outputs[i]) : add_y(i, outputs[i]);
    return std::move(made_);
  }

 private:
  Terms& terms() { return made_.loop.terms; }

  bool has_lane_sum(const TermIds& ids) {
    return std::ranges::any_of(ids, [&](TermId id) { return terms().is_lane_sum(id); });
  }

  /// The row that the first step takes, if the tensor has one for each.
  Access first_row(size_t tensor, size_t row_bytes, bool has_rows) const {
    if (!has_rows) return {tensor};
    const auto bytes = static_cast<int64_t>(row_bytes);
    if (!loop_.reverse) return {.tensor = tensor, .per_step = bytes};
    return {.tensor = tensor, .offset = (*loop_.length - 1) * bytes, .per_step = -bytes};
  }

  /// A node's result, where that lies dense.
  Elements in_memory(uint32_t node, Access access) const {
    const DType dtype = body_.nodes()[node].results[0].dtype;
    const Shape shape = trajectories_.shape_of(body_, node);
    const int64_t stride = trajectories_.axes[node].stride;
    if (stride == 0) return {.dtype = dtype, .view = dense_view(shape), .stored = access};
    access.per_lane = stride * static_cast<int64_t>(size_of(dtype));
    const View runs{{shape.element_count() / stride, stride}, {stride * trajectories_.count, 1}};
    const std::optional<View> view = reshaped(runs, shape);
    insist(view.has_value());
    return {.dtype = dtype, .view = *view, .stored = access};
  }

  void start_carry(Elements& value, bool is_summed, bool has_lanes) {
    TermIds states;
    for (const TermId first : read(value, terms())) {
      const TermId state = terms().carry(value.dtype, is_summed || has_lanes);
      made_.loop.carries.push_back({.state = state, .first = is_summed ? terms().share_of(first) : first});
      states.push_back(is_summed ? terms().lane_sum(state) : state);
    }
    value = {value.dtype, dense_view(value.shape()), states};
  }

  void add_node(uint32_t index) {
    const Node& node = body_.nodes()[index];
    if (node.kind == OpKind::Input) return;
    const LaneAxis lanes = trajectories_.axes[index];
    if (const auto* constant = find_attributes<ConstantAttributes>(node)) {
      values_[index] = in_memory(index, {node_.operands.size() + node_.results.size() + made_.memory.constants.size()});
      if (!lanes) values_[index].known = constant->value;
      return made_.memory.constants.push_back(constant->value);
    }
    Occurrence occurrence{
        .node = node,
        .shape = trajectories_.shape_of(body_, index),
        .trajectories = trajectories_.count,
        .lanes = lanes,
        .sums_lanes = !lanes && !node.operands.empty() && trajectories_.axes[node.operands.back().node]};
    for (const ValueId operand : node.operands) occurrence.operands.push_back(&values_[operand.node]);
    values_[index] = expand_node(occurrence, terms(), made_.loop.each_step);
  }

  void end_carry(size_t result, const TermIds& next) {
    insist(!is_summed_[result] || !trajectories_.axes[body_.outputs()[result].id.node]);
    TermIds states;
    for (const TermId id : next) {
      Carry& carry = made_.loop.carries[ended_++];
      carry.next = is_summed_[result] ? terms().share_of(id) : id;
      states.push_back(carry.state);
    }
    store(result, states, is_summed_[result], made_.loop.at_end);
  }

  void add_y(size_t result, TermIds ids) {
    const bool is_summed = has_lane_sum(ids);
    if (is_summed) {
      insist(!trajectories_.axes[body_.outputs()[result].id.node]);
      for (TermId& id : ids) id = terms().share_of(id);
    }
    store(result, ids, is_summed, made_.loop.each_step);
  }

  void store(size_t result, const TermIds& ids, bool is_summed, TermIds& stores) {
    const auto& [whole, dtype] = node_.results[result];
    const ValueId output = body_.outputs()[result].id;
    const bool has_rows = result >= loop_.carries;
    if (!is_summed) {
      const Access row = first_row(node_.operands.size() + result, body_.type(output).byte_count(), has_rows);
      const std::vector<Access> places = accesses_of(in_memory(output.node, row));
      for (size_t i = 0; i < ids.size(); ++i) stores.push_back(terms().store(Code::Store, places[i], dtype, ids[i]));
      return;
    }
    LoopMemory& memory = made_.memory;
    memory.summed.push_back({result, memory.sum_count});
    Access sum = first_row(0, ids.size() * sizeof(double), has_rows);
    sum.offset += memory.sum_count * static_cast<int64_t>(sizeof(double));
    memory.sum_count += whole.element_count();
    for (const TermId id : ids) {
      stores.push_back(terms().store(Code::AddUp, sum, dtype, id));
      sum.offset += sizeof(double);
    }
  }

  const Node& node_;
  const LoopAttributes& loop_;
  const Graph& body_;
  const Trajectories& trajectories_;
  std::vector<bool>& is_summed_;
  std::vector<Elements> values_;  // for each node
  size_t ended_ = 0;              // of the carries' elements
  Expansion made_;
};

}  // namespace

Expansion expand_loop(const Node& loop, const Graph& body, const Trajectories& trajectories) {
  std::vector<bool> is_summed(attributes<LoopAttributes>(loop).carries);
  while (true)
    if (std::optional<Expansion> made = Expander(loop, body, trajectories, is_summed).run()) return std::move(*made);
}

}  // namespace cotan::cpu::small_loops
