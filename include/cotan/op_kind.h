// The kinds of node that a graph can hold.
#pragma once

#include <cstdint>
#include <string>

#include "cotan/error.h"

namespace COTAN_PUBLIC cotan {

/// Use the names: the numbers behind them change when ops are added.
// clang-format off
enum class OpKind : uint8_t {
  // Primitives. A backend that lowers these runs every graph without linear algebra.
  Input, Parameter, Constant, Fill, Iota,
  Neg, Abs, Sign, Exp, Expm1, Log, Log1p, Sqrt, Rsqrt, Sin, Cos, Tan, Atan, Tanh, Sigmoid, Erf, Floor, Ceil, Round, Not,
  Add, Sub, Mul, Div, Rem, Pow, Max, Min, And, Or, Xor, ShiftLeft, ShiftRight, Equal, Less, LessEqual, Select, Cast,
  ReduceSum, ReduceProd, ReduceMax, ReduceMin, ArgMax, ArgMin, CumSum, ArgSort,
  Reshape, Transpose, Broadcast, Slice, Reverse, Pad, Concat, Gather, Scatter,
  MatMul, Conv, ConvBackwardInput, ConvBackwardWeight, WindowSum, WindowArgMax,
  StopGradient, Barrier,

  // Linear algebra. These have no decomposition, so a device that lacks one refuses it.
  Lu, LuSolve, Det, TriangularSolve, Cholesky, Qr, Eigh, Svd,

  // Control. A backend may claim these, and otherwise the runtime carries them out from the host.
  Scan, While, Cond, Guard,

  // Composites. Each carries its decomposition, and a backend claims one only to be faster.
  Relu, ReluBackward, Activation, ActivationBackward,
  Softmax, SoftmaxBackward, SoftmaxCrossEntropy, SoftmaxCrossEntropyBackward,
  LinearCrossEntropy, LinearCrossEntropyBackward,
  LayerNorm, LayerNormBackward, RmsNorm, RmsNormBackward, GroupNorm, GroupNormBackward, BatchNorm, BatchNormBackward,
  AdaLayerNorm, AdaLayerNormBackward,
  MaxPool, MaxPoolBackward, Attention, AttentionBackward, Rotary, RandomBits, CustomGradient,
  StraightThrough, AllReduce,
  Quantize, Dequantize, DynamicQuantize, IntegerMatMul, IntegerConv,
  DecodeWeights, QuantizedMatMul, QuantizedMatMulBackward, QuantizedGather,
  CachedAttention, Sample,
  Recurrent, RecurrentBackward, NonMaxSuppression, TreeEnsemble, Fourier,

  // A backend's private step, such as packing weights. Only graphs that are being compiled have it. Keep it last.
  BackendOp,
};
// clang-format on

/// "matmul", "layer_norm_backward" and so on.
std::string to_string(OpKind kind);

}  // namespace cotan
