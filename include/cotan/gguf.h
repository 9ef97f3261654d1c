// GGUF files as they are: typed metadata, and tensors that stay quantized.
#pragma once

#include <optional>
#include <variant>

#include "cotan/quantized.h"
#include "cotan/tensor_files.h"

namespace COTAN_PUBLIC cotan {

/// A number, a text, or a list of numbers, of texts or of lists. Numbers keep their type: llama.cpp insists on it.
struct GgufValue {
  using Texts = std::vector<std::string>;
  using Lists = std::vector<GgufValue>;

  template <Number T>
  GgufValue(T number) : contents(Tensor({number}, {})) {}
  template <Number T>
  GgufValue(const std::vector<T>& numbers) : contents(Tensor(numbers, {std::ssize(numbers)})) {}
  /// A scalar or a vector, of any type but f16 and bf16.
  GgufValue(Tensor numbers) : contents(std::move(numbers)) {}
  GgufValue(std::string text) : contents(std::move(text)) {}
  GgufValue(const char* text) : contents(std::string(text)) {}
  GgufValue(Texts texts) : contents(std::move(texts)) {}
  GgufValue(Lists lists) : contents(std::move(lists)) {}

  /// Such as "u32", "f32[8]", "string", "string[49152]" or "array[2]".
  std::string type() const;
  /// In type and in every bit.
  bool operator==(const GgufValue& other) const;

  std::variant<Tensor, std::string, Texts, Lists> contents;
};

/// A text as it is, and anything else as JSON.
std::string to_string(const GgufValue& value);

/// Values by key, in the file's order.
struct GgufMetadata : std::vector<std::pair<std::string, GgufValue>> {
  using vector::vector;

  /// Null if there is no such key.
  const GgufValue* find(std::string_view key) const;
  /// In the place of the key's old value, or else at the end.
  void set(const std::string& key, GgufValue value);
  void remove(std::string_view key);

  // These throw `ErrorKind::BadFile`, with the key, if it is missing or holds something else.

  int64_t integer(std::string_view key) const;        ///< Of any width, or a bool.
  double real(std::string_view key) const;            ///< Any number.
  const Tensor& numbers(std::string_view key) const;  ///< A list of them.
  const std::string& text(std::string_view key) const;
  const GgufValue::Texts& texts(std::string_view key) const;
};

struct GgufTensor {
  std::string name;
  /// With a `format`, its bytes. Without, numbers: floats, or signed integers.
  Tensor data;
  std::optional<BlockFormat> format;

  /// Of the numbers. As everywhere in cotan, the last axis is the row, which a GGUF file lists first.
  Shape shape() const;
  /// `data`, or the f32 numbers that it stands for.
  Tensor numbers() const;
};

struct GgufFile {
  /// `general.alignment`, a u32, sets the alignment of the tensors in the file.
  GgufMetadata metadata;
  std::vector<GgufTensor> tensors;  ///< In the file's order.

  /// Null if there is no such tensor.
  const GgufTensor* find(std::string_view name) const;

  /// With its metadata as texts.
  static GgufFile from_tensors(const TensorFile& file);
  /// What `load_tensors` gives: each tensor's `numbers`, and each value's `to_string`, but not the alignment.
  TensorFile to_tensors() const;
};

// A name such as model-00001-of-00003.gguf stands for all the parts of a split file, which are read and written as one.

/// Reads versions 2 and 3. The tensors are read-only. A bad file throws as in `load_tensors`, and a type of tensor
/// that cotan lacks throws `ErrorKind::Unsupported`.
GgufFile load_gguf(const std::filesystem::path& path, const TensorFileOptions& options = {});
GgufFile load_gguf(std::span<const std::byte> bytes);

/// Writes version 3, whole or not at all. Parts get about equal shares of the bytes.
/// A model, which is a file with `general.architecture`, replaces only a GGUF model, and other tensors never do.
void save_gguf(const GgufFile& file, const std::filesystem::path& path);
std::vector<std::byte> to_gguf(const GgufFile& file);

/// The paths that a name stands for: those of all the parts, or just itself.
std::vector<std::filesystem::path> gguf_parts(const std::filesystem::path& path);

/// Stores the file's matrices in `format`, if that makes them smaller. Rows that are not whole blocks of 256 get a
/// format with blocks of 32, and a model's last layer gets at least `Q6_K`. Left as they are: other rows, vectors,
/// integers, and in a model the small tables that llama.cpp needs as floats, such as routers and positions.
GgufFile quantize_gguf(GgufFile file, BlockFormat format);

}  // namespace cotan
