// The GGUF format, for one file. All numbers are little-endian, and a text is a u64 length and then its bytes.
//
//   "GGUF"   u32 version   u64 tensor count   u64 entry count
//   entries  text key, u32 type, value              an array is: u32 type, u64 count, values
//   tensors  text name, u32 rank, u64 sizes (the row's first), u32 type, u64 offset into the data
//   data     from the next multiple of the alignment, with each tensor at another
//
// As in tensor_formats.h, errors give the cause, and the caller adds the path.
#pragma once

#include "cotan/gguf.h"
#include "formats/tensor_formats.h"

namespace cotan::gguf {

inline constexpr std::string_view kMagic = "GGUF";
inline constexpr uint32_t kVersion = 3;

inline constexpr const char* kArchitectureKey = "general.architecture";
inline constexpr const char* kAlignmentKey = "general.alignment";
inline constexpr const char* kPartKey = "split.no";
inline constexpr const char* kPartCountKey = "split.count";
inline constexpr const char* kTensorCountKey = "split.tensors.count";

// The limits, far past any real file. Each bounds what a few bytes of a hostile one can cost.
inline constexpr uint64_t kMostTensors = 1'000'000;
inline constexpr uint64_t kMostValues = 100'000;  // entries, and arrays within arrays
inline constexpr uint64_t kMostTexts = 10'000'000;
inline constexpr uint64_t kLongestName = 4096;
inline constexpr uint64_t kLargestHeader = 1 << 30;
inline constexpr uint64_t kLargestAlignment = 1 << 20;
inline constexpr int kDeepestArray = 8;

/// Throws `ErrorKind::Unsupported` past the limit.
void check_limit(uint64_t count, uint64_t limit, std::string_view what);

/// Runs `action`, and in any error names the "tensor" or "metadata" that it was about.
template <class Action>
void for_named(std::string_view kind, std::string_view name, const Action& action) {
  try {
    action();
  } catch (const Error& error) {
    fail(error.kind(), "{} \"{}\": {}", kind, name, error.what());
  }
}

/// The types of values that are not numbers.
inline constexpr uint32_t kTextType = 8, kArrayType = 9;
/// The type of such numbers as a value, and the reverse. Both throw if there is none.
uint32_t value_type_of(DType dtype);
DType number_type(uint32_t value_type);

struct Storage {
  DType dtype;
  std::optional<BlockFormat> format;
  bool operator==(const Storage&) const = default;
};
/// The type of a tensor that is stored so, and the reverse. Both throw, with its name, if there is none.
uint32_t tensor_type_of(const Storage& storage);
Storage storage_of(uint32_t tensor_type);

/// The file's, or the default. Throws for a wrong one.
uint64_t alignment_of(const GgufMetadata& metadata);
inline uint64_t aligned(uint64_t position, uint64_t alignment) { return position + -position % alignment; }

/// Which part of a split file some metadata belongs to.
struct Place {
  int64_t part, part_count, tensor_count;
  bool operator==(const Place&) const = default;
};
/// Nothing for a whole file.
std::optional<Place> place_of(const GgufMetadata& metadata);

inline bool is_gguf(Bytes bytes) { return text_of(bytes).starts_with(kMagic); }
/// Only the metadata and the names of the tensors, which may be of any type.
GgufFile read_outline(Bytes bytes);
/// The tensors are copies, unless the contents have an owner.
GgufFile read(const FileContents& file);

/// All that comes before the data. Throws for what cannot be written, or could not be read again.
std::string encode_header(const GgufMetadata& metadata, std::span<const GgufTensor> tensors);
void write(const GgufMetadata& metadata, std::span<const GgufTensor> tensors, Sink& sink);

/// `file`, which was read from `path`, with any other parts. Its errors have their paths.
GgufFile read_whole(const FileContents& file, const std::string& path, const TensorFileOptions& options);
/// Such a file names an architecture, but is no model.
bool is_adapter(const GgufMetadata& metadata);
/// What a save of such a file may replace.
FileKind kind_of(const GgufMetadata& metadata);

}  // namespace cotan::gguf
