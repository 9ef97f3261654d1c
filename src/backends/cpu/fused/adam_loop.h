// Finds the fused kernels that are Adam's update, which has a loop of its own.
//
// Optimizers are ordinary graphs, and so any of them runs. But the strip machine takes this one's seven streams in
// turn. A plain loop has all of them in flight, and on weights that are in cache takes little over half as long.
#pragma once

#include "codegen/kernel.h"

namespace cotan::cpu {

/// Has the accesses and the numbers that `adam_update` is called with.
class AdamLoop {
 public:
  /// Nothing unless the kernel computes just that, in f32 and on contiguous arrays.
  static std::optional<AdamLoop> from(const Kernel& kernel);

  /// `pointers` has the address of each access, with its offset applied.
  void run(void* const* pointers, int threads) const;

 private:
  class Matcher;
  /// One value for the whole kernel.
  struct Number {
    int access = -1;
    float constant = 1;  // if there is no access
  };
  struct Moment {
    int before = -1, after = -1;
    Number keep, take;
  };

  int64_t count_ = 0;
  int gradient_ = -1, weight_ = -1, next_weight_ = -1;
  Moment mean_, square_;
  Number clip_, decay_, rate_, epsilon_;
  std::optional<Number> penalty_;
};

}  // namespace cotan::cpu
