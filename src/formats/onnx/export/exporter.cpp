// Walks the samples' graphs back from their outputs. Each value is copied from the file that it came from, written as
// a standard op, or rewritten in simpler ops that are then written in turn.
#include "formats/onnx/export/exporter.h"

#include "formats/onnx/export/splice.h"
#include "formats/onnx/export/standard_ops.h"
#include "formats/onnx/untrained.h"
#include "ir/graph_state.h"
#include "transforms/passes.h"

namespace cotan::onnx {
namespace {

constexpr int64_t kOpset = 20;  // the first with Gelu; ONNX Runtime has had it since 1.17
constexpr int64_t kIrVersion = 9;
constexpr int64_t kIrWithoutListedInitializers = 4;

using Key = std::vector<ValueId>;

Key key_of(const Sampled& value) {
  Key key;
  for (const Value& each : value) key.push_back(each.id());
  return key;
}

[[noreturn]] void fail_on_structure(const std::string& what) {
  fail(ErrorKind::Unsupported,
       "{}: the model builds other nodes for other sizes of its dynamic axes; fix the sizes first, with `graph(feeds)` "
       "or --shape",
       what);
}

/// Thrown where only the large sample's constants were too large to fold, so that it cannot be compared.
struct LargeSampleDiffers {};

bool is_made_up(const Value& value) {
  return value.node().kind >= OpKind::Constant && value.node().kind <= OpKind::Iota;
}

/// Simplifying folds constants only up to some size, so a value may be one node in some samples and many in others.
bool is_partly_folded(const Sampled& value) {
  const size_t count = std::count_if(value.begin(), value.end(), is_made_up);
  return count > 0 && count < value.size();
}

std::vector<const ImportRecord*> records_of(const Graph& graph) {
  std::vector<const ImportRecord*> records;
  for (const std::any& annotation : state_of(graph).annotations) {
    if (const auto* record = std::any_cast<ImportRecord>(&annotation)) records.push_back(record);
  }
  return records;
}

bool is_imported_input(const Graph& graph, const std::string& name) {
  const ValueId id = find_source(graph, name).id();
  for (const ImportRecord* record : records_of(graph)) {
    for (const ValueInfo& input : record->source->graph.inputs) {
      const auto found = record->values.find(input.name);
      if (found != record->values.end() && found->second == id) return true;
    }
  }
  return false;
}

/// Whether the graph is one imported model, with its own inputs and outputs.
bool is_whole_import(const Graph& graph) {
  const std::vector<const ImportRecord*> records = records_of(graph);
  if (records.size() != 1 || records[0]->first_node != 0) return false;
  const ImportRecord& record = *records[0];
  const auto is_same = [&](const Graph::Output& output, const ValueInfo& own) {
    return output.name == own.name && record.values.at(own.name) == output.id;
  };
  const std::vector<ValueInfo>& outputs = record.source->graph.outputs;
  return record.end_node == graph.nodes().size() &&
         std::equal(graph.outputs().begin(), graph.outputs().end(), outputs.begin(), outputs.end(), is_same);
}

class Exporter {
 public:
  explicit Exporter(const Samples& samples)
      : samples_(samples),
        splices_(make_splices(samples)),
        model_(make_header()),
        out_(model_.graph, model_.opsets.at("")) {}

  Model run() && {
    const Graph& graph = samples_.graphs[0];
    for (const Graph::Input& input : graph.inputs()) add_input(input);
    std::vector<bool> is_free;  // an output may be an input, or repeat another
    for (const Graph::Output& output : graph.outputs()) is_free.push_back(out_.claim(output.name) == output.name);
    for (size_t i = 0; i < is_free.size(); ++i) {
      if (Splice* splice = home_of_output(i); splice && is_free[i])
        splice->rename(graph.outputs()[i].name, graph.outputs()[i].name);
    }
    for (size_t i = 0; i < is_free.size(); ++i) add_output(i, is_free[i]);
    out_.apply_output_names();
    if (splices_.size() == 1 && keeps_file_inputs_) splices_[0].copy_value_infos(model_.graph);
    return std::move(model_);
  }

 private:
  static std::deque<Splice> make_splices(const Samples& samples) {
    std::vector<std::vector<const ImportRecord*>> calls(records_of(samples.graphs[0]).size());
    for (const Graph& graph : samples.graphs) {
      const std::vector<const ImportRecord*> records = records_of(graph);
      if (records.size() != calls.size() || graph.outputs().size() != samples.graphs[0].outputs().size())
        fail_on_structure(graph.name());
      for (size_t i = 0; i < calls.size(); ++i) calls[i].push_back(records[i]);
    }
    std::deque<Splice> splices;
    for (const auto& records : calls) splices.emplace_back(records, samples);
    return splices;
  }

