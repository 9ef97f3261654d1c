// Records work as a CUDA graph, which one launch then replays.
#pragma once

#include <span>

#include "backends/cuda/driver.h"

namespace cotan::cuda {

/// It has a stream of its own, so that other threads can use the card meanwhile.
class Capture {
 public:
  Capture();
  Capture(const Capture&) = delete;
  Capture& operator=(const Capture&) = delete;
  ~Capture();

  Stream stream() const { return stream_.get(); }
  /// The nodes that end the work so far.
  std::vector<GraphNode> last_nodes() const;
  /// Has the next work wait for these nodes alone.
  void continue_from(std::span<const GraphNode> nodes) const;
  /// An event that every replay records, for timing.
  Owned<Event> mark() const;

  Owned<ReadyGraph> finish();

 private:
  Owned<Stream> stream_ = make_side_stream();
  bool is_open_ = false;
};

/// Waits for the second event.
double seconds_between(const Owned<Event>& first, const Owned<Event>& second);

}  // namespace cotan::cuda
