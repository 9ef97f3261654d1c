// Reads a zip archive's directory, and unpacks entries with zlib.
//
// minizip is not used for this: the release that Debian 12 has misreads Zip64 sizes and offsets.
#define ZLIB_CONST
#include <zlib.h>

#include <cstring>

#include "formats/zip.h"

namespace cotan {
namespace {

constexpr std::string_view kDirectoryEntry = "PK\1\2", kLocalHeader = "PK\3\4";
constexpr size_t kLongestComment = 0xFFFF;
constexpr uint64_t kInZip64Field = 0xFFFFFFFF;
constexpr uint64_t kLargestDeflateRatio = 1032;    // two bits can stand for 258 bytes, and no more
constexpr size_t kLargestPiece = size_t{1} << 30;  // zlib counts the bytes of one call in 32 bits

/// Reads little-endian fields in order, never past the end.
class Fields {
 public:
  Fields(Bytes bytes, uint64_t start) : rest_(bytes) { take(start); }

  Bytes take(uint64_t count) {
    expect(count <= rest_.size(), "the archive is truncated or damaged");
    const Bytes taken = rest_.first(count);
    rest_ = rest_.subspan(count);
    return taken;
  }
  uint64_t number(size_t width) {
    uint64_t value = 0;
    std::memcpy(&value, take(width).data(), width);
    return value;
  }
  Fields& skip(size_t count) {
    take(count);
    return *this;
  }
  Fields& signature(std::string_view expected) {
    expect(text_of(take(expected.size())) == expected, "the archive is damaged");
    return *this;
  }
  bool is_at(std::string_view signature) const { return text_of(rest_).starts_with(signature); }
  size_t left() const { return rest_.size(); }

 private:
  Bytes rest_;
};

struct Directory {
  uint64_t count, start;
  std::string_view comment;
};

Directory find_directory(Bytes archive) {
  const size_t tail = archive.size() - std::min(archive.size(), kZipEndBytes + kLongestComment);
  const size_t found = text_of(archive.subspan(tail)).rfind(kZipEnd, archive.size() - tail - kZipEndBytes);
  expect(found != std::string_view::npos, "truncated: the archive's directory, at its end, is missing");
  const size_t end = tail + found;
  Fields record(archive, end);
  Directory directory{.count = record.skip(10).number(2), .start = record.skip(4).number(4)};
  directory.comment = text_of(record.take(record.number(2)));
  if (end >= kZip64LocatorBytes && text_of(archive.subspan(end - kZip64LocatorBytes)).starts_with(kZip64Locator)) {
    Fields large(archive, Fields(archive, end - kZip64LocatorBytes).skip(8).number(8));
    directory.count = large.signature(kZip64End).skip(28).number(8);
    directory.start = large.skip(8).number(8);
  }
  return directory;
}

/// The extra field that holds, in order, each number that was too large for its own place.
Fields zip64_field(Fields extras) {
  while (extras.left() >= 4) {
    const uint64_t tag = extras.number(2);
    const Bytes field = extras.take(extras.number(2));
    if (tag == 1) return {field, 0};
  }
  return {{}, 0};
}

ZipEntry read_entry(Bytes archive, Fields& directory) {
  const uint64_t flags = directory.signature(kDirectoryEntry).skip(4).number(2), method = directory.number(2);
  const uint32_t checksum = directory.skip(4).number(4);
  uint64_t stored_size = directory.number(4), size = directory.number(4);
  const uint64_t name_size = directory.number(2), extras_size = directory.number(2), comment_size = directory.number(2);
  uint64_t start = directory.skip(8).number(4);
  const std::string name(text_of(directory.take(name_size)));
  Fields large = zip64_field({directory.take(extras_size), 0});
  directory.skip(comment_size);
  for (uint64_t* number : {&size, &stored_size, &start}) {
    if (*number == kInZip64Field) *number = large.number(8);
  }
  expect(!(flags & 1), "\"{}\" is encrypted", name);
  expect(method == 0 || method == Z_DEFLATED, "\"{}\" is compressed by a method other than deflate", name);
  expect(size / kLargestDeflateRatio <= stored_size, "\"{}\" claims {} bytes, more than it can hold", name, size);

  Fields local(archive, start);
  const uint64_t local_name_size = local.signature(kLocalHeader).skip(22).number(2),
                 local_extras_size = local.number(2);
  return {name, local.skip(local_name_size + local_extras_size).take(stored_size), size, checksum, method != 0};
}

void inflate_all(Bytes from, std::span<uint8_t> to) {
  z_stream stream{};
  if (inflateInit2(&stream, -MAX_WBITS) != Z_OK) fail(ErrorKind::OutOfMemory, "no memory to unpack it");
  stream.next_in = reinterpret_cast<const Bytef*>(from.data());
  stream.next_out = to.data();
  int status = Z_OK;
  while (status == Z_OK) {
    stream.avail_in = std::min<size_t>(from.size() - stream.total_in, kLargestPiece);
    stream.avail_out = std::min<size_t>(to.size() - stream.total_out, kLargestPiece);
    status = inflate(&stream, Z_NO_FLUSH);
  }
  inflateEnd(&stream);
  expect(status == Z_STREAM_END && stream.total_out == to.size(), "its compressed data is damaged");
}

}  // namespace

std::vector<ZipEntry> list_zip(Bytes archive) {
  const auto [count, start, comment] = find_directory(archive);
  Fields directory(archive, start);
  std::vector<ZipEntry> entries;
  for (uint64_t claimed = 0; directory.is_at(kDirectoryEntry);) {
    claimed += entries.emplace_back(read_entry(archive, directory)).stored.size();
    expect(claimed <= archive.size(), "the archive's entries overlap");  // or a small one could fill any memory
  }
  // Some writers give no Zip64 record for a large count alone.
  expect(entries.size() == count || (count == kManyZipEntries && entries.size() > count),
         "the archive is damaged, or miscounts its entries");
  return entries;
}

std::string_view zip_comment(Bytes archive) { return find_directory(archive).comment; }

FileContents unpack(const ZipEntry& entry, const std::shared_ptr<const void>& owner) {
  FileContents contents{entry.stored, owner};
  if (entry.is_deflated) {
    const auto buffer = std::make_shared<Tensor>(Tensor::empty({static_cast<int64_t>(entry.size)}, DType::U8));
    inflate_all(entry.stored, buffer->mutable_data<uint8_t>());
    contents = {std::as_bytes(buffer->data<uint8_t>()), buffer};
  } else if (owner) {
    return contents;  // the checksum would bring all of a mapped file into memory
  }
  const uLong checksum = crc32_z(0, reinterpret_cast<const Bytef*>(contents.bytes.data()), contents.bytes.size());
  expect(checksum == entry.checksum, "it is damaged: the checksum is wrong");
  return contents;
}

}  // namespace cotan
