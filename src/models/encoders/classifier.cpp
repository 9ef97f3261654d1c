// Takes an encoder's tensors, exchanges those of its head, and builds it again.
#include "models/encoders/classifier.h"

#include "models/encoders/network.h"
#include "models/model_files.h"
#include "ops/weight_updates.h"
#include "runtime/func_state.h"

namespace cotan::models {
namespace {

using Tensors = std::map<std::string, StoredTensor>;

/// The name that a tensor has under a classifier, or nothing for one that only another head reads.
std::optional<std::string> kept_name(const EncoderDesign& design, std::string_view name) {
  const EncoderNames& names = design.names;
  const auto is_in = [&](const std::string& module) { return !module.empty() && name.starts_with(module + "."); };
  if (is_in(design.head.summary)) return std::string(name);
  if (name.starts_with(names.prefix)) name.remove_prefix(names.prefix.size());
  const bool is_kept = is_in("embeddings") || is_in(names.layers) || is_in(names.final_norm) || is_in(names.pooler);
  return is_kept ? std::optional(names.prefix + std::string(name)) : std::nullopt;
}

/// Copies of the folder's tensors that have `part` in their names.
std::map<std::string, Tensor> stored_with(std::string_view part, const std::filesystem::path& folder) {
  const Weights stored = Weights::open(folder, {.map_files = true});
  std::map<std::string, Tensor> tensors;
  for (const std::string& name : stored.names()) {
    if (name.find(part) != std::string::npos) tensors[name] = stored.find(name)->data.clone().frozen();
  }
  return tensors;
}

std::string architecture_of(const EncoderDesign& design) {
  const bool reads_tokens = std::holds_alternative<TokenInput>(design.input);
  return design.class_name + (reads_tokens ? "ForSequenceClassification" : "ForImageClassification");
}

}  // namespace

void add_unread_tensors(const std::filesystem::path& folder, bool is_new_classifier,
                        std::map<std::string, Tensor>& tensors) {
  const EncoderDesign design = design_encoder(read_config(folder));
  for (const auto& [name, value] : stored_with(".mask_token", folder))
    tensors.emplace(is_new_classifier ? kept_name(design, name).value_or(name) : name, value);
  if (!is_new_classifier) tensors.merge(stored_with("pooler.", folder));
}

Classifier as_classifier(const Func& encoder, const std::filesystem::path& folder, int64_t outputs, uint64_t seed) {
  const Settings config = read_config(folder);
  const EncoderDesign design = design_encoder(config);
  const HeadDesign& head = design.head;
  Tensors tensors;
  Feeds updates;
  const Graph present = some_graph(encoder);
  for (const Graph::Param& param : present.params()) {
    const std::optional<std::string> kept = kept_name(design, param.name);
    if (!kept) continue;
    if (kept->ends_with(kUpdateA) || kept->ends_with(kUpdateB)) {
      updates.push_back({*kept, param.value});
    } else {
      tensors[*kept] = {param.value};
    }
  }

  std::vector<std::string> new_params;
  const auto add_layer = [&, deviation = config.positive("initializer_range", 0.02)](const std::string& name,
                                                                                     const Shape& shape) {
    if (tensors.contains(name + ".weight")) return;
    tensors[name + ".weight"] = {Tensor::normal(shape, seed + new_params.size(), deviation).frozen()};
    tensors[name + ".bias"] = {Tensor::zeros({shape[0]}).frozen()};
    new_params.insert(new_params.end(), {name + ".weight", name + ".bias"});
  };
  if (std::holds_alternative<TokenInput>(design.input)) {
    // A sentence-transformers model has not read its pooler.
    for (const auto& [name, value] : stored_with("pooler.", folder)) {
      if (const std::optional<std::string> kept = kept_name(design, name))
        tensors.try_emplace(*kept, StoredTensor{value});
    }
    add_layer(head.summary.empty() ? design.names.prefix + design.names.pooler : head.summary,
              {head.summary_width, design.width});
    add_layer(head.classifier, {outputs, head.summary_width});
  } else {
    add_layer(head.classifier, {outputs, (head.reads_mean ? 2 : 1) * design.width});
  }
  Weights weights(std::move(tensors), folder.string());
  const Func classifier = build_encoder(design, config, weights, nullptr, outputs).with_params(std::move(updates));
  return {classifier, std::move(new_params), head.classifier, architecture_of(design)};
}

}  // namespace cotan::models
