// The kernel between the two products of a chunk of codegen/chunked_loss.h, for the usual case.
//
//   (labels i64[R], logits [R, C], dy f32[R]) -> the logits' cotangent, which may take their memory; losses f32[R]
#pragma once

#include "backends/cuda/site.h"
#include "ops/op.h"

namespace cotan::cuda {

/// Of the `BackendOp`.
struct RowLossesAttributes {
  int64_t ignore_index;
};
std::string describe(const RowLossesAttributes& losses);

inline constexpr size_t kLogitsOperand = 1;

/// A `ChunkKernel`.
Values emit_row_losses(const Application& op, const Value& labels, const Value& product, const Value& dy);
void lower_row_losses(Site& site);

}  // namespace cotan::cuda
