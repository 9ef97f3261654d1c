#include "train/checkpoint_folder.h"

#include <unistd.h>

#include "cotan/output_files.h"
#include "ir/fail.h"
#include "platform/system.h"

namespace cotan {
namespace {

constexpr const char* kCheckpointFile = "checkpoint.safetensors";
constexpr const char* kOpening = "opening the checkpoint folder";
constexpr const char* kSaving = "saving a checkpoint";

}  // namespace

void warn(const FitOptions& options, const std::string& message) {
  if (options.on_warning) return options.on_warning(message);
  write_without_signals(STDERR_FILENO, bytes_of("cotan: " + message + "\n"));
}

bool is_rescued_by_checkpoint(Trainer::State& state, const FitOptions& options) {
  if (state.survey || options.checkpoint.empty()) return false;
  try {
    state.restore(options.checkpoint / kCheckpointFile, nullptr);
    return true;
  } catch (const Error&) {
    return false;
  }
}

CheckpointFolder::CheckpointFolder(const Trainer& trainer, Trainer::State& state, const FitOptions& options)
    : trainer_(trainer), state_(state), options_(options) {
  if (options.checkpoint.empty()) return;
  file_ = options.checkpoint / kCheckpointFile;
  signals_.emplace();
  state.job.agree(kOpening, {}, [&] {
    std::error_code error;
    if (is_kept_here()) std::filesystem::create_directories(options.checkpoint, error);
    if (!error) return;
    fail(ErrorKind::BadFile, "{}: cannot make the folder: {}", options.checkpoint.string(), error.message());
  });
}

void CheckpointFolder::resume(const Identity& data) {
  if (file_.empty()) return;
  const std::optional<FileStamp> stamp = is_kept_here() ? stamp_of(file_) : std::nullopt;
  if (!state_.job.any(kOpening, stamp.has_value())) return;
  const OwnCheckpoint& own = state_.own_checkpoint;
  holds_own_ = state_.job.any(kOpening, stamp && stamp == own.stamp && state_.position.batches >= own.batches);
  if (holds_own_) return;
  state_.restore(file_, &data);
  state_.own_checkpoint = {stamp, state_.position.batches};
}

bool CheckpointFolder::is_stop_asked() const {
  return options_.stop.stop_requested() || (signals_ && HeldSignals::has_arrived());
}

bool CheckpointFolder::must_stop() const { return state_.job.any("fitting", is_stop_asked()); }

void CheckpointFolder::try_out() const {
  if (file_.empty()) return;
  state_.job.agree(kOpening, {}, [&] {
    if (is_kept_here()) check_output(file_, {FileKind::Checkpoint});
  });
}

void CheckpointFolder::save() {
  if (!file_.empty()) state_.job.agree(kSaving, {}, [&] { write(); });
}

void CheckpointFolder::save_if_due() {
  if (file_.empty()) return;
  state_.job.agree(kSaving, {}, [&] {
    if (Clock::now() - saved_ >= std::chrono::duration<double>(options_.checkpoint_seconds)) write();
  });
}

void CheckpointFolder::save_alone() noexcept try { write(); } catch (...) {  // NOLINT(bugprone-empty-catch)
}

void CheckpointFolder::write() {
  if (!is_kept_here()) return;
  try {
    std::error_code ignored;
    std::filesystem::create_directories(options_.checkpoint, ignored);  // somebody may have tidied up meanwhile
    trainer_.save_checkpoint(file_);
    state_.own_checkpoint = {stamp_of(file_), state_.position.batches};
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::BadFile && error.kind() != ErrorKind::OutOfMemory) throw;
    warn(options_, fmt::format("no checkpoint was saved: {}", error.what()));
  }
  saved_ = Clock::now();
}

}  // namespace cotan
