// Walks the samples' graphs back from their outputs. Each value is copied from the file that it came from, written as
// a standard op, or rewritten in simpler ops that are then written in turn.
#include "formats/onnx/export/exporter.h"

#include "cotan/noise.h"
#include "formats/onnx/export/alignment.h"
#include "formats/onnx/export/control.h"
#include "formats/onnx/export/fourier.h"
#include "formats/onnx/export/header.h"
#include "formats/onnx/export/quantized.h"
#include "formats/onnx/export/standard_ops.h"
#include "formats/onnx/export/whole_import.h"
#include "formats/onnx/number_formats.h"
#include "formats/onnx/untrained.h"
#include "ir/graph_state.h"
#include "ops/linear_algebra.h"
#include "ops/loops.h"

namespace cotan::onnx {
namespace {

using Key = std::vector<ValueId>;

Key key_of(const Sampled& value) {
  Key key;
  for (const Value& each : value) key.push_back(each.id());
  return key;
}

/// Throws `Unlike` unless all have the same inputs and outputs, and call the same imported models.
void require_same_outline(const std::vector<Graph>& graphs) {
  const auto outline = [](const Graph& graph) {
    Strings calls;
    for (const ImportRecord* record : records_of(graph))
      calls.push_back(fmt::format("{} {}", record->source->origin, record->source->graph.nodes.size()));
    return std::array{names_of(graph.inputs()), names_of(graph.outputs()), calls};
  };
  require_alike(
      graphs.size(), [&](size_t sample) { return outline(graphs[sample]) == outline(graphs[0]); },
      [] { return "its inputs, outputs and calls"; });
}

std::deque<Splice> make_splices(const std::vector<Graph>& graphs) {
  std::deque<Splice> splices;
  for (size_t call = 0; call < records_of(graphs[0]).size(); ++call) {
    std::vector<const ImportRecord*> records;
    for (const Graph& graph : graphs) records.push_back(records_of(graph)[call]);
    splices.emplace_back(records, graphs);
  }
  return splices;
}

/// Of all these ops the standard has the determinant, which needs only the matrices.
Written write_linear_algebra(const Export& op) {
  const auto* det = find_attributes<DetAttributes>(op.node());
  if (det && det->part == DetPart::Whole) return op.result(op.out.add("Det", {op.full(0)}));
  fail(ErrorKind::Unsupported, "the standard has no linear algebra but the value of det, and this is part of {}",
       builders_of(op.node().kind));
}

class Exporter {
 public:
  Exporter(const std::vector<Graph>& graphs, const Interface& interface)
      : graphs_(graphs),
        interface_(interface),
        splices_(make_splices(graphs)),
        model_(make_header(splices_, graphs[0].name())),
        out_(model_.graph, model_.opsets.at("")) {}

  Draft run() && {
    const Graph& graph = graphs_[0];
    for (const Graph::Input& input : graph.inputs())
      if (input.name != kSeedInput) add_input(input);
    std::vector<bool> is_free;  // an output may be an input, or repeat another
    for (const Graph::Output& output : graph.outputs()) is_free.push_back(out_.claim(output.name) == output.name);
    for (const Guard& guard : interface_.guards) add_guard(guard);
    bool keeps_an_output = false;
    for (size_t i = 0; i < is_free.size(); ++i) {
      const std::string& name = graph.outputs()[i].name;
      keeps_an_output = keeps_an_output || declared_in_file(&GraphDef::outputs, name, output(i));
      if (Splice* splice = home_of_output(i); splice && is_free[i]) splice->rename(name, name);
    }
    for (size_t i = 0; i < is_free.size(); ++i) add_output(i, is_free[i]);
    out_.apply_output_names();
    quantized_.add_opset(model_);
    if (splices_.size() == 1 && keeps_file_inputs_) splices_[0].copy_value_infos(model_.graph);
    if (has_new_layer_ && !keeps_an_output) drop_class_names(model_);
    return {std::move(model_), std::move(assumptions_)};
  }

