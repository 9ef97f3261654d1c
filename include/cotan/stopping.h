// Ending runs early, since one that has a loop may never end by itself.
#pragma once

#include <chrono>
#include <functional>
#include <stop_token>

#include "cotan/error.h"

namespace COTAN_PUBLIC cotan {

/// While it lives, runs that this thread starts throw `ErrorKind::Stopped` soon after a stop: between the steps of a
/// loop, and on the CPU between large ops. A run that throws has updated no parameter. A short one simply finishes.
/// Scopes nest, and any of them can stop a run.
class StopScope {
 public:
  explicit StopScope(std::stop_token token);
  /// `should_stop` is called on this thread, during runs, at most ten times a second. It must not use the model.
  explicit StopScope(std::function<bool()> should_stop);
  StopScope(const StopScope&) = delete;
  StopScope& operator=(const StopScope&) = delete;
  ~StopScope();

 private:
  friend struct StopScopes;
  std::stop_token token_;
  std::function<bool()> should_stop_;
  std::chrono::steady_clock::time_point next_call_;
  StopScope* outer_;
};

}  // namespace cotan
