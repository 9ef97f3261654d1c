// Puts GGUF metadata into an ONNX file's properties, which must be text, and finds it there without reading the graph.
#include "formats/onnx/carried_metadata.h"

#include <protozero/pbf_writer.hpp>

#include "formats/onnx/fields.h"
#include "formats/onnx/model.h"
#include "formats/onnx/schema.h"
#include "formats/tensor_formats.h"

namespace cotan::onnx {
namespace {

constexpr std::string_view kEntry = "cotan.gguf_metadata";
constexpr std::string_view kDigits = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
constexpr int kDigitBits = 6, kByteBits = 8;

std::string to_base64(Bytes bytes) {
  std::string text;
  uint32_t bits = 0;
  int count = 0;
  for (const std::byte byte : bytes) {
    bits = bits << kByteBits | static_cast<uint32_t>(byte);
    for (count += kByteBits; count >= kDigitBits; count -= kDigitBits)
      text += kDigits[(bits >> (count - kDigitBits)) % kDigits.size()];
  }
  if (count > 0) text += kDigits[(bits << (kDigitBits - count)) % kDigits.size()];
  return text.append(-text.size() % 4, '=');
}

std::vector<std::byte> from_base64(std::string_view text) {
  std::vector<std::byte> bytes;
  uint32_t bits = 0;
  int count = 0;
  for (const char digit : text.substr(0, text.find('='))) {
    const size_t value = kDigits.find(digit);
    expect(value != std::string_view::npos, "it is not base64");
    bits = bits << kDigitBits | static_cast<uint32_t>(value);
    count += kDigitBits;
    if (count < kByteBits) continue;
    count -= kByteBits;
    bytes.push_back(static_cast<std::byte>(bits >> count));
  }
  return bytes;
}

std::optional<std::string_view> find_entry(Bytes file) try {
  for (Fields field(text_of(file)); field.next();) {
    if (field.number() != model_field::kMetadata) {
      field.skip();
    } else if (const auto [key, value] = read_entry(field.bytes()); key == kEntry) {
      return value;
    }
  }
  return std::nullopt;
} catch (const protozero::exception&) {
  return std::nullopt;  // its own reader says what is wrong with it
}

}  // namespace

void carry(Model& model, const GgufMetadata& metadata) {
  protozero::pbf_writer fields(model.other_fields);
  protozero::pbf_writer entry(fields, model_field::kMetadata);
  entry.add_string(entry_field::kKey, kEntry.data(), kEntry.size());
  entry.add_string(entry_field::kValue, to_base64(to_gguf({.metadata = metadata})));
}

std::optional<GgufMetadata> carried_by(const std::filesystem::path& path) {
  if (path.extension() != ".onnx" || !stamp_of(path)) return std::nullopt;
  return read_watched(path, [&](const FileContents& file) -> std::optional<GgufMetadata> {
    const std::optional<std::string_view> text = find_entry(file.bytes);
    if (!text) return std::nullopt;
    try {
      return load_gguf(from_base64(*text)).metadata;
    } catch (const Error& error) {
      blame(fmt::format("{}: metadata \"{}\"", path.string(), kEntry), error);
    }
  });
}

}  // namespace cotan::onnx
