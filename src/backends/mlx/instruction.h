// A graph as the module sees it: a list of MLX's operations, in plain structs that need no code of the library's.
#pragma once

#include <variant>

#include "ops/attributes.h"

namespace cotan::mlx {

// The operations that MLX has and the IR has not. In a graph, each is the attributes of a `BackendOp`.

/// (x) in row-major order.
struct Dense {};

/// (x [N, ..., C], w [C_out, window..., C / groups]). Padding is not negative.
struct Convolution {
  Ints stride, before, after, dilation, input_dilation;
  int64_t groups;
};

/// (x [N, ..., C]) -> a view of each place that a window takes in it, [N, places..., C, window...].
struct Windows {
  Ints stride, dilation;
};

/// (indices) counted from the front and clamped. One that is out of range makes the run fail.
struct CheckedIndices {
  int64_t length;
  bool wraps;
  OpKind user;
};

/// (q, k, v, [mask]) as [B, H, S, D]. What a fully masked row gives is undefined.
struct FusedAttention {
  double scale;
  bool causal;
};

std::string describe(const Dense& dense);
std::string describe(const Convolution& convolution);
std::string describe(const Windows& windows);
std::string describe(const CheckedIndices& check);
std::string describe(const FusedAttention& attention);

/// One element of the instruction's type.
struct Element {
  alignas(8) std::byte bytes[8];
};

struct Padding {
  Ints before, interior;
  Element value;
};

/// A node with one result, which MLX computes by its own rules: rewrites.h leaves only those where they equal ours.
struct Instruction {
  OpKind kind;
  TensorType type;
  std::vector<uint32_t> operands;  ///< Places in the list of a run's sources, followed by the instructions' results.
  std::variant<std::monostate, Element, Padding, AxisAttributes, AxesAttributes, TransposeAttributes, SliceAttributes,
               SortAttributes, IndexAttributes, NormAttributes, Dense, Convolution, Windows, CheckedIndices,
               FusedAttention>
      details;
};

}  // namespace cotan::mlx
