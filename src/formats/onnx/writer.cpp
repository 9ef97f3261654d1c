// Encodes a ModelProto. Weights go from their tensors straight to the file, and are never copied into a message.
#include "formats/onnx/writer.h"

#include <filesystem>
#include <protozero/pbf_writer.hpp>

#include "cotan/output_files.h"
#include "formats/onnx/external_data.h"
#include "formats/onnx/number_formats.h"
#include "formats/onnx/schema.h"
#include "ir/fail.h"
#include "ir/stowage.h"

namespace cotan::onnx {
namespace {

constexpr size_t kSmallTensorBytes = 1024;   // shape inference needs the data of small tensors, so they stay inside
constexpr size_t kExternalAlignment = 4096;  // lets a reader map each tensor

Bytes data_of(const Tensor& tensor) { return {static_cast<const std::byte*>(tensor.raw()), tensor.byte_count()}; }

class Message {
 public:
  void add_integer(uint32_t field, int64_t value) { protozero::pbf_writer(encoded_).add_int64(field, value); }
  void add_real(uint32_t field, float value) { protozero::pbf_writer(encoded_).add_float(field, value); }
  void add_text(uint32_t field, const std::string& text) { protozero::pbf_writer(encoded_).add_string(field, text); }
  void add_if_any(uint32_t field, const std::string& text) {
    if (!text.empty()) add_text(field, text);
  }
  void add_encoded(std::string_view fields) { encoded_ += fields; }

  void add_data(uint32_t field, const Tensor& tensor) {
    start_field(field, tensor.byte_count());
    if (tensor.byte_count() < kSmallTensorBytes) return add_encoded(text_of(data_of(tensor)));
    tensors_.emplace_back(encoded_.size(), tensor);
    tensor_bytes_ += tensor.byte_count();
  }

  void add_message(uint32_t field, const Message& inner) {
    start_field(field, inner.size());
    for (const auto& [offset, tensor] : inner.tensors_) tensors_.emplace_back(encoded_.size() + offset, tensor);
    encoded_ += inner.encoded_;
    tensor_bytes_ += inner.tensor_bytes_;
  }

  size_t size() const { return encoded_.size() + tensor_bytes_; }

  void write(const std::function<void(Bytes)>& sink) const {
    size_t written = 0;
    for (const auto& [offset, tensor] : tensors_) {
      sink(bytes_of(encoded_).subspan(written, offset - written));
      sink(data_of(Stowage::lease(tensor)));
      written = offset;
    }
    sink(bytes_of(encoded_).subspan(written));
  }

 private:
  void start_field(uint32_t field, size_t length) {
    protozero::add_varint_to_buffer(&encoded_,
                                    field << 3 | static_cast<uint32_t>(protozero::pbf_wire_type::length_delimited));
    protozero::add_varint_to_buffer(&encoded_, length);
  }

  std::string encoded_;
  std::vector<std::pair<size_t, Tensor>> tensors_;  ///< Each with the place in `encoded_` where its data belongs.
  size_t tensor_bytes_ = 0;
};

Message entry(const std::string& key, const std::string& value) {
  Message message;
  message.add_text(entry_field::kKey, key);
  message.add_text(entry_field::kValue, value);
  return message;
}

Message encode_strings(const StoredTensor& stored) {
  Message message;
  const Shape& shape = stored.value.shape();
  for (int axis = 0; axis + 1 < shape.rank(); ++axis) message.add_integer(tensor_field::kDims, shape[axis]);
  message.add_integer(tensor_field::kType, static_cast<int64_t>(stored.type));
  message.add_if_any(tensor_field::kName, stored.name);
  for (const std::string& string : stored.strings) message.add_text(tensor_field::kStrings, string);
  message.add_encoded(stored.other_fields);
  return message;
}

Message encode_type(const ValueInfo& info) {
  Message shape, tensor, type;
  for (const Dim& dim : info.shape.value_or(Dims())) {
    Message axis;
    axis.add_if_any(dim_field::kName, dim.name);
    if (!dim.is_dynamic) axis.add_integer(dim_field::kSize, dim.size);
    shape.add_message(shape_field::kDim, axis);
  }
  tensor.add_integer(tensor_type_field::kElement, static_cast<int64_t>(info.type));
  if (info.shape) tensor.add_message(tensor_type_field::kShape, shape);
  type.add_message(type_field::kTensor, tensor);
  return type;
}

Message encode_value_info(const ValueInfo& info) {
  Message message;
  message.add_text(value_info_field::kName, info.name);
  if (info.other_fields.empty() && info.kind == ValueInfo::Kind::Tensor) {
    message.add_message(value_info_field::kType, encode_type(info));
  }
  message.add_encoded(info.other_fields);
  return message;
}

class Encoder {
 public:
  Encoder() = default;
  /// Writes large tensors to `data` as it meets them.
  Encoder(FileWriter& data, std::string location) : data_(&data), location_(std::move(location)) {}

  Message model(const Model& model) {
    Message message;
    message.add_integer(model_field::kIrVersion, model.ir_version);
    message.add_if_any(model_field::kProducerName, model.producer);
    message.add_encoded(model.other_fields);
    message.add_message(model_field::kGraph, graph(model.graph));
    for (const auto& [domain, version] : model.opsets) {
      Message opset;
      opset.add_text(opset_field::kDomain, domain);
      opset.add_integer(opset_field::kVersion, version);
      message.add_message(model_field::kOpset, opset);
    }
    for (const FunctionDef& function : model.functions) message.add_text(model_field::kFunction, function.encoded);
    return message;
  }

