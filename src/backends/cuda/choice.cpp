// Only a context can tell how much is free, and it takes some hundred MiB itself. So as few cards as can be are opened,
// and those that are passed over are closed again.
#include "backends/cuda/choice.h"

#include <algorithm>
#include <list>

#include "backends/cuda/queue.h"

namespace cotan::cuda {
namespace {

constexpr size_t kLeastFreeBytes = 256 << 20;  // for the libraries' kernels and workspaces, and a small model

/// Holds a card open, if it will open: another process may have it for itself.
class Visit {
 public:
  explicit Visit(int card) : card(card) {
    if (driver().retain_context(&context_, card) != Result::Success) context_ = nullptr;
    if (!context_ || driver().push_context(context_) != Result::Success) return;
    if (driver().get_memory(&free_bytes, &total_bytes) != Result::Success) free_bytes = 0;
    Context popped = nullptr;
    (void)driver().pop_context(&popped);
  }
  Visit(const Visit&) = delete;
  Visit& operator=(const Visit&) = delete;
  ~Visit() {
    if (context_) (void)driver().release_context(card);
  }

  bool has_room() const { return free_bytes >= kLeastFreeBytes; }
  bool is_mostly_free() const { return has_room() && free_bytes >= total_bytes / 2; }

  int card;
  size_t free_bytes = 0, total_bytes = 0;

 private:
  Context context_ = nullptr;
};

bool is_in_use(int card) {
  unsigned flags = 0;
  int is_active = 0;
  return driver().get_context_state(card, &flags, &is_active) == Result::Success && is_active != 0;
}

/// A queue needs a kernel, a stream and a pool, which are all that a program does.
bool works(int card) try {
  per_card<Queue>(Card::at(card));
  return true;
} catch (const Error&) {
  return false;
}

}  // namespace

std::optional<int> choose_card(std::vector<int> cards) {
  std::ranges::stable_sort(cards, std::greater(), [](int card) { return read_card_facts(card).processors; });
  std::vector<int> unused;
  for (const int card : cards) {
    if (!is_in_use(card)) {
      unused.push_back(card);
    } else if (Visit(card).has_room() && works(card)) {
      return card;
    }
  }

  std::list<Visit> visits;
  for (auto next = unused.begin(); next != unused.end() || !visits.empty();) {
    if (next != unused.end() && std::ranges::none_of(visits, &Visit::is_mostly_free)) {
      visits.emplace_back(*next++);
      continue;
    }
    const auto roomiest = std::ranges::max_element(visits, {}, &Visit::free_bytes);
    if (roomiest->has_room() && works(roomiest->card)) return roomiest->card;
    visits.erase(roomiest);
  }
  return std::nullopt;
}

}  // namespace cotan::cuda
