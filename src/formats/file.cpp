// Files through POSIX calls.
#include "formats/file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <future>
#include <system_error>
#include <utility>
#include <vector>

#include "ir/fail.h"
#include "ir/host_memory.h"
#include "platform/system.h"

namespace cotan {
namespace {

constexpr size_t kLargestTransfer = size_t{1} << 30;  // macOS refuses a read or write of 2 GiB
constexpr size_t kPieceBytes = 4 << 20, kMostReaders = 8;
constexpr int kLongestLinkChain = 40;  // as in Linux

[[noreturn]] void fail_with_errno(const std::string& path, const char* action) {
  const std::string cause = std::generic_category().message(errno);
  fail(ErrorKind::BadFile, "{}: cannot {}: {}", path, action, cause);
}

class InputFile {
 public:
  explicit InputFile(const std::string& path) : path_(path), descriptor_(open(path.c_str(), O_RDONLY | O_CLOEXEC)) {
    if (descriptor_ < 0) fail_with_errno(path, "open");
    struct stat status{};
    if (fstat(descriptor_, &status) == 0 && S_ISREG(status.st_mode)) size_ = status.st_size;
  }
  InputFile(const InputFile&) = delete;
  InputFile& operator=(const InputFile&) = delete;
  ~InputFile() { close(descriptor_); }

  FileContents map() const {
    void* address = size_ > 0 ? mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, descriptor_, 0) : MAP_FAILED;
    if (address == MAP_FAILED) return read();
    return {{static_cast<const std::byte*>(address), size_},
            {address, [size = size_](void* start) { munmap(start, size); }}};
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
      contents = std::move(larger);
      if (contents.bytes.size() < room) return contents;
    }
  }

 private:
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

  const std::string& path_;
  int descriptor_;
  size_t size_ = 0;
};

/// Follows links in the last part of the path, even to a file that does not exist yet.
std::string resolve_links(std::filesystem::path path) {
  std::error_code error;
  for (int hop = 0; hop < kLongestLinkChain && is_symlink(path, error); ++hop) {
    path = path.parent_path() / read_symlink(path, error);
  }
  return path;
}

std::string folder_of(const std::string& path) { return std::filesystem::path(path).parent_path() / "."; }

/// Tries names beside `target` until `create` finds one free. Gives "" if it fails for another reason.
template <class Create>
std::string claim_temporary(const std::string& target, const Create& create) {
  static std::atomic<unsigned> count = 0;
  do {
    std::string name = fmt::format("{}/.cotan-{}-{}.partial", folder_of(target), getpid(), count++);
    if (create(name.c_str())) return name;
  } while (errno == EEXIST);
  return "";
}

}  // namespace

FileContents read_file(const std::string& path) { return InputFile(path).read(); }
FileContents map_file(const std::string& path) { return InputFile(path).map(); }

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
  if (text.starts_with("GGUF")) return "a GGUF file";
  if (text.starts_with("\x89HDF")) return "an HDF5 file";
  if (text.starts_with("\x1f\x8b")) return "a gzip file; unpack it first";
  if (mentions("<html") || mentions("<!DOCTYPE html") || mentions("<!doctype html")) {
    return "a web page; the download may have failed";
  }
  return "";
}

FileWriter::FileWriter(std::string path) : path_(std::move(path)) {
  struct stat status{};
  const bool exists = stat(path_.c_str(), &status) == 0;
  if (exists && !S_ISREG(status.st_mode)) {
    descriptor_ = open(path_.c_str(), O_WRONLY | O_CLOEXEC);
    check(descriptor_ >= 0);
    return;
  }
  target_ = resolve_links(path_);
  descriptor_ = open_unnamed_file(folder_of(target_));
  if (descriptor_ < 0) {
    temporary_ = claim_temporary(target_, [&](const char* name) {
      descriptor_ = open(name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
      return descriptor_ >= 0;
    });
  }
  check(descriptor_ >= 0);
  if (exists) fchmod(descriptor_, status.st_mode & 0777);
}

FileWriter::~FileWriter() {
  if (descriptor_ >= 0) close(descriptor_);
  if (!temporary_.empty()) unlink(temporary_.c_str());
}

void FileWriter::check(bool succeeded) const {
  if (!succeeded) fail_with_errno(path_, "write");
}

void FileWriter::write(Bytes bytes) {
  while (!bytes.empty()) {
    const ssize_t count = ::write(descriptor_, bytes.data(), std::min(bytes.size(), kLargestTransfer));
    check(count >= 0 || errno == EINTR);
    bytes = bytes.subspan(std::max<ssize_t>(count, 0));
  }
}

void FileWriter::seek(uint64_t position) { check(lseek(descriptor_, position, SEEK_SET) >= 0); }

void FileWriter::commit() {
  if (target_.empty()) return;
  check(flush_to_disk(descriptor_));
  if (temporary_.empty()) {
    temporary_ = claim_temporary(target_, [&](const char* name) { return name_file(descriptor_, name); });
    check(!temporary_.empty());
  }
  check(close(std::exchange(descriptor_, -1)) == 0);
  check(rename(temporary_.c_str(), target_.c_str()) == 0);
  temporary_.clear();
  // The rename survives a power cut only once the folder is on disk. The file is whole either way.
  descriptor_ = open(folder_of(target_).c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor_ >= 0) fsync(descriptor_);
}

void write_file(const std::string& path, Bytes bytes) {
  FileWriter file(path);
  file.write(bytes);
  file.commit();
}

}  // namespace cotan
