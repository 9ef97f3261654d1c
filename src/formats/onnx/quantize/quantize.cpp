// Quantizes an ONNX file: its nodes are copied, but for the layers, and what those no longer need is dropped.
#include <utility>

#include "cotan/onnx.h"
#include "cotan/output_files.h"
#include "formats/file.h"
#include "formats/onnx/export/samples.h"
#include "formats/onnx/quantize/calibrated.h"
#include "formats/onnx/quantize/sensitivity.h"
#include "formats/onnx/quantize/spelling.h"
#include "formats/onnx/writer.h"
#include "ir/fail.h"

namespace cotan {
namespace onnx {
namespace {

constexpr int64_t kBroadcastingOpset = 7, kDynamicOpset = 11;
constexpr int64_t kFreeInitializersIr = 4;  // before it, every initializer is an input too

std::shared_ptr<const Source> source_of(const Func& model) {
  Sampler sampler(model);
  const Graph outline = sampler.build_interface();
  const std::vector<const ImportRecord*> records = records_of(outline);
  if (records.empty()) fail(ErrorKind::BadFile, "{}", sampler.first_failure());
  return records[0]->source;
}

void require_floats(const GraphDef& main) {
  for_each_graph(main, [](const GraphDef& graph) {
    for (const NodeDef& node : graph.nodes) {
      for (const std::string_view word : {"uantize", "QLinear", "QGemm", "QAttention", "Integer", "NBits", "Bnb4"}) {
        require(node.op_type.find(word) == std::string::npos,
                "it is already quantized, as its {} \"{}\" shows; start from the float model", node.op_type,
                node.display_name());
      }
    }
  });
}

void require_work(const Layers& layers) {
  if (std::ranges::any_of(layers.all(), &Layer::matrix)) return;
  require(!layers.all().empty(), "it has nothing to quantize: no MatMul, Gemm, Conv or Gather reads stored floats");
  const Layer& first = layers.all().front();
  require(false, "it has nothing to quantize: node \"{}\" is left as it is because {}", first.node->display_name(),
          first.objection);
}

/// Drops the nodes, tensors and annotations that no output needs.
void remove_unused(GraphDef& graph) {
  std::unordered_set<std::string> needed, dropped;
  for (const ValueInfo& output : graph.outputs) needed.insert(output.name);
  const auto is_needed = [&](const std::string& name) { return needed.contains(name); };
  std::vector<NodeDef> kept;
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    if (std::ranges::none_of(node->outputs, is_needed)) continue;
    for_each_read(*node, [&](const std::string& name) { needed.insert(name); });
    kept.push_back(std::move(*node));
  }
  graph.nodes.assign(std::make_move_iterator(kept.rbegin()), std::make_move_iterator(kept.rend()));
  for (const StoredTensor& stored : graph.initializers)
    if (!is_needed(stored.name)) dropped.insert(stored.name);
  std::erase_if(graph.initializers, [&](const StoredTensor& stored) { return dropped.contains(stored.name); });
  std::erase_if(graph.inputs, [&](const ValueInfo& input) { return dropped.contains(input.name); });
  std::erase_if(graph.value_infos, [&](const ValueInfo& info) { return !is_needed(info.name); });
}

class Quantizer {
 public:
  Quantizer(const Source& source, Quantization quantization, bool is_calibrated)
      : source_(source),
        layers_(source, quantization, is_calibrated),
        out_(added_, source.file.opsets.contains("") ? source.file.opsets.at("") : 0),
        storage_(out_, quantization) {
    require_floats(source.graph);
    require_work(layers_);
    require_opset(kBroadcastingOpset, "quantizing", "");
    for_each_graph(source.graph, [&](const GraphDef& graph) { claim_names(graph); });
  }

  /// Gives the number of rows that it took.
  int64_t calibrate(const Func& model, const Feeds& data, const Session& session) {
    const Batches batches = make_batches(model, data, session);
    Ranges ranges;
    const auto observe = [&](Strings values) {
      std::erase_if(values, [&](const std::string& value) { return ranges.contains(value); });
      ranges.merge(observe_ranges(model, values, batches));
    };
    const Calibrated in_full(source_.graph, layers_, out_, storage_);
    const Sensitivity sensitivity(layers_, in_full);
    std::set<std::string> values = sensitivity.values();
    values.insert(in_full.observed().begin(), in_full.observed().end());
    observe({values.begin(), values.end()});
    for (const Layer* layer : sensitivity.layers_to_spare(model, data, session, ranges)) layers_.spare(*layer);

    calibrated_.emplace(source_.graph, layers_, out_, storage_);
    observe(calibrated_->observed());
    calibrated_->set_ranges(std::move(ranges));
    return batches.rows;
  }

  Model model() {
    Model model = source_.file;
    model.functions.clear();  // the source's graph has them inlined
    model.graph = rewritten(source_.graph);
    if (std::exchange(model.ir_version, std::max(model.ir_version, kFreeInitializersIr)) < kFreeInitializersIr) {
      for (const StoredTensor& stored : model.graph.initializers)
        std::erase_if(model.graph.inputs, [&](const ValueInfo& input) { return input.name == stored.name; });
    }
    std::ranges::move(added_.initializers, std::back_inserter(model.graph.initializers));
    for_each_graph(model.graph, [&](const GraphDef& graph) {
      for (const NodeDef& node : graph.nodes) model.opsets.emplace(node.domain, std::max<int64_t>(node.opset, 1));
    });
    return model;
  }

