// Loading and saving GGUF files, whole or split. Each part of a split file is a GGUF file with some of the tensors and
// three keys that say which part it is. The first also has the metadata.
#include <charconv>
#include <unordered_map>
#include <unordered_set>

#include "formats/gguf/format.h"
#include "platform/held_signals.h"

namespace cotan {
namespace gguf {
namespace {

namespace fs = std::filesystem;
using Paths = std::vector<fs::path>;

constexpr int64_t kMostParts = UINT16_MAX;

/// A name such as model-00002-of-00003.gguf.
struct PartName {
  std::string stem;
  int64_t part = 0, count = 0;  ///< The part counts from 0.

  static std::string ending(int64_t part, int64_t count) {
    return fmt::format("-{:05}-of-{:05}.gguf", part + 1, count);
  }

  static std::optional<PartName> parse(const std::string& path) {
    const size_t length = ending(0, 1).size();
    if (path.size() < length) return std::nullopt;
    PartName name{path.substr(0, path.size() - length)};
    const char* end = path.data() + path.size();
    std::from_chars(&path[name.stem.size() + 1], end, name.part);
    std::from_chars(&path[name.stem.size() + std::string_view("-00001-of-").size()], end, name.count);
    if (name.part < 1 || name.part > name.count) return std::nullopt;
    --name.part;
    if (!path.ends_with(ending(name.part, name.count))) return std::nullopt;
    return name;
  }
};

template <class Action>
auto blaming(const std::string& path, const Action& action) {
  try {
    return action();
  } catch (const Error& error) {
    blame(path, error);
  }
}

std::string describe(const std::optional<Place>& place) {
  if (!place) return "a whole file";
  return fmt::format("part {} of {}, of {} tensors in all", place->part + 1, place->part_count, place->tensor_count);
}

void remove_place(GgufMetadata& metadata) {
  for (const char* key : {kPartKey, kPartCountKey, kTensorCountKey}) metadata.remove(key);
}

/// Puts the parts together, in order.
class Joiner {
 public:
  explicit Joiner(Place any) : next_{0, any.part_count, any.tensor_count} {}

  void add(GgufFile part) {
    const std::optional<Place> place = place_of(part.metadata);
    if (place != next_) fail(ErrorKind::BadFile, "it should be {}, but is {}", describe(next_), describe(place));
    remove_place(part.metadata);
    if (next_.part++ > 0) part.metadata.remove(kAlignmentKey);  // each part has its own
    for (auto& [key, value] : part.metadata) {
      const auto [known, is_new] = keys_.emplace(key, whole_.metadata.size());
      expect(is_new || whole_.metadata[known->second].second == value, "its \"{}\" differs from an earlier part's",
             key);
      if (is_new) whole_.metadata.emplace_back(key, std::move(value));
    }
    for (GgufTensor& tensor : part.tensors) {
      expect(names_.insert(tensor.name).second, "tensor \"{}\": an earlier part has it too", tensor.name);
      whole_.tensors.push_back(std::move(tensor));
    }
    check_limit(keys_.size(), kMostValues, "entries in the metadata of its parts");
    check_limit(names_.size(), kMostTensors, "tensors in its parts");
  }

  GgufFile finish() {
    expect(std::ssize(names_) == next_.tensor_count, "its parts hold {} tensors, but should hold {}", names_.size(),
           next_.tensor_count);
    return std::move(whole_);
  }

