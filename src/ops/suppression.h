// Suppressing boxes that overlap better ones.
//
//   NonMaxSuppression   (boxes [B, N, 4], scores [B, C, N], overlap []) -> i32 [B, C, most]
//
// A box is its least coordinates and then its greatest. For each sample and class, boxes are taken by falling score,
// the first of equals first. One is left out if its score is NaN, or if its intersection with one that was taken is
// more than `overlap` of their union. The result has their indices, and then -1.
#pragma once

#include "cotan/graph.h"

namespace cotan {

Value non_max_suppression(const Value& boxes, const Value& scores, const Value& overlap, int64_t most);

}  // namespace cotan
