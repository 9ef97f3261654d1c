// Decides what becomes of each tensor that a file stores: a weight, a parameter that is not trained, or a constant.
#include "formats/onnx/import/weights.h"

#include <cstring>
#include <set>

#include "formats/onnx/import/prepare.h"
#include "formats/onnx/import/roles.h"
#include "formats/onnx/import/sharing.h"
#include "formats/onnx/import/tensor_patterns.h"
#include "formats/onnx/number_formats.h"
#include "formats/onnx/untrained.h"
#include "ir/fail.h"
#include "ir/format.h"
#include "ir/stowage.h"

namespace cotan::onnx {
namespace {

/// Smaller tensors that never meet the data may decide a shape, as Resize's scales do, and so must be constants.
constexpr int64_t kMaxShapeElements = 2 * kMaxRank;
constexpr size_t kMostAliased = 256;  // readers of one tensor

struct Candidate {
  const std::string* name;
  StoredTensor* tensor;
  bool is_initializer;
};

struct Verdict {
  ParamOptions options;
  bool is_parameter = true;
  bool is_worth_telling = false;  ///< A constant that its author gave a name, and so may expect to be trained.
};

Strings aliases_of(const std::string& name, const std::vector<Use>& meetings, const Flow& flow) {
  Strings aliases;
  const auto add = [&](const std::string& alias) {
    if (!alias.empty() && std::find(aliases.begin(), aliases.end(), alias) == aliases.end()) aliases.push_back(alias);
  };
  for (const Use& use : std::span(meetings).first(std::min(meetings.size(), kMostAliased))) {
    add(use.node->name);
    add(module_path(*use.node));
  }
  // An exporter that merges equal tensors leaves the names that it dropped on Identity nodes.
  for (const Use& use : flow.uses(name)) {
    if (use.node->op_type == "Identity") add(use.node->outputs[0]);
  }
  return aliases;
}

/// Whether a tensor that is not trained is better off as a constant. A parameter can be trained on request, and what is
/// computed from it is shared by all signatures. But only a constant can size a shape, or let a causal mask, an
/// attention's scale or a norm without weights be recognised.
bool is_better_constant(const Candidate& candidate, const Subject& subject, std::string_view reason, const Flow& flow) {
  const Tensor& value = subject.value;
  const auto is_among = [&](std::initializer_list<std::string_view> reasons) {
    return std::ranges::find(reasons, reason) != reasons.end();
  };
  if (is_among({kStatistics, kStandardises, kBuffer})) return false;
  if (reason == kSetting && is_folded(subject.name) && is_uniform(value)) return true;  // the ones under a causal mask
  if (reason == kSetting || reason == kUnused)
    return !candidate.is_initializer || value.element_count() <= kMaxShapeElements;
  if (value.element_count() <= 1) {
    const auto is_folded_into_layer = [&](const Use& use) {
      return is_layer(*use.node) && flow.stored(use.operand()) != &value;
    };
    return !std::ranges::all_of(subject.meetings, is_folded_into_layer);
  }
  const bool is_anonymous = !candidate.is_initializer || is_folded(subject.name);
  if (reason == kMask) return is_anonymous && is_mask(value);
  return is_among({kFiller, kInitialState, kQuantization}) &&
         (is_uniform(value) ? is_anonymous : !candidate.is_initializer);
}

class Judge {
 public:
  /// `graph` is the file's, with its functions inlined, and `separations` have been made in both.
  Judge(const Model& file, GraphDef& graph, std::span<const Separation> separations)
      : flow_(graph), provenances_(file), roles_(graph, flow_, provenances_) {
    for (const Separation& each : separations) parted_.insert({each.name, each.original});
  }

  const Flow& flow() const { return flow_; }

  Verdict verdict(const Candidate& candidate) const {
    const Tensor& value = candidate.tensor->value;
    const Subject subject{*candidate.name, value, provenance_of(candidate), roles_.meetings(*candidate.name)};
    Verdict verdict{{.trainable = false, .aliases = aliases_of(*candidate.name, subject.meetings, flow_)}};
    if (const std::optional<std::string> note = untrained_note(*candidate.tensor)) {
      verdict.options.note = *note;
    } else if (!is_float(value.dtype())) {
      verdict.options.note = "integer weights";
      verdict.is_parameter =
          !subject.meetings.empty() && stated_shape(*candidate.tensor).element_count() > kMaxShapeElements;
    } else if (value.element_count() == 0) {
      verdict.is_parameter = false;
    } else if (const std::string_view reason = roles_.objection(subject); !reason.empty()) {
      verdict.options.note = reason;
      verdict.is_parameter = !is_better_constant(candidate, subject, reason, flow_);
      verdict.is_worth_telling = subject.provenance >= Provenance::Named && reason != kUnused;
    } else if (value.element_count() > 1 && provenances_.is_traced(subject.name, subject.provenance)) {
      verdict.options.note = kBuffer;
    } else {
      verdict.options.trainable = true;
    }
    return verdict;
  }

 private:
  /// The exporter merges a parameter with the buffers and constants that equal it, so its list does not speak for all
  /// the readers of an evenly filled tensor.
  Provenance provenance_of(const Candidate& candidate) const {
    const std::string& name = *candidate.name;
    const Provenance provenance = provenances_.of(name, candidate.is_initializer);
    const bool is_even = is_uniform(candidate.tensor->value);
    if (provenance == Provenance::Generated && !is_even) return provenances_.of_sources(name);
    if (provenance != Provenance::Parameter) return provenance;
    const bool may_be_merged = parted_.contains(name) || (is_even && flow_.uses(name).size() > 1);
    return may_be_merged ? Provenance::Attribute : provenance;
  }

