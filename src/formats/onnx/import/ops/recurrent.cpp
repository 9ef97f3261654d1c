// Importers for RNN, GRU and LSTM. The input's product is one matmul for all steps. The steps of a usual layer are a
// `Recurrent`, and those of any other a `scan`.
#include "ops/recurrent.h"

#include "cotan/loops.h"
#include "formats/onnx/import/ops/quantization.h"

namespace cotan::onnx {
namespace {

// clang-format off
enum Input : size_t { kX, kInputWeights, kStateWeights, kBias, kLengths, kInitialHidden, kInitialCell, kPeepholes,
                      kInputScale, kInputZero, kStateScale, kStateZero };
// clang-format on

struct Function {
  std::string_view name;  ///< In lower case. Exporters write either, and ONNX Runtime takes both.
  Value (*apply)(const Value& x, double alpha, double beta);
  std::optional<double> alpha, beta;  ///< The defaults, for a function that has them.

  Value operator()(const Value& x) const { return apply(x, alpha.value_or(0), beta.value_or(0)); }
};

template <Value (*function)(const Value&)>
Value plain(const Value& x, double /*alpha*/, double /*beta*/) {
  return function(x);
}

constexpr Function kFunctions[] = {
    {"sigmoid", plain<sigmoid>},
    {"tanh", plain<tanh>},
    {"relu", plain<relu>},
    {"softsign", plain<softsign>},
    {"softplus", plain<softplus>},
    {"elu", [](const Value& x, double alpha, double) { return elu(x, alpha); }, 1},
    {"leakyrelu", [](const Value& x, double alpha, double) { return leaky_relu(x, alpha); }, 0.01},
    {"thresholdedrelu", [](const Value& x, double alpha, double) { return where(x > alpha, x, 0); }, 1},
    {"affine", [](const Value& x, double alpha, double beta) { return x * alpha + beta; }, 1, 0},
    {"scaledtanh", [](const Value& x, double alpha, double beta) { return tanh(x * beta) * alpha; }, 1, 1},
    {"hardsigmoid",
     [](const Value& x, double alpha, double beta) { return activation(Activation::HardSigmoid, x, {alpha, beta}); },
     0.2, 0.5},
};

Function find_function(const Call& op, const std::string& name) {
  const auto lower = [](unsigned char letter) { return std::tolower(letter); };
  for (const Function& function : kFunctions) {
    if (std::ranges::equal(name, function.name, {}, lower)) return function;
  }
  op.refuse(fmt::format("the activation \"{}\" is not supported", name));
}

/// The activations of every direction. Those that have an alpha or a beta take them from the lists in turn.
std::vector<Function> read_functions(const Call& op, const Strings& defaults, int64_t directions) {
  Strings names = op.texts("activations");
  for (int64_t i = 0; i < directions && !op.has("activations"); ++i)
    names.insert(names.end(), defaults.begin(), defaults.end());
  op.check(names.size() >= defaults.size() * directions, "it has too few activations");
  const std::vector<float> alphas = op.reals("activation_alpha"), betas = op.reals("activation_beta");
  auto alpha = alphas.begin(), beta = betas.begin();
  std::vector<Function> functions;
  for (const std::string& name : names) {
    Function& function = functions.emplace_back(find_function(op, name));
    if (function.alpha && alpha != alphas.end()) function.alpha = *alpha++;
    if (function.beta && beta != betas.end()) function.beta = *beta++;
  }
  return functions;
}

/// The part of a tensor that belongs to one direction. Null for null.
Value of_direction(const Value& all, int64_t direction) {
  return all ? squeeze(slice(all, 0, {direction, direction + 1}), {0}) : all;
}

bool is_quantized(const Call& op) { return op.node.op_type == "DynamicQuantizeLSTM"; }

/// A matrix [inputs, gates * width]. With a scale it is of 8 bits, and what it multiplies is quantized to fit.
struct Weights {
  Value matrix, scale, zero;

  Weights(const Call& op, Input input, Input scales, int64_t direction) : matrix(of_direction(op[input], direction)) {
    if (is_quantized(op)) {
      scale = of_direction(op[scales], direction);
      zero = of_direction(op[scales + 1], direction);
    } else {
      matrix = transpose(matrix);
    }
  }
  Value apply(const Call& op, const Value& x) const {
    return scale ? dynamic_product(op, x, {matrix, zero}, scale) : matmul(x, matrix);
  }
};

/// One direction of a layer.
struct Cell {
  const Call& op;
  int64_t width;
  std::span<const Function> functions;
  Weights weights;
  Value bias;  ///< Of the state's product, or null.
  Value peepholes;

