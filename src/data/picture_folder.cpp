// Lists the pictures in a folder, and checks them all.
#include "data/picture_folder.h"

#include <xxhash.h>

#include <fstream>
#include <map>
#include <set>

#include "data/in_parallel.h"
#include "data/picture_formats.h"
#include "text/checks.h"
#include "text/utf8.h"

namespace cotan::data {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMostNamed = 10;

/// Archivers and file servers leave these, with thumbnails or deleted pictures in them.
constexpr std::string_view kSystemFolders[] = {"__MACOSX", "@eaDir", "$RECYCLE.BIN"};
constexpr std::string_view kSplitWords[] = {"train", "training", "val",  "valid",  "validation",
                                            "dev",   "eval",     "test", "testing"};

std::string in_lower_case(std::string name) {
  for (char& letter : name) letter += letter >= 'A' && letter <= 'Z' ? 'a' - 'A' : 0;
  return name;
}

bool is_hidden(const std::string& name) {
  return name.starts_with('.') || std::ranges::count(kSystemFolders, name) > 0;
}

struct Entry {
  enum class Kind { Unread, Picture, Damaged, Other };

  fs::path name;  ///< Within the folder.
  Kind kind = Kind::Unread;
  uint64_t hash = 0;  ///< Of a picture's contents.
  std::string fault;  ///< Of a damaged one.

  /// The folder that it is in at that depth, or nothing.
  std::string folder(int depth) const {
    return std::distance(name.begin(), name.end()) > depth + 1 ? std::next(name.begin(), depth)->string() : "";
  }
};

/// All that a folder holds, in order.
class Listing {
 public:
  explicit Listing(fs::path root) : root_(std::move(root)) { add_folder({}); }

  std::vector<Entry> entries;
  std::vector<std::string> subfolders;

 private:
  void add_folder(const fs::path& folder) {
    std::set<fs::path> names;
    for (const fs::directory_entry& each : fs::directory_iterator(root_ / folder))
      names.insert(folder / each.path().filename());
    for (const fs::path& name : names) {
      std::error_code if_dangling;
      if (is_hidden(name.filename().string())) {
        entries.push_back({name, Entry::Kind::Other});
      } else if (!is_directory(root_ / name, if_dangling)) {
        entries.push_back({name});
      } else {
        if (folder.empty()) subfolders.push_back(name.string()), visited_.clear();
        is_new(canonical(root_ / name)) ? add_folder(name) : entries.push_back({name, Entry::Kind::Other});
      }
    }
  }

  /// A link may lead back up, or to a folder that this class already has.
  bool is_new(const fs::path& target) {
    const bool holds_root = std::ranges::mismatch(target, real_root_).in1 == target.end();
    return !holds_root && visited_.insert(target).second;
  }

  fs::path root_, real_root_ = canonical(root_);
  std::set<fs::path> visited_;
};

Listing list(const fs::path& folder) {
  try {
    return Listing(folder);
  } catch (const fs::filesystem_error& error) {
    fail(ErrorKind::BadFile, "{}: the folder cannot be read: {}", error.path1().string(), error.code().message());
  }
}

/// Its contents decide. One that is called a JPEG or a PNG and is no picture of any kind is a failed download.
bool should_be_picture(const fs::path& path) {
  const std::string extension = in_lower_case(path.extension().string());
  const bool is_so_named = extension == ".jpg" || extension == ".jpeg" || extension == ".png";
  std::error_code if_dangling;
  if (!is_regular_file(path, if_dangling)) return is_so_named && !exists(path, if_dangling);
  char head[kPictureHeadBytes];
  std::ifstream file(path, std::ios::binary);
  file.read(head, sizeof head);
  const std::string_view format = picture_format(bytes_of({head, static_cast<size_t>(file.gcount())}));
  return format.empty() ? is_so_named : format == "JPEG" || format == "PNG";
}

void examine(const fs::path& path, Entry& entry) {
  if (entry.kind != Entry::Kind::Unread) return;
  entry.kind = should_be_picture(path) ? Entry::Kind::Picture : Entry::Kind::Other;
  if (entry.kind == Entry::Kind::Other) return;
  try {
    const FileContents file = read_picture_file(path.string());
    text::within(path.string(), [&] { check_picture(file.bytes); });
    entry.hash = XXH3_64bits(file.bytes.data(), file.bytes.size());
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::OutOfMemory) throw;
    entry.kind = Entry::Kind::Damaged;
    entry.fault = error.what();
  }
}

