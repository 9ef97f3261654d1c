// What LogSoftmax shares with the losses.
#pragma once

#include "formats/onnx/import/call.h"

namespace cotan::onnx {

/// `log_softmax`, but the log-probability of a class that is all but certain keeps its digits, as the standard asks.
Value precise_log_softmax(const Value& x, int64_t axis);
/// `log`, which keeps those digits too where a file spells `log_softmax` out.
Value precise_log(const Value& x);

}  // namespace cotan::onnx
