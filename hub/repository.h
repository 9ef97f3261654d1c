// What the hub holds: a model's name, and the list of its files.
#pragma once

#include <cotan/error.h>
#include <fmt/core.h>

#include <cstdint>
#include <map>
#include <vector>

namespace cotan::hub {

template <class... Args>
[[noreturn]] void refuse(fmt::format_string<Args...> format, Args&&... arguments) {
  throw Error(ErrorKind::BadFile, fmt::format(format, std::forward<Args>(arguments)...));
}

struct Name {
  std::string repository;  ///< OWNER/NAME.
  std::string file;        ///< Or a folder, or empty.
  std::string revision;
};
/// Each part is fit to be a path inside the cache.
Name parse_name(std::string_view text);

/// Whether it is a hash as Git writes one.
bool is_commit(std::string_view text);

struct File {
  int64_t size = 0;
  std::string git_hash;  ///< SHA-1 of Git's blob, which for a large file is only a pointer.
  std::string sha256;    ///< Of a large file. Empty for others.
  std::string xet_hash;  ///< Only handed on, to the other users of the cache.

  /// That of the contents, which is also the file's name in the cache.
  const std::string& hash() const { return sha256.empty() ? git_hash : sha256; }
};
/// By path. These readers throw unless every path and hash is fit to be a path inside the cache.
using Listing = std::map<std::string, File>;

// The hub's answers.

std::string read_commit(std::string_view json);
Listing read_listing_page(std::string_view json);

// The cache's copy of a listing.

Listing read_stored_listing(std::string_view json);
std::string stored_listing(const Listing& listing);

// The files that name other files.

std::vector<std::string> read_shard_names(std::string_view index_json);
/// The folders of sentence-transformers' modules.
std::vector<std::string> read_module_folders(std::string_view modules_json);

}  // namespace cotan::hub