  /// Everything but the graph's contents.
  Model make_header() const {
    Model model{.ir_version = kIrVersion, .producer = "cotan", .graph = {.name = samples_.graphs[0].name()}};
    if (!splices_.empty()) {
      const Model& first = splices_[0].file();
      model = {.producer = first.producer,
               .graph = {.name = first.graph.name, .other_fields = first.graph.other_fields},
               .other_fields = first.other_fields};
    }
    for (const Splice& splice : splices_) {
      model.ir_version = std::max({model.ir_version, splice.file().ir_version, kIrWithoutListedInitializers});
      for (const auto& [domain, version] : splice.file().opsets) {
        const int64_t settled = model.opsets.emplace(domain, version).first->second;
        if (settled != version) fail(ErrorKind::Unsupported, "it joins models of opsets {} and {}", settled, version);
      }
      for (const FunctionDef& function : splice.file().functions) add_function(model, function);
    }
    model.opsets.emplace("", kOpset);
    return model;
  }

  static void add_function(Model& model, const FunctionDef& function) {
    for (const FunctionDef& other : model.functions) {
      if (other.encoded == function.encoded) return;
      if (other.name == function.name && other.domain == function.domain && other.overload == function.overload) {
        fail(ErrorKind::Unsupported, "it joins models with different functions called \"{}\"", function.name);
      }
    }
    model.functions.push_back(function);
  }

  Sampled sample(const std::function<ValueId(const Graph&)>& find) const {
    Sampled value;
    for (const Graph& graph : samples_.graphs) value.push_back(graph.value(find(graph)));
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

  /// An axis that varies takes the name of the input's axis that varies alike.
  ValueInfo describe(const std::string& name, const Sampled& value) const {
    ValueInfo info{name, ValueInfo::Kind::Tensor, to_element_type(value[0].dtype()), Dims()};
    for (int64_t axis = 0; axis < value[0].rank(); ++axis) {
      const Series sizes = series_of(shapes_of(value), axis);
      const auto named = axis_names_.find(sizes);
      info.shape->push_back(is_constant(sizes) ? Dim(sizes[0]) : Dim(named == axis_names_.end() ? "" : named->second));
    }
    return info;
  }

  void add_input(const Graph::Input& input) {
    const Sampled value = sample([&](const Graph& graph) { return find_source(graph, input.name).id(); });
    const Shapes shapes = shapes_of(value);
    ValueInfo info = describe(input.name, value);
    for (const InputSpec& spec : samples_.inputs) {
      if (spec.name == input.name && !input.fill) info.shape = spec.shape;
    }
    for (int64_t axis = 0; axis < value[0].rank(); ++axis) {
      // Only an imported file's own nodes are known to work at other sizes of an axis that the samples did not vary.
      if (splices_.empty() && is_constant(series_of(shapes, axis))) (*info.shape)[axis] = shapes[0][axis];
      // Axes that the samples cannot tell apart leave each other unnamed.
      const std::string& name = (*info.shape)[axis].name;
      if (auto [entry, is_new] = axis_names_.emplace(series_of(shapes, axis), name); entry->second != name)
        entry->second.clear();
    }
    const ValueInfo* own = declared_in_file(&GraphDef::inputs, input.name, value);
    const bool is_as_in_file = own && own->shape && to_string(*own->shape) == to_string(*info.shape);
    keeps_file_inputs_ = keeps_file_inputs_ && is_as_in_file;
    model_.graph.inputs.push_back(is_as_in_file ? *own : info);
    // An input that has an initializer is optional.
    if (input.fill && is_constant(shapes))
      out_.add_initializer(input.name, Tensor::full(shapes[0], *input.fill, value[0].dtype()));
    record(value, {out_.claim(input.name), shapes});
  }

  Sampled output(size_t index) const {
    return sample([&](const Graph& graph) { return graph.outputs()[index].id; });
  }

  /// The call that has this output under its very name, computed by a node.
  Splice* home_of_output(size_t index) {
    const std::string& name = samples_.graphs[0].outputs()[index].name;
    for (Splice& splice : splices_) {
      if (splice.has(name, output(index)) && splice.computes(name)) return &splice;
    }
    return nullptr;
  }

  void add_output(size_t index, bool is_free) {
    const std::string& name = samples_.graphs[0].outputs()[index].name;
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
    model_.graph.outputs.push_back(own && own->shape ? *own : describe(name, value));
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
      if (sources.back().empty()) fail(ErrorKind::Unsupported, "the optional input \"{}\" cannot be kept", source);
    }
    return sources;
  }

  /// The sources must have been written.
  std::string copy(Splice& splice, const std::string& name) {
    for (const std::string& source : splice.missing_sources(name)) splice.rename(source, full(splice.value_of(source)));
    return splice.copy(name, out_);
  }

