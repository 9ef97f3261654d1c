// The safetensors format: the length of a JSON header, the header, and then the tensors' data end to end.
#include <cstring>
#include <nlohmann/json.hpp>

#include "formats/tensor_formats.h"
#include "ir/stowage.h"

namespace cotan {
namespace {

using nlohmann::json;

constexpr size_t kLengthBytes = 8;
constexpr uint64_t kLargestHeader = 100'000'000;  // the format's own limit
constexpr const char* kMetadataKey = "__metadata__";

/// In the order of `DType`.
constexpr std::string_view kTypeNames[] = {"F32", "F16", "BF16", "F64", "BOOL", "I8", "I16",
                                           "I32", "I64", "U8",   "U16", "U32",  "U64"};

struct Entry {
  std::string name;
  TensorType type;
  int64_t begin, end;
};

Ints read_sizes(const json& entry, const char* key) {
  const auto list = entry.find(key);
  expect(list != entry.end() && list->is_array(), "it has no list \"{}\"", key);
  Ints sizes;
  for (const json& size : *list) {
    expect(size.is_number_unsigned() && size.get<int64_t>() >= 0, "\"{}\" holds something other than a size", key);
    sizes.push_back(size.get<int64_t>());
  }
  return sizes;
}

Entry read_entry(const std::string& name, const json& entry) {
  const auto dtype = entry.find("dtype");
  expect(dtype != entry.end() && dtype->is_string(), "it has no \"dtype\"");
  const auto& type_name = dtype->get_ref<const std::string&>();
  const auto* known = std::find(std::begin(kTypeNames), std::end(kTypeNames), type_name);
  expect(known != std::end(kTypeNames), "its type is {}, which cotan does not have", type_name);
  const Ints offsets = read_sizes(entry, "data_offsets");
  expect(offsets.size() == 2 && offsets[0] <= offsets[1], "its \"data_offsets\" are not a range");
  return {name, {read_sizes(entry, "shape"), static_cast<DType>(known - kTypeNames)}, offsets[0], offsets[1]};
}

std::map<std::string, std::string> read_metadata(const json& metadata) {
  std::map<std::string, std::string> result;
  expect(metadata.is_object() || metadata.is_null(), "the metadata is not an object");
  for (auto item = metadata.begin(); item != metadata.end(); ++item) {
    expect(item->is_string(), "the metadata \"{}\" is not a string", item.key());
    result[item.key()] = item->get<std::string>();
  }
  return result;
}

std::string_view header_text(Bytes bytes) {
  uint64_t length = 0;
  std::memcpy(&length, bytes.data(), kLengthBytes);
  expect(length <= bytes.size() - kLengthBytes, "truncated: it ends within its header of {} bytes", length);
  expect(length <= kLargestHeader, "its header of {} bytes is past the limit of {}", length, kLargestHeader);
  return text_of(bytes.subspan(kLengthBytes, length));
}

json parse_header(std::string_view text) {
  json header = json::parse(text.begin(), text.end(), nullptr, /*allow_exceptions=*/false);
  expect(header.is_object(), "its header is not valid JSON");
  return header;
}

bool is_all_utf8(const json& value) {
  const auto dump = [&](json::error_handler_t on_fault) { return value.dump(-1, ' ', false, on_fault); };
  return dump(json::error_handler_t::replace) == dump(json::error_handler_t::ignore);
}

}  // namespace

bool is_utf8(const std::string& text) { return is_all_utf8(text); }

bool is_safetensors(Bytes bytes) {
  // No other format here has the four zeros of a header under 4 GiB before an opening brace.
  return bytes.size() > kLengthBytes && text_of(bytes).substr(4, 5) == std::string_view("\0\0\0\0{", 5);
}

Outline outline_safetensors(Bytes bytes) {
  const json header = parse_header(header_text(bytes));
  Outline outline{.metadata = read_metadata(header.value(kMetadataKey, json()))};
  for (auto item = header.begin(); item != header.end(); ++item) {
    if (item.key() != kMetadataKey) outline.names.push_back(item.key());
  }
  return outline;
}

TensorFile read_safetensors(const FileContents& file) {
  const std::string_view text = header_text(file.bytes);
  const json header = parse_header(text);

  TensorFile result;
  std::vector<Entry> entries;
  for (auto item = header.begin(); item != header.end(); ++item) {
    if (item.key() == kMetadataKey) {
      result.metadata = read_metadata(*item);
    } else {
      for_entry(item.key(), [&] { entries.push_back(read_entry(item.key(), *item)); });
    }
  }
  std::sort(entries.begin(), entries.end(),
            [](const Entry& a, const Entry& b) { return std::tie(a.begin, a.end) < std::tie(b.begin, b.end); });

  const Bytes data = file.bytes.subspan(kLengthBytes + text.size());
  size_t used = 0;
  for (const Entry& entry : entries) {
    for_entry(entry.name, [&] {
      expect(entry.begin == used, "its data starts at {}, but the entry before it ends at {}", entry.begin, used);
      expect(entry.end <= data.size(), "truncated: its data ends at {} of {} bytes", entry.end, data.size());
      result.tensors[entry.name] = stored_tensor({data.subspan(used, entry.end - used), file.owner}, entry.type);
    });
    used = entry.end;
  }
  expect(used == data.size(), "{} bytes at its end belong to no tensor", data.size() - used);
  return result;
}

void write_safetensors(const TensorFile& file, Sink& sink) {
  require(!file.tensors.contains(kMetadataKey), "safetensors reserves the name \"{}\"", kMetadataKey);
  json header = json::object();
  if (!file.metadata.empty()) header[kMetadataKey] = file.metadata;
  std::vector<const Tensor*> order;
  size_t used = 0;
  // The format has no padding, so the widest elements go first to keep every tensor aligned.
  for (const size_t width : {8, 4, 2, 1}) {
    for (const auto& [name, tensor] : file.tensors) {
      if (size_of(tensor.dtype()) != width) continue;
      json& entry = header[name];
      entry["dtype"] = kTypeNames[static_cast<int>(tensor.dtype())];
      entry["shape"] = tensor.shape().to_vector();
      entry["data_offsets"] = std::vector{used, used + tensor.byte_count()};
      used += tensor.byte_count();
      order.push_back(&tensor);
    }
  }
  require(is_all_utf8(header), "safetensors can only hold names and metadata that are UTF-8");
  std::string text = header.dump();
  text.append(-(kLengthBytes + text.size()) % kDataAlignment, ' ');
  const uint64_t length = text.size();
  require(length <= kLargestHeader, "a safetensors header of {} bytes is past the limit of {}", length, kLargestHeader);
  sink.write(std::as_bytes(std::span(&length, 1)));
  sink.write(bytes_of(text));
  for (const Tensor* tensor : order) sink.write(bytes_of(Stowage::lease(tensor->to(Device::Cpu))));
}

}  // namespace cotan
