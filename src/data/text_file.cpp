// A file of text that is read in pieces, so that it may be larger than memory.
#include "data/text_file.h"

#include <fcntl.h>
#include <iconv.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include <algorithm>
#include <cerrno>
#include <utility>

#include "platform/system.h"
#include "text/checks.h"
#include "text/utf8.h"

namespace cotan::data {
namespace {

using text::check_file;

constexpr size_t kBlockBytes = 256 << 10;  // stays in L2, and makes a system call's cost negligible
constexpr const char* kNameTheEncoding =
    "save the file as UTF-8, or name its encoding with --encoding, such as windows-1252 or utf-16";

}  // namespace

/// It is not mapped: the pages would count as the process's memory, and could vanish under a reader.
class TextFile::Opened {
 public:
  explicit Opened(std::string path)
      : path_(std::move(path)), descriptor_(open(path_.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC)) {
    if (descriptor_ < 0) fail_with_errno(path_, "open");
    stamp_ = current_stamp();
  }
  Opened(const Opened&) = delete;
  Opened& operator=(const Opened&) = delete;
  ~Opened() { close(descriptor_); }

  bool is_regular() const { return stamp_.has_value(); }
  uint64_t size() const { return stamp_->size; }
  void check() const { check_file(current_stamp() == stamp_, "{}: it changed while it was being read", path_); }

  std::string read(uint64_t offset, size_t bytes) const {
    std::string text(std::min<uint64_t>(bytes, size() - std::min(offset, size())), '\0');
    for (size_t done = 0; done < text.size();) {
      const ssize_t count = pread(descriptor_, &text[done], text.size() - done, static_cast<off_t>(offset + done));
      if (count < 0 && errno != EINTR) fail_with_errno(path_, "read");
      check_file(count != 0, "{}: it changed while it was being read", path_);
      done += std::max<ssize_t>(count, 0);
    }
    check();
    return text;
  }

 private:
  std::optional<FileStamp> current_stamp() const {
    struct stat status{};
    if (fstat(descriptor_, &status) != 0 || !S_ISREG(status.st_mode)) return std::nullopt;
    return FileStamp{status.st_ino, static_cast<uint64_t>(status.st_size), modification_time(status)};
  }

  std::string path_;
  int descriptor_;
  std::optional<FileStamp> stamp_;
};

/// Takes the text block by block, and counts its lines and hashes it on the way.
class TextFile::Checker {
 public:
  explicit Checker(const TextFile& file) : file_(file) { XXH3_128bits_reset(&hash_); }

  /// Gives how many bytes it took, which leaves out a character that goes on in the next block.
  size_t take(std::string_view block, bool is_last) {
    size_t at = 0;
    while (at < block.size()) {
      const auto byte = static_cast<uint8_t>(block[at]);
      size_t size = 1;
      if (byte == 0 || byte >= 0x80) {
        const text::Sequence sequence = text::first_sequence(block.substr(at));
        if (sequence.kind == text::Sequence::Kind::Unfinished && !is_last) break;
        if (byte == 0 || sequence.kind != text::Sequence::Kind::Whole) refuse(byte);
        size = sequence.size;
      }
      line_ += byte == '\r' || (byte == '\n' && previous_ != '\r');
      previous_ = byte;
      at += size;
    }
    XXH3_128bits_update(&hash_, block.data(), at);
    return at;
  }

  std::string place() const { return file_.place(line_); }
  std::string fingerprint() const {
    const XXH128_hash_t hash = XXH3_128bits_digest(&hash_);
    return fmt::format("{:016x}{:016x}", hash.high64, hash.low64);
  }

 private:
  [[noreturn]] void refuse(uint8_t byte) const {
    const std::string kind = identify_file(bytes_of(file_.original_->read(0, kBlockBytes)));
    check_file(kind.empty(), "{} is not UTF-8 text, but {}", file_.path_, kind);
    check_file(byte != 0, "{}: a NUL byte is not UTF-8 text; remove it, or {}", place(), kNameTheEncoding);
    fail(ErrorKind::BadFile, "{}: the byte 0x{:02X} is not UTF-8; {}", place(), byte, kNameTheEncoding);
  }

