// Newton's step from a point, by conjugate gradients on differences of the loss's gradient.
#pragma once

#include "fitting/objective.h"

namespace cotan::fitting {

/// A change of the values, and the change of the gradient that comes with it.
struct Secant {
  Vector step, change;
  double product = 0;  ///< Of the two: the curvature along the step.
};

Secant secant_between(const Point& from, const Point& to);

struct NewtonStep {
  Vector change;
  double decrease = 0;          ///< What the quadratic model promises.
  std::vector<Secant> secants;  ///< What was measured. They are conjugate, and curve upwards.
  Vector escape;                ///< A way downhill that does not curve upwards, if one was met.
};

/// `sizes` are the values' units. Nothing if the loss or its gradient is not finite nearby.
std::optional<NewtonStep> measure_newton_step(Objective& objective, const Point& point, const Vector& sizes);

}  // namespace cotan::fitting
