// Encoding each matrix once, as initializers of the new model.
#pragma once

#include "formats/onnx/export/emitter.h"
#include "formats/onnx/quantize/layers.h"

namespace cotan::onnx {

inline constexpr int64_t kGroupWeights = 32;

/// Signed bytes with a scale for each row, and no zero point.
struct ByteWeights {
  std::string codes;
  Tensor scales;  ///< f32 [N].
};

/// As `MatMulNBits` has them, with the zero point in the middle.
struct GroupWeights {
  std::string codes, scales;
  int bits;
  DType dtype;  ///< Of the scales, and so of what the op takes and gives.
};

class Storage {
 public:
  /// The names that it gives are of initializers, or of nodes that it has just added to `out`.
  Storage(Emitter& out, Quantization quantization) : out_(out), quantization_(quantization) {}

  /// Whether the layer takes `groups`, and not `bytes`.
  bool is_in_groups(const Layer& layer) const;

  /// Keeps the scales at least so large. Call it before the matrix is first asked for.
  void require_scales(const Matrix& matrix, const std::vector<float>& least);

  /// The codes are as the layer's op takes them: [K, N] for a product, and else as the float weights were.
  ByteWeights bytes(const Layer& layer);
  /// The same for a convolution, as unsigned bytes that are 128 more.
  ByteWeights unsigned_bytes(const Layer& layer);

  /// The codes are [N, G, bytes in a group] for a product, and [N, bytes in a row] for a table.
  GroupWeights groups(const Layer& layer);

  /// Such as "int8" or "q4_0".
  std::string format_of(const Layer& layer) const;
  std::string store(const std::string& name, const Tensor& value);

 private:
  int bits_of(const Matrix& matrix) const;
  ByteWeights encode_bytes(const Layer& layer, bool is_unsigned);

  Emitter& out_;
  Quantization quantization_;
  std::map<const Matrix*, std::vector<float>> least_scales_;
  std::map<const Matrix*, ByteWeights> bytes_, unsigned_bytes_;
  std::map<const Matrix*, GroupWeights> groups_;
};

}  // namespace cotan::onnx
