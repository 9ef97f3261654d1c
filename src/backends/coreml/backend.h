// The Core ML backend, which serves `Device::Ane`.
#pragma once

#include "compiler/backend.h"

namespace cotan {

const Backend& coreml_backend();

}  // namespace cotan
