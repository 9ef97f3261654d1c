// Lays out a package's weight file and folders, and puts them in place in one step.
#include "backends/coreml/package.h"

#include <xxhash.h>

#include "formats/file.h"
#include "platform/replace_folder.h"

namespace cotan::coreml {
namespace {

namespace fs = std::filesystem;

// The identifiers need only differ within a package. Being fixed, they keep a save repeatable.
constexpr std::string_view kManifest = R"({
  "fileFormatVersion": "1.0.0",
  "itemInfoEntries": {
    "C07A0000-0000-4000-8000-000000000001": {
      "author": "com.apple.CoreML",
      "description": "CoreML Model Specification",
      "name": "model.mlmodel",
      "path": "com.apple.CoreML/model.mlmodel"
    },
    "C07A0000-0000-4000-8000-000000000002": {
      "author": "com.apple.CoreML",
      "description": "CoreML Model Weights",
      "name": "weights",
      "path": "com.apple.CoreML/weights"
    }
  },
  "rootModelIdentifier": "C07A0000-0000-4000-8000-000000000001"
}
)";

struct FileHeader {
  uint32_t count, version = 2;
  uint64_t unused[7]{};
};

struct BlobHeader {
  uint32_t sentinel = 0xDEADBEEF;
  uint32_t type;  ///< 1 for f16, and 2 for f32.
  uint64_t size, offset;
  uint64_t unused[5]{};
};

}  // namespace

uint64_t WeightFile::add(const Tensor& tensor) {
  const uint64_t offset = size_;
  blobs_.emplace_back(offset, tensor);
  size_ += sizeof(BlobHeader) + (tensor.byte_count() + kAlignment - 1) / kAlignment * kAlignment;
  return offset;
}

void WeightFile::write(const std::function<void(Bytes)>& sink) const {
  static_assert(sizeof(FileHeader) == kAlignment && sizeof(BlobHeader) == kAlignment);
  const auto put = [&](const auto& header) { sink(std::as_bytes(std::span(&header, 1))); };
  put(FileHeader{static_cast<uint32_t>(blobs_.size())});
  for (const auto& [offset, tensor] : blobs_) {
    const size_t size = tensor.byte_count();
    put(BlobHeader{.type = tensor.dtype() == DType::F16 ? 1U : 2U, .size = size, .offset = offset + kAlignment});
    sink({static_cast<const std::byte*>(tensor.raw()), size});
    constexpr std::byte kPadding[kAlignment]{};
    sink({kPadding, -size % kAlignment});
  }
}

std::string Package::digest(std::string_view salt) const {
  XXH128_hash_t hash{};
  const auto absorb = [&](Bytes bytes) {
    const XXH128_hash_t both[] = {hash, XXH3_128bits(bytes.data(), bytes.size())};
    hash = XXH3_128bits(both, sizeof both);
  };
  absorb(bytes_of(salt));
  absorb(bytes_of(model));
  weights.write(absorb);
  return fmt::format("{:016x}{:016x}", hash.high64, hash.low64);
}

void Package::save(const fs::path& path) const try {
  fs::path target = fs::weakly_canonical(fs::absolute(path));
  if (!target.has_filename()) target = target.parent_path();
  const bool is_package = fs::exists(target / "Manifest.json") && fs::exists(target / "Data/com.apple.CoreML");
  if (fs::exists(target) && !is_package && !(fs::is_directory(target) && fs::is_empty(target))) {
    fail(ErrorKind::BadFile, "{}: cannot write: something that is no Core ML package is there", path.string());
  }

  clear_partial_files(target);
  const ScratchFolder scratch(target.parent_path());
  const fs::path fresh = scratch / "package", data = fresh / "Data/com.apple.CoreML";
  fs::create_directories(data / "weights");
  write_file(fresh / "Manifest.json", bytes_of(kManifest));
  write_file(data / "model.mlmodel", bytes_of(model));
  FileWriter file(data / "weights/weight.bin");
  weights.write([&](Bytes bytes) { file.write(bytes); });
  file.commit();
  replace_folder(fresh, target);
} catch (const fs::filesystem_error& error) {
  fail(ErrorKind::BadFile, "{}: cannot write: {}", path.string(), error.code().message());
}

}  // namespace cotan::coreml
