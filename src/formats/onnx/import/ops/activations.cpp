// Importers for activations, the softmax family and dropout.
#include "formats/onnx/import/ops/losses.h"
#include "transforms/passes.h"
#include "transforms/training_mode.h"

namespace cotan::onnx {
namespace {

/// Before opset 13 these ops treat all axes from `axis` on as one.
Value along_rows(const Call& op, Value (*function)(const Value&, int64_t axis)) {
  const Value& x = op[0];
  if (op.opset >= 13) return function(x, op.axis(x.rank(), -1));
  const int64_t axis = op.axis(x.rank(), std::min(1, x.rank() - 1));
  return reshape_like(function(flatten(x, axis), axis), x);
}

Value hardmax(const Value& x, int64_t axis) {
  return cast(equal(argmax(x, axis, {.keep_dims = true}), x.graph().iota(x.shape(), axis)), x.dtype());
}

Value selu(const Call& op) {
  return elu(op[0], op.real("alpha", 1.67326319217681884765625)) * op.real("gamma", 1.05070102214813232421875);
}

Value shrink(const Call& op) {
  const Value x = is_float(op[0].dtype()) ? op[0] : cast(op[0], DType::F64);
  const double bias = op.real("bias", 0), threshold = op.real("lambd", 0.5);
  return cast(where(x < -threshold, x + bias, where(x > threshold, x - bias, 0)), op[0].dtype());
}

Value celu(const Call& op) {
  const double alpha = op.real("alpha", 1);
  return cast(elu(widen(op[0]) / alpha) * alpha, op[0].dtype());
}

Value gelu_of(const Call& op, const Value& x) {
  return op.choice("approximate", {"none", "tanh"}) ? gelu_tanh(x) : gelu(x);
}

Value swish(const Call& op) {
  const double alpha = op.real("alpha", 1);
  return alpha == 1 ? silu(op[0]) : op[0] * sigmoid(op[0] * alpha);
}

/// As a layer, it drops in a trainer's steps and nowhere else, whichever mode the file was exported in. Only a mode
/// that is an input of the model has the last word.
bool drops(const Call& op) {
  const bool is_step = is_training(op.graph) && !mode_of(op.graph).pinned;
  const bool is_mode_fed = op.has_input(2) && !constant_value(op[2]);
  if (!is_mode_fed) return is_step;
  if (op.known_int(2) == 0 || (op.has_input(1) && op.known(1).item<double>() == 0)) return false;
  if (!is_step) op.refuse("training mode needs a random state, which only a Trainer has; feed it false");
  return true;
}

Values dropout_node(const Call& op) {
  const Value& x = op[0];
  const DType mask_type = op.opset < 10 ? x.dtype() : DType::Bool;
  if (!drops(op)) return {x, op.wants_output(1) ? op.graph.full(x.shape(), 1, mask_type) : Value()};
  const double rate = op.has_input(1) ? op.known(1).item<double>() : op.real("ratio", 0.5);
  const Value key = random_key(op.graph, op.node.display_name());
  const Value kept = op.wants_output(1) ? cast(dropout(full_like(x, 1), rate, key) > 0, mask_type) : Value();
  return {dropout(x, rate, key), kept};
}

constexpr Importer kImporters[] = {
    {"Celu", celu, "x", "alpha"},
    {"Dropout", dropout_node, "x ratio training_mode", "is_test=1 ratio seed"},
    {"Elu", [](const Call& op) { return elu(op[0], op.real("alpha", 1)); }, "x", "alpha"},
    {"GeGLU", [](const Call& op) { return cast(gelu_of(op, widen(op[0])) * widen(op[1]), op[0].dtype()); }, "gate x",
     "approximate"},
    {"Gelu", [](const Call& op) { return gelu_of(op, op[0]); }, "x", "approximate"},
    {"HardSigmoid",
     [](const Call& op) {
       return activation(Activation::HardSigmoid, op[0], {op.real("alpha", 0.2), op.real("beta", 0.5)});
     },
     "x", "alpha beta"},
    {"HardSwish", [](const Call& op) { return hard_swish(op[0]); }},
    {"Hardmax", [](const Call& op) { return along_rows(op, hardmax); }, "x", "axis"},
    {"LeakyRelu", [](const Call& op) { return leaky_relu(op[0], op.real("alpha", 0.01)); }, "x", "alpha"},
    {"LogSoftmax", [](const Call& op) { return along_rows(op, precise_log_softmax); }, "x", "axis"},
    {"Mish", [](const Call& op) { return mish(op[0]); }},
    {"PRelu", [](const Call& op) { return where(op[0] > 0, op[0], op[0] * op[1]); }, "x slope"},
    {"Relu", [](const Call& op) { return is_float(op[0].dtype()) ? relu(op[0]) : maximum(op[0], 0); }},
    {"Selu", selu, "x", "alpha gamma"},
    {"Shrink", shrink, "x", "bias lambd"},
    {"Sigmoid", [](const Call& op) { return sigmoid(op[0]); }},
    {"Softmax", [](const Call& op) { return along_rows(op, softmax); }, "x", "axis"},
    {"Softplus", [](const Call& op) { return softplus(op[0]); }},
    {"Softsign", [](const Call& op) { return softsign(op[0]); }},
    {"SwiGLU", [](const Call& op) { return swish(op) * op[1]; }, "gate x", "alpha"},
    {"Swish", swish, "x", "alpha"},
    {"ThresholdedRelu", [](const Call& op) { return where(op[0] > op.real("alpha", 1), op[0], 0); }, "x", "alpha"},
};

}  // namespace

Importers activation_importers() { return kImporters; }

}  // namespace cotan::onnx
