// Holds a graph that is compiled by itself to what its builder read of small inputs. The host computed those values,
// and computes them again whenever such an input changes. So the device needs none of their ops, and cannot round them.
#pragma once

#include <mutex>

#include "runtime/program.h"

namespace cotan {

class ReadChecks {
 public:
  /// Takes those guards out of the graph.
  explicit ReadChecks(Graph& graph);

  /// Throws if the feeds decide otherwise. It allocates nothing if they have the values of the last that passed.
  void require_all(const Feeds& feeds);

 private:
  void compute_and_compare(const Feeds& read) const;

  std::vector<Node> guards_;
  std::shared_ptr<const Program> program_;  ///< From the inputs to each guard's value. Null if there are none.
  std::mutex mutex_;
  std::optional<Feeds> passed_;
};

}  // namespace cotan
