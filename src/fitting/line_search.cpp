// The search along a line: it goes further until a minimum is bracketed, and then narrows the bracket.
#include "fitting/line_search.h"

namespace cotan::fitting {
namespace {

// Wolfe's conditions, with the constants that are usual for quasi-Newton steps.
constexpr double kLeastDecrease = 1e-4;  // of what the first slope promises
constexpr double kMostSlope = 0.9;       // of the first

constexpr double kGrowth = 4;
constexpr double kMargin = 0.1;  // of a bracket, at each end, so that it shrinks whatever the loss is like
constexpr int kMostTrials = 60;  // enough for a first guess that is wrong by thirty orders of magnitude

struct Trial {
  double length;
  Point point;
  double slope;
};

/// Where the minimum seems to be, as a share of the way from the lowest trial to the bracket's other end.
double guess_minimum(const Trial& low, const Trial& end, double noise) {
  if (!end.point.is_finite()) return low.length == 0 ? kMargin : 0.5;
  const double rise = end.point.loss - low.point.loss, promised = low.slope * (end.length - low.length);
  const double share = std::abs(rise) > noise ? promised / (2 * (promised - rise))  // of a parabola
                                              : low.slope / (low.slope - end.slope);
  return std::isnan(share) ? 0.5 : std::clamp(share, kMargin, 1 - kMargin);
}

}  // namespace

std::optional<Point> search_line(Objective& objective, const Point& from, const Vector& direction) {
  const double first_slope = dot(from.gradient, direction);
  if (!(first_slope < 0) || !are_finite(direction)) return std::nullopt;
  // Losses closer than this tell nothing, and the slopes decide.
  const double noise = 4 * objective.epsilon() * std::abs(from.loss);

  Trial low{0, from, first_slope};
  std::optional<Trial> end;
  double length = 1;
  for (int count = 0; count < kMostTrials; ++count) {
    Trial trial{length, objective.at(moved(from.x, length, direction))};
    trial.slope = dot(trial.point.gradient, direction);
    if (end && (trial.point.x == low.point.x || trial.point.x == end->point.x)) break;

    const double allowed = std::min(from.loss + kLeastDecrease * length * first_slope, low.point.loss) + noise;
    const bool has_moved = trial.point.x != low.point.x;
    if (!trial.point.is_finite() || (has_moved && trial.point.loss > allowed)) {
      end = std::move(trial);
    } else if (std::abs(trial.slope) <= kMostSlope * -first_slope) {
      return std::move(trial.point);
    } else {
      const bool has_passed = trial.slope * (trial.length - low.length) > 0;
      if (has_passed) end = std::move(low);
      low = std::move(trial);
    }
    length = end ? std::lerp(low.length, end->length, guess_minimum(low, *end, noise)) : length * kGrowth;
  }
  return low.point.loss < from.loss ? std::optional(std::move(low.point)) : std::nullopt;
}

}  // namespace cotan::fitting