 private:
  Place next_;
  GgufFile whole_;
  std::unordered_map<std::string, size_t> keys_;
  std::unordered_set<std::string> names_;
};

GgufFile read_parts(const std::string& path, Place place, bool map_files) {
  Joiner joiner(place);
  for (const fs::path& part : gguf_parts(path)) {
    expect(stamp_of(part).has_value(), "{}: its part {} is missing", path, part.filename().string());
    GgufFile contents = read_watched(part, [&](const FileContents& file) {
      return blaming(part, [&] { return read({file.bytes, map_files ? file.owner : nullptr}); });
    });
    blaming(part, [&] { joiner.add(std::move(contents)); });
  }
  return blaming(path, [&] { return joiner.finish(); });
}

void write_file(const GgufMetadata& metadata, std::span<const GgufTensor> tensors, const std::string& path) {
  FileWriter file(path);
  Sink sink(file);
  write(metadata, tensors, sink);
  sink.flush();
  file.commit();
}

uint64_t data_bytes(std::span<const GgufTensor> tensors) {
  uint64_t bytes = 0;
  for (const GgufTensor& tensor : tensors) bytes += tensor.data.byte_count();
  return bytes;
}

/// The first of the tensors that come nearest to an equal share, and leave one for each of the other parts.
size_t next_share(std::span<const GgufTensor> tensors, size_t parts) {
  if (parts == 1) return tensors.size();
  const uint64_t share = data_bytes(tensors) / parts;
  size_t count = 1;
  for (uint64_t bytes = tensors[0].data.byte_count(); count + parts <= tensors.size(); ++count) {
    const uint64_t next = tensors[count].data.byte_count();
    if (bytes + next / 2 > share) break;
    bytes += next;
  }
  return count;
}

GgufMetadata metadata_of_part(const GgufFile& file, size_t part, size_t part_count) {
  GgufMetadata metadata = part == 0 ? file.metadata : GgufMetadata();
  if (const GgufValue* alignment = file.metadata.find(kAlignmentKey)) metadata.set(kAlignmentKey, *alignment);
  metadata.set(kPartKey, static_cast<uint16_t>(part));
  metadata.set(kPartCountKey, static_cast<uint16_t>(part_count));
  metadata.set(kTensorCountKey, static_cast<int32_t>(file.tensors.size()));
  return metadata;
}

/// The first part tells what kind of file is there. The others may replace only such as themselves.
void require_later_part(const fs::path& path) {
  const auto is_later_part = [](const FileContents& file) {
    try {
      return file.bytes.empty() || place_of(read_outline(file.bytes).metadata).value_or(Place()).part > 0;
    } catch (const Error&) {
      return false;
    }
  };
  expect(
      !stamp_of(path) || read_watched(path, is_later_part),
      "{}: a part of a GGUF file would replace a file of another kind; choose another name, or remove the file first",
      path.string());
}

/// No file system renames several files at once. So the old parts leave, the first one first, and then the new ones
/// arrive, the first one last: whoever finds a first part finds its own others. A failure undoes the moves.
void exchange_parts(const Paths& paths, const ScratchFolder& scratch) {
  std::vector<std::pair<fs::path, fs::path>> moves;
  for (size_t i = 0; i < paths.size(); ++i)
    if (exists(symlink_status(paths[i]))) moves.emplace_back(paths[i], scratch / fmt::format("old-{}", i));
  for (size_t i = paths.size(); i-- > 0;) moves.emplace_back(scratch / paths[i].filename(), paths[i]);

  const HeldSignals held;
  size_t done = 0;
  try {
    for (; done < moves.size(); ++done) fs::rename(moves[done].first, moves[done].second);
  } catch (const fs::filesystem_error&) {
    for (std::error_code ignored; done-- > 0;) fs::rename(moves[done].second, moves[done].first, ignored);
    throw;
  }
}

void save_parts(const GgufFile& file, const Paths& paths) try {
  const std::string first = paths[0];
  require(paths.size() <= std::min<size_t>(file.tensors.size(), kMostParts), "{}: {} tensors cannot fill {} parts",
          first, file.tensors.size(), paths.size());
  for (const fs::path& path : paths)
    expect(!exists(path) || is_regular_file(path), "{}: cannot write: it is not a regular file", path.string());
  for (const fs::path& path : std::span(paths).subspan(1)) require_later_part(path);

  const ScratchFolder scratch(paths[0].parent_path() / ".");
  std::span<const GgufTensor> left = file.tensors;
  for (size_t part = 0; part < paths.size(); ++part) {
    const size_t count = next_share(left, paths.size() - part);
    write_file(metadata_of_part(file, part, paths.size()), left.first(count), scratch / paths[part].filename());
    left = left.subspan(count);
  }
  exchange_parts(paths, scratch);
} catch (const fs::filesystem_error& error) {
  fail(ErrorKind::BadFile, "{}: cannot write: {}", paths[0].string(), error.code().message());
}

void require_whole(const GgufMetadata& metadata) {
  require(!place_of(metadata), "the metadata says that it is one part of a split file; the file's name says that");
}

}  // namespace

GgufFile read_whole(const FileContents& file, const std::string& path, const TensorFileOptions& options) {
  const std::optional<Place> place = blaming(path, [&] { return place_of(read_outline(file.bytes).metadata); });
  if (!place) return blaming(path, [&] { return read({file.bytes, options.map_files ? file.owner : nullptr}); });

  const std::optional<PartName> name = PartName::parse(path);
  expect(name && name->part == place->part && name->count == place->part_count,
         "{}: it is one part of a split file, so it must lie beside the others, under a name that ends in {}", path,
         PartName::ending(place->part, place->part_count));
  GgufFile mapped = read_parts(path, *place, true);  // finds a fault in any part before gigabytes are copied
  return options.map_files ? std::move(mapped) : read_parts(path, *place, false);
}

}  // namespace gguf

std::vector<std::filesystem::path> gguf_parts(const std::filesystem::path& path) {
  const std::optional<gguf::PartName> name = gguf::PartName::parse(path);
  if (!name) return {path};
  gguf::Paths paths;
  for (int64_t part = 0; part < name->count; ++part)
    paths.emplace_back(name->stem + gguf::PartName::ending(part, name->count));
  return paths;
}

GgufFile load_gguf(const std::filesystem::path& path, const TensorFileOptions& options) {
  return read_watched(path, [&](const FileContents& file) { return gguf::read_whole(file, path, options); });
}

GgufFile load_gguf(Bytes bytes) { return gguf::read_whole({bytes}, "GGUF in memory", {}); }

void save_gguf(const GgufFile& file, const std::filesystem::path& path) {
  gguf::require_whole(file.metadata);
  const uint64_t header_bytes = gguf::encode_header(file.metadata, file.tensors).size();
  PlannedOutput output{.kind = gguf::kind_of(file.metadata),
                       .least_bytes = header_bytes + gguf::data_bytes(file.tensors)};
  for (const GgufTensor& tensor : file.tensors) output.names.push_back(tensor.name);

  const gguf::Paths parts = gguf_parts(path);
  check_output(parts[0], output);
  parts.size() == 1 ? gguf::write_file(file.metadata, file.tensors, path) : gguf::save_parts(file, parts);
}

std::vector<std::byte> to_gguf(const GgufFile& file) {
  gguf::require_whole(file.metadata);
  Sink sink;
  gguf::write(file.metadata, file.tensors, sink);
  return sink.take();
}

}  // namespace cotan
