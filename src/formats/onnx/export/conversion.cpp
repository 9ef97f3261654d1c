// An imported model that was only cut or given a head is written from one build, in ops that need no sizes. Any other
// builder may do anything with its sizes, so its file is fitted to samples and checked against more.
#include "formats/onnx/export/conversion.h"

#include "formats/onnx/export/exporter.h"
#include "formats/onnx/export/fitting.h"
#include "formats/onnx/export/whole_import.h"
#include "ir/fail.h"
#include "ir/graph_state.h"
#include "ops/building.h"
#include "ops/guard.h"
#include "ops/open_sizes.h"

namespace cotan::onnx {
namespace {

constexpr int64_t kLongestDescribed = 1 << 17;

[[noreturn]] void fail_for_computed_shapes() {
  fail(
      ErrorKind::Unsupported,
      "its shapes or branches depend on its data, and cotan's own ops are written for known shapes. So such a model is "
      "saved only if it was imported, and at most tuned, cut or given a new head: not at fixed sizes, and not as a "
      "gradient");
}

void check_savable(const Graph& graph) {
  require(!graph.outputs().empty(), "it has no outputs");
  if (!graph.updates().empty()) fail(ErrorKind::Unsupported, "it updates parameters, and an ONNX model has no state");
  if (std::ranges::any_of(graph.nodes(), ends_stage)) fail_for_computed_shapes();
}

/// Passes each output through an index that is out of range unless the inputs decide as they did for the builder. An
/// imported file's own nodes decide again instead.
void add_checks_of_reads(Graph& graph) {
  const std::vector<const ImportRecord*> records = records_of(graph);
  const NameScope scope(graph, "inputs_must_decide_as_when_saved");
  Value departures;
  for (size_t index = 0, count = graph.nodes().size(); index < count; ++index) {
    const auto has_built = [&](const ImportRecord* each) {
      return index >= each->first_node && index < each->end_node;
    };
    if (graph.nodes()[index].kind == OpKind::Guard && std::ranges::none_of(records, has_built))
      departures = add_optional(departures, departs_from(graph.nodes()[index], graph));
  }
  if (!departures) return;
  for (Graph::Output& output : state_of(graph).frames[0].outputs) {
    const Value y = graph.value(output.id), row = reshape_to(y, {1, y.shape().element_count()});
    output.id = reshape_to(gather(row, departures), y.shape()).id();
  }
}

/// Whether no builder had a hand in it but an imported model's, and wrappers that need no sizes.
bool is_size_free(const Graph& graph) {
  const std::vector<const ImportRecord*> records = records_of(graph);
  std::set<size_t> depths;
  for (const std::any& annotation : state_of(graph).annotations) {
    if (const auto* wrapper = std::any_cast<SizeFreeWrapper>(&annotation)) depths.insert(wrapper->callers);
  }
  size_t depth = 1;  // the sampler's own call
  while (depths.contains(depth)) ++depth;
  return records.size() == 1 && records[0]->callers == depth;
}

bool is_imported_input(const Graph& graph, const std::string& name) {
  const ValueId id = find_source(graph, name).id();
  for (const ImportRecord* record : records_of(graph)) {
    for (const ValueInfo& input : record->source->graph.inputs) {
      if (record->values.find(input.name) == id) return true;
    }
  }
  return false;
}

void check_decisions(Sampler& sampler, const Sample& base) {
  for (const std::string& input : sampler.decisive_inputs()) {
    // An imported file's own nodes make such a decision again when they run.
    if (is_imported_input(base.graph, input)) continue;
    sampler.build(base.sizes, /*decisive_value=*/1);  // at 0 there may have been nothing to count
    if (sampler.has_guessed()) fail_for_computed_shapes();
    fail(ErrorKind::Unsupported, "the values of input \"{}\" decide a shape or a branch; save `graph(feeds)` instead",
         input);
  }
}

/// Nothing if it needs sizes after all, as when a head's features lie within one of the file's ops.
std::optional<Model> write_size_free(Sampler& sampler, const Domain& domain) {
  if (!is_size_free(domain.base.graph)) return std::nullopt;
  // These samples serve only to tell which of the outputs' axes are dynamic.
  const Samples far = Probes(sampler, domain).far(kLongestDescribed);
  std::vector<const Sample*> samples = {&domain.base};
  for (const Sample& sample : far) samples.push_back(&sample);
  Interface interface = declared_interface(sampler);
  describe_results(interface, sampler, samples);
  const OpenSizes open;
  Draft draft = write_draft({domain.base.graph}, interface);
  return draft.assumptions.has_sizes ? std::nullopt : std::optional(std::move(draft.model));
}

}  // namespace

Model to_model(const Graph& graph) {
  check_savable(graph);
  std::vector<Graph> checked = {graph};
  add_checks_of_reads(checked[0]);
  return write_draft(checked, fixed_interface(graph)).model;
}

Model to_model(const Func& model) {
  Sampler sampler(model);
  // Names alone settle a file that has only new weights, however odd the sizes that it accepts.
  const Graph outline = sampler.build_interface();
  const bool has_outline = !outline.outputs().empty() && is_size_free(outline);
  if (has_outline && is_whole_import(outline)) return write_draft({outline}, {}).model;

  const std::vector<const ImportRecord*> records = records_of(outline);
  const std::optional<Domain> domain =
      find_domain(sampler, records.empty() ? AcceptedShapes::Shapes() : records[0]->source->accepted.get());
  // They settle a cut too, but for the types of its outputs.
  if ((!domain || sampler.has_guessed()) && (has_outline || is_whole_import(outline)))
    return write_draft({outline}, declared_interface(sampler)).model;
  if (!domain && sampler.has_guessed()) fail_for_computed_shapes();
  if (!domain)
    fail_for_dynamic_axes(fmt::format("it does not build at any of the sizes tried ({})", sampler.first_failure()));
  const Graph& graph = domain->base.graph;
  check_savable(graph);
  check_decisions(sampler, domain->base);
  if (sampler.axes().empty() && sampler.decisive_inputs().empty() && !sampler.has_guessed()) return to_model(graph);
  if (std::optional<Model> exact = write_size_free(sampler, *domain)) return std::move(*exact);
  if (sampler.has_guessed()) fail_for_computed_shapes();
  Model fitted = fit_and_check(sampler, *domain);
  // It may have asked for a value only at other sizes.
  check_decisions(sampler, domain->base);
  if (sampler.has_guessed()) fail_for_computed_shapes();
  return fitted;
}

}  // namespace cotan::onnx
