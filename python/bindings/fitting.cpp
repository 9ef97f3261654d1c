// L-BFGS and Levenberg-Marquardt.
#include <cotan/fitting.h>

#include "boundary.h"
#include "callbacks.h"

COTAN_RECORD(cotan::FitProgress, FitProgress, it.values, it.loss, it.steps, it.evaluations);

namespace bindings {
namespace {

using Listener = COTAN_TYPED("collections.abc.Callable[[cotan.records.FitProgress], object]");
using Question = COTAN_TYPED("collections.abc.Callable[[], object]");

void listen(MinimizeOptions& options, nb::handle on_step, nb::handle should_stop) {
  if (!on_step.is_none()) {
    options.on_step = [on_step](const FitProgress& progress) { with_gil([&] { on_step(progress); }); };
  }
  if (should_stop.is_none()) return;
  options.should_stop = [should_stop] {
    bool stops = false;
    with_gil([&] { stops = bool(nb::bool_(should_stop())); });
    return stops;
  };
}

void bind_method(nb::module_& module, const char* name, decltype(&lbfgs) method, const char* doc) {
  const auto fit = [method](nb::pointer_and_handle<Func> func, const ModelFeeds& feeds, Like<Names> wrt,
                            const std::string& output, Like<Session> session, int64_t max_steps,
                            double gradient_tolerance, std::optional<double> step_tolerance,
                            std::optional<double> loss_tolerance, const Listener& on_step,
                            const Question& should_stop) -> COTAN_TYPED("cotan.records.FitResult") {
    MinimizeOptions options{*wrt, output, *session, max_steps, gradient_tolerance, step_tolerance, loss_tolerance};
    listen(options, on_step.object, should_stop.object);
    const FitResult result = without_gil(method, *func.p, to_feeds(*func.p, feeds.object), options);
    const nb::object model = nb::cast(result.model);
    PyObject* source = func.h.ptr();
    CallbackPolicy::postcall(&source, 1, model);
    return {
        make_record("FitResult", model, result.values, result.loss, result.status, result.steps, result.evaluations)};
  };
  module.def(name, fit, "func"_a, "feeds"_a = nb::none(), nb::kw_only(), "wrt"_a = nb::tuple(), "output"_a = "",
             "session"_a = "auto", "max_steps"_a = MinimizeOptions().max_steps, "gradient_tolerance"_a = 0.0,
             "step_tolerance"_a = nb::none(), "loss_tolerance"_a = nb::none(), "on_step"_a = nb::none(),
             "should_stop"_a = nb::none(), doc);
}

}  // namespace

void bind_fitting(nb::module_& module) {
  COTAN_ENUM(module, FitStatus, "Why a fit ended. The first three are convergence.", SmallGradient, SmallStep,
             SmallDecrease, OutOfSteps, Stalled, NotFinite, Stopped);
  bind_method(module, "lbfgs", lbfgs,
              "Minimises an output of one element, over the trainable parameters or the parameters and inputs in\n"
              "`wrt`. The tolerances for a step and its decrease are relative, and follow the model's float type.");
  bind_method(module, "levenberg_marquardt", levenberg_marquardt,
              "Minimises half the sum of the squares of an output, the residuals. Its arguments are those of `lbfgs`.");
}

}  // namespace bindings
