// The nodes that take a layer's place when its activations need no calibration.
#pragma once

#include "formats/onnx/quantize/storage.h"

namespace cotan::onnx {

/// For one graph. Each call adds nodes to `out`, the last of which gives the layer's result.
class Spelling {
 public:
  Spelling(Emitter& out, Storage& storage) : out_(out), storage_(storage) {}

  /// With activations that are quantized by their range in each call.
  void in_bytes(const Layer& layer);
  void in_groups(const Layer& layer);

 private:
  /// Codes, scale and zero point.
  const Strings& quantized_input(const Layer& layer);
  std::string left_operand(const Layer& layer, DType dtype);
  std::string byte_product(const Layer& layer);
  std::string byte_convolution(const Layer& layer);
  std::string rescale(const std::string& sums, const Layer& layer, const Tensor& scales);
  /// What the layer does after its product, which is of type `dtype`.
  void finish(const Layer& layer, std::string result, DType dtype);

  Emitter& out_;
  Storage& storage_;
  std::map<std::pair<std::string, bool>, Strings> inputs_;
};

std::string converted(Emitter& out, const std::string& value, DType from, DType to);
/// Adds an op of ONNX Runtime's domain.
std::string add_microsoft(Emitter& out, const std::string& op_type, Strings inputs, AttributeList attributes);

}  // namespace cotan::onnx
