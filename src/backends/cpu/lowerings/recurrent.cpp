// Recurrent layers as calls of `Recurrence`. Frozen weights are packed once, and others at the start of each pass.
#include "backends/cpu/lowerings/recurrent.h"

#include "backends/cpu/kernels/recurrence.h"
#include "backends/cpu/lowerings/families.h"

namespace cotan::cpu {
namespace {

RecurrenceShape shape_of(const Node& node, const Shape& first, const Shape& weights) {
  return {.layer = attributes<RecurrentAttributes>(node),
          .sizes = recurrent_sizes(first, weights),
          .is_backward = node.kind == OpKind::RecurrentBackward};
}

Routine lower_pass(const Site& site, const RecurrenceShape& shape, bool is_packed) {
  const OpKind kind = shape.is_backward ? OpKind::RecurrentBackward : OpKind::Recurrent;
  const bool has_lengths = site.operands.size() > lengths_operand(kind);
  const Recurrence recurrence(shape, is_packed, site.threads);
  const int64_t packed_floats = is_packed ? 0 : round_up(recurrence.packed_floats(), kCacheLineBytes);
  const auto run = [=](const Invocation& call) {
    auto* const scratch = static_cast<float*>(call.scratch);
    if (!is_packed) recurrence.pack(call.operand(kRecurrentWeights), scratch);
    const float* const packed = is_packed ? call.operand(kRecurrentWeights) : scratch;
    const int32_t* const lengths = has_lengths ? call.operand<int32_t>(lengths_operand(kind)) : nullptr;
    if (shape.is_backward) {
      recurrence.run({.record = call.operand(0),
                      .packed = packed,
                      .cotangent = call.operand(kRecurrentCotangent),
                      .lengths = lengths,
                      .d_inputs = call.result(0),
                      .d_initial = call.result(1),
                      .d_products = call.result(shape.layer.cell == RecurrentCell::Gru ? 2 : 0)},
                     scratch + packed_floats);
    } else {
      recurrence.run({.inputs = call.operand(0),
                      .packed = packed,
                      .biases = call.operand(kRecurrentBiases),
                      .initial = call.operand(kRecurrentInitial),
                      .lengths = lengths,
                      .states = call.result(0),
                      .record = call.result(1)},
                     scratch + packed_floats);
    }
  };
  return {to_string(kind), packed_floats * sizeof(float) + recurrence.scratch_bytes(), run};
}

Routine lower_recurrent(const Site& site) {
  return lower_pass(site, shape_of(site.node, site.operands[0].shape, site.operands[kRecurrentWeights].shape), false);
}

uint32_t optional_results_of(OpKind kind) { return kind == OpKind::Recurrent ? 0b10 : 0; }

Value emit_weight_packing(const Value& weights, const RecurrenceShape& shape) {
  const auto lower = [shape](const Site& site) -> Routine {
    return {"pack recurrent weights", 0, [shape, threads = site.threads](const Invocation& call) {
              pack_recurrence(shape, call.operand(0), call.result(), threads);
            }};
  };
  const auto unpack = [shape](const void* const* results, void* const* operands) {
    unpack_recurrence(shape, static_cast<const float*>(results[0]), static_cast<float*>(operands[0]));
  };
  return emit_packing(shape.is_backward ? "recurrent backward" : "recurrent", weights, packed_recurrence_floats(shape),
                      {.lower = lower, .unpack = unpack});
}

Values specialize_recurrent(const Application& op, const std::vector<bool>& frozen, int /*threads*/) {
  if (!frozen[kRecurrentWeights]) return {};
  const RecurrenceShape shape = shape_of(op.node, op[0].shape(), op[kRecurrentWeights].shape());
  Values operands = op.operands;
  operands[kRecurrentWeights] = emit_weight_packing(op[kRecurrentWeights], shape);
  const Lowering lowering{.lower = [shape](const Site& site) { return lower_pass(site, shape, true); },
                          .optional_results = optional_results_of(op.node.kind),
                          .flops = op_of(op.node).flops(op.node, {op[0].type(), op[kRecurrentWeights].type()})};
  return emit_step(fmt::format("packed {} {}", op.node.kind, describe(shape.layer)), lowering, operands,
                   op.node.results);
}

}  // namespace

std::vector<Lowering> recurrent_lowerings() {
  std::vector<Lowering> lowerings;
  for (const OpKind kind : {OpKind::Recurrent, OpKind::RecurrentBackward}) {
    lowerings.push_back({.kind = kind,
                         .lower = lower_recurrent,
                         .accepts = takes_floats,
                         .optional_results = optional_results_of(kind),
                         .specialize = specialize_recurrent});
  }
  return lowerings;
}

}  // namespace cotan::cpu
