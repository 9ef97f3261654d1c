// The folder in which `fit` keeps its checkpoint.
#pragma once

#include <chrono>

#include "platform/held_signals.h"
#include "train/trainer_state.h"

namespace cotan {

/// Tells the listener, or else standard error.
void warn(const FitOptions& options, const std::string& message);

/// A run that cotan 0.1 began may train what no new run would, so that only its checkpoint makes a step possible.
/// For a trainer whose first step could not be built, this loads the folder's, and tells whether that worked.
bool is_rescued_by_checkpoint(Trainer::State& state, const FitOptions& options);

/// The folder is rank 0's, and all ranks make these calls together. Without a folder they do nothing.
/// With one, a signal that would end the process waits for this object's end, so that the run can save first.
class CheckpointFolder {
 public:
  CheckpointFolder(const Trainer& trainer, Trainer::State& state, const FitOptions& options);

  /// Takes up the checkpoint's run, which must be on `data`. One that the trainer itself left there is not read again.
  void resume(const Identity& data);
  /// Whether the checkpoint was one that the trainer left there, and has not gone back from.
  bool holds_own() const { return holds_own_; }

  /// Whether this rank has been asked to stop, by its token or by such a signal. It involves no other.
  bool is_stop_asked() const;
  /// Whether any rank has.
  bool must_stop() const;

  /// Throws unless a checkpoint can be written.
  void try_out() const;
  /// A file that cannot be written is a warning, since the training is worth more than its checkpoint.
  void save();
  /// Rank 0's clock decides.
  void save_if_due();
  /// For a run that is failing: it waits for no other rank, and throws nothing that would hide the cause.
  void save_alone() noexcept;

 private:
  using Clock = std::chrono::steady_clock;
  bool is_kept_here() const { return !file_.empty() && state_.job.rank() == 0; }
  void write();

  const Trainer& trainer_;
  Trainer::State& state_;
  const FitOptions& options_;
  std::filesystem::path file_;
  std::optional<HeldSignals> signals_;
  bool holds_own_ = false;
  Clock::time_point saved_ = Clock::now();
};

}  // namespace cotan
