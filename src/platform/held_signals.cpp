#include "platform/held_signals.h"

#include <unistd.h>

#include <atomic>
#include <csignal>
#include <mutex>

namespace cotan {
namespace {

constexpr int kSignals[] = {SIGHUP, SIGINT, SIGTERM, SIGPIPE, SIGXFSZ};

// Signals belong to the whole process, and so do these.
std::mutex mutex;
int holders = 0;
std::atomic<pid_t> holding_process = 0;
std::atomic<int> arrived = 0;

void note(int signal) {
  const bool is_insisted_on = arrived.exchange(signal) != 0 && (signal == SIGINT || signal == SIGTERM);
  if (!is_insisted_on && getpid() == holding_process) return;  // a child of fork has nothing to save
  std::signal(signal, SIG_DFL);
  std::raise(signal);
}

void replace_handlers(void (*from)(int), void (*to)(int)) {
  for (const int signal : kSignals) {
    struct sigaction current{}, next{};
    next.sa_handler = to;
    next.sa_flags = SA_RESTART;
    if (sigaction(signal, nullptr, &current) == 0 && current.sa_handler == from) sigaction(signal, &next, nullptr);
  }
}

}  // namespace

HeldSignals::HeldSignals() {
  const std::lock_guard lock(mutex);
  holding_process = getpid();
  if (holders++ == 0) replace_handlers(SIG_DFL, note);
}

HeldSignals::~HeldSignals() {
  const std::lock_guard lock(mutex);
  if (--holders > 0) return;
  replace_handlers(note, SIG_DFL);
  if (const int signal = arrived.exchange(0)) kill(getpid(), signal);
}

bool HeldSignals::has_arrived() { return arrived != 0; }

}  // namespace cotan
