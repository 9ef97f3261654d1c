#include "train/prefetch.h"

namespace cotan {
namespace {

constexpr size_t kBatchesAhead = 3;                    // enough to even out slow and quick ones, and little memory
constexpr std::chrono::milliseconds kPollingTime{20};  // a signal's handler cannot wake a thread

}  // namespace

Prefetch::Prefetch(std::function<BatchSource::Next()> start)
    : thread_([this, start = std::move(start)] {
        std::exception_ptr error;
        try {
          make_all(start());
        } catch (...) {
          error = std::current_exception();
        }
        const std::lock_guard lock(mutex_);
        error_ = std::move(error);
        has_ended_ = true;
        changed_.notify_all();
      }) {}

Prefetch::~Prefetch() {
  std::unique_lock lock(mutex_);
  is_cancelled_ = true;
  lock.unlock();
  changed_.notify_all();
  thread_.join();
}

void Prefetch::make_all(const BatchSource::Next& next) {
  while (std::optional<Batch> batch = next()) {
    std::unique_lock lock(mutex_);
    ready_.push_back(std::move(*batch));
    changed_.notify_all();
    changed_.wait(lock, [&] { return is_cancelled_ || ready_.size() < kBatchesAhead; });
    if (is_cancelled_) return;
  }
}

void Prefetch::await(size_t count, const std::function<bool()>& gives_up) {
  std::unique_lock lock(mutex_);
  while (ready_.size() < count && !has_ended_ && !gives_up()) changed_.wait_for(lock, kPollingTime);
}

bool Prefetch::is_exhausted() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return !ready_.empty() || has_ended_; });
  if (ready_.empty() && error_) std::rethrow_exception(error_);
  return ready_.empty();
}

std::optional<Batch> Prefetch::take() {
  if (is_exhausted()) return std::nullopt;
  const std::lock_guard lock(mutex_);
  Batch batch = std::move(ready_.front());
  ready_.pop_front();
  changed_.notify_all();
  return batch;
}

}  // namespace cotan
