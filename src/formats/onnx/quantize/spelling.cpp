// Spells quantized layers in the patterns that ONNX Runtime fuses, and that cotan raises.
#include "formats/onnx/quantize/spelling.h"

#include "formats/onnx/import/call.h"

namespace cotan::onnx {
namespace {

using Kind = Layer::Kind;

constexpr int64_t kByteActivations = 4;  // the `accuracy_level` that lets a runtime round activations to 8 bits

/// The shape in which a value for each channel broadcasts against the layer's result.
Shape along_channels(const Layer& layer) {
  Ints sizes(layer.kind == Kind::Convolution ? layer.shape.rank() - 1 : 1, 1);
  sizes[0] = layer.matrix->rows();
  return sizes;
}

}  // namespace

std::string converted(Emitter& out, const std::string& value, DType from, DType to) {
  return from == to ? value : out.cast(value, to);
}

std::string add_microsoft(Emitter& out, const std::string& op_type, Strings inputs, AttributeList attributes) {
  std::string result = out.add(op_type, std::move(inputs), std::move(attributes));
  out.graph().nodes.back().domain = kMicrosoftDomain;
  return result;
}

std::string Spelling::left_operand(const Layer& layer, DType dtype) {
  const std::string x = converted(out_, layer.input, layer.dtype, dtype);
  return integer_of(*layer.node, "transA", 0) == 0 ? x : out_.add("Transpose", {x});
}

const Strings& Spelling::quantized_input(const Layer& layer) {
  Strings& results = inputs_[{layer.input, integer_of(*layer.node, "transA", 0) != 0}];
  if (!results.empty()) return results;
  out_.add("DynamicQuantizeLinear", {left_operand(layer, DType::F32)}, {}, 3);
  return results = out_.graph().nodes.back().outputs;
}

std::string Spelling::rescale(const std::string& sums, const Layer& layer, const Tensor& scales) {
  const std::string stored = storage_.store(layer.matrix->name + "_scales", scales.reshape(along_channels(layer)));
  const std::string floats = out_.cast(sums, DType::F32);
  return out_.add("Mul", {floats, out_.add("Mul", {quantized_input(layer)[1], stored})});
}

std::string Spelling::byte_product(const Layer& layer) {
  const Strings& x = quantized_input(layer);
  const auto [codes, scales] = storage_.bytes(layer);
  const std::string zeros = storage_.store(layer.matrix->name + "_zeros", Tensor::zeros(scales.shape(), DType::I8));
  return rescale(out_.add("MatMulInteger", {x[0], codes, x[2], zeros}), layer, scales);
}

/// Its weights are unsigned, since most versions of ONNX Runtime have no other `ConvInteger`.
std::string Spelling::byte_convolution(const Layer& layer) {
  const Strings& x = quantized_input(layer);
  const auto [codes, scales] = storage_.unsigned_bytes(layer);
  const Strings inputs{x[0], codes, x[2], out_.scalar(128, DType::U8)};
  return rescale(out_.add("ConvInteger", inputs, layer.node->attributes), layer, scales);
}

void Spelling::finish(const Layer& layer, std::string result, DType dtype) {
  const auto times = [&](const std::string& value, std::string_view attribute) {
    const float factor = real_of(*layer.node, attribute, 1);
    return factor == 1 ? value : out_.add("Mul", {value, out_.scalar(factor, dtype)});
  };
  result = times(result, "alpha");
  if (layer.bias) {
    const Tensor bias = layer.bias.reshape(along_channels(layer)).cast(dtype);
    result = out_.add("Add", {result, storage_.store(layer.matrix->name + "_bias", bias)});
  } else if (std::string addend = input_of(*layer.node, 2); !addend.empty() && real_of(*layer.node, "beta", 1) != 0) {
    addend = times(converted(out_, addend, layer.dtype, dtype), "beta");
    if (layer.kind == Kind::Convolution)
      addend = out_.add("Reshape", {addend, out_.integers(along_channels(layer).to_vector())});
    result = out_.add("Add", {result, addend});
  }
  converted(out_, result, dtype, layer.dtype);
}

void Spelling::in_bytes(const Layer& layer) {
  if (layer.kind != Kind::Table)
    return finish(layer, layer.kind == Kind::Product ? byte_product(layer) : byte_convolution(layer), DType::F32);
  const auto [codes, scales] = storage_.bytes(layer);
  const std::string column = storage_.store(layer.matrix->name + "_scales", scales.reshape({layer.matrix->rows(), 1}));
  const std::string rows = out_.cast(out_.add("Gather", {codes, layer.input}), DType::F32);
  finish(layer, out_.add("Mul", {rows, out_.add("Gather", {column, layer.input})}), DType::F32);
}

void Spelling::in_groups(const Layer& layer) {
  const auto [codes, scales, bits, dtype] = storage_.groups(layer);
  const int64_t depth = layer.matrix->depth();
  AttributeList attributes{integer_attribute("bits", bits), integer_attribute("block_size", kGroupWeights)};
  if (layer.kind == Kind::Product) {
    attributes.insert(attributes.end(), {integer_attribute("K", depth), integer_attribute("N", layer.matrix->rows()),
                                         integer_attribute("accuracy_level", kByteActivations)});
    const Strings inputs{left_operand(layer, dtype), codes, scales};
    return finish(layer, add_microsoft(out_, "MatMulNBits", inputs, attributes), dtype);
  }
  attributes.insert(attributes.end(), {integer_attribute("gather_axis", 0), integer_attribute("quantize_axis", 1)});
  std::string rows = add_microsoft(out_, "GatherBlockQuantized", {codes, layer.input, scales}, attributes);
  if (depth % kGroupWeights != 0) {  // the codes fill their last group
    constexpr int64_t kSliceWithInputs = 10;
    rows =
        out_.opset() >= kSliceWithInputs
            ? out_.add("Slice", {rows, out_.integers({0}), out_.integers({depth}), out_.integers({-1})})
            : out_.add("Slice", {rows},
                       {list_attribute("starts", {0}), list_attribute("ends", {depth}), list_attribute("axes", {-1})});
  }
  finish(layer, rows, dtype);
}

}  // namespace cotan::onnx
