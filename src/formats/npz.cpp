// NumPy's npz format: a zip archive with an npy file for each tensor.
#include "formats/zip.h"
#include "ir/host_memory.h"
#include "ir/stowage.h"

namespace cotan {
namespace {

constexpr std::string_view kSuffix = ".npy";

std::string tensor_name(const ZipEntry& entry, Bytes archive) {
  if (entry.name.ends_with("data.pkl")) fail(ErrorKind::BadFile, "not an npz file, but {}", identify_file(archive));
  expect(entry.name.ends_with(kSuffix), "not an npz file, but a zip archive that holds \"{}\"", entry.name);
  return entry.name.substr(0, entry.name.size() - kSuffix.size());
}

bool has_strings(const Boundary& boundary, const std::string& name) {
  const Port* port = boundary.find(name);
  return port && port->has_strings;
}

std::string comment_prefix() { return std::string(kContentsKey) + "="; }

}  // namespace

bool is_zip(Bytes bytes) { return text_of(bytes).starts_with("PK\3\4") || text_of(bytes).starts_with("PK\5\6"); }

bool starts_as_npz(Bytes bytes) { return identify_file(bytes) == "an npz file"; }

Outline outline_npz(Bytes bytes) {
  Outline outline;
  for (const ZipEntry& entry : list_zip(bytes)) outline.names.push_back(tensor_name(entry, bytes));
  if (const std::string_view comment = zip_comment(bytes); comment.starts_with(comment_prefix())) {
    outline.metadata[kContentsKey] = comment.substr(comment_prefix().size());
  }
  return outline;
}

TensorFile read_npz(const FileContents& file, const Boundary& boundary) {
  const std::vector<ZipEntry> entries = list_zip(file.bytes);
  size_t unpacked_bytes = 0;
  for (const ZipEntry& entry : entries) unpacked_bytes += entry.is_deflated ? entry.size : 0;
  if (!has_room_for(unpacked_bytes)) fail_for_memory("unpacking it", unpacked_bytes);

  TensorFile result;
  for (const ZipEntry& entry : entries) {
    const std::string name = tensor_name(entry, file.bytes);
    for_entry(name, [&] {
      expect(result.tensors.emplace(name, read_npy(unpack(entry, file.owner), has_strings(boundary, name))).second,
             "it appears twice");
    });
  }
  return result;
}

void write_npz(const TensorFile& file, Sink& sink, const Boundary& boundary) {
  ZipWriter archive(sink);
  for (const auto& [name, tensor] : file.tensors) {
    if (has_strings(boundary, name)) {
      archive.add(name + std::string(kSuffix), bytes_of(npy_of_strings(tensor)), {});
      continue;
    }
    const Tensor host = Stowage::lease(tensor.to(Device::Cpu));
    archive.add(name + std::string(kSuffix), bytes_of(npy_header(host.type())), bytes_of(host));
  }
  const auto mark = file.metadata.find(kContentsKey);
  const bool is_marked = mark != file.metadata.end() && kind_of({*mark}) != FileKind::Tensors;
  archive.finish(is_marked ? comment_prefix() + mark->second : "");
}

}  // namespace cotan
