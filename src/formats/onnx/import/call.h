// One ONNX node as its importer sees it, and the table of importers. Each family of ops has a file in ops/,
// and a line in families.cpp.
#pragma once

#include <unordered_map>
#include <variant>

#include "formats/onnx/model.h"
#include "ops/building.h"

namespace cotan::onnx {

/// What a name stands for. One member is set, or none for an absent or empty optional value.
struct Item {
  Item() = default;
  Item(Value value) : tensor(std::move(value)) {}
  explicit Item(Values tensors) : sequence(std::make_shared<const Values>(std::move(tensors))) {}
  explicit operator bool() const { return tensor || sequence || strings || maps; }

  Value tensor;
  std::shared_ptr<const Values> sequence;
  // These two are laid out as cotan/boundary.h says. An op that does not ask for them never sees them as numbers.
  Value strings;
  Value maps;
};
using Items = std::vector<Item>;

class Scope;
struct Source;

class Call {
 public:
  Call(Scope& scope, const NodeDef& definition, Items inputs);

  Graph& graph;
  const NodeDef& node;
  const int64_t opset;
  const Check check;

  /// Runs the node's importer.
  Items build() const;
  Call with_inputs(Items inputs) const { return {scope_, node, std::move(inputs)}; }

  size_t input_count() const { return inputs_.size(); }
  bool has_input(size_t input) const { return static_cast<bool>(item(input)); }
  bool wants_output(size_t output) const { return output < node.outputs.size() && !node.outputs[output].empty(); }

  /// A tensor that must be there.
  const Value& operator[](size_t input) const;
  /// Null if absent.
  Value optional(size_t input) const { return item(input).tensor; }
  Values tensors() const;
  const Values& sequence(size_t input) const;
  const Item& item(size_t input) const;
  const Items& items() const { return inputs_; }

  // The data of an input that decides a shape or a branch. It must follow from constants and the signature.

  Tensor known(size_t input) const;
  /// `role` names the value in the error.
  Tensor known(const Value& value, std::string_view role) const;
  Ints known_ints(size_t input) const { return known(input).to_vector<int64_t>(); }
  int64_t known_int(size_t input) const;
  /// The attribute, if the opset is older than `moved_in`, and otherwise the input. Nothing if that is absent.
  std::optional<Ints> attribute_or_input(std::string_view attribute, int64_t moved_in, size_t input) const;
  /// Throws if the node has the spelling of the other opsets, as it does when a file's opset was changed by hand.
  void check_spelling(std::string_view attribute, int64_t moved_in, size_t input) const;

  // Attributes. One that has no fallback must be there.

  bool has(std::string_view attribute) const { return node.find(attribute) != nullptr; }
  int64_t integer(std::string_view attribute, std::optional<int64_t> fallback = {}) const;
  /// An integer that must be 0 or 1.
  bool flag(std::string_view attribute, bool fallback = false) const;
  double real(std::string_view attribute, std::optional<double> fallback = {}) const;
  std::string text(std::string_view attribute, const char* fallback = nullptr) const;
  /// The position of a string attribute among `choices`, of which the first is the default.
  size_t choice(std::string_view attribute, std::initializer_list<std::string_view> choices) const;
  /// The attribute "axis", counted from the front.
  int64_t axis(int rank, std::optional<int64_t> fallback = {}) const;
  DType dtype(std::string_view attribute, std::optional<DType> fallback = {}) const;
  /// Lists are empty when absent.
  Ints ints(std::string_view attribute) const;
  std::vector<float> reals(std::string_view attribute) const;
  Strings texts(std::string_view attribute) const;
  const GraphDef& subgraph(std::string_view attribute) const;

  const Source& source() const;
  /// The parameter or constant for a tensor of the file.
  Value stored(const StoredTensor& tensor) const;
  /// The file's type for an input that is a stored tensor, and otherwise that of its value.
  ElementType element_type(size_t input) const;
  /// The stored bytes that an input of a narrow type was unpacked from, or null.
  Value packed(size_t input) const;
  Value constant(const Ints& values) const;
  Value constant(const std::vector<double>& values, DType dtype) const;
  /// Builds a subgraph, which sees the names around this node, and gives its outputs.
  Items run(const GraphDef& body, const Items& arguments) const;
  /// For straight-through gradients: the float value that a quantized one was rounded from, or null.
  Value unrounded(const Value& quantized) const;
  void set_unrounded(const Value& quantized, const Value& source) const;

  /// Throws `ErrorKind::Unsupported` for a valid node that cannot be imported.
  [[noreturn]] void refuse(std::string_view reason) const;
  /// Checks an input's rank, and gives the input.
  const Value& of_rank(size_t input, int rank) const;

 private:
  const Attribute* find(std::string_view attribute, bool is_required) const;
  template <class T>
  std::vector<T> list(std::string_view attribute, std::vector<T> Attribute::* values, std::string_view kind) const;

  Scope& scope_;
  Items inputs_;
};

/// Builds one op type from cotan's ops, and gives at least the outputs that the node wants. A model is refused when it
/// is opened if a node has an input or an attribute that the row does not name.
struct Importer {
  std::string_view op_type;
  std::variant<Value (*)(const Call&), Values (*)(const Call&), Items (*)(const Call&)> build;
  /// A word for each input, or "..." for any number.
  std::string_view inputs = "x";
  /// Those of any opset that `build` heeds, or that can change nothing but rounding. "name=value" allows one value.
  std::string_view attributes = "";
  std::string_view domain = "";
};
using Importers = std::span<const Importer>;

inline constexpr std::string_view kMicrosoftDomain = "com.microsoft";
inline constexpr std::string_view kMlDomain = "ai.onnx.ml";
inline constexpr std::string_view kTrainingDomain = "ai.onnx.preview.training";

/// Null for an op that cotan lacks.
const Importer* find_importer(std::string_view domain, std::string_view op_type);

}  // namespace cotan::onnx
