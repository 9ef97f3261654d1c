// The ONNX spelling of the layers that have weights.
#pragma once

#include "formats/onnx/export/emitter.h"
#include "models/snapshot.h"

namespace cotan::models {

/// Each takes the name of a module and that of a value, and gives that of an f32 result.
class OnnxLayers {
 public:
  OnnxLayers(onnx::Emitter& out, const Snapshot& model, std::optional<DType> dtype)
      : out_(out), model_(model), dtype_(dtype) {}

  std::string embedding(const std::string& module, const std::string& indices);
  /// With the module's bias, if it has one.
  std::string linear(const std::string& module, const std::string& x, bool is_transposed);
  /// Gives x if the design lacks the module.
  std::string norm(const std::string& module, const std::string& x);

  /// Whether some layer is in ONNX Runtime's own ops.
  bool has_kept_blocks() const { return !blocks_.empty(); }
  /// How many quantized tensors those ops could not read, and were written as numbers.
  int64_t dequantized() const { return dequantized_; }

 private:
  /// Codes and scales.
  using Blocks = std::pair<std::string, std::string>;

  /// The initializer of a parameter, which is added once.
  const std::string& initializer(const std::string& name);
  std::string as_f32(const std::string& value, const std::string& parameter);
  std::string numbers(const std::string& name) { return as_f32(initializer(name), name); }
  /// Null unless ONNX Runtime's ops can read the parameter's blocks.
  const Blocks* blocks(const std::string& name);
  std::string add_block_op(const std::string& op_type, const std::string& name, onnx::Strings inputs,
                           onnx::AttributeList attributes);

  onnx::Emitter& out_;
  const Snapshot& model_;
  std::optional<DType> dtype_;
  std::map<std::string, DType> initializers_;
  std::map<std::string, Blocks> blocks_;
  int64_t dequantized_ = 0;
};

}  // namespace cotan::models
