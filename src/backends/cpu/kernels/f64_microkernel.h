// The vector code under f64 products: three ways to multiply blocks that are in cache, and the copies that feed them.
#pragma once

#include "backends/cpu/kernels/strided_product.h"
#include "backends/cpu/platform.h"

namespace cotan::cpu {

/// The arrays of a `StridedProduct`. C becomes alpha A B, or has that added.
struct F64Operands {
  const double *a, *b;
  double* c;
  double alpha = 1;
  bool adds = false;
};

/// Tiles take A in strips of kStripRows, and B in panels. These are the elements from each to the next.
struct TilePitches {
  int64_t a_strip, b_panel;
};

/// A batch of [depth, columns] matrices that are to be cut into panels of some width W.
struct PanelCopy {
  const double* from;
  MatrixPlaces places;
  int64_t matrices, depth, columns;
  double* to;  ///< Gets each matrix's panels in turn. In one, [k, j] is at k * W + j. A last one is not filled up.
};

/// None reads or writes beyond the elements of its matrices.
struct F64Microkernels {
  int64_t lanes, panel_columns;
  /// Lanes are columns, which must be adjacent within a panel of B.
  void (*multiply_tiles)(const StridedProduct& product, const F64Operands& operands, TilePitches pitches);
  /// Lanes are steps of the depth, which must be adjacent in A and in B.
  void (*multiply_dots)(const StridedProduct& product, const F64Operands& operands);
  /// Lanes are matrices, which must be adjacent in A, B and C.
  void (*multiply_across)(const StridedProduct& product, const F64Operands& operands);
  /// to[i] += factor * from[i], for a product so small that blocking it would take longer.
  void (*add_scaled)(double factor, const double* from, int64_t count, double* to);
  /// W is `panel_columns`.
  void (*copy_panels)(const PanelCopy& copy);
  /// W is kStripRows, so the transpose of A becomes its strips.
  void (*copy_strips)(const PanelCopy& copy);
};

const F64Microkernels& f64_microkernels(Isa isa);

}  // namespace cotan::cpu
