// Reads and writes the cache's small files and links. Each appears whole, by renaming.
#include "cache.h"

#include <fstream>
#include <random>
#include <sstream>

namespace cotan::hub {
namespace {

void put_in_place(const fs::path& path, const std::function<void(const fs::path&)>& make) {
  create_directories(path.parent_path());
  const fs::path temporary = fmt::format("{}.{:08x}.tmp", path.string(), std::random_device()());
  make(temporary);
  rename(temporary, path);
}

/// Leaves alone a file that has the text, so that a cache that cannot be written still serves.
void write_text(const fs::path& path, const std::string& text) {
  if (read_text(path) == text) return;
  put_in_place(path, [&](const fs::path& temporary) {
    if (!(std::ofstream(temporary, std::ios::binary) << text << std::flush)) refuse("cannot write {}", path.string());
  });
}

}  // namespace

std::optional<std::string> read_text(const fs::path& path) {
  const std::ifstream file(path, std::ios::binary);
  if (!file) return std::nullopt;
  return (std::ostringstream() << file.rdbuf()).str();
}

bool is_whole(const fs::path& path, const File& file) {
  std::error_code missing;
  return static_cast<int64_t>(file_size(path, missing)) == file.size;
}

Cache::Cache(fs::path root, std::string repository)
    : root_(std::move(root)), folder_(root_ / ("models--" + repository.replace(repository.find('/'), 1, "--"))) {}

std::optional<std::string> Cache::commit_of(const std::string& revision) const {
  const std::string commit = is_commit(revision) ? revision : read_text(folder_ / "refs" / revision).value_or("");
  return is_commit(commit) && is_directory(snapshot(commit)) ? std::optional(commit) : std::nullopt;
}

void Cache::set_commit(const std::string& revision, const std::string& commit) const {
  if (revision != commit) write_text(folder_ / "refs" / revision, commit);
}

std::optional<Listing> Cache::listing_of(const std::string& commit) const {
  try {
    return read_stored_listing(read_text(folder_ / "trees" / (commit + ".json")).value_or(""));
  } catch (const Error&) {
    return std::nullopt;  // the hub is asked again
  }
}

void Cache::set_listing(const std::string& commit, const Listing& listing) const {
  write_text(folder_ / "trees" / (commit + ".json"), stored_listing(listing));
}

Listing Cache::files_in(const std::string& commit) const {
  Listing listing;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(snapshot(commit))) {
    if (!entry.is_regular_file()) continue;
    listing[entry.path().lexically_relative(snapshot(commit)).generic_string()].size = entry.file_size();
  }
  return listing;
}

void Cache::link(const std::string& commit, const std::string& path, const File& file) const {
  const fs::path place = snapshot(commit) / path, target = blob(file).lexically_relative(place.parent_path());
  put_in_place(place, [&](const fs::path& temporary) { create_symlink(target, temporary); });
}

}  // namespace cotan::hub
