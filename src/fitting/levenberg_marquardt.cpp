// Levenberg-Marquardt. Steps come from QR factors, since the normal equations would square the condition number.
#include "fitting/descent.h"
#include "fitting/newton_step.h"

namespace cotan {
namespace fitting {
namespace {

constexpr double kFirstDamping = 1e-3;
constexpr double kLeastGain = 1e-4;    // of the decrease that the linear model promises, for a step to be taken
constexpr double kLeastEffect = 0.01;  // the share of its effect on the residuals that a value must keep in a leap
constexpr double kLongLeap = 100;      // of a value's size: the usual bound on a first step
constexpr double kLeastBending = 0.5;  // of J^T J along a step: with less, undamped steps still halve the error

using Columns = std::vector<Vector>;

/// Reflects all the columns until those before the last are an upper triangle, and drops the rows below that.
void triangulate(Columns& columns) {
  const size_t rank = std::min(columns.size() - 1, columns[0].size());
  for (size_t k = 0; k < rank; ++k) {
    const std::span<double> mirror = std::span(columns[k]).subspan(k);
    const double length = std::copysign(norm(mirror), mirror[0]);
    if (length == 0) continue;
    for (double& element : mirror) element /= length;
    mirror[0] += 1;
    for (Vector& column : std::span(columns).subspan(k + 1)) {
      const std::span<double> rest = std::span(column).subspan(k);
      add_multiple(rest, -dot(mirror, rest) / mirror[0], mirror);
    }
    std::ranges::fill(mirror, 0);
    mirror[0] = -length;
  }
  for (Vector& column : columns) column.resize(rank);
}

struct Step {
  Vector change;
  double decrease = 0;  ///< What the linear model promises.
};

/// The residuals near a point, as r + J step.
class LinearModel {
 public:
  explicit LinearModel(const Point& point) {
    for (size_t k = 0; k < point.x.size(); ++k)
      norms_.push_back(norm(factors_.emplace_back(point.column(k).begin(), point.column(k).end())));
    factors_.push_back(point.residuals);
    triangulate(factors_);
  }

  /// Of the Jacobian's columns.
  const Vector& norms() const { return norms_; }

  /// Minimises |r + J step|^2 + damping |scales * step|^2, as the least squares of [R / scales; sqrt(damping) I].
  Step step(const Vector& scales, double damping) const {
    const size_t count = scales.size(), rows = factors_[0].size();
    const auto unit = [&](size_t k) { return scales[k] > 0 ? scales[k] : 1; };
    Columns system = factors_;
    for (Vector& column : system) column.resize(rows + count);
    for (size_t k = 0; k < count; ++k) {
      for (double& element : system[k]) element /= unit(k);
      system[k][rows + k] = std::sqrt(damping);
    }
    triangulate(system);

    Vector& rest = system.back();
    Step step{.change = Vector(count), .decrease = dot(rest, rest) / 2};
    for (size_t k = count; k-- > 0;) {
      const double length = -rest[k] / system[k][k];
      step.change[k] = length / unit(k);
      step.decrease += damping * length * length / 2;
      add_multiple(rest, length, system[k]);
    }
    return step;
  }

 private:
  Vector norms_;
  Columns factors_;  ///< R, and then Q^T r.
};

class Marquardt {
 public:
  explicit Marquardt(Descent& descent)
      : descent_(descent),
        point_(descent.point()),
        epsilon_(descent.objective().epsilon()),
        scales_(point_.x.size()),
        greatest_effects_(scales_) {}

  FitStatus run() {
    while (true) {
      if (const auto reason = descent_.reason_to_end()) return *reason;
      const LinearModel model(point_);
      for (size_t k = 0; k < scales_.size(); ++k) {
        scales_[k] = std::max(model.norms()[k], scales_[k]);
        greatest_effects_[k] = std::max(model.norms()[k] * std::abs(point_.x[k]), greatest_effects_[k]);
      }
      if (const auto status = advance(model)) return is_on_plateau(model) ? FitStatus::Stalled : *status;
    }
  }

 private:
  /// Takes a step, or says why there is none.
  std::optional<FitStatus> advance(const LinearModel& model) {
    // Convergence is judged by a step that is all but undamped, since damping makes any step small.
    const Step full = model.step(model.norms(), least_damping());
    if (const auto status = descent_.is_negligible(full.change, full.decrease)) return status;
    if (take_step(model)) return std::nullopt;

    // The steps may have been too timid to tell from rounding.
    scales_ = model.norms();
    damping_ = least_damping();
    if (take_step(model)) return std::nullopt;
    if (const auto status = descent_.is_lost_in_rounding(share_of_values(full, model), full.decrease)) return status;
    return is_level(model) ? FitStatus::SmallGradient : FitStatus::Stalled;
  }

  /// It hides only the directions that the Jacobian's rounding could have made up.
  double least_damping() const { return std::pow(epsilon_, 1.5); }

