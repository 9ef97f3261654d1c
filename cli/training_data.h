// Samples from a file of tensors, for calibrating.
#pragma once

#include <cotan/func.h>

namespace cotan::cli {

/// The model's inputs, converted, from such a file. Those that can be worked out may be absent from it.
Feeds read_samples(const std::string& path, const Func& model);

}  // namespace cotan::cli
