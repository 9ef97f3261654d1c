// Running a model on samples: to find the ranges of its values, and to compare it with its quantized form.
#pragma once

#include "cotan/func.h"
#include "cotan/onnx_quantization.h"

namespace cotan::onnx {

struct Batches {
  Session session;
  std::vector<Feeds> feeds;
  int64_t rows = 0;  ///< In all of them.
};

/// Batches that the model takes, from all over the data. There are none if it has no entries.
Batches make_batches(const Func& model, const Feeds& data, const Session& session);

/// It always includes zero.
struct Range {
  float least = 0, most = 0;
};
/// Throws if one of the values is not finite.
std::map<std::string, Range> observe_ranges(const Func& model, const std::vector<std::string>& values,
                                            const Batches& batches);

std::vector<QuantizationReport::Output> compare_outputs(const Func& quantized, const Func& original,
                                                        const Batches& batches);

}  // namespace cotan::onnx
