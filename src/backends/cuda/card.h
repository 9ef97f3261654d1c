// One GPU: what it is, its context, and launching kernels on it.
#pragma once

#include <map>
#include <mutex>
#include <span>

#include "backends/cuda/driver.h"

namespace cotan::cuda {

/// What code generation needs to know. The defaults describe a usual card, for planning without one.
struct CardFacts {
  std::string name;
  int architecture = 80;  ///< Ten times the compute capability.
  int processors = 108;
  int shared_bytes = 99 << 10;  ///< The most that one block may have, static and dynamic together.
  size_t memory_bytes = 0;
  bool has_memory_pools = true;
  bool starts_kernels_early = false;  ///< Whether a graph can have dependent launches.
};

/// Needs an initialised driver, but creates no context.
CardFacts read_card_facts(int index);

struct Launch {
  int64_t blocks = 1;
  int threads = 1;
  int shared_bytes = 0;
  bool starts_early =
      false;  ///< Before the kernels that it follows have ended, which hides the time that a start takes.
  bool takes_one_struct = false;  ///< Which the driver places, so that it may be aligned to more than eight bytes.
  bool is_cooperative = false;  ///< All its blocks run at once, so they may wait for each other. It never starts early.
};

/// Thread-safe, and never destroyed. It uses the primary context, which it shares with other libraries in the process.
class Card {
 public:
  static Card& at(int index);
  /// Those that `at` has given.
  static std::vector<Card*> opened();

  int index() const { return index_; }
  const CardFacts& facts() const { return facts_; }

  /// Makes the card this thread's current one while it lives. The driver's functions need that.
  class Scope {
   public:
    explicit Scope(const Card& card) : is_pushed_(driver().push_context(card.context_) == Result::Success) {}
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

   private:
    bool is_pushed_;
  };

  /// The arguments are laid out as the kernel's parameters are, so a struct of pointers and i64s takes several.
  void launch(Function kernel, const Launch& shape, std::span<const std::byte> arguments, Stream stream) const;

 private:
  explicit Card(int index);

  int index_;
  CardFacts facts_;
  Context context_ = nullptr;
};

/// The `T` that belongs to a card, made from the card when it is first asked for. It is never destroyed.
template <class T>
T& per_card(Card& card) {
  static std::mutex mutex;
  static auto& all = *new std::map<int, T*>;
  const std::lock_guard lock(mutex);
  T*& entry = all[card.index()];
  if (!entry) {
    const Card::Scope scope(card);
    entry = new T(card);
  }
  return *entry;
}

}  // namespace cotan::cuda
