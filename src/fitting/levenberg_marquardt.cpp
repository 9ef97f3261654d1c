// Levenberg-Marquardt. Steps come from QR factors, since the normal equations would square the condition number.
#include "fitting/descent.h"

namespace cotan {
namespace fitting {
namespace {

constexpr double kFirstDamping = 1e-3;
constexpr double kLeastGain = 1e-4;  // of the decrease that the linear model promises, for a step to be taken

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
    const size_t rows = point.residuals.size();
    for (auto column = point.jacobian.begin(); column != point.jacobian.end(); column += rows)
      norms_.push_back(norm(factors_.emplace_back(column, column + rows)));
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
      const double scaled = -rest[k] / system[k][k];
      step.change[k] = scaled / unit(k);
      step.decrease += damping * scaled * scaled / 2;
      add_multiple(rest, scaled, system[k]);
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
      : descent_(descent), point_(descent.point()), epsilon_(descent.objective().epsilon()), scales_(point_.x.size()) {}

  FitStatus run() {
    while (true) {
      if (const auto reason = descent_.reason_to_end()) return *reason;
      const LinearModel model(point_);
      for (size_t k = 0; k < scales_.size(); ++k) scales_[k] = std::max(model.norms()[k], scales_[k]);
      // Convergence is judged by a step that is all but undamped, since damping makes any step small.
      const Step full = model.step(model.norms(), epsilon_);
      if (const auto status = descent_.is_negligible(full.change, full.decrease)) return *status;
      if (take_step(model)) continue;
      if (const auto status = descent_.is_lost_in_rounding(share_of_values(full, model), full.decrease)) return *status;

      // The steps may have been too timid to tell from rounding.
      scales_ = model.norms();
      damping_ = epsilon_;
      if (!take_step(model)) return is_level(model) ? FitStatus::SmallGradient : FitStatus::Stalled;
    }
  }

 private:
  /// Damps more until a step lowers the loss. The damping then follows how well that was foreseen, by Nielsen's rule.
  bool take_step(const LinearModel& model) {
    for (double growth = 2;; damping_ *= growth, growth *= 2) {
      const Step step = model.step(scales_, damping_);
      if (!(step.decrease > epsilon_ * point_.loss)) return false;
      Point next = descent_.objective().at(moved(point_.x, 1, step.change));
      if (next.x == point_.x) return false;
      const double gain = (point_.loss - next.loss) / step.decrease;
      if (!next.is_finite() || gain < kLeastGain) continue;
      damping_ = std::max(damping_ * std::max(1 - std::pow(2 * gain - 1, 3), 0.1), epsilon_ * epsilon_);
      for (double& scale : scales_) scale *= std::sqrt(next.loss / point_.loss);
      descent_.step_to(std::move(next));
      return true;
    }
  }

  /// A step's length against the values', both weighted by their effect on the residuals.
  double share_of_values(Step step, const LinearModel& model) const {
    Vector sizes = descent_.sizes();
    for (size_t k = 0; k < sizes.size(); ++k) {
      sizes[k] *= model.norms()[k];
      step.change[k] *= model.norms()[k];
    }
    return norm(step.change) / norm(sizes);
  }

  /// Whether the residuals are all but orthogonal to every column. Where the Jacobian is singular at a minimum, the
  /// full step promises much however near that is.
  bool is_level(const LinearModel& model) const {
    const double limit = std::pow(epsilon_, 0.25) * norm(point_.residuals);
    for (size_t k = 0; k < scales_.size(); ++k) {
      if (std::abs(point_.gradient[k]) > limit * model.norms()[k]) return false;
    }
    return true;
  }

  Descent& descent_;
  const Point& point_;
  double epsilon_;
  /// Marquardt's, which make the steps the same in whatever units the values are: the norms of the Jacobian's columns.
  /// One falls no faster than the residuals do, or a value whose effect fades would be free to run away.
  Vector scales_;
  double damping_ = kFirstDamping;
};

}  // namespace
}  // namespace fitting

FitResult levenberg_marquardt(const Func& func, const Feeds& feeds, const MinimizeOptions& options) {
  fitting::Descent descent("levenberg_marquardt", fitting::Objective::Output::Residuals, func, feeds, options);
  return descent.result(fitting::Marquardt(descent).run());
}

}  // namespace cotan
