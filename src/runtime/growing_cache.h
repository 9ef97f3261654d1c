// Serving a caller's own generating loop, whose pasts grow by a token in each call, without compiling for each length.
#pragma once

#include <list>
#include <mutex>

#include "cotan/func.h"

namespace cotan {

struct Weights;

/// Belongs to one `Func`. Thread-safe. Whether it serves a call depends on that call alone, so results repeat.
class GrowingCache {
 public:
  GrowingCache();
  ~GrowingCache();

  /// The outputs, or nothing unless the call is one token of an ONNX decoder on the CPU, with a mask of ones and the
  /// position that follows the past, and the decoder's step for one token can be derived.
  std::optional<std::vector<Tensor>> run(const Func& func, const Weights& weights, const Session& session,
                                         const Feeds& feeds);

 private:
  class Bucket;
  struct Workspace;
  struct Entry {
    std::string signature;  ///< With the length rounded up.
    std::shared_ptr<const Bucket> bucket;
  };

  std::mutex mutex_;
  std::list<Entry> buckets_;          ///< The last one used comes first.
  std::unique_ptr<Workspace> spare_;  ///< The last call's.
};

}  // namespace cotan
