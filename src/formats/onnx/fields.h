// Steps through the fields of one protobuf message, and checks each one's wire type before reading it.
#pragma once

#include <protozero/pbf_reader.hpp>
#include <string_view>
#include <utility>

#include "cotan/shape.h"
#include "ir/fail.h"

namespace cotan::onnx {

class Fields {
 public:
  explicit Fields(std::string_view message) : reader_(message.data(), message.size()) {}

  bool next() {
    start_ = reader_.data().data();
    return reader_.next();
  }
  uint32_t number() const { return reader_.tag(); }

  /// Or text, or a packed list.
  bool is_message() const { return reader_.wire_type() == Wire::length_delimited; }

  int64_t integer() {
    expect(Wire::varint);
    return reader_.get_int64();
  }
  float real() {
    expect(Wire::fixed32);
    return reader_.get_float();
  }
  std::string_view bytes() {
    expect(Wire::length_delimited);
    const protozero::data_view view = reader_.get_view();
    return {view.data(), view.size()};
  }
  /// Reads a repeated field, packed or not.
  void append_integers(Ints& values) {
    if (reader_.wire_type() != Wire::length_delimited) return values.push_back(integer());
    for (const int64_t value : reader_.get_packed_int64()) values.push_back(value);
  }
  /// The bytes of a repeated float or double field, packed or not.
  std::string_view fixed_width(size_t width) {
    if (reader_.wire_type() == Wire::length_delimited) return bytes();
    expect(width == 4 ? Wire::fixed32 : Wire::fixed64);
    reader_.skip();
    return {reader_.data().data() - width, width};
  }

  void skip() { reader_.skip(); }
  /// Appends the encoding of the field that has just been read.
  void copy_to(std::string& encoded) const { encoded.append(start_, reader_.data().data()); }
  void keep_in(std::string& encoded) {
    skip();
    copy_to(encoded);
  }

 private:
  using Wire = protozero::pbf_wire_type;
  void expect(Wire type) const {
    if (reader_.wire_type() != type) throw protozero::unknown_pbf_wire_type_exception();
  }

  protozero::pbf_reader reader_;
  const char* start_ = nullptr;
};

/// The key and value of a `StringStringEntryProto`.
std::pair<std::string_view, std::string_view> read_entry(std::string_view message);

}  // namespace cotan::onnx
