// NumPy's npz format: a zip archive with an npy file for each tensor.
#include "formats/zip.h"
#include "ir/host_memory.h"

namespace cotan {
namespace {

constexpr std::string_view kSuffix = ".npy";

}  // namespace

bool is_zip(Bytes bytes) { return text_of(bytes).starts_with("PK\3\4") || text_of(bytes).starts_with("PK\5\6"); }

TensorFile read_npz(const FileContents& file) {
  const std::vector<ZipEntry> entries = list_zip(file.bytes);
  size_t unpacked_bytes = 0;
  for (const ZipEntry& entry : entries) unpacked_bytes += entry.is_deflated ? entry.size : 0;
  if (!has_room_for(unpacked_bytes)) fail_for_memory("unpacking it", unpacked_bytes);

  TensorFile result;
  for (const ZipEntry& entry : entries) {
    expect(!entry.name.ends_with("data.pkl"), "not an npz file, but {}", identify_file(file.bytes));
    expect(entry.name.ends_with(kSuffix), "not an npz file, but a zip archive that holds \"{}\"", entry.name);
    const std::string name = entry.name.substr(0, entry.name.size() - kSuffix.size());
    for_entry(name, [&] {
      expect(result.tensors.emplace(name, read_npy(unpack(entry, file.owner))).second, "it appears twice");
    });
  }
  return result;
}

void write_npz(const TensorFile& file, Sink& sink) {
  ZipWriter archive(sink);
  for (const auto& [name, tensor] : file.tensors) {
    const Tensor host = tensor.to(Device::Cpu);
    archive.add(name + std::string(kSuffix), bytes_of(npy_header(host.type())), bytes_of(host));
  }
  archive.finish();
}

}  // namespace cotan