 private:
  Sampled sample(const std::function<ValueId(const Graph&)>& find) const {
    Sampled value;
    for (const Graph& graph : graphs_) value.push_back(graph.value(find(graph)));
    return value;
  }

  /// The declaration that an imported file has for this value under this name.
  const ValueInfo* declared_in_file(std::vector<ValueInfo> GraphDef::* list, const std::string& name,
                                    const Sampled& value) const {
    for (const Splice& splice : splices_) {
      for (const ValueInfo& info : splice.file().graph.*list) {
        if (info.name == name && splice.has(name, value)) return &info;
      }
    }
    return nullptr;
  }

  /// The type that an imported file has for this value under this name, or else the value's own.
  ElementType file_type(const std::string& name, const Sampled& value) const {
    for (const Splice& splice : splices_) {
      if (const auto type = splice.narrow_type(name); type && splice.has(name, value)) return *type;
    }
    return to_element_type(value[0].dtype());
  }

  Sampled input(const std::string& name) const {
    return sample([&](const Graph& graph) { return find_source(graph, name).id(); });
  }

  void add_input(const Graph::Input& declared) {
    const Sampled value = input(declared.name);
    const Shapes shapes = shapes_of(value);
    const ValueInfo info{declared.name,
                         ValueInfo::Kind::Tensor,
                         file_type(declared.name, value),
                         {},
                         interface_.inputs.at(declared.name)};
    const ValueInfo* own = declared_in_file(&GraphDef::inputs, declared.name, value);
    const bool is_as_in_file = own && own->shape && to_string(*own->shape) == to_string(*info.shape);
    keeps_file_inputs_ = keeps_file_inputs_ && is_as_in_file;
    model_.graph.inputs.push_back(is_as_in_file ? *own : info);
    // An input that has an initializer is optional.
    if (declared.fill && std::ranges::none_of(*info.shape, &Dim::is_dynamic))
      out_.add_initializer(declared.name, Tensor::full(shapes[0], *declared.fill, value[0].dtype()));
    const std::string saved = out_.claim(declared.name);
    record(value, {is_narrow(info.type) ? out_.cast(saved, value[0].dtype()) : saved, shapes});
  }

  /// Passes the input through a reshape that fails unless the axis has the size that it may have.
  void add_guard(const Guard& guard) {
    const Sampled value = input(guard.place.input);
    const auto* partner = std::get_if<Guard::Place>(&guard.bound);
    out_.set_prefix(
        partner ? fmt::format("{}/axis_{}_must_be_that_of_{}/", guard.place.input, guard.place.axis, partner->input)
                : fmt::format("{}/axis_{}_must_be_at_most_{}/", guard.place.input, guard.place.axis,
                              std::get<int64_t>(guard.bound)));
    const std::string size = partner ? sizes_.size_of(partner->input, partner->axis)
                                     : out_.add("Min", {sizes_.size_of(guard.place.input, guard.place.axis),
                                                        out_.integers({std::get<int64_t>(guard.bound)})});
    // A 0 keeps an axis. In a shape made by Concat, runtimes would replace the one unknown entry by -1.
    Ints place(value[0].rank());
    place[guard.place.axis] = 1;
    const std::string shape = out_.add("Mul", {size, out_.integers(place)});
    record(value, {out_.add("Reshape", {full(value), shape}), shapes_of(value)});
  }

  Sampled output(size_t index) const {
    return sample([&](const Graph& graph) { return graph.outputs()[index].id; });
  }

  /// The call that has this output under its very name, computed by a node.
  Splice* home_of_output(size_t index) {
    const std::string& name = graphs_[0].outputs()[index].name;
    for (Splice& splice : splices_) {
      if (splice.has(name, output(index)) && splice.computes(name)) return &splice;
    }
    return nullptr;
  }

