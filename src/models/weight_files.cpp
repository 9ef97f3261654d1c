// Finds and maps a folder's safetensors files.
#include "formats/neighbours.h"
#include "formats/tensor_formats.h"
#include "models/settings.h"
#include "models/weights.h"

namespace cotan::models {
namespace {

namespace fs = std::filesystem;

constexpr const char* kSingleFile = "model.safetensors";
constexpr const char* kIndexFile = "model.safetensors.index.json";
constexpr size_t kMostShards = 512;  // each holds a file descriptor while the model loads

struct Shard {
  std::string name;
  fs::path path;
  std::vector<std::string> listed;  ///< The tensors that the index promises.
};

std::vector<Shard> shards_in_index(const fs::path& index) {
  const Settings places = Settings::read(index).object("weight_map");
  std::map<std::string, std::vector<std::string>> by_file;
  for (const std::string& tensor : places.keys()) by_file[places.text(tensor)].push_back(tensor);
  try {
    expect(!by_file.empty(), "its \"weight_map\" lists no tensors");
    expect(by_file.size() <= kMostShards, "its {} shards are past the limit of {}", by_file.size(), kMostShards);
    std::vector<Shard> shards;
    for (auto& [name, listed] : by_file)
      shards.push_back({name, locate_neighbour(index, name, "a shard"), std::move(listed)});
    return shards;
  } catch (const Error& error) {
    blame(index.string(), error);
  }
}

[[noreturn]] void fail_without_weights(const fs::path& folder) {
  for (const char* other : {"pytorch_model.bin", "pytorch_model.bin.index.json", "tf_model.h5", "flax_model.msgpack"}) {
    if (!stamp_of(folder / other)) continue;
    fail(
        ErrorKind::Unsupported,
        "{}: its weights are in {}, and cotan reads only safetensors; load it in Transformers and call save_pretrained",
        folder.string(), other);
  }
  fail(ErrorKind::BadFile, "{}: it has neither {} nor {}", folder.string(), kSingleFile, kIndexFile);
}

std::vector<Shard> shards_of(const fs::path& folder) {
  if (stamp_of(folder / kSingleFile)) return {{kSingleFile, folder / kSingleFile}};
  if (stamp_of(folder / kIndexFile)) return shards_in_index(folder / kIndexFile);
  fail_without_weights(folder);
}

void add_tensors(const Shard& shard, const FileContents& contents, std::map<std::string, StoredTensor>& tensors) {
  if (!is_safetensors(contents.bytes)) {
    const std::string instead = identify_file(contents.bytes);
    fail(ErrorKind::BadFile, "it is not a safetensors file{}{}", instead.empty() ? "" : ", but ", instead);
  }
  const TensorFile file = read_safetensors(contents);
  for (const std::string& name : shard.listed)
    expect(file.tensors.contains(name), "it lacks the tensor \"{}\", which the index places there", name);
  for (const auto& [name, tensor] : file.tensors)
    expect(tensors.emplace(name, StoredTensor{tensor}).second, "the tensor \"{}\" is in another shard too", name);
}

}  // namespace

Weights Weights::open(const fs::path& folder, const ModelOptions& options) {
  std::map<std::string, StoredTensor> tensors;
  std::vector<WatchedFile> files;
  for (const Shard& shard : shards_of(folder)) {
    const WatchedFile& file = files.emplace_back(WatchedFile::open(shard.path));
    try {
      add_tensors(shard, file.contents(), tensors);
    } catch (const Error& error) {
      file.check();
      blame((folder / shard.name).string(), error);
    }
    file.check();
  }
  Weights weights(std::move(tensors), folder.string());
  if (!options.map_files) weights.files_to_copy_ = std::move(files);
  return weights;
}

}  // namespace cotan::models