 private:
  Message tensor(const StoredTensor& stored) {
    if (stored.type == ElementType::String) return encode_strings(stored);
    Message message;
    for (const int64_t size : stated_shape(stored)) message.add_integer(tensor_field::kDims, size);
    message.add_integer(tensor_field::kType, static_cast<int64_t>(stored.type));
    message.add_if_any(tensor_field::kName, stored.name);
    const Tensor data = file_form(stored.type, stored.value.to(Device::Cpu));
    if (data_ && data.byte_count() >= kSmallTensorBytes) {
      const std::string padding((kExternalAlignment - data_size_ % kExternalAlignment) % kExternalAlignment, '\0');
      message.add_message(tensor_field::kExternal, entry("location", location_));
      message.add_message(tensor_field::kExternal, entry("offset", std::to_string(data_size_ + padding.size())));
      message.add_message(tensor_field::kExternal, entry("length", std::to_string(data.byte_count())));
      message.add_integer(tensor_field::kLocation, kExternalLocation);
      data_->write(bytes_of(padding));
      data_->write(data_of(Stowage::lease(data)));
      data_size_ += padding.size() + data.byte_count();
    } else {
      message.add_data(tensor_field::kRaw, data);
    }
    message.add_encoded(stored.other_fields);
    return message;
  }

  Message attribute(const Attribute& attribute) {
    using namespace attribute_field;
    const bool is_list = attribute.type >= Attribute::Type::Floats;
    Message message;
    message.add_text(kName, attribute.name);
    for (const float value : attribute.floats) message.add_real(is_list ? kFloats : kFloat, value);
    for (const int64_t value : attribute.ints) message.add_integer(is_list ? kInts : kInt, value);
    for (const std::string& value : attribute.strings) message.add_text(is_list ? kStrings : kString, value);
    for (const StoredTensor& value : attribute.tensors) message.add_message(kTensor, tensor(value));
    for (const GraphDef& value : attribute.graphs) message.add_message(kGraph, graph(value));
    message.add_integer(kType, static_cast<int64_t>(attribute.type));
    message.add_encoded(attribute.other_fields);
    return message;
  }

  Message node(const NodeDef& node) {
    Message message;
    for (const std::string& input : node.inputs) message.add_text(node_field::kInput, input);
    for (const std::string& output : node.outputs) message.add_text(node_field::kOutput, output);
    message.add_if_any(node_field::kName, node.name);
    message.add_text(node_field::kOpType, node.op_type);
    for (const Attribute& each : node.attributes) message.add_message(node_field::kAttribute, attribute(each));
    message.add_if_any(node_field::kDomain, node.domain);
    message.add_if_any(node_field::kOverload, node.overload);
    message.add_encoded(node.other_fields);
    return message;
  }

  Message graph(const GraphDef& graph) {
    using namespace graph_field;
    Message message;
    for (const NodeDef& each : graph.nodes) message.add_message(kNode, node(each));
    message.add_text(kName, graph.name.empty() ? "graph" : graph.name);
    for (const StoredTensor& each : graph.initializers) message.add_message(kInitializer, tensor(each));
    for (const ValueInfo& each : graph.inputs) message.add_message(kInput, encode_value_info(each));
    for (const ValueInfo& each : graph.outputs) message.add_message(kOutput, encode_value_info(each));
    for (const ValueInfo& each : graph.value_infos) message.add_message(kValueInfo, encode_value_info(each));
    message.add_encoded(graph.other_fields);
    return message;
  }

  FileWriter* data_ = nullptr;
  std::string location_;
  size_t data_size_ = 0;
};

void check_size(const Message& message) {
  if (message.size() <= kMaxFileBytes) return;
  fail(ErrorKind::Unsupported, "the model takes {} bytes, and one ONNX file holds at most {}", message.size(),
       kMaxFileBytes);
}

std::filesystem::path fresh_data_path(const std::string& model_path) {
  std::error_code error;
  std::filesystem::path path = model_path + ".data";
  for (int number = 2; std::filesystem::exists(std::filesystem::symlink_status(path, error)); ++number) {
    path = fmt::format("{}.{}.data", model_path, number);
  }
  return path;
}

void write_files(const Model& model, const std::string& path, size_t max_bytes) {
  FileWriter file(path);
  const auto write = [&](const Message& message) {
    check_size(message);
    message.write([&](Bytes piece) { file.write(piece); });
  };
  if (const Message whole = Encoder().model(model); whole.size() <= max_bytes) {
    write(whole);
    return file.commit();
  }
  const std::filesystem::path data_path = fresh_data_path(path);
  FileWriter data(data_path.string());
  write(Encoder(data, data_path.filename().string()).model(model));
  data.commit();
  try {
    file.commit();
  } catch (const Error&) {
    std::error_code ignored;
    std::filesystem::remove(data_path, ignored);
    throw;
  }
}

}  // namespace

std::vector<std::byte> write_model(const Model& model) {
  const Message message = Encoder().model(model);
  check_size(message);
  std::vector<std::byte> bytes;
  bytes.reserve(message.size());
  message.write([&](Bytes piece) { bytes.insert(bytes.end(), piece.begin(), piece.end()); });
  return bytes;
}

void write_model(const Model& model, const std::string& path, size_t max_bytes) {
  check_output(path, {FileKind::Model});
  const std::vector<std::filesystem::path> old_data = external_files(path);
  write_files(model, path, max_bytes);
  remove_unread(old_data, path);
}

}  // namespace cotan::onnx
