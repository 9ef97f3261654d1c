// All of cotan.
#pragma once

#include "cotan/func.h"
#include "cotan/graph.h"
#include "cotan/layers.h"
#include "cotan/nn.h"
#include "cotan/onnx.h"
#include "cotan/ops.h"
#include "cotan/session.h"
#include "cotan/tensor.h"
#include "cotan/tensor_files.h"
#include "cotan/trainer.h"
#include "cotan/transforms.h"

namespace COTAN_PUBLIC cotan {

/// Such as "0.1.0".
std::string version();

}  // namespace cotan
