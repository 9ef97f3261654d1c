// Block-quantized weights, of cotan/quantized.h.
#include "conversions.h"

namespace bindings {

void bind_quantized(nb::module_& module) {
  COTAN_ENUM(module, BlockFormat,
             "GGUF's ways of storing a row of floats: in blocks of 32 or 256, each with its own scales.\n"
             "A quantized tensor is its bytes: u8, whose last axis counts a row's bytes.",
             Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS);
  module.def(
      "quantize",
      [](Like<Tensor> weights, Like<BlockFormat> format) { return without_gil(quantize, *weights, *format); },
      "weights"_a, "format"_a, "The bytes for finite floats, whose last axis must be whole blocks.");
  module.def(
      "dequantize",
      [](const Value& bytes, Like<BlockFormat> format, Like<DType> dtype) {
        return dequantize(bytes, *format, *dtype);
      },
      "bytes"_a, "format"_a, "dtype"_a = DType::F32, "The floats that the bytes stand for, in a graph.");
  module.def(
      "dequantize",
      [](Like<Tensor> bytes, Like<BlockFormat> format) {
        return without_gil([](const Tensor& stored, BlockFormat as) { return dequantize(stored, as); }, *bytes,
                           *format);
      },
      "bytes"_a, "format"_a, "The f32 numbers that the bytes stand for.");
  module.def(
      "quantized_matmul",
      [](const Value& x, const Value& bytes, Like<BlockFormat> format) { return quantized_matmul(x, bytes, *format); },
      "x"_a, "bytes"_a, "format"_a,
      "x [..., K] times the transpose of the [N, K] matrix that the bytes stand for, with a gradient by x.\n"
      "A device may round x to 8 bits in each block, but not in training or under `PrecisionPolicy.F64`.");
  module.def(
      "quantized_gather",
      [](const Value& bytes, const Value& indices, Like<BlockFormat> format, Like<DType> dtype) {
        return quantized_gather(bytes, indices, *format, *dtype);
      },
      "bytes"_a, "indices"_a, "format"_a, "dtype"_a = DType::F32,
      "Those rows of the matrix that the bytes stand for, as an embedding takes them.");
}

}  // namespace bindings
