// Newton's step from a point, by conjugate gradients on differences of the loss's gradient.
//
// In a narrow valley the gradient points at the walls, and the way along the floor is the last direction to be found.
// Rounding would hide it, so each direction is made conjugate to all the earlier ones, and not only to the last.
#include "fitting/newton_step.h"

namespace cotan::fitting {
namespace {

constexpr size_t kMostDirections = 50;  // each takes two evaluations, and two vectors of memory

/// Takes out of a secant what the earlier ones have explored. Its `change` may be empty.
void make_conjugate(Secant& secant, const std::vector<Secant>& earlier) {
  for (const Secant& other : earlier) {
    const double share = dot(secant.step, other.change) / other.product;
    add_multiple(secant.step, -share, other.step);
    add_multiple(secant.change, -share, other.change);
  }
}

/// From one side of the point to the other, so that the third derivatives cancel.
std::optional<Secant> measure_across(Objective& objective, const Vector& x, const Vector& direction, double length) {
  const Point ahead = objective.at(moved(x, length, direction)), behind = objective.at(moved(x, -length, direction));
  if (!ahead.is_finite() || !behind.is_finite()) return std::nullopt;
  return secant_between(behind, ahead);
}

}  // namespace

Secant secant_between(const Point& from, const Point& to) {
  Secant secant{moved(to.x, -1, from.x), moved(to.gradient, -1, from.gradient)};
  secant.product = dot(secant.step, secant.change);
  return secant;
}

std::optional<NewtonStep> measure_newton_step(Objective& objective, const Point& point, const Vector& sizes) {
  // A shorter probe would measure rounding, and a longer one would leave a valley that bends.
  const double reach = std::sqrt(objective.epsilon());
  NewtonStep newton{.change = Vector(sizes.size())};
  Vector remaining = point.gradient;  // at the step's end, by the model
  while (newton.secants.size() < std::min(sizes.size(), kMostDirections)) {
    Secant wanted;
    for (size_t i = 0; i < sizes.size(); ++i) wanted.step.push_back(-remaining[i] * sizes[i] * sizes[i]);
    make_conjugate(wanted, newton.secants);
    const double length = reach / largest_share(wanted.step, sizes);
    if (!std::isfinite(length)) break;

    std::optional<Secant> secant = measure_across(objective, point.x, wanted.step, length);
    if (!secant) return std::nullopt;
    make_conjugate(*secant, newton.secants);
    secant->product = dot(secant->step, secant->change);
    const double slope = dot(remaining, secant->step);
    if (!(secant->product > 0)) {
      newton.escape = scaled(secant->step, dot(point.gradient, secant->step) > 0 ? -1 : 1);
      break;
    }
    const double share = -slope / secant->product;
    add_multiple(newton.change, share, secant->step);
    add_multiple(remaining, share, secant->change);
    newton.decrease -= share * slope / 2;
    newton.secants.push_back(std::move(*secant));
  }
  return newton;
}

}  // namespace cotan::fitting
