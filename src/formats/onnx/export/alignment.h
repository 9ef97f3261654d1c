// Keeping the samples in step where a size of 1 has let a builder leave out a node.
#pragma once

#include "formats/onnx/export/samples.h"

namespace cotan::onnx {

bool is_made_up(const Value& value);

/// The same value, with the first sample's broadcast, reshape or sum added to each sample in which it would change
/// nothing and is missing.
Sampled aligned(Sampled value);

/// Throws `Unlike` unless the value comes from the same op in every sample.
std::vector<Sampled> operands_of(const Sampled& value);

}  // namespace cotan::onnx
