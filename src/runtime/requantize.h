// Merging a low-rank update into a quantized weight, where the result can be stored without losing the update.
#pragma once

#include <map>

#include "cotan/session.h"
#include "ops/weight_updates.h"

namespace cotan {

/// The most that a merge may be off, as a share of the update's norm. Rounding errors have no direction, and an update
/// points where the data is, so the outputs move by a smaller share still.
inline constexpr double kMostLost = 0.05;

/// What `build` makes of those operands, computed once.
Tensor compute(const Tensors& operands, const Session& host, const std::function<Value(const Values&)>& build);

/// Values for the parameters that store the weight, such that they stand for W + `update`, f32 [out, in]. Nothing if
/// they would be off by more than `kMostLost`. `params` has the values that they have now.
std::optional<Feeds> requantize(const UpdatableWeight& weight, const std::map<std::string, Tensor>& params,
                                const Tensor& update, const Session& host);

/// The first rows of a weight in blocks or in groups, as f32 [rows, in].
Tensor decode_rows(const UpdatableWeight& weight, const std::map<std::string, Tensor>& params, int64_t rows,
                   const Session& host);

}  // namespace cotan
