// Writes a zip archive to a Sink, through minizip.
#include <minizip/zip.h>

#include <utility>

#include "formats/zip.h"

namespace cotan {
namespace {

constexpr size_t kLongestName = 0xFFFF;
constexpr size_t kLargestPiece = size_t{1} << 30;  // minizip counts the bytes of one call in 32 bits

/// The Zip64 end record, and the locator that points to it, for a directory that they follow.
std::string zip64_records(uint64_t count, uint64_t directory_start, uint64_t directory_bytes) {
  constexpr uint64_t kRestOfRecord = 44, kVersion = 45;
  const auto field = [](uint64_t value, size_t width) {
    return std::string(reinterpret_cast<const char*>(&value), width);
  };
  const std::string disk = field(0, 4), disk_count = field(1, 4), version = field(kVersion, 2);
  return std::string(kZip64End) + field(kRestOfRecord, 8) + version + version + disk + disk + field(count, 8) +
         field(count, 8) + field(directory_bytes, 8) + field(directory_start, 8) + std::string(kZip64Locator) + disk +
         field(directory_start + directory_bytes, 8) + disk_count;
}

}  // namespace

/// Keeps an exception for `check`, since it cannot pass through minizip's C.
template <class Action>
bool ZipWriter::attempt(const Action& action) {
  try {
    if (!failure_) action();
  } catch (...) {
    failure_ = std::current_exception();
  }
  return !failure_;
}

void ZipWriter::check(int status) const {
  if (failure_) std::rethrow_exception(failure_);
  if (status != ZIP_OK) fail(ErrorKind::Internal, "minizip failed with status {}", status);
}

ZipWriter::ZipWriter(Sink& sink) : sink_(sink) {
  zlib_filefunc64_def callbacks{
      .zopen64_file = [](void* self, const void*, int) { return self; },
      .zwrite_file = [](void* self, void*, const void* buffer, uLong count) -> uLong {
        ZipWriter& writer = *static_cast<ZipWriter*>(self);
        return writer.attempt([&] { writer.write({static_cast<const std::byte*>(buffer), count}); }) ? count : 0;
      },
      .ztell64_file = [](void* self, void*) -> ZPOS64_T {
        const ZipWriter& writer = *static_cast<ZipWriter*>(self);
        return writer.sink_.position() + (writer.ending_ ? writer.ending_->size() : 0);
      },
      .zseek64_file = [](void* self, void*, ZPOS64_T offset, int origin) -> long {
        ZipWriter& writer = *static_cast<ZipWriter*>(self);
        return origin == ZLIB_FILEFUNC_SEEK_SET && writer.attempt([&] { writer.sink_.seek(offset); }) ? 0 : -1;
      },
      .zclose_file = [](void*, void*) { return 0; },
      .zerror_file = [](void*, void*) { return 0; },
      .opaque = this,
  };
  archive_ = zipOpen2_64("", APPEND_STATUS_CREATE, nullptr, &callbacks);
  check(archive_ ? ZIP_OK : ZIP_INTERNALERROR);
}

ZipWriter::~ZipWriter() { zipClose(archive_, nullptr); }

void ZipWriter::add(const std::string& name, Bytes head, Bytes body) {
  // ".." could lead a tool that unpacks the archive out of its folder.
  require(name.size() <= kLongestName && name.find('\0') == std::string::npos &&
              ("/" + name).find("/../") == std::string::npos,
          "an archive cannot hold the name \"{}\"; use safetensors", name);
  open_entry(name, head.size() + body.size());
  for (const Bytes bytes : {head, body}) {
    for (size_t at = 0; at < bytes.size(); at += kLargestPiece) {
      check(zipWriteInFileInZip(archive_, &bytes[at], std::min(bytes.size() - at, kLargestPiece)));
    }
  }
  check(zipCloseFileInZip(archive_));
  ++count_;
}

void ZipWriter::finish(const std::string& comment) {
  std::string& ending = ending_.emplace();
  check(zipClose(std::exchange(archive_, nullptr), comment.c_str()));
  // The minizip of Debian 12 writes these records for a large archive, but not for a large count.
  const size_t end = ending.size() - comment.size() - kZipEndBytes;
  if (count_ >= kManyZipEntries && !ending.substr(end - kZip64LocatorBytes).starts_with(kZip64Locator)) {
    ending.insert(end, zip64_records(count_, sink_.position(), end));
  }
  sink_.write(bytes_of(ending));
}

void ZipWriter::write(Bytes bytes) {
  if (!ending_) return sink_.write(bytes);
  ending_->append(text_of(bytes));
}

void ZipWriter::open_entry(const std::string& name, uint64_t size) {
  constexpr size_t kLocalHeaderBytes = 30, kZip64FieldBytes = 20, kFieldHeaderBytes = 4;
  // A name that is not UTF-8 is kept, but must not claim to be, or other readers refuse the archive.
  const uLong flags = is_utf8(name) ? 1 << 11 : 0;
  constexpr uLong kFirstDosDate = 0x21 << 16;  // a fixed date keeps the output repeatable
  const bool is_zip64 = size >= 0xFFFFFFFF;
  const size_t start = sink_.position() + kLocalHeaderBytes + name.size() + (is_zip64 ? kZip64FieldBytes : 0);
  const auto padding = static_cast<uint8_t>(-(start + kFieldHeaderBytes) % kDataAlignment);
  const uint8_t field[kFieldHeaderBytes + kDataAlignment] = {'c', 't', padding};  // readers skip an unknown field
  const zip_fileinfo details{.dosDate = kFirstDosDate};
  check(zipOpenNewFileInZip4_64(archive_, name.c_str(), &details, field, kFieldHeaderBytes + padding, nullptr, 0,
                                nullptr,
                                /*method=*/0, /*level=*/0, /*raw=*/0, 0, 0, 0, nullptr, 0, 0, flags, is_zip64));
}

}  // namespace cotan
