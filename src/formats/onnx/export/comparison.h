// Running a written file beside its builder, at sizes where their nodes cannot be compared.
#pragma once

#include "formats/onnx/export/samples.h"
#include "formats/onnx/model.h"

namespace cotan::onnx {

/// Whether running it takes at most some seconds.
bool is_small_enough_to_run(const Graph& graph);
/// Whether it takes at most some hundredths of a second.
bool is_quick_to_run(const Graph& graph);

/// A file whose large weights are inputs, so that it can be encoded, compared and run without a copy of them.
class TrialFile {
 public:
  explicit TrialFile(Model model);

  bool operator==(const TrialFile& other) const { return bytes_ == other.bytes_; }
  /// Whether it gives what the builder gives, for made-up inputs of the sample's sizes.
  bool agrees_with(const Sampler& sampler, const Sample& sample) const;

 private:
  std::vector<std::byte> bytes_;
  Feeds weights_;
};

}  // namespace cotan::onnx
