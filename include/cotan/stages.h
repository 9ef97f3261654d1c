// Shapes that depend on data. A `Func` whose builder reads a computed value, with `known_value` or the ops here, runs
// in stages: each ends where such a value is read, and a new value compiles only the stages after it.
#pragma once

#include "cotan/func.h"

namespace COTAN_PUBLIC cotan {

/// The coordinates of the elements that are not zero, in row-major order: i64 [count, rank].
Value nonzero(const Value& x);

/// As `Func::graph`, but nothing if the graph would hold only for data like these. It runs no stage.
std::optional<Graph> static_graph(const Func& model, const Feeds& feeds = {});

/// Runs once, and gives the steps of all stages, with their times.
Plan profile(const Func& model, const Session& session, const Feeds& feeds = {});

}  // namespace cotan
