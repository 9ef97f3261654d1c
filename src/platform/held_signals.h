// Putting off the signals that would end the process, until some work has been saved.
#pragma once

namespace cotan {

/// While one lives, a hang-up, Ctrl-C, SIGTERM, a closed pipe or a limit on file size is only noted. It ends the
/// process when the last one is gone. Signals that the program handles or ignores are left to it, and a second Ctrl-C
/// or SIGTERM takes effect at once.
class HeldSignals {
 public:
  HeldSignals();
  HeldSignals(const HeldSignals&) = delete;
  HeldSignals& operator=(const HeldSignals&) = delete;
  ~HeldSignals();

  static bool has_arrived();
};

}  // namespace cotan
