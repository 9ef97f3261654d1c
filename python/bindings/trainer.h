// The Trainer as Python holds it, and what connects it to Python's batches.
#pragma once

#include <condition_variable>
#include <deque>
#include <future>
#include <mutex>

#include "interruption.h"

namespace bindings {

/// A `Trainer` serves one thread at a time, which the GIL no longer ensures once it is released.
struct SharedTrainer {
  template <class Function, class... Arguments>
  auto use(Function&& function, Arguments&&... arguments) {
    const WithoutGil released;
    const std::lock_guard lock(mutex);
    if (is_behind_source) {
      throw Error(ErrorKind::InvalidArgument,
                  "a source cannot use the trainer after its epoch's first batch, since the steps run meanwhile; "
                  "use on_step or on_epoch");
    }
    return std::invoke(std::forward<Function>(function), trainer, std::forward<Arguments>(arguments)...);
  }

  Trainer trainer;
  std::recursive_mutex mutex;     ///< A listener of `fit` may call `evaluate`.
  bool is_behind_source = false;  ///< Whether the thread that has the mutex is making a batch beside the steps.
};

/// Runs a loop over a source on a new thread, while the caller's makes the batches and calls the listeners.
///
/// So Python's code runs where it would in a loop of its own: Ctrl-C reaches a source that waits, and a cursor or a
/// `DataLoader` stays on the thread that made it. Use it without the GIL.
class Errands {
 public:
  Errands(SharedTrainer& trainer, Interruption& interruption) : trainer_(trainer), interruption_(interruption) {}

  /// Calls `loop` with a source that stands for this one, and runs errands until it has ended.
  void serve(const BatchSource& source, const std::function<void(const BatchSource&)>& loop);
  /// From another thread, has the one that serves call `errand`, and throws what that does.
  void run(const std::function<void()>& errand);

 private:
  BatchSource::Next start_pass(const BatchSource& source, const EpochStart& start);
  void run_for_source(bool is_beside_steps, const std::function<void()>& errand);

  SharedTrainer& trainer_;
  Interruption& interruption_;
  BatchSource::Next pass_;  ///< It is kept here so that the thread that serves destroys it.
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::packaged_task<void()>> waiting_;
  bool has_ended_ = false;
};

void bind_batch_source(nb::module_& module);
void bind_trainer(nb::module_& module);

}  // namespace bindings
