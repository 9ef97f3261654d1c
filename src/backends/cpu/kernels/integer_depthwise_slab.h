// The vector code of a depthwise convolution of bytes, with a channel in each 32-bit lane.
//
// The input lines under a line of results are first stacked, so that a lane holds one channel of several: four bytes
// for a dot product, or else two 16-bit numbers. Each stack then serves every tap along the line. A 3 x 3
// window does that in registers, and has a file of its own.
//
//   input lines   a0 a1 a2 a3 ...
//                 b0 b1 b2 b3 ...   ->   stacks (a0 b0 c0) (a1 b1 c1) (a2 b2 c2) ...   ->   3 dot products a result
//                 c0 c1 c2 c3 ...
#pragma once

#include <cstdint>

#include "backends/cpu/kernels/integer_convolution.h"
#include "backends/cpu/kernels/integer_finish.h"

namespace cotan::cpu {

/// Some pixels of one slab of channels. In scratch memory, each stack, term and pixel's sums has kSlabColumns lanes.
struct DepthwiseTask {
  const IntegerConvolutionShape& shape;
  const IntegerOperands& operands;
  const IntegerFinish& finish;
  bool weights_are_centred;
  ResultBlock block;
  int64_t longest_line;
  int32_t *weights, *sums, *stacks;
};

/// A term is one stack times its weights. This many, which make up a 3 x 3 window, are added in one pass.
constexpr int terms_per_pass(bool uses_dot) { return uses_dot ? 3 : 6; }

void convolve_slab(Isa isa, const DepthwiseTask& task);

/// A group with more outputs than this fills a panel, and makes a fair matrix product.
inline constexpr int64_t kMostRepeats = 16;

/// to[i] = from[i / repeats], for `count` bytes of `from`.
void repeat_bytes(Isa isa, const uint8_t* from, int64_t count, int64_t repeats, uint8_t* to);

}  // namespace cotan::cpu
