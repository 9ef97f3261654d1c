// Counts a step's operations and bytes.
#include "compiler/work.h"

#include <cmath>
#include <map>

#include "codegen/rewrites.h"
#include "ops/cached_attention.h"

namespace cotan {
namespace {

/// Of all pairs of a query and a key.
double visible_share(const AttentionAttributes& attention, int64_t queries, int64_t keys) {
  if ((!attention.left && !attention.right) || queries == 0 || keys == 0) return 1;
  // The pairs in which the key is at most `reach` ahead: a triangle of them, less its corners past the last query or
  // key.
  const auto within = [&](double reach) {
    const auto triangle = [](double side) { return side > 0 ? side * (side + 1) / 2 : 0; };
    const auto height = static_cast<double>(queries), width = static_cast<double>(keys);
    reach = std::clamp(reach, -height, width);
    return triangle(reach + height) - triangle(reach) - triangle(reach + height - width) + triangle(reach - width);
  };
  const auto offset = static_cast<double>(attention.offset);
  const double up_to_last = within(attention.right ? offset + static_cast<double>(*attention.right) : HUGE_VAL);
  const double before_first = attention.left ? within(offset - static_cast<double>(*attention.left) - 1) : 0;
  return std::max(up_to_last - before_first, 0.0) / within(HUGE_VAL);
}

/// The positions that either strides tell apart.
size_t distinct_elements(const Shape& shape, const Strides& strides, const Strides& others = {}) {
  size_t count = 1;
  for (int axis = 0; axis < shape.rank(); ++axis)
    if (strides[axis] != 0 || others[axis] != 0 || shape[axis] == 0) count *= shape[axis];
  return count;
}

/// What a call has to move of each of its tensors. It starts as all of them.
struct Traffic {
  std::vector<size_t> operands, results;

  /// Leaves what the op needs. `is_in_place` is whether its first result has its first operand's memory.
  void narrow(const Node& node, const Types& types, bool is_in_place) {
    if (node.kind == OpKind::Gather) operands[0] = std::min(operands[0], results[0]);
    if (node.kind == OpKind::Scatter && is_in_place) {
      results[0] = std::min(results[0], types[2].byte_count());
      operands[0] = attributes<IndexAttributes>(node).mode == ScatterMode::Replace ? 0 : results[0];
    }
    if (node.kind == OpKind::QuantizedGather) {
      const int64_t rows = std::max<int64_t>(types[1].shape[0], 1), taken = std::min(rows, types[0].shape[0]);
      for (size_t& stored : std::span(operands).subspan(1)) stored = stored / rows * taken;
    }
    const bool is_own_lookup = node.kind == OpKind::BackendOp && types.size() == 2 &&
                               (types[0].dtype == DType::I32 || types[0].dtype == DType::I64);
    if (is_own_lookup) operands[1] = std::min(operands[1], results[0]);
    if (node.kind == OpKind::CachedAttention && is_in_place) {
      const int64_t capacity = std::max<int64_t>(types[kCache].shape[3], 1);
      results[0] = operands[kCache] / capacity * std::min(types[kKeys].shape[1], capacity);
      operands[kCache] = 0;
    }
  }
};

/// Views that overlap do not add up to more than their buffer.
class BufferBytes {
 public:
  explicit BufferBytes(const ScheduledGraph& schedule) : buffers_(schedule.buffers) {}

  void add(BufferId buffer, size_t bytes) {
    bytes_[buffer] = std::min(bytes_[buffer] + bytes, buffers_[buffer].type.byte_count());
  }
  size_t total() const {
    size_t sum = 0;
    for (const auto& [buffer, bytes] : bytes_) sum += bytes;
    return sum;
  }

