// Seeded random graphs, which mix ops in ways that nobody would think to write a test for.
#pragma once

#include "cotan/session.h"

namespace cotan::test {

struct RandomGraph {
  Graph graph;  ///< Its parameters are bound. Some seeds give it gradients, and some also update the parameters.
  Feeds feeds;
};

RandomGraph make_random_graph(uint64_t seed);

/// Runs the graph twice on the device and on `Reference`, and describes the first output or parameter that differs.
/// Empty if none does.
std::string disagreement_with_reference(const RandomGraph& random, Device device, int threads = 0, bool in_f64 = false);

}  // namespace cotan::test
