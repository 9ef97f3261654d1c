// The order in which threads read weights that they use only once, as in a product of one row.
//
// Such a product waits for memory, and the hardware prefetches only so far along each stream of addresses. A core gets
// a fifth more along four streams than along one, so each thread goes through its share at four places at once:
//
//     pieces   | a thread's share                      | the next thread's ...
//     streams  | 0 1 2 3 | 0 1 2 3 | 0 1 2 3 | 0 1 2   |     Pieces with one number are multiplied side by side.
#pragma once

#include <cstdint>
#include <span>

#include "backends/cpu/function_ref.h"

namespace cotan::cpu {

/// Eight were measured to be slower.
inline constexpr int kStreams = 4;

/// Asks for the line that is a little further along a stream of weights with so many bits. It may be beyond them.
///
/// Fetching from afar is left to the hardware: on Zen 3, asking 1 KiB ahead made 8-bit codes a fifth slower. Narrower
/// ones take more instructions for each line, so the core sees fewer lines ahead by itself, and gains from a longer
/// lead.
template <int Bits>
[[gnu::always_inline]] inline void prefetch_along(const void* stream) {
  constexpr uintptr_t kLead = Bits < 8 ? 512 : 256;
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(stream) + kLead));
}

class Streams {
 public:
  using Multiply = FunctionRef<void(std::span<const int64_t> pieces)>;
  using OnFinished = FunctionRef<void(int64_t first_piece, int64_t end_piece, int worker)>;

  /// A piece lies in `ways` runs of memory, each of `bytes`, and so takes that many of the streams.
  Streams(int64_t pieces, int ways, int64_t bytes, int threads);

  /// Gives `multiply` each piece once, with those that go beside it. `on_finished`, if set, gets each once too, in runs
  /// that are long enough to repay starting an epilogue.
  void run(Multiply multiply, OnFinished on_finished) const;

 private:
  void run_task(int64_t share, int64_t task, int64_t tasks, int worker, Multiply multiply,
                OnFinished on_finished) const;

  int64_t pieces_;
  int streams_, threads_;
  int64_t tasks_, long_tasks_;  // in each share
};

}  // namespace cotan::cpu
