// Sets an ONNX file's properties, which must be text, and finds them without reading the graph.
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

Properties find_properties(Bytes file, std::string_view prefix) try {
  Properties found;
  for (Fields field(text_of(file)); field.next();) {
    if (field.number() != model_field::kMetadata) {
      field.skip();
    } else if (const auto [key, value] = read_entry(field.bytes()); key.starts_with(prefix)) {
      found.emplace(key.substr(prefix.size()), value);
    }
  }
  return found;
} catch (const protozero::exception&) {
  return {};  // its own reader says what is wrong with it
}

}  // namespace

void set_properties(Model& model, std::string_view prefix, const Properties& properties) {
  std::string kept;
  for (Fields field(model.other_fields); field.next();) {
    if (field.number() != model_field::kMetadata || !field.is_message()) {
      field.keep_in(kept);
    } else if (!read_entry(field.bytes()).first.starts_with(prefix)) {
      field.copy_to(kept);
    }
  }
  protozero::pbf_writer fields(kept);
  for (const auto& [key, value] : properties) {
    protozero::pbf_writer entry(fields, model_field::kMetadata);
    entry.add_string(entry_field::kKey, std::string(prefix) + key);
    entry.add_string(entry_field::kValue, value);
  }
  model.other_fields = kept;
}

Properties properties_of(const std::filesystem::path& path, std::string_view prefix) {
  if (path.extension() != ".onnx" || !stamp_of(path)) return {};
  return read_watched(path, [&](const FileContents& file) { return find_properties(file.bytes, prefix); });
}

void carry(Model& model, const GgufMetadata& metadata) {
  set_properties(model, kEntry, {{"", to_base64(to_gguf({.metadata = metadata}))}});
}

std::optional<GgufMetadata> carried_by(const std::filesystem::path& path) {
  const Properties found = properties_of(path, kEntry);
  if (!found.contains("")) return std::nullopt;
  try {
    return load_gguf(from_base64(found.at(""))).metadata;
  } catch (const Error& error) {
    blame(fmt::format("{}: metadata \"{}\"", path.string(), kEntry), error);
  }
}

}  // namespace cotan::onnx
