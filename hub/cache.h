// One repository's part of Hugging Face's cache, which other programs use at the same time.
//
//   models--OWNER--NAME/refs/REVISION            the commit
//                       trees/COMMIT.json        its listing
//                       snapshots/COMMIT/PATH    a link to
//                       blobs/HASH               the contents; HASH.incomplete while they arrive
//   .locks/models--OWNER--NAME/HASH.lock         held by whoever downloads them
#pragma once

#include <filesystem>
#include <functional>
#include <optional>

#include "repository.h"

namespace cotan::hub {

namespace fs = std::filesystem;

/// Nothing if there is no such file.
std::optional<std::string> read_text(const fs::path& path);

class Cache {
 public:
  Cache(fs::path root, std::string repository);

  std::optional<std::string> commit_of(const std::string& revision) const;
  void set_commit(const std::string& revision, const std::string& commit) const;
  std::optional<Listing> listing_of(const std::string& commit) const;
  void set_listing(const std::string& commit, const Listing& listing) const;
  /// For a snapshot that was made without a listing: what it has, with no hashes.
  Listing files_in(const std::string& commit) const;

  fs::path snapshot(const std::string& commit) const { return folder_ / "snapshots" / commit; }
  fs::path blob(const File& file) const { return folder_ / "blobs" / file.hash(); }
  fs::path lock(const File& file) const { return root_ / ".locks" / folder_.filename() / (file.hash() + ".lock"); }
  void link(const std::string& commit, const std::string& path, const File& file) const;

 private:
  fs::path root_, folder_;
};

/// Whether there is a file of the listed size.
bool is_whole(const fs::path& path, const File& file);

}  // namespace cotan::hub
