// Making an ONNX model smaller and faster, by storing its weights in 8 or 4 bits.
#pragma once

#include <filesystem>

#include "cotan/session.h"

namespace COTAN_PUBLIC cotan {

enum class Quantization : uint8_t {
  /// Products, convolutions and embeddings, with a scale for each channel. Activations become 8-bit too: by ranges that
  /// `data` calibrates, or without that by the range of each call.
  Int8,
  /// These two are for products and embeddings, with a scale for each 32 weights, as `MatMulNBits`.
  Q8_0,
  Q4_0,
};

struct QuantizeOptions {
  /// Typical inputs, with a sample in each row, of which up to 512 are used. Other entries, such as labels, are
  /// ignored.
  Feeds data;
  /// The same, but only for measuring the error, which is otherwise measured on `data`.
  Feeds inputs;
  Session session;  ///< Runs the models.
};

struct QuantizationReport {
  /// A node that has a matrix of weights.
  struct Layer {
    std::string node, op;
    Shape shape;
    std::string format;  ///< "int8", "q8_0" or "q4_0". Empty if it was left as it is.
    std::string reason;  ///< Why it was.
  };
  /// An output of the quantized model, against the float one's.
  struct Output {
    std::string name;
    double relative_error = 0;  ///< The norm of the differences over the norm of the float output.
    double largest_difference = 0;
    double cosine = 1;
  };

  std::vector<Layer> layers;
  std::vector<Output> outputs;                     ///< Empty if there was nothing to measure on.
  int64_t calibrated_rows = 0, measured_rows = 0;  ///< The first is 0 unless the activations' ranges are fixed.
  uint64_t bytes_before = 0, bytes_after = 0;      ///< Of the files, with their external data.
};

/// Writes as `save_onnx` does, keeping the model's inputs, outputs, dynamic axes, opset and metadata.
/// Throws if the model is already quantized, has nothing to quantize, or would be replaced.
QuantizationReport quantize_onnx(const std::filesystem::path& model, const std::filesystem::path& output,
                                 Quantization quantization, const QuantizeOptions& options = {});

}  // namespace cotan
