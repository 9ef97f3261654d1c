// The built-in optimizers, written as a user would write one, and the schedules.
#include "cotan/optimizers.h"

#include <cmath>
#include <numbers>

#include "ops/building.h"
#include "train/selection.h"
#include "train/step.h"

namespace cotan {
namespace {

void require_fraction(std::string_view what, double value) {
  require(value >= 0 && value < 1, "{} must be in [0, 1), not {}", what, value);
}

std::string decay_setting(double weight_decay) {
  require(weight_decay >= 0 && std::isfinite(weight_decay), "weight_decay must be 0 or more, not {}", weight_decay);
  return fmt::format("weight_decay={}", weight_decay);
}

template <class Settings>
std::string adam_name(std::string_view name, const Settings& adam) {
  require_fraction("beta1", adam.beta1);
  require_fraction("beta2", adam.beta2);
  require(adam.eps > 0, "eps must be above 0, not {}", adam.eps);
  return fmt::format("{}(beta1={}, beta2={}, eps={}, {})", name, adam.beta1, adam.beta2, adam.eps,
                     decay_setting(adam.weight_decay));
}

Value blend(const Value& old, const Value& fresh, double keep) { return old * keep + fresh * (1 - keep); }

Value gradient_with_decay(ParamStep& step, double usual) {
  const double decay = step.weight_decay(usual);
  return decay > 0 ? step.gradient + step.param * decay : step.gradient;
}

Value decayed_param(ParamStep& step, double usual) {
  const double decay = step.weight_decay(usual);
  return decay > 0 ? step.param * (1 - step.lr * decay) : step.param;
}

/// 1 - beta^count, without the cancellation that f32 would suffer at beta = 0.999.
Value bias_correction(double beta, const Value& count) {
  return beta > 0 ? -expm1(count * std::log(beta)) : full_like(count, 1);
}

/// What Adam subtracts. The corrections are folded into scalars, which leaves one division for each element.
template <class Settings>
Value adam_update(ParamStep& step, const Value& gradient, const Settings& adam) {
  const Value mean = step.keep("mean", blend(step.state("mean"), gradient, adam.beta1));
  const Value square = step.keep("square", blend(step.state("square"), gradient * gradient, adam.beta2));
  const Value root = sqrt(bias_correction(adam.beta2, step.count));
  return mean * (step.lr * root / bias_correction(adam.beta1, step.count)) / (sqrt(square) + root * adam.eps);
}

/// Keeps the momentum, and gives the direction to move against.
Value momentum_direction(ParamStep& step, const Value& gradient, double momentum, bool nesterov) {
  const Value velocity = step.keep("momentum", step.state("momentum") * momentum + gradient);
  return nesterov ? gradient + velocity * momentum : velocity;
}

/// Moves all singular values near 1, by Muon's five quintic Newton-Schulz iterations.
Value orthogonalize(const Value& matrix) {
  if (matrix.shape()[0] > matrix.shape()[1]) return transpose(orthogonalize(transpose(matrix)));
  Value x = matrix / (sqrt(sum(matrix * matrix)) + 1e-7);
  for (int iteration = 0; iteration < 5; ++iteration) {
    const Value gram = matmul(x, transpose(x));
    x = x * 3.4445 + matmul(gram * -4.7750 + matmul(gram, gram) * 2.0315, x);
  }
  return x;
}

Value muon_rule(ParamStep& step, const Muon& muon) {
  const Graph& graph = step.param.graph();
  require_matches(muon.adamw_for, graph.params(), "adamw_for");
  const Shape& shape = step.param.shape();
  const bool is_matrix = shape.rank() >= 2 && shape[0] > 1 && shape.element_count() > shape[0];
  if (!is_matrix || matches(muon.adamw_for, *find_param(graph, step.name))) {
    return decayed_param(step, muon.weight_decay) - adam_update(step, step.gradient, AdamW{});
  }
  const Value matrix = flatten(momentum_direction(step, step.gradient, muon.momentum, true), 1);
  const double scale = 0.2 * std::sqrt(static_cast<double>(std::max(matrix.shape()[0], matrix.shape()[1])));
  return decayed_param(step, muon.weight_decay) - reshape_to(orthogonalize(matrix), shape) * (step.lr * scale);
}

}  // namespace

Value ParamStep::state(const std::string& slot) const { return declare_state(slot, name, param); }

Value ParamStep::keep(const std::string& slot, const Value& value) {
  require(value.type() == param.type(), "the optimizer keeps {} as \"{}\" for \"{}\", which is {}", value.type(), slot,
          name, param.type());
  return kept[slot] = value;
}

double ParamStep::weight_decay(double usual) {
  is_decay_heeded = true;
  return own_decay.value_or(usual);
}

Optimizer::Optimizer(std::string name, double lr, Rule rule) : name(std::move(name)), lr(lr), rule(std::move(rule)) {}

Optimizer::Optimizer(const SGD& settings) : lr(settings.lr) {
  require_fraction("momentum", settings.momentum);
  require(!settings.nesterov || settings.momentum > 0, "Nesterov's method needs a momentum above 0");
  name = fmt::format("sgd(momentum={}, nesterov={}, {})", settings.momentum, settings.nesterov,
                     decay_setting(settings.weight_decay));
  rule = [settings](ParamStep& step) {
    Value direction = gradient_with_decay(step, settings.weight_decay);
    if (settings.momentum > 0) direction = momentum_direction(step, direction, settings.momentum, settings.nesterov);
    return step.param - direction * step.lr;
  };
}

Optimizer::Optimizer(const Adam& settings) : name(adam_name("adam", settings)), lr(settings.lr) {
  rule = [settings](ParamStep& step) {
    return step.param - adam_update(step, gradient_with_decay(step, settings.weight_decay), settings);
  };
}

Optimizer::Optimizer(const AdamW& settings) : name(adam_name("adamw", settings)), lr(settings.lr) {
  rule = [settings](ParamStep& step) {
    return decayed_param(step, settings.weight_decay) - adam_update(step, step.gradient, settings);
  };
}

Optimizer::Optimizer(const Lion& settings) : lr(settings.lr) {
  require_fraction("beta1", settings.beta1);
  require_fraction("beta2", settings.beta2);
  name =
      fmt::format("lion(beta1={}, beta2={}, {})", settings.beta1, settings.beta2, decay_setting(settings.weight_decay));
  rule = [settings](ParamStep& step) {
    const Value mean = step.state("mean");
    step.keep("mean", blend(mean, step.gradient, settings.beta2));
    return decayed_param(step, settings.weight_decay) - sign(blend(mean, step.gradient, settings.beta1)) * step.lr;
  };
}

Optimizer::Optimizer(const Muon& settings) : lr(settings.lr) {
  require_fraction("momentum", settings.momentum);
  name = fmt::format("muon(momentum={}, {}, adamw_for={})", settings.momentum, decay_setting(settings.weight_decay),
                     to_string(settings.adamw_for));
  rule = [settings](ParamStep& step) { return muon_rule(step, settings); };
}

Optimizer Optimizer::with_lr(const std::string& pattern, double rate) const {
  require(rate >= 0 && std::isfinite(rate), "the rate for \"{}\" must be 0 or more, not {}", pattern, rate);
  require(lr > 0, "the rate for \"{}\" follows the optimizer's own, which must be above 0; freeze the rest", pattern);
  Optimizer changed = *this;
  changed.name += fmt::format(", for {} lr={}", pattern, rate);
  changed.rates.push_back({pattern, rate});
  return changed;
}

Optimizer Optimizer::with_weight_decay(const std::string& pattern, double decay) const {
  Optimizer changed = *this;
  changed.name += fmt::format(", for {} {}", pattern, decay_setting(decay));
  changed.decays.push_back({pattern, decay});
  return changed;
}

double Schedule::factor(int64_t step) const {
  require(decay == Decay::None || decay_steps > 0, "a schedule that decays needs decay_steps");
  if (step < warmup_steps) return static_cast<double>(step + 1) / static_cast<double>(warmup_steps);
  if (decay == Decay::None) return 1;
  const int64_t elapsed = step - warmup_steps;
  if (decay == Decay::Step) return std::pow(decay_to, elapsed / decay_steps);
  const double done = std::min(static_cast<double>(elapsed) / static_cast<double>(decay_steps), 1.0);
  const double left = decay == Decay::Linear ? 1 - done : (1 + std::cos(std::numbers::pi * done)) / 2;
  return decay_to + (1 - decay_to) * left;
}

}  // namespace cotan
