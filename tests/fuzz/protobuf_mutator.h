// Changes one field somewhere in a protobuf message, and mends the lengths round it, so that the mutant still parses.
#pragma once

#include <algorithm>
#include <cstring>
#include <protozero/pbf_reader.hpp>
#include <protozero/pbf_writer.hpp>
#include <random>
#include <string>
#include <vector>

namespace cotan::fuzz {

class ProtobufMutator {
 public:
  using MutateBytes = size_t (*)(uint8_t* data, size_t size, size_t most);
  ProtobufMutator(unsigned seed, MutateBytes mutate_bytes) : random_(seed), mutate_bytes_(mutate_bytes) {}

  std::string mutate(std::string_view message) {
    std::vector<std::string> fields = split(message);
    if (fields.empty() || one_in(50)) return mutate_leaf(std::string(message));
    std::vector<double> weights(fields.size());
    std::ranges::transform(fields, weights.begin(), [](const std::string& field) { return std::sqrt(field.size()); });
    std::string& field = fields[std::discrete_distribution<size_t>(weights.begin(), weights.end())(random_)];
    if (one_in(16)) {
      field.clear();
    } else if (one_in(16)) {
      field += fields[random_() % fields.size()];
    } else {
      field = mutate_field(field);
    }
    std::string joined;
    for (const std::string& each : fields) joined += each;
    return joined;
  }

 private:
  using Wire = protozero::pbf_wire_type;

  bool one_in(unsigned count) { return random_() % count == 0; }

  /// Mostly small, and otherwise near a power of two.
  int64_t number() {
    const auto small = static_cast<int64_t>(random_() % 12) - 3;
    if (!one_in(3)) return small;
    const uint64_t large = (uint64_t{1} << (one_in(2) ? 63 - random_() % 2 : random_() % 63)) + small / 4;
    return static_cast<int64_t>(one_in(4) ? -large : large);
  }

  /// Nothing if it is no message.
  static std::vector<std::string> split(std::string_view message) try {
    std::vector<std::string> fields;
    protozero::pbf_reader reader(message.data(), message.size());
    for (const char* start = message.data(); reader.next(); start = reader.data().data()) {
      reader.skip();
      fields.emplace_back(start, reader.data().data());
    }
    return fields;
  } catch (const protozero::exception&) {
    return {};
  }

  std::string mutate_field(const std::string& field) {
    protozero::pbf_reader reader(field);
    reader.next();
    std::string mutant;
    protozero::pbf_writer writer(mutant);
    if (reader.wire_type() == Wire::length_delimited) {
      writer.add_string(reader.tag(), mutate(reader.get_string()));
    } else if (reader.wire_type() == Wire::fixed32) {
      writer.add_float(reader.tag(), static_cast<float>(number()) / static_cast<float>(number()));
    } else {
      writer.add_int64(reader.tag(), number());
    }
    return mutant;
  }

  /// A name, or a tensor's raw data.
  std::string mutate_leaf(std::string bytes) {
    const size_t size = bytes.size();
    if (size > 0 && size % sizeof(int64_t) == 0 && !one_in(4)) {
      const int64_t element = number();
      std::memcpy(&bytes[random_() % size / sizeof element * sizeof element], &element, sizeof element);
      return bytes;
    }
    bytes.resize(size + 16);
    bytes.resize(mutate_bytes_(reinterpret_cast<uint8_t*>(bytes.data()), size, bytes.size()));
    return bytes;
  }

  std::mt19937 random_;
  MutateBytes mutate_bytes_;
};

}  // namespace cotan::fuzz
