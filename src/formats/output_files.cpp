// Tells the kind of a file by its contents, so that no save replaces one of another kind.
#include "cotan/output_files.h"

#include <set>

#include "formats/gguf/format.h"
#include "formats/onnx/external_data.h"
#include "formats/tensor_formats.h"

namespace cotan {
namespace {

struct KindRow {
  FileKind kind;
  const char* description;
  const char *key = nullptr, *mark = nullptr;  ///< The entry of the metadata that tells it from other tensors.
};

/// In the order of `FileKind`.
constexpr KindRow kKinds[] = {
    {FileKind::Model, "an ONNX model"},
    {FileKind::Checkpoint, "a checkpoint", "format", "cotan-checkpoint"},
    {FileKind::Tensors, "tensors"},
    {FileKind::Weights, "a model's weights", kContentsKey, "weights"},
    {FileKind::Results, "a model's results", kContentsKey, "results"},
    {FileKind::GgufModel, "a GGUF model"},
};

const KindRow& row_of(FileKind kind) { return kKinds[static_cast<int>(kind)]; }
bool is_marked(FileKind kind) { return kind == FileKind::Weights || kind == FileKind::Results; }

/// What is at a path.
struct Occupant {
  std::optional<FileKind> kind;
  std::string description;
  std::optional<std::vector<std::string>> names;  ///< Of its tensors, if they can be listed.
};

Occupant identify_tensors(Bytes bytes) {
  try {
    Outline outline = is_zip(bytes) ? outline_npz(bytes) : outline_safetensors(bytes);
    const FileKind kind = kind_of(outline.metadata);
    return {kind, row_of(kind).description, std::move(outline.names)};
  } catch (const Error&) {
    if (is_zip(bytes) && !starts_as_npz(bytes)) return {.description = "a zip archive"};
    return {FileKind::Tensors, "damaged tensors"};
  }
}

Occupant identify_gguf(Bytes bytes) {
  try {
    const GgufFile outline = gguf::read_outline(bytes);
    const std::optional<gguf::Place> place = gguf::place_of(outline.metadata);
    if (place && place->part > 0) return {.description = "a later part of a split GGUF file"};
    const FileKind kind = gguf::kind_of(outline.metadata);
    Occupant occupant{kind, row_of(kind).description};
    if (place) return occupant;  // the other parts have more names
    occupant.names.emplace();
    for (const GgufTensor& tensor : outline.tensors) occupant.names->push_back(tensor.name);
    return occupant;
  } catch (const Error&) {
    return {.description = "a GGUF file that cannot be read"};
  }
}

Occupant identify(const FileContents& file) {
  if (gguf::is_gguf(file.bytes)) return identify_gguf(file.bytes);
  if (is_npy(file.bytes)) return {FileKind::Tensors, "an npy file"};
  if (is_zip(file.bytes) || is_safetensors(file.bytes)) return identify_tensors(file.bytes);
  if (onnx::list_external_data(file.bytes)) return {FileKind::Model, row_of(FileKind::Model).description};
  return {.description = "a file of another kind"};
}

}  // namespace

FileKind kind_of(const std::map<std::string, std::string>& metadata) {
  for (const auto& [kind, description, key, mark] : kKinds) {
    if (key && metadata.contains(key) && metadata.at(key) == mark) return kind;
  }
  return FileKind::Tensors;
}

void require_replaceable(const std::string& path, const PlannedOutput& output) {
  if (const std::optional<FileStamp> stamp = stamp_of(path); !stamp || stamp->size == 0) return;
  Occupant old = read_watched(path, identify);
  if (old.kind == output.kind) return;
  if (output.kind == FileKind::Tensors && old.kind && is_marked(*old.kind)) return;
  if (is_marked(output.kind) && old.kind == FileKind::Tensors && old.names) {
    const std::set<std::string> replaced(output.names.begin(), output.names.end());
    const auto lost =
        std::ranges::find_if(*old.names, [&](const std::string& name) { return !replaced.contains(name); });
    if (lost == old.names->end()) return;
    old.description = fmt::format("other tensors, such as \"{}\"", *lost);
  }
  fail(ErrorKind::BadFile, "{}: {} would replace {}; choose another name, or remove the file first", path,
       row_of(output.kind).description, old.description);
}

void check_output(const std::filesystem::path& path, const PlannedOutput& output) {
  require_replaceable(path, output);
  std::error_code ignored;
  if (is_other(status(path, ignored))) return;  // to open a pipe and close it would end its reader
  clear_partial_files(path);
  FileWriter(path).require_room(output.least_bytes);
}

void prepare_as(FileKind kind, TensorFile& file, const std::filesystem::path& path) {
  require(is_marked(kind), "tensors can be marked only as weights or as results");
  file.metadata[row_of(kind).key] = row_of(kind).mark;
  clear_partial_files(path);
}

void save_tensors_as(FileKind kind, TensorFile file, const std::filesystem::path& path) {
  prepare_as(kind, file, path);
  save_tensors(file, path);
}

std::vector<std::filesystem::path> external_data_of(const std::filesystem::path& model) {
  return onnx::named_files(model);
}

}  // namespace cotan