  Value gates(const Value& all, int64_t first, int64_t count = 1) const {
    return all ? slice(all, -1, {first * width, (first + count) * width}) : Value();
  }
  Value activate(size_t function, const Value& x) const {
    return functions[function](op.has("clip") ? clip(x, -op.real("clip"), op.real("clip")) : x);
  }
  Value project(const Value& hidden) const { return add_optional(weights.apply(op, hidden), bias); }
};

// Each takes the input's product for one step and the state, the hidden value first, and gives the new state.

Values rnn_step(const Cell& cell, const Value& input, const Values& state) {
  return {cell.activate(0, input + cell.project(state[0]))};
}

Values gru_step(const Cell& cell, const Value& input, const Values& state) {
  const Value& hidden = state[0];
  const auto project = [&](const Value& x, int64_t first, int64_t count) {
    return add_optional(matmul(x, cell.gates(cell.weights.matrix, first, count)), cell.gates(cell.bias, first, count));
  };
  const bool resets_late = cell.op.integer("linear_before_reset", 0) != 0;
  const Value projected = resets_late ? cell.project(hidden) : project(hidden, 0, 2);
  const Value both = cell.activate(0, cell.gates(input, 0, 2) + cell.gates(projected, 0, 2));
  const Value keep = cell.gates(both, 0), reset = cell.gates(both, 1);
  const Value recalled = resets_late ? reset * cell.gates(projected, 2) : project(reset * hidden, 2, 1);
  return {(1 - keep) * cell.activate(1, cell.gates(input, 2) + recalled) + keep * hidden};
}

Values lstm_step(const Cell& cell, const Value& input, const Values& state) {
  const Value all = input + cell.project(state[0]);
  const auto gate = [&](int64_t index, const Value& memory) {
    const Value own = cell.gates(all, index);
    return cell.activate(0, cell.peepholes ? own + cell.gates(cell.peepholes, index) * memory : own);
  };
  const Value admit = gate(0, state[1]);
  const Value retain = cell.op.flag("input_forget") ? 1 - admit : gate(2, state[1]);
  const Value memory = retain * state[1] + admit * cell.activate(1, cell.gates(all, 3));
  return {gate(1, memory) * cell.functions[2](memory), memory};
}

/// One of ONNX's three ops.
struct Kind {
  RecurrentCell cell;
  Values (*step)(const Cell& cell, const Value& input, const Values& state);
  Strings functions;  ///< By default.
};

/// A node's inputs, with the batch second.
struct Layer {
  const Call& op;
  const Kind& kind;
  Value x;
  Values initial;  ///< Each is null for zeros.
  Value lengths;
  std::vector<Function> functions;
  int64_t directions, width;
  bool reverse;
};

/// The cell that `Recurrent` has for the layer, if it has one.
std::optional<RecurrentCell> usual_cell(const Layer& layer) {
  const Call& op = layer.op;
  if (is_quantized(op) || op.has("clip") || op.has_input(kPeepholes) || op.flag("input_forget")) return std::nullopt;
  if (layer.kind.cell == RecurrentCell::Gru && !op.flag("linear_before_reset")) return std::nullopt;
  const auto has_functions = [&](const Strings& names) {
    for (size_t i = 0; i < names.size() * layer.directions; ++i)
      if (layer.functions[i].name != names[i % names.size()]) return false;
    return true;
  };
  if (layer.kind.cell == RecurrentCell::Tanh && has_functions({"relu"})) return RecurrentCell::Relu;
  return has_functions(layer.kind.functions) ? std::optional(layer.kind.cell) : std::nullopt;
}

RecurrentResults run_usual(const Layer& layer, RecurrentCell cell) {
  const Call& op = layer.op;
  const int64_t sums = gate_count(cell) * layer.width;
  return recurrent({.inputs = project_steps(layer.x, op[kInputWeights]),
                    .weights = op[kStateWeights],
                    .biases = op.has_input(kBias) ? reshape_to(op[kBias], {layer.directions, 2, sums}) : Value(),
                    .initial = layer.initial,
                    .lengths = layer.lengths},
                   {.cell = cell, .reverse = layer.reverse});
}

/// Gives the last state, and the hidden values of all steps, [length, batch, width].
std::pair<Values, Values> scan_direction(const Layer& layer, int64_t direction) {
  const Call& op = layer.op;
  const auto own = [&](const Value& all) { return of_direction(all, direction); };
  const int64_t sums = gate_count(layer.kind.cell) * layer.width;
  const Values biases = op.has_input(kBias) ? split(own(op[kBias]), {sums, sums}) : Values(2);
  const Cell cell{.op = op,
                  .width = layer.width,
                  .functions = std::span(layer.functions).subspan(direction * layer.kind.functions.size()),
                  .weights = {op, kStateWeights, kStateScale, direction},
                  .bias = biases[1],
                  .peepholes = own(op.optional(kPeepholes))};
  Values first;
  for (const Value& state : layer.initial)
    first.push_back(state ? own(state) : op.graph.full({layer.x.shape()[1], layer.width}, 0, layer.x.dtype()));
  Values xs{add_optional(Weights(op, kInputWeights, kInputScale, direction).apply(op, layer.x), biases[0])};
  if (layer.lengths)
    xs.push_back(op.graph.iota({layer.x.shape()[0], 1, 1}, 0, layer.lengths.dtype()) < unsqueeze(layer.lengths, {1}));

  const ScanStep<Values, Values> step = [&](const Values& state, const Values& given) -> std::pair<Values, Values> {
    Values next = layer.kind.step(cell, given[0], state);
    if (!layer.lengths) return {next, {next[0]}};
    const Value &is_active = given[1], shown = where(is_active, next[0], 0);
    for (size_t i = 0; i < next.size(); ++i) next[i] = where(is_active, next[i], state[i]);
    return {next, {shown}};
  };
  return scan(step, first, xs, {.reverse = layer.reverse || direction == 1});
}

RecurrentResults run_unusual(const Layer& layer) {
  Values hidden;
  std::vector<Values> last(layer.initial.size());
  for (int64_t direction = 0; direction < layer.directions; ++direction) {
    const auto [state, steps] = scan_direction(layer, direction);
    hidden.push_back(steps[0]);
    for (size_t i = 0; i < last.size(); ++i) last[i].push_back(state[i]);
  }
  RecurrentResults results{stack(hidden, 2)};
  for (const Values& state : last) results.last.push_back(stack(state));
  return results;
}

/// Gives the width.
int64_t check_weights(const Call& op, const Shape& x, int64_t directions, int64_t gates) {
  const auto expected = [&](int64_t sums, int64_t depth) {
    return is_quantized(op) ? Shape{directions, depth, sums} : Shape{directions, sums, depth};
  };
  const Shape recurrence = op.of_rank(kStateWeights, 3).shape();
  const int64_t width = recurrence[is_quantized(op) ? 1 : 2], sums = gates * width;
  op.check(recurrence == expected(sums, width) && op.integer("hidden_size", width) == width,
           "the recurrence weights are {}", recurrence);
  op.check(op[kInputWeights].shape() == expected(sums, x[2]), "the input weights must be {}, but are {}",
           expected(sums, x[2]), op[kInputWeights].shape());
  if (op.has_input(kBias))
    op.check(op[kBias].shape() == Shape{directions, 2 * sums}, "the biases are {}", op[kBias].shape());
  return width;
}

Values recurrent_layer(const Call& op, const Kind& kind) {
  const bool is_batch_first = op.flag("layout");
  const auto batch_second = [&](const Value& x) { return x && is_batch_first ? transpose(x, {1, 0, 2}) : x; };
  const Value x = batch_second(op.of_rank(kX, 3));
  const size_t mode = op.choice("direction", {"forward", "reverse", "bidirectional"});
  const int64_t directions = mode == 2 ? 2 : 1;
  Layer layer{.op = op,
              .kind = kind,
              .x = x,
              .lengths = op.has_input(kLengths) ? op.of_rank(kLengths, 1) : Value(),
              .functions = read_functions(op, kind.functions, directions),
              .directions = directions,
              .width = check_weights(op, x.shape(), directions, gate_count(kind.cell)),
              .reverse = mode == 1};
  for (int state = 0; state < state_count(kind.cell); ++state)
    layer.initial.push_back(batch_second(op.optional(kInitialHidden + state)));

  const std::optional<RecurrentCell> cell = usual_cell(layer);
  const auto [hidden, last] = cell ? run_usual(layer, *cell) : run_unusual(layer);
  Values outputs{transpose(hidden, is_batch_first ? Ints{1, 0, 2, 3} : Ints{0, 2, 1, 3})};
  for (const Value& state : last) outputs.push_back(batch_second(state));
  return outputs;
}

Values rnn(const Call& op) { return recurrent_layer(op, {RecurrentCell::Tanh, rnn_step, {"tanh"}}); }
Values gru(const Call& op) { return recurrent_layer(op, {RecurrentCell::Gru, gru_step, {"sigmoid", "tanh"}}); }
Values lstm(const Call& op) {
  return recurrent_layer(op, {RecurrentCell::Lstm, lstm_step, {"sigmoid", "tanh", "tanh"}});
}

constexpr Importer kImporters[] = {
    {"DynamicQuantizeLSTM", lstm, "x w r bias lengths hidden cell peepholes w_scale w_zero r_scale r_zero",
     "activation_alpha activation_beta activations clip direction hidden_size input_forget", kMicrosoftDomain},
    {"GRU", gru, "x w r bias lengths hidden",
     "activation_alpha activation_beta activations clip direction hidden_size layout linear_before_reset "
     "output_sequence"},
    {"LSTM", lstm, "x w r bias lengths hidden cell peepholes",
     "activation_alpha activation_beta activations clip direction hidden_size input_forget layout output_sequence"},
    {"RNN", rnn, "x w r bias lengths hidden",
     "activation_alpha activation_beta activations clip direction hidden_size layout output_sequence"},
};

}  // namespace

Importers recurrent_importers() { return kImporters; }

}  // namespace cotan::onnx
