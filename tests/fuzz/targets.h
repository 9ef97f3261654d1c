// What the fuzzer feeds its inputs to. A refusal is fine; any other failure is a finding.
#pragma once

#include <string_view>

#include "formats/file.h"

namespace cotan::fuzz {

/// `target` is a name from the Makefile's FUZZ_TARGETS. The machine is taken to have little memory.
void feed(std::string_view target, Bytes input);

}  // namespace cotan::fuzz
