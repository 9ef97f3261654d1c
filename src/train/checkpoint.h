// What a checkpoint holds, for the code that resumes from it.
#pragma once

#include "cotan/tensor_files.h"
#include "train/trainer_state.h"

namespace cotan {

/// A checkpoint's metadata. One that cotan 0.1 wrote has no graph.
struct Saved {
  explicit Saved(TensorFile& file);

  bool is_from_first_release() const { return graph.hash.empty(); }

  Identity settings, params;
  Position position;
  BatchSignature batch;
  std::vector<BatchSignature> later;
  GraphIdentity graph;
  std::optional<PinnedParams> pinned;
  std::vector<std::string> devices;  ///< That the shares were measured for.
  std::vector<double> shares;
};

/// Leaves in the file only what the stores are to have. The other set of weights, if it has two, goes to `ratings`.
void leave_variables(TensorFile& file, Ratings& ratings);

/// A parameter's key in `Saved::params`.
std::string subject_of(const std::string& param);
std::vector<std::string> devices_of(const Trainer::State& state);
ModelProbe probe_of(const Trainer::State& state, BatchSignature batch);

}  // namespace cotan
