// Fitting a few parameters precisely: L-BFGS for any smooth loss, and Levenberg-Marquardt for sums of squares.
//
// Each compiles the model once, and runs it on all the data at every step. A `StopScope` ends it as it does a run.
#pragma once

#include "cotan/func.h"

namespace COTAN_PUBLIC cotan {

enum class FitStatus {
  SmallGradient,  ///< These three are convergence, to a point that may be only a local minimum.
  SmallStep,
  SmallDecrease,
  OutOfSteps,
  Stalled,    ///< No step lowers the loss, though the derivatives say that one should, as at a kink or a domain's edge.
  NotFinite,  ///< At the start, the loss or a derivative is NaN or infinite.
  Stopped,    ///< By `should_stop`.
};

/// Where a fit is.
struct FitProgress {
  std::map<std::string, Tensor> values;  ///< Of what is fitted, on the host.
  double loss = 0;                       ///< For residuals, half the sum of their squares.
  int64_t steps = 0;
  int64_t evaluations = 0;  ///< Runs of the model with its derivatives.
};

struct FitResult : FitProgress {
  Func model;  ///< With the fitted parameters.
  FitStatus status;

  bool converged() const { return status <= FitStatus::SmallDecrease; }
};

struct MinimizeOptions {
  Names wrt;           ///< Parameters, or inputs, which start at their feeds. By default, the trainable parameters.
  std::string output;  ///< The first by default.
  Session session;
  int64_t max_steps = 1000;
  double gradient_tolerance = 0;  ///< For the gradient's largest element.
  /// For each value's change, as a share of it. By default eps^(3/4), where eps is that of the model's floats.
  std::optional<double> step_tolerance;
  std::optional<double> loss_tolerance;  ///< For a step's decrease, as a share of the loss. By default 10 eps.
  std::function<void(const FitProgress&)> on_step;
  std::function<bool()> should_stop;  ///< Asked after each step.
};

/// Minimises an output of one element.
FitResult lbfgs(const Func& func, const Feeds& feeds = {}, const MinimizeOptions& options = {});
/// Minimises the sum of the squares of an output, the residuals.
FitResult levenberg_marquardt(const Func& func, const Feeds& feeds = {}, const MinimizeOptions& options = {});

/// Such as "converged: the step is small".
std::string to_string(FitStatus status);

}  // namespace cotan
