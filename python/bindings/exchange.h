// Borrowing another library's array without calling its `__dlpack__`, which in PyTorch takes longer than a small step.
#pragma once

#include "conversions.h"

namespace bindings {

/// The library that an array belongs to, through the table of C functions that DLPack 1.2 lets its type offer.
class Lender {
 public:
  explicit Lender(nb::handle array);

  /// A DLPack capsule, or the array itself if there is no quicker way than its `__dlpack__`.
  nb::object exported() const;
  /// Orders cotan's work on that card after what is still computing the array. Once the result is destroyed, the
  /// library's further work on the array follows cotan's. It may be destroyed on any thread.
  std::shared_ptr<const void> lend(int card) const;

 private:
  struct Table;
  /// False also if the library does not say.
  bool is_on_default_stream(int card) const;

  nb::handle array_;
  const Table* table_ = nullptr;
};

}  // namespace bindings
