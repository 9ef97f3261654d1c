// Reading files through POSIX calls.
#include "formats/file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <filesystem>
#include <future>
#include <map>
#include <mutex>
#include <system_error>
#include <utility>
#include <vector>

#include "ir/fail.h"
#include "ir/host_memory.h"
#include "platform/fault_shield.h"
#include "platform/mapped_pages.h"
#include "platform/system.h"

namespace cotan {
namespace {

constexpr size_t kPieceBytes = 4 << 20, kMostReaders = 8;

std::optional<FileStamp> stamp_in(const struct stat& status) {
  if (!S_ISREG(status.st_mode)) return std::nullopt;
  return FileStamp{status.st_ino, static_cast<uint64_t>(status.st_size), modification_time(status)};
}

/// The files that cotan has mapped, as they were then. It holds no descriptors, of which a process has few.
class Mappings {
 public:
  struct Origin {
    std::string path;
    FileStamp stamp;
  };

  /// Never destroyed, since a mapping may outlive `main`.
  static Mappings& instance() {
    static Mappings& mappings = *new Mappings;
    return mappings;
  }

  void add(const void* start, Origin origin) {
    const std::lock_guard lock(mutex_);
    origins_[reinterpret_cast<uintptr_t>(start)] = std::move(origin);
  }
  void remove(const void* start) {
    const std::lock_guard lock(mutex_);
    origins_.erase(reinterpret_cast<uintptr_t>(start));
  }
  std::optional<Origin> find(const void* inside) {
    const std::lock_guard lock(mutex_);
    const auto address = reinterpret_cast<uintptr_t>(inside);
    const auto found = origins_.lower_bound(address);
    if (found == origins_.end() || address - found->first >= found->second.stamp.size) return std::nullopt;
    return found->second;
  }

 private:
  std::mutex mutex_;
  std::map<uintptr_t, Origin, std::greater<>> origins_;
};

class InputFile {
 public:
  explicit InputFile(std::string path)
      : path_(std::move(path)), descriptor_(open(path_.c_str(), O_RDONLY | O_CLOEXEC)) {
    if (descriptor_ < 0) fail_with_errno(path_, "open");
    stamp_ = current_stamp();
    if (stamp_) size_ = stamp_->size;
  }
  InputFile(const InputFile&) = delete;
  InputFile& operator=(const InputFile&) = delete;
  ~InputFile() { close(descriptor_); }

  /// As it was when it was opened.
  const std::optional<FileStamp>& stamp() const { return stamp_; }
  void require_as(const std::optional<FileStamp>& earlier) const {
    if (current_stamp() != earlier) fail_as_changed();
  }
  [[noreturn]] void fail_as_changed() const {
    fail(ErrorKind::BadFile, "{}: it changed while it was being read", path_);
  }

  FileContents map() const {
    void* address = size_ > 0 ? map_pages(descriptor_, size_) : nullptr;
    if (!address) return read();
    std::error_code ignored;
    Mappings::instance().add(address, {std::filesystem::absolute(path_, ignored), *stamp_});
    const auto unmap = [size = size_](void* start) {
      Mappings::instance().remove(start);
      unmap_pages(start, size);
    };
    return {{static_cast<const std::byte*>(address), size_}, {address, unmap}};
  }

  FileContents read() const {
    FileContents contents;
    // One byte to spare shows that the end was reached. A pipe has no size, and doubles its room until then.
    for (size_t room = std::max(size_ + 1, size_t{1} << 16);; room *= 2) {
      auto* buffer = static_cast<std::byte*>(allocate_host(room));
      if (!buffer) fail_for_memory(path_, room);
      FileContents larger{{}, {buffer, [room](std::byte* data) { free_host(data, room); }}};
      std::byte* end = std::copy(contents.bytes.begin(), contents.bytes.end(), buffer);
      if (end == buffer) end += read_in_parallel(buffer);
      larger.bytes = {buffer, fill(end, buffer + room)};
      avoid_new_huge_pages(buffer, room);  // parts of it may be stowed
      contents = std::move(larger);
      if (contents.bytes.size() < room) break;
    }
    require_as(stamp_);
    return contents;
  }

 private:
  std::optional<FileStamp> current_stamp() const {
    struct stat status{};
    return fstat(descriptor_, &status) == 0 ? stamp_in(status) : std::nullopt;
  }

  /// Reads the start of a large file, and says how much. Page faults and copying keep a core busier than a disk does.
  size_t read_in_parallel(std::byte* buffer) const {
    const size_t pieces = size_ / kPieceBytes,
                 threads = std::min<size_t>({pieces, kMostReaders, static_cast<size_t>(permitted_cores())});
    if (threads < 2) return 0;
    std::atomic<size_t> next = 0;
    const auto read_pieces = [&] {
      for (size_t at; (at = next++ * kPieceBytes) < pieces * kPieceBytes;)
        if (pread(descriptor_, buffer + at, kPieceBytes, at) != kPieceBytes) return false;
      return true;
    };
    std::vector<std::future<bool>> readers(threads - 1);
    for (std::future<bool>& reader : readers) reader = std::async(read_pieces);
    bool is_whole = read_pieces();
    for (std::future<bool>& reader : readers) is_whole &= reader.get();
    return is_whole && lseek(descriptor_, pieces * kPieceBytes, SEEK_SET) >= 0 ? pieces * kPieceBytes : 0;
  }

