// All of cotan. Unless a contract says otherwise:
// - A failure throws `Error`. The library never aborts or exits, and prints only the warnings of `Trainer::fit`.
// - Threads may call free functions and const members at once. A non-const member needs its object to itself.
// - A function that takes a `Value` or a `Graph&` adds nodes to that graph, and so needs the graph to itself.
#pragma once

#include "cotan/adapters.h"
#include "cotan/bare.h"
#include "cotan/batch_source.h"
#include "cotan/boundary.h"
#include "cotan/bounds.h"
#include "cotan/calibration.h"
#include "cotan/conversion.h"
#include "cotan/coreml.h"
#include "cotan/examples.h"
#include "cotan/fitting.h"
#include "cotan/fourier.h"
#include "cotan/func.h"
#include "cotan/gguf.h"
#include "cotan/graph.h"
#include "cotan/language_model.h"
#include "cotan/layers.h"
#include "cotan/linalg.h"
#include "cotan/loops.h"
#include "cotan/model_family.h"
#include "cotan/models.h"
#include "cotan/nn.h"
#include "cotan/node_parts.h"
#include "cotan/noise.h"
#include "cotan/numerics.h"
#include "cotan/onnx.h"
#include "cotan/onnx_quantization.h"
#include "cotan/ops.h"
#include "cotan/output_files.h"
#include "cotan/parallel.h"
#include "cotan/pictures.h"
#include "cotan/pipeline.h"
#include "cotan/predictions.h"
#include "cotan/preprocessing.h"
#include "cotan/quantized.h"
#include "cotan/recurrent.h"
#include "cotan/session.h"
#include "cotan/stages.h"
#include "cotan/stopping.h"
#include "cotan/table.h"
#include "cotan/tensor.h"
#include "cotan/tensor_files.h"
#include "cotan/tokenizer.h"
#include "cotan/trainer.h"
#include "cotan/transforms.h"
#include "cotan/tuning.h"

namespace COTAN_PUBLIC cotan {

/// Such as "0.1.0".
std::string version();

}  // namespace cotan
