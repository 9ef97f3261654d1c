// NumPy's npz format: a zip archive with an npy file for each tensor.
#include <minizip/unzip.h>
#include <minizip/zip.h>

#include <exception>
#include <utility>

#include "formats/tensor_formats.h"

namespace cotan {
namespace {

constexpr std::string_view kSuffix = ".npy";
constexpr std::string_view kEmptyArchive = "PK\5\6";
constexpr size_t kLongestName = 0xFFFF;
constexpr size_t kLargestPiece = size_t{1} << 30;  // minizip counts the bytes of one call in an int
constexpr uint64_t kLargestDeflateRatio = 1032;    // two bits can stand for 258 bytes, and no more

/// minizip's callbacks for a `Stream`, which has `position`, `size` and `seek`.
template <class Stream>
zlib_filefunc64_def callbacks_for(Stream& stream) {
  return {
      .zopen64_file = [](void* self, const void*, int) { return self; },
      .ztell64_file = [](void* self, void*) -> ZPOS64_T { return static_cast<Stream*>(self)->position(); },
      .zseek64_file = [](void* self, void*, ZPOS64_T offset, int origin) -> long {
        Stream& open = *static_cast<Stream*>(self);
        if (origin != ZLIB_FILEFUNC_SEEK_SET)
          offset += origin == ZLIB_FILEFUNC_SEEK_END ? open.size() : open.position();
        return offset <= open.size() && open.seek(offset) ? 0 : -1;
      },
      .zclose_file = [](void*, void*) { return 0; },
      .zerror_file = [](void*, void*) { return 0; },
      .opaque = &stream,
  };
}

class ArchiveReader {
 public:
  explicit ArchiveReader(const FileContents& file) : file_(file), unclaimed_(file.bytes.size()) {
    zlib_filefunc64_def callbacks = callbacks_for(*this);
    callbacks.zread_file = [](void* self, void*, void* buffer, uLong count) -> uLong {
      ArchiveReader& reader = *static_cast<ArchiveReader*>(self);
      count = std::min<uint64_t>(count, reader.size() - reader.position_);
      std::copy_n(reader.file_.bytes.data() + reader.position_, count, static_cast<std::byte*>(buffer));
      reader.position_ += count;
      return count;
    };
    archive_.reset(unzOpen2_64("", &callbacks));
    expect(archive_ != nullptr, "truncated or damaged: the archive's directory, at its end, is missing");
  }

  TensorFile read() {
    TensorFile result;
    int status = unzGoToFirstFile(archive_.get());
    for (; status == UNZ_OK; status = unzGoToNextFile(archive_.get())) {
      unz_file_info64 entry{};
      std::string name = current_entry(entry);
      if (!name.ends_with(kSuffix)) {
        expect(!name.ends_with("data.pkl"), "not an npz file, but {}", identify_file(file_.bytes));
        fail(ErrorKind::BadFile, "not an npz file, but a zip archive that holds \"{}\"", name);
      }
      name.resize(name.size() - kSuffix.size());
      try {
        expect(result.tensors.emplace(name, read_npy(current_contents(entry))).second, "it appears twice");
      } catch (const Error& error) {
        blame(fmt::format("entry \"{}\"", name), error);
      }
    }
    expect(status == UNZ_END_OF_LIST_OF_FILE, "the archive's directory is damaged");
    return result;
  }

  uint64_t position() const { return position_; }
  uint64_t size() const { return file_.bytes.size(); }
  bool seek(uint64_t position) {
    position_ = position;
    return true;
  }

 private:
  std::string current_entry(unz_file_info64& entry) {
    const auto describe = [&](std::string& name) {
      const int status =
          unzGetCurrentFileInfo64(archive_.get(), &entry, name.data(), name.size(), nullptr, 0, nullptr, 0);
      expect(status == UNZ_OK, "the archive's directory is damaged");
    };
    std::string name;
    describe(name);
    name.resize(entry.size_filename);
    describe(name);
    return name;
  }

  FileContents current_contents(const unz_file_info64& entry) {
    expect(!(entry.flag & 1), "it is encrypted");
    expect(entry.compression_method == 0 || entry.compression_method == Z_DEFLATED, "its compression is not deflate");
    // Entries may not overlap, or a small archive could claim any amount of memory.
    expect(
        entry.compressed_size <= unclaimed_ && entry.uncompressed_size / kLargestDeflateRatio <= entry.compressed_size,
        "its size of {} bytes is more than the archive can hold", entry.uncompressed_size);
    unclaimed_ -= entry.compressed_size;
    expect(unzOpenCurrentFile(archive_.get()) == UNZ_OK, "its header is damaged");
    return entry.compression_method == 0 ? stored(entry) : inflated(entry);
  }

  FileContents stored(const unz_file_info64& entry) {
    const uint64_t start = unzGetCurrentFileZStreamPos64(archive_.get());
    expect(start <= size() && entry.compressed_size <= size() - start, "truncated: it runs past the archive's end");
    const Bytes bytes = file_.bytes.subspan(start, entry.compressed_size);
    // The checksum would bring all of a mapped file into memory.
    expect(file_.owner || crc32_z(0, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size()) == entry.crc,
           "it is damaged: the checksum is wrong");
    return {bytes, file_.owner};
  }

