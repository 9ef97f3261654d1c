// NumPy's npy format: a magic string, a version, a Python dict that gives the type, and then the elements.
#include <charconv>
#include <cstring>
#include <numeric>
#include <optional>
#include <utility>

#include "formats/tensor_formats.h"
#include "ir/elements.h"
#include "text/utf8.h"

namespace cotan {
namespace {

constexpr std::string_view kMagic = "\x93NUMPY";

constexpr std::pair<DType, std::string_view> kTypeCodes[] = {
    {DType::F16, "f2"}, {DType::F32, "f4"}, {DType::F64, "f8"}, {DType::Bool, "b1"},
    {DType::I8, "i1"},  {DType::I16, "i2"}, {DType::I32, "i4"}, {DType::I64, "i8"},
    {DType::U8, "u1"},  {DType::U16, "u2"}, {DType::U32, "u4"}, {DType::U64, "u8"},
};

struct Header {
  TensorType type;
  bool is_big_endian = false;
  bool is_column_major = false;
  /// For strings: how many elements of the type each has. They are bytes, or code points.
  std::optional<int64_t> string_length;
};

DType parse_type_code(std::string_view code) {
  for (const auto& [dtype, known] : kTypeCodes) {
    if (code == known) return dtype;
  }
  if (code.starts_with('O')) {
    fail(ErrorKind::BadFile, "it holds pickled Python objects, such as rows of unequal length; save numbers instead");
  }
  const char* held = "elements";
  if (code.starts_with('U') || code.starts_with('S')) held = "strings";
  if (code.starts_with('c')) held = "complex numbers";
  if (code.starts_with('V')) held = "raw records (for bfloat16, use safetensors)";
  fail(ErrorKind::BadFile, "it holds {} of type '{}', which cotan does not have", held, code);
}

/// Reads the few Python literals that a header has.
class HeaderParser {
 public:
  HeaderParser(std::string_view text, bool takes_strings) : rest_(text), takes_strings_(takes_strings) {}

  Header parse() {
    std::optional<std::string_view> descr;
    std::optional<bool> is_column_major;
    std::optional<Ints> sizes;
    check(accept("{"));
    sequence("}", [&] {
      const std::string_view key = string();
      check(accept(":"));
      if (key == "descr") {
        expect(!accept("["), "it holds a structured array; save each field on its own");
        descr = string();
      } else if (key == "fortran_order") {
        is_column_major = accept("True");
        check(*is_column_major || accept("False"));
      } else {
        check(key == "shape" && accept("("));
        sizes.emplace();
        sequence(")", [&] { sizes->push_back(integer()); });
      }
    });
    check(descr && is_column_major && sizes);
    const bool has_order = descr->find_first_of("<>|=") == 0;
    const std::string_view code = descr->substr(has_order);
    Header header{{*sizes}, descr->starts_with('>'), *is_column_major};
    if (takes_strings_ && (code.starts_with('U') || code.starts_with('S'))) {
      header.type.dtype = code[0] == 'U' ? DType::U32 : DType::U8;
      header.string_length = HeaderParser(code.substr(1), false).integer();
      check(header.string_length > 0);
    } else {
      expect(!takes_strings_ || !code.starts_with('O'), "it holds pickled Python objects; save `array.astype(str)`");
      header.type.dtype = parse_type_code(code);
    }
    return header;
  }

 private:
  static void check(bool condition) { expect(condition, "the npy header is malformed"); }