 private:
  const std::vector<Buffer>& buffers_;
  std::map<BufferId, size_t> bytes_;
};

void count_call(const ScheduledGraph& schedule, const Step& step, BufferBytes& read, BufferBytes& written) {
  Types types;
  Traffic traffic;
  for (const auto& [buffer, view] : step.operands) {
    types.push_back({view.shape, schedule.buffers[buffer].type.dtype});
    traffic.operands.push_back(distinct_elements(view.shape, view.strides) * size_of(types.back().dtype));
  }
  for (const TensorType& result : step.call->results) traffic.results.push_back(result.byte_count());
  const bool is_in_place = !step.operands.empty() && step.results[0] != kNoBuffer &&
                           schedule.buffers[step.operands[0].buffer].place == schedule.buffers[step.results[0]].place;
  traffic.narrow(*step.call, types, is_in_place);
  for (size_t index = 0; index < types.size(); ++index) read.add(step.operands[index].buffer, traffic.operands[index]);
  for (size_t index = step.keeps_result ? 0 : 1; index < step.results.size(); ++index)
    if (step.results[index] != kNoBuffer) written.add(step.results[index], traffic.results[index]);
}

void count_kernel(const Kernel& kernel, bool is_epilogue, BufferBytes& read, BufferBytes& written) {
  const auto add = [&](BufferBytes& bytes, const Access& access, const Strides& moved_by = {}) {
    bytes.add(access.buffer, distinct_elements(kernel.domain, access.strides, moved_by) * size_of(access.dtype));
  };
  for (const Instruction& instruction : std::span(kernel.instructions).subspan(is_epilogue ? 1 : 0)) {
    if (instruction.opcode == Opcode::Load) add(read, kernel.accesses[instruction.access]);
    if (instruction.opcode == Opcode::Store) add(written, kernel.accesses[instruction.access]);
    if (instruction.opcode != Opcode::Gather) continue;
    const Access& indices = kernel.accesses[kernel.lookups[instruction.lookup].index_access];
    add(read, indices);
    add(read, kernel.accesses[instruction.access], indices.strides);
  }
}

/// Of what a value is a view of, where that is less.
size_t stored_bytes(const Graph& graph, ValueId id) {
  size_t bytes = graph.type(id).byte_count();
  while (op_of(graph.nodes()[id.node]).op_class == OpClass::View) {
    id = graph.nodes()[id.node].operands[0];
    bytes = std::min(bytes, graph.type(id).byte_count());
  }
  const OpKind source = graph.nodes()[id.node].kind;
  return source == OpKind::Fill || source == OpKind::Iota ? 0 : bytes;
}

}  // namespace

double convolution_flops(OpKind kind, const WindowAttributes& window, const Types& operands, const Shape& result) {
  const Shape& x = kind == OpKind::ConvBackwardInput ? result : operands[0].shape;
  const Shape& y = kind == OpKind::Conv ? result : operands[kind == OpKind::ConvBackwardWeight ? 1 : 0].shape;
  const int64_t fan_in = x[window.channel_axis()] / window.groups;
  return 2.0 * y.element_count() * Shape(window.window).element_count() * fan_in;
}

double least_flops(const Node& node, const Types& operands) {
  if (const auto* convolution = find_attributes<ConvolutionAttributes>(node))
    return convolution_flops(convolution->kind, convolution->window, operands, node.results[0].shape);
  if (const auto* attention = find_attributes<AttentionAttributes>(node)) {
    return op_of(OpKind::Attention).flops(node, operands) *
           visible_share(*attention, operands[0].shape[1], operands[1].shape[1]);
  }
  if (const auto* cached = find_attributes<CachedAttentionAttributes>(node)) {
    const Shape& q = operands[kQueries].shape;
    const AttentionAttributes causal{.left = cached->window.value_or(q[1]) - 1, .right = 0};
    return 4.0 * q.element_count() * q[1] * visible_share(causal, q[1], q[1]);
  }
  return op_of(node).flops ? op_of(node).flops(node, operands) : 0;
}

size_t least_bytes(const ScheduledGraph& schedule, const Step& step) {
  BufferBytes read(schedule), written(schedule);
  if (step.call) count_call(schedule, step, read, written);
  if (step.kernel) count_kernel(*step.kernel, step.call != nullptr, read, written);
  return read.total() + written.total();
}

Plan::Step describe_node_as_step(const Graph& graph, const Node& node, std::string kernel) {
  Plan::Step step{.kernel = std::move(kernel), .operands = operand_types(graph, node), .results = node.results};
  if (!node.name.empty()) step.nodes.push_back(node.name);
  step.flops = least_flops(node, step.operands);
  if (const OpClass op_class = op_of(node).op_class; op_class == OpClass::View || op_class == OpClass::Source)
    return step;
  Traffic traffic;
  for (auto operand = node.operands.begin(); operand != node.operands.end(); ++operand) {
    const bool is_repeated = std::find(node.operands.begin(), operand, *operand) != operand;
    traffic.operands.push_back(is_repeated ? 0 : stored_bytes(graph, *operand));
  }
  for (const TensorType& result : node.results) traffic.results.push_back(result.byte_count());
  traffic.narrow(node, step.operands, /*is_in_place=*/false);
  for (const size_t bytes : traffic.operands) step.bytes += bytes;
  for (const size_t bytes : traffic.results) step.bytes += bytes;
  return step;
}

}  // namespace cotan
