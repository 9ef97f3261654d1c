// Draws a fresh seed.
#include "ir/seed_source.h"

#include <random>

namespace cotan {

Tensor SeedSource::next() {
  thread_local std::random_device entropy;  // not a generator, whose state a forked process would share
  return Tensor::full({}, static_cast<int64_t>(uint64_t{entropy()} << 32 | count_++), DType::I64);
}

}  // namespace cotan