  void skip_spaces() { rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\n"), rest_.size())); }

  bool accept(std::string_view token) {
    skip_spaces();
    if (!rest_.starts_with(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  template <class ReadItem>
  void sequence(std::string_view closer, const ReadItem& read_item) {
    while (!accept(closer)) {
      read_item();
      if (!accept(",")) return check(accept(closer));
    }
  }

  std::string_view string() {
    const bool is_single = accept("'");
    check(is_single || accept("\""));
    const size_t end = rest_.find(is_single ? '\'' : '"');
    check(end != std::string_view::npos);
    const std::string_view text = rest_.substr(0, end);
    rest_.remove_prefix(end + 1);
    return text;
  }

  int64_t integer() {
    skip_spaces();
    int64_t value = 0;
    const auto [end, error] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), value);
    check(error == std::errc());
    rest_.remove_prefix(end - rest_.data());
    accept("L");  // as Python 2 wrote it
    return value;
  }

  std::string_view rest_;
  bool takes_strings_;
};

/// Puts the elements in row-major order, and their bytes in little-endian order.
Tensor reorder(const Tensor& stored, const Header& header) {
  const Shape& shape = header.type.shape;
  const size_t width = size_of(header.type.dtype);
  Ints strides = strides_of(shape);
  if (header.is_column_major) {
    for (int axis = 0; axis < shape.rank(); ++axis) strides[axis] = axis == 0 ? 1 : strides[axis - 1] * shape[axis - 1];
  }
  Tensor result = Tensor::empty(shape, header.type.dtype);
  auto* to = static_cast<std::byte*>(result.mutable_raw());
  const auto* from = static_cast<const std::byte*>(stored.raw());
  Ints position(shape.rank());
  for (int64_t left = shape.element_count(), offset = 0; left > 0; --left) {
    const std::byte* element = from + offset * width;
    to = header.is_big_endian ? std::reverse_copy(element, element + width, to) : std::copy_n(element, width, to);
    for (int axis = shape.rank() - 1; axis >= 0; --axis) {
      offset += strides[axis];
      if (++position[axis] < shape[axis]) break;
      offset -= strides[axis] * std::exchange(position[axis], 0);
    }
  }
  return std::move(result).frozen();
}

std::string to_utf8(std::span<const uint32_t> codes) {
  std::string string;
  for (const uint32_t code : codes) {
    expect(code <= 0x10FFFF && (code < 0xD800 || code > 0xDFFF), "a string holds {:#x}, which is no character", code);
    string += text::to_utf8(code);
  }
  return string;
}

Tensor read_strings(const FileContents& data, const Header& header) {
  const Shape& shape = header.type.shape;
  const TensorType type{{shape.element_count(), *header.string_length}, header.type.dtype};
  const Tensor units = reorder(stored_tensor(data, type), {type, header.is_big_endian});
  Ints in_order(shape.element_count());
  std::iota(in_order.begin(), in_order.end(), 0);
  const Tensor places = reorder(Tensor(in_order, shape), {{shape, DType::I64}, false, header.is_column_major});
  std::vector<std::string> strings;
  for (const int64_t place : places.data<int64_t>()) {
    const Tensor own = units.rows(place, place + 1);
    std::string& string = strings.emplace_back(type.dtype == DType::U8 ? std::string(text_of(bytes_of(own)))
                                                                       : to_utf8(own.data<uint32_t>()));
    string.erase(string.find_last_not_of('\0') + 1);
  }
  return from_strings(strings, shape).frozen();
}

std::string header_for(std::string_view descr, std::span<const int64_t> shape) {
  std::string sizes;
  for (const int64_t size : shape) sizes += fmt::format("{}, ", size);
  std::string dict = fmt::format("{{'descr': '{}', 'fortran_order': False, 'shape': ({})}}", descr, sizes);
  const size_t unpadded = kMagic.size() + 4 + dict.size() + 1;
  dict.append(-unpadded % kDataAlignment, ' ').append("\n");
  const auto length = static_cast<uint16_t>(dict.size());
  return std::string(kMagic) + std::string{1, 0, static_cast<char>(length), static_cast<char>(length >> 8)} + dict;
}

}  // namespace

bool is_npy(Bytes bytes) { return text_of(bytes).starts_with(kMagic); }

Tensor read_npy(const FileContents& file, bool takes_strings) {
  Bytes rest = file.bytes;
  const auto take = [&](size_t count) {
    expect(count <= rest.size(), "truncated: it ends within the npy header");
    return std::exchange(rest, rest.subspan(count)).first(count);
  };
  expect(is_npy(take(kMagic.size())), "not in the npy format");
  const int version = static_cast<int>(take(2)[0]);
  expect(version >= 1 && version <= 3, "npy version {} is unknown; versions 1 to 3 can be read", version);
  const Bytes length_field = take(version == 1 ? 2 : 4);
  uint32_t length = 0;
  std::memcpy(&length, length_field.data(), length_field.size());
  const Header header = HeaderParser(text_of(take(length)), takes_strings).parse();
  if (header.string_length) return read_strings({rest, file.owner}, header);
  const Tensor stored = stored_tensor({rest, file.owner}, header.type);
  return header.is_big_endian || header.is_column_major ? reorder(stored, header) : stored;
}

std::string npy_header(const TensorType& type) {
  const auto* entry = std::find_if(std::begin(kTypeCodes), std::end(kTypeCodes),
                                   [&](const auto& known) { return known.first == type.dtype; });
  require(entry != std::end(kTypeCodes), "NumPy's formats cannot hold {}; use safetensors", type.dtype);
  return header_for(fmt::format("{}{}", size_of(type.dtype) == 1 ? '|' : '<', entry->second), type.shape);
}

std::string npy_of_strings(const Tensor& bytes) {
  const std::vector<std::string> strings = to_strings(bytes);
  size_t length = 1;
  for (const std::string& string : strings) {
    text::require_utf8(string, "a string");
    length = std::max(length, text::count_characters(string));
  }
  std::u32string codes;
  for (const std::string& string : strings) {
    const size_t end = codes.size() + length;
    for (const text::Character each : text::Characters(string)) codes += each.code;
    codes.resize(end);
  }
  return header_for(fmt::format("<U{}", length), {bytes.shape().begin(), bytes.shape().end() - 1}) +
         std::string(text_of(std::as_bytes(std::span(codes))));
}

}  // namespace cotan
