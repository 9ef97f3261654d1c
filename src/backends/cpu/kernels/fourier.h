// Fourier transforms of rows of any length, in f32 or f64. ops/fourier.h has their layouts and their definition.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace cotan::cpu {

struct FourierShape {
  int64_t rows, length;
  bool is_real = false, is_inverse = false;
  double scale = 1;
};

template <class T>
struct FourierTables;

template <class T>
class FourierPlan {
 public:
  FourierPlan(const FourierShape& shape, int threads);

  /// "rows in lanes", "matrix" or "chirp".
  const char* method() const;
  size_t scratch_bytes() const;
  /// x and y do not overlap. The result does not depend on the threads.
  void run(const T* x, T* y, void* scratch) const;

 private:
  FourierShape shape_;
  std::shared_ptr<const FourierTables<T>> tables_;  ///< Shared by all plans of this length, in either direction.
  int workers_;                                     ///< The threads that take rows of their own.
  int threads_in_row_ = 1;                          ///< Or else those that share each row.
};

}  // namespace cotan::cpu
