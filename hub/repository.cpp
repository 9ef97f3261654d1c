// Reads names and listings, none of which is trusted.
#include "repository.h"

#include <algorithm>
#include <filesystem>
#include <nlohmann/json.hpp>

namespace cotan::hub {
namespace {

using Json = nlohmann::json;

constexpr int kStoredVersion = 1;

bool is_hex(std::string_view text, size_t digits) {
  return text.size() == digits && text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

/// Whether it stays inside the folder that it is joined to, on any system.
bool is_inner_path(std::string_view text) {
  const auto is_odd = [](unsigned char letter) { return letter < ' ' || letter == '\\' || letter == ':'; };
  const auto is_step = [](const std::filesystem::path& part) { return part == "." || part == ".." || part.empty(); };
  return !text.empty() && !text.starts_with('/') && std::ranges::none_of(text, is_odd) &&
         std::ranges::none_of(std::filesystem::path(text), is_step);
}

/// Two dashes part the owner from the name in the cache.
bool is_repository(std::string_view text) {
  const auto is_allowed = [](unsigned char letter) {
    return (letter < 0x80 && std::isalnum(letter)) || std::string_view("._-/").find(letter) != std::string_view::npos;
  };
  return std::ranges::count(text, '/') == 1 && std::ranges::all_of(text, is_allowed) && is_inner_path(text) &&
         text.find("--") == std::string_view::npos;
}

template <class Read>
auto read_json(std::string_view text, std::string_view what, const Read& read) {
  try {
    return read(Json::parse(text));
  } catch (const Json::exception& error) {
    refuse("{} is not as expected: {:.200}", what, error.what());
  }
}

void add(Listing& listing, const std::string& path, File file) {
  if (!is_inner_path(path)) refuse("the list of files has the name \"{}\", which could lead out of the cache", path);
  if (file.size < 0 || !is_commit(file.git_hash) || !(file.sha256.empty() || is_hex(file.sha256, 64))) {
    refuse("the list of files has no valid size and hash for {}", path);
  }
  listing[path] = std::move(file);
}

}  // namespace

bool is_commit(std::string_view text) { return is_hex(text, 40); }

Name parse_name(std::string_view text) {
  std::string_view rest = text.substr(text.find(':') + 1);
  Name name{.revision = "main"};
  if (const size_t at = rest.rfind('@'); at != std::string_view::npos) {
    name.revision = rest.substr(at + 1);
    rest = rest.substr(0, at);
  }
  if (rest.ends_with('/')) rest.remove_suffix(1);
  const size_t end = rest.find('/', rest.find('/') + 1);
  name.repository = rest.substr(0, end);
  if (end != std::string_view::npos) name.file = rest.substr(end + 1);
  if (!is_repository(name.repository) || !is_inner_path(name.revision) ||
      !(name.file.empty() || is_inner_path(name.file))) {
    throw Error(ErrorKind::InvalidArgument, "a name on the hub is hf:OWNER/NAME, with an optional /FILE and @REVISION");
  }
  return name;
}

std::string read_commit(std::string_view json) {
  std::string commit =
      read_json(json, "the hub's answer", [](const Json& it) { return it.at("sha").get<std::string>(); });
  if (!is_commit(commit)) refuse("the hub's answer names no commit");
  return commit;
}

Listing read_listing_page(std::string_view json) {
  return read_json(json, "the hub's list of files", [](const Json& entries) {
    Listing listing;
    for (const Json& entry : entries) {
      if (entry.at("type") != "file") continue;
      File file{.size = entry.at("size"), .git_hash = entry.at("oid"), .xet_hash = entry.value("xetHash", "")};
      if (entry.contains("lfs") && !entry["lfs"].is_null()) file.sha256 = entry["lfs"].at("oid");
      add(listing, entry.at("path"), std::move(file));
    }
    return listing;
  });
}

Listing read_stored_listing(std::string_view json) {
  return read_json(json, "the cache's list of files", [](const Json& stored) {
    if (stored.at("format_version") != kStoredVersion) refuse("the cache's list of files is of another version");
    Listing listing;
    for (const auto& [path, entry] : stored.at("files").items()) {
      add(listing, path,
          {entry.at("size"), entry.at("blob_id"), entry.value("lfs_sha256", ""), entry.value("xet_hash", "")});
    }
    return listing;
  });
}

std::string stored_listing(const Listing& listing) {
  Json files = Json::object();
  for (const auto& [path, file] : listing) {
    Json& entry = files[path] = {{"size", file.size}, {"blob_id", file.git_hash}};
    if (!file.sha256.empty()) entry.update({{"lfs_sha256", file.sha256}, {"lfs_size", file.size}});
    if (!file.xet_hash.empty()) entry["xet_hash"] = file.xet_hash;
  }
  return Json{{"format_version", kStoredVersion}, {"files", files}}.dump(1);
}

std::vector<std::string> read_shard_names(std::string_view index_json) {
  return read_json(index_json, "the index of the shards", [](const Json& index) {
    std::vector<std::string> names;
    for (const Json& name : index.at("weight_map")) names.push_back(name);
    return names;
  });
}

std::vector<std::string> read_module_folders(std::string_view modules_json) {
  return read_json(modules_json, "modules.json", [](const Json& modules) {
    std::vector<std::string> folders;
    for (const Json& module : modules) folders.push_back(module.at("path"));
    return folders;
  });
}

}  // namespace cotan::hub
