// An entry is named by its key's digest, and holds the digest of its name and value, and then the value.
#include "backends/cuda/disk_cache.h"

#include <fmt/core.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include <cstdio>
#include <cstdlib>

#include "platform/cache_folder.h"

namespace cotan::cuda {
namespace {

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
}

}  // namespace cotan::cuda
