// Chooses a tensor file's format, and holds what the formats share.
#include <cstring>

#include "formats/file_tensors.h"
#include "formats/gguf/format.h"
#include "formats/tensor_formats.h"
#include "ir/stowage.h"

namespace cotan {
namespace {

constexpr size_t kBufferBytes = 64 << 10;  // minizip writes each field of a header on its own

[[noreturn]] void refuse(Bytes bytes, std::string_view expected) {
  const std::string found = identify_file(bytes);
  if (found.empty()) fail(ErrorKind::BadFile, "not {}", expected);
  fail(ErrorKind::BadFile, "not {}, but {}", expected, found);
}

TensorFile read_named(const FileContents& file) {
  if (is_safetensors(file.bytes)) return read_safetensors(file);
  if (is_zip(file.bytes)) return read_npz(file, {});
  refuse(file.bytes, "an npz, safetensors or GGUF file");
}

Tensor read_single(const FileContents& file) {
  if (!is_npy(file.bytes)) refuse(file.bytes, "an npy file");
  return read_npy(file);
}

/// A file is always mapped, since that is the cheapest way to read it. Without its owner, tensors are copied out.
template <class Read>
auto load(const Read& read, std::string_view name, const FileContents& file, const TensorFileOptions& options = {}) {
  try {
    return read(FileContents{file.bytes, options.map_files ? file.owner : nullptr});
  } catch (const Error& error) {
    blame(name, error);
  }
}

void write_npy(const Tensor& tensor, Sink& sink) {
  sink.write(bytes_of(npy_header(tensor.type())));
  sink.write(bytes_of(Stowage::lease(tensor.to(Device::Cpu))));
}

void write_numbers(const TensorFile& file, Sink& sink) { write_npz(file, sink, {}); }

void check_present(const Tensor& tensor) { require(bool(tensor), "cannot save a null tensor"); }
void check_present(const TensorFile& file) {
  for (const auto& [name, tensor] : file.tensors) require(bool(tensor), "cannot save \"{}\": it is null", name);
}

PlannedOutput plan_of(const Tensor& /*tensor*/) { return {FileKind::Tensors}; }
PlannedOutput plan_of(const TensorFile& file) {
  PlannedOutput output{kind_of(file.metadata)};
  for (const auto& [name, tensor] : file.tensors) output.names.push_back(name);
  return output;
}

template <class Write, class Contents>
void save(const Write& write, const Contents& contents, const std::string& path) {
  check_present(contents);
  require_replaceable(path, plan_of(contents));
  FileWriter file(path);
  Sink sink(file);
  write(contents, sink);
  sink.flush();
  file.commit();
}

template <class Contents>
std::vector<std::byte> to_bytes(void (*write)(const Contents&, Sink&), const Contents& contents) {
  check_present(contents);
  Sink sink;
  write(contents, sink);
  return sink.take();
}

}  // namespace

void blame(std::string_view place, const Error& error) {
  const ErrorKind kind = error.kind() == ErrorKind::InvalidArgument ? ErrorKind::BadFile : error.kind();
  fail(kind, "{}: {}", place, error.what());
}

Tensor stored_tensor(const FileContents& data, const TensorType& type) {
  expect(data.bytes.size() >= type.byte_count(), "truncated: {} needs {} bytes, but there are {}", type,
         type.byte_count(), data.bytes.size());
  expect(data.bytes.size() == type.byte_count(), "{} needs {} bytes, but there are {}", type, type.byte_count(),
         data.bytes.size());
  const void* start = data.bytes.data();
  // A C++ bool must be 0 or 1, where NumPy takes any other byte for true as well.
  const auto is_wide = [](std::byte flag) { return flag > std::byte{1}; };
  if (type.dtype == DType::Bool && std::any_of(data.bytes.begin(), data.bytes.end(), is_wide)) {
    return Tensor::wrap(start, {type.shape, DType::U8}).cast(DType::Bool).frozen();
  }
  return file_tensor(data, type);
}

void Sink::write(Bytes bytes) {
  if (file_ && memory_.size() + bytes.size() > kBufferBytes) {
    flush();
    file_->write(bytes);
    start_ += bytes.size();
  } else {
    const size_t at = position_ - start_;
    memory_.resize(std::max(memory_.size(), at + bytes.size()));
    std::copy(bytes.begin(), bytes.end(), memory_.begin() + at);
  }
  position_ += bytes.size();
}

void Sink::seek(uint64_t position) {
  position_ = position;
  if (position < start_ || position > start_ + memory_.size()) flush();
}

void Sink::flush() {
  file_->write(memory_);
  if (position_ != start_ + memory_.size()) file_->seek(position_);
  memory_.clear();
  start_ = position_;
}

Feeds TensorFile::feeds() const {
  Feeds result;
  for (const auto& [name, tensor] : tensors) result.push_back({name, tensor});
  return result;
}

TensorFile load_tensors(const std::filesystem::path& path, const TensorFileOptions& options) {
  return read_watched(path, [&](const FileContents& file) {
    if (gguf::is_gguf(file.bytes)) return gguf::read_whole(file, path, options).to_tensors();
    return load(read_named, path.string(), file, options);
  });
}
Tensor load_npy(const std::filesystem::path& path, const TensorFileOptions& options) {
  return read_watched(path, [&](const FileContents& file) { return load(read_single, path.string(), file, options); });
}
TensorFile load_tensors(Bytes bytes) {
  return gguf::is_gguf(bytes) ? load_gguf(bytes).to_tensors() : load(read_named, "tensors in memory", {bytes});
}
Tensor load_npy(Bytes bytes) { return load(read_single, "npy in memory", FileContents{bytes}); }

void save_tensors(const TensorFile& file, const std::filesystem::path& path) {
  if (path.extension() == ".gguf") {
    // Its metadata is all text, so it only looks like a model.
    if (file.metadata.contains(gguf::kArchitectureKey)) require_replaceable(gguf_parts(path)[0], {FileKind::Tensors});
    return save_gguf(GgufFile::from_tensors(file), path);
  }
  const bool as_npz = path.extension() == ".npz";
  require(as_npz || path.extension() == ".safetensors", "{}: the name must end in .npz, .safetensors or .gguf",
          path.string());
  save(as_npz ? write_numbers : write_safetensors, file, path);
}
void save_npy(const Tensor& tensor, const std::filesystem::path& path) { save(write_npy, tensor, path); }

Feeds load_feeds(const Func& model, const std::filesystem::path& path, const std::string& input) {
  const Boundary& boundary = boundary_of(model);
  const auto takes_strings = [&](const Port& port) {
    return port.has_strings && (input.empty() || port.name == input);
  };
  const auto read = [&](const FileContents& file) -> Feeds {
    if (!input.empty()) return {{input, read_npy(file, true)}};
    return (is_zip(file.bytes) ? read_npz(file, boundary) : read_named(file)).feeds();
  };
  if (std::ranges::any_of(boundary.ports, takes_strings))
    return read_watched(path, [&](const FileContents& file) { return load(read, path.string(), file); });
  return input.empty() ? load_tensors(path).feeds() : Feeds{{input, load_npy(path)}};
}

void save_results(const Func& model, const Results& results, const std::filesystem::path& path) {
  require(results.names().size() == results.size(), "results that have no names cannot be saved");
  TensorFile file;
  for (size_t i = 0; i < results.size(); ++i) file.tensors[results.names()[i]] = results[i];
  if (path.extension() != ".npz") return save_tensors_as(FileKind::Results, std::move(file), path);
  prepare_as(FileKind::Results, file, path);
  save([&](const TensorFile& all, Sink& sink) { write_npz(all, sink, boundary_of(model)); }, file, path);
}

std::vector<std::byte> to_safetensors(const TensorFile& file) { return to_bytes(write_safetensors, file); }
std::vector<std::byte> to_npz(const TensorFile& file) { return to_bytes(write_numbers, file); }
std::vector<std::byte> to_npy(const Tensor& tensor) { return to_bytes(write_npy, tensor); }

}  // namespace cotan
