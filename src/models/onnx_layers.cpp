// Writes embeddings, products and norms as PyTorch's exporter does, which is what runtimes know how to fuse.
#include "models/onnx_layers.h"

#include "formats/onnx/export/quantized.h"
#include "formats/onnx/import/call.h"
#include "ir/stowage.h"
#include "ops/block_formats.h"

namespace cotan::models {

using onnx::integer_attribute;

const std::string& OnnxLayers::initializer(const std::string& name) {
  if (const auto known = initializers_.find(name); known != initializers_.end()) return known->first;
  const StoredTensor& stored = model_.parameter(name);
  Tensor value = stored.format ? dequantize(Stowage::lease(stored.data), *stored.format) : stored.data;
  dequantized_ += stored.format ? 1 : 0;
  if (dtype_ && value.shape().rank() > 1) value = checked_cast(value, *dtype_, name);
  out_.add_initializer(out_.claim(name), value);
  return initializers_.emplace(name, value.dtype()).first->first;
}

std::string OnnxLayers::as_f32(const std::string& value, const std::string& parameter) {
  return initializers_.at(parameter) == DType::F32 ? value : out_.cast(value, DType::F32);
}

const OnnxLayers::Blocks* OnnxLayers::blocks(const std::string& name) {
  const StoredTensor& stored = model_.parameter(name);
  if (stored.format != BlockFormat::Q4_0 && stored.format != BlockFormat::Q8_0) return nullptr;
  const auto [entry, is_new] = blocks_.try_emplace(name);
  if (!is_new) return &entry->second;
  const auto [codes, scales] = onnx::split_blocks(Stowage::lease(stored.data), *stored.format, stored.shape()[0]);
  entry->second = {out_.claim(name + "_codes"), out_.claim(name + "_scales")};
  out_.add_initializer(entry->second.first, codes);
  out_.add_initializer(entry->second.second, scales.cast(DType::F32));
  return &entry->second;
}

std::string OnnxLayers::add_block_op(const std::string& op_type, const std::string& name, onnx::Strings inputs,
                                     onnx::AttributeList attributes) {
  const BlockLayout& layout = layout_of(*model_.parameter(name).format);
  attributes.push_back(integer_attribute("bits", layout.codes.bits()));
  attributes.push_back(integer_attribute("block_size", layout.weights));
  std::string result = out_.add(op_type, std::move(inputs), std::move(attributes));
  out_.graph().nodes.back().domain = onnx::kMicrosoftDomain;
  return result;
}

std::string OnnxLayers::embedding(const std::string& module, const std::string& indices) {
  out_.set_prefix(module + "/");
  const std::string name = module + ".weight";
  const Blocks* table = blocks(name);
  if (!table) return as_f32(out_.add("Gather", {initializer(name), indices}), name);
  const std::string codes = out_.add("Reshape", {table->first, out_.integers({0, -1})});
  return add_block_op("GatherBlockQuantized", name, {codes, indices, table->second}, {});
}

std::string OnnxLayers::linear(const std::string& module, const std::string& x, bool is_transposed) {
  constexpr int64_t kRoundsToBytes = 4;  // the accuracy at which products with blocks are fast, and llama.cpp's
  out_.set_prefix(module + "/");
  const std::string name = module + ".weight", bias = module + ".bias";
  std::string y;
  if (const Blocks* matrix = blocks(name)) {
    const Shape shape = model_.parameter(name).shape();
    y = add_block_op("MatMulNBits", name, {x, matrix->first, matrix->second},
                     {integer_attribute("K", shape[1]), integer_attribute("N", shape[0]),
                      integer_attribute("accuracy_level", kRoundsToBytes)});
  } else {
    const std::string weight = numbers(name);
    y = out_.add("MatMul",
                 {x, is_transposed ? weight : out_.add("Transpose", {weight}, {onnx::list_attribute("perm", {1, 0})})});
  }
  return model_.parameters.contains(bias) ? out_.add("Add", {y, numbers(bias)}) : y;
}

std::string OnnxLayers::norm(const std::string& module, const std::string& x) {
  if (module.empty()) return x;
  out_.set_prefix(module + "/");
  const NormDesign& design = model_.design.norm;
  const auto real = [&](double number) { return out_.scalar(number, DType::F32); };
  std::string scale = numbers(module + ".weight");
  if (design.adds_one) scale = out_.add("Add", {scale, real(1)});
  if (design.kind == NormDesign::Kind::Layer)
    return out_.add("LayerNormalization", {x, scale, numbers(module + ".bias")},
                    {onnx::real_attribute("epsilon", design.eps)});
  const std::string square = out_.add("ReduceMean", {out_.add("Pow", {x, real(2)}), out_.integers({-1})});
  const std::string root = out_.add("Sqrt", {out_.add("Add", {square, real(design.eps)})});
  return out_.add("Mul", {out_.add("Div", {x, root}), scale});
}

}  // namespace cotan::models
