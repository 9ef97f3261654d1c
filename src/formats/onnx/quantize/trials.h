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

struct BatchLimits {
  int64_t batch_rows = 8;   ///< Keeps the cores busy, and a language model's logits small.
  int64_t most_rows = 512;  ///< More only widen the ranges for ever rarer outliers.
};

/// Batches that the model takes, from all over the data. There are none if it has no entries.
Batches make_batches(const Func& model, const Feeds& data, const Session& session, const BatchLimits& limits = {});

/// It always includes zero.
struct Range {
  float least = 0, most = 0;

  /// Between two of the bytes that span it.
  float step() const { return most / 255 - least / 255; }
};
using Ranges = std::map<std::string, Range>;

/// Throws if one of the values is not finite.
Ranges observe_ranges(const Func& model, const std::vector<std::string>& values, const Batches& batches);

std::vector<QuantizationReport::Output> compare_outputs(const Func& quantized, const Func& original,
                                                        const Batches& batches);

}  // namespace cotan::onnx
