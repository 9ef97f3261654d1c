// The small matchers that raising is made of, and the raisers that use them.
//
// Exporters order and group the same arithmetic in many ways, so the matchers read what an expression is, such as a
// product of powers, and not how it was spelled. They look through broadcasts: what they give has the rank of what they
// were given, but may have 1 on some axes.
#pragma once

#include "ops/building.h"

namespace cotan {

/// How often each value of the graph that is being raised has been read, in the graph that it came from.
class Uses {
 public:
  void set(const Value& value, int count);
  /// 1 for a value that a raiser made along the way.
  int of(const Value& value) const;

 private:
  std::vector<int> counts_;  ///< By node. Raisers only look into nodes that have one result of interest.
};

/// Whether `value` is the first result of a node of that kind. False for a null value.
bool is(const Value& value, OpKind kind);
bool is_same(const Value& a, const Value& b);
Value operand(const Value& value, size_t index = 0);
/// The operand if `value` is of that kind, or else `value`.
Value skip(OpKind kind, const Value& value);
/// Looks through broadcasts, and through casts between `dtype` and its accumulator type, which change rounding alone.
Value bare(const Value& value, DType dtype);
inline Value bare(const Value& value) { return bare(value, value.dtype()); }

/// The value of every element, if they are known to be the same.
std::optional<double> number(const Value& value);
/// Whether `value` is `exact`, as far as that type can tell.
bool is_close(double value, double exact, DType dtype);

/// scale * core + offset.
struct Affine {
  Value core;
  double scale = 1, offset = 0;
};
Affine as_affine(const Value& value);

/// A coefficient times powers of values. A value that is read elsewhere too is left whole.
struct Product {
  struct Factor {
    Value base;
    double exponent;
  };
  double coefficient = 1;
  std::vector<Factor> factors;
};
Product as_product(const Value& value, const Uses& uses);

/// Coefficients from the constant one up.
using Cubic = std::array<double, 4>;
std::optional<Cubic> as_cubic(const Value& value, const Value& x);

// Each raiser gives a value that equals `root` and has its type, or a null one. It leaves the nodes that it matched for
// their other readers. What comes before `root` has been raised already.

Value raise_activation(const Value& root, const Uses& uses);
Value raise_softmax(const Value& root, const Uses& uses);
Value raise_norm(const Value& root, const Uses& uses);
/// Takes a following scale or shift into a norm.
Value raise_norm_weights(const Value& root, const Uses& uses);
/// norm(x) * (1 + scale) + shift, whose backward op needs x alone and not its normalised copy.
Value raise_adaptive_norm(const Value& root, const Uses& uses);
Value raise_rotary(const Value& root, const Uses& uses);
class CausalMasks;
Value raise_attention(const Value& root, const Uses& uses, CausalMasks& masks);

}  // namespace cotan
