// Finds the module of each weight that takes an update: by the weight's name, or else by the node that reads it.
#include "models/adapters/base.h"

#include "formats/neighbours.h"
#include "formats/onnx/carried_metadata.h"
#include "formats/onnx/source.h"
#include "ir/fail.h"
#include "models/gguf/design.h"
#include "runtime/func_state.h"

namespace cotan::models {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kWrappers[] = {"0.auto_model.", "model.", "language_model.",
                                          "transformer.",  "bert.",  "roberta.",
                                          "distilbert.",   "vit.",   "dinov2."};
constexpr std::string_view kGenaiWeight = ".MatMul.weight";
constexpr std::string_view kJoinedModule = "self_attn.qkv_proj";

std::string replaced(std::string text, std::string_view old, std::string_view fresh) {
  if (const size_t at = text.find(old); at != std::string::npos) text.replace(at, old.size(), fresh);
  return text;
}

/// Old checkpoints have other names for a norm's tensors.
std::string modern(std::string name) {
  return replaced(replaced(std::move(name), "LayerNorm.gamma", "LayerNorm.weight"), "LayerNorm.beta", "LayerNorm.bias");
}

/// Empty if nothing tells it.
std::string module_of(const Graph::Param& weight) {
  if (const size_t end = weight.name.find(kGenaiWeight); end != std::string::npos)
    return replaced(weight.name.substr(0, end), ".attn.", ".self_attn.");
  if (const size_t end = weight.name.rfind(".weight"); end != std::string::npos) return weight.name.substr(0, end);
  const auto path = std::ranges::find_if(weight.aliases, [](const std::string& alias) {
    return alias.find('/') == std::string::npos && alias.find('.') != std::string::npos;
  });
  if (path != weight.aliases.end()) return *path;
  const bool is_at_top = weight.aliases.size() > 1 && weight.aliases[0].starts_with("/" + weight.aliases[1] + "/");
  return is_at_top ? weight.aliases[1] : "";
}

std::string spell_outline(const std::string& family, int64_t layers, int64_t head_size) {
  return fmt::format(R"({{"model_type": "{}", "num_hidden_layers": {}, "head_dim": {}}})",
                     family == "gemma3" ? "gemma3_text" : family, layers, head_size);
}

DecoderDesign read_outline(const std::string& text, const std::string& origin) {
  DecoderDesign design = design_decoder(Settings::parse(text, origin));
  design.attention_scale = implied_attention_scale(design, architecture_of_family(design.family));
  return design;
}

}  // namespace

std::string key_of(std::string_view name) {
  const auto wraps = [&](std::string_view wrapper) { return name.starts_with(wrapper); };
  for (const std::string_view* wrapper; (wrapper = std::ranges::find_if(kWrappers, wraps)) != std::end(kWrappers);)
    name.remove_prefix(wrapper->size());
  return modern(std::string(name));
}

AdapterBase::AdapterBase(const Func& model, std::optional<DecoderDesign> known_design)
    : name(model.name()), design(std::move(known_design)), graph(some_graph(model)), params(param_tensors(graph)) {
  // GenAI's files have one added to Gemma's norms, and quantized GGUF files have GPT-2's matrices turned round.
  const bool is_genai = std::ranges::any_of(
      params, [](const auto& param) { return param.first.find(kGenaiWeight) != std::string::npos; });
  const bool is_turned = design && design->family == "gpt2" && !design->has_transposed_matrices;
  if (!is_genai || (design && !design->norm.adds_one)) {
    for (const auto& [param, value] : params) tensors.emplace(key_of(param), param);
  }
  const bool joins_own = design && !design->names.query_key_value.empty();
  std::map<std::string, UpdatableWeight> joined;
  for (const UpdatableWeight& weight : updatable_weights(graph)) {
    const std::string module = module_of(*find_param(graph, weight.name));
    if (is_genai && !joins_own && module.ends_with(kJoinedModule)) {
      joined[module.substr(0, module.size() - kJoinedModule.size())] = weight;
    } else {
      add_site(module, weight, 0, weight.shape[0]);
    }
    if (is_turned) tensors.erase(key_of(weight.name));
  }
  for (const auto& [layer, weight] : joined) add_joined_sites(layer, weight);
  add_newer_names();
}

