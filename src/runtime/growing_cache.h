// Serving a caller's own generating loop, whose pasts grow by a token in each call, without compiling for each length.
#pragma once

#include <map>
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

  std::mutex mutex_;
  std::map<std::string, std::unique_ptr<const Bucket>> buckets_;  ///< By the signature, with the length rounded up.
  std::unique_ptr<Workspace> spare_;                              ///< The last call's.
};

}  // namespace cotan
