// The readers and writers behind cotan/tensor_files.h. Their errors give the cause, and the caller adds the path.
#pragma once

#include <bit>

#include "cotan/boundary.h"
#include "cotan/output_files.h"
#include "formats/file.h"
#include "ir/fail.h"
#include "ir/format.h"

namespace cotan {

static_assert(std::endian::native == std::endian::little);

/// What written data is aligned to, so that it can be mapped: a cache line.
inline constexpr size_t kDataAlignment = 64;

/// Fails with ErrorKind::BadFile unless the condition holds.
template <class... Args>
void expect(bool condition, fmt::format_string<const Args&...> format, const Args&... arguments) {
  if (!condition) throw_error(ErrorKind::BadFile, format, fmt::make_format_args(arguments...));
}

/// Throws `error` again as a fault of the file, after `place`.
[[noreturn]] void blame(std::string_view place, const Error& error);

/// Runs `action`, and names the entry in any error.
template <class Action>
void for_entry(const std::string& name, const Action& action) {
  try {
    action();
  } catch (const Error& error) {
    blame(fmt::format("entry \"{}\"", name), error);
  }
}

inline Bytes bytes_of(const Tensor& host) { return {static_cast<const std::byte*>(host.raw()), host.byte_count()}; }

/// A frozen tensor of the data, which must be of the type's size. It is a copy, unless the data has an owner and can be
/// used where it is.
Tensor stored_tensor(const FileContents& data, const TensorType& type);

/// Where a writer puts its bytes: memory, or a file, for which the memory is a buffer.
class Sink {
 public:
  Sink() = default;
  explicit Sink(FileWriter& file) : file_(&file) {}

  void write(Bytes bytes);
  /// To a place that has been written, or to the end.
  void seek(uint64_t position);
  uint64_t position() const { return position_; }
  /// For a file, after the last write.
  void flush();
  std::vector<std::byte> take() { return std::move(memory_); }

 private:
  FileWriter* file_ = nullptr;
  std::vector<std::byte> memory_;
  uint64_t start_ = 0;  ///< The place of `memory_`, which is also where the file is at.
  uint64_t position_ = 0;
};

/// The entry of the metadata that marks a file as weights or results. An npz file keeps it in the archive's comment.
inline constexpr const char* kContentsKey = "cotan.contents";

/// What a file of tensors says of itself, which can be read without them.
struct Outline {
  std::vector<std::string> names;
  std::map<std::string, std::string> metadata;
};

FileKind kind_of(const std::map<std::string, std::string>& metadata);
/// Marks the file as weights or results, and clears away unfinished files beside `path`.
void prepare_as(FileKind kind, TensorFile& file, const std::filesystem::path& path);
/// Throws unless the output may take the place of what is at `path`.
void require_replaceable(const std::string& path, const PlannedOutput& output);

bool is_npy(Bytes bytes);
/// With `takes_strings`, NumPy's strings become what `from_strings` makes.
Tensor read_npy(const FileContents& file, bool takes_strings = false);
/// What comes before the elements. Its size is a multiple of `kDataAlignment`.
std::string npy_header(const TensorType& type);
/// A whole npy file, with the strings that `bytes` carries.
std::string npy_of_strings(const Tensor& bytes);

bool is_zip(Bytes bytes);
/// By its first entry alone, so also one that has lost its end.
bool starts_as_npz(Bytes bytes);
Outline outline_npz(Bytes bytes);
/// The tensors that are strings at `boundary` are NumPy's strings in the file.
TensorFile read_npz(const FileContents& file, const Boundary& boundary);
void write_npz(const TensorFile& file, Sink& sink, const Boundary& boundary);

/// By the JSON library's rules, and so defined beside safetensors, which alone includes it.
bool is_utf8(const std::string& text);

bool is_safetensors(Bytes bytes);
Outline outline_safetensors(Bytes bytes);
TensorFile read_safetensors(const FileContents& file);
void write_safetensors(const TensorFile& file, Sink& sink);

}  // namespace cotan
