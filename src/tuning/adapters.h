// Opening a pipeline with an adapter.
#pragma once

#include "cotan/pipeline.h"

namespace cotan::tuning {

/// `base` with the options' adapter, and with the head, the labels and the preprocessing that it brings.
Pipeline with_adapter(const Pipeline& base, const ModelOptions& options);

}  // namespace cotan::tuning
