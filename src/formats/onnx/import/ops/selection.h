// What the walk over a model needs to know of the ops whose results' sizes depend on data.
#pragma once

#include "formats/onnx/import/call.h"
#include "transforms/known_values.h"

namespace cotan::onnx {

bool counts_its_results(const NodeDef& node);
/// What such a node's importer will count.
Padded padded_result(const Call& op);

/// `Slice` along one axis, between i64 scalars that the graph computes. Only its length shapes the program.
Value computed_slice(const Value& x, int64_t axis, const Value& start, const Value& end, int64_t step);

}  // namespace cotan::onnx
