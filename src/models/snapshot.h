// A decoder as it is to be saved: its design, and the present values of its parameters.
#pragma once

#include "models/decoder_design.h"

namespace cotan::models {

struct Snapshot {
  DecoderDesign design;  ///< With the one prefix that the parameters have, and a window or none for each layer.
  std::map<std::string, StoredTensor> parameters;

  /// Throws if there is none.
  const StoredTensor& parameter(const std::string& name) const;
};

/// `whole` is the decoder's own, or that with other values. Throws for a decoder that came from an ONNX file.
Snapshot snapshot_of(const Decoder& decoder, const Func& whole);

/// A tensor whose memory is there only while somebody has a lease on it, for which `make` is called. So a model can be
/// converted as it is written, a tensor at a time.
Tensor deferred(const TensorType& type, std::function<Tensor()> make);

/// A cast that throws, naming the tensor, where a number is too large for f16.
Tensor checked_cast(const Tensor& floats, DType dtype, const std::string& name);

}  // namespace cotan::models
