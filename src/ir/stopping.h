// The points at which a run heeds the `StopScope`s of its thread.
#pragma once

#include "cotan/stopping.h"

namespace cotan {

/// Throws `ErrorKind::Stopped` if one of them asks for a stop.
void heed_stop();

/// For a caller that looks for a stop itself, between pieces of work that it would rather finish. Once this piece has
/// taken longer than `patience`, its runs end when `is_stop_asked`, which may be null. False if they did.
bool run_unless_stopped(const std::function<bool()>& is_stop_asked, const std::function<void()>& work,
                        std::chrono::seconds patience = std::chrono::seconds(1));

/// Hides them while it lives, for work that must not be left half done.
class Unstoppable {
 public:
  Unstoppable();
  Unstoppable(const Unstoppable&) = delete;
  Unstoppable& operator=(const Unstoppable&) = delete;
  ~Unstoppable();

 private:
  StopScope* hidden_;
};

}  // namespace cotan
