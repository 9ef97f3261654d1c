// Keeps compiled kernels and timed choices between processes.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace cotan::cuda {

/// A file for each entry, which appears whole or not at all and carries a checksum. Any number of processes may share
/// the folder. Nothing here fails: a damaged entry is absent, and one that cannot be written is dropped.
/// Past about `most_bytes`, the entries that have gone unused for longest are deleted.
class DiskCache {
 public:
  /// An empty folder name keeps nothing.
  explicit DiskCache(std::string folder, size_t most_bytes = kUsualBytes)
      : folder_(std::move(folder)), most_bytes_(most_bytes) {}
  /// In `cuda` under $COTAN_CACHE, which defaults to `cotan` in the user's cache folder.
  static DiskCache of_user();

  std::optional<std::string> find(std::string_view key) const;
  void keep(std::string_view key, std::string_view value) const;

 private:
  static constexpr size_t kUsualBytes = 512 << 20;  // tens of thousands of kernels

  void prune() const;

  std::string folder_;
  size_t most_bytes_;
};

/// 32 hexadecimal digits.
std::string digest(std::string_view bytes);

}  // namespace cotan::cuda
