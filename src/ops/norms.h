// The arithmetic that all norms share.
#pragma once

#include "ops/op.h"

namespace cotan {

/// All in the accumulator type, with the reduced axes kept. Without centring, `mean` is null.
struct Normalized {
  Value x, mean, variance, inverse_deviation;
};
Normalized normalize(const Value& x, const Ints& axes, double eps, bool centers);

/// The gradient of a norm's input, from that of the normalised values.
Value normalize_backward(const Normalized& forward, const Value& cotangent, const Ints& axes);

AttributesPtr make_norm_attributes(const NormAttributes& norm, const Check& check);
/// Checks that a gamma, beta or statistic is a float vector of that size.
void check_norm_vector(const TensorType& type, int64_t size, std::string_view role, const Check& check);

}  // namespace cotan
