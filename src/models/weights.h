// A model's named tensors, and the layers that read them.
//
// Loading takes each layer from `Weights`, which checks its shapes against the configuration, and then calls `finish`.
// A `Func`'s builder keeps the layers and calls them, on any thread. So a bad file fails at load, and a build looks
// nothing up:
//
//   const Linear dense = weights.linear("pooler.dense", {.inputs = width, .outputs = width, .has_bias = true});
//   weights.finish({"*.position_ids"});
//   return Func("bert", [dense](Graph& graph) { ... tanh(dense(first_token)) ... });
//
// Layers compute in f32. Their parameters keep the names and types of the file, and their nodes get the layer's name.
#pragma once

#include <map>

#include "cotan/models.h"
#include "cotan/quantized.h"
#include "formats/file.h"

namespace cotan::models {

struct StoredTensor {
  Tensor data;  ///< Frozen. With a `format`, its bytes.
  std::optional<BlockFormat> format;
  std::vector<std::string> aliases;  ///< As in `ParamOptions`.

  /// Of the numbers.
  Shape shape() const;
};

/// A tensor that a layer reads, or null for one that it lacks.
struct Weight {
  std::string name;
  std::shared_ptr<const StoredTensor> stored;

  explicit operator bool() const { return stored != nullptr; }
  /// Declares the parameter, and gives it as it is stored, or in f32 if `with_params` has given it so.
  Value param(Graph& graph) const;
  /// The same as f32 numbers. A null weight gives a null `Value`.
  Value numbers(Graph& graph) const;
};

struct LinearShape {
  int64_t inputs, outputs;
  bool has_bias = false;
  bool is_transposed = false;  ///< The weight is [inputs, outputs], as in GPT-2's files.
};

/// [..., inputs] -> [..., outputs].
struct Linear {
  std::string name;
  Weight weight, bias;
  bool is_transposed = false;
  bool is_tied = false;  ///< To an embedding. Any other takes an update apart, as in ops/weight_updates.h.

  explicit operator bool() const { return bool(weight); }
  Value operator()(const Value& x) const;
};

/// Indices [...] -> [..., width].
struct Embedding {
  std::string name;
  Weight table;

  explicit operator bool() const { return bool(table); }
  Value operator()(const Value& indices) const;
};

struct NormDesign {
  enum class Kind { Layer, Rms };  ///< A layer norm has a bias.
  Kind kind = Kind::Layer;
  double eps = 1e-5;
  bool adds_one = false;  ///< The stored weight is the scale less 1, as in Gemma's folders.
};

/// Over the last axis. A null one gives x.
struct Norm {
  std::string name;
  Weight weight, bias;
  NormDesign design;

  explicit operator bool() const { return bool(weight); }
  Value operator()(const Value& x) const;
};

/// Errors are `ErrorKind::BadFile`, and name the origin and the tensor.
class Weights {
 public:
  /// From model.safetensors, or from the shards that model.safetensors.index.json lists. Only headers are read here.
  static Weights open(const std::filesystem::path& folder, const ModelOptions& options);
  /// `origin` stands for the file in errors.
  Weights(std::map<std::string, StoredTensor> tensors, std::string origin);

  const std::string& origin() const { return origin_; }
  bool has(const std::string& name) const { return entries_.contains(name); }
  /// Null if there is none. This does not count as taking it.
  const StoredTensor* find(const std::string& name) const;
  std::vector<std::string> names() const;
  /// The first of `prefixes` behind which there is a tensor `name`, or else the first of all.
  std::string prefix_of(const std::string& name, std::span<const std::string> prefixes) const;

  /// Floats or blocks, of the shape that the configuration implies.
  Weight take(const std::string& name, const Shape& shape);
  // These take NAME.weight, and NAME.bias if there is to be one.
  Linear linear(const std::string& name, const LinearShape& shape);
  Embedding embedding(const std::string& name, int64_t rows, int64_t width);
  /// Also knows the names of old checkpoints, NAME.gamma and NAME.beta.
  Norm norm(const std::string& name, int64_t width, const NormDesign& design);
  /// An output layer, without a bias, that shares an embedding's table. A stored copy of the table is dropped. If
  /// NAME.weight holds other numbers, it is the layer's own, as in Transformers.
  Linear tied_linear(const std::string& name, const Embedding& embedding);

  /// Throws if a tensor was not taken and matches no pattern in `leftovers`, where * stands for any text. Then reads
  /// those that were taken into memory, unless the files are to stay mapped.
  void finish(const std::vector<std::string>& leftovers);

 private:
  struct Entry {
    std::shared_ptr<StoredTensor> stored;
    bool is_taken = false;
  };

  /// A configuration's sizes may be too large for a `Shape`.
  Weight take_sized(const std::string& name, const Ints& sizes);
  void copy_from_files();

  std::string origin_;
  std::map<std::string, Entry> entries_;
  std::vector<WatchedFile> files_to_copy_;
};

}  // namespace cotan::models