  std::byte* fill(std::byte* next, const std::byte* end) const {
    while (next < end) {
      const ssize_t count = ::read(descriptor_, next, std::min<size_t>(end - next, kLargestTransfer));
      if (count == 0) break;
      if (count < 0 && errno != EINTR) fail_with_errno(path_, "read");
      next += std::max<ssize_t>(count, 0);
    }
    return next;
  }

  std::string path_;
  int descriptor_;
  std::optional<FileStamp> stamp_;
  size_t size_ = 0;
};

/// A path may have been given to another file since, which leaves a mapping with the old one.
bool still_names(const std::string& path, uint64_t inode) {
  const std::optional<FileStamp> stamp = stamp_of(path);
  return stamp && stamp->inode == inode && access(path.c_str(), R_OK) == 0;
}

}  // namespace

void fail_with_errno(const std::string& path, const char* action) {
  const std::string cause = std::generic_category().message(errno);
  fail(ErrorKind::BadFile, "{}: cannot {}: {}", path, action, cause);
}

std::optional<FileStamp> stamp_of(const std::string& path) {
  struct stat status{};
  return stat(path.c_str(), &status) == 0 ? stamp_in(status) : std::nullopt;
}

FileContents read_file(const std::string& path) { return InputFile(path).read(); }
FileContents map_file(const std::string& path) { return InputFile(path).map(); }
bool is_mapped(Bytes bytes) { return Mappings::instance().find(bytes.data()).has_value(); }

struct WatchedFile::Watch {
  explicit Watch(const std::string& path) : file(path) {}

  InputFile file;
  std::optional<FileStamp> stamp = file.stamp();
  std::optional<FaultShield> shield;
};

WatchedFile::WatchedFile(std::shared_ptr<Watch> watch, FileContents contents)
    : contents_(std::move(contents)), watch_(std::move(watch)) {
  watch_->shield.emplace(contents_.bytes);
}

WatchedFile WatchedFile::open(const std::string& path) {
  const auto watch = std::make_shared<Watch>(path);
  return {watch, watch->file.map()};
}

std::optional<WatchedFile> WatchedFile::behind(Bytes memory) {
  if (memory.empty()) return std::nullopt;
  const std::optional<Mappings::Origin> own = Mappings::instance().find(memory.data());
  const std::optional<MappedPlace> place = own && still_names(own->path, own->stamp.inode)
                                               ? MappedPlace{own->path, own->stamp.inode}
                                               : mapped_place(memory.data());
  if (!place || !still_names(place->path, place->inode)) return std::nullopt;
  const auto watch = std::make_shared<Watch>(place->path);
  if (own) watch->stamp = own->stamp;
  watch->file.require_as(watch->stamp);
  if (!place->is_shared) return WatchedFile(watch, {memory});

  // The program may go on using a shared mapping once the file is whole again, so a shield's zeros must not go there.
  const auto [bytes, owner] = watch->file.map();
  if (place->offset + memory.size() > bytes.size()) watch->file.fail_as_changed();
  return WatchedFile(watch, {bytes.subspan(place->offset, memory.size()), owner});
}

void WatchedFile::check() const {
  if (watch_->shield->was_hit()) watch_->file.fail_as_changed();
  watch_->file.require_as(watch_->stamp);
}

bool is_lfs_pointer(Bytes bytes) { return text_of(bytes).starts_with("version https://git-lfs"); }

std::string identify_file(Bytes bytes) {
  const std::string_view text = text_of(bytes);
  const std::string_view head = text.substr(0, 256);
  const auto mentions = [&](std::string_view word) { return head.find(word) != std::string_view::npos; };
  if (text.empty()) return "an empty file";
  if (is_lfs_pointer(bytes)) return "a Git LFS pointer; run `git lfs pull` to get the real file";
  if (text.starts_with("PK\3\4")) {
    if (mentions("data.pkl")) return "a PyTorch pickle; export it with torch.onnx.export or safetensors";
    return mentions(".npy") ? "an npz file" : "a zip archive";
  }
  if (text.starts_with("\x93NUMPY")) return "an npy file";
  if (text.size() > 10 && text.substr(4, 6) == std::string_view("\0\0\0\0{\"", 6)) return "a safetensors file";
  if (text.size() > 2 && text[0] == '\x80' && text[1] >= 2 && text[1] <= 5) {
    return "a Python pickle; export it with torch.onnx.export or safetensors";
  }
  if (text.starts_with("GGUF")) return "a GGUF file, which load_model and load_gguf open";
  if (text.starts_with("\x89HDF")) return "an HDF5 file";
  if (text.starts_with("\x1f\x8b")) return "a gzip file; unpack it first";
  if (mentions("<html") || mentions("<!DOCTYPE html") || mentions("<!doctype html")) {
    return "a web page; the download may have failed";
  }
  return "";
}

}  // namespace cotan
