// What tells a model from another that has the same parameters, in a checkpoint.
#pragma once

#include "train/forward.h"

namespace cotan {

/// The norm of the first output for a made-up batch, and two projections of it. Empty if that is not finite.
using Response = std::vector<double>;

struct GraphIdentity {
  /// Of the ops, their settings and their wiring, as the model builds them for training. Names and order are left out.
  std::string hash;
  /// Of cotan's own source. Another cotan may build the same model from other ops, and so get another hash.
  std::string library;
  /// To small positive inputs, to large ones and to tiny ones. They outlast any change to cotan, but are less sharp.
  std::vector<Response> responses;
};

/// A model, a batch to build it for, and how to run it.
struct ModelProbe {
  Func model;
  BatchSignature batch;
  const TrainerOptions& options;
  Session session;
};

GraphIdentity identify_graph(const ModelProbe& probe);

/// Throws if the model computes something else than the one that `saved` was made from. cotan 0.1 saved no hash, and
/// only the first response.
void require_same_graph(const GraphIdentity& saved, const ModelProbe& probe);

}  // namespace cotan
