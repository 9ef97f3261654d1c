// Saving a builder that may do anything with its sizes.
#pragma once

#include "formats/onnx/export/domain.h"
#include "formats/onnx/model.h"

namespace cotan::onnx {

/// Fits a file to samples, and again with samples at new sizes, until those change nothing. A sample whose nodes are
/// unlike the others' is run beside the file instead. Throws if they differ, or if it is too large for that.
Model fit_and_check(Sampler& sampler, const Domain& domain);

}  // namespace cotan::onnx