  const Flow flow_;
  const Provenances provenances_;
  const Roles roles_;
  std::set<std::string_view> parted_;
};

std::vector<Candidate> stored_in(GraphDef& graph) {
  std::vector<Candidate> candidates;
  for_each_stored(graph, [&](const std::string& name, StoredTensor& tensor) {
    candidates.push_back({&name, &tensor, &name == &tensor.name});
  });
  return candidates;
}

/// Moves the copies out of `parameters`. A name that the user asked for is the one that stays.
void tie_copies(Source& source, std::vector<Weight> weights, const Flow& flow,
                const std::set<std::string_view>& forced) {
  std::ranges::stable_partition(weights,
                                [&](const Weight& weight) { return forced.contains(weight.tensor->parameter); });
  for (const Tie& tie : find_ties(weights, flow)) {
    if (auto entry = source.parameters.extract(tie.name)) source.tied.push_back({tie, std::move(entry.mapped())});
  }
}

void check_names(const Strings& trainable, const std::vector<Candidate>& candidates, const GraphDef& graph) {
  if (trainable.empty()) return;
  Strings known;
  for (const ValueInfo& input : graph.inputs) known.push_back(input.name);
  for (const Candidate& candidate : candidates) {
    if (is_float(candidate.tensor->value.dtype())) known.push_back(candidate.tensor->parameter);
  }
  const std::set<std::string_view> lookup(known.begin(), known.end());
  for (const std::string& name : trainable) {
    require(lookup.contains(name), "\"{}\" is not an input or a stored float tensor; {}", name, suggest(name, known));
  }
}

}  // namespace

/// Constants are merged too, and must stay one. What a tensor stands for shows only once it is apart, so that is tried.
void separate_weights(Source& source) {
  const std::vector<Separation> tried = find_merged(source.file);
  if (tried.empty()) return;
  Model trial = source.file;
  separate(trial.graph, tried);
  std::map<std::string_view, std::string> originals;
  for (const Separation& each : tried) originals[each.name] = originals[each.original] = each.original;

  GraphDef graph = inline_functions(trial);
  const Judge judge(trial, graph, tried);
  std::set<std::string> changing;
  for (const Candidate& candidate : stored_in(graph)) {
    const auto original = originals.find(*candidate.name);
    if (original == originals.end() || changing.contains(original->second)) continue;
    const ParamOptions options = judge.verdict(candidate).options;
    if (options.trainable || options.note == kStatistics) changing.insert(original->second);
  }
  std::ranges::copy_if(tried, std::back_inserter(source.separations),
                       [&](const Separation& each) { return changing.contains(each.original); });
  separate(source.file.graph, source.separations);
}

void name_parameters(GraphDef& graph) {
  std::unordered_set<std::string> taken;
  for_each_stored(graph, [&](const std::string& name, StoredTensor& tensor) {
    const DType dtype = tensor.value.dtype();
    // Quantized weights are parameters too, so that what is computed from them is shared by all signatures.
    if (!tensor.value || !(is_float(dtype) || dtype == DType::I8 || dtype == DType::U8)) return;
    tensor.parameter = name;
    while (tensor.parameter.empty() || !taken.insert(tensor.parameter).second) {
      tensor.parameter = fmt::format("{}#{}", tensor.parameter, taken.size());
    }
  });
}

void choose_weights(Source& source, const Strings& trainable) {
  const Judge judge(source.file, source.graph, source.separations);
  std::vector<Candidate> candidates = stored_in(source.graph);
  std::erase_if(candidates, [](const Candidate& candidate) { return candidate.tensor->parameter.empty(); });
  check_names(trainable, candidates, source.graph);

  const std::set<std::string_view> forced(trainable.begin(), trainable.end());
  std::vector<Weight> weights;
  for (const Candidate& candidate : candidates) {
    std::string& name = candidate.tensor->parameter;
    Verdict verdict = judge.verdict(candidate);
    if (verdict.options.trainable) weights.push_back({*candidate.name, candidate.tensor});
    if (forced.contains(name)) verdict = {{.aliases = verdict.options.aliases}};
    if (verdict.is_parameter) {
      source.parameters[name] = std::move(verdict.options);
      source.weights.push_back(candidate.tensor);
      continue;
    }
    if (verdict.is_worth_telling) source.constants[name] = verdict.options.note;
    name.clear();
  }
  tie_copies(source, std::move(weights), judge.flow(), forced);
}

void allow_stowing(Source& source) {
  std::map<std::string_view, Tensor> values;
  for (const StoredTensor* weight : source.weights) {
    Stowage::unpin(weight->value);
    values[weight->parameter] = weight->value;
  }
  // Parameters that the exporter had merged share their data, which must not end up backed by itself.
  std::set<uint64_t> originals;
  for (const TiedCopy& copy : source.tied) originals.insert(Stowage::serial(values.at(copy.tie.original)));
  for (const TiedCopy& copy : source.tied) {
    if (originals.contains(Stowage::serial(values.at(copy.tie.name)))) continue;
    const auto recover = [tie = copy.tie, original = values.at(copy.tie.original)](void* data) {
      const Tensor side = Stowage::lease(across(tie, original, tie.shape));
      std::memcpy(data, side.raw(), side.byte_count());
    };
    Stowage::stow(values.at(copy.tie.name), {recover});
    Stowage::drop_if_mapped(values.at(copy.tie.name));
  }
}

}  // namespace cotan::onnx