  /// Damps more until a step lowers the loss. The damping then follows how well that was foreseen, by Nielsen's rule.
  bool take_step(const LinearModel& model) {
    for (double growth = 2;; damping_ *= growth, growth *= 2) {
      const Step step = model.step(scales_, damping_);
      if (!(step.decrease > epsilon_ * point_.loss)) return false;
      Point next = descent_.objective().at(moved(point_.x, 1, step.change));
      if (next.x == point_.x) return false;
      const double gain = (point_.loss - next.loss) / step.decrease;
      if (!next.is_finite() || gain < kLeastGain || leaps_to_plateau(model, next)) {
        restrain_leaps(step);
        continue;
      }
      damping_ = std::max(damping_ * std::max(1 - std::pow(2 * gain - 1, 3), 0.1), epsilon_ * epsilon_);
      for (double& scale : scales_) scale *= std::sqrt(next.loss / point_.loss);
      allow_for_bending(next);
      descent_.step_to(std::move(next));
      return true;
    }
  }

  /// Whether a value has changed by more than its size, and lost its effect on the way. There would be no way back.
  bool leaps_to_plateau(const LinearModel& model, const Point& next) const {
    const Vector sizes = descent_.sizes();
    const double least_share = kLeastEffect * std::sqrt(next.loss / point_.loss);
    for (size_t k = 0; k < sizes.size(); ++k) {
      const bool leaps = std::abs(next.x[k] - point_.x[k]) > sizes[k];
      const double effect = norm(next.column(k)) * std::max(std::abs(next.x[k]), sizes[k]);
      if (leaps && effect < least_share * model.norms()[k] * sizes[k]) return true;
    }
    return false;
  }

  /// A value with little effect takes huge steps. Damping alone would stop all the others before it had tamed that one.
  void restrain_leaps(const Step& failed) {
    const Vector sizes = descent_.sizes();
    for (size_t k = 0; k < sizes.size(); ++k)
      scales_[k] *= std::max(std::sqrt(std::abs(failed.change[k]) / (kLongLeap * sizes[k])), 1.0);
  }

  /// The Hessian is J^T J + S, where S comes from the bending of the residuals, and the damping has to stand for it. If
  /// they stay large, S may be far above J^T J for some values only. A step shows S step, which bounds S's diagonal.
  void allow_for_bending(const Point& next) {
    const Vector step = moved(next.x, -1, point_.x);
    Vector bending, linear(point_.residuals.size());
    for (size_t k = 0; k < step.size(); ++k) {
      bending.push_back(next.gradient[k] - dot(point_.column(k), next.residuals));
      add_multiple(linear, step[k], point_.column(k));
    }
    const double curvature = dot(step, bending);
    if (!(curvature > kLeastBending * dot(linear, linear))) return;
    for (size_t k = 0; k < step.size(); ++k)
      scales_[k] = std::max(scales_[k], std::abs(bending[k]) / std::sqrt(curvature));
  }

  /// Whether a value that once had an effect has none left that rounding would not hide.
  bool is_on_plateau(const LinearModel& model) const {
    const Vector sizes = descent_.sizes();
    const double rounding = epsilon_ * norm(point_.residuals);
    for (size_t k = 0; k < sizes.size(); ++k) {
      if (model.norms()[k] * sizes[k] < std::min(rounding, std::sqrt(epsilon_) * greatest_effects_[k])) return true;
    }
    return false;
  }

  /// A step's length against the values', both weighted by their effect on the residuals. A value that has shrunk while
  /// its column grew is not near 0, and is not measured by what it once was.
  double share_of_values(Step step, const LinearModel& model) const {
    Vector effects = descent_.sizes();
    for (size_t k = 0; k < effects.size(); ++k) {
      effects[k] *= model.norms()[k];
      if (greatest_effects_[k] > 0 && effects[k] > greatest_effects_[k])
        effects[k] = model.norms()[k] * std::abs(point_.x[k]);
      step.change[k] *= model.norms()[k];
    }
    return norm(step.change) / norm(effects);
  }

  /// Where the Jacobian is singular at a minimum, the full step promises much however near that is. The residuals are
  /// then all but orthogonal to every column. So they are in a narrow valley, but there Newton's step is long too.
  bool is_level(const LinearModel& model) const {
    const double limit = std::pow(epsilon_, 0.25) * norm(point_.residuals);
    for (size_t k = 0; k < scales_.size(); ++k) {
      if (std::abs(point_.gradient[k]) > limit * model.norms()[k]) return false;
    }
    const Vector sizes = descent_.sizes();
    const std::optional<NewtonStep> newton = measure_newton_step(descent_.objective(), point_, sizes);
    return newton && descent_.is_lost_in_rounding(largest_share(newton->change, sizes), newton->decrease);
  }

  Descent& descent_;
  const Point& point_;
  double epsilon_;
  /// Marquardt's, which make the steps the same in whatever units the values are: the norms of the Jacobian's columns.
  /// One falls no faster than the residuals do, or a value whose effect fades would be free to run away.
  Vector scales_;
  Vector greatest_effects_;  ///< A value's effect is its size times its column's norm.
  double damping_ = kFirstDamping;
};

}  // namespace
}  // namespace fitting

FitResult levenberg_marquardt(const Func& func, const Feeds& feeds, const MinimizeOptions& options) {
  fitting::Descent descent("levenberg_marquardt", fitting::Objective::Output::Residuals, func, feeds, options);
  return descent.result(fitting::Marquardt(descent).run());
}

}  // namespace cotan
