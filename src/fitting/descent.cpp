// What the methods share: the point that has been reached, the counts and callbacks, and what counts as small.
#include "fitting/descent.h"

#include "ir/fail.h"

namespace cotan {

std::string to_string(FitStatus status) {
  constexpr const char* kTexts[] = {"converged: the gradient is small",
                                    "converged: the step is small",
                                    "converged: the decrease is small",
                                    "out of steps",
                                    "stalled",
                                    "not finite",
                                    "stopped"};
  return kTexts[static_cast<int>(status)];
}

namespace fitting {
namespace {

MinimizeOptions checked(std::string_view method, MinimizeOptions options) {
  require(options.max_steps >= 0, "{}: max_steps is {}, but must not be negative", method, options.max_steps);
  for (const double tolerance :
       {options.gradient_tolerance, options.step_tolerance.value_or(0), options.loss_tolerance.value_or(0)})
    require(tolerance >= 0, "{}: a tolerance is {}, but must be 0 or more", method, tolerance);
  return options;
}

}  // namespace

Descent::Descent(std::string_view method, Objective::Output output, const Func& func, const Feeds& feeds,
                 const MinimizeOptions& options)
    : options_(checked(method, options)),
      objective_(method, output, func, feeds, options),
      step_tolerance_(options.step_tolerance.value_or(std::pow(objective_.epsilon(), 0.75))),
      loss_tolerance_(options.loss_tolerance.value_or(10 * objective_.epsilon())),
      point_(objective_.at(objective_.start())) {
  for (const double value : point_.x) largest_.push_back(std::abs(value));
}

void Descent::step_to(Point next) {
  point_ = std::move(next);
  for (size_t i = 0; i < largest_.size(); ++i) largest_[i] = std::max(largest_[i], std::abs(point_.x[i]));
  ++steps_;
  if (options_.on_step) options_.on_step(progress());
}

std::optional<FitStatus> Descent::reason_to_end() const {
  if (!point_.is_finite()) return FitStatus::NotFinite;
  if (largest(point_.gradient) <= options_.gradient_tolerance) return FitStatus::SmallGradient;
  if (steps_ > 0 && options_.should_stop && options_.should_stop()) return FitStatus::Stopped;
  if (steps_ >= options_.max_steps) return FitStatus::OutOfSteps;
  return std::nullopt;
}

FitProgress Descent::progress() const {
  return {objective_.values_at(point_.x), point_.loss, steps_, objective_.evaluations()};
}

FitResult Descent::result(FitStatus status) const { return {progress(), objective_.model_at(point_.x), status}; }

std::optional<FitStatus> Descent::is_negligible(const Vector& step, double decrease) const {
  if (decrease <= loss_tolerance_ * std::abs(point_.loss)) return FitStatus::SmallDecrease;
  for (size_t i = 0; i < step.size(); ++i) {
    const double size = std::abs(point_.x[i]) + objective_.epsilon() * largest_[i];
    if (!(std::abs(step[i]) <= step_tolerance_ * size)) return std::nullopt;
  }
  return FitStatus::SmallStep;
}

std::optional<FitStatus> Descent::is_lost_in_rounding(double change, double decrease) const {
  const double half_the_digits = std::sqrt(objective_.epsilon());
  if (decrease <= std::max(half_the_digits, loss_tolerance_) * std::abs(point_.loss)) return FitStatus::SmallDecrease;
  if (change <= std::max(half_the_digits, step_tolerance_)) return FitStatus::SmallStep;
  return std::nullopt;
}

Vector Descent::sizes() const {
  const double least_share = std::pow(objective_.epsilon(), 0.25);
  Vector sizes;
  for (size_t i = 0; i < largest_.size(); ++i)
    sizes.push_back(largest_[i] > 0 ? std::max(std::abs(point_.x[i]), least_share * largest_[i]) : 1);
  return sizes;
}

}  // namespace fitting
}  // namespace cotan
