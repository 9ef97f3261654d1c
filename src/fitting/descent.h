// What the methods share: the point that has been reached, the counts and callbacks, and what counts as small.
#pragma once

#include "fitting/objective.h"

namespace cotan::fitting {

class Descent {
 public:
  Descent(std::string_view method, Objective::Output output, const Func& func, const Feeds& feeds,
          const MinimizeOptions& options);

  Objective& objective() { return objective_; }
  const Point& point() const { return point_; }
  void step_to(Point next);
  /// Why no further step is to be taken, if that is so whatever the method.
  std::optional<FitStatus> reason_to_end() const;
  FitResult result(FitStatus status) const;

  /// Whether a step from here, which lowers the loss by so much, is within the tolerances.
  std::optional<FitStatus> is_negligible(const Vector& step, double decrease) const;
  /// For when no step helps any more. Rounding explains that if the derivatives promise under half the digits of the
  /// values or of the loss. `change` is a share of `sizes`.
  std::optional<FitStatus> is_lost_in_rounding(double change, double decrease) const;
  /// The size of each value. One that is near 0 is measured by what it once was.
  Vector sizes() const;

 private:
  FitProgress progress() const;

  MinimizeOptions options_;
  Objective objective_;
  double step_tolerance_, loss_tolerance_;
  Point point_;
  Vector largest_;  ///< Each value's greatest size so far.
  int64_t steps_ = 0;
};

}  // namespace cotan::fitting
