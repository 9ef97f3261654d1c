// Making batches on a thread of their own, a few ahead of the steps.
#pragma once

#include <condition_variable>
#include <deque>
#include <thread>

#include "cotan/batch_source.h"

namespace cotan {

/// One pass over a source. Its thread sleeps whenever it is far enough ahead, and so takes no core from the steps.
class Prefetch {
 public:
  /// `start`, and the function that it gives, are called and destroyed on the new thread.
  explicit Prefetch(std::function<BatchSource::Next()> start);
  Prefetch(const Prefetch&) = delete;
  Prefetch& operator=(const Prefetch&) = delete;
  /// Waits for the batch that is being made.
  ~Prefetch();

  /// Waits until so many batches are ready, or the pass has ended, or `gives_up`, which it asks now and then.
  void await(size_t count, const std::function<bool()>& gives_up);

  // These two wait, and throw what the source did once the batches before that are taken.

  bool is_exhausted();
  /// Nothing after the last.
  std::optional<Batch> take();

 private:
  void make_all(const BatchSource::Next& next);

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Batch> ready_;
  bool has_ended_ = false, is_cancelled_ = false;
  std::exception_ptr error_;
  std::thread thread_;
};

}  // namespace cotan
