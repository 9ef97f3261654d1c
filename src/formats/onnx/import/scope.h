// Building an ONNX graph inside a cotan graph, node by node.
#pragma once

#include "formats/onnx/import/call.h"
#include "formats/onnx/import/shape_arithmetic.h"
#include "formats/onnx/source.h"

namespace cotan::onnx {

/// A `Func`'s builder for an opened model.
void build(const std::shared_ptr<const Source>& source, Graph& graph);

/// While one lives, the branch that is being built may not be taken. So nothing in it may be run to learn a shape.
class UndecidedBranch {
 public:
  explicit UndecidedBranch(Graph& graph);
  UndecidedBranch(const UndecidedBranch&) = delete;
  UndecidedBranch& operator=(const UndecidedBranch&) = delete;
  ~UndecidedBranch();

  static bool is_open(const Graph& graph);

 private:
  Graph& graph_;
};

/// The names of one run of one ONNX graph.
class Scope {
 public:
  /// What the scopes of one build share.
  struct Build {
    const Source& source;
    Graph& graph;
    std::unordered_map<std::string_view, Value> weights;  ///< By parameter.
    std::unordered_map<const StoredTensor*, Value> stored;
    std::map<ValueId, Value> unrounded;
    ShapeArithmetic arithmetic;
    size_t steps = 0;
    bool has_narrow_values = false;
    std::optional<Error> conflict;  ///< The first input whose shape is not as declared.
    Strings obstacles;
  };

  /// What a name's value does not tell, where its type is narrow.
  struct Narrow {
    enum class Form { Numbers, Stored, Fed };  ///< What is fed may have more digits than the type.
    ElementType type;
    Form form = Form::Numbers;
  };

  Scope(Build& build, const GraphDef& definition, const Scope* outer = nullptr);
  Scope nested(const GraphDef& definition) const { return {build_, definition, this}; }

  Graph& graph() const { return build_.graph; }
  const Source& source() const { return build_.source; }
  const Numbering& numbering() const { return numbering_; }
  /// Gives the graph labels for what the names stand for, and the record its values and their types.
  void publish(ImportRecord& record) const;

  /// Null if neither this scope nor one around it has the name.
  const Item* find(std::string_view name) const;
  const Item* find(Numbering::Place place) const;
  /// The name must be one of the graph's.
  void define(const std::string& name, Item item);
  /// Builds the graph's initializers and nodes, once its inputs are defined, and gives its outputs.
  Items run();

  void note_conflict(const Error& error) { build_.conflict = build_.conflict.value_or(error); }
  void declare_weights();
  Value stored(const StoredTensor& tensor);
  /// Null for a name of any other type.
  const Narrow* find_narrow(std::string_view name) const;
  Value unrounded(const Value& quantized) const;
  void set_unrounded(const Value& quantized, const Value& source) { build_.unrounded[quantized.id()] = source; }

 private:
  /// In the main graph, a node that cannot be imported is noted, and all that does not need it is still tried.
  void run(const NodeDef& node, const Numbering::Step& step);
  void build(const NodeDef& node, const Numbering::Step& step);
  void define(Numbering::Place place, Item item);
  void note_type(const std::string& name, ElementType type, Narrow::Form form);
  /// Nodes read a narrow value as its numbers. One that takes the stored bytes instead leaves the unpacking dead.
  Item as_input(std::string_view name, const Item& item) const;
  void count_step();

  Build& build_;
  const Scope* outer_;
  std::unique_ptr<const Numbering> own_numbering_;  ///< For a graph that an importer has made up.
  const Numbering& numbering_;
  std::vector<std::optional<Item>> items_;  ///< By place.
  std::unordered_map<std::string_view, Narrow> narrow_;
};

}  // namespace cotan::onnx
