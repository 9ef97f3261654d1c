// What a model takes and gives that is no plain tensor. A run knows only tensors of numbers, so each crosses as those:
//
//   strings     u8 with one more axis, which holds each string's UTF-8 and then zeros
//   sequence    the tensors NAME.0, NAME.1 and so on, or NAME.empty if there are none
//   optional    as an input, it may be left out; as an output with no value, it is NAME.none
//   maps        a matrix with a row for each map and a column for each key
//
// NAME.empty and NAME.none are bool[0].
#pragma once

#include <filesystem>
#include <variant>

#include "cotan/func.h"

namespace COTAN_PUBLIC cotan {

/// An input, output or labelled value that is more than the tensors that carry it.
struct Port {
  enum class Kind { Tensor, Sequence, Maps };

  std::string name;
  Kind kind = Kind::Tensor;
  bool is_optional = false;
  bool has_strings = false;
  std::variant<Ints, std::vector<std::string>> keys;  ///< Of maps, column by column.

  /// Whether the tensor of that name carries it, or a part of it.
  bool is_carried_by(std::string_view tensor) const;
};

struct Boundary {
  std::vector<Port> ports;  ///< Most models have none.
  /// Whether it is a light model of a table's rows, which takes longer to compile than to run. If its rows are
  /// independent, the CPU runs any number of them in blocks of a few sizes, and so compiles only for those.
  bool is_tabular = false;

  /// Null for a plain tensor.
  const Port* find(std::string_view name) const;
  /// The same by the name of a tensor that carries it, such as NAME.0.
  const Port* carried_by(std::string_view tensor) const;
};

/// `load_onnx` sets it, and every method of `Func` hands it on. The reference lasts as long as the model.
const Boundary& boundary_of(const Func& model);
/// The model with another boundary, as for a builder that calls an imported model.
Func with_boundary(const Func& model, Boundary boundary);

/// `strings` must fill `shape`, and hold no zero byte. The last axis is padded to a power of two, so that few
/// signatures serve all lengths.
Tensor from_strings(const std::vector<std::string>& strings, const Shape& shape);
/// In row-major order.
std::vector<std::string> to_strings(const Tensor& bytes);

Feeds from_sequence(const std::string& name, const std::vector<Tensor>& tensors);
/// Nothing for an optional sequence that has no value.
std::optional<std::vector<Tensor>> to_sequence(const Results& results, const std::string& name);

/// As `load_tensors`, or with `input` as `load_npy`, but it reads NumPy's strings for the inputs that take strings.
Feeds load_feeds(const Func& model, const std::filesystem::path& path, const std::string& input = "");
/// As `save_tensors`, but it marks the file as results, and in an npz file the outputs' strings are NumPy's.
void save_results(const Func& model, const Results& results, const std::filesystem::path& path);

}  // namespace cotan