  void add_output(size_t index, bool is_free) {
    const std::string& name = graphs_[0].outputs()[index].name;
    const Sampled value = output(index);
    std::string saved;
    if (Splice* splice = home_of_output(index)) {
      for (const Sampled& source : sources_of(*splice, name)) write(source);
      saved = copy(*splice, name);
    } else {
      write(value);
      saved = full(value);
    }
    if (saved != name) {
      require(is_free, "output \"{}\" has the name of an input or of another output", name);
      out_.name_output(saved, name);
    }
    const ValueInfo* own = keeps_file_inputs_ ? declared_in_file(&GraphDef::outputs, name, value) : nullptr;
    model_.graph.outputs.push_back(own && own->shape ? *own : describe_output(name, value));
  }

  ValueInfo describe_output(const std::string& name, const Sampled& value) const {
    if (const auto dims = interface_.outputs.find(name); dims != interface_.outputs.end())
      return {name, ValueInfo::Kind::Tensor, file_type(name, value), {}, dims->second};
    const ValueInfo* noted = declared_in_file(&GraphDef::value_infos, name, value);
    return noted ? *noted : ValueInfo{name};
  }

  void record(const Sampled& value, Written written) {
    sizes_.offer(written.name, written.shapes);
    written_[key_of(value)] = std::move(written);
  }
  const std::string& full(const Sampled& value) {
    return expand(written_.at(key_of(value)), shapes_of(value), out_, sizes_);
  }

  static std::vector<Sampled> sources_of(const Splice& splice, const std::string& name) {
    std::vector<Sampled> sources;
    for (const std::string& source : splice.missing_sources(name)) {
      sources.push_back(splice.value_of(source));
      if (sources.back().empty())
        fail(ErrorKind::Unsupported, "input \"{}\" is optional or no plain tensor, and cannot be kept", source);
    }
    return sources;
  }

  /// The sources must have been written.
  std::string copy(Splice& splice, const std::string& name) {
    for (const std::string& source : splice.missing_sources(name)) {
      std::string saved = full(splice.value_of(source));
      if (const auto type = splice.narrow_type(source); type && !splice.initializer(source))
        saved = out_.add("Cast", {saved},
                         {integer_attribute("to", static_cast<int64_t>(*type)), integer_attribute("saturate", 0)});
      splice.rename(source, saved);
    }
    return splice.copy(name, out_);
  }

  /// The same, in the type that the value has here.
  std::string copy_for_others(Splice& splice, const std::string& name, DType dtype) {
    const std::string saved = copy(splice, name);
    return splice.narrow_type(name) ? out_.cast(saved, dtype) : saved;
  }

  void write_param(const Sampled& value) {
    const std::string& name = value[0].node().name;
    const Graph::Param& param = *find_param(graphs_[0], name);
    const Tensor& data = param.value;
    require(static_cast<bool>(data), "parameter \"{}\" has no value", name);
    require_alike(value, [&](const Value& each) { return each.shape() == value[0].shape(); });
    const auto has_it = [&](const Splice& splice) { return splice.has_parameter(name); };
    has_new_layer_ = has_new_layer_ || (value[0].rank() >= 2 && std::ranges::none_of(splices_, has_it));
    const std::string saved = out_.claim(name);
    out_.add_initializer(saved, data);
    if (!param.trainable) mark_untrained(model_.graph.initializers.back(), param.note);
    for (const Splice& splice : splices_) {
      if (const StoredTensor* own = splice.initializer(name)) (model_.graph.initializers.back() = *own).name = saved;
    }
    record(value, {saved, shapes_of(value)});
  }

