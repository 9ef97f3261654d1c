// Random choices on the host, from a chain of hashes.
#include "ir/seeds.h"

#include <xxhash.h>

#include <numeric>

namespace cotan {

uint64_t derive_seed(uint64_t seed, std::string_view purpose) { return XXH64(purpose.data(), purpose.size(), seed); }

int64_t draw_below(int64_t bound, uint64_t& seed) {
  seed = derive_seed(seed, "swap");
  return static_cast<int64_t>(seed % static_cast<uint64_t>(bound));
}

Ints shuffled(int64_t count, uint64_t seed) {
  Ints order(count);
  std::iota(order.begin(), order.end(), 0);
  for (int64_t last = count - 1; last > 0; --last) std::swap(order[last], order[draw_below(last + 1, seed)]);
  return order;
}

}  // namespace cotan
