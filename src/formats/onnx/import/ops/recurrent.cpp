// Importers for RNN, GRU and LSTM. The input's product is one matmul for all steps, and the steps are unrolled.
#include "formats/onnx/import/ops/quantization.h"

namespace cotan::onnx {
namespace {

constexpr int64_t kMaxLength = 32768;  // each step adds some thirty nodes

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

using Step = Values (*)(const Cell& cell, const Value& input, const Values& state);

/// Gives the hidden values of all steps, [length, batch, width], and then the last state.
Values unroll(const Cell& cell, Step step, const Value& inputs, Values state, bool is_reversed) {
  const Call& op = cell.op;
  const int64_t length = inputs.shape()[0];
  Values hidden(length);
  for (int64_t i = 0; i < length; ++i) {
    const int64_t time = is_reversed ? length - 1 - i : i;
    const Values next = step(cell, squeeze(slice(inputs, 0, {time, time + 1}), {0}), state);
    const Value is_active = op.has_input(kLengths) ? unsqueeze(op.of_rank(kLengths, 1), {1}) > time : Value();
    hidden[time] = is_active ? where(is_active, next[0], 0) : next[0];
    for (size_t j = 0; j < state.size(); ++j) state[j] = is_active ? where(is_active, next[j], state[j]) : next[j];
  }
  state.insert(state.begin(), length > 0 ? stack(hidden) : cell.gates(inputs, 0));
  return state;
}

Values recurrent_layer(const Call& op, Step step, int64_t gates, const Strings& default_functions) {
  const bool is_batch_first = op.flag("layout");
  const auto batch_second = [&](const Value& x) { return is_batch_first ? transpose(x, {1, 0, 2}) : x; };
  const Value x = batch_second(op.of_rank(kX, 3));
  if (x.shape()[0] > kMaxLength) op.refuse(fmt::format("the sequence is longer than the limit, {}", kMaxLength));
  const size_t mode = op.choice("direction", {"forward", "reverse", "bidirectional"});
  const int64_t directions = mode == 2 ? 2 : 1, width_axis = is_quantized(op) ? 1 : 2;
  const Shape recurrence = op.of_rank(kStateWeights, 3).shape();
  const int64_t width = recurrence[width_axis];
  op.check(recurrence == Shape{directions, gates * width, gates * width}.with(width_axis, width) &&
               op.integer("hidden_size", width) == width,
           "the recurrence weights are {}", recurrence);
  const std::vector<Function> functions = read_functions(op, default_functions, directions);

  const size_t states = step == lstm_step ? 2 : 1;
  std::vector<Values> results(1 + states);
  for (int64_t direction = 0; direction < directions; ++direction) {
    const auto own = [&](const Value& all) { return of_direction(all, direction); };
    const Values biases = op.has_input(kBias) ? split(own(op[kBias]), {gates * width, gates * width}) : Values(2);
    const Cell cell{op,
                    width,
                    std::span(functions).subspan(direction * default_functions.size()),
                    {op, kStateWeights, kStateScale, direction},
                    biases[1],
                    own(op.optional(kPeepholes))};
    Values state;
    for (size_t input = kInitialHidden; input < kInitialHidden + states; ++input) {
      state.push_back(op.has_input(input) ? own(batch_second(op[input]))
                                          : op.graph.full({x.shape()[1], width}, 0, x.dtype()));
    }
    const Value inputs = add_optional(Weights(op, kInputWeights, kInputScale, direction).apply(op, x), biases[0]);
    const Values ends = unroll(cell, step, inputs, state, mode == 1 || direction == 1);
    for (size_t i = 0; i < ends.size(); ++i) results[i].push_back(ends[i]);
  }
  Values outputs = {is_batch_first ? transpose(stack(results[0], 1), {2, 0, 1, 3}) : stack(results[0], 1)};
  for (size_t i = 1; i < results.size(); ++i) outputs.push_back(batch_second(stack(results[i])));
  return outputs;
}

Values lstm(const Call& op) { return recurrent_layer(op, lstm_step, 4, {"Sigmoid", "Tanh", "Tanh"}); }

constexpr Importer kImporters[] = {
    {"DynamicQuantizeLSTM", lstm, "x w r bias lengths hidden cell peepholes w_scale w_zero r_scale r_zero",
     "activation_alpha activation_beta activations clip direction hidden_size input_forget", kMicrosoftDomain},
    {"GRU", [](const Call& op) { return recurrent_layer(op, gru_step, 3, {"Sigmoid", "Tanh"}); },
     "x w r bias lengths hidden",
     "activation_alpha activation_beta activations clip direction hidden_size layout linear_before_reset "
     "output_sequence"},
    {"LSTM", lstm, "x w r bias lengths hidden cell peepholes",
     "activation_alpha activation_beta activations clip direction hidden_size input_forget layout output_sequence"},
    {"RNN", [](const Call& op) { return recurrent_layer(op, rnn_step, 1, {"Tanh"}); }, "x w r bias lengths hidden",
     "activation_alpha activation_beta activations clip direction hidden_size layout output_sequence"},
};

}  // namespace

Importers recurrent_importers() { return kImporters; }

}  // namespace cotan::onnx
