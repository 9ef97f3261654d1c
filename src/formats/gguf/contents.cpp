// A GGUF file's values and tensors in memory, and their plain forms in a `TensorFile`.
#include <cmath>

#include "formats/gguf/format.h"
#include "ir/elements.h"
#include "ir/stowage.h"
#include "ops/block_formats.h"
#include "ops/op.h"

namespace cotan {
namespace {

/// A token may be a piece of a character. Such bytes are spelled as Python's "surrogateescape" reads them.
void append_json(const std::string& text, std::string& json) {
  constexpr int kStrayBytes = 0xdc00;
  const auto is_ascii = [](unsigned char byte) { return byte < 0x80; };
  const bool is_valid = std::ranges::all_of(text, is_ascii) || is_utf8(text);
  json += '"';
  for (const unsigned char byte : text) {
    if (byte < ' ' || (!is_valid && !is_ascii(byte))) {
      json += fmt::format("\\u{:04x}", is_ascii(byte) ? byte : kStrayBytes + byte);
      continue;
    }
    if (byte == '"' || byte == '\\') json += '\\';
    json += static_cast<char>(byte);
  }
  json += '"';
}

std::string json_of(Scalar number, DType dtype) {
  if (dtype == DType::Bool) return number.as<bool>() ? "true" : "false";
  if (!is_float(dtype)) return to_string(number);
  const auto real = number.as<double>();
  if (!std::isfinite(real)) return std::isnan(real) ? "NaN" : (real > 0 ? "Infinity" : "-Infinity");
  return dtype == DType::F64 ? fmt::format("{}", real) : fmt::format("{}", number.as<float>());
}

template <class Append>
void append_list(size_t count, std::string& json, const Append& append_item) {
  json += '[';
  for (size_t i = 0; i < count; ++i) {
    if (i > 0) json += ',';
    append_item(i);
  }
  json += ']';
}

void append_json(const GgufValue& value, std::string& json) {
  if (const auto* text = std::get_if<std::string>(&value.contents)) return append_json(*text, json);
  if (const auto* texts = std::get_if<GgufValue::Texts>(&value.contents))
    return append_list(texts->size(), json, [&](size_t i) { append_json((*texts)[i], json); });
  if (const auto* lists = std::get_if<GgufValue::Lists>(&value.contents))
    return append_list(lists->size(), json, [&](size_t i) { append_json((*lists)[i], json); });
  require(bool(std::get<Tensor>(value.contents)), "a GGUF value is a null tensor");
  const Tensor numbers = std::get<Tensor>(value.contents).to(Device::Cpu);
  const auto append_number = [&](size_t i) { json += json_of(element(numbers, i), numbers.dtype()); };
  numbers.shape().rank() == 0 ? append_number(0) : append_list(numbers.element_count(), json, append_number);
}

/// The contents under the key, if they are a `T` that `fits`.
template <class T>
const T& look_up(
    const GgufMetadata& metadata, std::string_view key, std::string_view wanted,
    bool (*fits)(const T&) = [](const T&) { return true; }) {
  const GgufValue* value = metadata.find(key);
  expect(value, "the metadata has no \"{}\"", key);
  const T* contents = std::get_if<T>(&value->contents);
  if (contents && fits(*contents)) return *contents;
  fail(ErrorKind::BadFile, "metadata \"{}\" should be {}, but is {}", key, wanted, value->type());
}

bool is_number(const Tensor& tensor) { return tensor && tensor.shape().rank() == 0; }
bool is_whole_number(const Tensor& tensor) { return is_number(tensor) && !is_float(tensor.dtype()); }
bool is_list(const Tensor& tensor) { return tensor.shape().rank() == 1; }

}  // namespace

std::string GgufValue::type() const {
  if (const auto* texts = std::get_if<Texts>(&contents)) return fmt::format("string[{}]", texts->size());
  if (const auto* lists = std::get_if<Lists>(&contents)) return fmt::format("array[{}]", lists->size());
  const auto* numbers = std::get_if<Tensor>(&contents);
  if (!numbers) return "string";
  if (!*numbers) return "null";
  return is_number(*numbers) ? to_string(numbers->dtype()) : to_string(numbers->type());
}

bool GgufValue::operator==(const GgufValue& other) const {
  const auto equals = [&]<class T>(const T& own) {
    const T& others = std::get<T>(other.contents);
    if constexpr (std::is_same_v<T, Tensor>) {
      return !own || std::ranges::equal(bytes_of(own.to(Device::Cpu)), bytes_of(others.to(Device::Cpu)));
    } else {
      return own == others;
    }
  };
  return type() == other.type() && std::visit(equals, contents);
}

std::string to_string(const GgufValue& value) {
  if (const auto* text = std::get_if<std::string>(&value.contents)) return *text;
  std::string json;
  append_json(value, json);
  return json;
}

const GgufValue* GgufMetadata::find(std::string_view key) const {
  const auto entry = std::ranges::find(*this, key, &value_type::first);
  return entry == end() ? nullptr : &entry->second;
}

void GgufMetadata::set(const std::string& key, GgufValue value) {
  const auto entry = std::ranges::find(*this, key, &value_type::first);
  if (entry == end()) {
    emplace_back(key, std::move(value));
  } else {
    entry->second = std::move(value);
  }
}

void GgufMetadata::remove(std::string_view key) {
  std::erase_if(*this, [&](const value_type& entry) { return entry.first == key; });
}

int64_t GgufMetadata::integer(std::string_view key) const {
  const Scalar number = element(look_up(*this, key, "an integer", is_whole_number).to(Device::Cpu), 0);
  expect(fits(number, DType::I64), "metadata \"{}\" is {}, which is too large", key, number);
  return number.as<int64_t>();
}

double GgufMetadata::real(std::string_view key) const {
  return look_up(*this, key, "a number", is_number).item<double>();
}

const Tensor& GgufMetadata::numbers(std::string_view key) const {
  return look_up(*this, key, "a list of numbers", is_list);
}

const std::string& GgufMetadata::text(std::string_view key) const {
  return look_up<std::string>(*this, key, "a string");
}

const GgufValue::Texts& GgufMetadata::texts(std::string_view key) const {
  return look_up<GgufValue::Texts>(*this, key, "a list of strings");
}

Shape GgufTensor::shape() const {
  return format ? decoded_shape(data.type(), *format, Check("GGUF", "")) : data.shape();
}

Tensor GgufTensor::numbers() const { return format ? dequantize(Stowage::lease(data), *format).frozen() : data; }

const GgufTensor* GgufFile::find(std::string_view name) const {
  const auto tensor = std::ranges::find(tensors, name, &GgufTensor::name);
  return tensor == tensors.end() ? nullptr : &*tensor;
}

GgufFile GgufFile::from_tensors(const TensorFile& file) {
  GgufFile result;
  for (const auto& [key, text] : file.metadata) result.metadata.emplace_back(key, text);
  for (const auto& [name, tensor] : file.tensors) result.tensors.push_back({name, tensor});
  return result;
}

TensorFile GgufFile::to_tensors() const {
  TensorFile result;
  for (const auto& [key, value] : metadata) result.metadata[key] = to_string(value);
  for (const char* key : {gguf::kAlignmentKey, gguf::kPartKey, gguf::kPartCountKey, gguf::kTensorCountKey})
    result.metadata.erase(key);
  for (const GgufTensor& tensor : tensors) result.tensors[tensor.name] = tensor.numbers();
  return result;
}

}  // namespace cotan
