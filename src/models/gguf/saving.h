// A decoder as the GGUF file that llama.cpp's converter would make of it.
#pragma once

#include "cotan/conversion.h"
#include "models/snapshot.h"

namespace cotan::models {

/// The design and the weights, which are converted only when they are read. The tokenizer is left to the caller.
/// What the user should know is added to `remarks`.
GgufFile gguf_of(const Snapshot& model, const SaveOptions& options, std::vector<std::string>& remarks);

}  // namespace cotan::models
