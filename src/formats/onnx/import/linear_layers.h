// The linear layers of a file: those with float weights, and those in each of the forms that quantizers write.
#pragma once

#include "formats/onnx/source.h"
#include "ops/weight_updates.h"

namespace cotan::onnx {

/// A tensor of floats, or of codes.
struct Activations {
  std::string name;
  Strings quantization;  ///< The scale and zero point of codes.
};

struct LinearLayer {
  const NodeDef* product;
  const NodeDef* last;  ///< Its first output is `result`.
  Activations input, result;
  ElementType floats;
};

struct WeightWithLayers {
  UpdatableWeight weight;
  std::vector<LinearLayer> layers;  ///< One, or one in each branch of a merged decoder.
};

/// The parameters that only such layers read, and that have no update in the file yet. It refers to the source's file.
std::vector<WeightWithLayers> find_linear_layers(Source& source);

}  // namespace cotan::onnx
