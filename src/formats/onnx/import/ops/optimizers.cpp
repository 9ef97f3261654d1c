// Importers for the optimizers of the standard's training domain. Their inputs are the rate, the step, and then the
// weights, the gradients and each kind of state, as groups of equal length.
#include "formats/onnx/import/call.h"

namespace cotan::onnx {
namespace {

struct Update {
  Value rate, step, weight;
  Value gradient;  ///< With the weight decay added.
  Values state;
};

/// `rule` gives the new weight and then the new state.
template <size_t kStates, Values (*rule)(const Call&, const Update&)>
Values optimize(const Call& op) {
  const size_t count = (op.input_count() - 2) / (kStates + 2);
  op.check(op.input_count() >= kStates + 4 && op.input_count() == 2 + count * (kStates + 2), "it has {} inputs",
           op.input_count());
  Values outputs(count * (kStates + 1));
  for (size_t i = 0; i < count; ++i) {
    const Value& weight = op[2 + i];
    Update update{cast(op[0], weight.dtype()), cast(op[1], weight.dtype()), weight,
                  op[2 + count + i] + weight * op.real("norm_coefficient", 0)};
    for (size_t state = 0; state < kStates; ++state) update.state.push_back(op[2 + (2 + state) * count + i]);
    const Values results = rule(op, update);
    for (size_t group = 0; group <= kStates; ++group) outputs[group * count + i] = results[group];
  }
  return outputs;
}

Values momentum(const Call& op, const Update& update) {
  const double alpha = op.real("alpha");
  const Value velocity =
      update.state[0] * alpha + where(update.step > 0, update.gradient * op.real("beta"), update.gradient);
  const bool is_nesterov = op.choice("mode", {"standard", "nesterov"}) == 1;
  return {update.weight - update.rate * (is_nesterov ? update.gradient + velocity * alpha : velocity), velocity};
}

Values adagrad(const Call& op, const Update& update) {
  const Value squares = update.state[0] + update.gradient * update.gradient;
  const Value rate = update.rate / (1 + update.step * op.real("decay_factor", 0));
  return {update.weight - rate * update.gradient / (sqrt(squares) + op.real("epsilon", 1e-6)), squares};
}

Values adam(const Call& op, const Update& update) {
  const double alpha = op.real("alpha", 0.9), beta = op.real("beta", 0.999);
  const Value first = update.state[0] * alpha + update.gradient * (1 - alpha);
  const Value second = update.state[1] * beta + update.gradient * update.gradient * (1 - beta);
  const Value correction = sqrt(1 - pow(beta, update.step)) / (1 - pow(alpha, update.step));
  const Value change =
      update.rate * where(update.step > 0, correction, 1) * first / (sqrt(second) + op.real("epsilon", 1e-6));
  return {(update.weight - change) * (1 - op.real("norm_coefficient_post", 0)), first, second};
}

constexpr Importer kImporters[] = {
    {"Adagrad", optimize<1, adagrad>, "...", "decay_factor epsilon norm_coefficient", kTrainingDomain},
    {"Adam", optimize<2, adam>, "...", "alpha beta epsilon norm_coefficient norm_coefficient_post", kTrainingDomain},
    {"Momentum", optimize<1, momentum>, "...", "alpha beta mode norm_coefficient", kTrainingDomain},
};

}  // namespace

Importers optimizer_importers() { return kImporters; }

}  // namespace cotan::onnx