  FileContents inflated(const unz_file_info64& entry) {
    const auto buffer =
        std::make_shared<Tensor>(Tensor::empty({static_cast<int64_t>(entry.uncompressed_size)}, DType::U8));
    for (std::span<uint8_t> rest = buffer->mutable_data<uint8_t>(); !rest.empty();) {
      const int count = unzReadCurrentFile(archive_.get(), rest.data(), std::min(rest.size(), kLargestPiece));
      expect(count > 0, "its compressed data is damaged");
      rest = rest.subspan(count);
    }
    expect(unzCloseCurrentFile(archive_.get()) == UNZ_OK, "it is damaged: the checksum is wrong");
    return {std::as_bytes(buffer->data<uint8_t>()), buffer};
  }

  const FileContents& file_;
  uint64_t position_ = 0;
  uint64_t unclaimed_;
  std::unique_ptr<void, int (*)(unzFile)> archive_{nullptr, unzClose};
};

/// Stores entries uncompressed and aligned, so that they can be mapped.
class ArchiveWriter {
 public:
  explicit ArchiveWriter(Sink& sink) : sink_(sink) {
    zlib_filefunc64_def callbacks = callbacks_for(*this);
    callbacks.zwrite_file = [](void* self, void*, const void* buffer, uLong count) -> uLong {
      ArchiveWriter& writer = *static_cast<ArchiveWriter*>(self);
      return writer.attempt([&] { writer.sink_.write({static_cast<const std::byte*>(buffer), count}); }) ? count : 0;
    };
    archive_ = zipOpen2_64("", APPEND_STATUS_CREATE, nullptr, &callbacks);
    check(archive_ ? ZIP_OK : ZIP_INTERNALERROR);
  }
  ArchiveWriter(const ArchiveWriter&) = delete;
  ArchiveWriter& operator=(const ArchiveWriter&) = delete;
  ~ArchiveWriter() { zipClose(archive_, nullptr); }

  void add(const std::string& name, const Tensor& tensor) {
    const std::string entry = name + std::string(kSuffix);
    require(entry.size() <= kLongestName && name.find('\0') == std::string::npos, "npz cannot hold the name \"{}\"",
            name);
    // An archive tool that unpacks the file must not be led out of its folder.
    require(("/" + name).find("/../") == std::string::npos, "npz cannot hold the name \"{}\"; use safetensors", name);
    const std::string header = npy_header(tensor.type());
    const Tensor host = tensor.to(Device::Cpu);
    open_entry(entry, header.size() + host.byte_count());
    write(bytes_of(header));
    write({static_cast<const std::byte*>(host.raw()), host.byte_count()});
    check(zipCloseFileInZip(archive_));
  }

  void finish() { check(zipClose(std::exchange(archive_, nullptr), nullptr)); }

  uint64_t position() const { return sink_.position(); }
  uint64_t size() const { return size_; }
  bool seek(uint64_t position) {
    return attempt([&] { sink_.seek(position); });
  }

 private:
  void open_entry(const std::string& name, uint64_t size) {
    constexpr size_t kLocalHeaderBytes = 30, kZip64FieldBytes = 20, kFieldHeaderBytes = 4;
    constexpr uLong kUtf8Names = 1 << 11;
    constexpr uLong kFirstDosDate = 0x21 << 16;  // a fixed date keeps the output repeatable
    const bool is_zip64 = size >= 0xFFFFFFFF;
    const size_t start = position() + kLocalHeaderBytes + name.size() + (is_zip64 ? kZip64FieldBytes : 0);
    const auto padding = static_cast<uint8_t>(-(start + kFieldHeaderBytes) % kDataAlignment);
    const uint8_t field[kFieldHeaderBytes + kDataAlignment] = {'c', 't', padding};  // readers skip an unknown field
    const zip_fileinfo details{.dosDate = kFirstDosDate};
    check(zipOpenNewFileInZip4_64(archive_, name.c_str(), &details, field, kFieldHeaderBytes + padding, nullptr, 0,
                                  nullptr, /*method=*/0, /*level=*/0, /*raw=*/0, 0, 0, 0, nullptr, 0, 0, kUtf8Names,
                                  is_zip64));
  }

  void write(Bytes bytes) {
    for (size_t at = 0; at < bytes.size(); at += kLargestPiece) {
      check(zipWriteInFileInZip(archive_, &bytes[at], std::min(bytes.size() - at, kLargestPiece)));
    }
  }

  /// Keeps an exception for `check`, since it cannot pass through minizip's C.
  template <class Action>
  bool attempt(const Action& action) {
    try {
      if (!failure_) action();
    } catch (...) {
      failure_ = std::current_exception();
    }
    size_ = std::max(size_, position());
    return !failure_;
  }

  void check(int status) const {
    if (failure_) std::rethrow_exception(failure_);
    if (status != ZIP_OK) fail(ErrorKind::Internal, "minizip failed with status {}", status);
  }

  Sink& sink_;
  uint64_t size_ = 0;
  std::exception_ptr failure_;
  zipFile archive_ = nullptr;
};

}  // namespace

bool is_zip(Bytes bytes) { return text_of(bytes).starts_with("PK\3\4") || text_of(bytes).starts_with(kEmptyArchive); }

TensorFile read_npz(const FileContents& file) {
  if (text_of(file.bytes).starts_with(kEmptyArchive)) return {};  // which minizip cannot open
  return ArchiveReader(file).read();
}

void write_npz(const TensorFile& file, Sink& sink) {
  ArchiveWriter archive(sink);
  for (const auto& [name, tensor] : file.tensors) archive.add(name, tensor);
  archive.finish();
}

}  // namespace cotan