void require_undamaged(const std::vector<Entry>& entries) {
  std::string faults;
  size_t count = 0;
  for (const Entry& entry : entries)
    if (entry.kind == Entry::Kind::Damaged && ++count <= kMostNamed) faults += (count > 1 ? "; " : "") + entry.fault;
  if (count > kMostNamed) faults += fmt::format("; and {} more", count - kMostNamed);
  text::check_file(count == 0, "{}. Replace or remove {}", faults, count > 1 ? "these files" : "this file");
}

/// The subfolders, each with those in it.
using Outline = std::map<std::string, std::set<std::string>>;

/// Those that are splits of the data. A train is also a thing to take pictures of, so one name does not settle it:
/// either two are called as splits are, or the only one is and has subfolders, or several have such a word and a
/// subfolder in common, as seg_train/cat and seg_test/cat do.
std::vector<std::string> splits_in(const Outline& outline) {
  std::vector<std::string> named;
  std::set<std::string> inner;
  size_t exact = 0;
  bool share_subfolder = false;
  for (const auto& [name, subfolders] : outline) {
    const std::string lower = in_lower_case(name);
    exact += std::ranges::count(kSplitWords, lower);
    if (std::ranges::none_of(kSplitWords, [&](std::string_view word) { return lower.find(word) != lower.npos; }))
      continue;
    named.push_back(name);
    for (const std::string& subfolder : subfolders) share_subfolder |= !inner.insert(subfolder).second;
  }
  const bool are_splits = share_subfolder || exact > 1 || (exact == outline.size() && !inner.empty());
  return are_splits ? named : std::vector<std::string>();
}

void require_classes(const fs::path& folder, const std::vector<Entry>& entries) {
  Outline outline;
  for (const Entry& entry : entries) {
    if (entry.kind == Entry::Kind::Other || entry.folder(0).empty()) continue;
    std::set<std::string>& subfolders = outline[entry.folder(0)];
    if (!entry.folder(1).empty()) subfolders.insert(entry.folder(1));
  }
  std::vector<std::string> splits = splits_in(outline);
  if (splits.empty()) return;
  std::ranges::stable_partition(
      splits, [](const std::string& name) { return in_lower_case(name).find("train") != std::string::npos; });
  fail(ErrorKind::InvalidArgument,
       "{}: its subfolders are splits of the data, and not classes. Name the one that has a subfolder for each class, "
       "as in --data {}{}",
       folder.string(), (folder / splits[0]).string(),
       splits.size() > 1 ? " --eval " + (folder / splits.back()).string() : "");
}

/// Names one of the files, and one that is not hidden if it can.
std::string describe_passed_over(const fs::path& folder, const std::vector<Entry>& entries, int64_t count) {
  const Entry* example = nullptr;
  for (const Entry& entry : entries)
    if (entry.kind == Entry::Kind::Other && (!example || is_hidden(example->name.filename().string())))
      example = &entry;
  const std::string path = (folder / example->name).string();
  if (count == 1) return fmt::format("Passed over 1 file that is hidden, or no JPEG or PNG picture: {}", path);
  return fmt::format("Passed over {} files that are hidden, or no JPEG or PNG pictures, such as {}", count, path);
}

}  // namespace

PictureFolder read_picture_folder(const fs::path& folder) {
  Listing listing = list(folder);
  std::vector<Entry>& entries = listing.entries;
  in_parallel(std::ssize(entries), [&](int64_t i) { examine(folder / entries[i].name, entries[i]); });
  require_classes(folder, entries);
  require_undamaged(entries);

  PictureFolder result;
  uint64_t hash = 0;
  for (const Entry& entry : entries) {
    result.passed_over += entry.kind == Entry::Kind::Other;
    if (entry.kind == Entry::Kind::Other) continue;
    const std::string label = entry.folder(0), name = entry.name.generic_string();
    if (!label.empty() && (result.labels.empty() || result.labels.back() != label)) {
      text::require_utf8(label, fmt::format("the name of {}", (folder / label).string()), ErrorKind::BadFile);
      result.labels.push_back(label);
    }
    result.files.push_back({folder / entry.name, label.empty() ? -1 : std::ssize(result.labels) - 1, entry.hash});
    hash = XXH3_64bits_withSeed(name.data(), name.size(), hash) ^ entry.hash;
  }
  result.fingerprint = fmt::format("{:016x}", hash);

  if (result.passed_over > 0) result.remarks.push_back(describe_passed_over(folder, entries, result.passed_over));
  text::check_file(!result.files.empty(), "{}: it has no JPEG or PNG pictures{}", folder.string(),
                   result.remarks.empty() ? "" : ". " + result.remarks[0]);
  for (const std::string& name : listing.subfolders) {
    if (!std::ranges::binary_search(result.labels, name))
      result.remarks.push_back(fmt::format("{} has no pictures, so it is no class", (folder / name).string()));
  }
  return result;
}

}  // namespace cotan::data
