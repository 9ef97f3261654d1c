// A blob gets its name only once its hash is right, so nothing that is cut short or altered is ever used.
#include "download.h"

#include <fmt/ranges.h>
#include <openssl/evp.h>
#include <sys/file.h>

#include <cstdio>
#include <cstring>
#include <thread>

namespace cotan::hub {
namespace {

using namespace std::chrono_literals;

constexpr int kMostFruitlessTries = 3;
constexpr size_t kHashedAtOnce = 1 << 20;

using Stream = std::unique_ptr<FILE, int (*)(FILE*)>;

void check(bool succeeded, const fs::path& path) {
  if (!succeeded) refuse("cannot write {}: {}", path.string(), std::strerror(errno));
}

Stream open_to_append(const fs::path& path) {
  create_directories(path.parent_path());
  Stream stream(std::fopen(path.c_str(), "a+be"), std::fclose);
  check(stream != nullptr, path);
  return stream;
}

/// A file on its way, with the hash of what it has so far.
class PartialFile {
 public:
  PartialFile(fs::path path, const File& file) : path_(std::move(path)), file_(file), stream_(open_to_append(path_)) {
    start_hash();
    check(std::fseek(stream_.get(), 0, SEEK_SET) == 0, path_);
    std::string piece(kHashedAtOnce, '\0');
    while (const size_t count = std::fread(piece.data(), 1, piece.size(), stream_.get())) add({piece.data(), count});
    if (size_ > file_.size) clear();
  }

  int64_t size() const { return size_; }

  void write(int64_t offset, std::string_view piece) {
    if (offset != size_) clear();  // the server sends the whole
    if (size_ + std::ssize(piece) > file_.size) {
      clear();
      refuse("more arrived than the {} bytes that are listed", file_.size);
    }
    check(std::fwrite(piece.data(), 1, piece.size(), stream_.get()) == piece.size(), path_);
    add(piece);
  }

  /// Gives it its name if its hash is right, and otherwise empties it.
  bool finish(const fs::path& name) {
    unsigned char digest[EVP_MAX_MD_SIZE];
    unsigned length = 0;
    EVP_DigestFinal(hash_.get(), digest, &length);
    if (fmt::format("{:02x}", fmt::join(digest, digest + length, "")) != file_.hash()) {
      clear();
      return false;
    }
    check(std::fflush(stream_.get()) == 0, path_);
    rename(path_, name);
    return true;
  }

 private:
  void start_hash() {
    const bool is_git_blob = file_.sha256.empty();
    EVP_DigestInit(hash_.get(), is_git_blob ? EVP_sha1() : EVP_sha256());
    const std::string header = fmt::format("blob {}", file_.size);
    if (is_git_blob) EVP_DigestUpdate(hash_.get(), header.c_str(), header.size() + 1);
  }

  void add(std::string_view piece) {
    EVP_DigestUpdate(hash_.get(), piece.data(), piece.size());
    size_ += std::ssize(piece);
  }

  void clear() {
    std::fflush(stream_.get());
    resize_file(path_, size_ = 0);
    start_hash();
  }

  fs::path path_;
  const File& file_;
  Stream stream_;
  std::unique_ptr<EVP_MD_CTX, decltype(&EVP_MD_CTX_free)> hash_{EVP_MD_CTX_new(), EVP_MD_CTX_free};
  int64_t size_ = 0;
};

/// Goes on after a break for as long as that gets further.
void complete(PartialFile& partial, Endpoint& endpoint, const std::string& url, int64_t size,
              const std::function<void(int64_t)>& report) {
  const Receiver receiver{.on_data = [&](int64_t offset, std::string_view piece) { partial.write(offset, piece); },
                          .on_wait = [&] { report(partial.size()); }};
  int64_t furthest = partial.size();
  for (int fruitless = 0; partial.size() < size;) {
    try {
      endpoint.get(url, partial.size(), receiver);
      if (partial.size() < size) throw Unreachable(fmt::format("only {} of {} bytes arrived", partial.size(), size));
    } catch (const Unreachable& error) {
      fruitless = partial.size() > furthest ? 0 : fruitless + 1;
      furthest = std::max(furthest, partial.size());
      if (fruitless == kMostFruitlessTries) throw Unreachable(error.what() + std::string("; the next try resumes"));
      std::this_thread::sleep_for(fruitless * 500ms);
    }
  }
}

}  // namespace

void download(Endpoint& endpoint, const std::string& url, const std::string& name, const File& file, const Cache& cache,
              const std::function<void(int64_t)>& report) {
  const fs::path blob = cache.blob(file), incomplete = blob.string() + ".incomplete";
  const Stream lock = open_to_append(cache.lock(file));
  while (flock(fileno(lock.get()), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    std::error_code missing;
    report(std::max<int64_t>(0, static_cast<int64_t>(file_size(incomplete, missing))));
    std::this_thread::sleep_for(100ms);
  }
  if (is_whole(blob, file)) return;

  PartialFile partial(incomplete, file);
  const uintmax_t needed = file.size - partial.size(), room = space(incomplete).available;
  if (needed > room)
    refuse("{} needs {} more bytes, but {} has room for {}", name, needed, blob.parent_path().string(), room);
  const bool resumes = partial.size() > 0;
  for (int tries = resumes ? 2 : 1; tries > 0; --tries) {  // the fault may lie in what was there
    report(partial.size());
    complete(partial, endpoint, url, file.size, report);
    if (partial.finish(blob)) return report(file.size);
  }
  refuse("what arrived for {} does not have the listed hash, and was thrown away", name);
}

}  // namespace cotan::hub