  void write_param(const Sampled& value) {
    const std::string& name = value[0].node().name;
    const Graph::Param& param = *find_param(samples_.graphs[0], name);
    const Tensor& data = param.value;
    require(static_cast<bool>(data), "parameter \"{}\" has no value", name);
    if (!is_constant(shapes_of(value))) fail_on_structure(describe_node(value[0].node()));
    const std::string saved = out_.claim(name);
    out_.add_initializer(saved, data);
    if (!param.trainable) mark_untrained(model_.graph.initializers.back(), param.note);
    for (const Splice& splice : splices_) {
      if (const StoredTensor* own = splice.initializer(name)) (model_.graph.initializers.back() = *own).name = saved;
    }
    record(value, {saved, shapes_of(value)});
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

  static std::vector<Sampled> operands_of(const Sampled& value) {
    const Node& first = value[0].node();
    std::vector<Sampled> operands(first.operands.size());
    for (const Value& each : value) {
      const Node& node = each.node();
      const bool is_alike = node.kind == first.kind || (is_made_up(each) && is_made_up(value[0]));
      const bool is_same_source = first.kind > OpKind::Parameter || node.name == first.name;
      if (!is_alike || !is_same_source || node.operands.size() != operands.size() || each.rank() != value[0].rank() ||
          each.id().result != value[0].id().result) {
        fail_on_structure(describe_node(first));
      }
      for (size_t i = 0; i < operands.size(); ++i) operands[i].push_back(each.graph().value(node.operands[i]));
    }
    return operands;
  }

  void write_standard(const Sampled& value, const std::vector<Sampled>& operands) {
    const Node& node = value[0].node();
    Export op{out_, sizes_, value};
    for (const Sampled& operand : operands) {
      const Written* written = op.operands.emplace_back(&written_.at(key_of(operand)));
      sizes_.offer(written->name, written->shapes);
    }
    out_.set_prefix(node.name.empty() ? "" : node.name + "/");
    try {
      record(value, write_node(op));
    } catch (const Error& error) {
      fail(error.kind(), "{}: {}", describe_node(node), error.what());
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
    for (Splice& splice : splices_) {
      const std::string* name = splice.name_of(value);
      if (!name) continue;
      if (are_ready(sources_of(splice, *name))) record(value, {copy(splice, *name), shapes_of(value)});
      return;
    }
    if (is_partly_folded(value)) {
      if (samples_.ends_with_large) throw LargeSampleDiffers();
      const auto is_computed = [](const Value& each) { return !constant_value(each); };
      if (std::none_of(value.begin(), value.end(), is_computed)) return write_standard(value, {});
    }
    const std::vector<Sampled> operands = operands_of(value);
    if (value[0].node().kind == OpKind::Parameter) return write_param(value);
    if (is_empty(value)) return write_standard(value, {});
    const auto is_lowered = [&](const Value& each) { return !is_standard(each, out_.opset()); };
    if (std::all_of(value.begin(), value.end(), is_lowered)) {
      const Sampled& simpler = lowered(value);
      if (are_ready({simpler})) record(value, written_.at(key_of(simpler)));
    } else if (std::any_of(value.begin(), value.end(), is_lowered) && value[0].node().kind != OpKind::Reshape) {
      fail_on_structure(describe_node(value[0].node()));
    } else if (are_ready(operands)) {
      write_standard(value, operands);
    }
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

  const Samples& samples_;
  std::deque<Splice> splices_;
  Model model_;
  Emitter out_;
  Sizes sizes_{out_};
  std::map<Key, Written> written_;
  std::map<Key, std::vector<Sampled>> lowered_;
  std::map<Series, std::string> axis_names_;
  bool keeps_file_inputs_ = true;  ///< The imported file's annotations of shapes then still hold.
};

}  // namespace

Model to_model(Samples samples) {
  const Graph& graph = samples.graphs[0];
  require(!graph.outputs().empty(), "it has no outputs");
  if (!graph.updates().empty()) fail(ErrorKind::Unsupported, "it updates parameters, and an ONNX model has no state");
  if (std::all_of(samples.graphs.begin(), samples.graphs.end(), is_whole_import)) {
    return with_new_weights(*records_of(graph)[0]->source, graph);
  }
  if (samples.is_interface_only) {
    fail(ErrorKind::Unsupported,
         "it does not build at any of the sizes tried; fix the sizes first, with `graph(feeds)` or --shape");
  }
  for (const std::string& input : samples.decisive_inputs) {
    // An imported file's own nodes make such a decision again when they run.
    if (is_imported_input(graph, input)) continue;
    fail(ErrorKind::Unsupported, "the values of input \"{}\" decide a shape or a branch; save `graph(feeds)` instead",
         input);
  }
  try {
    return Exporter(samples).run();
  } catch (const LargeSampleDiffers&) {
    samples.graphs.pop_back();
    samples.ends_with_large = false;
    return Exporter(samples).run();
  }
}

}  // namespace cotan::onnx
