// A decoder's design as a config.json.
#pragma once

#include "models/decoder_design.h"

namespace cotan::models {

/// For a design that was read from a GGUF file. What `design_decoder` would read otherwise throws
/// `ErrorKind::Unsupported`, with its name.
std::string config_of(const DecoderDesign& design);

}  // namespace cotan::models
