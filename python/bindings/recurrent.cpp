// The layers of cotan/recurrent.h.
#include <cotan/recurrent.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>

#include "conversions.h"

namespace bindings {
namespace {

using OptionalValue = const std::optional<Value>&;
using Layer = RecurrentOutputs (*)(const Value&, const Values&, const RecurrentOptions&);

void bind_without_cell(nb::module_& module, const char* name, Layer layer, const char* doc) {
  module.def(
      name,
      [layer](const Value& x, const Values& weights, const Values& reverse_weights, OptionalValue hidden,
              OptionalValue lengths, bool batch_first) {
        const RecurrentOutputs outputs = layer(x, weights,
                                               {.reverse_weights = reverse_weights,
                                                .hidden = hidden.value_or(Value()),
                                                .lengths = lengths.value_or(Value()),
                                                .batch_first = batch_first});
        return std::pair(outputs.y, outputs.hidden);
      },
      "x"_a, "weights"_a, nb::kw_only(), "reverse_weights"_a = Values(), "hidden"_a = nb::none(),
      "lengths"_a = nb::none(), "batch_first"_a = false, doc);
}

}  // namespace

void bind_recurrent(nb::module_& module) {
  module.def(
      "lstm",
      [](const Value& x, const Values& weights, const Values& reverse_weights, OptionalValue hidden, OptionalValue cell,
         OptionalValue lengths, bool batch_first) {
        const RecurrentOutputs outputs = lstm(x, weights,
                                              {.reverse_weights = reverse_weights,
                                               .hidden = hidden.value_or(Value()),
                                               .cell = cell.value_or(Value()),
                                               .lengths = lengths.value_or(Value()),
                                               .batch_first = batch_first});
        return std::tuple(outputs.y, outputs.hidden, outputs.cell);
      },
      "x"_a, "weights"_a, nb::kw_only(), "reverse_weights"_a = Values(), "hidden"_a = nb::none(), "cell"_a = nb::none(),
      "lengths"_a = nb::none(), "batch_first"_a = false,
      "One layer on x [T, B, I]. Gives y [T, B, D * H], and the last `hidden` and `cell`, each [D, B, H].\n"
      "`weights` are PyTorch's weight_ih and weight_hh, and optionally bias_ih and bias_hh. `reverse_weights` add a\n"
      "second direction. From its entry in `lengths` on, a row's state stands still and its y is zero.");
  bind_without_cell(module, "gru", gru, "Like `lstm`, for a GRU. Gives y and the last `hidden`.");
  bind_without_cell(module, "rnn", rnn, "Like `lstm`, for a plain layer with tanh. Gives y and the last `hidden`.");
}

}  // namespace bindings
