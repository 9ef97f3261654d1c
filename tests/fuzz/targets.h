// What the fuzzer feeds its inputs to. A refusal is fine; any other failure is a finding.
#pragma once

#include <string_view>

#include "formats/file.h"

namespace cotan::fuzz {

/// `target` is npy, npz, safetensors, checkpoint, onnx or compile. The machine is taken to have little memory.
void feed(std::string_view target, Bytes input);

}  // namespace cotan::fuzz
