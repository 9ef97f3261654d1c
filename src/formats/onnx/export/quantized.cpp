// MatMulNBits and GatherBlockQuantized take unsigned codes, lowest bits first, in blocks whose length is a power of
// two. Q4_0 and Q8_0 are the same numbers in another order.
#include "formats/onnx/export/quantized.h"

#include <bit>
#include <cstring>

#include "formats/onnx/import/call.h"
#include "ir/graph_state.h"
#include "ir/stowage.h"
#include "ops/quantized.h"

namespace cotan::onnx {
namespace {

constexpr int64_t kShortestBlock = 16, kLongestBlock = 256;  // that ONNX Runtime's kernels take

QuantizedMatrix matrix_read_by(const Value& value) {
  return matrix_of({value.graph(), value.node(), values_of(value.node().operands, value.graph())});
}

/// The parameter or constant that the bytes are, or null.
Value source_of(Value bytes) {
  while (bytes.node().kind == OpKind::Reshape) bytes = bytes.graph().value(bytes.node().operands[0]);
  const Graph::Param* param =
      bytes.node().kind == OpKind::Parameter ? find_param(bytes.graph(), bytes.node().name) : nullptr;
  return (param && param->value) || bytes.node().kind == OpKind::Constant ? bytes : Value();
}

/// How the file will have the weights. Nothing if ONNX Runtime's ops cannot read them.
std::optional<GroupCoding> coding_in_file(const Value& value) {
  const QuantizedMatrix w = matrix_read_by(value);
  if (value.dtype() != DType::F32 && value.dtype() != DType::F16) return {};
  if (const auto* format = std::get_if<BlockFormat>(&w.attributes.coding)) {
    if ((*format != BlockFormat::Q4_0 && *format != BlockFormat::Q8_0) || !source_of(w.stored[0])) return {};
    const int bits = layout_of(*format).codes.bits();
    return GroupCoding{.bits = bits, .group = layout_of(*format).weights, .zero = 1 << (bits - 1)};
  }
  const auto& coding = std::get<GroupCoding>(w.attributes.coding);
  const bool is_gather = value.node().kind == OpKind::QuantizedGather;
  const bool has_plain_codes = !coding.is_signed && !coding.highest_first && coding.codebook == Codebook::None;
  const bool has_plain_blocks = std::has_single_bit<uint64_t>(coding.group) && coding.group >= kShortestBlock &&
                                coding.group <= kLongestBlock && (!is_gather || w.depth() % coding.group == 0);
  // Zero points of eight bits need no packing, and a product takes those of four as floats.
  const bool has_plain_zeros =
      coding.zero ? coding.zero == 1 << (coding.bits - 1)
                  : (coding.bits == 8 && w.stored[2].dtype() == DType::U8) || (coding.bits == 4 && !is_gather);
  const bool fits = has_plain_codes && has_plain_blocks && has_plain_zeros && w.stored[1].dtype() == value.dtype();
  return fits ? std::optional(coding) : std::nullopt;
}

int64_t accuracy_level(int activation_bits) {
  constexpr int64_t kUnset = 0, kFloatLevel = 1, kByteLevel = 4;
  if (activation_bits == 8) return kByteLevel;
  return activation_bits == 32 ? kFloatLevel : kUnset;
}

}  // namespace

std::pair<Tensor, Tensor> split_blocks(const Tensor& bytes, BlockFormat format, int64_t rows) {
  const BlockLayout& layout = layout_of(format);
  const int bits = layout.codes.bits(), per_byte = 8 / bits, sign = layout.codes.is_signed ? 1 << (bits - 1) : 0;
  const int64_t blocks = bytes.element_count() / layout.bytes;
  const Tensor codes = Tensor::zeros({rows, blocks / rows, layout.weights / per_byte}, DType::U8);
  const Tensor scales = Tensor::empty({rows, blocks / rows}, DType::F16);
  const uint8_t* block = bytes.data<uint8_t>().data();
  uint8_t* packed = codes.mutable_data<uint8_t>().data();
  auto* halves = static_cast<uint16_t*>(scales.mutable_raw());
  std::array<uint8_t, kLargestBlock> numbers;
  for (int64_t i = 0; i < blocks; ++i, block += layout.bytes, packed += layout.weights / per_byte) {
    std::memcpy(halves + i, block + layout.scale_at, sizeof *halves);
    read_field(layout.codes, block, layout.weights, numbers.data());
    for (int k = 0; k < layout.weights; ++k) packed[k / per_byte] |= (numbers[k] ^ sign) << (k % per_byte * bits);
  }
  return {codes, scales};
}

size_t QuantizedWriter::operands_needed(const Value& value) {
  const Node& node = value.node();
  if ((node.kind != OpKind::QuantizedMatMul && node.kind != OpKind::QuantizedGather) || !coding_in_file(value))
    return 0;
  return std::holds_alternative<BlockFormat>(attributes<QuantizedAttributes>(node).coding) ? 1 : node.operands.size();
}

const Strings& QuantizedWriter::converted(const Export& op, const Value& bytes) {
  const auto identity = [](const Value& value) {
    const Node& source = source_of(matrix_read_by(value).stored[0]).node();
    return source.kind == OpKind::Parameter ? source.name.text() : source.attributes->text;
  };
  require_alike(op.value, [&](const Value& each) { return identity(each) == identity(op.value[0]); });
  const BlockFormat format = std::get<BlockFormat>(op.attributes<QuantizedAttributes>().coding);
  const DType dtype = op.value[0].dtype();
  Strings& names =
      converted_[{fmt::format("{} {} {}", identity(op.value[0]), to_string(format), bytes.shape()), dtype}];
  if (!names.empty()) return names;

  const Node& source = source_of(bytes).node();
  const bool is_parameter = source.kind == OpKind::Parameter;
  const Tensor& data =
      is_parameter ? find_param(bytes.graph(), source.name)->value : attributes<ConstantAttributes>(source).value;
  const auto [codes, scales] = split_blocks(Stowage::lease(data).to(Device::Cpu), format, bytes.shape()[0]);
  const std::string stem = is_parameter ? source.name : "constant";
  names = {op.out.claim(stem + "_codes"), op.out.claim(stem + "_scales")};
  op.out.add_initializer(names[0], codes);
  op.out.add_initializer(names[1], scales.cast(dtype));
  return names;
}

Written QuantizedWriter::write(const Export& op) {
  const QuantizedMatrix w = matrix_read_by(op.value[0]);
  const GroupCoding coding = coding_in_file(op.value[0]).value_or(GroupCoding());
  op.check_attributes_agree();
  const bool is_gather = op.node().kind == OpKind::QuantizedGather, is_converted = op.operands.size() == 1;
  Strings inputs = is_converted ? converted(op, w.stored[0]) : Strings{op.full(1), op.full(2)};
  if (!coding.zero) inputs.push_back(coding.bits == 8 ? op.full(3) : op.out.cast(op.full(3), op.value[0].dtype()));
  // A product takes its codes with an axis for the blocks, and a gather as a matrix.
  const Ints shape = is_gather ? Ints{0, -1} : Ints{0, -1, coding.group * coding.bits / 8};
  if (is_gather == is_converted) inputs[0] = op.out.add("Reshape", {inputs[0], op.out.integers(shape)});
  inputs.insert(inputs.begin() + (is_gather ? 1 : 0), op.full(0));

  AttributeList attributes{integer_attribute("bits", coding.bits), integer_attribute("block_size", coding.group)};
  if (!is_gather) {
    require_alike(op.value, [&](const Value& each) { return each.shape()[1] == w.rows(); });
    attributes.insert(attributes.end(),
                      {integer_attribute("K", w.depth()), integer_attribute("N", w.rows()),
                       integer_attribute("accuracy_level", accuracy_level(w.attributes.activation_bits))});
  }
  Written written = op.result(op.out.add(is_gather ? "GatherBlockQuantized" : "MatMulNBits", inputs, attributes));
  op.out.graph().nodes.back().domain = kMicrosoftDomain;
  has_written_ = true;
  return written;
}

void QuantizedWriter::add_opset(Model& model) const {
  if (has_written_) model.opsets.emplace(kMicrosoftDomain, 1);
}

}  // namespace cotan::onnx
