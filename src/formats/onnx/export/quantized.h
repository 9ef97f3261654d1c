// Writing products with block-quantized weights, and gathers from them, as ONNX Runtime's ops. Codings that those do
// not have are left to the decomposition, which reads the stored bytes too.
#pragma once

#include "cotan/quantized.h"
#include "formats/onnx/export/standard_ops.h"

namespace cotan::onnx {

/// The codes [N, G, bytes in a group] and the f16 scales [N, G] of a matrix in `Q4_0` or `Q8_0`.
std::pair<Tensor, Tensor> split_blocks(const Tensor& bytes, BlockFormat format, int64_t rows);

class QuantizedWriter {
 public:
  /// How many of the node's operands, from the first, `write` needs written. 0 for a node that it does not take.
  static size_t operands_needed(const Value& value);
  Written write(const Export& op);

  /// Declares the domain of the ops that were written.
  void add_opset(Model& model) const;

 private:
  /// The file's names for the codes [N, G, bytes in a group] and scales [N, G] that GGUF's blocks become.
  const Strings& converted(const Export& op, const Value& bytes);

  std::map<std::pair<std::string, DType>, Strings> converted_;
  bool has_written_ = false;
};

}  // namespace cotan::onnx
