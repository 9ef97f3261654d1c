// One row times a packed matrix of f32, f16 or bf16: all that a float model does with its weights for each new token.
#pragma once

#include "backends/cpu/kernels/epilogue.h"
#include "backends/cpu/kernels/streams.h"
#include "cotan/dtype.h"

namespace cotan::cpu {

class RowProduct {
 public:
  /// Whether there are panels for all of each thread's streams. Otherwise a `Product`, which can share the depth too,
  /// is quicker.
  static bool suits(int64_t depth, int64_t columns, int threads);

  RowProduct(int64_t depth, int64_t columns, DType b_type, int threads);

  /// `a` is contiguous, and `packed` is what `pack_matrix` made.
  void run(const float* a, const void* packed, float* c, const Epilogue& epilogue) const;

  struct Operands {
    const float* a;
    const void* packed;
    float* c;
    const Epilogue& epilogue;
    int64_t depth, columns;
  };
  using Kernel = void (*)(const Operands& operands, std::span<const int64_t> panels);

 private:
  int64_t depth_, columns_, panel_columns_;
  Kernel kernel_;
  Streams streams_;
};

}  // namespace cotan::cpu
