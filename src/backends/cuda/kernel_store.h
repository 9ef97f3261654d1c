// Takes kernels from source onto a card, and off it again.
#pragma once

#include <string_view>

#include "backends/cuda/card.h"

namespace cotan::cuda {

/// A kernel stays on its card while anybody holds this.
struct LoadedKernel {
  Owned<Module> module;
  Function function = nullptr;
  size_t code_bytes = 0;
  int static_shared_bytes = 0;
  int most_threads = 0;  ///< That a block has the registers for.

  /// Throws unless such a card can launch it so. `step` is for the message.
  void check_fit(const Launch& shape, const CardFacts& card, std::string_view step) const;
};
using LoadedKernels = std::vector<std::shared_ptr<const LoadedKernel>>;

/// Thread-safe. Get it with `per_card`, and use it with the card current.
class KernelStore {
 public:
  explicit KernelStore(const Card& card) : facts_(card.facts()) {}

  /// The kernel of each source. Those that neither this process nor the disk cache has are compiled side by side.
  /// An `architecture` before the card's own gives the code that such a card would run.
  LoadedKernels load(std::span<const std::string_view> sources, int architecture);

  /// If more than `most` are held by nobody, gives up all of those but the latest half of that many. The card must
  /// finish its work before they are dropped.
  LoadedKernels take_idle(size_t most);

 private:
  struct Entry {
    std::shared_ptr<const LoadedKernel> kernel;
    uint64_t last_load = 0;
  };

  const CardFacts& facts_;
  std::mutex mutex_;
  std::map<std::string, Entry> entries_;  // by their target and the digest of their source
  uint64_t loads_ = 0;
};

}  // namespace cotan::cuda
