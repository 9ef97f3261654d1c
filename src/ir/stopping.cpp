// Each thread's chain of stop scopes.
#include "ir/stopping.h"

#include <utility>

namespace cotan {
namespace {

// A callback may be slow: Python's waits 5 ms for the GIL whenever another thread is busy.
constexpr std::chrono::milliseconds kBetweenCalls(100);

thread_local StopScope* innermost = nullptr;

}  // namespace

struct StopScopes {
  static bool asks(StopScope& scope) {
    if (!scope.should_stop_) return scope.token_.stop_requested();
    const auto now = std::chrono::steady_clock::now();
    if (now < scope.next_call_) return false;
    scope.next_call_ = now + kBetweenCalls;
    return scope.should_stop_();
  }

  static bool any_asks() {
    for (StopScope* scope = innermost; scope; scope = scope->outer_)
      if (asks(*scope)) return true;
    return false;
  }
};

StopScope::StopScope(std::stop_token token) : token_(std::move(token)), outer_(std::exchange(innermost, this)) {}

StopScope::StopScope(std::function<bool()> should_stop)
    : should_stop_(std::move(should_stop)), outer_(std::exchange(innermost, this)) {}

// Python's generators and coroutines may leave their scopes in any order.
StopScope::~StopScope() {
  StopScope** link = &innermost;
  while (*link && *link != this) link = &(*link)->outer_;
  if (*link) *link = outer_;
}

void heed_stop() {
  if (StopScopes::any_asks()) throw Error(ErrorKind::Stopped, "the run was stopped");
}

bool run_unless_stopped(const std::function<bool()>& is_stop_asked, const std::function<void()>& work,
                        std::chrono::seconds patience) {
  const auto deadline = std::chrono::steady_clock::now() + patience;
  bool has_stopped = false;
  const auto should_stop = [&] {
    return has_stopped =
               has_stopped || (is_stop_asked && std::chrono::steady_clock::now() > deadline && is_stop_asked());
  };
  const StopScope scope{std::function<bool()>(std::ref(should_stop))};
  try {
    work();
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::Stopped || !has_stopped) throw;
    return false;
  }
  return true;
}

Unstoppable::Unstoppable() : hidden_(std::exchange(innermost, nullptr)) {}

Unstoppable::~Unstoppable() { innermost = hidden_; }

}  // namespace cotan
