// An entry is named by its key's digest, and holds the digest of its name and value, and then the value.
#include "backends/cuda/disk_cache.h"

#include <fmt/core.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <vector>

#include "platform/cache_folder.h"

namespace cotan::cuda {
namespace {

constexpr size_t kDigestLength = 32;
constexpr size_t kBlockBytes = 4096;    // the least that a file takes of a disk
constexpr size_t kPrunesPerLimit = 16;  // so the folder seldom passes its limit by more than an eighth

/// An entry, or the temporary file of a writer that may have died. Nothing else in the folder is touched.
bool is_own(const std::string& name) {
  return std::min(name.find_first_not_of("0123456789abcdef"), name.size()) == kDigestLength &&
         (name.size() == kDigestLength || name[kDigestLength] == '.');
}

void make_folders(const std::string& path) {
  for (size_t end = 0; end != std::string::npos;) {
    end = path.find('/', end + 1);
    mkdir(path.substr(0, end).c_str(), S_IRWXU);  // private, since what it holds gets run
  }
}

}  // namespace

std::string digest(std::string_view bytes) {
  const XXH128_hash_t hash = XXH3_128bits(bytes.data(), bytes.size());
  return fmt::format("{:016x}{:016x}", hash.high64, hash.low64);
}

DiskCache DiskCache::of_user() { return DiskCache(cache_folder("cuda")); }

std::optional<std::string> DiskCache::find(std::string_view key) const {
  const std::string name = digest(key);
  FILE* file = folder_.empty() ? nullptr : std::fopen((folder_ + "/" + name).c_str(), "rb");
  if (!file) return std::nullopt;
  std::string contents;
  char piece[BUFSIZ];
  while (!std::feof(file) && !std::ferror(file)) contents.append(piece, std::fread(piece, 1, sizeof piece, file));
  futimens(fileno(file), nullptr);  // which marks it as used
  std::fclose(file);
  std::string value = contents.substr(std::min(name.size(), contents.size()));
  if (!contents.starts_with(digest(name + value))) return std::nullopt;
  return value;
}

void DiskCache::keep(std::string_view key, std::string_view value) const {
  if (folder_.empty()) return;
  make_folders(folder_);
  const std::string name = digest(key), path = folder_ + "/" + name;
  const std::string contents = digest(name + std::string(value)).append(value);
  std::string temporary = path + ".XXXXXX";
  const int file = mkstemp(temporary.data());
  if (file < 0) return;
  const bool is_whole = write(file, contents.data(), contents.size()) == std::ssize(contents);
  if (close(file) != 0 || !is_whole || std::rename(temporary.c_str(), path.c_str()) != 0) unlink(temporary.c_str());

  // Listing the folder is slow, and no process knows what the others wrote. So each entry draws lots, by its size.
  const size_t bytes_between_prunes = most_bytes_ / kPrunesPerLimit + 1;
  if (XXH3_64bits(name.data(), name.size()) % bytes_between_prunes < std::max(contents.size(), kBlockBytes)) prune();
}

void DiskCache::prune() const {
  namespace fs = std::filesystem;
  struct Entry {
    fs::file_time_type used;
    size_t bytes;
    fs::path path;
  };
  std::vector<Entry> entries;
  std::error_code error, ignored;
  for (fs::directory_iterator file(folder_, error); !error && file != end(file); file.increment(error)) {
    std::error_code is_gone;
    const size_t bytes = file->file_size(is_gone);
    if (!is_gone && is_own(file->path().filename()))
      entries.push_back({file->last_write_time(ignored), std::max(bytes, kBlockBytes), file->path()});
  }
  std::ranges::sort(entries, std::greater(), &Entry::used);
  size_t total = 0;
  for (const Entry& entry : entries) {
    total += entry.bytes;
    if (total > most_bytes_) fs::remove(entry.path, ignored);
  }
}

}  // namespace cotan::cuda
