// Recurrent layers.
#include "ops/recurrent.h"

#include "cotan/loops.h"
#include "ops/family.h"

namespace cotan {
namespace {

using enum RecurrentCell;

/// Checks what both ops have. `blocks` is of their first operand.
RecurrentSizes check_layer(const Node& node, const Types& operands, int64_t blocks, const Check& check) {
  const auto& layer = attributes<RecurrentAttributes>(node);
  const size_t lengths = lengths_operand(node.kind);
  if (operands.size() != lengths) check_count(operands, lengths + 1, check);
  const TensorType &first = operands[0], &weights = operands[kRecurrentWeights];
  check.is_float(first);
  check(first.shape.rank() == 4 && weights.shape.rank() == 3, "it cannot take {} with the weights {}", first, weights);
  const auto [steps, rows, directions, width] = recurrent_sizes(first.shape, weights.shape);
  check(directions == 1 || (directions == 2 && !layer.reverse), "it cannot have {} directions", directions);
  check.has_type(weights, {{directions, gate_count(layer.cell) * width, width}, first.dtype}, "the weights");
  check.has_type(first, {{steps, rows, directions, blocks * width}, first.dtype}, "the steps");
  if (operands.size() > lengths) check.has_type(operands[lengths], {{rows}, DType::I32}, "the lengths");
  return {steps, rows, directions, width};
}

Types infer_recurrent(const Node& node, const Types& operands, const Check& check) {
  const RecurrentCell cell = attributes<RecurrentAttributes>(node).cell;
  const auto [steps, rows, directions, width] = check_layer(node, operands, gate_count(cell), check);
  const DType dtype = operands[0].dtype, wide = accumulator_type(dtype);
  check.has_type(operands[kRecurrentBiases], {{directions, 2, gate_count(cell) * width}, wide}, "the biases");
  check.has_type(operands[kRecurrentInitial], {{state_count(cell), rows, directions, width}, wide}, "the first state");
  return {{{steps + state_count(cell), rows, directions, width}, dtype},
          {{steps, rows, directions, record_blocks(cell) * width}, dtype}};
}

Types infer_recurrent_backward(const Node& node, const Types& operands, const Check& check) {
  const RecurrentCell cell = attributes<RecurrentAttributes>(node).cell;
  const auto [steps, rows, directions, width] = check_layer(node, operands, record_blocks(cell), check);
  const DType dtype = operands[0].dtype;
  const Shape state{state_count(cell), rows, directions, width};
  check.has_type(operands[kRecurrentCotangent], {state.with(0, steps + state[0]), dtype}, "the cotangent");
  Types results{{{steps, rows, directions, gate_count(cell) * width}, dtype}, {state, accumulator_type(dtype)}};
  if (cell == Gru) results.push_back(results[0]);
  return results;
}

double recurrent_flops(const Node& /*node*/, const Types& operands) {
  const Shape& first = operands[0].shape;
  return 2.0 * static_cast<double>(first[0] * first[1]) *
         static_cast<double>(operands[kRecurrentWeights].shape.element_count());
}

Value pick(const Value& x, int64_t axis, int64_t place) { return squeeze(slice(x, axis, {place, place + 1}), {axis}); }

Values blocks_of(const Value& x, int64_t count) { return split(x, Ints(count, x.shape()[-1] / count), -1); }

/// What a step gives: the next state, and its place of each stacked result.
using Stepped = std::pair<Values, Values>;

/// Stacks the hidden value and the record.
Stepped advance(RecurrentCell cell, const Value& input, const Value& product, const Values& state) {
  if (cell == Tanh || cell == Relu) {
    const Value hidden = cell == Tanh ? tanh(input + product) : relu(input + product);
    return {{hidden}, {hidden, hidden}};
  }
  if (cell == Gru) {
    const Values given = blocks_of(input, 3), recalled = blocks_of(product, 3);
    const Value keep = sigmoid(given[0] + recalled[0]), reset = sigmoid(given[1] + recalled[1]);
    const Value candidate = tanh(given[2] + reset * recalled[2]);
    const Value hidden = (1 - keep) * candidate + keep * state[0];
    return {{hidden}, {hidden, concat({keep, reset, candidate, recalled[2], state[0]}, -1)}};
  }
  const Values sums = blocks_of(input + product, 4);
  const Value admit = sigmoid(sums[0]), show = sigmoid(sums[1]), retain = sigmoid(sums[2]), candidate = tanh(sums[3]);
  const Value memory = retain * state[1] + admit * candidate, hidden = show * tanh(memory);
  return {{hidden, memory}, {hidden, concat({admit, show, retain, candidate, state[1]}, -1)}};
}

/// Takes the cotangent of a state back by one step, but for the share that goes through the weights. Stacks the
/// cotangent of the input, and then that of the product if it is another.
Stepped retreat(RecurrentCell cell, const Value& record, const Values& cotangents) {
  const Value& d_hidden = cotangents[0];
  if (cell == Tanh) return {{Value()}, {d_hidden * (1 - record * record)}};
  if (cell == Relu) return {{Value()}, {where(record <= 0, 0, d_hidden)}};
  const Values kept = blocks_of(record, 5);
  const auto slope = [](const Value& gate) { return gate * (1 - gate); };
  if (cell == Gru) {
    const Value &keep = kept[0], &reset = kept[1], &candidate = kept[2], &recalled = kept[3], &before = kept[4];
    const Value d_candidate = d_hidden * (1 - keep) * (1 - candidate * candidate);
    const Value d_keep = d_hidden * (before - candidate) * slope(keep), d_reset = d_candidate * recalled * slope(reset);
    return {{d_hidden * keep},
            {concat({d_keep, d_reset, d_candidate}, -1), concat({d_keep, d_reset, d_candidate * reset}, -1)}};
  }
  const Value &admit = kept[0], &show = kept[1], &retain = kept[2], &candidate = kept[3], &before = kept[4];
  const Value shown = tanh(retain * before + admit * candidate);
  const Value d_memory = cotangents[1] + d_hidden * show * (1 - shown * shown);
  const Values d_sums{d_memory * candidate * slope(admit), d_hidden * shown * slope(show),
                      d_memory * before * slope(retain), d_memory * admit * (1 - candidate * candidate)};
  return {{Value(), d_memory * retain}, {concat(d_sums, -1)}};
}

/// Scans one direction of either op, within the rows' lengths. `step` sees everything in the accumulator type.
/// Gives the last state as [S, B, H], and then what the steps stacked.
Values scan_direction(const Application& op, const ScanStep<Values, Values>& step, const Value& first_state, Values xs,
                      bool reverse) {
  const size_t lengths = lengths_operand(op.node.kind);
  const bool has_lengths = op.operands.size() > lengths;
  if (has_lengths) xs.push_back(op.graph.iota({op[0].shape()[0], 1, 1}, 0, DType::I32) < unsqueeze(op[lengths], {1}));
  const ScanStep<Values, Values> masked = [&](const Values& state, const Values& given) {
    Values wide;
    for (size_t i = 0; i + has_lengths < given.size(); ++i) wide.push_back(widen(given[i]));
    auto [next, stacked] = step(state, wide);
    for (size_t i = 0; i < next.size() && has_lengths; ++i) next[i] = where(given.back(), next[i], state[i]);
    for (Value& each : stacked) each = cast(has_lengths ? where(given.back(), each, 0) : each, op.type().dtype);
    return Stepped{next, stacked};
  };
  Values state;
  for (int64_t i = 0; i < first_state.shape()[0]; ++i) state.push_back(widen(pick(first_state, 0, i)));
  auto [last, results] = scan(masked, state, xs, {.reverse = reverse});
  results.insert(results.begin(), stack(last));
  return results;
}

/// Stacks each result of `one_direction` along axis 2.
Values for_each_direction(const Application& op, const std::function<Values(int64_t, const Value&)>& one_direction) {
  std::vector<Values> parts(op.node.results.size());
  for (int64_t direction = 0; direction < op[kRecurrentWeights].shape()[0]; ++direction) {
    const Values own = one_direction(direction, pick(op[kRecurrentWeights], 0, direction));
    for (size_t i = 0; i < parts.size(); ++i) parts[i].push_back(own[i]);
  }
  Values results;
  for (const Values& each : parts) results.push_back(stack(each, 2));
  return results;
}

Value times(const Value& wide, const Value& matrix) { return widen(matmul(cast(wide, matrix.dtype()), matrix)); }

Values decompose_recurrent(const Application& op) {
  const auto& layer = op.attributes<RecurrentAttributes>();
  return for_each_direction(op, [&](int64_t direction, const Value& weights) -> Values {
    const Value biases = pick(op[kRecurrentBiases], 0, direction), matrix = transpose(weights);
    const Value input_bias = pick(biases, 0, 0), product_bias = pick(biases, 0, 1);
    const auto step = [&](const Values& state, const Values& given) {
      return advance(layer.cell, given[0] + input_bias, times(state[0], matrix) + product_bias, state);
    };
    const Values results = scan_direction(op, step, pick(op[kRecurrentInitial], 2, direction),
                                          {pick(op[0], 2, direction)}, layer.is_reversed(direction));
    return {concat({results[1], cast(results[0], op.type().dtype)}), results[2]};
  });
}

Values decompose_recurrent_backward(const Application& op) {
  const auto& layer = op.attributes<RecurrentAttributes>();
  const int64_t steps = op[0].shape()[0];
  return for_each_direction(op, [&](int64_t direction, const Value& weights) {
    const auto step = [&](Values cotangents, const Values& given) {
      cotangents[0] = cotangents[0] + given[1];
      auto [earlier, stacked] = retreat(layer.cell, given[0], cotangents);
      earlier[0] = add_optional(earlier[0], times(stacked.back(), weights));
      return Stepped{earlier, stacked};
    };
    const Value arriving = pick(op[kRecurrentCotangent], 2, direction);
    Values results =
        scan_direction(op, step, slice(arriving, 0, {steps, {}}),
                       {pick(op[0], 2, direction), slice(arriving, 0, {0, steps})}, !layer.is_reversed(direction));
    std::swap(results[0], results[1]);
    return results;
  });
}

/// The hidden value that each step of a direction began with, as [T, B, H]. Past a row's length it is any finite one.
Value earlier_hidden(const Application& op, int64_t direction) {
  const int64_t steps = op[0].shape()[0];
  const Value hidden = slice(pick(op.results[0], 2, direction), 0, {0, steps});
  const Value first = slice(pick(op[kRecurrentInitial], 2, direction), 0, {0, std::min<int64_t>(steps, 1)});
  const Value edge = cast(first, hidden.dtype());
  if (!op.attributes<RecurrentAttributes>().is_reversed(direction)) return concat({edge, slice(hidden, 0, {0, -1})});
  Value shifted = concat({slice(hidden, 0, {1, {}}), edge});
  const size_t lengths = lengths_operand(op.node.kind);
  if (op.operands.size() == lengths) return shifted;
  return where(op.graph.iota({steps, 1, 1}, 0, DType::I32) + 1 < unsqueeze(op[lengths], {1}), shifted, edge);
}

Values recurrent_backward(const Application& op, const Value& cotangent) {
  Values operands{op.results[1], op[kRecurrentWeights], cotangent};
  if (op.operands.size() > lengths_operand(op.node.kind)) operands.push_back(op.operands.back());
  const Values results = emit_all(OpKind::RecurrentBackward, operands, op.node.attributes);
  const Value &d_inputs = results[0], &d_products = results.size() > 2 ? results[2] : d_inputs;

  const Value by_place = merge_axes(d_products, 0);
  Values d_weights;
  for (int64_t direction = 0; direction < by_place.shape()[1]; ++direction)
    d_weights.push_back(matmul(transpose(pick(by_place, 1, direction)), merge_axes(earlier_hidden(op, direction), 0)));
  const Value d_biases = stack({sum(widen(d_inputs), {0, 1}), sum(widen(d_products), {0, 1})}, 1);
  return {d_inputs, stack(d_weights), d_biases, results[1]};
}

}  // namespace

std::string describe(const RecurrentAttributes& layer) {
  constexpr const char* kCells[] = {"tanh", "relu", "gru", "lstm"};
  return fmt::format("{}{}", kCells[static_cast<size_t>(layer.cell)], layer.reverse ? " reverse" : "");
}

Ops recurrent_ops() {
  return {{.kind = OpKind::Recurrent,
           .name = "recurrent",
           .infer = infer_recurrent,
           .decompose = decompose_recurrent,
           .backward = recurrent_backward,
           .flops = recurrent_flops},
          {.kind = OpKind::RecurrentBackward,
           .name = "recurrent_backward",
           .is_backward = true,
           .infer = infer_recurrent_backward,
           .decompose = decompose_recurrent_backward,
           .flops = recurrent_flops}};
}

Value project_steps(const Value& x, const Value& weights) {
  return split_axis(matmul(x, transpose(merge_axes(weights, 0))), 2, weights.shape()[0], weights.shape()[1]);
}

RecurrentResults recurrent(const RecurrentOperands& operands, const RecurrentAttributes& layer) {
  const auto& [inputs, weights, biases, initial, lengths] = operands;
  const auto [steps, rows, directions, width] = recurrent_sizes(inputs.shape(), weights.shape());
  const Check check("recurrent", inputs);
  const auto or_zeros = [&](const Value& given, const Shape& shape, std::string_view role) {
    const TensorType type{shape, operands.inputs.dtype()};
    if (given) check.has_type(given.type(), type, role);
    return widen(given ? given : zeros(operands.inputs.graph(), type));
  };
  Values states;
  for (const Value& state : initial)
    states.push_back(transpose(or_zeros(state, {directions, rows, width}, "a first state"), {1, 0, 2}));
  Values all{inputs, weights, or_zeros(biases, {directions, 2, weights.shape()[1]}, "the biases"), stack(states)};
  if (lengths) {
    check(is_integer(lengths.dtype()), "the lengths must be integers, but are {}", lengths.type());
    all.push_back(lengths.dtype() == DType::I32
                      ? lengths
                      : cast(minimum(maximum(cast(lengths, DType::I64), 0), steps), DType::I32));
  }

  const Value both = emit_all(OpKind::Recurrent, all, make_attributes(layer))[0];
  RecurrentResults results{slice(both, 0, {0, steps})};
  for (int state = 0; state < state_count(layer.cell); ++state)
    results.last.push_back(transpose(pick(both, 0, steps + state), {1, 0, 2}));
  return results;
}

}  // namespace cotan
