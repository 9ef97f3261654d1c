// Merging a low-rank update into a quantized weight, where the result can be stored without losing the update.
#pragma once

#include <map>

#include "cotan/session.h"
#include "ops/weight_updates.h"

namespace cotan {

/// What `build` makes of those operands, computed once.
Tensor compute(const Tensors& operands, const Session& host, const std::function<Value(const Values&)>& build);

/// Values for the parameters that store the weight, such that they stand for W + `update`, f32 [out, in]. Nothing if
/// they would be off by more than a twentieth of the update's norm. `params` has the values that they have now.
std::optional<Feeds> requantize(const QuantizedWeight& weight, const std::map<std::string, Tensor>& params,
                                const Tensor& update, const Session& host);

}  // namespace cotan
