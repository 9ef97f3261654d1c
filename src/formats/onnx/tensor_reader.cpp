// Decodes a TensorProto, whose data is raw, typed or in another file. Nothing is allocated for data that is not there.
#include <charconv>
#include <cstring>

#include "formats/onnx/fields.h"
#include "formats/onnx/number_formats.h"
#include "formats/onnx/reader.h"
#include "formats/onnx/schema.h"
#include "formats/onnx/stored_strings.h"
#include "ir/format.h"
#include "platform/system.h"

namespace cotan::onnx {
namespace {

static_assert(std::endian::native == std::endian::little, "ONNX data is little-endian");

/// Where a tensor's data is. Only one place is in use.
struct Payload {
  std::string_view raw;
  std::string reals;  ///< Floats or doubles that came in several pieces.
  Ints integers;
  bool is_external = false;
  std::map<std::string_view, std::string_view> external;

  void add_reals(std::string_view piece) {
    if (raw.empty()) {
      raw = piece;
      return;
    }
    if (reals.empty()) reals = raw;
    raw = reals.append(piece);
  }
};

/// A tensor's type, and the one that its bytes are read as.
struct StoredAs {
  TensorType stated, stored;

  void require_size(size_t bytes) const {
    if (bytes != stored.byte_count())
      fail(ErrorKind::BadFile, "{} takes {} bytes, but the file has {} for it", stated, stored.byte_count(), bytes);
  }
};

std::optional<size_t> external_number(const Payload& payload, std::string_view key) {
  const auto found = payload.external.find(key);
  if (found == payload.external.end()) return std::nullopt;
  const std::string_view text = found->second;
  size_t number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || end != text.data() + text.size()) {
    fail(ErrorKind::BadFile, "the {} of its external data is \"{}\", which is not a size", key, text);
  }
  return number;
}

Tensor external_tensor(const Payload& payload, const StoredAs& as, const ModelFile& model) {
  const auto location = payload.external.find("location");
  if (location == payload.external.end()) fail(ErrorKind::BadFile, "its external data has no location");
  FileParts& file = model.open_external(std::string(location->second));
  const size_t size = file.bytes().size();
  const size_t offset = external_number(payload, "offset").value_or(0);
  const size_t length = external_number(payload, "length").value_or(as.stored.byte_count());
  if (offset > size || length > size - offset) {
    fail(ErrorKind::BadFile, "it takes {} bytes from offset {} of \"{}\", which has only {}; is that file truncated?",
         length, offset, location->second, size);
  }
  as.require_size(length);
  return file.take(file.bytes().subspan(offset, length), as.stored);
}

/// Each integer field holds the bits of one element, or a byte of narrower ones.
std::string narrow(const Ints& integers, size_t width) {
  std::string bytes(integers.size() * width, '\0');
  for (size_t i = 0; i < integers.size(); ++i) std::memcpy(&bytes[i * width], &integers[i], width);
  return bytes;
}

/// Protobuf aligns nothing. Moving the data back over the fields before it, which have been read, takes no new memory,
/// whose page faults would cost several times as much.
Bytes align_in_place(Bytes data, size_t alignment, std::string_view message) {
  const size_t excess = reinterpret_cast<uintptr_t>(data.data()) % alignment;
  if (excess == 0 || data.data() - bytes_of(message).data() < excess) return data;
  auto* aligned = const_cast<std::byte*>(data.data()) - excess;
  std::memmove(aligned, data.data(), data.size());
  return {aligned, data.size()};
}

Tensor internal_tensor(const Payload& payload, const StoredAs& as, std::string_view message, const ModelFile& file) {
  const TensorType& type = as.stored;
  if (payload.integers.empty() && payload.reals.empty()) {
    as.require_size(payload.raw.size());
    Bytes data = bytes_of(payload.raw);
    if (file.is_own_copy) data = align_in_place(data, size_of(type.dtype), message);
    return FileParts(file.contents, file.is_own_copy).take(data, type);
  }
  const std::string narrowed = narrow(payload.integers, size_of(type.dtype));
  const Bytes data = bytes_of(narrowed.empty() ? payload.reals : narrowed);
  as.require_size(data.size());
  if (file.is_own_copy) release_pages(message.data(), message.size());
  return file_tensor({data}, type);
}

Tensor decode(ElementType element, const Ints& dims, const Payload& payload, std::string_view message,
              const ModelFile& file) {
  const NumberFormat* format = find_narrow_format(element);
  if (!format && !to_dtype(element)) return {};
  const TensorType type = format ? holder_of(*format, dims) : TensorType{dims, *to_dtype(element)};
  const auto read = [&](const TensorType& stored) {
    const StoredAs as{type, stored};
    return payload.is_external ? external_tensor(payload, as, file) : internal_tensor(payload, as, message, file);
  };
  if (format && type.dtype == DType::I8) {
    // Six-bit codes are packed in raw data, but have an integer field each.
    const int stride = format->bits == 6 && !payload.integers.empty() ? 8 : format->bits;
    const int64_t count = type.shape.element_count();
    const Tensor bytes = read({{count / 8 * stride + (count % 8 * stride + 7) / 8}, DType::U8});
    return spread_codes(bytes.data<uint8_t>(), stride, *format, type.shape).frozen();
  }
  return type.dtype == DType::Bool ? read({type.shape, DType::U8}).cast(DType::Bool).frozen() : read(type);
}

}  // namespace

StoredTensor read_tensor(std::string_view message, const ModelFile& file) {
  StoredTensor tensor;
  Ints dims;
  Payload payload;
  for (Fields field(message); field.next();) {
    switch (field.number()) {
      case tensor_field::kDims: field.append_integers(dims); break;
      case tensor_field::kType: tensor.type = static_cast<ElementType>(field.integer()); break;
      case tensor_field::kName: tensor.name = field.bytes(); break;
      case tensor_field::kRaw: payload.raw = field.bytes(); break;
      case tensor_field::kFloats: payload.add_reals(field.fixed_width(sizeof(float))); break;
      case tensor_field::kDoubles: payload.add_reals(field.fixed_width(sizeof(double))); break;
      case tensor_field::kInt32s:
      case tensor_field::kInt64s:
      case tensor_field::kUint64s: field.append_integers(payload.integers); break;
      case tensor_field::kStrings: tensor.strings.emplace_back(field.bytes()); break;
      case tensor_field::kExternal: payload.external.insert(read_entry(field.bytes())); break;
      case tensor_field::kLocation: payload.is_external = field.integer() == kExternalLocation; break;
      default: field.keep_in(tensor.other_fields);
    }
  }
  try {
    tensor.value = tensor.type == ElementType::String ? stored_strings(tensor.strings, dims)
                                                      : decode(tensor.type, dims, payload, message, file);
  } catch (const Error& error) {
    const ErrorKind kind = error.kind() == ErrorKind::InvalidArgument ? ErrorKind::BadFile : error.kind();
    fail(kind, "tensor \"{}\": {}", tensor.name, error.what());
  }
  return tensor;
}

}  // namespace cotan::onnx
