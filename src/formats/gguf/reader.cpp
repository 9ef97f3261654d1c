// Reads one GGUF file. Every count is held against a limit and against the bytes that are left before anything is
// allocated for it, and every tensor is checked before any is copied.
#include <cstring>
#include <unordered_set>
#include <utility>

#include "formats/gguf/format.h"
#include "ops/block_formats.h"
#include "platform/system.h"

namespace cotan::gguf {
namespace {

constexpr uint64_t kLongestAxis = uint64_t{1} << 56;  // so that its size in bytes cannot overflow

/// A tensor as the header lists it.
struct Listing {
  std::string name;
  Shape shape;
  uint32_t type = 0;
  uint64_t offset = 0;
};

struct Header {
  GgufMetadata metadata;
  std::vector<Listing> tensors;
  uint64_t size = 0;
};

class HeaderReader {
 public:
  explicit HeaderReader(Bytes bytes) : bytes_(bytes) {}

  Header read() {
    read_version();
    const auto tensor_count = number<uint64_t>(), entry_count = number<uint64_t>();
    check_limit(tensor_count, kMostTensors, "tensors");
    count_values(entry_count);

    Header header;
    read_named(entry_count, "metadata", [&](const std::string& key) {
      const auto type = number<uint32_t>();
      header.metadata.emplace_back(key, value(type));
    });
    read_named(tensor_count, "tensor", [&](const std::string& name) { header.tensors.push_back(listing(name)); });
    header.size = position_;
    return header;
  }

 private:
  /// Throws unless so many things of that size can still follow.
  void expect_room(uint64_t count, uint64_t size) const {
    const uint64_t left = bytes_.size() - position_;
    expect(count <= left / size, "truncated or damaged: its header needs {} more {}, but {} bytes are left", count,
           size == 1 ? "bytes" : "elements", left);
    check_limit(position_ + count * size, kLargestHeader, "bytes of header or more");
  }

  Bytes take(uint64_t count, uint64_t size = 1) {
    expect_room(count, size);
    return bytes_.subspan(std::exchange(position_, position_ + count * size), count * size);
  }

  template <class T>
  T number() {
    T value;
    std::memcpy(&value, take(sizeof value).data(), sizeof value);
    return value;
  }

  std::string_view text() { return text_of(take(number<uint64_t>())); }

  void read_version() {
    if (!is_gguf(bytes_)) {
      const std::string found = identify_file(bytes_);
      fail(ErrorKind::BadFile, "not a GGUF file{}{}", found.empty() ? "" : ", but ", found);
    }
    take(kMagic.size());
    const auto version = number<uint32_t>();
    if (version != 0 && version % (1 << 24) == 0)
      fail(ErrorKind::Unsupported, "it is a big-endian GGUF file; gguf-convert-endian makes a little-endian one");
    if (version != 2 && version != kVersion)
      fail(ErrorKind::Unsupported, "it is of GGUF version {}, and cotan reads 2 and 3", version);
  }

  /// Reads things that each start with a name, which no other has.
  template <class ReadRest>
  void read_named(uint64_t count, std::string_view kind, const ReadRest& read_rest) {
    std::unordered_set<std::string_view> names;
    for (uint64_t i = 0; i < count; ++i) {
      const std::string_view name = text();
      check_limit(name.size(), kLongestName, "bytes in a name");
      for_named(kind, name, [&] {
        expect(names.insert(name).second, "it appears twice");
        read_rest(std::string(name));
      });
    }
  }

  void count_values(uint64_t count) {
    check_limit(count, kMostValues, "entries and arrays in its metadata");
    check_limit(values_ += count, kMostValues, "entries and arrays in its metadata");
  }

  GgufValue value(uint32_t type) {
    if (type == kTextType) return std::string(text());
    if (type == kArrayType) return array(1);
    const DType dtype = number_type(type);
    return stored_tensor({take(size_of(dtype))}, {{}, dtype});
  }