void AdapterBase::add_newer_names() {
  for (const auto& [key, param] : std::map(tensors)) tensors.emplace(newer_name(key), param);
  for (const auto& [key, older] : std::map(sites)) {
    const auto add = [&, &weight = older.weight](const std::string& module, int64_t first_row, int64_t rows) {
      sites.emplace(key_of(module), Site{module, weight, first_row, rows, /*is_renamed=*/true});
    };
    if (key.ends_with("mlp.weights_in")) {
      add(replaced(older.module, "weights_in", "gate_proj"), 0, older.rows / 2);
      add(replaced(older.module, "weights_in", "up_proj"), older.rows / 2, older.rows / 2);
    } else {
      add(newer_name(older.module), older.first_row, older.rows);
    }
  }
}

void AdapterBase::add_site(const std::string& module, const UpdatableWeight& weight, int64_t first_row, int64_t rows) {
  if (module.empty() || !sites.emplace(key_of(module), Site{published_name(module), weight, first_row, rows}).second)
    unnamed.push_back(weight.name);
}

/// The layer's output reads as many numbers as the queries have, and the keys and the values share the rest.
void AdapterBase::add_joined_sites(const std::string& layer, const UpdatableWeight& weight) {
  const Site* output = design ? site(layer + design->names.output) : nullptr;
  if (!output || output->weight.shape[1] >= weight.shape[0]) return unnamed.push_back(weight.name);
  const int64_t queries = output->weight.shape[1], keys = (weight.shape[0] - queries) / 2;
  add_site(layer + design->names.query, weight, 0, queries);
  add_site(layer + design->names.key, weight, queries, keys);
  add_site(layer + design->names.value, weight, queries + keys, keys);
}

const Site* AdapterBase::site(std::string_view module) const {
  const auto found = sites.find(key_of(module));
  return found == sites.end() ? nullptr : &found->second;
}

std::string AdapterBase::newer_name(std::string own) const {
  constexpr std::pair<std::string_view, std::string_view> kRenamed[] = {
      {"attention.attention.query", "attention.q_proj"},
      {"attention.attention.key", "attention.k_proj"},
      {"attention.attention.value", "attention.v_proj"},
      {"attention.output.dense", "attention.o_proj"},
      {"intermediate.dense", "mlp.fc1"},
      {"output.dense", "mlp.fc2"},
      {"weights_out", "down_proj"}};
  if (!tensors.contains("embeddings.cls_token")) return own;
  for (const auto& [older, newer] : kRenamed) own = replaced(std::move(own), older, newer);
  const bool is_vit = tensors.contains("encoder.layer.0.layernorm_before.weight");
  return is_vit ? replaced(std::move(own), "encoder.layer.", "layers.") : own;
}

bool AdapterBase::is_imported() const { return find_annotation<onnx::ImportRecord>(graph) != nullptr; }

std::string AdapterBase::published_name(const std::string& own) const {
  if (!design) return modern(own);
  std::string key = key_of(own);
  if (key.starts_with(design->names.head)) return key;
  return (design->family == "gemma3" ? "model.language_model." : design->names.prefixes[0]) + key;
}

std::string describe_outline(const DecoderDesign& design) {
  if (scales_queries(design, architecture_of_family(design.family))) return "";
  return spell_outline(design.family, design.layers, design.head_size);
}

std::optional<DecoderDesign> outline_of_onnx(const fs::path& file) try {
  if (const onnx::Properties own = onnx::properties_of(file, kOutlineProperty); own.contains(""))
    return read_outline(own.at(""), file);
  const fs::path folder = folder_of_model(file);
  if (!stamp_of(folder / "genai_config.json")) return design_decoder(Settings::read(folder / "config.json"));
  const Settings model = Settings::read(folder / "genai_config.json").object("model"),
                 decoder = model.object("decoder");
  return read_outline(spell_outline(model.text("type"), decoder.size("num_hidden_layers"), decoder.size("head_size")),
                      file);
} catch (const Error&) {
  return std::nullopt;  // it is of no family that cotan knows, which only some adapters need
}

}  // namespace cotan::models
