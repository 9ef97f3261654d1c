#include "platform/fault_shield.h"

#include <sys/mman.h>
#include <unistd.h>

#include <csignal>
#include <cstdint>
#include <mutex>
#include <vector>

namespace cotan {

struct FaultShield::Handler {
  /// Never destroyed, since a shield may outlive `main`.
  static Handler& instance() {
    static Handler& handler = *new Handler;
    return handler;
  }

  static void on_signal(int signal, siginfo_t* details, void* /*context*/) {
    Handler& self = instance();
    const bool is_fault = details->si_code == BUS_ADRERR || details->si_code == BUS_OBJERR;
    if (is_fault && self.fill_with_zeros(reinterpret_cast<uintptr_t>(details->si_addr))) return;
    sigaction(signal, &self.previous, nullptr);
    if (!is_fault) raise(signal);  // a fault comes again by itself
  }

  /// The lock is safe in a handler here: a fault interrupts only the thread that reads, which does not hold it then.
  bool fill_with_zeros(uintptr_t address) {
    const std::lock_guard lock(mutex);
    uintptr_t lost_until = 0;
    for (FaultShield* shield : shields) {
      const auto begin = reinterpret_cast<uintptr_t>(shield->mapped_.data()), end = begin + shield->mapped_.size();
      if (address < begin / page_bytes * page_bytes || address >= end) continue;
      shield->was_hit_ = true;
      lost_until = end;
    }
    const uintptr_t page = address / page_bytes * page_bytes;
    return lost_until > 0 && mmap(reinterpret_cast<void*>(page), lost_until - page, PROT_READ,
                                  MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != MAP_FAILED;
  }

  static bool is_installed() {
    struct sigaction current{};
    return sigaction(SIGBUS, nullptr, &current) == 0 && current.sa_sigaction == on_signal;
  }

  void add(FaultShield* shield) {
    const std::lock_guard lock(mutex);
    shields.push_back(shield);
    if (is_installed()) return;
    struct sigaction action{};
    action.sa_sigaction = on_signal;
    action.sa_flags = SA_SIGINFO | SA_ONSTACK;
    sigaction(SIGBUS, &action, &previous);
  }

  void remove(FaultShield* shield) {
    const std::lock_guard lock(mutex);
    std::erase(shields, shield);
    if (shields.empty() && is_installed()) sigaction(SIGBUS, &previous, nullptr);
  }

  const uintptr_t page_bytes = sysconf(_SC_PAGESIZE);
  std::mutex mutex;
  std::vector<FaultShield*> shields;
  struct sigaction previous{};
};

FaultShield::FaultShield(std::span<const std::byte> mapped) : mapped_(mapped) { Handler::instance().add(this); }
FaultShield::~FaultShield() { Handler::instance().remove(this); }

}  // namespace cotan