  /// A file has no optional input that is fresh at each run, so it draws its seed.
  void write_seed(const Sampled& value) {
    constexpr double kSeeds = 1 << 24;  // as many as a float tells apart
    out_.set_prefix("random/");
    const AttributeList range{list_attribute("shape", {1}), real_attribute("high", kSeeds)};
    const std::string seed = out_.cast(out_.add("RandomUniform", {}, range), DType::I64);
    require(value[0].rank() == 0, "a model that is mapped over its seed cannot be saved");
    record(value, {out_.add("Squeeze", {seed}), shapes_of(value)});
  }

  /// The value's node in simpler ops, which are added to each sample's graph.
  const Sampled& lowered(const Sampled& value) {
    Key key = key_of(value);
    for (ValueId& id : key) id.result = 0;
    std::vector<Sampled>& results = lowered_[key];
    for (size_t i = results.empty() ? 0 : value.size(); i < value.size(); ++i) {
      Graph& graph = value[i].graph();
      const Node& node = value[i].node();
      const NameScope named(graph, node.name);
      const Values own = lower({graph, node, values_of(node.operands, graph), {value[i]}});
      results.resize(own.size());
      for (size_t result = 0; result < own.size(); ++result) results[result].push_back(own[result]);
    }
    return results[value[0].id().result];
  }

  void write_with(const std::function<Written(const Export&)>& writer, const Sampled& value,
                  const std::vector<Sampled>& operands) {
    const Node& node = value[0].node();
    Export op{out_, sizes_, value, operands};
    for (const Sampled& operand : operands) {
      const Written* written = op.operands.emplace_back(&written_.at(key_of(operand)));
      sizes_.offer(written->name, written->shapes);
    }
    out_.set_prefix(node.name.empty() ? "" : node.name.text() + "/");
    try {
      record(value, writer(op));
    } catch (const Error& error) {
      fail(error.kind(), "{}: {}", describe_node(node), error.what());
    }
    // ONNX Runtime fuses a transposed product with an Add, and in a subgraph then loses an operand.
    const auto is_product = [](const Sampled& operand) { return operand[0].node().kind == OpKind::MatMul; };
    if (is_in_body_ && node.kind == OpKind::Add && is_float(value[0].dtype()) &&
        std::ranges::any_of(operands, is_product))
      model_.graph.nodes.back().op_type = "Sum";
  }

  /// Nothing that a subgraph computes can be read outside it, so all that was learnt meanwhile is forgotten.
  GraphDef write_body(const std::vector<Sampled>& arguments, const std::vector<Sampled>& results) {
    const std::map<Key, Written> written = written_;
    const Sizes sizes = sizes_;
    std::vector<NodeDef> around = std::exchange(model_.graph.nodes, {});
    GraphDef body{.name = out_.claim("body")};
    for (const Sampled& argument : arguments) {
      body.inputs.push_back(declaration_of(out_.claim(body.name + "/input"), argument));
      record(argument, {body.inputs.back().name, shapes_of(argument)});
    }
    const bool was_in_body = std::exchange(is_in_body_, true);
    for (const Sampled& result : results) {
      write(result);
      body.outputs.push_back(declaration_of(out_.add("Identity", {full(result)}), result));
    }
    body.nodes = std::exchange(model_.graph.nodes, std::move(around));
    is_in_body_ = was_in_body;
    written_ = written;
    sizes_.go_back_to(sizes);
    return body;
  }

  void write_all_results(const Sampled& value, const std::vector<Sampled>& operands) {
    ControlExport op{out_, sizes_, value, operands, {}, std::bind_front(&Exporter::write_body, this)};
    for (const Sampled& operand : operands) op.operands.push_back(full(operand));
    for (uint32_t index = 0; const std::string& name : write_control(op)) {
      Sampled result;
      for (const Value& each : value) result.push_back(each.graph().value({each.id().node, index}));
      record(result, {name, shapes_of(result)});
      ++index;
    }
  }