  std::vector<QuantizationReport::Layer> report() const {
    std::vector<QuantizationReport::Layer> rows;
    for (const Layer& layer : layers_.all()) {
      rows.push_back(
          {layer.node->display_name(), layer.node->op_type, layer.shape, storage_.format_of(layer), layer.objection});
    }
    return rows;
  }

 private:
  void require_opset(int64_t version, std::string_view what, std::string_view alternative) const {
    if (out_.opset() >= version) return;
    fail(ErrorKind::Unsupported, "{} needs opset {}, but it has {}; {}upgrade it with onnx.version_converter", what,
         version, out_.opset(), alternative);
  }

  void claim_names(const GraphDef& graph) {
    for (const auto* infos : {&graph.inputs, &graph.outputs, &graph.value_infos})
      for (const ValueInfo& info : *infos) out_.claim(info.name);
    for (const StoredTensor& stored : graph.initializers) out_.claim(stored.name);
    for (const NodeDef& node : graph.nodes) {
      out_.claim_node(node.name);
      for (const std::string& output : node.outputs) out_.claim(output);
    }
  }

  GraphDef rewritten(const GraphDef& graph) {
    GraphDef result = graph;
    result.nodes.clear();
    Spelling spelling(out_, storage_);
    for (const NodeDef& node : graph.nodes) {
      if (layers_.is_folded(node)) continue;
      out_.set_prefix(node.display_name() + "/");
      if (!(calibrated_ && calibrated_->rewrite(node))) {
        const Layer* layer = layers_.of(node);
        layer ? spell(*layer, spelling) : copy(node);
      }
      std::ranges::move(std::exchange(added_.nodes, {}), std::back_inserter(result.nodes));
    }
    remove_unused(result);
    return result;
  }

  void copy(const NodeDef& original) {
    NodeDef node = original;
    for (size_t i = 0; i < node.attributes.size(); ++i)
      for (size_t j = 0; j < node.attributes[i].graphs.size(); ++j)
        node.attributes[i].graphs[j] = rewritten(original.attributes[i].graphs[j]);
    added_.nodes.push_back(std::move(node));
  }

  void spell(const Layer& layer, Spelling& spelling) {
    if (!storage_.is_in_groups(layer) && layer.kind != Layer::Kind::Table)
      require_opset(kDynamicOpset, "dynamic int8", calibrated_ ? "" : "give data to calibrate on, or ");
    storage_.is_in_groups(layer) ? spelling.in_groups(layer) : spelling.in_bytes(layer);
    added_.nodes.back().outputs[0] = layer.output;
  }

  const Source& source_;
  Layers layers_;
  GraphDef added_;  ///< The new initializers, and the nodes for the one that is being rewritten.
  Emitter out_;
  Storage storage_;
  std::optional<Calibrated> calibrated_;
};

uint64_t bytes_on_disk(const std::filesystem::path& model) {
  uint64_t bytes = 0;
  std::set<std::filesystem::path> files{model};
  for (const std::filesystem::path& data : external_data_of(model)) files.insert(weakly_canonical(data));
  for (const std::filesystem::path& file : files) bytes += stamp_of(file).value_or(FileStamp()).size;
  return bytes;
}

}  // namespace
}  // namespace onnx

QuantizationReport quantize_onnx(const std::filesystem::path& model, const std::filesystem::path& output,
                                 Quantization quantization, const QuantizeOptions& options) {
  std::error_code unless_both_exist;
  require(!std::filesystem::equivalent(model, output, unless_both_exist),
          "cannot quantize {} over itself, since the float weights would be lost; name another file", model.string());
  check_output(output, {FileKind::Model});
  const Func original = load_onnx(model);
  QuantizationReport report{.bytes_before = onnx::bytes_on_disk(model)};
  onnx::Batches trials;
  onnx::Model quantized;
  try {
    const std::shared_ptr<const onnx::Source> source = onnx::source_of(original);
    const bool is_calibrated = quantization == Quantization::Int8 && !options.data.empty();
    onnx::Quantizer quantizer(*source, quantization, is_calibrated);
    trials = onnx::make_batches(original, options.inputs.empty() ? options.data : options.inputs, options.session);
    if (!trials.feeds.empty()) original.run_on(trials.session, trials.feeds[0]);  // wrong inputs fail before the save
    if (is_calibrated) report.calibrated_rows = quantizer.calibrate(original, options.data, options.session);
    quantized = quantizer.model();
    report.layers = quantizer.report();
  } catch (const Error& error) {
    fail(error.kind(), "cannot quantize {}: {}", model.string(), error.what());
  }
  onnx::write_model(std::exchange(quantized, {}), output.string());
  report.bytes_after = onnx::bytes_on_disk(output);
  report.measured_rows = trials.rows;
  if (!trials.feeds.empty()) report.outputs = onnx::compare_outputs(load_onnx(output), original, trials);
  return report;
}

}  // namespace cotan
