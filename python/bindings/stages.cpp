// Shapes that depend on data.
#include <cotan/stages.h>

#include "callbacks.h"

namespace bindings {

void bind_stages(nb::module_& module) {
  module.def("nonzero", &nonzero, "x"_a, ReleasesGil(),
             "The coordinates of the elements that are not zero, in row-major order: int64 [count, rank].");
  module.def(
      "static_graph", [](const Func& model, Like<Feeds> feeds) { return without_gil(static_graph, model, *feeds); },
      "model"_a, "feeds"_a = nb::none(),
      "As `Func.graph`, but None if the graph would hold only for data like these. It runs no stage.");
  module.def(
      "profile",
      [](const Func& model, Like<Session> session, Like<Feeds> feeds) {
        return without_gil(profile, model, *session, *feeds);
      },
      "model"_a, "session"_a, "feeds"_a = nb::none(),
      "Runs once, and gives the steps of all stages, with their times.");
}

}  // namespace bindings
