// L-BFGS, with a diagonal that learns the size of each unknown.
#include <deque>

#include "fitting/descent.h"
#include "fitting/line_search.h"

namespace cotan {
namespace fitting {
namespace {

constexpr size_t kHistory = 20;
constexpr double kFirstReach = 0.1;  // of the values' sizes: the first step's length, before any curvature is known
constexpr int kMostIdleSteps = 4;    // after a restart: a few, since its first steps know no curvature

/// An estimate of the inverse Hessian: a diagonal, corrected by the last few steps.
class Curvature {
 public:
  /// It first gives the steepest descent in units of `sizes`, and moves no value by more than `reach` of them.
  Curvature(const Vector& sizes, const Vector& gradient, double reach) {
    double steepest = 0;
    for (size_t i = 0; i < sizes.size(); ++i) steepest = std::max(steepest, std::abs(gradient[i]) * sizes[i]);
    for (const double size : sizes) diagonal_.push_back(size / steepest * size * reach);
  }

  /// Minus the estimate times the gradient, by Nocedal's two loops.
  Vector direction(const Vector& gradient) const {
    Vector result = moved(Vector(gradient.size()), -1, gradient), shares(pairs_.size());
    for (size_t i = pairs_.size(); i-- > 0;) {
      shares[i] = dot(pairs_[i].step, result) / pairs_[i].product;
      add_multiple(result, -shares[i], pairs_[i].change);
    }
    for (size_t i = 0; i < result.size(); ++i) result[i] *= diagonal_[i];
    for (size_t i = 0; i < pairs_.size(); ++i)
      add_multiple(result, shares[i] - dot(pairs_[i].change, result) / pairs_[i].product, pairs_[i].step);
    return result;
  }

  void learn(const Point& from, const Point& to) {
    Pair pair{moved(to.x, -1, from.x), moved(to.gradient, -1, from.gradient)};
    pair.product = dot(pair.step, pair.change);
    if (!(pair.product > 0)) return;  // the estimate must stay positive definite
    update_diagonal(pair);
    pairs_.push_back(std::move(pair));
    if (pairs_.size() > kHistory) pairs_.pop_front();
  }

 private:
  struct Pair {
    Vector step, change;  ///< Of the values, and of the gradient.
    double product = 0;
  };

  /// Gilbert and Lemarechal's rule: it is scaled to the step's curvature, and takes the diagonal of a BFGS update.
  void update_diagonal(const Pair& pair) {
    const auto& [step, change, product] = pair;
    double weighted_change = 0, weighted_step = 0;
    for (size_t i = 0; i < step.size(); ++i) {
      weighted_change += change[i] * diagonal_[i] * change[i];
      weighted_step += step[i] / diagonal_[i] * step[i];
    }
    for (size_t i = 0; i < step.size(); ++i) {
      const double unexplored = std::max(1 - step[i] / diagonal_[i] * step[i] / weighted_step, 0.0);
      const double next = product / (weighted_change / diagonal_[i] * unexplored + change[i] * change[i]);
      if (std::isnormal(next)) diagonal_[i] = next;
    }
  }

  Vector diagonal_;
  std::deque<Pair> pairs_;
};

/// Measures the curvature downhill, over far more than a rounding, and so how far off the minimum is. At a kink or a
/// wall, or with a wrong gradient, that is not near.
FitStatus judge(Descent& descent, double reach) {
  const Point& point = descent.point();
  const Vector probe = Curvature(descent.sizes(), point.gradient, reach).direction(point.gradient);
  const double slope = dot(point.gradient, probe);
  const double later_slope = dot(descent.objective().at(moved(point.x, 1, probe)).gradient, probe);
  if (!(later_slope > slope) || std::isinf(later_slope)) return FitStatus::Stalled;
  const double share = slope / (slope - later_slope);
  return descent.is_lost_in_rounding(share * reach, share * -slope / 2).value_or(FitStatus::Stalled);
}

/// A step may be negligible only because the estimate is poor. So the first such one starts the estimate anew.
FitStatus descend(Descent& descent) {
  const Point& point = descent.point();
  const double short_reach = std::pow(descent.objective().epsilon(), 0.25);
  Curvature curvature(descent.objective().first_sizes(), point.gradient, kFirstReach);
  for (int idle_steps = 0;;) {
    if (const auto reason = descent.reason_to_end()) return *reason;
    std::optional<Point> next = search_line(descent.objective(), point, curvature.direction(point.gradient));
    const bool is_idle = !next || descent.is_negligible(moved(next->x, -1, point.x), point.loss - next->loss);
    idle_steps = is_idle ? idle_steps + 1 : 0;
    if (idle_steps > (next ? kMostIdleSteps : 1)) return judge(descent, short_reach);
    if (next) {
      curvature.learn(point, *next);
      descent.step_to(std::move(*next));
    }
    if (idle_steps == 1) curvature = Curvature(descent.sizes(), point.gradient, short_reach);
  }
}

}  // namespace
}  // namespace fitting

FitResult lbfgs(const Func& func, const Feeds& feeds, const MinimizeOptions& options) {
  fitting::Descent descent("lbfgs", fitting::Objective::Output::Loss, func, feeds, options);
  return descent.result(fitting::descend(descent));
}

}  // namespace cotan
