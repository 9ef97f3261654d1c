// Looking values up among a node's keys, in a number of ops that goes with the logarithm of their count.
#pragma once

#include "ops/building.h"

namespace cotan::onnx {

class KeyTable {
 public:
  /// `keys` are numbers, [count], or rows of integers, [count, width], such as strings or n-grams.
  explicit KeyTable(const Tensor& keys);

  int64_t size() const { return count_; }
  /// The i64 place of each number or row of `x`, and `size()` for one that is no key. NaN is a key like any other, of
  /// equal keys the last counts, and rows of two widths are compared as if zeros followed the shorter.
  Value find(const Value& x) const;

 private:
  template <class T>
  void sort_keys(const std::vector<T>& keys);
  void hash_rows();
  Value find_number(const Value& x) const;

  int64_t count_;
  Tensor sorted_, places_;  ///< The distinct numbers, or the rows' hashes. The last repeats up to a power of two.
  int64_t place_of_nan_;
  Tensor rows_, multipliers_;  ///< Null for numbers.
};

/// Whether the rows along the last axes are equal, as if zeros followed the shorter.
Value equal_rows(const Value& a, const Value& b);
/// Adds zeros to the last axis, or cuts it.
Value with_width(const Value& rows, int64_t width);

}  // namespace cotan::onnx