  XXH3_state_t hash_{};
  const TextFile& file_;
  int64_t line_ = 1;
  uint8_t previous_ = 0;
};

TextFile::TextFile(std::string path, const std::string& encoding)
    : path_(std::move(path)), original_(std::make_unique<Opened>(path_)) {
  check_file(original_->is_regular(), "{}: it is not a regular file, whose rows can be read again", path_);
  Checker checker(*this);
  if (encoding.empty()) {
    size_ = original_->size();
    for (uint64_t at = 0; at < size_;) at += checker.take(original_->read(at, kBlockBytes), at + kBlockBytes >= size_);
  } else {
    convert(encoding, checker);
    size_ = converted_->size();
  }
  fingerprint_ = checker.fingerprint();
  const std::string head = read(0, 64);
  if (head.starts_with(kByteOrderMark)) start_.offset = kByteOrderMark.size();
  if (is_lfs_pointer(bytes_of(head))) fail(ErrorKind::BadFile, "{} is {}", path_, identify_file(bytes_of(head)));
}

TextFile::~TextFile() = default;

void TextFile::convert(const std::string& encoding, Checker& checker) {
  iconv_t opened = iconv_open("UTF-8", encoding.c_str());
  require(opened != reinterpret_cast<iconv_t>(-1), "there is no encoding \"{}\"; `iconv -l` lists them", encoding);
  const std::unique_ptr<std::remove_pointer_t<iconv_t>, int (*)(iconv_t)> converter(opened, iconv_close);
  try {
    const ScratchFolder scratch(std::filesystem::temp_directory_path());
    FileWriter copy(scratch / "text");
    std::string output(kBlockBytes, '\0');
    // A last round without input flushes what the converter holds back.
    uint64_t at = 0;
    for (bool is_done = false; !is_done;) {
      std::string input = original_->read(at, kBlockBytes);
      is_done = input.empty();
      char *from = input.data(), *to = output.data();
      size_t left = input.size(), room = output.size();
      iconv(opened, is_done ? nullptr : &from, &left, &to, &room);
      check_file(is_done || left < input.size(), "{}: it is not {} text; name another encoding with --encoding",
                 checker.place(), encoding);
      at += input.size() - left;
      const std::string_view made(output.data(), to);
      checker.take(made, true);
      copy.write(bytes_of(made));
    }
    copy.commit();
    converted_ = std::make_unique<Opened>(scratch / "text");
  } catch (const std::filesystem::filesystem_error& error) {
    fail(ErrorKind::BadFile, "{}: cannot convert it in the temporary folder: {}", path_, error.code().message());
  }
}

std::string TextFile::read(uint64_t offset, size_t bytes) const {
  if (!converted_) return original_->read(offset, bytes);
  original_->check();
  return converted_->read(offset, bytes);
}

std::string TextFile::place(int64_t line) const { return fmt::format("{}, line {}", path_, line); }

std::string_view LineReader::next() {
  size_t size = 0;
  while (true) {
    const std::string_view rest = std::string_view(window_).substr(taken_);
    size = std::find_if(rest.begin() + size, rest.end(), [](char c) { return c == '\n' || c == '\r'; }) - rest.begin();
    if (size > kLongestRow) {
      fail(ErrorKind::Unsupported, "{}: it is longer than the limit of {} MiB", file_.place(position_.line),
           kLongestRow >> 20);
    }
    // One byte past a line's end shows whether "\n" follows "\r".
    if (size + 1 < rest.size() || position_.offset + rest.size() == file_.size()) {
      const std::string_view line = rest.substr(0, size + (rest.substr(size).starts_with("\r\n") ? 2 : 1));
      taken_ += line.size();
      position_ = {position_.offset + line.size(), position_.line + 1};
      return line;
    }
    const std::string block = file_.read(position_.offset + rest.size(), kBlockBytes);
    window_.erase(0, std::exchange(taken_, 0)) += block;
  }
}

}  // namespace cotan::data
