// Importers for activations and the softmax family.
#include "formats/onnx/import/ops/losses.h"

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

constexpr Importer kImporters[] = {
    {"Celu", celu, "x", "alpha"},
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