  GgufValue array(int depth) {
    check_limit(depth, kDeepestArray, "arrays within each other");
    const auto type = number<uint32_t>();
    const auto count = number<uint64_t>();
    if (type == kArrayType) {
      count_values(count);
      GgufValue::Lists lists;
      while (lists.size() < count) lists.push_back(array(depth + 1));
      return lists;
    }
    if (type == kTextType) {
      expect_room(count, sizeof(uint64_t));
      check_limit(texts_ += count, kMostTexts, "strings in its arrays");
      GgufValue::Texts texts(count);
      for (std::string& each : texts) each = text();
      return texts;
    }
    const DType dtype = number_type(type);
    const Bytes numbers = take(count, size_of(dtype));
    return stored_tensor({numbers}, {{static_cast<int64_t>(count)}, dtype});
  }

  Listing listing(const std::string& name) {
    const auto rank = number<uint32_t>();
    check_limit(rank, kMaxRank, "axes");
    Ints sizes(rank);
    for (auto size = sizes.rbegin(); size != sizes.rend(); ++size) {
      const auto stated = number<uint64_t>();
      expect(stated <= kLongestAxis, "an axis of {} elements is too large", stated);
      *size = static_cast<int64_t>(stated);
    }
    return {name, sizes, number<uint32_t>(), number<uint64_t>()};
  }

  Bytes bytes_;
  uint64_t position_ = 0, values_ = 0, texts_ = 0;
};

/// The type of its data: for a block format, bytes.
TensorType stored_type(const Listing& tensor) {
  const auto [dtype, format] = storage_of(tensor.type);
  if (!format) return {tensor.shape, dtype};
  const BlockLayout& layout = layout_of(*format);
  expect(tensor.shape.rank() > 0 && tensor.shape[-1] % layout.weights == 0,
         "the rows of {} are not whole blocks of {}, which have {} weights", tensor.shape, layout.name, layout.weights);
  return {tensor.shape.with(-1, tensor.shape[-1] / layout.weights * layout.bytes), dtype};
}

void check_places(const std::vector<Listing>& tensors, uint64_t alignment, uint64_t data_bytes) {
  std::vector<const Listing*> order;
  for (const Listing& tensor : tensors) order.push_back(&tensor);
  std::ranges::stable_sort(order, {}, &Listing::offset);

  const Listing* last = nullptr;
  uint64_t end = 0;
  for (const Listing* tensor : order) {
    for_named("tensor", tensor->name, [&] {
      const uint64_t offset = tensor->offset, size = stored_type(*tensor).byte_count();
      expect(offset % alignment == 0, "its offset, {}, is no multiple of the alignment, {}", offset, alignment);
      expect(offset <= data_bytes && size <= data_bytes - offset,
             "truncated or damaged: it has {} bytes from offset {}, but the data ends at {}", size, offset, data_bytes);
      if (size == 0) return;
      if (offset < end) fail(ErrorKind::BadFile, "its data overlaps that of \"{}\"", last->name);
      last = tensor;
      end = offset + size;
    });
  }
}

}  // namespace

GgufFile read_outline(Bytes bytes) {
  Header header = HeaderReader(bytes).read();
  GgufFile outline{std::move(header.metadata)};
  for (Listing& tensor : header.tensors) outline.tensors.push_back({std::move(tensor.name)});
  return outline;
}

GgufFile read(const FileContents& file) {
  Header header = HeaderReader(file.bytes).read();
  if (is_mapped(file.bytes)) release_mapped_pages(file.bytes.data(), header.size);  // a vocabulary takes megabytes
  const uint64_t alignment = alignment_of(header.metadata);
  // A file that has no data may also lack the padding before it.
  const Bytes data = file.bytes.subspan(std::min<uint64_t>(aligned(header.size, alignment), file.bytes.size()));
  check_places(header.tensors, alignment, data.size());

  GgufFile result{std::move(header.metadata)};
  for (const Listing& tensor : header.tensors) {
    const TensorType type = stored_type(tensor);
    const Tensor stored = stored_tensor({data.subspan(tensor.offset, type.byte_count()), file.owner}, type);
    result.tensors.push_back({tensor.name, stored, storage_of(tensor.type).format});
  }
  return result;
}

}  // namespace cotan::gguf
