// L-BFGS, with a diagonal that learns the size of each unknown.
#include <deque>

#include "fitting/descent.h"
#include "fitting/line_search.h"
#include "fitting/newton_step.h"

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
    Vector result = scaled(gradient, -1), shares(pairs_.size());
    for (size_t i = pairs_.size(); i-- > 0;) {
      shares[i] = dot(pairs_[i].step, result) / pairs_[i].product;
      add_multiple(result, -shares[i], pairs_[i].change);
    }
    for (size_t i = 0; i < result.size(); ++i) result[i] *= diagonal_[i];
    for (size_t i = 0; i < pairs_.size(); ++i)
      add_multiple(result, shares[i] - dot(pairs_[i].change, result) / pairs_[i].product, pairs_[i].step);
    return result;
  }

  void learn(Secant pair) {
    if (!(pair.product > 0)) return;  // the estimate must stay positive definite
    update_diagonal(pair);
    pairs_.push_back(std::move(pair));
    if (pairs_.size() > kHistory) pairs_.pop_front();
  }

 private:
  /// Gilbert and Lemarechal's rule: it is scaled to the step's curvature, and takes the diagonal of a BFGS update.
  void update_diagonal(const Secant& pair) {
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
  std::deque<Secant> pairs_;
};

class QuasiNewton {
 public:
  explicit QuasiNewton(Descent& descent)
      : descent_(descent),
        point_(descent.point()),
        short_reach_(std::pow(descent.objective().epsilon(), 0.25)),
        curvature_(descent.objective().first_sizes(), point_.gradient, kFirstReach) {}

  /// A step may be negligible only because the estimate is poor. So the first such one starts the estimate anew, and
  /// after a few more the curvature is measured.
  FitStatus run() {
    for (int idle_steps = 0;;) {
      if (const auto reason = descent_.reason_to_end()) return *reason;
      std::optional<Point> next = search_line(descent_.objective(), point_, curvature_.direction(point_.gradient));
      idle_steps = is_progress(next) ? 0 : idle_steps + 1;
      if (idle_steps > (next ? kMostIdleSteps : 1)) {
        if (const auto status = take_newton_step()) return *status;
        idle_steps = 0;
      } else {
        if (next) step_to(std::move(*next));
        if (idle_steps == 1) curvature_ = steepest_descent();
      }
    }
  }

 private:
  Curvature steepest_descent() const { return {descent_.sizes(), point_.gradient, short_reach_}; }

  bool is_progress(const std::optional<Point>& next) const {
    return next && !descent_.is_negligible(moved(next->x, -1, point_.x), point_.loss - next->loss);
  }

  void step_to(Point next) {
    curvature_.learn(secant_between(point_, next));
    descent_.step_to(std::move(next));
  }

  /// If that is no progress either, it gives the status with which the fit ends.
  std::optional<FitStatus> take_newton_step() {
    const Vector sizes = descent_.sizes();
    std::optional<NewtonStep> newton = measure_newton_step(descent_.objective(), point_, sizes);
    if (!newton) return FitStatus::Stalled;
    for (const Vector* direction : {&newton->change, &newton->escape}) {
      if (direction->empty()) continue;
      std::optional<Point> next = search_line(descent_.objective(), point_, *direction);
      if (!is_progress(next)) continue;
      for (Secant& secant : newton->secants) curvature_.learn(std::move(secant));
      step_to(std::move(*next));
      return std::nullopt;
    }
    const auto status = descent_.is_lost_in_rounding(largest_share(newton->change, sizes), newton->decrease);
    return status && levels_out() ? *status : FitStatus::Stalled;
  }

  /// Whether a minimum is near by the curvature downhill, over far more than a rounding. At a kink or a wall, or with a
  /// wrong gradient, it is not.
  bool levels_out() const {
    const Vector probe = steepest_descent().direction(point_.gradient);
    const double slope = dot(point_.gradient, probe);
    const double later_slope = dot(descent_.objective().at(moved(point_.x, 1, probe)).gradient, probe);
    if (!(later_slope > slope) || std::isinf(later_slope)) return false;
    const double share = slope / (slope - later_slope);
    return descent_.is_lost_in_rounding(share * short_reach_, share * -slope / 2).has_value();
  }

  Descent& descent_;
  const Point& point_;
  double short_reach_;
  Curvature curvature_;
};

}  // namespace
}  // namespace fitting

FitResult lbfgs(const Func& func, const Feeds& feeds, const MinimizeOptions& options) {
  fitting::Descent descent("lbfgs", fitting::Objective::Output::Loss, func, feeds, options);
  return descent.result(fitting::QuasiNewton(descent).run());
}

}  // namespace cotan
