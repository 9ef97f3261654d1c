// Writing a Fourier transform as the standard's DFT.
#pragma once

#include "formats/onnx/export/standard_ops.h"

namespace cotan::onnx {

/// Whether the opset has DFT, and ONNX Runtime computes it well: only for a power of two. At other lengths its error in
/// f32 grows with the length, to a thousandth at 4,000 points, so the decomposition is written.
bool suits_dft(const Node& fourier, int64_t opset);
/// Whether the value is a transform along a dynamic axis. Only DFT can spell that.
bool has_dynamic_length(const Sampled& value);

Written write_dft(const Export& op);

}  // namespace cotan::onnx
