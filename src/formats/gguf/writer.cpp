// Writes one GGUF file.
#include "formats/gguf/format.h"
#include "ir/stowage.h"

namespace cotan::gguf {
namespace {

class HeaderWriter {
 public:
  std::string write(const GgufMetadata& metadata, std::span<const GgufTensor> tensors) && {
    const uint64_t alignment = alignment_of(metadata);
    header_ = kMagic;
    number(kVersion);
    number<uint64_t>(tensors.size());
    number<uint64_t>(metadata.size());
    for (const auto& entry : metadata) {
      text(entry.first);
      for_named("metadata", entry.first, [&] { value(entry.second); });
    }
    uint64_t offset = 0;
    for (const GgufTensor& tensor : tensors) {
      for_named("tensor", tensor.name, [&] { listing(tensor, offset); });
      offset = aligned(offset + tensor.data.byte_count(), alignment);
    }
    header_.resize(aligned(header_.size(), alignment));
    return std::move(header_);
  }

 private:
  template <class T>
  void number(T value) {
    header_ += text_of(std::as_bytes(std::span(&value, 1)));
  }

  void text(std::string_view characters) {
    number<uint64_t>(characters.size());
    header_ += characters;
  }

  void elements(const Tensor& numbers) { header_ += text_of(bytes_of(numbers.to(Device::Cpu))); }

  void value(const GgufValue& value) {
    const auto* numbers = std::get_if<Tensor>(&value.contents);
    if (const auto* characters = std::get_if<std::string>(&value.contents)) {
      number(kTextType);
      text(*characters);
    } else if (numbers && *numbers && numbers->shape().rank() == 0) {
      number(value_type_of(numbers->dtype()));
      elements(*numbers);
    } else {
      number(kArrayType);
      array(value);
    }
  }

  void array(const GgufValue& value) {
    if (const auto* texts = std::get_if<GgufValue::Texts>(&value.contents)) {
      number(kTextType);
      number<uint64_t>(texts->size());
      for (const std::string& each : *texts) text(each);
    } else if (const auto* lists = std::get_if<GgufValue::Lists>(&value.contents)) {
      number(kArrayType);
      number<uint64_t>(lists->size());
      for (const GgufValue& each : *lists) array(each);
    } else {
      const auto* numbers = std::get_if<Tensor>(&value.contents);
      require(numbers && numbers->shape().rank() == 1, "a list holds numbers, texts or lists, and {} is none",
              value.type());
      number(value_type_of(numbers->dtype()));
      number<uint64_t>(numbers->element_count());
      elements(*numbers);
    }
  }

  void listing(const GgufTensor& tensor, uint64_t offset) {
    require(bool(tensor.data), "it is null");
    const Shape shape = tensor.shape();
    text(tensor.name);
    number<uint32_t>(shape.rank());
    for (int axis = shape.rank(); axis-- > 0;) number<uint64_t>(shape[axis]);
    number(tensor_type_of({tensor.data.dtype(), tensor.format}));
    number(offset);
  }

  std::string header_;
};

}  // namespace

std::string encode_header(const GgufMetadata& metadata, std::span<const GgufTensor> tensors) {
  std::string header = HeaderWriter().write(metadata, tensors);
  try {
    read_outline(bytes_of(header));  // which knows the limits, and finds names that repeat
  } catch (const Error& error) {
    throw Error(error.kind() == ErrorKind::BadFile ? ErrorKind::InvalidArgument : error.kind(), error.what());
  }
  return header;
}

void write(const GgufMetadata& metadata, std::span<const GgufTensor> tensors, Sink& sink) {
  sink.write(bytes_of(encode_header(metadata, tensors)));
  const uint64_t alignment = alignment_of(metadata);
  for (const GgufTensor& tensor : tensors) {
    sink.write(bytes_of(Stowage::lease(tensor.data.to(Device::Cpu))));
    Stowage::drop_if_mapped(tensor.data);
    sink.write(bytes_of(std::string(aligned(sink.position(), alignment) - sink.position(), '\0')));
  }
}

}  // namespace cotan::gguf
