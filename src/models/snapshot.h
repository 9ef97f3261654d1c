// A decoder as it is to be saved: its design, and the present values of its parameters.
#pragma once

#include "models/decoder_design.h"
#include "models/merging.h"

namespace cotan::models {

struct Snapshot {
  DecoderDesign design;  ///< With the one prefix that the parameters have, and a window or none for each layer.
  std::map<std::string, StoredTensor> parameters;
  std::set<std::string> settled;  ///< As in `Parameters`.

  /// Throws if there is none.
  const StoredTensor& parameter(const std::string& name) const;
};

/// Throws for a decoder that came from an ONNX file.
const DecoderNetwork& network_of(const Decoder& decoder);
/// Of the weights that are blocks, which a graph knows only as bytes.
std::map<std::string, BlockFormat> formats_in(const DecoderNetwork& network);

/// With any updates merged in.
Snapshot snapshot_of(const Decoder& decoder, const MergeTarget& target, std::vector<std::string>& remarks);

/// A tensor whose memory is there only while somebody has a lease on it, for which `make` is called. So a model can be
/// converted as it is written, a tensor at a time.
Tensor deferred(const TensorType& type, std::function<Tensor()> make);

/// A cast that throws, naming the tensor, where a number is too large for f16.
Tensor checked_cast(const Tensor& floats, DType dtype, const std::string& name);

}  // namespace cotan::models
