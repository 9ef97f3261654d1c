// What `cotan convert --quantize` says of an ONNX model, to people and as JSON.
#pragma once

#include <cotan/onnx_quantization.h>

#include "json.h"

namespace cotan::cli {

/// `source` is what the error was measured on: "data", "inputs" or "made-up inputs".
void print_quantization(const QuantizationReport& report, const std::string& quantization, const std::string& source);
Json::Fields quantization_fields(const QuantizationReport& report, const std::string& quantization,
                                 const std::string& source);

}  // namespace cotan::cli
