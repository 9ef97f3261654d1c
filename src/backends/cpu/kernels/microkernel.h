// The vector code under every matrix product, convolution and attention: a block product, and the packing it wants.
#pragma once

#include <cstdint>
#include <limits>

#include "backends/cpu/platform.h"

namespace cotan::cpu {

/// The rows of A that one register tile spans. Six rows of two vectors fill 16 registers, and of four vectors, 32.
inline constexpr int64_t kStripRows = 6;
/// The columns of B that one register tile spans, on the widest instruction set.
inline constexpr int64_t kWidestPanel = 64;

/// Memory to prefetch from within a block product's innermost loop, where waiting for it costs nothing. It is cut into
/// walks of one cache line for each kDepthPerPrefetch steps of depth, and each register tile takes up to two walks.
struct Lookahead {
  static constexpr int64_t kDepthPerPrefetch = 8, kMostWalks = 256;

  /// Covers `runs` runs of bytes, for a product of the given depth.
  void cover_bytes(const void* first, int64_t runs, int64_t run_stride, int64_t run_bytes, int64_t depth);
  /// The same, counting in floats.
  void cover(const float* first, int64_t runs, int64_t run_stride, int64_t run_floats, int64_t depth) {
    constexpr int64_t kBytes = sizeof(float);
    cover_bytes(first, runs, run_stride * kBytes, run_floats * kBytes, depth);
  }

  int64_t walks = 0, step_bytes = 0;
  uintptr_t starts[kMostWalks];  // not pointers, since a walk may leave its array
};

/// C = clamp(A B + bias + addend), for a B that fits the L2 cache. A strip of A stays in L1 while all of B streams
/// past.
///
/// A is read in place, one broadcast at a time, and two tables of offsets say where: that covers any strides, and the
/// patches of a convolution too. B is cut into panels of `panel_columns`, and must be readable to the end of the vector
/// that holds its last column.
struct BlockProduct {
  int64_t rows, columns, depth;
  const float* a;  // A[i, k] = a[a_rows[i] + a_depth[k]]
  const int64_t *a_rows, *a_depth;
  const float* b;  // row k of panel p starts at b[p * b_panel_stride + k * b_depth_stride]
  int64_t b_panel_stride, b_depth_stride;
  float* c;  // C[i, j] = c[c_rows[i] + j]
  const int64_t* c_rows;
  const float* addend = nullptr;  // addressed as C is, and may be C
  const float* bias = nullptr;
  float low = -std::numeric_limits<float>::infinity();
  float high = std::numeric_limits<float>::infinity();
  /// A promise that a_depth[k] is k, which spares the innermost loop the table.
  bool a_is_contiguous = false;
  /// What to fetch meanwhile, for a later product.
  const Lookahead* lookahead = nullptr;
};

/// A matrix whose element [k, j] is at data[depth_offsets[k] + j * column_stride].
template <class Element>
struct StridedMatrix {
  const Element* data;
  const int64_t* depth_offsets;
  int64_t depth, columns, column_stride;
};
using PackSource = StridedMatrix<float>;

struct Microkernels {
  int64_t lanes, panel_columns;
  void (*multiply)(const BlockProduct& product);
  /// Writes panels whose depth stride is `panel_columns`, and pads the last vector of each row with zeros.
  void (*pack)(const PackSource& source, float* panels, int64_t panel_stride);
  /// to[j * to_stride + i] = from[i * from_stride + j], for i below `rows` and j below `columns`.
  void (*transpose)(const float* from, int64_t from_stride, int64_t rows, int64_t columns, float* to,
                    int64_t to_stride);
};

const Microkernels& microkernels(Isa isa);

}  // namespace cotan::cpu