  /// Writes the value if what it needs is written, and otherwise adds that to `pending`.
  void try_write(const Sampled& value, std::vector<Sampled>& pending) {
    const auto are_ready = [&](const std::vector<Sampled>& needs) {
      const size_t waiting = pending.size();
      std::copy_if(needs.rbegin(), needs.rend(), std::back_inserter(pending),
                   [&](const Sampled& need) { return !written_.contains(key_of(need)); });
      return pending.size() == waiting;
    };
    const auto write_as = [&](const Sampled& same) {
      if (are_ready({same})) record(value, written_.at(key_of(same)));
    };
    for (Splice& splice : splices_) {
      if (const std::string* name = splice.name_of(value)) {
        if (are_ready(sources_of(splice, *name)))
          record(value, {copy_for_others(splice, *name, value[0].dtype()), shapes_of(value)});
        return;
      }
      // An importer may have turned any size into a number.
      if (splice.has_built(value[0])) assumptions_.has_sizes = true;
    }
    if (const std::vector<Sampled> operands = operands_of_call(value); !operands.empty()) {
      if (are_ready(operands)) write_with(write_call, value, operands);
      return;
    }
    const auto [in_step, is_new] = aligned_.try_emplace(key_of(value));
    if (is_new) in_step->second = aligned(value);
    if (key_of(in_step->second) != in_step->first) return write_as(in_step->second);

    const std::vector<Sampled> operands = operands_of(value);
    if (is_new) sizes_.mention(shapes_of(value));
    if (value[0].node().kind == OpKind::Parameter) return write_param(value);
    if (value[0].node().kind == OpKind::Input && value[0].node().name == kSeedInput) return write_seed(value);
    if (is_empty(value)) return write_with(write_node, value, {});
    if (has_bodies(value[0].node())) {
      if (are_ready(operands)) write_all_results(value, operands);
      return;
    }
    if (is_linear_algebra(value[0].node().kind)) {
      if (are_ready({operands[0]})) write_with(write_linear_algebra, value, {operands[0]});
      return;
    }
    if (const size_t count = QuantizedWriter::operands_needed(value[0])) {
      const std::vector<Sampled> needed(operands.begin(), operands.begin() + count);
      if (are_ready(needed)) write_with([&](const Export& op) { return quantized_.write(op); }, value, needed);
      return;
    }
    const bool stays_whole = has_dynamic_length(value);
    const auto is_lowered = [&](const Value& each) { return !stays_whole && !is_standard(each, out_.opset()); };
    if (std::ranges::all_of(value, is_lowered)) return write_as(lowered(value));
    // A reshape can always be written as it is.
    if (value[0].node().kind != OpKind::Reshape)
      require_alike(value, [&](const Value& each) { return is_lowered(each) == is_lowered(value[0]); });
    if (are_ready(operands)) write_with(write_node, value, operands);
  }

  void write(const Sampled& wanted) {
    for (std::vector<Sampled> pending = {wanted}; !pending.empty();) {
      const Sampled value = pending.back();
      if (written_.contains(key_of(value))) {
        pending.pop_back();
      } else {
        try_write(value, pending);
      }
    }
  }

  const std::vector<Graph>& graphs_;
  const Interface& interface_;
  std::deque<Splice> splices_;
  Model model_;
  Assumptions assumptions_;
  Emitter out_;
  Sizes sizes_{out_, assumptions_};
  QuantizedWriter quantized_;
  std::map<Key, Written> written_;
  std::map<Key, Sampled> aligned_;
  std::map<Key, std::vector<Sampled>> lowered_;
  bool is_in_body_ = false;
  bool keeps_file_inputs_ = true;  ///< The imported file's annotations of shapes then still hold.
  bool has_new_layer_ = false;     ///< Whether a matrix or filter is written that no imported file has.
};

}  // namespace

Draft write_draft(const std::vector<Graph>& graphs, const Interface& interface) {
  require_same_outline(graphs);
  if (std::optional<Model> own = as_imported(graphs, interface)) return {std::move(*own)};
  return Exporter(graphs, interface).run();
}

}  // namespace cotan::onnx
