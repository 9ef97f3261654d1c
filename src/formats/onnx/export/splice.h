// Copying the nodes of an imported file into the graph that is being saved.
#pragma once

#include "formats/onnx/export/emitter.h"
#include "formats/onnx/export/samples.h"
#include "formats/onnx/source.h"

namespace cotan::onnx {

/// The source's file, with the values that its parameters have in `graph`.
Model with_new_weights(const Source& source, const Graph& graph);

/// One call of an imported model. Only the nodes behind the values that are asked for are copied.
class Splice {
 public:
  /// `records` has this call's record in each sample.
  Splice(std::vector<const ImportRecord*> records, const std::vector<Graph>& graphs);

  const Model& file() const { return file_; }
  /// Whether the file's tensor of that name is this value.
  bool has(std::string_view name, const Sampled& value) const;
  bool computes(const std::string& name) const { return producers_.contains(name); }
  bool has_parameter(const std::string& name) const { return records_[0]->source->parameters.contains(name); }
  /// Whether the call computed this value of the first sample.
  bool has_built(const Value& value) const;
  /// The file's name for a value that the call computed, or null. Of several, it is the last.
  const std::string* name_of(const Sampled& value) const;
  Sampled value_of(const std::string& name) const;
  /// The type of a tensor of the file, if that is narrow. Its value here is of a wider one.
  std::optional<ElementType> narrow_type(std::string_view name) const;

  /// The inputs and parameters of the file that `name` needs and that have no name in the new graph yet.
  Strings missing_sources(const std::string& name) const;
  /// Settles what a tensor of the file is called in the new graph.
  void rename(const std::string& name, std::string saved) { names_[name] = std::move(saved); }
  bool is_named(const std::string& name) const { return names_.contains(name); }
  /// Copies what is needed, once the sources have names, and gives the tensor's name in the new graph.
  std::string copy(const std::string& name, Emitter& out);

  /// The file's initializer of that name, or null.
  const StoredTensor* initializer(const std::string& name) const;
  /// Adds the file's shape annotations for the tensors that were copied under their own names.
  void copy_value_infos(GraphDef& graph) const;

 private:
  /// Visits what `name` needs that is not copied yet, and gives the nodes among that in order.
  std::vector<size_t> walk(const std::string& name, const std::function<void(const std::string&)>& visit_source) const;

  std::vector<const ImportRecord*> records_;
  const std::vector<Graph>& graphs_;
  Model file_;
  std::unordered_map<std::string_view, size_t> producers_;
  std::unordered_map<std::string_view, const StoredTensor*> initializers_;
  std::multimap<ValueId, const std::string*> labels_;
  std::unordered_map<std::string, std::string> names_;
  std::vector<bool> is_copied_;
};

}  // namespace cotan::onnx
