// The public recurrent layers, which bring PyTorch's weights to the form that `Recurrent` takes.
#include "cotan/recurrent.h"
#include "ops/family.h"
#include "ops/recurrent.h"

namespace cotan {
namespace {

struct Layer {
  std::string_view name;
  RecurrentCell cell;
  Ints gate_order;  ///< Where PyTorch has each of the op's gates.
};

/// One direction's four tensors, with their gates in the op's order.
Values reordered(const Layer& layer, const Value& x, const Values& weights, int64_t width, const Check& check) {
  check(weights.size() == 2 || weights.size() == 4, "it takes two weights, or two and two biases, but got {} values",
        weights.size());
  constexpr std::string_view kRoles[] = {"weight_ih", "weight_hh", "bias_ih", "bias_hh"};
  const int64_t gates = gate_count(layer.cell), sums = gates * width;
  const Shape shapes[] = {{sums, x.shape()[2]}, {sums, width}, {sums}, {sums}};
  Values tensors;
  for (size_t i = 0; i < weights.size(); ++i) {
    check.has_type(weights[i].type(), {shapes[i], x.dtype()}, kRoles[i]);
    const Values theirs = split(weights[i], Ints(gates, width));
    Values ours;
    for (const int64_t gate : layer.gate_order) ours.push_back(theirs[gate]);
    tensors.push_back(concat(ours));
  }
  if (weights.size() == 2) tensors.resize(4, x.graph().full({sums}, 0, x.dtype()));
  return tensors;
}

RecurrentOutputs build_layer(const Layer& layer, const Value& x, const Values& weights,
                             const RecurrentOptions& options) {
  const Check check(layer.name, x);
  check(x.rank() == 3, "x must be {}, but is {}", options.batch_first ? "[B,T,I]" : "[T,B,I]", x.shape());
  check(weights.size() > 1 && weights[1].rank() == 2, "the second of its weights must be the matrix weight_hh");
  const bool has_cell = layer.cell == RecurrentCell::Lstm;
  check(has_cell || !options.cell, "only an LSTM has a cell state");
  const auto swapped = [&](const Value& steps) { return options.batch_first ? transpose(steps, {1, 0, 2}) : steps; };

  Values input_weights, hidden_weights, biases;
  for (const Values* direction : {&weights, &options.reverse_weights}) {
    if (direction->empty()) continue;
    const Values tensors = reordered(layer, x, *direction, weights[1].shape()[1], check);
    input_weights.push_back(tensors[0]);
    hidden_weights.push_back(tensors[1]);
    biases.push_back(stack({tensors[2], tensors[3]}));
  }
  const auto [hidden, last] =
      recurrent({.inputs = project_steps(swapped(x), stack(input_weights)),
                 .weights = stack(hidden_weights),
                 .biases = stack(biases),
                 .initial = has_cell ? Values{options.hidden, options.cell} : Values{options.hidden},
                 .lengths = options.lengths},
                {.cell = layer.cell});
  return {.y = swapped(merge_axes(hidden, 2)), .hidden = last[0], .cell = has_cell ? last[1] : Value()};
}

}  // namespace

RecurrentOutputs lstm(const Value& x, const Values& weights, const RecurrentOptions& options) {
  return build_layer({"lstm", RecurrentCell::Lstm, {0, 3, 1, 2}}, x, weights, options);
}

RecurrentOutputs gru(const Value& x, const Values& weights, const RecurrentOptions& options) {
  return build_layer({"gru", RecurrentCell::Gru, {1, 0, 2}}, x, weights, options);
}

RecurrentOutputs rnn(const Value& x, const Values& weights, const RecurrentOptions& options) {
  return build_layer({"rnn", RecurrentCell::Tanh, {0}}, x, weights, options);
}

}  // namespace cotan
